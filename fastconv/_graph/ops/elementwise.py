"""Post-ops alone, on an array of any rank."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from fastconv._core.dtypes import DType, arithmetic_type, common_type
from fastconv._core.problem import ElementwiseProblem
from fastconv._graph.graph import Graph, Inferred
from fastconv._graph.ops.exactness import check_exact, could_round
from fastconv._graph.post import Post, broadcasting, check_post
from fastconv._graph.values import TensorSpec, Value


def slowest_first(spec: TensorSpec) -> list[int]:
    """The dimensions in the order of their strides. Those that have none of their own keep their place."""
    moving = [i for i, size in enumerate(spec.shape) if size > 1 and spec.strides[i]]
    ranked = iter(sorted(moving, key=lambda i: -abs(spec.strides[i])))
    return [next(ranked) if i in moving else i for i in range(spec.ndim)]


class Elementwise(NamedTuple):
    """Its result has the memory order of its input."""

    dtype: DType | None = None  #: of a new result; by default that of the input, or float64 for integers
    workers: object = None
    method: object = "auto"
    device: int | None = None  #: of a new result. On a device, only convolutions convert their operands

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        (x,) = inputs
        assert x is not None
        if out is not None:
            out.check_out(x.shape)
        dtype = common_type(x.dtype) if self.dtype is None else self.dtype
        y = out or TensorSpec.dense(x.shape, dtype, slowest_first(x), self.device)
        real = arithmetic_type(y.dtype, x.dtype, is_chosen=out is None)
        return Inferred((y,), ElementwiseProblem(prod(x.shape) or 1, real), b"", x.is_empty)


def apply(
    graph: Graph, op: Elementwise, x: Value, post: Post, later_axes: int, out: Value | None = None
) -> Value:
    """`later_axes` follow the one along which values per channel run."""
    check_post(post, x, -1 - later_axes)
    node = graph.add(op, x, post=broadcasting(post, later_axes), out=out)
    (y,) = node.outputs
    if could_round(x.dtype, y.dtype):
        graph.add_host(check_exact, x, y.dtype.name, 1, 0, node.post, before=node)
    return y
