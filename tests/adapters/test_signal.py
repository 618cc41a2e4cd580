"""`fastconv.signal` against `scipy.signal`."""

import inspect
import re

import numpy as np
import pytest
import scipy.signal
from support.closeness import assert_strictly_close

from fastconv import signal

MODES = ("full", "same", "valid")
TYPES = ("float32", "float64", "uint8", "int8", "int16", "uint16", "int32", "int64", "uint64", ">f4")


def whole_numbers(rng, shape, dtype):
    """Small enough that every float sum is exact, and large enough that 8-bit ones wrap."""
    return rng.integers(0 if np.dtype(dtype).kind == "u" else -20, 20, shape).astype(dtype)


def assert_same(name, *args, **options):
    """The same array, or the same error."""
    try:
        expected = getattr(scipy.signal, name)(*args, **options)
    except (ValueError, TypeError) as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            getattr(signal, name)(*args, **options)
    else:
        result = getattr(signal, name)(*args, **options)
        np.testing.assert_array_equal(result, expected, err_msg=f"{args} {options}")
        assert (result.shape, result.dtype.name) == (expected.shape, expected.dtype.name)


@pytest.mark.parametrize("name", signal.__all__)
def test_signatures_are_scipys(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (signal, scipy.signal))
    assert [(p.name, p.kind, p.default) for p in ours.values()] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_any_rank_mode_and_type_gives_scipys_result(name, rng, conv_calls):
    for _ in range(250):
        ndim = rng.integers(1, 5)
        in1, in2 = (whole_numbers(rng, rng.integers(1, 7, ndim), rng.choice(TYPES)) for _ in range(2))
        assert_same(name, in1, in2, str(rng.choice(MODES)), "direct")
    assert len(conv_calls) > 150


@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
def test_any_boundary_and_fill_gives_scipys_result(name, rng, conv_calls):
    for _ in range(300):
        in1, in2 = (whole_numbers(rng, rng.integers(1, 10, 2), rng.choice(TYPES)) for _ in range(2))
        boundary, fill = str(rng.choice(["fill", "wrap", "symm"])), (0, 0, 3, -2, 1.5)[rng.integers(5)]
        assert_same(name, in1.T, in2, str(rng.choice(MODES)), boundary, fill)
    assert len(conv_calls) > 200


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((90_000,), (40,)), ((301,), (70_000,)), ((200, 190), (6, 9)), ((30, 31, 32), (4, 5, 3))],
)
def test_the_automatic_method_agrees_on_large_arrays(shape, kernel, dtype, mode, rng):
    in1, in2 = whole_numbers(rng, shape, dtype), whole_numbers(rng, kernel, dtype)
    result, expected = signal.correlate(in1, in2, mode), scipy.signal.correlate(in1, in2, mode)
    tolerance = {"float32": 5e-5, "float64": 1e-12, "int32": 0}[dtype] * np.abs(expected).max()
    assert_strictly_close(result, expected, rtol=0, atol=tolerance)
    assert result.flags.c_contiguous


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("place", ["input", "kernel", "fill"])
def test_values_that_are_not_finite_spread_as_in_scipy(place, special, conv_calls):
    x, w = np.ones((6, 7)), np.ones((2, 3))
    {"input": x, "kernel": w, "fill": np.ones((2, 2))}[place][1, 1] = special
    for mode in MODES:
        assert_same("convolve2d", x, w, mode, fillvalue=special if place == "fill" else 0)
        assert_same("convolve", x[1], w[1], mode, "direct")
    assert conv_calls or place == "kernel"


def test_denormals_are_kept(conv_calls):
    x, w = np.full((5, 20), 1e-41, np.float32), np.ones((2, 2), np.float32)
    assert_same("convolve2d", x, w)
    assert_same("convolve", x, w, method="direct")
    assert len(conv_calls) == 2


@pytest.mark.parametrize(
    ("in1", "in2"),
    [
        (np.full((3, 3), 1 + 2j), np.full((2, 2), 1j)),
        (np.full((3, 3), 2**55 + 1), np.ones((2, 2), int)),
        (np.eye(3, dtype=bool), np.eye(2, dtype=bool)),
        (np.ones((3, 3), np.longdouble), np.ones((2, 2))),
        (np.ones((2, 2, 2, 2)), np.ones((2, 2, 2, 2))),
        (np.ones((3, 3)), np.ones(2)),
        (np.ones((0, 3)), np.ones((2, 2))),
    ],
)
@pytest.mark.parametrize("name", ["convolve", "correlate2d"])
def test_what_no_kernel_takes_goes_to_scipy(name, in1, in2, conv_calls):
    assert_same(name, in1, in2)
    assert not conv_calls


def test_bad_options_raise_scipys_errors(conv_calls):
    x = np.ones((4, 4))
    for name, options in [("convolve", {"method": "quick"}), ("convolve2d", {"boundary": "edge"})]:
        assert_same(name, x, x, **options)
        assert_same(name, x, x, mode="half")
    assert_same("convolve2d", x, x, fillvalue=[1, 2])
    assert not conv_calls
