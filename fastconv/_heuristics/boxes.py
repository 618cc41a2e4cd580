"""Cuts a result into boxes that fit the cache and keep the threads busy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from math import gcd, prod
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, ConvProblem
from fastconv._heuristics.staging import Window
from fastconv._heuristics.threads import CACHE_LINE, TEAM_CYCLES, ceil_div, useful_threads

#: A count for each of the five axes.
Box = Sequence[int]

#: Finding a box and setting a kernel up for it.
BOX_CYCLES = 500
#: No box may take longer, so that Ctrl-C is seen in time.
LONGEST_BOX_CYCLES = 200_000_000


class Layout(NamedTuple):
    """Where a box's buffers lie in scratch."""

    window: Window
    offsets: tuple[int, ...]
    scratch_bytes: int


def lay_out(window: Window, *sizes: int) -> Layout:
    """Buffers of these sizes in bytes, each on cache lines of its own."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(end)
        end += -(-size // CACHE_LINE) * CACHE_LINE
    return Layout(window, tuple(offsets), end)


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

    def __init__(self, problem: ConvProblem, machine: Machine) -> None:
        self.problem, self.machine = problem, machine
        self.itemsize = problem.itemsize
        self.lanes = machine.vector_bytes // self.itemsize

    @abstractmethod
    def layout(self, box: Box) -> Layout:
        """Scratch for any box up to this size."""

    @abstractmethod
    def footprint(self, box: Box) -> int:
        """The bytes that should stay in cache while a box is computed."""

    @abstractmethod
    def cycles(self, box: Box) -> float:
        """Estimated time of one box."""

    def floor(self) -> Box:
        """Below this size, cutting costs more in halos and idle lanes than the cache gives back."""
        halo = [(self.problem.span(i) - 1) // self.problem.stride[i] for i in range(3)]
        return (1, self.extent[CHANNEL], max(1, halo[0]), max(1, 2 * halo[1]), max(32, 4 * halo[2]))

    def box_of(self, parts: Box) -> list[int]:
        """The largest box when each axis is cut into `parts`."""
        return [
            extent if count == 1 else min(extent, ceil_div(ceil_div(extent, unit), count) * unit)
            for extent, unit, count in zip(self.extent, self.unit, parts, strict=True)
        ]


class Cut(NamedTuple):
    parts: tuple[int, ...]
    box: tuple[int, ...]
    box_cycles: float
    workers: int = 1
    balance: float = 1.0

    @property
    def cycles(self) -> float:
        """Time on one thread. Boxes may differ in size, so this errs high."""
        return prod(self.parts) * self.box_cycles


def _shrink(tiling: Tiling, box: list[int], floor: Box, measure: Callable[[Box], float], most: float) -> None:
    """Cut axis after axis until `measure` is at most `most`. It is about linear in each count."""
    size = measure(box)
    for axis in tiling.order:
        if size <= most:
            return
        unit, count = tiling.unit[axis], box[axis]
        least = ceil_div(floor[axis], unit) * unit
        if count <= least:
            continue
        box[axis] = least
        smallest = measure(box)
        if smallest < most:
            box[axis] += int((most - smallest) * (count - least) // (size - smallest)) // unit * unit
            return
        size = smallest


def fit_cache(tiling: Tiling) -> Cut:
    """The cut for one thread."""
    machine, box = tiling.machine, list(tiling.extent)
    _shrink(tiling, box, tiling.floor(), tiling.footprint, tiling.budget)

    def scratch(box: Box) -> int:
        return tiling.layout(box).scratch_bytes

    most = min(max(4 * tiling.budget, machine.l2), machine.workspace_limit // machine.threads)
    _shrink(tiling, box, tiling.unit, scratch, most)
    if most < machine.l2:  # a tight limit must hold although padding makes scratch grow in steps
        while scratch(box) > most and (axis := _first_divisible(tiling, box)) is not None:
            box[axis] = max(tiling.unit[axis], box[axis] * 3 // 4 // tiling.unit[axis] * tiling.unit[axis])
    parts = [ceil_div(extent, count) for extent, count in zip(tiling.extent, box, strict=True)]
    box = tiling.box_of(parts)
    cycles = tiling.cycles(box)
    if cycles > LONGEST_BOX_CYCLES:
        _shrink(tiling, box, tiling.unit, tiling.cycles, LONGEST_BOX_CYCLES)
        parts = [ceil_div(extent, count) for extent, count in zip(tiling.extent, box, strict=True)]
        box = tiling.box_of(parts)
        cycles = tiling.cycles(box)
    return Cut(tuple(parts), tuple(box), cycles + BOX_CYCLES)


def _first_divisible(tiling: Tiling, box: Box) -> int | None:
    return next((axis for axis in tiling.order if box[axis] > tiling.unit[axis]), None)


def work_share(tiling: Tiling, cut: Cut) -> float:
    """The mean box over the largest."""
    return prod(tiling.extent) / (prod(cut.parts) * prod(cut.box))


def _makespan(tiling: Tiling, cut: Cut, threads: int) -> float:
    """When the last thread is done. With many rounds, smaller boxes make up for the larger."""
    rounds = ceil_div(prod(cut.parts), threads)
    return cut.box_cycles * (1 + (rounds - 1) * work_share(tiling, cut))


def _finer(tiling: Tiling, cut: Cut, threads: int) -> Iterator[Cut]:
    """Cuts with more parts along one axis, so that the tasks come nearer to a multiple of the threads."""
    for axis, count in enumerate(cut.parts):
        units = ceil_div(tiling.extent[axis], tiling.unit[axis])
        if units == count:
            continue
        missing = threads // gcd(prod(cut.parts) // count, threads)
        counts = {min(units, (count // missing + 1) * missing), min(units, 2 * count)}
        for more in counts if threads > 2 else (min(counts),):
            parts = (*cut.parts[:axis], more, *cut.parts[axis + 1 :])
            box = tiling.box_of(parts)
            yield Cut(parts, tuple(box), tiling.cycles(box) + BOX_CYCLES)


def deal(tiling: Tiling, repeats: int = 1, start: Cut | None = None) -> Cut:
    """The cut for the machine's threads, no coarser than `start`. Each task computes `repeats` boxes."""
    cut = whole = start or fit_cache(tiling)
    work = cut.cycles * work_share(tiling, cut)
    threads = useful_threads(work * repeats, tiling.machine)
    time = _makespan(tiling, cut, threads)
    while threads > 1 and time * threads > 1.04 * cut.cycles * work_share(tiling, cut):
        finer = [(_makespan(tiling, other, threads), other) for other in _finer(tiling, cut, threads)]
        if not finer or min(finer)[0] > 0.99 * time:
            break
        time, cut = min(finer)
    workers = min(threads, prod(cut.parts))
    if workers > 1 and time * repeats + TEAM_CYCLES > work * repeats:
        return whole
    balance = cut.cycles * work_share(tiling, cut) / (time * workers)
    return cut._replace(workers=workers, balance=min(1.0, balance))
