"""Winograd's F(4, 3) and F(2, 3): 3-tap layers with a quarter to two thirds of the multiplications."""

from collections.abc import Iterator

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics import bounds, winograd
from fastconv._heuristics.boxes import Box, Layout
from fastconv._heuristics.partials import MOST_PARTIALS
from fastconv._heuristics.threads import ceil_div
from fastconv._heuristics.winograd import GradientConfig, WinogradConfig, WinogradShares, WinogradTiling
from fastconv._solvers.boxed import BoxedSolver
from fastconv._solvers.neighbours import neighbours
from fastconv._solvers.packing import Panels
from fastconv._solvers.partials import PartialSolver, ShareKernel
from fastconv._solvers.protocol import Target
from fastconv._solvers.routine import Kernel

#: With fewer channels in a group, the transforms cost more than they save.
LEAST_CHANNELS = 4
#: A run of tiles is staged whole, so its size is bounded.
MOST_CELLS = 1 << 15


def _fault(problem: ConvProblem, size: int) -> str | None:
    if problem.kernel[2] != 3 or problem.kernel[1] not in (1, 3):
        return f"needs a kernel that ends in 3 by 3 or 1 by 3, got {problem.spatial(problem.kernel)}"
    if problem.stride[1:] != (1, 1):
        return f"needs stride 1, got {problem.spatial(problem.stride)}"
    if problem.exact:
        return "needs a float x, since integers are summed exactly"
    if min(problem.group_inputs, problem.group_outputs) < LEAST_CHANNELS:
        return f"needs at least {LEAST_CHANNELS} input and output channels per group"
    _, rows, columns = problem.dilation
    planes = problem.span(0, min(2, problem.output[0]))
    if planes * rows * columns * winograd.Grid(problem, size).points > MOST_CELLS:
        return "would stage too much with so wide a stride or dilation"
    return None


class Winograd(BoxedSolver[WinogradConfig]):
    """A tile with an input or a weight that is not finite is summed again directly."""

    direct = False

    def __init__(self, size: int) -> None:
        self.size, self.name = size, f"winograd_{size}"

    def refuse(self, problem: ConvProblem, machine: Machine) -> str | None:
        return _fault(problem, self.size)

    def least(self, problem: ConvProblem, machine: Machine) -> float:
        products = bounds.peak_cycles(problem, machine) * bounds.winograd_share(problem, self.size)
        return products + bounds.transposing_cycles(problem, True)

    def choose(self, problem: ConvProblem, machine: Machine) -> WinogradConfig:
        return winograd.forward_config(problem, self.size, machine)

    def vary(self, problem: ConvProblem, machine: Machine) -> Iterator[WinogradConfig]:
        default = self.choose(problem, machine)
        vectors = ceil_div(problem.group_outputs, machine.lanes(problem.itemsize))
        other = winograd.forward_config(problem, self.size, machine, late=not default.late_weights)
        yield other
        for config in (default, other):
            bands = [config.band_kb * sixths // 6 for sixths in (4, 9, 2, 18)]
            yield from neighbours(
                config, vectors=range(2, 1 + min(4, vectors)), band_kb=bands, late_weights=()
            )

    def tiling(self, problem: ConvProblem, config: WinogradConfig, machine: Machine) -> WinogradTiling:
        return WinogradTiling(problem, self.size, config, machine)

    def panels(self, problem: ConvProblem, config: WinogradConfig, machine: Machine) -> Panels:
        width = config.vectors * machine.lanes(problem.itemsize)
        return Panels(width, problem.group_outputs, winograd=0 if config.late_weights else self.size)

    def kernel(self, tiling: WinogradTiling, box: Box, layout: Layout, target: Target) -> Kernel:
        problem = tiling.problem
        job = {
            "size": self.size,
            "height_size": tiling.grid.height_size,
            "in_channels": tiling.inputs,
            "out_channels": tiling.outputs,
            "panel": tiling.channel_unit,
            "depth_block": tiling.config.depth_block,
            "pitch": tiling.pitch,
            "transformed": Panels(tiling.channel_unit, tiling.outputs).elements(problem),
            "weight_step": tiling.weight_step,
            "far_weights": tiling.far_weights,
        }
        job.update(zip(("point_step", "product_step"), tiling.point_steps(box), strict=True))
        job.update(
            zip(("staged", "points", "products", "weights", "sums", "tables"), layout.offsets, strict=True)
        )
        kernel: Kernel = target.kernel("winograd").kernel(job)
        return kernel


class WinogradWeights(PartialSolver[GradientConfig]):
    """If its result is not finite, the caller runs a direct solver instead."""

    direct = False

    def __init__(self, size: int) -> None:
        self.size, self.name = size, f"winograd_{size}"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        return _fault(problem, self.size)

    def least_cost(self, problem: ConvProblem, machine: Machine) -> float:
        return bounds.peak_cycles(problem, machine) * bounds.winograd_share(problem, self.size)

    def default_config(self, problem: ConvProblem, machine: Machine) -> GradientConfig:
        return winograd.gradient_config(problem, self.size, machine)

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[GradientConfig]:
        most = (2 * problem.group_inputs - 1, 2 * problem.group_outputs - 1, machine.l2 >> 9, MOST_PARTIALS)
        for config in neighbours(self.default_config(problem, machine)):
            if all(map(int.__le__, config, most)):
                yield config

    def tiling(self, problem: ConvProblem, config: GradientConfig, machine: Machine) -> WinogradShares:
        return WinogradShares(problem, self.size, config, machine)

    def kernel(self, tiling: WinogradShares, box: Box, layout: Layout, target: Target) -> ShareKernel:
        job = {
            "size": self.size,
            "height_size": tiling.grid.height_size,
            "panel": tiling.panel,
            "pass_tiles": tiling.pass_tiles,
            "group_elements": tiling.elements(box) // box[1],
        }
        job.update(
            zip(("x_pitch", "x_point_step", "dy_point_step", "sum_step"), tiling.steps(box), strict=True)
        )
        job.update(zip(("staged", "x_points", "dy_points", "tables"), layout.offsets, strict=True))
        kernel: ShareKernel = target.kernel("winograd_weights").kernel(job)
        return kernel
