import sys

import emulated_cupy
import pytest
from support.gpu import missing_gpu


@pytest.fixture
def gpu():
    """CuPy, on a real device."""
    if missing_gpu():
        pytest.skip(missing_gpu())
    return sys.modules["cupy"]


@pytest.fixture
def torch(gpu):
    """PyTorch, on a real device."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.fixture
def cupy(monkeypatch, tmp_path):
    """CuPy if there is a GPU, and otherwise its emulation."""
    if missing_gpu():
        if not emulated_cupy.can_compile():
            pytest.skip("needs a GPU, or GCC 12 or later with C++ to emulate one")
        monkeypatch.setitem(sys.modules, "cupy", emulated_cupy.cupy)
        monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "kernels"))
    return sys.modules["cupy"]
