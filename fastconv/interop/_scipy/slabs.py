"""Filters that need a temporary array take a memory-mapped one slab by slab."""

from collections.abc import Callable, Iterable, Sequence
from mmap import mmap
from typing import Any

import numpy as np

from fastconv._core.dtypes import Array, DType
from fastconv._heuristics.filters.layout import first_walk
from fastconv._heuristics.filters.problem import Pass
from fastconv._heuristics.threads import CACHE_LINE

#: Filters an array, into another or else a new one.
Filter = Callable[[Array, Array | None], Array]

#: A slab is this share of the array, within these bytes.
_SHARE, _LEAST_BYTES, _MOST_BYTES = 1 / 32, 1 << 17, 1 << 25


def mapping_of(array: Any) -> Any:
    """The array that stands directly on a memory map, if this is a view of one."""
    while isinstance(array, np.ndarray):
        if isinstance(array.base, mmap):
            return array
        array = array.base
    return None


def is_mapped(x: Array, out: Array | None) -> bool:
    return mapping_of(x) is not None or mapping_of(out) is not None


def overlap(x: Array, out: Array | None) -> bool:
    return out is not None and np.may_share_memory(x, out)


def is_in_place(x: Array, out: Array | None) -> bool:
    return out is not None and overlap(x, out) and x.__array_interface__ == out.__array_interface__


def is_transposed(x: Array) -> bool:
    """Whether a copy in C order is quicker to make than its rows are to gather."""
    if x.flags.c_contiguous or not x.dtype.isnative:
        return False
    return abs(x.strides[-1]) > max(CACHE_LINE, min(map(abs, x.strides)))


def needs_slabs(x: Array, out: Array | None, kind: str = "", terms: Sequence[Sequence[Pass]] = ()) -> bool:
    """For a compiled filter. `terms` has the passes of separable ones of that kind."""
    if not is_mapped(x, out):
        return False
    strides = [x.strides] if out is None else [x.strides, out.strides]
    has_walks = any(first_walk(kind, x.shape, strides, passes) < len(passes) for passes in terms)
    return has_walks or overlap(x, out) or is_transposed(x)


def _cut(x: Array, terms: Sequence[Sequence[Pass]]) -> tuple[int, int, int, bool]:
    """The axis, a slab's thickness, the halo on either side, and whether that wraps around."""
    share, cuts = min(max(_SHARE, _LEAST_BYTES / x.nbytes), _MOST_BYTES / x.nbytes), []
    for axis in sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])):
        reaches = [[each.reach for each in term if each.axis == axis] for term in terms]
        halo = max(sum(max(before, taps - 1 - before) for taps, before, _ in own) for own in reaches)
        wraps = {reach.mode == "wrap" for own in reaches for reach in own}
        thickness = x.shape[axis] if len(wraps) > 1 else max(1, 2 * halo, int(share * x.shape[axis]))
        cuts.append((axis, thickness, halo, True in wraps))
    # Of those that are thin enough, the first reads the longest runs of the file.
    return min(cuts, key=lambda cut: max(4 * share, (cut[1] + 2 * cut[2]) / x.shape[cut[0]]))


def in_slabs(
    function: Filter,
    x: Array,
    out: Array | None,
    dtype: DType,
    terms: Sequence[Sequence[Pass]],
    may_decline: bool = False,
) -> Array:
    """``function(x, out)``. Its result combines `terms`, each of which makes its passes in turn.

    If `may_decline`, the values of any slab can raise `Declined`, and SciPy must then find x intact.
    """
    axis, thickness, halo, wraps = _cut(x, terms)
    size, outer = x.shape[axis], (slice(None),) * axis
    if thickness + 2 * halo >= size or (overlap(x, out) and not is_in_place(x, out)):
        return function(x, out)
    y = np.empty(x.shape, dtype) if out is None else out

    def results() -> Iterable[tuple[tuple[slice, ...], Array]]:
        for start in range(0, size, thickness):
            stop = min(start + thickness, size)
            parts = [slice(max(0, start - halo), stop + halo)]
            if wraps:
                parts = [slice(size + start - halo, size), *parts, slice(max(0, stop + halo - size))]
            pieces, lead = [x[(*outer, part)] for part in parts], halo if wraps else min(start, halo)
            slab = np.empty(
                (*x.shape[:axis], sum(p.shape[axis] for p in pieces), *x.shape[axis + 1 :]), x.dtype
            )
            result = function(np.concatenate(pieces, axis, out=slab), None)
            yield (*outer, slice(start, stop)), result[(*outer, slice(lead, lead + stop - start))].copy()

    if may_decline and overlap(x, out):
        for _ in results():
            pass
    # y may be x, so a slab is written once the next has been read, and the first once the last has.
    held: list[tuple[tuple[slice, ...], Array]] = []
    for each in results():
        held.append(each)
        if len(held) > 2:
            y.__setitem__(*held.pop(1))
    for place, result in held:
        y[place] = result
    return y
