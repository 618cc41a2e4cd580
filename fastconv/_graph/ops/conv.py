"""Convolution, its transpose, and its input gradient."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastconv._core import settings
from fastconv._core.dtypes import FLOAT64, DType, arithmetic_type, is_float, result_type, type_name
from fastconv._graph.graph import Graph, Inferred, Node
from fastconv._graph.ops import quantized
from fastconv._graph.ops.exactness import check_sums, could_round
from fastconv._graph.ops.geometry import Geometry, Options
from fastconv._graph.ops.quantized import Operand
from fastconv._graph.post import Post, check_post, with_value
from fastconv._graph.values import MaybeQuantized, TensorSpec, Value, check_together

#: In a network, a result with at least so many channels has them innermost.
FEWEST_INNER_CHANNELS = 8


def check_bias(shape: tuple[int, ...], channels: int) -> None:
    if shape != (channels,):
        raise ValueError(f"bias has shape {shape} but w has {channels} output channels; pass ({channels},)")


def allows_bfloat16(arithmetic: str, *dtypes: DType) -> bool:
    """Whether products may be made in bfloat16."""
    names, opted_in = set(map(type_name, dtypes)), settings.current().float32_math == "bfloat16"
    is_narrow = names == {"bfloat16"} or (opted_in and names <= {"bfloat16", "float32"})
    return arithmetic == "float32" and is_narrow


def infer_pass(
    geometry: Geometry,
    x: TensorSpec,
    w_type: DType,
    dtype: object,
    out: TensorSpec | None,
    prepared: bool,
    channels_inner: bool = False,
) -> Inferred:
    """Of a forward or transposed pass. A new result has the memory order of `x`."""
    axes = geometry.axes
    if out is not None:
        out.check_out(axes.shape(geometry.y))
    result = result_type(dtype, out and out.dtype, x.dtype, w_type)
    real = arithmetic_type(result, x.dtype, w_type, is_chosen=dtype is not None)
    x_order = axes.order(x, real)
    y, y_order = axes.result(geometry.y, result, real, x, out, channels_inner)
    problem = geometry.problem._replace(dtype=real, x_order=x_order, y_order=y_order, prepared=prepared)
    problem = problem._replace(exact=not is_float(x.dtype), bfloat16=allows_bfloat16(real, x.dtype, w_type))
    return Inferred((y,), problem, axes.kernel_axes, geometry.is_empty)


class Conv(NamedTuple):
    """Forward or transposed. Its inputs are x, w and the bias."""

    options: Options
    dtype: DTypeLike | None = None
    method: object = "auto"
    workers: object = None
    prepared: bool = False  #: w is a constant, and so is packed only once
    channels_inner: bool = False  #: in a new result, whatever the order of x

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        (x, w), bias = filter(None, inputs[:2]), inputs[2]
        geometry = self.options.geometry(x.shape)
        if bias is not None:
            check_bias(bias.shape, geometry.y.channels)
        return infer_pass(geometry, x, w.dtype, self.dtype, out, self.prepared, self.channels_inner)


def add_checks(graph: Graph, node: Node, repeats: int = 1) -> Value:
    """What follows the adding of any forward or transposed node. Returns its result."""
    (x, w, bias), (y,) = node.inputs, node.outputs
    check_post(node.post, y, node.channel_dimension, getattr(node.op, "prepared", False))
    if x is not None and could_round(x.dtype, y.dtype):
        check = partial(check_sums, y.dtype, node.problem.kind == "transposed", int(repeats))
        graph.add_host(check, x, w, bias, node.post, before=node)
    return y


def _convolve_integers(
    graph: Graph, op: Conv, x: Operand, w: Operand, bias: Value | None, post: Post, out: Value | None
) -> Value:
    """Where int32 cannot hold the sums, or the result is float64, they are made in float64, exactly too."""
    if bias is not None:
        check_bias(bias.shape, op.options.channels[1])
    quantized.check_weights(w, bias, op.options)
    dtype = quantized.integer_result(x, bias, post, op.dtype, out)
    largest = quantized.largest_sum(w, op.options)
    integers = quantized.IntegerConv(
        op.options,
        dtype,
        op.method,
        op.workers,
        op.prepared,
        w.is_centred,
        largest,
        x.has_zero_point,
        op.channels_inner,
    )
    if largest <= quantized.INT32_MAX and type_name(dtype) != "float64":
        post, *of_y = quantized.split_rounding(post)
        node = graph.add(integers, x.values, w.values, bias, *x[1:3], *w[1:3], *of_y, post=post, out=out)
        check_post(post, node.outputs[0], node.channel_dimension, op.prepared)
        return node.outputs[0]
    y = out or Value.new(integers.infer([x.values.spec], None).outputs[0])
    if bias is not None and is_float(bias.dtype):
        post, bias = [with_value("ADD", bias, per_channel=True), *post], None
    if type_name(dtype) != "int32":
        post = [*quantized.scaling(graph, x, w, op.options), *post]
    wide_x = quantized.converted(graph, x, op.workers, np.dtype(np.int16))
    wide_w = quantized.converted(graph, w, op.workers, FLOAT64)
    # The type is that of y: a float chosen as `dtype` would narrow the arithmetic.
    return convolve(graph, op._replace(dtype=None), wide_x, wide_w, bias, post, y)


def convolve(
    graph: Graph,
    op: Conv,
    x: MaybeQuantized,
    w: MaybeQuantized,
    bias: Value | None,
    post: Post,
    out: Value | None = None,
) -> Value:
    """If only one of x and w is quantized, its real values are used."""
    check_together(x, {"w": w, "bias": bias, "out": out})
    if graph.is_network:
        op = op._replace(channels_inner=op.options.channels[1] >= FEWEST_INNER_CHANNELS)
    if not isinstance(w, Value):
        if not isinstance(x, Value):
            return _convolve_integers(graph, op, x, w, bias, post, out)
        quantized.counts_steps(bias, x_is_quantized=False)
        w = quantized.converted(graph, w, op.workers)
    if not isinstance(x, Value):
        x = quantized.converted(graph, x, op.workers)
    if graph.is_network:
        op = op._replace(prepared=w.is_constant)
    return add_checks(graph, graph.add(op, x, w, bias, post=post, out=out))
