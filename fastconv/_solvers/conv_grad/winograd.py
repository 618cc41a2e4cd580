"""The weight gradient with Winograd's transforms."""

from collections.abc import Iterator

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import Box, Layout
from fastconv._heuristics.conv import winograd
from fastconv._heuristics.conv.tile_grid import grid_of
from fastconv._heuristics.conv.winograd import GradientConfig, WinogradShares
from fastconv._heuristics.conv_grad.partials import MOST_PARTIALS
from fastconv._solvers.conv_grad.partials import PartialSolver, ShareKernel
from fastconv._solvers.neighbours import neighbours
from fastconv._solvers.protocol import Target


class WinogradWeights(PartialSolver[GradientConfig]):
    """The kernel sums doubtful taps directly. If dw is not finite, the caller runs a direct solver."""

    direct = False

    def __init__(self, size: int) -> None:
        self.points, self.name = size + 2, f"winograd_{size}"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        return _idle(problem) or _fault(problem, self.points)

    def least_cost(self, problem: ConvProblem, machine: Machine) -> float:
        return winograd.least_gradient_cycles(grid_of(problem, self.points), machine)

    def default_config(self, problem: ConvProblem, machine: Machine) -> GradientConfig:
        return winograd.gradient_config(problem, self.points, machine)

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[GradientConfig]:
        most = (2 * problem.group_inputs - 1, 2 * problem.group_outputs - 1, machine.l2 >> 9, MOST_PARTIALS)
        for config in neighbours(self.default_config(problem, machine)):
            if all(map(int.__le__, config, most)):
                yield config

    def tiling(self, problem: ConvProblem, config: GradientConfig, machine: Machine) -> WinogradShares:
        return WinogradShares(problem, self.points, config, machine)

    def kernel(self, tiling: WinogradShares, box: Box, layout: Layout, target: Target) -> ShareKernel:
        job = {
            "lines": _lines(tiling.grid),
            "pixels": (tiling.problem.batch, 1, *tiling.problem.output),
            "band": (tiling.band[0], 1, *tiling.band[1:]),
            "panel": tiling.panel,
            "pass_tiles": tiling.pass_tiles,
            "group_elements": tiling.elements(box) // box[1],
        }
        job.update(
            zip(("x_pitch", "x_point_step", "dy_point_step", "sum_step"), tiling.steps(box), strict=True)
        )
        job.update(zip(("staged", "x_points", "dy_points", "tables"), layout.offsets, strict=True))
        kernel: ShareKernel = target.kernel("winograd/weights").kernel(job)
        return kernel
