"""The solvers of last resort: they are slow, but they need no workspace."""

from collections.abc import Iterable
from functools import partial
from math import prod

from fastconv._core.machine import NO_LIMIT, Machine
from fastconv._core.problem import WIDTH, ConvProblem
from fastconv._heuristics.boxes import Box, Layout, Tiling, lay_out
from fastconv._heuristics.staging import Runs, Window, window_of
from fastconv._heuristics.threads import Schedule, burst_of, ceil_div, thread_balance, useful_threads
from fastconv._solvers.conv.boxed import BoxedSolver
from fastconv._solvers.conv.packing import Panels
from fastconv._solvers.conv_grad.partials import WeightsRoutine
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.routine import Kernel

#: Outputs that the kernel computes at a time, as in plain.pyx.
RUN = 256
#: Finding the inputs that one tap meets along one run.
TAP_CYCLES = 200


def without_limit(machine: Machine) -> str | None:
    return "is only for a tight workspace_limit" if machine.workspace_limit == NO_LIMIT else None


def tap_window(problem: ConvProblem) -> Window:
    """Stages what a single tap meets along a row."""
    return window_of(problem, [Runs(1, stride, 1, 1) for stride in problem.stride], (0, 0, 0, 0, 1), 0)


def row_cycles(width: int) -> int:
    """One tap of one channel, for `width` neighbouring outputs."""
    return ceil_div(width, RUN) * TAP_CYCLES + width


class _Tiling(Tiling):
    budget = 0

    def __init__(self, problem: ConvProblem, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.extent = (problem.batch, problem.out_channels, *problem.output)

    def footprint(self, box: Box) -> int:
        return 0

    def layout(self, box: Box) -> Layout:
        return lay_out(tap_window(self.problem))

    def cycles(self, box: Box) -> float:
        return (
            prod(box[:WIDTH]) * row_cycles(box[WIDTH]) * (self.problem.group_inputs * self.problem.taps + 1)
        )


class Plain(BoxedSolver[tuple[()]]):
    name = "no_workspace"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        return self.refuse(problem, machine)

    def refuse(self, problem: ConvProblem, machine: Machine) -> str | None:
        return without_limit(machine)

    def choose(self, problem: ConvProblem, machine: Machine) -> tuple[()]:
        return ()

    def vary(self, problem: ConvProblem, machine: Machine) -> Iterable[tuple[()]]:
        return ()

    def tiling(self, problem: ConvProblem, config: tuple[()], machine: Machine) -> Tiling:
        return _Tiling(problem, machine)

    def panels(self, problem: ConvProblem, config: tuple[()], machine: Machine) -> Panels:
        return Panels(1, problem.out_channels)

    def kernel(self, tiling: Tiling, box: Box, layout: Layout, target: Target) -> Kernel:
        kernel: Kernel = target.kernel("conv/no_workspace").forward(_job(tiling.problem))
        return kernel


class PlainWeights(Solver[ConvProblem, tuple[()]]):
    """Each weight, and each bias, is a task."""

    name = "no_workspace"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        return without_limit(machine)

    def default_config(self, problem: ConvProblem, machine: Machine) -> tuple[()]:
        return ()

    def cost(self, problem: ConvProblem, config: tuple[()], machine: Machine) -> float:
        depth, height, width = problem.output
        return _sums(problem) * problem.batch * depth * height * (2 * row_cycles(width) + 4 * width)

    def schedule(self, problem: ConvProblem, config: tuple[()], machine: Machine) -> Schedule:
        cycles, tasks = self.cost(problem, config, machine), _sums(problem)
        workers = min(tasks, useful_threads(cycles, machine))
        return Schedule(workers, 0, 0, burst_of(cycles / tasks), thread_balance(tasks, workers))

    def build(self, problem: ConvProblem, config: tuple[()], target: Target) -> WeightsRoutine:
        whole = {"start": (0,) * 5, "count": (problem.batch, 1, *problem.output)}
        return partial(
            target.kernel("conv/no_workspace").weights, _job(problem), whole, tap_window(problem), target
        )


def _sums(problem: ConvProblem) -> int:
    return problem.weight_count + problem.out_channels


def _job(problem: ConvProblem) -> dict[str, int]:
    return {"in_channels": problem.group_inputs, "out_channels": problem.group_outputs}
