"""Max and average pooling, and their gradients."""

from collections.abc import Iterator
from math import inf, prod
from typing import Any, Generic, TypeVar, cast

import numpy as np

from fastconv._core.machine import Machine
from fastconv._core.pool import PoolProblem
from fastconv._core.problem import CHANNEL, WIDTH, Triple
from fastconv._graph.graph import Node
from fastconv._graph.post import on_axes
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.boxes import Box, Boxes, cycles_alone, partition, schedule_of
from fastconv._heuristics.elastic import Extents, stretch
from fastconv._heuristics.nn import pool
from fastconv._heuristics.staging import bare_window
from fastconv._heuristics.threads import Schedule
from fastconv._kernels.nn.pool_partials import PARTIAL_BYTES, RUN
from fastconv._kernels.runtime.partition import BoxKernel
from fastconv._solvers.boxes import Operands, Section, box_step
from fastconv._solvers.builder import Builder
from fastconv._solvers.nn.elementwise import dense_as, sweep
from fastconv._solvers.protocol import Planned, Solver

#: Beyond this, the lines of `pool_width` would not stay in cache.
WIDEST = 4096
#: A window of more cells is several tasks, so that Ctrl-C is seen in time.
MOST_CELLS = 1 << 22
_NOT_EXACT = "computes in floats, which do not hold all 64-bit integers"
T = TypeVar("T", bound=pool.PoolTiling)
PoolPlan = Planned[PoolProblem, tuple[()], Boxes]


def fill_empty(node: Node, program: Builder) -> None:
    """Every window holds only padding."""
    value = node.inputs[1] or Value.number(-inf if node.problem.kind == "max_pool" else 0)
    y, post = node.outputs[0].on_axes(node.axes), on_axes(node.post, node.axes)
    sweep(program, value.on_axes(bytes([CHANNEL])), y, "float64", post)


def _shared_params(problem: PoolProblem) -> dict[str, object]:
    (before, after), is_mean = problem.counted, problem.kind.startswith("avg_pool")
    counts_all = before == problem.before and all(a <= b for a, b in zip(problem.after, after, strict=True))
    return {
        "largest": not is_mean,
        "winners": problem.kind == "pool_winners",
        "counted": {"before": before, "after": after, "all": counts_all or not is_mean},
    }


def _operands(node: Node, program: Builder) -> Operands:
    problem, zeros = cast(PoolProblem, node.problem), node.inputs[1]
    zeros = zeros and dense_as(program, zeros.broadcast_to((problem.channels,)), np.dtype(problem.dtype))
    x, y = node.input(0).on_axes(node.axes), node.outputs[0].on_axes(node.axes)
    return Operands(x, y, post=on_axes(node.post, node.axes), own=[zeros])


def _section(node: Node, tiling: pool.PoolTiling, kernel: BoxKernel, image: Triple) -> Section:
    """Over all of the node's images and channels, and the spatial extent `image`."""
    problem = cast(PoolProblem, node.problem)
    window = bare_window(tiling.problem).over(problem.size, problem.before)
    return Section(kernel, window, (problem.batch, problem.channels, *image), tiling.unit)


class PoolSolver(Solver[PoolProblem, tuple[()], Boxes], Generic[T]):
    tiling: type[T]

    def configs(self, problem: PoolProblem, machine: Machine) -> Iterator[tuple[()]]:
        yield ()

    def cost(self, problem: PoolProblem, config: tuple[()], machine: Machine) -> float:
        return cycles_alone(self.tiling(problem, machine, RUN))

    def schedule(self, problem: PoolProblem, config: tuple[()], machine: Machine) -> Schedule[Boxes]:
        tiling = self.tiling(problem, machine, RUN)
        return schedule_of(tiling, partition(tiling))

    def step(
        self,
        node: Node,
        plan: PoolPlan,
        program: Builder,
        kernel: BoxKernel,
        operands: Operands,
        image: Triple,
    ) -> None:
        tiling = self.tiling(plan.problem, plan.machine, RUN)
        section = _section(node, tiling, kernel, image)
        (parts, _), workers, scratch, *_ = plan.schedule
        box_step(program, [section], operands, parts, tiling.channels_outer, workers, scratch)


class ForwardPool(PoolSolver[pool.ForwardTiling]):
    """Its kernel has its name."""

    is_elastic = True

    def band_tiling(self, problem: PoolProblem, config: tuple[()], machine: Machine) -> pool.ForwardTiling:
        return self.tiling(problem, machine, RUN)

    def elastic_extents(self, problem: PoolProblem) -> Extents:
        return pool.extents_of(problem)

    def kernel(self, problem: PoolProblem, tiling: pool.ForwardTiling, box: Box, program: Builder) -> Any:
        params = _shared_params(problem)
        params.update(in_place=tiling.in_place, piecewise=tiling.piecewise, stepping=tiling.stepping)
        params.update(zip(("rows", "pitch"), tiling.lines(box), strict=True))
        params.update(zip(("staged", "lines", "columns", "sums"), tiling.layout(box).offsets, strict=True))
        return program.module(f"nn/{self.name}", problem.dtype).kernel(params)

    def band_layer(
        self,
        node: Node,
        problem: PoolProblem,
        config: tuple[()],
        tiling: pool.ForwardTiling,
        box: Box,
        program: Builder,
    ) -> tuple[Section, Operands]:
        kernel, image = self.kernel(problem, tiling, box, program), cast(PoolProblem, node.problem).output
        return _section(node, tiling, kernel, image), _operands(node, program)

    def lower(self, node: Node, plan: PoolPlan, program: Builder) -> None:
        extents = self.elastic_extents(cast(PoolProblem, node.problem))
        tiling = self.tiling(plan.problem, plan.machine, RUN).unbound(extents)
        (parts, box), workers, *_ = plan.schedule
        cut = stretch(parts, tiling.extent, extents, workers)
        largest = cut.box(box, tiling.unit)
        section, operands = self.band_layer(node, plan.problem, (), tiling, largest, program)
        scratch = tiling.scratch_bytes(largest)
        box_step(program, [section], operands, cut.parts, tiling.channels_outer, workers, scratch)


