"""Cuts arrays into overlapping blocks, and transforms them: what the FFT passes share."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import product
from operator import mul
from typing import Self

import numpy as np
import scipy.fft

from fastconv._core.dtypes import Array
from fastconv._core.problem import ConvProblem
from fastconv._core.sizes import fixed
from fastconv._graph.graph import Node
from fastconv._heuristics.fft.blocks import FftConfig, Items, blocking_of
from fastconv._heuristics.threads import ceil_div
from fastconv._kernels.calls.callback import parallel_for
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import conv_of
from fastconv._solvers.protocol import Planned

Allocate = Callable[[tuple[int, ...]], Array]


def _runs(first: int, count: int, size: int, mode: str) -> Iterator[tuple[slice, slice]]:
    """Where cells `first` onwards of a padded axis go, and come from. A lone source cell is repeated."""
    mode = "replicate" if size == 1 and mode != "zeros" else mode
    period = {"circular": size, "symmetric": 2 * size, "reflect": 2 * size - 2}.get(mode)
    done = 0
    while done < count:
        cell, left = (first + done) % period if period else first + done, count - done
        if 0 <= cell < size:
            length = min(left, size - cell)
            source = slice(cell, cell + length)
        elif period:
            length, start = min(left, period - cell), period - cell - (mode == "symmetric")
            source = slice(start, start - length if start >= length else None, -1)
        else:
            length, source = (min(left, -cell), slice(0, 1)) if cell < 0 else (left, slice(size - 1, size))
        if mode != "zeros" or 0 <= cell < size:
            yield slice(done, done + length), source
        done += length


def _spread_runs(first: int, count: int, size: int, stride: int) -> Iterator[tuple[slice, slice]]:
    """Likewise, of an axis with ``stride - 1`` zeros after each cell."""
    start, end = max(0, ceil_div(first, stride)), min(size, ceil_div(first + count, stride))
    if start < end:
        yield slice(start * stride - first, (end - 1) * stride - first + 1, stride), slice(start, end)


def channels_of(groups: range, each: int) -> slice:
    return slice(groups.start * each, groups.stop * each)


def as_pairs(spectra: Array, *shape: int) -> Array:
    """Spectra as the kernel of products reads them."""
    return spectra.view(spectra.real.dtype).reshape(*shape, -1)


class Transformer:
    """Blocks are arrays of (channel, image, three axes of blocks, three axes of cells), in float64."""

    def __init__(self, node: Node, plan: Planned[ConvProblem, FftConfig, Items], program: Builder) -> None:
        self.plan, self.blocking = plan, blocking_of(plan.problem, plan.config)
        self.problem = plan.problem._replace(pad=fixed(conv_of(node).pad))
        self.correlate = program.module("fft/spectra", "float64").correlate
        self.doubts = program.module("fft/doubts", "float64")
        workers, threads, flush = plan.schedule.workers, program.machine.threads, program.flush_denormals
        self.parallel_for = partial(parallel_for, workers=workers, threads=threads, flush_denormals=flush)

    def resized(self, x: Array, y: Array) -> Self:
        """A copy for one call's arrays, which have five axes. It needs no more scratch than was planned."""
        own = copy(self)
        own.problem = self.problem._replace(batch=len(x), size=x.shape[2:], output=y.shape[2:])
        own.blocking = blocking_of(own.problem, self.plan.config, self.plan.schedule.blocks.blocks)
        return own

    def forward(self, cells: Array) -> Array:
        """The spectra over the last three axes, each padded with zeros to a block's length."""
        lengths, axis = self.blocking.lengths, self.blocking.real_axis
        spectra = scipy.fft.rfft(cells, lengths[axis], axis, workers=1)
        for axis in self.blocking.complex_axes:
            spectra = scipy.fft.fft(spectra, lengths[axis], axis, overwrite_x=True, workers=1)
        return np.ascontiguousarray(spectra)

    def back(self, spectra: Array, counts: Sequence[int], spacings: Sequence[int]) -> Array:
        """`counts` cells along each axis, `spacings` apart. It overwrites `spectra`."""

        def kept(array: Array, axis: int) -> Array:
            cells = slice(0, (counts[axis] - 1) * spacings[axis] + 1, spacings[axis])
            return array.swapaxes(axis, -1)[..., cells].swapaxes(axis, -1)

        for axis in self.blocking.complex_axes:
            spectra = kept(scipy.fft.ifft(spectra, None, axis, overwrite_x=True, workers=1), axis)
        axis = self.blocking.real_axis
        return kept(scipy.fft.irfft(spectra, self.blocking.lengths[axis], axis, workers=1), axis)

    def repeats(self, outputs: Sequence[range]) -> list[int]:
        """The blocks along each axis."""
        return [ceil_div(len(own), step) for own, step in zip(outputs, self.blocking.steps, strict=True)]

    def _hops(self) -> list[int]:
        return list(map(mul, self.blocking.steps, self.blocking.strides))

    def staged(self, x: Array, outputs: Sequence[range]) -> Array:
        """What `outputs` read of `x`, which has five axes. Cells past the last that they read are zero."""
        problem, blocking, repeats = self.problem, self.blocking, self.repeats(outputs)
        sizes = [
            (repeats[i] - 1) * hop + max(blocking.lengths[i], hop - blocking.strides[i] + blocking.spans[i])
            for i, hop in enumerate(self._hops())
        ]
        runs = []
        for axis, own in enumerate(outputs):
            size, stride, pad = problem.size[axis], problem.stride[axis], problem.pad[axis]
            span = blocking.spans[axis]
            if problem.kind == "transposed":
                runs.append(_spread_runs(own.start + pad - span + 1, len(own) + span - 1, size, stride))
            else:
                runs.append(_runs(own.start * stride - pad, problem.span(axis, len(own)), size, problem.mode))
        staged = np.zeros((x.shape[1], x.shape[0], *sizes))
        for depth, height, width in product(*runs):
            staged[..., depth[0], height[0], width[0]] = x[..., depth[1], height[1], width[1]].swapaxes(0, 1)
        return staged

    def input_blocks(self, staged: Array, outputs: Sequence[range]) -> Array:
        """A view of `staged` as overlapping blocks."""
        steps, hops = staged.strides, self._hops()
        steps = (*steps[:2], *(step * hop for step, hop in zip(steps[2:], hops, strict=True)), *steps[2:])
        shape = (*staged.shape[:2], *self.repeats(outputs), *self.blocking.lengths)
        return np.ndarray(shape, staged.dtype, staged, 0, steps)

    def tiled(self, images: int, channels: int, outputs: list[range], new: Allocate) -> tuple[Array, Array]:
        """A `new` array of whole blocks of outputs: the part that `outputs` fill, and all of it as blocks."""
        (r0, r1, r2), (s0, s1, s2) = self.repeats(outputs), self.blocking.steps
        array = new((images, channels, r0 * s0, r1 * s1, r2 * s2))
        blocks = array.reshape(images, channels, r0, s0, r1, s1, r2, s2).transpose(1, 0, 2, 4, 6, 3, 5, 7)
        return array[..., : len(outputs[0]), : len(outputs[1]), : len(outputs[2])], blocks
