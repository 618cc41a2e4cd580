"""Rewrites the nodes that work along time. Each rule takes the node, and its first input as a signal."""

from collections.abc import Sequence
from math import prod
from typing import Any, cast

from fastconv._graph.graph import Node
from fastconv._graph.ops import shape
from fastconv._graph.ops.elementwise import Elementwise
from fastconv._graph.ops.pool import Pool
from fastconv._graph.ops.quantized import IntegerConv
from fastconv._graph.ops.resize import Resize
from fastconv._graph.ops.rnn import SAMPLE, Recurrence
from fastconv._graph.passes.flow import number_in
from fastconv._graph.post import with_value
from fastconv._graph.streams.cellwise import add, aligned, piece, rows_after, slowest
from fastconv._graph.streams.counts import Count, Unstreamable
from fastconv._graph.streams.tracks import Seen, Tracks
from fastconv._graph.streams.windows import convolved, pooled
from fastconv._graph.values import Value

#: By their rounding, the coordinates with which a resize by a whole factor repeats each cell.
_REPEATING: dict[str | None, tuple[str, ...]] = {
    "floor": ("asymmetric", "torch_nearest", "tf_half_pixel_for_nn"),
    **dict.fromkeys(("round_prefer_floor", "round_prefer_ceil"), ("half_pixel", "pytorch_half_pixel")),
}


def _place(tracks: Tracks, node: Node, seen: Seen, total: Count) -> tuple[Value, int]:
    """The chunk's part of the first output, and its length."""
    y, time = node.outputs[0], seen.signal.time
    part = tracks.place(y, time, total, rows_after(node, node.input(0), y, seen.rows))
    return part, part.shape[time]


def _zero_point(value: Value | None) -> int:
    if (number := 0 if value is None else number_in(value)) is None:
        raise Unstreamable("its input needs one constant zero point")
    return int(number)


def convolve(tracks: Tracks, node: Node, seen: Seen) -> None:
    op: Any = node.op
    zero = _zero_point(node.inputs[4]) if isinstance(op, IntegerConv) else 0
    operands = [step.operand for step in node.post if step.operand and tracks.holds(step.operand)]
    most = slowest(tracks, operands) if operands else None
    op, cells, total = convolved(tracks.builder, op, seen.signal, zero, most)
    given = aligned(tracks, operands, total)[0] if operands else {}
    y, length = _place(tracks, node, seen, total)
    add(tracks, node, given, length, op=op, inputs=(cells, *node.inputs[1:]), outputs=(y,))


def pool(tracks: Tracks, node: Node, seen: Seen) -> None:
    zero = _zero_point(node.inputs[1])
    op, cells, total, share = pooled(tracks.builder, cast(Pool, node.op), seen.signal, zero)
    y, length = _place(tracks, node, seen, total)
    node = node if share is None else node._replace(post=(with_value("DIV", share), *node.post))
    add(tracks, node, {}, length, op=op, inputs=(cells, *node.inputs[1:]), outputs=(y,))


def upsample(tracks: Tracks, node: Node, seen: Seen) -> None:
    op, x = cast(Resize, node.op), tracks.builder.plain(seen.signal)
    line, size = next(line for line in op.lines if line.dimension == x.time), node.input(0).shape[x.time]
    factor = int(tracks.growth.slope(line.outputs) / tracks.growth.slope(size))
    is_whole = line.outputs == size * factor and line.scale in (None, factor)
    if not is_whole or op.coordinates not in _REPEATING.get(line.rounding, ()):
        raise Unstreamable("along time it can only repeat each cell a whole number of times")
    y, length = _place(tracks, node, seen, x.total.mapped(lambda count: count * factor))
    lines = tuple(own._replace(outputs=length) if own is line else own for own in op.lines)
    add(tracks, node, {}, length, op=op._replace(lines=lines), inputs=(x.cells,), outputs=(y,))


def _defer_padded(tracks: Tracks, y: Value, seen: Seen, pads: tuple[int, int], fill: Any) -> None:
    if any(map(tracks.growth.slope, pads)):
        raise Unstreamable("its padding grows with the signal")
    x = tracks.builder.padded(seen.signal, int(pads[0]), tracks.lengths(pads[1]), fill)
    tracks.defer(y, seen._replace(signal=x if x.limit is None else tracks.builder.plain(x)))


