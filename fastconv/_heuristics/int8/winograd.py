"""Blocks for Winograd's F(4, 3) in integers. int8/winograd.pyx has the layouts."""

from math import prod
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, ConvProblem
from fastconv._heuristics import costs
from fastconv._heuristics.boxes import Box, ScratchLayout, Tiling, lay_out
from fastconv._heuristics.conv.tile_grid import TileAxis
from fastconv._heuristics.int8.conv import WORD, byte_cycles
from fastconv._heuristics.staging import interleaved_window, odd_lines, reach_of, stream_cycles
from fastconv._heuristics.threads import ceil_div, round_up

#: Pairs of channels in a block, and the vectors of a panel.
BLOCK, VECTORS = 32, 2
#: A product takes at least so many tiles, and may run on for one less.
LEAST_TILES = 4


class IntegerWinogradConfig(NamedTuple):
    band_kb: int  #: the cache that a box may fill


def line_of(problem: ConvProblem, axis: int) -> TileAxis:
    """A kernel of two taps gets a third that is zero."""
    if problem.kernel[axis] == 1:
        return TileAxis(1, 1, 1, 1, 1, 1)
    return TileAxis(6, 4, 3, problem.dilation[axis], 1, 1)


class IntegerWinogradTiling(Tiling):
    """A box's channels count panels, each within one group."""

    def __init__(self, problem: ConvProblem, config: IntegerWinogradConfig, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.lines = height, width = line_of(problem, 1), line_of(problem, 2)
        self.budget, self.panel, self.points = config.band_kb << 10, VECTORS * self.lanes, 6 * height.points
        self.units = ceil_div(problem.group_outputs, self.panel)
        self.extent = (problem.batch, problem.groups * self.units, *problem.output)
        self.unit = (1, 1, 1, height.size * height.gap, width.size * width.gap)
        self.pairs = ceil_div(problem.group_inputs, 2)
        self.blocks = ceil_div(self.pairs, BLOCK)
        #: Words of one lane's weights.
        self.words = problem.kernel[0] * self.pairs * height.taps * width.taps
        self.weight_bytes = self.extent[CHANNEL] * self.words * self.panel * WORD
        self.channels_outer = self.weight_bytes > problem.batch * problem.in_channels * prod(problem.size)
        self.filled = problem._replace(kernel=(problem.kernel[0], height.taps, width.taps))

    def floor(self) -> Box:
        """Enough tiles to repay transforming the weights, and enough planes to repay their halo."""
        planes = min(self.extent[DEPTH], max(1, 2 * (self.problem.span(0) - 1)))
        tiles = ceil_div(16, planes)
        columns = self.lines[1].tiles(self.extent[WIDTH])
        images = tiles // (columns * self.lines[0].tiles(self.extent[HEIGHT]))
        rows = ceil_div(tiles, columns) * self.lines[0].size
        return (max(1, images), self.extent[CHANNEL], planes, rows, 4 * tiles)

    def counts(self, box: Box) -> tuple[int, int]:
        """The tiles of outputs, and of input."""
        plane = box[BATCH] * self.lines[0].tiles(box[HEIGHT]) * self.lines[1].tiles(box[WIDTH])
        return plane * box[DEPTH], plane * self.problem.span(0, box[DEPTH])

    def point_steps(self, box: Box) -> tuple[int, int]:
        """Between two points of a block of input, and of the products."""
        tiles, inputs = (count + LEAST_TILES - 1 for count in self.counts(box))
        return odd_lines(inputs * BLOCK, WORD), odd_lines(tiles * self.panel, WORD)

    def _band(self, box: Box) -> list[int]:
        """The images, and the outputs that whole tiles cover."""
        return [box[BATCH], *(round_up(box[axis], self.unit[axis]) for axis in (DEPTH, HEIGHT, WIDTH))]

    def cells(self, box: Box) -> int:
        images, *outputs = self._band(box)
        return images * prod(map(self.filled.span, range(3), outputs)) * self.problem.group_inputs

    def layout(self, box: Box) -> ScratchLayout:
        point_step, product_step = self.point_steps(box)
        spans, slack = reach_of(self.filled).spans, 4 * self.machine.vector_bytes
        return lay_out(
            interleaved_window(self.problem, spans, self._band(box), self.problem.group_inputs),
            self.cells(box) + slack,
            self.blocks * self.points * point_step * WORD,
            6 * (BLOCK + 1) * self.panel * WORD,
            self.points * product_step * WORD,
            prod(box) // box[CHANNEL] * self.panel * WORD + slack,
        )

    def footprint(self, box: Box) -> int:
        tiles, inputs = self.counts(box)
        return self.points * WORD * (inputs * round_up(self.pairs, 16) + tiles * self.panel) + self.cells(box)

    def cycles(self, box: Box) -> float:
        problem, machine = self.problem, self.machine
        (tiles, inputs), pixels = self.counts(box), prod(box) // box[CHANNEL]
        terms, passes = problem.kernel[0] * self.pairs, problem.kernel[0] * self.blocks
        product = machine.dots[0].steps / costs.FMAS_PER_CYCLE
        point = max(tiles, LEAST_TILES) * (terms * product + passes * costs.SUM_CYCLES)
        point += terms * costs.INTEGER_WINOGRAD_WEIGHT_CYCLES + tiles * costs.INTEGER_WINOGRAD_POINT_CYCLES
        panel = VECTORS * (self.points * point + pixels * costs.DELIVERY_CYCLES) + costs.WORD_PART_CYCLES
        if not problem.y_order.channels_inner:
            panel += pixels * self.panel * byte_cycles(problem.y_order, problem.out_channels, machine)
        group = inputs * self.points * ceil_div(self.pairs, self.lanes) * costs.INTEGER_WINOGRAD_POINT_CYCLES
        group += self.cells(box) * byte_cycles(problem.x_order, problem.in_channels, machine)
        groups = ceil_div(box[CHANNEL], self.units)
        weights = self.weight_bytes * box[CHANNEL] / self.extent[CHANNEL]
        fetch = stream_cycles(weights, self.weight_bytes + self.budget // 2, machine)
        points = self.footprint(box)
        fetch += box[CHANNEL] * stream_cycles(points, points, machine) * (points > machine.l2)
        total = box[CHANNEL] * panel + groups * (group + costs.WORD_STAGING_START_CYCLES)
        return total + costs.WORD_STREAM_FACTOR * fetch
