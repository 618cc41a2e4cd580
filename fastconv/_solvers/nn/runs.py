"""Brings arrays of any rank to the five axes of kernels, by joining dimensions that all can walk as one."""

from collections.abc import Sequence
from typing import NamedTuple

from fastconv._graph.graph import Node
from fastconv._graph.post import Post, broadcasting, map_operands
from fastconv._graph.values import Value


class Run(NamedTuple):
    """Dimensions that have been joined."""

    size: int
    inner: int | None  #: the one whose stride it has


NO_RUN = Run(1, None)


def runs_of(dimensions: Sequence[int], shape: Sequence[int], values: Sequence[Value | None]) -> list[Run]:
    """`dimensions` come slowest first. The values have a stride for each, which is 0 where they broadcast."""
    strides = [value.spec.strides for value in values if value is not None]
    runs: list[Run] = []
    for i in dimensions:
        size = shape[i]
        if size == 1:
            continue
        if runs and all(own[runs[-1].inner or 0] == own[i] * size for own in strides):
            size *= runs.pop().size
        runs.append(Run(size, i))
    return runs


def padded(runs: Sequence[Run], count: int) -> list[Run]:
    return [NO_RUN] * (count - len(runs)) + list(runs)


def along(value: Value, runs: Sequence[Run]) -> Value:
    strides = [0 if run.inner is None else value.spec.strides[run.inner] for run in runs]
    return value.view([run.size for run in runs], strides)


def plain_post(node: Node) -> Post:
    """With operands that have the result's shape."""
    shape = node.outputs[0].shape
    post = broadcasting(node.post, max(0, len(shape) - 1 - node.channel_dimension))
    return map_operands(post, lambda operand: operand.broadcast_to(shape))
