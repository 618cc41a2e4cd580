"""Turns a problem into a plan: first the arithmetic, at one thread; then the schedule."""

import sys
from collections.abc import Hashable
from typing import Any

from fastconv._core import checks, settings
from fastconv._core.cache import BoundedCache
from fastconv._core.machine import Machine, this_machine, usable_cpus
from fastconv._kernels.team import HAS_OPENMP, max_threads
from fastconv._planner.plan import Choice, Plan
from fastconv._solvers import REGISTRY
from fastconv._solvers.protocol import Problem, Solver, Target

__all__ = ["Plan", "checked_method", "circumstances", "plan_for", "thread_count"]

_plans: BoundedCache[tuple[Any, ...], Plan] = BoundedCache(512)


def circumstances() -> Hashable:
    """All that a plan depends on besides a call's arguments. It is part of every fast path's key."""
    return settings.current(), max_threads()


def thread_count(workers: object) -> int:
    """The threads that a ``workers`` argument stands for."""
    count = checks.worker_count(workers) or settings.current().workers
    if count is None:
        return min(usable_cpus(), max_threads())
    if count < 0:
        cpus = usable_cpus()
        if count < -cpus:
            raise ValueError(f"workers must not be less than {-cpus} with {cpus} usable CPUs, got {count}")
        count += cpus + 1
    return count if HAS_OPENMP else 1


def checked_method(kind: str, method: object) -> str:
    return checks.choice("method", method, ["auto", "direct", *(solver.name for solver in REGISTRY[kind])])


def plan_for(problem: Problem, method: object = "auto", workers: object = None) -> Plan:
    """The plan of a problem under the current settings. Checks `method` and `workers`."""
    method = checked_method(problem.kind, method)
    threads = thread_count(workers)
    key = (problem, method, threads, settings.current())
    return _plans.get(key) or _plans.keep(key, _new_plan(problem, method, threads))


def _new_plan(problem: Problem, method: str, threads: int) -> Plan:
    current = settings.current()
    machine = this_machine(current.chosen_isa())
    if current.workspace_limit is not None:
        machine = machine._replace(workspace_limit=current.workspace_limit)
    choices, declined = _survey(problem, machine)
    choice = _choose(problem, method, machine, choices, declined)
    schedule = choice.solver.schedule(problem, choice.config, machine._replace(threads=threads))
    fewer = threads
    while schedule.workspace_bytes > machine.workspace_limit:
        fewer = max(1, min(fewer, schedule.workers) - 1)
        schedule = choice.solver.schedule(problem, choice.config, machine._replace(threads=fewer))
    team = threads if schedule.workers > 1 else 1
    target = Target(machine, problem.dtype, schedule, team, current.flush_denormals)
    plan = Plan(problem, choice, target, tuple(choices), declined)
    # Nobody listens to a logger if logging is not imported, and importing it takes milliseconds.
    if logging := sys.modules.get("logging"):
        logging.getLogger("fastconv").debug(
            "%s: %s %s, %d workers, %d bytes of workspace",
            *(problem, plan.method, plan.config, plan.workers, plan.workspace_bytes),
        )
    return plan


def _survey(problem: Problem, machine: Machine) -> tuple[dict[str, Choice], dict[str, str]]:
    """The default of each solver that applies, and the reason of each that does not."""
    choices, declined = {}, {}
    for solver in REGISTRY[problem.kind]:
        reason = solver.decline(problem, machine)
        if reason is None:
            config = solver.default_config(problem, machine)
            reason = _over_limit(solver, problem, config, machine)
        if reason is None:
            choices[solver.name] = Choice(solver, config)
        else:
            declined[solver.name] = reason
    return choices, declined


def _over_limit(solver: Solver[Any, Any], problem: Problem, config: Any, machine: Machine) -> str | None:
    if settings.current().workspace_limit is None:
        return None
    needed = solver.schedule(problem, config, machine).workspace_bytes
    if needed <= machine.workspace_limit:
        return None
    return f"needs {needed} bytes of workspace, but workspace_limit is {machine.workspace_limit}"


def _choose(
    problem: Problem, method: str, machine: Machine, choices: dict[str, Choice], declined: dict[str, str]
) -> Choice:
    if method in declined:
        raise ValueError(f"method={method!r} does not apply: {declined[method]}")
    if method in choices:
        return choices[method]
    allowed = [choice for choice in choices.values() if method == "auto" or choice.solver.direct]
    if not allowed:
        reasons = "; ".join(f"{name} {reason}" for name, reason in declined.items())
        raise ValueError(f"no solver applies, so raise workspace_limit: {reasons}")
    return min(allowed, key=lambda choice: choice.solver.cost(problem, choice.config, machine))
