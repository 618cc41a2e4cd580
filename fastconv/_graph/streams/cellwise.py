"""Rewrites the nodes that treat each cell of time alone. Their inputs wait for the slowest of them."""

import sys
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fastconv._core.sizes import peek
from fastconv._graph.graph import HostNode, Node
from fastconv._graph.ops.elementwise import Elementwise, slowest_first
from fastconv._graph.ops.matmul import Matmul
from fastconv._graph.ops.norm import BatchNorm, GroupNorm, LayerNorm, Softmax
from fastconv._graph.ops.reduce import Reduce
from fastconv._graph.ops.resize import Resize
from fastconv._graph.ops.rnn import Recurrence
from fastconv._graph.ops.shape import Gather, Pad
from fastconv._graph.passes.flow import reads_of, remade, writes_of
from fastconv._graph.streams.counts import Count, Unstreamable
from fastconv._graph.streams.tracks import MERGED, Rows, Seen, Tracks
from fastconv._graph.values import Value
from fastconv._kernels.calls.frame import map_leaves

WHOLE = "it needs the whole signal"
#: Host steps besides ufuncs that treat each cell of time alike and alone, if their result has that axis.
_HOST_STEPS = frozenset(
    {
        *("where", "astype", "clipped", "prelu", "round", "argmax", "argmin", "any", "all", "prod", "sum"),
        *("mean", "reduce_integers", "ArgMax", "ArgMin", "Cast", "Where", "IsNaN", "IsInf", "Mod"),
    }
)
Aligned = Mapping[Value, Seen]


def mixed_dimensions(node: Node, index: int) -> Sequence[int]:
    """Those of an input along which its elements meet, or do not all fare alike. By default that is all."""
    op, every = node.op, range(node.input(index).spec.ndim)
    if isinstance(op, Elementwise) or (isinstance(op, Gather) and index):
        return ()
    if isinstance(op, Matmul):
        return every[-1:] if index != 1 else every[-2:][:1]
    if index:
        return every
    if isinstance(op, Softmax | LayerNorm | Reduce):
        return op.axes
    if isinstance(op, GroupNorm):
        return every[1:] if op.channel_axis else every
    if isinstance(op, BatchNorm):
        return [op.channel_axis]
    if isinstance(op, Gather):
        return [op.axis]
    if isinstance(op, Resize):
        return [line.dimension for line in op.lines]
    if isinstance(op, Pad):
        return [i for i in every if any(type(cells) is not int or cells for cells in op.pads[i])]
    return every


def rows_after(node: Node | HostNode, x: Value, y: Value, rows: Rows | None) -> Rows | None:
    """Where the rows of an input are in an output."""
    if rows is None:
        return None
    at, gained = rows.dimension, y.spec.ndim - x.spec.ndim
    if isinstance(node, HostNode):
        at += gained if at or gained > 0 else 0
    elif isinstance(op := node.op, Reduce) and gained:
        at = -1 if at in op.axes else at - sum(axis < at for axis in op.axes)
    elif isinstance(op, Gather):
        at += op.axis if x is node.inputs[1] else gained * (at > op.axis)
    elif isinstance(op, Recurrence):
        at = -1 if x is not node.inputs[0] else at if y is node.outputs[0] else 1
    else:
        at += max(0, gained)
    is_kept = 0 <= at < y.spec.ndim and y.shape[at] == x.shape[rows.dimension]
    return rows._replace(dimension=at) if is_kept else None


def slowest(tracks: Tracks, values: Sequence[Value]) -> Count:
    return reduce(Count.lesser, (tracks.seen(value).signal.windows() for value in values))


def aligned(tracks: Tracks, values: Sequence[Value], total: Count | None = None) -> tuple[Aligned, Count]:
    """Those that vary in time, held back to that `total`, or else to that of the slowest."""
    timed = [*filter(tracks.holds, values)] or [*filter(tracks.varies, values)][:1]
    total, found, rates = total or slowest(tracks, timed), dict[Value, Seen](), set[Any]()
    for value in dict.fromkeys(timed):
        x, rows, runs = tracks.seen(value)
        rates.add((peek(runs), tracks.growth.slope(value.shape[x.time])))
        if len(rates) > 1 or (runs != 1 and not total.is_same(x.total)):
            raise Unstreamable(MERGED)
        found[value] = Seen(tracks.builder.plain(x, total, slowest_first(value.spec)), rows, runs)
    return found, total


def piece(tracks: Tracks, value: Value | None, inputs: Aligned, length: int) -> Any:
    """What a chunk's node reads in place of a value."""
    if value is not None and value in inputs:
        return inputs[value].signal.cells
    if value is None or not tracks.long_dimensions(value):
        return value
    return value.sliced(tracks.steady_dimension(value), 0, length)


def add(tracks: Tracks, node: Node, given: Aligned, length: int, **changes: Any) -> None:
    """Add a node with these `changes`, and else with the pieces of its values, unless they are empty."""
    if length:
        if "inputs" not in changes:
            changes["inputs"] = tuple(piece(tracks, value, given, length) for value in node.inputs)
        post = tuple(step._replace(operand=piece(tracks, step.operand, given, length)) for step in node.post)
        tracks.builder.graph.nodes.append(remade(node, post=post, **changes))


def _outputs(tracks: Tracks, node: Node | HostNode, inputs: Aligned, total: Count) -> tuple[Value, ...]:
    outputs, runs = [], next(iter(inputs.values())).runs
    for y in writes_of(node):
        if len(long := tracks.long_dimensions(y)) != 1:
            raise Unstreamable("it pairs each cell of time with every other" if long else WHOLE)
        rows = next(filter(None, (rows_after(node, x, y, own.rows) for x, own in inputs.items())), None)
        outputs.append(tracks.place(y, long[0], total, rows, runs))
    return tuple(outputs)


def _length(tracks: Tracks, inputs: Aligned, total: Count) -> int:
    return tracks.builder.added(total) * next(iter(inputs.values())).runs


def add_cellwise(tracks: Tracks, nodes: Sequence[Node]) -> None:
    """They are one node, or all that write parts of one memory."""
    inputs, total = aligned(tracks, [value for node in nodes for value in reads_of(node)])
    for node in nodes:
        outputs = _outputs(tracks, node, inputs, total)
        add(tracks, node, inputs, _length(tracks, inputs, total), outputs=outputs)


def add_host(tracks: Tracks, node: HostNode) -> None:
    graph = tracks.builder.graph
    if not node.writes:  # a check, of each array by itself
        given = {value: tracks.seen(value) for value in reads_of(node) if tracks.holds(value)}
        pieces = map_leaves(lambda value: piece(tracks, value, given, 1), node.arguments)
        graph.nodes.append(node._replace(arguments=pieces))
        return
    named = (getattr(sys.modules.get(module), node.name, None) for module in ("numpy", "scipy.special"))
    if node.name not in _HOST_STEPS and not any(isinstance(f, np.ufunc) and not f.signature for f in named):
        raise Unstreamable("it has no form that runs chunk by chunk")
    inputs, total = aligned(tracks, reads_of(node))
    outputs = dict(zip(node.writes, _outputs(tracks, node, inputs, total), strict=True))
    if length := _length(tracks, inputs, total):
        pieces = map_leaves(
            lambda own: outputs.get(own) or piece(tracks, own, inputs, length), node.arguments
        )
        graph.nodes.append(node._replace(arguments=pieces, writes=tuple(outputs.values())))
