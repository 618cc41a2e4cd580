"""Fit the constants of fastconv/_heuristics/costs.py to timings on one thread, and print them.

The fit is by least squares on log(time / cost). Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

import fastconv as fc
from benchmarks.costs.calls import Maker, calls_of
from benchmarks.entrants import Entrant
from benchmarks.harness.options import positive
from benchmarks.harness.timing import QUICK, Effort, best_times
from fastconv._core.sizes import fixed
from fastconv._heuristics import costs
from fastconv._planner.plan import Plan
from fastconv._planner.target import this_cpu

#: A solver with more than so many times the least cost is not timed: it could take minutes.
REACH = 20
#: Of each call, the config and the seconds of each solver.
Timings = dict[str, dict[str, tuple[str, float]]]


class Sample(NamedTuple):
    call: str
    solver: str
    cost: Callable[[], float]  #: under the constants of the moment
    time: float  #: in seconds, until `in_cycles` has converted it


def cost_of(plan: Plan) -> Callable[[], float]:
    """Of the plan's config, at the call's own sizes."""
    return partial(plan._solver.cost, fixed(plan._problem), plan.config, plan._candidates.machine)


def measure(calls: Mapping[str, Maker], effort: Effort) -> Timings:
    timings: Timings = {}
    for name, make in calls.items():
        workloads = {method: make(method) for method in make("auto").plan().candidates}
        plans = {method: workload.plan() for method, workload in workloads.items()}
        cycles = {method: cost_of(plan)() for method, plan in plans.items()}
        methods = [method for method in plans if cycles[method] <= REACH * min(cycles.values())]
        entrants = [Entrant(method, workloads[method].start()) for method in methods]
        for entrant in entrants:
            entrant.call()
        times = zip(methods, best_times(entrants, effort), strict=True)
        timings[name] = {method: (repr(plans[method].config), seconds) for method, seconds in times}
        print(f"{len(timings)}/{len(calls)} {name}", file=sys.stderr)
    return timings


def samples_of(calls: Mapping[str, Maker], timings: Timings) -> Iterator[Sample]:
    """A timing counts only while its config is its solver's default."""
    for name, make in calls.items():
        for method, (config, seconds) in timings.get(name, {}).items():
            if repr((plan := make(method).plan()).config) == config:
                yield Sample(name, f"{plan._problem.kind} {method}", cost_of(plan), seconds)


def table() -> dict[str, float]:
    return {name: value for name, value in vars(costs).items() if name.isupper() and value > 0}


def _install(values: Mapping[str, float]) -> None:
    """The heuristics' caches hold results of the former values."""
    vars(costs).update(values)
    for name, module in list(sys.modules.items()):
        if name.startswith(("fastconv._heuristics", "fastconv._solvers")):
            for item in vars(module).values():
                if hasattr(item, "cache_clear"):
                    item.cache_clear()


def costs_under(values: Mapping[str, float], samples: Iterable[Sample]) -> np.ndarray:
    present = table()
    try:
        _install(values)
        return np.array([sample.cost() for sample in samples], float)
    finally:
        _install(present)


def residuals(values: Mapping[str, float], samples: Sequence[Sample]) -> np.ndarray:
    return np.log([sample.time for sample in samples] / costs_under(values, samples))


def in_cycles(samples: Sequence[Sample], ghz: float | None) -> list[Sample]:
    """With no clock rate given, at the one that makes the present costs right on average."""
    hertz = 1e9 * ghz if ghz else np.exp(-residuals({}, samples).mean())
    return [sample._replace(time=sample.time * hertz) for sample in samples]


def fit(samples: Sequence[Sample], weight: float) -> dict[str, float]:
    """Each constant that the costs depend on. Its log ratio to the present value is one more residual."""
    present, base = table(), costs_under({}, samples)
    names = [name for name in present if (costs_under({name: 1.25 * present[name]}, samples) != base).any()]

    def values(logs: np.ndarray) -> dict[str, float]:
        return {name: present[name] * float(ratio) for name, ratio in zip(names, np.exp(logs), strict=True)}

    def errors(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([residuals(values(logs), samples), weight * logs])

    return values(least_squares(errors, np.zeros(len(names)), ftol=1e-4, max_nfev=20).x)


def regrets(values: Mapping[str, float], samples: Sequence[Sample]) -> np.ndarray:
    """For each call, the time of the solver with the least cost over that of the fastest."""
    offers = defaultdict(list)
    for sample, cost in zip(samples, costs_under(values, samples), strict=True):
        offers[sample.call].append((cost, sample.time))
    return np.array([min(own)[1] / min(time for _, time in own) for own in offers.values()])


def report(values: Mapping[str, float], samples: Sequence[Sample]) -> Iterator[str]:
    present, solvers = table(), np.array([sample.solver for sample in samples])
    yield f"{'constant':<40}{'old':>12}{'new':>12}"
    yield from (f"{name:<40}{present[name]:>12.4g}{value:>12.4g}" for name, value in values.items())
    yield f"\n{'log(time / cost)':<40}{'timings':>8}{'old mean':>10}{'rms':>7}{'new mean':>10}{'rms':>7}"
    both = residuals({}, samples), residuals(values, samples)
    for solver in [*sorted(set(solvers)), "all"]:
        own = (solvers == solver) | (solver == "all")
        cells = (f"{logs[own].mean():>10.3f}{np.sqrt(np.mean(logs[own] ** 2)):>7.3f}" for logs in both)
        yield f"{solver:<40}{own.sum():>8}{''.join(cells)}"
    yield ""
    for label, ratios in (("old", regrets({}, samples)), ("new", regrets(values, samples))):
        yield f"{label} regret of {len(ratios)} choices: mean {ratios.mean():.3f}, worst {ratios.max():.2f}"


def _timings(calls: Mapping[str, Maker], args: argparse.Namespace) -> Timings:
    machine = repr(this_cpu().machine)
    if args.load:
        saved: dict[str, Any] = json.loads(args.load.read_text())
        if not isinstance(saved, dict) or saved.get("machine") != machine:
            raise ValueError(f"{args.load} holds no timings of this machine, {machine}")
        return dict(saved["timings"])
    if args.save and not args.save.parent.is_dir():
        raise ValueError(f"there is no folder {args.save.parent}")
    timings = measure(calls, QUICK if args.quick else Effort())
    if args.save:
        args.save.write_text(json.dumps({"machine": machine, "timings": timings}, indent=1))
    return timings


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks fit-costs", description=__doc__)
    add, stored = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--list", metavar="FILE", help="further problems, as `fastconv bench` reads them")
    add("-k", "--name", action="append", help="only calls whose name holds this text; may be repeated")
    add("--weight", type=positive(float), default=0.5, help="the pull of the present values (default: 0.5)")
    add("--ghz", type=positive(float), help="the clock rate (default: what the present values imply)")
    add("--quick", action="store_true", help=f"{QUICK.rounds} rounds of {QUICK.seconds} s")
    stored("--save", type=Path, metavar="FILE.json", help="write the timings to this file")
    stored("--load", type=Path, metavar="FILE.json", help="fit these timings, and measure nothing")
    args = parser.parse_args(argv)
    with fc.config_context(workers=1, tune=False):
        try:
            calls = {n: make for n, make in calls_of(args.list) if any(k in n for k in args.name or [""])}
            samples = list(samples_of(calls, _timings(calls, args)))
        except (OSError, ValueError) as error:
            parser.error(str(error))
    if not samples:
        parser.error("there is no timing to fit")
    samples = in_cycles(samples, args.ghz)
    print(*report(fit(samples, args.weight), samples), sep="\n")
    return 0
