"""Convolution, its transpose, and its input gradient."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from numpy.typing import DTypeLike

from fastconv._core import settings
from fastconv._core.dtypes import DType, arithmetic_type, is_float, result_type, type_name
from fastconv._graph.graph import Graph, Inferred, Node
from fastconv._graph.ops.exactness import check_sums, could_round
from fastconv._graph.ops.geometry import Geometry, Options
from fastconv._graph.post import Post, check_post
from fastconv._graph.values import TensorSpec, Value, check_together


def check_bias(shape: tuple[int, ...], channels: int) -> None:
    if shape != (channels,):
        raise ValueError(f"bias has shape {shape} but w has {channels} output channels; pass ({channels},)")


def _allows_bfloat16(arithmetic: str, x_type: DType, w_type: DType) -> bool:
    """Whether products may be made in bfloat16."""
    names, opted_in = {type_name(x_type), type_name(w_type)}, settings.current().float32_math == "bfloat16"
    return arithmetic == "float32" and (
        names == {"bfloat16"} or (opted_in and names <= {"bfloat16", "float32"})
    )


def infer_pass(
    geometry: Geometry,
    x: TensorSpec,
    w_type: DType,
    dtype: DTypeLike | None,
    out: TensorSpec | None,
    prepared: bool,
) -> Inferred:
    """Of a forward or transposed pass. A new result has the memory order of `x`."""
    axes = geometry.axes
    if out is not None:
        out.check_out(axes.shape(geometry.y))
    result = result_type(dtype, out and out.dtype, x.dtype, w_type)
    real = arithmetic_type(result, x.dtype, w_type, is_chosen=dtype is not None)
    x_order = axes.order(x, real)
    y, y_order = axes.result(geometry.y, result, real, x, out)
    problem = geometry.problem._replace(
        dtype=real,
        x_order=x_order,
        y_order=y_order,
        prepared=prepared,
        exact=not is_float(x.dtype),
        bfloat16=_allows_bfloat16(real, x.dtype, w_type),
    )
    return Inferred((y,), problem, axes.kernel_axes, geometry.is_empty)


class Conv(NamedTuple):
    """Forward or transposed. Its inputs are x, w and the bias."""

    options: Options
    dtype: DTypeLike | None = None
    method: object = "auto"
    workers: object = None
    prepared: bool = False  #: w is a constant, and so is packed only once

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x, w, bias = inputs
        assert x is not None
        assert w is not None
        geometry = self.options.geometry(x.shape)
        if bias is not None:
            check_bias(bias.shape, geometry.y.channels)
        return infer_pass(geometry, x, w.dtype, self.dtype, out, self.prepared)


def add_checks(graph: Graph, node: Node, repeats: int = 1) -> Value:
    """What follows the adding of any forward or transposed node. Returns its result."""
    (x, w, bias), (y,) = node.inputs, node.outputs
    check_post(node.post, y, node.channel_dimension, getattr(node.op, "prepared", False))
    if x is not None and could_round(x.dtype, y.dtype):
        check = partial(check_sums, y.dtype, node.problem.kind == "transposed", int(repeats))
        graph.add_host(check, x, w, bias, node.post, before=node)
    return y


def convolve(
    graph: Graph, op: Conv, x: Value, w: Value, bias: Value | None, post: Post, out: Value | None = None
) -> Value:
    check_together(x, {"w": w, "bias": bias, "out": out})
    # PORT int8: Quantized x and w
    return add_checks(graph, graph.add(op, x, w, bias, post=post, out=out))
