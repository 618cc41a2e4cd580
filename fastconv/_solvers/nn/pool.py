"""Max and average pooling, and their gradients. Each solver builds a `Program`, or two that run in turn."""

from abc import abstractmethod
from math import prod
from typing import Any, NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.pool import PoolProblem, window_cells
from fastconv._core.problem import WIDTH
from fastconv._heuristics.boxes import Box, Tiling, fit_cache, partition, work_share
from fastconv._heuristics.nn.pool import (
    PARTIAL_BYTES,
    PIECE_RUNS,
    ChannelPooling,
    GradientTiling,
    PieceTiling,
    PoolTiling,
    WidthPooling,
    spanned_cells,
)
from fastconv._heuristics.staging import bare_window
from fastconv._heuristics.threads import Schedule, burst_of
from fastconv._kernels.runtime.arrays import aligned_bytes
from fastconv._kernels.runtime.program import Program
from fastconv._solvers.conv.boxed import Boxes
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.routine import Array, Kernel, Step

#: Beyond this, the lines of `pool_width` would not stay in cache.
WIDEST = 4096
#: A window of more cells is several tasks, so that Ctrl-C is seen in time.
MOST_CELLS = 1 << 22
_NOT_EXACT = "computes in floats, which do not hold all 64-bit integers"


def _shared_job(problem: PoolProblem) -> dict[str, Any]:
    conv, (before, after) = problem.conv, problem.counted
    low, high = [-cells for cells in before], [a + b for a, b in zip(conv.size, after, strict=True)]
    is_mean = conv.kind.startswith("avg_pool")
    counts_all = before == conv.pad and all(
        conv.span(i, conv.output[i]) - conv.pad[i] <= high[i] for i in range(3)
    )
    return {
        "largest": not is_mean,
        "winners": conv.kind == "pool_winners",
        "counted": {"low": low, "high": high, "all": counts_all or not is_mean},
    }


class PoolSolver(Solver[PoolProblem, tuple[()]]):
    tiling: type[Tiling]

    def default_config(self, problem: PoolProblem, machine: Machine) -> tuple[()]:
        return ()

    def cost(self, problem: PoolProblem, config: tuple[()], machine: Machine) -> float:
        tiling = self.tiling(problem.conv, machine)
        cut = fit_cache(tiling)
        return cut.cycles * work_share(tiling, cut)

    def schedule(self, problem: PoolProblem, config: tuple[()], machine: Machine) -> Schedule:
        tiling = self.tiling(problem.conv, machine)
        cut = partition(tiling)
        scratch = tiling.layout(cut.box).scratch_bytes
        burst = burst_of(4 * cut.box_cycles)
        return Schedule(cut.workers, scratch, 0, burst, cut.balance, Boxes(cut.parts, cut.box))


class OneKernel(PoolSolver):
    @abstractmethod
    def kernel(self, job: dict[str, Any], tiling: Any, box: Box, target: Target) -> Kernel:
        """The kernel for boxes up to `box`. `job` has the constants that all pools share."""

    def build(self, problem: PoolProblem, config: tuple[()], target: Target) -> Program:
        tiling = self.tiling(problem.conv, target.machine)
        parts, box = target.schedule.blocks
        kernel = self.kernel(_shared_job(problem), tiling, box, target)
        step = Step(kernel, bare_window(problem.conv), tiling.extent, tiling.unit)
        return Program((step,), parts, tiling.channels_outer, target)


class ForwardPool(OneKernel):
    """Its kernel has its name."""

    def kernel(self, job: dict[str, Any], tiling: PoolTiling, box: Box, target: Target) -> Kernel:
        job.update(in_place=tiling.in_place, piecewise=tiling.piecewise, stepping=tiling.stepping)
        job.update(zip(("rows", "pitch"), tiling.lines(box), strict=True))
        job.update(zip(("staged", "lines", "columns", "sums"), tiling.layout(box).offsets, strict=True))
        kernel: Kernel = target.kernel(f"nn/{self.name}").kernel(job)
        return kernel


