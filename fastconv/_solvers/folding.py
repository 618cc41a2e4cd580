"""The input gradient under padding that repeats the input: each border cell is added to its source."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem, Order
from fastconv._heuristics.long_sums import SPARE_ADDITIONS
from fastconv._heuristics.threads import Schedule, even_block
from fastconv._kernels.arrays import Allocator
from fastconv._kernels.program import PostList
from fastconv._solvers.dense import DenseChannels
from fastconv._solvers.pointwise import program_within
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.routine import Array, Routine

ALL_AXES = bytes(range(5))


def padded_sizes(problem: ConvProblem) -> tuple[int, int, int]:
    """The cells of the padded dx that any tap reaches or that are dx's own."""
    depth, height, width = (
        max(problem.span(i, problem.size[i]), problem.pad[i] + problem.output[i]) for i in range(3)
    )
    return depth, height, width


def repeats_of(problem: ConvProblem) -> int:
    """A bound on the times that one weight adds to one output."""
    if problem.kind != "transposed" or problem.mode == "zeros":
        return 1
    copies = zip(problem.size, padded_sizes(problem), problem.output, strict=True)
    return prod(min(size, padded - own + 1) for size, padded, own in copies)


def _folds_in_float64(problem: ConvProblem) -> bool:
    """Whether one cell has too many copies to add them up in float32."""
    sizes = zip(padded_sizes(problem), problem.output, strict=True)
    copies = [padded - own if problem.mode == "replicate" else padded // own for padded, own in sizes]
    return problem.itemsize == 4 and sum(copies) > SPARE_ADDITIONS


def _sparse_axes(problem: ConvProblem) -> list[int]:
    """The axes along which the stride or the dilation skips most of the padded dx."""
    cells = zip(padded_sizes(problem), problem.size, problem.kernel, problem.output, strict=True)
    return [axis for axis, (padded, size, taps, own) in enumerate(cells) if padded > 4 * (size * taps + own)]


def _side_by_side(problem: ConvProblem) -> ConvProblem:
    """The padded dx, but with just one cell for each tap of each window along the sparse axes."""
    sizes, stride, dilation = list(padded_sizes(problem)), list(problem.stride), list(problem.dilation)
    for axis in _sparse_axes(problem):
        size, taps = problem.size[axis], problem.kernel[axis]
        sizes[axis], stride[axis], dilation[axis] = size * taps, taps if size > 1 else 1, 1
    changed: dict[str, Any] = {"output": tuple(sizes), "stride": tuple(stride), "dilation": tuple(dilation)}
    return problem._replace(**changed)


def _banded_axis(problem: ConvProblem) -> int:
    return next((axis for axis in range(2) if problem.output[axis] > 1), 2)


def band_problem(problem: ConvProblem, machine: Machine) -> ConvProblem:
    """The first band of the padded dx: whole images if they are small or sparse, else some rows of one."""
    if problem.mode == "zeros":
        return problem
    whole, axis = _side_by_side(problem), _banded_axis(problem)
    sizes = list(whole.output)
    budget = min(8 * machine.l2, machine.workspace_limit // 4)
    image = prod(sizes) * problem.out_channels * problem.itemsize
    if not _sparse_axes(problem):
        sizes[axis] = even_block(sizes[axis], max(1, budget * sizes[axis] // image))
    return whole._replace(
        batch=even_block(problem.batch, max(1, budget // image)),
        output=(sizes[0], sizes[1], sizes[2]),
        pad=(0, 0, 0),
        mode="zeros",
        y_order=Order(problem.y_order.channels_inner),
    )


def band_bytes(problem: ConvProblem, band: ConvProblem) -> int:
    """A band, and the rows of border that wait for theirs."""
    itemsize = 12 if _folds_in_float64(problem) else band.itemsize
    if _sparse_axes(problem):  # a band, and what folding one axis makes of it
        return 2 * band.batch * band.out_channels * prod(map(max, band.output, problem.output)) * itemsize
    axis, padded = _banded_axis(problem), padded_sizes(problem)
    rows = band.output[axis] + (padded[axis] - problem.output[axis] if band.output != padded else 0)
    return band.batch * band.out_channels * prod(band.output) // band.output[axis] * rows * itemsize


def five_axes(array: Array, axes: bytes) -> Array:
    present = sorted(axes)
    return np.asarray(array).transpose([axes.index(axis) for axis in present])[
        tuple(slice(None) if axis in present else None for axis in range(5))
    ]


def _sources(problem: ConvProblem, axis: int, cells: Array) -> Array:
    """The cells of dx that these cells of the padded dx repeat."""
    size, cells = problem.output[axis], cells - problem.pad[axis]
    if problem.mode == "replicate":
        return cells.clip(0, size - 1)
    if problem.mode == "circular":
        return cells % size
    repeats_edge = problem.mode == "symmetric"
    period = max(1, 2 * (size - 1 + repeats_edge))
    cells %= period
    return np.where(cells < size, cells, period - repeats_edge - cells)


def _borders(problem: ConvProblem, axis: int) -> Iterator[tuple[int, int]]:
    """Each border cell of a padded axis, with the padded index of its source."""
    before, size = problem.pad[axis], problem.output[axis]
    cells = np.r_[:before, before + size : padded_sizes(problem)[axis]]
    return zip(cells.tolist(), (_sources(problem, axis, cells) + before).tolist(), strict=True)


class Folding(Solver[ConvProblem, Any]):
    """A transposed solver, extended to every padding mode by giving it bands of the padded dx."""

    def __init__(self, solver: Solver[ConvProblem, Any]) -> None:
        self.solver, self.name, self.direct = solver, solver.name, solver.direct

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        return self.solver.decline(band_problem(problem, machine), machine)

    def default_config(self, problem: ConvProblem, machine: Machine) -> Any:
        return self.solver.default_config(band_problem(problem, machine), machine)

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterable[Any]:
        return self.solver.configs(band_problem(problem, machine), machine)

    def least_cost(self, problem: ConvProblem, machine: Machine) -> float:
        return self.solver.least_cost(band_problem(problem, machine), machine)

    def suits(self, problem: ConvProblem, config: Any, target: Target, w: Array) -> bool:
        return self.solver.suits(band_problem(problem, target.machine), config, target, w)

    def cost(self, problem: ConvProblem, config: Any, machine: Machine) -> float:
        return self.solver.cost(band_problem(problem, machine), config, machine)

    def schedule(self, problem: ConvProblem, config: Any, machine: Machine) -> Schedule:
        band = band_problem(problem, machine)
        if band is problem:
            return self.solver.schedule(problem, config, machine)
        schedule = self.solver.schedule(band, config, _less_bands(problem, band, machine))
        return schedule._replace(shared_bytes=schedule.shared_bytes + band_bytes(problem, band))

    def build(self, problem: ConvProblem, config: Any, target: Target) -> Any:
        band = band_problem(problem, target.machine)
        first = self.solver.build(band, config, target)
        if band is problem:
            return first
        machine = _less_bands(problem, band, target.machine)

        def build(part: ConvProblem) -> Any:
            if part == band:
                return first
            solver = DenseChannels() if self.solver.decline(part, machine) else self.solver
            own = solver.default_config(part, machine)
            schedule = solver.schedule(part, own, machine._replace(threads=target.schedule.workers))
            team = target.team if schedule.workers > 1 else 1
            return solver.build(part, own, target._replace(schedule=schedule, team=team))

        return (SparseRoutine if _sparse_axes(problem) else FoldedRoutine)(problem, band, build, target)


def _less_bands(problem: ConvProblem, band: ConvProblem, machine: Machine) -> Machine:
    return machine._replace(workspace_limit=max(0, machine.workspace_limit - band_bytes(problem, band)))


class FoldedRoutine:
    """Computes the padded dx band by band, with routines that `build` makes for zero padding."""

    writes_once = True

    def __init__(
        self, problem: ConvProblem, band: ConvProblem, build: Callable[[ConvProblem], Routine], target: Target
    ) -> None:
        self._problem, self._band, self._build, self._target = problem, band, build, target
        self.pack_key = ("folded", problem.dtype)

    @cached_property
    def _borders(self) -> list[list[tuple[int, int]]]:
        return [list(_borders(self._problem, axis)) for axis in range(3)]

    def pack(self, w: Array, bias: Array | None) -> Any:
        return w

    def run(self, x: Array, y: Array, axes: bytes, packed: Any, post: PostList | None) -> None:
        dy, dx, packs = five_axes(x, axes), five_axes(y, axes), dict[Any, Any]()
        with np.errstate(all="ignore"):
            for first in range(0, len(dx), self._band.batch):
                images = slice(first, first + self._band.batch)
                self._fold(dy[images], dx[images], packed, packs)

    def _computed(self, part: ConvProblem, dy: Array, w: Array, packs: dict[Any, Any]) -> Array:
        routine = self._build(part)
        if routine.pack_key not in packs:
            packs.clear()
            packs[routine.pack_key] = routine.pack(w, None)
        order = (0, 2, 3, 4, 1) if part.y_order.channels_inner else None
        cells: Array = Allocator((len(dy), part.out_channels, *part.output), part.dtype, order)()
        routine.run(dy, cells, ALL_AXES, packs[routine.pack_key], None)
        return cells.astype(np.float64) if _folds_in_float64(self._problem) else cells

    def _rows(self, dy: Array, first: int, end: int, w: Array, packs: dict[Any, Any]) -> Array:
        """Padded rows of dx with the other axes folded and trimmed, and the banded axis first."""
        problem, axis = self._problem, _banded_axis(self._problem)
        output, pad = list(self._band.output), [0, 0, 0]
        output[axis], pad[axis] = end - first, first
        part = self._band._replace(
            batch=len(dy), output=(output[0], output[1], output[2]), pad=(pad[0], pad[1], pad[2])
        )
        rows = self._computed(part, dy, w, packs)
        for other in {0, 1, 2} - {axis}:
            lines = rows.swapaxes(0, 2 + other)
            for cell, source in self._borders[other]:
                lines[source] += lines[cell]
            rows = lines[problem.pad[other] : problem.pad[other] + problem.output[other]].swapaxes(
                0, 2 + other
            )
        return rows.swapaxes(0, 2 + axis)

    def _fold(self, dy: Array, dx: Array, w: Array, packs: dict[Any, Any]) -> None:
        axis = _banded_axis(self._problem)
        before, padded = self._problem.pad[axis], padded_sizes(self._problem)[axis]
        end, step = before + self._problem.output[axis], self._band.output[axis]
        whole = self._rows(dy, 0, padded, w, packs) if step == padded else None

        def rows(first: int, last: int) -> Any:
            return (
                ()
                if first == last
                else self._rows(dy, first, last, w, packs)
                if whole is None
                else whole[first:last]
            )

        head, tail = rows(0, before), rows(end, padded)
        for first in range(before, end, step):
            band = rows(first, min(end, first + step))
            for cell, source in self._borders[axis]:
                if first <= source < first + step:
                    band[source - first] += head[cell] if cell < before else tail[cell - end]
            target = dx.swapaxes(0, 2 + axis)[first - before : first - before + step]
            self._store(band.swapaxes(0, 2 + axis), target.swapaxes(0, 2 + axis))

    def _store(self, values: Array, target: Array) -> None:
        if target.dtype.kind == "f":
            target[...] = values
        else:  # the kernels round and saturate
            box = self._problem._replace(batch=len(target), output=target.shape[2:])
            program_within(box, False, self._target).run(values, target, ALL_AXES, (None, None), None)


class SparseRoutine(FoldedRoutine):
    """Computes only the cells of the padded dx that a tap reaches, and adds each to its source."""

    def _fold(self, dy: Array, dx: Array, w: Array, packs: dict[Any, Any]) -> None:
        problem, sparse = self._problem, _sparse_axes(self._problem)
        values = self._computed(self._band._replace(batch=len(dy)), dy, w, packs)
        for axis in range(3):
            cells = np.arange(self._band.output[axis])
            if axis in sparse:
                window, tap = np.divmod(cells, problem.kernel[axis])
                cells = window * problem.stride[axis] + tap * problem.dilation[axis]
            lines = values.swapaxes(0, 2 + axis)
            folded = np.zeros((problem.output[axis], *lines.shape[1:]), lines.dtype)
            np.add.at(folded, _sources(problem, axis, cells), lines)
            values = folded.swapaxes(0, 2 + axis)
        self._store(values, dx)
