"""`softmax`, `log_softmax`, `layer_norm` and `group_norm`."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from fastconv._api.explain import explainable
from fastconv._api.inputs import as_array
from fastconv._api.nn.calls import optional, run
from fastconv._api.post import Post
from fastconv._api.traced_vjp import differentiable
from fastconv._core import checks
from fastconv._core.dtypes import Array
from fastconv._graph.graph import Graph
from fastconv._graph.ops import norm
from fastconv._graph.ops.reduce import checked_axes
from fastconv._graph.values import Value
from fastconv._planner.cache import compiled


def _build_layer_norm(
    graph: Graph, x: Value, weight: Value | None, bias: Value | None, post: Any, axis: Any, **options: Any
) -> Value:
    axes = checked_axes(axis, x.spec.ndim)
    shape = tuple(x.shape[i] for i in axes)

    def spread(name: str, value: Value | None) -> Value | None:
        if value is not None and value.shape != shape:
            raise ValueError(
                f"{name} has shape {value.shape} but the normalized axes of x have shape {shape}"
            )
        return value and value.placed(axes, x.spec.ndim)

    factors = spread("weight", weight), spread("bias", bias)
    return norm.layer_norm(graph, x, *factors, axes, post=post, out=graph.out, **options)


def channel_axis(x: Value, channels_last: object) -> int:
    if x.spec.ndim < 2:
        raise ValueError(f"x must have a batch axis and a channel axis, got shape {x.shape}; pass x[None]")
    return -1 if checks.flag("channels_last", channels_last) else 1


def _build_group_norm(
    graph: Graph,
    x: Value,
    weight: Any,
    bias: Any,
    post: Any,
    groups: int,
    channels_last: bool,
    **options: Any,
) -> Value:
    axis = channel_axis(x, channels_last)
    return norm.group_norm(
        graph, x, groups, weight, bias, channel_axis=axis, post=post, out=graph.out, **options
    )


_softmax = compiled(lambda graph, x, post, **own: norm.softmax(graph, x, post=post, out=graph.out, **own))
_layer_norm = compiled(_build_layer_norm)
_group_norm = compiled(_build_group_norm)


@explainable
def softmax(
    x: ArrayLike,
    axis: int | Sequence[int] | None = -1,
    *,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array | Any:
    """``exp(x) / sum(exp(x))`` along an axis, without overflow.

    Parameters
    ----------
    x : array_like
        Any strides and any real type. ``-inf`` gives 0. As in PyTorch, a line that has a NaN or ``+inf``,
        or nothing but ``-inf``, gives NaN throughout.
    axis : int, tuple of int, or None
        The axes that are summed over. None stands for all.
    post, dtype, out, workers
        As for `conv`. Values per channel run along `axis`, or the last of several.

    Returns
    -------
    ndarray
        With the shape, the memory order and the type of `x`; float64 for integers.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> fc.softmax([1000.0, 1000, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    options = {"axes": axis, "log": False, "dtype": dtype, "workers": workers}
    return run(_softmax, (as_array("x", x),), post, out, options)


@explainable
def log_softmax(
    x: ArrayLike,
    axis: int | Sequence[int] | None = -1,
    *,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array | Any:
    """The logarithm of `softmax`. It stays finite where that rounds to 0.

    Parameters
    ----------
    x, axis, post, dtype, out, workers
        As for `softmax`.

    Returns
    -------
    ndarray
        As for `softmax`.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.log_softmax([1000.0, 0])
    array([    0., -1000.])
    """
    options = {"axes": axis, "log": True, "dtype": dtype, "workers": workers}
    return run(_softmax, (as_array("x", x),), post, out, options)


@explainable
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] | None = -1,
    eps: float = 1e-5,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array | Any:
    """``(x - mean) / sqrt(var + eps) * weight + bias``, with the mean and the variance along an axis.

    Parameters
    ----------
    x : array_like
        Any strides and any real type.
    weight, bias : array_like, optional
        With the sizes of the normalized axes, in the order in which `x` has them.
    axis : int, tuple of int, or None
        Just these axes are normalized, as in NumPy: ``axis=1`` is the channels of ``(N, C, H, W)``.
        None stands for all.
    eps : float
        It is added to the variance, which is the biased one.
    post, dtype, out, workers
        As for `softmax`.

    Returns
    -------
    ndarray
        With the shape, the memory order and the type of `x`; float64 for integers.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.layer_norm([[1e9, 1e9 + 4]], [1.0, 10], eps=0)
    array([[-1., 10.]])
    """
    arrays = as_array("x", x), optional("weight", weight), optional("bias", bias)
    return run(_layer_norm, arrays, post, out, {"axis": axis, "eps": eps, "dtype": dtype, "workers": workers})


@explainable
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
) -> Array | Any:
    """Normalize each group of channels of each image, over those channels and all pixels.

    Parameters
    ----------
    x : array_like
        ``(N, C, *spatial)``, or ``(N, *spatial, C)`` with `channels_last`. Any strides and any real type.
    groups : int
        It divides ``C``. ``groups=C`` is instance norm.
    weight, bias : array_like, optional
        ``(C,)``.
    eps : float
        As for `layer_norm`.
    channels_last, post, dtype, out, workers
        As for `conv`.

    Returns
    -------
    ndarray
        As for `layer_norm`.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.group_norm([[[1.0, 3], [50, 10]]], 2, eps=0)
    array([[[-1.,  1.],
            [ 1., -1.]]])
    """
    arrays = as_array("x", x), optional("weight", weight), optional("bias", bias)
    options = {
        "groups": groups,
        "eps": eps,
        "channels_last": channels_last,
        "dtype": dtype,
        "workers": workers,
    }
    return run(_group_norm, arrays, post, out, options)


differentiable(softmax, "x")
differentiable(log_softmax, "x")
differentiable(layer_norm, "x", "weight", "bias")
differentiable(group_norm, "x", "weight", "bias")
