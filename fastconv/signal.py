"""`scipy.signal`, with faster convolutions and FIR filters. Every other name is SciPy's own.

A call that no kernel takes, that would gain nothing, or that is wrong goes to SciPy, whose errors these
functions therefore raise. Denormal numbers are kept.
"""

from typing import Any

import scipy.signal

from fastconv.interop._scipy.convolutions import convolve as convolve
from fastconv.interop._scipy.convolutions import convolve2d as convolve2d
from fastconv.interop._scipy.convolutions import correlate as correlate
from fastconv.interop._scipy.convolutions import correlate2d as correlate2d
from fastconv.interop._scipy.convolutions import fftconvolve as fftconvolve
from fastconv.interop._scipy.convolutions import oaconvolve as oaconvolve
from fastconv.interop._scipy.fir import decimate as decimate
from fastconv.interop._scipy.fir import lfilter as lfilter
from fastconv.interop._scipy.fir import resample_poly as resample_poly
from fastconv.interop._scipy.fir import savgol_filter as savgol_filter
from fastconv.interop._scipy.fir import upfirdn as upfirdn

__all__ = list(scipy.signal.__all__)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(scipy.signal, name)


def __dir__() -> list[str]:
    return sorted(__all__)
