"""Softmax and the normalizations."""

from collections.abc import Sequence
from math import prod

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._graph.ops import norm
from fastconv._graph.ops.pool import Pool, pool
from fastconv._graph.ops.shape import axis_of
from fastconv._onnx.files import dtype_of
from fastconv._onnx.nodes import Node
from fastconv._onnx.operators.arithmetic import binary, unary, where
from fastconv._onnx.operators.reductions import reduced
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import Context, Tensor, widened

#: Before this opset, softmax and its kin take all axes from `axis` on.
_ONE_AXIS_SINCE = 13


def _from(axis: int, x: Tensor) -> tuple[int, ...]:
    return tuple(range(axis_of(axis, len(x.shape)), len(x.shape)))


@operator("Softmax", "LogSoftmax")
def softmax(c: Context, x: Tensor, axis: int) -> Tensor:
    axes = (axis,) if c.node.version >= _ONE_AXIS_SINCE else _from(axis, x)
    return norm.softmax(c.graph, c.value(x), axes, c.node.op == "LogSoftmax", workers=c.workers)


@operator("Hardmax")
def hardmax(c: Context, x: Tensor, axis: int) -> Tensor:
    axis, is_one = axis_of(axis, len(x.shape)), c.node.version >= _ONE_AXIS_SINCE

    def marked(a: Array) -> Array:
        lines = a if is_one else a.reshape(*a.shape[:axis], prod(a.shape[axis:]))
        y = np.zeros(lines.shape, a.dtype)
        if a.size:
            np.put_along_axis(y, lines.argmax(axis, keepdims=True), 1, axis)
        return y.reshape(a.shape)

    return c.host(marked, [x], (x.shape, x.dtype))


def _moments(c: Context, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, x less the mean, and the variance."""
    x = c.cast(x, widened(x.dtype))
    centred = binary(c, "subtract", x, mean := reduced(c, "mean", x, axes))
    return mean, centred, reduced(c, "mean", unary(c, "square", centred), axes)


def _refuses_training(node: Node) -> str | None:
    is_old = node.version < 14 and any(tensor is not None for tensor in node.outputs[1:])
    return "in training, before opset 14" if is_old else None


@operator("BatchNormalization", folds=False, refuses=_refuses_training)
def batch_norm(
    c: Context,
    x: Tensor,
    *statistics: Tensor,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    sizes, running = x.shape, []
    if len(sizes) == 1 or not spatial:  # each cell of a sample is a channel
        x = c.reshaped(x, (sizes[0], prod(sizes[1:])))
        statistics = tuple(c.reshaped(each, (-1,)) for each in statistics)
    weight, bias, mean, var = statistics
    if training_mode:
        own_mean, _, own_var = _moments(c, x, [0, *range(2, len(x.shape))])
        own = [c.reshaped(each, (-1,)) for each in (own_mean, own_var)]
        for old, new in zip((mean, var), own, strict=True):
            share = binary(c, "multiply", c.cast(new, old.dtype), 1 - momentum)
            running.append(binary(c, "add", binary(c, "multiply", old, momentum), share))
        mean, var = own
    operands = c.value(x), c.value(mean), c.value(var), c.value(weight), c.value(bias)
    y = norm.batch_norm(c.graph, *operands, epsilon, workers=c.workers, dtype=x.dtype)
    return y if x.shape is sizes else c.reshaped(y, sizes), *running


@operator("InstanceNormalization", "GroupNormalization")
def group_norm(
    c: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float,
    num_groups: int | None = None,
    stash_type: int = 1,
) -> Tensor:
    channels = int(x.shape[1])
    groups = channels if num_groups is None else num_groups
    if (
        num_groups is not None and c.node.version < 21 and weight.shape[0] != channels
    ):  # one value for each group
        spread = (
            c.expanded(c.reshaped(each, (groups, 1)), (groups, channels // groups)) for each in (weight, bias)
        )
        weight, bias = (c.reshaped(each, (channels,)) for each in spread)
    return norm.group_norm(
        c.graph, c.value(x), groups, c.value(weight), c.value(bias), epsilon, workers=c.workers
    )


@operator("LayerNormalization")
def layer_norm(
    c: Context, x: Tensor, weight: Tensor, bias: Tensor = None, *, axis: int, epsilon: float, stash_type: int
) -> Tensor:
    axes = _from(axis, x)
    y = norm.layer_norm(
        c.graph, c.value(x), c.value(weight), c.optional(bias), axes, epsilon, workers=c.workers
    )
    if all(tensor is None for tensor in c.node.outputs[1:]):
        return y
    mean, _, var = _moments(c, x, axes)
    inverse = unary(c, "reciprocal", unary(c, "sqrt", binary(c, "add", var, epsilon)))
    return y, c.cast(mean, dtype_of(stash_type)), c.cast(inverse, dtype_of(stash_type))


@operator("RMSNormalization")
def rms_norm(c: Context, x: Tensor, weight: Tensor, axis: int, epsilon: float, stash_type: int) -> Tensor:
    x = c.cast(x, widened(x.dtype))
    square = binary(c, "add", reduced(c, "mean", unary(c, "square", x), _from(axis, x)), epsilon)
    return binary(
        c, "multiply", c.cast(binary(c, "divide", x, unary(c, "sqrt", square)), weight.dtype), weight
    )


@operator("MeanVarianceNormalization")
def standardize(c: Context, x: Tensor, axes: Sequence[int], epsilon: float = 1e-9) -> Tensor:
    _, centred, var = _moments(c, x, c.axes(axes or range(len(x.shape)), len(x.shape)))
    return c.cast(binary(c, "divide", centred, binary(c, "add", unary(c, "sqrt", var), epsilon)), x.dtype)


@operator("LpNormalization")
def lp_norm(c: Context, x: Tensor, axis: int, p: int) -> Tensor:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, got {p}")
    wide, axes = c.cast(x, widened(x.dtype)), [axis_of(axis, len(x.shape))]
    if p == 1:
        length = reduced(c, "sum", unary(c, "absolute", wide), axes)
    else:
        length = unary(c, "sqrt", reduced(c, "sum_square", wide, axes))
    length = where(c, binary(c, "equal", length, 0), np.array(np.inf, wide.dtype), length)
    return c.cast(binary(c, "divide", wide, length), x.dtype)


@operator("LRN", folds=False)
def local_response_norm(c: Context, x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    """The channels are the first spatial axis of an average pool."""
    wide = c.cast(x, widened(x.dtype))
    squares = c.reshaped(unary(c, "square", wide), (x.shape[0], 1, x.shape[1], prod(x.shape[2:])))
    op = Pool("avg_pool", (size, 1), 1, (((size - 1) // 2, size // 2), (0, 0)), workers=c.workers)
    means = c.reshaped(pool(c.graph, op, c.value(squares)), x.shape)
    factor = binary(c, "power", binary(c, "add", binary(c, "multiply", means, alpha), bias), -beta)
    return c.cast(binary(c, "multiply", wide, factor), x.dtype)
