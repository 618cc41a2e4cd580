"""Boxes for pooling."""

from abc import abstractmethod
from math import prod

from fastconv._core.machine import Machine
from fastconv._core.pool import PoolProblem
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, triple
from fastconv._core.sizes import peek
from fastconv._heuristics import costs
from fastconv._heuristics.boxes import Box, ScratchLayout, Tiling, lay_out
from fastconv._heuristics.elastic import Extents, elastic_extents
from fastconv._heuristics.size_classes import largest_like
from fastconv._heuristics.staging import bare_window, move_cycles
from fastconv._heuristics.threads import ceil_div, round_up

#: The runs in one piece of a window.
PIECE_RUNS = 4096


def nominal(problem: PoolProblem, extents: Extents | None = None) -> PoolProblem:
    """The padding is the same throughout a size class. The axes in `extents` get so many outputs."""
    sizes, conv, extents = [], problem.depthwise, extents or {}
    for i in range(3):
        padding = problem.before[i] + problem.after[i]
        if DEPTH + i in extents:
            sizes.append(conv.span(i, extents[DEPTH + i]) - padding)
        elif 4 * conv.span(i) > (size := largest_like(problem.size[i])):
            # A few more cells could mean many times the outputs.
            sizes.append(min(size, conv.span(i, largest_like(conv.output[i]) + 1) - 1 - padding))
        else:
            sizes.append(size)
    return problem._replace(batch=extents.get(BATCH) or largest_like(problem.batch), size=triple(sizes))


def extents_of(problem: PoolProblem) -> Extents:
    """The elastic axes, along which x holds whole windows."""
    conv, extents = problem.depthwise, {}
    for axis, extent in elastic_extents(conv).items():
        i = axis - DEPTH
        if axis == BATCH or conv.span(i, extent) - problem.before[i] - problem.after[i] >= conv.span(i):
            extents[axis] = extent
    return extents


def elastic(problem: PoolProblem) -> tuple[PoolProblem, PoolProblem] | None:
    if not (extents := extents_of(problem)):
        return None
    typical = {
        axis: 2 if axis == BATCH else 56 + problem.before[axis - DEPTH] + problem.after[axis - DEPTH]
        for axis in extents
    }
    return nominal(problem, typical), nominal(problem, {axis: peek(size) for axis, size in extents.items()})


class PoolTiling(Tiling):
    """A window that is too large to stage whole goes in runs of up to `run_cells` of a row."""

    def __init__(self, pool: PoolProblem, machine: Machine, run_cells: int) -> None:
        super().__init__(problem := pool.depthwise, machine)
        depth, height, width = map(min, pool.kernel, pool.size)
        self.pool, self.run_cells, self.window_cells = pool, run_cells, pool.window_cells
        self.window_rows, self.window_runs = depth * height, depth * height * ceil_div(width, run_cells)
        #: With the cells that its dilation skips.
        self.spanned_cells = prod(min(problem.span(i), pool.size[i]) for i in range(3))
        self.extent, self.unit = (pool.batch, pool.channels, *problem.output), (1, self.lanes, 1, 1, 1)
        self.set_up()

    @abstractmethod
    def set_up(self) -> None: ...


