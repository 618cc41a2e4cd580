"""Walks a forward graph from its end, and adds each node's gradient to a backward graph."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np

from fastconv._core.dtypes import is_float
from fastconv._core.rnn import RnnProblem
from fastconv._graph.gradients import layers, norms  # noqa: F401  (they register their rules)
from fastconv._graph.gradients.adjoints import RULES, Adjoints, NoGradient
from fastconv._graph.gradients.elementwise import is_choice, is_relu
from fastconv._graph.gradients.host import host_rule
from fastconv._graph.graph import Graph, HostNode, Node
from fastconv._graph.ops.batch_norm import Normalize
from fastconv._graph.ops.elementwise import Elementwise, exact_real, new_like
from fastconv._graph.ops.rnn import Recurrence, RnnOperands
from fastconv._graph.passes.activations import as_clip
from fastconv._graph.passes.dead import remove_dead_nodes
from fastconv._graph.passes.flow import Flow, is_same, is_unrounded, reads_of, remade, writes_of
from fastconv._graph.passes.views import covers
from fastconv._graph.post import OPCODES, broadcasting
from fastconv._graph.values import Memory, TensorSpec, Value
from fastconv._heuristics.rnn.layout import tape_size

_TAPE = RnnOperands._fields.index("tape")
_EXTREMES = OPCODES["MINIMUM"], OPCODES["MAXIMUM"]


def _is_active(node: Node | HostNode, active: set[Memory]) -> bool:
    return any(value.memory in active for value in reads_of(node))


def _active(nodes: Sequence[Node | HostNode], inputs: Sequence[Value]) -> set[Memory]:
    """The memories of floats that depend on these inputs."""
    active = {value.memory for value in inputs if is_float(value.dtype)}
    for node in nodes:
        if _is_active(node, active):
            active.update(y.memory for y in writes_of(node) if is_float(y.dtype))
    return active


def _split(node: Node) -> Iterator[Node]:
    """The node without post-ops, and then one for each of them."""
    op: Any = node.op
    (y,), real, post = node.outputs, np.dtype(node.problem.dtype), node.post
    own, x = Graph.empty(), node.input(0)

    if not isinstance(op, Elementwise):
        x, post = (
            new_like(y, real),
            tuple(broadcasting(post, max(0, len(y.shape) - 1 - node.channel_dimension))),
        )
        yield remade(node, op=op._replace(dtype=real), post=(), outputs=(x,))
    for i, step in enumerate(post, 1):
        if step.code in _EXTREMES and (clip := as_clip(step)) is not step:
            step = clip._replace(name="relu")
        out = y if i == len(post) else new_like(y, real)
        yield own.add(Elementwise(out.dtype, op.workers, real=real.name), x, post=[step], out=out)
        x = out


def _prepared(node: Node | HostNode) -> Iterator[Node | HostNode]:
    if isinstance(node, HostNode):
        yield node
    elif any(step.code == OPCODES["QUANTIZE"] for step in node.post) or node.problem.kind == "integer":
        raise TypeError("the network quantizes, and there are no gradients of integers")
    elif isinstance(node.op, Recurrence) and not node.op.network.integers:
        spec = TensorSpec.dense((tape_size(cast(RnnProblem, node.problem)),), np.dtype(node.problem.dtype))
        yield node._replace(inputs=(*node.inputs[:_TAPE], Value.new(spec), *node.inputs[_TAPE + 1 :]))
    elif node.post and is_float(node.outputs[0].dtype) and not is_choice(node):
        yield from _split(node)
    else:
        yield node


class Reversal:
    """It splits the graph's nodes, so that each has one rule. Passes may fuse them again afterwards."""

    def __init__(self, graph: Graph, inputs: Sequence[Value]) -> None:
        """`inputs` must cover their memories."""
        active, self.inputs, self.results = _active(graph.nodes, inputs), inputs, graph.results
        graph.nodes = [
            own for node in graph.nodes for own in (_prepared(node) if _is_active(node, active) else [node])
        ]
        self._nodes, self._clips, flow = tuple(graph.nodes), dict[Memory, Node](), Flow(graph)
        self._overwriting, whole = set[int](), set[Memory]()
        for at, node in enumerate(self._nodes):
            if any(y.memory in whole for y in writes_of(node)):
                self._overwriting.add(at)
            whole.update(y.memory for y in writes_of(node) if len(flow.writers[y.memory]) > 1 and covers(y))
        for _, node in flow:
            if isinstance(node.op, Elementwise) and len(node.post) == 1 and is_relu(node.post[0]):
                x, found = node.input(0), flow.producer(node.input(0))
                is_normalized = found and isinstance(found[1].op, Normalize) and is_unrounded(found[1])
                if found and is_normalized and flow.uses(x) == 1 and is_same(x, found[1].outputs[0]):
                    self._clips[x.memory] = node

    def add_to(
        self, graph: Graph, dys: Sequence[Value | None], needs: Sequence[bool], is_strict: bool = True
    ) -> list[Value]:
        """Add the nodes that take the results' gradients to those of the needed inputs. Returns these."""
        wanted = [value for value, need in zip(self.inputs, needs, strict=True) if need]
        adjoints = Adjoints(graph, _active(self._nodes, wanted))
        adjoints.clips = self._clips
        for y, dy in zip(self.results, dys, strict=True):
            if dy is not None:
                adjoints.real = exact_real(y.dtype)
                adjoints.add(y, dy)
        for at, node in reversed(list(enumerate(self._nodes))):
            with suppress(*() if is_strict else [NoGradient]):
                self._reverse(adjoints, node, at in self._overwriting)
        found = []
        for x in wanted:
            dx = adjoints.take(x) or Value.of(np.zeros((), x.dtype)).broadcast_to(x.shape)
            found.append(adjoints.dense(dx, x))
        return found

    def _reverse(self, adjoints: Adjoints, node: Node | HostNode, overwrites: bool) -> None:
        outputs, is_active = writes_of(node), _is_active(node, adjoints.active)
        if not is_active and not overwrites:
            return
        dys = [adjoints.take(y) for y in outputs]
        if not any(dys):
            return
        if isinstance(node, HostNode):
            adjoints.real = exact_real(outputs[0].dtype)
            return host_rule(adjoints, node, cast(Value, dys[0]))
        adjoints.workers, adjoints.real = node.op.workers, node.problem.dtype
        if overwrites:
            adjoints.clear(outputs[0])
        if type(node.op) not in RULES:
            raise NoGradient(node.problem.kind)
        RULES[type(node.op)](adjoints, node, *dys)

    def saved(self, graph: Graph, dys: Sequence[Value | None]) -> list[Value]:
        """What any backward graph may read of the forward one: a value of each such memory."""
        needs = [is_float(value.dtype) for value in self.inputs]
        graph.results = tuple(self.add_to(graph, dys, needs, is_strict=False))
        remove_dead_nodes(flow := Flow(graph))
        reads = {value.memory: value for node in flow.nodes if node for value in reads_of(node)}
        return [
            value
            for memory, value in reads.items()
            if memory.slot is None and memory.constant is None and not flow.writers.get(memory)
        ]
