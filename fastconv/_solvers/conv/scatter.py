"""Few output channels, as in an RGB head or the input gradient of a first layer, at full vector width."""

from collections.abc import Iterator

import numpy as np

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._graph.graph import Node
from fastconv._graph.values import Value
from fastconv._heuristics import costs
from fastconv._heuristics.boxes import Boxes, cycles_alone, partition, schedule_of
from fastconv._heuristics.conv import scatter
from fastconv._heuristics.conv.packing import packing_cycles
from fastconv._heuristics.conv.scatter import ScatterConfig, ScatterTiling
from fastconv._heuristics.elastic import elastic_extents, stretch
from fastconv._heuristics.long_sums import may_scatter
from fastconv._heuristics.threads import Schedule, round_up
from fastconv._solvers.boxes import Section, box_step
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import conv_of, operands_of
from fastconv._solvers.conv.packing import ONE_TAP, Packed, Places, gather
from fastconv._solvers.neighbours import neighbours
from fastconv._solvers.nn.elementwise import dense_as
from fastconv._solvers.protocol import Planned, Solver

LEAST_INPUTS = 4
#: One pixel's products must stay in cache.
MOST_COLUMNS = 4096


class DenseScatter(Solver[ConvProblem, ScatterConfig, Boxes]):
    name = "dense_scatter"
    is_elastic = True

    def why_not(self, problem: ConvProblem, machine: Machine) -> str | None:
        lanes = machine.lanes(problem.itemsize)
        if problem.group_outputs >= lanes or problem.group_inputs < LEAST_INPUTS:
            return f"needs at least {LEAST_INPUTS} input and fewer than {lanes} output channels per group"
        if problem.kind == "forward" and (problem.stride != (1, 1, 1) or problem.mode != "zeros"):
            return "needs stride 1 and zero padding, unless transposed"
        if problem.dilation[2] > 1:
            return f"needs dilation 1 along the last axis, got {problem.spatial(problem.dilation)}"
        if problem.taps * problem.group_outputs > MOST_COLUMNS:
            return f"needs at most {MOST_COLUMNS} taps times output channels"
        if not may_scatter(problem):
            return "would round too much, with so many taps and input channels"
        return None

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[ScatterConfig]:
        yield (default := scatter.default_config(problem, machine))
        yield from neighbours(default, vectors=(2, 3, 4))

    def cost(self, problem: ConvProblem, config: ScatterConfig, machine: Machine) -> float:
        packing = 0 if problem.prepared else packing_cycles(costs.SCATTER_PACK_FACTOR * problem.weight_count)
        return cycles_alone(ScatterTiling(problem, config, machine)) + packing

    def schedule(self, problem: ConvProblem, config: ScatterConfig, machine: Machine) -> Schedule[Boxes]:
        tiling = ScatterTiling(problem, config, machine)
        return schedule_of(tiling, partition(tiling))

    def lower(self, node: Node, plan: Planned[ConvProblem, ScatterConfig, Boxes], program: Builder) -> None:
        problem, config, schedule, machine = plan
        tiling, (parts, box) = ScatterTiling(problem, config, machine), schedule.blocks
        steps = problem.stride if problem.kind == "transposed" else (1, 1, 1)
        extents = {axis: size * (1, 1, *steps)[axis] for axis, size in elastic_extents(conv_of(node)).items()}
        cut = stretch(parts, tiling.extent, extents, schedule.workers)
        layout, panel = tiling.layout(cut.box(box, tiling.unit)), config.vectors * tiling.lanes
        actual = scatter.as_transposed(conv_of(node))
        params = {"in_channels": tiling.inputs, "out_channels": tiling.outputs, "chunk": config.chunk}
        params.update(zip(("staged", "products", "sums", "tables"), layout.offsets, strict=True), panel=panel)
        kernel = program.module("conv/scatter", problem.dtype).kernel(params)
        extent = (actual.batch, problem.groups, *actual.output)
        section = Section(kernel, layout.window.over(actual.size, actual.pad), extent, tiling.unit)
        operands = operands_of(node, _packed(program, node, problem, panel))
        box_step(program, [section], operands, cut.parts, False, schedule.workers, layout.scratch_bytes)


def _packed(program: Builder, node: Node, problem: ConvProblem, panel: int) -> Packed:
    """A panel's columns are taps and output channels."""
    w, bias, inputs, outputs = node.input(1), node.inputs[2], problem.group_inputs, problem.group_outputs
    taps, is_transposed = problem.taps, problem.kind == "transposed"
    columns = round_up(taps * outputs, panel)

    def fill(program: Builder, target: Value) -> None:
        tap, output = np.divmod(np.arange(columns), outputs)
        own = output * taps + tap if is_transposed else output * inputs * taps + taps - 1 - tap
        groups = np.arange(problem.groups)[:, None] * (inputs * outputs * taps)
        lanes = np.where(tap < taps, groups + own, -1).reshape(-1, panel)
        places = Places(lanes, ONE_TAP, inputs, taps * (outputs if is_transposed else 1))
        gather(program, w, target, problem.dtype, places)

    size = problem.groups * columns * inputs * problem.itemsize
    weights = program.packed(("scatter", problem.dtype, panel), [w], size, fill)
    return Packed(weights, bias and dense_as(program, bias, np.dtype(problem.dtype)))
