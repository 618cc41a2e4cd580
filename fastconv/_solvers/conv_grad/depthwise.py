"""The weight gradient of depthwise layers and small groups."""

from collections.abc import Iterator

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics import bounds
from fastconv._heuristics.boxes import Box, Layout
from fastconv._heuristics.conv_grad.depthwise import (
    PlaneShares,
    ShareConfig,
    VectorShares,
    least_staged_bytes,
    plane_config,
    vector_config,
)
from fastconv._heuristics.conv_grad.partials import MOST_PARTIALS
from fastconv._solvers.conv.depthwise import small_group_fault
from fastconv._solvers.conv_grad.partials import PartialSolver, ShareKernel
from fastconv._solvers.neighbours import neighbours
from fastconv._solvers.protocol import Target

#: Beyond this many pairs of channels in a group, the GEMM tile always loads less.
MOST_GROUP_PAIRS = 32


class SmallGroupWeights(PartialSolver[ShareConfig]):
    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[ShareConfig]:
        default = self.default_config(problem, machine)
        bands = (default.band_kb // 8, default.band_kb // 2, default.band_kb * 2)
        channels = (max(1, default.channels // 2), default.channels * 2, default.channels * 4)
        for config in neighbours(default, band_kb=bands, channels=channels):
            if config.partials <= MOST_PARTIALS:
                yield config


class DepthwiseChannelsWeights(SmallGroupWeights):
    """Lanes along channels. A vector may span several groups."""

    name = "depthwise_channels"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        if fault := small_group_fault(problem, machine):
            return fault
        if least_staged_bytes(problem, machine) > 8 * machine.l2 + problem.taps * 1024:
            return "would stage too much with so wide a dilation"
        return None

    def least_cost(self, problem: ConvProblem, machine: Machine) -> float:
        return bounds.depthwise_channels(problem, machine)

    def default_config(self, problem: ConvProblem, machine: Machine) -> ShareConfig:
        return vector_config(problem, machine)

    def tiling(self, problem: ConvProblem, config: ShareConfig, machine: Machine) -> VectorShares:
        return VectorShares(problem, config, machine)

    def kernel(self, tiling: VectorShares, box: Box, layout: Layout, target: Target) -> ShareKernel:
        channels = tiling.problem.out_channels
        job = {
            "groups": {"in_channels": tiling.inputs, "out_channels": tiling.outputs, "channels": channels},
            "in_place": tiling.in_place,
            "spreads": tiling.spreads,
            "ahead_step": tiling.ahead_step,
            "tap_gap": tiling.tap_gap,
            "output_gap": tiling.output_gap,
        }
        job.update(zip(("staged", "spread", "panels"), layout.offsets, strict=True))
        kernel: ShareKernel = target.kernel("conv_grad/depthwise").kernel(job)
        return kernel


class DepthwiseWidthWeights(SmallGroupWeights):
    """Lanes along the width: for channels-first memory, and for few channels."""

    name = "depthwise_width"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        inputs, outputs = problem.group_inputs, problem.group_outputs
        if inputs * outputs > MOST_GROUP_PAIRS:
            return f"needs at most {MOST_GROUP_PAIRS} pairs of channels per group, got {inputs} by {outputs}"
        return None

    def least_cost(self, problem: ConvProblem, machine: Machine) -> float:
        return bounds.width_weights(problem, machine)

    def default_config(self, problem: ConvProblem, machine: Machine) -> ShareConfig:
        return plane_config(problem, machine)

    def tiling(self, problem: ConvProblem, config: ShareConfig, machine: Machine) -> PlaneShares:
        return PlaneShares(problem, config, machine)

    def kernel(self, tiling: PlaneShares, box: Box, layout: Layout, target: Target) -> ShareKernel:
        job = dict(zip(("staged", "panels", "tables"), layout.offsets, strict=True))
        kernel: ShareKernel = target.kernel("conv_grad/planar").kernel(job)
        return kernel
