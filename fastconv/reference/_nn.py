"""Matrix products, softmax and the norms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._arrays import Array, as_real, check_whole, deliver, result_type, widen
from ._integers import rounded
from ._post import Post, PostOps

Axes = int | Sequence[int] | None


def _finish(
    y: Array,
    inputs: Sequence[Array],
    channel_axis: int,
    post: Post,
    dtype: DTypeLike | None,
    out: Array | None,
) -> Any:
    ops = PostOps(post, y.shape, channel_axis)
    if ops.quantize is not None:
        return rounded(ops(y), ops.quantize, inputs[0], out)
    values, result = ops(y), result_type(*inputs, dtype=dtype, out=out)
    check_whole(values, result, *inputs)
    return deliver(values, result, inputs[0], out)


def axes_of(axis: Axes, x: Array) -> tuple[int, ...]:
    """In ascending order."""
    if axis is None:
        return tuple(range(x.ndim))
    return tuple(sorted(range(x.ndim)[each] for each in np.atleast_1d(np.asarray(axis, int))))


def _along(value: ArrayLike | None, name: str, absent: float, x: Array, axes: Sequence[int]) -> Array:
    """An argument with the sizes of these axes of `x`, ready to broadcast."""
    if value is None:
        return np.array(absent)
    array = widen(value, name, tuple(x.shape[i] for i in axes))
    return array.reshape([size if i in axes else 1 for i, size in enumerate(x.shape)])


def _standardized(x: Array, axes: tuple[int, ...], eps: float) -> Array:
    if not x.size:
        return x
    deviations = x - x.mean(axes, keepdims=True)
    return np.asarray(deviations / np.sqrt(np.square(deviations).mean(axes, keepdims=True) + eps))


def _log_softmax(x: Array, axes: tuple[int, ...]) -> Array:
    shifted = widen(x, "x") - widen(x, "x").max(axes, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axes, keepdims=True)))


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Any:
    """The twin of `fastconv.matmul`."""
    a, b = as_real(a, "a"), as_real(b, "b")
    with np.errstate(all="ignore"):
        return _finish(np.asarray(widen(a, "a") @ widen(b, "b")), (a, b), -1, post, dtype, out)


def linear(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Any:
    """The twin of `fastconv.linear`."""
    x, w = as_real(x, "x"), as_real(w, "w")
    if w.ndim != 2:
        raise ValueError(f"w must have 2 axes, got shape {w.shape}")
    with np.errstate(all="ignore"):
        y = widen(x, "x") @ widen(w, "w").T + (0 if bias is None else widen(bias, "bias", w.shape[:1]))
        return _finish(y, (x, w), -1, post, dtype, out)


def softmax(
    x: ArrayLike,
    axis: Axes = -1,
    *,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Any:
    """The twin of `fastconv.softmax`."""
    x = as_real(x, "x")
    axes = axes_of(axis, x)
    with np.errstate(all="ignore"):
        return _finish(
            np.asarray(np.exp(_log_softmax(x, axes))), [x], max(axes, default=-1), post, dtype, out
        )


def log_softmax(
    x: ArrayLike,
    axis: Axes = -1,
    *,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Any:
    """The twin of `fastconv.log_softmax`."""
    x = as_real(x, "x")
    axes = axes_of(axis, x)
    with np.errstate(all="ignore"):
        return _finish(_log_softmax(x, axes), [x], max(axes, default=-1), post, dtype, out)


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Any:
    """The twin of `fastconv.layer_norm`."""
    x = as_real(x, "x")
    axes = axes_of(axis, x)
    with np.errstate(all="ignore"):
        y = _standardized(widen(x, "x"), axes, eps) * _along(weight, "weight", 1, x, axes)
        return _finish(
            np.asarray(y + _along(bias, "bias", 0, x, axes)), [x], max(axes, default=-1), post, dtype, out
        )


def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channels_last: bool = False,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Any:
    """The twin of `fastconv.group_norm`."""
    x = as_real(x, "x")
    channel = x.ndim - 1 if channels_last else 1
    first = np.moveaxis(widen(x, "x"), channel, 1)
    if groups < 1 or first.shape[1] % groups:
        raise ValueError(f"groups must divide the {first.shape[1]} channels, got {groups}")
    grouped = first.reshape(len(first), groups, first.size // max(1, len(first) * groups))
    with np.errstate(all="ignore"):
        y = np.moveaxis(_standardized(grouped, (2,), eps).reshape(first.shape), 1, channel)
        y = y * _along(weight, "weight", 1, x, [channel]) + _along(bias, "bias", 0, x, [channel])
        return _finish(y, [x], channel, post, dtype, out)


def batch_norm(
    x: ArrayLike,
    mean: ArrayLike | None,
    var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    channels_last: bool = False,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Any:
    """The twin of `fastconv.batch_norm`."""
    x = as_real(x, "x")
    axes = [x.ndim - 1 if channels_last else 1]
    with np.errstate(all="ignore"):
        if training:
            y, others = widen(x, "x"), tuple(i for i in range(x.ndim) if i not in axes)
            for running, statistic in (mean, y.mean), (var, partial(y.var, ddof=1)):
                if isinstance(running, np.ndarray) and y.size:
                    running[...] = (1 - momentum) * widen(running, "mean") + momentum * statistic(others)
            y = _standardized(y, others, eps)
        else:
            y = widen(x, "x") - _along(mean, "mean", 0, x, axes)
            y = y / np.sqrt(_along(var, "var", 1, x, axes) + eps)
        y = y * _along(weight, "weight", 1, x, axes) + _along(bias, "bias", 0, x, axes)
        return _finish(y, [x], axes[0], post, dtype, out)
