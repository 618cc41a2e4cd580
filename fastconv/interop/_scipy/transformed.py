"""What `scipy.signal` would give to its FFT, as real convolutions over at most three axes."""

from math import isqrt, prod

import numpy as np

import fastconv as fc
from fastconv._core.dtypes import FLOAT32, FLOAT64, Array, DType
from fastconv.interop._scipy.correlation import EXACT, by_parts, correlated, cut_to, fits, magnitude
from fastconv.interop._scipy.direct import can_sum, direct
from fastconv.interop._scipy.handover import require

#: While the product of two integer arrays' norms is below this, the FFT's error bound is below one half.
_MOST_NORMS = 2.0**45
#: With more taps and outputs than this, the FFT beats direct sums.
_MOST_DIRECT_TAPS = 512


def _is_short(w: Array, kept: list[range]) -> bool:
    return min(w.size, prod(map(len, kept))) <= _MOST_DIRECT_TAPS


def transformed(x: Array, w: Array, kept: list[range], dtype: DType) -> Array:
    """The `kept` part of the full convolution."""
    require(dtype.kind in "biufc" and dtype.char not in "gG")
    with np.errstate(all="ignore"):
        if dtype.kind == "c" and _is_short(w, kept) and can_sum(w):
            return direct(x, w, kept, dtype)
        if dtype.kind == "c":
            return by_parts(lambda x, w: _of_floats(x, w, kept, np.finfo(dtype).dtype), x, w, dtype)
        if dtype.kind == "f":
            return _of_floats(x, w, kept, np.promote_types(dtype, FLOAT32)).astype(dtype, copy=False)
        w = w.astype(FLOAT64)
        require(magnitude(x) * float(np.abs(w).sum()) < EXACT)
        return _of_integers(x, w, kept).astype(dtype, copy=False)  # the cast wraps, as SciPy's sums do


def _of_integers(x: Array, w: Array, kept: list[range]) -> Array:
    """Exact sums, in int64. Large numbers are split into their high and low digits."""
    if _is_short(w, kept) and can_sum(w):
        return direct(x, w, kept, np.dtype(np.int64))
    x = x.astype(FLOAT64, copy=False)
    if np.linalg.norm(x) * np.linalg.norm(w) < _MOST_NORMS:
        return _of_floats(x, w, kept, FLOAT64).astype(np.int64)
    splits_x = magnitude(x) > magnitude(w)
    larger = x if splits_x else w
    base = isqrt(int(magnitude(larger))) + 1
    digits = np.trunc(larger / base)
    high, low = (
        _of_integers(part, w, kept) if splits_x else _of_integers(x, part, kept)
        for part in (digits, larger - digits * base)
    )
    result: Array = high * base + low
    return result


def _of_floats(x: Array, w: Array, kept: list[range], dtype: DType) -> Array:
    if _is_short(w, kept) and can_sum(w):
        return direct(x, w, kept, dtype)
    if not fits(w.shape):
        return _by_slices(x, w, kept).astype(dtype, copy=False)
    if (nans := np.isnan(w)).any():  # it would be in every block, and in the padding's products
        result = _of_floats(x, np.where(nans, 0, w), kept, dtype)
        result[_of_floats(np.ones_like(x), nans, kept, FLOAT32) > 0] = np.nan
        return result
    x, pads = cut_to(x, w.shape, kept)
    # The FFT needs no float64 arrays to be accurate, and it is faster at the tolerance of float32.
    method = "auto" if _is_short(w, kept) or fc.get_config()["workspace_limit"] is not None else "fft"
    w = np.flip(w).astype(FLOAT64 if method == "auto" else dtype)
    return correlated(x.astype(dtype, copy=False), w, pads, dtype, method)


def _by_slices(x: Array, w: Array, kept: list[range]) -> Array:
    """The sum over the taps along the kernel's first axis that has several."""
    axis = next(i for i, taps in enumerate(w.shape) if taps > 1)
    result, own = np.zeros(tuple(map(len, kept))), kept[axis]
    for tap in range(w.shape[axis]):
        if cells := range(max(0, own.start - tap), min(x.shape[axis], own.stop - tap)):
            part = _of_floats(x, w.take([tap], axis), [*kept[:axis], cells, *kept[axis + 1 :]], FLOAT64)
            first = cells.start + tap - own.start
            result.swapaxes(0, axis)[first : first + len(cells)] += part.swapaxes(0, axis)
    return result
