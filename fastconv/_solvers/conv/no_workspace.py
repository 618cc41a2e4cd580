"""The solver of last resort: it is slow, but it needs no workspace."""

from collections.abc import Iterator
from math import prod

from fastconv._core.machine import NO_LIMIT, Machine
from fastconv._core.problem import WIDTH, ConvProblem
from fastconv._heuristics import costs
from fastconv._heuristics.boxes import Box, ScratchLayout, Tiling, lay_out
from fastconv._heuristics.staging import Runs, Window, window_of
from fastconv._heuristics.threads import ceil_div
from fastconv._solvers.conv.boxed import BoxedSolver, Params

#: Outputs that the kernel computes at a time, as in no_workspace.pyx.
RUN = 256


def without_limit(machine: Machine) -> str | None:
    return "is only for a tight workspace_limit" if machine.workspace_limit == NO_LIMIT else None


def tap_window(problem: ConvProblem) -> Window:
    """Stages what a single tap meets along a row."""
    return window_of(problem, [Runs(1, stride, 1, 1) for stride in problem.stride], (0, 0, 0, 0, 1), 0)


def row_cycles(width: int) -> float:
    """One tap of one channel, for `width` neighbouring outputs."""
    return ceil_div(width, RUN) * costs.NO_WORKSPACE_TAP_CYCLES + width * costs.NO_WORKSPACE_TERM_CYCLES


class _Tiling(Tiling):
    budget = 0

    def __init__(self, problem: ConvProblem, config: tuple[()], machine: Machine) -> None:
        super().__init__(problem, machine)
        self.extent = (problem.batch, problem.out_channels, *problem.output)

    def footprint(self, box: Box) -> int:
        return 0

    def layout(self, box: Box) -> ScratchLayout:
        return lay_out(tap_window(self.problem))

    def cycles(self, box: Box) -> float:
        terms = self.problem.group_inputs * self.problem.taps + 1
        return prod(box[:WIDTH]) * row_cycles(box[WIDTH]) * terms


class NoWorkspace(BoxedSolver[tuple[()], Tiling]):
    name, tiling, entry, buffers = "no_workspace", _Tiling, ("conv/no_workspace", "forward"), ()

    def why_not_phase(self, problem: ConvProblem, machine: Machine) -> str | None:
        return without_limit(machine)

    def phase_configs(self, problem: ConvProblem, machine: Machine) -> Iterator[tuple[()]]:
        yield ()

    def params(self, tiling: Tiling, box: Box, layout: ScratchLayout) -> Params:
        return channels_of(tiling.problem)


def channels_of(problem: ConvProblem) -> Params:
    return {"in_channels": problem.group_inputs, "out_channels": problem.group_outputs}
