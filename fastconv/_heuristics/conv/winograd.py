"""Blocks for Winograd's forward pass."""

from math import prod
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, ConvProblem, Triple
from fastconv._heuristics import costs
from fastconv._heuristics.boxes import Box, ScratchLayout, lay_out
from fastconv._heuristics.conv import dense
from fastconv._heuristics.conv.dense import POINTER, DenseConfig, DenseTiling
from fastconv._heuristics.conv.tile_grid import TileGrid, cells_read, grid_of
from fastconv._heuristics.conv_grad.partials import Band
from fastconv._heuristics.staging import (
    interleaved_window,
    move_cycles,
    odd_lines,
    stream_cycles,
    transpose_cycles,
)
from fastconv._heuristics.threads import CACHE_LINE, ceil_div, even_block, round_up

#: Of one thread.
MOST_SCRATCH = 8 << 20


def least_terms(grid: TileGrid) -> float:
    """What a window's sum must exceed, in units of its largest term. Tiles of fewer points round far less."""
    return 0 if grid.points == 1 else 4 if grid.points > 16 else 2.5


def tile_pitch(channels: int, parts: int, lanes: int, itemsize: int) -> int:
    """Of a tile at one point. Each part is stored in whole vectors, from where the last one ends."""
    pitch = round_up((parts - 1) * channels + round_up(channels, lanes), lanes)
    return odd_lines(pitch, itemsize) if pitch * itemsize % 512 == 0 else pitch


def cell_pitch(channels: int, lanes: int, itemsize: int) -> int:
    """Of the staged input. A vector may run on into the next cells, or a vector past the last."""
    return channels if channels < lanes else tile_pitch(channels, 1, lanes, itemsize)


def _penalty(problem: ConvProblem) -> float:
    return 1 if problem.stride[1:] == (1, 1) else costs.WINOGRAD_STRIDED_FACTOR


def whole_tile_cycles(grid: TileGrid, machine: Machine) -> float:
    """A floor for the boxes' estimate, which counts a tile at the edge only by its outputs."""
    problem = grid.problem
    lanes, pixels = machine.lanes(problem.itemsize), problem.batch * prod(problem.output)
    inputs, outputs = problem.group_inputs, ceil_div(problem.group_outputs, lanes)
    products = grid.parts * inputs * problem.kernel[0] / costs.FMAS_PER_CYCLE
    point = outputs * (products + costs.WINOGRAD_POINT_CYCLES + costs.SUM_CYCLES)
    point += costs.WINOGRAD_POINT_CYCLES * grid.parts * ceil_div(inputs, lanes)
    total = problem.groups * grid.tiles * (grid.points * point + grid.parts * costs.WINOGRAD_TILE_CYCLES)
    x_bytes = problem.batch * problem.in_channels * prod(problem.size) * problem.itemsize
    traffic = dense.traffic_cycles(problem.itemsize, x_bytes, machine)
    total += pixels * (problem.in_channels + problem.out_channels) * traffic
    sides = ((problem.x_order, problem.in_channels), (problem.y_order, problem.out_channels))
    turned = sum(channels for order, channels in sides if not order.channels_inner and channels > 1)
    each = min(costs.TRANSPOSE_SCALAR_CYCLES, transpose_cycles(lanes))
    return _penalty(problem) * total + each * turned * pixels


class WinogradConfig(NamedTuple):
    vectors: int  #: the width of a tile
    depth_block: int  #: terms of each sum in one pass over a panel
    band_kb: int  #: the cache that a box may fill
    late_weights: int  #: 1: each box transforms the weights anew, so that they are fetched at their own size


