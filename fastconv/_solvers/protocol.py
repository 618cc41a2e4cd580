"""What every solver offers the planner."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from types import ModuleType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from fastconv import _kernels
from fastconv._core.machine import Machine
from fastconv._heuristics.threads import Schedule


class Problem(Protocol):
    """A frozen, hashable description of one pass. It holds no arrays and no thread count."""

    @property
    def kind(self) -> str:
        """Its key in the registry of solvers."""

    @property
    def dtype(self) -> str:
        """The type of the arithmetic."""

    @property
    def flops(self) -> int:
        """Multiplications and additions, as the definition of the pass counts them."""


P = TypeVar("P", bound=Problem)
#: A config is a NamedTuple of ints, bools and strings. It settles the arithmetic, so it never
#: depends on ``machine.threads``.
C = TypeVar("C")


class Target(NamedTuple):
    """Where and how a routine runs. `team.read_team` reads it."""

    machine: Machine
    dtype: str
    schedule: Schedule
    team: int  #: threads asked of OpenMP; those beyond ``schedule.workers`` stay idle
    flush_denormals: bool

    def kernel(self, name: str) -> ModuleType:
        return _kernels.load(name, self.machine.isa, self.dtype)


class Solver(ABC, Generic[P, C]):
    """One algorithm. It keeps no state: all that it decides is in a config and a schedule."""

    #: The stable name that ``method=`` takes.
    name: str
    #: Whether it sums the products themselves, with no transform.
    direct = True

    @abstractmethod
    def decline(self, problem: P, machine: Machine) -> str | None:
        """Why this solver does not apply, in the user's words; None if it does."""

    @abstractmethod
    def default_config(self, problem: P, machine: Machine) -> C:
        """A valid config, found without measuring."""

    def configs(self, problem: P, machine: Machine) -> Iterable[C]:
        """Other valid configs, the most promising first."""
        return ()

    def least_cost(self, problem: P, machine: Machine) -> float:
        """A quick lower bound on `cost`. If another solver beats it, no config is worked out."""
        return 0.0

    def suits(self, problem: P, config: C, target: Target, w: Any) -> bool:
        """Whether a transform is of use on these flat weights. If not, a direct solver is quicker."""
        return True

    @abstractmethod
    def cost(self, problem: P, config: C, machine: Machine) -> float:
        """Estimated cycles on one thread."""

    @abstractmethod
    def schedule(self, problem: P, config: C, machine: Machine) -> Schedule:
        """Deal the work out to at most ``machine.threads``, within its workspace limit if possible."""

    @abstractmethod
    def build(self, problem: P, config: C, target: Target) -> Any:
        """The routine that packs weights and runs. Each kind of problem has its own interface."""
