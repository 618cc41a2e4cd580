"""One chunk of a stream: it is joined to the cells that it still needs, and those get a valid convolution."""

from typing import NamedTuple

import numpy as np

from fastconv._core.dtypes import BYTE, common_type, is_float
from fastconv._core.sizes import greater, lesser
from fastconv._graph.graph import Graph
from fastconv._graph.ops.elementwise import Elementwise
from fastconv._graph.ops.geometry import Options
from fastconv._graph.values import Value


class StreamWindow(NamedTuple):
    """How a causal layer reads a stream. A step reads `span` cells, and moves on by `stride`."""

    span: int
    stride: int
    channels_last: bool
    replicate: bool  #: the first cell stands for those before it, in place of zero
    #: What the cells mean, if the chunks are `Quantized`.
    scale: float = 1.0
    zero_point: int = 0

    def left_over(self, cells: int) -> int:
        """Of so many, those that later steps read; if negative, the cells yet to come that they skip."""
        return cells if cells < self.span else self.span - self.stride + (cells - self.span) % self.stride


def window_of(options: Options) -> tuple[StreamWindow, Options]:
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


def join(
    graph: Graph,
    window: StreamWindow,
    causal: Options,
    chunk: Value,
    buffer: Value | None,
    bounds: tuple[int, ...],
    appends: bool,
    workers: object,
) -> tuple[Value, Value | None]:
    """The state's cells followed by the chunk's; and the next state's buffer, if that is a new one.

    The state's cells are those of `buffer` within `bounds`. If it `appends`, the chunk goes after them.
    """
    time, (start, end) = chunk.spec.ndim - 1 - window.channels_last, bounds
    if buffer is not None:
        before = buffer.sliced(time, 0, chunk.shape[time]) if buffer.spec.ndim == chunk.spec.ndim else buffer
        if before.shape != chunk.shape:
            raise ValueError(
                f"chunk has shape {chunk.shape} but the stream so far needs {before.shape}, of any length; "
                "for another batch, start with state=None"
            )
    axes, extent, *_ = causal.geometry(chunk.shape, "chunk")
    length, dtype = chunk.shape[time], BYTE if chunk.dtype.kind == "b" else chunk.dtype

    def copy(source: Value, target: Value, at: int) -> None:
        graph.add(Elementwise(workers=workers), source, out=target.sliced(time, at, source.shape[time]))

    def new(cells: int) -> Value:
        inner = axes.has_channels_inner(chunk.spec)
        return Value.new(axes.dense(extent._replace(sizes=(cells,)), dtype, inner))

    if not length:
        return chunk, None
    if buffer is None:
        first = chunk.sliced(time, 0, 1) if window.replicate else Value.number(window.zero_point)
        buffer = first.broadcast_to(chunk.sliced(time, 0, end).shape)
    elif appends:
        copy(chunk, buffer, end)
        return buffer.sliced(time, start, greater(0, end + length - start)), None
    elif buffer.dtype != dtype:
        promoted = common_type if is_float(buffer.dtype) or is_float(dtype) else np.result_type
        dtype = promoted(buffer.dtype, dtype)
    kept, skipped = greater(0, end - start), lesser(length, greater(0, start - end))
    cells = kept + length - skipped
    joined, tail = new(cells), greater(0, window.left_over(end + length - start))
    copy(buffer.sliced(time, start, kept), joined, 0)
    copy(chunk.sliced(time, skipped, length - skipped), joined, kept)
    # Short chunks get room to append to, so that a long memory is not copied for each of them.
    following = new(tail + (greater(window.span, 8 * length) if length <= window.span else 0))
    copy(joined.sliced(time, cells - tail, tail), following, 0)
    return joined, following
