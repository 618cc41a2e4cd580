"""The plan of a node: first the arithmetic, at one thread; then the schedule."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

from fastconv._core.machine import with_threads
from fastconv._core.problem import Problem
from fastconv._core.sizes import fixed, is_streamed, peeked, sizes_in
from fastconv._graph.graph import Node
from fastconv._planner.select import Candidates, Choice, debug, is_logging, select_solver
from fastconv._planner.target import target_of, thread_count
from fastconv._planner.tuning.records import RECORDS
from fastconv._planner.tuning.schema import Record
from fastconv._solvers.builder import Builder
from fastconv._solvers.protocol import Planned
from fastconv._solvers.registry import SomeSolver
from fastconv._solvers.target import Target

_REPLAYED_KINDS = ("forward", "transposed", "weights", "rnn", "rnn_backward")
Attempt = tuple[SomeSolver, Planned[Any, Any, Any]]


class Plan:
    """How a call would run. `explain` and `tune` return one; printing it gives a table.

    Attributes
    ----------
    problem : str
        The pass, in the notation that ``fastconv bench`` reads.
    method : str
        The solver's name.
    config : tuple
        The solver's block sizes, for reading only: its fields may change between releases.
    workers : int
        Threads that work.
    workspace_bytes : int
        Scratch of all threads, beyond the arguments, the result and the packed weights.
    intermediate_bytes : int
        Of a `Chain`: the most that the arrays between layers that are not fused take at once.
    tuned : bool
        Whether the solver and config were measured, not estimated.
    candidates : tuple of str
        The solvers that apply.
    declined : dict
        The reason of each solver that does not.
    isa : str
        The instruction set.
    flops : int
        Multiplications and additions, as the definition of the pass counts them.
    """

    def __init__(
        self, problem: Problem, candidates: Candidates, choice: Choice, tries: list[Attempt]
    ) -> None:
        self._problem, self._candidates, self._solver = problem, candidates, choice.solver
        self._schedule = schedule = tries[0][1].schedule
        self.problem, self.flops, self.isa = str(problem), problem.flops, candidates.target.isa
        self.method, self.config, self.tuned = choice.solver.name, choice.config, choice.tuned
        self.workers, self.workspace_bytes = schedule.workers, _workspace_of(tries)
        self.intermediate_bytes = schedule.intermediate_bytes
        self.candidates, self.declined = tuple(candidates.solvers), dict(candidates.declined)

    def __repr__(self) -> str:
        schedule = self._schedule
        rows = [
            ("problem", self._problem),
            ("method", f"{self.method} ({self.isa}, {'tuned' if self.tuned else 'not tuned'})"),
            ("config", _fields(self.config)),
            ("blocks", _fields(schedule.blocks)),
            ("workers", f"{self.workers} (balance {schedule.balance:.2f})"),
            ("workspace", f"{self.workspace_bytes:,} bytes"),
            ("between", self.intermediate_bytes and f"{self.intermediate_bytes:,} bytes of whole arrays"),
            ("candidates", ", ".join(self.candidates)),
            *(("declined", f"{name}: {reason}") for name, reason in self.declined.items()),
        ]
        return "\n".join(f"{label:<11} {text}" for label, text in rows if text)


def _fields(record: Any) -> str:
    if hasattr(record, "_asdict"):
        return ", ".join(f"{name}={value}" for name, value in record._asdict().items())
    return "" if record is None else str(record)


@lru_cache(maxsize=512)
def _chosen(
    problem: Problem, target: Target, method: str, records: tuple[Record, ...]
) -> tuple[Candidates, Choice | None]:
    """With `records`, their winner if it still applies. Layers of one shape share the work."""
    candidates = Candidates(problem, target)
    return candidates, candidates.recorded(method, records) if records else select_solver(candidates, method)


_candidates = lru_cache(maxsize=512)(Candidates)


def _choose(problem: Problem, target: Target, method: str) -> tuple[Candidates, Choice]:
    if records := RECORDS.of(problem, target.name, target.isa):
        candidates, choice = _chosen(fixed(problem), target, method, records)
        if choice is not None:
            return candidates, choice
    if pair := target.family(problem).elastic(problem):
        typical, present = pair
        choice = _chosen(typical, target, method, ())[1]
        if choice and choice.solver.is_elastic:
            return _candidates(present, target), choice
    try:
        candidates, choice = _chosen(target.family(problem).nominal(problem), target, method, ())
    except ValueError:  # such as a workspace limit that only the largest of the class exceeds
        choice = None
    if choice and any(map(is_streamed, sizes_in(problem))):  # compiling for each length would cost more
        return candidates, choice
    if not choice or not choice.solver.serves_class(candidates.problem, choice.config, candidates.machine):
        candidates, choice = _chosen(fixed(problem), target, method, ())
    assert choice is not None
    return candidates, choice


def _suits(node: Node, candidates: Candidates, choice: Choice) -> bool:
    w = node.inputs[1]
    if w is None or not w.is_constant or node.is_empty:
        return True
    key = w.identity, choice.solver.name, node.problem.dtype
    if key not in w.memory.verdicts:
        program = Builder.alone(with_threads(candidates.machine, thread_count(node.op.workers)), False)
        w.memory.verdicts[key] = choice.solver.suits(node, candidates.problem, choice.config, program)
    return w.memory.verdicts[key]


def choose(node: Node) -> tuple[Candidates, Choice]:
    """The winner of a search for these very sizes; or else the default of their size class."""
    if node.chosen is not None:
        return cast(tuple[Candidates, Choice], node.chosen)
    target, problem, method = target_of(node)
    candidates, choice = _choose(problem, target, method)
    if method == "auto" and not choice.solver.direct and not _suits(node, candidates, choice):
        return _choose(problem, target, "direct")
    return candidates, choice


def _workspace_of(tries: list[Attempt]) -> int:
    return sum(plan.schedule.workspace_bytes for _, plan in tries)


def attempts(node: Node, candidates: Candidates, choice: Choice) -> list[Attempt]:
    """The choice, and the direct solver that redoes its result if spoiled. They share the limit."""
    target, threads, choices = candidates.target, thread_count(node.op.workers), [(candidates, choice)]
    if target.family(candidates.problem).is_spoiled and not choice.solver.direct:
        rest = target
        if target.limit is not None:  # what one thread leaves, so that the bits are the same with any number
            left = target.limit - candidates.planned(choice, 1).schedule.workspace_bytes
            rest = replace(target, limit=left, machine=target.machine._replace(workspace_limit=left))
        choices.append(_choose(target.problem_of(node), rest, "direct"))
    while True:
        tries = [(chosen.solver, offer.planned(chosen, threads)) for offer, chosen in choices]
        if threads == 1 or _workspace_of(tries) <= target.machine.workspace_limit:
            return tries
        threads = max(1, min(threads, max(plan.schedule.workers for _, plan in tries)) - 1)


def plan_of(node: Node) -> Plan:
    chosen = choose(node)
    return Plan(peeked(target_of(node)[1]), *chosen, attempts(node, *chosen))


def log_plan(node: Node) -> None:
    """The line can be given to ``fastconv bench`` as it is: what that cannot run is a comment."""
    if is_logging():
        problem, plan = fixed(target_of(node)[1]), plan_of(node)  # so that every other size gets its line too
        debug(
            "%s%s  # %s %s, %s, %s, %d workers, %d bytes of workspace",
            "" if problem.kind in _REPLAYED_KINDS else "# ",
            *(problem, plan.method, plan.config, plan.isa, "tuned" if plan.tuned else "not tuned"),
            *(plan.workers, plan.workspace_bytes),
        )
