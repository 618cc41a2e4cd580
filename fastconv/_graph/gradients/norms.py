"""The gradients of reductions, softmax and the norms."""

from collections.abc import Sequence
from typing import cast

from fastconv._graph.gradients.adjoints import Adjoints, count_of, rule_of
from fastconv._graph.graph import Node
from fastconv._graph.ops.batch_norm import Normalize, NormalizeBackward
from fastconv._graph.ops.norm import BatchNorm, GroupNorm, LayerNorm, Softmax
from fastconv._graph.ops.reduce import Reduce
from fastconv._graph.values import Value


@rule_of(Reduce)
def _reduce(adjoints: Adjoints, node: Node, dy: Value) -> None:
    """Equal extremes share the gradient evenly."""
    op, x = cast(Reduce, node.op), node.input(0)
    left = [i for i in range(len(x.shape)) if op.keepdims or i not in op.axes]
    y, dy = (own.placed(left, len(x.shape)) for own in (node.outputs[0], dy))
    if not adjoints.wants(x):
        return
    if op.kind == "mean":
        dy = adjoints.sweep(y, dy, ("DIV", adjoints.number(count_of(x, op.axes))))
    elif op.kind == "sum_square":
        dy = adjoints.sweep(x, x, ("MUL", dy), ("MUL", 2))
    elif op.kind != "sum":
        wins = adjoints.sweep(x, x, ("EQUAL", y))
        dy = adjoints.sweep(x, wins, ("MUL", adjoints.sweep(y, dy, ("DIV", adjoints.total(wins, op.axes)))))
    adjoints.add(x, dy.broadcast_to(x.shape))


@rule_of(Softmax)
def _softmax(adjoints: Adjoints, node: Node, dy: Value) -> None:
    op, (y,) = cast(Softmax, node.op), node.outputs
    if op.log:
        dx = adjoints.sweep(y, y, ("EXP",), ("MUL", adjoints.total(dy, op.axes)), ("SUB_FROM", dy))
    else:
        total = adjoints.total(adjoints.sweep(y, dy, ("MUL", y)), op.axes)
        dx = adjoints.sweep(y, dy, ("ADD", total, -1), ("MUL", y))
    adjoints.add(node.input(0), dx)


def _standardized(
    adjoints: Adjoints,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    dy: Value,
    axes: Sequence[int],
    eps: float,
) -> None:
    """Of a norm over these axes. The mean is a center and a small rest, so a large one costs no digits."""
    adjoints.add(bias, dy)
    centred = adjoints.sweep(x, x, ("ADD", adjoints.total(x, axes, "mean"), -1))
    rest, squares = adjoints.total(centred, axes, "mean"), adjoints.total(centred, axes, "sum_square")
    count, excess = adjoints.number(count_of(x, axes)), adjoints.sweep(rest, rest, ("SQUARE",))
    variance = adjoints.sweep(rest, squares, ("DIV", count), ("ADD", excess, -1), ("MAXIMUM", 0))
    scale = adjoints.sweep(rest, variance, ("ADD", eps), ("SQRT",), ("DIV_INTO", 1))
    unit = adjoints.sweep(x, centred, ("ADD", rest, -1), ("MUL", scale))
    if adjoints.wants(weight):
        adjoints.add(weight, adjoints.sweep(x, dy, ("MUL", unit)))
    if adjoints.wants(x):
        dy = dy if weight is None else adjoints.sweep(x, dy, ("MUL", weight))
        along = adjoints.total(adjoints.sweep(x, dy, ("MUL", unit)), axes, "mean")
        mean = adjoints.total(dy, axes, "mean")
        adjoints.add(
            x, adjoints.sweep(x, unit, ("MUL", along), ("ADD", mean), ("SUB_FROM", dy), ("MUL", scale))
        )


@rule_of(LayerNorm)
def _layer_norm(adjoints: Adjoints, node: Node, dy: Value) -> None:
    op = cast(LayerNorm, node.op)
    _standardized(adjoints, node.input(0), node.inputs[1], node.inputs[2], dy, op.axes, op.eps)


@rule_of(GroupNorm)
def _group_norm(adjoints: Adjoints, node: Node, dy: Value) -> None:
    op, x = cast(GroupNorm, node.op), node.input(0)

    def grouped(value: Value) -> Value:
        return value.view(*op.split(value.spec)[0][:2])

    weight, bias = (own and grouped(own.placed([op.channel_axis], len(x.shape))) for own in node.inputs[1:])
    _standardized(adjoints, grouped(x), weight, bias, grouped(dy), op.split(x.spec)[1], op.eps)


@rule_of(BatchNorm)
def _batch_norm(adjoints: Adjoints, node: Node, dy: Value) -> None:
    op, x = cast(BatchNorm, node.op), node.input(0)
    mean, var, weight, bias = (own and own.placed([op.channel_axis], len(x.shape)) for own in node.inputs[1:])
    assert mean is not None
    assert var is not None
    others = [i for i in range(len(x.shape)) if i != op.channel_axis]
    inverse = adjoints.sweep(var, var, ("ADD", op.eps), ("SQRT",), ("DIV_INTO", 1))
    scale = inverse if weight is None else adjoints.sweep(var, inverse, ("MUL", weight))
    dbias = adjoints.total(dy, others)
    dweight = adjoints.total(adjoints.sweep(x, x, ("ADD", mean, -1), ("MUL", dy)), others)
    dweight = adjoints.sweep(var, dweight, ("MUL", inverse))
    adjoints.add(bias, dbias)
    adjoints.add(weight, dweight)
    adjoints.add(mean, adjoints.sweep(var, dbias, ("MUL", scale), ("MUL", -1)))
    adjoints.add(var, adjoints.sweep(var, dweight, ("MUL", scale), ("MUL", inverse), ("MUL", -0.5)))
    adjoints.add(x, adjoints.sweep(x, dy, ("MUL", scale)))


@rule_of(Normalize)
def _normalize(adjoints: Adjoints, node: Node, dy: Value) -> None:
    """It gives the moments no gradient, since that of x includes theirs."""
    op = NormalizeBackward(cast(Normalize, node.op).channel_axis, adjoints.real, adjoints.workers)
    relu = adjoints.clips.get(node.outputs[0].memory)
    bounds = (relu.post[0].alpha, relu.post[0].beta) if relu else ()
    found = adjoints.graph.add(op, *node.inputs, dy, *bounds).outputs
    for value, gradient in zip((node.inputs[0], *node.inputs[2:]), found, strict=True):
        adjoints.add(value, gradient)
