"""Brings a recurrent node's values to the axes and the type that its kernels take."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import cast

import numpy as np

from fastconv._core.dtypes import FLOAT64, Array
from fastconv._core.rnn import RnnProblem
from fastconv._graph.graph import Node
from fastconv._graph.ops.rnn import SAMPLE, TIME, UNIT, Recurrence, RnnOperands, check_lengths
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.rnn.layout import layout_of, tape_share
from fastconv._kernels.rnn import ranks
from fastconv._solvers.builder import Builder
from fastconv._solvers.nn.elementwise import dense_as, sweep


def is_readable(value: Value, dtype: str, in_vectors: bool) -> bool:
    spec = value.spec
    has_rows = not in_vectors or spec.shape[-1] <= 1 or spec.strides[-1] == spec.dtype.itemsize
    return spec.dtype == np.dtype(dtype) and spec.aligned and has_rows


def readable(program: Builder, value: Value, dtype: str, in_vectors: bool = True) -> Value:
    """Aligned, of that type, and if `in_vectors` with its last axis dense. A copy only if need be."""
    return value if is_readable(value, dtype, in_vectors) else dense_as(program, value, np.dtype(dtype))


def args_of(module: ModuleType, given: Mapping[str, Value | None]) -> list[Value | None]:
    return [given.get(name) for name in module.ARGS]


def spread_lengths(problem: RnnProblem, inputs: Sequence[Array | None]) -> None:
    """For a search: from all the steps down to a third of them."""
    lengths = inputs[RnnOperands._fields.index("lengths")]
    if lengths is not None and lengths.size:
        longest = min(problem.steps, np.iinfo(lengths.dtype).max)
        lengths.flat[:] = np.linspace(longest, longest // 3, lengths.size)


class StackValues:
    """Sequences are (steps, batch, units), and states (slots, batch, units)."""

    def __init__(self, node: Node, program: Builder) -> None:
        self.node, self.program, self.problem = node, program, cast(RnnProblem, node.problem)
        self.given, self.weights = cast(Recurrence, node.op).split(node.inputs)
        self.dtype, self.state_axes = self.problem.dtype, bytes(sorted({TIME, *node.axes}))
        #: Those that have another type or strides than their output are copied to it by `finish`.
        self.outputs = [y if is_readable(y, self.dtype, True) else self.new(*y.shape) for y in node.outputs]
        self.ranks = self._ranks(self.given.lengths) if self.given.lengths and self.problem.batch else None

    def _ranks(self, lengths: Value) -> Value:
        """Python runs only to raise the error."""
        program, steps, batch = self.program, self.problem.steps, self.problem.batch
        table, is_wrong = program.temporary(batch * ranks.RANK_BYTES), program.temporary(4)
        program.step(ranks.rank(steps, batch), [dense_as(program, lengths, FLOAT64), table, is_wrong])
        with program.when(is_wrong):
            program.host(lambda own, time: check_lengths(own, len(time)), lengths, lengths.view([steps], [0]))
        return table

    def count(self, span: int = 0, spans: int = 0) -> dict[str, Value | None]:
        """The tables of `ranks.count`."""
        program, steps = self.program, self.problem.steps
        starts = program.temporary((steps + 2) * ranks.INDEX_BYTES)
        edges = program.temporary((spans + 1) * ranks.INDEX_BYTES) if span else None
        program.step(ranks.count(steps, self.problem.batch, span, spans), [self.ranks, starts, edges])
        return {"starts": starts, "spans": edges}

    def new(self, *shape: int) -> Value:
        return Value.new(TensorSpec.dense(shape, np.dtype(self.dtype)))

    def sequence(self, value: Value, axes: bytes = b"") -> Value:
        dimensions = zip(value.shape, value.spec.strides, strict=True)
        own = dict(zip(axes or self.node.axes, dimensions, strict=False))
        shape, strides = zip(*(own.get(axis, (1, 0)) for axis in (TIME, SAMPLE, UNIT)), strict=True)
        return value.view(shape, strides)

    def loop_args(self, h: Value | None, c: Value | None) -> dict[str, Value | None]:
        """What all layers' time loops share, when they start from these states."""
        names = ("new_h", "new_c")[: len(self.problem.network.state_sizes)]
        given = {**dict(zip(names, self.outputs[1:], strict=False)), "h": h, "c": c}
        args = {"ranks": self.ranks}
        for name, own in (given | {"attention": self.given.attention}).items():
            axes = b"" if name == "attention" else self.state_axes
            args[name] = own and self.sequence(readable(self.program, own, self.dtype, False), axes)
        return args

    def taped(self, layer: int) -> tuple[Value, Value]:
        """A layer's records by direction, and its output."""
        problem, net, tape = self.problem, self.problem.network, self.given.tape
        assert tape is not None
        records = self.new(net.directions, problem.batch * (problem.steps + 1), layout_of(problem).record)
        output, start = self.new(problem.steps, problem.batch, net.outputs), layer * tape_share(problem)
        first = tape.view(*records.spec[:2], start * problem.itemsize)
        return first, first.view(*output.spec[:2], records.spec.strides[0] * net.directions)

    def finish(self) -> None:
        for own, output in zip(self.outputs, self.node.outputs, strict=True):
            if own is not output:
                sweep(self.program, own, output, self.dtype)
