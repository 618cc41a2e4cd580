"""Convolutions of `scipy.signal`, with its signatures, conventions and results.

A call that no kernel takes, that would gain nothing, or that is wrong goes to SciPy, whose errors these
functions therefore raise. Denormal numbers are kept.
"""

from math import isfinite, log2, prod
from typing import Any

import numpy as np
import scipy.signal
from numpy.typing import ArrayLike

from fastconv.interop._filter import (
    EXACT,
    FLOAT64,
    Array,
    Border,
    correlated,
    fits,
    is_number,
    is_real,
    is_worthwhile,
    magnitude,
)

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d"]

_scipy: Any = scipy.signal
_PADDING_MODES = {
    "fill": "zeros",
    "pad": "zeros",
    "wrap": "circular",
    "circular": "circular",
    "symm": "symmetric",
    "symmetric": "symmetric",
}
#: Integer sums below this survive the rounding errors of Winograd and FFT in float64.
_SAFE_IN_TRANSFORMS = 2**36
#: Up to this many taps, no transform would repay converting integers first.
_MOST_DIRECT_TAPS = 400
#: Direct products that take no longer than one of the ``n log n`` steps of SciPy's FFT convolution.
_PRODUCTS_PER_BUTTERFLY = 40
#: Transforming block by block pays where the input is this many kernels long.
_LEAST_BLOCKS = 8


def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Array:
    """Convolve two arrays with the same number of axes. See `scipy.signal.convolve`.

    Parameters
    ----------
    in1, in2 : array_like
        The arrays.
    mode : {"full", "same", "valid"}
        Every overlap, the size of `in1`, or only whole overlaps.
    method : {"auto", "direct", "fft"}
        ``"auto"`` may use Winograd or the FFT. ``"fft"`` always goes to SciPy.

    Returns
    -------
    ndarray
        In the common type of the arrays.

    Examples
    --------
    >>> from fastconv import signal
    >>> signal.convolve([1, 2, 3], [1, 10])
    array([ 1, 12, 23, 30])
    """
    in1, in2 = np.asarray(in1), np.asarray(in2)
    result = _of_any_rank(in1, in2, mode, method, reverse=False)
    return _scipy.convolve(in1, in2, mode, method) if result is None else result


def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Array:
    """Cross-correlate two arrays with the same number of axes. See `scipy.signal.correlate`.

    Parameters
    ----------
    in1, in2, mode, method
        As for `convolve`.

    Examples
    --------
    >>> from fastconv import signal
    >>> signal.correlate([1, 2, 3], [1, 10])
    array([10, 21, 32,  3])
    """
    in1, in2 = np.asarray(in1), np.asarray(in2)
    result = _of_any_rank(in1, in2, mode, method, reverse=True)
    return _scipy.correlate(in1, in2, mode, method) if result is None else result


def convolve2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Array:
    """Convolve two matrices, with a direct solver. See `scipy.signal.convolve2d`.

    Parameters
    ----------
    in1, in2 : array_like
        The matrices.
    mode : {"full", "same", "valid"}
        As for `convolve`.
    boundary : {"fill", "wrap", "symm"}
        What lies beyond the edges of `in1`.
    fillvalue : scalar
        What ``"fill"`` puts there.

    Returns
    -------
    ndarray
        In the common type of the matrices.

    Examples
    --------
    >>> from fastconv import signal
    >>> signal.convolve2d([[1, 2, 3]], [[1, 10]], mode="same", boundary="wrap")
    array([[31, 12, 23]])
    """
    in1, in2 = np.asarray(in1), np.asarray(in2)
    result = _of_matrices(in1, in2, mode, boundary, fillvalue, reverse=False)
    return _scipy.convolve2d(in1, in2, mode, boundary, fillvalue) if result is None else result


def correlate2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Array:
    """Cross-correlate two matrices, with a direct solver. See `scipy.signal.correlate2d`.

    Parameters
    ----------
    in1, in2, mode, boundary, fillvalue
        As for `convolve2d`.

    Examples
    --------
    >>> from fastconv import signal
    >>> signal.correlate2d([[1, 2, 3]], [[1, 10]], mode="valid")
    array([[21, 32]])
    """
    in1, in2 = np.asarray(in1), np.asarray(in2)
    result = _of_matrices(in1, in2, mode, boundary, fillvalue, reverse=True)
    return _scipy.correlate2d(in1, in2, mode, boundary, fillvalue) if result is None else result


