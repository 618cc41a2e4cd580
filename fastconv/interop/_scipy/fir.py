"""The FIR filters and resamplers of `scipy.signal`. They make compensated sums in float64."""

from functools import lru_cache
from math import gcd, prod
from typing import Any

import numpy as np
import scipy.signal
from numpy.typing import ArrayLike

from fastconv._api import filters
from fastconv._core.dtypes import FLOAT32, FLOAT64, Array, DType
from fastconv._heuristics.threads import ceil_div
from fastconv.interop._scipy.direct import beats_plain_sums
from fastconv.interop._scipy.handover import (
    ORIGINALS,
    Declined,
    as_array,
    axis_of,
    drop_in,
    is_number,
    is_real_or_complex,
    is_whole,
    is_worthwhile,
    require,
)
from fastconv.interop._scipy.linear import convolve1d
from fastconv.interop._scipy.transformed import transformed

#: Each step of a larger ratio would be a line of scratch.
_MOST_RATIO = 4096
#: Without resampling, a longer filter is quicker by the FFT.
_MOST_DIRECT_TAPS = 768
#: The least that is saved for each sample. SciPy fits the ends of a Savitzky-Golay filter either way.
_RESAMPLE_NANOSECONDS, _SAVGOL_NANOSECONDS = 60, 0.75


def _signals(given: Any, nanoseconds: float) -> Array:
    """The array, if SciPy would take long enough at so much for each sample."""
    x = as_array(given)
    if not is_worthwhile(x.size * nanoseconds):
        raise Declined
    require(x.size and is_real_or_complex(x.dtype))
    return x


def _taps(given: Any) -> Array:
    h = as_array(given)
    require(h.ndim == 1 and h.size and is_real_or_complex(h.dtype) and np.isfinite(h).all())
    return h


def _beats_upfirdn(x: Array, taps: int, axis: int, up: int, down: int, outputs: int) -> bool:
    """By the nanoseconds for one signal, on one thread. Short signals leave the tiles mostly empty."""
    channels, terms = prod(x.shape[axis + 1 :]) * (1 + (x.dtype.kind == "c")), ceil_div(taps, up)
    tiles = ceil_div(ceil_div(outputs, up) * channels, 32)
    set_up = 100 + 30 * down + min(up, outputs) * (40 + terms * (2 + 3 * tiles))
    ours = set_up / channels + 1.5 * x.shape[axis] + outputs
    return bool(ours < (4 if x.dtype.kind == "c" else 1) * (25 + outputs * (2.5 + 0.6 * terms)))


def _upfirdn(x: Array, h: Array, axis: int, up: int, down: int, shift: int, outputs: int) -> Array:
    require(max(up, down) <= _MOST_RATIO and _beats_upfirdn(x, len(h), axis, up, down, outputs))
    return _resampled(x, h, axis, up, down, shift, outputs, np.result_type(h.dtype, x.dtype, FLOAT32))


