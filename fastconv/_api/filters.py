"""The compiled functions under the SciPy drop-ins, which check the arguments."""

from collections.abc import Sequence
from typing import cast

from fastconv._core.dtypes import DType
from fastconv._graph.graph import Graph
from fastconv._graph.ops.filters import (
    Blend,
    Resample,
    add_convolution,
    add_passes,
    add_window,
    can_add_at_once,
    result_like,
)
from fastconv._graph.ops.shape import copy
from fastconv._graph.values import Value
from fastconv._heuristics.filters.problem import Footprint, Pass
from fastconv._planner.cache import compiled

#: The passes of a separable filter, and the weights of each or the cell for doubts.
Term = tuple[Sequence[Pass], Sequence[Value]]


def _ordered(graph: Graph, x: Value, reorders: bool) -> Value:
    return copy(graph, x, range(len(x.shape))) if reorders else x


def _separable(
    graph: Graph,
    kind: str,
    x: Value | None,
    reorders: bool,
    fill: Value,
    terms: Sequence[Term],
    rank: int,
    is_norm: bool,
    dtype: DType,
) -> Value:
    """The sum of the terms, or the root of the sum of their squares.

    Without x, running means filter ``out`` in place.
    """
    x = _ordered(graph, cast(Value, x or graph.out), reorders)
    y = result_like(graph, x, dtype)
    firsts = [passes[0] for passes, _ in terms]
    if not is_norm and all(len(passes) == 1 for passes, _ in terms) and can_add_at_once(x, y, firsts):
        weights = [own[0] for _, own in terms]
        add_passes(graph, kind, x, y, fill, firsts, weights, blend=Blend(adds=True), is_sum=True)
        return y
    for i, (passes, own) in enumerate(terms):
        add_passes(
            graph, kind, x, y, fill, passes, own, rank, Blend(is_norm, i > 0, is_norm and i == len(terms) - 1)
        )
    return y


def _window(
    graph: Graph,
    kind: str,
    x: Value,
    reorders: bool,
    fill: Value,
    footprint: Footprint,
    own: Value,
    rank: int,
    dtype: DType,
) -> Value:
    y = result_like(graph, x, dtype)
    add_window(graph, kind, _ordered(graph, x, reorders), y, fill, footprint, own, rank)
    return y


def _convolved(
    graph: Graph, x: Value, fill: Value, footprint: Footprint, w: Value, is_complex: bool
) -> Value:
    y = cast(Value, graph.out)
    add_convolution(graph, x, y, fill, footprint, w, is_complex)
    return y


def _resampled(graph: Graph, x: Value, h: Value, up: int, down: int, shift: int) -> Value:
    return graph.add(Resample(up, down, shift), x, h, out=graph.out).outputs[0]


separable, window = compiled(_separable), compiled(_window)
convolved, resampled = compiled(_convolved), compiled(_resampled)
