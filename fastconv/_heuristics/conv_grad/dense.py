"""Blocks for the weight gradient on the GEMM tile."""

from math import isqrt, prod
from operator import le
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics import costs
from fastconv._heuristics.boxes import Box, ScratchLayout, lay_out
from fastconv._heuristics.conv.dense import POINTER, best_panel, depth_for, term_cycles
from fastconv._heuristics.conv_grad.partials import (
    MOST_PARTIALS,
    Band,
    ShareTiling,
    fit_band,
    partials_for,
    planar_window,
    whole_band,
)
from fastconv._heuristics.staging import interleaved_window, move_cycles, odd_lines, reach_of, staged_cells
from fastconv._heuristics.threads import ceil_div, even_block, round_up


class RegisterTile(NamedTuple):
    """The register tile."""

    input_lanes: bool  #: lanes run along input channels, and not along output channels
    vectors: int


class StripConfig(NamedTuple):
    read_width: int  #: pixels of a row in a strip
    tile_outputs: int  #: output channels of a tile; 0: its lanes run along input channels
    tiles: int  #: tiles side by side in a task
    inputs: int  #: input channels of a task
    rows: int  #: of a strip
    images: int  #: of a block
    partials: int


class TileConfig(NamedTuple):
    """A tile of the image with its channels, which stays in cache. Chunks of a row overlap in x."""

    inputs: int
    outputs: int
    images: int
    planes: int
    rows: int
    width: int
    partials: int


def _input_columns(problem: ConvProblem) -> tuple[int, int]:
    """With lanes along input channels: the columns of one product, and the products."""
    joined = problem.kernel[2] if problem.dilation[2] == 1 else 1
    return problem.group_inputs * joined, problem.taps // joined


