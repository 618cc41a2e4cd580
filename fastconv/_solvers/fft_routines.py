"""What the FFT solver builds: the routine of a forward or transposed pass, and the weight gradient's."""

from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.problem import ConvProblem, Order
from fastconv._heuristics import fft
from fastconv._heuristics.threads import ceil_div
from fastconv._kernels.callback import run_tasks
from fastconv._kernels.program import PostList
from fastconv._solvers.dense import DenseChannels, DensePixels
from fastconv._solvers.depthwise import DepthwiseWidth
from fastconv._solvers.fft_blocks import Transformer, as_pairs, channels_of
from fastconv._solvers.folding import ALL_AXES, five_axes
from fastconv._solvers.plain import Plain
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.routine import Array, Routine

_DIRECT: tuple[Solver[ConvProblem, Any], ...] = (DenseChannels(), DensePixels(), DepthwiseWidth(), Plain())


class Spectra(NamedTuple):
    """The packed weights. The raw ones serve where a block must be redone."""

    spectra: Array  #: (groups, outputs, inputs, pairs of parts)
    w: Array
    bias: Array | None


class FftRoutine(Transformer):
    """Overlap-save: a block of the result is the inverse of the input's spectrum times the kernel's."""

    writes_once = True

    @property
    def pack_key(self) -> tuple[Any, ...]:
        return "fft", self.problem.kernel, self.problem.dilation, self.blocking.lengths

    def pack(self, w: Array, bias: Array | None) -> Spectra:
        problem, blocking = self.problem, self.blocking
        inputs, outputs, at_once = problem.group_inputs, problem.group_outputs, blocking.filters
        kernels = w.reshape(-1, *problem.kernel)
        spectra = np.empty((len(kernels), *self.spectrum_shape), self.complex_type)
        if problem.kind == "transposed":
            kernels = kernels[:, ::-1, ::-1, ::-1]

        def transform(task: int) -> None:
            own = slice(task * at_once, (task + 1) * at_once)
            spread = np.zeros((len(kernels[own]), *blocking.spans), w.dtype)
            spread[:, :: problem.dilation[0], :: problem.dilation[1], :: problem.dilation[2]] = kernels[own]
            spectra[own] = self.forward(spread)

        run_tasks(transform, ceil_div(len(kernels), at_once), self.target)
        if problem.kind == "transposed":
            return Spectra(as_pairs(spectra, problem.groups, inputs, outputs).swapaxes(1, 2), w, bias)
        return Spectra(as_pairs(spectra, problem.groups, outputs, inputs), w, bias)

    def run(self, x: Array, y: Array, axes: bytes, packed: Spectra, post: PostList | None) -> None:
        x, y = five_axes(x, axes), five_axes(y, axes)
        spoiled: list[int] = []

        def compute(index: int) -> None:
            boxes = self.blocking.boxes(index)
            with np.errstate(all="ignore"):
                values = self._transformed(x, packed, boxes)
            if np.isfinite(values).all():
                self.deliver(values, y, self._origin(boxes), post)
            else:  # a transform spreads a NaN or an infinity over its whole block
                spoiled.append(index)

        run_tasks(compute, self.blocking.items, self.target)
        for boxes in map(self.blocking.boxes, spoiled):
            self.deliver(self._summed(x, packed, boxes), y, self._origin(boxes), post)

    def _origin(self, boxes: list[range]) -> tuple[int, ...]:
        groups, images, *outputs = (own.start for own in boxes)
        return images, groups * self.problem.group_outputs, *outputs

    def _transformed(self, x: Array, packed: Spectra, boxes: list[range]) -> Array:
        problem, (groups, images, *outputs) = self.problem, boxes
        inputs, channels = problem.group_inputs, len(groups) * problem.group_outputs
        spectra = self.forward(
            self.input_blocks(x[images.start : images.stop, channels_of(groups, inputs)], outputs)
        )
        products, blocks = np.empty((channels, *spectra.shape[1:]), spectra.dtype), prod(spectra.shape[1:5])
        self.correlate(
            packed.spectra[groups.start : groups.stop],
            as_pairs(spectra, len(groups), inputs, blocks),
            as_pairs(products, len(groups), problem.group_outputs, blocks),
            False,
        )
        del spectra
        values, tiles = self.tiled(len(images), channels, outputs, np.empty)
        tiles[...] = self.back(products, self.blocking.steps, self.blocking.strides)
        if packed.bias is not None:
            values += packed.bias[channels_of(groups, problem.group_outputs), None, None, None]
        return values

    def _summed(self, x: Array, packed: Spectra, boxes: list[range]) -> Array:
        """One item, by a direct solver on the whole team."""
        problem, (groups, images, *outputs) = self.problem, boxes
        shifts = (1, 1, 1) if problem.kind == "transposed" else [-stride for stride in problem.stride]
        pad: Any = tuple(
            p + own.start * shift for p, own, shift in zip(problem.pad, outputs, shifts, strict=True)
        )
        sizes: Any = tuple(map(len, outputs))
        part = problem._replace(
            batch=len(images),
            in_channels=len(groups) * problem.group_inputs,
            out_channels=len(groups) * problem.group_outputs,
            groups=len(groups),
            output=sizes,
            pad=pad,
            x_order=Order(problem.x_order.channels_inner, False),
            y_order=Order(False),
            prepared=False,
        )
        values = np.empty((part.batch, part.out_channels, *sizes), problem.dtype)
        routine = _direct_routine(part, self.target, self.target.schedule.workspace_bytes - values.nbytes)
        w = packed.w[channels_of(groups, problem.weight_count // problem.groups)]
        bias = None if packed.bias is None else packed.bias[channels_of(groups, problem.group_outputs)]
        x = x[images.start : images.stop, channels_of(groups, problem.group_inputs)]
        routine.run(x, values, ALL_AXES, routine.pack(w, bias), None)
        return values


def _direct_routine(problem: ConvProblem, target: Target, workspace: int) -> Routine:
    machine = target.machine._replace(threads=target.schedule.workers, workspace_limit=max(0, workspace))
    alone, offers = machine._replace(threads=1), []
    for solver in _DIRECT:
        if solver.decline(problem, alone) is None:
            config = solver.default_config(problem, alone)
            if solver.schedule(problem, config, alone).workspace_bytes <= alone.workspace_limit:
                offers.append((solver.cost(problem, config, alone), solver, config))
    _, solver, config = min(offers, key=lambda offer: offer[0])
    schedule = solver.schedule(problem, config, machine)
    team = target.team if schedule.workers > 1 else 1
    routine: Routine = solver.build(
        problem, config, target._replace(machine=machine, schedule=schedule, team=team)
    )
    return routine


class FftWeights(Transformer):
    """The weight gradient: the spectra of x and dy are multiplied block by block, and summed.

    Its caller redoes a result that is not finite.
    """

    def __call__(self, x: Array, dy: Array, axes: bytes, dw: Array, dbias: Array) -> None:
        x, dy = five_axes(x, axes), five_axes(dy, axes)
        problem, runs = self.problem, self.blocking.runs[1]
        slots = min(fft.MOST_PARTIALS, runs)
        partials = np.zeros((slots, *dw.shape)), np.zeros((slots, *dbias.shape))
        for first in range(0, runs, slots):
            wave = range(first, min(runs, first + slots))
            run_tasks(
                partial(self._add_run, x, dy, partials, wave), self.blocking.parts[0] * len(wave), self.target
            )
        for sums, gradient in zip(partials, (dw, dbias), strict=True):
            with np.errstate(all="ignore"):
                total = sums.sum(axis=0).astype(problem.dtype)
            self.deliver(total, gradient, (0,) * 5, None)

    def _add_run(self, x: Array, dy: Array, partials: tuple[Array, Array], wave: range, task: int) -> None:
        problem, blocking = self.problem, self.blocking
        inputs, outputs = problem.group_inputs, problem.group_outputs
        (part, slot), run, items = (
            divmod(task, len(wave)),
            blocking.runs[0],
            blocking.items // blocking.parts[0],
        )
        groups = blocking.boxes(part * items)[0]
        dw, dbias = (sums[slot, channels_of(groups, outputs)] for sums in partials)
        spectra = np.zeros((len(dw) * inputs, *self.spectrum_shape), self.complex_type)
        with np.errstate(all="ignore"):
            for item in range(wave[slot] * run, min(items, (wave[slot] + 1) * run)):
                _, images, *cells = blocking.boxes(part * items + item)
                own = slice(images.start, images.stop)
                of_x = self.forward(self.input_blocks(x[own, channels_of(groups, inputs)], cells))
                of_dy = self.forward(
                    self._gradient_blocks(dy[own, channels_of(groups, outputs)], cells, dbias)
                )
                blocks = prod(of_x.shape[1:5])
                self.correlate(
                    as_pairs(of_dy, len(groups), outputs, blocks),
                    as_pairs(of_x, len(groups), inputs, blocks).swapaxes(1, 2),
                    as_pairs(spectra, len(groups), outputs, inputs),
                    True,
                )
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
        dbias[:, 0, 0, 0, 0] += values.sum(axis=(0, 2, 3, 4), dtype=np.float64)
        strides = self.blocking.strides
        sizes = [(step - 1) * stride + 1 for step, stride in zip(self.blocking.steps, strides, strict=True)]
        if sizes == self.blocking.steps:
            return tiles
        blocks = np.zeros((*tiles.shape[:5], *sizes), tiles.dtype)
        blocks[..., :: strides[0], :: strides[1], :: strides[2]] = tiles
        return blocks
