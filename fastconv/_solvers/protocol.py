"""What every solver offers the planner."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem, Problem
from fastconv._graph.graph import Node
from fastconv._heuristics.threads import Schedule
from fastconv._solvers.builder import Builder

P = TypeVar("P", bound=Problem)
#: A config is a NamedTuple of ints, bools and strings. It settles the arithmetic, so it never
#: depends on ``machine.threads``.
C = TypeVar("C")
#: A solver's own record of how it cut the work.
B = TypeVar("B")


class Planned(NamedTuple, Generic[P, C, B]):
    """All that was decided for a size class."""

    problem: P  #: the largest of the class, in plain ints
    config: C
    schedule: Schedule[B]
    machine: Machine  #: with one thread


class Solver(ABC, Generic[P, C, B]):
    """One algorithm. It keeps no state: all that it decides is in a config and a schedule."""

    #: The stable name that ``method=`` takes.
    name: str
    #: Whether it sums the products themselves, with no transform.
    direct = True
    #: Whether `lower` lets a plan serve any size along the elastic axes (`_heuristics.elastic`).
    is_elastic = False
    #: Unless empty, any mix of the values that `configs` lists is valid, with any count in these fields.
    free_fields: tuple[str, ...] = ()

    def why_not(self, problem: P, machine: Machine) -> str | None:
        """Why this solver does not apply, in the user's words; None if it does."""
        return None

    def suits(self, node: Node, problem: P, config: C, program: Builder) -> bool:
        """Whether a transform suits the node's constant weights. If not, a direct solver is quicker."""
        return True

    def serves_class(self, problem: P, config: C, machine: Machine) -> bool:
        """Whether the config is good for the whole size class. If not, each size is planned."""
        return True

    @abstractmethod
    def configs(self, problem: P, machine: Machine) -> Iterator[C]:
        """Valid configs: the default, found without measuring, and then the most promising others."""

    @abstractmethod
    def cost(self, problem: P, config: C, machine: Machine) -> float:
        """Estimated cycles on one thread."""

    def least_cost(self, problem: P, machine: Machine) -> float:
        """No config costs less. It spares the search for one, where that is slow."""
        return 0

    @abstractmethod
    def schedule(self, problem: P, config: C, machine: Machine) -> Schedule[B]:
        """Partition the work among at most ``machine.threads``, within its workspace limit if possible."""

    @abstractmethod
    def lower(self, node: Node, plan: Planned[P, C, B], program: Builder) -> None:
        """Add the steps that compute the node's outputs. Its problem is any of the plan's size class."""


class Adapter(Solver[P, C, B]):
    """Asks another solver about a convolution that stands for its own problem."""

    def __init__(self, solver: Solver[ConvProblem, C, B]) -> None:
        self.solver, self.name, self.direct = solver, solver.name, solver.direct
        self.free_fields = solver.free_fields

    @abstractmethod
    def adapted(self, problem: P, machine: Machine) -> tuple[ConvProblem, Machine]: ...

    def why_not(self, problem: P, machine: Machine) -> str | None:
        return self.solver.why_not(*self.adapted(problem, machine))

    def suits(self, node: Node, problem: P, config: C, program: Builder) -> bool:
        return self.solver.suits(node, self.adapted(problem, program.machine)[0], config, program)

    def serves_class(self, problem: P, config: C, machine: Machine) -> bool:
        conv, machine = self.adapted(problem, machine)
        return self.solver.serves_class(conv, config, machine)

    def configs(self, problem: P, machine: Machine) -> Iterator[C]:
        return self.solver.configs(*self.adapted(problem, machine))

    def cost(self, problem: P, config: C, machine: Machine) -> float:
        conv, machine = self.adapted(problem, machine)
        return self.solver.cost(conv, config, machine)

    def least_cost(self, problem: P, machine: Machine) -> float:
        return self.solver.least_cost(*self.adapted(problem, machine))
