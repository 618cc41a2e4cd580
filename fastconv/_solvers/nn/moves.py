"""Lowers pad, gather and arange."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from math import prod
from typing import cast

from fastconv._core.dtypes import INT64, Array
from fastconv._core.machine import Machine
from fastconv._core.problem import ElementwiseProblem, MoveProblem
from fastconv._graph.graph import Node
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.ops.shape import Arange, Gather, Pad, out_of_bounds
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.nn import elementwise
from fastconv._heuristics.threads import Schedule, ceil_div
from fastconv._kernels.nn import indexing
from fastconv._kernels.runtime.partition import STACK_BOX
from fastconv._solvers.builder import Builder
from fastconv._solvers.nn.elementwise import dense_as, sweep
from fastconv._solvers.protocol import Planned, Solver

MovePlan = Planned[MoveProblem, tuple[()], int]


class Mover(Solver[MoveProblem, tuple[()], int]):
    """It is scheduled as an elementwise pass over its result."""

    def configs(self, problem: MoveProblem, machine: Machine) -> Iterator[tuple[()]]:
        yield ()

    def cost(self, problem: MoveProblem, config: tuple[()], machine: Machine) -> float:
        return elementwise.cycles(ElementwiseProblem(problem.elements, problem.dtype), machine)

    def schedule(self, problem: MoveProblem, config: tuple[()], machine: Machine) -> Schedule[int]:
        return elementwise.schedule(ElementwiseProblem(problem.elements, problem.dtype), machine, STACK_BOX)


def _reversed(value: Value, axis: int) -> Value:
    strides = list(value.spec.strides)
    strides[axis] = -strides[axis]
    return value.view(value.shape, strides, (value.shape[axis] - 1) * value.spec.strides[axis])


def _extend(program: Builder, line: Value, axis: int, size: int, mode: str, dtype: str) -> None:
    """Fill `line` from its first `size` cells along the axis. Each copy about doubles what is there."""
    done, total, skipped = size, line.shape[axis], int(mode == "reflect")
    while done < total:
        if mode == "edge" or size == 1:
            count, source = total - done, line.sliced(axis, done - 1, 1)
        elif mode == "wrap":
            source = line.sliced(axis, 0, count := min(done, total - done))
        else:
            count = min(done - skipped, total - done)
            source = _reversed(line.sliced(axis, done - skipped - count, count), axis)
        sweep(program, source, line.sliced(axis, done, count), dtype)
        done += count


class Padder(Mover):
    """Copies x, and then fills the borders axis by axis, from the cells that the result has by then."""

    name = "pad"

    def lower(self, node: Node, plan: MovePlan, program: Builder) -> None:
        op, x, cell, dtype = cast(Pad, node.op), node.input(0), node.inputs[1], plan.problem.dtype
        assert not node.post
        inner, wider = node.outputs[0], []
        for axis in slowest_first(inner.spec):
            if op.pads[axis][0] or op.pads[axis][1]:
                wider.append((axis, inner))
                inner = inner.sliced(axis, op.pads[axis][0], x.shape[axis])
        sweep(program, x, inner, dtype)
        for axis, whole in reversed(wider):
            (before, after), size = op.pads[axis], x.shape[axis]
            if cell is None:
                _extend(program, whole.sliced(axis, before, size + after), axis, size, op.mode, dtype)
                _extend(
                    program, _reversed(whole.sliced(axis, 0, before + size), axis), axis, size, op.mode, dtype
                )
            else:
                sweep(program, cell, whole.sliced(axis, 0, before), dtype)
                sweep(program, cell, whole.sliced(axis, before + size, after), dtype)


def _step_of(value: Value, dimensions: list[int]) -> int | None:
    """The stride of these dimensions joined into one, if they can be."""
    shape, strides = value.spec[:2]
    moving = [i for i in dimensions if shape[i] != 1]
    if all(strides[i] == strides[j] * shape[j] for i, j in pairwise(moving)):
        return strides[moving[-1]] if moving else value.dtype.itemsize
    return None


def _refuse(axis: int, x: Array, indices: Array) -> None:
    size = x.shape[axis]
    raise out_of_bounds(indices.min() if indices.min() < -size else indices.max(), axis, size)


class Gatherer(Mover):
    """Sees x in its memory order as (outer, axis, run), and copies one run for each index."""

    name = "gather"

    def lower(self, node: Node, plan: MovePlan, program: Builder) -> None:
        op, x, (y,), dtype = cast(Gather, node.op), node.input(0), node.outputs, plan.problem.dtype
        assert not node.post
        given, rank = dense_as(program, node.input(1), INT64), len(node.input(1).shape)
        count = prod(given.shape)
        indices, is_outside = program.temporary(count * INT64.itemsize), program.temporary(4)
        program.step(indexing.checker(count, x.shape[op.axis]), [given, indices, is_outside])
        if not given.is_constant:
            with program.when(is_outside):
                program.host(partial(_refuse, op.axis), x, given)
        if y.spec.is_empty:
            return
        order, result_order, size = slowest_first(x.spec), op.order(x.spec, rank), x.dtype.itemsize
        outer, inner = order[: order.index(op.axis)], order[order.index(op.axis) + 1 :]
        if _step_of(x, outer) is None or _step_of(x, inner) != size:
            x, source = Value.new(TensorSpec.dense(x.shape, x.dtype, order)), x
            sweep(program, source, x, dtype)
        is_dense = _step_of(y, result_order) == size
        target = y if is_dense else Value.new(TensorSpec.dense(y.shape, y.dtype, result_order))
        rows, run = (prod(x.shape[i] for i in dimensions) for dimensions in (outer, inner))
        box, workers, *_ = self.schedule(cast(MoveProblem, node.problem), (), program.machine)
        tasks = ceil_div(rows * count * run, box)
        planes = x.view((rows, x.shape[op.axis]), (cast(int, _step_of(x, outer)), x.spec.strides[op.axis]))
        kernel = indexing.gatherer(rows, count, run * size, tasks)
        program.step(kernel, [planes, indices, target], tasks, workers=workers)
        if not is_dense:
            sweep(program, target, y, dtype)


class Counter(Mover):
    name = "arange"

    def lower(self, node: Node, plan: MovePlan, program: Builder) -> None:
        op, (y,) = cast(Arange, node.op), node.outputs
        assert not node.post
        target = (
            y if y.spec.is_c_contiguous and y.spec.aligned else Value.new(TensorSpec.dense(y.shape, INT64))
        )
        program.step(indexing.counter(op.start, op.step, op.size), [target])
        if target is not y:
            sweep(program, target, y, plan.problem.dtype)
