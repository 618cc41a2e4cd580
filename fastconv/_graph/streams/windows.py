"""Convolutions and pools on a chunk: the same op without padding in time, on the cells that it reads."""

from math import inf, prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastconv._core.dtypes import is_float
from fastconv._core.sizes import fixed, greater
from fastconv._graph.ops.axes import AxisMap, image_order
from fastconv._graph.ops.conv import FEWEST_INNER_CHANNELS, Conv
from fastconv._graph.ops.pool import Pool
from fastconv._graph.ops.quantized import IntegerConv
from fastconv._graph.ops.window import Pads, SlidingWindow, is_sequence, per_axis
from fastconv._graph.streams.chunks import ChunkBuilder, Reader, Signal
from fastconv._graph.streams.counts import Count, Unstreamable
from fastconv._graph.values import Value
from fastconv._heuristics.elastic import MOST_TAPS, SHORT_CHUNK, SHORT_CHUNK_ALONE, steady_outputs

AnyConv = TypeVar("AnyConv", Conv, IntegerConv)
_LONG = 1 << 41


class Image(NamedTuple):
    """A signal as the input of a sliding window."""

    axes: AxisMap
    axis: int  #: the spatial axis that is time
    sizes: tuple[int, ...]  #: with 1 for time

    @classmethod
    def of(cls, x: Signal, rank: int, channels_last: bool) -> "Image":
        axes = AxisMap.of("x", x.cells.shape, rank, channels_last, "the kernel")
        sizes = axes.extent(x.cells.sliced(x.time, 0, 1).shape).sizes
        return cls(axes, x.time - axes.has_batch - (not channels_last), fixed(sizes))

    def with_pads(self, pads: Pads, before: int = 0, after: int = 0) -> Pads:
        return (*pads[: self.axis], (before, after), *pads[self.axis + 1 :])

    def rows_of(self, x: Signal) -> Signal:
        """Only the op's own batch has rows."""
        return x if self.axes.has_batch and x.batch == 0 else x._replace(batch=None)

    def read(self, builder: ChunkBuilder, x: Signal, reader: Reader) -> Value:
        axes, cells = self.axes, x.cells
        builder.roles.add("time" if self.axis == len(self.sizes) - 1 else "height")
        inner = axes.channels_last or cells.shape[axes.channel_dimension] >= FEWEST_INNER_CHANNELS
        if cells.memory.slot is not None and not builder.is_survey and cells.shape[x.time] > 1:
            inner = axes.has_channels_inner(cells.spec)
        return builder.read(
            self.rows_of(x), reader, image_order(axes.kernel_axes, inner), axes.channel_dimension
        )

    def slide(
        self, builder: ChunkBuilder, x: Signal, span: int, stride: int, most: Count | None = None
    ) -> tuple[Value, Count]:
        """The cells of this chunk's windows, and the count of all."""
        total = x.windows(span, stride) if most is None else x.windows(span, stride).lesser(most)
        kept = max(span - 1, x.before) if x.limit is None and most is None else None
        reader = Reader.of_windows(x, total, span, stride, kept)
        return self.read(builder, x, reader), total


def _pads(window: SlidingWindow, image: Image) -> Pads:
    span, stride = window.span[image.axis], window.stride[image.axis]
    if window.padding == "same" and max(0, span - stride) // 2 != (span - 1) // 2:
        raise Unstreamable(
            'with this stride, where padding="same" starts depends on the length of the whole signal; '
            "give the padding in cells"
        )
    return window.pads(image.sizes)


def convolved(
    builder: ChunkBuilder,
    op: AnyConv,
    x: Signal,
    zero: int,
    most: Count | None = None,
    is_alone: bool = False,
) -> tuple[AnyConv, Value, Count]:
    """The op and the input that give this chunk's outputs, and the count of all, which is at `most` that.

    If the chunk has no outputs, the input is empty.
    """
    options = op.options
    image = Image.of(x, len(options.window.kernel), options.channels_last)
    op, cells, total = (_transposed if options.transposed else _forward)(builder, op, x, image, zero, most)
    _, strides, dilations, _ = options.window
    cycle = strides[image.axis] if options.transposed else 1
    outputs, steady = (
        (builder.added(total) + cycle - 1) // cycle,
        steady_outputs(MOST_TAPS, dilations[image.axis]),
    )
    # Only direct solvers serve all short lengths with one plan.
    short = SHORT_CHUNK_ALONE if is_alone and prod(options.window.kernel) <= MOST_TAPS else SHORT_CHUNK
    if op.method == "auto" and (outputs < short or outputs <= steady):
        op = op._replace(method="direct")
    elif "winograd" in str(op.method) and outputs <= steady:
        int(outputs)
    return op, cells, total


