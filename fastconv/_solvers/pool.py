"""Max and average pooling, and their gradients. Each solver builds a `Program`."""

from abc import abstractmethod
from typing import Any

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import Box, Tiling, deal, fit_cache, work_share
from fastconv._heuristics.pool import ChannelPooling, GradientTiling, PoolTiling, WidthPooling, window_cells
from fastconv._heuristics.staging import bare_window
from fastconv._heuristics.threads import Schedule, burst_of
from fastconv._kernels.program import Program
from fastconv._solvers.boxed import Boxes
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.routine import Kernel, Step

#: Beyond this, the lines of `pool_width` would not stay in cache, nor their sums accurate.
WIDEST = 4096


class PoolSolver(Solver[ConvProblem, tuple[()]]):
    tiling: type[Tiling]

    @abstractmethod
    def kernel(self, tiling: Any, box: Box, target: Target) -> Kernel:
        """The kernel for boxes up to `box`."""

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        return None

    def default_config(self, problem: ConvProblem, machine: Machine) -> tuple[()]:
        return ()

    def cost(self, problem: ConvProblem, config: tuple[()], machine: Machine) -> float:
        tiling = self.tiling(problem, machine)
        cut = fit_cache(tiling)
        return cut.cycles * work_share(tiling, cut)

    def schedule(self, problem: ConvProblem, config: tuple[()], machine: Machine) -> Schedule:
        tiling = self.tiling(problem, machine)
        cut = deal(tiling)
        scratch = tiling.layout(cut.box).scratch_bytes
        burst = burst_of(4 * cut.box_cycles)
        return Schedule(cut.workers, scratch, 0, burst, cut.balance, Boxes(cut.parts, cut.box))

    def build(self, problem: ConvProblem, config: tuple[()], target: Target) -> Program:
        tiling = self.tiling(problem, target.machine)
        parts, box = target.schedule.blocks
        step = Step(self.kernel(tiling, box, target), bare_window(problem), tiling.extent, tiling.unit)
        return Program((step,), parts, tiling.channels_outer, target)


class ForwardPool(PoolSolver):
    entry: str  #: in pool.pyx

    def kernel(self, tiling: PoolTiling, box: Box, target: Target) -> Kernel:
        problem = tiling.problem
        job = {
            "largest": problem.kind != "avg_pool",
            "winners": problem.kind == "pool_winners",
            "in_place": tiling.in_place,
            "piecewise": tiling.piecewise,
            "stepping": tiling.stepping,
            "taps": problem.taps,
        }
        job.update(zip(("rows", "pitch"), tiling.lines(box), strict=True))
        job.update(zip(("staged", "lines", "sums"), tiling.layout(box).offsets, strict=True))
        kernel: Kernel = getattr(target.kernel("pool"), self.entry)(job)
        return kernel


class PoolChannels(ForwardPool):
    """Lanes along channels. It takes every problem."""

    name, tiling, entry = "pool_channels", ChannelPooling, "channel_lanes"


class PoolWidth(ForwardPool):
    """Lanes along the width: for channels-first memory, and for few channels."""

    name, tiling, entry = "pool_width", WidthPooling, "width_lanes"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        rows = problem.kernel[0] * problem.kernel[1]
        if max(problem.kernel[2], rows) > WIDEST:
            return f"needs a window of at most {WIDEST} rows and columns, got {problem.kernel}"
        staged = not WidthPooling(problem, machine).in_place
        if staged and window_cells(problem) * problem.itemsize > machine.l2 // 2:
            return "would stage too large a window"
        return None


class PoolGradient(PoolSolver):
    """Its problem is the pool's own. Its program takes dy as x, dx as y, and any winners as an operand."""

    name, tiling = "pool_gradient", GradientTiling

    def kernel(self, tiling: Tiling, box: Box, target: Target) -> Kernel:
        job = {"largest": tiling.problem.kind == "max_pool_gradient", "outputs": tiling.problem.output}
        kernel: Kernel = target.kernel("pool_gradient").channel_lanes(job)
        return kernel
