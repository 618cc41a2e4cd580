"""Lowers the passes of a batch norm with the batch's own statistics."""

from collections.abc import Iterator, Sequence
from math import inf, prod
from typing import Any, cast

import numpy as np

from fastconv._core.machine import Machine
from fastconv._core.nn import ReduceProblem
from fastconv._graph.graph import Node
from fastconv._graph.ops.batch_norm import BatchMoments, Normalize
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.passes.flow import number_in
from fastconv._graph.post import OPCODES
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.nn import batch_norm, reduce
from fastconv._heuristics.threads import Schedule, useful_threads
from fastconv._solvers.builder import Builder
from fastconv._solvers.nn.elementwise import dense_as, sweep
from fastconv._solvers.nn.runs import NO_RUN, Run, along, plain_post, runs_of
from fastconv._solvers.protocol import Planned, Solver


class _Axes:
    """Brings values of x's shape to the kernel's axes, in the memory order of x."""

    def __init__(self, x: Value, channel: int, real: str) -> None:
        self.shape, self.channel, self.real = x.shape, channel, np.dtype(real)
        self.order = [i for i in slowest_first(x.spec) if x.shape[i] != 1 or i == channel]
        if x.shape[channel] == 1:
            self.order.insert(0, self.order.pop(self.order.index(channel)))
        at = self.order.index(channel)
        self.outer, self.inner = self.order[:at], self.order[at + 1 :]
        self.order = [i for i in range(len(x.shape)) if i not in self.order] + self.order
        self.extent = [prod(x.shape[i] for i in own) for own in (self.outer, [channel], self.inner)]

    def view(self, value: Value) -> Value | None:
        """None if the kernel cannot take it where it lies."""
        outer, inner = (runs_of(own, self.shape, [value]) or [NO_RUN] for own in (self.outer, self.inner))
        if len(outer) > 1 or len(inner) > 1 or value.dtype != self.real or not value.spec.aligned:
            return None
        view = along(value, [*outer, Run(self.extent[1], self.channel), *inner])
        return view if view.spec.strides[2 if self.inner else 1] == self.real.itemsize else None

    def new(self) -> Value:
        return Value.new(TensorSpec.dense(self.shape, self.real, self.order))

    def readable(self, program: Builder, value: Value) -> Value:
        if (view := self.view(value)) is None:
            sweep(program, value, dense := self.new(), self.real.name)
            view = self.view(dense)
        return cast(Value, view)


class BatchStatistics(Solver[ReduceProblem, tuple[()], None]):
    """It applies a residual and a clip itself. Any further post-ops take a pass of their own."""

    name = "batch_statistics"
    is_elastic = True

    def configs(self, problem: ReduceProblem, machine: Machine) -> Iterator[tuple[()]]:
        yield ()

    def cost(self, problem: ReduceProblem, config: tuple[()], machine: Machine) -> float:
        return reduce.cycles(problem, machine)

    def schedule(self, problem: ReduceProblem, config: tuple[()], machine: Machine) -> Schedule[None]:
        return Schedule(None, useful_threads(reduce.cycles(problem, machine), machine), 0)

    def lower(self, node: Node, plan: Planned[ReduceProblem, tuple[()], None], program: Builder) -> None:
        op: Any = node.op
        real, (y, *others), workers = plan.problem.dtype, node.outputs, plan.schedule.workers
        axes = _Axes(node.input(0), op.channel_axis, real)
        args = {"x": axes.readable(program, node.input(0)), "moments": y}
        if isinstance(op, BatchMoments):
            return _add_step(program, node, axes, args, workers, op.eps)
        args["moments"] = node.input(1)
        for name, vector in zip(("weight", "bias"), node.inputs[2:], strict=False):
            if vector is not None:
                args[name] = dense_as(program, vector, axes.real)
        post = list(plain_post(node))
        if isinstance(op, Normalize):
            args |= _taken_from(post, axes)
        else:
            args |= {"other": axes.readable(program, node.input(4)), "dweight": others[0], "dbias": others[1]}
            args |= {name: own for name, own in zip(("low", "high"), node.inputs[5:], strict=False) if own}
        target = y if axes.view(y) and not post else axes.new()
        _add_step(program, node, axes, args | {"y": axes.readable(program, target)}, workers)
        if target is not y:
            sweep(program, target, y, real, post)


def _taken_from(post: list[Any], axes: _Axes) -> dict[str, Value]:
    """The args for the first post-ops, which it removes."""
    args = {"low": Value.number(-inf), "high": Value.number(inf)}
    is_sum = post and post[0].code == OPCODES["ADD"] and post[0].operand and number_in(post[0].alpha) == 1
    if is_sum and (addend := axes.view(post[0].operand)):
        args["other"] = addend
        del post[0]
    if post and post[0].code == OPCODES["CLIP"]:
        args["low"], args["high"] = post[0].alpha, post.pop(0).beta
    return args


def _add_step(
    program: Builder, node: Node, axes: _Axes, args: dict[str, Value], workers: int, eps: float = 0.0
) -> None:
    module, across = program.module("nn/batch_norm", axes.real.name), not axes.inner
    cut = batch_norm.cut(axes.extent, across, workers, module.LIMITS)
    kernel, rounds, partial_bytes = module.kernel(node.problem.kind, axes.extent, cut, across, eps)
    if rounds > 1:
        args["partials"] = program.temporary(partial_bytes)
    in_place: Sequence[Value] = [args[name] for name in ("x", "other") if name in args]
    operands, tasks = [args.get(name) for name in module.ARGS], cut.parts * cut.slabs
    program.step(kernel, operands, tasks, workers=workers, rounds=rounds, elementwise=in_place)
