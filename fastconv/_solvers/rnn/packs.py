"""How the weights of one recurrent layer are packed for the time loop."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from fastconv._heuristics.rnn.forward import TimeLoop
from fastconv._heuristics.rnn.layout import padded
from fastconv._heuristics.rnn.products import FAR_RATE
from fastconv._heuristics.threads import BURST_CYCLES, ceil_div, round_up, useful_threads
from fastconv._solvers.protocol import Target

#: The weights of each slot by their kind, in the type of the arithmetic. Columns lie side by side.
Slots = list[dict[str, NDArray[Any]]]


class Piece(NamedTuple):
    """Rows of one weight, and where their panels start. A vector is a matrix of one column."""

    slot: int
    kind: str
    first_row: int
    rows: int
    columns: int
    gates: int  #: transposes the rows and interleaves so many gates; 0 packs them as they are
    panel: int
    at: int


class Pack:
    """One layer's weights for its input products, or for all the others. A bias precedes its matrix."""

    def __init__(self, loop: TimeLoop, layer: int, of_inputs: bool, panel: int, target: Target) -> None:
        net, backward = loop.problem.network, loop.problem.backward
        self.lanes, self.size = loop.lanes, 0
        self.pieces: tuple[Piece, ...] = ()
        #: Where each direction's stages, by number, and its "peephole" start.
        self.starts: dict[tuple[int, int | str], int] = {}
        for direction in range(net.directions):
            slot = layer * net.directions + direction
            for index, stage in enumerate(loop.stages):
                self.starts[direction, index] = self.size
                first, rows = stage.first_row, stage.gates * stage.width
                if backward:
                    self._add(slot, stage.matrix, first, stage.depth, stage.width, 0, panel)
                elif stage.has_input or not of_inputs:
                    kind = "weight_ih" if of_inputs else stage.matrix
                    depth = net.inputs_of(layer) if of_inputs else stage.depth
                    self._add(slot, bias_of(kind), first, rows, 1, stage.gates, self.lanes)
                    self._add(slot, kind, first, rows, depth, stage.gates, panel)
            if net.peephole and not of_inputs:
                self.starts[direction, "peephole"] = self.size
                self._add(slot, "weight_peephole", 0, 3 * net.hidden, 1, 3, self.lanes)
        self.bytes = self.size * loop.itemsize
        cycles = self.bytes / FAR_RATE
        self.workers = min(
            target.schedule.workers, useful_threads(cycles, target.machine._replace(threads=target.team))
        )
        self.burst, self.shares = 1, self.workers * ceil_div(int(cycles), self.workers * BURST_CYCLES // 4)
        self.write = target.kernel("rnn/matrix").Packer(self, target).run

    def _add(self, slot: int, kind: str, first: int, rows: int, columns: int, gates: int, panel: int) -> None:
        self.pieces += (Piece(slot, kind, first, rows, columns, gates, panel, self.size),)
        if gates:
            rows, columns = columns, gates * round_up(rows // gates, self.lanes)
        self.size += padded(rows * round_up(columns, panel))


def bias_of(matrix: str) -> str:
    """The kind of a matrix's bias. No slot has the projection's, which therefore packs as zeros."""
    return matrix.replace("weight", "bias")
