"""Blocks for depthwise layers and small groups."""

from functools import lru_cache
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, ConvProblem
from fastconv._heuristics import costs, staging
from fastconv._heuristics.boxes import Box, ScratchLayout, Tiling, lay_out, pixels_of
from fastconv._heuristics.conv.dense import POINTER
from fastconv._heuristics.long_sums import LONGEST_CHAIN
from fastconv._heuristics.staging import Runs
from fastconv._heuristics.threads import ceil_div, round_up

#: The runs of taps that slide.pxd has tiles for, by stride.
CHUNKS = {1: (2, 3, 4, 5, 7), 2: (3, 5, 7)}


class DepthwiseConfig(NamedTuple):
    chunk: int  #: taps that slide over one load of the input; 0: tiles lie along the rows
    band_kb: int  #: the cache that a box may fill


class VectorConfig(NamedTuple):
    chunk: int  #: 0: the tile rolls, and does not slide
    band_kb: int
    sweep: int  #: vectors of channels that go through all of a box's rows before the next ones do
    staged: int  #: 1: x is copied to scratch even if it could be read where it is


def rotates(problem: ConvProblem, lanes: int) -> bool:
    """Whether each group's outputs lie in the same lanes as its inputs, so that nothing is spread."""
    return problem.in_channels == problem.out_channels and lanes % problem.group_inputs == 0


def rolled_rows(problem: ConvProblem, machine: Machine) -> int:
    """The height of the rolling tile; 0 if there is none for this kernel."""
    _, height, width = problem.kernel
    if height != width or width not in (3, 5, 7) or problem.stride[1:] != (1, 1):
        return 0
    if problem.taps * problem.group_inputs > LONGEST_CHAIN:
        return 0
    return (machine.registers - width) // (width + 1)


@lru_cache(maxsize=256)
def row_cycles(kernel: int, stride: int, chunk: int, load_cost: float) -> float:
    """One kernel row for a tile of 8 outputs."""
    chunks = kernel // chunk if chunk > 1 else 0
    cells = 7 * stride + chunk
    sliding = max(
        8 * chunk / costs.FMAS_PER_CYCLE,
        (cells * load_cost + chunk) / costs.LOADS_PER_CYCLE,
        (9 * chunk + 2 * cells + 4) / costs.INSTRUCTIONS_PER_CYCLE,
    )
    single = max(costs.SLIDE_TAP_CYCLES, (8 * load_cost + 1) / costs.LOADS_PER_CYCLE)
    return chunks * sliding + (kernel - chunks * chunk) * single


def chunks_for(problem: ConvProblem, axis: int) -> tuple[int, ...]:
    """The valid chunks along an axis, the best first."""
    return _chunks(problem.kernel[axis], problem.stride[axis]) if problem.dilation[axis] == 1 else (1,)


@lru_cache(maxsize=64)
def _chunks(kernel: int, stride: int) -> tuple[int, ...]:
    chunks = [chunk for chunk in reversed(CHUNKS.get(stride, ())) if chunk <= kernel]
    load_cost = costs.SLIDE_LOAD_FACTOR
    return tuple(sorted([*chunks, 1], key=lambda chunk: row_cycles(kernel, stride, chunk, load_cost)))


def tile_for(outputs: int) -> int:
    """The tile that wastes least of a line."""
    return 7 if round_up(outputs, 7) < round_up(outputs, 8) and outputs < 120 else 8


