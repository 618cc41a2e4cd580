"""Filters of `scipy.ndimage`, with its signatures, conventions and results.

A call that no kernel takes, that is too small to gain, or that is wrong goes to SciPy, whose errors these
functions therefore raise. They sum directly, in float64, and keep denormal numbers.
"""

import threading
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.ndimage
from numpy.typing import ArrayLike

from fastconv.interop import _filter
from fastconv.interop._filter import FLOAT64, Array, Border, DType
from fastconv.interop._truncation import EPSILON, sums_are_exact, truncated

__all__ = ["convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter"]

_scipy: Any = scipy.ndimage
_PADDING_MODES = {
    "constant": "zeros",
    "nearest": "replicate",
    "mirror": "reflect",
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "wrap": "circular",
}
#: Making an integer result takes a few passes, which fewer taps than these would not repay.
_LEAST_INTEGER_TAPS = 3
_LEAST_INEXACT_TAPS = 7
#: Of a Gaussian. Finding its weights takes time as the square of this.
_MOST_REACH = 4096
_KEPT_SCRATCH_BYTES = 32 << 20
_local = threading.local()


def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """Correlate an array with a kernel of as many axes, or of `axes`. See `scipy.ndimage.correlate`.

    Parameters
    ----------
    input, weights : array_like
        The array and the kernel.
    output : ndarray or dtype, optional
        Where the result goes, or its type. The default is the type of `input`.
    mode : {"reflect", "constant", "nearest", "mirror", "wrap"}
        What lies beyond the edges.
    cval : scalar
        What ``"constant"`` puts there.
    origin : int or one per axis
        Shifts the kernel from its centred place.
    axes : tuple of int, optional
        The axes to filter. The default is all.

    Returns
    -------
    ndarray
        Of the shape of `input`.

    Examples
    --------
    >>> from fastconv import ndimage
    >>> ndimage.correlate([[1, 2, 3], [4, 5, 6]], [[1, 10]], mode="constant")
    array([[10, 21, 32],
           [40, 54, 65]])
    """
    return _filter_nd(False, np.asarray(input), np.asarray(weights), output, mode, cval, origin, axes)


def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """Convolve an array with a kernel of as many axes, or of `axes`. See `scipy.ndimage.convolve`.

    Parameters
    ----------
    input, weights, output, mode, cval, origin, axes
        As for `correlate`.

    Examples
    --------
    >>> from fastconv import ndimage
    >>> ndimage.convolve([1, 2, 3], [1, 10], mode="constant")
    array([12, 23, 30])
    """
    return _filter_nd(True, np.asarray(input), np.asarray(weights), output, mode, cval, origin, axes)


def correlate1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """Correlate an array with a vector along one axis. See `scipy.ndimage.correlate1d`.

    Parameters
    ----------
    input, weights, output, mode, cval, origin
        As for `correlate`.
    axis : int
        The axis to filter.

    Examples
    --------
    >>> from fastconv import ndimage
    >>> ndimage.correlate1d([[1, 2, 3]], [1, 10], mode="nearest")
    array([[11, 21, 32]])
    """
    return _filter_1d(False, np.asarray(input), np.asarray(weights), axis, output, mode, cval, origin)


def convolve1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """Convolve an array with a vector along one axis. See `scipy.ndimage.convolve1d`.

    Parameters
    ----------
    input, weights, axis, output, mode, cval, origin
        As for `correlate1d`.

    Examples
    --------
    >>> from fastconv import ndimage
    >>> ndimage.convolve1d([[1, 2, 3]], [1, 10], mode="nearest")
    array([[12, 23, 33]])
    """
    return _filter_1d(True, np.asarray(input), np.asarray(weights), axis, output, mode, cval, origin)


