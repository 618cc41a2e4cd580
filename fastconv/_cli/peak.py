"""Measures the multiply-add peak of this CPU."""

import os
import threading
import time
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from fastconv import _kernels, get_config

_ROUNDS = 500_000
_TRIES = 40  # a shared core is at its best only now and then


def measure_peak(dtype: DTypeLike = "float32", workers: int = 1) -> float:
    """GFLOP/s of `workers` threads that do nothing but multiply-adds, under the ``isa`` setting."""
    saturate = _kernels.load("primitives/gemm_tile", get_config()["isa"], np.dtype(dtype).name).saturate
    together = threading.Barrier(workers)
    rates = np.zeros((_TRIES, workers))

    def work(thread: int) -> None:
        with suppress(AttributeError, OSError):  # the caller may have pinned itself to one core
            os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
        for attempt in range(_TRIES):
            together.wait()
            start = time.perf_counter()
            operations, _ = saturate(_ROUNDS)
            rates[attempt, thread] = operations / (time.perf_counter() - start) / 1e9

    threads = [threading.Thread(target=work, args=(thread,)) for thread in range(workers)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return float(rates.sum(axis=1).max())