class ForwardTiling(PoolTiling):
    """Scratch holds the staged input, the lines, the divisors along a line, and the results."""

    in_place: bool
    piecewise = stepping = False

    def set_up(self) -> None:
        problem, self.budget = self.problem, self.machine.l2 // 8
        joins = {"max_pool": costs.POOL_MAX_CYCLES, "pool_winners": costs.POOL_WINNER_CYCLES}
        self.join_cycles = joins.get(problem.kind, costs.POOL_ADD_CYCLES)
        self.channels_outer = not problem.x_order.channels_inner and problem.batch == 1
        if not problem.x_order.channels_inner:
            self.order = (BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH)

    def floor(self) -> Box:
        batch, channels, *image = super().floor()
        return (batch, channels if self.order[1] != CHANNEL else self.unit[CHANNEL], *image)

    def region(self, box: Box) -> list[int]:
        return [min(self.problem.span(i, box[DEPTH + i]), self.bounds[i]) for i in range(3)]

    def cells(self, box: Box) -> int:
        """Of the input, with whole units of channels."""
        return box[BATCH] * round_up(box[CHANNEL], self.unit[CHANNEL]) * prod(self.region(box))

    def footprint(self, box: Box) -> int:
        return (self.cells(box) + prod(box)) * self.itemsize

    def lines(self, box: Box) -> tuple[int, int]:
        """How many lines are reduced at a time, and the elements of each."""
        return 0, 0

    def layout(self, box: Box) -> ScratchLayout:
        staged = self.run_cells * self.lanes if self.piecewise else 0 if self.in_place else self.cells(box)
        rows, pitch = self.lines(box)
        sizes = staged, rows * pitch, box[WIDTH] if rows else 0, prod(box)
        return lay_out(bare_window(self.problem), *(size * self.itemsize for size in sizes))

    def moving_cycles(self, box: Box, channels_inner: bool) -> float:
        problem, channels, region = self.problem, box[CHANNEL], self.region(box)
        run = region[2] * (region[1] if region[2] == problem.size[2] else 1)
        each = move_cycles(problem.x_order, channels_inner, channels, run, self.lanes)
        total = box[BATCH] * channels * prod(region) * (costs.POOL_READ_CYCLES if self.in_place else each)
        if problem.y_order[:2] != (channels_inner, True):
            run = max(box[HEIGHT] * box[WIDTH], self.lanes if prod(problem.output) == 1 else 0)
            total += prod(box) * move_cycles(problem.y_order, channels_inner, channels, run, self.lanes)
        return total


class ByteTiling(ForwardTiling):
    """It needs no scratch, and takes all channels at once."""

    in_place = True

    def set_up(self) -> None:
        super().set_up()
        self.itemsize, self.unit = 1, (1, self.pool.channels, 1, 1, 1)

    def layout(self, box: Box) -> ScratchLayout:
        return lay_out(bare_window(self.problem))

    def cycles(self, box: Box) -> float:
        vector = self.window_cells * self.join_cycles + self.window_rows * costs.POOL_PIXEL_ROW_CYCLES
        pixel = costs.POOL_PIXEL_CYCLES + ceil_div(box[CHANNEL], self.machine.vector_bytes) * vector
        return prod(box) // box[CHANNEL] * pixel


class ChannelPooling(ForwardTiling):
    def set_up(self) -> None:
        super().set_up()
        self.in_place, machine = self.pool.x_order.has_lanes(True, self.pool.channels), self.machine
        self.piecewise = not self.in_place and self.spanned_cells * machine.vector_bytes > machine.l2 // 2

    def cycles(self, box: Box) -> float:
        vectors = ceil_div(box[CHANNEL], self.lanes)
        pixel = self.window_cells * max(costs.POOL_LATENCY_CYCLES, vectors * self.join_cycles)
        start = costs.POOL_PIXEL_CYCLES + costs.POOL_PIXEL_ROW_CYCLES * self.window_rows
        pixel += ceil_div(vectors, 4) * start
        if self.piecewise:
            pixel += vectors * self.window_runs * costs.POOL_RUN_CYCLES + box[CHANNEL] * self.window_cells
        return prod(box) / box[CHANNEL] * pixel + (0 if self.piecewise else self.moving_cycles(box, True))


