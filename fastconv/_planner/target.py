"""Where a node runs: the machine under the settings in force, its solvers, and the threads."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fastconv._core import checks, settings
from fastconv._core.dtypes import Array
from fastconv._core.machine import Machine, cpu_name, default_threads, this_machine, usable_cpus
from fastconv._core.problem import Problem
from fastconv._graph.graph import Graph, Node
from fastconv._graph.values import Value
from fastconv._kernels.runtime.team import HAS_OPENMP, max_threads
from fastconv._solvers.builder import Builder
from fastconv._solvers.registry import FAMILIES, Family

#: Up to this many workers, or four for each CPU, are started as asked.
ALWAYS_GRANTED = 16


@dataclass(frozen=True)
class Target:
    """The CPU. `_cuda.target.Gpu` overrides what is different on a device."""

    name: str  #: as the tuning database knows it, like `isa`
    machine: Machine  #: the CPU that runs the program, with one thread
    limit: int | None  #: ``workspace_limit``

    @property
    def isa(self) -> str:
        return self.machine.isa

    def problem_of(self, node: Node) -> Problem:
        """As its solvers see it. Raises if the node cannot run here."""
        return node.problem

    def family(self, problem: Problem) -> Family:
        return FAMILIES[problem.kind]

    def checked_method(self, kind: str, method: object) -> str:
        return checked_method(kind, method)

    def builder(self, graph: Graph) -> Builder:
        return Builder(graph, self.machine, settings.current().flush_denormals)

    def upload(self, array: Array) -> Any:
        return array

    def download(self, array: Any) -> Any:
        return array

    def repeats(self, cycles: float) -> int:
        """The runs of about so many cycles that the tuner times as one."""
        return 1

    def wait(self) -> None:
        """Until all that has been started is done."""


def this_cpu() -> Target:
    current = settings.current()
    machine, limit = this_machine(current.chosen_isa()), current.workspace_limit
    return Target(cpu_name(), machine if limit is None else machine._replace(workspace_limit=limit), limit)


def target_for(values: Iterable[Value | None]) -> Target:
    """The device of the first that is on one, or else the CPU."""
    cpu = this_cpu()
    for value in values:
        if value is not None and value.spec.device is not None:
            from fastconv._cuda.kernels import device_of
            from fastconv._cuda.target import Gpu

            return Gpu(device_of(value.spec.device).name, cpu.machine, cpu.limit, value.spec.device)
    return cpu


def checked_method(kind: str, method: object) -> str:
    return checks.choice("method", method, FAMILIES[kind].methods)


def target_of(node: Node) -> tuple[Target, Problem, str]:
    """Also the node's problem there, and what its `method` stands for."""
    target = target_for(node.values)
    problem = target.problem_of(node)
    method = target.checked_method(problem.kind, node.op.method)
    return target, problem, settings.current().chosen_method(method)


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
