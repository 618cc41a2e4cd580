"""Winograd's solvers, named for the outputs of a 3-tap tile: F(4, 3) has six points, and F(2, 3) four."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import gcd, prod

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._graph.graph import Node
from fastconv._graph.values import Value
from fastconv._heuristics.boxes import Box, ScratchLayout
from fastconv._heuristics.conv import winograd
from fastconv._heuristics.conv.packing import packing_cycles, packing_threads
from fastconv._heuristics.conv.tile_grid import TileAxis, TileGrid, grid_of
from fastconv._heuristics.conv.winograd import WinogradConfig, WinogradTiling
from fastconv._heuristics.threads import ceil_div
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import BoxedSolver, Params, fields_of
from fastconv._solvers.conv.packing import Panels
from fastconv._solvers.conv.phases import WeightMap, split
from fastconv._solvers.neighbours import neighbours

#: With fewer channels in a group, the transforms cost more than they save.
LEAST_CHANNELS = 4
#: A run of tiles is staged and transformed whole, so its size is bounded.
MOST_CELLS = 1 << 15
MOST_PARTS = 64
#: The transforms magnify the rounding of each point's sum, so its terms are bounded. By the element's size.
MOST_TERMS = {4: 1 << 13, 8: 1 << 16}


def why_idle(problem: ConvProblem) -> str | None:
    """Why there is nothing to transform."""
    kernel, stride, dilation = problem.kernel, problem.stride, problem.dilation
    for i in (1, 2):
        if kernel[i] * gcd(stride[i], dilation[i]) > stride[i]:
            return None
    return f"needs windows that overlap along the height or the width, got {shown_window(problem)}"


def shown_window(problem: ConvProblem) -> str:
    return f"kernel {problem.spatial(problem.kernel)} at stride {problem.spatial(problem.stride)}"


def why_not_transform(problem: ConvProblem, points: int) -> str | None:
    if problem.exact:
        return "needs a float x, since integers are summed exactly"
    if problem.group_outputs < LEAST_CHANNELS:
        return f"needs at least {LEAST_CHANNELS} output channels per group"
    if points == 4 and (max(problem.kernel[1:]) > 3 or problem.stride[1:] != (1, 1)):
        return (
            f"needs stride 1 and at most 3 taps along the height and the width, got {shown_window(problem)}"
        )
    grid = grid_of(problem, points)
    if grid.parts > MOST_PARTS:
        return f"would cut the kernel into {grid.parts} parts, and takes at most {MOST_PARTS}"
    if problem.group_inputs * grid.parts < LEAST_CHANNELS:
        return f"needs at least {ceil_div(LEAST_CHANNELS, grid.parts)} input channels per group"
    _, tiles, cells = grid.counts(1, min(2, problem.output[0]), *grid.unit)
    if max(cells, tiles * grid.points * grid.parts) > MOST_CELLS:
        return "would stage too much with so wide a stride or dilation"
    return None


def lines_of(grid: TileGrid) -> list[dict[str, int]]:
    return [grid.height._asdict(), grid.width._asdict()]


@dataclass(frozen=True)
class _Transformed(Panels):
    """The plain panels, then any transformed ones, then each group's profile (winograd/guard.pxd)."""

    lines: tuple[TileAxis, ...] = ()  #: along the height and the width; none if boxes transform the weights
    least_terms: float = 0  #: that the profile asks of a window

    def elements(self, problem: ConvProblem) -> int:
        plane = prod(line.points * line.parts for line in self.lines) if self.lines else 0
        return self.lanes(problem) * problem.group_inputs * (problem.taps + problem.kernel[0] * plane)

    def size(self, problem: ConvProblem, program: Builder) -> int:
        module = program.module("winograd/filters", problem.dtype)
        profile: int = module.profile_elements(problem.group_inputs)
        return (self.elements(problem) + problem.groups * profile) * problem.itemsize

    def fill(self, program: Builder, phase: ConvProblem, w: Value, source: WeightMap, target: Value) -> None:
        super().fill(program, phase, w, source, target)
        inputs, panels, machine = phase.group_inputs, self.lanes(phase) // self.width, program.machine
        if self.least_terms:
            sizes = (phase.groups, inputs, phase.taps, panels, self.width)
            profiler = program.module("winograd/filters", phase.dtype).Profiler(*sizes, self.least_terms)
            findings, scratch = program.temporary(profiler.findings_bytes), profiler.scratch_bytes
            workers = packing_threads(panels, phase.weight_count, machine)
            program.step(profiler.survey, [target, findings], panels, workers=workers, scratch_bytes=scratch)
            program.step(profiler.join, [findings, target.after(self.elements(phase) * phase.itemsize)])
        if self.lines:
            pieces, lines = ceil_div(inputs, 32), [line._asdict() for line in self.lines]
            module = program.module("winograd/forward", phase.dtype)
            kernel = module.transforming(*lines, phase.kernel, inputs, panels, self.width, pieces)
            workers = packing_threads(panels * pieces, self.elements(phase), machine)
            program.step(kernel, [target], panels * pieces, workers=workers)


