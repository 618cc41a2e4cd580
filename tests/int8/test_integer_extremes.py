"""Winograd and the flipped tile give the exact sums where 16 or 32 bits are tightest."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.integers import BYTES, assert_same, quantized

import fastconv as fc
from fastconv import Quantized, ops, reference

#: The most that the sizes of one channel's weights may add up to before Winograd's sums leave the points.
BOUND = 262_143


def check(x, w, method, **options):
    options = {"channels_last": True, "dtype": np.int32, **options}
    assert_array_equal(fc.conv(x, w, method=method, **options), reference.conv(x, w, **options), strict=True)


def ends_of(rng, dtype, shape):
    """All at one end of the type, all at the other, and each at either."""
    info = np.iinfo(dtype)
    mixed = rng.choice([info.min, info.max], shape)
    return [np.broadcast_to(values, shape).astype(dtype) for values in (info.min, info.max, mixed)]


@pytest.mark.parametrize("method", ["integer_dense", "integer_winograd"])
@pytest.mark.parametrize("kernel", [(3, 3), (1, 3), (2, 2)])
def test_weights_and_inputs_at_the_ends_of_their_types(dot, rng, method, kernel):
    for x_type, w_zero in product(BYTES, (0, -128, 127)):
        for x, w in product(ends_of(rng, x_type, (1, 6, 7, 22)), ends_of(rng, np.int8, (19, 22, *kernel))):
            check(Quantized(x, 1, int(x.max())), Quantized(w, 1, w_zero), method, padding=1)


@pytest.mark.parametrize("method", ["integer_dense", "integer_winograd"])
def test_every_zero_point_with_any_padding(dot, rng, method):
    x, w = quantized(rng, (1, 5, 6, 8)).values, quantized(rng, (9, 8, 3, 3), np.int8, centred=True)
    for zero in range(256):
        padding = [(zero % 2, zero % 3), (zero % 4, zero % 5)]
        check(Quantized(x, 1, zero), w, method, padding=padding)


@pytest.mark.parametrize("total", [BOUND - 1, BOUND, BOUND + 1, BOUND + 2, int(2.2 * BOUND), 5 * BOUND])
@pytest.mark.parametrize("sign", [1, -1])
def test_winograds_sums_just_under_and_over_the_bound(dot, rng, total, sign):
    channels = total // (9 * 127) + 2
    sizes = np.clip(total - 127 * np.arange(channels * 9), 0, 127).reshape(channels, 3, 3)
    assert sizes.sum() == total
    w = rng.integers(-9, 9, (5, channels, 3, 3)).astype(np.int8)
    w[3] = sign * sizes
    for value in (0, 255):
        x = Quantized(np.full((1, 5, 5, channels), value, np.uint8), 1, 255 - value)
        check(x, Quantized(w, 1), "integer_winograd", padding=1)


@pytest.mark.parametrize("shape", [(6, 3000, 3), (6, 40, 9, 3, 3), (17, 300, 3, 3)])
def test_winograd_beyond_the_bound_in_every_rank_and_ending(dot, rng, shape):
    """The weights take all of their 9 bits."""
    w = Quantized(np.full(shape, 255, np.uint8), 1e-3, 0)
    x = Quantized(
        rng.choice([0, 0, 0, 255], (1, *[n + 3 for n in shape[2:]], shape[1])).astype(np.uint8), 1e-3, 9
    )
    check(x, w, "integer_winograd")
    options = {"channels_last": True, "post": ops.quantize(1.0, 3, np.uint8)}
    assert_same(fc.conv(x, w, method="integer_winograd", **options), reference.conv(x, w, **options))


def test_winograd_in_one_dimension_beyond_its_bound(rng):
    w = Quantized(np.full((4, 6000, 3), 127, np.int8), 1)
    check(Quantized(np.zeros((1, 9, 6000), np.uint8), 1, 255), w, "integer_winograd")


@pytest.mark.parametrize("seed", range(40))
def test_winograd_on_any_geometry(seed):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 4), rng.choice([1, 1, 3])
    kernel = [*rng.integers(1, 4, rank - 1), rng.integers(2, 4)]
    dilation, (inputs, outputs) = rng.choice([1, 1, 2, 5], rank), rng.choice([4, 7, 16, 33, 70], 2)
    sizes = (np.array(kernel) - 1) * dilation + rng.integers(1, (40, 14, 6)[rank - 1], rank)
    x = quantized(rng, (rng.integers(1, 4), *sizes, inputs * groups), BYTES[seed % 2])
    w = quantized(rng, (outputs * groups, inputs, *kernel), np.int8, 0, centred=seed % 3)
    options = {"dilation": dilation.tolist(), "groups": groups, "padding": rng.integers(0, 3, rank).tolist()}
    check(x, w, "integer_winograd", **options)
    options |= {"channels_last": True, "post": ["relu", ops.quantize(0.1, 5, BYTES[seed // 2 % 2])]}
    assert_same(fc.conv(x, w, method="integer_winograd", **options), reference.conv(x, w, **options))


def test_every_pair_of_weights_beside_any_other(dot, rng):
    """Two vectors of the flipped tile share a mask, so each pair meets random ones there."""
    pairs = np.array(list(product(range(-128, 128), repeat=2)), np.int8)
    x = Quantized(np.stack(ends_of(rng, np.uint8, (7, 256))), 1)
    check(x, Quantized(rng.permutation(pairs).reshape(512, 256, 1), 1), "integer_dense")


@pytest.mark.parametrize("share", [0.002, 0.03, 0.2])
@pytest.mark.parametrize("outputs", [3, 16, 24, 45])
def test_a_few_pairs_that_no_mask_suits(dot, rng, share, outputs):
    w = rng.integers(-40, 40, (outputs, 52, 3, 2))
    large = np.repeat(rng.random((outputs, 26, 3, 2)) < share, 2, axis=1)
    w[large] = rng.choice([-128, -127, 127], large.sum())
    for x in ends_of(rng, np.uint8, (1, 6, 9, 52)):
        check(Quantized(x, 1, 77), Quantized(w.astype(np.int8), 1), "integer_dense", stride=2, padding=1)


@pytest.mark.parametrize("outputs", [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65])
def test_the_tile_at_below_and_above_its_size(dot, rng, outputs):
    w = quantized(rng, (outputs, 12, 1), np.int8, 0, centred=True)
    options = {"channels_last": True, "post": ["relu6", ops.quantize(0.03, -20)]}
    layer = fc.Conv(w, method="integer_dense", **options)
    for pixels in range(1, 19):
        x, memory = quantized(rng, (pixels, 12)), np.full((pixels + 1, outputs + 1), 99, np.int8)
        assert_same(layer(x, out=memory[:-1, :-1]), reference.conv(x, w, **options))
        assert (memory[-1] == 99).all() & (memory[:, -1] == 99).all()
        check(x, w, "integer_dense")


def test_winograd_says_why_it_declines(rng):
    x, w = quantized(rng, (1, 8, 9, 9)), quantized(rng, (8, 8, 3, 3), np.int8)
    assert "needs stride 1" in fc.explain(fc.conv, x, w, stride=2).declined["integer_winograd"]


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("channels", [64, 65, 127, 130])
def test_max_pools_of_bytes(isa, rng, dtype, channels):
    for shape, size, options in [
        ((2, 9, 11), 3, {"stride": 2, "padding": 1}),
        ((1, 30), 2, {"dilation": 3, "ceil_mode": True}),
        ((1, 4, 5, 6), (2, 1, 3), {"stride": 1}),
    ]:
        x, options = quantized(rng, (*shape, channels), dtype), {**options, "channels_last": True}
        assert fc.explain(fc.max_pool, x, size, **options).method == "pool_bytes"
        assert_array_equal(
            fc.max_pool(x, size, **options).values, reference.max_pool(x, size, **options).values
        )


@pytest.mark.parametrize("channels", [8, 15, 16, 17, 24, 31, 33, 72, 131])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 3)])
def test_the_rolling_depthwise_tiles_at_any_channels_and_width(dot, rng, channels, stride, dilation):
    w = quantized(rng, (channels, 1, 3, 3), np.int8, 0, centred=channels % 3)
    options = {"stride": stride, "dilation": dilation, "padding": dilation, "groups": channels}
    options |= {"channels_last": True, "post": ops.quantize(0.1, 100, BYTES[channels % 2])}
    for width in (1, 2, 5, 8, 17):
        x = quantized(rng, (2, 5, width, channels))
        assert_same(fc.conv(x, w, method="integer_depthwise", **options), reference.conv(x, w, **options))
