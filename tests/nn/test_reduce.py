"""The reductions of networks."""

import numpy as np
import pytest
from nn.nn_samples import normal, some_out, some_post, some_shape, tolerance
from support.closeness import assert_strictly_close

from fastconv import reference
from fastconv._api.nn.calls import run
from fastconv._graph.ops.norm import group_norm, softmax
from fastconv._graph.ops.reduce import reduce
from fastconv._planner.cache import compiled

NUMPY = {
    "sum": np.sum,
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
    "sum_square": lambda x, *args, **options: np.sum(x * x, *args, **options),
}
_reduce = compiled(lambda graph, x, post, **options: reduce(graph, x, post=post, out=graph.out, **options))


def reduced(x, kind, axes, keepdims=False, post=None, out=None, workers=None):
    options = {"kind": kind, "axes": axes, "keepdims": keepdims, "workers": workers, "dtype": None}
    return run(_reduce, (x,), post, out, options)


@pytest.mark.parametrize("kind", NUMPY)
def test_random_reductions_match_numpy_on_any_threads(isa, kind):
    rng = np.random.default_rng(len(kind))
    for _ in range(50):
        dtype, keepdims = rng.choice(["float32", "float64"]), bool(rng.integers(2))
        x = normal(rng, some_shape(rng, rng.integers(8), 200_000), dtype)
        x[...] = np.rint(x * 2)
        axes = tuple(i for i in range(x.ndim) if rng.random() < 0.5)
        expected = np.asarray(NUMPY[kind](x.astype(float), axes, keepdims=keepdims))
        post = some_post(rng, expected.shape, 1) if expected.ndim > 1 else None
        out, expected = (
            some_out(rng, expected.shape, dtype),
            reference.apply_post(expected, post).astype(dtype),
        )
        y = reduced(x, kind, axes, keepdims, post, out, 3).copy()
        assert_strictly_close(y, expected, **tolerance(dtype))
        assert y.tobytes() == reduced(x, kind, axes, keepdims, post, out, 1).tobytes()


@pytest.mark.parametrize(("shape", "axis"), [((3_000_000,), 0), ((500_000, 3), 0), ((40, 30_000), 1)])
def test_long_sums_neither_drift_nor_depend_on_the_threads(isa, rng, shape, axis):
    np.testing.assert_allclose(reduced(np.full(shape, 0.1, "f"), "mean", axis), 0.1, rtol=4e-6)
    x = rng.standard_normal(shape, np.float32)
    assert len({reduced(x, "sum", axis, workers=workers).tobytes() for workers in (1, 2, 5)}) == 1


@pytest.mark.parametrize("kind", NUMPY)
@pytest.mark.parametrize(("shape", "axis"), [((9, 70), 1), ((70, 9), 0), ((9, 70_000), 1), ((7000, 9), 0)])
def test_nan_and_infinities(isa, shape, axis, kind):
    x = np.ones(shape, "f")
    lines = np.moveaxis(x, axis, -1)
    lines[0, 0], lines[1, -1], lines[2, 33], lines[3, 5], lines[4], lines[5] = (
        *[np.nan] * 3,
        np.inf,
        -np.inf,
        -2,
    )
    np.testing.assert_array_equal(reduced(x, kind, axis), NUMPY[kind](x, axis))


@pytest.mark.parametrize("kind", NUMPY)
def test_integers_are_exact(kind):
    x = np.array([[2**60 + 1, 3], [-5, 2**60 + 3]]) if kind != "sum_square" else np.array([[2**30 + 1, 3]])
    np.testing.assert_array_equal(reduced(x, kind, 1), NUMPY[kind](x, 1), strict=True)
    np.testing.assert_array_equal(
        reduced(x > 3, kind, None, True), NUMPY[kind](x > 3, keepdims=True), strict=True
    )


def test_no_terms_give_the_identity():
    for kind, identity in {"sum": 0, "sum_square": 0, "mean": np.nan, "max": -np.inf, "min": np.inf}.items():
        assert_strictly_close(reduced(np.ones((2, 0), "f"), kind, 1), np.full(2, identity, "f"))
        assert reduced(np.ones((2, 0), "f"), kind, 0).shape == (0,)


def test_a_sweep_of_image_sizes_takes_few_programs(rng):
    def head(graph, x):
        return reduce(
            graph, softmax(graph, group_norm(graph, x, 4, None, None, 1e-5), 1), "mean", (2, 3), True
        )

    function = compiled(head)
    for height, width in rng.integers(12, 64, (60, 2)):
        x = rng.standard_normal((1, height, width, 24), np.float32).transpose(0, 3, 1, 2)
        expected = reference.softmax(reference.group_norm(x, 4), 1).mean((2, 3), float, keepdims=True)
        np.testing.assert_allclose(function.run((x,), None, {}), expected, 1e-5)
    assert function.count <= 6