def _forward(
    builder: ChunkBuilder, op: AnyConv, x: Signal, image: Image, zero: int, most: Count | None
) -> tuple[AnyConv, Value, Count]:
    window, mode = op.options.window, op.options.padding_mode
    pads = _pads(window, image)
    if mode not in ("zeros", "replicate") and any(pads[image.axis]):
        raise Unstreamable(
            f'padding_mode={mode!r} needs cells that have not come yet; stream with "zeros" or "replicate"'
        )
    x = builder.padded(image.rows_of(x), *pads[image.axis], zero if mode == "zeros" else None)
    cells, total = image.slide(builder, x, window.span[image.axis], window.stride[image.axis], most)
    options = op.options._replace(window=window._replace(padding=image.with_pads(pads)))
    return op._replace(options=options), cells, total


def _transposed(
    builder: ChunkBuilder, op: AnyConv, x: Signal, image: Image, zero: int, most: Count | None
) -> tuple[AnyConv, Value, Count]:
    """Output `i` is cell ``i + trim`` of the untrimmed result. Zeros stand for input beyond either end."""
    axis: int = image.axis
    window = op.options.window
    span, stride, extra = window.span[axis], window.stride[axis], list(op.options.output_padding or ())
    sizes = (*image.sizes[:axis], _LONG, *image.sizes[axis + 1 :])
    pads, outputs = window.transposed_outputs(sizes, tuple(extra))
    trim, surplus, earlier = pads[axis][0], outputs[axis] - _LONG * stride, (span - 1) // stride
    x, held = builder.plain(image.rows_of(x))._replace(fill=zero), max(trim, -surplus)
    total = Count(x.total.known * stride - held, x.total.final * stride + surplus)
    total = total.mapped(lambda count: greater(0, count)) if held else total
    reader = Reader(
        total if most is None else total.lesser(most),
        lambda i: (i + trim) // stride - earlier,
        lambda i: (i + trim + stride - 1) // stride,
        earlier + (held - trim + stride - 1) // stride if most is None else None,
    )
    cells, (done, due) = image.read(builder, x, reader), builder.bounds(reader.total)
    if due - done:
        trims = [
            earlier * stride + int((done + trim) % stride),
            span - stride + int((0 - due - trim) % stride),
        ]
        for i, (_, after) in enumerate(pads):  # a named padding may give more than the untrimmed result
            reach = (sizes[i] - 1) * window.stride[i] + window.span[i] - pads[i][0] - after
            extra[i] = max(0, -trims[1]) if i == axis else outputs[i] - reach
        padding = image.with_pads(pads, trims[0], max(0, trims[1]))
        options = op.options._replace(window=window._replace(padding=padding), output_padding=tuple(extra))
        op = op._replace(options=options)
    return op, cells, reader.total


def pooled(builder: ChunkBuilder, op: Pool, x: Signal, zero: int) -> tuple[Pool, Value, Count, Value | None]:
    """As `convolved`; and what the result must be divided by, if a mean leaves out its padding."""
    rank = len(op.size) if is_sequence(op.size) else x.cells.spec.ndim - 2
    kernel, image = per_axis("size", op.size, rank), Image.of(x, rank, op.channels_last)
    window = SlidingWindow.of(kernel, kernel if op.stride is None else op.stride, op.dilation, op.padding)
    span, stride, pads, dtype = (
        window.span[image.axis],
        window.stride[image.axis],
        _pads(window, image),
        x.cells.dtype,
    )
    before, after = pads[image.axis]
    longer = (
        max(after, min(after + stride - 1, span - 1)) if op.ceil_mode and window.padding != "same" else after
    )
    fill: Any = zero
    if op.kind == "max_pool":
        fill = -inf if is_float(dtype) else 0 if dtype.kind == "b" else int(np.iinfo(dtype).min)
    uncounted = (0, longer - after) if op.count_include_pad else (before, longer)
    is_partial = op.kind == "avg_pool" and any(uncounted)
    if is_partial and (not is_float(dtype) or max(uncounted) >= span):
        raise Unstreamable("a mean that leaves out its padding needs floats, and a cell in each window")
    x = builder.plain(image.rows_of(x)) if is_partial else image.rows_of(x)
    cells, total = image.slide(builder, builder.padded(x, before, longer, fill), span, stride)
    op = op._replace(size=kernel, stride=window.stride, padding=image.with_pads(pads))
    if not is_partial:
        return op, cells, total, None
    sizes = [size if i == x.time or i == x.batch else 1 for i, size in enumerate(x.cells.shape)]
    ones = x._replace(cells=Value.of(np.ones((), dtype)).broadcast_to(sizes))
    ones = builder.padded(ones, before - uncounted[0], longer - uncounted[1], 1)
    ones = builder.padded(ones, *uncounted, 0)
    marks, _ = image.slide(builder, ones, span, stride, total)
    if not marks.shape[x.time]:
        return op, cells, total, None
    line = [taps if i == image.axis else 1 for i, taps in enumerate(kernel)]
    share = op._replace(size=line, padding=0, ceil_mode=False)
    return op, cells, total, builder.graph.add(share, marks, None).outputs[0]
