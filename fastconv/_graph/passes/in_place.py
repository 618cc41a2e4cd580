"""Removes the copies of a concatenation, by computing its parts where they belong."""

from math import prod

from fastconv._graph.graph import Node
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.passes.flow import CALLER, Flow, is_elementwise, is_flexible, is_same, remade
from fastconv._graph.passes.views import covers
from fastconv._graph.post import map_operands
from fastconv._graph.values import Memory, Value


def _is_written_once(flow: Flow, memory: Memory) -> bool:
    """Whether no element of it is written over, as by an assignment to a slice."""
    writers = [flow.nodes[at] for at in flow.writers[memory]]
    outputs = [y for node in writers if isinstance(node, Node) for y in node.outputs if y.memory is memory]
    written = sum(prod(y.shape) * y.dtype.itemsize for y in outputs)
    return len(outputs) == len(writers) and written == memory.size


def _moved(node: Node, old: Value, new: Value, is_shifted: bool) -> Node | None:
    """The node with `new` in place of `old`. If they differ only in where they start, any view can follow."""
    if not is_shifted and not all(
        is_same(own, old) for own in node.values if own and own.memory is old.memory
    ):
        return None

    def moved(value: Value) -> Value:
        if value.memory is not old.memory:
            return value
        return Value(value.spec, new.memory, value.offset + new.offset) if is_shifted else new

    changes = {
        "inputs": tuple(value and moved(value) for value in node.inputs),
        "post": tuple(map_operands(node.post, moved)),
        "outputs": tuple(map(moved, node.outputs)),
    }
    return remade(node, **changes)


def write_in_place(flow: Flow) -> None:
    """For parts with other uses, which then read them from the whole. The others were fused as epilogues."""
    for at, node in flow:
        if not is_elementwise(node) or node.post:
            continue
        x, y = node.input(0), node.outputs[0]
        places = {*flow.writers.get(x.memory, ()), *flow.readers.get(x.memory, ())} - {at}
        if x.dtype != y.dtype or not flow.writers.get(x.memory) or CALLER in places or x.memory is y.memory:
            continue
        if (
            slowest_first(x.spec) != slowest_first(y.spec)
            or not covers(x)
            or not _is_written_once(flow, y.memory)
        ):
            continue
        is_shifted, moved = is_same(x, Value(y.spec, x.memory)), {}
        for place in places:
            user = flow.nodes[place]
            moved[place] = (
                _moved(user, x, y, is_shifted) if isinstance(user, Node) and is_flexible(user) else None
            )
        if all(moved.values()):
            flow.put(at, None)
            for place, user in moved.items():
                flow.put(place, user)
