"""Runs single nodes on arrays: at load those whose inputs are constants, and later those between programs."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._core.sizes import Formulas
from fastconv._graph.graph import Graph, HostNode
from fastconv._graph.ops import shape
from fastconv._graph.values import Value
from fastconv._planner.lower import lower
from fastconv.interop.onnx._nodes import Body, Node, needed_for
from fastconv.interop.onnx._operators import OPERATORS, translate
from fastconv.interop.onnx._tensors import Context, NeedsArrays, Tensor

#: Folding may work on so many bytes in all, and on so many more for each byte of the model's tensors.
FOLDED_BYTES, FOLDED_PER_BYTE = 1 << 26, 16


def _empty_graph() -> Graph:
    return Graph(Formulas(()), (), None)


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
    context = Context(_empty_graph(), workers, np.inf, {}, run_body)
    return _computed(context, translate(context, node, inputs))


class Folder:
    """Adds to `constants` what nodes make of them. A node over the budget is left to run with the rest."""

    def __init__(self, constants: dict[int, Array], workers: object) -> None:
        self._constants, self._same = constants, dict[int | None, int | None]()
        budget = FOLDED_BYTES + FOLDED_PER_BYTE * sum(array.nbytes for array in constants.values())
        self._context = Context(_empty_graph(), workers, budget, {})

    def folded(self, body: Body) -> Body:
        """It has no Identity either."""
        nodes, same, constants = [], self._same, self._constants
        for node in body.nodes:
            inputs = [same.get(tensor, tensor) for tensor in node.inputs] if same else node.inputs
            if node.op == "Identity":
                same[node.outputs[0]] = inputs[0]
                continue
            is_constant = all(tensor is None or tensor in constants for tensor in inputs)
            if not (is_constant and OPERATORS[node.op].folds and self._fold(node, inputs)):
                attributes = {k: self.folded(v) if type(v) is Body else v for k, v in node.attributes.items()}
                nodes.append(Node(node.op, node.version, node.name, inputs, node.outputs, attributes))
        return Body(body.inputs, needed_for(body.outputs, nodes), body.outputs, body.declared)

    def _fold(self, node: Node, inputs: Sequence[int | None]) -> bool:
        context, arrays = self._context, [None if i is None else self._constants[i] for i in inputs]
        if any(array is not None and array.nbytes > context.budget for array in arrays):  # a view can be vast
            return False
        context.graph = _empty_graph()
        try:
            results = translate(context, node, arrays)
        except (NeedsArrays, ValueError, TypeError, MemoryError):  # its branch may never be taken
            return False
        values = [result for result in results if type(result) is Value]
        for step in context.graph.nodes:
            values += step.writes if isinstance(step, HostNode) else filter(None, step.values)
        cost = sum(prod(value.shape) * value.dtype.itemsize for value in values)
        if cost > context.budget or not all(type(result) in (Value, np.ndarray) for result in results):
            return False
        context.budget -= cost
        try:
            results = _computed(context, results)
        except (ValueError, IndexError):
            return False
        self._constants.update((i, a) for i, a in zip(node.outputs, results, strict=False) if i is not None)
        return True
