"""How input is laid out when it is staged in scratch, and what moving data costs."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import PADDING_MODES, ConvProblem, Order


class Window(NamedTuple):
    """`Window` of window.pxd, with the nine fields of each of its axes."""

    axes: tuple[tuple[int, ...], ...]
    mode: int
    batch_step: int
    channel_step: int


class Runs(NamedTuple):
    """One staged axis: `segments` runs that take every `spacing`th cell of the input."""

    segments: int
    spacing: int
    pitch: int  #: cells between the windows of neighbouring outputs
    halo: int  #: cells of one output

    def cells(self, outputs: int) -> int:
        return (outputs - 1) * self.pitch + self.halo


def spanning(problem: ConvProblem, axis: int) -> Runs:
    """Every cell from the first tap to the last."""
    return Runs(1, 1, problem.stride[axis], problem.span(axis))


def phased(problem: ConvProblem, axis: int, outputs: int) -> Runs:
    """Runs in which outputs are neighbours: one per stride phase, or per tap if that is less."""
    kernel, stride, dilation = problem.kernel[axis], problem.stride[axis], problem.dilation[axis]
    segments = min(kernel, stride // gcd(stride, dilation))
    halo = (kernel - 1) // segments * segments * dilation // stride + 1
    if kernel * outputs < segments * (outputs - 1 + halo):
        return Runs(kernel, stride, 1, 1)
    return Runs(segments, stride, 1, halo)


def compact(problem: ConvProblem, axis: int, outputs: int) -> Runs:
    """The span, unless much of it is never read."""
    span = spanning(problem, axis)
    if problem.dilation[axis] == 1 and problem.stride[axis] <= problem.kernel[axis]:
        return span
    runs = phased(problem, axis, outputs)
    return runs if 3 * runs.segments * runs.cells(outputs) < 2 * span.cells(outputs) else span


def window_of(problem: ConvProblem, runs: Sequence[Runs], steps: Sequence[int], segment_step: int) -> Window:
    """`steps` has the five axes' steps in one segment; whole segments lie `segment_step` apart."""
    axes = []
    for i in (2, 1, 0):
        geometry = problem.size[i], problem.kernel[i], problem.stride[i], problem.dilation[i], problem.pad[i]
        axes.append((*geometry, runs[i].segments, runs[i].spacing, steps[2 + i], segment_step))
        segment_step *= runs[i].segments
    return Window((axes[2], axes[1], axes[0]), PADDING_MODES.index(problem.mode), steps[0], steps[1])


def bare_window(problem: ConvProblem) -> Window:
    """The geometry alone, for kernels that find their own steps."""
    return window_of(problem, (Runs(1, 1, 1, 1),) * 3, (0,) * 5, 0)


def odd_lines(elements: int, itemsize: int) -> int:
    """At least `elements`, in an odd number of cache lines: rows of that pitch use every cache set."""
    line = 64 // itemsize
    return (-(-elements // line) | 1) * line


def move_cycles(order: Order, channels_inner: bool, channels: int, width: int, lanes: int) -> float:
    """Per element, to copy rows of `width` pixels between an array and scratch."""
    if not order.wide:  # a change of order takes a second pass
        passes = order.channels_inner != channels_inner
        return (
            move_cycles(Order(order.channels_inner), channels_inner, channels, width, lanes)
            + 2 * passes / lanes
        )
    inner = channels if order.channels_inner else width
    if channels == 1:
        inner = width
    elif order.channels_inner != channels_inner:
        if 2 * min(channels, width) < lanes or not order.plain:
            return 1.3 + 12 / (channels * width)
        whole = -(-channels // lanes) * -(-width // lanes) * lanes * lanes
        return (0.1 + 6 / lanes) * whole / (channels * width)
    elif channels_inner:
        inner *= width
    if not order.plain or 2 * inner < lanes:
        return 1.0 + 4 / inner
    return 2 / lanes + 4 / inner


def stream_cycles(size: float, resident: float, machine: Machine) -> float:
    """To read `size` bytes of a working set of `resident` bytes."""
    if 4 * resident <= 3 * machine.l2:
        return size / 48
    return size / (machine.bandwidth if 3 * resident <= machine.l3 else min(machine.bandwidth, 6) * 0.8)
