"""Builds the graph of one chunk: it joins signals to their histories, and writes those of the next state."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from fastconv._core.dtypes import BOOL, BYTE, DType
from fastconv._core.sizes import greater, term_of
from fastconv._graph.graph import Graph
from fastconv._graph.ops import shape
from fastconv._graph.ops.elementwise import slowest_first, where
from fastconv._graph.streams.counts import Clock, Count, Unstreamable, least
from fastconv._graph.streams.layout import History, Output, StateForm, StateLayout
from fastconv._graph.values import TensorSpec, Value


class Signal(NamedTuple):
    """A tensor that comes in pieces. Padding and cropping are left to whoever reads it."""

    cells: Value  #: those that this chunk adds
    time: int  #: a dimension, like `batch`
    batch: int | None  #: its size is a multiple of the batch, whose rows follow each other along it
    total: Count
    before: int = 0  #: cells of padding; if negative, so many are cropped
    after: int = 0
    fill: Any = 0  #: of the padding; None repeats the first and the last cell
    limit: int | None = None  #: the length to which it is then cropped

    @property
    def is_plain(self) -> bool:
        return not self.before and term_of(self.after) == (0, 0) and self.limit is None

    def windows(self, span: int = 1, stride: int = 1) -> Count:
        """How many fit. None is known before the first cell is, so a stream starts with no output."""
        total = Count(self.total.known + self.before, self.total.final + self.before + self.after)
        if self.limit is not None:
            total = total.lesser(Count(self.limit, self.limit))
        total = total.mapped(lambda cells: (cells - span) // stride + 1)
        if self.before < span - stride or self.limit is not None:
            total = total.mapped(lambda count: greater(0, count))
        if self.before >= span:
            total = total._replace(known=least(total.known, self.total.known * (self.before + 1)))
        return total


class Reader(NamedTuple):
    """Outputs `i` to `j` read the cells from ``first(i)`` to ``stop(j)``, with the ends left out."""

    total: Count  #: of the outputs
    first: Callable[[int], int]
    stop: Callable[[int], int]
    kept: int | None  #: the most cells before a chunk that it reads; None if they must be searched for
    stride: int = 1

    @classmethod
    def of_windows(cls, x: Signal, total: Count, span: int, stride: int, kept: int | None) -> "Reader":
        return cls(
            total, lambda i: i * stride - x.before, lambda i: (i - 1) * stride + span - x.before, kept, stride
        )


class _Wanted(NamedTuple):
    """A history whose width, and perhaps whose length, are yet to be found."""

    history: History
    is_searched: bool
    total: int
    lag: int
    elements: int | None  #: in a cell of the whole batch; None for one in each row
    has_rows: bool


class ChunkBuilder:
    """It gets the same calls twice: in a *survey*, which finds the `layout`, and again after `begin`."""

    def __init__(self, graph: Graph, batch: int) -> None:
        self.graph, self.batch, self.clock = graph, batch, Clock()
        self.is_survey, self.is_flush = True, False
        self.roles: set[str] = set()
        self.outputs: list[Output] = []
        self.relied_on: tuple[tuple[int, int], ...] = ()
        self._wanted: list[_Wanted] = []
        self._starts: list[int] = []
        self._counts: list[int] = []

    def begin(
        self,
        graph: Graph,
        layout: StateLayout,
        position: int,
        length: int,
        is_flush: bool,
        rows: Value,
        logs: Sequence[Value],
    ) -> Value:
        """Build for a chunk from now on. Returns the next state's bytes; `rows` are this state's.

        Each of the `logs` has its history, and then the room for the cells that the chunk adds to it.
        """
        self.graph, self.is_survey, self.is_flush, self._layout = graph, False, is_flush, layout
        self._old, self._new = self.clock.at(position), self.clock.at(position + length)
        self._places, self._logs = iter(layout.places), iter(logs)
        spec = TensorSpec.dense((self.batch if layout.has_rows else 1, layout.form.row_bytes), BYTE)
        self._rows, self._next_rows = rows.view(*spec[:2]), Value.new(spec)
        return self._next_rows

    def bounds(self, total: Count) -> tuple[int, int]:
        """Before and after this chunk."""
        if self.is_survey:
            self._counts += total
            return 0, 0
        return self._old(total.known), self._new(total.final if self.is_flush else total.known)

    def added(self, total: Count) -> int:
        old, new = self.bounds(total)
        return new - old

    def padded(self, x: Signal, before: int, after: int, fill: Any) -> Signal:
        if not before and term_of(after) == (0, 0):
            return x
        if not (x.is_plain or (x.fill == fill and x.before >= 0 and x.limit is None)):
            x = self.plain(x)
        return x._replace(before=x.before + before, after=x.after + after, fill=fill)

    def plain(self, x: Signal, total: Count | None = None, order: Sequence[int] | None = None) -> Signal:
        """With its padding and cropping done; and held back so that it has only this `total`."""
        if x.is_plain and (total is None or total.is_same(x.total)):
            return x
        total = total or x.windows()
        reader = Reader(total, lambda i: i - x.before, lambda i: i - x.before, None)
        return Signal(self.read(x, reader, order), x.time, x.batch, total)

    def read(
        self, x: Signal, reader: Reader, order: Sequence[int] | None = None, channel: int | None = None
    ) -> Value:
        """The cells for this chunk's outputs. A copy has that memory `order`; histories end in `channel`."""
        cells, time = x.cells, x.time
        (seen, known), (done, due) = self.bounds(x.total), self.bounds(reader.total)
        if self.is_survey:
            self._starts += [-reader.first(0)] if reader.first(0) else []
            kept, lag = (
                max(reader.kept or 0, int(x.fill is None)),
                x.total.known - reader.first(reader.total.known),
            )
            history = History(kept, 0, cells.dtype, x.fill, reader.stride)
            self._want(history, x, lag, reader.kept is None)
            if x.fill is None:
                self._want_flag()
            return cells
        stored = self._stored(x, channel)
        kept = stored[0].shape[1] if stored else 0
        has_outputs = bool(due - done)
        tail = greater(0, reader.stop(due) - known) if self.is_flush and has_outputs else 0
        if stored or tail:
            cells = self._joined(x, stored, tail, order or slowest_first(cells.spec), channel)
        if not has_outputs:
            return cells.sliced(time, 0, 0)
        start = reader.first(done)
        return cells.sliced(time, start - seen + kept, reader.stop(due) - start)

    def carried(self, like: TensorSpec, batch: int | None, initial: Value | None) -> tuple[Value, Value]:
        """A recurrent state, and the place for the next. It starts as `initial`, or else as zeros."""
        cells = Value.new(TensorSpec.dense((1, *like.shape), like.dtype))
        x = Signal(cells, 0, None if batch is None else batch + 1, Count(0, 0))
        if self.is_survey:
            self._want(History(1, 0, like.dtype, 0), x)
            if initial is not None:
                self._want_flag()
            return shape.sliced(cells, 0), shape.sliced(cells, 0)
        old, new = cast(tuple[Value, Value], self._stored(x, None))
        if initial is not None:
            old = self._once_started(old, self._by_rows(shape.sliced(initial, None), x, None), True)
        if (state := self._as_signal(old, x, None)) is None:
            self._copy(old, self._by_rows(state := cells, x, None))
        return shape.sliced(state, 0), new

    def carry(self, state: Value, batch: int | None, place: Value) -> None:
        """Write the next state to the place that `carried` gave."""
        if not self.is_survey:
            x = Signal(shape.sliced(state, None), 0, None if batch is None else batch + 1, Count(0, 0))
            self._copy(self._by_rows(x.cells, x, None), place)

    def _want(self, history: History, x: Signal, lag: int = 0, is_searched: bool = False) -> None:
        elements = prod(size for i, size in enumerate(x.cells.shape) if i != x.time)
        has_rows = x.batch is not None or self.batch == 1
        self._wanted.append(_Wanted(history, is_searched, x.total.known, lag, elements, has_rows))

    def _want_flag(self) -> None:
        """It says whether the row has had a cell."""
        self._wanted.append(_Wanted(History(1, 1, BOOL, 0), False, 0, 0, None, True))

    def layout(self) -> StateLayout:
        """What the survey has found."""
        period, settled, steady = self.clock.cycle(self._counts)
        lengths = [own.history.cells for own in self._wanted]
        searched = [(i, own.lag) for i, own in enumerate(self._wanted) if own.is_searched]
        for at in self.clock.scan(steady + period) if searched else ():
            for i, lag in searched:
                lengths[i] = max(lengths[i], int(np.max(at(lag))))
            if any(np.any(np.diff(np.atleast_1d(at(count))) < 0) for count in self._counts[::2]):
                raise Unstreamable("cannot stream a slice that gets shorter when the signal gets longer")
        has_rows = self.batch > 0 and all(
            own.has_rows for own, n in zip(self._wanted, lengths, strict=True) if n
        )
        histories, places = list[History](), list[int | None]()
        for own, cells in zip(self._wanted, lengths, strict=True):
            places.append(len(histories) if cells else None)
            if cells:
                width = 1 if own.elements is None else int(own.elements // (self.batch if has_rows else 1))
                histories.append(own.history._replace(cells=cells, width=width))
        form, totals = StateForm(histories, period, settled), tuple(own.total for own in self._wanted)
        starts, roles = tuple(self._starts), frozenset(self.roles)
        return StateLayout(
            form,
            has_rows,
            tuple(places),
            self.clock,
            totals,
            starts,
            roles,
            tuple(self.outputs),
            self.relied_on,
        )

    def _copy(self, source: Value, target: Value) -> None:
        if not target.spec.is_empty:
            source = source if source.spec.ndim else source.broadcast_to(target.shape)
            shape.copy(self.graph, source, out=target, workers=self.graph.workers)

    def _others(self, x: Signal, channel: int | None) -> list[int]:
        return sorted((i for i in range(x.cells.spec.ndim) if i != x.time), key=lambda i: i == channel)

    def _by_rows(self, value: Value, x: Signal, channel: int | None) -> Value:
        """A value with the dimensions of `x` as histories have them: the rows, time, and then the others."""
        sizes, strides, rows, step = list(value.shape), value.spec.strides, 1, 0
        if self._layout.has_rows and x.batch is not None and self.batch != 1:
            rows, sizes[x.batch] = self.batch, int(sizes[x.batch] // self.batch)
            step = strides[x.batch] * sizes[x.batch]
        order = [x.time, *self._others(x, channel)]
        return value.view([rows, *(sizes[i] for i in order)], [step, *(strides[i] for i in order)])

    def _as_signal(self, value: Value, x: Signal, channel: int | None) -> Value | None:
        """The inverse of `_by_rows`, if strides can say it."""
        order, view = [x.time, *self._others(x, channel)], value.view(value.shape[1:], value.spec.strides[1:])
        view = shape.transpose(view, shape.inverse_order(order))
        if value.shape[0] == 1:
            return view
        sizes, strides, batch = list(view.shape), list(view.spec.strides), cast(int, x.batch)
        if sizes[batch] != 1:
            return None
        sizes[batch], strides[batch] = value.shape[0], value.spec.strides[0]
        return view.view(sizes, strides)

    def _stored(self, x: Signal, channel: int | None) -> tuple[Value, Value] | None:
        """By rows: its history; and the place of the next, or else the whole log."""
        if (place := next(self._places)) is None:
            return None
        rows, _, *others = self._by_rows(x.cells, x, channel).shape
        return self._views(place, rows, others, x.cells.shape[x.time])

    def _views(self, place: int, rows: int, others: Sequence[int], added: int) -> tuple[Value, Value]:
        (cells, _, dtype, *_), offset = self._layout.form.histories[place], self._layout.form.offsets[place]
        sizes = (rows, cells, *others)
        strides = TensorSpec.dense(sizes[1:], dtype).strides
        if offset is not None:
            strides = (self._layout.form.row_bytes, *strides)
            return self._rows.view(sizes, strides, offset, dtype), self._next_rows.view(
                sizes, strides, offset, dtype
            )
        log = next(self._logs)
        assert log.shape[1] == cells + (0 if self.is_flush else added)
        log = log.view((rows, log.shape[1], *others), (log.spec.strides[0], *strides))
        return log.sliced(1, 0, cells), log

    def _once_started(self, old: Value, first: Value | None, starts: bool) -> Value:
        """`old` in the rows that have had a cell, and `first` in the others."""
        flag, next_flag = self._views(
            cast(int, next(self._places)), old.shape[0], [1] * (old.spec.ndim - 2), 0
        )
        self._copy(_number(True, BOOL) if starts else flag, next_flag)
        return old if first is None else where(self.graph, flag, old, first, self.graph.workers)

    def _joined(
        self,
        x: Signal,
        stored: tuple[Value, Value] | None,
        tail: int,
        order: Sequence[int],
        channel: int | None,
    ) -> Value:
        """The history, the new cells, and a `tail` of padding. It writes the next history too."""
        cells, time, length = x.cells, x.time, x.cells.shape[x.time]
        kept = stored[0].shape[1] if stored else 0
        is_log = stored is not None and stored[0].memory is stored[1].memory
        if stored and is_log and not self.is_flush:
            self._copy(self._by_rows(cells, x, channel), stored[1].sliced(1, kept, length))
            if (log := self._as_signal(stored[1], x, channel)) is not None:
                return log
        sizes = (*cells.shape[:time], kept + length + tail, *cells.shape[time + 1 :])
        joined = Value.new(TensorSpec.dense(sizes, cells.dtype, order))
        if stored:
            old = stored[0]
            if x.fill is None:
                first = self._by_rows(cells.sliced(time, 0, 1), x, channel) if length else None
                old = self._once_started(old, first, first is not None)
            self._copy(old, self._by_rows(joined.sliced(time, 0, kept), x, channel))
        self._copy(cells, joined.sliced(time, kept, length))
        if tail:
            padding = joined.sliced(time, kept + length, tail)
            if x.fill is not None:
                self._copy(_number(x.fill, cells.dtype), padding)
            else:
                last = cells.sliced(time, length - 1, 1) if length else self._last(old, x, channel)
                self._copy(last.broadcast_to(padding.shape), padding)
        if stored and not (is_log or self.is_flush):
            self._copy(self._by_rows(joined.sliced(time, length, kept), x, channel), stored[1])
        return joined

    def _last(self, history: Value, x: Signal, channel: int | None) -> Value:
        last = Value.new(TensorSpec.dense(x.cells.sliced(x.time, 0, 1).shape, history.dtype))
        self._copy(history.sliced(1, history.shape[1] - 1, 1), self._by_rows(last, x, channel))
        return last


def _number(number: Any, dtype: DType) -> Value:
    return Value.of(np.array(number, dtype))
