"""A plan: the solver, block sizes, threads and workspace of one problem."""

import sys
from functools import cached_property
from typing import Any, NamedTuple

from fastconv._solvers.protocol import Problem, Solver, Target

_REPLAYED_KINDS = ("forward", "transposed", "weights", "rnn", "rnn_backward")


def debug(message: str, *args: object) -> None:
    # Nobody listens to a logger if logging is not imported, and importing it takes milliseconds.
    if logging := sys.modules.get("logging"):
        logging.getLogger("fastconv").debug(message, *args)


class Choice(NamedTuple):
    """The arithmetic of a problem. It does not depend on the thread count."""

    solver: Solver[Any, Any]
    config: Any
    tuned: bool = False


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
        self,
        problem: Problem,
        choice: Choice,
        target: Target,
        candidates: tuple[str, ...],
        declined: dict[str, str],
    ) -> None:
        self._problem = problem
        self._solver = choice.solver
        self._target = target
        self._declined = declined
        self.method = choice.solver.name
        self.config = choice.config
        self.tuned = choice.tuned
        self.workers = target.schedule.workers
        self.workspace_bytes = target.schedule.workspace_bytes
        self.intermediate_bytes = target.schedule.intermediate_bytes
        self.isa = target.machine.isa
        self.flops = problem.flops
        self.candidates = candidates

    @property
    def problem(self) -> str:
        return str(self._problem)

    @property
    def declined(self) -> dict[str, str]:
        return dict(self._declined)

    @cached_property
    def _routine(self) -> Any:
        return self._solver.build(self._problem, self.config, self._target)

    def _log(self) -> None:
        """The line can be given to ``fastconv bench`` as it is: what that cannot run is a comment."""
        debug(
            "%s%s  # %s %s, %s, %s, %d workers, %d bytes of workspace",
            "" if self._problem.kind in _REPLAYED_KINDS else "# ",
            *(self._problem, self.method, self.config, self.isa, "tuned" if self.tuned else "not tuned"),
            *(self.workers, self.workspace_bytes),
        )

    def __repr__(self) -> str:
        schedule = self._target.schedule
        rows = [
            ("problem", self._problem),
            ("method", f"{self.method} ({self.isa}, {'tuned' if self.tuned else 'not tuned'})"),
            ("config", _fields(self.config)),
            ("blocks", _fields(schedule.blocks)),
            ("workers", f"{self.workers} (balance {schedule.balance:.2f})"),
            ("workspace", f"{self.workspace_bytes:,} bytes"),
            ("between", self.intermediate_bytes and f"{self.intermediate_bytes:,} bytes of whole arrays"),
            ("candidates", ", ".join(self.candidates)),
            *(("declined", f"{name}: {reason}") for name, reason in self._declined.items()),
        ]
        return "\n".join(f"{label:<11} {text}" for label, text in rows if text)


def _fields(record: Any) -> str:
    if hasattr(record, "_asdict"):
        return ", ".join(f"{name}={value}" for name, value in record._asdict().items())
    return "" if record is None else str(record)
