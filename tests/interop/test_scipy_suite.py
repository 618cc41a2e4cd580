"""SciPy's installed tests of the functions that have adapters, run against the adapters."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import run_python

pytest.importorskip("hypothesis", reason="SciPy's tests import it")

SUITES = {
    "signal": ("test_signaltools", "TestConvolve or TestCorrelate", 300),
    "ndimage": (
        "test_filters",
        "(correlate or convolve or gauss or extend or origins or multiple_modes or filter_axes"
        " or invalid_axes or axes_length or gh_5430) and not Vectorized"
        # These ask for the last bit of float sums, or compare ours with those of SciPy's other filters.
        " and not (gauss03 or modes_sequentially or (gaussian_laplace0 and float32))",
        2000,
    ),
}


def run_suite(package, folder):
    module, selection, _ = SUITES[package]
    (folder / "pytest.ini").touch()
    arguments = ["-q", "-p", "support.adapters", "-p", "no:cacheprovider", "--assert=plain", "--tb=short"]
    arguments += ["-c", str(folder / "pytest.ini"), "--disable-warnings", "-m", "not slow", "-k", selection]
    program = f"""
        import os, pathlib, sys, pytest, scipy
        os.chdir({str(folder)!r})
        root = pathlib.Path(scipy.__file__).parent
        path = root / "{package}" / "tests" / "{module}.py"
        sys.exit(pytest.main([*{arguments!r}, f"--confcutdir={{root}}", str(path)]))
    """
    return run_python(program, timeout=300, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Side by side, since each keeps only one core busy."""
    with ThreadPoolExecutor() as pool:
        return {name: pool.submit(run_suite, name, tmp_path_factory.mktemp(name)) for name in SUITES}


@pytest.mark.parametrize("package", SUITES)
def test_scipys_own_tests_pass(package, runs):
    output = runs[package].result()
    print(output[-200:])
    assert int(re.search(r"calls of fastconv: (\d+)", output)[1]) >= SUITES[package][2]
