"""What the solvers offer for one problem. Nothing here depends on the thread count, or measures."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import inf
from typing import Any

from fastconv._core.machine import Machine, cpu_name, this_machine, with_threads
from fastconv._core.rnn import RnnProblem
from fastconv._core.settings import Settings
from fastconv._planner.plan import Choice, Plan, debug
from fastconv._planner.tuning.records import Record, Scope
from fastconv._solvers import REGISTRY
from fastconv._solvers.protocol import Problem, Solver, Target


class Survey:
    """The solvers that apply, and the reason of each that does not.

    It serves any device: `machine` is only handed on to the solvers. `limit` is ``workspace_limit``.
    """

    def __init__(
        self, problem: Problem, solvers: Iterable[Solver[Any, Any]], machine: Any, limit: int | None
    ) -> None:
        self.problem, self.machine, self.limit = problem, machine, limit
        self.scope_limit = -1 if limit is None else min(limit, 1 << 62)
        self.solvers: dict[str, Solver[Any, Any]] = {}
        self.declined: dict[str, str] = {}
        self._defaults: dict[str, Choice] = {}
        for solver in solvers:
            reason = solver.decline(problem, machine)
            if reason is None and limit is not None:
                reason = self._over_limit(self.default_of(solver))
            if reason is None:
                self.solvers[solver.name] = solver
            else:
                self.declined[solver.name] = reason

    def default_of(self, solver: Solver[Any, Any]) -> Choice:
        if solver.name not in self._defaults:
            self._defaults[solver.name] = Choice(solver, solver.default_config(self.problem, self.machine))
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

    def allowed(self, method: str) -> list[Solver[Any, Any]]:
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

    def default(self, method: str) -> Choice:
        """The default config of the solver with the least cost; of equals, the first."""
        allowed = self.allowed(method)
        if len(allowed) == 1:
            return self.default_of(allowed[0])
        problem, machine = self.problem, self.machine
        bounds = sorted([(solver.least_cost(problem, machine), i) for i, solver in enumerate(allowed)])
        best = (inf, bounds[0][1])
        for bound, i in bounds:
            if bound > best[0]:
                break
            best = min(best, (self.cost(self.default_of(allowed[i])), i))
        return self.default_of(allowed[best[1]])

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
        allowed = {solver.name: solver for solver in self.allowed(method)}
        methods = list(dict.fromkeys([method, "direct" if method != "auto" else method, "auto"]))
        usable = [r for r in records if r.scope.method in methods and r.scope.limit in (self.scope_limit, -1)]
        for record in sorted(usable, key=lambda r: (methods.index(r.scope.method), -r.scope.limit)):
            if solver := allowed.get(record.solver):
                default = self.default_of(solver)
                for config in chain([default.config], solver.configs(self.problem, self.machine)):
                    choice = Choice(solver, config, tuned=True)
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
        # A state that decays, or a gradient that vanishes, would stay denormal and slow for step after step.
        self._flush_denormals = settings.flush_denormals or isinstance(problem, RnnProblem)

    def scope(self, method: str) -> Scope:
        return Scope(cpu_name(), self.machine.isa, repr(self.problem), method, self.scope_limit)

    def plan(self, choice: Choice, threads: int) -> Plan:
        """Deal the work out, and idle threads until it fits the workspace limit."""
        problem, machine = self.problem, self.machine
        schedule = choice.solver.schedule(problem, choice.config, with_threads(machine, threads))
        fewer = threads
        while schedule.workspace_bytes > machine.workspace_limit:
            fewer = max(1, min(fewer, schedule.workers) - 1)
            schedule = choice.solver.schedule(problem, choice.config, with_threads(machine, fewer))
        team = threads if schedule.workers > 1 else 1
        target = Target(machine, problem.dtype, schedule, team, self._flush_denormals)
        return Plan(problem, choice, target, tuple(self.solvers), self.declined)