def forward_config(
    problem: ConvProblem, points: int, machine: Machine, late: bool | None = None
) -> WinogradConfig:
    grid, lanes = grid_of(problem, points), machine.lanes(problem.itemsize)
    tiles, inputs = grid.tiles, grid.parts * problem.group_inputs
    panel = dense.best_panel(min(tiles, 48), ceil_div(problem.group_outputs, lanes), machine)
    weights = int(problem.weight_count * grid.growth) * problem.itemsize
    # Weights that fit L2 with a band are left their room there. Others stream past as large a band as fits.
    room = machine.l2 - weights
    if late is None:
        # Transforming them for every box beats doing so once only while the boxes are few.
        tile_bytes = grid.points * (inputs + panel * lanes) * problem.itemsize
        late = not problem.prepared and room < 0 and tiles * tile_bytes < 3 * machine.l2
    if late:
        depth = machine.l2 // 4 // (grid.points * panel * machine.vector_bytes)
        depth = even_block(problem.group_inputs, max(16, min(depth, dense.depth_for(panel, machine))), 16)
        return WinogradConfig(panel, depth, machine.l2 * 3 // 4 >> 10, 1)
    band = min(room, machine.l2 * 3 // 4) if 4 * room >= machine.l2 else machine.l2 * 3 // 4
    depth = min(inputs * problem.kernel[0], dense.depth_for(panel, machine))
    return WinogradConfig(panel, depth, band >> 10, 0)


class WinogradTiling(DenseTiling):
    def __init__(self, problem: ConvProblem, config: WinogradConfig, machine: Machine, points: int) -> None:
        panel = config.vectors * machine.lanes(problem.itemsize)
        super().__init__(problem, DenseConfig(*config[:3]), machine, panel)
        self.grid = grid = grid_of(problem, points)
        self.unit = (1, 1, 1, *grid.unit)
        self.pitch = tile_pitch(self.inputs, grid.parts, self.lanes, self.itemsize)
        self.cell_pitch = cell_pitch(self.inputs, self.lanes, self.itemsize)
        self.terms = self.inputs * grid.parts * problem.kernel[0]
        self.in_place = all(problem.x_order) and problem.mode == "zeros" and self.inputs >= self.lanes
        #: Between two points of the weights that a box transforms; 0 if they are transformed in advance.
        self.weight_step = config.late_weights and odd_lines(config.depth_block * panel, self.itemsize)
        self.growth = 1 if config.late_weights else grid.growth
        self.weight_bytes = int(self.weight_bytes * self.growth)
        self.far_weights = self.weight_bytes + self.budget > machine.l2

    def cells_read(self, problem: ConvProblem) -> Triple:
        return cells_read(problem)

    def most_scratch(self) -> int:
        """Points that spill to L3 cost less than transforming the input or fetching the weights again."""
        return max(super().most_scratch(), min(self.machine.l3 // 4, MOST_SCRATCH))

    def floor(self) -> Box:
        """Enough tiles to repay fetching the weights, and enough planes to repay their halo."""
        planes = min(self.extent[DEPTH], max(1, 2 * (self.problem.span(0) - 1)))
        beyond_l3 = 3 * self.weight_bytes > self.machine.l3
        tiles = ceil_div(48 if beyond_l3 else 24 if self.far_weights or self.weight_step else 12, planes)
        rows = ceil_div(tiles, self.grid.width.tiles(self.extent[WIDTH])) * self.grid.height.size
        return (1, self.extent[CHANNEL], planes, rows, tiles * self.grid.width.size)

    def point_steps(self, box: Box) -> tuple[int, int]:
        """Between two points of the transformed input, and of the products."""
        return self._point_steps(*self.grid.counts(box[BATCH], *box[DEPTH:])[:2])

    def _point_steps(self, tiles: int, inputs: int) -> tuple[int, int]:
        size = self.itemsize
        return odd_lines(inputs * self.pitch, size), odd_lines(tiles * self.channel_unit, size)

    def _buffers(self, box: Box) -> tuple[int, ...]:
        tiles, inputs, cells = self.grid.counts(box[BATCH], *box[DEPTH:])
        point_step, product_step = self._point_steps(tiles, inputs)
        return (
            (cells * self.cell_pitch + self.lanes) * self.itemsize,
            self.grid.points * point_step * self.itemsize,
            self.grid.points * product_step * self.itemsize,
            self.grid.points * self.weight_step * self.itemsize,
            box[BATCH] * prod(box[DEPTH:]) * round_up(self.share(box)[1], self.lanes) * self.itemsize,
            3 * (cells + 32) * self.itemsize,
            tiles,
            POINTER * (2 * tiles + 2 * self.problem.kernel[0] + 2 * self.taps),
        )

    def scratch_bytes(self, box: Box) -> int:
        return sum([size + -size % CACHE_LINE for size in self._buffers(box)])

    def layout(self, box: Box) -> ScratchLayout:
        grid, band = self.grid, Band(box[BATCH], *box[DEPTH:])
        window = interleaved_window(grid.staged_problem, grid.runs, grid.whole(band), self.cell_pitch)
        return lay_out(window, *self._buffers(box))

    def footprint(self, box: Box) -> int:
        tiles, inputs, cells = self.grid.counts(box[BATCH], *box[DEPTH:])
        points = self.grid.points
        if self.in_place:  # x passes through the cache only once
            cells = prod(box[DEPTH:]) * box[BATCH] * prod(self.problem.stride[1:])
        at_points = inputs * self.pitch + tiles * self.channel_unit
        return (cells * self.cell_pitch + points * at_points) * self.itemsize

    def cycles(self, box: Box) -> float:
        problem, lanes, points = self.problem, self.lanes, self.grid.points
        band = (box[BATCH], *box[DEPTH:])
        tiles, inputs, cells = self.grid.counts(*band)
        groups, channels = self.share(box)
        vectors, passes = ceil_div(channels, lanes), ceil_div(self.terms, self.config.depth_block)
        if self.weight_step:
            passes = self.terms // self.inputs * ceil_div(self.inputs, self.config.depth_block)
        product = self.terms * dense.term_cycles(tiles, vectors, self.config.vectors, self.machine)
        panels = ceil_div(channels, self.channel_unit)
        product += passes * (tiles * vectors * costs.SUM_CYCLES + costs.WINOGRAD_PRODUCT_CYCLES * panels)
        weight = costs.WINOGRAD_FETCH_CYCLES + (costs.WINOGRAD_WEIGHT_CYCLES if self.weight_step else 0)
        product += self.terms * vectors * weight
        size = channels * self.inputs * self.taps * self.itemsize * self.growth
        # Weights are read in order and only read, so more of them stay in L3 than of other data.
        resident = max(self.machine.l2, self.weight_bytes * costs.WINOGRAD_RESIDENT_FACTOR)
        fetch = stream_cycles(size, min(self.weight_bytes, resident) + self.budget // 2, self.machine)
        spilled = points * inputs * self.pitch * self.itemsize
        if spilled > self.machine.l2:  # each panel fetches the points again
            fetch += stream_cycles(spilled, spilled, self.machine) * panels
        total = max(points * product, fetch) + costs.WINOGRAD_EXPOSED_FACTOR * min(points * product, fetch)
        total += self.traffic * prod(band) * (self.inputs + channels)
        inputs *= self.grid.parts
        transforms = inputs * ceil_div(self.inputs, lanes) + tiles * vectors
        total += points * costs.WINOGRAD_POINT_CYCLES * transforms
        total += costs.WINOGRAD_GROUP_CYCLES
        total += costs.WINOGRAD_TILE_CYCLES * inputs
        if not self.in_place:
            has_rows = self.cell_pitch == problem.in_channels or not problem.x_order.channels_inner
            row = box[WIDTH] if has_rows else 1
            total += cells * self.inputs * move_cycles(problem.x_order, True, self.inputs, row, lanes)
        if not (problem.y_order.is_contiguous and problem.y_order.channels_inner):
            row = box[HEIGHT] * box[WIDTH] if box[WIDTH] == self.extent[WIDTH] else box[WIDTH]
            total += prod(band) * channels * move_cycles(problem.y_order, True, channels, row, lanes)
        return groups * total * _penalty(problem)