def input_tile(problem: ConvProblem, machine: Machine) -> RegisterTile:
    rows, sums = problem.group_outputs, machine.registers * 3 // 4
    vectors = ceil_div(_input_columns(problem)[0], machine.lanes(problem.itemsize))
    if rows * 4 < sums:
        return RegisterTile(True, even_block(vectors, min(8, sums // rows)))
    return RegisterTile(True, best_panel(rows, vectors, machine))


def best_tile(problem: ConvProblem, machine: Machine) -> RegisterTile:
    """Lanes along output channels, unless they are too few to fill them."""
    lanes, terms = machine.lanes(problem.itemsize), problem.group_inputs * problem.taps
    vectors = ceil_div(problem.group_outputs, lanes)
    tile = RegisterTile(False, best_panel(terms, vectors, machine))
    if problem.group_outputs % lanes == 0 and vectors > 1:
        return tile
    other, (columns, products) = input_tile(problem, machine), _input_columns(problem)
    load_cost, margin = costs.GRAD_INPUT_LOAD_FACTOR, costs.GRAD_INPUT_LANES_FACTOR
    swapped = term_cycles(problem.group_outputs, ceil_div(columns, lanes), other.vectors, machine, load_cost)
    return other if products * swapped * margin < term_cycles(terms, vectors, tile.vectors, machine) else tile


def cache_share(problem: ConvProblem, machine: Machine) -> int:
    """The elements that a task's sums may fill, and likewise its band."""
    return min(machine.l2 // 4, machine.workspace_limit // 4) // problem.itemsize


def channel_share(problem: ConvProblem, tile: RegisterTile, machine: Machine) -> tuple[int, int]:
    """The inputs and outputs of a task: about as many of each, since both are staged anew for every task."""
    lanes = machine.lanes(problem.itemsize)
    pairs = max(1, cache_share(problem, machine) // problem.taps)
    unit = lanes if tile.input_lanes else tile.vectors * lanes
    most = max(round_up(isqrt(pairs), unit), pairs // problem.group_inputs)
    outputs = min(problem.group_outputs, even_block(problem.group_outputs, most, unit))
    most = max(1, pairs // round_up(outputs, lanes))
    inputs = even_block(problem.group_inputs, most, lanes if most >= lanes else 1)
    return min(problem.group_inputs, inputs), outputs


def band_for(problem: ConvProblem, inputs: int, outputs: int, partials: int, machine: Machine) -> Band:
    padded, reach = round_up(outputs, machine.lanes(problem.itemsize)), reach_of(problem)

    def size(band: Band) -> int:
        return staged_cells(reach.compact(band[1:]), *band) * inputs + prod(band) * (padded + 4 // band[3])

    return fit_band(problem, partials, size, cache_share(problem, machine))


def dense_partials(problem: ConvProblem, machine: Machine) -> int:
    lanes = machine.lanes(problem.itemsize)
    growth = round_up(problem.group_outputs, lanes) / problem.group_outputs
    return partials_for(problem, 1 / costs.FMAS_PER_CYCLE / lanes, machine, growth)


def default_strips(problem: ConvProblem, machine: Machine) -> StripConfig:
    """The sums fill their share of the cache, and strips of rows stream past them."""
    tile, partials = best_tile(problem, machine), dense_partials(problem, machine)
    inputs, outputs = channel_share(problem, tile, machine)
    band = band_for(problem, inputs, outputs, partials, machine)
    width = machine.lanes(problem.itemsize) * (1 if tile.input_lanes else tile.vectors)
    tiles = 0 if tile.input_lanes else width, ceil_div(outputs, width)
    return StripConfig(band.width, *tiles, inputs, band.rows * band.planes, band.images, partials)


def is_valid(problem: ConvProblem, config: StripConfig, machine: Machine) -> bool:
    """No tile lacks channels, no block exceeds the problem, and one of several images has them whole."""
    lanes, (images, planes, rows, width) = machine.lanes(problem.itemsize), whole_band(problem)
    sizes = (config.read_width, config.inputs, config.rows, config.images, config.partials)
    return (
        (config.tiles - 1) * (config.tile_outputs or lanes) < problem.group_outputs
        and all(map(le, sizes, (width, problem.group_inputs, planes * rows, images, MOST_PARTIALS)))
        and (config.images == 1 or (config.rows, config.read_width) == (planes * rows, width))
    )


def default_tiles(problem: ConvProblem, machine: Machine) -> TileConfig:
    """Start from a partial's pixels with all channels. Shrink the channels, then the rows, then the width."""
    tile, partials = best_tile(problem, machine), dense_partials(problem, machine)
    lanes, budget = machine.lanes(problem.itemsize), 2 * cache_share(problem, machine)
    image = problem.output
    cells, pixels, taps = staged_cells(reach_of(problem).compact(image), 1, *image), prod(image), problem.taps
    inputs, outputs = problem.group_inputs, problem.group_outputs
    least_inputs, least_outputs = channel_share(problem, tile, machine)
    unit = lanes if tile.input_lanes else tile.vectors * lanes
    while inputs * (outputs * taps + cells) + outputs * pixels > budget:
        if outputs > least_outputs and (outputs > inputs or inputs == least_inputs):
            outputs = max(least_outputs, outputs // 2 // unit * unit)
        elif inputs > least_inputs:
            inputs = max(least_inputs, inputs // 2 // lanes * lanes)
        else:
            break
    return TileConfig(inputs, outputs, *band_for(problem, inputs, outputs, partials, machine), partials)


class GemmShares(ShareTiling):
    def __init__(
        self,
        problem: ConvProblem,
        machine: Machine,
        tile: RegisterTile,
        channels: Box,
        band: Band,
        partials: int,
    ) -> None:
        super().__init__(problem, machine, band, partials)
        self.tile, self.panel = tile, tile.vectors * self.lanes
        self.pass_pixels = depth_for(tile.vectors, machine)
        self.runs = reach_of(problem).compact(band[1:])
        self.cells = staged_cells(self.runs, *band)
        self.interleaved = tile.input_lanes or problem.x_order.channels_inner
        inputs, outputs = channels
        input_unit = self.lanes if inputs >= self.lanes and self.interleaved else 1
        self.dy_pitch = self.lanes if tile.input_lanes else self.panel
        self.unit = (1, 1, input_unit, self.dy_pitch, 1)
        if not tile.input_lanes:
            self.thin_units = ((1, 1, input_unit, self.lanes, 1), (1, 1, 1, self.lanes, 1))
        whole = inputs == self.inputs and outputs >= self.outputs
        groups = cache_share(problem, machine) // 8 // self.group_elements(inputs, outputs) if whole else 1
        self.share = (max(1, groups), inputs, outputs)

    def group_elements(self, inputs: int, outputs: int) -> int:
        biases = round_up(outputs, self.lanes)
        columns = outputs if self.tile.input_lanes else biases
        return round_up(biases + inputs * self.taps * columns, self.lanes)

    def elements(self, box: Box) -> int:
        return box[1] * self.group_elements(box[2], box[3])

    def layout(self, box: Box) -> ScratchLayout:
        _, _, inputs, outputs, _ = box
        if self.interleaved:
            aliases = inputs * self.itemsize % 256 == 0 and not self.tile.input_lanes
            pitch = odd_lines(inputs, self.itemsize) if aliases else inputs
            window, staged = interleaved_window(self.problem, self.runs, self.band, pitch), self.cells * pitch
        else:
            step = odd_lines(self.cells, self.itemsize)
            window, staged = planar_window(self.problem, self.runs, self.band, step), step * inputs
        return lay_out(
            window,
            (staged + self.lanes) * self.itemsize,
            self.pixels * round_up(outputs, self.dy_pitch) * self.itemsize,
            POINTER * (2 * self.pixels // self.band.width + self.taps * (1 + 2 * inputs)),
        )

    def band_cycles(self, box: Box) -> float:
        _, groups, inputs, outputs, _ = box
        problem, lanes, width = self.problem, self.lanes, self.band.width
        rows, vectors, products, load_cost = inputs * self.taps, ceil_div(outputs, lanes), 1, 1.0
        if self.tile.input_lanes:
            columns, products = _input_columns(problem)
            rows, vectors = outputs, ceil_div(columns * inputs // self.inputs, lanes)
            load_cost = costs.GRAD_INPUT_LOAD_FACTOR
        term = term_cycles(rows, vectors, self.tile.vectors, self.machine, load_cost)
        passes = ceil_div(self.pixels, self.pass_pixels)
        each = passes * costs.GRAD_SUM_FACTOR * costs.SUM_CYCLES + self.pixels / width * costs.TAP_CYCLES / 20
        total = products * (self.pixels * term + rows * vectors * each + costs.GRAD_PASS_CYCLES * passes)
        total += costs.GRAD_BAND_CYCLES + costs.GRAD_TABLE_CYCLES * inputs * self.taps
        row = 1 if problem.x_order.channels_inner and inputs < problem.in_channels else width
        total += self.cells * inputs * move_cycles(problem.x_order, self.interleaved, inputs, row, lanes)
        row = 1 if problem.y_order.channels_inner else width * self.band.rows
        each = move_cycles(problem.y_order, True, min(outputs, self.panel), row, lanes)
        return groups * (total + self.pixels * outputs * each)
