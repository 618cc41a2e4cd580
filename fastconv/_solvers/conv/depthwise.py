"""Depthwise convolution, and small groups, on the sliding tile."""

from collections.abc import Iterator

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import Box, Layout
from fastconv._heuristics.conv import dense
from fastconv._heuristics.conv.depthwise import (
    DepthwiseConfig,
    PlaneTiling,
    VectorConfig,
    VectorTiling,
    chunks_for,
    rolled_rows,
    rotates,
)
from fastconv._kernels.runtime.partition import BoxKernel
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import BoxedSolver
from fastconv._solvers.conv.packing import Panels
from fastconv._solvers.neighbours import neighbours

#: Beyond this, a group fills enough of a vector by itself.
MOST_GROUP_INPUTS = 8


def small_group_fault(problem: ConvProblem, machine: Machine) -> str | None:
    """Why lanes cannot run along the channels of several groups."""
    if problem.groups == 1 and problem.in_channels > 1:
        return "needs more than one group, or one input channel"
    if problem.group_inputs > MOST_GROUP_INPUTS and not rotates(problem, machine.lanes(problem.itemsize)):
        return f"needs at most {MOST_GROUP_INPUTS} input channels per group, got {problem.group_inputs}"
    if problem.dilation != (1, 1, 1) or problem.stride[2] > problem.kernel[2]:
        tiling = VectorTiling(problem, VectorConfig(1, 0, 1, 0), machine)
        if tiling.layout(tiling.unit).scratch_bytes > 8 * machine.l2 + problem.taps * 1024:
            return "would stage too much with so wide a stride or dilation"
    return None


class DepthwiseChannels(BoxedSolver[VectorConfig, VectorTiling]):
    """Lanes along channels. A vector may span several groups."""

    name = "depthwise_channels"

    def why_not(self, problem: ConvProblem, machine: Machine) -> str | None:
        return small_group_fault(problem, machine)

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[VectorConfig]:
        chunk = chunks_for(problem, 2)[0]
        # With 16 registers the rolling tile is short, and beats only single taps.
        if rolled_rows(problem, machine) > 2 and problem.output[1] > 1:
            chunk *= machine.registers == 16 and chunk > 1
        # Many taps repay an aligned, compact copy. So do pixels that share cache sets, and would leave L1
        # before the other vectors of their lines are used.
        aliases = problem.in_channels * problem.itemsize % 2048 == 0 and machine.vector_bytes < 64
        staged = int(problem.taps > 81 or (aliases and chunk > 1))
        sweep = 4 if chunk and problem.taps > 16 else 1024
        yield (default := VectorConfig(chunk, dense.band_kb(machine) // 2, sweep, staged))
        bands = (default.band_kb // 4, default.band_kb // 2, default.band_kb * 2)
        chunks = [*chunks_for(problem, 2), *[0] * (rolled_rows(problem, machine) > 0)]
        yield from neighbours(default, chunk=chunks, band_kb=bands, sweep=(1, 2, 4, 1024), staged=(0, 1))

    def tiling(self, problem: ConvProblem, config: VectorConfig, machine: Machine) -> VectorTiling:
        return VectorTiling(problem, config, machine)

    def panels(self, problem: ConvProblem, config: VectorConfig, machine: Machine) -> Panels:
        lanes = machine.lanes(problem.itemsize)
        rotated = ("sums" if config.chunk else "inputs") * (
            problem.group_inputs > 1 and rotates(problem, lanes)
        )
        return Panels(lanes, problem.out_channels, overlap=True, rotated=rotated)

    def kernel(self, tiling: VectorTiling, box: Box, layout: Layout, program: Builder) -> BoxKernel:
        groups = {
            "in_channels": tiling.inputs,
            "out_channels": tiling.outputs,
            "channels": tiling.problem.out_channels,
        }
        job = {
            "groups": groups,
            "tile": tiling.tile,
            "chunk": tiling.config.chunk,
            "sweep": tiling.config.sweep,
            "in_place": tiling.in_place,
        }
        job.update(zip(("pitch", "spread_pitch"), tiling.pitches(box), strict=True))
        job.update(zip(("staged", "spread", "sums", "tables"), layout.offsets, strict=True))
        kernel: BoxKernel = program.module("conv/depthwise", tiling.problem.dtype).channel_lanes(job)
        return kernel


class DepthwiseWidth(BoxedSolver[DepthwiseConfig, PlaneTiling]):
    """Lanes along the width: for channels-first memory, and for few channels."""

    name = "depthwise_width"

    def why_not(self, problem: ConvProblem, machine: Machine) -> str | None:
        if problem.group_inputs > 1:
            return f"needs one input channel per group, got {problem.group_inputs}"
        return None

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[DepthwiseConfig]:
        vectors = problem.output[2] // machine.lanes(problem.itemsize)
        along_rows = problem.output[1] < min(5, vectors) or (problem.kernel[1] == 1 and vectors >= 28)
        chunks, band = chunks_for(problem, 1), dense.band_kb(machine) // 2
        yield (default := DepthwiseConfig(0 if along_rows else chunks[0], band))
        yield from neighbours(
            default, chunk=[*chunks, 0], band_kb=(band // 4, band // 16, band // 2, band * 2)
        )

    def tiling(self, problem: ConvProblem, config: DepthwiseConfig, machine: Machine) -> PlaneTiling:
        return PlaneTiling(problem, config, machine)

    def panels(self, problem: ConvProblem, config: DepthwiseConfig, machine: Machine) -> Panels:
        return Panels(1, problem.out_channels)

    def kernel(self, tiling: PlaneTiling, box: Box, layout: Layout, program: Builder) -> BoxKernel:
        job = {
            "multiplier": tiling.multiplier,
            "planes": tiling.planes(layout.window.channel_step, box),
            "tile": tiling.tile,
            "chunk": max(1, tiling.config.chunk),
            "along_rows": tiling.along_rows,
        }
        job.update(zip(("staged", "sums", "tables"), layout.offsets, strict=True))
        kernel: BoxKernel = program.module("conv/depthwise_planar", tiling.problem.dtype).width_lanes(job)
        return kernel
