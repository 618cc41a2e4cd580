"""Resampling by a ratio of whole numbers, with an FIR filter."""

from collections.abc import Iterator
from typing import cast

from fastconv._core.machine import Machine
from fastconv._graph.graph import Node
from fastconv._graph.ops.filters import Resample
from fastconv._heuristics.filters import polyphase
from fastconv._heuristics.filters.polyphase import Blocks
from fastconv._heuristics.filters.problem import PolyphaseProblem
from fastconv._heuristics.threads import Schedule, ceil_div
from fastconv._solvers.builder import Builder
from fastconv._solvers.protocol import Planned, Solver


class Polyphase(Solver[PolyphaseProblem, tuple[()], Blocks]):
    name = "polyphase"

    def configs(self, problem: PolyphaseProblem, machine: Machine) -> Iterator[tuple[()]]:
        yield ()

    def cost(self, problem: PolyphaseProblem, config: tuple[()], machine: Machine) -> float:
        return polyphase.cycles(problem, machine)

    def schedule(self, problem: PolyphaseProblem, config: tuple[()], machine: Machine) -> Schedule[Blocks]:
        return polyphase.schedule(problem, machine)

    def lower(self, node: Node, plan: Planned[PolyphaseProblem, tuple[()], Blocks], program: Builder) -> None:
        x, h, shift, blocks = (
            node.input(0),
            node.input(1),
            cast(Resample, node.op).shift,
            plan.schedule.blocks,
        )
        signals, outputs, channels, up, down, taps = cast(PolyphaseProblem, node.problem)
        module = program.module("filters/polyphase", "float64")
        chain = polyphase.chain(ceil_div(taps, up), node.outputs[0].dtype.char == "d")
        kernel = module.polyphase(
            x.shape[1], outputs, channels, up, down, shift, taps, chain, blocks._asdict()
        )
        tasks = signals * ceil_div(outputs, blocks.periods * up) * ceil_div(channels, blocks.channels)
        program.flush_denormals = False  # SciPy keeps them
        workers, scratch = plan.schedule.workers, plan.schedule.scratch_bytes
        program.step(kernel, [x, node.outputs[0], h], tasks, workers=workers, scratch_bytes=scratch)
