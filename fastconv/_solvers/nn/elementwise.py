"""Takes an array, or a bias alone, through post-ops."""

from math import prod

from fastconv._core.machine import Machine
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, ConvProblem
from fastconv._heuristics.boxes import Box, Layout, Tiling, lay_out, partition
from fastconv._heuristics.staging import bare_window
from fastconv._heuristics.threads import Schedule, burst_of
from fastconv._kernels.runtime.program import Program
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.routine import Step

#: The kernel keeps a box of this many elements on its stack, so that any workspace limit can be met.
STACK_BOX = 64


class _Tiling(Tiling):
    def __init__(self, problem: ConvProblem, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.extent = (problem.batch, problem.out_channels, *problem.output)
        self.budget = machine.l2 // 16
        if not problem.y_order.channels_inner:
            self.order, self.channels_outer = (BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH), problem.batch == 1
            self.unit = (1, 1, 1, 1, self.lanes)

    def floor(self) -> Box:
        return self.unit

    def footprint(self, box: Box) -> int:
        return prod(box) * self.itemsize

    def layout(self, box: Box) -> Layout:
        return lay_out(bare_window(self.problem), self.footprint(box) if prod(box) > STACK_BOX else 0)

    def cycles(self, box: Box) -> float:
        return prod(box) * 8 / self.lanes


class Pointwise(Solver[ConvProblem, bool]):
    """Its config says whether the values come from the bias, in place of x. It builds a `Program`."""

    name = "pointwise"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        return None

    def default_config(self, problem: ConvProblem, machine: Machine) -> bool:
        return problem.kind == "bias"

    def cost(self, problem: ConvProblem, config: bool, machine: Machine) -> float:
        tiling = _Tiling(problem, machine)
        return tiling.cycles(tiling.extent)

    def schedule(self, problem: ConvProblem, config: bool, machine: Machine) -> Schedule:
        tiling = _Tiling(problem, machine)
        cut = partition(tiling)
        scratch = tiling.layout(cut.box).scratch_bytes
        return Schedule(cut.workers, scratch, 0, burst_of(8 * cut.box_cycles), cut.balance, cut)

    def build(self, problem: ConvProblem, config: bool, target: Target) -> Program:
        tiling = _Tiling(problem, target.machine)
        job = {"from_bias": config, "planar": not problem.y_order.channels_inner}
        step = Step(
            target.kernel("primitives/epilogue").pointwise(job),
            bare_window(problem),
            tiling.extent,
            tiling.unit,
        )
        return Program((step,), target.schedule.blocks.parts, tiling.channels_outer, target)


def program_within(problem: ConvProblem, from_bias: bool, target: Target) -> Program:
    """What fills all of a problem's y from its bias or from x, within the scratch and team of `target`."""
    solver = Pointwise()
    schedule = target.schedule
    machine = target.machine._replace(threads=schedule.workers, workspace_limit=schedule.workspace_bytes)
    schedule = solver.schedule(problem, from_bias, machine)
    team = target.team if schedule.workers > 1 else 1
    return solver.build(problem, from_bias, target._replace(schedule=schedule, team=team))
