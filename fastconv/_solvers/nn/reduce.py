"""Reductions, softmax and the norms, which share one kernel."""

from collections.abc import Callable, Iterator, Sequence
from math import inf, nan
from typing import NamedTuple

import numpy as np

from fastconv._core.machine import Machine
from fastconv._core.nn import ReduceProblem
from fastconv._graph.graph import Node
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.ops.norm import BatchNorm, GroupNorm, LayerNorm, Softmax
from fastconv._graph.ops.reduce import Reduce
from fastconv._graph.ops.shape import inverse_order, transpose
from fastconv._graph.post import Post, map_operands, with_value
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.nn import reduce
from fastconv._heuristics.nn.reduce import ReduceConfig
from fastconv._heuristics.threads import Schedule
from fastconv._kernels.runtime.partition import args_of
from fastconv._solvers.boxes import Operands
from fastconv._solvers.builder import Builder
from fastconv._solvers.nn.elementwise import dense_as, sweep
from fastconv._solvers.nn.runs import along, padded, plain_post, runs_of
from fastconv._solvers.protocol import Planned, Solver

_IDENTITIES = {"sum": 0.0, "sum_square": 0.0, "mean": nan, "max": -inf, "min": inf}


class Reduction(NamedTuple):
    """All its values have the rank of x, and 1 for the size of each dimension along which they broadcast."""

    x: Value
    y: Value
    axes: Sequence[int]
    post: Post = ()
    factors: Sequence[Value | None] = (None, None)  #: the weight and the bias
    statistics: Sequence[Value | None] = (None, None)  #: the mean and the variance, if they are given
    eps: float = 0.0
    group: int = 1  #: so many neighbours in the innermost kept dimension share their totals

    def viewed(self, view: Callable[[Value], Value]) -> "Reduction":
        return self._replace(
            x=view(self.x),
            y=view(self.y),
            post=map_operands(self.post, view),
            factors=[value and view(value) for value in self.factors],
            statistics=[value and view(value) for value in self.statistics],
        )


def _reduction_of(node: Node) -> Reduction:
    op, x, y, post = node.op, node.input(0), node.outputs[0], plain_post(node)
    ndim = x.spec.ndim
    if isinstance(op, Reduce):
        left = [i for i in range(ndim) if op.keepdims or i not in op.axes]
        return Reduction(
            x, y.placed(left, ndim), op.axes, map_operands(post, lambda own: own.placed(left, ndim))
        )
    if isinstance(op, Softmax):
        return Reduction(x, y, op.axes, post)
    if isinstance(op, LayerNorm):
        factors = [own and own.placed(range(ndim - own.spec.ndim, ndim), ndim) for own in node.inputs[1:]]
        return Reduction(x, y, op.axes, post, factors, eps=op.eps)
    assert isinstance(op, BatchNorm | GroupNorm)
    vectors = [own and own.placed([op.channel_axis], ndim) for own in node.inputs[1:]]
    if isinstance(op, BatchNorm):
        others = [i for i in range(ndim) if i != op.channel_axis]
        return Reduction(x, y, others, post, vectors[2:], vectors[:2], op.eps)
    whole = Reduction(x, y, op.spatial(ndim), post, vectors, eps=op.eps)
    if op.shares_lanes(x.spec):
        return whole._replace(group=int(x.shape[op.channel_axis] // op.groups))
    grouped = whole.viewed(lambda own: own.view(*op.split(own.spec)[0][:2]))
    return grouped._replace(axes=op.split(x.spec)[1])


def add_reduction(
    program: Builder, job: Reduction, problem: ReduceProblem, config: ReduceConfig, workers: int
) -> None:
    """`problem` is the nominal one."""
    x, real, order = job.x, np.dtype(problem.dtype), slowest_first(job.x.spec)
    kept, reduced = [i for i in order if i not in job.axes], [i for i in order if i in job.axes]
    order = reduced + kept if problem.across else kept + reduced
    back = inverse_order(order)
    factors = [own and transpose(dense_as(program, transpose(own, order), real), back) for own in job.factors]
    whole = job._replace(factors=factors).viewed(lambda own: own.broadcast_to(x.shape))
    values = [x, whole.y, *whole.factors, *whole.statistics, *(step.operand for step in whole.post)]
    lines, terms = runs_of(kept, x.shape, values), runs_of(reduced, x.shape, values)
    if job.statistics[0] is not None:  # nothing is totalled, so any dimension can count as kept
        lines, terms = terms[:-2] + lines, terms[-2:]
    if len(lines) > 3 or len(terms) > 2:
        dense_x, dense_y = (Value.new(TensorSpec.dense(own.shape, real, order)) for own in (x, job.y))
        sweep(program, x, dense_x, problem.dtype)
        bare = job._replace(x=dense_x, y=dense_y, post=(), factors=(None, None))
        add_reduction(program, bare, problem, config, workers)
        affine = [with_value(code, own) for code, own in zip(("MUL", "ADD"), factors, strict=True) if own]
        sweep(program, dense_y, job.y, problem.dtype, [*affine, *job.post])
        return
    (*outer, line), (segment, term) = padded(lines, 3), padded(terms, 2)
    runs = [*outer, segment, *((term, line) if problem.across else (line, term))]
    whole, extent = whole.viewed(lambda own: along(own, runs)), [run.size for run in runs]
    module, lanes = program.module("nn/reduce", problem.dtype), program.machine.lanes(problem.itemsize)
    cut = reduce.cut(extent, problem.across, config.split, job.group, workers, lanes, module.LIMITS)
    operands = Operands(whole.x, whole.y, post=whole.post, own=[*whole.factors, *whole.statistics, None])
    kernel, rounds, partial_bytes = module.kernel(
        problem.kind, operands, extent, cut, problem.across, config.split, job.group, job.eps
    )
    if rounds > 1:
        operands = operands._replace(own=[*operands.own[:-1], program.temporary(partial_bytes)])
    in_place = [*operands.elementwise, *[whole.x] * (problem.kind not in _IDENTITIES)]
    program.step(kernel, args_of(operands), cut.tasks, workers=workers, rounds=rounds, elementwise=in_place)


def fill_with_identity(node: Node, program: Builder) -> None:
    sweep(program, Value.number(_IDENTITIES[node.problem.kind]), node.outputs[0], "float64", plain_post(node))


class Lines(Solver[ReduceProblem, ReduceConfig, None]):
    name = "lines"
    is_elastic = True

    def configs(self, problem: ReduceProblem, machine: Machine) -> Iterator[ReduceConfig]:
        yield ReduceConfig(reduce.should_split(problem, machine))

    def cost(self, problem: ReduceProblem, config: ReduceConfig, machine: Machine) -> float:
        return reduce.cycles(problem, machine)

    def schedule(self, problem: ReduceProblem, config: ReduceConfig, machine: Machine) -> Schedule[None]:
        return reduce.schedule(problem, config, machine)

    def lower(self, node: Node, plan: Planned[ReduceProblem, ReduceConfig, None], program: Builder) -> None:
        add_reduction(program, _reduction_of(node), plan.problem, plan.config, plan.schedule.workers)
