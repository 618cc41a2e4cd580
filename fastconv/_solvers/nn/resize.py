"""Lowers a resize to a step that finds the taps of each axis, and a box kernel that reads them."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import cast

import numpy as np

from fastconv._core.problem import AXES, BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, MoveProblem
from fastconv._graph.graph import Node
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.ops.resize import Line, Resize
from fastconv._graph.post import map_operands
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.nn.elementwise import parts_of
from fastconv._heuristics.threads import ceil_div
from fastconv._kernels.nn.coordinates import TAP_BYTES, mapper
from fastconv._kernels.runtime.partition import STACK_BOX
from fastconv._solvers.boxes import Operands, Section, box_step
from fastconv._solvers.builder import Builder
from fastconv._solvers.nn.elementwise import as_bits, sweep
from fastconv._solvers.nn.moves import MovePlan, Mover
from fastconv._solvers.nn.runs import plain_post

#: The taps that one task finds.
_TASK_TAPS = 4096


class Resizer(Mover):
    """Its lanes run along the result's fastest dimension: the width if that is resized, else channels."""

    name = "resize"

    def lower(self, node: Node, plan: MovePlan, program: Builder) -> None:
        op, x, (y,), dtype = cast(Resize, node.op), node.input(0), node.outputs, plan.problem.dtype
        if op.lines[0].rounding and not node.post and x.dtype == y.dtype:
            x, y, dtype = as_bits(x), as_bits(y), "float64" if y.dtype.itemsize == 8 else "float32"
        resized, order = {line.dimension: line for line in op.lines}, slowest_first(y.spec)
        moving = [i for i in order if i in resized or y.shape[i] > 1]
        lanes, real = moving[-1], np.dtype(dtype)
        is_dense = x.shape[lanes] == 1 or x.spec.strides[lanes] == real.itemsize
        if not (x.dtype == real and x.spec.aligned and is_dense):
            order.append(order.pop(order.index(lanes)))
            x, given = Value.new(TensorSpec.dense(x.shape, real, order)), x
            sweep(program, given, x, dtype)
        lines = [resized[i] for i in moving if i in resized]
        taps = [program.temporary(line.outputs * TAP_BYTES) for line in lines]
        tasks = ceil_div(sum(line.outputs for line in lines), _TASK_TAPS)
        workers = self.schedule(cast(MoveProblem, node.problem), (), program.machine).workers
        axes = [(x.shape[line.dimension], *line[1:]) for line in lines]
        program.step(mapper(axes, tasks, op.coordinates, op.is_single), taps, tasks, workers=workers)
        self._blend(program, Operands(x, y, post=plain_post(node), own=taps), lines, moving, dtype)

    def _blend(
        self, program: Builder, operands: Operands, lines: list[Line], moving: list[int], dtype: str
    ) -> None:
        """`moving` has the dimensions that count, slowest first. A sixth takes a step for each index."""
        y, resized = cast(Value, operands.y), [line.dimension for line in lines]
        others = [i for i in moving if i not in resized]
        if len(moving) > AXES:
            axis = min(others[:-1], key=y.shape.__getitem__)
            for i in range(y.shape[axis]):
                part = _mapped(operands, partial(Value.sliced, dimension=axis, start=i, count=1))
                self._blend(program, part, lines, [own for own in moving if own != axis], dtype)
            return
        dimensions = dict(zip(range(AXES - len(lines), AXES), resized, strict=True))
        if others:
            dimensions[CHANNEL] = others.pop()
        dimensions.update(zip((BATCH, DEPTH, HEIGHT), others, strict=False))

        def on_axes(value: Value) -> Value:
            shape = [value.shape[dimensions[i]] if i in dimensions else 1 for i in range(AXES)]
            return value.view(
                shape, [value.spec.strides[dimensions[i]] if i in dimensions else 0 for i in range(AXES)]
            )

        operands = _mapped(operands, on_axes)._replace(own=[None] * (3 - len(lines)) + list(operands.own))
        extent, is_planar = cast(Value, operands.y).shape, moving[-1] in resized
        order = range(AXES) if is_planar else [BATCH, DEPTH, HEIGHT, WIDTH, CHANNEL]
        box, workers, scratch, *_ = self.schedule(
            MoveProblem("resize", prod(y.shape), dtype), (), program.machine
        )
        shares_taps = CHANNEL if is_planar and len(lines) == 1 else None
        parts = dict(zip(order, parts_of([extent[i] for i in order], box, shares_taps), strict=True))
        kernel = program.module("nn/resize", dtype).resize(lines[0].rounding is None, not is_planar)
        section = Section(kernel, None, extent, [STACK_BOX if i == order[-1] else 1 for i in range(AXES)])
        box_step(program, [section], operands, [parts[i] for i in range(AXES)], is_planar, workers, scratch)


def _mapped(operands: Operands, function: Callable[[Value], Value]) -> Operands:
    """With `function` applied to each value that has the result's dimensions."""
    post = map_operands(operands.post, function)
    x, y = (value and function(value) for value in operands[:2])
    return operands._replace(x=x, y=y, post=post)
