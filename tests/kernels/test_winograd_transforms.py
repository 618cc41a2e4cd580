"""Winograd's transforms, held to the convolution that they stand for."""

from itertools import product

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from support.convolutions import case
from support.guards import guarded_allocations
from support.kernels import around, fenced

#: The points and the taps of each way to transform an axis.
LINES = ((1, 1), (4, 2), (4, 3), (6, 2), (6, 3), (6, 4), (6, 5))
TILES = [(a, b) for a, b in product(LINES, LINES) if a[0] == b[0] or 1 in (a[0], b[0])]


def to_points(variant, kind, cells, points, sizes, tile_cells, tiles):
    """[point, tile, channel] of [row, column, channel]. Tiles start `sizes` apart."""
    channels = cells.shape[-1]
    result = variant.nans(points[0] * points[1], tiles[0] * tiles[1], channels)
    steps, pitches = (cells.shape[1] * channels, channels), (tiles[1] * channels, channels)
    height, width = (
        variant["winograd.tile_grid.Side"](
            tiles=n,
            size=size,
            gap=1,
            stride=1,
            step=step,
            pitch=pitch,
            points=own,
            cells=count,
            present=count,
        )
        for n, size, step, pitch, own, count in zip(
            tiles, sizes, steps, pitches, points, tile_cells, strict=True
        )
    )
    grid = variant["winograd.tile_grid.TileGrid"](height=height, width=width, images=1, planes=1)
    grid.vectors, grid.back, grid.point_step = (
        -(-channels // variant.lanes),
        -channels % variant.lanes,
        result[0].size,
    )
    table = variant.table("winograd.table.WinogradTable", "winograd/forward")
    table.to_points(variant[f"winograd.transforms.{kind}"], grid, cells, result)
    return result.astype(float)


@pytest.mark.parametrize(("down", "across"), TILES, ids=str)
def test_the_products_at_the_points_add_up_to_those_of_the_cells(variant, rng, down, across):
    """For each tile and channel, both are the sum of ``dy[i] * w[j] * x[i + j]``."""
    points, taps = np.transpose([down, across]).tolist()
    sizes = [n + 1 - own for n, own in zip(points, taps, strict=True)]
    for tiles, channels in product([(1, 1), (2, 3)], (variant.lanes, *around(2 * variant.lanes))):
        outputs = np.multiply(tiles, sizes)
        x, w, dy = (variant.integers(rng, *shape, channels) for shape in (outputs + taps - 1, taps, outputs))
        terms = dy * np.einsum("hwcij,ijc->hwc", sliding_window_view(x, taps, (0, 1)), w)
        expected = terms.reshape(tiles[0], sizes[0], tiles[1], sizes[1], channels).sum((1, 3))
        products = (
            to_points(variant, "INPUT", x, points, sizes, points, tiles)
            * to_points(variant, "WEIGHTS", w, points, sizes, taps, (1, 1))
            * to_points(variant, "OUTPUT_GRADIENT", dy, points, sizes, sizes, tiles)
        )
        error = variant.tolerance * np.abs(products).max()
        assert_allclose(products.sum(0), expected.reshape(-1, channels), 0, error)


@pytest.mark.parametrize("tile", [2, 4])
def test_the_way_back_stores_whole_and_partial_tiles(variant, tile):
    """It is in no table, so it runs as a whole call."""
    sizes = product(around(2 * tile), repeat=2)
    for size, outputs in product(sizes, around(2 * max(variant.lanes, 8))):
        call = case("conv", (16, outputs), size, (3, 3), padding=1, order="nhwc", dtype=variant.dtype)
        call = call.fractional.changed(fenced, method=f"winograd_{tile}")
        with guarded_allocations("end"):
            call.hold(call.run(out=variant.nans(*call.expected.shape)), call.explain())
