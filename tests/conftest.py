import os
import signal
from unittest import mock

import numpy as np
import pytest
from support.dots import bfloat16_dot, dot  # noqa: F401

import fastconv as fc
from fastconv._kernels.runtime import team

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
team.check_scratch(True)


@pytest.fixture(scope="session", autouse=True)
def _private_cache_folder(tmp_path_factory):
    """No test, nor any process that it starts, reads or writes the user's tuning database."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTCONV_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _own_environment():
    """A Dask cluster sets `OMP_NUM_THREADS` in the process that starts it. Later tests inherit it."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """A tuning folder for this test alone. It does not exist yet."""
    monkeypatch.setenv("FASTCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=fc.available_isas())
def isa(request):
    """Runs a test on every instruction set that this machine has."""
    with fc.config_context(isa=request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def ctrl_c():
    """SIGINT raises `KeyboardInterrupt`. A process that a shell started in the background ignores it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
