"""Follows time through the views of a graph that was traced on a long signal.

A memory that varies in time is *planes* of equal *frames*. A chunk has the same memory with fewer frames in
each plane, so only the strides that cross planes change. A view may skip frames, split them, or take several.
"""

from math import gcd, prod
from typing import NamedTuple

from fastconv._core.sizes import greater, term_of
from fastconv._graph.ops import shape
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.passes.flow import Flow
from fastconv._graph.streams.chunks import ChunkBuilder, Reader, Signal
from fastconv._graph.streams.counts import Count, Growth, Replay, Unstreamable
from fastconv._graph.values import Memory, Value

MERGED = "a reshape or a concatenation has put several runs of time along one axis"
_SCRAMBLED = "a reshape or a slice that mixes time with another axis"


class Rows(NamedTuple):
    """Where the batch lies in a value: along a dimension, each row taking so many indices in turn."""

    dimension: int
    each: int


class Seen(NamedTuple):
    """A view, as a signal."""

    signal: Signal
    rows: Rows | None
    #: So many runs of time lie one after the other along its dimension, as after a reshape to (N * T, C).
    runs: int = 1


class _Track(NamedTuple):
    memory: Memory  #: of the chunk
    pitch: int  #: of a frame, in bytes
    frames: int  #: in a plane of the long signal
    total: Count
    added: int  #: frames in a plane of the chunk
    row_step: int | None  #: in the long signal, in bytes