def gaussian_filter(
    input: ArrayLike,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Array:
    """Filter with a Gaussian or its derivatives, one axis after another. See `scipy.ndimage.gaussian_filter`.

    Parameters
    ----------
    input, output, mode, cval, axes
        As for `correlate`. `mode` may be one per axis.
    sigma : float or one per axis
        The standard deviation.
    order : int or one per axis
        The derivative; 0 for the Gaussian itself.
    truncate : float
        The kernel's radius, in standard deviations.
    radius : int or one per axis, optional
        The kernel's radius in cells, in place of `truncate`.

    Examples
    --------
    >>> from fastconv import ndimage
    >>> ndimage.gaussian_filter([0.0, 0, 100, 0, 0], sigma=1, mode="constant").round(1)
    array([ 5.4, 24.2, 39.9, 24.2,  5.4])
    """
    x = np.asarray(input)
    dtype = _result_type(x, output) if _filter.is_worthwhile(4 * x.size) else None
    passes = None if dtype is None else _gaussian_passes(x.ndim, sigma, order, mode, truncate, radius, axes)
    if not passes:
        options = {"radius": radius, "axes": axes}
        result: Array = _scipy.gaussian_filter(x, sigma, order, output, mode, cval, truncate, **options)
        return result
    result = np.asarray(output) if isinstance(output, np.ndarray) else np.empty(x.shape, dtype)
    targets = (result, _scratch_like(result) if len(passes) > 1 else result)
    for done, (axis, w, axis_mode) in enumerate(passes, 1):
        x = _filter_1d(False, x, w, axis, targets[(len(passes) - done) % 2], axis_mode, cval, 0)
    return result


def _scratch_like(array: Array) -> Array:
    """This thread's own. Fresh memory would take as long to fault in as to filter."""
    memory = getattr(_local, "scratch", None)
    if memory is None or memory.size < array.nbytes + 64:
        memory = np.empty(array.nbytes + 64, np.uint8)
        if array.nbytes <= _KEPT_SCRATCH_BYTES:
            _local.scratch = memory
    return np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64)


def _filter_nd(
    flip: bool, x: Array, w: Array, output: Any, mode: Any, cval: Any, origin: Any, axes: Any
) -> Array:
    result = None
    if _filter.is_worthwhile(x.size * (3 + 0.5 * w.size)):
        result = _filtered(flip, False, x, w, axes, output, mode, cval, origin)
    if result is None:
        options = {} if axes is None else {"axes": axes}  # older releases of SciPy lack it
        result = (_scipy.convolve if flip else _scipy.correlate)(x, w, output, mode, cval, origin, **options)
    return result


def _filter_1d(
    flip: bool, x: Array, w: Array, axis: Any, output: Any, mode: Any, cval: Any, origin: Any
) -> Array:
    result = None
    if _filter.is_worthwhile(x.size * (2 + 0.25 * w.size)) and _is_whole(axis) and _is_whole(origin):
        result = _filtered(flip, True, x, w, axis, output, mode, cval, origin)
    if result is None:
        result = (_scipy.convolve1d if flip else _scipy.correlate1d)(x, w, axis, output, mode, cval, origin)
    return result


def _filtered(
    flip: bool, is_1d: bool, x: Array, w: Array, axes: Any, output: Any, mode: Any, cval: Any, origin: Any
) -> Array | None:
    """The result, or None, with nothing written, if the call is SciPy's."""
    dtype, axes = _result_type(x, output), _checked_axes(axes, x.ndim)
    if dtype is None or axes is None or w.ndim != len(axes) or w.dtype.kind not in "biuf" or w.size < 2:
        return None
    placed = _placed(flip, w, x.ndim, axes, _per_axis(origin, len(axes)))
    if placed is None or not (_is_mode(mode) and _filter.is_number(cval)):
        return None
    w, pads = placed
    border = Border(pads, _PADDING_MODES[mode], float(cval) if mode == "constant" else 0.0)
    sizes = np.abs(w)
    largest, smallest = sizes.max(), sizes.min()
    if not largest < 1e300:
        return None
    if smallest <= EPSILON and not is_1d:
        # SciPy never reads the cells under such weights, which shows where those are not finite.
        w = np.where(sizes > EPSILON, w, 0)
        if not np.isfinite(border.fill) or (x.dtype.kind == "f" and not np.isfinite(_filter.magnitude(x))):
            return None
    out = output if isinstance(output, np.ndarray) else None
    if dtype.kind == "f":
        limits = _limits(x, w, border, is_1d) if dtype.itemsize == 8 and w.min() >= 0 else None
        result = _filter.correlated(x, w, border, dtype, out=None if out is None else np.asarray(out))
        return result if limits is None else result.clip(*limits, out=result)
    if not _repays_integers(x, w, border) or (whole := truncated(x, w, border, dtype, is_1d)) is None:
        return None
    if out is None:
        return whole
    out[...] = whole
    return np.asarray(out)


