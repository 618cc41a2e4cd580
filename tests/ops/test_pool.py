import numpy as np
import pytest
from memory_orders import ORDERS, in_memory
from numpy.testing import assert_allclose, assert_array_equal

import fastconv as fc
from fastconv import reference

POOLS = ["max_pool", "avg_pool"]


def random_pool(rng):
    rank = rng.integers(1, 4)
    size = tuple(rng.integers(1, (22, 6, 4)[rank - 1], rank).tolist())
    image = [rng.integers(k, k + (90, 40, 9)[rank - 1]) for k in size]
    shape = (rng.integers(1, 3), rng.choice([1, 3, 16, 21, 103]), *image)
    stride = None if rng.random() < 0.3 else tuple(rng.integers(1, 5, rank).tolist())
    padding = [0, "same", rng.integers(0, 5, (rank, 2)).tolist()][rng.integers(3)]
    return shape, size, {"stride": stride, "padding": padding}


@pytest.mark.parametrize("name", POOLS)
def test_every_solver_matches_the_reference_exactly(name, isa, rng):
    for _ in range(25):
        shape, size, options = random_pool(rng)
        x = rng.integers(-9, 9, shape).astype(rng.choice(["float32", "float64"]))
        x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
        expected = getattr(reference, name)(x, size, **options)
        x = in_memory(x, rng.choice(ORDERS))
        for method in fc.explain(getattr(fc, name), x, size, **options).candidates:
            out = in_memory(np.full_like(expected, 77), rng.choice(ORDERS))
            for given in (None, out):
                y = getattr(fc, name)(x, size, **options, method=method, out=given, workers=3)
                assert_array_equal(y, expected, strict=True, err_msg=f"{method} {shape} {size} {options}")


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", ">f4"])
@pytest.mark.parametrize("name", POOLS)
def test_other_types_and_channels_last_without_a_batch(name, dtype, rng):
    x = rng.integers(0, 200, (9, 40, 5)).astype(dtype)
    options = {"stride": 2, "padding": 1, "channels_last": True}
    expected = getattr(reference, name)(x, (3, 3), **options)
    assert_array_equal(getattr(fc, name)(x, (3, 3), **options), expected, strict=True)


@pytest.mark.parametrize("order", ["first", "last"])
def test_the_result_has_the_memory_order_of_x(order):
    y = fc.max_pool(in_memory(np.ones((2, 5, 8, 8), "f"), order), 2)
    assert y.strides == in_memory(y.copy(), order).strides


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("image", [(700, 600), (400_000,)])
def test_a_huge_window_is_accurate_in_little_scratch(image, order, rng):
    x = in_memory(rng.random((1, 2, *image), np.float32) + 1, order)
    axes = tuple(range(2, x.ndim))
    assert_allclose(fc.avg_pool(x, image), x.mean(axes, np.float64, keepdims=True), rtol=5e-6)
    assert_array_equal(fc.max_pool(x, image), x.max(axes, keepdims=True))
    assert fc.explain(fc.avg_pool, x, image).workspace_bytes < 1 << 20


@pytest.mark.parametrize("order", ["first", "last"])
def test_the_bits_do_not_depend_on_the_workers(order, rng):
    x = in_memory(rng.standard_normal((1, 20, 70, 300), np.float32), order)
    for method in ("pool_channels", "pool_width"):
        one, *others = (fc.avg_pool(x, 5, stride=2, method=method, workers=n) for n in (1, 2, 7))
        assert all(np.array_equal(one, other) for other in others)


@pytest.mark.parametrize("name", POOLS)
def test_gradients_match_the_reference_with_ties_and_nan(name, isa, rng):
    for _ in range(25):
        shape, size, options = random_pool(rng)
        x = rng.integers(-2, 2, shape).astype(rng.choice(["float32", "float64"]))
        x.flat[rng.integers(x.size, size=9)] = (np.nan, np.inf, -np.inf) * 3
        expected_y, expected = reference.vjp(getattr(fc, name), x, size, **options)
        y, backward = fc.vjp(getattr(fc, name), in_memory(x, rng.choice(ORDERS)), size, **options, workers=3)
        assert_array_equal(y, expected_y)
        dy = (rng.integers(-9, 9, y.shape) * np.prod(size)).astype(x.dtype)
        y[...] = 0
        (dx,) = backward(in_memory(dy, rng.choice(ORDERS)))
        assert_array_equal(dx, expected(dy)[0], strict=True, err_msg=f"{shape} {size} {options}")


