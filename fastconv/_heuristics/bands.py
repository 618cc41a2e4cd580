"""Which neighbouring layers of a chain run band by band, and in what bands. None of it changes a sum."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import ceil, gcd, prod
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, WIDTH, ConvProblem
from fastconv._core.sizes import lesser
from fastconv._heuristics import costs
from fastconv._heuristics.boxes import Tiling, fit_cache, partition, work_share
from fastconv._heuristics.staging import odd_lines, stream_cycles
from fastconv._heuristics.threads import CACHE_LINE, LONGEST_TASK_CYCLES, ceil_div, even_block, round_up

#: Longer runs gain little more, and take longer to plan.
MOST_LAYERS = 8
#: Fusing must promise to take at most this share of the time in turn, since both are estimates.
CLEAR_WIN = 0.95
#: Two arrays of this size outgrow the memory that a thread keeps, so each call pays to map their pages.
MAPPED_BYTES = 32 << 20


class Bands(NamedTuple):
    """How a run of layers is cut. Rows are those of the last layer's result."""

    images: int  #: in a band
    rows: int


class RowWindow(NamedTuple):
    """Where the rows of one intermediate lie; bands.pyx says what the fields mean."""

    offset: int = 0
    capacity: int = 0
    lines: int = 0
    line_step: int = 0
    steps: tuple[int, ...] = (0, 0, 0, 0, 0)


def _result_bytes(problem: ConvProblem) -> int:
    return problem.batch * problem.out_channels * prod(problem.output) * problem.itemsize


