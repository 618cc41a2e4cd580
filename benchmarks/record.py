"""Measure the figures that the manual shows, into docs/figures.json. Nothing else may be running.

Each run has a process of its own, and replaces its earlier figures as soon as it ends.
"""

from __future__ import annotations

import argparse
import json
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import ROOT
from benchmarks.harness.options import names_among
from fastconv._core.machine import cpu_name

FIGURES = ROOT / "docs" / "figures.json"
PACKAGES = ("numpy", "scipy", "torch", "onnxruntime", "openvino", "opencv-python-headless", "scikit-image")
_RACE = "race --rounds 5 --time 0.02"
_OTHER_TYPE = "race --rounds 2 --time 0.01 --dtype"
#: The arguments of ``python -m benchmarks`` for each run.
RUNS = {
    "models": "bars models --rounds 7",
    **{name: f"bars {name}" for name in ("model-sizes", "model-load", "model-memory", "quantized-models")},
    **{
        name: f"bars {name} --rounds 3"
        for name in ("torch-compile", "torch-compile-training", "torch-accelerate")
    },
    **{name: f"bars {name} --peers torch" for name in ("training", "stream-codec")},
    "forward": _RACE,
    "nchw": "race --rounds 3 --time 0.02 --layout nchw -f dense,grouped,depthwise,transposed",
    "gradients": "race --rounds 3 --time 0.02 --pass gradients",
    "int8": f"{_RACE} --dtype int8 -f dense,grouped,depthwise",
    "float64": f"{_OTHER_TYPE} float64",
    **{name: f"bars {name} --quick" for name in ("scipy-ndimage", "opencv", "scipy-signal", "scikit-image")},
    "overheads": "bars overhead step new-sizes new-widths import-time scipy-small",
    "kernels": "bars peak epilogues chain winograd-zeros",
    "many-cores": "bars network-balance",
}


def _rounded(value: float | None) -> float | None:
    return value and float(f"{value:.3g}")


def _rows(document: dict[str, Any]) -> dict[str, Any]:
    """A figure is [bar, label, value, unit]; a case is [family, name, solver, seconds, {peer: seconds}]."""
    if "figures" in document:
        rows = [[f["bar"], f["label"].strip(), _rounded(f["value"]), f["unit"]] for f in document["figures"]]
        return {"figures": rows}
    cases = [case for case in document["cases"] if case["ratio"]]
    fastest = [min(case["peer_seconds"].items(), key=lambda item: item[1]) for case in cases]
    return {
        "cases": [
            [
                case["family"],
                case["name"],
                case["solver"],
                _rounded(case["seconds"]),
                {peer: _rounded(seconds)},
            ]
            for case, (peer, seconds) in zip(cases, fastest, strict=True)
        ]
    }


def _store(path: Path, name: str, document: dict[str, Any]) -> None:
    """Figures of another machine are dropped, so that the file describes one."""
    machine = {"cpu": cpu_name(), "isa": document["isa"], "threads": document["workers"]}
    machine |= {"python": platform.python_version(), **{package: version(package) for package in PACKAGES}}
    old = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    runs = old["runs"] if old.get("machine") == machine else {}
    runs[name] = {"command": f"python -m benchmarks {RUNS[name]}", **_rows(document)}
    whole = {"format": 1, "machine": machine, "runs": {own: runs[own] for own in RUNS if own in runs}}
    text = re.sub(r"\n {5,}|\n {4}(?=\])", " ", json.dumps(whole, indent=1))  # a row to a line
    (partial := path.with_suffix(".partial")).write_text(text + "\n", encoding="utf-8")
    partial.replace(path)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks record", description=__doc__)
    parser.add_argument(
        "runs", nargs="*", type=names_among(RUNS), help=f"some of {' '.join(RUNS)} (default: all)"
    )
    parser.add_argument("--into", type=Path, default=FIGURES, metavar="FILE")
    args, failed = parser.parse_args(argv), []
    for name in [name for names in args.runs for name in names] or RUNS:
        command = [sys.executable, "-m", "benchmarks", *shlex.split(RUNS[name]), "--json"]
        printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout
        document = json.loads(printed) if printed else {"errors": "it printed nothing"}
        if document.get("errors") or any(case["errors"] for case in document.get("cases", ())):
            failed.append(name)
        else:
            _store(args.into, name, document)
    if failed:
        print(f"not stored, since a measurement failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))
