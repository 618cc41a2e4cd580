"""Streams a model: it is translated for a long signal, and that graph is rewritten for the chunks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastconv._api.stream.plans import ChunkCall, Rewrite
from fastconv._api.stream.run import REAL, Stream
from fastconv._graph.graph import Graph
from fastconv._graph.passes.flow import writes_of
from fastconv._graph.streams.counts import Unstreamable
from fastconv._graph.streams.network import PinnedLength, Trace, unpinned
from fastconv._graph.values import Memory, Value
from fastconv._onnx.model import Model
from fastconv._onnx.nodes import Node
from fastconv._onnx.segments import translated
from fastconv._onnx.tensors import Context


def _source(
    model: Model, graph: Graph, signals: Sequence[Value], length: int, given: Any, names: tuple[str, ...]
) -> Rewrite:
    """`names` are those of the signals, and then of the other inputs."""
    plan, numbers = model.plan_of(names)
    graph.workers, tensors = plan.workers, dict(plan.tensors)
    for number, value in zip(numbers, (*signals, *given), strict=True):
        plan.check(number, value)
        tensors[number] = value
    context, titles = Context(graph, plan.workers, 0, plan.shared), dict[Memory, str]()
    with unpinned(graph.formulas, length):
        for node in plan.body.nodes:
            first = len(graph.nodes)
            _translate(context, node, tensors)
            titles.update((y.memory, str(node)) for own in graph.nodes[first:] for y in writes_of(own))
    graph.results = tuple(context.value(tensors[number]) for number in plan.body.outputs)
    rewrite = Trace(graph, signals, length, titles).rewrite
    return Rewrite(rewrite, lambda arrays: arrays[0] if len(arrays) == 1 else tuple(arrays))


def _translate(context: Context, node: Node, tensors: dict[int, Any]) -> None:
    try:
        _, between, rest, _ = translated(context, [node], tensors)
    except ValueError as error:
        if isinstance(error.__cause__, PinnedLength):
            raise PinnedLength(f"cannot stream {node}: it needs the length of the whole signal") from None
        raise
    if between or rest:
        raise Unstreamable(f"cannot stream {(between + rest)[0]}: its sizes or its steps depend on data")


class ModelStream:
    def __init__(self, model: Model) -> None:
        self._model, self.stream = model, Stream(partial(_source, model), model.workers)
        self._names = [info.name for info in model.inputs]

    def advance(
        self, chunks: tuple[Any, ...], state: Any, flush: object, axis: int | None, keywords: dict[str, Any]
    ) -> tuple[Any, Any]:
        """The chunks are the first inputs that are not named."""
        free = [name for name in self._names if name not in keywords] if keywords else self._names
        if len(chunks) > len(free):
            raise TypeError(f"the model takes the inputs {self._names}, but got {len(chunks)} by position")
        names = (*free[: len(chunks)], *keywords)
        arrays = tuple(map(self._model.array_for, names, (*chunks, *keywords.values())))
        call = ChunkCall(arrays[: len(chunks)], arrays[len(chunks) :], {"names": names})
        return self.stream.advance(call, REAL, state, flush, axis)
