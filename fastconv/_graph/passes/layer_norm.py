"""Finds layer norms that are spelled out as ``(x - mean) / sqrt(mean((x - mean) ** 2) + eps)``."""

from math import inf

from fastconv._graph.graph import Node
from fastconv._graph.ops.norm import LayerNorm
from fastconv._graph.ops.reduce import Reduce
from fastconv._graph.passes.flow import (
    Flow,
    is_elementwise,
    is_same,
    is_unrounded,
    number_in,
    operand_number,
    remade,
)
from fastconv._graph.post import OPCODES
from fastconv._graph.values import Value


def _source(flow: Flow, value: Value | None) -> Node | None:
    """The node whose very result the value is, or is a broadcast of."""
    found = value and flow.producer(value)
    if not value or not found or not is_unrounded(node := found[1]) or node.is_empty:
        return None
    y = node.outputs[0]
    fits = len(y.shape) == len(value.shape) and all(
        a in (1, b) for a, b in zip(y.shape, value.shape, strict=True)
    )
    return node if value is y or (fits and is_same(value, y.broadcast_to(value.shape))) else None


def _only(node: Node | None, code: str) -> Node | None:
    """The node, if it is this one instruction."""
    is_match = node and is_elementwise(node) and len(node.post) == 1 and node.post[0].code == OPCODES[code]
    return node if is_match and node and not node.post[0].gradient else None


def _mean(node: Node | None) -> Reduce | None:
    op = node.op if node and not node.post else None
    return op if isinstance(op, Reduce) and op.kind == "mean" and op.keepdims else None


def _centred(flow: Flow, value: Value | None) -> tuple[Value, tuple[int, ...]] | None:
    """x and the axes, if the value is x less its mean."""
    node = _only(_source(flow, value), "ADD")
    if not node or number_in(node.post[0].alpha) != -1:
        return None
    mean = _source(flow, node.post[0].operand)
    op = _mean(mean)
    return (node.input(0), op.axes) if mean and op and is_same(mean.input(0), node.input(0)) else None


def _variance(flow: Flow, value: Value | None) -> tuple[Value, tuple[int, ...]] | None:
    mean = _source(flow, value)
    op = _mean(mean)
    if not mean or not op:
        return None
    square = _source(flow, mean.input(0))
    product = _only(square, "MUL")
    if product and not (product.post[0].operand and is_same(product.post[0].operand, product.input(0))):
        return None
    square = product or _only(square, "SQUARE")
    centred = square and _centred(flow, square.input(0))
    return centred if centred and centred[1] == op.axes else None


def _deviation(flow: Flow, node: Node) -> Node | None:
    """The square root that the node divides by."""
    below = _source(flow, node.post[0].operand)
    if _only(node, "MUL"):
        inverse = _only(below, "DIV_INTO")
        below = _source(flow, inverse.input(0)) if inverse and operand_number(inverse.post[0]) == 1 else None
    return _only(below, "SQRT")


def recognize_layer_norms(flow: Flow) -> None:
    """It runs before any fusion. The weight and the bias then follow as post-ops."""
    for at, node in flow:
        root = _deviation(flow, node) if _only(node, "DIV") or _only(node, "MUL") else None
        shifted = root and _only(_source(flow, root.input(0)), "ADD")
        if not shifted or number_in(shifted.post[0].alpha) != 1:
            continue
        eps, centred = operand_number(shifted.post[0]), _centred(flow, node.input(0))
        variance = _variance(flow, shifted.input(0))
        if eps is None or not 0 <= eps < inf or not centred or not variance or centred[1] != variance[1]:
            continue
        (x, axes), y = centred, node.outputs[0]
        if is_same(x, variance[0]) and x.shape == y.shape and x.dtype == y.dtype and is_unrounded(node):
            op = LayerNorm(axes, eps, workers=node.op.workers)
            flow.put(at, remade(node, op=op, inputs=(x, None, None), post=()))
            for value in filter(None, (node.inputs[0], node.post[0].operand)):
                flow.release(value)
