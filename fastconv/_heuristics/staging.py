"""How input is laid out when it is staged in scratch, and what moving data costs."""

from collections.abc import Sequence
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import PADDING_MODES, ConvProblem, Order, Triple
from fastconv._heuristics import costs


class Axis(NamedTuple):
    """One axis of a `Window`. runtime/window.pxd says what the fields mean."""

    size: int
    kernel: int
    stride: int
    dilation: int
    pad: int
    segments: int
    spacing: int
    step: int
    segment_step: int


class Window(NamedTuple):
    """A convolution's geometry, and where its input lies once staged. Steps are in elements."""

    axes: Sequence[Axis]
    mode: int
    batch_step: int
    channel_step: int

    def over(self, sizes: Sequence[int], pads: Sequence[int]) -> "Window":
        """The same staging, for another input of the size class."""
        axes = zip(self.axes, sizes, pads, strict=True)
        return self._replace(axes=[axis._replace(size=size, pad=pad) for axis, size, pad in axes])


class Runs(NamedTuple):
    """One staged axis: `segments` runs that take every `spacing`th cell of the input."""

    segments: int
    spacing: int
    pitch: int  #: cells between the windows of neighbouring outputs
    halo: int  #: cells of one output

    def cells(self, outputs: int) -> int:
        return (outputs - 1) * self.pitch + self.halo


_SINGLE_CELLS = (Runs(1, 1, 1, 1),) * 3


class _Choices(NamedTuple):
    """The ways to stage one axis."""

    span: Runs  #: every cell from the first tap to the last
    phases: Runs
    taps: Runs
    is_dense: bool  #: whether every cell of the span is read

    def phased(self, outputs: int) -> Runs:
        """Runs in which outputs are neighbours: one per stride phase, or per tap if that is less."""
        _, phases, taps, _ = self
        return taps if taps.segments * outputs < phases.segments * (outputs - 1 + phases.halo) else phases

    def compact(self, outputs: int) -> Runs:
        """The span, unless much of it is never read."""
        if self.is_dense:
            return self.span
        runs = self.phased(outputs)
        return runs if 3 * runs.segments * runs.cells(outputs) < 2 * self.span.cells(outputs) else self.span


