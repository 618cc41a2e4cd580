"""The depthwise tiles, at every count of outputs up to more than two tiles. All sums are exact."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.convolutions import case, forced
from support.guards import guarded, guarded_allocations
from support.kernels import Variant, around, fenced, offsets

import fastconv as fc
from fastconv import reference
from fastconv._core.machine import available_dots
from fastconv._heuristics.conv.depthwise import chunks_for

INTEGER_DOTS = [
    dot
    for isa in fc.available_isas()
    for dot in available_dots(isa)
    if dot.terms != "bfloat16" and not dot.family
]


def check_vectors(variant, rng, rolls, size, kernel, stride, channels, has_ending):
    """One box of a padded layer with lanes along channels, in each tile that the heuristics have for it."""
    lanes, pads = variant.lanes, [taps // 2 for taps in kernel]
    shape = [(n - 1) * stride + taps - 2 * pad for n, taps, pad in zip(size, kernel, pads, strict=True)]
    if not all(shape):
        return
    x, w = variant.integers(rng, 1, *shape, channels), variant.integers(rng, channels, 1, *kernel)
    bias, addend = variant.integers(rng, channels), variant.integers(rng, 1, *size, channels)
    options = {"stride": stride, "padding": pads, "groups": channels, "channels_last": True}
    expected = reference.conv(x, w, bias if has_ending else None, **options)
    expected = np.clip(expected + addend, -9, 9) if has_ending else expected
    plan = fc.explain(fc.conv, x, w, method="depthwise_channels", **options)

    def tensor(image):
        return variant.tensor(np.moveaxis(image, -1, 1)[:, :, None])

    count, back = -(-channels // lanes), -channels % lanes
    own = np.arange(count * lanes).reshape(count, lanes)
    own[-1] -= back
    geometry = zip((1, *shape), (1, *kernel), (1, stride, stride), (0, *pads), (0, shape[1], 1), strict=True)
    axes = tuple(
        variant["runtime.window.Axis"](
            size=n,
            kernel=taps,
            stride=step,
            dilation=1,
            pad=pad,
            segments=1,
            spacing=1,
            step=pixels * channels,
        )
        for n, taps, step, pad, pixels in geometry
    )
    vectors = variant["conv.vectors.Vectors"](
        outputs=variant.box((1, channels, 1, *size)),
        region=variant.box((1, channels, 1, *shape)),
        window=variant["runtime.window.Window"](axis=axes, channel_step=1),
        x=x,
        w=fenced(np.ascontiguousarray(w.reshape(channels, -1)[own].swapaxes(1, 2))),
        count=count,
        w_step=w[0].size * lanes,
        x_back=back,
        y_back=back,
        inputs=1,
        turns=1,
    )
    if has_ending:
        vectors.bias = fenced(bias[own])
        vectors.epilogue = type(vectors.epilogue)(done=2, addend=tensor(addend), clamp=True, low=-9, high=9)
    tiles = variant.table("conv.vectors.DepthwiseTiles", "conv/depthwise_slid", "conv/depthwise_rolled")
    problem = plan._problem._replace(stride=(1, stride, stride))  # the plan drops that of a single output
    for chunk in [0] if rolls else chunks_for(problem, 2):
        config, y = plan.config._replace(chunk=chunk), variant.nans(*expected.shape)
        vectors.tile = plan._solver.tiling(problem, config, plan._candidates.machine).tile
        vectors.chunk, vectors.sums = chunk, tensor(y)
        (tiles.roll if rolls else tiles.slide)(vectors, variant.nans(512))
        assert_array_equal(y, expected, str((size, channels, chunk, vectors.tile)))


@pytest.mark.parametrize(
    ("taps", "stride"), [(2, 1), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (11, 1), (3, 3)]
)
def test_the_sliding_tile(variant, rng, taps, stride):
    channels = variant.lanes, variant.lanes + 1, 3 * variant.lanes - 1
    for width in range(1, 31):
        check_vectors(variant, rng, False, (2, width), (3, taps), stride, channels[width % 3], width % 4 < 2)


@pytest.mark.parametrize("taps", [3, 5, 7])
def test_the_rolling_tile(variant, rng, taps):
    channels = variant.lanes, variant.lanes + 1, 3 * variant.lanes - 1
    for i, size in enumerate(product(range(1, 16), (1, *around(taps), 2 * taps + 1))):
        check_vectors(variant, rng, True, size, (taps, taps), 1, channels[i % 3], i % 2)


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 1)])
def test_the_tile_with_lanes_along_the_width(variant, taps, stride):
    """It is in no table, so it runs as a whole call."""
    sizes = [(height, variant.lanes + 1) for height in range(1, 18)]
    sizes += [(2, width) for width in around(*(n * variant.lanes for n in (1, 2, 7, 8)))]
    for size in sizes:
        options = {"stride": stride, "padding": taps // 2, "groups": 2, "dtype": variant.dtype}
        call = case("conv", (1, 1), [n * stride for n in size], (taps, taps), **options)
        call = call.changed(fenced, method="depthwise_width")
        plan = call.explain()
        for chunk in 0, chunks_for(plan._problem, 1)[0]:
            y = guarded(np.full_like(call.expected, np.nan), "end")
            with forced(plan, plan.config._replace(chunk=chunk)), guarded_allocations("end"):
                call.hold(call.run(out=y), plan)


@pytest.mark.parametrize("dot", INTEGER_DOTS, ids=lambda dot: f"{dot.isa}-{dot.name}")
def test_the_integer_tile(dot, rng):
    variant, w_type = Variant(dot.isa, "float32"), np.dtype(dot.terms.removeprefix("u"))
    line = variant.table("int8.table.Int8", "int8/depthwise_loops", dot=dot.name).line
    lanes, terms, low = variant.lanes, 4 // w_type.itemsize, 0 if dot.terms == "uint8" else -128
    for tile, outputs, taps, back in product((7, 8), (1, *around(7, 8, 16)), (1, 2, 3, 4), (0, 1)):
        channels, room = 2 * lanes - back, -(-outputs // tile) * tile
        x = fenced(rng.integers(low, low + 256, (room + taps - 1, channels, terms)).astype(dot.terms))
        w = rng.integers(-128, 128, (channels, taps, terms)).astype(w_type)
        start, sums = rng.integers(-999, 999, channels, np.int32), variant.nans(room, channels).view(np.int32)
        own = np.array([np.arange(lanes), np.arange(channels - lanes, channels)])
        fields = {
            "outputs": outputs,
            "tile": tile,
            "tap_count": taps,
            "x_step": channels,
            "sums_step": channels,
        }
        fields |= {"vectors": 2, "x_vector_step": lanes, "x_back": back, "sums_back": back}
        arrays = {
            "x": x,
            "w": fenced(w[own].swapaxes(1, 2).copy()),
            "start": fenced(start[own]),
            "sums": sums,
        }
        line(
            variant["int8.depthwise_tile.OutputRow"](
                **fields, **arrays, taps=offsets(np.arange(taps) * channels)
            )
        )
        expected = start + sum((x[i : i + outputs].astype(int) * w[:, i]).sum(-1) for i in range(taps))
        assert_array_equal(sums[:outputs], expected, str(fields))
