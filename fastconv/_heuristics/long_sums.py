"""Limits that keep a sum's rounding error within 1e-4 of the sum of its terms' magnitudes."""

from math import prod

from fastconv._core.problem import ConvProblem
from fastconv._heuristics.threads import ceil_div

#: The most additions that one term goes through, as in long_sums.pxd. Each can lose 2**-24 in float32.
LONGEST_CHAIN = 1536
#: The few further additions that still stay within the bound.
SPARE_ADDITIONS = 128
#: No config has a smaller `depth_block`, unless the whole sum is shorter.
_LEAST_BLOCK = 32


def may_skip_padding(problem: ConvProblem) -> bool:
    """Whether taps can be added one by one: each block of a tap's channels is one more addition."""
    additions = problem.taps * ceil_div(problem.group_inputs, _LEAST_BLOCK)
    return problem.taps * problem.group_inputs <= LONGEST_CHAIN or additions <= LONGEST_CHAIN // 2


def may_scatter(problem: ConvProblem) -> bool:
    """Whether each tap's sum over the channels can be added to the output in turn."""
    is_strided = problem.kind == "transposed" and problem.dilation == (1, 1, 1)
    taps = prod(map(ceil_div, problem.kernel, problem.stride)) if is_strided else problem.taps
    return taps + min(problem.group_inputs, LONGEST_CHAIN) <= LONGEST_CHAIN + SPARE_ADDITIONS
