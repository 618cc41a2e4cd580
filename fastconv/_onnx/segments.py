"""Runs a body as programs. Most are one; a size or a branch that depends on data starts another.

A `Segment` has the nodes that are still to run. For each size class it translates all that it can into one
program, and its `Exit` says what comes then: the nodes that need arrays, and the segment of the rest.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from fastconv._core.dtypes import BOOL, BYTE, INT64, Array, DType
from fastconv._graph.graph import Graph
from fastconv._graph.passes import optimize
from fastconv._graph.values import Memory, TensorSpec, Value
from fastconv._kernels.calls.frame import Shape
from fastconv._onnx.files import PLAIN
from fastconv._onnx.folding import Folder, evaluate
from fastconv._onnx.nodes import Body, Node
from fastconv._onnx.operators import OPERATORS, translate
from fastconv._onnx.qdq import Rewriter, is_quantized
from fastconv._onnx.tensors import SMALL, Context, NeedsArrays, NeedsData, Tensor, symbolic, whole_numbers
from fastconv._planner.cache import compiled

#: While a program is built, NumPy may work on so many bytes for a node.
_BUILD_BUDGET = 1 << 15
#: NumPy's arrays have at least so many dimensions.
_MOST_DIMENSIONS = 32
_INTEGERS = {dtype: dtype.name for dtype in (INT64, np.dtype(np.int32), BOOL)}
_BY_NAME = {dtype.name: dtype for dtype in PLAIN}
#: Stands for what no program can hold: a sequence, an empty optional, or an array of another type.
_OPAQUE = "opaque"


class Exit(NamedTuple):
    """A program gives the `arrays`, then `_carriers` of the `integers` and of its exit's number."""

    arrays: tuple[int, ...]
    integers: tuple[tuple[int, tuple[int, ...], DType], ...]  #: each tensor with its shape and type
    between: tuple[Node, ...]
    following: "Segment | None"


def _carriers(integers: Sequence[int]) -> list[Value]:
    """Empty results whose strides are these ints. A program works them out with its sizes, in no step."""
    parts = [tuple(integers[i : i + _MOST_DIMENSIONS]) for i in range(0, len(integers), _MOST_DIMENSIONS)]
    return [Value(TensorSpec((0,) * len(part), part, BYTE), Memory()) for part in parts]


def _entered(argument: Any) -> Tensor:
    """The tensor that `Segment.run` has described."""
    if type(argument) is not tuple:
        return argument
    elements, sizes, name = argument
    if type(elements) is str:
        return np.frombuffer(bytes.fromhex(elements), _BY_NAME[name]).reshape(sizes)
    return symbolic(elements, sizes, _BY_NAME[name])


def _steering(nodes: Sequence[Node]) -> set[int]:
    """The tensors whose elements may decide a shape or a branch, directly or by symbolic arithmetic."""
    found: set[int | None] = set()
    for node in reversed(nodes):
        operator = OPERATORS[node.op]
        found.update(node.inputs[operator.steering])
        if operator.is_symbolic and not found.isdisjoint(node.outputs):
            found.update(node.inputs)
        for body in node.bodies():
            found.update(_steering(body.nodes))
    return {tensor for tensor in found if tensor is not None}


