import os
import re
import signal
from unittest import mock

import numpy as np
import pytest
from support.dots import bfloat16_dot, dot  # noqa: F401
from support.kernels import unloaded_variants

import fastconv as fc
from fastconv._kernels.runtime import team

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
team.check_scratch(True)

#: What `pytest.importorskip` says, and the tests that find a package missing in another way.
MISSING_PACKAGE = re.compile(r"could not import|has __version__|needs the \w+ extra")


def pytest_addoption(parser):
    parser.addoption(
        "--all-extras", action="store_true", help="fail the tests that lack a package; do not skip"
    )


def pytest_terminal_summary(terminalreporter):
    """An emulator runs few tests, so say what they missed."""
    if os.environ.get("FASTCONV_TEST_EMULATED"):
        terminalreporter.write_line(f"kernels not loaded: {' '.join(unloaded_variants()) or 'none'}")


def _fail_if_a_package_is_missing(report, config):
    if report.skipped and config.getoption("all_extras") and MISSING_PACKAGE.search(str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"every extra must be installed: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_a_package_is_missing((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_a_package_is_missing((yield), item.config)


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
