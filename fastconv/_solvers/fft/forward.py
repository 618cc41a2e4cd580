"""The FFT solver's routine for a forward or transposed pass."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.problem import ConvProblem, Order
from fastconv._heuristics.fft import blocks as fft
from fastconv._heuristics.threads import ceil_div
from fastconv._kernels.runtime.callback import run_tasks
from fastconv._kernels.runtime.program import PostList
from fastconv._solvers.conv.dense import DenseChannels, DensePixels
from fastconv._solvers.conv.depthwise import DepthwiseWidth
from fastconv._solvers.conv.no_workspace import Plain
from fastconv._solvers.conv_grad.padding import ALL_AXES, five_axes
from fastconv._solvers.fft.blocks import Transformer, as_pairs, channels_of
from fastconv._solvers.fft.bounds import GAINS, MOST_ERROR, extents, norms, rounding, windows_with
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.routine import Array, Routine

_DIRECT: tuple[Solver[ConvProblem, Any], ...] = (DenseChannels(), DensePixels(), DepthwiseWidth(), Plain())
#: A longer direct sum in float32 could miss the tolerance.
_MOST_FLOAT32_TERMS = 4096


class Spectra(NamedTuple):
    """The packed weights. The others serve the outputs that must be summed directly."""

    spectra: Array  #: (groups, outputs, inputs, pairs of parts)
    errors: Array  #: (groups, outputs, inputs): the bound on a block whose input has a norm of 1
    kernels: Array  #: (all outputs, inputs, *kernel), in float64, as they meet the staged input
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
        if problem.kind == "transposed":
            kernels = w.reshape(-1, inputs, outputs, *problem.kernel).swapaxes(1, 2)[..., ::-1, ::-1, ::-1]
        else:
            kernels = w
        kernels = np.ascontiguousarray(kernels, np.float64).reshape(-1, *problem.kernel)
        spectra, errors = (
            np.empty((len(kernels), *self.spectrum_shape), np.complex128),
            np.empty(len(kernels)),
        )

        unit_error = rounding(blocking.cells, inputs)

        def transform(task: int) -> None:
            own = slice(task * at_once, (task + 1) * at_once)
            spread = np.zeros((len(kernels[own]), *blocking.spans))
            spread[:, :: problem.dilation[0], :: problem.dilation[1], :: problem.dilation[2]] = kernels[own]
            spectra[own] = self.forward(spread)
            with np.errstate(all="ignore"):
                errors[own] = unit_error * norms(as_pairs(spectra[own], len(spread)), blocking.cells)

        run_tasks(transform, ceil_div(len(kernels), at_once), self.target)
        shape = problem.groups, outputs, inputs
        kernels = kernels.reshape(-1, inputs, *problem.kernel)
        return Spectra(as_pairs(spectra, *shape), errors.reshape(shape), kernels, w, bias)

    def run(self, x: Array, y: Array, axes: bytes, packed: Spectra, post: PostList | None) -> None:
        x, y = five_axes(x, axes), five_axes(y, axes)
        spoiled: list[int] = []

        def compute(index: int) -> None:
            boxes = self.blocking.boxes(index)
            with np.errstate(all="ignore"):
                values = self._transformed(x, packed, boxes)
            if values is None:
                spoiled.append(index)
            else:
                self.deliver(values, y, self._origin(boxes), post)

        run_tasks(compute, self.blocking.items, self.target)
        for boxes in map(self.blocking.boxes, spoiled):
            self.deliver(self._summed(x, packed, boxes), y, self._origin(boxes), post)

    def _origin(self, boxes: list[range]) -> tuple[int, ...]:
        groups, images, *outputs = (own.start for own in boxes)
        return images, groups * self.problem.group_outputs, *outputs

    def _transformed(self, x: Array, packed: Spectra, boxes: list[range]) -> Array | None:
        """One item, or None if a direct solver has to make it."""
        problem, (groups, images, *outputs) = self.problem, boxes
        staged = self.staged(
            x[images.start : images.stop, channels_of(groups, problem.group_inputs)], outputs
        )
        values = self._checked(staged, packed, boxes)
        if values is None and prod(self.blocking.spans) == problem.taps and (nans := np.isnan(staged)).any():
            # A transform spreads a NaN over its whole block.
            staged[nans] = 0
            if (values := self._checked(staged, packed, boxes)) is not None:
                reached = windows_with(nans, self.blocking, outputs)
                values[reached.repeat(problem.group_outputs, axis=1)] = np.nan
        if values is not None and packed.bias is not None:
            values += packed.bias[channels_of(groups, problem.group_outputs), None, None, None]
        return values

    def _checked(self, staged: Array, packed: Spectra, boxes: list[range]) -> Array | None:
        """Sums that are each within the tolerance. None if that takes too many direct ones."""
        problem, blocking, (groups, images, *outputs) = self.problem, self.blocking, boxes
        own, channels = slice(groups.start, groups.stop), channels_of(groups, problem.group_outputs)
        spectra = self.forward(self.input_blocks(staged, outputs))
        shape = (len(groups) * problem.group_outputs, *spectra.shape[1:])
        pairs = as_pairs(spectra, len(groups), problem.group_inputs, prod(shape[1:5]))
        errors = np.einsum("goi,gib->gob", packed.errors[own], norms(pairs, blocking.cells))
        if not errors.max() < MOST_ERROR:
            return None
        products = np.empty(shape, spectra.dtype)
        self.correlate(packed.spectra[own], pairs, as_pairs(products, *errors.shape), False)
        del spectra, pairs
        values, tiles = self.tiled(len(images), shape[0], outputs, np.empty)
        tiles[...] = self.back(products, blocking.steps, blocking.strides)
        del products
        errors = np.ascontiguousarray(errors).reshape(shape[:5]).swapaxes(0, 1)
        bounded = values, errors, blocking.steps, GAINS[problem.dtype]
        if not self.doubts.snap(*bounded):
            return values
        is_set = staged != 0
        axes = [
            {"stride": stride, "dilation": dilation, "first": cells.start, "end": cells.stop}
            for stride, dilation, cells in zip(
                blocking.strides, problem.dilation, extents(is_set), strict=True
            )
        ]
        live = windows_with(is_set, blocking, outputs).view(np.uint8)
        budget = fft.settling_cycles(problem, values.size, self.target.machine)
        is_done = self.doubts.settle(
            *bounded, live, staged.swapaxes(0, 1), packed.kernels[channels], axes, budget
        )
        return values if is_done else None

    def _summed(self, x: Array, packed: Spectra, boxes: list[range]) -> Array:
        """One item, by a direct solver on the whole team."""
        problem, (groups, images, *outputs) = self.problem, boxes
        shifts = (1, 1, 1) if problem.kind == "transposed" else [-stride for stride in problem.stride]
        pad: Any = tuple(
            p + own.start * shift for p, own, shift in zip(problem.pad, outputs, shifts, strict=True)
        )
        sizes: Any = tuple(map(len, outputs))
        dtype = "float64" if problem.group_inputs * problem.taps > _MOST_FLOAT32_TERMS else problem.dtype
        part = problem._replace(
            batch=len(images),
            in_channels=len(groups) * problem.group_inputs,
            out_channels=len(groups) * problem.group_outputs,
            groups=len(groups),
            output=sizes,
            pad=pad,
            dtype=dtype,
            x_order=Order(problem.x_order.channels_inner, False),
            y_order=Order(False),
            prepared=False,
        )
        values = np.empty((part.batch, part.out_channels, *sizes), dtype)
        routine = _direct_routine(part, self.target, self.blocking.scratch_bytes - values.nbytes)
        w = packed.w[channels_of(groups, problem.weight_count // problem.groups)].astype(dtype, copy=False)
        bias = (
            None
            if packed.bias is None
            else packed.bias[channels_of(groups, problem.group_outputs)].astype(dtype)
        )
        x = x[images.start : images.stop, channels_of(groups, problem.group_inputs)]
        routine.run(x, values, ALL_AXES, routine.pack(w, bias), None)
        return values


@lru_cache(maxsize=64)
def _direct_routine(problem: ConvProblem, target: Target, workspace: int) -> Routine:
    """`workspace` is that of one thread, so that the config and the bits are the same with any number."""
    alone, offers = target.machine._replace(threads=1, workspace_limit=max(0, workspace)), []
    workers = target.schedule.workers
    machine = alone._replace(threads=workers, workspace_limit=workers * alone.workspace_limit)
    for solver in _DIRECT:
        if solver.decline(problem, alone) is None:
            config = solver.default_config(problem, alone)
            if solver.schedule(problem, config, alone).workspace_bytes <= alone.workspace_limit:
                offers.append((solver.cost(problem, config, alone), solver, config))
    _, solver, config = min(offers, key=lambda offer: offer[0])
    schedule = solver.schedule(problem, config, machine)
    team = target.team if schedule.workers > 1 else 1
    routine: Routine = solver.build(
        problem, config, target._replace(machine=machine, dtype=problem.dtype, schedule=schedule, team=team)
    )
    return routine
