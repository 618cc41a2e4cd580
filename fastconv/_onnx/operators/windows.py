"""Convolutions and pools."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from fastconv._core.dtypes import INT64, Array
from fastconv._graph.ops import shape
from fastconv._graph.ops.conv import Conv, convolve
from fastconv._graph.ops.geometry import Options
from fastconv._graph.ops.pool import Pool, pool, with_overhang
from fastconv._graph.ops.window import SlidingWindow
from fastconv._onnx.nodes import Node
from fastconv._onnx.operators.arithmetic import binary, unary
from fastconv._onnx.operators.attributes import WindowAttributes
from fastconv._onnx.operators.reference import on_reference
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import Context, Tensor, same_type, widened

#: Of the kernels.
MOST_SPATIAL_AXES = 3


def _refuses_rank(node: Node) -> str | None:
    rank = len(node.attributes.get("kernel_shape", ()))
    return f"over {rank} axes" if rank > MOST_SPATIAL_AXES else None


def _convolved(c: Context, x: Tensor, w: Tensor, bias: Tensor, **options: Any) -> Tensor:
    dtype, weights = same_type(x, w, bias), c.value(w)
    op = Conv(Options.of(weights.shape, **options), dtype, "auto", c.workers, weights.is_constant)
    return convolve(c.graph, op, c.value(x), weights, c.optional(bias), ())


@operator("Conv", folds=False)
def conv(c: Context, x: Tensor, w: Tensor, bias: Tensor = None, **attributes: Any) -> Tensor:
    window = WindowAttributes(x.shape, w.shape, attributes)
    if len(window.sizes) <= MOST_SPATIAL_AXES:
        return _convolved(c, x, w, bias, **window.forward())
    c.between_programs()
    return on_reference(c.node)(x, w, bias)


@operator("ConvTranspose", folds=False, refuses=_refuses_rank)
def conv_transpose(c: Context, x: Tensor, w: Tensor, bias: Tensor = None, **attributes: Any) -> Tensor:
    options, beyond = WindowAttributes(x.shape, w.shape, attributes).transposed()
    if not any(beyond):
        return _convolved(c, x, w, bias, transposed=True, **options)
    y = _convolved(c, x, w, None, transposed=True, **options)
    y = shape.pad(c.graph, y, [(0, 0), (0, 0), *((0, count) for count in beyond)], workers=c.workers)
    return y if bias is None else binary(c, "add", y, c.reshaped(bias, (-1, *[1] * len(beyond))))


def _pooled(c: Context, kind: str, x: Tensor, window: WindowAttributes, counts_pad: bool = False) -> Tensor:
    geometry = tuple(window.kernel), tuple(window.strides), tuple(window.pads()), tuple(window.dilations)
    op = Pool(kind, *geometry, window.is_ceiled, counts_pad, dtype=x.dtype, workers=c.workers)
    return pool(c.graph, op, c.value(x))


def _sums(
    c: Context, x: Tensor, window: WindowAttributes, given: Sequence[tuple[int, int]] | None = None
) -> Tensor:
    """Over each window, in at least float32. x may have the pads already, which are then `given`."""
    pads = window.pads()
    if window.is_ceiled:
        own = SlidingWindow.of(tuple(window.kernel), window.strides, window.dilations, pads)
        pads = list(with_overhang(own, tuple(window.sizes)).pads(tuple(window.sizes)))
    if given is not None:
        pads = [(own[0] - has[0], own[1] - has[1]) for own, has in zip(pads, given, strict=True)]
    x, channels = c.cast(x, widened(x.dtype)), int(x.shape[1])
    ones = c.value(np.ones((), x.dtype)).broadcast_to((channels, 1, *window.kernel))
    given_options: dict[str, Any] = {**window.options, "groups": channels, "padding": pads}
    options = Options.of(ones.shape, **given_options)
    return convolve(c.graph, Conv(options, None, "direct", c.workers, True), c.value(x), ones, None, ())


@operator("AveragePool", folds=False, refuses=_refuses_rank)
def average_pool(c: Context, x: Tensor, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    """The kernels for means take no dilation. With one, the sums are divided by those of ones."""
    window = WindowAttributes(x.shape, None, attributes)
    if window.spans == window.kernel:
        return _pooled(c, "avg_pool", x, window, bool(count_include_pad))
    counted = window.pads() if count_include_pad else [(0, 0)] * len(window.sizes)
    sizes = [size + sum(pair) for size, pair in zip(window.sizes, counted, strict=True)]
    counts = _sums(c, c.expanded(np.ones((), x.dtype), (1, 1, *sizes)), window, counted)
    return c.cast(binary(c, "divide", _sums(c, x, window), binary(c, "maximum", counts, 1)), x.dtype)


@operator("MaxPool", folds=False, refuses=_refuses_rank)
def max_pool(c: Context, x: Tensor, storage_order: int = 0, **attributes: Any) -> Tensor:
    window = WindowAttributes(x.shape, None, attributes)
    y = _pooled(c, "max_pool", x, window)
    if c.node.outputs[1:] in ((), (None,)):
        return y
    axes = list(zip(window.strides, window.dilations, [before for before, _ in window.pads()], strict=True))
    kernel = window.kernel

    def winners(a: Array, largest: Array) -> Array:
        """The first cell of each window that holds its maximum."""
        sizes, found = a.shape[2:], np.zeros(largest.shape, INT64)
        outputs: Sequence[Array] = np.indices(largest.shape[2:], sparse=True)
        for taps in reversed(list(product(*map(range, kernel)))):
            cells = [
                at * step + tap * gap - before
                for at, tap, (step, gap, before) in zip(outputs, taps, axes, strict=True)
            ]
            inside = [np.clip(at, 0, size - 1) for at, size in zip(cells, sizes, strict=True)]
            wins = a[(..., *inside)] == largest
            for at, own in zip(cells, inside, strict=True):
                wins &= at == own
            np.copyto(
                found, np.ravel_multi_index(inside, sizes, order="F" if storage_order else "C"), where=wins
            )
        return found + prod(sizes) * np.arange(prod(a.shape[:2])).reshape(*a.shape[:2], *[1] * len(sizes))

    return y, c.host(winners, [x, y], (y.shape, INT64))


@operator("LpPool", folds=False, refuses=_refuses_rank)
def lp_pool(c: Context, x: Tensor, p: int, **attributes: Any) -> Tensor:
    powers = binary(c, "power", unary(c, "absolute", c.cast(x, widened(x.dtype))), p)
    sums = _sums(c, powers, WindowAttributes(x.shape, None, attributes))
    return c.cast(binary(c, "power", sums, 1 / p), x.dtype)


@operator("MaxUnpool", steering=slice(2, 3))
def max_unpool(
    c: Context, x: Tensor, indices: Tensor, output_shape: Tensor = None, **attributes: Any
) -> Tensor:
    """As in ONNX Runtime and PyTorch, indices count the cells of the output."""
    window = WindowAttributes(x.shape, None, attributes)
    axes = zip(window.sizes, window.strides, window.spans, window.pads(), strict=True)
    sizes = [*x.shape[:2], *((size - 1) * step + span - sum(pads) for size, step, span, pads in axes)]
    sizes = sizes if output_shape is None else c.sizes(output_shape)

    def spread(a: Array, at: Array, zeros: Array) -> Array:
        y = zeros.copy()
        y.reshape(-1)[at] = a
        return y

    return c.host(spread, [x, indices, c.expanded(np.zeros((), x.dtype), sizes)], (sizes, x.dtype))
