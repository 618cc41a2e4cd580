"""How `Quantized` weights of one recurrent layer are packed for the time loop. See int8/rnn.pxd."""

from typing import Any

import numpy as np

from fastconv import _kernels
from fastconv._heuristics.rnn.forward import TimeLoop
from fastconv._heuristics.rnn.layout import padded
from fastconv._heuristics.threads import ceil_div, round_up
from fastconv._kernels.int8 import pack as words
from fastconv._solvers.conv.phases import Offsets
from fastconv._solvers.int8.tables import terms_of
from fastconv._solvers.protocol import Target
from fastconv._solvers.rnn.packs import Pack, Piece, Slots


class IntegerPack(Pack):
    """A matrix is its columns' scales, their starts, and then its panels of words."""

    def __init__(self, loop: TimeLoop, layer: int, of_inputs: bool, panel: int, target: Target) -> None:
        assert loop.dot is not None
        self._target, self._capacity = target, loop.terms
        #: As `Integers` of int8/rnn.pxd has them.
        self.shift = 128 if loop.dot.terms == "uint8" else 0
        self.tile = _kernels.load("primitives/gemm_tile", target.machine.isa, loop.dot.name).EXPORTS[
            "multiply"
        ]
        super().__init__(loop, layer, of_inputs, panel, target)
        self.write = self._write

    def _add(self, slot: int, kind: str, first: int, rows: int, columns: int, gates: int, panel: int) -> None:
        if not _is_matrix(kind):
            super()._add(slot, kind, first, rows, columns, gates, panel)
            return
        self.pieces += (Piece(slot, kind, first, rows, columns, gates, panel, self.size),)
        lanes = gates * round_up(rows // gates, self.lanes)
        self.size += 2 * padded(lanes) + padded(ceil_div(columns, self._capacity) * round_up(lanes, panel))

    def _rows(self, piece: Piece) -> Offsets:
        """The row in each lane, with the gates of each vector of units side by side; -1 for filler."""
        width = piece.rows // piece.gates
        units = np.arange(round_up(width, self.lanes)).reshape(-1, 1, self.lanes)
        return np.where(
            units < width, piece.first_row + width * np.arange(piece.gates)[:, None] + units, -1
        ).ravel()

    def _write(self, slots: Slots, memory: Any) -> None:
        reals = memory[: self.bytes].view(np.float32)
        for piece in self.pieces:
            rows, given = self._rows(piece), slots[piece.slot].get(piece.kind)
            if _is_matrix(piece.kind):
                self._write_matrix(piece, rows, given, reals[piece.at :])
            else:
                reals[piece.at :][: len(rows)] = 0 if given is None else np.where(rows < 0, 0, given[rows])

    def _write_matrix(self, piece: Piece, rows: Offsets, w: Any, reals: Any) -> None:
        count, step, depth = len(rows), padded(len(rows)), piece.columns
        lanes = np.full(round_up(count, piece.panel), -1)
        lanes[:count] = np.where(rows < 0, -1, rows * depth)
        terms = np.arange(round_up(depth, self._capacity))
        terms[depth:] = -1
        sums = np.zeros(len(lanes), np.int32)
        tables = lanes.reshape(-1, piece.panel), np.zeros_like(lanes), terms
        length = len(terms) // self._capacity
        words.pack(terms_of(w, self._capacity), reals[2 * step :], sums, *tables, length, self._target)
        with np.errstate(under="ignore"):
            reals[:count] = w.scale if w.axis is None else w.scale[rows]
        reals[step : step + count].view(np.int32)[...] = -self.shift * sums[:count]


def _is_matrix(kind: str) -> bool:
    return kind.startswith("weight") and kind != "weight_peephole"
