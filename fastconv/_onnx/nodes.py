"""A model's nodes as plain Python. Tensors are numbered, so a name means the same in every body."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

#: The operators that `_onnx.qdq` makes, with those of the model that they stand for. Errors name the latter.
_WRITTEN_AS = {
    **{f"Bytes{op}": op for op in ("Add", "Mul", "Conv", "ConvTranspose", "MatMul", "Gemm")},
    "BytesMean": "GlobalAveragePool",
    "BytesToReals": "DequantizeLinear",
    "RealsToBytes": "QuantizeLinear",
    "SameBytes": "QuantizeLinear",
}


class Declared(NamedTuple):
    """What a model says of an input or an output."""

    name: str
    type: str  #: as ONNX Runtime spells it: "tensor(float)", "seq(tensor(int64))"
    shape: tuple[int | str | None, ...] | None  #: None if not even the rank is stated
    dtype: Any  #: of a tensor, or of the tensors in a sequence or an optional; None if it is not stated


class Node:
    """`version` is the opset in which the operator last changed. An absent input or output is None."""

    __slots__ = ("attributes", "inputs", "kept", "name", "op", "outputs", "reads", "version")

    def __init__(
        self,
        op: str,
        version: int,
        name: str,
        inputs: Sequence[int | None],
        outputs: Sequence[int | None],
        attributes: dict[str, Any],
    ) -> None:
        self.op, self.version, self.name, self.attributes = op, version, name, attributes
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        #: Its inputs, and what its bodies take from outside.
        self.reads = [tensor for tensor in inputs if tensor is not None]
        for body in self.bodies():
            self.reads += body.captures
        #: What its operator wants to keep from one run to the next.
        self.kept: Any = None

    def bodies(self) -> Iterator["Body"]:
        return (value for value in self.attributes.values() if type(value) is Body)

    def __str__(self) -> str:
        return f"{_WRITTEN_AS.get(self.op, self.op)} node {self.name!r}"


def handover(source: int, target: int, name: str) -> Node:
    """Gives a body's result to whoever ran it. Unlike an Identity, it is never left out."""
    return Node("Handover", 1, name, [source], [target], {})


class Body:
    """The main graph, a branch or a loop's body. Its nodes are in order; a `handover` makes each output."""

    def __init__(
        self,
        inputs: Sequence[int],
        nodes: Sequence[Node],
        outputs: Sequence[int],
        declared: Sequence[Declared],
    ) -> None:
        self.inputs, self.nodes, self.outputs, self.declared = inputs, nodes, outputs, declared
        own = {*inputs, *(tensor for node in nodes for tensor in node.outputs)}
        #: Constants too.
        self.captures = sorted({tensor for node in nodes for tensor in node.reads} - own)


def in_order(nodes: list[Node]) -> list[Node]:
    """Each after those whose outputs it reads."""
    makers = {tensor: i for i, node in enumerate(nodes) for tensor in node.outputs}
    if all(makers.get(tensor, -1) < i for i, node in enumerate(nodes) for tensor in node.reads):
        return nodes
    ordered, done, entered = [], set(), set()
    stack = list(reversed(range(len(nodes))))
    while stack:
        i = stack[-1]
        needed = (
            [] if i in done else [makers[t] for t in nodes[i].reads if t in makers and makers[t] not in done]
        )
        if needed and i in entered:
            raise ValueError(f"its graph has a cycle through {nodes[i]}")
        entered.add(i)
        stack += needed
        if not needed and stack.pop() not in done:
            done.add(i)
            ordered.append(nodes[i])
    return ordered


def needed_for(outputs: Sequence[int], nodes: Sequence[Node]) -> list[Node]:
    live, kept = set(outputs), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs):
            live.update(node.reads)
            kept.append(node)
    return kept[::-1]
