"""Streams prepared 1-D layers, one or a chain of them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastconv._api.inputs import as_operand
from fastconv._api.post import Post, as_ops, joined, quantized_type
from fastconv._api.stored import Weighted
from fastconv._api.stream.plans import ChunkCall, Rewrite
from fastconv._api.stream.run import Stream, as_chunk
from fastconv._core.dtypes import Array, DType
from fastconv._core.quantized import Quantized, QuantizedOperand
from fastconv._graph.graph import Graph
from fastconv._graph.ops.axes import AxisMap, image_order
from fastconv._graph.ops.conv import Conv, convolve
from fastconv._graph.ops.shape import inverse_order, transpose
from fastconv._graph.streams.chunks import ChunkBuilder, Signal
from fastconv._graph.streams.windows import convolved
from fastconv._graph.values import Value


def _without_cells(op: Conv) -> Conv:
    """It gives an empty result for an empty input."""
    options = op.options._replace(window=op.options.window._replace(padding="causal"), padding_mode="zeros")
    return op._replace(options=options._replace(output_padding=(0,) if options.transposed else None))


def _source(
    layers: Sequence[Weighted], graph: Graph, _: Any, __: int, given: Any, zero: int, dtype: DType | None
) -> Rewrite:
    """`given` has a `Quantized` chunk's other fields, and the post-ops. `dtype` is that of such a result."""
    (operand, posts), back = given, list[int]()
    graph.workers = layers[0].op.workers

    def advance(builder: ChunkBuilder, signals: Sequence[Signal]) -> list[Value]:
        (x,), like, fill = signals, operand, zero
        axes = _without_cells(layers[0].op).options.geometry(x.cells.shape, "chunk").axes
        inner = not builder.is_survey and axes.has_channels_inner(x.cells.spec)
        for i, ((op, w, bias, ops), post) in enumerate(zip(layers, posts, strict=True)):
            is_last, template = i == len(layers) - 1, joined(ops)[1]
            op, cells, total = convolved(builder, op, x, fill, is_alone=len(layers) == 1)
            if is_last and builder.is_survey:
                return []
            own = dtype if is_last else None if template is None else template.dtype
            op = (op if cells.shape[x.time] else _without_cells(op))._replace(
                dtype=op.dtype if own is None else own
            )
            y = convolve(
                builder.graph, op, cells if like is None else like._replace(values=cells), w, bias, post
            )
            x, like, fill = Signal(y, x.time, x.batch, total), None, 0
            if template is not None:
                fill = int(template.zero_point)
                like = QuantizedOperand(y, Value.number(template.scale), Value.number(fill), None)
        order = image_order(axes.kernel_axes, inner)
        back[:] = () if order == sorted(order) else inverse_order(order)
        return [transpose(x.cells, order)]

    return Rewrite(advance, lambda arrays: arrays[0].transpose(back) if back else arrays[0])


def _check(layer: Weighted) -> None:
    op, _, _, ops = layer
    if len(op.options.window.kernel) != 1:
        raise ValueError(
            f"stream needs a 1-D layer, but w has shape {op.options.w_shape}; a Network streams the others"
        )
    for own in ops:
        operands = [i.operand for i in own.instructions if i.operand is not None and not i.per_channel]
        if any((1, 1, *operand.shape)[-1 - op.options.channels_last] != 1 for operand in operands):
            raise ValueError(
                f"the operand of the layer's {own!r} varies in time; pass its pieces to stream as post="
            )


class LayerStream:
    """Its programs share the layers' packed weights."""

    def __init__(self, layers: Sequence[Weighted]) -> None:
        for layer in layers:
            _check(layer)
        self._last, self._axis = layers[-1], -1 - layers[0].op.options.channels_last
        self._posts, self._template = [joined(own.ops)[0] for own in layers], joined(layers[-1].ops)[1]
        self.stream = Stream(partial(_source, layers), is_traced=False)

    def advance(self, chunk: Any, state: Any, post: Post, flush: object) -> tuple[Array | Any, Any]:
        (op, _, _, ops), posts, template = self._last, self._posts, self._template
        if post is not None:
            instructions, template = joined([*ops, *as_ops(post)])
            posts = [*posts[:-1], instructions]
        values, meaning = as_chunk(chunk)
        if values.ndim < 2:
            AxisMap.of("chunk", values.shape, 1, op.options.channels_last, "a 1-D layer")
        operand = as_operand("chunk", chunk)._replace(values=None) if isinstance(chunk, Quantized) else None
        dtype = None if template is None else quantized_type(template, op.dtype, None)
        call = ChunkCall((values,), (operand, posts), {"zero": meaning[1], "dtype": dtype})
        y, state = self.stream.advance(call, meaning, state, flush, self._axis)
        return y if template is None else template._with(y), state
