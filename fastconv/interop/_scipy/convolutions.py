"""The convolutions of `scipy.signal`, with its signatures, conventions and results."""

from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import scipy.signal
from numpy.typing import ArrayLike

import fastconv as fc
from fastconv._core.dtypes import FLOAT64, Array
from fastconv.interop._scipy import whole_fft
from fastconv.interop._scipy.correlation import EXACT, magnitude
from fastconv.interop._scipy.direct import beats_plain_sums, can_sum, direct
from fastconv.interop._scipy.handover import (
    ORIGINALS,
    Declined,
    as_array,
    axis_of,
    drop_in,
    is_number,
    is_real_or_complex,
    is_worthwhile,
    require,
)
from fastconv.interop._scipy.overlap_save import has_few_blocks, overlap_save
from fastconv.interop._scipy.transformed import transformed

_BOUNDARIES = {
    "fill": "constant",
    "pad": "constant",
    "wrap": "wrap",
    "circular": "wrap",
    "symm": "reflect",
    "symmetric": "reflect",
}
#: With more real products for each output, a transform is quicker: of blocks, or of the whole.
_FEW_PRODUCTS, _MOST_PRODUCTS = 128, 256
#: In fewer elements, threads gain nothing on transforms.
_LEAST_TRANSFORMED = 1 << 16
#: The least that SciPy's transforms take for each element.
_FFT_NANOSECONDS = 3


@drop_in(scipy.signal)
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
    return _of_any_rank(as_array(in1), as_array(in2), mode, method, reverse=False)


@drop_in(scipy.signal)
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
    return _of_any_rank(as_array(in1), as_array(in2), mode, method, reverse=True)


@drop_in(scipy.signal)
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
    return _of_matrices(as_array(in1), as_array(in2), mode, boundary, fillvalue, reverse=False)


@drop_in(scipy.signal)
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
    return _of_matrices(as_array(in1), as_array(in2), mode, boundary, fillvalue, reverse=True)


@drop_in(scipy.signal, _FFT_NANOSECONDS, arrays=2)
def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Any = None) -> Array:
    """Convolve two arrays along `axes`, by whichever method is quickest. See `scipy.signal.fftconvolve`.

    Examples
    --------
    >>> from fastconv import signal
    >>> signal.fftconvolve([1, 2, 3], [1, 10]).round()
    array([ 1., 12., 23., 30.])
    """
    return _in_floats(as_array(in1), as_array(in2), mode, axes)


@drop_in(scipy.signal, _FFT_NANOSECONDS, arrays=2)
def oaconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Any = None) -> Array:
    """The same as `fftconvolve`. See `scipy.signal.oaconvolve`."""
    return _in_floats(as_array(in1), as_array(in2), mode, axes, is_overlap_add=True)


def _in_floats(in1: Array, in2: Array, mode: Any, axes: Any, is_overlap_add: bool = False) -> Array:
    smaller, larger = sorted((in1.size, in2.size))
    if (
        not is_worthwhile(_FFT_NANOSECONDS * larger)
        or _MOST_PRODUCTS < smaller <= larger < _LEAST_TRANSFORMED
    ):
        raise Declined
    kept, types = _kept_part(in1, in2, mode), (in1.dtype, in2.dtype)
    require(all(map(is_real_or_complex, types)))
    shared = {axis for axis, pair in enumerate(zip(in1.shape, in2.shape, strict=False)) if min(pair) > 1}
    listed = sorted(shared)
    if axes is not None:
        listed = [axis_of(axis, in1.ndim) for axis in (axes if isinstance(axes, tuple | list) else [axes])]
        require(len(set(listed)) == len(listed) and shared <= set(listed))
    if kept is None or not shared:
        raise Declined
    x, w = (in1, in2) if in1.size >= in2.size else (in2, in1)
    dtype = np.result_type(*(each if each.kind in "fc" else FLOAT64 for each in types))
    products = w.size * (1 + (dtype.kind == "c")) * (1 + (w.dtype.kind == "c"))
    most = _FEW_PRODUCTS if is_overlap_add and len(shared) == 1 else _MOST_PRODUCTS
    if products * prod(map(len, kept)) <= most * x.size and can_sum(w):
        return direct(x, w, kept, dtype)
    require(x.size >= _LEAST_TRANSFORMED)
    if mode == "valid" and x is in2:
        in1, in2 = in2, in1  # as SciPy does, and the order of a product's factors shows in its bits
    singles = sum(each.char in "fF" for each in types)
    is_vector, listed = x.ndim == 1 and singles != 1, [axis for axis in listed if axis in shared]
    if is_overlap_add:
        if is_vector and (length := whole_fft.overlap_add_length(len(w))) < len(x):
            return whole_fft.overlap_add(in1, in2, kept[0], length)
    elif dtype.kind == "f" and singles != 1 and len(listed) > 1 and listed == sorted(listed):
        return whole_fft.fft_of_images(in1, in2, kept, listed, dtype)
    if singles and not has_few_blocks(x, w, kept):
        return overlap_save(x, w, kept, dtype)
    if is_vector:
        return whole_fft.fft_of_vectors(in1, in2, kept[0])
    return whole_fft.on_threads(
        ORIGINALS[oaconvolve if is_overlap_add else fftconvolve], in1, in2, mode, axes
    )


