import pytest
from support.adapters import never_too_small


@pytest.fixture
def conv_calls(monkeypatch):
    """The calls that reach `fc.conv`. The SciPy adapters hand none to SciPy for its size alone."""
    return never_too_small(monkeypatch)
