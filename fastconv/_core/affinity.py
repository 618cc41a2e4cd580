"""The CPUs that the calling thread may run on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


def own_cpus() -> frozenset[int]:
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return frozenset(cpus)


@contextmanager
def kept_affinity() -> Iterator[None]:
    """Undo OpenMP's binding of the caller, which its later threads, children and libraries would inherit."""
    before = own_cpus()
    try:
        yield
    finally:
        if hasattr(os, "sched_setaffinity") and own_cpus() != before:
            os.sched_setaffinity(0, before)
