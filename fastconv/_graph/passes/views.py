"""Carries an arrangement of elements over from one view of a memory to another."""

from collections.abc import Sequence
from math import prod

from fastconv._core.sizes import peek
from fastconv._graph.graph import Graph
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.ops.shape import inverse_order, reshape, transpose
from fastconv._graph.passes.flow import is_same
from fastconv._graph.values import Value


def covers(value: Value) -> bool:
    """Whether it has each element of its memory once, with no stride negative."""
    span = value.dtype.itemsize
    for dimension in reversed(slowest_first(value.spec)):
        size = value.shape[dimension]
        if size != 1 and value.spec.strides[dimension] != span:
            return False
        span *= size
    return span == value.memory.size


def _can_group(old: Sequence[int], new: Sequence[int]) -> bool:
    return prod(map(peek, old)) == prod(map(peek, new)) > 0


def seen_as(values: Sequence[Value], old: Value, new: Value) -> list[Value] | None:
    """`values` broadcast against `old`. Give views that match `new` in the same way, if strides can."""
    if is_same(old, new):
        return list(values)
    if old.dtype != new.dtype or not (_can_group(old.shape, new.shape) and covers(old) and covers(new)):
        return None
    before, after = slowest_first(old.spec), slowest_first(new.spec)
    shape, back = [new.shape[i] for i in after], inverse_order(after)
    copies = Graph.empty()
    views = [reshape(copies, transpose(value.broadcast_to(old.shape), before), shape) for value in values]
    return None if copies.nodes else [transpose(view, back) for view in views]
