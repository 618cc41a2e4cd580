"""For the tests whose expected values need more than the oldest NumPy that fastconv runs on."""

import numpy as np
import pytest

HAS_NUMPY_2 = not np.__version__.startswith("1.")
#: NumPy 1 has no `mT`, promotes scalars by their values, and errs in reflecting pads wider than the array.
needs_numpy_2 = pytest.mark.skipif(not HAS_NUMPY_2, reason="the expected values are NumPy 2's")


def on_numpy_2(value):
    return pytest.param(value, marks=needs_numpy_2)
