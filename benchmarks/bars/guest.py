"""Calls on a crowded machine and at ten times their usual size, and what crowds it."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import fastconv as fc
from benchmarks.harness.cases import random_array

Call = Callable[[], Any]


def conv(channels: int, size: tuple[int, ...], kernel: int = 3, batch: int = 1, groups: int = 1) -> Call:
    w = random_array((channels, channels // groups, *[kernel] * len(size)), seed=0)
    layer = fc.Conv(w, padding="same", groups=groups, channels_last=True)
    return partial(layer, random_array((batch, *size, channels), seed=1))


def lstm(hidden: int, steps: int) -> Call:
    shapes = {"weight_ih": (4 * hidden, 64), "weight_hh": (4 * hidden, hidden)}
    weights = {name: random_array(shape, seed=0) / shape[1] ** 0.5 for name, shape in shapes.items()}
    return partial(fc.LSTM(weights), random_array((steps, 1, 64), seed=1))


def short_and_long_calls() -> dict[str, Call]:
    return {
        "depthwise 28x28": conv(96, (28, 28), groups=96),
        "3x3 56x56": conv(64, (56, 56)),
        "3x3 56x56 batch 16": conv(64, (56, 56), batch=16),
        "lstm 256": lstm(256, 50),
        "lstm 512": lstm(512, 50),
    }


#: Each makes a call with `scale` times the work.
GROWING: dict[str, Callable[[int], Call]] = {
    "batch": lambda scale: conv(64, (56, 56), batch=8 * scale),
    "image": lambda scale: conv(64, (224 * scale, 112)),
    "kernel": lambda scale: conv(16, (16000,), kernel=31 * scale),
    "sequence": lambda scale: lstm(256, 200 * scale),
}


def median_time(call: Call, seconds: float = 0.4) -> float:
    """With the threads wherever the system puts them, unlike in the race."""
    call()
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    program = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    processes = [subprocess.Popen([sys.executable, "-S", "-c", program]) for _ in range(count)]
    try:
        time.sleep(0.2)
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
