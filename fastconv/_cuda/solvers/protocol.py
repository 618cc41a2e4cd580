"""The solver protocol, for a device in place of a CPU."""

from abc import abstractmethod
from typing import Any, TypeVar

from fastconv._core.device import DeviceProblem
from fastconv._cuda.heuristics.launch import Work
from fastconv._heuristics.threads import Schedule
from fastconv._solvers.protocol import Solver

C = TypeVar("C")


class DeviceSolver(Solver[DeviceProblem, C]):
    """Each `machine` is a `Device`. It applies if any of its configs is within that device's limits."""

    def refuse(self, problem: DeviceProblem) -> str | None:
        """Why it does not apply on any device."""
        return None

    @abstractmethod
    def configs(self, problem: DeviceProblem, machine: Any) -> tuple[C, ...]:
        """All valid configs, the most promising first."""

    def decline(self, problem: DeviceProblem, machine: Any) -> str | None:
        reason = self.refuse(problem)
        if reason is None and not self.configs(problem, machine):
            return f"has no tile that fits the registers, shared memory and grid of {machine.name}"
        return reason

    def default_config(self, problem: DeviceProblem, machine: Any) -> C:
        return self.configs(problem, machine)[0]

    @abstractmethod
    def workspace_bytes(self, problem: DeviceProblem, config: C) -> int: ...

    @abstractmethod
    def work(self, problem: DeviceProblem, config: C) -> Work: ...

    def schedule(self, problem: DeviceProblem, config: C, machine: Any) -> Schedule:
        work = self.work(problem, config)
        grid = f"{work.blocks} of {work.threads} threads and {work.shared_bytes:,} bytes of shared memory"
        return Schedule(1, 0, self.workspace_bytes(problem, config), blocks=grid)
