"""Pools of long windows, of the largest floats, and of integers that no float holds."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from support.memory_orders import ORDERS, in_memory

import fastconv as fc


def by_every_solver(pool, x, size, **options):
    for method in fc.explain(pool, x, size, **options).candidates:
        yield pool(x, size, **options, method=method)


@pytest.mark.parametrize("image", [(512, 512, 64), (64, 512, 512), (4096, 4096), (1 << 22, 4), (1 << 24,)])
def test_the_mean_of_a_whole_volume(image):
    for x in np.full((1, 1, *image), 0.1, "f"), np.broadcast_to(np.float32(0.1), (1, 2, *image)):
        for y in by_every_solver(fc.avg_pool, x, image):
            assert_allclose(y, 0.1, rtol=1e-6)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("size", [(16, 16), (31, 31), (256, 17), (4000, 1), (1, 4000), (1, 255), (300, 300)])
def test_the_error_of_a_mean_does_not_grow_with_its_window(size, order, isa, rng):
    levels = np.float32([0.1, *rng.uniform(1, 2, 4)]).reshape(1, -1, 1, 1)
    x = in_memory(levels * np.ones(np.add(size, 3), "f"), order)
    for stride in (1, 2, 3):
        for y in by_every_solver(fc.avg_pool, x, size, stride=stride):
            assert_allclose(y / levels, 1, rtol=1e-6)


def test_the_gradient_of_many_overlapping_means_is_accurate():
    y, backward = fc.vjp(fc.avg_pool, np.ones((1, 1, 9000), "f"), 3000, stride=1)
    assert_allclose(backward(np.full_like(y, 0.1))[0][..., 3000:6000], 0.1, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("size", "stride"), [((3, 3), 1), ((2, 2), 2), ((5, 37), 3), ((110, 110), 9)])
def test_a_finite_mean_does_not_overflow(size, stride, order, dtype, isa, rng):
    limits, options = np.finfo(dtype), {"stride": stride, "padding": 1, "count_include_pad": False}
    x = np.ones((1, 6, *np.add(size, 20)), dtype)
    x[0, :4] *= np.array([limits.min, limits.max, 3 * limits.tiny, limits.min])[:, None, None]
    x[0, 3, 5, 5], x[0, 5] = np.inf, rng.uniform(0.5, 1, x.shape[2:]) * limits.max
    padded = np.pad(x[0, 5].astype(float) / 2**30, 1, constant_values=np.nan)
    windows = sliding_window_view(padded, size)[::stride, ::stride]
    for y in by_every_solver(fc.avg_pool, in_memory(x, order), size, **options):
        assert_allclose(y[0, [0, 1, 2, 4]] / x[0, [0, 1, 2, 4], :1, :1], 1, rtol=8 * limits.eps)
        assert (y[0, 3] == np.inf).any()
        assert (y[0, 3] >= limits.min).all()
        assert_allclose(y[0, 5], np.nanmean(windows, (2, 3)) * 2**30, rtol=8 * limits.eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_window_of_several_pieces_keeps_large_values_nan_and_its_winner(dtype, rng):
    image, limits = (1030, 4100), np.finfo(dtype)
    x = rng.integers(0, 9, (1, 4, *image), np.uint8).astype(dtype)
    x[0, 0], x[0, 1, [300, 900], 7], x[0, 2, [400, 1000], 4099] = limits.max, np.nan, 9
    x[0, 3, -1, -1] = np.inf
    assert fc.explain(fc.avg_pool, x, image).method == "pool_pieces"
    mean = fc.avg_pool(x, image, workers=1)
    assert_allclose(mean.ravel(), [limits.max, np.nan, x[0, 2].mean(dtype=float), np.inf], 4 * limits.eps)
    assert_array_equal(fc.avg_pool(x, image, workers=3), mean)
    y, backward = fc.vjp(fc.max_pool, x, image)
    assert_array_equal(y.ravel(), [limits.max, np.nan, 9, np.inf])
    winners = np.argwhere(backward(np.ones_like(y))[0][0])
    assert winners.tolist() == [[0, 0, 0], [1, 900, 7], [2, 400, 4099], [3, 1029, 4099]]


def test_windows_of_several_pieces_slide_and_are_padded(rng):
    x, size = rng.integers(0, 99, (2, 2, 5_000_000), np.uint8), 4_400_000
    options = {"stride": 500_000, "padding": (400_000, 0), "ceil_mode": True}
    windows = [x[..., max(0, at) : at + size] for at in (-400_000, 100_000, 600_000)]
    means = np.stack([window.mean(2) for window in windows], 2)
    assert_allclose(fc.avg_pool(x, size, **options, count_include_pad=False), means, 1e-15)


@pytest.mark.parametrize("order", ORDERS)
def test_a_dilated_window_too_wide_to_stage(order, rng):
    x = rng.standard_normal((1, 3, 205, 310)).astype(np.float16)
    expected = sliding_window_view(x, (201, 301), (2, 3))[..., ::100, ::150].max((4, 5))
    for y in by_every_solver(fc.max_pool, in_memory(x, order), 3, stride=1, dilation=(100, 150)):
        assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize("out_type", ["int64", "uint64", ">i8"])
@pytest.mark.parametrize("dtype", ["int64", "uint64", ">u8"])
@pytest.mark.parametrize(("image", "size"), [((7, 9), (3, 2)), ((4201, 2), (4200, 2))])
def test_64_bit_integers_are_exact(image, size, dtype, out_type, rng):
    limits, bounds = np.iinfo(dtype), np.iinfo(out_type)
    levels = np.array([limits.min, limits.max - 999, 2**53, 2**62], object).reshape(1, 4, 1, 1)
    whole = levels + rng.integers(0, 1000, (1, 4, *image)).astype(object)
    windows = sliding_window_view(whole, size, (2, 3))
    means = np.frompyfunc(lambda total: round(Fraction(total, size[0] * size[1])), 1, 1)(windows.sum((4, 5)))
    for pool, expected in (fc.max_pool, windows.max((4, 5))), (fc.avg_pool, means):
        y = pool(whole.astype(dtype), size, stride=1, out=np.empty(expected.shape, out_type))
        assert y.tolist() == np.clip(expected, bounds.min, bounds.max).tolist()


def test_the_exact_maximum_gets_the_gradient_and_padding_the_least_integer():
    x, out = np.array([[[2**60, 2**60 + 1, -(2**63), -(2**63)]]]), np.empty((1, 1, 3), np.int64)
    y, backward = fc.vjp(fc.max_pool, x, 2, padding=(0, 2), out=out)
    assert y.tolist() == [[[2**60 + 1, -(2**63), -(2**63)]]]
    assert backward([[[1, 2, 3]]])[0].tolist() == [[[0, 1, 2, 0]]]


@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_a_narrow_out_does_not_narrow_the_arithmetic(dtype):
    x = np.array([[[10**9 + 3, -(10**9), 10**9, 10**9 + 1]]], dtype)
    for out_type in ("float16", "float32"):
        assert fc.avg_pool(x[..., :2], 2, out=np.empty((1, 1, 1), out_type)) == 1.5
    assert fc.max_pool(x, 2, out=np.empty((1, 1, 2), np.int32)).tolist() == [[[10**9 + 3, 10**9 + 1]]]
    y, backward = fc.vjp(fc.max_pool, x, 2, out=np.empty((1, 1, 2), np.float32))
    assert backward(np.ones_like(y))[0].tolist() == [[[1, 0, 0, 1]]]
