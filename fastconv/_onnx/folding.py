"""Runs single nodes on arrays: at load those whose inputs are constants, and later those between programs."""

from collections.abc import Callable, Sequence
from math import prod
from typing import cast

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._graph.graph import Graph, HostNode
from fastconv._graph.ops import shape
from fastconv._graph.values import TensorSpec, Value
from fastconv._onnx.nodes import Body, Node, needed_for
from fastconv._onnx.operators import OPERATORS, translate
from fastconv._onnx.tensors import Context, NeedsArrays, NeedsData, Tensor
from fastconv._planner.lower import lower

#: Folding may work on so many bytes in all, and on so many more for each byte of the model's tensors.
FOLDED_BYTES, FOLDED_PER_BYTE = 1 << 26, 16
#: With that same allowance, the most that all tensors made of constants alone may take, folded or not.
MOST_CONSTANT_BYTES = 1 << 30


def _computed(context: Context, tensors: list[Tensor]) -> list[Tensor]:
    """With an array for each value."""
    graph, places = context.graph, [i for i, tensor in enumerate(tensors) if type(tensor) is Value]
    if places:
        graph.results = tuple(shape.copy(graph, tensors[i], range(len(tensors[i].shape))) for i in places)
        arrays = lower(graph)()
        for i, array in zip(places, arrays if len(places) > 1 else [arrays], strict=True):
            tensors[i] = array
    return tensors


def evaluate(
    node: Node, inputs: Sequence[Tensor], workers: object, run_body: Callable[..., list[Tensor]]
) -> list[Tensor]:
    context = Context(Graph.empty(), workers, np.inf, {}, run_body)
    return _computed(context, translate(context, node, inputs))


def _bytes_of(tensors: Sequence[Tensor]) -> int:
    return sum(prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)


class Folder:
    """Adds to `constants` what nodes make of them. A node over the budget is left to run with the rest."""

    def __init__(self, constants: dict[int, Array], workers: object) -> None:
        self._constants, self._same = constants, dict[int | None, int | None]()
        self._unfolded: dict[int | None, Tensor] = {None: None}
        allowance = FOLDED_PER_BYTE * sum(array.nbytes for array in constants.values())
        self._context = Context(Graph.empty(), workers, FOLDED_BYTES + allowance, {})
        self._left = self._limit = MOST_CONSTANT_BYTES + allowance

    def folded(self, body: Body, kept: str = "") -> Body:
        """It has no Identity either. Nodes of the operator `kept` stay as they are."""
        nodes, same, constants = [], self._same, self._constants
        for node in body.nodes:
            inputs = [same.get(tensor, tensor) for tensor in node.inputs] if same else node.inputs
            if node.op == "Identity":
                same[node.outputs[0]] = inputs[0]
                continue
            is_constant = all(tensor in constants or tensor in self._unfolded for tensor in inputs)
            if node.op == kept or not (is_constant and OPERATORS[node.op].folds and self._fold(node, inputs)):
                attributes = {
                    k: self.folded(v, kept) if type(v) is Body else v for k, v in node.attributes.items()
                }
                nodes.append(Node(node.op, node.version, node.name, inputs, node.outputs, attributes))
        return Body(body.inputs, needed_for(body.outputs, nodes), body.outputs, body.declared)

    def _tensor(self, number: int | None) -> Tensor:
        """Only the shape and the type, of one that is too large to work on. A view can be vast."""
        if number in self._unfolded:
            return self._unfolded[number]
        array = self._constants[cast(int, number)]
        is_large = array.nbytes > self._context.budget
        return Value.new(TensorSpec.dense(array.shape, array.dtype)) if is_large else array

    def _fold(self, node: Node, inputs: Sequence[int | None]) -> bool:
        context, tensors = self._context, [*map(self._tensor, inputs)]
        context.graph = Graph.empty()
        try:
            results = translate(context, node, tensors)
        except (NeedsArrays, NeedsData, ValueError, TypeError, MemoryError):  # its branch may never be taken
            return False
        if not all(type(result) in (Value, np.ndarray) for result in results):
            return False
        self._left -= _bytes_of(results)
        if self._left < 0:
            raise ValueError(
                f"{node} makes a constant of shape {tuple(results[0].shape)}, "
                f"but this model's computed constants may take at most {self._limit >> 20:,} MiB in all"
            )
        values = [result for result in results if type(result) is Value]
        for step in context.graph.nodes:
            values += step.writes if isinstance(step, HostNode) else filter(None, step.values)
        if (cost := _bytes_of(values)) > context.budget or Value in map(type, tensors):
            for number, result in zip(node.outputs, results, strict=False):
                if number is not None:
                    self._unfolded[number] = Value.new(TensorSpec.dense(result.shape, result.dtype))
            return False
        context.budget -= cost
        try:
            results = _computed(context, results)
        except (ValueError, IndexError):
            return False
        self._constants.update((i, a) for i, a in zip(node.outputs, results, strict=False) if i is not None)
        return True
