"""Feeds a causal 1-D layer chunk by chunk: each chunk is joined to the cells that it still needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._api.inputs import Array, common_type, is_float
from fastconv._api.post import Op
from fastconv._api.stored import PICKLE_FORMAT, check_pickle_format
from fastconv._graph.ops.geometry import Options


class StreamWindow(NamedTuple):
    """How a causal layer reads a stream. A step reads `span` cells, and moves on by `stride`."""

    span: int
    stride: int
    channels_last: bool
    replicate: bool  #: the first cell stands for those before it, in place of zero
    #: What the cells mean, if the chunks are `Quantized`.
    scale: float = 1.0
    zero_point: int = 0

    def cells(self, start: int, end: int) -> tuple[Any, ...]:
        """An index along time."""
        return (..., slice(start, end), slice(None)) if self.channels_last else (..., slice(start, end))


def framing_of(options: Options) -> tuple[StreamWindow, Options]:
    """Also the options of the layer that gives a chunk's result from the joined cells."""
    window, mode = options.window, options.padding_mode
    if len(window.kernel) != 1:
        raise ValueError(f"stream needs a 1-D layer, but w has shape {options.w_shape}")
    (span,), (stride,) = window.span, window.stride
    if options.transposed:
        if window.padding != "causal" or options.output_padding != (0,):
            raise ValueError(
                f'stream needs padding="causal" and no output_padding, got padding={window.padding!r} '
                f"and output_padding={options.output_padding}"
            )
        earlier = (span - 1) // stride
        trimmed = window._replace(padding=((earlier * stride, max(0, span - stride)),))
        inner = options._replace(window=trimmed, output_padding=(max(0, stride - span),))
        return StreamWindow(earlier + 1, 1, options.channels_last, False), inner
    if window.padding not in ("causal", ((span - 1, 0),)):
        raise ValueError(f'stream needs padding="causal", got padding={window.padding!r}')
    if mode not in ("zeros", "replicate") and span > 1:
        raise ValueError(
            f'padding_mode={mode!r} needs cells that have not come yet; stream with "zeros" or "replicate"'
        )
    inner = options._replace(window=window._replace(padding="valid"), padding_mode="zeros")
    return StreamWindow(span, stride, options.channels_last, mode == "replicate"), inner


def check_timeless(ops: Sequence[Op], framing: StreamWindow) -> None:
    for op in ops:
        operands = [i.operand for i in op.instructions if i.operand is not None and not i.per_channel]
        if any((1, 1, *operand.shape)[-1 - framing.channels_last] != 1 for operand in operands):
            raise ValueError(
                f"the operand of the layer's {op!r} varies in time; pass its pieces to stream as post="
            )


class StreamState:
    """What a stream remembers of its input. It never changes, so a stream can go on from any earlier one.

    Its cells are ``buffer[start:end]``; where the stride skips cells yet to come, `start` is beyond `end`.
    The first successor appends to the same buffer, so that a long memory is not copied for each chunk.
    """

    __slots__ = ("_buffer", "_end", "_framing", "_room", "_start")

    def __init__(self, framing: StreamWindow, buffer: Array, start: int, end: int) -> None:
        self._framing, self._buffer, self._start, self._end = framing, buffer, start, end
        self._room = [True]  # taken by `pop`, which only one thread can do

    def _take_room(self) -> bool:
        try:
            return self._room.pop()
        except IndexError:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        kept = self._buffer[self._framing.cells(self._start, self._end)].copy(order="K")
        return restored_state, (PICKLE_FORMAT, tuple(self._framing), kept, max(0, self._start - self._end))

    def __repr__(self) -> str:
        return f"<stream state of {max(0, self._end - self._start)} cells>"


def restored_state(version: int, framing: tuple[Any, ...], kept: Array, skipped: int) -> StreamState:
    """Pickles name this function and its module, so neither may move."""
    check_pickle_format("state", version)
    own = StreamWindow(*framing)
    return StreamState(own, kept, skipped, kept.shape[-1 - own.channels_last])


def _with_length(like: Array, framing: StreamWindow, length: int, dtype: Any) -> Array:
    shape = list(like.shape)
    shape[-1 - framing.channels_last] = length
    return np.empty_like(like, dtype, shape=shape)


def _check_state(framing: StreamWindow, chunk: Array, state: object) -> None:
    if not isinstance(state, StreamState):
        raise TypeError(f"state must be None or what stream returned, got {type(state).__name__}")
    if state._framing != framing:
        raise ValueError(
            "state comes from a layer with another kernel, stride or layout, or chunks with another scale "
            "or zero point; start with None"
        )
    now, before = list(chunk.shape), list(state._buffer.shape)
    if len(now) == len(before):
        before[-1 - framing.channels_last] = now[-1 - framing.channels_last]
    if now != before:
        raise ValueError(
            f"chunk has shape {chunk.shape} but the stream so far needs {tuple(before)}, of any length; "
            "for another batch, start with state=None"
        )


def advance(
    framing: StreamWindow, chunk: Array, state: StreamState | None
) -> tuple[Array | None, StreamState | None]:
    """The cells that give this chunk's outputs, None if it has none; and the next state."""
    if state is not None:
        _check_state(framing, chunk, state)
    span, stride, last, replicate, _, zero = framing
    length, cells = chunk.shape[-1 - last], framing.cells
    if not length:
        return None, state
    if state is None:
        padding = _with_length(chunk, framing, span - 1, chunk.dtype)
        padding[...] = chunk[cells(0, 1)] if replicate else zero
        state = StreamState(framing, padding, 0, span - 1)
    buffer, start, end = state._buffer, state._start, state._end
    if end + length > buffer.shape[-1 - last] or buffer.dtype != chunk.dtype or not state._take_room():
        kept = max(0, end - start)
        promote = common_type if is_float(buffer.dtype) or is_float(chunk.dtype) else np.result_type
        dtype = chunk.dtype if buffer.dtype == chunk.dtype else promote(buffer.dtype, chunk.dtype)
        room = max(span, 8 * length) if length <= span else 0
        joined = _with_length(chunk, framing, kept + length + room, dtype)
        joined[cells(0, kept)] = buffer[cells(start, end)]
        buffer, start, end = joined, max(0, start - end), kept
    buffer[cells(end, end + length)] = chunk
    end += length
    steps = max(0, (end - start - span) // stride + 1)
    window = buffer[cells(start, end)] if steps else None
    start += steps * stride
    if length > span:  # a long chunk must not stay alive for the sake of its tail
        buffer = buffer[cells(start, end)].copy(order="K")
        start, end = max(0, start - end), max(0, end - start)
    return window, StreamState(framing, buffer, start, end)
