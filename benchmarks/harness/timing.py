"""How calls are timed: pinned threads, interleaved rounds, and each entrant's best median."""

from __future__ import annotations

import gc
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.entrants import Entrant

PAUSE = 0.03  # lets the last entrant's threads stop spinning
SHORTEST_SAMPLE = 50e-6  # quicker calls are timed in runs, to hide the clock's own cost


@dataclass(frozen=True)
class Effort:
    """Each entrant gets `rounds` turns of about `seconds`."""

    rounds: int = 5
    seconds: float = 0.08


QUICK = Effort(rounds=2, seconds=0.025)


@contextmanager
def pinned_threads() -> Iterator[None]:
    """Keep the caller on one CPU and every other thread off it, where the system allows.

    Thread pools must exist already: a thread started inside inherits the caller's one CPU.
    """
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cpus) < 2:
        yield
        return
    caller = threading.get_native_id()
    _set_affinity(lambda thread: cpus[:1] if thread == caller else cpus[1:])
    try:
        yield
    finally:
        _set_affinity(lambda thread: cpus)


def best_times(entrants: Sequence[Entrant], effort: Effort) -> list[float]:
    """Seconds per call of each entrant, all of which have run before."""
    medians: list[list[float]] = [[] for _ in entrants]
    gc.disable()
    try:
        with pinned_threads():
            for _ in range(effort.rounds):
                for entrant, own in zip(entrants, medians, strict=True):
                    time.sleep(PAUSE)
                    with entrant.context():
                        own.append(_median_time(entrant.call, effort.seconds))
    finally:
        gc.enable()
    return [min(own) for own in medians]


def _set_affinity(cpus_of: Callable[[int], list[int]]) -> None:
    for task in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(task.name), cpus_of(int(task.name)))


def _median_time(call: Callable[[], object], seconds: float) -> float:
    """Sample for `seconds`, or for up to four times as long to reach three samples."""
    samples: list[float] = []
    calls, spent = 1, 0.0
    while spent < (seconds if len(samples) >= 3 else 4 * seconds):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        elapsed = time.perf_counter() - start
        spent += elapsed
        samples.append(elapsed / calls)
        if elapsed < SHORTEST_SAMPLE:
            calls *= 2
    return statistics.median(samples)
