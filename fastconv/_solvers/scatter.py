"""Few output channels, as in an RGB head or the input gradient of a first layer, at full vector width."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics import bounds, scatter
from fastconv._heuristics.boxes import deal, fit_cache, work_share
from fastconv._heuristics.long_sums import may_scatter
from fastconv._heuristics.scatter import ScatterConfig, ScatterTiling
from fastconv._heuristics.threads import Schedule, round_up
from fastconv._kernels.arrays import aligned_bytes
from fastconv._kernels.program import Program
from fastconv._solvers.boxed import PACK_CYCLES, PACK_START_CYCLES, BoxedRoutine, boxed_schedule
from fastconv._solvers.neighbours import neighbours
from fastconv._solvers.pieces import Offsets
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.routine import Array, Routine, Step

LEAST_INPUTS = 4
#: One pixel's products must stay in cache.
MOST_COLUMNS = 4096


class DenseScatter(Solver[ConvProblem, ScatterConfig]):
    name = "dense_scatter"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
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

    def default_config(self, problem: ConvProblem, machine: Machine) -> ScatterConfig:
        return scatter.default_config(problem, machine)

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[ScatterConfig]:
        return neighbours(self.default_config(problem, machine), vectors=(2, 3, 4))

    def least_cost(self, problem: ConvProblem, machine: Machine) -> float:
        return bounds.peak_cycles(scatter.as_transposed(problem), machine)

    def cost(self, problem: ConvProblem, config: ScatterConfig, machine: Machine) -> float:
        tiling = ScatterTiling(problem, config, machine)
        cut = fit_cache(tiling)
        packing = 0 if problem.prepared else PACK_START_CYCLES + 2 * PACK_CYCLES * problem.weight_count
        return cut.cycles * work_share(tiling, cut) + packing

    def schedule(self, problem: ConvProblem, config: ScatterConfig, machine: Machine) -> Schedule:
        tiling = ScatterTiling(problem, config, machine)
        cut = deal(tiling)
        return boxed_schedule(tiling, cut, tiling.layout(cut.box).scratch_bytes)

    def build(self, problem: ConvProblem, config: ScatterConfig, target: Target) -> Routine:
        tiling, (parts, box) = ScatterTiling(problem, config, target.machine), target.schedule.blocks
        layout, panel = tiling.layout(box), config.vectors * tiling.lanes
        job = {
            "in_channels": tiling.inputs,
            "out_channels": tiling.outputs,
            "panel": panel,
            "chunk": config.chunk,
        }
        job.update(zip(("staged", "products", "sums", "tables"), layout.offsets, strict=True))
        step = Step(target.kernel("scatter").kernel(job), layout.window, tiling.extent, tiling.unit)
        return BoxedRoutine(_Packer(problem, panel, target), Program((step,), parts, False, target))


class _Packer:
    def __init__(self, problem: ConvProblem, panel: int, target: Target) -> None:
        self._problem, self._panel, self._target = problem, panel, target
        self.key = ("scatter", problem.dtype, panel)

    @cached_property
    def _lanes(self) -> Offsets:
        """Where in w each column of each panel has its first input's weight; -1 for filler."""
        problem = self._problem
        inputs, outputs, taps = problem.group_inputs, problem.group_outputs, problem.taps
        tap, output = np.divmod(np.arange(round_up(taps * outputs, self._panel)), outputs)
        own = output * taps + tap if problem.kind == "transposed" else output * inputs * taps + taps - 1 - tap
        groups = np.arange(problem.groups)[:, None] * (inputs * outputs * taps)
        return np.where(tap < taps, groups + own, -1).reshape(-1, self._panel)

    def pack(self, w: Array, bias: Array | None) -> tuple[Array, Array | None]:
        problem, lanes, target = self._problem, self._lanes, self._target
        packed = aligned_bytes(lanes.size * problem.group_inputs * w.itemsize).view(w.dtype)
        step = problem.taps * (problem.group_outputs if problem.kind == "transposed" else 1)
        target.kernel("pack").pack(
            w, packed, lanes, np.zeros(1, np.intp), problem.group_inputs, step, False, target
        )
        return packed, bias
