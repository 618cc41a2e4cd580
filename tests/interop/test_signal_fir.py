"""The FIR filters and resamplers of `fastconv.signal` against those of `scipy.signal`."""

import numpy as np
import pytest
import scipy.signal
from support.adapters import assert_no_less_accurate, exact_convolution, some_pair
from support.closeness import assert_strictly_close
from support.convolutions import pick
from support.guards import SIDES, guarded, guarded_allocations

import fastconv as fc
from fastconv import signal


def some_signals(rng):
    shape, axis = pick(
        rng, ((9000,), 0), ((700, 2), 0), ((3, 500), -1), ((90, 130), 0), ((2, 60, 3), 1), ((9,), 0)
    )
    code = pick(rng, *"fdfdFDhB")
    x = rng.random([rng.integers(size // 2, size) + 1 for size in shape]) * 100
    x = (x + 1j * x[::-1] if code in "FD" else x).astype(code)
    return pick(rng, x, x, np.asfortranarray(x), x[::-1]), axis


def some_call(rng, name, x, axis):
    h = rng.standard_normal(pick(rng, 1, 2, 7, 64, 301, 900)).astype(pick(rng, "f", "d"))
    h = pick(rng, h, h, h, h * (1 + 2j))
    up, down = pick(rng, (1, 1), (1, 3), (4, 1), (3, 2), (4, 6), (2, 17), (16, 15))
    if name == "upfirdn":
        return h, x, up, down, axis
    if name == "resample_poly":
        return x, up, down, axis, pick(rng, ("kaiser", 5.0), "hann", h)
    if name == "decimate":
        return x, down + 1, pick(rng, None, 7, 30), "fir", axis, pick(rng, True, False)
    state = list(x.shape)
    state[axis] = len(h) - 1
    return h, pick(rng, 1, [np.float32(2)]), x, axis, pick(rng, None, rng.random(state))


@pytest.mark.parametrize("name", ["upfirdn", "resample_poly", "decimate", "lfilter"])
def test_any_ratio_axis_and_type_gives_scipys_result(name, isa, rng, filter_calls):
    for _ in range(60):
        x, axis = some_signals(rng)
        if x.dtype.kind in "iu" and not scipy.signal.resample_poly(np.ones(9, int), 1, 2).any():
            continue  # older versions of SciPy round their filter to the input's type
        args = some_call(rng, name, guarded(x, side := pick(rng, *SIDES)), axis)
        with guarded_allocations(side):
            results = getattr(signal, name)(*args)
        pair = results, getattr(scipy.signal, name)(*args)
        for result, expected in zip(*pair, strict=True) if isinstance(results, tuple) else [pair]:
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            tolerance = 100 * np.finfo(np.result_type(expected, "f")).eps * np.abs(expected).max(initial=0)
            np.testing.assert_allclose(result, expected, 0, tolerance)
    assert len(filter_calls) > 30


@pytest.mark.parametrize("types", ["ff", "dd", "Ff", "Dd", "FF", "DD"])
@pytest.mark.parametrize("taps", [3, 9, 32, 65, 255, 2000])
def test_the_error_is_no_larger_than_scipys(taps, types, isa, rng, filter_calls):
    x, h = some_pair(rng, 5000, taps, types)
    exact = exact_convolution(x, h)
    assert_no_less_accurate("upfirdn", h, x, 1, 2, exact=exact[::2])
    assert_no_less_accurate("lfilter", h, h[:1] ** 0, x, exact=exact[: len(x)])
    assert filter_calls or (taps, types) == (3, "DD")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_infinity_stays_one(dtype, filter_calls):
    x, h = np.ones(500, dtype), np.ones(40, dtype)
    x[100], x[300], x[320] = np.inf, -np.inf, np.inf
    np.testing.assert_array_equal(signal.lfilter(h, h[:1], x), scipy.signal.lfilter(h, h[:1], x))
    assert filter_calls


def test_threads_change_no_bit(rng):
    x, results = rng.standard_normal(200_000), []
    for workers in (1, 3):
        with fc.config_context(workers=workers):
            results.append([signal.resample_poly(x, 3, 7), signal.fftconvolve(x, x[:500])])
            results[-1] += [signal.oaconvolve(x, x[:500]), signal.convolve(x, x[:50])]
    assert all(map(np.array_equal, *results))


@pytest.mark.parametrize("mode", ["interp", "mirror", "constant", "nearest", "wrap"])
def test_savitzky_golay_agrees(mode, rng, filter_calls):
    for _ in range(20):
        x, axis = some_signals(rng)
        args = x.real, pick(rng, 3, 6, 11), 2, pick(rng, 0, 1), 0.5, axis, mode, 3.0
        if args[1] <= x.shape[axis]:
            result, expected = signal.savgol_filter(*args), scipy.signal.savgol_filter(*args)
            assert_strictly_close(result, expected, 0, 1000 * np.finfo(expected.dtype).eps)
    assert len(filter_calls) > 10


def test_what_no_kernel_takes_goes_to_scipy(rng, filter_calls):
    x = rng.random(500)
    for name, args in [
        ("lfilter", ([1, 2], [1, 0.5], x)),
        ("decimate", (x, 3)),
        ("upfirdn", ([1, 2], x, 2, 1, 0, "wrap")),
        ("upfirdn", ([1, np.inf], x)),
        ("resample_poly", (x, 2, 3, 0, "hann", "mean")),
    ]:
        np.testing.assert_array_equal(getattr(signal, name)(*args), getattr(scipy.signal, name)(*args))
    with pytest.raises(ValueError, match="up and down must be"):
        signal.resample_poly(x, 0, 1)
    assert not filter_calls
