"""One program serves the gradients of a whole size class."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastconv as fc
from fastconv import reference
from fastconv._api import conv_vjp, gradients
from fastconv._kernels.calls.cache import forget_programs

#: Of one class. Their products lie in four, which elementwise steps tell apart.
SHAPES = list(product((9, 10), (17, 18, 20), (33, 36, 37, 40)))
LAYERS = [
    ("strips", 1, {}),
    ("strips", 1, {"padding_mode": "reflect", "channels_last": True}),
    ("tiles", 1, {"padding_mode": "circular"}),
    ("depthwise_channels", 16, {"channels_last": True}),
    ("depthwise_width", 16, {"padding_mode": "replicate"}),
    ("winograd_4", 1, {"channels_last": True}),
    ("winograd_2", 1, {"padding_mode": "symmetric"}),
]


def sweep(compiled, calls, run):
    """The results, and the programs that they took. Another order of the calls gives the same bits."""
    forget_programs()
    before = compiled.count
    results = [run(*call) for call in calls]
    programs = compiled.count - before
    forget_programs()
    for call, result in zip(calls[::-1], results[::-1], strict=True):
        assert all(map(np.array_equal, run(*call), result))
    return results, programs


def images(rng, options):
    shapes = [(*shape, 16) if "channels_last" in options else (shape[0], 16, *shape[1:]) for shape in SHAPES]
    return [rng.standard_normal((2, *shape), "f") for shape in shapes]


def assert_close(found, expected):
    for own, right in zip(found, expected, strict=True):
        assert_allclose(own, right, atol=2e-5 * abs(right).max())


@pytest.mark.parametrize(("method", "groups", "options"), LAYERS)
def test_the_weight_gradient(rng, method, groups, options):
    calls, w_shape, options = (
        images(rng, options),
        (16, 16 // groups, 3, 3),
        {"groups": groups, "padding": 1, **options},
    )
    results, programs = sweep(
        gradients._weights,
        calls,
        lambda x, dy: fc.conv_backward_weights(x, dy, w_shape, method=method, **options),
    )
    assert programs <= 1
    for (x, dy), result in zip(calls, results, strict=True):
        assert_close(result, reference.conv_backward_weights(x, dy, w_shape, **options))


@pytest.mark.parametrize("limit", [None, 1 << 20])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_the_input_gradient(rng, mode, limit):
    calls, w, options = (
        images(rng, {}),
        rng.standard_normal((16, 16, 3, 3), "f"),
        {"padding": 1, "padding_mode": mode},
    )
    with fc.config_context(workspace_limit=limit):
        results, programs = sweep(
            gradients._data, calls, lambda x, dy: [fc.conv_backward_data(dy, w, x.shape, **options)]
        )
    assert programs <= (1 if mode == "zeros" else 4 if limit is None else 8)
    for (x, dy), result in zip(calls, results, strict=True):
        assert_close(result, [reference.conv_backward_data(dy, w, x.shape, **options)])


@pytest.mark.parametrize("function", [fc.conv, fc.conv_transpose])
def test_the_backward_pass_of_vjp(rng, function):
    calls, w, bias = images(rng, {}), rng.standard_normal((16, 16, 3, 3), "f") / 12, np.ones(16, "f")
    results, programs = sweep(
        conv_vjp._backward, calls, lambda x, dy: fc.vjp(function, x, w, bias, padding=1, post="tanh")[1](dy)
    )
    assert programs <= 4
    for (x, dy), result in zip(calls, results, strict=True):
        assert_close(result, reference.vjp(function, x, w, bias, padding=1, post="tanh")[1](dy))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular", "symmetric"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize(("shape", "stride"), [((2, 3, 900), 1), ((2, 3, 41, 23), 2), ((1, 2, 30, 5, 6), 1)])
def test_images_that_are_cut_into_rows(rng, mode, dtype, shape, stride):
    w = rng.integers(-3, 4, (4, shape[1], *[3] * (len(shape) - 2))).astype("f")
    options = {"stride": stride, "padding": [(3, 2)] * (len(shape) - 2), "padding_mode": mode}
    dy = rng.integers(-3, 4, fc.conv(np.zeros(shape), w, **options).shape).astype("f")
    with fc.config_context(workspace_limit=16_000):
        dx = fc.conv_backward_data(dy, w, shape, dtype=dtype, method="direct", workers=3, **options)
    assert_array_equal(dx, reference.conv_backward_data(dy, w, shape, dtype=dtype, **options), strict=True)
