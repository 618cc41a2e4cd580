"""How Winograd's tiles cover a layer's outputs, and how its kernel is cut to fit them."""

from functools import cached_property, lru_cache
from math import gcd
from typing import NamedTuple

from fastconv._core.problem import ConvProblem, Triple, triple
from fastconv._core.sizes import greater, lesser
from fastconv._heuristics.conv_grad.partials import Band
from fastconv._heuristics.elastic import steady_outputs
from fastconv._heuristics.staging import reach_of
from fastconv._heuristics.threads import round_up


def _interleaved(count: int, size: int, gap: int) -> int:
    """The sets that cover `count` things, when each takes `size` of them, `gap` apart."""
    runs, rest = divmod(count, size * gap)
    return runs * gap + (rest if rest < gap else gap)


class TileAxis(NamedTuple):
    """F(size, taps) along the height or the width: `TileAxis` of winograd/tile_grid.pxd.

    A kernel that is strided or long is cut into parts, which then count as further input channels.
    """

    points: int  #: 1 if the axis is not transformed
    size: int  #: outputs of a tile
    taps: int  #: of a part; the last parts are filled up with zeros
    gap: int  #: between a tile's outputs. Neighbouring tiles interleave.
    tap_step: int  #: between a part's taps. Neighbouring parts interleave.
    parts: int

    def tiles(self, outputs: int) -> int:
        return -(-outputs // self.size) if self.gap == 1 else _interleaved(outputs, self.size, self.gap)


@lru_cache(maxsize=256)
def _transformed(points: int, kernel: int, stride: int, dilation: int, outputs: int) -> TileAxis:
    """The line with the fewest products. A part's taps must lie as far apart as a tile's windows do."""
    common = gcd(stride, dilation)
    gap, step = dilation // common, stride // common
    if kernel <= step:
        return _direct(kernel)
    lines = (
        TileAxis(points, points + 1 - taps, taps, gap, step, _interleaved(kernel, taps, step))
        for taps in ((3, 4, 2, 5) if points == 6 else (3, 2))
    )
    return min(lines, key=lambda line: line.tiles(outputs) * (line.parts + 0.1))


def _representative(outputs: int, kernel: int, dilation: int) -> int:
    """All long axes are cut as one that every size of tile divides."""
    return 60 * dilation if outputs >= steady_outputs(kernel, dilation) else outputs


def _direct(kernel: int) -> TileAxis:
    return TileAxis(1, 1, 1, 1, 1, kernel)


class TileGrid:
    """Tiles with `points` along the height and the width, where there are taps to transform."""

    def __init__(self, problem: ConvProblem, points: int) -> None:
        kernel, stride, dilation = problem.kernel, problem.stride, problem.dilation
        output = triple(map(_representative, problem.output, kernel, dilation))
        height = _transformed(points, kernel[1], stride[1], dilation[1], output[1])
        width = _transformed(points, kernel[2], stride[2], dilation[2], output[2])
        products = height.tiles(output[1]) * height.points * height.parts
        if width.points > 1 and products > output[1] * kernel[1]:
            height = _direct(kernel[1])
        self.problem, self.height, self.width = problem, height, width
        self.points, self.parts = height.points * width.points, height.parts * width.parts
        #: The outputs of a run of interleaved tiles, along the height and the width.
        self.unit = (height.size * height.gap, width.size * width.gap)
        self.runs = reach_of(problem).spans
        #: Of the whole layer.
        planes, rows, columns = problem.output
        self.tiles = problem.batch * planes * height.tiles(rows) * width.tiles(columns)
        #: The transformed weights over the plain ones.
        self.growth = self.points * self.parts / (kernel[1] * kernel[2])

    def whole(self, band: Band) -> Band:
        """A bound on the outputs that a band's tiles cover."""
        return Band(band[0], band[1], round_up(band[2], self.unit[0]), round_up(band[3], self.unit[1]))

    def counts(self, images: int, planes: int, rows: int, width: int) -> tuple[int, int, int]:
        """The tiles of outputs, the tiles of input, and the staged cells, of a band."""
        plane = images * self.height.tiles(rows) * self.width.tiles(width)
        depth = self.runs[0].cells(planes)
        rows, width = rows + -rows % self.unit[0], width + -width % self.unit[1]
        cells = self.runs[1].cells(rows) * self.runs[2].cells(width)
        return plane * planes, plane * depth, images * depth * cells

    @cached_property
    def staged_problem(self) -> ConvProblem:
        return self.problem._replace(size=cells_read(self.problem))


def cells_read(problem: ConvProblem) -> Triple:
    """Tiles reach past the last window. Input there becomes padding, and adds no rounding error."""
    if problem.mode != "zeros":
        return problem.size
    reaches = (problem.span(i, problem.output[i]) - problem.pad[i] for i in range(3))
    return triple(greater(1, size) for size in map(lesser, problem.size, reaches))


#: Declining, configuring and costing a solver all ask for the same grid.
grid_of = lru_cache(maxsize=16)(TileGrid)