class VectorTiling(Tiling):
    """Lanes along channels. A box's channels count whole vectors; the last box also takes the rest."""

    def __init__(self, problem: ConvProblem, config: VectorConfig, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.config, self.budget = config, config.band_kb << 10
        self.inputs, self.outputs = problem.group_inputs, problem.group_outputs
        self.extent = (problem.batch, max(1, problem.out_channels // self.lanes), *problem.output)
        self.spreads, self.spans = not rotates(problem, self.lanes), staging.reach_of(problem).spans
        channels_inner = problem.x_order.channels_inner
        has_vectors = channels_inner and (self.spreads or problem.in_channels >= self.lanes)
        self.in_place = problem.x_order.is_contiguous and has_vectors and not config.staged
        self.stages = not self.in_place or problem.mode != "zeros"
        self.tile = tile_for(problem.output[2])
        self.unit = (1, 1, 1, 1, self.tile)
        if config.chunk == 0:
            self.tile = rolled_rows(problem, machine)
            if self.tile == 7 and problem.output[1] % 7 and problem.output[1] < 35:
                self.tile = 4 if problem.dilation[1] == 1 else 7
            self.unit = (1, 1, 1, min(self.tile * problem.dilation[1], max(64, self.tile)), 1)
        self.channels_outer = not channels_inner
        wide_halo = problem.taps > 49 or (not self.in_place and problem.dilation[:2] != (1, 1))
        if not channels_inner or (self.spreads and self.inputs > 1) or wide_halo:
            self.order = (BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH)

    def floor(self) -> Box:
        _, vectors, depth, height, width = super().floor()
        if self.order[1] == CHANNEL:
            vectors = max(1, 64 // self.machine.vector_bytes) if self.problem.x_order.channels_inner else 1
        elif self.config.chunk and not (self.stages or self.spreads):
            # Sliding tiles go row by row, and the CPU's prefetcher serves long rows best.
            pixel = self.problem.in_channels * self.itemsize * self.problem.stride[2]
            return (1, vectors, 2 * depth, height, max(width, self.machine.l2 // 8 // pixel))
        return (1, vectors, 2 * depth, 2 * height, width)

    def vectors(self, box: Box) -> int:
        return box[CHANNEL] + (self.problem.out_channels > self.lanes * self.extent[CHANNEL])

    def region(self, box: Box) -> list[int]:
        """The most input cells that a box reads along each axis. Zero padding is not staged."""
        depth, height, width = self.spans
        spans = [depth.cells(box[DEPTH]), height.cells(box[HEIGHT]), width.cells(box[WIDTH])]
        return list(map(min, spans, self.bounds)) if self.problem.mode == "zeros" else spans

    def pitches(self, box: Box) -> tuple[int, int]:
        """Elements to a pixel of the staged input, and of the input spread over the lanes."""
        channels = self.vectors(box) * self.lanes
        if not self.spreads:
            # A pitch of whole kilobytes would put a tile's cells in the same few cache sets.
            return staging.odd_lines(
                channels, self.itemsize
            ) if channels * self.itemsize % 1024 == 0 else channels, 0
        groups = min(self.problem.groups, channels // self.outputs + 2)
        return round_up(groups * self.inputs, self.lanes), channels * self.inputs

    def layout(self, box: Box) -> ScratchLayout:
        depth, height, width = self.region(box)
        cells = box[BATCH] * depth * height * width * self.itemsize
        pitch, spread_pitch = self.pitches(box)
        kernel = self.problem.kernel
        tables = POINTER * (kernel[2] + 2 * self.inputs * kernel[0] * kernel[1])
        return lay_out(
            staging.bare_window(self.problem),
            cells * pitch if self.stages else 0,
            cells * spread_pitch,
            pixels_of(box) * self.vectors(box) * self.machine.vector_bytes,
            tables + 4 * ceil_div(box[WIDTH], 7) * (1 + kernel[2]),
        )

    def footprint(self, box: Box) -> int:
        depth, height, width = self.region(box)
        copies = 1 + (not self.in_place) + self.spreads * self.inputs
        cells = depth * height * width * copies + box[DEPTH] * box[HEIGHT] * box[WIDTH]
        return box[BATCH] * cells * box[CHANNEL] * self.machine.vector_bytes

    def cycles(self, box: Box) -> float:
        problem, lanes, kernel = self.problem, self.lanes, self.problem.kernel
        share = box[CHANNEL] / self.extent[CHANNEL]
        vectors = share * ceil_div(problem.out_channels, lanes)
        lines = box[BATCH] * box[DEPTH] * box[HEIGHT]
        if self.config.chunk:
            row = row_cycles(kernel[2], problem.stride[2], self.config.chunk, costs.SLIDE_LOAD_FACTOR)
            channel = row * kernel[0] * kernel[1] + costs.SLIDE_CHANNEL_CYCLES
            tile = (channel * self.inputs + costs.SLIDE_VECTOR_CYCLES) * self.tile / 8
            line = ceil_div(box[WIDTH], self.tile) * (vectors * tile + costs.SLIDE_TILE_CYCLES)
            total = lines * (line + costs.SLIDE_LINE_CYCLES)
        else:
            columns = min(box[WIDTH] + problem.span(2) - 1, max(problem.size[2], box[WIDTH]))
            column = costs.ROLL_TAP_CYCLES * problem.taps * self.inputs + costs.ROLL_COLUMN_CYCLES
            total = lines * vectors * (columns * column + costs.ROLL_LINE_CYCLES * problem.dilation[2])
        depth, height, width = self.region(box)
        cells = box[BATCH] * depth * height * width
        if not self.in_place:
            channels = max(1, int(share * problem.in_channels))
            run = width * height if width == problem.size[2] else width
            total += cells * channels * staging.move_cycles(problem.x_order, True, channels, run, lanes)
        elif share < 1:  # part of each pixel: the prefetcher is of less use
            total += cells * costs.DEPTHWISE_PART_CYCLES
        if self.spreads:
            moves = cells * vectors * self.inputs * (1 + ceil_div(self.inputs, self.outputs))
            total += moves * costs.DEPTHWISE_SPREAD_CYCLES
        channels = max(1, int(share * problem.out_channels))
        if not (problem.y_order.is_contiguous and problem.y_order.channels_inner and channels >= lanes):
            each = staging.move_cycles(problem.y_order, True, channels, box[HEIGHT] * box[WIDTH], lanes)
            each = each if channels >= lanes else max(each, costs.COPY_SCALAR_CYCLES)
            total += pixels_of(box) * channels * each
        return total


class PlaneTiling(Tiling):
    """Lanes along the width. A box's channels count input channels."""

    def __init__(self, problem: ConvProblem, config: DepthwiseConfig, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.config, self.budget = config, config.band_kb << 10
        self.reach = staging.reach_of(problem)
        self.multiplier, self.along_rows = problem.group_outputs, config.chunk == 0
        self.extent = (problem.batch, problem.in_channels, *problem.output)
        line = ceil_div(problem.output[2], self.lanes) if self.along_rows else problem.output[1]
        self.tile = tile_for(line)
        self.unit = (1, 1, 1, 1 if self.along_rows else self.tile, self.lanes)
        self.interleaved = problem.x_order.channels_inner and problem.in_channels > 1
        self.channels_outer = not self.interleaved

    def floor(self) -> Box:
        batch, channels, depth, height, width = super().floor()
        return (batch, channels, 2 * depth, max(2 * height, 8), max(width, 16 * self.lanes))

    def runs(self, box: Box) -> list[Runs]:
        runs = self.reach.planar(box[DEPTH:])
        return [runs[0], self.reach.spans[1], runs[2]] if self.config.chunk > 1 else runs

    def plane_cells(self, runs: list[Runs], box: Box) -> int:
        """The staged elements of one channel."""
        row = runs[2].cells(box[WIDTH])
        return staging.staged_cells(runs, box[BATCH], *box[DEPTH:]) // row * round_up(row, self.lanes)

    def planes(self, cells: int, box: Box) -> int:
        """Channels staged at a time: as many as stay in L1, or whole pixels if they are interleaved."""
        fitting = self.machine.l1 // 3 // (cells * self.itemsize)
        return min(box[CHANNEL], max(fitting, self.lanes if self.interleaved else 1))

    def layout(self, box: Box) -> ScratchLayout:
        runs = self.runs(box)
        row = round_up(runs[2].cells(box[WIDTH]), self.lanes)
        plane = row * runs[1].cells(box[HEIGHT])
        image = plane * runs[0].cells(box[DEPTH])
        cells = self.plane_cells(runs, box)
        planes = self.planes(cells, box)
        window = staging.window_of(self.problem, runs, (image, cells, plane, row, 1), image * box[BATCH])
        # The last tile of a line reads on, for outputs that it does not store.
        slack = self.lanes + self.tile * (self.lanes if self.along_rows else row * runs[1].pitch)
        lines = planes * self.multiplier * box[BATCH] * box[DEPTH] * box[HEIGHT]
        return lay_out(
            window,
            (planes * cells + slack) * self.itemsize,
            lines * max(box[WIDTH], self.lanes) * self.itemsize,
            3 * POINTER * self.problem.taps,
        )

    def footprint(self, box: Box) -> int:
        cells = self.plane_cells(self.runs(box), box)
        planes = min(box[CHANNEL], self.lanes) if self.interleaved else 1
        return (2 * cells + self.multiplier * pixels_of(box)) * self.itemsize * planes

    def cycles(self, box: Box) -> float:
        problem, lanes, kernel = self.problem, self.lanes, self.problem.kernel
        vectors = ceil_div(box[WIDTH], lanes)
        load_cost = 1 + self.machine.vector_bytes / costs.PLANE_SPLIT_BYTES
        if self.along_rows:
            tiles = ceil_div(box[WIDTH] // lanes, self.tile) + (box[WIDTH] % lanes > 0)
            tile = row_cycles(problem.taps, 1, 1, load_cost) + costs.PLANE_ROW_TILE_CYCLES
            plane = box[HEIGHT] * (tiles * tile + costs.PLANE_ROW_CYCLES)
        else:
            column = row_cycles(kernel[1], problem.stride[1], self.config.chunk, load_cost)
            tile = column * kernel[0] * kernel[2] + costs.PLANE_COLUMN_TILE_CYCLES
            plane = ceil_div(box[HEIGHT], self.tile) * vectors * tile + costs.PLANE_CYCLES
        total = plane * self.tile / 8 * box[BATCH] * box[DEPTH] * self.multiplier
        runs = self.runs(box)
        cells = self.plane_cells(runs, box)
        planes, row = self.planes(cells, box), runs[2].cells(box[WIDTH])
        each = staging.move_cycles(problem.x_order, False, planes if self.interleaved else 1, row, lanes)
        each = staging.phased_cycles(each, problem.stride[2], row, lanes)
        total += cells * row / round_up(row, lanes) * each + costs.PLANE_STAGE_CYCLES / planes
        interleaved = problem.y_order.channels_inner and problem.out_channels > 1
        if interleaved or not problem.y_order.is_contiguous or box[WIDTH] < lanes:
            channels = planes * self.multiplier if interleaved else 1
            each = staging.move_cycles(problem.y_order, False, channels, box[WIDTH], lanes)
            total += each * self.multiplier * box[BATCH] * box[DEPTH] * box[HEIGHT] * box[WIDTH]
        return total * box[CHANNEL] * costs.PLANAR_FACTOR
