"""Shows what reaches fastconv through an adapter. As a pytest plugin, puts ours into SciPy's own tests."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.signal

import fastconv as fc
from fastconv import signal
from fastconv._api import filters
from fastconv.interop import scipy as patching
from fastconv.interop._scipy import convolutions, fir, handover, linear


def spy_on(monkeypatch, name):
    """A list that gets the arguments and options of each call of a public function."""
    calls, function = [], getattr(fc, name)

    def spy(*args, **options):
        calls.append((args, options))
        return function(*args, **options)

    monkeypatch.setattr(fc, name, spy)
    return calls


def spy_on_filters(monkeypatch, calls=None):
    """A list that gets the name of each compiled filter that runs."""
    calls = [] if calls is None else calls
    for name in ("separable", "window", "convolved", "resampled"):

        def run(*args, name=name, compiled=getattr(filters, name)):  # noqa: B008
            calls.append(name)
            return compiled.run(*args)

        monkeypatch.setattr(filters, name, SimpleNamespace(run=run))
    return calls


def never_too_small(monkeypatch):
    monkeypatch.setattr(handover, "LEAST_NANOSECONDS", 0)
    monkeypatch.setattr(convolutions, "_beats_direct_sums", lambda *_: True)
    monkeypatch.setattr(convolutions, "_LEAST_TRANSFORMED", 0)
    monkeypatch.setattr(fir, "_beats_upfirdn", lambda *_: True)
    monkeypatch.setattr(linear, "_LEAST_LINES", 0)


def some_pair(rng, shape, kernel, types):
    """Noise, positive noise, or a box on a nearly flat array: rounding treats each in its own way."""
    draws = [
        (rng.standard_normal, rng.standard_normal),
        (rng.random, rng.random),
        (lambda size: 1 + rng.random(size) / 100, lambda size: np.full(size, rng.random())),
    ][rng.integers(3)]
    return [
        (100 * (draw(size) + (1j * draw(size) if code in "FD" else 0))).astype(code)
        for draw, size, code in zip(draws, (shape, kernel), types, strict=True)
    ]


def exact_convolution(in1, in2, *options):
    """In a wider type than any result."""
    is_double = np.result_type(in1, in2).char in "dD"
    if is_double and np.finfo(np.longdouble).eps > 1e-18:
        pytest.skip("no type is wider than float64")
    wide = np.result_type(in1, in2, np.longdouble if is_double else np.float64)
    return scipy.signal.fftconvolve(in1.astype(wide), in2.astype(wide), *options)


def assert_no_less_accurate(name, *args, exact=None, margin=1):
    """By the RMS error. The default for `exact` is the convolution of the arguments."""
    ours, theirs = (getattr(module, name)(*args) for module in (signal, scipy.signal))
    exact = exact_convolution(*args) if exact is None else exact
    call = name, [(np.shape(arg), getattr(arg, "dtype", arg)) for arg in args]
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), call
    assert np.linalg.norm(ours - exact) <= margin * np.linalg.norm(theirs - exact), call


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    never_too_small(patch)
    config.our_calls = spy_on(patch, "conv"), spy_on_filters(patch)
    patching.patch()
    # SciPy's tests look up which array libraries each function supports.
    for original, stand_in in patching._PAIRS:
        _capabilities()[stand_in] = _capabilities().get(original)


def _capabilities():
    from scipy._lib import _array_api

    return getattr(_array_api, "xp_capabilities_table", {})


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(f"calls of fastconv: {sum(map(len, config.our_calls))}")
