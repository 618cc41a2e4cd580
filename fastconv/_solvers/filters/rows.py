"""What the solvers that walk rows share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, cast

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._core.machine import Machine
from fastconv._graph.graph import Node
from fastconv._graph.ops.filters import RowFilter
from fastconv._graph.values import Value
from fastconv._heuristics.filters import rows
from fastconv._heuristics.filters.problem import MODES, FilterProblem
from fastconv._heuristics.threads import Schedule
from fastconv._kernels.runtime.kernel import Kernel
from fastconv._solvers.builder import Builder
from fastconv._solvers.protocol import Planned, Solver

Operands = Sequence[Value | None]


class RowWalker(Solver[FilterProblem, tuple[()], rows.Blocks]):
    #: The kernel's module in ``filters/``.
    module: str
    has_wires = False

    def cycles_per_vector(self, problem: FilterProblem, machine: Machine) -> float:
        return problem.terms

    @abstractmethod
    def kernel(
        self, module: Any, grid: dict[str, Any], op: RowFilter, own: Operands
    ) -> tuple[Kernel, Operands]:
        """With the args that follow x, y and the fill value."""

    def configs(self, problem: FilterProblem, machine: Machine) -> Iterator[tuple[()]]:
        yield ()

    def cost(self, problem: FilterProblem, config: tuple[()], machine: Machine) -> float:
        return rows.cycles(problem, machine, self.cycles_per_vector(problem, machine))

    def schedule(self, problem: FilterProblem, config: tuple[()], machine: Machine) -> Schedule[rows.Blocks]:
        return rows.schedule(problem, machine, self.cost(problem, config, machine), self.has_wires)

    def lower(
        self, node: Node, plan: Planned[FilterProblem, tuple[()], rows.Blocks], program: Builder
    ) -> None:
        op, (x, fill, *own), (parts, lines) = cast(RowFilter, node.op), node.inputs, plan.schedule.blocks
        reaches = [(taps, before, MODES.index(mode)) for taps, before, mode in op.reaches]
        grid: dict[str, Any] = {"size": node.input(0).shape, "outputs": node.outputs[0].shape, "parts": parts}
        grid |= {"reaches": reaches, "lines": lines._asdict()}
        kernel, args = self.kernel(program.module(f"filters/{self.module}", "float64"), grid, op, own)
        program.flush_denormals = False  # SciPy keeps them
        workers, scratch = plan.schedule.workers, plan.schedule.scratch_bytes
        program.step(
            kernel, [x, node.outputs[0], fill, *args], prod(parts), workers=workers, scratch_bytes=scratch
        )


def tap_table(runs: Array, which: Array, offsets: Array, levels: Array | int = 0) -> Value:
    """The kernels' `Tap`s, each so many columns into one of the runs."""
    table = runs[which].astype(np.int32)
    table[:, 2] += offsets
    table[:, 3] = levels
    return Value.of(table)


def every_tap(op: RowFilter) -> Value:
    runs = cast(Array, op.runs)
    which = np.repeat(np.arange(len(runs)), runs[:, 3])
    firsts = runs[:, 3].cumsum() - runs[:, 3]
    return tap_table(runs, which, np.arange(len(which)) - firsts[which])
