"""The weight gradient with Winograd's transforms."""

from collections.abc import Iterator
from functools import partial

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import Box
from fastconv._heuristics.conv_grad.partials import MOST_PARTIALS
from fastconv._heuristics.conv_grad.winograd import GradientConfig, WinogradShares, gradient_config
from fastconv._kernels.winograd.sampling import SAMPLE, WORD
from fastconv._solvers.conv.boxed import Params, fields_of
from fastconv._solvers.conv.winograd import lines_of, why_idle, why_not_transform
from fastconv._solvers.conv_grad.partials import PartialSolver
from fastconv._solvers.neighbours import neighbours


class WinogradWeights(PartialSolver[GradientConfig, WinogradShares]):
    """The kernel sums doubtful taps directly, or else writes a NaN, upon which a direct solver runs."""

    direct, module, buffers = False, "winograd/weights", ("staged", "x_points", "dy_points", "tables")

    def __init__(self, size: int) -> None:
        self.points, self.name = size + 2, f"winograd_{size}"
        self.tiling = partial(WinogradShares, points=self.points, sample=SAMPLE, word=WORD)

    def why_not(self, problem: ConvProblem, machine: Machine) -> str | None:
        return why_idle(problem) or why_not_transform(problem, self.points)

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[GradientConfig]:
        yield (default := gradient_config(problem, self.points, machine))
        most = (
            2 * problem.group_inputs - 1,
            2 * problem.group_outputs - 1,
            2 * default.band_kb,
            MOST_PARTIALS,
        )
        yield from (config for config in neighbours(default) if all(map(int.__le__, config, most)))

    def params(self, tiling: WinogradShares, box: Box) -> Params:
        steps = zip(("x_pitch", "x_point_step", "dy_point_step", "sum_step"), tiling.steps(box), strict=True)
        params = {"lines": lines_of(tiling.grid), "group_elements": tiling.elements(box) // box[1]}
        return params | dict(steps) | fields_of(tiling, "panel", "pass_tiles", "tile_cycles")
