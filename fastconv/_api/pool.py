"""`max_pool`, `avg_pool` and their gradients."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from fastconv._api.explain import explainable
from fastconv._api.inputs import as_array, as_operand, as_out, checked_gradient
from fastconv._api.vjp import vjp_of
from fastconv._core.dtypes import Array
from fastconv._core.quantized import Quantized
from fastconv._graph.graph import Graph
from fastconv._graph.ops.pool import Pool, pool, pool_gradient
from fastconv._graph.ops.window import Padding, PerAxis
from fastconv._graph.values import Value
from fastconv._kernels.calls.aliasing import unaliased
from fastconv._planner.cache import compiled


def _build(graph: Graph, x: Any, op: Any) -> Value:
    return pool(graph, Pool(*op), x, out=graph.out)


def _build_gradient(graph: Graph, x: Value, dy: Value, op: Any) -> Value:
    return pool_gradient(graph, Pool(*op), x, dy)


_pool, _gradient = compiled(_build), compiled(_build_gradient)


def _run(x: ArrayLike | Quantized, out: Array | None, *op: object) -> Any:
    """`op` has the fields of `Pool`."""
    out = None if out is None else as_out(out)
    if not isinstance(x, Quantized):
        return _pool.run((as_array("x", x),), out, {"op": op})
    as_array("x", x.values)
    return x._with(_pool.run((as_operand("x", x),), out, {"op": op}))


@explainable
def max_pool(
    x: ArrayLike | Quantized,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> Any:
    """The largest value in each window, channel by channel. A NaN in the window wins.

    Parameters
    ----------
    x : array_like or Quantized
        ``(N, C, *spatial)``, or ``(N, *spatial, C)`` with `channels_last`. Any strides and any real type.
        A `Quantized` has one scale and zero point, or one per channel.
    size : int or one per spatial axis
        The window. With one size per axis, ``N`` may be left out of `x`.
    stride : int or one per spatial axis, optional
        The default is `size`.
    padding : int, str, or an int or a (before, after) pair per spatial axis
        As for `conv`. It counts as ``-inf``.
    dilation : int or one per spatial axis
        The distance between the window's elements.
    ceil_mode : bool
        Whether to add a last window that overhangs the padded input, if it starts before `x` ends.
    channels_last, out, method, workers
        As for `conv`.

    Returns
    -------
    ndarray or Quantized
        In the memory order of `x`. Its type is that of `out`, else of `x`, or float64 for integers.
        A `Quantized` gives one with the same type, scale and zero point, whose values go to `out`.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.max_pool([[[1.0, 3, -2, -5]]], 2)
    array([[[ 3., -2.]]])
    >>> fc.max_pool([[[1.0, 3, -2, -5]]], 2, dilation=2, ceil_mode=True)
    array([[[ 1., -2.]]])
    """
    window = size, stride, padding, dilation, ceil_mode, True
    return _run(x, out, "max_pool", *window, channels_last, None, method, workers)


@explainable
def avg_pool(
    x: ArrayLike | Quantized,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channels_last: bool = False,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> Any:
    """The mean of each window, channel by channel.

    Parameters
    ----------
    x, size, stride, padding, ceil_mode, channels_last, out, method, workers
        As for `max_pool`. For a global pool, pass the image's size.
    count_include_pad : bool
        Whether padding counts as zeros, as by default in PyTorch, or is left out of the mean, as in ONNX
        and Keras. What overhangs the padding under `ceil_mode` never counts.

    Returns
    -------
    ndarray or Quantized
        As for `max_pool`. A mean is rounded half to even, before any zero point is added.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.avg_pool([[[1.0, 3, -2, -5]]], 2)
    array([[[ 2. , -3.5]]])
    >>> fc.avg_pool([[[3.0, 3, 3]]], 3, stride=1, padding="same", count_include_pad=False)
    array([[[3., 3., 3.]]])
    """
    window = size, stride, padding, 1, ceil_mode, count_include_pad
    return _run(x, out, "avg_pool", *window, channels_last, None, method, workers)


def _vjp(
    kind: str, x: ArrayLike, size: PerAxis, out: Array | None = None, **options: Any
) -> tuple[Array, Callable[..., tuple[Array]]]:
    x, out, op = as_array("x", x), as_out(out), Pool(kind, size, **options)
    x = x if out is None else unaliased(x, out)
    y = _run(x, out, *op)
    shape, own = y.shape, {"op": deepcopy((*op._replace(dtype=y.dtype),))}

    def backward(dy: ArrayLike) -> tuple[Array]:
        """The gradient of `x`, alone in a tuple."""
        return (_gradient.run((x, checked_gradient(dy, shape)), None, own),)

    return y, backward


vjp_of(max_pool)(partial(_vjp, "max_pool"))
vjp_of(avg_pool)(partial(_vjp, "avg_pool"))
