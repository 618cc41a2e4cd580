"""Turns a problem into a plan: first the arithmetic, at one thread; then the schedule."""

from collections.abc import Hashable
from typing import Any

from fastconv._core import checks, settings
from fastconv._core.cache import BoundedCache
from fastconv._core.device import DeviceProblem
from fastconv._core.machine import cpu_name, default_threads, usable_cpus
from fastconv._kernels.runtime.team import HAS_OPENMP, max_threads
from fastconv._planner.plan import Plan
from fastconv._planner.select import CpuSurvey
from fastconv._planner.tuning.records import RECORDS
from fastconv._solvers import REGISTRY
from fastconv._solvers.protocol import Problem

__all__ = ["Plan", "checked_method", "circumstances", "plan_for", "thread_count"]

#: Up to this many workers, or four for each CPU, are started as asked.
ALWAYS_GRANTED = 16

_plans: BoundedCache[tuple[Any, ...], Plan] = BoundedCache(512)


def circumstances() -> Hashable:
    """All that a plan depends on besides a call's arguments. It is part of every fast path's key."""
    return settings.current(), max_threads(), RECORDS.generation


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


def checked_method(kind: str, method: object) -> str:
    return checks.choice("method", method, ["auto", "direct", *(solver.name for solver in REGISTRY[kind])])


def plan_for(problem: Problem, method: object = "auto", workers: object = None, measure: bool = True) -> Plan:
    """The plan of a problem under the current settings. Checks `method` and `workers`.

    Only with `measure` does the ``tune`` setting start a search.
    """
    if type(problem) is DeviceProblem:
        from fastconv._planner.cuda import device_plan

        checks.worker_count(workers)
        return device_plan(problem, method, measure)
    threads, current = thread_count(workers), settings.current()
    method = current.chosen_method(checked_method(problem.kind, method))
    records = RECORDS.of(problem, cpu_name(), current.chosen_isa())
    key = (problem, method, threads, current, records)
    plan = _plans.get(key)
    if plan is None:
        survey = CpuSurvey(problem, current)
        plan = _plans.keep(
            key, survey.plan(survey.recorded(method, records) or survey.default(method), threads)
        )
        plan._log()
    if current.tune and measure and not plan.tuned:
        from fastconv._planner.tuning.tuner import tune_new

        return tune_new(problem, method, threads)
    return plan
