"""Where a node runs: the machine under the settings in force, its solvers, and the threads."""

from typing import NamedTuple

from fastconv._core import checks, settings
from fastconv._core.machine import Machine, cpu_name, default_threads, this_machine, usable_cpus
from fastconv._core.problem import Problem
from fastconv._graph.graph import Node
from fastconv._kernels.runtime.team import HAS_OPENMP, max_threads
from fastconv._solvers.registry import FAMILIES, Family

#: Up to this many workers, or four for each CPU, are started as asked.
ALWAYS_GRANTED = 16


class Target(NamedTuple):
    name: str  #: as the tuning database knows it
    machine: Machine  #: with one thread
    limit: int | None  #: ``workspace_limit``

    def family(self, problem: Problem) -> Family:
        return FAMILIES[problem.kind]


def this_cpu() -> Target:
    current = settings.current()
    machine, limit = this_machine(current.chosen_isa()), current.workspace_limit
    return Target(cpu_name(), machine if limit is None else machine._replace(workspace_limit=limit), limit)


def checked_method(kind: str, method: object) -> str:
    return checks.choice(
        "method", method, ["auto", "direct", *(solver.name for solver in FAMILIES[kind].solvers)]
    )


def target_of(node: Node) -> tuple[Target, str]:
    """Also what its `method` stands for."""
    return this_cpu(), settings.current().chosen_method(checked_method(node.problem.kind, node.op.method))


def thread_count(workers: object) -> int:
    """The threads that a ``workers`` argument stands for."""
    count = checks.worker_count(workers) or settings.current().workers
    if count is None:
        return min(default_threads(), max_threads())
    if count < 0:
        cpus = usable_cpus()
        if count < -cpus:
            raise ValueError(f"workers must not be less than {-cpus} with {cpus} usable CPUs, got {count}")
        count += cpus + 1
    if count > ALWAYS_GRANTED:  # OpenMP ends the process if it cannot start a thread
        count = min(count, max(ALWAYS_GRANTED, 4 * usable_cpus()))
    return count if HAS_OPENMP else 1
