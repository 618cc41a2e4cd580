"""Searches a node's problem, and stores the winner. The caller's arrays are never seen."""

from functools import partial
from math import prod
from time import perf_counter
from typing import Any

from fastconv._core.machine import with_threads
from fastconv._core.sizes import fixed, peeked
from fastconv._graph.graph import Graph, Node
from fastconv._graph.values import Value
from fastconv._planner.select import Candidates, Choice, debug, select_solver
from fastconv._planner.target import target_of, thread_count
from fastconv._planner.tuning import samples
from fastconv._planner.tuning.records import RECORDS
from fastconv._planner.tuning.schema import Record
from fastconv._planner.tuning.search import Outcome, Search, TimedRun, Trial
from fastconv._solvers.builder import Builder

#: Seconds for each problem that the ``tune`` setting meets.
SETTING_BUDGET = 2.0
#: A problem with larger arrays is not searched: the caller's own may be mapped from disk.
MOST_BYTES = 1 << 30
#: More than any core gives, so that only a problem that surely overruns its budget is passed over.
_CYCLES_PER_SECOND = 6e9


def can_tune(node: Node) -> bool:
    specs = [peeked(value.spec) for value in (*node.inputs, *node.outputs) if value is not None]
    size = sum(prod(spec.shape) * spec.dtype.itemsize for spec in specs)
    target, problem, _ = target_of(node)
    return target.family(problem).is_tunable and not node.is_empty and size <= MOST_BYTES


def trial_of(node: Node, candidates: Candidates, threads: int, repeats: int = 1) -> Trial:
    """The node without its post-ops, on arrays of its own. What is a constant in it stays one."""
    target = candidates.target

    def sample(value: Value, seed: int) -> Any:
        array = samples.like(peeked(value.spec), seed)
        return array if value.spec.device is None else target.upload(array)

    inputs: list[Any] = [value and sample(value, seed) for seed, value in enumerate(node.inputs)]
    target.family(candidates.problem).mend_samples(candidates.problem, inputs)
    outputs = [sample(value, 0) for value in node.outputs]
    builder = target.builder(Graph.empty())
    builder.machine = with_threads(candidates.machine, threads)

    def lower(choice: Choice, program: Builder, given: list[Value], ys: list[Value], _: None) -> None:
        sides = zip(node.inputs, inputs, given, strict=True)
        values = tuple(Value.of(array) if value and value.is_constant else own for value, array, own in sides)
        twin = node._replace(inputs=values, outputs=tuple(ys), post=(), problem=candidates.problem)
        choice.solver.lower(twin, candidates.planned(choice, threads), program)

    def bind(choice: Choice) -> TimedRun:
        function = builder.nested(partial(lower, choice))
        function.prepare((inputs, outputs), None, {})

        def run() -> None:
            for _ in range(repeats):
                function.run((inputs, outputs), None, {})
            target.wait()

        return run

    tolerance = samples.tolerance(candidates.problem.dtype, outputs[0].dtype)
    return Trial(outputs, bind, tolerance, target.download)


def tune_node(node: Node, budget: float = SETTING_BUDGET, exhaustive: bool = False) -> Outcome | None:
    """None if the problem has no choices, or is too large to run even once."""
    target, problem, method = target_of(node)
    problem, threads = fixed(problem), thread_count(node.op.workers)
    with RECORDS.searching:
        deadline, candidates = perf_counter() + budget, Candidates(problem, target)
        cycles = candidates.cost(select_solver(candidates, method))
        if not can_tune(node) or cycles / threads / _CYCLES_PER_SECOND > max(budget, 1.0):
            debug("# not searched: %s", problem)
            return None
        holder = candidates.recorded(method, RECORDS.of(problem, target.name, target.isa))
        repeats = target.repeats(cycles)
        try:
            search = Search(candidates, trial_of(node, candidates, threads, repeats), deadline)
            outcome = search.run(method, exhaustive, holder and holder._replace(tuned=False))
        except MemoryError:
            debug("# no memory to search: %s", problem)
            return None
        solver, config, _ = outcome.winner
        times = outcome.seconds / repeats, outcome.default_seconds / repeats
        record = Record(candidates.scope(method), str(problem), solver.name, repr(config), *times, threads)
        RECORDS.add(record)
        return outcome
