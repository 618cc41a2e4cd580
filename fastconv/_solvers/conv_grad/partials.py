"""The base of the weight-gradient solvers, which sum bands of pixels into partials and then add those up."""

from collections.abc import Callable
from math import prod
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._graph.graph import Node
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.boxes import Box, partition, work_share
from fastconv._heuristics.conv_grad.partials import Band, ShareTiling
from fastconv._heuristics.threads import LONGEST_TASK_CYCLES, Schedule, ceil_div, round_up, useful_threads
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import Params, conv_of
from fastconv._solvers.nn.elementwise import sweep
from fastconv._solvers.protocol import C, Planned, Solver

T = TypeVar("T", bound=ShareTiling)


class Shares(NamedTuple):
    """How the work is cut. A task sums one partial of a share of dw."""

    partials: int
    band: Band
    share: tuple[int, ...]  #: groups, inputs and outputs
    round_bands: int  #: bands between two looks for Ctrl-C


def arguments_of(node: Node) -> list[Value]:
    """x and dy with the five axes, dw with its own five, and dbias."""
    dw, dbias = node.outputs
    five = TensorSpec.dense((*dw.shape[:2], *conv_of(node).kernel), dw.dtype)
    return [*(node.input(i).on_axes(node.axes) for i in range(2)), dw.view(five.shape, five.strides), dbias]


def fill_with_zeros(node: Node, program: Builder) -> None:
    for output in node.outputs:
        sweep(program, Value.number(0), output, node.problem.dtype)


def is_spoiled(node: Node, program: Builder) -> Value:
    """A transform spreads a NaN or an infinity over taps that never met it."""
    dw, flag = node.outputs[0], Value.new(TensorSpec.dense((), np.dtype(np.int32)))
    count = prod(dw.shape)
    tasks = useful_threads(count / program.machine.lanes(dw.dtype.itemsize), program.machine)
    kernel = program.module("conv_grad/partial_sums", node.problem.dtype).finding_non_finite(count, tasks)
    program.step(kernel, [dw.view([count], [dw.dtype.itemsize]), flag], tasks, workers=tasks, rounds=2)
    return flag


class PartialSolver(Solver[ConvProblem, C, Shares], Generic[C, T]):
    tiling: Callable[[ConvProblem, C, Machine], T]
    #: The kernel module that provides a `ShareKernel`, and the names of its buffers in scratch.
    module: ClassVar[str]
    buffers: ClassVar[tuple[str, ...]] = ("staged", "panels", "tables")

    def params(self, tiling: T, box: Box) -> Params:
        """The kernel's constants, but for its buffers."""
        return {}

    def cost(self, problem: ConvProblem, config: C, machine: Machine) -> float:
        tiling = self.tiling(problem, config, machine)
        cut = tiling.first_cut()
        return cut.cycles * work_share(tiling, cut)

    def schedule(self, problem: ConvProblem, config: C, machine: Machine) -> Schedule[Shares]:
        tiling = self.tiling(problem, config, machine if machine.threads > 2 else machine.alone())
        start = tiling.team_cut() if machine.threads > 2 else tiling.first_cut()
        cut, bands = partition(tiling, 1, start, machine.threads), ceil_div(tiling.bands, tiling.partials)
        round_bands = max(1, int(bands * LONGEST_TASK_CYCLES / cut.box_cycles))
        round_bands = min(bands, round_up(round_bands, tiling.run_bands or 1))
        sums = tiling.sums_bytes(cut.box)
        scratch = tiling.layout(cut.box).scratch_bytes + sums * bool(tiling.run_bands)
        shared = sums * prod(map(ceil_div, tiling.extent, cut.box))
        if round_bands == tiling.bands:  # one task makes all of a share, whose sums stay in its scratch
            scratch, shared = scratch + sums, 0
        shares = Shares(tiling.partials, tiling.band, cut.box[1:4], round_bands)
        return Schedule(shares, cut.workers, scratch, shared, cut.balance, prod(tiling.most_parts()))

    def lower(self, node: Node, plan: Planned[ConvProblem, C, Shares], program: Builder) -> None:
        problem, config, ((partials, _, share, round_bands), workers, scratch, shared, *_), machine = plan
        tiling, box, actual = self.tiling(problem, config, machine), (1, *share, 1), conv_of(node)
        layout, shares = tiling.layout(box), prod(map(ceil_div, tiling.extent[1:4], share))
        blocks = {
            "channels": tiling.extent[1:4],
            "share": share,
            "shares": shares,
            "partials": partials,
            "elements": tiling.sums_bytes(box) // problem.itemsize,
            "round_bands": round_bands,
            "run_bands": tiling.run_bands,
            "run_sums": layout.scratch_bytes,
            "own_sums": -1 if shared else scratch - tiling.sums_bytes(box),
            "in_channels": problem.group_inputs,
            "out_channels": problem.group_outputs,
        }
        module = program.module(self.module, problem.dtype)
        params = self.params(tiling, box) | dict(zip(self.buffers, layout.offsets, strict=True))
        window = layout.window.over(tiling.cells_read(actual), actual.pad)
        images, *image = tiling.band_of(actual)
        pixels, band = (actual.batch, 1, *actual.output), (images, 1, *image)
        summing, reducing = program.module("conv_grad/partial_sums", problem.dtype).kernels(
            module, module.job_of(params), blocks, window, pixels, band, prod(map(ceil_div, pixels, band))
        )
        args = [*arguments_of(node), program.temporary(shared) if shared else None]
        rounds = ceil_div(tiling.bands, partials * round_bands)
        program.step(summing, args, partials * shares, workers=workers, scratch_bytes=scratch, rounds=rounds)
        if shared:
            program.step(reducing, args, shares, workers=min(workers, shares), scratch_bytes=scratch)
