"""What the solvers offer for one problem. Nothing here depends on the thread count, or measures."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from fastconv._core.machine import Machine, cpu_name, this_machine
from fastconv._core.settings import Settings
from fastconv._planner.plan import Choice, Plan, debug
from fastconv._planner.records import Record, Scope
from fastconv._solvers import REGISTRY
from fastconv._solvers.protocol import Problem, Solver, Target


class Survey:
    """The default of each solver that applies, and the reason of each that does not.

    It serves any device: `machine` is only handed on to the solvers. `limit` is ``workspace_limit``.
    """

    def __init__(
        self, problem: Problem, solvers: Iterable[Solver[Any, Any]], machine: Any, limit: int | None
    ) -> None:
        self.problem, self.machine, self.limit = problem, machine, limit
        self.scope_limit = -1 if limit is None else min(limit, 1 << 62)
        self.defaults: dict[str, Choice] = {}
        self.declined: dict[str, str] = {}
        for solver in solvers:
            reason = solver.decline(problem, machine)
            if reason is None:
                choice = Choice(solver, solver.default_config(problem, machine))
                reason = self._over_limit(choice)
            if reason is None:
                self.defaults[solver.name] = choice
            else:
                self.declined[solver.name] = reason

    def _over_limit(self, choice: Choice) -> str | None:
        if self.limit is None:
            return None
        needed = choice.solver.schedule(self.problem, choice.config, self.machine).workspace_bytes
        if needed <= self.limit:
            return None
        return f"needs {needed} bytes of workspace, but workspace_limit is {self.limit}"

    def cost(self, choice: Choice) -> float:
        return choice.solver.cost(self.problem, choice.config, self.machine)

    def allowed(self, method: str) -> list[Choice]:
        """The default of each solver that `method` allows. Raises if there is none."""
        if method in self.declined:
            raise ValueError(f"method={method!r} does not apply: {self.declined[method]}")
        if method in self.defaults:
            return [self.defaults[method]]
        allowed = [choice for choice in self.defaults.values() if method == "auto" or choice.solver.direct]
        if not allowed:
            reasons = "; ".join(f"{name} {reason}" for name, reason in self.declined.items())
            raise ValueError(f"no solver applies, so raise workspace_limit: {reasons}")
        return allowed

    def default(self, method: str) -> Choice:
        allowed = self.allowed(method)
        return allowed[0] if len(allowed) == 1 else min(allowed, key=self.cost)

    def variations(self, default: Choice) -> Iterator[Choice]:
        """A solver's other configs that fit the workspace limit, the most promising first."""
        for config in default.solver.configs(self.problem, self.machine):
            choice = Choice(default.solver, config)
            if config != default.config and self._over_limit(choice) is None:
                yield choice

    def recorded(self, method: str, records: Sequence[Record]) -> Choice | None:
        """The winner of a search that had at least these candidates, if it is still one of them.

        A stored config is never parsed. It only picks one of those that its solver lists today.
        """
        if not records:
            return None
        allowed = {choice.solver.name: choice for choice in self.allowed(method)}
        methods = list(dict.fromkeys([method, "direct" if method != "auto" else method, "auto"]))
        usable = [r for r in records if r.scope.method in methods and r.scope.limit in (self.scope_limit, -1)]
        for record in sorted(usable, key=lambda r: (methods.index(r.scope.method), -r.scope.limit)):
            if default := allowed.get(record.solver):
                for config in chain([default.config], default.solver.configs(self.problem, self.machine)):
                    choice = Choice(default.solver, config, tuned=True)
                    if repr(config) == record.config and self._over_limit(choice) is None:
                        return choice
            debug("# passed over the tuning record %s %s", record.solver, record.config)
        return None


class CpuSurvey(Survey):
    """The survey of this CPU under some settings."""

    machine: Machine

    def __init__(self, problem: Problem, settings: Settings) -> None:
        machine, limit = this_machine(settings.chosen_isa()), settings.workspace_limit
        if limit is not None:
            machine = machine._replace(workspace_limit=limit)
        super().__init__(problem, REGISTRY[problem.kind], machine, limit)
        self._flush_denormals = settings.flush_denormals

    def scope(self, method: str) -> Scope:

        return Scope(cpu_name(), self.machine.isa, repr(self.problem), method, self.scope_limit)

    def plan(self, choice: Choice, threads: int) -> Plan:
        """Deal the work out, and idle threads until it fits the workspace limit."""
        problem, machine = self.problem, self.machine
        schedule = choice.solver.schedule(problem, choice.config, machine._replace(threads=threads))
        fewer = threads
        while schedule.workspace_bytes > machine.workspace_limit:
            fewer = max(1, min(fewer, schedule.workers) - 1)
            schedule = choice.solver.schedule(problem, choice.config, machine._replace(threads=fewer))
        team = threads if schedule.workers > 1 else 1
        target = Target(machine, problem.dtype, schedule, team, self._flush_denormals)
        return Plan(problem, choice, target, tuple(self.defaults), self.declined)
