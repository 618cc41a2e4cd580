"""`max_pool` and `avg_pool`."""

from collections.abc import Hashable
from functools import partial
from math import inf
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._api.call import Described
from fastconv._api.dispatch import described_by
from fastconv._api.frame import Frame
from fastconv._api.geometry import Options
from fastconv._api.inputs import Array, as_array, checked_out, overlaps
from fastconv._api.window import Padding, PerAxis, is_sequence, per_axis
from fastconv._core import checks
from fastconv._core.cache import BoundedCache
from fastconv._kernels.arrays import fingerprint
from fastconv._planner import circumstances
from fastconv._solvers.routine import NO_WEIGHTS


def describe_pool(
    kind: str,
    x: ArrayLike,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    channels_last: bool = False,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> Described:
    """A pool has the geometry of a depthwise convolution."""
    x = as_array("x", x)
    rank = len(size) if is_sequence(size) else x.ndim - 2
    if not 1 <= rank <= 3:
        raise ValueError(
            f"{kind} takes 1 to 3 spatial axes, got x of shape {x.shape} and size {size!r}; with one int "
            "as size, x must have both N and C"
        )
    kernel = per_axis("size", size, rank)
    frame = Frame.of("x", x.shape, rank, checks.flag("channels_last", channels_last), f"size {kernel}")
    channels = frame.extent(x.shape).channels
    geometry = Options.of(
        (channels, min(channels, 1), *kernel),
        stride=kernel if stride is None else stride,
        padding=padding,
        groups=max(channels, 1),
        channels_last=channels_last,
    ).geometry(x.shape)
    geometry = geometry._replace(problem=geometry.problem._replace(kind=kind))
    return Described.of(geometry, x, x.dtype, None, out, method, workers)


class PoolCall:
    """One checked and planned call. It keeps no array."""

    __slots__ = ("allocate", "axes", "described", "padding", "program")

    def __init__(self, described: Described) -> None:
        geometry, problem = described.geometry, described.problem
        self.described, self.axes = described, geometry.frame.axes
        self.allocate = described.allocator()
        self.program = described.request.plan()._routine
        self.padding = (-inf if problem.kind == "max_pool" else 0.0) if geometry.is_empty else None

    def run(self, x: Array, out: Array | None) -> Array:
        if out is None:
            out = self.allocate()
        elif overlaps(x, checked_out(out, self.allocate.shape)):
            x = x.copy(order="K")
        if self.padding is None:
            self.program.run(x, out, self.axes, NO_WEIGHTS, None)
        else:
            out[...] = max(self.padding, np.iinfo(out.dtype).min) if out.dtype.kind in "iu" else self.padding
        return out


_calls: BoundedCache[Hashable, PoolCall] = BoundedCache(256)


def pool_call(kind: str, x: Array, size: PerAxis, **options: Any) -> PoolCall:
    """The options must come in one order, and all of them."""
    key = kind, fingerprint(x, size, *options.values()), circumstances()
    call = _calls.get(key)
    if call is None:
        call = PoolCall(describe_pool(kind, x, size, **options))
        if key[1] is not None:
            _calls.keep(key, call)
    return call


@described_by(partial(describe_pool, "max_pool"))
def max_pool(
    x: ArrayLike,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    channels_last: bool = False,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> Array:
    """The largest value in each window, channel by channel. A NaN in the window wins.

    Parameters
    ----------
    x : array_like
        ``(N, C, *spatial)``, or ``(N, *spatial, C)`` with `channels_last`. Any strides and any real type.
    size : int or one per spatial axis
        The window. With one size per axis, ``N`` may be left out of `x`.
    stride : int or one per spatial axis, optional
        The default is `size`.
    padding : int, str, or an int or a (before, after) pair per spatial axis
        As for `conv`. It counts as ``-inf``.
    channels_last, out, method, workers
        As for `conv`.

    Returns
    -------
    ndarray
        In the memory order of `x`. Its type is that of `out`, else of `x`, or float64 for integers.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.max_pool([[[1.0, 3, -2, -5]]], 2)
    array([[[ 3., -2.]]])
    """
    x = as_array("x", x)
    return pool_call(
        "max_pool", x, size, stride=stride, padding=padding, channels_last=channels_last, out=out,
        method=method, workers=workers,
    ).run(x, out)  # fmt: skip


@described_by(partial(describe_pool, "avg_pool"))
def avg_pool(
    x: ArrayLike,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    channels_last: bool = False,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> Array:
    """The mean of each window, channel by channel. Padding counts as zeros, as in PyTorch.

    Parameters
    ----------
    x, size, stride, padding, channels_last, out, method, workers
        As for `max_pool`. For a global pool, pass the image's size.

    Returns
    -------
    ndarray
        As for `max_pool`.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.avg_pool([[[1.0, 3, -2, -5]]], 2)
    array([[[ 2. , -3.5]]])
    """
    x = as_array("x", x)
    return pool_call(
        "avg_pool", x, size, stride=stride, padding=padding, channels_last=channels_last, out=out,
        method=method, workers=workers,
    ).run(x, out)  # fmt: skip
