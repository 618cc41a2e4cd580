"""What the planner and the tuner ask of the place where a node runs."""

from dataclasses import dataclass

from fastconv._core import settings
from fastconv._core.dtypes import Array
from fastconv._core.machine import Machine
from fastconv._core.problem import Problem
from fastconv._graph.graph import Graph, Node
from fastconv._solvers.builder import Builder
from fastconv._solvers.registry import FAMILIES, Family, checked_method


@dataclass(frozen=True)
class Target:
    """The CPU. `_cuda.target.Gpu` overrides what is different on a device."""

    name: str  #: as the tuning database knows it, like `isa`
    machine: Machine  #: the CPU that runs the program, with one thread
    limit: int | None  #: ``workspace_limit``

    @property
    def isa(self) -> str:
        return self.machine.setting

    def problem_of(self, node: Node) -> Problem:
        """As its solvers see it. Raises if the node cannot run here."""
        return node.problem

    def family(self, problem: Problem) -> Family:
        return FAMILIES[problem.kind]

    def checked_method(self, kind: str, method: object) -> str:
        return checked_method(kind, method)

    def builder(self, graph: Graph) -> Builder:
        return Builder(graph, self.machine, settings.current().flush_denormals)

    def upload(self, array: Array) -> Array:
        return array

    def download(self, array: Array) -> Array:
        return array

    def repeats(self, cycles: float) -> int:
        """The runs of about so many cycles that the tuner times as one."""
        return 1

    def wait(self) -> None:
        """Until all that has been started is done."""
