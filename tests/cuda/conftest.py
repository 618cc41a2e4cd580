import sys
from functools import cache

import emulated_cupy
import pytest


@cache
def missing_gpu():
    """Why there is no GPU to test on; None if there is one."""
    try:
        import cupy

        cupy.zeros(1)
    except (ImportError, RuntimeError) as error:
        return f"needs CuPy and a CUDA device: {error}"
    return None


@pytest.fixture
def gpu():
    """CuPy, on a real device."""
    if missing_gpu():
        pytest.skip(missing_gpu())
    return sys.modules["cupy"]


@pytest.fixture
def cupy(monkeypatch):
    """CuPy if there is a GPU, and otherwise its emulation."""
    if missing_gpu():
        if not emulated_cupy.can_compile():
            pytest.skip("needs a GPU, or GCC 12 or later with C++ to emulate one")
        monkeypatch.setitem(sys.modules, "cupy", emulated_cupy)
    return sys.modules["cupy"]
