"""A stack of recurrent layers, and its gradients."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fastconv._core import checks, settings
from fastconv._core.dtypes import FLOAT32, FLOAT64, Array, arithmetic_type, common_type
from fastconv._core.quantized import QuantizedOperand
from fastconv._core.rnn import Network, RnnProblem
from fastconv._graph.graph import Graph, Inferred
from fastconv._graph.ops import quantized
from fastconv._graph.ops.conv import allows_bfloat16
from fastconv._graph.ops.elementwise import Elementwise
from fastconv._graph.ops.rnn_weights import Stack
from fastconv._graph.post import with_numbers
from fastconv._graph.values import TensorSpec, Value

T = TypeVar("T")
#: The axes of a sequence, as kernels see it.
TIME, SAMPLE, UNIT = range(3)
_AXIS_NAMES = ("steps", "batch", "inputs")


class RnnOperands(NamedTuple, Generic[T]):
    """A node's first inputs, as `fastconv.gru` describes them. They may have any strides and type."""

    x: T
    h: T | None = None  #: None stands for zeros, here and in the gradients
    c: T | None = None
    attention: T | None = None
    lengths: T | None = None
    tape: T | None = None  #: `tape_size` reals, which forward writes and backward reads
    dy: T | None = None
    dh: T | None = None
    dc: T | None = None
    #: Of a quantized x or h, which is given by its real values. Zero points count from the type's middle.
    x_scale: T | None = None
    x_zero: T | None = None
    h_scale: T | None = None
    h_zero: T | None = None


class RnnOptions(NamedTuple):
    batch_first: object = False
    method: object = "auto"
    workers: object = None
    is_step: bool = False  #: x has no axis of time
    backward: bool = False


class Recurrence(NamedTuple):
    """Its inputs are `RnnOperands`, and then the values, the scale and the zero point of each weight.

    Its outputs are y and the state; in backward, the gradients of x, the state, the weights and attention.
    """

    network: Network
    places: tuple[tuple[int, str], ...]  #: the slot and kind of each weight
    options: RnnOptions

    @property
    def method(self) -> object:
        return self.options.method

    @property
    def workers(self) -> object:
        return self.options.workers

    def split(self, inputs: Sequence[Any]) -> tuple[RnnOperands[Any], dict[tuple[int, str], Sequence[Any]]]:
        first = len(RnnOperands._fields)
        weights = {place: inputs[first + 3 * i :][:3] for i, place in enumerate(self.places)}
        return RnnOperands(*inputs[:first]), weights

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        (given, weights), net, backward = self.split(inputs), self.network, self.options.backward
        x, attention, lengths, axes = given.x, given.attention, given.lengths, self._axes(given.x.shape)
        sizes = dict(zip(axes, x.shape, strict=True))
        steps, batch, y = sizes.get(TIME, 1), sizes.get(SAMPLE, 1), (*x.shape[:-1], net.outputs)
        leading = (net.layers * net.directions, batch)[: 1 + (SAMPLE in axes)]
        states = [(*leading, size) for size in net.state_sizes]
        _check_states("state", (given.h, given.c), states)
        _check_states("dstate", (given.dh, given.dc), states)
        if attention and attention.shape != x.shape[:-1]:
            raise ValueError(
                f"attention has shape {attention.shape} but must have {x.shape[:-1]}: x's, less its last axis"
            )
        if lengths and lengths.dtype.kind not in "iu" and not lengths.is_empty:
            raise TypeError(f"lengths must hold integers, got dtype {lengths.dtype}")
        if lengths and (lengths.ndim or SAMPLE in axes) and lengths.shape != (batch,):
            raise ValueError(f"lengths has shape {lengths.shape} but must have {(batch,)}: one per sample")
        if given.dy and given.dy.shape != y:
            raise ValueError(f"dy has shape {given.dy.shape} but y has shape {y}")
        if backward and net.integers:
            raise TypeError(
                "the weights are Quantized, and there are no gradients of integers; dequantize them"
            )
        arrays = [weight[0] for weight in weights.values()]
        dtypes = x.dtype, *{w.dtype for w in arrays if w.ndim == 2}
        result = FLOAT32 if net.integers else common_type(*dtypes)
        if given.h_scale is not None and result.itemsize < 4:
            result = FLOAT32  # or rounding it again could change its bytes
        shapes = [y, *states]
        if backward:
            shapes = [x.shape, *states, *(a.shape for a in (*arrays, attention) if a)]
        if out:
            assert not backward
            out.check_out(y)
        real = arithmetic_type(result)
        is_narrow = allows_bfloat16(real, *dtypes) and bool(settings.current_machine().bfloat16_dot())
        problem = RnnProblem(net, steps, batch, real, bool(lengths), bool(attention), backward, is_narrow)
        return Inferred(tuple(TensorSpec.dense(shape, result) for shape in shapes), problem, axes)

    def _axes(self, shape: tuple[int, ...]) -> bytes:
        inputs, is_step = self.network.inputs, self.options.is_step
        first = (SAMPLE, TIME) if checks.flag("batch_first", self.options.batch_first) else (TIME, SAMPLE)
        forms = [(SAMPLE, UNIT), (UNIT,)] if is_step else [(*first, UNIT), (TIME, UNIT)]
        if is_step and self.network.directions == 2:
            raise ValueError(
                "step needs a layer of one direction; call a bidirectional one on whole sequences"
            )
        if len(shape) not in map(len, forms):
            names = (f"({', '.join(_AXIS_NAMES[axis] for axis in axes)})" for axes in forms)
            raise ValueError(f"x must be {' or '.join(names)}, got shape {shape}")
        if shape[-1] != inputs:
            mend = "; move the inputs to the last axis" * (inputs in shape)
            raise ValueError(
                f"x has {shape[-1]} inputs on its last axis (shape {shape}) "
                f"but weight_ih_l0 expects {inputs}{mend}"
            )
        return bytes(forms[len(shape) < len(forms[0])])


