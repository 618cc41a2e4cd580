"""Blocks for the FFT solver. A *block* is one transform; an *item* is the blocks that one task takes."""

from functools import lru_cache
from math import log2, prod, sqrt
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem, Triple
from fastconv._heuristics import costs
from fastconv._heuristics.staging import reach_of
from fastconv._heuristics.threads import CACHE_LINE, Schedule, ceil_div, even_block, round_up, thread_balance

#: Transforms are in float64, whatever the type of the problem.
CELL_BYTES = 8
#: The bytes of the lines that SciPy transforms side by side.
_SIDE_BY_SIDE = 16
#: The weight gradient sums the spectra of this many items, into one of this many partials.
MOST_RUN, MOST_PARTIALS = 128, 8
#: Ctrl-C waits for a run to end, so one should not transform more.
_RUN_CELLS = 1 << 23
#: It also waits for an item's single outputs.
_MOST_SETTLING_CYCLES = 1 << 32


Lengths = Triple


class FftConfig(NamedTuple):
    """A block's length along each axis, 1 where there is no transform; and the size of an item's blocks."""

    depth: int
    height: int
    width: int
    item_kb: int


def strides_of(problem: ConvProblem) -> tuple[int, int, int]:
    """Of the correlation. A transposed pass spreads its input instead."""
    return (1, 1, 1) if problem.kind == "transposed" else problem.stride


def whole_length(problem: ConvProblem, axis: int) -> int:
    """The least block that gives all the outputs along an axis.

    A window may wrap around, if it misses only zero padding at the end and meets only that at the start.
    """
    outputs, span, pad = problem.output[axis], problem.span(axis), problem.pad[axis]
    cells = (outputs - 1) * strides_of(problem)[axis] + span
    if problem.kind == "transposed" or problem.mode != "zeros":
        return cells
    return min(cells, max(pad + problem.size[axis], cells - pad, cells - span + 1, span))


def steps_of(problem: ConvProblem, lengths: Lengths) -> list[int]:
    """The outputs of a block along each axis."""
    steps = []
    for axis, (length, stride) in enumerate(zip(lengths, strides_of(problem), strict=True)):
        step = (length - problem.span(axis)) // stride + 1
        steps.append(max(step, problem.output[axis]) if length >= whole_length(problem, axis) else step)
    return steps


def _axis_cycles(length: int, lines: int, machine: Machine) -> float:
    """Per cell. `lines` are transformed together."""
    cycles = costs.FFT_AXIS_CYCLES * (1 + costs.FFT_DOUBLING_FACTOR * max(0, log2(length) - 10))
    width = _SIDE_BY_SIDE // CELL_BYTES
    alone = lines % width / lines
    spill = costs.FFT_SPILL_FACTOR if 2 * _SIDE_BY_SIDE * length > machine.l2 else 1
    return cycles * ((1 - alone) * spill + alone * costs.FFT_LONE_LINE_FACTOR)


def _move_cycles(problem: ConvProblem) -> float:
    """Per cell of a block: staging a group's inputs, and storing its outputs."""
    staging, storing = costs.FFT_STAGE_CYCLES, costs.FFT_STORE_CYCLES
    if problem.x_order.channels_inner and problem.in_channels > 1:
        staging *= costs.FFT_INTERLEAVED_FACTOR
    if problem.y_order.channels_inner and problem.out_channels > 1:
        storing *= costs.FFT_INTERLEAVED_FACTOR
    storing += costs.FFT_DOUBT_CYCLES if problem.dtype == "float64" else 0
    return problem.group_inputs * staging + problem.group_outputs * storing


def least_rates(problem: ConvProblem, machine: Machine) -> tuple[float, float]:
    """Lower bounds on the cycles for each cell of every block, and for each cell of one: the kernels'."""
    inputs, outputs = problem.group_inputs, problem.group_outputs
    transform = (3 - problem.kernel.count(1)) * costs.FFT_AXIS_CYCLES
    products = inputs * outputs * costs.FFT_PRODUCT_CYCLES * CELL_BYTES / machine.vector_bytes
    kernels = 0 if problem.prepared else inputs * problem.out_channels * (transform + costs.FFT_STAGE_CYCLES)
    return (inputs + outputs) * transform + products + _move_cycles(problem), kernels


