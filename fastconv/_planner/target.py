"""Where a node runs: the machine under the settings in force, its solvers, and the threads."""

from collections.abc import Iterable

from fastconv._core import checks, settings
from fastconv._core.machine import cpu_name, default_threads, usable_cpus
from fastconv._core.problem import Problem
from fastconv._graph.graph import Node
from fastconv._graph.values import Value
from fastconv._kernels.runtime.team import HAS_OPENMP, max_threads
from fastconv._solvers.target import Target

#: Up to this many workers, or four for each CPU, are started as asked.
ALWAYS_GRANTED = 16


def this_cpu() -> Target:
    machine, limit = settings.current_machine(), settings.current().workspace_limit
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
