"""The gradients of a convolution."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from fastconv._core.dtypes import FLOAT32, arithmetic_type, is_float, result_type, type_name
from fastconv._core.problem import ConvProblem
from fastconv._graph.graph import Graph, Inferred
from fastconv._graph.ops.conv import Conv, add_checks, convolve, infer_pass
from fastconv._graph.ops.elementwise import Elementwise, apply
from fastconv._graph.ops.exactness import check_weight_sums, could_round
from fastconv._graph.ops.geometry import Geometry, Options
from fastconv._graph.ops.quantized import converted
from fastconv._graph.post import Post
from fastconv._graph.values import MaybeQuantized, TensorSpec, Value, check_together


def _geometry(options: Options, name: str, x_shape: tuple[int, ...], dy: TensorSpec) -> Geometry:
    geometry = options.geometry(x_shape, name)
    if dy.shape != (expected := geometry.axes.shape(geometry.y)):
        raise ValueError(
            f"dy has shape {dy.shape} but {name} {x_shape} and w {options.w_shape} give a result of shape "
            f"{expected}; pass the options of the forward call"
        )
    return geometry


class BackwardData(NamedTuple):
    """A transposed pass, in any padding mode. Its inputs are dy, w and no bias, and its output is dx."""

    options: Options  #: of the forward pass
    x_shape: tuple[int, ...]  #: it follows the call's, as the shapes of the inputs do
    dtype: DTypeLike | None = None
    method: object = "auto"
    workers: object = None

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        dy, w = filter(None, inputs)
        geometry = _geometry(self.options, "x_shape", self.x_shape, dy).adjoint()
        return infer_pass(geometry, dy, w.dtype, self.dtype, out, prepared=False)


class BackwardWeights(NamedTuple):
    """A problem of the kind "weights". Its inputs are x and dy, and its outputs are dw and dbias.

    The outputs are new, in C order, and of one type. A solver writes all of both. If one that is not `direct`
    leaves anything in dw that is not finite, the planner has a direct one compute both again.
    """

    options: Options  #: of the forward pass
    dtype: DTypeLike | None = None
    method: object = "auto"
    workers: object = None

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x, dy = filter(None, inputs)
        geometry, shape = _geometry(self.options, "x", x.shape, dy), self.options.w_shape
        result = result_type(self.dtype, None, x.dtype, dy.dtype)
        real = arithmetic_type(result, x.dtype, dy.dtype, is_chosen=self.dtype is not None)
        problem = geometry.problem._replace(kind="weights", dtype=real, exact=not is_float(x.dtype))
        problem = problem._replace(
            x_order=geometry.axes.order(x, real), y_order=geometry.axes.order(dy, real)
        )
        outputs = tuple(TensorSpec.dense(own, result, device=x.device) for own in (shape, shape[:1]))
        return Inferred(outputs, problem, geometry.axes.kernel_axes, geometry.is_empty)


def data_gradient(graph: Graph, op: BackwardData, dy: Value, w: Value, out: Value | None = None) -> Value:
    check_together(dy, {"w": w, "out": out})
    node = graph.add(op, dy, w, None, out=out)
    is_checked = could_round(dy.dtype, node.outputs[0].dtype)
    return add_checks(graph, node, cast(ConvProblem, node.problem).repeats if is_checked else 1)


def _as_transposed(op: BackwardData, dy: TensorSpec) -> Options:
    """The same pass, if it pads with zeros. Its padding, which may be negative, gives the very shape of x."""
    window, geometry = op.options.window, _geometry(op.options, "x_shape", op.x_shape, dy)
    pads = tuple(
        (before, (geometry.y.sizes[i] - 1) * window.stride[i] + window.span[i] - before - geometry.x.sizes[i])
        for i, (before, _) in enumerate(window.pads(geometry.x.sizes))
    )
    return op.options._replace(window=window._replace(padding=pads), output_padding=(0,) * len(pads))


def quantized_data_gradient(
    graph: Graph, op: BackwardData, dy: MaybeQuantized, w: MaybeQuantized, out: Value | None
) -> Value:
    """In integers if both are quantized, and the terms of each sum have one scale. Else on real values."""
    if not isinstance(dy, Value) and not isinstance(w, Value):
        geometry = _geometry(op.options, "x_shape", op.x_shape, dy.values.spec)
        if (
            w.axis in (None, 1)
            and dy.axis is None
            and geometry.problem.mode == "zeros"
            and not geometry.is_empty
        ):
            conv = Conv(_as_transposed(op, dy.values.spec)._replace(padding_mode="zeros"), *op[2:])
            return convolve(graph, conv, dy, w, None, (), out)
        if (
            type_name(result_type(op.dtype, out.dtype if out else None, FLOAT32)) == "int32"
            and not geometry.is_empty
        ):
            raise ValueError(
                "dtype=int32 gives the exact integer sums, so it needs zero padding, one scale in dy, "
                "and in w one, or one per input channel: axis=1"
            )
    dy, w = (own if isinstance(own, Value) else converted(graph, own, op.workers) for own in (dy, w))
    return data_gradient(graph, op, dy, w, out)


def weight_gradients(graph: Graph, op: BackwardWeights, x: Value, dy: Value) -> tuple[Value, Value]:
    """dw and dbias."""
    check_together(x, {"dy": dy})
    node = graph.add(op, x, dy)
    dw, dbias = node.outputs
    if not dy.spec.is_empty:
        if node.is_empty:  # only the bias met dy
            x = dy.sliced(0, 0, 0)
            dbias = bias_gradient(graph, op._replace(dtype=dw.dtype, method="auto"), dy)
        if could_round(x.dtype, dw.dtype) and (dy.dtype.kind in "iub" or dw.dtype.itemsize == 8):
            graph.add_host(partial(check_weight_sums, dw.dtype, op.options.w_shape[0]), x, dy, before=node)
    return dw, dbias


def bias_gradient(graph: Graph, op: BackwardWeights, dy: Value) -> Value:
    """dbias alone: that of a 1x1 layer, on one channel whose values do not matter."""
    rank, channels_last = len(op.options.w_shape) - 2, op.options.channels_last
    shape, dimension = list(dy.shape), -1 if channels_last else -1 - rank
    channels, shape[dimension] = shape[dimension], 1
    options = Options.of((channels, 1, *(1,) * rank), channels_last=channels_last)
    node = graph.add(op._replace(options=options), dy.view(shape, [0] * len(shape)), dy)
    return node.outputs[1]


def _as_forward(options: Options, x: Value) -> Options:
    """The adjoint of a transposed pass. Its padding, which may be negative, undoes trimming and adding."""
    window, geometry = options.window, options.geometry(x.shape)
    sizes, outputs = geometry.x.sizes, geometry.y.sizes
    pads = tuple(
        (before, (sizes[i] - 1) * window.stride[i] + window.span[i] - before - outputs[i])
        for i, (before, _) in enumerate(window.transposed_outputs(sizes, options.output_padding or ())[0])
    )
    return options._replace(window=window._replace(padding=pads), output_padding=None)


def conv_gradients(
    graph: Graph, op: BackwardWeights, x: Value, w: Value, dy: Value, needs: Sequence[bool]
) -> tuple[Value | None, ...]:
    """dx, dw and dbias of a forward or transposed pass. Those that `needs` does not ask for may be None."""
    dx = dw = dbias = None
    if not op.options.transposed:
        dx = data_gradient(graph, BackwardData(op.options, x.shape, *op[1:]), dy, w) if needs[0] else None
        dw, dbias = weight_gradients(graph, op, x, dy) if needs[1] else (None, None)
    elif x.spec.is_empty:
        zeros = (Value.number(0).broadcast_to(value.shape) for value in (x, w))
        filling = Elementwise(np.dtype(op.dtype), op.workers, device=x.spec.device)
        dx, dw = (apply(graph, filling, own, (), 0) for own in zeros)
    else:
        forward = _as_forward(op.options, x)
        dx = convolve(graph, Conv(forward, *op[1:]), dy, w, None, ()) if needs[0] else None
        dw = weight_gradients(graph, op._replace(options=forward), dy, x)[0] if needs[1] else None
    return dx, dw, bias_gradient(graph, op, dy) if needs[2] and dbias is None else dbias


def backward_pass(
    graph: Graph, x: Value, w: Value, dy: Value, slopes: Post, needs: Sequence[bool], **options: Any
) -> list[Value]:
    """Those of dx, dw and dbias that `needs` asks for, of a forward or transposed pass and its post-ops.

    `slopes` take dy back through the post-ops. Gradients are made as ``dtype``, and rounded to ``result``.
    """
    check_together(x, {"dy": dy})
    result, dtype, method, workers = map(options.pop, ("result", "dtype", "method", "workers"))
    op = BackwardWeights(checked := Options.of(w.shape, **options), dtype, method, workers)
    if slopes and any(needs):
        later_axes = 0 if checked.channels_last else len(w.shape) - 2
        dy = apply(graph, Elementwise(np.dtype(arithmetic_type(dtype)), workers), dy, slopes, later_axes)
    found = [
        value
        for value, need in zip(conv_gradients(graph, op, x, w, dy, needs), needs, strict=True)
        if value and need
    ]
    if result == dtype:
        return found
    return [apply(graph, Elementwise(result, workers), own, (), 0) for own in found]
