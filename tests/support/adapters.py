"""Shows what reaches fastconv through an adapter. As a pytest plugin, puts ours into SciPy's own tests."""

import pytest
import scipy.ndimage
import scipy.signal

import fastconv as fc
from fastconv import ndimage, signal
from fastconv.interop import _filter


def spy_on(monkeypatch, name):
    """A list that gets the arguments and options of each call of a public function."""
    calls, function = [], getattr(fc, name)

    def spy(*args, **options):
        calls.append((args, options))
        return function(*args, **options)

    monkeypatch.setattr(fc, name, spy)
    return calls


def never_too_small(monkeypatch):
    monkeypatch.setattr(_filter, "LEAST_NANOSECONDS", 0)
    monkeypatch.setattr(signal, "_beats_direct_sums", lambda *_: True)
    monkeypatch.setattr(ndimage, "_repays_integers", lambda *_: True)
    return spy_on(monkeypatch, "conv")


class _Frozen:
    def __init__(self, module):
        vars(self).update(vars(module))


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.conv_calls = never_too_small(patch)
    for ours, theirs in ((signal, scipy.signal), (ndimage, scipy.ndimage)):
        patch.setattr(ours, "_scipy", _Frozen(theirs))
        for name in ours.__all__:
            patch.setattr(theirs, name, getattr(ours, name))
            # SciPy's tests look up which array libraries each function supports.
            _capabilities()[getattr(ours, name)] = _capabilities().get(getattr(ours._scipy, name))


def _capabilities():
    from scipy._lib import _array_api

    return getattr(_array_api, "xp_capabilities_table", {})


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(f"calls of fastconv: {len(config.conv_calls)}")
