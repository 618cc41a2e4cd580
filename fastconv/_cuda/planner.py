"""Plans and searches a problem on a CUDA device, with the survey, the search and the database of the CPU."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from fastconv._core import checks, settings
from fastconv._core.cache import BoundedCache
from fastconv._core.device import DeviceProblem
from fastconv._cuda.heuristics.launch import image_elements
from fastconv._cuda.kernels import cupy
from fastconv._cuda.solvers import REGISTRY
from fastconv._cuda.solvers.forward import NO_STEPS, Finish, Quantization
from fastconv._planner.plan import Choice, Plan, debug
from fastconv._planner.select import Survey
from fastconv._planner.tuning.records import RECORDS, Record, Scope
from fastconv._planner.tuning.search import Outcome, Run, Search, Trial
from fastconv._planner.tuning.tuner import SETTING_BUDGET
from fastconv._solvers.protocol import Target

#: A timed run repeats a kernel for about this many cycles, so that waiting for it is a small part.
_RUN_CYCLES, _MOST_LAUNCHES = 500_000, 32
#: Values repeat after this many. It is prime, so no axis shares the period.
_PERIOD = 65521

_plans: BoundedCache[tuple[Any, ...], Plan] = BoundedCache(512)


class DeviceSurvey(Survey):
    """The survey of the problem's own device."""

    def __init__(self, problem: DeviceProblem, limit: int | None) -> None:
        device = problem.device if limit is None else problem.device._replace(workspace_limit=limit)
        super().__init__(problem, REGISTRY[problem.kind], device, limit)

    def scope(self, method: str) -> Scope:
        return Scope(self.machine.name, self.machine.isa, repr(self.problem), method, self.scope_limit)

    def plan(self, choice: Choice) -> Plan:
        schedule = choice.solver.schedule(self.problem, choice.config, self.machine)
        target = Target(self.machine, self.problem.dtype, schedule, 1, True)
        return Plan(self.problem, choice, target, tuple(self.solvers), self.declined)


def _records(problem: DeviceProblem) -> tuple[Record, ...]:
    return RECORDS.of(problem, problem.device.name, problem.device.isa)


def device_plan(problem: DeviceProblem, method: object, measure: bool) -> Plan:
    names = ["auto", "direct", *(solver.name for solver in REGISTRY[problem.kind])]
    current, records = settings.current(), _records(problem)
    method = current.chosen_method(checks.choice("method on a CUDA device", method, names))
    key = (problem, method, current.workspace_limit, records)
    plan = _plans.get(key)
    if plan is None:
        survey = DeviceSurvey(problem, current.workspace_limit)
        plan = _plans.keep(key, survey.plan(survey.recorded(method, records) or survey.default(method)))
        plan._log()
    if current.tune and measure and not plan.tuned:
        tune_on_device(problem, method, SETTING_BUDGET, False)
        return device_plan(problem, method, False)
    return plan


class _Output:
    """A result on the device, which the search compares as float32. Only single numbers reach the host."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, array.shape, np.dtype(np.float32)

    def fill(self, value: float) -> None:
        """Bytes of all ones are NaN in every float type."""
        self.array.view(np.uint8).fill(255)

    def copy(self, order: str) -> "_Output":
        return _Output(self.array.copy())

    def __sub__(self, other: "_Output") -> "_Output":
        return _Output(self.array.astype(np.float32) - other.array.astype(np.float32))

    def max(self, initial: float) -> float:
        return float(self.array.astype(np.float32, copy=False).max())

    def min(self, initial: float) -> float:
        return float(self.array.astype(np.float32, copy=False).min())


def _sample(elements: int, dtype: str, seed: int) -> Any:
    """Integers so small that every order of adding gives the same bits."""
    low = 0 if np.dtype(dtype).kind in "ub" else -1
    period = np.random.default_rng(seed).integers(low, 2, min(elements, _PERIOD)).astype(dtype)
    return cupy().tile(cupy().asarray(period), -(-elements // _PERIOD))[:elements]


def _trial(problem: DeviceProblem, launches: int) -> Trial:
    conv, (x_elements, y_elements) = problem.conv, image_elements(problem.conv)
    x, y = _sample(x_elements, problem.x_type, 0), _sample(y_elements, problem.y_type, 1)
    w, per_channel = _sample(conv.weight_count, problem.w_type, 2), partial(_sample, conv.out_channels)
    if conv.kind == "weights":
        outputs = [w, per_channel(problem.w_type, 3)]
        arguments: tuple[Any, ...] = (x, y, *outputs)
    else:
        outputs, quantization = [y], None
        if problem.quantized:
            quantization = Quantization(
                per_channel("int32", 3), per_channel("float32", 4), int(problem.compensated)
            )
        arguments = (x, w, None, y, Finish(), NO_STEPS, quantization)

    def run(routine: Callable[..., None], times: int) -> None:
        for _ in range(times):
            routine(*arguments)
        cupy().cuda.get_current_stream().synchronize()

    def bind(routine: Any) -> Run:
        run(routine, 1)  # it compiles
        return partial(run, routine, launches)

    return Trial([_Output(array) for array in outputs], bind)


def tune_on_device(problem: DeviceProblem, method: str, budget: float, exhaustive: bool) -> Outcome | None:
    """None if the device has no memory for the search's arrays."""
    with RECORDS.searching, cupy().cuda.Device(problem.device.ordinal):
        deadline = perf_counter() + budget
        survey = DeviceSurvey(problem, settings.current().workspace_limit)
        holder = survey.recorded(method, _records(problem))
        launches = max(1, min(_MOST_LAUNCHES, int(_RUN_CYCLES / survey.cost(survey.default(method)))))
        try:
            search = Search(
                survey, _trial(problem, launches), lambda choice: survey.plan(choice)._routine, deadline
            )
            outcome = search.run(method, exhaustive, holder and holder._replace(tuned=False))
        except MemoryError:
            debug("# no memory to search: %s", problem)
            return None
        solver, config, _ = outcome.winner
        times = outcome.seconds / launches, outcome.default_seconds / launches
        RECORDS.add(Record(survey.scope(method), str(problem), solver.name, repr(config), *times, 1))
        return outcome
