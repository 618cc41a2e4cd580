"""Flat grey morphology of `scipy.ndimage`. A `structure` is left to SciPy."""

from typing import Any

import numpy as np
import scipy.ndimage
from numpy.typing import ArrayLike

from fastconv._core.dtypes import Array
from fastconv.interop._scipy.handover import drop_in, require
from fastconv.interop._scipy.order import (
    MAXIMUM,
    MINIMUM,
    own_destination,
    passes_of,
    selected,
    window_image,
    window_of,
)
from fastconv.interop._scipy.slabs import in_slabs, is_mapped


def _in_turn(
    ranks: tuple[int, ...],
    x: Array,
    size: Any,
    footprint: Any,
    structure: Any,
    output: Any,
    *options: Any,
    is_gradient: bool = False,
) -> Array:
    """Erosions and dilations, or their difference. `options` are `mode`, `cval`, `origin` and `axes`."""
    require(structure is None)
    mode, cval, origin, axes = options
    windows = [window_of(x, size, footprint, mode, origin, axes, flips=rank == MAXIMUM) for rank in ranks]
    if len(ranks) == 1:
        return selected(x, windows[0], ranks[0], output, cval)
    out, dtype = own_destination(x, output)

    def run(x: Array, out: Array | None) -> Array:
        first = selected(x, windows[0], ranks[0], None, cval)
        second = selected(x if is_gradient else first, windows[1], ranks[1], out, cval)
        return _difference(first, second, second) if is_gradient else second

    if not is_mapped(x, out):
        return run(x, out)
    terms = [passes_of(window) for window in windows]
    return in_slabs(run, x, out, dtype, terms if is_gradient else [terms[0] + terms[1]], may_decline=True)


def _difference(larger: Array, smaller: Array, out: Array) -> Array:
    result: Array = (np.not_equal if out.dtype.kind == "b" else np.subtract)(larger, smaller, out)
    return result


@drop_in(scipy.ndimage)
def grey_erosion(
    input: ArrayLike,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The smallest element under the footprint. See `scipy.ndimage.grey_erosion`."""
    x = window_image(input, size, footprint)
    return _in_turn((MINIMUM,), x, size, footprint, structure, output, mode, cval, origin, axes)


@drop_in(scipy.ndimage)
def grey_dilation(
    input: ArrayLike,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The largest element under the mirrored footprint. See `scipy.ndimage.grey_dilation`."""
    x = window_image(input, size, footprint)
    return _in_turn((MAXIMUM,), x, size, footprint, structure, output, mode, cval, origin, axes)


@drop_in(scipy.ndimage)
def grey_opening(
    input: ArrayLike,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """An erosion, and then a dilation. See `scipy.ndimage.grey_opening`.

    Examples
    --------
    >>> from fastconv import ndimage
    >>> ndimage.grey_opening([1, 9, 1, 5, 5, 5], 3)
    array([1, 1, 1, 5, 5, 5])
    """
    x = window_image(input, size, footprint)
    return _in_turn((MINIMUM, MAXIMUM), x, size, footprint, structure, output, mode, cval, origin, axes)


@drop_in(scipy.ndimage)
def grey_closing(
    input: ArrayLike,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """A dilation, and then an erosion. See `scipy.ndimage.grey_closing`."""
    x = window_image(input, size, footprint)
    return _in_turn((MAXIMUM, MINIMUM), x, size, footprint, structure, output, mode, cval, origin, axes)


@drop_in(scipy.ndimage)
def white_tophat(
    input: ArrayLike,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The input less its opening. See `scipy.ndimage.white_tophat`."""
    x = window_image(input, size, footprint)
    opened = _in_turn((MINIMUM, MAXIMUM), x, size, footprint, structure, output, mode, cval, origin, axes)
    return _difference(x, opened, opened)


@drop_in(scipy.ndimage)
def black_tophat(
    input: ArrayLike,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The closing less the input. See `scipy.ndimage.black_tophat`."""
    x = window_image(input, size, footprint)
    closed = _in_turn((MAXIMUM, MINIMUM), x, size, footprint, structure, output, mode, cval, origin, axes)
    return _difference(closed, x, closed)


@drop_in(scipy.ndimage)
def morphological_gradient(
    input: ArrayLike,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The dilation less the erosion. See `scipy.ndimage.morphological_gradient`."""
    x = window_image(input, size, footprint)
    require(x.dtype.kind != "b" and (output is None or isinstance(output, np.ndarray)))
    options = mode, cval, origin, axes
    y = _in_turn((MAXIMUM, MINIMUM), x, size, footprint, structure, output, *options, is_gradient=True)
    return y if output is None else output
