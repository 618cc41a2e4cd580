"""Size classes: the sizes that share one plan.

A plan is made for the largest problem of a class, never for the first that happens to come, so the bits of a
result do not depend on earlier calls. Every other member has no larger boxes, and needs no more scratch.
"""

from collections.abc import Mapping

from fastconv._core.problem import BATCH, DEPTH, ConvProblem, IntegerProblem, triple
from fastconv._core.rnn import RnnProblem
from fastconv._core.sizes import fixed, interval_of, is_elastic
from fastconv._heuristics.threads import ceil_div, round_up

#: A class ends at a size with so many significant bits: 7, 8, 10, 12, 14, 16, 20 and so on. That is four to
#: each doubling, and the usual sizes of images are the largest of their classes.
SIGNIFICANT_BITS = 3
_NONE: Mapping[int, int] = {}


def _interval(size: int) -> tuple[int, int]:
    if size <= 1 << SIGNIFICANT_BITS:
        return size, size
    width = 1 << (size - 1).bit_length() - SIGNIFICANT_BITS
    largest = ceil_div(size, width) * width
    return largest - width + 1, largest


def largest_like(size: int) -> int:
    """The largest size of its class."""
    return interval_of(size, _interval)[1]


def _octave(size: int) -> tuple[int, int]:
    largest = 1 << (size - 1).bit_length()
    return largest // 2 + 1, largest


def next_power_of_two(size: int) -> int:
    """The largest size of a wider class, for passes whose plans change little with the size."""
    return interval_of(size, _octave)[1]


def _least_like(size: int) -> int:
    return interval_of(size, _interval)[0]


def nominal_forward(problem: ConvProblem, extents: Mapping[int, int] = _NONE) -> ConvProblem:
    """It has at least every member's outputs and cells that are read, and padding on the same axes.

    The axes in `extents` get those, and are held to no class.
    """
    sizes, outputs, pads = [], [], []
    for axis, stride in enumerate(fixed(problem.stride)):
        before = problem.pad[axis]
        after = problem.span(axis, problem.output[axis]) - before - problem.size[axis]
        # With a stride, the padding follows the size modulo that.
        if stride > 1 and DEPTH + axis in extents and problem.kernel[axis] > 1:
            before, after = 1 if is_elastic(before) else before, 1
        elif stride > 1:
            before, after = _least_like(before), _least_like(after) if before == 0 and after > 0 else 0
        outputs.append(extents.get(DEPTH + axis) or largest_like(problem.output[axis]))
        pads.append(int(before))
        sizes.append(max(1, problem.span(axis, outputs[-1]) - pads[-1] - int(after)))
    problem = problem._replace(size=triple(sizes), output=triple(outputs), pad=triple(pads))
    return fixed(problem._replace(batch=extents.get(BATCH) or largest_like(problem.batch)))


def nominal_transposed(problem: ConvProblem, extents: Mapping[int, int] = _NONE) -> ConvProblem:
    """It is longer by whole strides, so it has the same stride phases, each longer by as much as its x."""
    sizes, outputs = [], []
    for axis, stride in enumerate(fixed(problem.stride)):
        cells = ceil_div(problem.output[axis], stride)
        largest = extents.get(DEPTH + axis) or largest_like(cells)
        sizes.append(largest + int(problem.size[axis] - cells))
        outputs.append(largest * stride + int(problem.output[axis] - cells * stride))
    problem = problem._replace(size=triple(sizes), output=triple(outputs))
    return fixed(problem._replace(batch=extents.get(BATCH) or largest_like(problem.batch)))


def _long_sequences(steps: int) -> tuple[int, int]:
    largest = max(256, 1 << round_up((steps - 1).bit_length(), 4))
    return 5 if largest == 256 else largest // 16 + 1, largest


def nominal_rnn(problem: RnnProblem) -> RnnProblem:
    """A network's classes are wider."""
    steps, batch = problem.steps, problem.batch
    steps = interval_of(steps, _long_sequences)[1] if is_elastic(steps) and steps > 4 else largest_like(steps)
    batch = next_power_of_two(batch) if is_elastic(batch) and batch > 1 else largest_like(batch)
    return problem._replace(steps=steps, batch=batch)


def nominal_integer(problem: IntegerProblem) -> IntegerProblem:
    nominal = nominal_transposed if problem.conv.kind == "transposed" else nominal_forward
    return problem._replace(conv=nominal(problem.conv))
