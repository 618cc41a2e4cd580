"""The FFT solver's host step for a forward or transposed pass."""

from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._core.machine import Machine
from fastconv._core.problem import AXES, ConvProblem, Order, triple
from fastconv._graph.graph import Node, Op
from fastconv._graph.ops.exactness import PostOnArrays
from fastconv._graph.post import on_axes
from fastconv._graph.values import Value
from fastconv._heuristics.fft import blocks as fft
from fastconv._heuristics.threads import ceil_div
from fastconv._kernels.calls.cache import Compiled
from fastconv._solvers.boxes import Operands
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import BoxedSolver
from fastconv._solvers.conv.dense import DenseChannels, DensePixels
from fastconv._solvers.conv.depthwise import DepthwiseWidth
from fastconv._solvers.conv.no_workspace import NoWorkspace
from fastconv._solvers.fft.blocks import Transformer, as_pairs, channels_of
from fastconv._solvers.fft.bounds import GAINS, MOST_ERROR, extents, norms, rounding, windows_with
from fastconv._solvers.nn.elementwise import dense_as, sweep
from fastconv._solvers.protocol import Planned

_DIRECT: list[BoxedSolver[Any, Any]] = [DenseChannels(), DensePixels(), DepthwiseWidth(), NoWorkspace()]
#: A longer direct sum in float32 could miss the tolerance.
_MOST_FLOAT32_TERMS = 4096
Inputs = tuple[Value | None, ...]
#: An item as a problem of its own, and the bytes of workspace for it.
Part = tuple[ConvProblem, int]


class Spectra(NamedTuple):
    """The packed weights."""

    spectra: Array  #: (groups, outputs, inputs, pairs of parts)
    errors: Array  #: (groups, outputs, inputs): the bound on a block whose input has a norm of 1
    kernels: Array  #: (all outputs, inputs, *kernel), in float64, as they meet the staged input


