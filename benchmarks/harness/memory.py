"""How much memory a call takes beyond its arrays, measured in a new process so that no scratch is reused."""

from __future__ import annotations

import importlib
import multiprocessing
import re
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import fastconv as fc

Prepare = Callable[[], Callable[[], np.ndarray]]


def scratch_bytes(prepare: Prepare) -> int:
    """The peak that the first call of `prepare()` adds, less its result. `prepare` must pickle."""
    return _in_new_process(_measure, prepare)


def resident_bytes(prepare: Callable[[], Callable[[], object]], calls: int) -> int:
    """The resident peak that so many calls of `prepare()` add."""
    return _in_new_process(_measure_resident, prepare, calls)


def _in_new_process(measure: Callable[..., int], *arguments: object) -> int:
    settings = {name: fc.get_config()[name] for name in ("isa", "workers")}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments, settings).result()


def _measure_resident(
    prepare: Callable[[], Callable[[], object]], calls: int, settings: dict[str, Any]
) -> int:
    with fc.config_context(**settings):
        call, before = prepare(), _restarted_peak()
        for _ in range(calls):
            call()
    return _peak_resident_bytes() - before


def _measure(prepare: Prepare, settings: dict[str, Any]) -> int:
    """Tracing misses what C code allocates, and the resident size what is never touched: take the larger."""
    importlib.import_module("scipy.fft")  # a solver may load it, and code is not scratch
    with fc.config_context(**settings):
        call, before = prepare(), _restarted_peak()
        tracemalloc.start()
        result = call()
        traced = tracemalloc.get_traced_memory()[1]
        resident = _peak_resident_bytes() - before - tracemalloc.get_tracemalloc_memory()
    return max(traced, resident, result.nbytes) - result.nbytes


def _restarted_peak() -> int:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return _peak_resident_bytes()


def _peak_resident_bytes() -> int:
    """Zero where there is no /proc."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else 0
