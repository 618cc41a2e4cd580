"""Blocks for the FFT solver. A *block* is one transform; an *item* is the blocks that one task takes."""

from bisect import bisect_left
from collections.abc import Iterator
from math import log2, prod, sqrt
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.threads import (
    CACHE_LINE,
    Schedule,
    burst_of,
    ceil_div,
    even_block,
    round_up,
    thread_balance,
)

#: Lengths that transform quickly.
LENGTHS = sorted({odd << shift for odd in (1, 3, 5, 9, 15) for shift in range(1, 44)})
#: Blocks as multiples of the kernel's span.
_RATIOS = (4, 8, 2, 3, 6, 16, 1.5, 1)
#: Cycles per float32 cell: one axis of a transform; bringing it to a block; taking a result away.
AXIS_CYCLES, STAGE_CYCLES, STORE_CYCLES = 7.5, 1.5, 2.5
#: Cycles for one vector of a product of spectra.
PRODUCT_CYCLES = 3.2
#: Cycles in the interpreter: for a call, and for each item.
CALL_CYCLES, ITEM_CYCLES = 100_000, 350_000
#: The bytes of the lines that SciPy transforms side by side.
_SIDE_BY_SIDE = 16
#: The most bytes of an item's buffers, and of the weights' spectra, unless one least block needs more.
MOST_BYTES = 12 << 20
#: The weight gradient sums this many items in its own precision, into one of this many partials.
MOST_RUN, MOST_PARTIALS = 128, 8
#: Ctrl-C waits for a run to end, so one should not transform more.
_RUN_CELLS = 1 << 23


class FftConfig(NamedTuple):
    """A block's length along each axis, 1 where there is no transform; and the size of an item's blocks."""

    depth: int
    height: int
    width: int
    item_kb: int


def strides_of(problem: ConvProblem) -> tuple[int, int, int]:
    """Of the correlation. A transposed pass spreads its input instead."""
    return (1, 1, 1) if problem.kind == "transposed" else problem.stride


def _fast_length(cells: int) -> int:
    return LENGTHS[bisect_left(LENGTHS, cells)]


def _axis_cycles(length: int, lines: int, itemsize: int, machine: Machine) -> float:
    """Per cell. `lines` are transformed together."""
    cycles = AXIS_CYCLES * (1 if itemsize == 4 else 1.7) * (1 + 0.1 * max(0, log2(length) - 10))
    width = _SIDE_BY_SIDE // itemsize
    alone = lines % width / lines
    spill = 1.8 if 2 * _SIDE_BY_SIDE * length > machine.l2 else 1
    return cycles * ((1 - alone) * spill + alone * (0.9 + 0.4 * width))


def least_cycles(problem: ConvProblem, machine: Machine) -> float:
    """As if blocks did not overlap."""
    axes = 3 - problem.kernel.count(1)
    transform = axes * AXIS_CYCLES * (1 if problem.dtype == "float32" else 1.7)
    cells = problem.batch * prod(problem.output) * prod(strides_of(problem))
    pairs = problem.in_channels * problem.out_channels // problem.groups
    products = pairs * PRODUCT_CYCLES * problem.itemsize / machine.vector_bytes
    return (
        CALL_CYCLES
        + ITEM_CYCLES
        + cells * ((problem.in_channels + problem.out_channels) * transform + products)
    )


