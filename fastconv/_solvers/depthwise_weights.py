"""The weight gradient of depthwise layers and small groups."""

from collections.abc import Iterator

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import Box, Layout
from fastconv._heuristics.depthwise_weights import (
    PlaneShares,
    ShareConfig,
    VectorShares,
    plane_config,
    vector_config,
)
from fastconv._heuristics.partials import MOST_PARTIALS, ShareTiling
from fastconv._solvers.depthwise import small_group_fault
from fastconv._solvers.neighbours import neighbours
from fastconv._solvers.partials import PartialSolver, ShareKernel
from fastconv._solvers.protocol import Target

#: Beyond this many pairs of channels in a group, the GEMM tile always loads less.
MOST_GROUP_PAIRS = 32


class SmallGroupWeights(PartialSolver[ShareConfig]):
    #: The kernel's name in its module.
    entry: str

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[ShareConfig]:
        default = self.default_config(problem, machine)
        bands = (default.band_kb // 8, default.band_kb // 2, default.band_kb * 2)
        channels = (max(1, default.channels // 2), default.channels * 2, default.channels * 4)
        for config in neighbours(default, band_kb=bands, channels=channels):
            if config.partials <= MOST_PARTIALS:
                yield config

    def kernel(self, tiling: ShareTiling, box: Box, layout: Layout, target: Target) -> ShareKernel:
        groups = {
            "in_channels": tiling.inputs,
            "out_channels": tiling.outputs,
            "channels": tiling.problem.out_channels,
        }
        offsets = dict(zip(("staged", "spread", "panels", "tables"), layout.offsets, strict=True))
        kernel: ShareKernel = getattr(target.kernel("depthwise_weights"), self.entry)(
            {"groups": groups, **offsets}
        )
        return kernel


class DepthwiseChannelsWeights(SmallGroupWeights):
    """Lanes along channels. A vector may span several groups."""

    name, entry = "depthwise_channels", "channel_lanes"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        return small_group_fault(problem, machine)

    def default_config(self, problem: ConvProblem, machine: Machine) -> ShareConfig:
        return vector_config(problem, machine)

    def tiling(self, problem: ConvProblem, config: ShareConfig, machine: Machine) -> VectorShares:
        return VectorShares(problem, config, machine)


class DepthwiseWidthWeights(SmallGroupWeights):
    """Lanes along the width: for channels-first memory, and for few channels."""

    name, entry = "depthwise_width", "width_lanes"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        inputs, outputs = problem.group_inputs, problem.group_outputs
        if inputs * outputs > MOST_GROUP_PAIRS:
            return f"needs at most {MOST_GROUP_PAIRS} pairs of channels per group, got {inputs} by {outputs}"
        return None

    def default_config(self, problem: ConvProblem, machine: Machine) -> ShareConfig:
        return plane_config(problem, machine)

    def tiling(self, problem: ConvProblem, config: ShareConfig, machine: Machine) -> PlaneShares:
        return PlaneShares(problem, config, machine)