@pytest.mark.parametrize("order", ORDERS)
def test_the_gradient_of_a_global_max_finds_its_cell(order):
    x = np.zeros((1, 2, 500, 600), np.float32)
    x[0, 0, 499, 598] = x[0, 1, 3, 300] = 1
    y, backward = fc.vjp(fc.max_pool, in_memory(x, order), (500, 600))
    assert_array_equal(backward(y)[0], x)


def test_out_may_be_x(rng):
    x = rng.standard_normal((1, 3, 9, 9))
    expected = reference.max_pool(x, 3, stride=1, padding=1)
    assert fc.max_pool(x, 3, stride=1, padding=1, out=x) is x
    assert_array_equal(x, expected)


def test_empty_arrays():
    assert fc.max_pool(np.ones((0, 3, 4, 4)), 2).shape == (0, 3, 2, 2)
    assert fc.avg_pool(np.ones((2, 0, 4, 4)), 2).shape == (2, 0, 2, 2)
    assert fc.max_pool(np.ones((1, 1, 0)), 2, padding=1).tolist() == [[[-np.inf]]]
    assert fc.avg_pool(np.ones((1, 1, 0)), 2, padding=1).tolist() == [[[0]]]
    y, backward = fc.vjp(fc.max_pool, np.ones((0, 3, 4, 4)), 2)
    assert backward(y)[0].shape == (0, 3, 4, 4)


@pytest.mark.parametrize(
    ("shape", "size", "options", "error", "text"),
    [
        ((4, 4), 2, {}, ValueError, "1 to 3 spatial axes"),
        ((1, 1, 4, 4), 0, {}, ValueError, "size must be at least 1"),
        ((1, 1, 4, 4), 2.0, {}, TypeError, "size must be an integer"),
        ((1, 1, 4, 4), (2,), {}, ValueError, r"size \(2,\) means 1 spatial axis"),
        ((1, 1, 4, 4), 5, {}, ValueError, "smaller than"),
        ((1, 1, 4, 4), 2, {"stride": 0}, ValueError, "stride"),
        ((1, 1, 4, 4), 2, {"out": np.ones(3)}, ValueError, "out has shape"),
    ],
)
def test_bad_arguments_are_named(shape, size, options, error, text):
    with pytest.raises(error, match=text):
        fc.max_pool(np.ones(shape), size, **options)


def test_a_folded_batch_norm_gives_the_normalised_result(rng):
    x, w = rng.standard_normal((2, 3, 9)), rng.standard_normal((4, 3, 3))
    bias, mean, var, gamma, beta = rng.random((5, 4, 1))
    expected = (reference.conv(x, w, bias[:, 0]) - mean) / np.sqrt(var + 1e-5) * gamma + beta
    folded = fc.fold_batch_norm(w, *(array[:, 0] for array in (bias, mean, var, gamma, beta)))
    assert_allclose(reference.conv(x, *folded), expected, atol=1e-12)
    assert {a.dtype for a in fc.fold_batch_norm(w.astype("f"), None, mean[:, 0], var[:, 0])} == {
        np.dtype("f")
    }


def test_fold_batch_norm_refuses_statistics_that_do_not_fit():
    with pytest.raises(ValueError, match=r"mean has shape \(3,\) but w has 2"):
        fc.fold_batch_norm(np.ones((2, 1, 1)), None, np.ones(3), np.ones(2))
    with pytest.raises(ValueError, match="must be positive"):
        fc.fold_batch_norm(np.ones((2, 1, 1)), None, np.ones(2), -np.ones(2))
