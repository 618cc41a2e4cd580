"""Blocks for the dot-product tiles, whose 32-bit words each hold two or four narrow terms.

The machine's first dot product is the one in use. A box is computed in *parts*, whose sums stay in L1 until
they are scaled and stored.
"""

from math import gcd, prod
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, ConvProblem, Order
from fastconv._heuristics import costs
from fastconv._heuristics.boxes import Box, ScratchLayout, Tiling, lay_out
from fastconv._heuristics.conv.dense import POINTER, best_panel, term_cycles
from fastconv._heuristics.conv.depthwise import tile_for
from fastconv._heuristics.conv.padding import reads_padding
from fastconv._heuristics.staging import Runs, bare_window, move_cycles, reach_of, stream_cycles, window_of
from fastconv._heuristics.threads import ceil_div, even_block, round_up

WORD = 4
#: Each of the integer tile's tables has so many more entries than rows.
SPARE_ROWS = 8


class WordConfig(NamedTuple):
    vectors: int  #: the width of a tile
    merge: int  #: neighbouring pixels whose channels share a row of the product
    depth_block: int  #: words of each sum in one pass over a panel
    band_kb: int  #: the cache that a box may fill


class FoldConfig(NamedTuple):
    row_kb: int  #: the cache that the words and sums of one row of a part may fill
    band_kb: int  #: the same for the part's bytes


def term_size(machine: Machine) -> int:
    return 1 if machine.dots[0].terms.endswith("8") else 2


def has_integer_tile(machine: Machine) -> bool:
    """Whether dense layers use int8/tile_loops.pyx. Otherwise they use the GEMM tile."""
    return machine.dots[0].terms != "bfloat16" and machine.dots[0].family != "amx"


