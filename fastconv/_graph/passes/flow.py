"""Which nodes read and write each memory, kept up to date while passes replace nodes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fastconv._core.sizes import peek
from fastconv._graph.graph import Graph, HostNode, Node
from fastconv._graph.ops.conv import Conv
from fastconv._graph.ops.elementwise import Elementwise
from fastconv._graph.post import Instruction
from fastconv._graph.values import Memory, Value
from fastconv._kernels.calls.frame import map_leaves

#: Stands for the caller among the readers of a result.
CALLER = -1
#: The kinds of problem whose nodes take any post-ops, and values with any strides.
FLEXIBLE_KINDS = frozenset(
    {
        *("forward", "transposed", "integer", "pointwise", "matmul", "max_pool", "avg_pool", "resize"),
        *("softmax", "log_softmax", "layer_norm", "group_norm", "batch_norm", "normalize"),
        *("sum", "mean", "max", "min", "sum_square"),
    }
)


def reads_of(node: Node | HostNode) -> list[Value]:
    if isinstance(node, Node):
        of_post = [own for step in node.post for own in (step.operand, step.alpha, step.beta)]
        return [value for value in (*node.inputs, *of_post) if value is not None]
    values: list[Value] = []
    map_leaves(values.append, node.arguments)
    return [value for value in values if value not in node.writes]


def writes_of(node: Node | HostNode) -> tuple[Value, ...]:
    return node.outputs if isinstance(node, Node) else node.writes


def is_flexible(node: Node) -> bool:
    folds_borders = node.problem.kind == "transposed" and getattr(node.problem, "mode", "zeros") != "zeros"
    return node.problem.kind in FLEXIBLE_KINDS and not node.is_empty and not folds_borders


def is_conv(node: Node) -> bool:
    return type(node.op) is Conv and not node.is_empty


def is_elementwise(node: Node) -> bool:
    return type(node.op) is Elementwise and not node.is_empty


def is_unrounded(node: Node) -> bool:
    """Whether its result is stored as it was computed."""
    return bool(node.outputs[0].dtype == node.problem.dtype)


def is_same(a: Value, b: Value) -> bool:
    """Whether they are the same elements in the same arrangement."""
    if a is b or a.memory is not b.memory:
        return a is b
    if a.dtype != b.dtype or a.spec.ndim != b.spec.ndim:
        return False
    # Strides come first. They are more often plain ints, whose comparison does not narrow a program's range.
    axes = zip(a.shape, a.spec.strides, b.spec.strides, strict=True)
    is_alike = all(size == 1 or i == j for size, i, j in sorted(axes, key=lambda axis: abs(peek(axis[1]))))
    return is_alike and a.shape == b.shape and a.offset == b.offset


def number_in(value: Value) -> float | None:
    """Of a constant whose elements are all one number in memory."""
    if not value.is_constant or value.spec.is_empty:
        return None
    if any(size != 1 and stride != 0 for size, stride in zip(*value.spec[:2], strict=True)):
        return None
    return float((value.view((), ()) if value.shape else value).array)


def operand_number(step: Instruction[Value]) -> float | None:
    return number_in(step.operand or step.beta)


def remade(node: Node, **changes: Any) -> Node:
    """With another op, other inputs or other outputs, and the problem that follows from them."""
    node = node._replace(**changes)
    inferred = node.op.infer(
        [None if value is None else value.spec for value in node.inputs], node.outputs[0].spec
    )
    return node._replace(problem=inferred.problem, axes=inferred.axes)


class Flow:
    """Nodes are known by their place in the graph's order. A removed one leaves None.

    All writers of a memory come before its readers, so a node may move to just before its first reader.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, list[Node | HostNode | None]()
        self.readers: defaultdict[Memory, list[int]] = defaultdict(list)
        self.writers: defaultdict[Memory, list[int]] = defaultdict(list)
        for node in graph.nodes:
            self.append(node)
        for result in (*graph.results, *graph.kept):
            self.readers[result.memory].append(CALLER)

    def append(self, node: Node | HostNode) -> None:
        self.nodes.append(None)
        self.put(len(self.nodes) - 1, node)

    def put(self, at: int, node: Node | HostNode | None) -> None:
        old, self.nodes[at] = self.nodes[at], node
        for each, change in (old, list.remove), (node, list.append):
            if each is not None:
                for value in reads_of(each):
                    if value.memory.constant is None:
                        change(self.readers[value.memory], at)
                for value in writes_of(each):
                    change(self.writers[value.memory], at)

    def __iter__(self) -> Iterator[tuple[int, Node]]:
        """The nodes that are not host steps, each as it is when its turn comes."""
        return ((at, node) for at, node in enumerate(self.nodes) if isinstance(node, Node))

    def producer(self, value: Value) -> tuple[int, Node] | None:
        """The one node that writes the value's memory, if that is its only output."""
        writers = self.writers.get(value.memory, [])
        node = self.nodes[writers[0]] if len(writers) == 1 else None
        return (writers[0], node) if isinstance(node, Node) and len(node.outputs) == 1 else None

    def uses(self, value: Value) -> int:
        """How often its memory is read or returned."""
        return len(self.readers.get(value.memory, ()))

    def release(self, value: Value) -> None:
        """Remove what computes a value that is no longer used, and so on upstream."""
        unused = [value]
        while unused:
            value = unused.pop()
            if not self.uses(value) and (found := self.producer(value)):
                self.put(found[0], None)
                unused += reads_of(found[1])

    def finish(self) -> None:
        self.graph.nodes = [node for node in self.nodes if node is not None]
