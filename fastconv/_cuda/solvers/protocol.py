"""What the solvers of a device share. Of the `machine` they read only its workspace limit."""

from abc import abstractmethod
from collections.abc import Iterator

from fastconv._core.machine import Machine
from fastconv._cuda.builder import LaunchBuilder
from fastconv._cuda.heuristics.launch import Work
from fastconv._cuda.problem import Device, DeviceProblem
from fastconv._graph.graph import Node
from fastconv._heuristics.threads import Schedule
from fastconv._solvers.builder import Builder
from fastconv._solvers.protocol import C, Planned, Solver


class DeviceSolver(Solver[DeviceProblem, C, str]):
    """It applies if any of its configs is within the device's limits."""

    @abstractmethod
    def ranked(self, problem: DeviceProblem, device: Device) -> tuple[C, ...]:
        """All valid configs, the most promising first."""

    @abstractmethod
    def workspace_bytes(self, problem: DeviceProblem, config: C) -> int: ...

    @abstractmethod
    def work(self, problem: DeviceProblem, config: C) -> Work: ...

    @abstractmethod
    def launch(self, node: Node, problem: DeviceProblem, config: C, program: LaunchBuilder) -> None:
        """Add the node's launches. If it is empty, the problem has 1 for each size of 0."""

    def why_not(self, problem: DeviceProblem, machine: Machine) -> str | None:
        if any(self.configs(problem, machine)):
            return None
        return f"has no tile that fits the registers, shared memory and grid of {problem.device.name}"

    def configs(self, problem: DeviceProblem, machine: Machine) -> Iterator[C]:
        return iter(self.ranked(problem, problem.device._replace(workspace_limit=machine.workspace_limit)))

    def schedule(self, problem: DeviceProblem, config: C, machine: Machine) -> Schedule[str]:
        work = self.work(problem, config)
        grid = f"{work.blocks} of {work.threads} threads and {work.shared_bytes:,} bytes of shared memory"
        return Schedule(grid, 1, 0, self.workspace_bytes(problem, config))

    def lower(self, node: Node, plan: Planned[DeviceProblem, C, str], program: Builder) -> None:
        assert isinstance(program, LaunchBuilder)
        self.launch(node, plan.problem, plan.config, program)