def tile_rows(vectors: int, machine: Machine) -> int:
    """Of the integer tile."""
    is_tight = machine.dots[0].family == "flipped" and machine.registers <= 16
    return min(8, (10 if is_tight else machine.registers * 3 // 4) // vectors)


def byte_cycles(order: Order, channels: int, machine: Machine) -> float:
    """Per element, to copy between an array of bytes and channels-last scratch."""
    if channels == 1 or (order.channels_inner and order.is_contiguous):
        return costs.BYTE_VECTOR_COPY_CYCLES / machine.vector_bytes
    in_vectors = channels >= 8 and order.is_contiguous
    return costs.BYTE_TRANSPOSE_CYCLES if in_vectors else costs.BYTE_SCALAR_COPY_CYCLES


def is_one_run(problem: ConvProblem) -> bool:
    """Whether the terms of a kernel row lie side by side in staged input."""
    return problem.groups == 1 and problem.dilation[2] == 1 and problem.stride[2] <= problem.kernel[2]


def runs_of(problem: ConvProblem, merge: int, capacity: int) -> tuple[int, int]:
    """The runs of terms in a kernel row, and the words in each."""
    if is_one_run(problem):
        cells = problem.kernel[2] + (merge - 1) * problem.stride[2]
        return 1, ceil_div(cells * problem.group_inputs, capacity)
    return problem.kernel[2], ceil_div(problem.group_inputs, capacity)


def merges(problem: ConvProblem, machine: Machine) -> list[int]:
    """The valid numbers of pixels to a row, best first: few channels of several pixels fill a vector."""
    lanes, capacity = machine.lanes(WORD), WORD // term_size(machine)
    if not is_one_run(problem) or machine.dots[0].terms == "bfloat16":  # its filler must not meet a NaN
        return [1]

    def cycles(merge: int) -> float:
        vectors = ceil_div(merge * problem.out_channels, lanes)
        products = runs_of(problem, merge, capacity)[1] * problem.taps // problem.kernel[2]
        row = products * term_cycles(120, vectors, vectors, machine) / 120 + vectors * costs.SUM_CYCLES + 1
        return row * ceil_div(problem.output[2], merge) * (1 if merge == 1 else costs.MERGED_PIXELS_FACTOR)

    most = min(problem.output[2], 16, 2 * lanes // problem.out_channels)
    return sorted(range(1, 1 + most), key=cycles) if most > 1 else [1]


def word_panel(problem: ConvProblem, merge: int, machine: Machine) -> int:
    vectors = ceil_div(problem.group_outputs * merge, machine.lanes(WORD))
    if machine.dots[0].family or machine.registers <= 16:
        return min(vectors, 2)
    return best_panel(min(1000, problem.batch * prod(problem.output)), vectors, machine)


class WordTiling(Tiling):
    """Tiles of pixels by vectors of output channels. A box's channels count panels, each within one group."""

    def __init__(self, problem: ConvProblem, config: WordConfig, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.config, self.budget, self.size = config, config.band_kb << 10, term_size(machine)
        self.is_bfloat16 = machine.dots[0].terms == "bfloat16"
        self.panel = config.vectors * self.lanes
        self.units = ceil_div(problem.group_outputs * config.merge, self.panel)
        self.extent = (problem.batch, problem.groups * self.units, *problem.output)
        self.unit = (1, 1, 1, 1, config.merge)
        self.row_taps, self.depth = runs_of(problem, config.merge, WORD // self.size)
        self.words = problem.kernel[0] * problem.kernel[1] * self.row_taps * self.depth
        self.weight_bytes = self.extent[CHANNEL] * self.words * self.panel * WORD
        self.is_far = self.weight_bytes + self.budget > machine.l2
        self.channels_outer = self.weight_bytes > problem.batch * problem.in_channels * prod(problem.size)
        run = problem.group_inputs * problem.kernel[2] // self.row_taps * self.size
        self.may_read_x = config.merge == 1 and run % WORD == 0 and (self.size == 1 or self.is_bfloat16)
        self.reads_x = self.may_read_x and problem.x_order.channels_inner and not reads_padding(problem)

    def floor(self) -> Box:
        _, channels, depth, height, width = super().floor()
        return (1, channels, depth, max(height // 2, ceil_div(96, self.extent[WIDTH])), max(width, 96))

    def inputs(self, box: Box) -> int:
        """The most input channels that a box reads."""
        groups = min(self.problem.groups, ceil_div(box[CHANNEL] - 1, self.units) + 1)
        return groups * self.problem.group_inputs

    def runs(self, box: Box) -> list[Runs]:
        return reach_of(self.problem).compact(box[DEPTH:])

    def steps(self, runs: list[Runs], box: Box) -> tuple[list[int], int]:
        """The staged steps of the five axes, and all staged cells. Every tap starts a whole word."""
        pitch = self.inputs(box) if self.row_taps == 1 else round_up(self.inputs(box), WORD)
        row = round_up(pitch * runs[2].cells(box[WIDTH]), WORD)
        plane = row * runs[1].cells(box[HEIGHT])
        image = plane * runs[0].cells(box[DEPTH])
        return [image, 1, plane, row, pitch], image * box[BATCH] * prod(run.segments for run in runs)

    def part(self, box: Box) -> list[int]:
        """Short sums must stay in L1; long ones need rows to repay each pass. Narrow panels go together."""
        units = min(box[CHANNEL], max(1, 4 // self.config.vectors))
        columns = units * self.panel * WORD
        is_short = self.words * columns <= self.machine.l1 // 6
        pixels = self.config.merge * max(self.machine.l1 // 3 // columns, 48 if is_short else 128)
        part = [1, units, 1, 1, even_block(box[WIDTH], pixels, self.config.merge)]
        pixels //= part[WIDTH]
        for axis in (HEIGHT, DEPTH, BATCH):
            part[axis] = even_block(box[axis], max(1, pixels))
            pixels //= box[axis]
        return part

    def layout(self, box: Box) -> ScratchLayout:
        runs, part, merge = self.runs(box), self.part(box), self.config.merge
        steps, cells = self.steps(runs, box)
        rows = part[BATCH] * part[DEPTH] * part[HEIGHT] * ceil_div(part[WIDTH], merge)
        slack = (merge - 1) * self.problem.stride[2] * steps[WIDTH] + 2 * self.machine.vector_bytes
        return lay_out(
            window_of(self.problem, runs, steps, steps[BATCH] * box[BATCH]),
            (cells + slack) * (WORD if self.is_bfloat16 else self.size),
            rows * part[CHANNEL] * self.panel * WORD + 4 * self.machine.vector_bytes,
            POINTER * (2 * self.problem.taps + 3 * (rows + SPARE_ROWS)),
        )

    def footprint(self, box: Box) -> int:
        staged = self.steps(self.runs(box), box)[1] * (6 if self.is_bfloat16 else 1 + self.size)
        return staged + prod(box) * self.panel // self.config.merge

    def cycles(self, box: Box) -> float:
        problem, machine, config = self.problem, self.machine, self.config
        part, pixels = self.part(box), prod(box) // box[CHANNEL]
        rows = pixels / box[WIDTH] * ceil_div(box[WIDTH], config.merge)
        part_rows = ceil_div(prod(part) // part[CHANNEL], config.merge)
        vectors = ceil_div(problem.group_outputs * config.merge, self.lanes)
        row = self.words * term_cycles(part_rows, vectors, config.vectors, machine) / part_rows
        runs = self.words // self.depth
        sums = ceil_div(self.words, config.depth_block) * costs.SUM_CYCLES + costs.DELIVERY_CYCLES
        if has_integer_tile(machine) and config.merge == 1 and problem.y_order.channels_inner:
            start = costs.INTEGER_TILE_CYCLES / tile_rows(config.vectors, machine) / config.vectors
            sums = start + costs.ROUNDING_CYCLES
        sums += runs * costs.TAP_CYCLES / costs.WORD_RUN_DIVISOR
        groups = box[CHANNEL] / self.units
        total = groups * rows * (row * machine.dots[0].steps + vectors * sums)
        total += rows / part_rows * box[CHANNEL] * costs.WORD_PART_CYCLES
        cells, channels = self.steps(self.runs(box), box)[1], int(groups * problem.group_outputs) or 1
        if self.is_bfloat16:
            staging = move_cycles(problem.x_order, True, problem.in_channels, box[WIDTH], self.lanes)
            staging += costs.TO_BFLOAT16_CYCLES
            storing = move_cycles(problem.y_order, True, channels, box[WIDTH], self.lanes)
        else:
            staging = byte_cycles(problem.x_order, problem.in_channels, machine) * self.size
            storing = byte_cycles(problem.y_order, problem.out_channels, machine)
        staging = 0 if self.reads_x else cells * staging + costs.WORD_STAGING_START_CYCLES
        total += staging + pixels * channels * storing
        weights = self.weight_bytes * box[CHANNEL] / self.extent[CHANNEL]
        fetch = stream_cycles(weights, self.weight_bytes + self.budget // 2, machine)
        return total + costs.WORD_STREAM_FACTOR * fetch


def may_roll(problem: ConvProblem, machine: Machine) -> bool:
    """Whether the tile that keeps its words in registers suits a layer, if its result is bytes."""
    (depth, height, width), stride = problem.kernel, problem.stride[2]
    lanes = machine.lanes(WORD)
    if term_size(machine) == 2:
        fits = height == width == 3 and stride <= 2 and problem.groups >= 2 * lanes
    elif height == 1:
        fits = width <= 4 and stride == 1 and problem.groups % lanes == 0 and problem.groups >= 4 * lanes
    else:
        fits = width == 3 and height <= 4 and stride <= 2 and problem.groups >= lanes
    return (
        fits
        and problem.in_channels == problem.out_channels == problem.groups
        and (depth, problem.stride[1]) == (1, stride)
        and (problem.dilation == (1, 1, 1) or (stride == 1 and height > 1))
        and problem.y_order.channels_inner
    )


class FoldTiling(Tiling):
    """Lanes along channels, with taps folded into words. A box's channels count whole vectors."""

    def __init__(self, problem: ConvProblem, config: FoldConfig, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.config, self.budget = config, 4 * (config.band_kb << 10)
        self.capacity, self.inputs = WORD // term_size(machine), problem.group_inputs
        self.extent = (problem.batch, max(1, problem.out_channels // self.lanes), *problem.output)
        self.spreads = self.inputs * problem.group_outputs > 1
        self.merge, self.may_roll = 1, may_roll(problem, machine)
        if not self.spreads and problem.stride[2] == 1:
            self.merge = max(1, self.lanes // problem.out_channels)
        depth, height, width = problem.kernel
        common = gcd(problem.stride[1], problem.dilation[1])
        self.period, self.advance = 1, 0
        if height > 1:
            self.period, self.advance = problem.dilation[1] // common, problem.stride[1] // common
        self.rows = depth * ceil_div(height, self.capacity)
        self.words = self.rows * self.inputs * (width if height > 1 else ceil_div(width, self.capacity))
        self.tile = tile_for(ceil_div(problem.output[2], self.merge))
        self.unit = (1, min(4, self.extent[CHANNEL]), 1, 1, self.tile * self.merge)
        self.channels_outer = not problem.x_order.channels_inner

    def floor(self) -> Box:
        _, vectors, depth, height, _ = super().floor()
        return (1, vectors, 2 * depth, 4 * height, 64 * self.unit[WIDTH])

    def channels(self, vectors: int) -> tuple[int, int]:
        """The most output channels in so many vectors, and the input channels that they read."""
        problem = self.problem
        outputs = min(problem.out_channels, vectors * self.lanes + problem.out_channels % self.lanes)
        groups = outputs // problem.group_outputs + 2 * (problem.group_outputs > 1)
        return outputs, min(problem.groups, groups) * self.inputs

    def row_words(self, vectors: int, width: int) -> tuple[int, int, int]:
        """The folded words, the spread words and the sums of one row of a part."""
        outputs, inputs = self.channels(vectors)
        cells = self.problem.span(2, width)
        folded = round_up(cells * inputs, self.lanes)
        spread = cells * round_up(outputs, self.lanes) * self.inputs * self.spreads
        return self.rows * folded, self.rows * spread, width * outputs

    def row_cycles(self, vectors: int, width: int) -> float:
        """One row of a part, staging included."""
        problem, lanes = self.problem, self.lanes
        folded, spread, sums = self.row_words(vectors, width)
        outputs, inputs = self.channels(vectors)
        pushes = self.advance if 0 < self.advance <= 2 else self.capacity * costs.FOLD_ANEW_FACTOR
        tiles = ceil_div(width, self.unit[WIDTH]) * ceil_div(outputs, lanes)
        is_aligned = outputs % lanes == 0 or self.spreads
        products = self.words * (costs.FOLD_ALIGNED_PRODUCT_CYCLES if is_aligned else 1.0)
        total = costs.FOLD_PUSH_CYCLES * pushes * folded + costs.FOLD_SPREAD_CYCLES * spread
        total = (total + costs.DELIVERY_CYCLES * sums) / lanes + costs.WORD_PART_CYCLES
        total += tiles * self.tile * (1 + products * self.machine.dots[0].steps)
        total += self.spreads * ceil_div(outputs, lanes) * self.inputs * costs.FOLD_SPREAD_START_CYCLES
        cells = problem.span(2, width) * problem.stride[1] * problem.stride[0]
        total += cells * inputs * byte_cycles(problem.x_order, problem.in_channels, self.machine)
        total += sums * byte_cycles(problem.y_order, problem.out_channels, self.machine)
        if vectors < self.extent[CHANNEL]:  # runs end with each pixel
            pixel = costs.FOLD_PIXEL_RUN_CYCLES + costs.DELIVERY_CYCLES * (-ceil_div(outputs, lanes) % 4)
            total += costs.FOLD_PIXEL_RUN_CYCLES * cells + width * pixel
        return total

    def part(self, box: Box) -> list[int]:
        """The channels and width whose rows take least time, of those that fit; then rows to fill a band."""
        room, unit, options = (self.config.row_kb << 10) // WORD, self.unit[WIDTH], []
        for most in {box[CHANNEL], 32, 16, 8, 4, 2, 1}:
            vectors = even_block(box[CHANNEL], most, min(4, most)) if most < box[CHANNEL] else box[CHANNEL]
            least = sum(self.row_words(vectors, unit))
            more = sum(self.row_words(vectors, 2 * unit)) - least
            left = room - least - self.words * vectors * self.lanes
            width = min(box[WIDTH], even_block(box[WIDTH], unit * (1 + max(0, left) // more), unit))
            parts = ceil_div(box[CHANNEL], vectors) * ceil_div(box[WIDTH], width)
            overflow = 1 + min(1, max(0, -left) / room)
            options.append((self.row_cycles(vectors, width) * parts * overflow, -vectors, width))
        _, vectors, width = min(options)
        if self.may_roll and self.problem.kernel[1] == 1:  # whole pixels, few enough to be staged in L1
            cells = self.machine.l1 * 2 // 3 // (box[CHANNEL] * self.lanes)
            vectors, width = -box[CHANNEL], min(box[WIDTH], max(16, min(64, cells // 16 * 16)))
        part = [1, -vectors, 1, 1, width]
        for axis in (HEIGHT, DEPTH, BATCH):
            least = self.staged_bytes(part)
            part[axis] = 2
            fitting = 1 + max(0, (self.config.band_kb << 10) - least) // (self.staged_bytes(part) - least)
            part[axis] = even_block(box[axis], fitting)
        return part

    def staged_bytes(self, part: Box) -> int:
        cells = part[BATCH] * prod(self.problem.span(i, part[DEPTH + i]) for i in range(3))
        return cells * self.channels(part[CHANNEL])[1]

    def layout(self, box: Box) -> ScratchLayout:
        """Folding reads a few cells past a row's end, and the last tile of a row runs on past its outputs."""
        problem, part, vector = self.problem, self.part(box), self.machine.vector_bytes
        outputs, inputs = self.channels(part[CHANNEL])
        folded, spread, sums = self.row_words(part[CHANNEL], part[WIDTH])
        beyond = self.unit[WIDTH] * problem.stride[2] * (outputs + self.lanes) * self.inputs
        return lay_out(
            bare_window(problem),
            self.staged_bytes(part) + 3 * problem.dilation[2] * inputs + vector,
            (folded + beyond * (not self.spreads)) * WORD + 2 * vector,
            (spread + beyond) * WORD * self.spreads,
            (sums + self.unit[WIDTH] * outputs) * WORD + 4 * vector,
            POINTER * self.words,
            round_up(outputs, self.lanes) * (1 + self.inputs) * WORD * self.spreads,
        )

    def footprint(self, box: Box) -> int:
        return self.staged_bytes(box) + prod(box) * self.lanes

    def cycles(self, box: Box) -> float:
        part = self.part(box)
        strips = box[CHANNEL] / part[CHANNEL] * ceil_div(box[WIDTH], part[WIDTH])
        bands = prod(ceil_div(box[axis], part[axis]) for axis in (BATCH, DEPTH, HEIGHT))
        # The first rows of a band are staged and folded in full.
        rows = box[BATCH] * box[DEPTH] * (box[HEIGHT] + ceil_div(box[HEIGHT], part[HEIGHT]) * self.period / 2)
        return strips * (rows * self.row_cycles(part[CHANNEL], part[WIDTH]) + bands * costs.FOLD_BAND_CYCLES)
