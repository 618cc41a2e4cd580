"""Maximum, minimum and rank filters of `scipy.ndimage`, in the input's own type."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import scipy.ndimage
from numpy.typing import ArrayLike

from fastconv._api import filters
from fastconv._core.dtypes import Array, DType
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
from fastconv.interop._scipy.slabs import in_slabs, is_transposed, needs_slabs, overlap

#: A box is the passes along its axes.
Window = Footprint | list[Pass]

#: The ranks of the extremes.
MINIMUM, MAXIMUM = 0, -1
_MOST_CELLS = 1 << 22
_RANK_NANOSECONDS = 10 * PASS_NANOSECONDS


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


def passes_of(window: Window) -> list[Pass]:
    return window.passes if isinstance(window, Footprint) else window


def own_destination(x: Array, output: Any) -> tuple[Array | None, DType]:
    out, dtype = destination(x, output)
    require(dtype == x.dtype.newbyteorder("="))
    return out, dtype


def selected(x: Array, window: Window, rank: int, output: Any, cval: Any) -> Array:
    """The kernels raise a doubt at values that SciPy orders in its own way. It must then find x intact."""
    out, dtype = own_destination(x, output)
    passes, is_box, is_extreme = passes_of(window), isinstance(window, list), rank in (MINIMUM, MAXIMUM)
    reaches = window.reaches if isinstance(window, Footprint) else [each.reach for each in window]
    fill, options = _fill(x, cval, reaches, not is_extreme), {"dtype": dtype}
    kind = "box_extrema" if is_box else "window_extrema" if is_extreme else "window_ranks"

    def run(x: Array, out: Array | None) -> Array:
        doubt, target = np.zeros((), np.int32), None if overlap(x, out) else out
        own = ([(window, [doubt])], rank, False) if is_box else (window, doubt, rank)
        compiled = filters.separable if is_box else filters.window
        result: Array = compiled.run((kind, x, is_transposed(x), fill, *own), target, options)
        require(not doubt)
        if out is None or target is out:
            return result
        out[...] = result
        return out

    if needs_slabs(x, out, kind, [passes] if is_box else ()):
        return in_slabs(run, x, out, dtype, [passes], may_decline=True)
    return run(x, out)


def _box(size: Any, axes: Sequence[int], mode: Any, origin: Any, flips: bool = False) -> list[Pass]:
    columns = [per_axis(value, len(axes)) for value in (size, origin, mode)]
    require(all(map(is_whole, columns[0])))
    passes = [
        Pass(axis, reach_of(taps, shift, own, flips))
        for axis, taps, shift, own in zip(axes, *columns, strict=True)
        if taps > 1
    ]
    require(passes)
    return passes


def window_image(input: Any, size: Any, footprint: Any) -> Array:
    """The input of a maximum or minimum, which has exactly one of `size` and `footprint`."""
    x = image(input, PASS_NANOSECONDS + CELL_NANOSECONDS * getattr(footprint, "size", 0))
    require((size is None) != (footprint is None))
    return x


def window_of(
    x: Array, size: Any, footprint: Any, mode: Any, origin: Any, axes: Any, flips: bool = False
) -> Window:
    """That of a maximum or minimum."""
    axes = axes_of(axes, x.ndim)
    if footprint is not None:
        mask = as_array(footprint).astype(bool, copy=False)
        if not mask.all():
            require(not flips or list(axes) == sorted(axes))
            return footprint_of(mask, x.ndim, axes, origin, mode, flips)
        require(mask.size)
        size = mask.shape
    return _box(size, axes, mode, origin, flips)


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
    x = image(input, _RANK_NANOSECONDS)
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
        return selected(
            x, window_of(x, None, mask, mode, origin, axes), MAXIMUM if place else MINIMUM, output, cval
        )
    require(x.itemsize == 1 or cells <= MOST_WIRES)
    return selected(x, footprint_of(mask, x.ndim, axes, origin, mode), place, output, cval)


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
    x = window_image(input, size, footprint)
    return selected(x, window_of(x, size, footprint, mode, origin, axes), MAXIMUM, output, cval)


@drop_in(scipy.ndimage, PASS_NANOSECONDS)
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
    return selected(x, _box([size], [axis_of(axis, x.ndim)], [mode], [origin]), MAXIMUM, output, cval)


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
    x = window_image(input, size, footprint)
    return selected(x, window_of(x, size, footprint, mode, origin, axes), MINIMUM, output, cval)


@drop_in(scipy.ndimage, PASS_NANOSECONDS)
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
    return selected(x, _box([size], [axis_of(axis, x.ndim)], [mode], [origin]), MINIMUM, output, cval)


@drop_in(scipy.ndimage, _RANK_NANOSECONDS)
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


@drop_in(scipy.ndimage, _RANK_NANOSECONDS)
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


@drop_in(scipy.ndimage, _RANK_NANOSECONDS)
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
