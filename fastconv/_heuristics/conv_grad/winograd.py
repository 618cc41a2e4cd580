"""Blocks for Winograd's weight gradient."""

from math import isqrt, prod
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem, Triple
from fastconv._heuristics import costs
from fastconv._heuristics.boxes import Box, ScratchLayout, lay_out
from fastconv._heuristics.conv.dense import POINTER, best_panel, depth_for, term_cycles
from fastconv._heuristics.conv.tile_grid import cells_read, grid_of
from fastconv._heuristics.conv.winograd import cell_pitch, tile_pitch
from fastconv._heuristics.conv_grad.partials import Band, ShareTiling, fit_band, partials_for
from fastconv._heuristics.staging import interleaved_window, move_cycles, odd_lines
from fastconv._heuristics.threads import LONGEST_TASK_CYCLES, ceil_div, even_block, round_up

#: Of a task's sums, unless half of L2 is more: those of 64 inputs and 128 outputs at 36 points.
MOST_BYTES = 64 * 128 * 36 * 4


class GradientConfig(NamedTuple):
    inputs: int  #: input channels of a task
    outputs: int
    band_kb: int  #: the cache that a band's points may fill
    partials: int


def gradient_config(problem: ConvProblem, points: int, machine: Machine) -> GradientConfig:
    """The sums and a band's points each fill half of L2, or more where L3 is large.

    Each share transforms its inputs and outputs anew, and each band loads and stores all the sums. Both cost
    more than fetching the points from L3 does.
    """
    lanes, grid = machine.lanes(problem.itemsize), grid_of(problem, points)
    budget = min(max(machine.l2 // 2, min(machine.l3 // 16, MOST_BYTES)), machine.workspace_limit // 2)
    pairs = max(lanes * lanes, budget // (grid.points * grid.parts * problem.kernel[0] * problem.itemsize))
    most = max(isqrt(2 * pairs), pairs // problem.group_inputs)
    outputs = even_block(problem.group_outputs, most, lanes)
    inputs = even_block(problem.group_inputs, pairs // outputs, lanes)
    partials = partials_for(problem, 1 / lanes / (grid.height.size * grid.width.size), machine, grid.growth)
    return GradientConfig(inputs, outputs, budget * 7 // 8 >> 10, partials)


class WinogradShares(ShareTiling):
    def __init__(
        self,
        problem: ConvProblem,
        config: GradientConfig,
        machine: Machine,
        points: int,
        sample: int,
        word: int,
    ) -> None:
        """The check of the result takes `sample` pixels at a time, and its search for nonzeros `word`."""
        self.sample, self.word = sample, word
        self.grid = grid = grid_of(problem, points)
        lanes = machine.lanes(problem.itemsize)
        inputs, outputs = min(config.inputs, problem.group_inputs), min(config.outputs, problem.group_outputs)
        self.vectors = best_panel(inputs * grid.parts, ceil_div(outputs, lanes), machine)
        self.panel, self.pass_tiles = self.vectors * lanes, depth_for(self.vectors, machine)

        def size_of(band: Band) -> int:
            """Of its points; or of its staged input, where a wide stride makes that larger."""
            tiles, input_tiles, cells = grid.counts(*band)
            pitch = round_up(inputs * grid.parts, lanes)
            transformed = grid.points * (input_tiles * pitch + tiles * self.panel)
            return max(transformed, cells * inputs) * problem.itemsize

        planes = min(problem.output[0], max(1, 2 * (problem.span(0) - 1)))
        self.band_unit = (1, planes, *grid.unit)
        band = fit_band(problem, config.partials, size_of, config.band_kb << 10, self.band_unit)
        super().__init__(problem, machine, band, config.partials)
        self.tiles, self.input_tiles, self.cells = grid.counts(*band)
        self.unit, self.share = (1, 1, lanes, lanes, 1), (1, inputs, outputs)
        #: What the direct sums of a vector of inputs with one of outputs may take.
        self.tile_cycles = LONGEST_TASK_CYCLES // (ceil_div(inputs, lanes) * ceil_div(outputs, lanes))

    def cells_read(self, problem: ConvProblem) -> Triple:
        return cells_read(problem)

    def steps(self, box: Box) -> tuple[int, int, int, int]:
        """The pitch of x, and the steps between two points of x, of dy and of the sums."""
        pitch = tile_pitch(box[2], self.grid.parts, self.lanes, self.itemsize)
        sums = self.grid.parts * box[2] * round_up(box[3], self.lanes)
        sizes = (self.input_tiles * pitch, self.tiles * self.panel, sums)
        x_step, dy_step, sum_step = (odd_lines(size, self.itemsize) for size in sizes)
        return pitch, x_step, dy_step, sum_step

    def elements(self, box: Box) -> int:
        sums = self.problem.kernel[0] * self.grid.points * self.steps(box)[3]
        return box[1] * (round_up(box[3], self.lanes) + sums)

    def layout(self, box: Box) -> ScratchLayout:
        _, x_step, dy_step, _ = self.steps(box)
        pitch = cell_pitch(box[2], self.lanes, self.itemsize)
        whole, outputs = self.grid.whole(self.band), round_up(box[3], self.lanes)
        # Delivering and checking a block of taps takes over the same buffers.
        planes = self.lanes * (self.cells + self.word)
        sampled = self.sample * self.lanes * self.taps
        staged = max(self.cells * pitch + self.lanes, prod(whole) * self.panel, sampled)
        lists = self.lanes * (self.taps + ceil_div(self.cells, self.word)) + (self.lanes + 1) * self.cells
        checked = self.lanes * (6 * self.taps + 1) * outputs + lists
        tables = 2 * prod(self.band[:3]) + (2 * self.lanes + 1) * self.taps + 6 * outputs // self.lanes
        return lay_out(
            interleaved_window(self.grid.staged_problem, self.grid.runs, whole, pitch),
            max(staged, planes) * self.itemsize,
            max(self.grid.points * x_step, checked) * self.itemsize,
            max(self.grid.points * dy_step, self.sample * outputs, 2 * planes) * self.itemsize,
            POINTER * tables,
        )

    def cycles(self, box: Box) -> float:
        checking = prod(box[1:4]) * self.taps * costs.WINOGRAD_CHECK_CYCLES
        delivering = self.elements(box) * costs.WINOGRAD_DELIVER_CYCLES
        return super().cycles(box) + (checking + delivering) / self.partials

    def band_cycles(self, box: Box) -> float:
        _, groups, inputs, outputs, _ = box
        problem, lanes, points = self.problem, self.lanes, self.grid.points
        vectors, passes = ceil_div(outputs, lanes), ceil_div(self.tiles, self.pass_tiles)
        parts, panels = self.grid.parts, ceil_div(outputs, self.panel)
        rows = parts * inputs
        point, tile = costs.WINOGRAD_POINT_CYCLES, costs.WINOGRAD_TILE_CYCLES
        term = term_cycles(rows, vectors, self.vectors, self.machine)
        product = costs.WINOGRAD_GRADIENT_FACTOR * self.tiles * term
        product += passes * (rows * vectors * 2 * costs.SUM_CYCLES + costs.WINOGRAD_PRODUCT_CYCLES * panels)
        total = points * (problem.kernel[0] * product + point * self.tiles * vectors)
        total += parts * self.input_tiles * (points * point * ceil_div(inputs, lanes) + tile)
        total += self.tiles * panels * tile + costs.WINOGRAD_BAND_CYCLES
        row = 1 if problem.x_order.channels_inner else self.band.width
        total += self.cells * inputs * move_cycles(problem.x_order, True, inputs, row, lanes)
        each = move_cycles(problem.y_order, True, min(outputs, self.panel), row, lanes)
        return groups * (total + self.pixels * outputs * each)
