"""Correlations and box means of `scipy.ndimage`, with its bits."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.ndimage
from numpy.typing import ArrayLike

from fastconv._api import filters
from fastconv._core.dtypes import Array, DType
from fastconv._heuristics.filters.problem import Pass
from fastconv.interop._scipy.handover import as_array, axis_of, drop_in, is_whole, require
from fastconv.interop._scipy.images import (
    CELL_NANOSECONDS,
    PASS_NANOSECONDS,
    axes_of,
    destination,
    fill_of,
    footprint_of,
    image,
    per_axis,
    reach_of,
)
from fastconv.interop._scipy.slabs import in_slabs, is_in_place, is_transposed, needs_slabs

#: The passes of a separable correlation, and the weights of each.
Term = tuple[Sequence[Pass], Sequence[Array]]

#: SciPy skips the cells under weights that are no larger, and takes weights that differ by no more as equal.
_EPSILON = sys.float_info.epsilon
#: Up to this many whole numbers are quicker to add afresh than in a running sum.
_FEW_TAPS = 17
#: A running sum along a longer line would need too much scratch.
_LONGEST_RUN = 1 << 16
#: Running sums along fewer lines would leave most lanes empty.
_LEAST_LINES = 4
#: What SciPy takes at the least for each element of a lone pass, besides its taps.
_LINE_NANOSECONDS = PASS_NANOSECONDS / 2


def form_of(w: Array) -> str:
    """The order in which SciPy adds the terms of a 1-D correlation."""
    if len(w) % 2 == 0:
        return "last_first"
    values = w.tolist()
    pairs = list(zip(values[: len(w) // 2], reversed(values), strict=False))
    if not any(abs(a - b) > _EPSILON for a, b in pairs):
        return "even"
    return "last_first" if any(abs(a + b) > _EPSILON for a, b in pairs) else "odd"


def summed(
    x: Array, terms: Sequence[Term], cval: Any, out: Array | None, dtype: DType, is_norm: bool = False
) -> Array:
    """The sum of separable correlations, or the root of the sum of their squares."""
    kind, fill, passes = "separable_sums", fill_of(cval), [term[0] for term in terms]

    def run(x: Array, out: Array | None) -> Array:
        arguments = kind, x, is_transposed(x), fill, terms, 0, is_norm
        result: Array = filters.separable.run(arguments, out, {"dtype": dtype})
        return result

    return in_slabs(run, x, out, dtype, passes) if needs_slabs(x, out, kind, passes) else run(x, out)


def _weights(given: Any) -> Array:
    w = as_array(given)
    require(w.dtype.kind in "biuf")
    return w


def _along(
    input: Any, weights: Any, axis: Any, output: Any, mode: Any, cval: Any, origin: Any, flips: bool
) -> Array:
    w = _weights(weights)
    x = image(input, _LINE_NANOSECONDS + CELL_NANOSECONDS / 4 * w.size)
    require(w.ndim == 1)
    w = np.ascontiguousarray(w[::-1] if flips else w, np.float64)
    own = Pass(axis_of(axis, x.ndim), reach_of(len(w), origin, mode, flips), form_of(w))
    require(w.flags.aligned)
    return summed(x, [([own], [w])], cval, *destination(x, output))


def _across(
    input: Any, weights: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any, flips: bool
) -> Array:
    w = _weights(weights)
    x = image(input, 2 + CELL_NANOSECONDS * w.size)
    out, dtype = destination(x, output)
    w = np.asarray(w, np.float64)
    mask = np.abs(w) > _EPSILON
    footprint = footprint_of(mask, x.ndim, axes_of(axes, x.ndim), origin, mode, flips)
    kept = w[mask][::-1].copy() if flips else w[mask]

    def run(x: Array, out: Array | None) -> Array:
        arguments = "window_sums", x, is_transposed(x), fill_of(cval), footprint, kept, 0
        result: Array = filters.window.run(arguments, out, {"dtype": dtype})
        return result

    return in_slabs(run, x, out, dtype, [footprint.passes]) if needs_slabs(x, out) else run(x, out)


def _means(
    x: Array, sizes: Any, axes: Sequence[int], output: Any, mode: Any, cval: Any, origin: Any
) -> Array:
    require(x.ndim > 1 or x.dtype.kind != "f" or _LEAST_LINES <= 1)  # at once, for a lone line
    out, dtype = destination(x, output)
    columns = [per_axis(value, len(axes)) for value in (sizes, origin, mode)]
    require(all(map(is_whole, columns[0])))
    passes = [Pass(axis, reach_of(*own)) for axis, *own in zip(axes, *columns, strict=True) if own[0] > 1]
    require(passes)
    fill = fill_of(cval)
    is_whole_numbers = all(each.kind in "biu" and each.itemsize <= 4 for each in (x.dtype, dtype))
    if is_whole_numbers and fill.is_integer() and abs(fill) <= 2**32 and max(columns[0]) <= _FEW_TAPS:
        # Their sums are exact in any order.
        passes = [
            Pass(axis, reach, "even" if reach.taps % 2 else "last_first", reach.taps)
            for axis, reach, *_ in passes
        ]
        return summed(x, [(passes, [np.ones(_FEW_TAPS)] * len(passes))], fill, out, dtype)
    longest = max(x.shape[each.axis] for each in passes)
    require(x.size >= longest * (_LEAST_LINES if longest <= _LONGEST_RUN else 32))
    arguments = "running_means", None if is_in_place(x, out) else x, False, fill, [(passes, ())], 0, False
    result: Array = filters.separable.run(arguments, out, {"dtype": dtype})
    return result


@drop_in(scipy.ndimage)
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
    return _across(input, weights, output, mode, cval, origin, axes, flips=False)


@drop_in(scipy.ndimage)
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
    return _across(input, weights, output, mode, cval, origin, axes, flips=True)


@drop_in(scipy.ndimage)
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
    return _along(input, weights, axis, output, mode, cval, origin, flips=False)


@drop_in(scipy.ndimage)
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
    return _along(input, weights, axis, output, mode, cval, origin, flips=True)


@drop_in(scipy.ndimage, PASS_NANOSECONDS)
def uniform_filter(
    input: ArrayLike,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The mean of a box of `size` around each element. See `scipy.ndimage.uniform_filter`.

    Examples
    --------
    >>> from fastconv import ndimage
    >>> ndimage.uniform_filter([0.0, 3, 6, 3], 3)
    array([1., 3., 4., 4.])
    """
    x = image(input, PASS_NANOSECONDS)
    return _means(x, size, axes_of(axes, x.ndim), output, mode, cval, origin)


@drop_in(scipy.ndimage, _LINE_NANOSECONDS)
def uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """The same along one axis. See `scipy.ndimage.uniform_filter1d`."""
    x = image(input, _LINE_NANOSECONDS)
    return _means(x, [size], [axis_of(axis, x.ndim)], output, [mode], cval, [origin])
