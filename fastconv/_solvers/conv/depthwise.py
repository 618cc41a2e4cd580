"""Depthwise convolution, and small groups, on the sliding tile."""

from collections.abc import Iterator

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import Box, ScratchLayout
from fastconv._heuristics.conv import dense, depthwise
from fastconv._heuristics.conv.depthwise import DepthwiseConfig, PlaneTiling, VectorConfig, VectorTiling
from fastconv._solvers.conv.boxed import BoxedSolver, Params, fields_of
from fastconv._solvers.conv.packing import Panels
from fastconv._solvers.neighbours import neighbours

#: Beyond this, a group fills enough of a vector by itself.
MOST_GROUP_INPUTS = 8


def small_group_fault(problem: ConvProblem, machine: Machine) -> str | None:
    """Why lanes cannot run along the channels of several groups."""
    if problem.groups == 1 and problem.in_channels > 1:
        return "needs more than one group, or one input channel"
    lanes = machine.lanes(problem.itemsize)
    if problem.group_inputs > MOST_GROUP_INPUTS and not depthwise.rotates(problem, lanes):
        return f"needs at most {MOST_GROUP_INPUTS} input channels per group, got {problem.group_inputs}"
    if problem.dilation != (1, 1, 1) or problem.stride[2] > problem.kernel[2]:
        tiling = VectorTiling(problem, VectorConfig(1, 0, 1, 0), machine)
        if tiling.layout(tiling.unit).scratch_bytes > 8 * machine.l2 + problem.taps * 1024:
            return "would stage too much with so wide a stride or dilation"
    return None


def groups_of(problem: ConvProblem) -> Params:
    """The kernels' `Groups`."""
    inputs, outputs = problem.group_inputs, problem.group_outputs
    return {"in_channels": inputs, "out_channels": outputs, "channels": problem.out_channels}


class DepthwiseChannels(BoxedSolver[VectorConfig, VectorTiling]):
    """Lanes along channels. A vector may span several groups."""

    name, tiling, entry = "depthwise_channels", VectorTiling, ("conv/depthwise", "channel_lanes")
    buffers = "staged", "spread", "sums", "tables"
    is_elastic = True

    def why_not_phase(self, problem: ConvProblem, machine: Machine) -> str | None:
        return small_group_fault(problem, machine)

    def phase_configs(self, problem: ConvProblem, machine: Machine) -> Iterator[VectorConfig]:
        chunks, rows = depthwise.chunks_for(problem, 2), depthwise.rolled_rows(problem, machine)
        chunk = chunks[0]
        # With 16 registers the rolling tile is short, and beats only single taps.
        if rows > 2 and problem.output[1] > 1:
            chunk *= machine.registers == 16 and chunk > 1
        # Many taps repay an aligned, compact copy. So do pixels that share cache sets, and would leave L1
        # before the other vectors of their lines are used.
        aliases = problem.in_channels * problem.itemsize % 2048 == 0 and machine.vector_bytes < 64
        staged = int(problem.taps > 81 or (aliases and chunk > 1))
        sweep = 4 if chunk and problem.taps > 16 else 1024
        yield (default := VectorConfig(chunk, dense.band_kb(machine) // 2, sweep, staged))
        bands = (default.band_kb // 4, default.band_kb // 2, default.band_kb * 2)
        chunks += (0,) if rows > 0 else ()
        yield from neighbours(default, chunk=chunks, band_kb=bands, sweep=(1, 2, 4, 1024), staged=(0, 1))

    def panels(self, problem: ConvProblem, config: VectorConfig, machine: Machine) -> Panels:
        lanes = machine.lanes(problem.itemsize)
        rotates = problem.group_inputs > 1 and depthwise.rotates(problem, lanes)
        rotated = ("sums" if config.chunk else "inputs") if rotates else ""
        return Panels(lanes, problem.out_channels, overlap=True, rotated=rotated)

    def params(self, tiling: VectorTiling, box: Box, layout: ScratchLayout) -> Params:
        (pitch, spread_pitch), config = tiling.pitches(box), tiling.config
        params: Params = {"groups": groups_of(tiling.problem), "pitch": pitch, "spread_pitch": spread_pitch}
        return params | fields_of(tiling, "tile", "in_place") | fields_of(config, "chunk", "sweep")


class DepthwiseWidth(BoxedSolver[DepthwiseConfig, PlaneTiling]):
    """Lanes along the width: for channels-first memory, and for few channels."""

    name, tiling, entry = "depthwise_width", PlaneTiling, ("conv/depthwise_planar", "width_lanes")
    is_elastic = True

    def why_not_phase(self, problem: ConvProblem, machine: Machine) -> str | None:
        if problem.group_inputs > 1:
            return f"needs one input channel per group, got {problem.group_inputs}"
        return None

    def phase_configs(self, problem: ConvProblem, machine: Machine) -> Iterator[DepthwiseConfig]:
        vectors = problem.output[2] // machine.lanes(problem.itemsize)
        along_rows = problem.output[1] < min(5, vectors) or (problem.kernel[1] == 1 and vectors >= 28)
        chunks, band = depthwise.chunks_for(problem, 1), dense.band_kb(machine) // 2
        yield (default := DepthwiseConfig(0 if along_rows else chunks[0], band))
        bands = band // 4, band // 16, band // 2, band * 2
        yield from neighbours(default, chunk=[*chunks, 0], band_kb=bands)

    def params(self, tiling: PlaneTiling, box: Box, layout: ScratchLayout) -> Params:
        own = {"planes": tiling.planes(layout.window.channel_step, box), "chunk": max(1, tiling.config.chunk)}
        return fields_of(tiling, "multiplier", "tile", "along_rows") | own
