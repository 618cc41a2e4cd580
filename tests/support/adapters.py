"""Shows what reaches fastconv through an adapter. As a pytest plugin, puts ours into SciPy's own tests."""

from types import SimpleNamespace

import pytest

import fastconv as fc
from fastconv._api import filters
from fastconv.interop import scipy as patching
from fastconv.interop._scipy import convolutions, fir, handover


def spy_on(monkeypatch, name):
    """A list that gets the arguments and options of each call of a public function."""
    calls, function = [], getattr(fc, name)

    def spy(*args, **options):
        calls.append((args, options))
        return function(*args, **options)

    monkeypatch.setattr(fc, name, spy)
    return calls


def spy_on_filters(monkeypatch):
    """A list that gets the name of each compiled filter that runs."""
    calls = []
    for name in ("separable", "window", "resampled"):

        def run(*args, name=name, compiled=getattr(filters, name)):  # noqa: B008
            calls.append(name)
            return compiled.run(*args)

        monkeypatch.setattr(filters, name, SimpleNamespace(run=run))
    return calls


def never_too_small(monkeypatch):
    monkeypatch.setattr(handover, "LEAST_NANOSECONDS", 0)
    monkeypatch.setattr(convolutions, "_beats_direct_sums", lambda *_: True)
    monkeypatch.setattr(fir, "_LEAST_PERIODS", 0)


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