def _of_any_rank(in1: Array, in2: Array, mode: Any, method: Any, reverse: bool) -> Array | None:
    """The convolution of `in1` with `in2`, reversed or not; None if the call is SciPy's."""
    larger, smaller = max(in1.size, in2.size), min(in1.size, in2.size)
    if not is_worthwhile(larger * _scipy_nanoseconds_per_cell(in1.ndim, smaller)):
        return None
    if not (isinstance(method, str) and method in ("auto", "direct")):
        return None
    kept = _kept_part(in1, in2, mode)
    if kept is None:
        return None
    in2 = np.flip(in2) if reverse else in2
    x, w = (in1, in2) if in1.size >= in2.size else (in2, in1)
    if not _beats_scipy(x.shape, w.shape, prod(map(len, kept)), method):
        return None
    return _convolved(x, w, kept, "zeros", 0, method)


def _scipy_nanoseconds_per_cell(ndim: int, taps: int) -> float:
    """A low estimate."""
    return 0.3 + 0.1 * min(taps, 100) if ndim == 1 else min(10 + 4 * taps, 25)


def _beats_scipy(shape: tuple[int, ...], kernel: tuple[int, ...], outputs: int, method: str) -> bool:
    """A kernel nearly as large as the input leaves nothing to gain over dot products or one whole FFT."""
    if outputs < 64:
        return False
    if method == "direct":
        return len(shape) > 1 or outputs <= 1.25 * shape[0]
    axes = list(zip(shape, kernel, strict=True))
    cells = prod(size + taps - 1 for size, taps in axes)
    if outputs * prod(kernel) < _PRODUCTS_PER_BUTTERFLY * cells * log2(cells):
        return True
    return cells > 50_000 and all(taps == 1 or size >= _LEAST_BLOCKS * taps for size, taps in axes)


def _of_matrices(in1: Array, in2: Array, mode: Any, boundary: Any, fill: Any, reverse: bool) -> Array | None:
    if in1.ndim != 2 or not is_worthwhile(in1.size * (8 + 1.5 * in2.size)):
        return None
    kept = _kept_part(in1, in2, mode, late=reverse)
    if kept is None or not (isinstance(boundary, str) and boundary in _PADDING_MODES and is_number(fill)):
        return None
    in2 = np.flip(in2) if reverse else in2
    x, w = (in2, in1) if mode == "valid" and in2.size > in1.size else (in1, in2)
    if not is_worthwhile(prod(map(len, kept)) * (8 + 0.5 * w.size + min(w.size, x.size))):
        return None
    return _convolved(x, w, kept, _PADDING_MODES[boundary], fill, "direct")


def _kept_part(in1: Array, in2: Array, mode: Any, late: bool = False) -> list[range] | None:
    """The part of the full convolution that `mode` keeps. `late` shifts "same" for even kernels."""
    if not (in1.ndim == in2.ndim and in1.size and in2.size and isinstance(mode, str)):
        return None
    pairs = list(zip(in1.shape, in2.shape, strict=True))
    if mode == "full":
        return [range(size + taps - 1) for size, taps in pairs]
    if mode == "same":
        return [range((taps - 1 + late) // 2, (taps - 1 + late) // 2 + size) for size, taps in pairs]
    if mode == "valid" and tuple(map(max, pairs)) in (in1.shape, in2.shape):
        return [range(min(pair) - 1, max(pair)) for pair in pairs]
    return None


def _convolved(x: Array, w: Array, kept: list[range], mode: str, fill: Any, method: str) -> Array | None:
    """A part of the full convolution, in the common type of the arrays; None if that is SciPy's to make."""
    if not (is_real(x.dtype) and is_real(w.dtype) and fits(w.shape) and w.size > 1):
        return None
    # Whether padding meets a weight that is not finite, and gives NaN, differs between SciPy's methods.
    if not isfinite(magnitude(w)):
        return None
    pads = [
        (taps - 1 - part.start, part.stop - size)
        for size, taps, part in zip(x.shape, w.shape, kept, strict=True)
    ]
    if min(map(min, pads)) < 0:
        x = x[tuple(slice(max(0, -before), min(0, after) or None) for before, after in pads)]
        pads = [(max(0, before), max(0, after)) for before, after in pads]
    dtype, border = np.result_type(x.dtype, w.dtype), Border(pads, mode, float(fill))
    if dtype.kind == "f":
        return correlated(x, np.flip(w), border, dtype, method)
    if not (border.fill.is_integer() and np.iinfo(dtype).min <= int(fill) <= np.iinfo(dtype).max):
        return None
    w = np.flip(w).astype(FLOAT64)
    bound = max(magnitude(x), abs(border.fill)) * float(np.abs(w).sum())
    if bound >= EXACT:
        return None
    if method == "auto" and bound < _SAFE_IN_TRANSFORMS and w.size > _MOST_DIRECT_TAPS:
        x = x.astype(FLOAT64)
    else:
        method = "direct"
    whole = np.dtype(np.int32 if bound < 2**31 and dtype.itemsize < 8 else np.int64)
    return correlated(x, w, border, whole, method).astype(
        dtype, copy=False
    )  # the cast wraps, as SciPy's sums do
