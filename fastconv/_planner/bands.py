"""The pass that makes one node of neighbouring convolutions and pools, where running them in bands pays."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

from fastconv._core import settings
from fastconv._core.machine import with_threads
from fastconv._core.sizes import peek, peeked
from fastconv._graph.graph import Graph, HostNode, Node
from fastconv._graph.values import Memory, Value
from fastconv._heuristics.bands import Group
from fastconv._kernels.calls.frame import map_leaves
from fastconv._planner.lower import tune_if_new
from fastconv._planner.plan import choose, log_plan
from fastconv._planner.target import this_cpu, thread_count
from fastconv._solvers.bands import ChainProblem, InBands, Link, groups_of
from fastconv._solvers.boxes import BandSolver

_BANDED = ("forward", "max_pool", "avg_pool")


def _node(nodes: Sequence[Node], problem: ChainProblem, threads: int) -> Node:
    op, inputs = InBands(nodes, threads), nodes[0].inputs[:1]
    return nodes[-1]._replace(op=op, inputs=inputs, post=(), problem=problem, is_empty=False, chosen=None)


def _settled(node: Node) -> Node:
    """With its solver. Planning a later node may narrow the sizes, which must not change that."""
    if node.chosen is None and settings.current().tune and not settings.current().is_dry_run:
        tune_if_new(node)
    return node._replace(chosen=choose(node))


def chain_node(nodes: Sequence[Node]) -> Node:
    """One node for a sequence of convolutions. Its problem says which runs of them to fuse."""
    links, threads = [], [thread_count(node.op.workers) for node in nodes]
    for i, node in enumerate(nodes):
        candidates, choice = _settled(node).chosen
        solver, plan, before = choice.solver, candidates.planned(choice, threads[i]), nodes[i - 1]
        follows = node.inputs[0] is before.outputs[0] and node.axes == before.axes
        follows = follows and threads[i - 1] == threads[i] == max(threads)
        problem, schedule, boxed = plan.problem, plan.schedule._replace(blocks=None), None
        if node.problem.kind in _BANDED and not node.is_empty and hasattr(solver, "band_layer"):
            boxed = cast(BandSolver, solver)
        shown = peeked(node.problem), peek(node.outputs[0].memory.size)
        links.append(Link(problem, solver.name, boxed, plan.config, schedule, follows, *shown))
    fused = tuple(groups_of(links, with_threads(this_cpu().machine, max(threads))))
    return _node(nodes, ChainProblem(tuple(links), fused), max(threads))


def _uses(graph: Graph) -> Counter[Memory]:
    """How often each memory is read, written or returned."""
    values: list[Value] = [*graph.inputs, *graph.results, *graph.kept]
    for node in graph.nodes:
        own = node.arguments if isinstance(node, HostNode) else (node.inputs, node.post, node.outputs)
        map_leaves(values.append, own)
    return Counter(value.memory for value in values)


def band(graph: Graph) -> None:
    """Fuse runs of neighbouring nodes whose intermediates have no other use. `graph.results` must be set."""
    uses, paths = _uses(graph), list[list[Node]]()
    for at, node in enumerate(graph.nodes):
        if isinstance(node, Node) and node.problem.kind in _BANDED:
            before, graph.nodes[at] = graph.nodes[at - 1], (node := _settled(node))
            x = node.input(0)
            if paths and paths[-1][-1] is before and x is paths[-1][-1].outputs[0] and uses[x.memory] == 2:
                paths[-1].append(node)
            else:
                paths.append([node])
    for path in paths:
        if len(path) > 1:
            whole = chain_node(path)
            links, fused, _ = cast(ChainProblem, whole.problem)
            for first, end, bands in fused:
                for node in path[first:end]:
                    log_plan(node)
                at = next(i for i, node in enumerate(graph.nodes) if node is path[first])
                problem = ChainProblem(links[first:end], (Group(0, end - first, bands),))
                fusion = _node(path[first:end], problem, cast(int, whole.op.workers))
                graph.nodes[at : at + end - first] = [fusion]