def pad(tracks: Tracks, node: Node, seen: Seen) -> None:
    op, x, (_, cell), (y,) = cast(shape.Pad, node.op), seen.signal, node.inputs, node.outputs
    if op.mode not in ("constant", "edge"):
        raise Unstreamable(f'mode {op.mode!r} needs cells that have not come yet; use "constant" or "edge"')
    if cell is not None and not cell.is_constant:
        raise Unstreamable("it needs a constant to pad with")
    others = [(0, 0) if i == x.time else pair for i, pair in enumerate(op.pads)]
    if any(map(any, others)):
        x, rows = tracks.builder.plain(x), rows_after(node, node.input(0), y, seen.rows)
        cells = shape.pad(tracks.builder.graph, x.cells, others, op.mode, cell, op.workers)
        seen = Seen(x._replace(cells=cells, batch=rows and x.batch), rows)
    _defer_padded(tracks, y, seen, op.pads[x.time], cell and cell.array.item())


def _number_throughout(tracks: Tracks, value: Value) -> Any:
    """Of a constant, or a copy of one; None if it holds several."""
    while (found := tracks.flow.producer(value)) and type(found[1].op) is Elementwise and not found[1].post:
        if found[1].input(0).dtype != value.dtype:
            return None
        value = found[1].input(0)
    if not value.is_constant or value.spec.is_empty:
        return None
    sizes = [size if stride else 1 for size, stride in zip(*value.spec[:2], strict=True)]
    elements = value.view(sizes, value.spec.strides).array
    return elements.flat[0].item() if (elements == elements.flat[0]).all() else None


def concatenate(tracks: Tracks, nodes: Sequence[Node]) -> None:
    """Of a signal and constants along time, which is padding."""
    parts = [node.outputs[0] for node in nodes]
    written = sum(prod(part.shape) * part.dtype.itemsize for part in parts)
    if written != parts[0].memory.size or any(node.post for node in nodes):
        raise Unstreamable("it writes to only a part of time")
    timed = [node for node in nodes if tracks.varies(node.outputs[0])]
    fills = {_number_throughout(tracks, own.input(0)) for own in nodes if not tracks.varies(own.outputs[0])}
    if len(timed) != 1 or len(fills) != 1 or None in fills:
        raise Unstreamable("along time, a concatenation can only put one constant number around a signal")
    seen, y = tracks.one_run(timed[0].input(0)), timed[0].outputs[0]
    time = seen.signal.time
    frames, before = sum(part.shape[time] for part in parts), y.offset // y.spec.strides[time]
    whole = Value(y.sliced(time, 0, frames).spec, y.memory)
    _defer_padded(tracks, whole, seen, (before, frames - before - y.shape[time]), fills.pop())


def recur(tracks: Tracks, node: Node, seen: Seen) -> None:
    op, builder, x, lasts = cast(Recurrence, node.op), tracks.builder, seen.signal, node.outputs[1:]
    operands = op.split(node.inputs)[0]
    if op.network.direction != "forward":
        raise Unstreamable("it runs backwards in time, from the end of the whole signal")
    if operands.lengths is not None:
        raise Unstreamable("its lengths count from the start of the whole signal")
    builder.roles.add("time")
    given, total = aligned(tracks, [own for own in (operands.x, operands.attention) if own is not None])
    y, length = _place(tracks, node, seen, total)
    batch = 1 if x.batch is not None and node.axes[x.batch] == SAMPLE else None
    inputs = [piece(tracks, value, given, length) for value in node.inputs]
    states, places = [Value.new(last.spec) for last in lasts], []
    for i, last in enumerate(lasts, 1):
        is_zero = inputs[i] is None or _number_throughout(tracks, inputs[i]) == 0
        inputs[i], place = builder.carried(last.spec, batch, None if is_zero else inputs[i])
        places.append(place)
    add(tracks, node, given, length, inputs=tuple(inputs), outputs=(y, *states))
    for last, old, new, place in zip(lasts, inputs[1:], states, places, strict=False):
        if not length:
            shape.copy(builder.graph, old, out=new, workers=op.workers)
        builder.carry(new, batch, place)
        tracks.last_states[last.memory] = new.memory