class Winograd(BoxedSolver[WinogradConfig, WinogradTiling]):
    """The kernel sums directly each tile whose input or weights the transforms would spoil."""

    direct, entry = False, ("winograd/forward", "kernel")
    buffers = "staged", "points", "products", "weights", "sums", "maps", "verdicts", "tables"
    is_elastic = True

    def __init__(self, size: int) -> None:
        self.points, self.name = size + 2, f"winograd_{size}"
        self.tiling = partial(WinogradTiling, points=self.points)

    def work(self, problem: ConvProblem) -> float:
        grid = grid_of(problem, self.points)
        return grid.tiles * grid.points * grid.parts * problem.kernel[0] * problem.out_channels

    def why_not_largest(self, problem: ConvProblem) -> str | None:
        """The lesser stride phases may have nothing to transform."""
        return why_idle(problem)

    def why_not_phase(self, problem: ConvProblem, machine: Machine) -> str | None:
        if reason := why_not_transform(problem, self.points):
            return reason
        terms = problem.group_inputs * grid_of(problem, self.points).parts * problem.kernel[0]
        if terms > MOST_TERMS[problem.itemsize]:
            return f"would round too much, with so many input channels and {shown_window(problem)}"
        return None

    def phase_cost(
        self, problem: ConvProblem, config: WinogradConfig, machine: Machine, is_gathered: bool
    ) -> float:
        grid = grid_of(problem, self.points)
        least = winograd.whole_tile_cycles(grid, machine)
        if not problem.prepared:
            may_be_late = problem.weight_count * grid.growth * problem.itemsize > machine.l2
            least += packing_cycles(problem.weight_count * (1 if may_be_late else 1 + grid.growth))
        return max(super().phase_cost(problem, config, machine, is_gathered), least)

    def suits(self, node: Node, problem: ConvProblem, config: WinogradConfig, program: Builder) -> bool:
        """Most groups and stride phases must pass the test of their weights."""
        plain, unbiased = config._replace(late_weights=1), node._replace(inputs=(*node.inputs[:2], None))
        pairs = [(phase, self.panels(phase.problem, plain, program.machine)) for phase in split(problem)]
        packed = self.pack(program, unbiased, problem, pairs)
        fit: list[bool] = []
        for ((own, *_), layout), at in zip(pairs, packed.weights_at, strict=False):
            profiles = packed.weights.array[at : at + layout.size(own, program)].view(own.dtype)
            fit += (profiles[layout.elements(own) :].reshape(own.groups, -1)[:, 0] > 0).tolist()
        return 2 * sum(fit) >= len(fit)

    def phase_configs(self, problem: ConvProblem, machine: Machine) -> Iterator[WinogradConfig]:
        yield (default := winograd.forward_config(problem, self.points, machine))
        yield (other := winograd.forward_config(problem, self.points, machine, late=not default.late_weights))
        widths = range(2, 1 + min(4, ceil_div(problem.group_outputs, machine.lanes(problem.itemsize))))
        for config in (default, other):
            bands = [config.band_kb * sixths // 6 for sixths in (4, 9, 2, 18)]
            yield from neighbours(config, vectors=widths, band_kb=bands, late_weights=())

    def panels(self, problem: ConvProblem, config: WinogradConfig, machine: Machine) -> Panels:
        width = config.vectors * machine.lanes(problem.itemsize)
        grid = grid_of(problem, self.points)
        lines = () if config.late_weights else (grid.height, grid.width)
        return _Transformed(width, problem.group_outputs, lines=lines, least_terms=winograd.least_terms(grid))

    def params(self, tiling: WinogradTiling, box: Box, layout: ScratchLayout) -> Params:
        plain = Panels(tiling.channel_unit, tiling.outputs)
        lines = () if tiling.weight_step else (tiling.grid.height, tiling.grid.width)
        return {
            "lines": lines_of(tiling.grid),
            "in_channels": tiling.inputs,
            "out_channels": tiling.outputs,
            "panel": tiling.channel_unit,
            "depth_block": tiling.config.depth_block,
            "transformed": plain.elements(tiling.problem),
            "profiles": _Transformed(plain.width, plain.run, lines=lines).elements(tiling.problem),
            **fields_of(tiling, "pitch", "weight_step", "far_weights"),
            **dict(zip(("point_step", "product_step"), tiling.point_steps(box), strict=True)),
        }
