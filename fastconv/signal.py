"""Convolutions of `scipy.signal`, with its signatures, conventions and results.

A call that no kernel takes, that would gain nothing, or that is wrong goes to SciPy, whose errors these
functions therefore raise. Denormal numbers are kept.
"""

from math import isfinite, prod
from typing import Any

import numpy as np
import scipy.signal
from numpy.typing import ArrayLike

import fastconv as fc
from fastconv.interop import _filter
from fastconv.interop._filter import EXACT, FEW_TAPS, FLOAT64, Array, Border
from fastconv.interop._transformed import transformed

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
#: SciPy's 2-D functions sum float32 in float32, term by term. Longer sums than this could be off by 1e-4.
_MOST_2D_TAPS = 4096


def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Array:
    """Convolve two arrays with the same number of axes. See `scipy.signal.convolve`.

    Parameters
    ----------
    in1, in2 : array_like
        The arrays.
    mode : {"full", "same", "valid"}
        Every overlap, the size of `in1`, or only whole overlaps.
    method : {"auto", "direct", "fft"}
        ``"auto"`` may use the FFT where SciPy would, but each output's error follows its own window.
        ``"fft"`` always goes to SciPy.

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
    return _of_any_rank(np.asarray(in1), np.asarray(in2), mode, method, reverse=False)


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
    return _of_any_rank(np.asarray(in1), np.asarray(in2), mode, method, reverse=True)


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


def _of_any_rank(in1: Array, in2: Array, mode: Any, method: Any, reverse: bool) -> Array:
    """The convolution of `in1` with `in2`, or their correlation."""
    result = None
    if _are_comparable(in1, in2, mode) and isinstance(method, str) and method in ("auto", "direct"):
        may_transform = (
            method == "auto"
            and _scipy.choose_conv_method(in1, in2, mode) == "fft"
            and fc.get_config()["method"] == "auto"
        )
        method = "direct"  # SciPy's FFT would spread each error, and each NaN, over the whole result
        kept = _kept_part(in1, in2, mode) if may_transform or _takes_scipy_long(in1, in2) else None
        if kept and (may_transform or _beats_direct_sums(in1, in2, prod(map(len, kept)))):
            other = np.flip(in2.conj() if in2.dtype.kind == "c" else in2) if reverse else in2
            x, w = (in1, other) if in1.size >= in2.size else (other, in1)
            result = transformed(x, w, kept) if may_transform else _summed(x, w, kept, "zeros", 0, FEW_TAPS)
    if result is None:
        result = (_scipy.correlate if reverse else _scipy.convolve)(in1, in2, mode, method)
    return result


def _are_comparable(in1: Array, in2: Array, mode: Any) -> bool:
    is_mode = isinstance(mode, str) and mode in ("full", "same", "valid")
    return is_mode and in1.ndim == in2.ndim and in1.size > 0 and in2.size > 0


def _takes_scipy_long(in1: Array, in2: Array) -> bool:
    """By a low estimate of its direct sums."""
    larger, taps = max(in1.size, in2.size), min(in1.size, in2.size)
    return _filter.is_worthwhile(larger * (0.3 + 0.1 * min(taps, 100) if in1.ndim == 1 else 10 + 4 * taps))


def _beats_direct_sums(in1: Array, in2: Array, outputs: int) -> bool:
    """A vector nearly as long as the input leaves nothing to gain over dot products."""
    return outputs >= 64 and (in1.ndim > 1 or outputs <= 1.25 * max(in1.size, in2.size))


def _of_matrices(in1: Array, in2: Array, mode: Any, boundary: Any, fill: Any, reverse: bool) -> Array | None:
    if in1.ndim != 2 or not _filter.is_worthwhile(in1.size * (8 + 1.5 * in2.size)):
        return None
    kept = _kept_part(in1, in2, mode, late=reverse)
    if kept is None or not (
        isinstance(boundary, str) and boundary in _PADDING_MODES and _filter.is_number(fill)
    ):
        return None
    in2 = np.flip(in2) if reverse else in2
    x, w = (in2, in1) if mode == "valid" and in2.size > in1.size else (in1, in2)
    if not _filter.is_worthwhile(prod(map(len, kept)) * (8 + 0.5 * w.size + min(w.size, x.size))):
        return None
    return _summed(x, w, kept, _PADDING_MODES[boundary], fill, _MOST_2D_TAPS)


def _kept_part(in1: Array, in2: Array, mode: Any, late: bool = False) -> list[range] | None:
    """The part of the full convolution that `mode` keeps. `late` shifts "same" for even kernels."""
    if not _are_comparable(in1, in2, mode):
        return None
    pairs = list(zip(in1.shape, in2.shape, strict=True))
    if mode == "full":
        return [range(size + taps - 1) for size, taps in pairs]
    if mode == "same":
        return [range((taps - 1 + late) // 2, (taps - 1 + late) // 2 + size) for size, taps in pairs]
    if tuple(map(max, pairs)) in (in1.shape, in2.shape):
        return [range(min(pair) - 1, max(pair)) for pair in pairs]
    return None


def _summed(x: Array, w: Array, kept: list[range], mode: str, fill: Any, most_taps: int) -> Array | None:
    """A part of the full convolution, in the common type of the arrays; None if that is SciPy's to make.

    Sums of over `most_taps` terms are made in float64.
    """
    if not (_filter.is_real(x.dtype) and _filter.is_real(w.dtype) and _filter.fits(w.shape) and w.size > 1):
        return None
    # Whether padding meets a weight that is not finite, and gives NaN, differs between SciPy's methods.
    if not isfinite(_filter.magnitude(w)):
        return None
    x, pads = _filter.cut_to(x, w.shape, kept)
    dtype, border = np.result_type(x.dtype, w.dtype), Border(pads, mode, float(fill))
    if dtype.kind == "f":
        return _filter.correlated(
            x, np.flip(w).astype(FLOAT64 if w.size > most_taps else dtype), border, dtype
        )
    if not (border.fill.is_integer() and np.iinfo(dtype).min <= int(fill) <= np.iinfo(dtype).max):
        return None
    w = np.flip(w).astype(FLOAT64)
    bound = max(_filter.magnitude(x), abs(border.fill)) * float(np.abs(w).sum())
    if bound >= EXACT:
        return None
    whole = np.dtype(np.int32 if bound < 2**31 and dtype.itemsize < 8 else np.int64)
    return _filter.correlated(x, w, border, whole).astype(
        dtype, copy=False
    )  # the cast wraps, as SciPy's sums do
