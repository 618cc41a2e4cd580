"""Rewrites a network's graph, traced on a long signal, as that of one chunk."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from fastconv._core.sizes import Formulas, fixed
from fastconv._graph.graph import Graph, HostNode, Node
from fastconv._graph.ops.conv import Conv
from fastconv._graph.ops.elementwise import Elementwise, new_like, slowest_first
from fastconv._graph.ops.pool import Pool
from fastconv._graph.ops.quantized import IntegerConv
from fastconv._graph.ops.resize import Resize
from fastconv._graph.ops.rnn import SAMPLE, TIME, Recurrence, RnnOperands
from fastconv._graph.ops.shape import Arange, Pad
from fastconv._graph.passes.dead import remove_dead_nodes
from fastconv._graph.passes.flow import Flow, reads_of, writes_of
from fastconv._graph.post import broadcasting
from fastconv._graph.streams import rules
from fastconv._graph.streams.cellwise import WHOLE, add_cellwise, add_host, mixed_dimensions
from fastconv._graph.streams.chunks import ChunkBuilder, Signal
from fastconv._graph.streams.counts import Growth, Replay, Unstreamable
from fastconv._graph.streams.layout import Output
from fastconv._graph.streams.tracks import Seen, Tracks
from fastconv._graph.values import Memory, Value

Rule = Callable[[Tracks, Node, Seen], None]
_NAMES = {"forward": "conv", "transposed": "conv_transpose", "integer": "conv", "pointwise": "a copy"}
_ATTENTION = RnnOperands._fields.index("attention")


class PinnedLength(Unstreamable):
    """What is computed from a length as a plain number cannot be followed."""


@contextmanager
def unpinned(formulas: Formulas, length: int) -> Iterator[None]:
    """Within the block, a size that grows with `length` cannot be read as a number."""
    growth = Growth(formulas, length)

    def check(size: int) -> None:
        if growth.slope(size):
            raise PinnedLength(
                "cannot stream a network that uses the length of its signal as a plain number, as len, "
                "range, np.zeros and float arithmetic do; use np.zeros_like, np.pad, // and %"
            )

    formulas.on_pin = check
    try:
        yield
    finally:
        formulas.on_pin = None


@contextmanager
def _naming(title: str) -> Iterator[None]:
    try:
        yield
    except Unstreamable as error:
        raise Unstreamable(f"cannot stream {title}: {error}") from None


class Trace:
    """A network's graph for `inputs` of a symbolic `length`.

    `titles` may have the user's name for what writes each memory.
    """

    def __init__(
        self, graph: Graph, inputs: Sequence[Value], length: int, titles: Mapping[Memory, str]
    ) -> None:
        self._flow, self._inputs, self._length, self._titles = Flow(graph), inputs, length, titles
        remove_dead_nodes(self._flow)
        self._growth = Growth(graph.formulas, length)
        self._period = self._growth.period()

    def rewrite(self, builder: ChunkBuilder, signals: Sequence[Signal]) -> list[Value]:
        """Add the nodes for one chunk of each input, and give the pieces of the results."""
        flow, builder.clock.least_period = self._flow, self._period
        lengths = Replay(flow.graph.formulas, self._length, builder.clock.position)
        tracks = Tracks(builder, flow, self._growth, lengths)
        for value, x in zip(self._inputs, signals, strict=True):
            tracks.defer(value, Seen(x, tracks.rows_along(value, x.batch)))
        for at, node in enumerate(flow.nodes):
            writers = flow.writers[writes_of(node)[0].memory] if node and writes_of(node) else [at]
            if node is not None and at == max(writers):
                with _naming(self._title(node)):
                    self._rewrite(tracks, [flow.nodes[i] for i in sorted(set(writers))])
        lengths = Replay(flow.graph.formulas, self._length, builder.clock.position)
        with _naming("the result"):
            return [_result(tracks, value, lengths) for value in flow.graph.results]

    def _title(self, node: Node | HostNode) -> str:
        if title := next((self._titles.get(y.memory) for y in writes_of(node)), None):
            return title
        if isinstance(node, HostNode):
            return node.name
        if isinstance(node.op, Recurrence):
            return node.op.network.traits.function
        if isinstance(node.op, Elementwise) and node.post:
            return node.post[0].name
        return _NAMES.get(node.problem.kind, node.problem.kind)

    def _rewrite(self, tracks: Tracks, nodes: Sequence[Any]) -> None:
        """They are all that write one memory."""
        values = [value for node in nodes for value in (*reads_of(node), *writes_of(node))]
        for memory in (value.memory for value in values if value.memory in tracks.last_states):
            title = self._title(cast(Node, self._flow.nodes[self._flow.writers[memory][0]]))
            raise Unstreamable(f"it reads the last state of {title}, which needs the whole signal")
        node, op = nodes[0], getattr(nodes[0], "op", None)
        if isinstance(op, Arange) and any(map(self._growth.depends, op[:3])):
            raise Unstreamable("it makes values of the signal's length")
        if not any(map(tracks.varies, values)):
            tracks.builder.graph.nodes += nodes
        elif len(nodes) > 1:
            if any(type(getattr(own, "op", None)) is not Elementwise for own in nodes):
                raise Unstreamable(WHOLE)
            is_cellwise = all(tracks.varies(own.outputs[0]) for own in nodes)
            (add_cellwise if is_cellwise else rules.concatenate)(tracks, nodes)
        elif isinstance(node, HostNode):
            add_host(tracks, node)
        elif (rule := _rule_for(tracks, node)) is None:
            add_cellwise(tracks, nodes)
        elif not isinstance(op, IntegerConv) and any(tracks.varies(step.operand) for step in node.post):
            _with_late_post(tracks, node, rule)
        else:
            rule(tracks, node, tracks.one_run(node.input(0)))


def _result(tracks: Tracks, value: Value, lengths: Replay) -> Value:
    if value.memory in tracks.last_states:
        return Value(value.spec, tracks.last_states[value.memory], value.offset)
    if not tracks.varies(value):
        return value
    y = tracks.builder.plain(tracks.one_run(value).signal, order=slowest_first(value.spec))
    tracks.builder.outputs.append(Output(*y.total, lengths(value.shape[y.time])))
    return y.cells


def _rule_for(tracks: Tracks, node: Node) -> Rule | None:
    """None if the node treats each cell of time alone."""
    op = node.op
    times = {i: tracks.seen(x).signal.time for i, x in enumerate(node.inputs) if x and tracks.varies(x)}
    if isinstance(op, Recurrence):
        role = node.axes[times[0]] if 0 in times else None
        if role == TIME and times.keys() <= {0, _ATTENTION}:
            return rules.recur
        if role != SAMPLE or max(times) > _ATTENTION:
            raise Unstreamable("only its input may vary in time, and only along its steps")
    elif isinstance(op, Conv | IntegerConv | Pool) and [*times] == [0]:
        if times[0] == node.channel_dimension:
            raise Unstreamable("it takes time for its channels")
        if times[0] or node.axes[0]:
            return rules.pool if isinstance(op, Pool) else rules.convolve
        fixed(node.input(0).shape[1:])  # only time may be as short as a stream's plans allow
    elif any(time in mixed_dimensions(node, i) for i, time in times.items()):
        if [*times] != [0] or not isinstance(op, Pad | Resize):
            raise Unstreamable(WHOLE)
        return rules.pad if isinstance(op, Pad) else rules.upsample
    elif not times and isinstance(op, Pad | Resize):
        raise Unstreamable(WHOLE)
    else:
        return None
    tracks.builder.roles.add("batch")
    return None


def _with_late_post(tracks: Tracks, node: Node, rule: Rule) -> None:
    """An operand may lag behind, so the post-ops get a node of their own. The passes fuse it again."""
    (y,), real, op = node.outputs, np.dtype(node.problem.dtype), cast(Conv | Pool | Resize, node.op)
    between = new_like(y, real)
    bare = node._replace(op=op._replace(dtype=real), post=(), outputs=(between,))
    rule(tracks, bare, tracks.one_run(node.input(0)))
    post = broadcasting(node.post, y.spec.ndim - 1 - node.channel_dimension)
    late = Graph.empty().add(Elementwise(y.dtype, op.workers, real=real.name), between, post=post, out=y)
    add_cellwise(tracks, [late])
