"""An adapter whose host is missing names the extra that brings it."""

import tomllib
from pathlib import Path

from support.processes import run_python

HOSTS = ("torch", "onnx", "dask")


def test_a_missing_host_names_its_extra():
    program = f"""
        import importlib, sys
        sys.modules.update(dict.fromkeys({HOSTS}))
        import fastconv.interop, fastconv.ndimage
        for host in {HOSTS}:
            try:
                importlib.import_module("fastconv.interop." + host)
            except ImportError as error:
                print(error)
    """
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for host, line in zip(HOSTS, run_python(program).splitlines(), strict=True):
        assert line.endswith(f"pip install 'fastconv[{host}]'")
        assert project["optional-dependencies"][host][0].startswith(host)
