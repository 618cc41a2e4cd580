"""The base of the weight-gradient solvers, which sum bands of pixels into partials."""

from abc import abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple, TypeVar

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import LONGEST_BOX_CYCLES, Box, Layout, Partition, partition, work_share
from fastconv._heuristics.conv_grad.partials import Band, ShareTiling
from fastconv._heuristics.threads import CACHE_LINE, Schedule, burst_of, ceil_div, round_up
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.routine import Array

C = TypeVar("C")

#: Takes x, dy, their axes, and dw and dbias to fill: both five-dimensional, with the outputs first.
WeightsRoutine = Callable[[Array, Array, bytes, Array, Array], None]
#: The addresses of a kernel's two functions, and its constants.
ShareKernel = tuple[int, int, bytes]


class Shares(NamedTuple):
    """How the work is cut. A task sums one partial of a share of dw."""

    partials: int
    band: Band
    share: tuple[int, ...]  #: groups, inputs and outputs
    round_bands: int  #: bands between two looks for Ctrl-C


class PartialSolver(Solver[ConvProblem, C]):
    @abstractmethod
    def tiling(self, problem: ConvProblem, config: C, machine: Machine) -> ShareTiling: ...

    @abstractmethod
    def kernel(self, tiling: Any, box: Box, layout: Layout, target: Target) -> ShareKernel: ...

    def cost(self, problem: ConvProblem, config: C, machine: Machine) -> float:
        tiling, cut = _fitted(self, problem, config, machine)
        return cut.cycles * work_share(tiling, cut)

    def schedule(self, problem: ConvProblem, config: C, machine: Machine) -> Schedule:
        if machine.threads <= 2:  # the tiling for one thread serves
            tiling, cut = _fitted(self, problem, config, machine.alone())
        else:
            tiling = self.tiling(problem, config, machine)
            cut = tiling.team_cut()
        cut = partition(tiling, start=cut, threads=machine.threads)
        bands = ceil_div(tiling.bands, tiling.partials)
        round_bands = min(bands, max(1, int(bands * LONGEST_BOX_CYCLES / cut.box_cycles)))
        shares = Shares(tiling.partials, tiling.band, cut.box[1:4], round_bands)
        scratch, sums = tiling.layout(cut.box).scratch_bytes, _sums_bytes(tiling, cut.box)
        burst = burst_of(cut.box_cycles * round_bands / bands)
        pieces = prod(tiling.most_parts())
        if _is_one_task(tiling, shares):
            return Schedule(cut.workers, scratch + sums, 0, burst, cut.balance, shares, pieces)
        tasks = prod(map(ceil_div, tiling.extent, cut.box))
        return Schedule(cut.workers, scratch, tasks * sums, burst, cut.balance, shares, pieces)

    def build(self, problem: ConvProblem, config: C, target: Target) -> WeightsRoutine:
        tiling, shares = self.tiling(problem, config, target.machine), target.schedule.blocks
        box = (1, *shares.share, 1)
        layout, module = tiling.layout(box), target.kernel("conv_grad/partials")
        blocks = {
            "pixels": (problem.batch, 1, *problem.output),
            "band": (shares.band[0], 1, *shares.band[1:]),
            "channels": tiling.extent[1:4],
            "share": shares.share,
            "partials": shares.partials,
            "elements": _sums_bytes(tiling, box) // problem.itemsize,
            "round_bands": shares.round_bands,
            "run_bands": tiling.run_bands,
            "own_sums": layout.scratch_bytes if _is_one_task(tiling, shares) else -1,
            "in_channels": problem.group_inputs,
            "out_channels": problem.group_outputs,
        }
        kernel = self.kernel(tiling, box, layout, target)
        return partial(module.run, module.blocks_of(blocks), kernel, layout.window, target)


@lru_cache(maxsize=8)
def _fitted(
    solver: PartialSolver[Any], problem: ConvProblem, config: Any, machine: Machine
) -> tuple[ShareTiling, Partition]:
    """Costing a solver finds this cut, and scheduling it starts from it."""
    tiling = solver.tiling(problem, config, machine)
    return tiling, tiling.first_cut()


def _sums_bytes(tiling: ShareTiling, box: Box) -> int:
    return round_up(tiling.elements(box) * tiling.itemsize, CACHE_LINE) * (2 if tiling.run_bands else 1)


def _is_one_task(tiling: ShareTiling, shares: Shares) -> bool:
    """Whether one task makes all of a share, whose sums then never leave its scratch."""
    return shares.partials == 1 and shares.round_bands == tiling.bands