class ModelPlan:
    """A body with its constants folded, and the segments made for it and for the bodies in it."""

    def __init__(
        self,
        body: Body,
        fed: set[int],
        constants: dict[int, Array],
        workers: int | None,
        check: Callable[[int, Tensor], None],
    ) -> None:
        """`check` gets each of the inputs that are `fed`, when a program is built for it."""
        body = Body(sorted(fed), body.nodes, body.outputs, body.declared)
        folder = Folder(constants, workers)
        if is_quantized(body):
            body = Rewriter(constants).rewritten(folder.folded(body, kept="DequantizeLinear"))
        self.body, self.workers, self.check = folder.folded(body), workers, check
        self.constants = {tensor: constants[tensor] for tensor in self.body.captures}
        self.tensors = {
            tensor: _OPAQUE if array.dtype not in PLAIN else array if array.size <= SMALL else Value.of(array)
            for tensor, array in self.constants.items()
        }
        self.shared: dict[Hashable, Value] = {}
        self._segments: dict[Hashable, Segment] = {}
        self._firsts: dict[Body, Segment] = {}

    def segment(self, nodes: Sequence[Node], known: Iterable[int] = ()) -> "Segment":
        key = tuple(nodes), frozenset(known)
        return self._segments.get(key) or self._segments.setdefault(key, Segment(self, *key))

    def run(self, body: Body, arrays: dict[int, Tensor]) -> list[Tensor]:
        """`arrays` has the body's inputs and captures, and is used up."""
        segment: Segment | None = self._firsts.get(body)
        if segment is None:
            inputs = set(body.inputs) if body is self.body else ()
            segment = self._firsts.setdefault(body, Segment(self, tuple(body.nodes), frozenset(), inputs))
        while True:
            exit = segment.run(arrays)
            for node in exit.between:
                self._run_node(node, arrays)
            if (segment := exit.following) is None:
                return [arrays[tensor] for tensor in body.outputs]
            for tensor in arrays.keys() - {*segment.inputs, *body.outputs}:
                del arrays[tensor]

    def add_to(self, graph: Graph, *inputs: Value) -> list[Value]:
        """Make the whole body part of another network."""
        tensors: dict[int, Tensor] = self.tensors | dict(zip(self.body.inputs, inputs, strict=True))
        for tensor in self.body.inputs:
            self.check(tensor, tensors[tensor])
        context = Context(graph, self.workers, 0, self.shared)
        _, between, rest, _ = translated(context, self.body.nodes, tensors)
        if between or rest:
            raise TypeError(
                "the model cannot be traced, as vjp and other networks need, "
                f"since its {[*between, *rest][0].op} depends on the values of arrays"
            )
        return [context.value(tensors[tensor]) for tensor in self.body.outputs]

    def _run_node(self, node: Node, arrays: dict[int, Tensor]) -> None:
        def run_body(body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
            captures = {tensor: arrays[tensor] for tensor in body.captures if tensor in arrays}
            return self.run(body, captures | dict(zip(body.inputs, inputs, strict=True)))

        inputs = [i if i is None else arrays[i] if i in arrays else self.constants[i] for i in node.inputs]
        results = evaluate(node, inputs, self.workers, run_body)
        arrays.update((i, result) for i, result in zip(node.outputs, results, strict=False) if i is not None)


class Segment:
    """The elements of the `known` inputs are part of a call's key. The `checked` ones are the model's."""

    def __init__(
        self, plan: ModelPlan, nodes: tuple[Node, ...], known: frozenset[int], checked: Iterable[int] = ()
    ) -> None:
        self._plan, self._nodes, self._known, self._checked = plan, nodes, known, sorted(checked)
        own = {tensor for node in nodes for tensor in node.outputs}
        self.inputs = sorted(
            {*checked, *(t for node in nodes for t in node.reads)} - own - plan.constants.keys()
        )
        self._steering = _steering(nodes).intersection(self.inputs) | known
        self._numbers, self._counter = dict[Exit, int](), count()
        self._exits: dict[int, Exit] = {}
        self._compiled = compiled(self._build, plan.workers)

    def run(self, arrays: dict[int, Tensor]) -> Exit:
        """It adds its results to `arrays`."""
        described = []
        for tensor in self.inputs:
            array = arrays[tensor]
            if type(array) is not np.ndarray or array.dtype not in PLAIN:
                array = _OPAQUE
            elif not array.ndim or tensor in self._steering:
                array = self._by_value(tensor, array)
            described.append(array)
        results = self._compiled.run(tuple(described), None, {})
        if type(results) is not tuple:
            results = (results,)
        exit = self._exits[results[-1].strides[0]]
        arrays.update(zip(exit.arrays, results, strict=False))
        if exit.integers:
            integers = (stride for carrier in results[len(exit.arrays) :] for stride in carrier.strides)
            for tensor, sizes, dtype in exit.integers:
                arrays[tensor] = np.array([next(integers) for _ in range(prod(sizes))], dtype).reshape(sizes)
        return exit

    def _by_value(self, tensor: int, array: Array) -> Any:
        """Integers stay symbolic. Other elements are part of the key."""
        name = _INTEGERS.get(array.dtype)
        if name is not None and array.size <= SMALL:
            return Shape(array.ravel().tolist()), array.shape, name
        if tensor not in self._known:
            return array
        return array.tobytes().hex(), array.shape, array.dtype.name

    def _build(self, graph: Graph, *arguments: Any) -> list[Value]:
        plan = self._plan
        graph.is_network, graph.workers = True, plan.workers
        tensors: dict[int, Tensor] = plan.tensors | dict(
            zip(self.inputs, map(_entered, arguments), strict=True)
        )
        for tensor in self._checked:
            if tensors[tensor] is not _OPAQUE:
                plan.check(tensor, tensors[tensor])
        context = Context(graph, plan.workers, 0, plan.shared)
        done, between, rest, known = translated(context, self._nodes, tensors)
        wanted = {tensor for node in (*between, *rest) for tensor in node.reads}
        wanted.update(cast(int, node.outputs[0]) for node in done if node.op == "Handover")
        arrays, integers = dict[int, Value](), dict[int, Tensor]()
        for tensor in (tensor for node in done for tensor in node.outputs if tensor in wanted):
            own = tensors[tensor]
            if own.dtype in _INTEGERS and whole_numbers(own) is not None:
                integers[tensor] = own
            else:
                arrays[tensor] = context.value(own)
        graph.results = tuple(arrays.values())
        optimize(graph)
        known |= self._known | integers.keys()
        known &= {tensor for node in rest for tensor in node.reads}
        described = tuple((tensor, own.shape, own.dtype) for tensor, own in integers.items())
        exit = Exit(tuple(arrays), described, tuple(between), plan.segment(rest, known) if rest else None)
        number = self._numbers.setdefault(exit, next(self._counter))
        self._exits[number] = exit
        items = [item for own in integers.values() for item in whole_numbers(own).flat]  # type: ignore[union-attr]
        return [*graph.results, *_carriers(items), *_carriers([number])]


def translated(
    context: Context, nodes: Sequence[Node], tensors: dict[int, Tensor]
) -> tuple[list[Node], list[Node], list[Node], set[int]]:
    """Add all that can be in this program, and put its outputs among the `tensors`.

    Returns those nodes, those to run on arrays right after, the rest, and the tensors that it must know.
    """
    done, between, rest, known = list[Node](), list[Node](), list[Node](), set[int]()
    pending, after_between = list(reversed(nodes)), set[int | None]()
    while pending:
        node = pending.pop()
        operator, first = OPERATORS[node.op], len(context.graph.nodes)
        missing = [i for i in (node.inputs if node.op == "If" else node.reads) if i not in tensors]
        if missing and not (operator.needs_arrays and after_between.issuperset(missing)):
            rest.append(node)
            continue
        inputs = [tensors.get(i) for i in node.inputs]  # type: ignore[arg-type]
        try:
            if operator.needs_arrays or any(each is _OPAQUE for each in inputs):
                raise NeedsArrays
            context.budget = _BUILD_BUDGET
            results = translate(context, node, inputs)
            if any(type(each) is np.ndarray and each.dtype not in PLAIN for each in results):
                raise NeedsArrays
        except NeedsArrays:
            del context.graph.nodes[first:]
            between.append(node)
            after_between.update(node.outputs)
        except NeedsData as needs:
            del context.graph.nodes[first:]
            rest.append(node)
            known.update(i for i in node.reads if tensors.get(i) is needs.tensor)
        else:
            if node.op == "If":
                pending += reversed(results)
                continue
            done.append(node)
            for tensor, result in zip(node.outputs, results, strict=False):
                is_large = type(result) is np.ndarray and result.size > SMALL
                if tensor is not None:
                    tensors[tensor] = context.value(result) if is_large else result
    return done, between, rest, known
