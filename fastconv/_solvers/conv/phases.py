"""Splits a pass into its stride phases: forward problems over views of its result."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, product
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, ConvProblem, Order, triple
from fastconv._heuristics.threads import ceil_div
from fastconv._solvers.boxes import View

Offsets = NDArray[np.intp]


class Phase(NamedTuple):
    """A forward problem that computes part of y from all of x."""

    problem: ConvProblem
    y_view: View = View()
    #: The taps of w that it reads along each axis; None if it reads w as it is.
    taps: tuple[range, ...] | None = None
    #: If its channels are neighbouring cells of one channel of y, the first tap of each.
    first_taps: tuple[int, ...] | None = None


class WeightMap(NamedTuple):
    """A phase reads ``w.flat[outputs[k] + c * channel_step + taps[t]]`` and ``bias[biases[k]]``."""

    outputs: Offsets
    channel_step: int
    taps: Offsets
    biases: Offsets


def weight_map(whole: ConvProblem, phase: Phase, channels_last: bool = False) -> WeightMap:
    """The weights are dense: in C order, or else with their second axis innermost."""
    taps, inputs, outputs = whole.taps, whole.group_inputs, whole.group_outputs
    channels, second = np.arange(whole.out_channels), inputs if phase.taps is None else outputs
    second_step, tap_step = (1, second) if channels_last else (taps, 1)
    if phase.taps is None:
        return WeightMap(channels * (inputs * taps), second_step, np.arange(taps) * tap_step, channels)
    _, height, width = whole.kernel
    offsets = np.array(
        [((d * height + h) * width + w) * tap_step for d, h, w in product(*phase.taps)], np.intp
    )
    if phase.first_taps is None:
        starts = channels // outputs * (inputs * outputs * taps) + channels % outputs * second_step
        return WeightMap(starts, outputs * taps, offsets, channels)
    channel = phase.y_view.origin[CHANNEL]
    starts = (np.array(phase.first_taps, np.intp) - phase.first_taps[0]) * tap_step + channel * second_step
    return WeightMap(starts, outputs * taps, offsets, np.full(len(starts), channel))


class _AxisPhase(NamedTuple):
    """The outputs `first`, `first + stride` and so on of a transposed axis, as a forward pass."""

    first: int
    outputs: int
    pad: int
    dilation: int
    taps: range  #: flipped


def _along(problem: ConvProblem, axis: int) -> list[_AxisPhase]:
    kernel, stride, dilation = problem.kernel[axis], problem.stride[axis], problem.dilation[axis]
    return _axis_phases(kernel, stride, dilation, problem.pad[axis], problem.output[axis])


@lru_cache(maxsize=64)
def _axis_phases(kernel: int, stride: int, dilation: int, pad: int, output: int) -> list[_AxisPhase]:
    common = gcd(stride, dilation)
    phases = []
    for tap in range(min(kernel, stride // common)):
        first = (tap * dilation - pad) % stride
        if first < output:
            taps = range(tap, kernel, stride // common)[::-1]
            before = (taps[0] * dilation - pad - first) // stride
            gap = dilation // common if len(taps) > 1 else 1
            phases.append(_AxisPhase(first, ceil_div(output - first, stride), before, gap, taps))
    return sorted(phases)


def has_gaps(problem: ConvProblem) -> bool:
    """Whether some outputs belong to no phase, because no tap reaches them."""
    strided = [axis for axis in range(3) if problem.kind == "transposed" and problem.stride[axis] > 1]
    return any(len(_along(problem, i)) < min(problem.stride[i], problem.output[i]) for i in strided)


def _alike(phases: list[_AxisPhase]) -> Iterator[list[_AxisPhase]]:
    """Runs of neighbouring phases that differ only in their weights."""
    for _, run in groupby(enumerate(phases), lambda at: (at[1].first - at[0], *at[1][1:4], len(at[1].taps))):
        yield [phase for _, phase in run]


def split(problem: ConvProblem) -> list[Phase]:
    """The phases of a forward or transposed problem, the one with most work first."""
    if problem.kind != "transposed":
        return [Phase(problem)]
    depths, heights, widths = (_along(problem, axis) for axis in range(3))
    # Phases make better lanes than a few channels do.
    merge = problem.groups == 1 and len(widths) > problem.out_channels
    runs = list(_alike(widths)) if merge else [[phase] for phase in widths]
    order = problem.y_order
    if merge:
        order = Order(True, order.is_contiguous and (problem.out_channels == 1 or not order.channels_inner))
    elif problem.stride[2] > 1 and (problem.out_channels == 1 or not order.channels_inner):
        order = Order(False, False)
    phases = []
    for depth, height, run in product(depths, heights, runs):
        fields: list[Any] = list(zip(depth, height, run[0], strict=True))
        first, outputs, pad, dilation, taps = fields
        forward = problem._replace(kind="forward", output=outputs, kernel=triple(map(len, taps)), pad=pad)
        forward = forward._replace(stride=(1, 1, 1), dilation=dilation, y_order=order)
        if not merge:
            phases.append(Phase(forward, View((0, 0, *first), (1, 1, *problem.stride)), taps))
            continue
        first_taps = tuple(phase.taps[0] for phase in run)
        forward = forward._replace(out_channels=len(run))
        for channel in range(problem.out_channels):
            view = View((0, channel, *first), (1, 1, *problem.stride), (BATCH, WIDTH, DEPTH, HEIGHT, WIDTH))
            phases.append(Phase(forward, view, taps, first_taps))
    return sorted(phases, key=lambda phase: -phase.problem.flops) if len(phases) > 1 else phases
