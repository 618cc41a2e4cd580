"""Winograd's solvers, named for the outputs of a 3-tap tile: F(4, 3) has six points, and F(2, 3) four."""

from collections.abc import Iterator
from math import gcd

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics import bounds, winograd
from fastconv._heuristics.boxes import Box, Layout
from fastconv._heuristics.partials import MOST_PARTIALS
from fastconv._heuristics.threads import ceil_div
from fastconv._heuristics.tile_grid import Grid, grid_of
from fastconv._heuristics.winograd import GradientConfig, WinogradConfig, WinogradShares, WinogradTiling
from fastconv._solvers import pieces
from fastconv._solvers.boxed import PACK_CYCLES, PACK_START_CYCLES, BoxedSolver, largest_piece
from fastconv._solvers.neighbours import neighbours
from fastconv._solvers.packing import Packer, Panels
from fastconv._solvers.partials import PartialSolver, ShareKernel
from fastconv._solvers.protocol import Target
from fastconv._solvers.routine import Array, Kernel

#: With fewer channels in a group, the transforms cost more than they save.
LEAST_CHANNELS = 4
#: A run of tiles is staged and transformed whole, so its size is bounded.
MOST_CELLS = 1 << 15
MOST_PARTS = 64
#: The transforms magnify the rounding of each point's sum, so its terms are bounded. By the size of an element.
MOST_TERMS = {4: 1 << 13, 8: 1 << 16}


def _idle(problem: ConvProblem) -> str | None:
    """Why there is nothing to transform."""
    kernel, stride, dilation = problem.kernel, problem.stride, problem.dilation
    for i in (1, 2):
        if kernel[i] * gcd(stride[i], dilation[i]) > stride[i]:
            return None
    return f"needs windows that overlap along the height or the width, got {_geometry(problem)}"


def _geometry(problem: ConvProblem) -> str:
    return f"kernel {problem.spatial(problem.kernel)} at stride {problem.spatial(problem.stride)}"


def _fault(problem: ConvProblem, points: int) -> str | None:
    if problem.exact:
        return "needs a float x, since integers are summed exactly"
    if problem.group_outputs < LEAST_CHANNELS:
        return f"needs at least {LEAST_CHANNELS} output channels per group"
    if points == 4 and (max(problem.kernel[1:]) > 3 or problem.stride[1:] != (1, 1)):
        return f"needs stride 1 and at most 3 taps along the height and the width, got {_geometry(problem)}"
    grid = grid_of(problem, points)
    if grid.parts > MOST_PARTS:
        return f"would cut the kernel into {grid.parts} parts, and takes at most {MOST_PARTS}"
    if problem.group_inputs * grid.parts < LEAST_CHANNELS:
        return f"needs at least {ceil_div(LEAST_CHANNELS, grid.parts)} input channels per group"
    _, tiles, cells = grid.counts(1, min(2, problem.output[0]), *grid.unit)
    if max(cells, tiles * grid.points * grid.parts) > MOST_CELLS:
        return "would stage too much with so wide a stride or dilation"
    return None


def _too_coarse(problem: ConvProblem, points: int) -> str | None:
    grid = grid_of(problem, points)
    terms = problem.group_inputs * grid.parts * problem.kernel[0]
    if terms > MOST_TERMS[problem.itemsize]:
        return f"would round too much, with so many input channels and {_geometry(problem)}"
    return None


def _lines(grid: Grid) -> list[dict[str, int]]:
    return [grid.height._asdict(), grid.width._asdict()]


