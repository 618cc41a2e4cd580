"""Maximum, minimum and rank filters of `scipy.ndimage`, in the input's own type."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import scipy.ndimage
from numpy.typing import ArrayLike

from fastconv._api import filters
from fastconv._core.dtypes import Array
from fastconv._heuristics.filters.networks import MOST_WIRES
from fastconv._heuristics.filters.problem import Footprint, Pass, Reach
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

#: The ranks of the extremes.
MINIMUM, MAXIMUM = 0, -1
_MOST_CELLS = 1 << 22


def _fill(x: Array, cval: Any, reaches: Sequence[Reach], minds_signs: bool) -> Array:
    """`cval` in the type of x. SciPy's filters differ in how they cast it, so that type must hold it."""
    dtype, value = x.dtype.newbyteorder("="), fill_of(cval)
    if all(reach.mode != "constant" for reach in reaches):
        return np.zeros((), dtype)
    if dtype.kind == "f":
        require(value in (0, np.inf, -np.inf) or 1e-37 < abs(value) <= float(np.finfo(dtype).max))
        require(value or not (minds_signs and np.signbit(value)))
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        require(value.is_integer() and max(low, -(2**53)) <= value <= min(high, 2**53))
    return np.array(value).astype(dtype)


def _selected(x: Array, window: Footprint | list[Pass], rank: int, output: Any, cval: Any) -> Array:
    """The kernels raise a doubt at values that SciPy orders in its own way. It must then find x intact."""
    out, dtype = destination(x, output)
    require(dtype == x.dtype.newbyteorder("="))
    doubt, options = np.zeros((), np.int32), {"dtype": dtype}
    target = None if out is None or np.may_share_memory(x, out) else out
    if isinstance(window, Footprint):
        kind = "window_extrema" if rank in (MINIMUM, MAXIMUM) else "window_ranks"
        fill = _fill(x, cval, window.reaches, kind == "window_ranks")
        result: Array = filters.window.run((kind, x, fill, window, doubt, rank), target, options)
    else:
        fill = _fill(x, cval, [each.reach for each in window], False)
        result = filters.separable.run(
            ("box_extrema", x, fill, [(window, [doubt])], rank, False), target, options
        )
    require(not doubt)
    if out is None or target is out:
        return result
    out[...] = result
    return out


def _box(
    x: Array,
    size: Any,
    axes: Sequence[int],
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    rank: int,
    flips: bool = False,
) -> Array:
    columns = [per_axis(value, len(axes)) for value in (size, origin, mode)]
    require(all(map(is_whole, columns[0])))
    passes = [
        Pass(axis, reach_of(taps, shift, own, flips))
        for axis, taps, shift, own in zip(axes, *columns, strict=True)
        if taps > 1
    ]
    require(passes)
    return _selected(x, passes, rank, output, cval)


def window_image(input: Any, size: Any, footprint: Any) -> Array:
    """The input of a maximum or minimum, which has exactly one of `size` and `footprint`."""
    x = image(input, PASS_NANOSECONDS + CELL_NANOSECONDS * getattr(footprint, "size", 0))
    require((size is None) != (footprint is None))
    return x


def extreme(
    input: Any,
    size: Any,
    footprint: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    rank: int,
    flips: bool = False,
) -> Array:
    x = window_image(input, size, footprint)
    axes = axes_of(axes, x.ndim)
    if footprint is not None:
        mask = as_array(footprint).astype(bool, copy=False)
        if not mask.all():
            require(not flips or list(axes) == sorted(axes))
            return _selected(x, footprint_of(mask, x.ndim, axes, origin, mode, flips), rank, output, cval)
        require(mask.size)
        size = mask.shape
    return _box(x, size, axes, output, mode, cval, origin, rank, flips)


def _ranked(
    input: Any,
    rank: Any,
    size: Any,
    footprint: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
) -> Array:
    """`rank` is a function of the number of cells."""
    x = image(input, 10 * PASS_NANOSECONDS)
    require(x.ndim > 1 and (size is None) != (footprint is None))  # SciPy has a way of its own for vectors
    axes = axes_of(axes, x.ndim)
    if footprint is None:
        shape = per_axis(size, len(axes))
        require(all(is_whole(taps) and taps > 0 for taps in shape) and prod(map(int, shape)) <= _MOST_CELLS)
        footprint = np.ones(shape, bool)
    mask = as_array(footprint).astype(bool, copy=False)
    cells = int(np.count_nonzero(mask))
    place = int(rank(cells))
    require(-cells <= place < cells)
    place %= cells
    if place in (0, cells - 1):
        require(list(axes) == sorted(axes) and isinstance(mode, str))
        return extreme(x, None, mask, output, mode, cval, origin, axes, MAXIMUM if place else MINIMUM)
    require(x.itemsize == 1 or cells <= MOST_WIRES)
    return _selected(x, footprint_of(mask, x.ndim, axes, origin, mode), place, output, cval)


@drop_in(scipy.ndimage)
def maximum_filter(
    input: ArrayLike,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The largest element in each window. See `scipy.ndimage.maximum_filter`.

    Examples
    --------
    >>> from fastconv import ndimage
    >>> ndimage.maximum_filter([1, 4, 2, 1, 5], 3)
    array([4, 4, 4, 5, 5])
    """
    return extreme(input, size, footprint, output, mode, cval, origin, axes, MAXIMUM)


@drop_in(scipy.ndimage)
def maximum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """The same along one axis. See `scipy.ndimage.maximum_filter1d`."""
    x = image(input)
    return _box(x, [size], [axis_of(axis, x.ndim)], output, [mode], cval, [origin], MAXIMUM)


@drop_in(scipy.ndimage)
def minimum_filter(
    input: ArrayLike,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The smallest element in each window. See `scipy.ndimage.minimum_filter`.

    Examples
    --------
    >>> from fastconv import ndimage
    >>> ndimage.minimum_filter([1, 4, 2, 1, 5], 3)
    array([1, 1, 1, 1, 1])
    """
    return extreme(input, size, footprint, output, mode, cval, origin, axes, MINIMUM)


@drop_in(scipy.ndimage)
def minimum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """The same along one axis. See `scipy.ndimage.minimum_filter1d`."""
    x = image(input)
    return _box(x, [size], [axis_of(axis, x.ndim)], output, [mode], cval, [origin], MINIMUM)


@drop_in(scipy.ndimage)
def median_filter(
    input: ArrayLike,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The middle element of each window. See `scipy.ndimage.median_filter`.

    Examples
    --------
    >>> from fastconv import ndimage
    >>> ndimage.median_filter([1, 4, 2, 1, 5], 3)
    array([1, 2, 2, 2, 5])
    """
    return _ranked(input, lambda cells: cells // 2, size, footprint, output, mode, cval, origin, axes)


@drop_in(scipy.ndimage)
def rank_filter(
    input: ArrayLike,
    rank: int,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The element of one rank in each window. See `scipy.ndimage.rank_filter`."""
    require(is_whole(rank))
    return _ranked(input, lambda cells: rank, size, footprint, output, mode, cval, origin, axes)


@drop_in(scipy.ndimage)
def percentile_filter(
    input: ArrayLike,
    percentile: float,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """A percentile of each window. See `scipy.ndimage.percentile_filter`."""
    require(isinstance(percentile, int | float) and 0 <= percentile < 100)
    return _ranked(
        input,
        lambda cells: float(cells) * percentile / 100,
        size,
        footprint,
        output,
        mode,
        cval,
        origin,
        axes,
    )
