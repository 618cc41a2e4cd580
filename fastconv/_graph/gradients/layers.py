"""The gradients of convolutions, products, pools, recurrent layers, and the ops that move elements."""

from math import prod
from typing import cast

import numpy as np

from fastconv._core import settings
from fastconv._graph.gradients.adjoints import Adjoints, NoGradient, rule_of
from fastconv._graph.graph import Node
from fastconv._graph.ops import shape
from fastconv._graph.ops.conv import Conv
from fastconv._graph.ops.conv_grad import BackwardWeights, conv_gradients
from fastconv._graph.ops.matmul import Matmul, matmul, with_ones
from fastconv._graph.ops.pool import Pool, pool_gradient
from fastconv._graph.ops.resize import Resize
from fastconv._graph.ops.rnn import Recurrence, RnnOperands
from fastconv._graph.ops.scatter import ScatterAdd
from fastconv._graph.values import Value


@rule_of(Conv)
def _conv(adjoints: Adjoints, node: Node, dy: Value) -> None:
    op = cast(Conv, node.op)
    method = "auto" if settings.current().chosen_method(cast(str, op.method)) == "auto" else "direct"
    backward = BackwardWeights(op.options, np.dtype(adjoints.real), method, op.workers)
    dy, needs = adjoints.arranged(dy, node.outputs[0]), [*map(adjoints.wants, node.inputs)]
    found = conv_gradients(adjoints.graph, backward, node.input(0), node.input(1), dy, needs)
    for value, gradient in zip(node.inputs, found, strict=True):
        if gradient is not None:
            adjoints.add(value, gradient)


def _turned(matrices: Value) -> Value:
    return shape.transpose(matrices, [*range(len(matrices.shape) - 2), -1, -2])


def _add_product(adjoints: Adjoints, target: Value, left: Value, right: Value) -> None:
    """Batch axes along which the target repeats join the depth, so no matrix is made for each of them."""
    graph, batch, workers = adjoints.graph, left.shape[:-2], adjoints.workers
    sizes = (1,) * (len(left.shape) - len(target.shape)) + target.shape
    summed = [i for i, size in enumerate(batch) if sizes[i] == 1 and size != 1]
    if summed:
        kept, depth = [i for i in range(len(batch)) if i not in summed], prod(batch[i] for i in summed)
        joined = (*sizes[:-2], depth * left.shape[-1])
        left, right = (
            shape.reshape(
                graph, shape.transpose(own, [*kept, *summed, -2, -1]), (*joined, own.shape[-1]), workers
            )
            for own in (_turned(left), right)
        )
        left = _turned(left)
    target = target.broadcast_to(sizes)
    adjoints.add(target, matmul(graph, left, right, out=adjoints.new(target), workers=workers))


@rule_of(Matmul)
def _matmul(adjoints: Adjoints, node: Node, dy: Value) -> None:
    a, b, bias = node.input(0), node.input(1), node.inputs[2]
    row, column = len(a.shape) == 1, len(b.shape) == 1
    dy = adjoints.arranged(dy, node.outputs[0])
    specs = with_ones(a.spec, row, False), with_ones(b.spec, False, column), with_ones(dy.spec, row, column)
    a, b, dy = (value.view(*spec[:2]) for value, spec in zip((a, b, dy), specs, strict=True))
    whole_a, whole_b = (own.broadcast_to((*dy.shape[:-2], *own.shape[-2:])) for own in (a, b))
    adjoints.add(bias, dy)
    if adjoints.wants(b):
        _add_product(adjoints, b, _turned(whole_a), dy)
    if adjoints.wants(a) and len(b.shape) == 2:
        adjoints.add(a, matmul(adjoints.graph, dy, _turned(b), out=adjoints.new(a), workers=adjoints.workers))
    elif adjoints.wants(a):
        _add_product(adjoints, a, dy, _turned(whole_b))


@rule_of(Pool)
def _pool(adjoints: Adjoints, node: Node, dy: Value) -> None:
    op, x, (y,) = cast(Pool, node.op), node.input(0), node.outputs
    if adjoints.wants(x):
        adjoints.add(
            x, pool_gradient(adjoints.graph, op._replace(dtype=y.dtype), x, adjoints.arranged(dy, y))
        )


def _scattered(
    adjoints: Adjoints, dy: Value, axis: int, size: int, indices: Value | None, resize: Resize | None = None
) -> Value:
    op = ScatterAdd(axis, size, adjoints.real, resize, adjoints.workers)
    return adjoints.graph.add(op, dy, indices).outputs[0]


@rule_of(Resize)
def _resize(adjoints: Adjoints, node: Node, dy: Value) -> None:
    op, x, dy = cast(Resize, node.op), node.input(0), adjoints.arranged(dy, node.outputs[0])
    for line in op.lines:
        dy = _scattered(
            adjoints, dy, line.dimension, x.shape[line.dimension], None, op._replace(lines=(line,))
        )
    adjoints.add(x, dy)


@rule_of(shape.Gather)
def _gather(adjoints: Adjoints, node: Node, dy: Value) -> None:
    axis, x, graph = cast(shape.Gather, node.op).axis, node.input(0), adjoints.graph
    indices, dy = shape.reshape(graph, node.input(1), [-1]), adjoints.arranged(dy, node.outputs[0])
    dy = shape.reshape(graph, dy, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), adjoints.workers)
    adjoints.add(x, _scattered(adjoints, dy, axis, x.shape[axis], indices))


@rule_of(shape.Pad)
def _pad(adjoints: Adjoints, node: Node, dy: Value) -> None:
    """A mode that repeats x is a gather, whose indices are the padded numbers of the cells."""
    op, x, cell, graph = cast(shape.Pad, node.op), node.input(0), node.inputs[1], adjoints.graph
    for axis, ((before, after), size) in enumerate(zip(op.pads, x.shape, strict=True)):
        if cell is not None:
            adjoints.add(cell, dy.sliced(axis, 0, before))
            adjoints.add(cell, dy.sliced(axis, before + size, after))
            dy = dy.sliced(axis, before, size)
        elif before or after:
            indices = shape.pad(graph, shape.arange(graph, 0, size), [(before, after)], op.mode)
            dy = _scattered(adjoints, dy, axis, size, indices)
    adjoints.add(x, dy)


@rule_of(Recurrence)
def _recurrence(adjoints: Adjoints, node: Node, dy: Value | None, *dstates: Value | None) -> None:
    op, first = cast(Recurrence, node.op), len(RnnOperands._fields)
    given, weights = op.split(node.inputs)
    if op.network.integers or given.x_scale or given.h_scale:
        raise NoGradient("a quantized recurrent layer")
    operands = given._replace(dy=dy, **dict(zip(("dh", "dc"), dstates, strict=False)))
    backward = op._replace(options=op.options._replace(method="auto", backward=True))
    found = adjoints.graph.add(backward, *operands, *node.inputs[first:]).outputs
    values = [*given[: 1 + len(dstates)], *(weight[0] for weight in weights.values()), given.attention]
    for value, gradient in zip(values, found, strict=False):
        adjoints.add(value, gradient)
