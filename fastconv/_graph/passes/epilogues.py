"""Makes an elementwise node the post-ops of the node before it. Chains of elementwise nodes so become one."""

from fastconv._graph.graph import Node
from fastconv._graph.passes.flow import (
    Flow,
    is_elementwise,
    is_flexible,
    is_unrounded,
    number_in,
    remade,
)
from fastconv._graph.passes.views import seen_as
from fastconv._graph.post import OPCODES
from fastconv._graph.values import Value

_PAIRS = [
    *((name, name) for name in ("MUL", "MINIMUM", "MAXIMUM", "EQUAL", "NOT_EQUAL", "AND", "OR", "XOR")),
    *(("DIV", "DIV_INTO"), ("POWER", "POWER_OF"), ("LESS", "GREATER"), ("LESS_EQUAL", "GREATER_EQUAL")),
]
#: The opcode that gives the same with the value and the operand exchanged.
_MIRRORS = {OPCODES[a]: OPCODES[b] for pair in _PAIRS for a, b in (pair, pair[::-1])}
_ADD, _SUB_FROM = OPCODES["ADD"], OPCODES["SUB_FROM"]
#: Each post-op is a pass over a box, with its own operand in the cache.
MOST_POST_OPS = 32


def _mirrored(node: Node) -> Node | None:
    """The same node, starting from the operand of its first instruction."""
    first = node.post[0] if node.post else None
    if first is None or first.operand is None or first.operand.is_constant or first.gradient:
        return None
    code, alpha = _MIRRORS.get(first.code), first.alpha
    if first.code == _ADD:
        code = {1.0: _ADD, -1.0: _SUB_FROM}.get(number_in(alpha) or 0.0)
    elif first.code == _SUB_FROM:
        code, alpha = _ADD, Value.number(-1)
    if code is None:
        return None
    x, first = first.operand.broadcast_to(node.outputs[0].shape), first._replace(code=code, alpha=alpha)
    return node._replace(inputs=(x,), post=(first._replace(operand=node.inputs[0]), *node.post[1:]))


def _types_allow(producer: Node, node: Node) -> bool:
    between, y = producer.outputs[0].dtype, node.outputs[0].dtype
    if not node.post and between == y:
        return True
    if producer.problem.dtype != node.problem.dtype:
        return False
    if is_elementwise(producer):
        return is_unrounded(producer) or (between.kind == "b" and bool(producer.post))
    return is_unrounded(producer) and y == between


def _fused(producer: Node, node: Node) -> Node | None:
    x, (between,), (y,) = node.input(0), producer.outputs, node.outputs
    if len(producer.post) + len(node.post) > MOST_POST_OPS or not _types_allow(producer, node):
        return None
    if x.dtype != between.dtype or x.shape != y.shape:
        return None
    views = seen_as([y, *[step.operand for step in node.post if step.operand is not None]], x, between)
    if views is None:
        return None
    y, operands = views[0], iter(views[1:])
    post = (*producer.post, *[step._replace(operand=step.operand and next(operands)) for step in node.post])
    if is_elementwise(producer):
        op = producer.op._replace(dtype=y.dtype, real=producer.problem.dtype)  # type: ignore[attr-defined]
        return producer._replace(op=op, post=post, outputs=(y,))
    if y.spec.strides == between.spec.strides:
        return producer._replace(post=post, outputs=(y,))
    return remade(producer, post=post, outputs=(y,))


def _fuse(flow: Flow, at: int, node: Node) -> bool:
    x = node.input(0)
    found = flow.producer(x) if flow.uses(x) == 1 else None
    fused = _fused(found[1], node) if found and is_flexible(found[1]) else None
    if found and fused:
        flow.put(found[0], None)
        flow.put(at, fused)
    return fused is not None


def fuse_epilogues(flow: Flow) -> None:
    """The value between them must have no other use. The fused node runs when the later one would have."""
    for at, node in flow:
        if not is_elementwise(node) or node.input(0).memory is node.outputs[0].memory:
            continue
        if not _fuse(flow, at, node) and (other := _mirrored(node)):
            _fuse(flow, at, other)
