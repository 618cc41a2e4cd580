"""`max_pool` and `avg_pool`."""

from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from fastconv._api.dispatch import described_by
from fastconv._api.inputs import Array
from fastconv._api.pool_call import PoolOptions, as_pooled, describe_pool, pool_call
from fastconv._core.quantized import Quantized
from fastconv._graph.ops.window import Padding, PerAxis


@described_by(partial(describe_pool, "max_pool"))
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
        The distance between the window's cells.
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
    x = as_pooled(x)
    options = PoolOptions(stride, padding, dilation, ceil_mode, True, channels_last, out, method, workers)
    return pool_call("max_pool", x, size, options).run(x, out)


@described_by(partial(describe_pool, "avg_pool"))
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
    x = as_pooled(x)
    options = PoolOptions(
        stride, padding, 1, ceil_mode, count_include_pad, channels_last, out, method, workers
    )
    return pool_call("avg_pool", x, size, options).run(x, out)
