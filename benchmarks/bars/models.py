"""The bars of whole models: speed, sizes that never repeat, loading, memory and host steps."""

from __future__ import annotations

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import fastconv as fc
from benchmarks.bars.figures import Conditions, Figure, entrant_times
from benchmarks.bars.new_sizes import each_time
from benchmarks.entrants import ours
from benchmarks.harness.checks import check_close
from benchmarks.harness.contest import onnx_runtime, race_model
from benchmarks.models import MODELS, Model, page

#: Heights and widths. RapidOCR rounds the sides of a page to multiples of 32.
SIZES = {
    "ocr-detector": random.Random(0).sample(list(itertools.product(range(256, 641, 32), repeat=2)), 80),
    "ocr-recogniser": [(48, width) for width in random.Random(0).sample(range(100, 800), 160)],
}
LEAST_RATIOS = {"resnet18": 1.75, "mobilenet-v2": 1.25}
MEMORY_WIDTHS = random.Random(0).sample(range(16, 1016), 1000)
OURS, THEIRS = "fastconv.interop.onnx", "onnxruntime"
#: Run in a new interpreter, which imports nothing of the benchmarks. Each width is one further call.
CHILD = """
import importlib, json, re, sys, time
import numpy as np
module, path, feeds, workers, widths = json.loads(sys.argv[1])
feeds = dict(np.load(feeds))
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
start = time.perf_counter()
runtime = importlib.import_module(module)
make, options = runtime.InferenceSession, runtime.SessionOptions()
options.intra_op_num_threads = workers
imported = time.perf_counter()
session = make(path, options, providers=["CPUExecutionProvider"])
session.run(None, feeds)
end, peaks = time.perf_counter(), []
for width in widths:
    session.run(None, {k: np.resize(x, (*x.shape[:-1], width)) for k, x in feeds.items()} if width else feeds)
    peaks.append(peak())
print(json.dumps({"load": end - imported, "import": imported - start, "peaks": peaks}))
"""


def models(conditions: Conditions) -> Iterator[Figure]:
    """Whole ONNX models, against the faster of ONNX Runtime and OpenVINO."""
    ratios = []
    for name in conditions.models:
        outcome = race_model(MODELS[name], conditions.setup, conditions.peers, conditions.effort)
        for figure in entrant_times(outcome, "us" if name == "silero-frame" else "ms"):
            yield replace(figure, label=f"{name}, {figure.label}")
        if outcome.ratio:
            ratios.append(outcome.ratio)
            yield Figure(f"{name}, ratio", outcome.ratio, "x", at_least=LEAST_RATIOS.get(name, 1.1))
    if ratios:
        yield Figure(f"geometric mean of {len(ratios)}", statistics.geometric_mean(ratios), "x", at_least=1.5)


def model_sizes(conditions: Conditions) -> Iterator[Figure]:
    """The OCR detector and recogniser at sizes that never repeat, after one call."""
    for name in (name for name in conditions.models if name in SIZES):
        first, *inputs = [page(*size) for size in SIZES[name]]
        own, theirs = (
            partial(side.open_session(MODELS[name].path(), conditions.setup).run, None)
            for side in (ours, onnx_runtime())
        )
        check_close(own(first), theirs(first), "float32")
        new, repeated = each_time(own, inputs, 2).T
        (rival,) = each_time(theirs, inputs, 1).T
        for feeds in inputs[::16]:
            check_close(own(feeds), theirs(feeds), "float32")
        yield Figure(
            f"{name}, {len(inputs)} sizes over repeated", new.sum() / repeated.sum(), "x", at_most=1.1
        )
        yield Figure(f"{name}, ratio", rival.sum() / new.sum(), "x", at_least=1)


def model_load(conditions: Conditions) -> Iterator[Figure]:
    """Loading a model and its first result, in a new process, against ONNX Runtime's."""
    for name in conditions.models:
        turns = [[_child(side, MODELS[name], conditions) for side in (OURS, THEIRS)] for _ in range(2)]
        own, theirs = (min(runs, key=lambda run: run["load"]) for runs in zip(*turns, strict=True))
        yield Figure(f"{name}, fastconv", 1e3 * own["load"], "ms")
        yield Figure(f"{name}, over ONNX Runtime's", own["load"] / theirs["load"], "x", at_most=2)
        with_imports = (own["load"] + own["import"]) / (theirs["load"] + theirs["import"])
        yield Figure(f"{name}, the same with the imports", with_imports, "x")


def model_memory(conditions: Conditions) -> Iterator[Figure]:
    """Peak resident memory of a process that runs a model, against ONNX Runtime's; and over 1,000 sizes."""
    for name in conditions.models:
        own, theirs = (
            _child(side, MODELS[name], conditions, [0] * 3)["peaks"][-1] for side in (OURS, THEIRS)
        )
        yield Figure(f"{name}, fastconv", own, "MB")
        yield Figure(f"{name}, over ONNX Runtime's", own / theirs, "x", at_most=1.5)
    if (name := "ocr-recogniser") in conditions.models:
        peaks = _child(OURS, MODELS[name], conditions, MEMORY_WIDTHS)["peaks"]
        yield Figure(f"{name}, after 1,000 widths", peaks[-1], "MB")
        yield Figure(f"{name}, over that after 250", peaks[-1] / peaks[249], "x", at_most=1.1)


def model_host_steps(conditions: Conditions) -> Iterator[Figure]:
    """The most elements that any step outside the kernels touches, in each model."""
    for name in conditions.models:
        plan = fc.explain(fc.Network.from_onnx(MODELS[name].path()), **MODELS[name].feeds())
        sizes = [step.elements for step in plan.steps if step.is_host]
        yield Figure(f"{name}, host steps", len(sizes), "")
        yield Figure(f"{name}, the largest", max(sizes, default=0), "", None if name == "piper" else 1000)


def _child(module: str, model: Model, conditions: Conditions, widths: Sequence[int] = ()) -> dict:
    """What `CHILD` measures with that runtime. A width of 0 leaves the inputs as they are."""
    onnx_runtime()  # turns its telemetry off, for children too
    with tempfile.NamedTemporaryFile(suffix=".npz") as feeds:
        np.savez(feeds, **model.feeds())
        feeds.flush()
        request = json.dumps([module, str(model.path()), feeds.name, conditions.setup.workers, widths])
        command = [sys.executable, "-c", CHILD, request]
        environment = {**os.environ, "FASTCONV_ISA": conditions.isa}
        return json.loads(subprocess.check_output(command, cwd=Path(fc.__file__).parents[1], env=environment))


MODEL_BARS = {
    bar.__name__.replace("_", "-"): bar
    for bar in (models, model_sizes, model_load, model_memory, model_host_steps)
}
