"""NumPy 2's ``assert_allclose(..., strict=True)``, for NumPy 1.26 too."""

import numpy as np


def assert_strictly_close(actual, expected, *args, **options):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), options
    np.testing.assert_allclose(actual, expected, *args, **options)
