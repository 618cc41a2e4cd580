"""The FFT solver's weight gradient."""

from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._graph.graph import Node
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.fft import blocks as fft
from fastconv._heuristics.threads import ceil_div
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv_grad.partials import arguments_of
from fastconv._solvers.fft.blocks import Transformer, as_pairs, channels_of
from fastconv._solvers.fft.bounds import GAINS, MOST_ERROR, norms, rounding
from fastconv._solvers.nn.elementwise import sweep

#: On ordinary data, one in this many items shows that every sum is large enough.
_SAMPLE = 64


class _Sums(NamedTuple):
    dw: Array
    errors: Array  #: a bound for each pair of channels
    dbias: Array


class FftWeights(Transformer):
    """The spectra of x and dy are multiplied block by block, and summed.

    Where it cannot vouch for every sum, it gives NaN. The planner has a direct solver redo such a result.
    """

    def lower(self, node: Node, program: Builder) -> None:
        x, dy, *results = arguments_of(node)
        sums = [Value.new(TensorSpec.dense(own.shape, np.dtype(self.problem.dtype))) for own in results]
        program.host(lambda x, dy, *sums: self.resized(x, dy)._run(x, dy, *sums), x, dy, *sums)
        for source, result in zip(sums, results, strict=True):
            sweep(program, source, result, self.problem.dtype)

    def _run(self, x: Array, dy: Array, dw: Array, dbias: Array) -> None:
        items, gain = self.blocking.items // self.blocking.parts[0], GAINS[self.problem.dtype]
        with np.errstate(all="ignore"):
            sums = self._sums(x, dy, items, False)
            if not sums.errors.max() < MOST_ERROR or (
                self.doubts.snap(sums.dw, sums.errors, self.problem.kernel, gain)
                and not self._are_large(x, dy, items, sums)
            ):
                sums.dw[...] = np.nan
            dw[...], dbias[...] = sums.dw, sums.dbias

    def _are_large(self, x: Array, dy: Array, items: int, sums: _Sums) -> bool:
        """Whether the terms of each sum are large enough for its bound, though they may cancel."""
        limits = GAINS[self.problem.dtype] * sums.errors
        doubts = np.abs(sums.dw) < limits
        for count in sorted({ceil_div(items, _SAMPLE), items}):
            doubts &= self._sums(x, dy, count, True).dw < limits
            if not doubts.any():
                return True
        return False

    def _sums(self, x: Array, dy: Array, items: int, of_sizes: bool) -> _Sums:
        """Over the first `items` of each part of the groups: of the products, or of their magnitudes."""
        problem, runs = self.problem, ceil_div(items, self.blocking.runs[0])
        slots = min(fft.MOST_PARTIALS, runs)
        shape = slots, problem.out_channels, problem.group_inputs
        partials = _Sums(*map(np.zeros, ((*shape, *problem.kernel), (*shape, 1, 1, 1), shape[:2])))
        for first in range(0, runs, slots):
            wave = range(first, min(runs, first + slots))
            add_run = partial(self._add_run, x, dy, items, of_sizes, partials, wave)
            self.parallel_for(add_run, self.blocking.parts[0] * len(wave))
        return _Sums(*(sums.sum(axis=0) for sums in partials))

    def _add_run(
        self, x: Array, dy: Array, items: int, of_sizes: bool, partials: _Sums, wave: range, task: int
    ) -> None:
        problem, blocking = self.problem, self.blocking
        inputs, outputs = problem.group_inputs, problem.group_outputs
        (part, slot), run = divmod(task, len(wave)), blocking.runs[0]
        first_item = part * (blocking.items // blocking.parts[0])
        groups = blocking.boxes(first_item)[0]
        dw, errors, dbias = (sums[slot, channels_of(groups, outputs)] for sums in partials)
        spectra = np.zeros((len(dw) * inputs, *blocking.spectrum_shape), np.complex128)
        unit_error = rounding(blocking.cells, run + prod(blocking.item[1:]))
        with np.errstate(all="ignore"):
            for item in range(wave[slot] * run, min(items, (wave[slot] + 1) * run)):
                _, images, *cells = blocking.boxes(first_item + item)
                own = slice(images.start, images.stop)
                of_x = self.staged(x[own, channels_of(groups, inputs)], cells)
                of_x = self.forward(self.input_blocks(np.abs(of_x, out=of_x) if of_sizes else of_x, cells))
                of_dy = self._gradient_blocks(dy[own, channels_of(groups, outputs)], cells, dbias)
                of_dy = self.forward(np.abs(of_dy, out=of_dy) if of_sizes else of_dy)
                blocks = prod(of_x.shape[1:5])
                of_x = as_pairs(of_x, len(groups), inputs, blocks)
                of_dy = as_pairs(of_dy, len(groups), outputs, blocks)
                sums = as_pairs(spectra, len(groups), outputs, inputs)
                self.correlate(of_dy, of_x.swapaxes(1, 2), sums, True)
                sizes = np.einsum("gob,gib->goi", norms(of_dy, blocking.cells), norms(of_x, blocking.cells))
                errors += unit_error * sizes.reshape(errors.shape)
                del of_x, of_dy
            kernels = dw.reshape(-1, *problem.kernel)
            for first in range(0, len(kernels), blocking.filters):
                own = slice(first, first + blocking.filters)
                kernels[own] += self.back(spectra[own], problem.kernel, problem.dilation)

    def _gradient_blocks(self, dy: Array, outputs: list[range], dbias: Array) -> Array:
        """Each block's outputs where their windows start, among zeros. It adds their sum to `dbias`."""
        values, tiles = self.tiled(len(dy), dy.shape[1], outputs, np.zeros)
        depth, height, width = (slice(own.start, own.stop) for own in outputs)
        values[...] = dy[..., depth, height, width]
        dbias += values.sum(axis=(0, 2, 3, 4), dtype=np.float64)
        strides = self.blocking.strides
        sizes = [(step - 1) * stride + 1 for step, stride in zip(self.blocking.steps, strides, strict=True)]
        if sizes == self.blocking.steps:
            return tiles
        blocks = np.zeros((*tiles.shape[:5], *sizes), tiles.dtype)
        blocks[..., :: strides[0], :: strides[1], :: strides[2]] = tiles
        return blocks
