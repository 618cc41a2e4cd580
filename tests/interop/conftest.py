import pytest
from support.adapters import never_too_small, spy_on, spy_on_filters


@pytest.fixture
def conv_calls(monkeypatch):
    """The calls that reach `fc.conv` or a filter. None goes to SciPy for its size alone."""
    never_too_small(monkeypatch)
    return spy_on_filters(monkeypatch, spy_on(monkeypatch, "conv"))


@pytest.fixture
def filter_calls(monkeypatch):
    """The same for the filters' own kernels."""
    never_too_small(monkeypatch)
    return spy_on_filters(monkeypatch)
