"""The gradients found so far, and how they pass between the views of one memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeGuard, TypeVar

import numpy as np

from fastconv._core.dtypes import is_float
from fastconv._core.sizes import Size
from fastconv._graph.graph import Graph, Node
from fastconv._graph.ops import shape
from fastconv._graph.ops.elementwise import Elementwise, exact_real, new_like, slowest_first
from fastconv._graph.ops.reduce import reduce
from fastconv._graph.passes.flow import is_same
from fastconv._graph.passes.views import covers, seen_as
from fastconv._graph.post import Instruction, with_numbers, with_value
from fastconv._graph.values import Memory, TensorSpec, Value

#: ``rule(adjoints, node, *gradients of its outputs)`` adds those of its inputs. The node has no post-ops,
#: unless it is `Elementwise`. Only a node with several outputs can get None for one.
Rule = Callable[..., None]
F = TypeVar("F", bound=Rule)
RULES: dict[type, Rule] = {}
#: An instruction, or an opcode's name with an operand and then alpha.
Term = Instruction[Value] | tuple[str] | tuple[str, Value | float] | tuple[str, Value | float, float]


def rule_of(*ops: type) -> Callable[[F], F]:
    def register(rule: F) -> F:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


class NoGradient(TypeError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"vjp has no gradient for {what}; pass needs=False for the arguments that it depends on, "
            "or compute it outside the network"
        )


def _instruction(term: Term) -> Instruction[Value]:
    if isinstance(term, Instruction):
        return term
    given: list[Any] = [*term, *(0.0, 1.0)[len(term) - 1 :]]
    code, operand, alpha = given
    if isinstance(operand, Value):
        return with_value(code, operand)._replace(alpha=Value.number(alpha))
    return with_numbers(code, alpha, operand)


class Adjoints:
    """A gradient has the shape and the type of its value. `active` has the memories that need one."""

    def __init__(self, graph: Graph, active: set[Memory]) -> None:
        self.graph, self.active = graph, active
        self._parts: defaultdict[Memory, list[tuple[Value, Value]]] = defaultdict(list)
        #: Those of the node whose rule is running.
        self.workers: object = None
        self.real = "float32"
        #: For the result of a batch norm that only a relu reads, that relu.
        self.clips: dict[Memory, Node] = {}

    def wants(self, value: Value | None) -> TypeGuard[Value]:
        if value is None or value.memory not in self.active:
            return False
        return is_float(value.dtype) and not value.spec.is_empty

    def new(self, like: Value) -> Value:
        return new_like(like, np.dtype(self.real))

    def sweep(self, like: Value, x: Value, *terms: Term, out: Value | None = None) -> Value:
        """`x` taken through instructions. The result has the shape and the memory order of `like`."""
        y = out or self.new(like)
        op = Elementwise(y.dtype, self.workers, real=exact_real(y.dtype) if out else self.real)
        post = [_instruction(term) for term in terms]
        return self.graph.add(op, x.broadcast_to(y.shape), post=post, out=y).outputs[0]

    def total(self, x: Value, axes: Sequence[int], kind: str = "sum") -> Value:
        return reduce(self.graph, x, kind, axes, True, workers=self.workers, dtype=self.real)

    def number(self, size: int) -> Value | float:
        """A size as an operand."""
        return shape.full(self.graph, (), size, np.dtype(self.real)) if type(size) is Size else float(size)

    def arranged(self, gradient: Value, like: Value) -> Value:
        """In the memory order of `like`, with no axis broadcast."""
        is_spread = any(size != 1 and step == 0 for size, step in zip(*gradient.spec[:2], strict=True))
        if not is_spread and slowest_first(gradient.spec) == slowest_first(like.spec):
            return gradient
        return self.sweep(like, gradient, out=new_like(like, gradient.dtype))

    def add(self, value: Value | None, gradient: Value) -> None:
        """`value` may broadcast against its gradient."""
        if not self.wants(value) or gradient.spec.is_empty:
            return
        view = value.broadcast_to(gradient.shape)
        spread = [i for i, size in enumerate(view.shape) if size != 1 and view.spec.strides[i] == 0]
        if spread:
            gradient = self.total(gradient, spread)
            view = view.view(gradient.shape, view.spec.strides)
        parts, dtype = self._parts[value.memory], value.dtype
        terms = [("ADD", parts.pop()[1])] if parts and is_same(parts[-1][0], view) else []
        if terms or gradient.dtype != dtype:
            gradient = self.sweep(view, gradient, *terms, out=new_like(view, dtype))
        parts.append((view, gradient))

    def take(self, value: Value) -> Value | None:
        """The gradient of what a node wrote, once all its readers have added theirs; None for zeros."""
        parts = self._parts.get(value.memory)
        if not parts or value.spec.is_empty:
            return None
        if covers(value) and all(covers(view) for view, _ in parts):
            return self._sum(value, parts)
        mirror = self._mirror(value)
        return mirror.view(*value.spec[:2], value.offset)

    def clear(self, value: Value) -> None:
        """A node wrote over this part of a memory, so what stood there before gets no gradient."""
        mirror = shape.copy(self.graph, self._mirror(value), workers=self.workers)
        self.sweep(value, Value.number(0), out=mirror.view(*value.spec[:2], value.offset))
        self._parts[value.memory] = [(self._parts[value.memory][0][0], mirror)]

    def dense(self, gradient: Value, like: Value) -> Value:
        """With the very strides of `like`, which covers its memory."""
        if is_same(Value(gradient.spec, like.memory), like):
            return gradient
        return self.sweep(like, gradient, out=new_like(like, gradient.dtype))

    def _sum(self, whole: Value, parts: Sequence[tuple[Value, Value]]) -> Value:
        """Of parts that cover the memory, as `whole` arranges it."""
        terms = []
        for view, gradient in reversed(parts):
            seen = seen_as([gradient], view, whole) or seen_as([self.dense(gradient, view)], view, whole)
            assert seen is not None
            terms.append(seen[0])
        first, *others = terms
        if not others:
            return first
        return self.sweep(whole, first, *[("ADD", own) for own in others], out=new_like(whole, first.dtype))

    def _mirror(self, value: Value) -> Value:
        """The gradient of its whole memory, element for element. It becomes that memory's one part."""
        parts, size = self._parts[value.memory], value.dtype.itemsize
        flat = Value(TensorSpec((value.memory.size // size,), (size,), value.dtype), value.memory)
        whole = [(view, self.dense(gradient, view)) for view, gradient in parts if covers(view)]
        pieces = [(view, gradient) for view, gradient in parts if not covers(view)]
        mirror = self._sum(flat, whole) if whole else Value.number(0)
        if pieces:
            mirror = self.sweep(flat, mirror, out=new_like(flat, pieces[0][1].dtype))
        for view, gradient in pieces:
            target = mirror.view(*view.spec[:2], view.offset)
            self.sweep(view, target, ("ADD", gradient), out=target)
        parts[:] = [(flat, mirror)]
        return mirror


def count_of(value: Value, axes: Sequence[int]) -> int:
    return prod(value.shape[i] for i in axes)
