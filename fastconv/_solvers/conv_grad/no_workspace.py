"""The weight gradient of last resort: it is slow, but it needs no workspace."""

from functools import partial

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.threads import Schedule, burst_of, thread_balance, useful_threads
from fastconv._solvers.conv_grad.partials import WeightsRoutine
from fastconv._solvers.protocol import Solver, Target


class PlainWeights(Solver[ConvProblem, tuple[()]]):
    """Each weight, and each bias, is a task."""

    name = "no_workspace"

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        return without_limit(machine)

    def default_config(self, problem: ConvProblem, machine: Machine) -> tuple[()]:
        return ()

    def cost(self, problem: ConvProblem, config: tuple[()], machine: Machine) -> float:
        depth, height, width = problem.output
        return _sums(problem) * problem.batch * depth * height * (2 * row_cycles(width) + 4 * width)

    def schedule(self, problem: ConvProblem, config: tuple[()], machine: Machine) -> Schedule:
        cycles, tasks = self.cost(problem, config, machine), _sums(problem)
        workers = min(tasks, useful_threads(cycles, machine))
        return Schedule(workers, 0, 0, burst_of(cycles / tasks), thread_balance(tasks, workers))

    def build(self, problem: ConvProblem, config: tuple[()], target: Target) -> WeightsRoutine:
        whole = {"start": (0,) * 5, "count": (problem.batch, 1, *problem.output)}
        return partial(
            target.kernel("conv/no_workspace").weights, _job(problem), whole, tap_window(problem), target
        )


def _sums(problem: ConvProblem) -> int:
    return problem.weight_count + problem.out_channels


def _job(problem: ConvProblem) -> dict[str, int]:
    return {"in_channels": problem.group_inputs, "out_channels": problem.group_outputs}