class PoolChannels(ForwardPool):
    """Lanes along channels."""

    name, tiling = "pool_channels", ChannelPooling

    def decline(self, problem: PoolProblem, machine: Machine) -> str | None:
        if (cells := window_cells(problem.conv)) > MOST_CELLS:
            return f"needs a window of at most {MOST_CELLS} cells, got {cells}"
        return _NOT_EXACT if problem.exact else None


class PoolWidth(ForwardPool):
    """Lanes along the width: for channels-first memory, and for few channels."""

    name, tiling = "pool_width", WidthPooling

    def decline(self, problem: PoolProblem, machine: Machine) -> str | None:
        conv = problem.conv
        if max(conv.span(2), conv.kernel[0] * conv.kernel[1]) > WIDEST:
            spans = conv.spatial((conv.span(0), conv.span(1), conv.span(2)))
            return f"needs a window of at most {WIDEST} rows and columns, got {spans}"
        if not WidthPooling(conv, machine).in_place and spanned_cells(conv) * conv.itemsize > machine.l2 // 2:
            return "would stage too large a window"
        return _NOT_EXACT if problem.exact else None


class _InTurn(NamedTuple):
    """Programs that share a workspace, which they get as their weights."""

    programs: tuple[Program, ...]
    shared_bytes: int

    def run(self, x: Array, y: Array, axes: bytes, packed: tuple[None, Array | None], post: None) -> None:
        shared = aligned_bytes(self.shared_bytes), packed[1]
        for program in self.programs:
            program.run(x, y, axes, shared, post)


class PoolPieces(PoolSolver):
    """Reduces fixed pieces of each window, then joins them. It takes what `pool_channels` does not."""

    name, tiling = "pool_pieces", PieceTiling

    def decline(self, problem: PoolProblem, machine: Machine) -> str | None:
        if problem.exact or window_cells(problem.conv) > MOST_CELLS:
            return None
        return f"needs a window of over {MOST_CELLS} cells, or 64-bit integers in x and out"

    def schedule(self, problem: PoolProblem, config: tuple[()], machine: Machine) -> Schedule:
        tiling = PieceTiling(problem.conv, machine)
        shared = prod(tiling.extent) * PARTIAL_BYTES if tiling.pieces > 1 else 0
        if shared >= 1 << 58:
            raise MemoryError(f"cannot allocate {shared} bytes for the pieces of the windows")
        return super().schedule(problem, config, machine)._replace(shared_bytes=shared)

    def build(self, problem: PoolProblem, config: tuple[()], target: Target) -> Program | _InTurn:
        tiling, module = PieceTiling(problem.conv, target.machine), target.kernel("nn/pool_pieces")
        outputs, parts = (*tiling.extent[:WIDTH], problem.conv.output[2]), target.schedule.blocks.parts
        job = _shared_job(problem)
        job.update(exact=problem.exact, pieces=tiling.pieces, runs=PIECE_RUNS, extent=outputs)

        def program(kernel: Kernel, extent: tuple[int, ...]) -> Program:
            step = Step(kernel, bare_window(problem.conv), extent, tiling.unit)
            return Program((step,), tuple(map(min, parts, extent)), False, target)

        if tiling.pieces == 1:
            return program(module.whole(job), outputs)
        programs = program(module.reducing(job), tiling.extent), program(module.joining(job), outputs)
        return _InTurn(programs, target.schedule.shared_bytes)


class PoolGradient(OneKernel):
    """Its problem is the pool's own. Its program takes dy as x, dx as y, and any winners as an operand."""

    name, tiling = "pool_gradient", GradientTiling

    def decline(self, problem: PoolProblem, machine: Machine) -> str | None:
        return None

    def kernel(self, job: dict[str, Any], tiling: Tiling, box: Box, target: Target) -> Kernel:
        job.update(outputs=tiling.problem.output, shares=tiling.layout(box).offsets[1])
        kernel: Kernel = target.kernel("nn/pool_gradient").channel_lanes(job)
        return kernel
