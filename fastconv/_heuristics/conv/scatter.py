"""Blocks for layers with few output channels, whose input pixels are scattered over the result."""

from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, ConvProblem, triple
from fastconv._heuristics import costs
from fastconv._heuristics.boxes import Box, ScratchLayout, Tiling, lay_out, pixels_of
from fastconv._heuristics.conv.dense import POINTER, band_kb, best_panel, term_cycles
from fastconv._heuristics.staging import bare_window, move_cycles, stream_cycles
from fastconv._heuristics.threads import ceil_div, round_up


class ScatterConfig(NamedTuple):
    vectors: int  #: the width of a tile
    chunk: int  #: input pixels whose products are made at a time
    band_kb: int  #: the cache that a box's sums may fill


def as_transposed(problem: ConvProblem) -> ConvProblem:
    """At stride 1, a forward pass is a transposed one with flipped weights."""
    if problem.kind == "transposed":
        return problem
    pad = triple(problem.span(axis) - 1 - problem.pad[axis] for axis in range(3))
    return problem._replace(kind="transposed", pad=pad)


def default_config(problem: ConvProblem, machine: Machine) -> ScatterConfig:
    vectors = ceil_div(problem.taps * problem.group_outputs, machine.lanes(problem.itemsize))
    panel = best_panel(min(48, problem.size[2]), vectors, machine)
    rows = machine.tile_rows(panel)
    tiles = min(machine.l1 // 2 // (vectors * machine.vector_bytes), 128) // rows
    return ScatterConfig(panel, max(2, tiles) * rows, band_kb(machine) // 2)


class ScatterTiling(Tiling):
    """A box's channels count groups."""

    order = (BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH)

    def __init__(self, problem: ConvProblem, config: ScatterConfig, machine: Machine) -> None:
        super().__init__(as_transposed(problem), machine)
        self.config, self.budget = config, config.band_kb << 10
        self.extent = (problem.batch, problem.groups, *problem.output)
        self.inputs, self.outputs = problem.group_inputs, problem.group_outputs
        self.columns = round_up(problem.taps * self.outputs, self.lanes)

    def floor(self) -> Box:
        """Inputs near a box's edge are multiplied for its neighbour too."""
        return (1, self.extent[CHANNEL], *(max(1, 6 * (self.problem.span(axis) - 1)) for axis in range(3)))

    def footprint(self, box: Box) -> int:
        width = box[WIDTH] + 2 * (self.problem.kernel[2] - 1)
        return (box[BATCH] * box[DEPTH] * box[HEIGHT] * width * self.outputs + self.lanes) * self.itemsize

    def layout(self, box: Box) -> ScratchLayout:
        chunk_bytes, (depth, height, _) = self.config.chunk * self.itemsize, self.problem.kernel
        sizes = chunk_bytes * self.inputs, chunk_bytes * self.columns, self.footprint(box)
        return lay_out(bare_window(self.problem), *sizes, 2 * POINTER * depth * height)

    def cycles(self, box: Box) -> float:
        problem, lanes, vectors = self.problem, self.lanes, self.columns // self.lanes
        reached = (ceil_div(box[DEPTH + i] + problem.span(i) - 1, problem.stride[i]) for i in range(3))
        depth, height, width = map(min, problem.size, reached)
        rows, chunk = problem.kernel[0] * problem.kernel[1], min(width, self.config.chunk)
        run = ceil_div(problem.kernel[2] * self.outputs, lanes)
        turns = ceil_div(run * lanes, problem.stride[2] * self.outputs)
        pixel = self.inputs * term_cycles(chunk, vectors, self.config.vectors, self.machine) / chunk
        start = costs.SCATTER_CHUNK_CYCLES + costs.SCATTER_TURN_CYCLES * rows * turns
        pixel += vectors * costs.SUM_CYCLES + rows * run * costs.SCATTER_ADD_CYCLES + start / chunk
        weights = self.inputs * self.columns * self.itemsize
        if weights > self.machine.l1:  # every chunk reads them all
            pixel += stream_cycles(weights, weights, self.machine) / chunk
        if not (problem.x_order.is_contiguous and problem.x_order.channels_inner):
            pixel += self.inputs * move_cycles(problem.x_order, False, self.inputs, chunk, lanes)
        line = width * pixel + costs.SCATTER_ROW_CYCLES * rows + costs.SCATTER_LINE_CYCLES
        total = box[BATCH] * depth * height * line
        each = move_cycles(problem.y_order, True, self.outputs, box[WIDTH], lanes)
        return box[CHANNEL] * (total + pixels_of(box) * self.outputs * (costs.SCATTER_OUTPUT_CYCLES + each))
