"""The input gradient under padding that repeats the input: each border cell is added to its source."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise

import numpy as np

from fastconv._core.machine import Machine, with_threads
from fastconv._core.problem import BATCH, DEPTH, PADDING_MODES, ConvProblem, Triple, triple
from fastconv._core.sizes import fixed
from fastconv._graph.graph import Node
from fastconv._graph.ops.axes import image_order
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.conv_grad.padding import PaddedBands, padded_bands, padded_problem
from fastconv._heuristics.threads import Schedule, ceil_div
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import conv_of
from fastconv._solvers.conv.dense import DenseChannels
from fastconv._solvers.nn.elementwise import sweep
from fastconv._solvers.protocol import Adapter, B, C, Planned, Solver

#: Adds the steps of a pass with zero padding, from a dy to some cells of the buffer.
Compute = Callable[[ConvProblem, Value, Value], None]
#: `Solver.lower`, with its plan.
Lower = Callable[..., None]


class PadGradient(Adapter[ConvProblem, C, B]):
    """A transposed solver, extended to every padding mode by giving it bands of the padded dx."""

    def __init__(self, solver: Solver[ConvProblem, C, B]) -> None:
        super().__init__(solver)
        self.is_elastic = solver.is_elastic

    def adapted(self, problem: ConvProblem, machine: Machine) -> tuple[ConvProblem, Machine]:
        return problem if problem.mode == "zeros" else padded_bands(problem, machine).problem, machine

    def schedule(self, problem: ConvProblem, config: C, machine: Machine) -> Schedule[B]:
        if problem.mode == "zeros":
            return self.solver.schedule(problem, config, machine)
        bands = padded_bands(problem, machine)
        schedule = self.solver.schedule(bands.problem, config, bands.machine)
        return schedule._replace(shared_bytes=schedule.shared_bytes + bands.buffer_bytes)

    def lower(self, node: Node, plan: Planned[ConvProblem, C, B], program: Builder) -> None:
        if plan.problem.mode == "zeros":
            return self.solver.lower(node, plan, program)
        bands = padded_bands(plan.problem, plan.machine)
        schedule = plan.schedule._replace(shared_bytes=plan.schedule.shared_bytes - bands.buffer_bytes)

        @cache
        def lowering(part: ConvProblem) -> Lower:
            if part == bands.problem:
                return partial(self.solver.lower, plan=Planned(part, plan.config, schedule, bands.machine))
            if self.solver.why_not(part, bands.machine):
                return _by_default(DenseChannels(), part, bands.machine, schedule.workers)
            return _by_default(self.solver, part, bands.machine, schedule.workers)

        def compute(part: ConvProblem, dy: Value, cells: Value) -> None:
            lower = lowering(bands.problem if bands.axis is None else part)
            twin = node._replace(inputs=(dy, *node.inputs[1:]), outputs=(cells,), axes=bytes(range(5)))
            lower(twin._replace(problem=part), program=program)

        # The steps of an image that is cut into rows follow its size.
        problem = conv_of(node) if bands.axis is None else fixed(conv_of(node))
        dy, dx = node.input(0).on_axes(node.axes), node.outputs[0].on_axes(node.axes)
        blocks = ceil_div(plan.problem.batch, bands.problem.batch)
        with program.sharing_packs():
            for first, end in pairwise(problem.batch * i // blocks for i in range(blocks + 1)):
                if end > first:
                    own = [value.sliced(BATCH, first, end - first) for value in (dy, dx)]
                    _lower_images(program, problem, bands, compute, *own)


def _by_default(solver: Solver[ConvProblem, C, B], part: ConvProblem, machine: Machine, team: int) -> Lower:
    config = next(solver.configs(part, machine))
    schedule = solver.schedule(part, config, with_threads(machine, team))
    return partial(solver.lower, plan=Planned(part, config, schedule, machine))


def _but(values: Sequence[int], axis: int, value: int) -> Triple:
    return triple(value if i == axis else own for i, own in enumerate(values))


def _lower_images(
    program: Builder, problem: ConvProblem, bands: PaddedBands, compute: Compute, dy: Value, dx: Value
) -> None:
    """Along a sparse axis the buffer has dx's own cells, and then the computed ones. Others are as padded."""
    images, axis, mode = dx.shape[BATCH], bands.axis or 0, PADDING_MODES.index(problem.mode)
    whole = padded_problem(problem, bands.sparse)._replace(batch=images, y_order=bands.problem.y_order)
    before, size = problem.pad[axis], problem.output[axis]
    rows = size if bands.axis is None else min(size, bands.problem.output[axis])
    starts = [own * is_sparse for own, is_sparse in zip(problem.output, bands.sparse, strict=True)]
    cells = [start + count for start, count in zip(starts, whole.output, strict=True)]
    shape = (images, problem.out_channels, *_but(cells, axis, cells[axis] - (size - rows)))
    order = image_order(bytes(range(5)), whole.y_order.channels_inner)
    buffer = computed = Value.new(TensorSpec.dense(shape, np.dtype(bands.dtype), order))
    module, workers = program.module("conv_grad/padding", bands.dtype), bands.workers(program.machine)

    def compute_rows(first: int, count: int, at: int) -> None:
        if count:
            part = whole._replace(output=_but(whole.output, axis, count), pad=_but(whole.pad, axis, first))
            compute(part, dy, buffer.sliced(DEPTH + axis, at, count))

    def fold(value: Value, i: int, first: int, held: int) -> Value:
        """The `held` cells of dx from `first` along one axis, with all that repeats them added."""
        pad, own, count = problem.pad[i], problem.output[i], whole.output[i]
        tail = pad + (rows if i == axis else own)
        borders = [(0, pad, -pad, 1, 1, 1), (tail, count - pad - own, own, 1, 1, 1)]
        if bands.sparse[i]:
            borders = [(own, count, -pad, problem.kernel[i], problem.stride[i], problem.dilation[i])]
        target = value.sliced(DEPTH + i, 0 if bands.sparse[i] else pad, held)
        for start, count, *places in borders:
            if count:
                border = value.sliced(DEPTH + i, start, count)
                kernel = module.kernel(DEPTH + i, mode, border.shape, own, first, held, *places)
                program.step(kernel, [target, border], images, workers=workers)
        return target

    def store(first: int, held: int) -> None:
        value = fold(buffer, axis, first, held)
        for i in sorted({0, 1, 2} - {axis}):
            value = fold(value, i, 0, problem.output[i])
        sweep(program, value, dx.sliced(DEPTH + axis, first, held), bands.dtype)

    if bands.axis is None:
        if any(bands.sparse):
            sweep(program, Value.number(0), buffer, bands.dtype)
        for i in range(3):
            computed = computed.sliced(DEPTH + i, starts[i], whole.output[i])
        compute(whole, dy, computed)
        return store(0, size)
    compute_rows(0, before, 0)
    compute_rows(before + size, whole.output[axis] - before - size, before + rows)
    for first in range(0, size, rows):
        compute_rows(before + first, held := min(rows, size - first), before)
        store(first, held)
