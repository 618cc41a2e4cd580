"""`StreamState`: what a stream remembers, as a value."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._api.stored import check_pickle_format
from fastconv._core import checks
from fastconv._core.dtypes import Array, DType
from fastconv._graph.streams.layout import History, StateForm, batch_axis

#: tests/test_stored_data.py spells it out. Format 1 was that of a single layer.
STATE_FORMAT = 2


class Chunks(NamedTuple):
    """What all chunks of a stream have in common."""

    shape: tuple[int, ...]  #: with 0 for time
    time: int
    dtype: DType
    #: The scale and the zero point, if they are `Quantized`.
    scale: float = 1.0
    zero_point: int = 0

    @property
    def batch_axis(self) -> int | None:
        return batch_axis(self.shape, self.time)

    @property
    def is_empty(self) -> bool:
        return self.batch_axis is not None and not self.shape[self.batch_axis]

    def with_size(self, axis: int | None, size: int) -> tuple[int, ...]:
        return tuple(size if i == axis else own for i, own in enumerate(self.shape))


class Log(NamedTuple):
    """A long history: the cells before `end`. Only its first successor may append to the same array."""

    array: Array
    end: int
    room: dict[str, bool]  #: taken by `pop`, which only one thread can do

    def extended(self, kept: int, added: int) -> "Log":
        """With room for so many more cells, which the caller fills."""
        array, end, room = self
        if not added:
            return self
        if end + added > array.shape[1] or not room.pop("free", False):
            cells = kept + (max(kept, 4 * added) if added <= kept else added)
            array, end = np.empty((len(array), cells, array.shape[2]), array.dtype), kept
            array[:, :kept] = self.array[:, self.end - kept : self.end]
        return Log(array, end + added, {"free": True})

    def trimmed(self, kept: int) -> "Log":
        """A long chunk must not stay alive for the sake of its tail."""
        return Log(self.array[:, self.end - kept : self.end].copy(), kept, {})


class StreamState:
    """What a stream remembers of its signal. The `stream` methods return one.

    It never changes, so a stream can go on from any earlier state, also in another thread, or after
    pickling. It has a row for each signal of the batch. A server moves its clients in and out of a batch
    with `select`, `stack` and `reset`, which return new states.

    Examples
    --------
    >>> import fastconv as fc
    >>> layer = fc.Conv([[[1.0, 10]]], padding="causal")
    >>> _, first = layer.stream([[[1.0]]])
    >>> _, second = layer.stream([[[2.0]]])
    >>> both = fc.StreamState.stack([first, second])
    >>> layer.stream([[[5.0]], [[5.0]]], both.reset([0]))[0].ravel()
    array([50., 52.])
    """

    __module__ = "fastconv"  # pickles name the public class
    __slots__ = ("_chunks", "_form", "_has_rows", "_is_new", "_logs", "_plan", "_position", "_rows")
    _chunks: Chunks
    _form: StateForm
    _has_rows: bool
    _is_new: bool  #: it has had only empty chunks
    _logs: Sequence[Log]
    _plan: Any  #: of the stream that made it, which then need not check it again
    _position: int
    _rows: Array  #: the bytes of the histories that are not logs

    def __init__(self) -> None:
        raise TypeError("a StreamState comes from a stream method; start a stream with state=None")

    def _fill(
        self, chunks: Chunks, form: StateForm, has_rows: bool, position: int, arrays: Sequence[Array]
    ) -> "StreamState":
        self._chunks, self._form, self._has_rows, self._position = chunks, form, has_rows, position
        self._is_new, self._plan = False, None
        self._rows, self._logs = np.empty((row_count(chunks, has_rows), form.row_bytes), np.uint8), []
        for own in form.histories:
            if own.is_log:
                self._logs += [Log(np.empty((len(self._rows), *own[:2]), own.dtype), own.cells, {})]
        for target, array in zip(self._arrays(), arrays, strict=True):
            if target.shape != array.shape:
                raise ValueError(f"a state's history has shape {array.shape} but must have {target.shape}")
            target[...] = array
        return self

    def _arrays(self) -> list[Array]:
        """Views of the histories."""
        arrays, logs = [], iter(self._logs)
        for own, offset in zip(self._form.histories, self._form.offsets, strict=True):
            if offset is None:
                array, end, _ = next(logs)
                arrays.append(array[:, end - own.cells : end])
            else:
                cells = self._rows[:, offset : offset + own.row_bytes].view(own.dtype)
                arrays.append(cells.reshape(len(self._rows), own.cells, own.width))
        return arrays

    def _followed_by(self, position: int, rows: Array, logs: Sequence[Log]) -> "StreamState":
        state = StreamState.__new__(StreamState)
        state._chunks, state._form, state._has_rows = self._chunks, self._form, self._has_rows
        state._is_new, state._plan = False, self._plan
        state._position, state._rows, state._logs = position, rows, logs
        return state

    def _with_rows(self, rows: int, arrays: Sequence[Array]) -> "StreamState":
        chunks = self._chunks._replace(shape=self._chunks.with_size(self._chunks.batch_axis, rows))
        return new_state(chunks, self._form, True, self._position, arrays)

    def _indices(self, rows: Any) -> Array:
        every = np.arange(self.batch)
        if isinstance(rows, tuple | range):
            rows = list(rows)
        try:
            return np.ravel(every[rows])
        except IndexError as error:
            raise IndexError(f"rows must index the state's {self.batch} rows: {error}") from None

    @property
    def batch(self) -> int:
        """The number of rows."""
        if self._chunks.is_empty:
            return 0
        if not self._has_rows or self._chunks.batch_axis is None:
            raise ValueError(
                "this state has no rows: its chunks have no batch axis, or the network does not keep the "
                "batch's signals apart"
            )
        return len(self._rows)

    def select(self, rows: ArrayLike | slice) -> "StreamState":
        """The state of some rows, in the order given.

        Parameters
        ----------
        rows : int, slice, sequence of ints, or mask
            A row may come twice, which forks its stream.

        Returns
        -------
        StreamState
            For chunks with that many rows.
        """
        indices = self._indices(rows)
        return self._with_rows(len(indices), [array[indices] for array in self._arrays()])

    def reset(self, rows: ArrayLike | slice) -> "StreamState":
        """The state in which some rows start a new signal, and the others go on.

        Parameters
        ----------
        rows : int, slice, sequence of ints, or mask
            The rows that start anew.

        Returns
        -------
        StreamState
            All rows give equally many outputs for a chunk, so the others must be in step with a new stream:
            a whole number of strides into their signals, and in a network that holds back no output.
            Otherwise `ValueError` is raised.
        """
        indices, form = self._indices(rows), self._form
        if len(np.unique(indices)) == self.batch:
            return initial_state(self._chunks, form, True)
        if self._position and len(indices):
            raise ValueError(
                f"cannot reset a row, since the others are not in step with a new stream. {_in_step(form)}; "
                "start the new stream by itself, and stack it once it is"
            )
        state = self._with_rows(self.batch, self._arrays())
        for array, history in zip(state._arrays(), form.histories, strict=True):
            array[indices] = history.fill or 0
        return state

    @staticmethod
    def stack(states: Iterable["StreamState"]) -> "StreamState":
        """One state with the rows of several, in their order.

        Parameters
        ----------
        states : iterable of StreamState
            Of one layer, chain or network. They must be in step, so that a chunk gives equally many outputs
            in each row: equally far into a stride, and past any start in which outputs are held back.

        Returns
        -------
        StreamState
            For chunks with all of those rows.
        """
        states = list(states)
        for state in states:
            if not isinstance(state, StreamState):
                raise TypeError(
                    f"states must be what stream returned, got {checks.shown(state)}; "
                    "for a new stream's state, stream an empty chunk"
                )
        if not states:
            raise ValueError("states must hold at least one state")
        states = [state for state in states if state.batch] or states[:1]
        first, rows = states[0], sum(state.batch for state in states)
        kinds = {(own._form.signature, own._with_rows_left_out()) for own in states}
        if len(kinds) > 1:
            raise ValueError("the states come from different networks, or from chunks of different kinds")
        if any(state._position != first._position for state in states):
            raise ValueError(f"cannot stack states that are not in step. {_in_step(first._form)}")
        columns = zip(*(state._arrays() for state in states), strict=True)
        return first._with_rows(rows, [np.concatenate(column) for column in columns])

    def _with_rows_left_out(self) -> Chunks:
        return self._chunks._replace(shape=self._chunks.with_size(self._chunks.batch_axis, 0))

    def __getstate__(self) -> dict[str, Any]:
        form = self._form
        histories = [
            (array.copy(), own.fill, own.stride)
            for array, own in zip(self._arrays(), form.histories, strict=True)
        ]
        cycle = {"position": self._position, "period": form.period, "settled": form.settled}
        chunks = self._chunks._asdict()
        return {"format": STATE_FORMAT, **chunks, "has_rows": self._has_rows, **cycle, "histories": histories}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_format("state", state.get("format"), STATE_FORMAT)
        stored, arrays = state["histories"], [own[0] for own in state["histories"]]
        histories = [History(a.shape[1], a.shape[2], a.dtype, fill, stride) for a, fill, stride in stored]
        form = StateForm(histories, checks.integer("period", state["period"], 1), state["settled"])
        position = form.reduced(checks.integer("position", state["position"], 0))
        self._fill(
            Chunks(*(state[name] for name in Chunks._fields)), form, state["has_rows"], position, arrays
        )

    def __repr__(self) -> str:
        size = sum(array.nbytes for array in self._arrays())
        shape = ", ".join(
            "time" if i == self._chunks.time else str(n) for i, n in enumerate(self._chunks.shape)
        )
        return f"<StreamState of {size} bytes, for chunks of shape ({shape})>"


def _in_step(form: StateForm) -> str:
    alike = f"differ by a multiple of {form.period}"
    rule = f"are equal, or both at least {form.settled} and {alike}" if form.settled else alike
    rule = f"are equal, or both at least {form.settled}" if form.period == 1 else rule
    return f"Streams are in step if the lengths of their signals so far {rule}"


def row_count(chunks: Chunks, has_rows: bool) -> int:
    return chunks.shape[chunks.batch_axis] if has_rows and chunks.batch_axis is not None else 1


def new_state(
    chunks: Chunks, form: StateForm, has_rows: bool, position: int, arrays: Sequence[Array]
) -> StreamState:
    """It copies the arrays, in the types of the form."""
    return StreamState.__new__(StreamState)._fill(chunks, form, has_rows, position, arrays)


def initial_state(chunks: Chunks, form: StateForm, has_rows: bool) -> StreamState:
    rows = row_count(chunks, has_rows)
    arrays = [np.broadcast_to(np.array(own.fill or 0, own.dtype), (rows, *own[:2])) for own in form.histories]
    return new_state(chunks, form, has_rows, 0, arrays)


def restored_state(version: int, window: tuple[Any, ...], kept: Array, skipped: int) -> StreamState:
    """Rebuild a state of `stream` that was pickled in format 1. It is for `pickle` to call."""
    check_pickle_format("state", version)
    span, stride, channels_last, replicate, scale, zero_point = window
    time = kept.ndim - 1 - channels_last
    chunks = Chunks((*kept.shape[:time], 0, *kept.shape[time + 1 :]), time, kept.dtype, scale, zero_point)
    cells = (kept if channels_last else kept.swapaxes(-1, -2))[(None,) * (3 - kept.ndim)]
    rows, count, width = cells.shape
    histories = [History(span - 1, width, kept.dtype, None if replicate else zero_point, stride)] * (span > 1)
    arrays = [np.pad(cells, [(0, 0), (span - 1 - count, 0), (0, 0)])] * (span > 1)
    if replicate and span > 1:
        histories.append(History(1, 1, np.dtype(bool), 0))
        arrays.append(np.ones((rows, 1, 1), bool))
    position = (count - skipped - span + 1) % stride
    return new_state(chunks, StateForm(histories, stride, 0), kept.ndim == 3, position, arrays)
