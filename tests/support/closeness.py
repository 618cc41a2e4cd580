"""What lets the tests compare their results on NumPy 1.26 too."""

import numpy as np
import pytest

#: NumPy 1 has no `mT`, promotes scalars by their values, and errs in reflecting pads wider than the array.
needs_numpy_2 = pytest.mark.skipif(np.__version__.startswith("1."), reason="expects NumPy 2's values")


def on_numpy_2(value):
    return pytest.param(value, marks=needs_numpy_2)


def assert_strictly_close(actual, expected, *args, **options):
    """NumPy 2's ``assert_allclose(..., strict=True)``."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), options
    np.testing.assert_allclose(actual, expected, *args, **options)