class Blocking:
    """How a config cuts a problem. Nothing here depends on the threads, so neither do the bits."""

    def __init__(self, problem: ConvProblem, config: FftConfig) -> None:
        self.problem, self.lengths, self.strides = problem, config[:3], strides_of(problem)
        self.spans = [problem.span(axis) for axis in range(3)]
        #: The outputs of a block along each axis.
        self.steps = [
            (n - span) // s + 1 for n, span, s in zip(self.lengths, self.spans, self.strides, strict=True)
        ]
        self.cells: int = prod(self.lengths)
        halved = next(n for n in reversed(self.lengths) if n > 1)
        self.frequencies = self.cells // halved * (halved // 2 + 1)
        self.spectrum_bytes: int = 2 * self.frequencies * problem.itemsize
        self.pairs = problem.group_inputs * problem.group_outputs
        #: The groups, the images, and the blocks along each axis: of the problem, and of an item.
        self.extent: list[int] = [problem.groups, problem.batch, *map(ceil_div, problem.output, self.steps)]
        self.item = self._item(config.item_kb << 10)
        self.parts = list(map(ceil_div, self.extent, self.item))
        self.items: int = prod(self.parts)

    def _item(self, budget: int) -> list[int]:
        problem, item = self.problem, [1] * 5
        room = min(
            256, max(1, budget // ((problem.group_inputs + problem.group_outputs) * self.spectrum_bytes))
        )
        shares_lines = problem.x_order.channels_inner and self.pairs < 16
        for axis in (0, 4, 3, 2, 1) if shares_lines else (4, 3, 2, 1, 0):
            item[axis] = even_block(
                self.extent[axis], room, 4 if room >= 4 and self.extent[axis] > room else 1
            )
            room //= item[axis]
        return item

    def boxes(self, index: int) -> list[range]:
        """The groups, the images, and the outputs along each axis of one item."""
        problem, ranges = self.problem, []
        ends, units = (problem.groups, problem.batch, *problem.output), (1, 1, *self.steps)
        for axis in reversed(range(5)):
            index, part = divmod(index, self.parts[axis])
            size = self.item[axis] * units[axis]
            ranges.append(range(part * size, min((part + 1) * size, ends[axis])))
        return ranges[::-1]

    def weights_bytes(self) -> int:
        """The spectra that are held at once."""
        return (
            (self.item[0] if self.problem.kind == "weights" else self.problem.groups)
            * self.pairs
            * self.spectrum_bytes
        )

    def scratch_bytes(self) -> int:
        """An item's buffers, SciPy's lines, and what delivering a result needs."""
        problem = self.problem
        staged = problem.group_inputs * prod(
            s for s, n in zip(self.strides, self.lengths, strict=True) if n == 1
        )
        buffers = (
            (staged + problem.group_inputs + 3 * problem.group_outputs)
            * prod(self.item)
            * self.spectrum_bytes
        )
        if problem.kind == "weights":
            buffers += self.weights_bytes() + 2 * self.filters() * self.spectrum_bytes
        return round_up(buffers + 3 * _SIDE_BY_SIDE * max(self.lengths) + (128 << 10), CACHE_LINE)

    def filters(self) -> int:
        """The kernels that are transformed at a time."""
        return min(self.problem.groups * self.pairs, round_up(max(1, (256 << 10) // self.spectrum_bytes), 4))

    def runs(self) -> tuple[int, int]:
        """The weight gradient's items in one run, and the runs of each part of the groups."""
        items = self.items // self.parts[0]
        problem = self.problem
        # A run ends with transforming every pair back, which should be a small part of its work.
        worthwhile = ceil_div(
            6 * self.pairs, prod(self.item[1:]) * (problem.group_inputs + problem.group_outputs)
        )
        wanted = min(
            ceil_div(MOST_PARTIALS, self.parts[0]), max(1 + (self.parts[0] == 1), items // worthwhile)
        )
        cells = prod(self.item) * (problem.group_inputs + problem.group_outputs) * self.cells
        run = min(MOST_RUN, ceil_div(items, wanted), max(worthwhile, _RUN_CELLS // cells))
        return run, ceil_div(items, run)

    def _transform_cycles(self, arrays: int, machine: Machine) -> float:
        """Per cell, where `arrays` blocks are transformed together."""
        cells, itemsize = arrays * self.cells, self.problem.itemsize
        return sum(_axis_cycles(n, cells // n, itemsize, machine) for n in self.lengths if n > 1)

    def cycles(self, machine: Machine) -> float:
        problem, together = self.problem, prod(self.item)
        inputs, outputs = problem.group_inputs, problem.group_outputs
        transforms = sum(n * self._transform_cycles(n * together, machine) for n in (inputs, outputs))
        moves = (
            inputs * STAGE_CYCLES * (2 if problem.x_order.channels_inner and problem.in_channels > 1 else 1)
        )
        moves += (
            outputs * STORE_CYCLES * (2 if problem.y_order.channels_inner and problem.out_channels > 1 else 1)
        )
        products = self.pairs * PRODUCT_CYCLES * self.spectrum_bytes / machine.vector_bytes
        total = prod(self.extent) * (self.cells * (transforms + moves) + products)
        weights = self.item[0] * self.pairs * self.spectrum_bytes
        total += self.items * (ITEM_CYCLES + weights / (24 if 2 * weights < machine.l2 else 2.3))
        total *= 1.0 if self.scratch_bytes() < 6 * machine.l2 else 1.15
        filters = problem.groups * self.pairs
        once = filters * self.cells * (self._transform_cycles(self.filters(), machine) + STAGE_CYCLES)
        once += ITEM_CYCLES / 2 * ceil_div(filters, self.filters())
        return (
            CALL_CYCLES
            + total
            + once * (self.runs()[1] if problem.kind == "weights" else not problem.prepared)
        )

    def tasks(self) -> int:
        """That can run at once."""
        return (
            self.parts[0] * min(MOST_PARTIALS, self.runs()[1])
            if self.problem.kind == "weights"
            else self.items
        )

    def coarseness(self) -> float:
        """What idle threads would cost. Blocks must suit any thread count, so a few are assumed."""
        return 0.4 + 0.3 / thread_balance(self.tasks(), 2) + 0.3 / sqrt(thread_balance(self.tasks(), 4))

    def schedule(self, machine: Machine) -> Schedule:
        tasks, shared, problem = self.tasks(), 0, self.problem
        if problem.kind == "weights":
            shared = 8 * (tasks // self.parts[0] + 2) * (problem.weight_count + problem.out_channels)
        scratch = self.scratch_bytes()
        workers = max(1, min(machine.threads, tasks, (machine.workspace_limit - shared) // scratch))
        burst = burst_of(self.cycles(machine) / tasks)
        return Schedule(
            workers,
            scratch,
            shared,
            burst,
            thread_balance(tasks, workers),
            Items(tuple(self.parts), tuple(self.item)),
            tasks,
        )


class Items(NamedTuple):
    """Along the groups, the images and each axis: the items, and the blocks in one."""

    parts: tuple[int, ...]
    blocks: tuple[int, ...]


def _lengths(problem: ConvProblem, ratio: float) -> list[int]:
    """Blocks near `ratio` times the kernel, evened out over the outputs."""
    lengths, least = [], 256 if problem.kernel.count(1) == 2 else 16
    for axis, stride in enumerate(strides_of(problem)):
        span, outputs = problem.span(axis), problem.output[axis]
        wanted = _fast_length(max(int(ratio * span), least if ratio > 3 else 0))
        step = even_block(outputs, (wanted - span) // stride + 1)
        lengths.append(1 if span == 1 else _fast_length((step - 1) * stride + span))
    return lengths


def candidates(problem: ConvProblem, machine: Machine) -> Iterator[FftConfig]:
    """The configs within bounds, the cheapest first; else only the smallest."""
    most = min(MOST_BYTES, machine.workspace_limit)
    most_weights = max(2 * MOST_BYTES, 4 * problem.weight_count * problem.itemsize)
    channels = problem.group_inputs + problem.group_outputs
    costs: dict[FftConfig, float] = {}
    for lengths in dict.fromkeys(tuple(_lengths(problem, ratio)) for ratio in _RATIOS):
        block_kb = ceil_div(
            channels * (prod(lengths) + 2 * prod(lengths) // max(lengths)) * problem.itemsize, 1 << 10
        )
        # Four blocks fill the tile of products, and SciPy's vectors if each block is one line.
        blocks = (8, 4) if channels > 8 else (4,) if max(lengths) == prod(lengths) else ()
        sizes = dict.fromkeys(max(machine.l2 >> 11, count * block_kb) for count in (*blocks, 0))
        for item_kb in (*sizes, machine.l2 >> 13, 0):
            if item_kb in sizes or not any(config[:3] == lengths for config in costs):
                config = FftConfig(lengths[0], lengths[1], lengths[2], item_kb)
                blocking = Blocking(problem, config)
                if blocking.scratch_bytes() <= most and blocking.weights_bytes() <= most_weights:
                    costs[config] = blocking.cycles(machine) * blocking.coarseness()
    if not costs:
        tight = machine.workspace_limit < MOST_BYTES
        depth, height, width = _lengths(problem, 1 if tight or channels > 8 else 1.5)
        costs[FftConfig(depth, height, width, 0)] = 0
    yield from sorted(costs, key=costs.__getitem__)
