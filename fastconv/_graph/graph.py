"""A graph: the nodes of one call, in the order in which they run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from fastconv._core.dtypes import Array
from fastconv._core.problem import CHANNEL, Problem
from fastconv._core.sizes import Formulas
from fastconv._graph.post import Instruction
from fastconv._graph.values import TensorSpec, Value


class Inferred(NamedTuple):
    """What an op makes of its inputs."""

    outputs: tuple[TensorSpec, ...]
    problem: Problem  #: as solvers and the tuning database see it
    axes: bytes  #: the kernels' axis for each dimension of the data and of the first output
    is_empty: bool = False  #: there is nothing to sum, and the problem has 1 for each size of 0


class Op(Protocol):
    """Frozen attributes. It holds no array, and no size of its data."""

    @property
    def method(self) -> object:
        """As the user gave it, like `workers`. The planner checks both."""

    @property
    def workers(self) -> object: ...

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        """Check the inputs, with the errors that users see. If `out` is given, it is the first output."""


class Node(NamedTuple):
    op: Op
    inputs: tuple[Value | None, ...]
    post: tuple[Instruction[Value], ...]  #: applied to the first output
    outputs: tuple[Value, ...]
    problem: Problem
    axes: bytes
    is_empty: bool
    chosen: Any = None  #: what the planner has settled for it, if it had to do so early

    @property
    def channel_dimension(self) -> int:
        return self.axes.index(CHANNEL)

    @property
    def values(self) -> list[Value | None]:
        return [*self.inputs, *self.outputs, *(step.operand for step in self.post)]

    def input(self, index: int) -> Value:
        """One that cannot be absent."""
        value = self.inputs[index]
        assert value is not None
        return value


class HostNode(NamedTuple):
    """Python that runs between steps. It gets `arguments` with an array in place of each value."""

    function: Callable[..., object]
    arguments: tuple[object, ...]
    writes: tuple[Value, ...] = ()
    ufunc: object = None  #: what it computes, if its arguments are the result and the inputs of that

    @property
    def name(self) -> str:
        name: str = getattr(getattr(self.function, "func", self.function), "__name__", "python")
        return name.lstrip("_")


class Graph:
    """`inputs` has a value for each slot of the call. `out`, if there is one, is the last of them."""

    def __init__(self, formulas: Formulas, inputs: Sequence[Value], out: Value | None) -> None:
        self.formulas, self.inputs, self.out = formulas, inputs, out
        self.nodes: list[Node | HostNode] = []
        self.results: tuple[Value, ...] = ()
        self.kept: Sequence[Value] = ()  #: what must be computed too, where it is, for a later call
        #: Whether layouts may be chosen for the nodes that follow, and not for the caller.
        self.is_network = False
        self.is_repeatable = True  #: not so if it draws random numbers, or reads what other calls change
        self.workers: object = None  #: of the nodes that passes add
        #: Makes what a call returns of the results' arrays. By default that is the one, or a tuple.
        self.assemble: Callable[[list[Array]], object] | None = None

    @classmethod
    def empty(cls) -> "Graph":
        """It has no inputs."""
        return cls(Formulas(()), (), None)

    def add(
        self, op: Op, *inputs: Value | None, post: Sequence[Instruction[Value]] = (), out: Value | None = None
    ) -> Node:
        """Append a node. Its outputs are new values, but for `out`."""
        specs = [None if value is None else value.spec for value in inputs]
        outputs, problem, axes, is_empty = op.infer(specs, None if out is None else out.spec)
        values = (out or Value.new(outputs[0]), *map(Value.new, outputs[1:]))
        node = Node(op, inputs, tuple(post), values, problem, axes, is_empty)
        self.nodes.append(node)
        return node

    def add_host(
        self,
        function: Callable[..., object],
        *arguments: object,
        before: Node | None = None,
        writes: Sequence[Value] = (),
        ufunc: object = None,
    ) -> None:
        at = next((i for i, node in enumerate(self.nodes) if node is before), len(self.nodes))
        self.nodes.insert(at, HostNode(function, arguments, tuple(writes), ufunc))


def main_node(graph: Graph) -> Node:
    """Of a single call: the last, but for any that only convert its results."""
    nodes = [node for node in graph.nodes if isinstance(node, Node)]
    return next((node for node in reversed(nodes) if node.problem.kind != "pointwise"), nodes[-1])
