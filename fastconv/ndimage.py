"""`scipy.ndimage`, with faster filters that give its very bits. Every other name is SciPy's own.

A call that no kernel takes, that is too small to gain, or that is wrong goes to SciPy, whose errors these
functions therefore raise.
"""

from typing import Any

import scipy.ndimage

from fastconv.interop._scipy.gradients import gaussian_filter as gaussian_filter
from fastconv.interop._scipy.gradients import gaussian_filter1d as gaussian_filter1d
from fastconv.interop._scipy.gradients import gaussian_gradient_magnitude as gaussian_gradient_magnitude
from fastconv.interop._scipy.gradients import gaussian_laplace as gaussian_laplace
from fastconv.interop._scipy.gradients import laplace as laplace
from fastconv.interop._scipy.gradients import prewitt as prewitt
from fastconv.interop._scipy.gradients import sobel as sobel
from fastconv.interop._scipy.linear import convolve as convolve
from fastconv.interop._scipy.linear import convolve1d as convolve1d
from fastconv.interop._scipy.linear import correlate as correlate
from fastconv.interop._scipy.linear import correlate1d as correlate1d
from fastconv.interop._scipy.linear import uniform_filter as uniform_filter
from fastconv.interop._scipy.linear import uniform_filter1d as uniform_filter1d
from fastconv.interop._scipy.morphology import black_tophat as black_tophat
from fastconv.interop._scipy.morphology import grey_closing as grey_closing
from fastconv.interop._scipy.morphology import grey_dilation as grey_dilation
from fastconv.interop._scipy.morphology import grey_erosion as grey_erosion
from fastconv.interop._scipy.morphology import grey_opening as grey_opening
from fastconv.interop._scipy.morphology import morphological_gradient as morphological_gradient
from fastconv.interop._scipy.morphology import white_tophat as white_tophat
from fastconv.interop._scipy.order import maximum_filter as maximum_filter
from fastconv.interop._scipy.order import maximum_filter1d as maximum_filter1d
from fastconv.interop._scipy.order import median_filter as median_filter
from fastconv.interop._scipy.order import minimum_filter as minimum_filter
from fastconv.interop._scipy.order import minimum_filter1d as minimum_filter1d
from fastconv.interop._scipy.order import percentile_filter as percentile_filter
from fastconv.interop._scipy.order import rank_filter as rank_filter

__all__ = list(scipy.ndimage.__all__)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(scipy.ndimage, name)


def __dir__() -> list[str]:
    return sorted(__all__)
