"""Blocks for dense and grouped layers on the GEMM tile."""

from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

from fastconv._core.machine import Machine, tile_rows
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, ConvProblem
from fastconv._heuristics import costs, staging
from fastconv._heuristics.boxes import Box, ScratchLayout, Tiling, lay_out, pixels_of
from fastconv._heuristics.conv.padding import reads_padding, real_taps
from fastconv._heuristics.staging import Runs
from fastconv._heuristics.threads import ceil_div, round_up

POINTER = 8
Widths = tuple[int, ...]


class DenseConfig(NamedTuple):
    vectors: int  #: the width of a tile
    depth_block: int  #: terms of each sum in one pass over a panel
    band_kb: int  #: the cache that a box may fill
    skip_padding: int = 0  #: 1: taps are added one by one, each only where it is not on zero padding


def step_cycles(rows: float, vectors: int, load_cost: float = 1.0) -> float:
    """One term of every sum of a tile: bound by the multiply-adds, the loads, the decoder or latency."""
    products = rows * vectors
    return max(
        products / costs.FMAS_PER_CYCLE,
        (rows + vectors * load_cost) / costs.LOADS_PER_CYCLE,
        (products + rows + vectors + 3) / costs.INSTRUCTIONS_PER_CYCLE,
        costs.FMA_LATENCY_CYCLES,
    )


@cache
def _term_cycles(rows: int, vectors: int, panel: int, registers: int, load_cost: float) -> float:
    whole, rest = divmod(vectors, panel)
    total = 0.0
    for width, count in ((panel, whole), (rest, 1)):
        if width and count:
            tiles = ceil_div(rows, tile_rows(width, registers))
            total += count * tiles * step_cycles(rows / tiles, width, load_cost)
    return total


def term_cycles(rows: int, vectors: int, panel: int, machine: Machine, load_cost: float = 1.0) -> float:
    """One term of every sum of a product of `rows` by `vectors`, in panels of `panel` vectors."""
    scale = 1.0
    if rows > 48:
        scale, rows = rows / 120, 120
    if vectors > 8 * panel:
        scale, vectors = scale * vectors / panel, panel
    return scale * _term_cycles(rows, vectors, panel, machine.registers, load_cost)


@lru_cache(maxsize=1024)
def _quickest_width(widths: Widths, rows: int, vectors: int, machine: Machine, load_cost: float) -> int:
    return min(widths, key=lambda width: round(term_cycles(rows, vectors, width, machine, load_cost), 1))


def best_panel(rows: int, vectors: int, machine: Machine) -> int:
    """The tile width with the least time. Of equals, the one that loads least."""
    widths = (4, 3, 2) if machine.registers > 16 else (2, 3)
    if vectors <= widths[0]:
        return vectors
    return _quickest_width(widths, rows, vectors, machine, 1.0)


def weights_panel(rows: int, vectors: int, machine: Machine) -> int:
    """`best_panel`, where threads may share the panels out. Narrow ones divide more evenly."""
    is_even = machine.registers == 16 and vectors % 2 == 0 and rows >= 10
    return 2 if is_even else best_panel(rows, vectors, machine)


