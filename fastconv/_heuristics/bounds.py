"""Quick lower bounds on cycles, so that planning need not work out solvers that cannot win."""

from math import prod

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.conv.dense import PLANAR_PENALTY, SUM_CYCLES, TAP_CYCLES
from fastconv._heuristics.conv.padding import real_taps
from fastconv._heuristics.threads import round_up

#: For each row of a tile that is one vector wide, which the decoder bounds.
_NARROW_TERM = 0.64


def peak_cycles(problem: ConvProblem, machine: Machine) -> float:
    """The direct sums, at two vector multiply-adds a cycle."""
    return problem.flops * problem.itemsize / (4 * machine.vector_bytes)


def transposing_cycles(problem: ConvProblem, channels_inner: bool, machine: Machine) -> float:
    """To bring x and y of a forward pass to and from a kernel's own order."""
    turned = 0
    if problem.x_order.channels_inner != channels_inner and problem.in_channels > 1:
        turned = problem.in_channels
    if problem.y_order.channels_inner != channels_inner and problem.out_channels > 1:
        turned += problem.out_channels
    if not turned:
        return 0
    each = min(1.3, 0.1 + 6 / machine.lanes(problem.itemsize))
    return each * turned * problem.batch * prod(problem.output)


def _sizes(problem: ConvProblem, machine: Machine) -> tuple[int, int, int, int, int]:
    """The lanes, a group's inputs and outputs, the taps, and the pixels of all groups."""
    groups, lanes = problem.groups, machine.vector_bytes // problem.itemsize
    pixels = groups * problem.batch * prod(problem.output)
    return lanes, problem.in_channels // groups, problem.out_channels // groups, prod(problem.kernel), pixels


def dense_channels(problem: ConvProblem, machine: Machine) -> float:
    lanes, inputs, outputs, taps, pixels = _sizes(problem, machine)
    vectors = -(-outputs // lanes)
    terms = inputs * taps * real_taps(problem)[0]
    total = pixels * vectors * (terms * (_NARROW_TERM if vectors == 1 else 0.5) + SUM_CYCLES)
    return total + (transposing_cycles(problem, True, machine) if problem.groups == 1 else 0)


def dense_pixels(problem: ConvProblem, machine: Machine) -> float:
    lanes, inputs, outputs, taps, pixels = _sizes(problem, machine)
    loads = (1 if taps == 1 else 1 + machine.vector_bytes / 48) / 1.8
    vector = inputs * (taps * max(outputs / 2, loads) + 2) + outputs * (SUM_CYCLES + taps * TAP_CYCLES / 20)
    total = pixels / lanes * vector + 900 * problem.groups
    if problem.groups == 1 and problem.x_order.channels_inner:
        total += transposing_cycles(problem, False, machine) - pixels / lanes * inputs * 2
    return PLANAR_PENALTY * total


def depthwise_channels(problem: ConvProblem, machine: Machine) -> float:
    """Forward, or the weight gradient."""
    waste = round_up(problem.out_channels, machine.lanes(problem.itemsize)) / problem.out_channels
    return peak_cycles(problem, machine) * waste + transposing_cycles(problem, True, machine)


def depthwise_width(problem: ConvProblem, machine: Machine) -> float:
    lanes, _, outputs, taps, pixels = _sizes(problem, machine)
    vectors = pixels / min(lanes, problem.output[2])
    return PLANAR_PENALTY * (
        vectors * outputs * (taps / 2 + 3.5) + transposing_cycles(problem, False, machine)
    )


def gemm_weights(problem: ConvProblem, machine: Machine) -> float:
    """With lanes along outputs or inputs, whichever is less, and with both operands staged."""
    lanes, inputs, outputs, taps, pixels = _sizes(problem, machine)
    along_outputs = inputs * taps * max(_NARROW_TERM, outputs / lanes / 2)
    along_inputs = (
        taps // problem.kernel[2] * max(4, outputs * max(1, inputs * problem.kernel[2] / lanes) / 2)
    )
    term = min(along_outputs, along_inputs)
    return pixels * (term + (inputs + outputs) * 2 / lanes)


def width_weights(problem: ConvProblem, machine: Machine) -> float:
    lanes, inputs, outputs, taps, pixels = _sizes(problem, machine)
    loads = (inputs * taps + 1) * (1 + machine.vector_bytes / 32) / 1.7
    vectors = pixels / min(lanes, problem.output[2])
    return vectors * outputs * loads + transposing_cycles(problem, False, machine)