class WidthPooling(ForwardTiling):
    def set_up(self) -> None:
        super().set_up()
        self.in_place = self.pool.x_order.has_lanes(False, self.pool.channels)
        self.stepping = self.problem.stride[2] > 2 or self.problem.output[2] == 1
        self.unit = (1, 1, 1, 1, 1 if self.stepping else self.lanes)

    def floor(self) -> Box:
        *others, width = super().floor()
        return (*others, max(width, 16 * self.lanes))

    def lines(self, box: Box) -> tuple[int, int]:
        pitch = round_up(self.problem.span(2, round_up(box[WIDTH], self.unit[WIDTH])), self.lanes)
        return max(1, min(box[HEIGHT], 8, self.machine.l1 // 4 // (pitch * self.itemsize))), pitch

    def cycles(self, box: Box) -> float:
        problem, taps, lanes = self.problem, self.problem.kernel[2], self.lanes
        column = costs.POOL_VECTOR_CYCLES + self.window_rows * (costs.POOL_LOAD_CYCLES + self.join_cycles)
        line = costs.POOL_LINE_CYCLES + ceil_div(self.region(box)[2], lanes) * column
        if self.stepping:
            joins = taps if problem.dilation[2] > 1 else taps // lanes + min(taps, lanes + taps % lanes)
            line += box[WIDTH] * (costs.POOL_STEP_CYCLES + costs.POOL_LATENCY_CYCLES * joins)
        else:
            vector = costs.POOL_VECTOR_CYCLES + taps * (problem.stride[2] + self.join_cycles)
            line += ceil_div(box[WIDTH], lanes) * vector
        line += costs.POOL_PLANE_CYCLES / box[HEIGHT]
        return prod(box[:WIDTH]) * line + self.moving_cycles(box, False)


class PieceTiling(PoolTiling):
    """Boxes of pieces of windows. Along the width, an output's pieces follow one another."""

    def set_up(self) -> None:
        self.pieces, self.budget = ceil_div(self.window_runs, PIECE_RUNS), self.machine.l2
        self.extent = (*self.extent[:WIDTH], self.extent[WIDTH] * self.pieces)

    def footprint(self, box: Box) -> int:
        return self.run_cells * self.machine.vector_bytes

    def layout(self, box: Box) -> ScratchLayout:
        return lay_out(bare_window(self.problem), self.footprint(box))

    def cycles(self, box: Box) -> float:
        channels, cells = box[CHANNEL], self.window_cells
        vector = self.window_runs * costs.POOL_RUN_CYCLES + costs.POOL_LATENCY_CYCLES * cells
        window = ceil_div(channels, self.lanes) * vector + channels * cells
        return prod(box) / channels * (window / self.pieces + costs.POOL_PIECE_CYCLES * channels)


class GradientTiling(PoolTiling):
    """Boxes of dx, which is the problem's x."""

    def set_up(self) -> None:
        self.extent, self.budget = (*self.extent[:DEPTH], *self.pool.size), self.machine.l2 // 16

    def floor(self) -> Box:
        (depth, height, width), channels = self.pool.stride, min(self.pool.channels, 16 * self.lanes)
        return (1, channels, min(depth, 2), min(height, 2), max(32, min(width, 64)))

    def footprint(self, box: Box) -> int:
        return prod(box) // box[CHANNEL] * round_up(box[CHANNEL], self.lanes) * self.itemsize

    def layout(self, box: Box) -> ScratchLayout:
        return lay_out(bare_window(self.problem), self.footprint(box), self.footprint((1, box[CHANNEL])))

    def cycles(self, box: Box) -> float:
        problem, vectors = self.problem, ceil_div(box[CHANNEL], self.lanes)
        shares = self.pool.overlap * (costs.POOL_SHARE_CYCLES + costs.POOL_SHARE_VECTOR_CYCLES * vectors)
        total = prod(box) / box[CHANNEL] * (shares + costs.POOL_GRADIENT_VECTOR_CYCLES * vectors)
        if max(problem.dilation) > 1:  # a window may span the box, and have no cell in it
            spans = [box[DEPTH + i] + problem.span(i) - 1 for i in range(3)]
            windows = prod(map(min, map(ceil_div, spans, problem.stride), problem.output))
            total += costs.POOL_GRADIENT_WINDOW_CYCLES * box[BATCH] * windows
        return total
