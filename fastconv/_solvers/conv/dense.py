"""Direct convolution on the GEMM tile. It takes every problem, given some workspace."""

from collections.abc import Iterator
from math import prod

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import Box, Layout
from fastconv._heuristics.conv import dense, padding
from fastconv._heuristics.conv.dense import ChannelTiling, DenseConfig, DenseTiling, PixelTiling
from fastconv._heuristics.long_sums import may_skip_padding
from fastconv._heuristics.threads import ceil_div
from fastconv._kernels.runtime.partition import BoxKernel
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import BoxedSolver
from fastconv._solvers.conv.packing import Panels
from fastconv._solvers.neighbours import neighbours


def _around(default: DenseConfig, problem: ConvProblem, widths: range) -> Iterator[DenseConfig]:
    """`widths` are the tile widths worth trying, in vectors."""
    terms, band, depth = problem.group_inputs * problem.taps, default.band_kb, default.depth_block
    return neighbours(
        default,
        vectors=widths,
        depth_block=[min(terms, other) for other in (depth * 4, terms, max(1, depth // 2))],
        band_kb=(band // 2, band // 4, band * 2),
        skip_padding=(),
    )


def _job(
    tiling: DenseTiling,
    layout: Layout,
    flatten: bool = False,
    has_lanes: bool = False,
    in_place: bool = False,
) -> dict[str, int]:
    staged, sums, tables = layout.offsets
    return {
        "in_channels": tiling.inputs,
        "out_channels": tiling.outputs,
        "unit": tiling.channel_unit,
        "panel": tiling.config.vectors * tiling.lanes,
        "depth_block": tiling.config.depth_block,
        "far_weights": tiling.far_weights,
        "skip_padding": tiling.config.skip_padding,
        "flatten": flatten,
        "has_lanes": has_lanes,
        "in_place": in_place,
        "staged": staged,
        "sums": sums,
        "tables": tables,
    }


class DenseChannels(BoxedSolver[DenseConfig, ChannelTiling]):
    """Lanes along output channels: for channels-last memory, and wherever transposing repays itself."""

    name = "dense_channels"

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[DenseConfig]:
        vectors = ceil_div(problem.group_outputs, machine.lanes(problem.itemsize))
        panel = dense.best_panel(min(1000, problem.batch * prod(problem.output)), vectors, machine)
        depth = min(problem.group_inputs * problem.taps, dense.depth_for(panel, machine))
        # Weights that stay in L2 are cheap to read again, and small boxes leave more of x and y there.
        near = 2 * problem.weight_count * problem.itemsize <= machine.l2
        band = dense.band_kb(machine) // (2 if near else 1)
        yield (default := DenseConfig(panel, depth, band, int(padding.should_skip(problem, machine))))
        if padding.real_taps(problem)[0] < 1 and may_skip_padding(problem):
            yield default._replace(skip_padding=1 - default.skip_padding)
        yield from _around(default, problem, range(2, 1 + min(4, vectors)))

    def tiling(self, problem: ConvProblem, config: DenseConfig, machine: Machine) -> ChannelTiling:
        return ChannelTiling(problem, config, machine)

    def panels(self, problem: ConvProblem, config: DenseConfig, machine: Machine) -> Panels:
        return Panels(config.vectors * machine.lanes(problem.itemsize), problem.group_outputs, True)

    def kernel(self, tiling: ChannelTiling, box: Box, layout: Layout, program: Builder) -> BoxKernel:
        job = _job(tiling, layout, has_lanes=tiling.has_lanes, in_place=tiling.in_place)
        kernel: BoxKernel = program.module("conv/dense", tiling.problem.dtype).channel_lanes(job)
        return kernel


class DensePixels(BoxedSolver[DenseConfig, PixelTiling]):
    """Lanes along pixels: for channels-first memory, and for few output channels."""

    name = "dense_pixels"

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[DenseConfig]:
        panel = dense.pixel_panel(problem, machine)
        depth = min(problem.group_inputs * problem.taps, dense.depth_for(panel, machine) * problem.kernel[2])
        yield (default := DenseConfig(panel, depth, dense.band_kb(machine)))
        widest = max(4, min(8, machine.registers * 3 // 4 // problem.group_outputs))
        yield from _around(default, problem, range(2, 1 + widest))

    def tiling(self, problem: ConvProblem, config: DenseConfig, machine: Machine) -> PixelTiling:
        return PixelTiling(problem, config, machine)

    def panels(self, problem: ConvProblem, config: DenseConfig, machine: Machine) -> Panels:
        return Panels(1, problem.out_channels)

    def kernel(self, tiling: PixelTiling, box: Box, layout: Layout, program: Builder) -> BoxKernel:
        flatten = tiling.lines(tiling.runs(box), box)[2]
        kernel: BoxKernel = program.module("conv/dense", tiling.problem.dtype).pixel_lanes(
            _job(tiling, layout, flatten)
        )
        return kernel
