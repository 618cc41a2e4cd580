"""SciPy's installed tests of the functions that have adapters, run against the adapters."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import run_python

pytest.importorskip("hypothesis")

SUITES = {
    "convolutions": (
        "signal/tests/test_signaltools",
        # That one asks for the last bit of SciPy's own resampler.
        "(Convolve or TestCorrelate or LinearFilter or Decimate or Resample) and not complex_fir_dlti",
        300,
    ),
    "upfirdn": ("signal/tests/test_upfirdn", "", 100),
    "savgol": ("signal/tests/test_savitzky_golay", "", 3),
    "filters": ("ndimage/tests/test_filters", "not Vectorized", 2000),
    "morphology": ("ndimage/tests/test_morphology", "grey or tophat or gradient", 30),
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
        path = root / "{module}.py"
        sys.exit(pytest.main([*{arguments!r}, f"--confcutdir={{root}}", str(path)]))
    """
    return run_python(program, timeout=300, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Side by side, since each keeps only one core busy."""
    with ThreadPoolExecutor(2) as pool:
        return {name: pool.submit(run_suite, name, tmp_path_factory.mktemp(name)) for name in SUITES}


@pytest.mark.parametrize("package", SUITES)
def test_scipys_own_tests_pass(package, runs):
    output = runs[package].result()
    print(output[-200:])
    assert int(re.search(r"calls of fastconv: (\d+)", output)[1]) >= SUITES[package][2]
