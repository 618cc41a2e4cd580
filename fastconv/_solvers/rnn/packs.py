"""How the weights of one recurrent layer are packed for the time loop."""

from typing import NamedTuple

from fastconv._graph.values import Value
from fastconv._heuristics import costs
from fastconv._heuristics.rnn.forward import TimeLoop
from fastconv._heuristics.rnn.layout import padded
from fastconv._heuristics.rnn.products import SLICE_CYCLES
from fastconv._heuristics.threads import ceil_div, round_up, useful_threads
from fastconv._solvers.builder import Builder
from fastconv._solvers.rnn.operands import StackValues, readable


class PackedRows(NamedTuple):
    """Rows of one weight, and where they go. A vector is a matrix of one column."""

    first_arg: int
    rows: int
    columns: int
    gates: int  #: transposes the rows and interleaves so many gates; 0 packs them as they are
    panel: int
    terms: int  #: in each element. With several they are integers, which have scales and sums.
    scales_at: int
    sums_at: int
    at: int
    is_bfloat16: bool


class Pack:
    """One layer's weights for its input products, or for all the others. A bias precedes its matrix."""

    def __init__(self, values: StackValues, loop: TimeLoop, layer: int, of_inputs: bool, panel: int) -> None:
        net, self._weights, self._loop = loop.problem.network, values.weights, loop
        self._size, self._blocks, self._sources = 0, list[PackedRows](), list[Value | None]()
        #: Where each direction's stages, by number, and its "peephole" start.
        self.starts: dict[tuple[int, int | str], int] = {}
        for direction in range(net.directions):
            slot = layer * net.directions + direction
            for index, stage in enumerate(loop.stages):
                self.starts[direction, index] = self._size
                first, rows = stage.first_row, stage.gates * stage.width
                if loop.problem.backward:
                    self._add(slot, stage.matrix, first, stage.depth, 0, panel)
                elif stage.has_input or not of_inputs:
                    kind = "weight_ih" if of_inputs else stage.matrix
                    self._add(slot, bias_of(kind), first, rows, stage.gates, loop.lanes)
                    self._add(slot, kind, first, rows, stage.gates, panel)
            if net.peephole and not of_inputs:
                self.starts[direction, "peephole"] = self._size
                self._add(slot, "weight_peephole", 0, 3 * net.hidden, 3, loop.lanes)
        key, sources = (loop.problem.dtype, *self._blocks), [*filter(None, self._sources)]
        self.value = values.program.packed(key, sources, self._size * loop.itemsize, self._fill)

    def _add(self, slot: int, kind: str, first: int, rows: int, gates: int, panel: int) -> None:
        w, *numbers = self._weights.get((slot, kind), (None, None))
        columns = int(w.shape[1]) if w and w.spec.ndim == 2 else 1
        terms, lanes = self._loop.terms if numbers[0] else 1, self._loop.lanes
        depth, width = (columns, gates * round_up(rows // gates, lanes)) if gates else (rows, columns)
        scales_at, sums_at, at = (self._size + i * (terms > 1) * padded(width) for i in range(3))
        sizes = rows, columns, gates, panel, terms
        is_bfloat16 = self._loop.problem.bfloat16 and w is not None and w.spec.ndim == 2
        self._blocks.append(PackedRows(1 + len(self._sources), *sizes, scales_at, sums_at, at, is_bfloat16))
        parts = [w, *(each.broadcast_to(w.shape[:1]) for each in numbers if w and each)]
        self._sources += [part and part.sliced(0, first, rows) for part in parts]
        self._size = at + padded(ceil_div(depth, terms) * round_up(width, panel))

    def _fill(self, program: Builder, pack: Value) -> None:
        loop, dtype = self._loop, self._loop.problem.dtype
        args = [
            w
            if not w or (loop.problem.network.integers and w.spec.ndim == 2)
            else readable(program, w, dtype, w.spec.ndim == 2)
            for w in self._sources
        ]
        cycles = self._size * loop.itemsize * loop.terms / costs.RNN_FAR_RATE
        workers = useful_threads(cycles, program.machine)
        shares = workers * ceil_div(int(cycles), workers * SLICE_CYCLES)
        kernel = program.module("rnn/pack", dtype).pack(self._blocks, shares)
        program.step(kernel, [pack, *args], shares, workers=workers)


def bias_of(matrix: str) -> str:
    """The kind of a matrix's bias. No slot has the projection's, which therefore packs as zeros."""
    return matrix.replace("weight", "bias")
