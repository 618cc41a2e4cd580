"""How work is dealt out to threads."""

from typing import Any, NamedTuple

from fastconv._core.machine import Machine

#: Waking a team and waiting for it again.
TEAM_CYCLES = 6_000
#: Work between two looks for Ctrl-C: about a tenth of a second.
BURST_CYCLES = 300_000_000
CACHE_LINE = 64


class Schedule(NamedTuple):
    """How one problem's tasks run on one machine. Nothing here may change a result's bits."""

    workers: int  #: threads that work
    scratch_bytes: int  #: per worker; a multiple of the cache line
    shared_bytes: int = 0  #: workspace that does not depend on the workers
    burst: int = 1  #: tasks that a worker runs between two looks for Ctrl-C
    balance: float = 1.0  #: share of the workers' time spent working
    blocks: Any = None  #: the solver's own record of how it cut the work
    pieces: int = 1  #: the most tasks that the config allows to run side by side
    intermediate_bytes: int = 0  #: the most that whole arrays between a chain's layers take at once

    @property
    def workspace_bytes(self) -> int:
        return self.workers * self.scratch_bytes + self.shared_bytes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


def even_block(total: int, most: int, unit: int = 1) -> int:
    """The multiple of `unit` that cuts `total` most evenly into as few blocks as `most` allows."""
    units = ceil_div(total, unit)
    return ceil_div(units, ceil_div(units, max(1, most // unit))) * unit


def thread_balance(tasks: int, threads: int) -> float:
    """Share of the threads' time spent working when equal tasks are dealt out evenly."""
    return tasks / (ceil_div(tasks, threads) * threads) if tasks else 1.0


def useful_threads(cycles: float, machine: Machine) -> int:
    """One thread, unless the work repays waking the team; then as many as it keeps busy."""
    return 1 if cycles < 3 * TEAM_CYCLES else min(machine.threads, int(cycles // TEAM_CYCLES))


def burst_of(task_cycles: float) -> int:
    return max(1, int(BURST_CYCLES // max(task_cycles, 100)))
