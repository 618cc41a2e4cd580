"""Runs a test's program in a new interpreter, where it may set limits, hang or crash."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import fastconv

FOLDERS = (Path(fastconv.__file__).parents[1], Path(__file__).parents[1])


def run_python(program, timeout=120, **environment):
    """What the program prints, if it ends well. It can import fastconv and this package."""
    path = os.pathsep.join([*map(str, FOLDERS), os.environ.get("PYTHONPATH", "")])
    if os.environ.get("FASTCONV_TEST_EMULATED"):
        pytest.skip("QEMU does not follow a process into its children, and Bochs takes minutes to start one")
    done = subprocess.run(
        [sys.executable, "-P", "-X", "faulthandler", "-c", textwrap.dedent(program)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout.strip()
