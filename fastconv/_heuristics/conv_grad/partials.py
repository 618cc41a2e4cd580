"""Blocks that all weight gradients share: bands of pixels, partial sums, and shares of dw."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from math import isqrt, prod
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._core.sizes import lesser
from fastconv._heuristics import costs
from fastconv._heuristics.boxes import Box, Partition, Tiling
from fastconv._heuristics.partition import ENOUGH_ROUNDS
from fastconv._heuristics.staging import Runs, Window, reach_of, window_of
from fastconv._heuristics.threads import CACHE_LINE, ceil_div, even_block, round_up

MOST_PARTIALS = 16
#: A kernel adds to a partial about once for this many pixels, at most.
PASS_PIXELS = 64
#: The additions to a partial beyond which its bands are summed in runs.
MOST_ADDITIONS = 512


class Band(NamedTuple):
    """The pixels of dy that are staged at a time."""

    images: int
    planes: int
    rows: int
    width: int


def whole_band(problem: ConvProblem) -> Band:
    return Band(problem.batch, *problem.output)


def band_count(problem: ConvProblem, band: Band) -> int:
    return prod(map(ceil_div, (problem.batch, *problem.output), band))


def partials_for(problem: ConvProblem, pixel_cycles: float, machine: Machine, growth: float = 1) -> int:
    """As many partials as cost next to nothing, when a pixel adds `pixel_cycles` to each sum.

    Each has `growth` times as many sums as there are weights.
    """
    work = problem.batch * prod(problem.output) * pixel_cycles
    size = (problem.weight_count * growth + 1024) * problem.itemsize
    room = min(machine.workspace_limit / 3, 64 << 20)
    most = min(MOST_PARTIALS, work * 0.02 / costs.PARTIAL_CYCLES, room / size)
    return 1 << max(1, int(min(most, problem.flops / 200_000))).bit_length() - 1


def fit_band(
    problem: ConvProblem,
    partials: int,
    size: Callable[[Band], int],
    budget: int,
    unit: Sequence[int] = (1,) * 4,
    most_pixels: int = 1 << 62,
) -> Band:
    """The largest band of `size` at most `budget` that leaves one for each partial.

    It drops images first, then planes, then rows; only then are rows cut into chunks.
    """
    band = [problem.batch, *problem.output]
    most_pixels, full = min(most_pixels, ceil_div(prod(band), partials)), size(Band(*band))
    halo = reach_of(problem).halo[1]
    for axis, least in ((0, 1), (1, 1), (2, halo), (3, 32), (2, 1), (3, 1)):
        count, pixels, least = band[axis], prod(band), max(least, unit[axis])
        if full <= budget and pixels <= most_pixels:
            break
        if count > least:
            most, smallest = most_pixels * count // pixels, None
            if full > budget:
                band[axis] = least
                smallest = size(Band(*band))
                most = min(most, least + (budget - smallest) * (count - least) // max(1, full - smallest))
            band[axis] = min(count, even_block(count, max(least, most), unit[axis]))
            full = smallest if smallest is not None and band[axis] == least else size(Band(*band))
    return Band(*band)


def planar_window(problem: ConvProblem, runs: Sequence[Runs], band: Band, channel_step: int) -> Window:
    """Staged with `channel_step` elements to a channel."""
    row = runs[2].cells(band.width)
    plane = row * runs[1].cells(band.rows)
    image = plane * runs[0].cells(band.planes)
    return window_of(problem, runs, (image, channel_step, plane, row, 1), image * band.images)


class ShareTiling(Tiling):
    """A box is (1 partial, groups, inputs, outputs, 1): one task. No sum depends on it."""

    may_grow = False
    #: The groups, inputs and outputs of a task on one thread.
    share: tuple[int, int, int]
    #: Ever smaller values for `unit`, which fill the register tile less well.
    thin_units: tuple[tuple[int, ...], ...] = ()
    #: Bands are best multiples of this.
    band_unit: Sequence[int] = (1, 1, 1, 1)

    def __init__(self, problem: ConvProblem, machine: Machine, band: Band, partials: int) -> None:
        super().__init__(problem, machine)
        self.band, self.pixels, self.bands = band, prod(band), band_count(problem, band)
        self.partials = min(partials, self.bands)
        self.mean_bands = problem.batch * prod(problem.output) / self.pixels / self.partials
        self.skew = round_up(self.bands, self.partials) / self.bands
        bands, additions = ceil_div(self.bands, self.partials), ceil_div(self.pixels, PASS_PIXELS)
        #: Bands that are summed from zero and then added to their partial; 0 if all make one run.
        self.run_bands = 0
        if bands > 1 and bands * additions > MOST_ADDITIONS:
            self.run_bands = max(1, MOST_ADDITIONS // 2 // additions, isqrt(bands // additions))
        self.inputs, self.outputs, self.taps = problem.group_inputs, problem.group_outputs, problem.taps
        self.extent = (self.partials, problem.groups, self.inputs, self.outputs, 1)

    @abstractmethod
    def elements(self, box: Box) -> int:
        """The size of a task's sums."""

    @abstractmethod
    def band_cycles(self, box: Box) -> float: ...

    def sums_bytes(self, box: Box) -> int:
        return round_up(self.elements(box) * self.itemsize, CACHE_LINE)

    def band_of(self, problem: ConvProblem) -> list[int]:
        """For a problem of this one's size class: no larger, and with no more bands along any axis."""
        axes = zip(whole_band(problem), whole_band(self.problem), self.band, self.band_unit, strict=True)
        return [lesser(own, round_up(ceil_div(n, ceil_div(most, own)), unit)) for n, most, own, unit in axes]

    def footprint(self, box: Box) -> int:
        return self.layout(box).scratch_bytes + self.elements(box) * self.itemsize

    def cycles(self, box: Box) -> float:
        each = costs.PARTIAL_CYCLES + costs.GRAD_DELIVER_CYCLES / self.partials
        return self.mean_bands * self.band_cycles(box) + self.elements(box) * each

    def first_cut(self) -> Partition:
        return self.cut((self.partials, *map(ceil_div, self.extent[1:4], self.share), 1))

    def team_cut(self) -> Partition:
        """`first_cut`, after thinning the tiles if the machine's threads would lack tasks."""
        for unit in self.thin_units:
            if prod(self.most_parts()) < ENOUGH_ROUNDS * self.machine.threads:
                self.unit = unit
        return self.first_cut()
