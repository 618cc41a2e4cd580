"""Boxes for pooling."""

from math import prod

from fastconv._core.machine import Machine
from fastconv._core.pool import window_cells
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, ConvProblem
from fastconv._heuristics.boxes import Box, Layout, Tiling, lay_out
from fastconv._heuristics.staging import bare_window, move_cycles
from fastconv._heuristics.threads import ceil_div, round_up

#: `RUN` of nn/pool_sums.pxd, and the cost of staging one besides its cells.
RUN_CELLS, RUN_CYCLES = 256, 100
#: The runs in one piece of a window.
PIECE_RUNS = 4096
#: The size of `Partial` in nn/pool_pieces.pyx.
PARTIAL_BYTES = 48


def spanned_cells(problem: ConvProblem) -> int:
    """The most cells of the input that a window spans, with those that its dilation skips."""
    return prod(min(problem.span(i), problem.size[i]) for i in range(3))


def overlap(problem: ConvProblem) -> int:
    """About how many windows share a cell."""
    return prod(map(min, map(ceil_div, problem.kernel, problem.stride), problem.output))


def window_runs(problem: ConvProblem) -> int:
    depth, height, width = map(min, problem.kernel, problem.size)
    return depth * height * ceil_div(width, RUN_CELLS)


class PoolTiling(Tiling):
    """Scratch holds the staged input, the lines, the divisors along a line, and the results."""

    in_place: bool
    piecewise = stepping = False

    def __init__(self, problem: ConvProblem, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.extent = (problem.batch, problem.in_channels, *problem.output)
        self.budget = machine.l2 // 8
        self.join_cycles = {"max_pool": 1.5, "pool_winners": 5.0}.get(problem.kind, 1.0)
        self.channels_outer = not problem.x_order.channels_inner and problem.batch == 1
        if not problem.x_order.channels_inner:
            self.order = (BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH)

    def floor(self) -> Box:
        batch, channels, *image = super().floor()
        return (batch, channels if self.order[1] != CHANNEL else self.unit[CHANNEL], *image)

    def region(self, box: Box) -> list[int]:
        return [min(self.problem.span(i, box[DEPTH + i]), self.problem.size[i]) for i in range(3)]

    def cells(self, box: Box) -> int:
        """Of the input, with whole units of channels."""
        return box[BATCH] * round_up(box[CHANNEL], self.unit[CHANNEL]) * prod(self.region(box))

    def footprint(self, box: Box) -> int:
        return (self.cells(box) + prod(box)) * self.itemsize

    def lines(self, box: Box) -> tuple[int, int]:
        """How many lines are reduced at a time, and the elements of each."""
        return 0, 0

    def layout(self, box: Box) -> Layout:
        staged = RUN_CELLS * self.lanes if self.piecewise else 0 if self.in_place else self.cells(box)
        rows, pitch = self.lines(box)
        sizes = staged, rows * pitch, box[WIDTH] if rows else 0, prod(box)
        return lay_out(bare_window(self.problem), *(size * self.itemsize for size in sizes))

    def moving_cycles(self, box: Box, channels_inner: bool) -> float:
        problem, channels, region = self.problem, box[CHANNEL], self.region(box)
        run = region[2] * (region[1] if region[2] == problem.size[2] else 1)
        each = move_cycles(problem.x_order, channels_inner, channels, run, self.lanes)
        total = box[BATCH] * channels * prod(region) * (0.1 if self.in_place else each)
        if problem.y_order[:2] != (channels_inner, True):
            run = max(box[HEIGHT] * box[WIDTH], self.lanes if prod(problem.output) == 1 else 0)
            total += prod(box) * move_cycles(problem.y_order, channels_inner, channels, run, self.lanes)
        return total


class ChannelPooling(PoolTiling):
    def __init__(self, problem: ConvProblem, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.unit = (1, self.lanes, 1, 1, 1)
        order = problem.x_order
        self.in_place = order.is_contiguous and (order.channels_inner or problem.in_channels == 1)
        self.piecewise = not self.in_place and spanned_cells(problem) * machine.vector_bytes > machine.l2 // 2

    def cycles(self, box: Box) -> float:
        vectors = ceil_div(box[CHANNEL], self.lanes)
        rows = window_cells(self.problem) / min(self.problem.kernel[2], self.problem.size[2])
        pixel = window_cells(self.problem) * max(3, vectors * self.join_cycles)
        pixel += ceil_div(vectors, 4) * (12 + 5 * rows)
        if self.piecewise:
            pixel += vectors * window_runs(self.problem) * RUN_CYCLES + box[CHANNEL] * window_cells(
                self.problem
            )
            return prod(box) / box[CHANNEL] * pixel
        return prod(box) / box[CHANNEL] * pixel + self.moving_cycles(box, True)


class WidthPooling(PoolTiling):
    def __init__(self, problem: ConvProblem, machine: Machine) -> None:
        super().__init__(problem, machine)
        order = problem.x_order
        self.in_place = order.is_contiguous and (not order.channels_inner or problem.in_channels == 1)
        self.stepping = problem.stride[2] > 2 or problem.output[2] == 1
        self.unit = (1, 1, 1, 1, 1 if self.stepping else self.lanes)

    def floor(self) -> Box:
        *others, width = super().floor()
        return (*others, max(width, 16 * self.lanes))

    def lines(self, box: Box) -> tuple[int, int]:
        pitch = round_up(self.problem.span(2, round_up(box[WIDTH], self.unit[WIDTH])), self.lanes)
        return max(1, min(box[HEIGHT], 8, self.machine.l1 // 4 // (pitch * self.itemsize))), pitch

    def cycles(self, box: Box) -> float:
        problem, (depth, height, taps) = self.problem, self.problem.kernel
        rows = min(depth, problem.size[0]) * min(height, problem.size[1])
        line = 20 + ceil_div(self.region(box)[2], self.lanes) * (4 + rows * (0.5 + self.join_cycles))
        if self.stepping and problem.dilation[2] > 1:
            line += box[WIDTH] * 3 * (2 + taps)
        elif self.stepping:
            line += box[WIDTH] * 3 * (2 + taps // self.lanes + min(taps, self.lanes + taps % self.lanes))
        else:
            line += ceil_div(box[WIDTH], self.lanes) * (4 + taps * (problem.stride[2] + self.join_cycles))
        return prod(box[:WIDTH]) * (line + 30 / box[HEIGHT]) + self.moving_cycles(box, False)


class PieceTiling(Tiling):
    """Boxes of pieces of windows. Along the width, an output's pieces follow one another."""

    def __init__(self, problem: ConvProblem, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.pieces = ceil_div(window_runs(problem), PIECE_RUNS)
        depth, height, width = problem.output
        self.extent = (problem.batch, problem.in_channels, depth, height, width * self.pieces)
        self.unit, self.budget = (1, self.lanes, 1, 1, 1), machine.l2

    def footprint(self, box: Box) -> int:
        return RUN_CELLS * self.machine.vector_bytes

    def layout(self, box: Box) -> Layout:
        return lay_out(bare_window(self.problem), self.footprint(box))

    def cycles(self, box: Box) -> float:
        channels, cells, runs = box[CHANNEL], window_cells(self.problem), window_runs(self.problem)
        window = ceil_div(channels, self.lanes) * (runs * RUN_CYCLES + 3 * cells) + channels * cells
        return prod(box) / channels * (window / self.pieces + 50 * channels)


class GradientTiling(Tiling):
    """Boxes of dx, which is the problem's x."""

    def __init__(self, problem: ConvProblem, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.extent = (problem.batch, problem.in_channels, *problem.size)
        self.unit, self.budget = (1, self.lanes, 1, 1, 1), machine.l2 // 16

    def floor(self) -> Box:
        depth, height, width = self.problem.stride
        return (
            1,
            min(self.extent[CHANNEL], 16 * self.lanes),
            min(depth, 2),
            min(height, 2),
            max(32, min(width, 64)),
        )

    def footprint(self, box: Box) -> int:
        return prod(box) // box[CHANNEL] * round_up(box[CHANNEL], self.lanes) * self.itemsize

    def layout(self, box: Box) -> Layout:
        return lay_out(bare_window(self.problem), self.footprint(box), self.footprint((1, box[CHANNEL])))

    def cycles(self, box: Box) -> float:
        problem, vectors = self.problem, ceil_div(box[CHANNEL], self.lanes)
        pixels = prod(box) / box[CHANNEL]
        total = pixels * (overlap(problem) * (8 + 3 * vectors) + 8 * vectors)
        if max(problem.dilation) > 1:  # a window may span the box, and have no cell in it
            spans = [box[DEPTH + i] + problem.span(i) - 1 for i in range(3)]
            total += 30 * box[BATCH] * prod(map(min, map(ceil_div, spans, problem.stride), problem.output))
        return total