def _of_any_rank(in1: Array, in2: Array, mode: Any, method: Any, reverse: bool) -> Array:
    """The convolution of `in1` with `in2`, or their correlation."""
    if not is_worthwhile(in1.size * in2.size * (1 if in1.ndim == 1 else 20)):
        raise Declined
    require(_are_comparable(in1, in2, mode) and isinstance(method, str) and method in ("auto", "direct"))
    may_transform = (
        method == "auto"
        and str(scipy.signal.choose_conv_method(in1, in2, mode)) == "fft"
        and fc.get_config()["method"] == "auto"
    )
    kept = _kept_part(in1, in2, mode) if may_transform or _takes_scipy_long(in1, in2) else None
    if kept and (may_transform or _beats_direct_sums(in1, in2, prod(map(len, kept)))):
        other = np.flip(in2.conj() if in2.dtype.kind == "c" else in2) if reverse else in2
        x, w = (in1, other) if in1.size >= in2.size else (other, in1)
        with suppress(Declined):
            if may_transform:
                return transformed(x, w, kept, np.result_type(x.dtype, w.dtype))
            return _summed(x, w, kept)
    # SciPy's FFT would spread each error, and each NaN, over the whole result.
    result: Array = ORIGINALS[correlate if reverse else convolve](in1, in2, mode, "direct")
    return result


def _are_comparable(in1: Array, in2: Array, mode: Any) -> bool:
    is_mode = isinstance(mode, str) and mode in ("full", "same", "valid")
    return is_mode and in1.ndim == in2.ndim and in1.size > 0 and in2.size > 0


def _takes_scipy_long(in1: Array, in2: Array) -> bool:
    """By a low estimate of its direct sums."""
    larger, taps = max(in1.size, in2.size), min(in1.size, in2.size)
    return is_worthwhile(larger * (0.15 + 0.05 * min(taps, 100) if in1.ndim == 1 else 5 + 2 * taps))


def _beats_direct_sums(in1: Array, in2: Array, outputs: int) -> bool:
    """A vector nearly as long as the input leaves nothing to gain over dot products."""
    return outputs >= 64 and (in1.ndim > 1 or outputs <= 1.25 * max(in1.size, in2.size))


def _of_matrices(in1: Array, in2: Array, mode: Any, boundary: Any, fill: Any, reverse: bool) -> Array:
    if in1.ndim != 2 or not is_worthwhile(in1.size * (4 + 0.75 * in2.size)):
        raise Declined
    kept = _kept_part(in1, in2, mode, late=reverse)
    if kept is None or not (isinstance(boundary, str) and boundary in _BOUNDARIES and is_number(fill)):
        raise Declined
    in2 = np.flip(in2.conj() if in2.dtype.kind == "c" else in2) if reverse else in2
    is_swapped = mode == "valid" and in2.size > in1.size
    require(
        not (is_swapped and reverse and "c" in (in1.dtype.kind, in2.dtype.kind))
    )  # SciPy conjugates in1 then
    x, w = (in2, in1) if is_swapped else (in1, in2)
    require(is_worthwhile(prod(map(len, kept)) * (8 + 0.5 * w.size + min(w.size, x.size)) / 2))
    return _summed(x, w, kept, _BOUNDARIES[boundary], fill)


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


def _summed(x: Array, w: Array, kept: list[range], mode: str = "constant", fill: Any = 0) -> Array:
    """A part of the full convolution, in the common type of the arrays."""
    require(all(is_real_or_complex(each.dtype) for each in (x, w)) and can_sum(w))
    dtype, fill = np.result_type(x.dtype, w.dtype), float(fill)
    if dtype.kind == "c":
        require(beats_plain_sums(w, w.size, dtype))
        # SciPy gives a real weight an imaginary 0, which makes a NaN of an infinity.
        require((fill == 0 or mode != "constant") and (w.dtype.kind == "c" or np.isfinite(x).all()))
    if dtype.kind in "fc":
        return direct(x, w, kept, dtype, mode, fill)
    require(fill.is_integer() and np.iinfo(dtype).min <= int(fill) <= np.iinfo(dtype).max)
    bound = max(magnitude(x), abs(fill)) * float(np.abs(w, dtype=FLOAT64).sum())
    require(bound < EXACT)
    whole = dtype if bound < 2**31 or dtype.itemsize == 8 else np.dtype(np.int64)
    return direct(x, w, kept, whole, mode, fill).astype(
        dtype, copy=False
    )  # the casts wrap, as SciPy's sums do
