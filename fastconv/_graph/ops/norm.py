"""Softmax, and layer, group and batch norm. Each result has the shape and the memory order of x."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from numpy.typing import DTypeLike

from fastconv._core import checks
from fastconv._graph.graph import Graph, Inferred
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.ops.reduce import (
    Axes,
    add_checked,
    channel_at,
    checked_axes,
    innermost,
    problem_over,
    result_of,
)
from fastconv._graph.post import Post
from fastconv._graph.values import TensorSpec, Value

#: A group of more channels fills vectors by itself.
WIDEST_SHARED_GROUP = 128


def checked_eps(eps: object) -> float:
    if not 0 <= (margin := checks.number("eps", eps)) < inf:
        raise ValueError(f"eps must be finite and at least 0, got {eps}")
    return margin


def infer_norm(
    kind: str,
    x: TensorSpec,
    axes: Sequence[int],
    channel: int,
    dtype: DTypeLike | None,
    out: TensorSpec | None,
) -> Inferred:
    y, real = result_of(x, x.shape, slowest_first(x), dtype, out)
    return Inferred((y,), problem_over(kind, x, axes, real), channel_at(channel, x.ndim), x.is_empty)


def check_per_channel(x: TensorSpec, channel: int, **vectors: TensorSpec | None) -> None:
    channels = x.shape[channel]
    for name, vector in vectors.items():
        if vector is not None and vector.shape != (channels,):
            raise ValueError(
                f"{name} has shape {vector.shape} but x has {channels} channels; pass ({channels},)"
            )


class Softmax(NamedTuple):
    """Its channels are the last of `axes`, as are those of `LayerNorm`."""

    axes: tuple[int, ...]
    log: bool = False
    dtype: DTypeLike | None = None
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        (x,) = inputs
        assert x is not None
        kind = "log_softmax" if self.log else "softmax"
        return infer_norm(kind, x, self.axes, max(self.axes, default=-1), self.dtype, out)


class LayerNorm(NamedTuple):
    """Its inputs are x, and a weight and a bias that broadcast against it."""

    axes: tuple[int, ...]
    eps: float
    dtype: DTypeLike | None = None
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x, weight, bias = inputs
        assert x is not None
        for name, given in ("weight", weight), ("bias", bias):
            shape = () if given is None else given.shape
            sizes = zip(shape[::-1], x.shape[::-1], strict=False)
            if len(shape) > x.ndim or any(own not in (1, size) for own, size in sizes):
                raise ValueError(f"{name} has shape {shape}, which does not broadcast to x's shape {x.shape}")
        return infer_norm("layer_norm", x, self.axes, max(self.axes, default=-1), self.dtype, out)


class GroupNorm(NamedTuple):
    """Its inputs are x, and a weight and a bias per channel. Dimension 0 is the batch, or the channels."""

    groups: int
    channel_axis: int
    eps: float
    dtype: DTypeLike | None = None
    workers: object = None
    method: object = "auto"

    def spatial(self, ndim: int) -> list[int]:
        return [i for i in range(1, ndim) if i != self.channel_axis]

    def shares_lanes(self, x: TensorSpec) -> bool:
        """Whether lanes run along all channels, and each group then joins the totals of its own."""
        width = x.shape[self.channel_axis] // self.groups
        is_inner = innermost(x) == self.channel_axis
        return is_inner and width <= WIDEST_SHARED_GROUP and any(x.shape[i] > 1 for i in self.spatial(x.ndim))

    def split(self, x: TensorSpec) -> tuple[TensorSpec, list[int]]:
        """With a last dimension for the channels of a group; and the dimensions that are then reduced."""
        shape, strides, at = list(x.shape), list(x.strides), self.channel_axis
        width, stride = shape[at] // self.groups, strides[at]
        shape[at], strides[at] = self.groups, stride * width
        return x._replace(shape=(*shape, width), strides=(*strides, stride)), [*self.spatial(x.ndim), x.ndim]

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x, weight, bias = inputs
        assert x is not None
        if x.shape[self.channel_axis] % self.groups:
            raise ValueError(
                f"groups must divide the {x.shape[self.channel_axis]} channels of x, got {self.groups}"
            )
        check_per_channel(x, self.channel_axis, weight=weight, bias=bias)
        inferred = infer_norm("group_norm", x, self.spatial(x.ndim), self.channel_axis, self.dtype, out)
        if self.shares_lanes(x):
            return inferred
        return inferred._replace(problem=problem_over("group_norm", *self.split(x), inferred.problem.dtype))


class BatchNorm(NamedTuple):
    """Its inputs are x, and per channel the mean, the variance, a weight and a bias."""

    channel_axis: int
    eps: float
    dtype: DTypeLike | None = None
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x, mean, var, weight, bias = inputs
        assert x is not None
        check_per_channel(x, self.channel_axis, mean=mean, var=var, weight=weight, bias=bias)
        others = [i for i in range(x.ndim) if i != self.channel_axis]
        return infer_norm("batch_norm", x, others, self.channel_axis, self.dtype, out)


def softmax(
    graph: Graph,
    x: Value,
    axes: Axes,
    log: bool = False,
    post: Post = (),
    out: Value | None = None,
    workers: object = None,
    dtype: DTypeLike | None = None,
) -> Value:
    op = Softmax(checked_axes(axes, x.spec.ndim), log, dtype, workers)
    return add_checked(graph, op, x, post=post, out=out)


def layer_norm(
    graph: Graph,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    axes: Axes,
    eps: float,
    post: Post = (),
    out: Value | None = None,
    workers: object = None,
    dtype: DTypeLike | None = None,
) -> Value:
    op = LayerNorm(checked_axes(axes, x.spec.ndim), checked_eps(eps), dtype, workers)
    return add_checked(graph, op, x, weight, bias, post=post, out=out)


def group_norm(
    graph: Graph,
    x: Value,
    groups: int,
    weight: Value | None,
    bias: Value | None,
    eps: float,
    channel_axis: int = 1,
    post: Post = (),
    out: Value | None = None,
    workers: object = None,
    dtype: DTypeLike | None = None,
) -> Value:
    (channel,) = checked_axes(channel_axis, x.spec.ndim)
    op = GroupNorm(checks.integer("groups", groups, 1), channel, checked_eps(eps), dtype, workers)
    return add_checked(graph, op, x, weight, bias, post=post, out=out)


def batch_norm(
    graph: Graph,
    x: Value,
    mean: Value,
    var: Value,
    weight: Value | None,
    bias: Value | None,
    eps: float,
    channel_axis: int = 1,
    post: Post = (),
    out: Value | None = None,
    workers: object = None,
    dtype: DTypeLike | None = None,
) -> Value:
    (channel,) = checked_axes(channel_axis, x.spec.ndim)
    op = BatchNorm(channel, checked_eps(eps), dtype, workers)
    return add_checked(graph, op, x, mean, var, weight, bias, post=post, out=out)
