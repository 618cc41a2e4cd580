"""Flat grey morphology of `scipy.ndimage`. A `structure` is left to SciPy."""

from typing import Any

import numpy as np
import scipy.ndimage
from numpy.typing import ArrayLike

from fastconv._core.dtypes import Array
from fastconv.interop._scipy.handover import drop_in, require
from fastconv.interop._scipy.order import MAXIMUM, MINIMUM, extreme, window_image


def _in_turn(
    ranks: tuple[int, ...], input: Any, size: Any, footprint: Any, structure: Any, output: Any, *options: Any
) -> Array:
    """Erosions and dilations. `options` are the mode, the fill value, the origin and the axes."""
    require(structure is None)
    mode, cval, origin, axes = options
    for done, rank in enumerate(ranks, 1):
        target = output if done == len(ranks) else None
        input = extreme(input, size, footprint, target, mode, cval, origin, axes, rank, flips=rank == MAXIMUM)
    result: Array = input
    return result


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
    return _in_turn((MINIMUM,), input, size, footprint, structure, output, mode, cval, origin, axes)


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
    return _in_turn((MAXIMUM,), input, size, footprint, structure, output, mode, cval, origin, axes)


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
    return _in_turn((MINIMUM, MAXIMUM), input, size, footprint, structure, output, mode, cval, origin, axes)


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
    return _in_turn((MAXIMUM, MINIMUM), input, size, footprint, structure, output, mode, cval, origin, axes)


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
    require(x.dtype.kind != "b" and (output is None or type(output) is np.ndarray))
    dilated = _in_turn((MAXIMUM,), x, size, footprint, structure, None, mode, cval, origin, axes)
    eroded = _in_turn((MINIMUM,), x, size, footprint, structure, output, mode, cval, origin, axes)
    return _difference(dilated, eroded, eroded)
