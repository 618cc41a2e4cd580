"""How many threads a pass takes, and how busy they are."""

from typing import Generic, NamedTuple, TypeVar

from fastconv._core.machine import Machine
from fastconv._heuristics import costs

#: No task should take longer, since Ctrl-C is seen only between them: about a tenth of a second.
LONGEST_TASK_CYCLES = 200_000_000
CACHE_LINE = 64
B = TypeVar("B", covariant=True)


class Schedule(NamedTuple, Generic[B]):
    """How one problem's tasks run on one machine. Nothing here may change a result's bits."""

    blocks: B  #: the solver's own record of how it cut the work
    workers: int  #: threads that work
    scratch_bytes: int  #: per worker; a multiple of the cache line
    shared_bytes: int = 0  #: workspace that does not depend on the workers
    balance: float = 1.0  #: share of the workers' time spent working
    most_tasks: int = 1  #: the most tasks that the config allows to run side by side
    intermediate_bytes: int = 0  #: the most that whole arrays between a chain's layers take at once

    @property
    def workspace_bytes(self) -> int:
        return self.workers * self.scratch_bytes + self.shared_bytes


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(a: int, b: int) -> int:
    return (a + (b - 1)) // b * b


def even_block(total: int, most: int, unit: int = 1) -> int:
    """The multiple of `unit` that cuts `total` most evenly into as few blocks as `most` allows."""
    units = ceil_div(total, unit)
    return ceil_div(units, ceil_div(units, max(1, most // unit))) * unit


def thread_balance(tasks: int, threads: int) -> float:
    """Share of the threads' time spent working when equal tasks are dealt out evenly."""
    return tasks / (ceil_div(tasks, threads) * threads) if tasks else 1.0


def useful_threads(cycles: float, machine: Machine) -> int:
    """One thread, unless the work repays waking the team; then as many as it keeps busy."""
    return 1 if cycles < 3 * costs.TEAM_CYCLES else min(machine.threads, int(cycles // costs.TEAM_CYCLES))
