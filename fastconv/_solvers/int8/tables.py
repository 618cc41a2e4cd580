"""The routine of an integer convolution, and the tables that take its sums to real numbers or to bytes."""

from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fastconv._core.quantized import Quantized
from fastconv._heuristics.threads import round_up
from fastconv._kernels.runtime.arrays import aligned_bytes
from fastconv._kernels.runtime.program import Program
from fastconv._solvers.conv.phases import Offsets
from fastconv._solvers.int8.packing import WordPacker
from fastconv._solvers.routine import Array

#: As in int8/requantize.pxd.
EXACT, BYTES, REALS, QUANTIZED = range(4)
HEADER, OVERHANG = 16, 64


class Scaling(NamedTuple):
    """A result is ``(sum + starts) * multipliers + offsets``, with one of each per channel."""

    mode: int
    x_zero: int
    x_is_signed: bool
    starts: Array  #: int32
    multipliers: Array
    offsets: Array
    #: For bytes, counted from their type's least value: the zero point and the bounds.
    rounding: tuple[int, int, int] = (0, 0, 255)
    factor: float = 1.0  #: what `QUANTIZED` multiplies by, after the post-ops


class IntegerPacker(WordPacker):
    """Each piece's `bias` is a `Table` of int8/requantize.pxd."""

    def lay_tables_out(self) -> "IntegerPacker":
        sizes = (
            round_up(HEADER + layout.lanes(piece.problem) + 2 * (piece.problem.out_channels + OVERHANG), 16)
            for piece, layout in zip(self.pieces, self.layouts, strict=True)
        )
        self.bias_at = [0, *accumulate(sizes)]
        return self

    @cached_property
    def _sources(self) -> tuple[Offsets, Array]:
        """Where each word of the tables is among the values that `tables` joins, and the last of those."""
        channels, lanes, sizes = self.whole.out_channels, self.lanes_at[-1], list[int]()
        sources, end = np.zeros(self.bias_at[-1], np.intp), HEADER + lanes + 2 * channels
        for i, move in enumerate(self.moves):
            header = np.arange(HEADER)
            header[1:3] = end + 2 * i, end + 2 * i + 1
            sizes += len(move.lane_channels), len(move.channels)
            own = HEADER + lanes + np.resize(move.channels, len(move.channels) + OVERHANG)
            starts = HEADER + np.arange(self.lanes_at[i], self.lanes_at[i + 1])
            table = np.concatenate([header, starts, own, own + channels])
            sources[self.bias_at[i] : self.bias_at[i] + len(table)] = table
        return sources, np.array(sizes, np.int32)

    def tables(self, sums: Array, scaling: Scaling) -> Array:
        """Padding is staged as the zero point, so one sum of each lane's weights cancels it everywhere."""
        flips = scaling.x_is_signed != (self.target.machine.dots[0].terms == "int8")
        zero = scaling.x_zero + flips * (128 if scaling.x_is_signed else -128)
        header = np.zeros(HEADER, np.int32)
        header[:8] = scaling.mode, 0, 0, scaling.x_zero, 128 * flips, *scaling.rounding
        starts = scaling.starts.take(self.lane_channels) - sums * np.int32(zero)
        with np.errstate(all="ignore"):
            header.view(np.float32)[8] = scaling.factor
            reals = np.concatenate([scaling.multipliers, scaling.offsets]).astype(np.float32)
        sources, sizes = self._sources
        tables: Array = aligned_bytes(4 * len(sources)).view(np.int32)
        np.concatenate([header, starts, reals.view(np.int32), sizes]).take(sources, out=tables, mode="clip")
        return tables


class IntegerRoutine:
    """`run` takes ``(weights, tables)`` as its pack. With `fill`, all of y must first be set to the bias."""

    def __init__(self, packer: IntegerPacker, program: Program, fill: Program | None) -> None:
        self._packer, self.fill = packer, fill
        self.pack_key, self.tables, self.run = packer.key, packer.tables, program.run

    def pack(self, w: Quantized) -> tuple[Array, Array]:
        """The words of w less its zero points, and each lane's response to an input of ones."""
        layouts = self._packer.layouts
        return self._packer.pack_terms(terms_of(w, layouts[0].capacity if layouts else 2))


def terms_of(w: Quantized, capacity: int) -> Array:
    """The values less their zero points, flat, as wide as `capacity` of them to a word allows."""
    if capacity == 2:
        return w._centred(np.int16).ravel()
    return (w.values if w.dtype.kind == "i" else w.values ^ np.uint8(128)).ravel()
