"""Turns a call's arguments into the inputs of a graph."""

from collections.abc import Callable, Sequence
from typing import Any

from fastconv._core.device import DEVICE_ALIGNMENT, on_device
from fastconv._core.dtypes import FLOAT64
from fastconv._core.sizes import Formulas, fixed
from fastconv._graph.graph import Graph
from fastconv._graph.values import Memory, TensorSpec, Value
from fastconv._kernels.calls.frame import Leaf, Shape, map_leaves

#: ``build(graph, *arguments, **options)`` adds a call's nodes, and returns its result or results.
Build = Callable[..., Value | Sequence[Value]]


def _input(formulas: Formulas, slot: int, leaf: Leaf) -> Value:
    shape, strides = tuple(map(formulas.size, leaf.shape)), tuple(map(formulas.size, leaf.strides))
    dtype = getattr(leaf.given, "dtype", FLOAT64)
    spec = TensorSpec(shape, strides, dtype, leaf.aligned, leaf.writeable)
    if on_device(leaf.given):  # CUDA kernels are planned for one size
        if not leaf.aligned:
            raise ValueError(
                f"an array on a CUDA device is not aligned to its {dtype.itemsize}-byte elements"
            )
        start = leaf.given.data
        spec = fixed(spec)._replace(aligned=start.ptr % DEVICE_ALIGNMENT == 0, device=int(start.device_id))
    return Value(spec, Memory(slot=slot))


def graph_of(
    arguments: tuple[Any, ...], has_out: bool, leaves: Sequence[Leaf], registers: Sequence[int]
) -> tuple[Graph, tuple[Any, ...]]:
    """An empty graph, and the arguments with a `Value` for each array and float, and sizes for a `Shape`."""
    formulas = Formulas(registers)
    inputs = [_input(formulas, slot, leaf) for slot, leaf in enumerate(leaves)]
    remaining = iter(inputs)

    def traced(given: object) -> object:
        return next(remaining).shape if type(given) is Shape else next(remaining)

    return Graph(formulas, inputs, inputs[-1] if has_out else None), map_leaves(traced, arguments)


def trace(
    build: Build,
    arguments: tuple[Any, ...],
    out: object,
    options: dict[str, Any],
    leaves: Sequence[Leaf],
    registers: Sequence[int],
) -> Graph:
    graph, traced = graph_of(arguments, out is not None, leaves, registers)
    results = build(graph, *traced, **options)
    graph.results = (results,) if isinstance(results, Value) else tuple(results)
    return graph