class BandLayer:
    """What is known of one layer by itself."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.problem = tiling, tiling.problem
        self.box = fit_cache(tiling).box
        cut = partition(tiling)
        self.workers = cut.workers
        busy = cut.cycles * work_share(tiling, cut) / (cut.workers * cut.balance)
        self.cycles = busy + costs.BAND_STEP_CYCLES + costs.TEAM_CYCLES * (cut.workers > 1)


class BandRun:
    """Neighbouring layers, and what running them band by band needs and costs.

    Scratch starts with `progress_bytes` of the kernel's own. The windows follow, and then the layers' own.
    """

    def __init__(self, members: Sequence[BandLayer], machine: Machine, progress_bytes: int) -> None:
        self.members, self.machine, self.progress_bytes = members, machine, progress_bytes
        self.problems = problems = [member.problem for member in members]
        busy = [i for i in range(3) if any(p.size[i] * p.output[i] > 1 for p in problems)]
        #: Rows count along the outermost spatial axis.
        self.axis = DEPTH + busy[0] if busy else WIDTH
        last = members[-1].tiling
        self.batch, self.height, self.unit = last.extent[BATCH], last.extent[self.axis], last.unit[self.axis]
        self.weight_bytes = sum(p.weight_count * p.itemsize for p in problems)

    def reach(self, rows: int, actual: Sequence[ConvProblem] = ()) -> list[int]:
        """The most rows of each layer that `rows` of the last depend on, in whole units.

        The `actual` problems, whose sizes may be symbolic, take the place of the planned ones.
        """
        problems, along, least = actual or self.problems, self.axis - DEPTH, lesser if actual else min
        counts = [least(rows, problems[-1].output[along])]
        for i in reversed(range(len(problems) - 1)):
            span, unit = problems[i + 1].span(along, counts[0]), self.members[i].tiling.unit[self.axis]
            counts.insert(0, least(round_up(span + unit - 1, unit), problems[i].output[along]))
        return counts

    def band_box(self, member: BandLayer, images: int, rows: int) -> list[int]:
        """The largest box of a layer's band, cut as the layer would cut it to fit the cache."""
        box = list(member.box)
        box[BATCH], box[self.axis] = min(images, box[BATCH]), min(rows, box[self.axis])
        return box

    def boxes(self, bands: Bands) -> list[list[int]]:
        reach = self.reach(bands.rows)
        return [self.band_box(m, bands.images, rows) for m, rows in zip(self.members, reach, strict=True)]

    def windows(self, bands: Bands, actual: Sequence[ConvProblem] = ()) -> tuple[list[RowWindow], int]:
        """Of each intermediate; and the bytes of them all."""
        windows, end = [], self.progress_bytes
        pairs = pairwise(actual or self.problems)
        for (problem, reader), rows in zip(pairs, self.reach(bands.rows, actual), strict=False):
            sizes = [bands.images, problem.out_channels, *problem.output]
            sizes[self.axis] = rows
            inner = problem.y_order.channels_inner
            steps, step = [0] * 5, problem.itemsize
            for axis in (CHANNEL, 4, 3, 2, BATCH) if inner else (4, 3, 2, CHANNEL, BATCH):
                if axis == CHANNEL and not inner:
                    step = odd_lines(step, 1)
                steps[axis], step = step, step * sizes[axis]
            lines = (bands.images, steps[BATCH]) if inner else (bands.images * sizes[CHANNEL], steps[CHANNEL])
            windows.append(RowWindow(end, rows, *lines, tuple(steps)))
            # Staging by stride phase may copy a few rows that no output reads.
            along = self.axis - DEPTH
            slack = reader.span(along) * steps[self.axis] if reader.stride[along] > 1 else 0
            end += round_up(step + slack, CACHE_LINE)
        return windows, end

    def scratch_bytes(self, bands: Bands) -> int:
        layouts = (m.tiling.layout(box) for m, box in zip(self.members, self.boxes(bands), strict=True))
        return self.windows(bands)[1] + max(layout.scratch_bytes for layout in layouts)

    def resident(self, images: int, rows: int) -> float:
        """The bytes of the intermediates that a band keeps in cache, and of those that stream past."""
        first, total = self.problems[0], 0.0
        reach = self.reach(rows)
        for problem, count in zip(self.problems, reach, strict=True):
            total += _result_bytes(problem) * count / problem.output[self.axis - DEPTH]
        total += _result_bytes(first.adjoint()) * reach[0] / first.output[self.axis - DEPTH]
        return total * images / self.batch

    def tasks(self, bands: Bands) -> int:
        return ceil_div(self.batch, bands.images) * ceil_div(self.height, bands.rows)

    def band_cycles(self, bands: Bands) -> float:
        """On average. A thread computes a halo where it starts in the middle of an image."""
        count, tasks = ceil_div(self.height, bands.rows), self.tasks(bands)
        own = ceil_div(tasks, self.machine.threads)
        unbroken = count if own % count == 0 else own
        reach = self.reach(ceil_div(self.height * min(unbroken, count), count))
        near = self.resident(bands.images, bands.rows)
        total = _far_cycles(self.weight_bytes, near + self.weight_bytes, self.machine)
        for member, reached in zip(self.members, reach, strict=True):
            tiling, rows = member.tiling, reached / min(unbroken, count)
            box = self.band_box(member, bands.images, round_up(ceil(rows), tiling.unit[self.axis]))
            share = bands.images / self.batch * rows / tiling.extent[self.axis]
            total += share * prod(tiling.extent) / prod(box) * (tiling.cycles(box) + costs.BOX_CYCLES)
            if member is not self.members[-1]:
                total += 2 * _far_cycles(share * _result_bytes(member.problem), near, self.machine)
        return total

    def cycles(self, bands: Bands) -> float:
        workers = min(self.machine.threads, self.tasks(bands))
        rounds = ceil_div(self.tasks(bands), workers)
        # By itself such a layer gives each thread its own channels. In bands each thread fetches them all.
        outer = [member.problem for member in self.members if member.tiling.channels_outer]
        shared = sum(problem.weight_count * problem.itemsize for problem in outer)
        fetching = stream_cycles(shared * (1 - 1 / workers), self.machine.l2, self.machine)
        total = rounds * self.band_cycles(bands) + fetching
        return total + costs.BAND_STEP_CYCLES + costs.TEAM_CYCLES * (workers > 1)

    def cycles_in_turn(self) -> float:
        total = sum(member.cycles for member in self.members)
        for member, reader in pairwise(self.members):
            size = _result_bytes(member.problem)
            resident = (size + _result_bytes(member.problem.adjoint())) / member.workers
            total += 2 * _far_cycles(size / member.workers, resident, self.machine)
            total += (size >= MAPPED_BYTES) * size * costs.MAPPING_BYTE_CYCLES / member.workers
            by_channels = member.tiling.channels_outer or reader.tiling.channels_outer
            if by_channels and resident <= costs.BAND_L2_FACTOR * self.machine.l2:
                # Threads that keep to their own channels read most of what they need from other cores.
                total += size / member.workers * (1 - 1 / member.workers) * costs.CROSSING_BYTE_CYCLES
        return total

    def candidates(self) -> Iterator[Bands]:
        """The largest bands that fit a share of L2; and those that also load the threads evenly."""
        threads, l2, height, unit = self.machine.threads, self.machine.l2, self.height, self.unit
        one, whole = self.resident(1, unit), self.resident(1, height)
        work = sum(member.cycles * member.workers for member in self.members) / self.batch
        for budget in (l2 // 2, l2 * 7 // 8):
            rows = unit + max(0, budget - one) * (height - unit) / max(1, whole - one)
            rows = min(height if whole <= budget else rows, height * LONGEST_TASK_CYCLES / work)
            most = round_up(height, unit) if rows >= height else int(rows)
            count = ceil_div(height, even_block(height, most, unit))
            if count == 1:
                images = int(min(budget / whole, LONGEST_TASK_CYCLES / work))
                yield Bands(even_block(ceil_div(self.batch, threads), max(1, images)), height)
            for multiple in (1, ceil_div(threads, self.batch), threads // gcd(self.batch, threads)):
                yield Bands(1, round_up(ceil_div(height, round_up(count, multiple)), unit))

    def best(self) -> tuple[float, Bands] | None:
        """The cycles that fusing saves, and its bands; None if it does not clearly pay."""
        # Windows of long rows outgrow the cache, but can be far smaller than the arrays they replace.
        replaced = max(map(_result_bytes, self.problems[:-1])) // self.machine.threads
        most = min(max(8 * self.machine.l2, replaced), self.machine.workspace_limit // self.machine.threads)
        fitting = [(self.cycles(b), b) for b in set(self.candidates()) if self.scratch_bytes(b) <= most]
        if fitting and min(fitting)[0] < CLEAR_WIN * (in_turn := self.cycles_in_turn()):
            # Where the estimates nearly tie, the longer run wins if it saves a large array.
            is_large = replaced * self.machine.threads >= MAPPED_BYTES
            return in_turn - min(fitting)[0] * (CLEAR_WIN if is_large else 1), min(fitting)[1]
        return None


def _far_cycles(size: float, resident: float, machine: Machine) -> float:
    """What moving `size` bytes of a working set takes beyond what it would if that fitted L2."""
    missing = min(1.0, max(0.0, resident / machine.l2 - costs.BAND_L2_FACTOR))
    return missing * (stream_cycles(size, resident, machine) - stream_cycles(size, 0, machine))


class Group(NamedTuple):
    """The layers from `first` up to `end`."""

    first: int
    end: int
    bands: Bands


def fused_groups(members: Sequence[BandLayer], machine: Machine, progress_bytes: int) -> tuple[Group, ...]:
    """The runs to fuse that together save most. Any neighbours among `members` can be fused."""
    best: list[tuple[float, tuple[Group, ...]]] = [(0.0, ())]
    for end in range(1, len(members) + 1):
        options = [best[-1]]
        for first in range(max(0, end - MOST_LAYERS), end - 1):
            if found := BandRun(members[first:end], machine, progress_bytes).best():
                options.append((best[first][0] + found[0], (*best[first][1], Group(first, end, found[1]))))
        best.append(max(options))
    return best[-1][1]
