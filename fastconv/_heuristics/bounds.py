"""Quick lower bounds on cycles, so that planning need not work out solvers that cannot win."""

from math import prod

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.threads import round_up

#: No transposing copy takes less for one element.
_TRANSPOSE_CYCLES = 0.4


def peak_cycles(problem: ConvProblem, machine: Machine) -> float:
    """The direct sums, at two vector multiply-adds a cycle."""
    return problem.flops * problem.itemsize / (4 * machine.vector_bytes)


def lane_waste(problem: ConvProblem, machine: Machine) -> float:
    """The lanes used for each that works, when they run along one group's outputs."""
    return round_up(problem.group_outputs, machine.lanes(problem.itemsize)) / problem.group_outputs


def transposing_cycles(problem: ConvProblem, channels_inner: bool) -> float:
    """To bring x and y of a forward pass to and from a kernel's own order."""
    sides = ((problem.x_order, problem.in_channels), (problem.y_order, problem.out_channels))
    turned = sum(count for order, count in sides if order.channels_inner != channels_inner and count > 1)
    return _TRANSPOSE_CYCLES * turned * problem.batch * prod(problem.output)
