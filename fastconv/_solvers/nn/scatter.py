"""Lowers the adjoint of a gather or a resize."""

from math import prod
from typing import cast

from fastconv._core.dtypes import INT64
from fastconv._core.problem import MoveProblem
from fastconv._core.sizes import lesser
from fastconv._graph.graph import Node
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.ops.scatter import ScatterAdd
from fastconv._graph.ops.shape import transpose
from fastconv._heuristics.threads import ceil_div
from fastconv._kernels.nn.coordinates import TAP_BYTES, mapper
from fastconv._kernels.nn.scatter_add import scatterer
from fastconv._solvers.builder import Builder
from fastconv._solvers.nn.elementwise import dense_as
from fastconv._solvers.nn.moves import MovePlan, Mover


class Scatterer(Mover):
    """Sees dy in its memory order as (outer, axis, run). A task that cuts the axis reads all its indices."""

    name = "scatter_add"

    def lower(self, node: Node, plan: MovePlan, program: Builder) -> None:
        op, (dx,), order = cast(ScatterAdd, node.op), node.outputs, slowest_first(node.input(0).spec)
        dy, at = dense_as(program, transpose(node.input(0), order), dx.dtype), order.index(op.axis)
        outer, count, run = prod(dy.shape[:at]), dy.shape[at], prod(dy.shape[at + 1 :])
        if op.resize is None:
            table = dense_as(program, node.input(1), INT64)
        else:
            table, lines = program.temporary(count * TAP_BYTES), [(op.size, *op.resize.lines[0][1:])]
            program.step(mapper(lines, 1, op.resize.coordinates, op.resize.is_single), [table])
        box, workers, *_ = self.schedule(cast(MoveProblem, node.problem), (), program.machine)
        outer_parts = lesser(outer, ceil_div(node.problem.flops, box))
        size_parts = lesser(op.size, ceil_div(workers, outer_parts))
        kernel = scatterer(outer, count, op.size, run, outer_parts, size_parts, op.resize is not None)
        program.step(kernel, [dy, table, dx], outer_parts * size_parts, workers=workers)
