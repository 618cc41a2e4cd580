"""Elastic plans, which serve the open sizes of a network over a wide range.

Compiling a network takes several of its runs, so one program must serve far more than a size class. The
solver and the config are those of a *typical* problem, which is the same for all of these sizes, so the bits
still do not depend on earlier calls. The schedule changes no bits. It is made for the *present* size, and
formulas then add or remove parts as the size changes.
"""

from collections.abc import Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple

from fastconv._core.problem import BATCH, DEPTH, ConvProblem, IntegerProblem
from fastconv._core.sizes import greater, interval_of, is_elastic, is_streamed, peek
from fastconv._heuristics import costs
from fastconv._heuristics.long_sums import LONGEST_CHAIN
from fastconv._heuristics.size_classes import nominal_forward, nominal_transposed
from fastconv._heuristics.threads import ceil_div, round_up

#: The symbolic extent of each elastic axis.
Extents = Mapping[int, int]

#: Layers with more taps or a longer stride are planned by size class: the FFT may suit them, or they may
#: stage far more than the input holds.
MOST_TAPS, LONGEST_STRIDE = 128, 16
TYPICAL_PIXELS = 56 * 56
#: With more bytes of weights, the best solver for a kernel of several axes depends on how many pixels share
#: them. These are the most pixels of each class, and its typical ones.
HEAVY_BYTES, HEAVY_CLASSES = 1 << 20, ((24, 16), (100, 64), (400, 256))
#: A schedule serves so many times more or less work: a convolution's, and that of other layers.
CONV_RANGE, OTHER_RANGE = 16, 256
#: A layer with fewer outputs for a stream's chunk sums directly, so that it is elastic from two outputs on.
#: A layer that streams alone compiles quickly, and so may be transformed sooner.
SHORT_CHUNK, SHORT_CHUNK_ALONE = 512, 128


def steady_outputs(kernel: int, dilation: int) -> int:
    """From so many outputs on, Winograd cuts an axis of the kernel in the same way."""
    return (3 if kernel == 1 else 6 if kernel <= 3 else 24) * dilation


def present_extent(size: int) -> int:
    """The size that a schedule is made for. A stream's few cells get boxes that have room for more."""
    return max(peek(size), min(32, max(8, 2 * peek(size)))) if is_streamed(size) else peek(size)


def elastic_extents(problem: ConvProblem) -> dict[int, int]:
    """Those of a transposed pass count the cells of a stride phase, and its phases must be alike."""
    sizes, is_forward = (problem.batch, *problem.output), problem.kind != "transposed"
    if not any(map(is_elastic, sizes)):
        return {}
    if problem.taps > MOST_TAPS or max(problem.stride) > LONGEST_STRIDE:
        steps = (1, 1, 1) if is_forward else problem.stride
        cells = map(ceil_div, problem.output, steps)
        if not any(is_streamed(count) and count < SHORT_CHUNK for count in cells):
            return {}
    kernels = problem.kernel
    if not is_forward:
        is_uneven = any(kernel % stride for kernel, stride in zip(kernels, problem.stride, strict=True))
        is_long = problem.taps * problem.group_inputs > LONGEST_CHAIN
        if problem.mode != "zeros" or problem.dilation != (1, 1, 1) or (is_uneven and is_long):
            return {}
    extents = {BATCH: problem.batch} if is_elastic(problem.batch) and problem.batch > 1 else {}
    for i, (size, kernel, stride) in enumerate(zip(problem.output, kernels, problem.stride, strict=True)):
        size = size if is_forward else ceil_div(size, stride)
        if is_elastic(size) and size >= (
            2 if is_streamed(size) else _least_extent(problem, i, kernel, stride)
        ):
            extents[DEPTH + i] = size
    return extents


def _least_extent(problem: ConvProblem, axis: int, kernel: int, stride: int) -> int:
    if problem.kind == "transposed":
        return steady_outputs(ceil_div(kernel, stride), 1) + 1
    return steady_outputs(1 if problem.group_outputs == 1 else kernel, problem.dilation[axis])


def _typical_extents(problem: ConvProblem, extents: Extents, present: ConvProblem) -> dict[int, int]:
    steps = problem.stride if problem.kind == "transposed" else (1, 1, 1)
    sizes = {BATCH: present.batch, **{DEPTH + i: ceil_div(present.output[i], steps[i]) for i in range(3)}}
    others, pixels = prod(size for axis, size in sizes.items() if axis not in extents), TYPICAL_PIXELS
    if problem.taps > max(problem.kernel) and problem.weight_count * problem.itemsize > HEAVY_BYTES:
        count = others * prod(extents.values())
        pixels = next((typical for most, typical in HEAVY_CLASSES if count <= most), pixels)
    spatial = [axis for axis in extents if axis != BATCH]
    if not spatial:
        return {BATCH: max(2, pixels // others)}
    side = round((pixels / others / (2 if BATCH in extents else 1)) ** (1 / len(spatial)))
    typical = {BATCH: 2} if BATCH in extents else {}
    for axis in spatial:
        least = _least_extent(problem, i := axis - DEPTH, problem.kernel[i], problem.stride[i])
        typical[axis] = round_up(max(side, least), 4)
    return typical


def elastic_conv(problem: ConvProblem) -> tuple[ConvProblem, ConvProblem] | None:
    """The typical problem and the present one; None if no axis is elastic."""
    if not (extents := elastic_extents(problem)):
        return None
    nominal = nominal_transposed if problem.kind == "transposed" else nominal_forward
    sizes = {axis: peek(size) if axis == BATCH else present_extent(size) for axis, size in extents.items()}
    present = nominal(problem, sizes)
    return nominal(problem, _typical_extents(problem, extents, present)), present


def elastic_integer(problem: IntegerProblem) -> tuple[IntegerProblem, IntegerProblem] | None:
    pair = elastic_conv(problem.conv)
    return pair and (problem._replace(conv=pair[0]), problem._replace(conv=pair[1]))


class Stretch(NamedTuple):
    parts: list[int]  #: formulas, along the elastic axes
    longest: dict[int, int]  #: no part of an elastic axis is longer, but for its rounding up to whole units

    def box(self, planned: Sequence[int], unit: Sequence[int]) -> list[int]:
        """The largest at any size."""
        return [
            round_up(self.longest[axis], unit[axis]) if axis in self.longest else count
            for axis, count in enumerate(planned)
        ]


def stretch(parts: Sequence[int], planned: Sequence[int], extents: Extents, workers: int) -> Stretch:
    """Scale the `parts` of the `planned` extent with the actual one. Workers keep their equal shares."""
    scaled, longest = list(parts), {}
    left = workers // gcd(workers, prod(count for axis, count in enumerate(parts) if axis not in extents))
    for axis in sorted(extents, key=lambda axis: -parts[axis]):
        count, size = parts[axis], planned[axis]
        multiple = left if count >= 4 * left else gcd(count, left)
        nearest = greater(1, (2 * count * extents[axis] + size) // (2 * size))
        scaled[axis], longest[axis] = round_up(nearest, multiple), ceil_div(3 * size, 2 * count)
        left //= multiple
    return Stretch(scaled, longest)


def hold_schedule(work: int, kind: str, cycles: float | None) -> None:
    """Keep a program to the sizes that its schedule suits. `cycles` are given if it leaves threads idle."""
    present = peek(work)
    factor = most_factor = CONV_RANGE if kind in ("forward", "transposed") else OTHER_RANGE
    if cycles is not None:
        factor = min(factor, max(4, int(40 * costs.TEAM_CYCLES / max(cycles, 1))))
    interval_of(work, lambda _: (present // most_factor, present * factor))
