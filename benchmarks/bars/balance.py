"""The planned thread balance on CPUs that are only described. Nothing here is run or timed."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import fastconv as fc
from benchmarks.bars.figures import Conditions, Figure
from benchmarks.harness.cases import Case, ConvCase, RnnCase, load_cases
from benchmarks.models import MODELS, Model
from fastconv._core import settings
from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem, Order
from fastconv._core.rnn import Network, RnnProblem
from fastconv._core.sizes import fixed
from fastconv._graph.graph import Node
from fastconv._heuristics import costs
from fastconv._heuristics.partition import ENOUGH_ROUNDS
from fastconv._planner.cache import DryRun
from fastconv._planner.select import Candidates, select_solver
from fastconv._solvers.target import Target

CORES = (8, 32, 128)
MACHINES = (
    Machine("avx512", 64, 32, 48 << 10, 2 << 20, 96 << 20, bandwidth=4.5),
    Machine("avx2", 32, 16, 32 << 10, 512 << 10, 32 << 20, bandwidth=14.0),
    Machine("baseline", 16, 32, 64 << 10, 1 << 20, 32 << 20),  # as NEON
)
#: A pass has the work for a machine if each core gets so many estimated cycles, some 30 microseconds.
ENOUGH_CYCLES = 100_000
LEAST_BALANCE = 0.85

Problem = ConvProblem | RnnProblem


class Planned(NamedTuple):
    """One pass on one machine."""

    pass_name: str
    problem: Problem
    machine: Machine
    solver: str
    balance: float  #: the share of all the machine's cores' time that is spent working
    divisible: bool  #: whether its config leaves `ENOUGH_ROUNDS` independent pieces for each core


def balance(conditions: Conditions) -> Iterator[Figure]:
    """Modelled, not measured: the planned thread balance of every pass on 8, 32 and 128 cores."""
    everything = list(planned(load_cases(conditions.cases)))
    for cores in CORES:
        found = [each for each in everything if each.machine.threads == cores]
        yield Figure(f"{cores} cores, plans with the work", len(found), "")
        if found:
            shares = [each.balance for each in found]
            reached = sum(share >= LEAST_BALANCE for share in shares)
            yield Figure(f"{cores} cores, at {LEAST_BALANCE} or more", 100 * reached / len(found), "%")
            yield Figure(f"{cores} cores, mean", statistics.fmean(shares), "")
            yield Figure(f"{cores} cores, worst", min(shares), "")
        if divisible := [each.balance for each in found if each.divisible]:
            yield Figure(f"{cores} cores, worst divisible", min(divisible), "", at_least=LEAST_BALANCE)


def network_balance(conditions: Conditions) -> Iterator[Figure]:
    """Modelled, not measured: each model's speed-up on 8, 32 and 128 cores, with its layers in turn."""
    for name in (name for name in conditions.models if name.startswith(("resnet", "mobilenet", "ocr"))):
        steps = []
        for problem in _problems_of(MODELS[name]):
            target = Target("", MACHINES[1], None)
            candidates = Candidates(target.family(problem).nominal(problem), target)
            steps.append((candidates, choice := select_solver(candidates, "auto"), candidates.cost(choice)))
        for cores in CORES:
            elapsed = 0.0
            for candidates, choice, cycles in steps:
                schedule = candidates.planned(choice, cores).schedule
                elapsed += cycles / (schedule.workers * schedule.balance)
                elapsed += costs.TEAM_CYCLES * (schedule.workers > 1)
            yield Figure(f"{name}, {cores} cores", sum(cycles for *_, cycles in steps) / elapsed, "x")


def _problems_of(model: Model) -> list[Any]:
    """Of a model that is one program."""
    network = fc.Network.from_onnx(model.path())
    try:
        with settings.dry_run():
            network(**model.feeds())
    except DryRun as stopped:
        return [fixed(node.problem) for node in stopped.graph.nodes if isinstance(node, Node)]
    return []


def planned(cases: Iterable[Case], cores: Iterable[int] = CORES) -> Iterator[Planned]:
    """Each pass of the cases, in both memory orders, on each machine that it has the work for."""
    for pass_name, problem in dict.fromkeys(each for case in cases for each in passes(case)):
        for alone in MACHINES:
            candidates = Candidates(problem, Target("", alone, None))
            solver, config, _ = choice = select_solver(candidates, "auto")
            cycles = candidates.cost(choice) / _rounds(problem)
            for machine in (alone._replace(threads=n) for n in cores if cycles >= n * ENOUGH_CYCLES):
                schedule = solver.schedule(problem, config, machine)
                share = schedule.balance * schedule.workers / machine.threads
                divisible = schedule.most_tasks >= ENOUGH_ROUNDS * machine.threads
                yield Planned(pass_name, problem, machine, solver.name, share, divisible)


def _rounds(problem: Problem) -> int:
    """The parts of a pass that must follow one another: each step of each layer of a recurrence."""
    return problem.steps * problem.network.layers if isinstance(problem, RnnProblem) else 1


def passes(case: Case) -> Iterator[tuple[str, Problem]]:
    if isinstance(case, RnnCase):
        cell, direction = case.cell.replace("rnn", "tanh"), "concat" if case.directions == 2 else "forward"
        network = Network(cell, case.input, case.hidden, case.layers, direction, case.projection)
        yield "rnn", RnnProblem(network, case.steps, case.batch)
        yield "rnn backward", RnnProblem(network, case.steps, case.batch, backward=True)
        return
    for channels_inner in (True, False):
        problem = _conv_problem(case, Order(channels_inner))
        yield problem.kind, problem._replace(prepared=True)
        if not case.transposed:
            yield "input gradient", problem.adjoint()
            yield "weight gradient", problem._replace(kind="weights")


def _conv_problem(case: ConvCase, order: Order) -> ConvProblem:
    def triple(values: Iterable[int], missing: int = 1) -> Any:
        return (missing, missing, *values)[-3:]

    return ConvProblem(
        "transposed" if case.transposed else "forward",
        case.batch,
        case.in_channels,
        case.out_channels,
        *map(triple, (case.spatial, case.out_spatial, case.kernel, case.stride, case.dilation)),
        triple((before for before, _ in case.padding), 0),
        case.groups,
        x_order=order,
        y_order=order,
    )
