"""Reductions and running sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, Array, is_float
from fastconv._graph.ops import reduce as kernels
from fastconv._graph.ops.shape import axis_of
from fastconv._onnx.operators.arithmetic import binary, unary
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import Context, Symbolic, Tensor, symbolic

#: What is done to each element, the reduction, and what is done to its result.
_STEPS = {
    **{f"Reduce{name}": (None, name.lower(), None) for name in ("Sum", "Mean", "Max", "Min", "Prod")},
    "ReduceSumSquare": (None, "sum_square", None),
    "ReduceL1": ("absolute", "sum", None),
    "ReduceL2": (None, "sum_square", "sqrt"),
    "ReduceLogSum": (None, "sum", "log"),
    "ReduceLogSumExp": (None, "log_sum_exp", None),
}


def _sizes(x: Tensor, axes: Sequence[int], keepdims: object) -> list[int]:
    return [1 if i in axes else size for i, size in enumerate(x.shape) if keepdims or i not in axes]


def _in_numpy(kind: str, x: Array, axes: tuple[int, ...], keepdims: bool) -> Any:
    if kind in ("max", "min"):
        ends = (False, True) if x.dtype == BOOL else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return getattr(x, kind)(axes, keepdims=keepdims, initial=ends[kind == "min"])
    if kind == "log_sum_exp":
        top = x.max(axes, keepdims=True, initial=-np.inf)
        top = np.where(np.isfinite(top), top, 0)
        y = np.log(np.exp(x - top).sum(axes, keepdims=True)) + top
        return y if keepdims else y.squeeze(axes)
    return (
        (x * x).sum(axes, keepdims=keepdims)
        if kind == "sum_square"
        else getattr(x, kind)(axes, keepdims=keepdims)
    )


def reduced(c: Context, kind: str, x: Tensor, axes: Sequence[int], keepdims: object = True) -> Tensor:
    """In the type of x."""
    if type(x) is Symbolic and kind in ("sum", "prod") and x.dtype == INT64:
        items = np.asarray(getattr(x.items, kind)(tuple(axes), keepdims=bool(keepdims)), object)
        return symbolic(items.ravel().tolist(), items.shape)
    if is_float(x.dtype) and kind not in ("prod", "log_sum_exp"):
        return kernels.reduce(c.graph, c.value(x), kind, axes, bool(keepdims), workers=c.workers)
    own, keeps = tuple(axes), bool(keepdims)
    return c.host(lambda a: _in_numpy(kind, a, own, keeps), [x], (_sizes(x, axes, keepdims), x.dtype))


@operator(*_STEPS, steering=slice(1, 2))
def reduce(
    c: Context, x: Tensor, axes: Tensor = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    (before, kind, after), dtype = _STEPS[c.node.op], x.dtype
    own = [] if axes is None else sorted({axis_of(axis, len(x.shape)) for axis in c.ints(axes)})
    own = own or ([] if noop_with_empty_axes else list(range(len(x.shape))))
    if (after or kind == "log_sum_exp") and not (is_float(dtype) and dtype.itemsize > 2):
        x = c.cast(x, FLOAT32 if is_float(dtype) else FLOAT64)
    x = unary(c, before, x) if before else x
    if own:
        x = reduced(c, kind, x, own, keepdims)
    elif kind == "sum_square":
        x = binary(c, "multiply", x, x)
    return c.cast(unary(c, after, x) if after else x, dtype)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(c: Context, x: Tensor) -> Tensor:
    return reduced(c, "max" if c.node.op == "GlobalMaxPool" else "mean", x, range(2, len(x.shape)))


@operator("GlobalLpPool")
def global_lp_pool(c: Context, x: Tensor, p: int) -> Tensor:
    sums = reduced(c, "sum", binary(c, "power", unary(c, "absolute", x), p), range(2, len(x.shape)))
    return binary(c, "power", sums, 1 / p)


@operator("ArgMax", "ArgMin")
def arg_extreme(c: Context, x: Tensor, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    axis, find = axis_of(axis, len(x.shape)), np.argmax if c.node.op == "ArgMax" else np.argmin

    def found(a: Array) -> Any:
        at = find(np.flip(a, axis) if select_last_index else a, axis, keepdims=bool(keepdims))
        return a.shape[axis] - 1 - at if select_last_index else at

    return c.host(found, [x], (_sizes(x, [axis], keepdims), INT64))


@operator("CumSum", "CumProd")
def cumulative(c: Context, x: Tensor, axis: Tensor, exclusive: int, reverse: int) -> Tensor:
    ufunc: Any = np.add if c.node.op == "CumSum" else np.multiply

    def running(a: Array, along: Array) -> Array:
        y = np.empty_like(a)
        source, target = (np.moveaxis(each, along.item(), 0)[:: -1 if reverse else 1] for each in (a, y))
        if exclusive:
            target[:1], source, target = ufunc.identity, source[:-1], target[1:]
        target[...] = ufunc.accumulate(
            source, 0, FLOAT32 if is_float(a.dtype) and a.itemsize == 2 else a.dtype
        )
        return y

    return c.host(running, [x, axis], (x.shape, x.dtype))
