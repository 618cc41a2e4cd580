"""Direct convolution on the GEMM tile. It takes every problem, given some workspace."""

from collections.abc import Iterator
from math import prod

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import Box, ScratchLayout
from fastconv._heuristics.conv import dense, padding
from fastconv._heuristics.conv.dense import ChannelTiling, DenseConfig, DenseTiling, PixelTiling
from fastconv._heuristics.long_sums import LONGEST_CHAIN, may_skip_padding
from fastconv._heuristics.threads import ceil_div
from fastconv._solvers.conv.boxed import BoxedSolver, Params
from fastconv._solvers.conv.packing import Panels
from fastconv._solvers.neighbours import neighbours


def _around(default: DenseConfig, problem: ConvProblem, widths: range) -> Iterator[DenseConfig]:
    """`widths` are the tile widths worth trying, in vectors."""
    terms, band, depth = problem.group_inputs * problem.taps, default.band_kb, default.depth_block
    depths = [min(terms, other) for other in (depth * 4, terms, max(1, depth // 2), max(1, depth // 4))]
    bands = band // 2, band // 4, band * 2
    return neighbours(default, vectors=widths, depth_block=depths, band_kb=bands, skip_padding=())


def _params(tiling: DenseTiling, **switches: bool) -> Params:
    vectors, depth_block, _, skip_padding = tiling.config
    return {
        "in_channels": tiling.inputs,
        "out_channels": tiling.outputs,
        "unit": tiling.channel_unit,
        "panel": vectors * tiling.lanes,
        "depth_block": depth_block,
        "far_weights": tiling.far_weights,
        "skip_padding": skip_padding,
        **dict.fromkeys(("flatten", "has_lanes", "in_place"), False),
        **switches,
    }


class DenseChannels(BoxedSolver[DenseConfig, ChannelTiling]):
    """Lanes along output channels: for channels-last memory, and wherever transposing repays itself."""

    name, tiling, entry = "dense_channels", ChannelTiling, ("conv/dense", "channel_lanes")
    is_elastic, free_fields = True, ("depth_block",)

    def phase_configs(self, problem: ConvProblem, machine: Machine) -> Iterator[DenseConfig]:
        vectors = ceil_div(problem.group_outputs, machine.lanes(problem.itemsize))
        panel = dense.weights_panel(min(1000, problem.batch * prod(problem.output)), vectors, machine)
        depth = min(problem.group_inputs * problem.taps, LONGEST_CHAIN)  # L2 feeds the tile fast enough
        # Weights that stay in L2 are cheap to read again, and small boxes leave more of x and y there.
        near = 2 * problem.weight_count * problem.itemsize <= machine.l2
        band = dense.band_kb(machine) // (2 if near else 1)
        yield (default := DenseConfig(panel, depth, band, int(padding.should_skip(problem, machine))))
        if padding.real_taps(problem)[0] < 1 and may_skip_padding(problem):
            yield default._replace(skip_padding=1 - default.skip_padding)
        yield from _around(default, problem, range(2, 1 + min(4, vectors)))

    def panels(self, problem: ConvProblem, config: DenseConfig, machine: Machine) -> Panels:
        return Panels(config.vectors * machine.lanes(problem.itemsize), problem.group_outputs, True)

    def params(self, tiling: ChannelTiling, box: Box, layout: ScratchLayout) -> Params:
        return _params(tiling, has_lanes=tiling.has_lanes, in_place=tiling.in_place)


class DensePixels(BoxedSolver[DenseConfig, PixelTiling]):
    """Lanes along pixels: for channels-first memory, and for few output channels."""

    name, tiling, entry = "dense_pixels", PixelTiling, ("conv/dense", "pixel_lanes")
    is_elastic = True

    def phase_configs(self, problem: ConvProblem, machine: Machine) -> Iterator[DenseConfig]:
        panel = dense.pixel_panel(problem, machine)
        depth = min(problem.group_inputs * problem.taps, dense.depth_for(panel, machine) * problem.kernel[2])
        yield (default := DenseConfig(panel, depth, dense.band_kb(machine)))
        widest = max(4, min(8, machine.registers * 3 // 4 // problem.group_outputs))
        yield from _around(default, problem, range(2, 1 + widest))

    def params(self, tiling: PixelTiling, box: Box, layout: ScratchLayout) -> Params:
        return _params(tiling, flatten=tiling.lines(tiling.runs(box), box)[2])
