"""Blocks for the weight gradient of depthwise layers and small groups."""

from math import gcd, prod
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics import costs, staging
from fastconv._heuristics.boxes import Box, ScratchLayout, lay_out
from fastconv._heuristics.conv.dense import POINTER
from fastconv._heuristics.conv.depthwise import rotates
from fastconv._heuristics.conv_grad.partials import Band, ShareTiling, fit_band, partials_for, planar_window
from fastconv._heuristics.threads import ceil_div, even_block, round_up

#: About the most taps in a tile with lanes along the width.
TILE_TAPS = 10
#: The most cells of x that are fetched ahead for a pixel of dy.
MOST_CELLS_AHEAD = 1024
#: The most pixels that one lane sums in one chain.
MOST_LANE_PIXELS = 1024
#: At stride 1, a 3x3 kernel rolls along longer lines than this.
LONGEST_SHORT_LINE = 32


class ShareConfig(NamedTuple):
    channels: int  #: of a task: vectors of output channels, or groups when lanes run along the width
    band_kb: int  #: the cache that a band may fill
    partials: int


def _budget(config: ShareConfig, machine: Machine) -> int:
    return min(config.band_kb << 10, machine.workspace_limit // 3)


def reads_in_place(problem: ConvProblem, lanes: int) -> bool:
    """With lanes along channels. Many taps repay an aligned, compact copy."""
    plain = all((*problem.x_order, *problem.y_order)) and problem.mode == "zeros"
    return plain and rotates(problem, lanes) and problem.in_channels >= lanes and problem.taps <= 81


def least_staged_bytes(problem: ConvProblem, machine: Machine) -> int:
    """With lanes along channels, a copy has every cell from an output's first tap to its last."""
    if reads_in_place(problem, machine.lanes(problem.itemsize)):
        return 0
    return prod(map(problem.span, range(3))) * machine.vector_bytes


def vector_config(problem: ConvProblem, machine: Machine) -> ShareConfig:
    lanes = machine.lanes(problem.itemsize)
    size = 64 if problem.x_order.channels_inner else 0  # of a task's share of a pixel
    if size and problem.taps * problem.group_inputs <= 81:
        size = 16384 if reads_in_place(problem, lanes) else 320
    vectors = even_block(ceil_div(problem.out_channels, lanes), size // machine.vector_bytes)
    return ShareConfig(vectors, machine.l2 // 4 >> 10, partials_for(problem, 2 / lanes, machine))


def plane_config(problem: ConvProblem, machine: Machine) -> ShareConfig:
    lanes = machine.lanes(problem.itemsize)
    if problem.x_order.channels_inner:
        groups = ceil_div(lanes, problem.group_inputs)
    else:
        groups = machine.l1 // 2 // (problem.itemsize * prod(problem.size) * problem.group_inputs * 2)
    partials = partials_for(problem, 0.02 / lanes, machine)  # each band ends with sums across the lanes
    return ShareConfig(even_block(problem.groups, max(1, groups)), machine.l2 // 8 >> 10, partials)


class VectorShares(ShareTiling):
    """Lanes along channels. A box's outputs count in all groups."""

    lane_pixels = MOST_LANE_PIXELS

    def __init__(self, problem: ConvProblem, config: ShareConfig, machine: Machine) -> None:
        inputs, lanes = problem.group_inputs, machine.lanes(problem.itemsize)
        self.spreads, self.in_place = not rotates(problem, lanes), reads_in_place(problem, lanes)
        self.runs = staging.reach_of(problem).spans
        vectors = min(config.channels, ceil_div(problem.out_channels, lanes))

        def size(band: Band) -> int:
            cells = (
                prod(band) * prod(problem.stride) if self.in_place else staging.staged_cells(self.runs, *band)
            )
            return machine.vector_bytes * ((cells + prod(band)) * vectors + self.spreads * cells * inputs)

        budget = config.band_kb * 3 << 9 if self.in_place else _budget(config, machine)
        self.band_unit = unit = (1, 1, 1, min(problem.output[2], 64) if self.in_place else 1)
        band = fit_band(problem, config.partials, size, budget, unit)
        band = band._replace(width=even_block(band.width, MOST_LANE_PIXELS))
        super().__init__(problem, machine, band, config.partials)
        self.cells = staging.staged_cells(self.runs, *band)
        self.extent = (self.partials, 1, 1, problem.out_channels, 1)
        self.unit, self.share = (1, 1, 1, lanes, 1), (1, 1, vectors * lanes)
        common = gcd(problem.stride[2], problem.dilation[2])
        self.tap_gap, self.output_gap = problem.stride[2] // common, problem.dilation[2] // common
        is_plane = (problem.size[0], problem.output[0], problem.pad[0]) == (1, 1, 0)
        is_square = is_plane and problem.kernel == (1, 3, 3) and problem.dilation[2] == inputs == 1
        stride = problem.stride[2]
        self.by_windows = is_square and (stride == 2 or (stride == 1 and band.width <= LONGEST_SHORT_LINE))
        #: About how many tiles one vector's taps make.
        self.tiles = inputs * max(self.taps / 12, min(self.tap_gap, problem.kernel[2]))
        cells = min(prod(problem.stride), MOST_CELLS_AHEAD)
        self.ahead_step = int(machine.vector_bytes * (1 + cells) / 2 / self.tiles) + 1

    def elements(self, box: Box) -> int:
        return round_up(box[3], self.lanes) * (1 + self.inputs * self.taps)

    def layout(self, box: Box) -> ScratchLayout:
        if self.in_place:
            return lay_out(staging.bare_window(self.problem), 0, 0, 0)
        channels = pitch = round_up(box[3], self.lanes)
        if self.spreads:
            pitch = min(self.problem.groups, channels // self.outputs + 2) * self.inputs
        elif pitch * self.itemsize % 256 == 0:
            pitch = staging.odd_lines(pitch, self.itemsize)
        return lay_out(
            staging.interleaved_window(self.problem, self.runs, self.band, pitch),
            self.cells * pitch * self.itemsize,
            self.spreads * self.cells * self.inputs * self.machine.vector_bytes,
            self.pixels * channels * self.itemsize,
        )

    def band_cycles(self, box: Box) -> float:
        problem, lanes, band, channels = self.problem, self.lanes, self.band, box[3]
        terms, vectors = self.inputs * self.taps, ceil_div(channels, lanes)
        line = band.width * (costs.GRAD_ROLL_TERM_CYCLES * terms + costs.GRAD_ROLL_PIXEL_CYCLES * self.tiles)
        line += costs.GRAD_ROLL_LINE_CYCLES * self.tiles * min(band.width, self.output_gap)
        ends = costs.GRAD_ROLL_SUM_CYCLES * terms + costs.GRAD_ROLL_TILE_CYCLES * self.tiles
        total = vectors * (self.pixels / band.width * line + ends) + costs.GRAD_ROLL_BAND_CYCLES
        if self.in_place:
            return total
        if self.spreads:
            total += self.cells * vectors * self.inputs * (1 + ceil_div(self.inputs, self.outputs))
        inputs = ceil_div(channels * self.inputs, self.outputs)
        row = 1 if problem.x_order.channels_inner else band.width
        total += self.cells * inputs * staging.move_cycles(problem.x_order, True, inputs, row, lanes)
        row = 1 if problem.y_order.channels_inner else band.width * band.rows
        each = staging.move_cycles(problem.y_order, True, channels, row, lanes)
        return total + self.pixels * channels * each + costs.GRAD_ROLL_STAGE_CYCLES


class PlaneShares(ShareTiling):
    """Lanes along the width. A box has whole groups."""

    def __init__(self, problem: ConvProblem, config: ShareConfig, machine: Machine) -> None:
        reach = staging.reach_of(problem)

        def size(band: Band) -> int:
            elements = staging.staged_cells(reach.planar(band[1:]), *band) * problem.group_inputs
            return (elements + prod(band) * problem.group_outputs) * config.channels * problem.itemsize

        self.band_unit = unit = (1, 1, 1, machine.lanes(problem.itemsize))
        most_pixels = MOST_LANE_PIXELS * problem.output[2] // ceil_div(problem.output[2], unit[3])
        band = fit_band(problem, config.partials, size, _budget(config, machine), unit, most_pixels)
        super().__init__(problem, machine, band, config.partials)
        self.runs = reach.planar(band[1:])
        self.cells = staging.staged_cells(self.runs, *band)
        self.unit = (1, 1, self.inputs, self.outputs, 1)
        self.share = (config.channels, self.inputs, self.outputs)

    def elements(self, box: Box) -> int:
        return box[1] * self.outputs * (1 + self.inputs * self.taps)

    def layout(self, box: Box) -> ScratchLayout:
        return lay_out(
            planar_window(self.problem, self.runs, self.band, self.cells),
            box[1] * self.inputs * self.cells * self.itemsize,
            box[1] * self.outputs * self.pixels * self.itemsize,
            POINTER * (self.pixels // self.band.width + self.inputs * self.taps),
        )

    def band_cycles(self, box: Box) -> float:
        problem, lanes, width = self.problem, self.lanes, self.band.width
        terms, inputs, outputs = self.inputs * self.taps, box[1] * self.inputs, box[1] * self.outputs
        vectors = self.pixels // width * (ceil_div(width, lanes) + 1)
        tiles = ceil_div(terms, TILE_TAPS)
        load_cost = 1 + self.machine.vector_bytes / costs.GRAD_PLANE_SPLIT_BYTES
        loads = (terms + tiles) * load_cost / costs.GRAD_PLANE_LOADS_PER_CYCLE
        ends = tiles * costs.GRAD_PLANE_TILE_CYCLES + costs.GRAD_PLANE_CYCLES
        total = outputs * (vectors * max(costs.GRAD_PLANE_CHAIN_CYCLES * tiles, loads) + ends)
        each = staging.move_cycles(problem.x_order, False, inputs, width, lanes)
        if (stride := problem.stride[2]) > 1:
            least = 0 if stride == 2 and width >= lanes else costs.PHASE_SCALAR_CYCLES
            each = max(each + costs.GRAD_PHASE_CYCLES, least)
        total += inputs * self.cells * each * costs.GRAD_PLANE_STAGE_FACTOR + costs.GRAD_BAND_CYCLES
        return total + outputs * self.pixels * staging.move_cycles(
            problem.y_order, False, outputs, width, lanes
        )
