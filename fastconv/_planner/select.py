"""What the solvers offer for one problem. Nothing here measures."""

import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fastconv._core.machine import with_threads
from fastconv._core.problem import Problem
from fastconv._planner.tuning.schema import Record, Scope
from fastconv._solvers.protocol import Planned
from fastconv._solvers.registry import SomeSolver
from fastconv._solvers.target import Target

_MOST_FREE = 1 << 16


def is_logging() -> bool:
    # Nobody listens to a logger if logging is not imported, and importing it takes milliseconds.
    logging = sys.modules.get("logging")
    return logging is not None and bool(logging.getLogger("fastconv").isEnabledFor(logging.DEBUG))


def debug(message: str, *args: object) -> None:
    if is_logging():
        sys.modules["logging"].getLogger("fastconv").debug(message, *args)


class Choice(NamedTuple):
    """The arithmetic of a problem. It does not depend on the thread count."""

    solver: SomeSolver
    config: Any
    tuned: bool = False


class Candidates:
    """The solvers that apply, and the reason of each that does not."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target, self.machine, self.limit = problem, target, target.machine, target.limit
        self._scope_limit = -1 if self.limit is None else min(self.limit, 1 << 62)
        self.solvers: dict[str, SomeSolver] = {}
        self.declined: dict[str, str] = {}
        self._defaults: dict[str, Choice] = {}
        self._plans: dict[tuple[Choice, int], Planned[Any, Any, Any]] = {}
        for solver in target.family(problem).solvers:
            reason = solver.why_not(problem, self.machine)
            if reason is None and self.limit is not None:
                reason = self._over_limit(self.default_of(solver))
            if reason is None:
                self.solvers[solver.name] = solver
            else:
                self.declined[solver.name] = reason

    def default_of(self, solver: SomeSolver) -> Choice:
        if solver.name not in self._defaults:
            self._defaults[solver.name] = Choice(solver, next(solver.configs(self.problem, self.machine)))
        return self._defaults[solver.name]

    def _over_limit(self, choice: Choice) -> str | None:
        if self.limit is None:
            return None
        needed = choice.solver.schedule(self.problem, choice.config, self.machine).workspace_bytes
        if needed <= self.limit:
            return None
        return f"needs {needed} bytes of workspace, but workspace_limit is {self.limit}"

    def cost(self, choice: Choice) -> float:
        return choice.solver.cost(self.problem, choice.config, self.machine)

    def allowed(self, method: str) -> list[SomeSolver]:
        """The solvers that apply and that `method` allows. Raises if there is none."""
        if method in self.declined:
            raise ValueError(f"method={method!r} does not apply: {self.declined[method]}")
        if method in self.solvers:
            return [self.solvers[method]]
        allowed = [solver for solver in self.solvers.values() if method == "auto" or solver.direct]
        if not allowed:
            reasons = "; ".join(f"{name} {reason}" for name, reason in self.declined.items())
            raise ValueError(f"no solver applies, so raise workspace_limit: {reasons}")
        return allowed

    def variations(self, default: Choice) -> Iterator[Choice]:
        """A solver's other configs that fit the workspace limit, the most promising first."""
        for config in default.solver.configs(self.problem, self.machine):
            choice = Choice(default.solver, config)
            if config != default.config and self._over_limit(choice) is None:
                yield choice

    def recorded(self, method: str, records: Sequence[Record]) -> Choice | None:
        """The winner of a search that had at least these candidates, if it is still one of them.

        A stored config counts only if its solver takes it today.
        """
        allowed = {solver.name: solver for solver in self.allowed(method)}
        methods = list(dict.fromkeys([method, "direct" if method != "auto" else method, "auto"]))
        limits = self._scope_limit, -1
        usable = [r for r in records if r.scope.method in methods and r.scope.limit in limits]
        for record in sorted(usable, key=lambda r: (methods.index(r.scope.method), -r.scope.limit)):
            if solver := allowed.get(record.solver):
                choice = Choice(solver, self._restored(solver, record.config), tuned=True)
                if choice.config is not None and self._over_limit(choice) is None:
                    return choice
            debug("# passed over the tuning record %s %s", record.solver, record.config)
        return None

    def _restored(self, solver: SomeSolver, text: str) -> Any:
        """Another release may have had another default, and so have listed other neighbours of it."""
        listed = []
        for config in solver.configs(self.problem, self.machine):
            if repr(config) == text:
                return config
            listed.append(config)
        numbers = [int(number) for number in re.findall(r"=(\d{1,9})", text)]
        if not solver.free_fields or len(numbers) != len(listed[0]):
            return None
        config = type(listed[0])(*numbers)
        for name, number, *known in zip(config._fields, config, *listed, strict=True):
            if number not in known and not (name in solver.free_fields and 0 < number <= _MOST_FREE):
                return None
        return config if repr(config) == text else None

    def scope(self, method: str) -> Scope:
        return Scope(self.target.name, self.target.isa, repr(self.problem), method, self._scope_limit)

    def planned(self, choice: Choice, threads: int) -> Planned[Any, Any, Any]:
        """Partition the work, and idle threads until it fits the workspace limit."""
        if (choice, threads) not in self._plans:
            problem, machine, fewer = self.problem, self.machine, threads
            schedule = choice.solver.schedule(problem, choice.config, with_threads(machine, threads))
            while schedule.workspace_bytes > machine.workspace_limit:
                fewer = max(1, min(fewer, schedule.workers) - 1)
                schedule = choice.solver.schedule(problem, choice.config, with_threads(machine, fewer))
            self._plans[choice, threads] = Planned(problem, choice.config, schedule, machine)
        return self._plans[choice, threads]


def select_solver(candidates: Candidates, method: str) -> Choice:
    """The default config of the solver with the least cost; of equals, the first."""
    first, *others = candidates.allowed(method)
    best = candidates.default_of(first)
    least = candidates.cost(best) if others else 0
    for solver in others:
        if solver.least_cost(candidates.problem, candidates.machine) < least:
            choice = candidates.default_of(solver)
            if (cost := candidates.cost(choice)) < least:
                best, least = choice, cost
    return best
