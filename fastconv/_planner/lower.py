"""Turns a graph into a program, node by node."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from fastconv._core import settings
from fastconv._core.dtypes import is_float
from fastconv._core.machine import with_threads
from fastconv._core.sizes import is_elastic, peek
from fastconv._graph.graph import Graph, HostNode, Node
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.elastic import hold_schedule
from fastconv._kernels.calls.program import Program
from fastconv._planner.plan import attempts, choose, log_plan
from fastconv._planner.target import target_for, thread_count
from fastconv._planner.tuning.records import RECORDS
from fastconv._solvers.builder import Builder, Step
from fastconv._solvers.nn.elementwise import sweep

#: A result of more bytes is allocated before it is planned, so that one that cannot be fails at once.
MAX_PLANNED_SIZE = 1 << 34


def tune_if_new(node: Node) -> None:
    from fastconv._planner.tuning.tuner import can_tune, tune_node  # few programs need the search

    if can_tune(node):
        with RECORDS.searching:  # another thread may search while this one waits
            if not choose(node)[1].tuned:
                tune_node(node)


def _lower_node(node: Node, program: Builder) -> None:
    threads = thread_count(node.op.workers)
    if settings.current().tune and node.chosen is None:
        tune_if_new(node)
    candidates, choice = choose(node)
    log_plan(node)
    program.machine = with_threads(candidates.machine, threads)
    family = candidates.target.family(candidates.problem)
    if node.is_empty:
        family.lower_empty(node, program)
        return
    (solver, plan), *redo = attempts(node, candidates, choice)
    if program.graph.formulas.is_elastic and is_elastic(work := node.problem.flops):
        is_idle = plan.schedule.workers < threads
        hold_schedule(
            work, node.problem.kind, candidates.cost(choice) / plan.schedule.workers if is_idle else None
        )
    if not family.is_spoiled or not redo:
        solver.lower(node, plan, program)
        return
    results, real = node.outputs, np.dtype(node.problem.dtype)
    if not is_float(results[0].dtype):  # it could not hold the NaN that asks for a direct solver
        node = node._replace(outputs=tuple(Value.new(TensorSpec.dense(own.shape, real)) for own in results))
    solver.lower(node, plan, program)
    solver, plan = redo[0]
    with program.when(family.is_spoiled(node, program)):
        solver.lower(node, plan, program)
    for source, result in zip(node.outputs, results, strict=True):
        if source is not result:
            sweep(program, source, result, real.name)


def lower(graph: Graph, observer: Callable[[Graph, list[list[Step]]], Any] | None = None) -> Program:
    """`observer` is given the steps of each node, and makes the program's own."""
    program = target_for(graph.inputs).builder(graph)
    for result in graph.results:
        if (size := peek(result.memory.size)) > MAX_PLANNED_SIZE:
            program.probe(size)
    starts = []
    for node in graph.nodes:
        starts.append(len(program.steps))
        if isinstance(node, HostNode):
            program.host(node.function, *node.arguments)
        else:
            _lower_node(node, program)
    report = observer and observer(graph, [program.steps[a:b] for a, b in pairwise([*starts, None])])
    finished = program.finish()
    finished.assemble, finished.observer = graph.assemble, report
    return finished
