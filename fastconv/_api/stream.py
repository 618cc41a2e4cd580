"""Feeds a causal 1-D layer chunk by chunk."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastconv._api.inputs import as_array, as_operand
from fastconv._api.post import Instructions, PostOp
from fastconv._api.stored import PICKLE_FORMAT, check_pickle_format
from fastconv._core.dtypes import Array, DType
from fastconv._core.quantized import Quantized
from fastconv._graph.graph import Graph
from fastconv._graph.ops.conv import Conv, convolve
from fastconv._graph.ops.stream import StreamWindow, join, window_of
from fastconv._graph.values import Value
from fastconv._kernels.calls.frame import Shape
from fastconv._planner.cache import compiled


class StreamState:
    """What a stream remembers of its input. It never changes, so a stream can go on from any earlier one.

    Its cells are ``buffer[start:end]``; where the stride skips cells yet to come, `start` is beyond `end`.
    Only the first successor may append to the same buffer.
    """

    __slots__ = ("_buffer", "_end", "_room", "_start", "_window")

    def __init__(self, window: StreamWindow, buffer: Array, start: int, end: int) -> None:
        self._window, self._buffer, self._start, self._end = window, buffer, start, end
        self._room = {"free": True}  # taken by `pop`, which only one thread can do

    def __reduce__(self) -> tuple[Any, ...]:
        cells: Any = (..., slice(self._start, self._end), *[slice(None)] * self._window.channels_last)
        kept, skipped = self._buffer[cells].copy(order="K"), max(0, self._start - self._end)
        return restored_state, (PICKLE_FORMAT, tuple(self._window), kept, skipped)

    def __repr__(self) -> str:
        return f"<stream state of {max(0, self._end - self._start)} cells>"


def restored_state(version: int, window: tuple[Any, ...], kept: Array, skipped: int) -> StreamState:
    """Rebuild a pickled state of `stream`. It is for `pickle` to call."""
    check_pickle_format("state", version)
    own = StreamWindow(*window)
    return StreamState(own, kept, skipped, kept.shape[-1 - own.channels_last])


# New pickles name it by its public path. Those of earlier releases name it here, so it may not move.
restored_state.__module__, restored_state.__qualname__ = "fastconv", "Conv.restored_state"


def _build(
    op: Conv, w: Any, bias: Value | None, graph: Graph, x: Any, post: Any, *state: Any, **own: Any
) -> list[Value]:
    """`state` is the buffer, the bounds and whether to append. `own` has x's `zero`, and y's `dtype`."""
    window, valid = window_of(op.options)
    causal = op.options._replace(window=op.options.window._replace(padding="causal"))
    chunk, (buffer, bounds, appends) = x if isinstance(x, Value) else x.values, state
    window, dtype = window._replace(zero_point=own["zero"]), own["dtype"]
    cells, following = join(graph, window, causal, chunk, buffer, bounds, appends, op.workers)
    time = chunk.spec.ndim - 1 - window.channels_last
    if cells.shape[time] < window.span:
        valid, cells = causal, chunk.sliced(time, 0, 0)
    op = op._replace(options=valid, dtype=op.dtype if dtype is None else dtype)
    y = convolve(graph, op, cells if x is chunk else x._replace(values=cells), w, bias, post)
    return [y] if following is None else [y, following]


class Stream:
    """The programs of one layer's streams. They share its packed weights."""

    def __init__(self, op: Conv, w: Any, bias: Value | None, ops: Sequence[PostOp]) -> None:
        self.window, self.compiled = window_of(op.options)[0], compiled(partial(_build, op, w, bias))
        for own in ops:
            operands = [i.operand for i in own.instructions if i.operand is not None and not i.per_channel]
            if any((1, 1, *operand.shape)[-1 - self.window.channels_last] != 1 for operand in operands):
                raise ValueError(
                    f"the operand of the layer's {own!r} varies in time; pass its pieces to stream as post="
                )

    def advance(self, chunk: Any, state: Any, post: Instructions, dtype: DType | None) -> tuple[Array, Any]:
        """The chunk's outputs, and the next state."""
        window, time = self.window, -1 - self.window.channels_last
        if isinstance(chunk, Quantized):
            if chunk.axis is not None:
                raise ValueError(f"chunk must have one scale, got one for each index of axis {chunk.axis}")
            window = window._replace(scale=float(chunk.scale), zero_point=int(chunk.zero_point))
            x, chunk = as_operand("chunk", chunk), chunk.values
            as_array("chunk", chunk)
        else:
            x = chunk = as_array("chunk", chunk)
        length = chunk.shape[time] if chunk.ndim > 1 else 0
        buffer: Any
        if state is None:
            buffer, start, end, appends = None, 0, window.span - 1, False
        elif not isinstance(state, StreamState):
            raise TypeError(f"state must be None or what stream returned, got {type(state).__name__}")
        elif state._window != window:
            raise ValueError(
                "state comes from a layer with another kernel, stride or layout, or chunks with another "
                "scale or zero point; start with None"
            )
        else:
            buffer, start, end = state._buffer, state._start, state._end
            fits = end < end + length <= buffer.shape[time] and buffer.dtype == chunk.dtype
            appends = fits and state._room.pop("free", False)
        arguments = x, post, buffer, Shape((start, end)), appends
        results = self.compiled.run(arguments, None, {"zero": window.zero_point, "dtype": dtype})
        if not length:
            return results, state
        left = window.left_over(end + length - start)
        if appends:
            return results, StreamState(window, buffer, end + length - left, end + length)
        return results[0], StreamState(window, results[1], max(0, -left), max(0, left))