class FftForward(Transformer):
    """Overlap-save: a block of the result is the inverse of the input's spectrum times the kernel's."""

    def lower(self, node: Node, program: Builder) -> None:
        problem, w, bias, real = self.problem, node.input(1), node.inputs[2], np.dtype(self.problem.dtype)
        x, y = node.input(0).on_axes(node.axes), node.outputs[0].on_axes(node.axes)
        key = "fft", problem.kind, real, problem.groups, problem.dilation, self.blocking.lengths
        each = self.blocking.spectrum_bytes + (1 + problem.taps) * fft.CELL_BYTES
        dense, size = dense_as(program, w, real), problem.out_channels * problem.group_inputs * each
        packed = program.packed(key, [w], size, lambda own, memory: own.host(self._pack, dense, memory))
        post = [
            step._replace(operand=step.operand and step.operand.broadcast_to(y.shape), per_channel=False)
            for step in on_axes(node.post, node.axes)
        ]
        self._epilogue = _epilogue(self.plan.machine, program.flush_denormals, real.name)
        direct = partial(_lower_direct, node.op, self.plan.machine, self.plan.schedule.workers)
        self._direct = program.nested(direct)
        program.host(
            lambda x, y, *rest: self.resized(x, y)._run(x, y, *rest),
            *(x, y, packed, dense, bias and dense_as(program, bias, real), post),
            elementwise=Operands(x, y, post=post).elementwise,
        )

    def _spectra_in(self, memory: Array) -> Spectra:
        problem, cells = self.problem, memory.view(np.float64)
        shape = problem.groups, problem.group_outputs, problem.group_inputs
        kernels = len(cells) - problem.weight_count
        errors = kernels - prod(shape)
        return Spectra(
            cells[:errors].reshape(*shape, -1),
            cells[errors:kernels].reshape(shape),
            cells[kernels:].reshape(-1, problem.group_inputs, *problem.kernel),
        )

    def _pack(self, w: Array, memory: Array) -> None:
        problem, blocking, packed = self.problem, self.blocking, self._spectra_in(memory)
        inputs, outputs, at_once = problem.group_inputs, problem.group_outputs, blocking.filters
        if problem.kind == "transposed":
            w = w.reshape(-1, inputs, outputs, *problem.kernel).swapaxes(1, 2)[..., ::-1, ::-1, ::-1]
        # On the team, so that float32 denormals are flushed if they should be. In float64 they are normal.
        self.parallel_for(lambda _: np.copyto(packed.kernels.reshape(w.shape), w), 1)
        kernels, errors = packed.kernels.reshape(-1, *problem.kernel), packed.errors.reshape(-1)
        spectra = packed.spectra.reshape(len(kernels), -1)
        unit_error = rounding(blocking.cells, inputs)

        def transform(task: int) -> None:
            own = slice(task * at_once, (task + 1) * at_once)
            spread = np.zeros((len(kernels[own]), *blocking.spans))
            spread[:, :: problem.dilation[0], :: problem.dilation[1], :: problem.dilation[2]] = kernels[own]
            spectra[own] = as_pairs(self.forward(spread), len(spread))
            with np.errstate(all="ignore"):
                errors[own] = unit_error * norms(spectra[own], blocking.cells)

        self.parallel_for(transform, ceil_div(len(kernels), at_once))

    def _run(
        self, x: Array, y: Array, memory: Array, w: Array, bias: Array | None, post: PostOnArrays
    ) -> None:
        problem, packed = self.problem, self._spectra_in(memory)
        spoiled: list[list[range]] = []

        def deliver(values: Array, boxes: list[range]) -> None:
            images, *cells = (slice(own.start, own.stop) for own in boxes[1:])
            box = images, channels_of(boxes[0], problem.group_outputs), *cells
            own = [s if s.operand is None else s._replace(operand=s.operand[box]) for s in post]
            with np.errstate(all="ignore"):
                self._epilogue.run((values.astype(problem.dtype, copy=False), own), y[box], {})

        def compute(index: int) -> None:
            boxes = self.blocking.boxes(index)
            with np.errstate(all="ignore"):
                values = self._transformed(x, packed, bias, boxes)
            if values is None:
                spoiled.append(boxes)
            else:
                deliver(values, boxes)

        self.parallel_for(compute, self.blocking.items)
        for boxes in spoiled:
            deliver(self._summed(x, w, bias, boxes), boxes)

    def _transformed(self, x: Array, packed: Spectra, bias: Array | None, boxes: list[range]) -> Array | None:
        """One item, or None if a direct solver has to make it."""
        problem, (groups, images, *outputs) = self.problem, boxes
        inputs = x[images.start : images.stop, channels_of(groups, problem.group_inputs)]
        staged = self.staged(inputs, outputs)
        values = self._checked(staged, packed, boxes)
        if values is None and prod(self.blocking.spans) == problem.taps and (nans := np.isnan(staged)).any():
            # A transform spreads a NaN over its whole block.
            staged[nans] = 0
            if (values := self._checked(staged, packed, boxes)) is not None:
                reached = windows_with(nans, self.blocking, outputs)
                values[reached.repeat(problem.group_outputs, axis=1)] = np.nan
        if values is not None and bias is not None:
            values += bias[channels_of(groups, problem.group_outputs), None, None, None]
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
            {"stride": stride, "dilation": dilation, "first": at.start, "end": at.stop}
            for stride, dilation, at in zip(blocking.strides, problem.dilation, extents(is_set), strict=True)
        ]
        live = windows_with(is_set, blocking, outputs).view(np.uint8)
        budget = fft.settling_cycles(problem, values.size, self.plan.machine)
        operands = live, staged.swapaxes(0, 1), packed.kernels[channels]
        return values if self.doubts.settle(*bounded, *operands, axes, budget) else None

    def _summed(self, x: Array, w: Array, bias: Array | None, boxes: list[range]) -> Array:
        """One item, by a direct solver on the whole team."""
        problem, (groups, images, *outputs) = self.problem, boxes
        shifts = (1, 1, 1) if problem.kind == "transposed" else [-stride for stride in problem.stride]
        pad = triple(p + own.start * k for p, own, k in zip(problem.pad, outputs, shifts, strict=True))
        sizes = triple(map(len, outputs))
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
        x = x[images.start : images.stop, channels_of(groups, problem.group_inputs)]
        w = w[channels_of(groups, len(w) // problem.groups)]
        bias = None if bias is None else bias[channels_of(groups, problem.group_outputs)]
        workspace = max(0, self.blocking.scratch_bytes - values.nbytes)
        self._direct.run(((x, w, bias), (part, workspace)), values, {})
        return values


@lru_cache(maxsize=16)
def _epilogue(machine: Machine, flush_denormals: bool, dtype: str) -> Compiled:
    """Takes an item through the post-ops to y, on the calling thread."""
    builder = Builder.alone(machine, flush_denormals)
    return builder.nested(lambda own, x, post, y: sweep(own, x, y, dtype, post))


def _lower_direct(
    op: Op, machine: Machine, workers: int, program: Builder, inputs: Inputs, part: Part, y: Value
) -> None:
    """The workspace is that of one thread, so that the config and the bits are the same with any number."""
    problem, workspace = part
    alone, offers = machine._replace(workspace_limit=workspace), []
    for solver in _DIRECT:
        if solver.why_not(problem, alone) is None:
            config = next(solver.configs(problem, alone))
            if solver.schedule(problem, config, alone).workspace_bytes <= workspace:
                offers.append((solver.cost(problem, config, alone), solver, config))
    _, solver, config = min(offers, key=lambda offer: offer[0])
    team = alone._replace(threads=workers, workspace_limit=workers * workspace)
    plan = Planned(problem, config, solver.schedule(problem, config, team), team._replace(threads=1))
    solver.lower(Node(op, inputs, (), (y,), problem, bytes(range(AXES)), False), plan, program)
