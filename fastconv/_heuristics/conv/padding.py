"""How much of a layer's work is on zero padding, and whether leaving that out pays."""

from functools import lru_cache
from math import prod

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics import costs
from fastconv._heuristics.long_sums import may_skip_padding
from fastconv._heuristics.threads import ceil_div

#: The taps along an axis that are looked at; a longer kernel is sampled.
_MOST_TAPS = 16


def _is_padded(problem: ConvProblem, axis: int) -> bool:
    pad = problem.pad[axis]
    return pad > 0 or problem.span(axis, problem.output[axis]) - pad > problem.size[axis]


def reads_padding(problem: ConvProblem) -> bool:
    return _is_padded(problem, 2) or _is_padded(problem, 1) or _is_padded(problem, 0)


@lru_cache(maxsize=8)
def real_taps(problem: ConvProblem) -> tuple[float, float]:
    """The share of the products that are not with zero padding, and the share of the taps that have any."""
    products = taps = 1.0
    for axis in range(3) if problem.mode == "zeros" else ():
        if _is_padded(problem, axis):
            size, outputs, stride = problem.size[axis], problem.output[axis], problem.stride[axis]
            kernel, dilation, pad = problem.kernel[axis], problem.dilation[axis], problem.pad[axis]
            cells = range(-pad, kernel * dilation - pad, dilation * ceil_div(kernel, _MOST_TAPS))
            readers = [min(outputs, -((cell - size) // stride)) + min(0, cell) // stride for cell in cells]
            used = [count for count in readers if count > 0]
            products *= sum(used) / (len(cells) * outputs)
            taps *= len(used) / len(cells)
    return products, taps


def should_skip(problem: ConvProblem, machine: Machine) -> bool:
    """Whether the products saved outweigh loading and storing the sums for each tap."""
    products, taps = real_taps(problem)
    if products > 0.95 or not may_skip_padding(problem):
        return False
    pixels = min(100, problem.batch * prod(problem.output))
    sums = pixels * ceil_div(problem.group_outputs, machine.lanes(problem.itemsize))
    whole = sums * problem.group_inputs / costs.FMAS_PER_CYCLE
    lone = whole + sums * costs.RELOAD_CYCLES + costs.DENSE_PIXEL_CYCLES * pixels
    return products * lone + taps * costs.LONE_TAP_CYCLES < 0.97 * whole
