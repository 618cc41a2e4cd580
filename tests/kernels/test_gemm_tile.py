"""The batch-reduce GEMM tile against its contract, in primitives/gemm.pxd. All sums are exact."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.dots import runnable_dots
from support.kernels import Variant, around, fenced, offsets

import fastconv as fc

STARTS = ("START_ZERO", "START_ROWS", "START_SPLAT", "START_C")
#: The types of the terms of a and of b, and of the sums.
DOT_TYPES = {
    "uint8": (np.uint8, np.int8, np.int32),
    "int8": (np.int8, np.int8, np.int32),
    "int16": (np.int16, np.int16, np.int32),
    "bfloat16": (ml_dtypes.bfloat16, ml_dtypes.bfloat16, np.float32),
}
DOTS = [dot for isa in fc.available_isas() for dot in runnable_dots(isa) if dot.family != "flipped"]


class Tile:
    def __init__(self, variant, rng, dot=None):
        self.variant, self.rng, self.dot = variant, rng, dot
        self.types = DOT_TYPES[dot.terms] if dot else (variant.dtype,) * 3
        self.terms = variant.dtype.itemsize // np.dtype(self.types[0]).itemsize
        self.gemm = variant.table(
            "primitives.table.Primitives", dot.tile if dot else "primitives/gemm_tile", dot=dot and dot.name
        ).gemm

    def random(self, dtype, *shape):
        """Bytes take their whole range."""
        low, high = {"uint8": (0, 256), "int8": (-128, 128), "int16": (-999, 999)}.get(
            np.dtype(dtype).name, (-3, 4)
        )
        return fenced(self.rng.integers(low, high, shape).astype(dtype))

    def check(
        self, rows, columns, vectors, taps=1, depth=3, start="START_ZERO", a_step=1, listed=False, **more
    ):
        """`listed`: rows come from tables, in any order. `more` has further fields of the product."""
        variant, (a_type, b_type, c_type) = self.variant, self.types
        panel, pitch = vectors * variant.lanes, columns + 2
        panels, row_unit = -(-columns // panel), variant.dtype.itemsize if self.dot else 1
        a = self.random(a_type, rows, taps, depth, a_step, self.terms)
        b = self.random(b_type, panels, taps, depth, panel, self.terms)
        first = self.random(c_type, *((rows,) if start == "START_SPLAT" else (rows, columns)))
        memory = fenced(np.full(rows * pitch, np.nan, variant.dtype)).view(c_type).reshape(rows, pitch)
        c, order = memory[:, 2:], self.rng.permutation(rows) if listed else np.arange(rows)
        if start == "START_C" or more.get("accumulate"):
            c[...] = self.random(c_type, rows, columns)

        whole = np.einsum("rtkw,ptklw->rpl", a[:, :, :, 0].astype(float), b.astype(float))
        sums, expected = whole.reshape(rows, -1)[order, :columns], memory.copy()
        start_step = more.pop("start_step", columns)
        starts = {
            "START_ROWS": first if start_step else first[0],
            "START_SPLAT": first[:, None],
            "START_C": c[order],
        }
        sums = sums + starts.get(start, 0) + (c[order] if more.get("accumulate") else 0)
        if more.pop("adds", False):
            more["addend"] = self.random(c_type, rows, pitch)[:, 2:]
            sums = sums + more["addend"][order]
        expected[order, 2:] = np.clip(sums, more["low"], more["high"]) if more.get("clamp") else sums

        a_row_step = taps * depth * a_step * row_unit
        fields = {"rows": rows, "columns": columns, "taps": taps, "depth": depth, "a": a, "b": b, "c": c}
        fields |= {"a_row_step": a_row_step, "a_step": a_step, "c_row_step": pitch}
        fields |= {"b_step": panel, "panel": panel, "b_panel_step": taps * depth * panel}
        fields |= {
            "start_kind": variant[f"primitives.gemm.{start}"],
            "start": first,
            "start_step": start_step,
        }
        if taps > 1:
            tap_starts = depth * np.arange(taps)
            fields |= {"a_taps": offsets(tap_starts * a_step), "b_taps": offsets(tap_starts * panel)}
        if listed:
            fields |= {"a_rows": offsets(order * a_row_step), "c_rows": offsets(order * pitch)}
        self.gemm(variant["primitives.gemm.Product"](**fields, **more))
        assert_array_equal(memory, expected, str((rows, columns, vectors, taps, depth, start, more)))

    def check_every_shape(self):
        lanes = self.variant.lanes
        for vectors, rows in product(range(1, 9), (*range(1, 12), 17, 21)):
            for columns in around(vectors * lanes):
                self.check(rows, columns, vectors)
            self.check(rows, vectors * lanes, vectors, depth=4)

    def check_taps_and_depths(self):
        """The lean tile takes four steps at once."""
        for vectors, rows, depth in product((1, 2, 3, 4), (3, 4, 6, 9, 14), (0, 1, 3, 4, 5, 7, 8, 17)):
            for taps, a_step in (1, 1), (3, 1), (2, 2):
                self.check(rows, vectors * self.variant.lanes, vectors, taps, depth, a_step=a_step)

    def check_starts(self, **more):
        lanes = self.variant.lanes
        for start, rows, columns in product(STARTS, (1, 8, 11), (1, *around(lanes, 2 * lanes), 5 * lanes)):
            self.check(rows, columns, 2, 2, start=start, listed=rows == 11, **more)
            self.check(rows + 3, columns, 2, 1, 8, start=start, listed=rows == 11, **more)
        for rows in (11, 384, 385):  # the lean tile lists so many on its stack
            self.check(rows, 2 * lanes + 1, 2, depth=4, start="START_ROWS", start_step=0, **more)


@pytest.fixture
def tile(variant, rng):
    return Tile(variant, rng)


def test_every_count_of_rows_and_vectors(tile):
    tile.check_every_shape()


def test_taps_and_depths(tile):
    tile.check_taps_and_depths()


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("clamp", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_every_start_and_ending(tile, accumulate, clamp, adds):
    tile.check_starts(accumulate=accumulate, adds=adds, clamp=clamp, low=-4, high=5)


@pytest.mark.parametrize("descending", [False, True])
def test_neither_the_order_of_panels_nor_prefetching_changes_the_sums(tile, descending):
    variant = tile.variant
    for vectors, panels, depth in product((1, 2, 3, 8), (1, 2, 3), (5, 18)):
        ahead = variant["primitives.prefetch.Prefetch"](count=1, start=(64, 0), end=(999, 0))
        for columns, hint in product(
            around(panels * vectors * variant.lanes), ({"b_next": 64}, {"ahead": ahead})
        ):
            tile.check(8, columns, vectors, 2, depth, descending=descending, **hint)


def test_the_clamp_keeps_nan(tile, rng):
    variant = tile.variant
    a, b, c = variant.nans(1), variant.integers(rng, variant.lanes), variant.integers(rng, variant.lanes)
    sizes = {"rows": 1, "columns": variant.lanes, "taps": 1, "depth": 1, "panel": variant.lanes}
    tile.gemm(variant["primitives.gemm.Product"](**sizes, a=a, b=b, c=c, clamp=True, low=0, high=6))
    assert np.isnan(c).all()


@pytest.mark.parametrize("dot", DOTS, ids=lambda dot: f"{dot.isa}-{dot.name}")
def test_every_dot_product(dot, rng):
    tile = Tile(Variant(dot.isa, "float32"), rng, dot)
    tile.check_every_shape()
    tile.check_taps_and_depths()
    tile.check_starts()
    for rows, depth in product((15, 16, 17, 31, 32, 33), (15, 16, 17, 32, 35)) if dot.family == "amx" else ():
        tile.check(rows, 3 * tile.variant.lanes + 1, 2, 2, depth, start="START_ROWS", listed=rows % 2)
    if dot.terms == "bfloat16":  # the others' sums are no floats
        tile.check_starts(accumulate=True, clamp=True, low=-4, high=5)
