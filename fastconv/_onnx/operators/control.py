"""Branches, loops, sequences and optionals."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from fastconv._core.dtypes import BOOL, FLOAT32, INT64, Array
from fastconv._graph.ops.shape import axis_of
from fastconv._onnx.nodes import Body, Declared, Node
from fastconv._onnx.operators.shapes import pieces
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import Context, Tensor


def _run(c: Context, body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
    assert c.run_body is not None
    if len(inputs) != len(body.inputs):
        raise ValueError(f"its body has {len(body.inputs)} inputs, but is given {len(inputs)}")
    return c.run_body(body, inputs)


@operator("If", steering=slice(1), folds=False)
def branch(c: Context, condition: Tensor, then_branch: Body, else_branch: Body) -> list[Node]:
    """It gives the nodes that take its place. They are made once, since segments are known by their nodes."""
    node = c.node
    if node.kept is None:
        node.kept = [_inlined(node, body) for body in (else_branch, then_branch)]
    chosen: list[Node] = node.kept[bool(c.array(condition).item())]
    return chosen


def _inlined(node: Node, body: Body) -> list[Node]:
    if len(body.outputs) != len(node.outputs) or body.inputs:
        raise ValueError(f"a branch must have no inputs and {len(node.outputs)} outputs")
    targets = dict[int | None, int | None](zip(body.outputs, node.outputs, strict=True))
    return [
        Node("Identity", 1, own.name, own.inputs, [targets[own.outputs[0]]], {})
        if own.op == "Handover"
        else own
        for own in body.nodes
    ]


def _stacked(rows: Sequence[Array], info: Declared, axis: int = 0) -> Array:
    """With no rows, only the body's declaration can say what they would have been."""
    if not rows:
        sizes = [size if isinstance(size, int) else 0 for size in info.shape or ()]
        return np.moveaxis(np.empty((0, *sizes), info.dtype or FLOAT32), 0, axis)
    return np.stack(rows, axis)


@operator("Loop", needs_arrays=True)
def loop(
    c: Context, trips: Array | None = None, condition: Array | None = None, *states: Tensor, body: Body
) -> Tensor:
    goes_on, kept = np.array(True) if condition is None else condition, len(states)
    scans: list[list[Array]] = [[] for _ in body.outputs[1 + kept :]]
    for i in count() if trips is None else range(trips.item()):
        if not goes_on.item():
            break
        goes_on, *results = _run(c, body, [np.array(i, INT64), goes_on, *states])
        states = tuple(results[:kept])
        for rows, row in zip(scans, results[kept:], strict=True):
            rows.append(row)
    return *states, *map(_stacked, scans, body.declared[1 + kept :])


@operator("Scan", needs_arrays=True)
def scan(c: Context, *inputs: Tensor, body: Body, num_scan_inputs: int, **attributes: list[int]) -> Tensor:
    if c.node.version >= 9:
        return _scanned(c, inputs, body, num_scan_inputs, attributes)
    lengths, *inputs = inputs  # type: ignore[assignment]
    kept, steps = len(inputs) - num_scan_inputs, inputs[-1].shape[1]
    samples = []
    for i in range(len(inputs[-1])):  # in opset 8 all has a batch axis
        length = steps if lengths is None else int(lengths[i])
        if not 0 <= length <= steps:
            raise ValueError(f"sequence_lens must be from 0 to {steps}, got {length}")
        own = [x[i, ...] for x in inputs[:kept]] + [x[i, :length] for x in inputs[kept:]]
        found = _scanned(
            c, own, body, num_scan_inputs, {"scan_input_directions": attributes.get("directions")}
        )
        padded = (np.pad(y, [(0, steps - length)] + [(0, 0)] * (y.ndim - 1)) for y in found[kept:])
        samples.append([*found[:kept], *padded])
    return [np.stack(parts) for parts in zip(*samples, strict=True)]


