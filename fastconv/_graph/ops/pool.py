"""Max and average pooling, and their gradients."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, cast

import numpy as np

from fastconv._core import checks
from fastconv._core.dtypes import DType, common_type, is_float, result_type, type_name
from fastconv._core.pool import PoolProblem
from fastconv._core.problem import TOO_MANY_ELEMENTS
from fastconv._core.quantized import QuantizedOperand
from fastconv._core.sizes import fixed
from fastconv._graph.graph import Graph, Inferred
from fastconv._graph.ops.axes import AxisMap
from fastconv._graph.ops.window import Padding, PerAxis, SlidingWindow, is_sequence, per_axis
from fastconv._graph.post import Post, check_post
from fastconv._graph.values import TensorSpec, Value

#: The mean of up to this many bytes rounds to the same integer from float32 as it does exactly.
_MOST_BYTES = 1 << 15
#: float32 cannot number more cells of a window.
_MOST_CELLS = 1 << 24
#: A cell's shares of more means are added in float64, or the error would grow with their number.
_MOST_SHARES = 64


def with_overhang(window: SlidingWindow, sizes: tuple[int, ...]) -> SlidingWindow:
    """With more padding after each axis where ``ceil_mode`` adds a window."""
    if 0 in sizes and isinstance(window.padding, str):
        return window
    pads, longer = window.pads(sizes), []
    for size, (before, after), span, stride in zip(sizes, pads, window.span, window.stride, strict=True):
        last = before + size + after - span
        overhang = -last % stride
        is_added = size > 0 and 0 <= last + overhang < before + size
        longer.append((before, after + overhang if is_added else after))

    return window._replace(padding=tuple(longer))


class Pool(NamedTuple):
    """Its inputs are x and, for the mean of quantized values, their zero points: one, or one per channel."""

    kind: str  #: "max_pool" or "avg_pool"
    size: PerAxis
    stride: PerAxis | None = None
    padding: Padding = 0
    dilation: PerAxis = 1
    ceil_mode: bool = False
    count_include_pad: bool = True
    channels_last: bool = False
    dtype: DType | None = None  #: of the result
    method: object = "auto"
    workers: object = None

    def _arithmetic(self, x_type: DType, result: DType, taps: int) -> str:
        """float32, if it holds every value of x and no more is asked of the result."""
        if is_float(x_type):
            is_wide = x_type.itemsize == 8
        elif self.kind == "max_pool":
            is_wide = x_type.itemsize > 2
        else:
            is_wide = x_type.itemsize > 1 or taps > _MOST_BYTES
        return "float64" if is_wide or type_name(result) == "float64" else "float32"

    def describe(self, x: TensorSpec, out: TensorSpec | None) -> tuple[AxisMap, TensorSpec, PoolProblem]:
        """The axes, the result and the problem."""
        rank = len(self.size) if is_sequence(self.size) else x.ndim - 2
        if not 1 <= rank <= 3:
            raise ValueError(
                f"{self.kind} takes 1 to 3 spatial axes, got x of shape {x.shape} and size {self.size!r}; "
                "with one int as size, x must have both N and C"
            )
        kernel = per_axis("size", self.size, rank)
        channels_last = checks.flag("channels_last", self.channels_last)
        axes = AxisMap.of("x", x.shape, rank, channels_last, f"size {kernel}")
        batch, channels, sizes = extent = axes.extent(x.shape)
        stride = kernel if self.stride is None else self.stride
        window = SlidingWindow.of(kernel, stride, self.dilation, self.padding)
        longer = with_overhang(window, sizes) if checks.flag("ceil_mode", self.ceil_mode) else window
        includes_pad = checks.flag("count_include_pad", self.count_include_pad) and self.kind == "avg_pool"
        counted = window.pads(sizes) if includes_pad else ((0, 0),) * rank
        pads, outputs = longer.outputs("x", sizes)
        shape = axes.shape(pooled := extent._replace(sizes=outputs))
        if prod(filter(None, shape)) >= TOO_MANY_ELEMENTS:
            raise MemoryError(f"cannot allocate a result of shape {shape}")
        if out is not None:
            out.check_out(shape)
        result = result_type(self.dtype, out and out.dtype, x.dtype)
        real = self._arithmetic(x.dtype, result, prod(kernel))
        idle = [sizes[i] == outputs[i] == kernel[i] == 1 and not pads[i][0] for i in range(rank)]
        axes = axes.without(idle)
        y, y_order = axes.result(pooled, result, real, x, out)
        cells, (befores, afters) = [size or 1 for size in sizes], map(list, zip(*pads, strict=True))
        strides = list(window.stride)
        gaps = [gap if taps > 1 else 1 for gap, taps in zip(window.dilation, kernel, strict=True)]
        for i in range(rank):
            if outputs[i] <= 1 or not sizes[i]:  # no stride is taken
                strides[i], afters[i] = 1, window.span[i] - befores[i] - cells[i]
        size, taps, steps, dilation = (axes.triple(values, 1) for values in (cells, kernel, strides, gaps))
        sides = befores, afters, *zip(*counted, strict=True)
        before, after, counted_before, counted_after = (fixed(axes.triple(side, 0)) for side in sides)
        windows = size, taps, steps, dilation, before, after, (counted_before, counted_after)
        is_exact = all(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in (x.dtype, result))
        has_bytes = x.dtype == result and result.kind in "iu" and result.itemsize == 1
        has_bytes = has_bytes and all(own.strides[axes.channel_dimension] == 1 for own in (x, y))
        data = real, axes.order(x, real), y_order, is_exact, has_bytes
        return axes, y, PoolProblem(self.kind, batch or 1, int(channels) or 1, *windows, *data)

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x = cast(TensorSpec, inputs[0])
        axes, y, problem = self.describe(x, out)
        return Inferred((y,), problem, axes.kernel_axes, x.is_empty)


class PoolBackward(NamedTuple):
    """Its inputs are x, dy and any winners, and it gives dx. Without dy it gives the winners of a max pool.

    A winner is the number of the largest cell among those of its window. The pool's `dtype` must be set.
    """

    pool: Pool
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x, dy = cast(TensorSpec, inputs[0]), inputs[1]
        axes, y, problem = self.pool.describe(x, None)
        dtype, is_max = common_type(y.dtype), problem.kind == "max_pool"
        is_long = problem.window_cells > _MOST_CELLS if is_max else problem.overlap > _MOST_SHARES
        real = "float64" if is_long or type_name(dtype) == "float64" else problem.dtype
        if dy is None:
            kind, result = "pool_winners", axes.dense(axes.extent(y.shape), np.dtype(real), True)
            orders = axes.order(x, real), axes.order(result, real)
        else:
            inner = axes.has_channels_inner(dy if prod(problem.output) > 1 else x)
            kind, result = f"{problem.kind}_gradient", axes.dense(axes.extent(x.shape), dtype, inner)
            orders = axes.order(result, real), axes.order(dy, real)
        problem = problem._replace(kind=kind, dtype=real, x_order=orders[0], y_order=orders[1])
        return Inferred((result,), problem, axes.kernel_axes, x.is_empty)


def pool(
    graph: Graph, op: Pool, x: Value | QuantizedOperand[Value], post: Post = (), out: Value | None = None
) -> Value:
    """A quantized `x` gives values with the same scales and zero points. Only floats may have post-ops."""
    zeros, axis = None, None
    if not isinstance(x, Value):
        zeros, axis, x = x.zero_point if op.kind == "avg_pool" else None, x.axis, x.values
        op = op._replace(dtype=x.dtype)
        if out is not None and out.dtype != x.dtype:
            raise TypeError(
                f"out gets the values of a Quantized, so it must be {x.dtype} as x is, got {out.dtype}"
            )
    if post and not is_float(x.dtype):
        raise TypeError(f"post-ops after {op.kind} need floats in x, got {x.dtype}")
    node = graph.add(op, x, zeros, post=post, out=out)
    if axis not in (None, node.channel_dimension):
        raise ValueError(
            f"x has its scales along axis {axis}, but its channels are axis={node.channel_dimension}"
        )
    check_post(post, node.outputs[0], node.channel_dimension)
    return node.outputs[0]


def pool_gradient(graph: Graph, op: Pool, x: Value, dy: Value) -> Value:
    backward = PoolBackward(op, op.workers)
    winners = graph.add(backward, x, None).outputs[0] if op.kind == "max_pool" else None
    return graph.add(backward, x, dy, winners).outputs[0]
