"""Searches a problem on this CPU, and stores the winner."""

from time import perf_counter

from fastconv._core import settings
from fastconv._core.device import DeviceProblem
from fastconv._planner import plan_for
from fastconv._planner.plan import Plan, debug
from fastconv._planner.select import CpuSurvey
from fastconv._planner.tuning.records import RECORDS, Record
from fastconv._planner.tuning.search import Outcome, Search
from fastconv._planner.tuning.trials import TRIALS, can_try
from fastconv._solvers.protocol import Problem

#: Seconds for each problem that the ``tune`` setting meets.
SETTING_BUDGET = 2.0
#: More than any core gives, so that only a problem that surely overruns its budget is passed over.
_CYCLES_PER_SECOND = 6e9


def tune_problem(
    problem: Problem, method: str, threads: int, budget: float, exhaustive: bool
) -> Outcome | None:
    """None if the problem has no choices, or is too large to run even once."""
    method = settings.current().chosen_method(method)
    if type(problem) is DeviceProblem:
        from fastconv._planner.cuda import tune_on_device

        return tune_on_device(problem, method, budget, exhaustive)
    with RECORDS.searching:
        deadline = perf_counter() + budget
        survey = CpuSurvey(problem, settings.current())
        least_seconds = survey.cost(survey.default(method)) / threads / _CYCLES_PER_SECOND
        if not can_try(problem) or least_seconds > max(budget, 1.0):
            debug("# not searched: %s", problem)
            return None
        scope = survey.scope(method)
        holder = survey.recorded(method, RECORDS.of(problem, scope.device, scope.isa))
        try:
            trial = TRIALS[problem.kind](problem)
            search = Search(survey, trial, lambda choice: survey.plan(choice, threads)._routine, deadline)
            outcome = search.run(method, exhaustive, holder and holder._replace(tuned=False))
        except MemoryError:
            debug("# no memory to search: %s", problem)
            return None
        solver, config, _ = outcome.winner
        times = outcome.seconds, outcome.default_seconds
        RECORDS.add(Record(scope, str(problem), solver.name, repr(config), *times, threads))
        return outcome


def tune_new(problem: Problem, method: str, threads: int) -> Plan:
    """The plan under the ``tune`` setting. Another thread may have searched while this one waited."""
    if can_try(problem):
        with RECORDS.searching:
            if not plan_for(problem, method, threads, measure=False).tuned:
                tune_problem(problem, method, threads, SETTING_BUDGET, False)
    return plan_for(problem, method, threads, measure=False)