class Tracks:
    """The chunk's memory for each one of the trace that varies in time."""

    def __init__(self, builder: ChunkBuilder, flow: Flow, growth: Growth, lengths: Replay) -> None:
        """`lengths` makes a formula of the position from one of the traced length.

        A traced formula may hold only for some remainders of the length, so it is told each signal's count.
        """
        self.builder, self.flow, self.growth, self._lengths = builder, flow, growth, lengths
        self._counted: list[tuple[int, int]] = []  #: each signal's length by the trace, and its true one
        #: For the memory of each recurrent layer's last state, that of its state after this chunk.
        self.last_states: dict[Memory, Memory] = {}
        self._tracks: dict[Memory, _Track] = {}
        #: Signals that no memory holds so far, with the values that they stand for.
        self._pending: dict[Memory, tuple[Value, Seen]] = {}
        self._seen: dict[Value, Seen] = {}

    def holds(self, value: Value) -> bool:
        return value.memory in self._tracks or value.memory in self._pending

    def long_dimensions(self, value: Value) -> list[int]:
        return [i for i, size in enumerate(value.shape) if self.growth.slope(size)]

    def varies(self, value: Value | None) -> bool:
        return value is not None and (self.holds(value) or bool(self.long_dimensions(value)))

    def steady_dimension(self, value: Value) -> int:
        """Of a value that is as long as a signal, but the same at all times."""
        if len(long := self.long_dimensions(value)) > 1 or value.spec.strides[long[0]]:
            raise Unstreamable("it reads a constant that varies in time")
        return long[0]

    def rows_along(self, value: Value, dimension: int | None) -> Rows | None:
        """If the rows of the batch fill that dimension."""
        batch = self.builder.batch
        return None if dimension is None or batch <= 1 else Rows(dimension, value.shape[dimension] // batch)

    def defer(self, value: Value, seen: Seen) -> None:
        """Let a signal stand for a value that fills its memory. It is copied only if a view needs that."""
        self._pending[value.memory] = value, seen
        self._count(value.shape[seen.signal.time], seen.signal.windows().final)

    def _count(self, length: int, final: int) -> None:
        self._lengths.assume(length, final)
        self._counted.append((self._lengths(length), final))

    def lengths(self, size: int) -> int:
        """A traced size as a formula of the position. It may be that of any signal so far."""
        if self.growth.depends(size):
            self.builder.relied_on = tuple(self._counted)
        formula: int = self._lengths(size)
        return formula

    def place(self, y: Value, time: int, total: Count, rows: Rows | None, runs: int = 1) -> Value:
        """The chunk's part of a node's output."""
        frames, pitch, track = y.shape[time] // runs, y.spec.strides[time], self._tracks.get(y.memory)
        if track is None:
            self._count(frames, total.final)
            added = self.builder.added(total)
            memory = Memory(y.memory.size // frames * added)
            row_step = None if rows is None else y.spec.strides[rows.dimension] * rows.each
            track = self._tracks[y.memory] = _Track(memory, pitch, frames, total, added, row_step)
        plane = pitch * frames
        if pitch <= 0 or (pitch, frames) != track[1:3] or y.memory.size % plane or y.offset % plane >= pitch:
            raise Unstreamable("it writes to only a part of time")
        sizes = [track.added * runs if i == time else size for i, size in enumerate(y.shape)]
        return self._in_chunk(y, track, sizes, y.spec.strides, y.offset % plane)

    def _in_chunk(
        self, value: Value, track: _Track, sizes: list[int], strides: tuple[int, ...] | list[int], offset: int
    ) -> Value:
        """`offset` is within the plane in which `value` starts."""
        plane, own = track.pitch * track.frames, []
        for size, stride in zip(sizes, strides, strict=True):
            crosses = bool(self.growth.slope(stride))
            if crosses and size != 1 and stride % plane:
                raise Unstreamable(f"it reads {_SCRAMBLED}")
            own.append(int(stride // plane) * track.pitch * track.added if crosses and size != 1 else stride)
            own[-1] = 0 if crosses and size == 1 else own[-1]
        offset += value.offset // plane * track.pitch * track.added if self.growth.slope(value.offset) else 0
        return Value(value.spec._replace(shape=tuple(sizes), strides=tuple(own)), track.memory, offset)

    def seen(self, view: Value) -> Seen:
        if view not in self._seen:
            self._seen[view] = self._see(view) if self.holds(view) else self._steady(view)
        return self._seen[view]

    def one_run(self, view: Value) -> Seen:
        if (seen := self.seen(view)).runs != 1:
            raise Unstreamable(MERGED)
        return seen

    def _see(self, view: Value) -> Seen:
        long = self.long_dimensions(view)
        if len(long) != 1 or not view.spec.strides[long[0]]:
            if any(view.spec.strides[i] for i in long):
                raise Unstreamable("it reads an array with two axes of time")
            raise Unstreamable("it reads a slice or an index that takes fixed cells of time")
        if view.spec.strides[long[0]] < 0:
            raise Unstreamable("it reads a flip of time")
        if view.memory in self._pending:
            whole, seen = self._pending[view.memory]
            if (found := self._of_pending(view, long[0], whole, seen)) is not None:
                return found
            if view.memory not in self._tracks:
                x = self.builder.plain(seen.signal, order=slowest_first(whole.spec))
                y = self.place(whole, x.time, x.total, seen.rows)
                if y.shape[x.time]:
                    shape.copy(self.builder.graph, x.cells, out=y, workers=self.builder.graph.workers)
        return self._of_track(view, long[0], self._tracks[view.memory])

    def _cropped(self, x: Signal, first: int, length: int, whole: int) -> Signal:
        """From `first` on, to that length of the long signal. `x` has the length `whole` there."""
        if self.growth.slope(length) != self.growth.slope(whole):
            raise Unstreamable("it reads a slice that takes a share of the whole signal")
        limit = None if term_of(whole - length) == (0, first) else self.lengths(length)
        return x._replace(before=x.before - first, limit=limit)

    def _of_pending(self, view: Value, time: int, whole: Value, seen: Seen) -> Seen | None:
        """For a view that only crops time, and arranges the dimensions."""
        x = seen.signal
        pitch, frames = whole.spec.strides[x.time], whole.shape[x.time]
        if view.spec.strides[time] != pitch or view.offset % pitch or self.growth.slope(view.offset):
            return None
        left = [i for i, size in enumerate(whole.shape) if i != x.time and size != 1]
        sizes, strides, places = list(view.shape), [0] * view.spec.ndim, {x.time: time}
        sizes[time], strides[time] = x.cells.shape[x.time], x.cells.spec.strides[x.time]
        for i, own in enumerate(zip(*view.spec[:2], strict=True)):
            if i != time and own[0] != 1:
                twin = next((j for j in left if own == (whole.shape[j], whole.spec.strides[j])), None)
                if twin is None:
                    return None
                left.remove(twin)
                strides[i], places[twin] = x.cells.spec.strides[twin], i
        if left or self.growth.slope(view.shape[time]) != self.growth.slope(frames):
            return None
        rows = seen.rows and seen.rows._replace(dimension=places[seen.rows.dimension])
        x = x._replace(cells=x.cells.view(sizes, strides), time=time, batch=self._batch(view, rows))
        return Seen(self._cropped(x, int(view.offset // pitch), view.shape[time], frames), rows)

    def _rows(self, view: Value, track: _Track) -> Rows | None:
        if (step := track.row_step) is not None:
            for i, (size, stride) in enumerate(zip(*view.spec[:2], strict=True)):
                if size != 1 and 0 < stride <= step < stride * size:
                    is_whole = not step % stride and not stride * size % (step * self.builder.batch)
                    return Rows(i, step // stride) if is_whole else None
        return None

    def _batch(self, view: Value, rows: Rows | None) -> int | None:
        if rows is None or self.growth.slope(size := view.shape[rows.dimension]):
            return None
        return rows.dimension if rows.each * self.builder.batch == size else None

    def _of_track(self, view: Value, time: int, track: _Track) -> Seen:
        """Time counts in *units*: frames, or their equal parts."""
        step, length, rows = view.spec.strides[time], view.shape[time], self._rows(view, track)
        offset = view.offset % (track.pitch * track.frames) if self.growth.slope(view.offset) else view.offset
        if self.growth.slope(step) or self.growth.slope(offset):
            raise Unstreamable(f"it reads {_SCRAMBLED}")
        unit, parts, stride = track.pitch, 1, 1
        if step != unit:
            unit = gcd(int(step), int(unit))
            parts, stride = int(track.pitch) // unit, int(step) // unit
        first, units = int(offset // unit), track.frames * parts
        sizes, strides, gaps = self._without_windows(view, time, unit, offset % unit)
        runs = 1
        if self.growth.slope(length) * stride > self.growth.slope(units):
            if first or gaps or stride > 1 or length % units:
                raise Unstreamable(f"it reads {_SCRAMBLED}")
            runs = length // units
        sizes[time], strides[time] = track.added * parts * runs, unit
        cells = self._in_chunk(view, track, sizes, strides, offset % unit)
        batch = self._batch(view, rows)
        x = Signal(
            cells, time, None if batch in gaps else batch, track.total.mapped(lambda count: count * parts)
        )
        if runs != 1:
            return Seen(x, rows, runs)
        if stride == 1 and not gaps:
            return Seen(self._cropped(x, first, length, units), rows)
        span = 1 + sum((count - 1) * gap for count, gap in gaps.values())
        x = self._cropped(x, first, (length - 1) * stride + span, units)
        return Seen(self._windows(view, x, span, stride, gaps)._replace(batch=batch), rows)

    def _without_windows(
        self, view: Value, time: int, unit: int, offset: int
    ) -> tuple[list[int], list[int], dict[int, tuple[int, int]]]:
        """The sizes and strides of one unit; and of each dimension that spans more, their count and gap."""
        sizes, strides, gaps, low, high = list(view.shape), list(view.spec.strides), {}, offset, offset
        for i, (size, stride) in enumerate(zip(*view.spec[:2], strict=True)):
            if i == time or size <= 1 or not stride or self.growth.slope(stride):
                continue
            if stride >= unit and not stride % unit:
                gaps[i], sizes[i] = (int(size), int(stride // unit)), 1
            elif (
                stride > 0 and (size - 1) * stride >= unit and not unit % stride and not size * stride % unit
            ):
                gaps[i], sizes[i] = (int(size * stride // unit), 1), int(unit // stride)
            low += min(0, stride) * (sizes[i] - 1)
            high += max(0, stride) * (sizes[i] - 1)
        if low < 0 or high >= unit:
            raise Unstreamable(f"it reads {_SCRAMBLED}")
        return sizes, strides, gaps

    def _windows(
        self, view: Value, x: Signal, span: int, stride: int, gaps: dict[int, tuple[int, int]]
    ) -> Signal:
        total = x.windows(span, stride)
        reader = Reader.of_windows(x, total, span, stride, None)
        cells, count = self.builder.read(x, reader), self.builder.added(total)
        step, sizes, strides = cells.spec.strides[x.time], list[int](), list[int]()
        for i, (size, own) in enumerate(zip(*cells.spec[:2], strict=True)):
            taken, gap = (count, stride) if i == x.time else gaps.get(i, (1, 0))
            sizes += taken, 1 if i == x.time else size
            strides += gap * step, own
        wanted, graph = view.sliced(x.time, 0, count).shape, self.builder.graph
        if not prod(wanted):
            return Signal(cells.view(wanted, [0] * len(wanted)), x.time, None, total)
        return Signal(
            shape.reshape(graph, cells.view(sizes, strides), wanted, graph.workers), x.time, None, total
        )

    def _steady(self, value: Value) -> Seen:
        time = self.steady_dimension(value)
        final = greater(0, self.lengths(value.shape[time]))
        total = Count(final, final).lesser(Count(self.builder.clock.position * (1 << 20), final))
        return Seen(Signal(value.sliced(time, 0, self.builder.added(total)), time, None, total), None)