class Winograd(BoxedSolver[WinogradConfig]):
    """The kernel sums directly each tile whose input or weights the transforms would spoil."""

    direct = False

    def __init__(self, size: int) -> None:
        self.points, self.name = size + 2, f"winograd_{size}"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        """The smaller stride phases of a transposed pass may have nothing to transform."""
        if reason := _idle(largest_piece(problem)):
            return reason if problem.kind == "forward" else f"{reason} in a stride phase"
        return super().decline(problem, machine)

    def work(self, problem: ConvProblem) -> float:
        grid = grid_of(problem, self.points)
        return grid.tiles * grid.points * grid.parts * problem.kernel[0] * problem.out_channels

    def refuse(self, problem: ConvProblem, machine: Machine) -> str | None:
        return _fault(problem, self.points) or _too_coarse(problem, self.points)

    def least(self, problem: ConvProblem, machine: Machine) -> float:
        grid = grid_of(problem, self.points)
        cycles = winograd.least_forward_cycles(grid, machine)
        if not problem.prepared:
            weights = problem.weight_count
            may_be_late = weights * grid.growth * problem.itemsize > machine.l2
            cycles += PACK_START_CYCLES + PACK_CYCLES * weights * (1 if may_be_late else 1 + grid.growth)
        return cycles + bounds.transposing_cycles(problem, True, machine)

    def cost(self, problem: ConvProblem, config: WinogradConfig, machine: Machine) -> float:
        """The mean box counts a tile at the edge by its outputs, but it takes the time of a whole one."""
        return max(super().cost(problem, config, machine), self.least_cost(problem, machine))

    def suits(self, problem: ConvProblem, config: WinogradConfig, target: Target, w: Array) -> bool:
        """Most groups and stride phases must pass the test of their weights."""
        parts, plain = pieces.split(problem), config._replace(late_weights=1)
        panels = [self.panels(part.problem, plain, target.machine) for part in parts]
        packer = Packer(problem, parts, panels, target)
        fit = packer.fit_groups(packer.pack(w, None)[0])
        return 2 * sum(fit) >= len(fit)

    def choose(self, problem: ConvProblem, machine: Machine) -> WinogradConfig:
        return winograd.forward_config(problem, self.points, machine)

    def vary(self, problem: ConvProblem, machine: Machine) -> Iterator[WinogradConfig]:
        default = self.choose(problem, machine)
        vectors = ceil_div(problem.group_outputs, machine.lanes(problem.itemsize))
        other = winograd.forward_config(problem, self.points, machine, late=not default.late_weights)
        yield other
        for config in (default, other):
            bands = [config.band_kb * sixths // 6 for sixths in (4, 9, 2, 18)]
            yield from neighbours(
                config, vectors=range(2, 1 + min(4, vectors)), band_kb=bands, late_weights=()
            )

    def tiling(self, problem: ConvProblem, config: WinogradConfig, machine: Machine) -> WinogradTiling:
        return WinogradTiling(problem, self.points, config, machine)

    def panels(self, problem: ConvProblem, config: WinogradConfig, machine: Machine) -> Panels:
        width = config.vectors * machine.lanes(problem.itemsize)
        grid = grid_of(problem, self.points)
        lines = () if config.late_weights else (grid.height, grid.width)
        return Panels(width, problem.group_outputs, winograd=lines, least_terms=winograd.least_terms(grid))

    def kernel(self, tiling: WinogradTiling, box: Box, layout: Layout, target: Target) -> Kernel:
        problem = tiling.problem
        plain = Panels(tiling.channel_unit, tiling.outputs)
        lines = () if tiling.weight_step else (tiling.grid.height, tiling.grid.width)
        job = {
            "lines": _lines(tiling.grid),
            "in_channels": tiling.inputs,
            "out_channels": tiling.outputs,
            "panel": tiling.channel_unit,
            "depth_block": tiling.config.depth_block,
            "pitch": tiling.pitch,
            "transformed": plain.elements(problem),
            "profiles": plain._replace(winograd=lines).elements(problem),
            "weight_step": tiling.weight_step,
            "far_weights": tiling.far_weights,
        }
        job.update(zip(("point_step", "product_step"), tiling.point_steps(box), strict=True))
        buffers = ("staged", "points", "products", "weights", "sums", "maps", "verdicts", "tables")
        job.update(zip(buffers, layout.offsets, strict=True))
        kernel: Kernel = target.kernel("winograd").kernel(job)
        return kernel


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
        kernel: ShareKernel = target.kernel("winograd_weights").kernel(job)
        return kernel
