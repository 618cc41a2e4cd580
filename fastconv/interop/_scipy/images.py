"""The arguments that the filters of `scipy.ndimage` share. Whatever is unusual or wrong is declined."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core.dtypes import Array, DType
from fastconv._graph.values import TensorSpec
from fastconv._heuristics.filters.layout import has_layout
from fastconv._heuristics.filters.problem import MODES, Footprint, Reach
from fastconv.interop._scipy import handover
from fastconv.interop._scipy.handover import (
    Declined,
    as_array,
    axis_of,
    is_number,
    is_real,
    is_whole,
    require,
)
from fastconv.interop._scipy.slabs import mapping_of

_MODES = {mode: mode for mode in MODES} | {
    "grid-mirror": "reflect",
    "grid-wrap": "wrap",
    "grid-constant": "constant",
}
#: A longer window would make lines of many megabytes.
MOST_TAPS = 1 << 15
#: What SciPy takes at the least for each element: in a pass along one axis, and for each cell of a window.
PASS_NANOSECONDS, CELL_NANOSECONDS = 6.0, 0.7


def image(input: Any, nanoseconds: float = PASS_NANOSECONDS) -> Array:
    """The array, if SciPy would take long enough at so much for each element."""
    x = input if type(input) is np.ndarray else as_array(input)
    if x.size * nanoseconds < handover.LEAST_NANOSECONDS:
        raise Declined
    require(x.size and x.ndim and (is_real(x.dtype) or x.dtype.kind == "b"))
    require(x.ndim <= 4 or x.flags.c_contiguous)  # more axes have to be merged
    return x


def destination(x: Array, output: Any) -> tuple[Array | None, DType]:
    """The array that the result goes to, if one is given, and the result's type."""
    if output is None:
        return None, x.dtype if x.dtype.isnative else x.dtype.newbyteorder("=")
    out = None
    if isinstance(output, np.ndarray):
        out, dtype = np.asarray(output), output.dtype
        require(out.shape == x.shape and out.flags.writeable and out.flags.aligned)
        if path := getattr(
            mapping_of(out), "filename", None
        ):  # two maps of a file may hold the same elements
            require(mapping_of(x) is mapping_of(out) or getattr(mapping_of(x), "filename", None) != path)
        if not out.flags.c_contiguous:
            require(x.ndim <= 4 and not TensorSpec(out.shape, out.strides, dtype).overlaps_itself)
    else:
        require(isinstance(output, type | np.dtype | str))
        dtype = np.dtype(output)
    require(dtype.isnative and (is_real(dtype) or (dtype.kind == "b" and not isinstance(output, str))))
    return out, dtype


def per_axis(value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim == 1):
        require(len(value) == count)
        return list(value)
    return [value] * count


def axes_of(axes: Any, ndim: int) -> Sequence[int]:
    if axes is None:
        return range(ndim)
    found = [axis_of(axis, ndim) for axis in (axes if isinstance(axes, tuple | list | range) else [axes])]
    require(found and len(set(found)) == len(found))
    return found


def reach_of(taps: Any, origin: Any, mode: Any, flips: bool = False) -> Reach:
    """`flips` mirrors the window, as a convolution and a dilation do."""
    require(is_whole(taps) and is_whole(origin) and isinstance(mode, str) and mode in _MODES)
    taps, before = int(taps), int(taps) // 2 + int(origin)
    require(0 <= before < taps <= MOST_TAPS)
    return Reach(taps, taps - 1 - before if flips else before, _MODES[mode])


def fill_of(cval: Any) -> float:
    require(is_number(cval))
    return float(cval)


def footprint_of(
    mask: Array, ndim: int, axes: Sequence[int], origin: Any, mode: Any, flips: bool = False
) -> Footprint:
    """As in SciPy, the mask's axes follow the array's order; so do the origins, if all axes are filtered."""
    require(mask.ndim == len(axes) and mask.any())
    taps = dict(zip(sorted(axes), mask.shape, strict=True))
    origins = dict(zip(axes if len(axes) < ndim else range(ndim), per_axis(origin, len(axes)), strict=True))
    reaches = tuple(reach_of(taps.get(i, 1), origins.get(i, 0), mode, flips) for i in range(ndim))
    require(has_layout([reach.taps for reach in reaches]))
    require(not str(mode).startswith("grid-") or mode == "grid-mirror")
    return Footprint(reaches, np.packbits(np.flip(mask) if flips else mask).tobytes().hex())
