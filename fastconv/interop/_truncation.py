"""Integer results that equal `scipy.ndimage`'s, which truncates sums made in float64.

Truncation turns a difference in the last bit into one of a whole unit: 8.999... against 9. So each sum that
lies within rounding error of a whole number is made again, with its terms in the order that SciPy adds them.
"""

import numpy as np

from fastconv.interop._filter import EXACT, FLOAT64, Array, Border, DType, correlated, magnitude

EPSILON = float(np.finfo(np.float64).eps)
#: With a larger share of its sums in doubt, SciPy makes the whole result sooner.
MOST_DOUBT = 0.3
#: Weights that are whole multiples of this give exact sums of integers.
_GRAIN = 2.0**-16
#: Sums that are truncated at a time, so that the temporaries stay in cache.
_BAND = 1 << 14


def sums_are_exact(x: Array, w: Array, border: Border) -> bool:
    """Whether no product has bits below `_GRAIN`."""
    return x.dtype.kind in "iu" and border.fill.is_integer() and not np.fmod(w, _GRAIN).any()


def truncated(x: Array, w: Array, border: Border, dtype: DType, is_1d: bool) -> Array | None:
    """The truncated sums, wrapped into `dtype`, or None if SciPy has to make them."""
    largest = float(np.maximum(magnitude(x), abs(border.fill)))
    bound = largest * float(np.abs(w).sum())
    if not bound < (2**31 - 1 if dtype.itemsize < 8 else EXACT):  # beyond, C leaves the cast undefined
        return None
    whole = np.int32 if bound < 2**31 - 1 else np.int64
    sums = correlated(x, w, border, FLOAT64)
    if sums_are_exact(x, w, border) and bound < EXACT * _GRAIN:
        return sums.astype(whole).astype(dtype, copy=False)
    # SciPy's pairs of taps may differ by EPSILON, however small the weights are.
    error = 2 * (w.size + 1) * EPSILON * max(bound, largest if is_1d else 0)
    result = np.empty(x.shape, dtype)
    doubts = _truncate(sums.ravel(), error, whole, result.ravel())
    if doubts.size > max(MOST_DOUBT * x.size, 1000):
        return None
    if doubts.size:
        padded = border.around(x, FLOAT64)
        corners = np.ravel_multi_index(np.unravel_index(doubts, x.shape), padded.shape)
        offsets = np.ravel_multi_index(np.unravel_index(np.arange(w.size), w.shape), padded.shape)
        result.ravel()[doubts] = _ordered_sums(padded.ravel(), corners, offsets, w.ravel(), is_1d).astype(
            whole
        )
    return result


def _truncate(sums: Array, error: float, whole: type, result: Array) -> Array:
    """Fill `result`, and return the places where `error` could change it."""
    doubts = []
    for start in range(0, sums.size, _BAND):
        band = sums[start : start + _BAND]
        upper: Array = (band + error).astype(whole)
        result[start : start + _BAND] = upper
        doubts.append(start + np.flatnonzero(upper != (band - error).astype(whole)))
    return np.concatenate(doubts)


def _ordered_sums(cells: Array, corners: Array, offsets: Array, w: Array, is_1d: bool) -> Array:
    """SciPy adds taps in C order. In 1-D the last comes first, or (skew-)symmetric ones go in pairs."""

    def under(tap: int) -> Array:
        return cells[offsets[tap] :].take(corners).astype(np.float64)

    taps, middle = list(range(w.size)), w.size // 2
    for sign in (1, -1) if is_1d and w.size % 2 else ():
        if (np.abs(w[:middle] - sign * w[:middle:-1]) <= EPSILON).all():
            total: Array = under(middle) * w[middle]
            for tap in taps[:middle]:
                total += (under(tap) + sign * under(-1 - tap)) * w[tap]
            return total
    total = np.zeros(corners.size)
    for tap in [taps[-1], *taps[:-1]] if is_1d else taps:
        total += under(tap) * w[tap]
    return total
