"""Reductions, and what they share with softmax and the norms."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastconv._core import checks
from fastconv._core.dtypes import Array, arithmetic_type, is_float, result_type
from fastconv._core.nn import ReduceProblem
from fastconv._core.problem import BATCH, CHANNEL
from fastconv._graph.graph import Graph, Inferred, Op
from fastconv._graph.ops.elementwise import Elementwise, apply, slowest_first
from fastconv._graph.ops.shape import axis_of
from fastconv._graph.post import Post, check_post
from fastconv._graph.values import TensorSpec, Value, check_together

REDUCTIONS = ("sum", "mean", "max", "min", "sum_square")
#: Shorter lines would leave most lanes idle, so they are transposed.
SHORTEST_LINE = 12
Axes = int | Sequence[int] | None


def checked_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """In ascending order, and counted from the front. None stands for all."""
    if axes is None:
        return tuple(range(ndim))
    given = axes if isinstance(axes, Sequence) else [axes]
    found = [axis_of(checks.integer("axis", axis), ndim) for axis in given]
    if len(set(found)) < len(found):
        raise ValueError(f"axis names a dimension twice: {axes}")
    return tuple(sorted(found))


def channel_at(dimension: int, ndim: int) -> bytes:
    """`Inferred.axes` for an op that orders the dimensions itself. It says only where the channels are."""
    return bytes(CHANNEL if i == dimension % max(ndim, 1) else BATCH for i in range(max(ndim, 1)))


def innermost(x: TensorSpec) -> int | None:
    """The dimension with the least stride, of those that move."""
    return next((i for i in reversed(slowest_first(x)) if x.shape[i] > 1 and x.strides[i]), None)


def problem_over(kind: str, x: TensorSpec, axes: Sequence[int], real: str) -> ReduceProblem:
    lines = prod(size or 1 for i, size in enumerate(x.shape) if i not in axes)
    length = prod(x.shape[i] or 1 for i in axes)
    across = innermost(x) not in axes or (length < SHORTEST_LINE and lines >= SHORTEST_LINE)
    return ReduceProblem(kind, lines, length, across, real)


def result_of(
    x: TensorSpec,
    shape: tuple[int, ...],
    order: Sequence[int],
    dtype: DTypeLike | None,
    out: TensorSpec | None,
) -> tuple[TensorSpec, str]:
    """Also the type of the arithmetic."""
    if out is not None:
        out.check_out(shape)
    result = result_type(dtype, out and out.dtype, x.dtype)
    real = arithmetic_type(result, x.dtype, is_chosen=dtype is not None)
    return out or TensorSpec.dense(shape, result, order), real


def add_checked(
    graph: Graph, op: Op, x: Value, *others: Value | None, post: Post, out: Value | None
) -> Value:
    check_together(x, {"out": out})
    node = graph.add(op, x, *others, post=post, out=out)
    check_post(post, node.outputs[0], node.channel_dimension)
    return node.outputs[0]


class Reduce(NamedTuple):
    """Its result has the memory order of x, and its channels are dimension 1, if it has one."""

    kind: str
    axes: tuple[int, ...]
    keepdims: bool
    dtype: DTypeLike | None = None
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        (x,) = inputs
        assert x is not None
        left = [i for i in range(x.ndim) if self.keepdims or i not in self.axes]
        shape = tuple(1 if i in self.axes else x.shape[i] for i in left)
        y, real = result_of(x, shape, [left.index(i) for i in slowest_first(x) if i in left], self.dtype, out)
        return Inferred((y,), problem_over(self.kind, x, self.axes, real), channel_at(1, y.ndim), x.is_empty)


def _reduce_integers(op: Reduce, x: Array, y: Array) -> None:
    if op.kind in ("sum", "sum_square"):
        terms = x if op.kind == "sum" else np.square(x, dtype=y.dtype)
        np.sum(terms, op.axes, y.dtype, y, op.keepdims)
        return
    least, greatest = (False, True) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    if op.kind == "max":
        y[...] = x.max(op.axes, keepdims=op.keepdims, initial=least)
    else:
        y[...] = x.min(op.axes, keepdims=op.keepdims, initial=greatest)


def reduce(
    graph: Graph,
    x: Value,
    kind: str,
    axes: Axes,
    keepdims: bool,
    post: Post = (),
    out: Value | None = None,
    workers: object = None,
    dtype: DTypeLike | None = None,
) -> Value:
    """With no terms, a mean is NaN, and an extreme is the type's other end.

    Integers have NumPy's result types. Unless the result is a float, they are reduced exactly, on the host.
    """
    op = Reduce(
        checks.choice("kind", kind, REDUCTIONS), checked_axes(axes, x.spec.ndim), keepdims, dtype, workers
    )
    wanted = out.dtype if out else None if dtype is None else np.dtype(dtype)
    if is_float(x.dtype) or kind == "mean" or (wanted is not None and is_float(wanted)):
        return add_checked(graph, op, x, post=post, out=out)
    if wanted is None:
        wanted = x.dtype if kind in ("max", "min") else np.dtype("u8" if x.dtype.kind == "u" else "i8")
    shape = op._replace(dtype=None).infer([x.spec], out.spec if out else None).outputs[0].shape
    y = out if out and not post else Value.new(TensorSpec.dense(shape, wanted))
    graph.add_host(partial(_reduce_integers, op), x, y, writes=(y,))
    return apply(graph, Elementwise(wanted, workers), y, post, max(0, len(shape) - 2), out) if post else y
