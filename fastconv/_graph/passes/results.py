"""Gives each result a C-ordered array of its own."""

from math import prod

from fastconv._graph.graph import Graph
from fastconv._graph.ops.shape import copy
from fastconv._graph.passes.flow import CALLER, Flow
from fastconv._graph.values import TensorSpec, Value


def _is_whole(value: Value) -> bool:
    memory = value.memory
    if memory.slot is not None or value.is_constant or value.spec.is_empty:
        return False
    return value.spec.is_c_contiguous and prod(value.shape) * value.dtype.itemsize == memory.size


def own_results(flow: Flow) -> None:
    """An input, a constant, a view or what has another owner is copied. Later passes may remove the copy."""
    graph, results = flow.graph, list[Value]()
    for value in graph.results:
        if _is_whole(value) and all(value.memory is not other.memory for other in (*results, *graph.kept)):
            results.append(Value(TensorSpec.dense(value.shape, value.dtype), value.memory))
            continue
        found, own = flow.producer(value), Graph(graph.formulas, (), None)
        workers = found[1].op.workers if found else graph.workers
        results.append(copy(own, value, range(len(value.shape)), workers=workers))
        flow.append(own.nodes[0])
        flow.readers[value.memory].remove(CALLER)
        flow.readers[results[-1].memory].append(CALLER)
    graph.results = tuple(results)
