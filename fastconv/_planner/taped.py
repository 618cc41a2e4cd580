"""A graph as a forward program that writes a tape, and the backward programs that read it.

All of them work out their sizes from the graph's own inputs, with one set of formulas. So the tape and the
gradients of the results are passed as bare addresses: as arrays without dimensions.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastconv._core import settings
from fastconv._core.dtypes import BYTE, Array, is_float
from fastconv._graph.gradients.reverse import Reversal
from fastconv._graph.graph import Graph
from fastconv._graph.ops.elementwise import Elementwise, exact_real, slowest_first
from fastconv._graph.ops.shape import inverse_order, transpose
from fastconv._graph.passes import BACKWARD_PASSES, PASSES, optimize
from fastconv._graph.passes.views import covers
from fastconv._graph.values import Memory, TensorSpec, Value
from fastconv._heuristics.threads import CACHE_LINE, round_up
from fastconv._kernels.calls.cache import Compiled
from fastconv._kernels.calls.program import Program
from fastconv._planner.bands import band
from fastconv._planner.lower import lower
from fastconv._planner.report import observer

#: The backward programs that are kept for one forward program.
MOST_BACKWARD_PROGRAMS = 16


def dense_input(graph: Graph, x: Value) -> Value:
    """A view that covers its memory, so that a gradient can lie as it does. A copy only if need be."""
    if not is_float(x.dtype):
        return x
    spec = TensorSpec.dense(x.shape, x.dtype.newbyteorder("="), slowest_first(x.spec))
    x.memory.size = Value.new(spec).memory.size
    if x.dtype.isnative and x.spec.aligned and covers(x):
        return Value(spec, x.memory)
    return graph.add(Elementwise(spec.dtype, real=exact_real(x.dtype)), x, out=Value.new(spec)).outputs[0]


def _address(array: Array) -> Array:
    """Of a dense array."""
    return array[(0,) * array.ndim + (...,)] if array.size else np.empty((), array.dtype)


def _optimize(graph: Graph, passes: Sequence[Callable[..., None]], keeps_orders: bool) -> None:
    """The passes give results in C order, so they get them with their axes in the order that is to be."""
    orders = [slowest_first(y.spec) if keeps_orders else list(range(len(y.shape))) for y in graph.results]
    graph.results = tuple(map(transpose, graph.results, orders))
    optimize(graph, passes)
    backs = [inverse_order(order) for order in orders]
    graph.results = tuple(map(transpose, graph.results, backs))


def _lower(graph: Graph) -> Program:
    graph.assemble = list
    return lower(graph, observer if settings.current().is_observed else None)


class Taped:
    """Many threads may use it. It serves the inputs that fit the program which `sizer` gives."""

    def __init__(self, graph: Graph, inputs: Sequence[Value]) -> None:
        """`inputs` come from `dense_input`. The results of a network are in C order; others keep theirs."""
        self._reversal, self._formulas, self._lock = Reversal(graph, inputs), graph.formulas, threading.Lock()
        self._workers, self._settings, slot = graph.workers, settings.current(), len(graph.inputs)
        self._dys = [
            Value(
                TensorSpec.dense(y.shape, y.dtype, None if graph.is_network else slowest_first(y.spec)),
                Memory(slot=i),
            )
            for i, y in enumerate(graph.results, slot + 1)
        ]
        self._inputs = [*graph.inputs, Value(TensorSpec((), (), BYTE), Memory(slot=slot))]
        graph.inputs, graph.kept = self._inputs, self._reversal.saved(self._backward_graph(), self._dys)
        _optimize(graph, PASSES, not graph.is_network)
        band(graph)
        self._tape_bytes = 0
        for value in graph.kept:
            value.memory.slot, value.memory.start = slot, self._tape_bytes
            self._tape_bytes += round_up(value.memory.size, CACHE_LINE) + CACHE_LINE
        self._forward, self._backward = (
            _lower(graph),
            Compiled(self._compile_backward, MOST_BACKWARD_PROGRAMS),
        )

    def sizer(self, assemble: Callable[[int], Any]) -> Program:
        """A program without steps, whose result is ``assemble(bytes of the tape)``. Ask for it once."""
        graph = Graph(self._formulas, self._inputs[:-1], None)
        graph.results = (Value(TensorSpec((self._tape_bytes + 1, 0), (0, 0), BYTE), Memory()),)
        graph.assemble = lambda results: assemble(len(results[0]))
        program = lower(graph)
        self._ranges = self._formulas.ranges
        return program

    def _backward_graph(self) -> Graph:
        graph = Graph(self._formulas, [*self._inputs, *self._dys], None)
        graph.workers = self._workers
        return graph

    def _compile_backward(
        self, arguments: Any, out: None, options: dict[str, Any], leaves: Any, registers: Sequence[int]
    ) -> Program:
        with self._lock:
            self._formulas.restart(registers, self._ranges)
            graph = self._backward_graph()
            dys = [dy if is_given else None for dy, is_given in zip(self._dys, options["given"], strict=True)]
            graph.results = tuple(self._reversal.add_to(graph, dys, options["needs"]))
            _optimize(graph, BACKWARD_PASSES, True)
            return _lower(graph)

    def forward(self, inputs: Sequence[Any], tape: Array) -> list[Array]:
        """`tape` starts on a cache line."""
        results: list[Array] = self._forward(*inputs, _address(tape))
        return results

    def backward(
        self, inputs: Sequence[Any], tape: Array, dys: Sequence[Array | None], needs: Sequence[bool]
    ) -> list[Array]:
        """The needed gradients. `dys` have the types and strides of the results; None stands for zeros."""
        addresses = [_address(tape if dy is None else dy) for dy in (tape, *dys)]
        options = {"given": [dy is not None for dy in dys], "needs": needs}
        with settings.restored(self._settings):  # a tape suits one instruction set only
            gradients: list[Array] = self._backward.run((*inputs, *addresses), None, options)
        return gradients
