"""Each filter kernel against SciPy, to rounding. Unlike the tests of bits, these run on any CPU and SciPy."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from support.closeness import assert_strictly_close
from support.guards import guarded, guarded_allocations

from fastconv import ndimage, signal

WEIGHTS = np.arange(15).reshape(3, 5) % 4 / 23
FILTERS = {
    "gaussian_filter": (1.5,),
    "correlate1d": ([0.3, 0.1, 0.2, 0.25], 0),
    "correlate": (WEIGHTS,),
    "uniform_filter": ((3, 5),),
    "maximum_filter": ((3, 9),),
    "minimum_filter": (None, WEIGHTS > 0),
    "median_filter": (3,),
    "rank_filter": (7, 9),
}


@pytest.mark.parametrize("name", FILTERS)
def test_image_filters(name, isa, rng, filter_calls):
    for dtype, width, side in (
        ("uint8", 131, "end"),
        ("int16", 67, "start"),
        ("f", 37, "end"),
        ("d", 19, "end"),
    ):
        x = guarded((rng.random((11, width)) * 250).astype(dtype), side)
        with guarded_allocations(side):
            y = getattr(ndimage, name)(x, *FILTERS[name])
        # A sum that differs in its last bit may be cut to another integer, in each of two passes.
        tolerance = 500 * np.finfo(dtype).eps if x.dtype.kind == "f" else 2 * name.startswith(("g", "c", "u"))
        assert_strictly_close(y, getattr(scipy.ndimage, name)(x, *FILTERS[name]), 0, tolerance)
    assert len(filter_calls) >= 4


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_resampling_and_long_kernels(dtype, isa, rng, filter_calls):
    h, x = (rng.standard_normal(shape).astype(dtype) for shape in (37, (301, 3)))
    calls = [("upfirdn", h, x[:, 0], *ratio) for ratio in ((1, 1), (1, 3), (3, 2))]
    calls += [("upfirdn", h, x, 2, 3, 0), ("convolve", x[:, 0], h), ("convolve2d", x.reshape(21, 43), x[:4])]
    for name, *args in calls:
        expected = getattr(scipy.signal, name)(*args)
        assert_strictly_close(getattr(signal, name)(*args), expected, 0, 200 * np.finfo(dtype).eps)
    assert len(filter_calls) >= 4
