"""What a stream remembers, and where that lies in its state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.dtypes import DType
from fastconv._graph.streams.counts import Clock

#: A history of so many cells is a *log*: an array of its own, which chunks are appended to. Shorter ones are
#: copied for each chunk, and share one array of bytes.
SHORTEST_LOG = 64
_ALIGNMENT = 16


def batch_axis(shape: Sequence[int], time: int) -> int | None:
    """Of a chunk. Whether its layers take that axis for their batch is yet to be seen."""
    return int(time == 0) if len(shape) > 1 else None


class History(NamedTuple):
    """The latest `cells` of one signal. Each row of the batch has an array (cells, width) of them."""

    cells: int
    width: int
    dtype: DType
    fill: Any  #: the number that precedes the signal; None if its first cell does
    stride: int = 1  #: of the window that reads it

    @property
    def is_log(self) -> bool:
        return self.cells >= SHORTEST_LOG and self.fill is not None

    @property
    def row_bytes(self) -> int:
        return self.cells * self.width * self.dtype.itemsize


class StateForm:
    """What a state must share with a stream to continue it.

    From the position `settled` on, those that are a `period` apart are alike.
    """

    __slots__ = ("geometry", "histories", "logs", "offsets", "period", "row_bytes", "settled", "signature")

    def __init__(self, histories: Sequence[History], period: int, settled: int) -> None:
        self.histories, self.period, self.settled = tuple(histories), period, settled
        self.logs = [own.cells for own in histories if own.is_log]
        #: In a row of bytes; None for a log.
        self.offsets: list[int | None] = []
        size = 0
        for history in histories:
            self.offsets.append(None if history.is_log else size)
            size += 0 if history.is_log else -(-history.row_bytes // _ALIGNMENT) * _ALIGNMENT
        self.row_bytes = max(size, _ALIGNMENT)
        #: All but the types, as text, in which a NaN equals itself.
        self.geometry = repr(
            ([(*own[:2], _number(own.fill), own.stride) for own in histories], period, settled)
        )
        self.signature = self.geometry + repr([np.dtype(own.dtype) for own in histories])

    def reduced(self, position: int) -> int:
        """The first position that is like this one."""
        return position if position < self.settled else self.settled + (position - self.settled) % self.period


def _number(fill: Any) -> float | None:
    return None if fill is None else float(fill)


class Output(NamedTuple):
    """The counts of a traced result."""

    known: int
    final: int
    traced: int  #: the length that the trace gives it. It is right wherever the same trace would be made


class StateLayout(NamedTuple):
    """Of a stream, for a class of batches."""

    form: StateForm
    has_rows: bool  #: whether each history keeps the rows of the batch apart. If not, all are in one row
    #: For each history that the stream asks for in turn, its index in the form; None if it needs no cell.
    places: tuple[int | None, ...]
    clock: Clock
    totals: tuple[int, ...]  #: the known count of the signal of each history that is asked for
    starts: tuple[int, ...]  #: the left paddings, and less than 0 the crops, of the signals that are read
    roles: frozenset[str]  #: what layers take time for: "time", an earlier spatial axis ("height"), "batch"
    outputs: tuple[Output, ...]
    #: The traced and the true length of each signal by which a slice or a padding may be sized.
    relied_on: tuple[tuple[int, int], ...]

    def is_too_short(self, position: int) -> bool:
        """Whether a crop takes more than there is, so that the trace misjudges a later signal's length."""
        at, is_emptied = self.clock.at(position), False
        for traced, true in self.relied_on:
            if is_emptied and at(true) > max(0, at(traced)):
                return True
            is_emptied = is_emptied or at(traced) < 0
        return False

    def outputs_at(self, position: int) -> list[Output]:
        at = self.clock.at(position)
        return [Output(*map(at, output)) for output in self.outputs]

    def counts(self, position: int) -> list[int]:
        """Of the signals that have histories."""
        at = self.clock.at(position)
        return [at(total) for total, place in zip(self.totals, self.places, strict=True) if place is not None]

    def log_counts(self, position: int) -> list[int]:
        return [n for n, own in zip(self.counts(position), self.form.histories, strict=True) if own.is_log]