def _scanned(
    c: Context, inputs: Sequence[Array], body: Body, scanned: int, attributes: dict[str, Any]
) -> list[Array]:
    def each(name: str, count: int) -> list[int]:
        return attributes.get(f"scan_{name}") or [0] * count

    kept = len(inputs) - scanned
    states, scans = inputs[:kept], [list[Array]() for _ in body.outputs[kept:]]
    ways = zip(inputs[kept:], each("input_axes", scanned), each("input_directions", scanned), strict=True)
    sequences = [np.moveaxis(x, axis, 0)[:: -1 if is_reversed else 1] for x, axis, is_reversed in ways]
    if len({len(x) for x in sequences}) != 1:
        raise ValueError(f"its scan inputs must have one length, got {[len(x) for x in sequences]}")
    for i in range(len(sequences[0])):
        results = _run(c, body, [*states, *(x[i, ...] for x in sequences)])
        states = results[:kept]
        for rows, row in zip(scans, results[kept:], strict=True):
            rows.append(row)
    outputs = zip(
        scans,
        body.declared[kept:],
        each("output_axes", len(scans)),
        each("output_directions", len(scans)),
        strict=True,
    )
    return [
        *states,
        *(
            _stacked(rows[:: -1 if is_reversed else 1], info, axis)
            for rows, info, axis, is_reversed in outputs
        ),
    ]


@operator("SequenceMap", needs_arrays=True)
def sequence_map(c: Context, *inputs: Tensor, body: Body) -> Tensor:
    columns = [x if type(x) is list else [x] * len(inputs[0]) for x in inputs]
    rows = [_run(c, body, own) for own in zip(*columns, strict=True)]
    return [[row[i] for row in rows] for i in range(len(body.outputs))]


@operator("SequenceEmpty", "SequenceConstruct", needs_arrays=True)
def sequence_of(c: Context, *tensors: Array, dtype: int = 0) -> Tensor:
    return [list(tensors)]


def _position(sequence: list[Array], position: Array | None, default: int, most: int) -> int:
    at = default if position is None else int(position.item())
    if not -len(sequence) <= at <= most:
        raise ValueError(f"position {at} is outside a sequence of {len(sequence)} tensors")
    return at + len(sequence) * (at < 0)


@operator("SequenceInsert", needs_arrays=True)
def sequence_insert(c: Context, sequence: list[Array], x: Array, position: Array | None = None) -> Tensor:
    at = _position(sequence, position, len(sequence), len(sequence))
    return [[*sequence[:at], x, *sequence[at:]]]


@operator("SequenceErase", "SequenceAt", needs_arrays=True)
def sequence_item(c: Context, sequence: list[Array], position: Array | None = None) -> Tensor:
    at = _position(sequence, position, -1, len(sequence) - 1)
    return [sequence[at] if c.node.op == "SequenceAt" else sequence[:at] + sequence[at + 1 :]]


@operator("SequenceLength", needs_arrays=True)
def sequence_length(c: Context, sequence: list[Array]) -> Tensor:
    return np.array(len(sequence), INT64)


@operator("ConcatFromSequence", needs_arrays=True)
def concat_sequence(c: Context, sequence: list[Array], axis: int, new_axis: int) -> Tensor:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@operator("SplitToSequence", needs_arrays=True)
def split_to_sequence(
    c: Context, x: Array, split: Array | None = None, *, axis: int, keepdims: int
) -> Tensor:
    size = x.shape[axis := axis_of(axis, x.ndim)]
    if split is not None and split.ndim:
        return [pieces(c, x, axis, split.tolist())]
    most = 1 if split is None else split.item()
    parts = pieces(c, x, axis, [min(most, size - start) for start in range(0, size, most)])
    return [parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]]


@operator("Optional", needs_arrays=True)
def optional(c: Context, x: Tensor = None, type: str = "") -> Tensor:
    return [x]


@operator("OptionalHasElement")
def has_element(c: Context, x: Tensor = None) -> Tensor:
    return np.array(x is not None, BOOL)


@operator("OptionalGetElement")
def get_element(c: Context, x: Tensor) -> Tensor:
    if x is None:
        raise ValueError("the optional is empty")
    return [x]