class PoolBytes(ForwardPool):
    name, tiling = "pool_bytes", pool.ByteTiling

    def why_not(self, problem: PoolProblem, machine: Machine) -> str | None:
        if not (
            problem.kind == "max_pool" and problem.has_bytes and problem.channels >= machine.vector_bytes
        ):
            return f"takes only maxima of bytes, with at least {machine.vector_bytes} adjacent channels"
        return "takes no window that is several tasks" if problem.window_cells > MOST_CELLS else None

    def kernel(self, problem: PoolProblem, tiling: pool.ForwardTiling, box: Box, program: Builder) -> Any:
        return program.module("int8/max_pool", "float32").kernel()


class PoolChannels(ForwardPool):
    """Lanes along channels."""

    name, tiling = "pool_channels", pool.ChannelPooling

    def why_not(self, problem: PoolProblem, machine: Machine) -> str | None:
        if problem.window_cells > MOST_CELLS:
            return f"needs a window of at most {MOST_CELLS} cells, got {problem.window_cells}"
        return _NOT_EXACT if problem.exact else None


class PoolWidth(ForwardPool):
    """Lanes along the width: for channels-first memory, and for few channels."""

    name, tiling = "pool_width", pool.WidthPooling

    def why_not(self, problem: PoolProblem, machine: Machine) -> str | None:
        conv, tiling = problem.depthwise, self.tiling(problem, machine, RUN)
        if max(conv.span(2), conv.kernel[0] * conv.kernel[1]) > WIDEST:
            spans = conv.spatial((conv.span(0), conv.span(1), conv.span(2)))
            return f"needs a window of at most {WIDEST} rows and columns, got {spans}"
        if not tiling.in_place and tiling.spanned_cells * conv.itemsize > machine.l2 // 2:
            return "would stage too large a window"
        return _NOT_EXACT if problem.exact else None


class PoolPieces(PoolSolver[pool.PieceTiling]):
    """Reduces fixed pieces of each window, then joins them. It takes what `pool_channels` does not."""

    name, tiling = "pool_pieces", pool.PieceTiling

    def why_not(self, problem: PoolProblem, machine: Machine) -> str | None:
        if problem.exact or problem.window_cells > MOST_CELLS:
            return None
        return f"needs a window of over {MOST_CELLS} cells, or 64-bit integers in x and out"

    def schedule(self, problem: PoolProblem, config: tuple[()], machine: Machine) -> Schedule[Boxes]:
        tiling = self.tiling(problem, machine, RUN)
        shared = prod(tiling.extent) * PARTIAL_BYTES if tiling.pieces > 1 else 0
        if shared >= 1 << 58:
            raise MemoryError(f"cannot allocate {shared} bytes for the pieces of the windows")
        return super().schedule(problem, config, machine)._replace(shared_bytes=shared)

    def lower(self, node: Node, plan: PoolPlan, program: Builder) -> None:
        nominal, tiling = plan.problem, self.tiling(plan.problem, plan.machine, RUN)
        module, operands = program.module("nn/pool_pieces", nominal.dtype), _operands(node, program)
        params, extent = _shared_params(nominal), (*tiling.extent[:WIDTH], nominal.output[2])
        params.update(exact=nominal.exact, pieces=tiling.pieces, runs=pool.PIECE_RUNS, extent=extent)
        depth, height, width = image = cast(PoolProblem, node.problem).output
        if tiling.pieces == 1:
            return self.step(node, plan, program, module.whole(params), operands, image)
        operands = operands._replace(own=[*operands.own, program.temporary(plan.schedule.shared_bytes)])
        reading, pieces = operands._replace(y=None, post=()), (depth, height, width * tiling.pieces)
        self.step(node, plan, program, module.reducing(params), reading, pieces)
        self.step(node, plan, program, module.joining(params), operands, image)


class PoolGradient(PoolSolver[pool.GradientTiling]):
    """Its kernel takes dy as x, with channels inner; dx as y; and any winners as its own operand."""

    name, tiling = "pool_gradient", pool.GradientTiling

    def lower(self, node: Node, plan: PoolPlan, program: Builder) -> None:
        problem, real = cast(PoolProblem, node.problem), np.dtype(plan.problem.dtype)
        dy, dx, winners = node.input(1).on_axes(node.axes), node.outputs[0].on_axes(node.axes), node.inputs[2]
        is_apart = problem.channels > 1 and dy.spec.strides[CHANNEL] != real.itemsize
        if dy.dtype != real or not dy.spec.aligned or is_apart:
            given, dy = dy, Value.new(TensorSpec.dense(dy.shape, real, (0, 2, 3, 4, CHANNEL)))
            sweep(program, given, dy, real.name)
        shares = self.tiling(plan.problem, plan.machine, RUN).layout(plan.schedule.blocks.box).offsets[1]
        params = {**_shared_params(plan.problem), "after": problem.after, "shares": shares}
        kernel = program.module("nn/pool_gradient", real.name).channel_lanes(params)
        operands = Operands(dy, dx, own=[winners and winners.on_axes(node.axes)])
        self.step(node, plan, program, kernel, operands, problem.size)