def least_cycles(problem: ConvProblem, machine: Machine) -> float:
    """As if one block held just the outputs."""
    cells = problem.batch * problem.groups * prod(map(min, problem.output, problem.size))
    return costs.FFT_CALL_CYCLES + costs.FFT_ITEM_CYCLES + cells * least_rates(problem, machine)[0]


def settling_cycles(problem: ConvProblem, outputs: int, machine: Machine) -> float:
    """The most to spend on single outputs of an item: somewhat less than a direct solver would take."""
    vectors = outputs * problem.group_inputs * problem.taps * problem.itemsize // machine.vector_bytes
    return min(costs.FFT_ITEM_CYCLES + vectors // 4, _MOST_SETTLING_CYCLES)


def _evened(blocks: int, most: int) -> int:
    return even_block(blocks, most, 4 if 4 <= most < blocks else 1)


class Items(NamedTuple):
    """Along the groups, the images and each axis: the items, and the blocks in one."""

    parts: tuple[int, ...]
    blocks: tuple[int, ...]


class Blocking:
    """How a config cuts a problem. Nothing here depends on the threads, so neither do the bits."""

    def __init__(self, problem: ConvProblem, config: FftConfig, most: tuple[int, ...] = ()) -> None:
        """`most` is the item of the problem's size class. This one's is then no larger."""
        self.problem, self.lengths, self.strides = problem, config[:3], strides_of(problem)
        self.spans = [span.halo for span in reach_of(problem).spans]
        self.steps = steps_of(problem, self.lengths)
        self.cells: int = prod(self.lengths)
        *self.complex_axes, self.real_axis = (i - 3 for i in range(3) if self.lengths[i] > 1)
        self.spectrum_shape = list(self.lengths)
        self.spectrum_shape[self.real_axis] = self.lengths[self.real_axis] // 2 + 1
        self.spectrum_bytes = 2 * prod(self.spectrum_shape) * CELL_BYTES
        self.pairs = problem.group_inputs * problem.group_outputs
        self.channels = problem.group_inputs + problem.group_outputs
        self.is_gradient = problem.kind == "weights"
        #: The groups, the images, and the blocks along each axis: of the problem, and of an item.
        self.extent: list[int] = [problem.groups, problem.batch, *map(ceil_div, problem.output, self.steps)]
        self.item = list(map(_evened, self.extent, most)) or self._item(config.item_kb << 10)
        self.parts = list(map(ceil_div, self.extent, self.item))
        self.items: int = prod(self.parts)
        #: The kernels that are transformed at a time.
        fitting = max(1, (256 << 10) // self.spectrum_bytes)
        self.filters = min(problem.groups * self.pairs, round_up(fitting, 4))
        self.runs = self._runs() if problem.kind == "weights" else (1, 1)
        #: That can run at once.
        self.tasks = self.parts[0] * min(MOST_PARTIALS, self.runs[1]) if self.is_gradient else self.items
        self.scratch_bytes = self._scratch_bytes()

    def _item(self, budget: int) -> list[int]:
        problem, item = self.problem, [1] * 5
        room = min(256, max(1, budget // (self.channels * self.spectrum_bytes)))
        shares_lines = problem.x_order.channels_inner and self.pairs < 16
        for axis in (0, 4, 3, 2, 1) if shares_lines else (4, 3, 2, 1, 0):
            item[axis] = _evened(self.extent[axis], room)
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
        return (self.item[0] if self.is_gradient else self.problem.groups) * self.pairs * self.spectrum_bytes

    def _scratch_bytes(self) -> int:
        """An item's buffers, SciPy's lines, and what delivering a result needs."""
        problem = self.problem
        untransformed = prod(s for s, n in zip(self.strides, self.lengths, strict=True) if n == 1)
        staged = problem.group_inputs * untransformed
        arrays = staged + problem.group_inputs + 3 * problem.group_outputs
        buffers = arrays * prod(self.item) * self.spectrum_bytes
        # A block that wraps around is staged with all of its padding.
        staged_cells = prod((self.steps[i] - 1) * self.strides[i] + self.spans[i] for i in range(3))
        buffers += max(0, staged_cells - self.cells) * staged * prod(self.item) * CELL_BYTES
        if problem.kind == "weights":
            buffers += self.weights_bytes() + 2 * self.filters * self.spectrum_bytes
        return round_up(buffers + 3 * _SIDE_BY_SIDE * max(self.lengths) + (128 << 10), CACHE_LINE)

    def _runs(self) -> tuple[int, int]:
        """The weight gradient's items in one run, and the runs of each part of the groups."""
        items = self.items // self.parts[0]
        # A run ends with transforming every pair back, which should be a small part of its work.
        worthwhile = ceil_div(6 * self.pairs, prod(self.item[1:]) * self.channels)
        least = 1 + (self.parts[0] == 1)
        wanted = min(ceil_div(MOST_PARTIALS, self.parts[0]), max(least, items // worthwhile))
        cells = prod(self.item) * self.channels * self.cells
        run = min(MOST_RUN, ceil_div(items, wanted), max(worthwhile, _RUN_CELLS // cells))
        return run, ceil_div(items, run)

    def _transform_cycles(self, arrays: int, machine: Machine) -> float:
        """Per cell, where `arrays` blocks are transformed together."""
        cells = arrays * self.cells
        return sum([_axis_cycles(n, cells // n, machine) for n in self.lengths if n > 1])

    def cycles(self, machine: Machine) -> float:
        problem, together = self.problem, prod(self.item)
        inputs, outputs = problem.group_inputs, problem.group_outputs
        transforms = sum([n * self._transform_cycles(n * together, machine) for n in (inputs, outputs)])
        moves = _move_cycles(problem)
        products = self.pairs * costs.FFT_PRODUCT_CYCLES * self.spectrum_bytes / machine.vector_bytes
        total = prod(self.extent) * (self.cells * (transforms + moves) + products)
        weights = self.item[0] * self.pairs * self.spectrum_bytes
        rate = costs.FFT_L2_BYTES_PER_CYCLE if 2 * weights < machine.l2 else costs.FFT_FAR_BYTES_PER_CYCLE
        total += self.items * (costs.FFT_ITEM_CYCLES + weights / rate)
        total *= 1.0 if self.scratch_bytes < 6 * machine.l2 else costs.FFT_LARGE_ITEM_FACTOR
        filters = problem.groups * self.pairs
        once = filters * self.cells * (self._transform_cycles(self.filters, machine) + costs.FFT_STAGE_CYCLES)
        once += costs.FFT_FILTERS_CYCLES * ceil_div(filters, self.filters)
        times = self.runs[1] if problem.kind == "weights" else not problem.prepared
        return costs.FFT_CALL_CYCLES + total + once * times

    def cost(self, machine: Machine) -> float:
        """With what idle threads would cost. Blocks must suit any thread count, so a few are assumed."""
        idle = 0.4 + 0.3 / thread_balance(self.tasks, 2) + 0.3 / sqrt(thread_balance(self.tasks, 4))
        return self.cycles(machine) * idle

    def schedule(self, machine: Machine) -> Schedule[Items]:
        tasks, shared, problem = self.tasks, 0, self.problem
        if problem.kind == "weights":
            sums = problem.weight_count + problem.out_channels * (1 + problem.group_inputs)
            shared = 8 * (tasks // self.parts[0] + 3) * sums
        scratch = self.scratch_bytes
        workers = max(1, min(machine.threads, tasks, (machine.workspace_limit - shared) // scratch))
        items = Items(tuple(self.parts), tuple(self.item))
        return Schedule(items, workers, scratch, shared, thread_balance(tasks, workers), tasks)


blocking_of = lru_cache(maxsize=16)(Blocking)
