"""Direct convolution on the GEMM tile. It takes every problem, given some workspace."""

from collections.abc import Iterator
from math import prod

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics import bounds, dense, padding
from fastconv._heuristics.boxes import Box, Layout
from fastconv._heuristics.dense import ChannelTiling, DenseConfig, DenseTiling, PixelTiling
from fastconv._heuristics.long_sums import may_skip_padding
from fastconv._heuristics.threads import ceil_div
from fastconv._solvers.boxed import BoxedSolver
from fastconv._solvers.neighbours import neighbours
from fastconv._solvers.packing import Panels
from fastconv._solvers.protocol import Target
from fastconv._solvers.routine import Kernel


class DenseSolver(BoxedSolver[DenseConfig]):
    def refuse(self, problem: ConvProblem, machine: Machine) -> str | None:
        return None

    def widths(self, problem: ConvProblem, machine: Machine) -> range:
        """The tile widths worth trying, in vectors."""
        return range(2, 5)

    def vary(self, problem: ConvProblem, machine: Machine) -> Iterator[DenseConfig]:
        default = self.choose(problem, machine)
        terms = problem.group_inputs * problem.taps
        band, depth = default.band_kb, default.depth_block
        return neighbours(
            default,
            vectors=self.widths(problem, machine),
            depth_block=[min(terms, other) for other in (depth * 4, terms, max(1, depth // 2))],
            band_kb=(band // 2, band // 4, band * 2),
            skip_padding=(),
        )


def _job(tiling: DenseTiling, layout: Layout, flatten: bool) -> dict[str, int]:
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
        "staged": staged,
        "sums": sums,
        "tables": tables,
    }


class DenseChannels(DenseSolver):
    """Lanes along output channels: for channels-last memory, and wherever transposing repays itself."""

    name = "dense_channels"

    def least(self, problem: ConvProblem, machine: Machine) -> float:
        return bounds.dense_channels(problem, machine)

    def widths(self, problem: ConvProblem, machine: Machine) -> range:
        return range(2, 1 + min(4, ceil_div(problem.group_outputs, machine.lanes(problem.itemsize))))

    def choose(self, problem: ConvProblem, machine: Machine) -> DenseConfig:
        vectors = ceil_div(problem.group_outputs, machine.lanes(problem.itemsize))
        panel = dense.best_panel(min(1000, problem.batch * prod(problem.output)), vectors, machine)
        depth = min(problem.group_inputs * problem.taps, dense.depth_for(panel, machine))
        # Weights that stay in L2 are cheap to read again, and small boxes leave more of x and y there.
        near = 2 * problem.weight_count * problem.itemsize <= machine.l2
        band = dense.band_kb(machine) // (2 if near else 1)
        return DenseConfig(panel, depth, band, int(padding.should_skip(problem, machine)))

    def vary(self, problem: ConvProblem, machine: Machine) -> Iterator[DenseConfig]:
        if padding.real_taps(problem)[0] < 1 and may_skip_padding(problem):
            default = self.choose(problem, machine)
            yield default._replace(skip_padding=1 - default.skip_padding)
        yield from super().vary(problem, machine)

    def tiling(self, problem: ConvProblem, config: DenseConfig, machine: Machine) -> ChannelTiling:
        return ChannelTiling(problem, config, machine)

    def panels(self, problem: ConvProblem, config: DenseConfig, machine: Machine) -> Panels:
        return Panels(config.vectors * machine.lanes(problem.itemsize), problem.group_outputs, True)

    def kernel(self, tiling: ChannelTiling, box: Box, layout: Layout, target: Target) -> Kernel:
        kernel: Kernel = target.kernel("dense").channel_lanes(_job(tiling, layout, False))
        return kernel


class DensePixels(DenseSolver):
    """Lanes along pixels: for channels-first memory, and for few output channels."""

    name = "dense_pixels"

    def least(self, problem: ConvProblem, machine: Machine) -> float:
        return bounds.dense_pixels(problem, machine)

    def widths(self, problem: ConvProblem, machine: Machine) -> range:
        return range(2, 1 + max(4, min(8, machine.registers * 3 // 4 // problem.group_outputs)))

    def choose(self, problem: ConvProblem, machine: Machine) -> DenseConfig:
        panel = dense.pixel_panel(problem, machine)
        depth = min(problem.group_inputs * problem.taps, dense.depth_for(panel, machine) * problem.kernel[2])
        return DenseConfig(panel, depth, dense.band_kb(machine))

    def tiling(self, problem: ConvProblem, config: DenseConfig, machine: Machine) -> PixelTiling:
        return PixelTiling(problem, config, machine)

    def panels(self, problem: ConvProblem, config: DenseConfig, machine: Machine) -> Panels:
        return Panels(1, problem.out_channels)

    def kernel(self, tiling: PixelTiling, box: Box, layout: Layout, target: Target) -> Kernel:
        flatten = tiling.lines(tiling.runs(box), box)[2]
        kernel: Kernel = target.kernel("dense").pixel_lanes(_job(tiling, layout, flatten))
        return kernel
