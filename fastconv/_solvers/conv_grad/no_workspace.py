"""The weight gradient of last resort: it is slow, but it needs no workspace."""

from collections.abc import Iterator
from math import prod

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._graph.graph import Node
from fastconv._heuristics import costs
from fastconv._heuristics.threads import Schedule, thread_balance, useful_threads
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import conv_of
from fastconv._solvers.conv.no_workspace import channels_of, row_cycles, tap_window, without_limit
from fastconv._solvers.conv_grad.partials import arguments_of
from fastconv._solvers.protocol import Planned, Solver


class NoWorkspaceWeights(Solver[ConvProblem, tuple[()], None]):
    """Each weight, and each bias, is a task."""

    name = "no_workspace"

    def why_not(self, problem: ConvProblem, machine: Machine) -> str | None:
        return without_limit(machine)

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[tuple[()]]:
        yield ()

    def cost(self, problem: ConvProblem, config: tuple[()], machine: Machine) -> float:
        rows, width = problem.batch * prod(problem.output[:2]), problem.output[2]
        return _tasks(problem) * rows * (2 * row_cycles(width) + costs.GRAD_SCALAR_CYCLES * width)

    def schedule(self, problem: ConvProblem, config: tuple[()], machine: Machine) -> Schedule[None]:
        workers = min(_tasks(problem), useful_threads(self.cost(problem, config, machine), machine))
        return Schedule(None, workers, 0, balance=thread_balance(_tasks(problem), workers))

    def lower(self, node: Node, plan: Planned[ConvProblem, tuple[()], None], program: Builder) -> None:
        problem, actual = plan.problem, conv_of(node)
        window, pixels = tap_window(problem).over(actual.size, actual.pad), (actual.batch, 1, *actual.output)
        module = program.module("conv_grad/no_workspace", problem.dtype)
        kernel = module.kernel(channels_of(problem), window, pixels)
        program.step(kernel, arguments_of(node), _tasks(problem), workers=plan.schedule.workers)


def _tasks(problem: ConvProblem) -> int:
    return problem.weight_count + problem.out_channels
