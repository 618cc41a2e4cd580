"""Matrix products, with the shapes of `numpy.matmul`."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastconv._core import settings
from fastconv._core.dtypes import Array, DType, arithmetic_type, result_type
from fastconv._core.nn import MatmulProblem
from fastconv._core.problem import AXES
from fastconv._graph.graph import Graph, Inferred, Node
from fastconv._graph.ops.conv import Conv, allows_bfloat16, convolve
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.ops.exactness import check_sums, could_round
from fastconv._graph.ops.geometry import Options
from fastconv._graph.ops.reduce import add_checked, channel_at
from fastconv._graph.ops.shape import reshape
from fastconv._graph.post import Instruction, Post
from fastconv._graph.values import MaybeQuantized, TensorSpec, Value


def with_ones(spec: TensorSpec, row: bool, column: bool) -> TensorSpec:
    """A vector, or a product with one, as matrices: with a dimension for its one `row` or `column`."""
    shape, strides = list(spec.shape), list(spec.strides)
    if column:
        shape, strides = [*shape, 1], [*strides, 0]
    if row:
        shape.insert(-1, 1)
        strides.insert(-1, 0)
    return spec._replace(shape=tuple(shape), strides=tuple(strides))


def has_lanes(spec: TensorSpec, real: str, dimension: int = -1) -> bool:
    """Whether vectors can be loaded along a dimension."""
    is_dense = spec.strides[dimension] == spec.dtype.itemsize or spec.shape[dimension] == 1
    return spec.dtype == np.dtype(real) and spec.aligned and is_dense


def _batch_of(a: tuple[int, ...], b: tuple[int, ...]) -> list[tuple[int, int]]:
    """The sizes of both in each dimension of the batch."""
    ndim = max(len(a), len(b))
    return list(zip(((1,) * ndim + a)[-ndim:-2], ((1,) * ndim + b)[-ndim:-2], strict=True))


class Matmul(NamedTuple):
    """Its inputs are a, b and the bias. Its channels are the last dimension.

    The result has the memory order of a, if it has as many dimensions; and otherwise C order.
    """

    prepared: bool = False  #: b is a constant, and so is packed only once
    dtype: DTypeLike | None = None
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        a, b, bias = inputs
        assert a is not None
        assert b is not None
        if not a.ndim or not b.ndim:
            raise ValueError(f"matmul takes no scalars, got shapes {a.shape} and {b.shape}; multiply with *")
        left, right = with_ones(a, a.ndim == 1, False), with_ones(b, False, b.ndim == 1)
        (rows, depth), columns, pairs = left.shape[-2:], right.shape[-1], _batch_of(left.shape, right.shape)
        if depth != right.shape[-2]:
            raise ValueError(
                f"a has shape {a.shape} and b has shape {b.shape}, but a's {depth} columns "
                f"must match b's {right.shape[-2]} rows"
            )
        if any(own != 1 and other not in (1, own) for own, other in pairs):
            raise ValueError(
                f"the batches of a and b do not broadcast: their shapes are {a.shape} and {b.shape}"
            )
        batch = [other if own == 1 else own for own, other in pairs]
        shape = (*batch, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1))
        if bias is not None and bias.shape != (columns,):
            raise ValueError(
                f"bias has shape {bias.shape} but the result has {columns} columns; pass ({columns},)"
            )
        if out is not None:
            out.check_out(shape)
        result = result_type(self.dtype, out and out.dtype, a.dtype, b.dtype)
        real = arithmetic_type(result, a.dtype, b.dtype, is_chosen=self.dtype is not None)
        is_like_a = (
            a.ndim == len(shape)
            and b.ndim > 1
            and depth > 1
            and all(own != 1 or other == 1 for own, other in pairs)
        )
        y = out or TensorSpec.dense(shape, result, slowest_first(a) if is_like_a else None)
        problem = MatmulProblem(
            prod(other or 1 for _, other in pairs),
            prod(own or 1 for own, other in pairs if other == 1) * (rows or 1),
            depth or 1,
            columns or 1,
            real,
            self.prepared,
            has_lanes(left, real),
            has_lanes(right, real),
            has_lanes(with_ones(y, a.ndim == 1, b.ndim == 1), real),
            has_lanes(right, real, -2),
        )
        return Inferred((y,), problem, channel_at(-1, y.ndim), y.is_empty or depth == 0)


def _check_sums(
    result: DType, a: Array, b: Array, bias: Array | None, post: Sequence[Instruction[Array]]
) -> None:
    columns = b[None] if b.ndim == 1 else b.swapaxes(-1, -2)
    check_sums(result, False, 1, a, columns.reshape(prod(columns.shape[:-1]), columns.shape[-1]), bias, post)


def _specs(*values: Value | None) -> list[TensorSpec | None]:
    return [value.spec if value else None for value in values]


def as_convolution(
    graph: Graph,
    a: MaybeQuantized,
    b: MaybeQuantized,
    bias: Value | None,
    post: Post,
    dtype: DTypeLike | None,
    workers: object,
    out: Value | None = None,
) -> Value:
    """The product with one matrix b, as a 1x1 layer. Those have the dot products of 8 and 16 bits."""
    left, right = (own if isinstance(own, Value) else own.values for own in (a, b))
    Matmul().infer(_specs(left, right, bias), *_specs(out))
    shape, (depth, columns), ndim = left.shape[:-1], right.shape, left.spec.ndim
    is_image = 2 <= ndim <= AXES and not left.spec.is_empty
    if not is_image:  # of an image's axes, only the batch may be empty
        left = reshape(graph, left, (prod(shape), 1, depth), workers)
    ones = (1,) * max(1, left.spec.ndim - 2)
    right = right.view((columns, depth, *ones), (*right.spec.strides[::-1], *[0] * len(ones)))
    x, w = (
        new if isinstance(own, Value) else own._replace(values=new) for own, new in ((a, left), (b, right))
    )
    op = Conv(Options.of(right.shape, channels_last=True), dtype, "auto", workers, right.is_constant)
    y = convolve(graph, op, x, w, bias, post, out)
    return y if is_image else reshape(graph, y, (*shape, columns), workers)


def _suits_bfloat16(a: TensorSpec, b: TensorSpec, dtype: DTypeLike | None, out: Value | None) -> bool:
    if b.ndim != 2 or not 2 <= a.ndim <= AXES or not settings.current_machine().bfloat16_dot():
        return False
    result = result_type(dtype, out.dtype if out else None, a.dtype, b.dtype)
    real = arithmetic_type(result, a.dtype, b.dtype, is_chosen=dtype is not None)
    return allows_bfloat16(real, a.dtype, b.dtype) and not (
        a.is_empty or b.is_empty or b.shape[0] % 2 or a.device is not None
    )


def matmul(
    graph: Graph,
    a: Value,
    b: Value,
    bias: Value | None = None,
    post: Post = (),
    out: Value | None = None,
    workers: object = None,
    dtype: DTypeLike | None = None,
) -> Value:
    """Integers give float64, as in a convolution, unless `dtype` or `out` says otherwise."""
    op = Matmul(b.is_constant, dtype, workers)
    if _suits_bfloat16(a.spec, b.spec, dtype, out):
        out = out or Value.new(op.infer(_specs(a, b, bias), None).outputs[0])
        return as_convolution(graph, a, b, bias, post, dtype, workers, out)
    y = add_checked(graph, op, a, b, bias, post=post, out=out)
    if could_round(a.dtype, y.dtype):
        node = graph.nodes[-1]
        assert isinstance(node, Node)
        graph.add_host(partial(_check_sums, y.dtype), a, b, bias, node.post, before=node)
    return y
