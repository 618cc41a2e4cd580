"""The three sums of a convolution, as loops over the kernel's taps.

All arrays are float64. `x` and `y` are planes, `x` already padded, and `w` is ``(K, C // groups, *kernel)``.
A tap only meets the cells that it covers, so a NaN stays inside its windows.
"""

import math

import numpy as np

from ._arrays import Array
from ._window import Window


def _by_group(array: Array, groups: int) -> Array:
    """``(groups, rows per group, everything else)``, dense so that BLAS takes it."""
    return np.ascontiguousarray(array).reshape(groups, len(array) // groups, math.prod(array.shape[1:]))


def _product(left: Array, right: Array) -> Array:
    # A depthwise layer has sums of one term, where matmul is several times slower than broadcasting.
    product: Array = left * right if left.shape[-1] == 1 else left @ right
    return product


def gather(x: Array, w: Array, window: Window, groups: int, positions: tuple[int, ...]) -> Array:
    """``y[k, n, p] = sum(w[k, c, tap] * x[c, n, p * stride + tap * dilation])``."""
    y = np.zeros((len(w), x.shape[1], *positions))
    with np.errstate(all="ignore"):
        for tap, cells in window.taps(positions):
            y += _product(_by_group(w[tap], groups), _by_group(x[cells], groups)).reshape(y.shape)
    return y


def scatter(y: Array, w: Array, window: Window, groups: int, sizes: tuple[int, ...]) -> Array:
    """``x[c, n, p * stride + tap * dilation] += w[k, c, tap] * y[k, n, p]``, into zeros of these sizes."""
    x = np.zeros((w.shape[1] * groups, y.shape[1], *sizes))
    rows = _by_group(y, groups)
    with np.errstate(all="ignore"):
        for tap, cells in window.taps(y.shape[2:]):
            x[cells] += _product(_by_group(w[tap], groups).swapaxes(1, 2), rows).reshape(len(x), *y.shape[1:])
    return x


def match(x: Array, y: Array, window: Window, groups: int) -> Array:
    """``w[k, c, tap] = sum(y[k, n, p] * x[c, n, p * stride + tap * dilation])``."""
    w = np.zeros((len(y), len(x) // groups, *window.kernel))
    rows = _by_group(y, groups)
    with np.errstate(all="ignore"):
        for tap, cells in window.taps(y.shape[2:]):
            w[tap] = _product(rows, _by_group(x[cells], groups).swapaxes(1, 2)).reshape(w.shape[:2])
    return w
