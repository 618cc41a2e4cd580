"""Cuts a result into boxes that fit the cache and keep the threads busy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from itertools import accumulate
from math import prod
from operator import le
from typing import NamedTuple, Self

from fastconv._core.machine import Machine, with_threads
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, ConvProblem
from fastconv._core.sizes import LIMIT
from fastconv._heuristics import costs
from fastconv._heuristics.partition import PartitionSearch, Parts
from fastconv._heuristics.staging import Window, reach_of
from fastconv._heuristics.threads import CACHE_LINE, LONGEST_TASK_CYCLES, Schedule, ceil_div, useful_threads

#: A count for each of the five axes.
Box = Sequence[int]


class ScratchLayout(NamedTuple):
    """Where a box's buffers lie in scratch."""

    window: Window
    offsets: tuple[int, ...]
    scratch_bytes: int


def lay_out(window: Window, *sizes: int) -> ScratchLayout:
    """Buffers of these sizes in bytes, each on cache lines of its own."""
    *offsets, end = accumulate((size + -size % CACHE_LINE for size in sizes), initial=0)
    return ScratchLayout(window, tuple(offsets), end)


def pixels_of(box: Box) -> int:
    return box[BATCH] * box[DEPTH] * box[HEIGHT] * box[WIDTH]


class Tiling(ABC):
    """What boxes of one problem need and cost, under one config. The choice of box never changes a sum."""

    #: The result's size. Channels count in the kernel's own units.
    extent: tuple[int, ...]
    #: Boxes are multiples of this.
    unit: tuple[int, ...] = (1, 1, 1, 1, 1)
    #: The order in which axes are cut to fit the cache.
    order: tuple[int, ...] = (BATCH, DEPTH, HEIGHT, WIDTH, CHANNEL)
    #: Whether a thread should keep to its own channels, or else to its own pixels.
    channels_outer = False
    #: The cache that a box should fit.
    budget: int
    #: The longest task over the mean, of those whose boxes have one size.
    skew = 1.0
    #: Whether a team's box may be longer along some axis than that of one thread.
    may_grow = True

    def __init__(self, problem: ConvProblem, machine: Machine) -> None:
        self.problem, self.machine = problem, machine
        self.itemsize = problem.itemsize
        self.lanes = machine.vector_bytes // self.itemsize
        #: Along each spatial axis, x has no more cells.
        self.bounds: Sequence[int] = problem.size

    def unbound(self, axes: Container[int]) -> Self:
        """Let its layouts serve any size along these axes."""
        self.bounds = [LIMIT if DEPTH + i in axes else size for i, size in enumerate(self.bounds)]
        return self

    @abstractmethod
    def layout(self, box: Box) -> ScratchLayout:
        """Scratch for any box up to this size."""

    def scratch_bytes(self, box: Box) -> int:
        return self.layout(box).scratch_bytes

    @abstractmethod
    def footprint(self, box: Box) -> int:
        """The bytes that should stay in cache while a box is computed."""

    @abstractmethod
    def cycles(self, box: Box) -> float:
        """Estimated time of one box."""

    def cells_read(self, problem: ConvProblem) -> Sequence[int]:
        """Of each axis of x, in a problem of this one's size class. Beyond them there is padding."""
        return problem.size

    def most_scratch(self) -> int:
        """The bytes beyond which a box is cut although it is below its floor."""
        return max(4 * self.budget, self.machine.l2)

    def floor(self) -> Box:
        """Below this size, cutting costs more in halos and idle lanes than the cache gives back."""
        depth, height, width = reach_of(self.problem).halo
        return (1, self.extent[CHANNEL], depth or 1, 2 * height or 1, max(32, 4 * width))

    def box_of(self, parts: Box) -> list[int]:
        """The largest box when each axis is cut into `parts`."""
        box = list(self.extent)
        for axis, count in enumerate(parts):
            if count > 1:
                unit = self.unit[axis]
                box[axis] = min(box[axis], -(-box[axis] // (unit * count)) * unit)
        return box

    def cut(self, parts: tuple[int, ...]) -> "Partition":
        box = self.box_of(parts)
        return Partition(parts, tuple(box), self.cycles(box) + costs.BOX_CYCLES)

    def most_parts(self) -> tuple[int, ...]:
        """The units along each axis."""
        return tuple(map(ceil_div, self.extent, self.unit))


class Boxes(NamedTuple):
    """How y is cut: the parts of each axis, and the largest box. Channels count in the kernel's units."""

    parts: tuple[int, ...]
    box: tuple[int, ...]


class Partition(NamedTuple):
    parts: tuple[int, ...]
    box: tuple[int, ...]
    box_cycles: float
    workers: int = 1
    balance: float = 1.0

    @property
    def cycles(self) -> float:
        """Time on one thread. Boxes may differ in size, so this errs high."""
        return prod(self.parts) * self.box_cycles


def _shrink(
    tiling: Tiling, box: list[int], floor: Box, measure: Callable[[Box], float], size: float, most: float
) -> None:
    """Cut axis after axis until `measure`, which is `size`, is at most `most`. It is about linear in each."""
    for axis in tiling.order:
        unit, count = tiling.unit[axis], box[axis]
        least = -(-floor[axis] // unit) * unit
        if count > least:
            box[axis] = least
            smallest = measure(box)
            if smallest <= most:
                box[axis] += int((most - smallest) * (count - least) // (size - smallest)) // unit * unit
                return
            size = smallest


def _most_scratch(tiling: Tiling) -> int:
    machine = tiling.machine
    return min(tiling.most_scratch(), machine.workspace_limit // machine.threads)


def fit_cache(tiling: Tiling) -> Partition:
    """The cut for one thread."""
    box, most = list(tiling.extent), _most_scratch(tiling)
    if (size := tiling.footprint(box)) > tiling.budget:
        _shrink(tiling, box, tiling.floor(), tiling.footprint, size, tiling.budget)
    if (size := tiling.scratch_bytes(box)) > most:
        _shrink(tiling, box, tiling.unit, tiling.scratch_bytes, size, most)
    if most < tiling.machine.l2:  # a tight limit must hold although padding makes scratch grow in steps
        for axis in tiling.order:
            while box[axis] > (unit := tiling.unit[axis]) and tiling.scratch_bytes(box) > most:
                box[axis] = max(unit, box[axis] * 3 // 4 // unit * unit)
    cut = tiling.cut(tuple(map(ceil_div, tiling.extent, box)))
    if (cycles := cut.box_cycles - costs.BOX_CYCLES) > LONGEST_TASK_CYCLES:
        box = list(cut.box)
        _shrink(tiling, box, tiling.unit, tiling.cycles, cycles, LONGEST_TASK_CYCLES)
        cut = tiling.cut(tuple(map(ceil_div, tiling.extent, box)))
    return cut


def cycles_alone(tiling: Tiling) -> float:
    """Of the whole result, on one thread."""
    cut = fit_cache(tiling)
    return cut.cycles * work_share(tiling, cut)


def schedule_of(tiling: Tiling, cut: Partition, scratch_bytes: int | None = None) -> Schedule[Boxes]:
    scratch = tiling.scratch_bytes(cut.box) if scratch_bytes is None else scratch_bytes
    boxes, most_tasks = Boxes(cut.parts, cut.box), prod(tiling.most_parts())
    return Schedule(boxes, cut.workers, scratch, 0, cut.balance, most_tasks)


def work_share(tiling: Tiling, cut: Partition) -> float:
    """The mean box over the largest."""
    return prod(tiling.extent) / (prod(cut.parts) * prod(cut.box))


def _makespan(tiling: Tiling, cut: Partition, threads: int) -> float:
    """When the last thread is done. With many rounds, smaller boxes make up for the larger."""
    return cut.box_cycles * (1 + (prod(cut.parts) - 1) // threads * work_share(tiling, cut))


def _for_few(tiling: Tiling, cut: Partition, threads: int) -> tuple[float, Partition]:
    """One or two threads. Add parts along one axis after another, for an even count, while that pays."""
    time = _makespan(tiling, cut, threads)
    while threads == 2 and 2 * time > 1.04 * cut.cycles * work_share(tiling, cut):
        finer = []
        for axis, (count, units) in enumerate(zip(cut.parts, tiling.most_parts(), strict=True)):
            if count != units:
                step = 1 + prod(cut.parts) // count % 2
                more = min(units, (count // step + 1) * step)
                other = tiling.cut((*cut.parts[:axis], more, *cut.parts[axis + 1 :]))
                finer.append((_makespan(tiling, other, 2), other))
        if not finer or (best := min(finer))[0] > 0.99 * time:
            break
        time, cut = best
    workers = min(threads, prod(cut.parts))
    balance = min(1.0, cut.cycles * work_share(tiling, cut) / (time * workers))
    return time, Partition(cut.parts, cut.box, cut.box_cycles, workers, balance)


def _for_team(tiling: Tiling, start: Partition, threads: int) -> tuple[float, Partition]:
    def cycles(parts: Parts) -> float:
        return tiling.cut(parts).box_cycles * (costs.CUT_ROWS_FACTOR if parts[WIDTH] > 1 else 1)

    def fits(parts: Parts) -> bool:
        """A box may outgrow the first along one axis, if it shrinks enough along others."""
        box = tiling.box_of(parts)
        return all(map(le, box, start.box)) or (
            tiling.may_grow
            and tiling.footprint(box) <= max(tiling.budget, tiling.footprint(start.box))
            and tiling.scratch_bytes(box) <= max(_most_scratch(tiling), tiling.scratch_bytes(start.box))
            and cycles(parts) <= LONGEST_TASK_CYCLES
        )

    found = PartitionSearch(tiling.most_parts(), threads, tiling.skew, cycles, fits).quickest(start.parts)
    workers = min(threads, prod(found.parts))
    box, balance = tuple(tiling.box_of(found.parts)), found.balance * threads / workers
    return found.time, Partition(found.parts, box, found.box_cycles, workers, balance)


def partition(
    tiling: Tiling, repeats: int = 1, start: Partition | None = None, threads: int = 0
) -> Partition:
    """The cut for `threads`, or the machine's, from the `start` for one. A task computes `repeats` boxes."""
    whole = start or fit_cache(tiling)
    work = whole.cycles * work_share(tiling, whole)
    machine = with_threads(tiling.machine, threads) if threads else tiling.machine
    threads = useful_threads(work * repeats, machine)
    time, cut = (_for_few if threads <= 2 else _for_team)(tiling, whole, threads)
    return whole if cut.workers > 1 and time * repeats + costs.TEAM_CYCLES > work * repeats else cut
