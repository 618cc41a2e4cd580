"""The weight gradient of depthwise layers and small groups."""

from collections.abc import Iterator

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import Box
from fastconv._heuristics.conv_grad import depthwise
from fastconv._heuristics.conv_grad.depthwise import PlaneShares, ShareConfig, VectorShares
from fastconv._heuristics.conv_grad.partials import MOST_PARTIALS
from fastconv._solvers.conv.boxed import Params, fields_of
from fastconv._solvers.conv.depthwise import groups_of, small_group_fault
from fastconv._solvers.conv_grad.partials import PartialSolver
from fastconv._solvers.neighbours import neighbours

#: Beyond this many pairs of channels in a group, the GEMM tile always loads less.
MOST_GROUP_PAIRS = 32


def _around(default: ShareConfig) -> Iterator[ShareConfig]:
    yield default
    bands = (default.band_kb // 8, default.band_kb // 2, default.band_kb * 2)
    channels = (max(1, default.channels // 2), default.channels * 2, default.channels * 4)
    others = neighbours(default, band_kb=bands, channels=channels)
    yield from (config for config in others if config.partials <= MOST_PARTIALS)


class DepthwiseChannelsWeights(PartialSolver[ShareConfig, VectorShares]):
    """Lanes along channels. A vector may span several groups."""

    name, module, buffers = "depthwise_channels", "conv_grad/depthwise", ("staged", "spread", "panels")
    tiling = VectorShares

    def why_not(self, problem: ConvProblem, machine: Machine) -> str | None:
        if fault := small_group_fault(problem, machine):
            return fault
        if depthwise.least_staged_bytes(problem, machine) > 8 * machine.l2 + problem.taps * 1024:
            return "would stage too much with so wide a dilation"
        return None

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[ShareConfig]:
        return _around(depthwise.vector_config(problem, machine))

    def params(self, tiling: VectorShares, box: Box) -> Params:
        fields = ("in_place", "spreads", "by_windows", "ahead_step", "tap_gap", "output_gap", "lane_pixels")
        return {"groups": groups_of(tiling.problem), **fields_of(tiling, *fields)}


class DepthwiseWidthWeights(PartialSolver[ShareConfig, PlaneShares]):
    """Lanes along the width: for channels-first memory, and for few channels."""

    name, module, tiling = "depthwise_width", "conv_grad/planar", PlaneShares

    def why_not(self, problem: ConvProblem, machine: Machine) -> str | None:
        inputs, outputs = problem.group_inputs, problem.group_outputs
        if inputs * outputs > MOST_GROUP_PAIRS:
            return f"needs at most {MOST_GROUP_PAIRS} pairs of channels per group, got {inputs} by {outputs}"
        return None

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[ShareConfig]:
        return _around(depthwise.plane_config(problem, machine))