def _check_states(name: str, states: Sequence[TensorSpec | None], shapes: Sequence[tuple[int, ...]]) -> None:
    for part, state, shape in zip("hc", states, shapes, strict=False):
        if state is None or state.shape == shape:
            continue
        mend = ""
        if state.shape == shape[1:] and shape[0] == 1:
            mend = f"; pass {part}[None]"
        elif len(shape) == 3 and state.shape == (shape[1], shape[0], shape[2]):
            mend = "; batch_first does not apply to it"
        meaning = "layers * directions, " + "batch, " * (len(shape) - 2) + "size"
        raise ValueError(f"{name} has {part} of shape {state.shape} but needs {shape}: ({meaning}){mend}")


def check_lengths(lengths: Array, steps: int) -> None:
    for sample in np.flatnonzero((lengths < 0) | (lengths > steps))[:1]:
        raise ValueError(
            f"lengths must be from 0 to the {steps} steps of x, "
            f"got {lengths.flat[sample]} for sample {sample}"
        )


def _static_scale(graph: Graph, given: Any, workers: object) -> tuple[Value | None, Value | None]:
    if not isinstance(given, QuantizedOperand):
        return None, None
    post = [with_numbers("ADD", 1, -128 * (given.values.dtype.kind == "u"))]
    return given.scale, graph.add(Elementwise(FLOAT64, workers), given.zero_point, post=post).outputs[0]


def recur(
    graph: Graph, stack: Stack, options: RnnOptions, operands: RnnOperands[Any], out: Value | None = None
) -> tuple[Value, ...]:
    """Add a `Recurrence`, and give its outputs. `out` is any view for y. Constant weights are packed once.

    x and h may be quantized, with one scale each. Such an h is rounded at every step, and so is y.
    """
    weights: list[Value | None] = []
    for w in stack.weights.values():
        weights += (w.values, w.scale, w.zero_point) if isinstance(w, QuantizedOperand) else (w, None, None)
    (x, h, *_), workers = operands, options.workers
    reals = [quantized.converted(graph, a, workers) if isinstance(a, QuantizedOperand) else a for a in (x, h)]
    scales = (*_static_scale(graph, x, workers), *_static_scale(graph, h, workers))
    op = Recurrence(stack.network, tuple(stack.weights), options)
    outputs = graph.add(op, *reals, *operands[2 : -len(scales)], *scales, *weights, out=out).outputs
    if not isinstance(h, QuantizedOperand):
        return outputs
    to_bytes, post = Elementwise(h.values.dtype, workers), quantized.rounding(h.scale, h.zero_point)
    return *(graph.add(to_bytes, own, post=post).outputs[0] for own in outputs[:2]), *outputs[2:]