def _resampled(
    x: Array, h: Array, axis: int, up: int, down: int, shift: int, outputs: int, dtype: DType
) -> Array:
    """``y[m]`` is the sum of ``h[m * down + shift - n * up] * x[n]``."""
    # The FFT works in float64, so it is more accurate than SciPy's sums only in single precision.
    if up == down == 1 and min(len(h), outputs) > _MOST_DIRECT_TAPS and dtype.char in "fF":
        kept = [range(shift, shift + outputs) if i == axis else range(size) for i, size in enumerate(x.shape)]
        return transformed(x, h.reshape(-1, *[1] * (x.ndim - 1 - axis))[(None,) * axis], kept, dtype)
    if h.dtype.kind == "c" and h.imag.any():
        require(beats_plain_sums(h, len(h) // up, dtype))
        wide = np.dtype(np.complex128 if x.dtype.kind == "c" else np.float64)
        real, imaginary = (
            _resampled(x, part, axis, up, down, shift, outputs, wide) for part in (h.real, h.imag)
        )
        mixed: Array = (1j * imaginary + real).astype(dtype, copy=False)
        return mixed
    y = np.empty((*x.shape[:axis], outputs, *x.shape[axis + 1 :]), dtype)
    source, target = x, y
    if dtype.kind == "c":  # its parts are two channels
        source, target = np.ascontiguousarray(x, dtype).view(y.real.dtype), y.view(y.real.dtype)
    signals = prod(x.shape[:axis])
    arguments = source.reshape(signals, x.shape[axis], -1), np.array(h.real, FLOAT64), up, down, shift
    filters.resampled.run(arguments, target.reshape(signals, outputs, -1), {})
    return y


@lru_cache(maxsize=16)
def _low_pass(taps: int, cutoff: float, window: Any) -> Array:
    h: Array = scipy.signal.firwin(taps, cutoff, window=window)
    return h


def _centred(x: Array, h: Array, axis: Any, up: int, down: int) -> Array:
    axis = axis_of(axis, x.ndim)
    return _upfirdn(x, h, axis, up, down, (len(h) - 1) // 2, ceil_div(x.shape[axis] * up, down))


@drop_in(scipy.signal)
def upfirdn(
    h: ArrayLike,
    x: ArrayLike,
    up: int = 1,
    down: int = 1,
    axis: int = -1,
    mode: str = "constant",
    cval: Any = 0,
) -> Array:
    """Insert zeros, filter with `h`, and keep every `down`-th sample. See `scipy.signal.upfirdn`.

    Examples
    --------
    >>> from fastconv import signal
    >>> signal.upfirdn([1, 1], [1, 2, 3], up=2)
    array([1., 1., 2., 2., 3., 3.])
    """
    h = as_array(h)
    if type(down) is int and h.size <= down:
        raise Declined  # at once: with no more taps than that, SciPy reads no sample twice
    x, h = _signals(x, 8), _taps(h)
    require(is_whole(up) and is_whole(down) and min(up, down) >= 1)
    require(isinstance(mode, str) and mode == "constant" and is_number(cval) and cval == 0)
    axis, up, down = axis_of(axis, x.ndim), int(up), int(down)
    outputs = ((x.shape[axis] - 1) * up + len(h) - 1) // down + 1
    return _upfirdn(x, h, axis, up, down, 0, outputs)


@drop_in(scipy.signal, _RESAMPLE_NANOSECONDS)
def resample_poly(
    x: ArrayLike,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: Any = None,
) -> Array:
    """Change the sample rate by ``up / down``, with a low-pass filter. See `scipy.signal.resample_poly`."""
    x = _signals(x, _RESAMPLE_NANOSECONDS)
    require(is_whole(up) and is_whole(down) and min(up, down) >= 1 and up != down)
    require(
        isinstance(padtype, str)
        and padtype == "constant"
        and (cval is None or (is_number(cval) and cval == 0))
    )
    common = gcd(up, down)
    up, down = int(up) // common, int(down) // common
    if isinstance(window, list | np.ndarray):
        h = _taps(window)
    else:
        parts = window if isinstance(window, tuple) else (window,)
        require(max(up, down) <= _MOST_RATIO and all(isinstance(part, str | int | float) for part in parts))
        h = _low_pass(20 * max(up, down) + 1, 1 / max(up, down), window)
        h = h.astype(x.real.dtype) if x.dtype.kind in "fc" else h
    return _centred(x, h * up, axis, up, down)


@drop_in(scipy.signal, _RESAMPLE_NANOSECONDS)
def decimate(
    x: ArrayLike, q: int, n: int | None = None, ftype: Any = "iir", axis: int = -1, zero_phase: bool = True
) -> Array:
    """Filter, and keep every `q`-th sample. Only ``ftype="fir"`` is faster. See `scipy.signal.decimate`."""
    require(isinstance(ftype, str) and ftype == "fir")
    x = _signals(x, _RESAMPLE_NANOSECONDS)
    require(is_whole(q) and 1 < q <= _MOST_RATIO and (n is None or (is_whole(n) and 0 < n < 1 << 20)))
    q, axis = int(q), axis_of(axis, x.ndim)
    h = _low_pass((20 * q if n is None else int(n)) + 1, 1 / q, "hamming")
    h = h.astype(x.real.dtype) if x.dtype.kind in "fc" else h
    if zero_phase:
        return _centred(x, h, axis, 1, q)
    return _upfirdn(x, h, axis, 1, q, 0, ceil_div(x.shape[axis], q))


@drop_in(scipy.signal)
def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None) -> Any:
    """Filter along one axis. It is faster only if `a` is one number. See `scipy.signal.lfilter`.

    Examples
    --------
    >>> from fastconv import signal
    >>> signal.lfilter([1.0, 1], 2, [2, 4, 6])
    array([1., 3., 5.])
    """
    x, gain = _signals(x, 2), as_array(a)
    require(gain.size == 1 and gain.ndim <= 1)
    h, gain, axis = _taps(b), _taps(gain.ravel()), axis_of(axis, x.ndim)
    state = None if zi is None else as_array(zi)
    require(state is None or state.shape == (*x.shape[:axis], len(h) - 1, *x.shape[axis + 1 :]))
    dtype = np.result_type(h, gain, x, *([] if state is None else [state]))
    require(dtype.char in "fdFD" and gain[0] != 0)
    h, samples = _taps(h.astype(dtype) / gain.astype(dtype)[0]), x.shape[axis]
    if state is None:
        return _resampled(x, h, axis, 1, 1, 0, samples, dtype)
    full, outer = _resampled(x, h, axis, 1, 1, 0, samples + len(h) - 1, dtype), (slice(None),) * axis
    full[(*outer, slice(len(h) - 1))] += state
    return full[(*outer, slice(samples))], full[(*outer, slice(samples, None))]


@lru_cache(maxsize=16, typed=True)
def _savgol_weights(length: int, order: int, derivative: int, delta: float) -> Array:
    w: Array = scipy.signal.savgol_coeffs(length, order, derivative, delta)
    return w


@drop_in(scipy.signal, _SAVGOL_NANOSECONDS)
def savgol_filter(
    x: ArrayLike,
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: float = 1.0,
    axis: int = -1,
    mode: str = "interp",
    cval: Any = 0.0,
) -> Array:
    """Smooth or differentiate by fitting a polynomial to each window. See `scipy.signal.savgol_filter`."""
    x = _signals(x, _SAVGOL_NANOSECONDS)
    require(
        all(map(is_whole, (window_length, polyorder, deriv))) and is_number(delta) and x.dtype.kind != "c"
    )
    require(isinstance(mode, str) and mode in ("interp", "mirror", "constant", "nearest", "wrap"))
    axis, dtype = axis_of(axis, x.ndim), x.dtype if x.dtype in (FLOAT32, FLOAT64) else FLOAT64
    require(0 <= polyorder < window_length and (mode != "interp" or 4 * window_length <= x.shape[axis]))
    w = _savgol_weights(window_length, polyorder, deriv, delta)
    if mode != "interp":
        return convolve1d(x, w, axis, dtype, mode, cval)
    y, half = convolve1d(x, w, axis, dtype, "constant"), window_length // 2
    # SciPy fits each end to its own window alone.
    ends = x.take(np.r_[:window_length, -window_length:0], axis)
    fitted = ORIGINALS[savgol_filter](ends, window_length, polyorder, deriv, delta, axis)
    for end in (slice(half), slice(-half, None if half else 0)):
        y.swapaxes(0, axis)[end] = fitted.swapaxes(0, axis)[end]
    return y
