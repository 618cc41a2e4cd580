"""Windows that lie far apart, in padding that is much wider than the input."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastconv as fc
from fastconv import reference

NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap", "symmetric": "symmetric"}


@pytest.mark.parametrize("mode", NUMPY_MODES)
@pytest.mark.parametrize(("stride", "dilation"), [(10**4, 1), (1, 10**4), (10**4, 10**4)])
def test_all_passes_take_little_memory(mode, stride, dilation):
    rng, pad = np.random.default_rng(0), 10**4
    x, w = (rng.integers(-3, 4, shape).astype("f") for shape in [(2, 2, 16, 16), (3, 2, 3, 3)])
    tracemalloc.start()
    y, backward = fc.vjp(fc.conv, x, w, stride=stride, dilation=dilation, padding=pad, padding_mode=mode)
    dy = rng.integers(-3, 4, y.shape).astype("f")
    dx, dw, _ = backward(dy)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20

    cells = np.arange(y.shape[-1])[:, None] * stride + np.arange(3) * dilation
    reads = np.eye(16)[np.pad(np.arange(16), pad, NUMPY_MODES[mode])[cells]]
    for result, formula, a, b in [
        (y, "ncij,kcst,psi,qtj->nkpq", x, w),
        (dx, "nkpq,kcst,psi,qtj->ncij", dy, w),
        (dw, "nkpq,ncij,psi,qtj->kcst", dy, x),
    ]:
        assert_array_equal(result, np.einsum(formula, a, b, reads, reads, optimize=True))


@pytest.mark.parametrize("seed", range(60))
def test_the_input_gradient_with_near_and_far_axes(seed):
    rng, rank, groups = np.random.default_rng(seed), 1 + seed % 3, 1 + seed % 2
    stride, dilation = rng.choice([1, 2, 37], rank), rng.choice([1, 1, 19], rank)
    options = {
        "stride": stride,
        "dilation": dilation,
        "padding": [tuple(rng.integers(0, 2 * s + 1, 2) + d) for s, d in zip(stride, dilation, strict=True)],
        "padding_mode": str(rng.choice(list(NUMPY_MODES))),
        "groups": groups,
        "channels_last": seed % 5 < 2,
    }
    sizes = rng.integers(1, 6, rank)
    x = np.zeros((2, *sizes, 2) if options["channels_last"] else (2, 2, *sizes))
    w = rng.integers(-3, 4, (2, 2 // groups, *rng.integers(1, 4, rank)))
    dy = rng.integers(-3, 4, fc.conv(x, w, **options).shape)
    options["dtype"] = [np.float32, np.int64][seed % 7 == 0]
    expected = reference.conv_backward_data(dy, w, x.shape, **options)
    assert_array_equal(fc.conv_backward_data(dy, w, x.shape, **options), expected, strict=True)