def pixel_panel(problem: ConvProblem, machine: Machine) -> int:
    """The width of a tile of pixels. Its loads are dear, so it is as tall as the channels allow."""
    rows, sums = problem.group_outputs, machine.registers * 3 // 4
    if rows * 4 < sums:
        return min(8, sums // rows)
    widths = (3, 4, 2) if machine.registers > 16 else (2, 3)
    return _quickest_width(widths, rows, 12, machine, 2.0)


def depth_for(panel_vectors: int, machine: Machine) -> int:
    """The terms whose panel fills most of L1."""
    return machine.l1 * 2 // 3 // (panel_vectors * machine.vector_bytes)


def band_kb(machine: Machine) -> int:
    return machine.l2 // 2 >> 10


def traffic_cycles(itemsize: int, x_bytes: int, machine: Machine) -> float:
    """To bring in an element of x or y, where no arithmetic hides that."""
    return staging.stream_cycles(itemsize, x_bytes, machine) * costs.TRAFFIC_FACTOR


def tables_bytes(taps: int, pixels: int = 0) -> int:
    return 2 * POINTER * (taps + pixels)


class DenseTiling(Tiling):
    """A box's channels count units of `channel_unit` outputs, none of which spans two groups."""

    def __init__(self, problem: ConvProblem, config: DenseConfig, machine: Machine, unit: int) -> None:
        super().__init__(problem, machine)
        self.config, self.channel_unit, self.reach = config, unit, staging.reach_of(problem)
        self.inputs, self.outputs, self.taps = problem.group_inputs, problem.group_outputs, problem.taps
        self.group_units = ceil_div(self.outputs, unit)
        self.extent = (problem.batch, problem.groups * self.group_units, *problem.output)
        self.budget = config.band_kb << 10
        self.weight_bytes = problem.out_channels * self.inputs * self.taps * self.itemsize
        self.far_weights = self.weight_bytes > machine.l1  # in a network, even small ones have left L2
        self.x_bytes = x_bytes = problem.batch * problem.in_channels * prod(problem.size) * self.itemsize
        self.channels_outer = self.weight_bytes > x_bytes
        self.traffic = traffic_cycles(self.itemsize, x_bytes, machine)

    def share(self, box: Box) -> tuple[float, int]:
        """The groups in a box, and the output channels of each."""
        units = box[CHANNEL]
        return max(1, units / self.group_units), min(self.outputs, units * self.channel_unit)

    def with_weights(self, arithmetic: float, channels: float) -> float:
        """With the time of the arithmetic, which hides most of it, that of fetching a box's weights."""
        size = channels * self.inputs * self.taps * self.itemsize
        fetch = staging.stream_cycles(size, self.weight_bytes + self.budget // 2, self.machine)
        return max(arithmetic, fetch) + costs.DENSE_EXPOSED_FACTOR * min(arithmetic, fetch)


class ChannelTiling(DenseTiling):
    """Tiles of pixels by vectors of output channels."""

    def __init__(self, problem: ConvProblem, config: DenseConfig, machine: Machine) -> None:
        super().__init__(problem, config, machine, config.vectors * machine.lanes(problem.itemsize))
        # A pitch of whole kilobytes would put a tile's rows in the same few cache sets.
        aliases = self.inputs * self.itemsize % 1024 == 0
        self.pitch = staging.odd_lines(self.inputs, self.itemsize) if aliases else self.inputs
        self.has_lanes = problem.x_order.has_lanes(True, problem.in_channels)
        self.in_place = self.has_lanes and (config.skip_padding == 1 or not reads_padding(problem))
        if 4 * self.weight_bytes <= machine.l2 < self.x_bytes and problem.in_channels >= problem.out_channels:
            self.far_weights = False  # tiles fetch only one thing ahead, and here x matters more

    def runs(self, box: Box) -> list[Runs]:
        return self.reach.compact(box[DEPTH:])

    def floor(self) -> Box:
        _, channels, depth, height, width = super().floor()
        enough = ceil_div(96, self.extent[WIDTH])  # pixels to use each panel of weights on
        return (1, channels, depth, max(height // 2, enough), max(width, 96))

    def layout(self, box: Box) -> ScratchLayout:
        runs, band, pixels = self.runs(box), (box[BATCH], *box[DEPTH:]), pixels_of(box)
        return lay_out(
            staging.interleaved_window(self.problem, runs, band, self.pitch),
            0 if self.in_place else staging.staged_cells(runs, *band) * self.pitch * self.itemsize,
            pixels * round_up(self.share(box)[1], self.lanes) * self.itemsize,
            tables_bytes(self.taps, pixels),
        )

    def footprint(self, box: Box) -> int:
        pixels, (groups, channels) = pixels_of(box), self.share(box)
        inputs = staging.staged_cells(self.runs(box), box[BATCH], *box[DEPTH:]) * self.inputs
        return int(groups * (inputs + pixels * channels) * self.itemsize) + pixels * 2 * POINTER

    def cycles(self, box: Box) -> float:
        problem, lanes, pixels = self.problem, self.lanes, pixels_of(box)
        groups, channels = self.share(box)
        vectors, terms = ceil_div(channels, lanes), self.inputs * self.taps
        total = terms * term_cycles(pixels, vectors, self.config.vectors, self.machine)
        runs = self.taps // problem.kernel[2] if problem.dilation[2] == 1 else self.taps
        passes = ceil_div(terms, self.config.depth_block)
        vector = passes * costs.SUM_CYCLES + runs * costs.TAP_CYCLES / 20
        total += pixels * (costs.DENSE_PIXEL_CYCLES + vectors * vector)
        if self.config.skip_padding:
            products, taps = real_taps(problem)
            total += self.taps * pixels * (costs.DENSE_PIXEL_CYCLES + vectors * costs.RELOAD_CYCLES)
            total = total * products + self.taps * taps * costs.LONE_TAP_CYCLES
            total += pixels * vectors * costs.SUM_CYCLES
        if not self.in_place:
            spans = self.runs(box)
            has_rows = problem.groups == 1 or not problem.x_order.channels_inner
            row = spans[2].cells(box[WIDTH]) if has_rows else 1
            each = staging.move_cycles(problem.x_order, True, self.inputs, row, lanes)
            cells = staging.staged_cells(spans, box[BATCH], *box[DEPTH:])
            total += cells * self.inputs * each + costs.DENSE_STAGE_CYCLES
        if not problem.y_order.has_lanes(True, problem.out_channels):
            row = box[HEIGHT] * box[WIDTH] if box[WIDTH] == self.extent[WIDTH] else box[WIDTH]
            total += pixels * channels * staging.move_cycles(problem.y_order, True, channels, row, lanes)
        return self.with_weights(groups * (total + costs.DENSE_GROUP_CYCLES), groups * channels)


class PixelTiling(DenseTiling):
    """Tiles of output channels by vectors of pixels."""

    def __init__(self, problem: ConvProblem, config: DenseConfig, machine: Machine) -> None:
        super().__init__(problem, config, machine, machine.tile_rows(config.vectors))
        self.unit = (1, 1, 1, 1, self.lanes)

    def runs(self, box: Box) -> list[Runs]:
        return self.reach.phased(box[DEPTH:])

    def floor(self) -> Box:
        _, channels, depth, height, width = super().floor()
        pixels = 2 * self.config.vectors * self.lanes
        return (1, channels, depth, max(height, ceil_div(pixels, self.extent[WIDTH])), max(width, pixels))

    def lines(self, runs: list[Runs], box: Box) -> tuple[int, int, bool]:
        """The lines in a plane, the vectors in each, and whether a line runs on over all rows."""
        by_row = ceil_div(box[WIDTH], self.lanes)
        flat = ceil_div(box[WIDTH] + (box[HEIGHT] - 1) * runs[2].cells(box[WIDTH]), self.lanes)
        whole_tiles = by_row % self.config.vectors == 0 or by_row > 3 * self.config.vectors
        is_bounded = self.bounds[2] == self.problem.size[2]  # else rows may be far shorter than their pitch
        if is_bounded and flat < box[HEIGHT] * by_row * (0.95 if whole_tiles and runs[2].halo > 1 else 1.25):
            return 1, flat, True
        return box[HEIGHT], by_row, False

    def layout(self, box: Box) -> ScratchLayout:
        runs = self.runs(box)
        row = runs[2].cells(box[WIDTH])
        plane = row * runs[1].cells(box[HEIGHT])
        image = plane * runs[0].cells(box[DEPTH])
        channel = staging.odd_lines(image * box[BATCH], self.itemsize)
        window = staging.window_of(self.problem, runs, (image, channel, plane, row, 1), channel * self.inputs)
        segments = runs[0].segments * runs[1].segments * runs[2].segments
        lines, vectors, _ = self.lines(runs, box)
        return lay_out(
            window,
            (segments * channel * self.inputs + self.lanes) * self.itemsize,
            self.share(box)[1] * box[BATCH] * box[DEPTH] * lines * vectors * self.machine.vector_bytes,
            tables_bytes(self.taps),
        )

    def footprint(self, box: Box) -> int:
        inputs = staging.staged_cells(self.runs(box), box[BATCH], *box[DEPTH:]) * self.inputs
        return (2 * inputs + pixels_of(box) * self.share(box)[1]) * self.itemsize

    def cycles(self, box: Box) -> float:
        problem, lanes, runs = self.problem, self.lanes, self.runs(box)
        groups, channels = self.share(box)
        lines, vectors, flat = self.lines(runs, box)
        terms = self.inputs * self.taps
        # A vector that starts anywhere often spans two cache lines.
        load_cost = 1.0 if self.taps == 1 else 1 + self.machine.vector_bytes / costs.PLANAR_SPLIT_BYTES
        line = terms * term_cycles(channels, vectors, self.config.vectors, self.machine, load_cost)
        passes = ceil_div(terms, self.config.depth_block)
        sums = channels * vectors * (costs.SUM_CYCLES + self.taps * costs.TAP_CYCLES / 20)
        line += passes * (costs.PLANAR_PASS_CYCLES + sums)
        total = line * lines * box[DEPTH] * box[BATCH] + costs.PLANAR_GROUP_CYCLES
        row = runs[2].cells(box[WIDTH])
        each = staging.move_cycles(problem.x_order, False, self.inputs, row, lanes)
        if problem.groups > 1 and problem.x_order.channels_inner and self.inputs == 1:
            each = costs.GATHER_CYCLES
        each = staging.phased_cycles(each, problem.stride[2], row, lanes)
        total += staging.staged_cells(runs, box[BATCH], *box[DEPTH:]) * self.inputs * each
        if not problem.y_order.has_lanes(False, problem.out_channels) or (flat and row > box[WIDTH]):
            each = staging.move_cycles(problem.y_order, False, channels, box[WIDTH], lanes)
            if problem.groups > 1 and problem.y_order.channels_inner and channels == 1:
                each = costs.GATHER_CYCLES
            total += pixels_of(box) * channels * each
        return self.with_weights(groups * total * costs.PLANAR_FACTOR, groups * channels)
