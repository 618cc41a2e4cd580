"""The direct sums of `fastconv.signal`: in float64, and compensated if that is the result's type."""

import numpy as np

from fastconv._api import filters
from fastconv._core.dtypes import FLOAT32, FLOAT64, Array, DType
from fastconv._heuristics.filters.layout import has_layout
from fastconv._heuristics.filters.problem import Footprint, Reach
from fastconv.interop._scipy.correlation import correlated, cut_to, fits

#: From this size, `fc.conv` repays its set-up: its tiles load an input once for several rows of the kernel.
_LARGE = 1 << 16


def can_sum(w: Array) -> bool:
    """Whether padding meets a weight that is not finite, and gives NaN, differs between SciPy's methods."""
    return has_layout(w.shape) and bool(np.isfinite(w).all())


def beats_plain_sums(w: Array, terms: int, dtype: DType) -> bool:
    """In accuracy. Complex weights cost one more rounding, which a few terms cannot repay."""
    return not (dtype.char == "D" and w.dtype.kind == "c" and terms < 8)


def direct(
    x: Array, w: Array, kept: list[range], dtype: DType, mode: str = "constant", fill: float = 0.0
) -> Array:
    """The `kept` part of the full convolution, with x extended as `scipy.ndimage` would by `mode`.

    `can_sum(w)` must hold. A complex `dtype` takes no `fill` but 0.
    Unless `mode` is "constant", the part must read all of x.
    """
    x, pads = cut_to(x, w.shape, kept)
    is_large = dtype == FLOAT32 and x.size >= _LARGE and max(w.shape) < w.size
    if is_large and mode == "constant" and not fill and fits(w.shape):
        return correlated(x, np.flip(w).astype(FLOAT64), pads, dtype, "direct")
    reaches = tuple([Reach(taps, pad[0], mode) for taps, pad in zip(w.shape, pads, strict=True)])
    y = target = np.empty(tuple(map(len, kept)), dtype)
    if dtype.kind == "c":
        x = np.ascontiguousarray(x, dtype)[..., None].view(y.real.dtype)
        target = y[..., None].view(y.real.dtype)
    elif x.ndim > 4 or x.dtype.char == "e":
        x = np.ascontiguousarray(x, np.promote_types(x.dtype, FLOAT32))
    flipped, is_complex = w.ravel()[::-1], w.dtype.kind == "c"
    weights = np.concatenate((flipped.real, flipped.imag) if is_complex else (flipped,), dtype=FLOAT64)
    filters.convolved.run((x, fill, Footprint(reaches, ""), weights, is_complex), target, {})
    return y