def _choices(kernel: int, stride: int, dilation: int) -> _Choices:
    segments = min(kernel, stride // gcd(stride, dilation))
    halo = (kernel - 1) // segments * segments * dilation // stride + 1
    span = Runs(1, 1, stride, (kernel - 1) * dilation + 1)
    is_dense = dilation == 1 and stride <= kernel
    return _Choices(span, Runs(segments, stride, 1, halo), Runs(kernel, stride, 1, 1), is_dense)


class Reach:
    """What a kernel reads along the three axes. It does not depend on a layer's sizes, so it is kept."""

    def __init__(self, kernel: Triple, stride: Triple, dilation: Triple) -> None:
        self.axes = axes = tuple(map(_choices, kernel, stride, dilation))
        self.spans = [axis.span for axis in axes]
        #: The outputs' worth of cells that neighbouring boxes both read.
        self.halo = [(span.halo - 1) // span.pitch for span in self.spans]
        self.is_dense, self.is_unit = all(axis.is_dense for axis in axes), stride == dilation == (1, 1, 1)

    def compact(self, outputs: Sequence[int]) -> list[Runs]:
        return self.spans if self.is_dense else list(map(_Choices.compact, self.axes, outputs))

    def phased(self, outputs: Sequence[int]) -> list[Runs]:
        return self.spans if self.is_unit else list(map(_Choices.phased, self.axes, outputs))

    def planar(self, outputs: Sequence[int]) -> list[Runs]:
        """Compact, but phased along the width."""
        if self.is_unit:
            return self.spans
        depth, height, width = self.axes
        return [depth.compact(outputs[0]), height.compact(outputs[1]), width.phased(outputs[2])]


_reach = lru_cache(maxsize=256)(Reach)


def reach_of(problem: ConvProblem) -> Reach:
    return _reach(problem.kernel, problem.stride, problem.dilation)


def staged_cells(runs: Sequence[Runs], images: int, planes: int, rows: int, width: int) -> int:
    """The input cells of so many outputs, in all segments."""
    (a, _, a_pitch, a_halo), (b, _, b_pitch, b_halo), (c, _, c_pitch, c_halo) = runs
    cells = ((planes - 1) * a_pitch + a_halo) * ((rows - 1) * b_pitch + b_halo)
    return images * a * b * c * cells * ((width - 1) * c_pitch + c_halo)


def window_of(problem: ConvProblem, runs: Sequence[Runs], steps: Sequence[int], segment_step: int) -> Window:
    """`steps` has the five axes' steps in one segment; whole segments lie `segment_step` apart."""
    depth, height, width = zip(problem.size, problem.kernel, problem.stride, problem.dilation, problem.pad)  # noqa: B905
    height_step = segment_step * runs[2].segments
    axes = (
        Axis(*depth, *runs[0][:2], steps[2], height_step * runs[1].segments),
        Axis(*height, *runs[1][:2], steps[3], height_step),
        Axis(*width, *runs[2][:2], steps[4], segment_step),
    )
    return Window(axes, PADDING_MODES.index(problem.mode), steps[0], steps[1])


def interleaved_window(problem: ConvProblem, runs: Sequence[Runs], band: Sequence[int], pitch: int) -> Window:
    """With `pitch` elements to a pixel. `band` has the images, and then the outputs along each axis."""
    row = pitch * runs[2].cells(band[3])
    plane = row * runs[1].cells(band[2])
    image = plane * runs[0].cells(band[1])
    return window_of(problem, runs, (image, 1, plane, row, pitch), image * band[0])


def bare_window(problem: ConvProblem) -> Window:
    """The geometry alone, for kernels that find their own steps."""
    return window_of(problem, _SINGLE_CELLS, (0, 0, 0, 0, 0), 0)


def odd_lines(elements: int, itemsize: int) -> int:
    """At least `elements`, in an odd number of cache lines: rows of that pitch use every cache set."""
    line = 64 // itemsize
    return ((elements + (line - 1)) // (2 * line) * 2 + 1) * line


def transpose_cycles(lanes: int) -> float:
    """Per element of a whole square of vectors."""
    return costs.TRANSPOSE_ELEMENT_CYCLES + costs.TRANSPOSE_VECTOR_CYCLES / lanes


def phased_cycles(move: float, stride: int, width: int, lanes: int) -> float:
    """Per element, for a `move` that also sorts rows of `width` cells into their stride phases."""
    if stride == 1:
        return move
    return max(move + costs.PHASE_CYCLES, 0 if stride == 2 and width >= lanes else costs.PHASE_SCALAR_CYCLES)


def move_cycles(order: Order, channels_inner: bool, channels: int, width: int, lanes: int) -> float:
    """Per element, to copy rows of `width` pixels between an array and scratch."""
    if not order.wide:  # a change of order takes a second pass
        passes = order.channels_inner != channels_inner
        first = move_cycles(Order(order.channels_inner), channels_inner, channels, width, lanes)
        return first + costs.COPY_VECTOR_CYCLES * passes / lanes
    inner = channels if order.channels_inner else width
    if channels == 1:
        inner = width
    elif order.channels_inner != channels_inner:
        if 2 * min(channels, width) < lanes or not order.is_contiguous:
            return costs.TRANSPOSE_SCALAR_CYCLES + costs.TRANSPOSE_START_CYCLES / (channels * width)
        whole = -(-channels // lanes) * -(-width // lanes) * lanes * lanes
        return transpose_cycles(lanes) * whole / (channels * width)
    elif channels_inner:
        inner *= width
    if not order.is_contiguous or 2 * inner < lanes:
        return costs.COPY_SCALAR_CYCLES + costs.COPY_ROW_CYCLES / inner
    return costs.COPY_VECTOR_CYCLES / lanes + costs.COPY_ROW_CYCLES / inner


def stream_cycles(size: float, resident: float, machine: Machine) -> float:
    """To read `size` bytes of a working set of `resident` bytes."""
    if 4 * resident <= 3 * machine.l2:
        return size / costs.L2_BYTES_PER_CYCLE
    if 3 * resident <= machine.l3:
        return size / machine.bandwidth
    return size / (min(machine.bandwidth, costs.MEMORY_BYTES_PER_CYCLE) * costs.MEMORY_RATE_FACTOR)