def _limits(x: Array, w: Array, border: Border, is_1d: bool) -> Array:
    """The least and the most that SciPy can give, if no weight is negative: its sums over flat images.

    Sums in another order may pass them by a last bit, which takes an image of ones out of its range.
    """
    ends = np.array([np.fmin.reduce(x, None), np.fmax.reduce(x, None)], FLOAT64)
    if border.mode == "zeros":
        ends[:] = np.fmin(ends[0], border.fill), np.fmax(ends[1], border.fill)
    if is_1d:
        sums = _scipy.correlate1d(ends[:, None], w.ravel(), mode="nearest")
    else:
        sums = _scipy.correlate(ends[:, None], w.reshape(1, -1), mode="nearest")
    return np.where(np.isfinite(sums[:, 0]), sums[:, 0], [-np.inf, np.inf])


def _repays_integers(x: Array, w: Array, border: Border) -> bool:
    least = _LEAST_INTEGER_TAPS if sums_are_exact(x, w, border) else _LEAST_INEXACT_TAPS
    return w.size >= least and _filter.is_worthwhile(0.2 * x.size * w.size)


def _placed(
    flip: bool, w: Array, ndim: int, axes: list[int], origins: list[Any]
) -> tuple[Array, list[tuple[int, int]]] | None:
    """The kernel to correlate with, given all `ndim` axes, and the padding that keeps the input's shape."""
    if len(origins) != len(axes) or not all(map(_is_whole, origins)):
        return None
    # As in SciPy, the kernel's axes follow the input's order; so do the origins, if all axes are filtered.
    taps_of = dict(zip(sorted(axes), w.shape, strict=True))
    origin_of = dict(zip(axes if len(axes) < ndim else range(ndim), origins, strict=True))
    kernel, pads = tuple(taps_of.get(axis, 1) for axis in range(ndim)), []
    for axis, taps in enumerate(kernel):
        before = taps // 2 + int(origin_of.get(axis, 0))
        if not 0 <= before < taps:
            return None
        pads.append((taps - 1 - before, before) if flip else (before, taps - 1 - before))
    w = w.astype(np.float64).ravel()
    return ((w[::-1] if flip else w).reshape(kernel), pads) if _filter.fits(kernel) else None


def _result_type(x: Array, output: Any) -> DType | None:
    if isinstance(output, np.ndarray):
        is_usable = output.shape == x.shape and output.flags.writeable
        dtype = output.dtype if is_usable else None
    elif isinstance(output, type | np.dtype | str):
        dtype = np.dtype(output)
    else:
        dtype = x.dtype.newbyteorder("=") if output is None and _filter.is_real(x.dtype) else None
    is_readable = x.size and (_filter.is_real(x.dtype) or x.dtype.kind == "b")
    return dtype if dtype is not None and _filter.is_real(dtype) and is_readable else None


def _is_mode(value: Any) -> bool:
    return isinstance(value, str) and value in _PADDING_MODES


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _per_axis(value: Any, count: int) -> list[Any]:
    return list(value) if _is_sequence(value) else [value] * count


def _checked_axes(axes: Any, ndim: int) -> list[int] | None:
    listed = range(ndim) if axes is None else _per_axis(axes, 1)
    found = [int(axis) % ndim for axis in listed if _is_whole(axis) and -ndim <= axis < ndim]
    return found if len(set(found)) == len(listed) else None


def _gaussian_passes(
    ndim: int, sigma: Any, order: Any, mode: Any, truncate: Any, radius: Any, axes: Any
) -> list[tuple[int, Array, str]] | None:
    """The axis, the weights and the mode of each pass; None if the call is SciPy's."""
    axes = _checked_axes(axes, ndim)
    if axes is None or not (_filter.is_number(truncate) and 0 <= truncate < np.inf):
        return None
    columns = [_per_axis(value, len(axes)) for value in (sigma, order, mode, radius)]
    if any(len(column) != len(axes) for column in columns):
        return None
    passes = []
    for axis, spread, derivative, axis_mode, reach in zip(axes, *columns, strict=True):
        if not (_filter.is_number(spread) and spread < np.inf and _is_whole(derivative)):
            return None
        if not _is_mode(axis_mode):
            return None
        if spread > 1e-15:
            reach = int(truncate * float(spread) + 0.5) if reach is None else reach
            if not (_is_whole(reach) and 0 <= reach <= _MOST_REACH):
                return None
            passes.append((axis, _gaussian_weights(spread, derivative, reach), axis_mode))
    return passes


@lru_cache(maxsize=64, typed=True)
def _gaussian_weights(sigma: float, order: int, radius: int) -> Array:
    """SciPy's own, to the bit: its response to an impulse, reversed."""
    impulse = np.zeros(2 * radius + 1)
    impulse[radius] = 1
    response: Array = _scipy.gaussian_filter1d(impulse, sigma, order=order, mode="constant", radius=radius)
    return response[::-1]
