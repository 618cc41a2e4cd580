"""One call of a recurrent layer: its arguments checked and planned, ready to run again and again."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastconv._api.dispatch import Request
from fastconv._api.inputs import FLOAT32, Array, arithmetic_type, as_array, common_type
from fastconv._api.rnn_weights import Stack, converted, is_native
from fastconv._core import checks
from fastconv._core.rnn import Network, RnnProblem
from fastconv._kernels.rnn.ranks import Ranks
from fastconv._kernels.runtime.arrays import Allocator
from fastconv._solvers.rnn.forward import Forward, Packs, States
from fastconv._solvers.rnn.packs import Slots
from fastconv._solvers.rnn.tape import Tape

# The axes of a sequence: 0 is time, 1 the sample, 2 the unit.
TIME_FIRST, BATCH_FIRST, UNBATCHED, STEP, UNBATCHED_STEP = b"\0\1\2", b"\1\0\2", b"\0\2", b"\1\2", b"\2"
_AXIS_NAMES = ("steps", "batch", "inputs")


class Options(NamedTuple):
    """The options of every recurrent function and layer, as they were given."""

    batch_first: Any = False
    reverse: Any = False
    merge: Any = "concat"
    method: Any = "auto"
    workers: Any = None


def as_states(name: str, state: Any, is_pair: bool) -> States:
    """`state` as a tuple of `h` and, in an LSTM, `c`. None stands for zeros."""
    if not is_pair:
        return (None if state is None else as_array(name, state),)
    if state is None:
        return (None, None)
    if not isinstance(state, tuple | list):
        raise TypeError(f"{name} of an LSTM must be a pair (h, c), got {type(state).__name__}")
    if len(state) != 2:
        raise ValueError(f"{name} of an LSTM must be a pair (h, c), got {len(state)} items")
    h, c = state
    return (None if h is None else as_array(name, h), None if c is None else as_array(name, c))


def as_attention(attention: Any) -> Array | None:
    return None if attention is None else as_array("attention", attention)


class Call:
    """All that follows from the shapes, strides and types of a call's arguments."""

    def __init__(
        self,
        stack: Stack,
        options: Options,
        x: Array,
        states: States,
        attention: Array | None,
        ragged: bool,
        is_step: bool = False,
    ) -> None:
        net = stack.network
        axes = _sequence_axes(net, x, checks.flag("batch_first", options.batch_first), is_step)
        sizes = dict(zip(axes, x.shape, strict=True))
        self.steps, self.batch = sizes.get(0, 1), sizes.get(1, 1)
        self.axes = (axes, TIME_FIRST if 1 in sizes else UNBATCHED, axes[:-1])
        leading = (net.layers * net.directions, self.batch)[: 1 + (1 in sizes)]
        self.state_shapes = [(*leading, size) for size in net.state_sizes]
        self.check_states("state", states)
        if attention is not None and attention.shape != x.shape[:-1]:
            raise ValueError(
                f"attention has shape {attention.shape} but must have {x.shape[:-1]}: x's, less its last axis"
            )
        self.result_type = FLOAT32 if net.integers else common_type(x.dtype, *stack.matrix_types)
        self.dtype = np.dtype(arithmetic_type(self.result_type))
        self.rounds = self.result_type != self.dtype
        self.converts = not all(a is None or is_native(a, self.dtype) for a in (attention, *states))
        self.is_plain = not (ragged or self.rounds or self.converts) and attention is None
        self.is_plain &= is_native(x, self.dtype)
        problem = RnnProblem(net, self.steps, self.batch, self.dtype.name, ragged, attention is not None)
        self.request = Request(problem, options.method, options.workers)
        self.problem, self.stack = problem, stack
        self.new_y = Allocator((*x.shape[:-1], net.outputs), self.dtype)
        self.new_states = [Allocator(shape, self.dtype) for shape in self.state_shapes]
        self.is_pair = net.traits.has_memory

    def check_states(self, name: str, states: States) -> None:
        for part, state, shape in zip("hc", states, self.state_shapes, strict=False):
            if state is None or state.shape == shape:
                continue
            mend = ""
            if state.shape == shape[1:] and shape[0] == 1:
                mend = f"; pass {part}[None]"
            elif len(shape) == 3 and state.shape == (shape[1], shape[0], shape[2]):
                mend = "; batch_first does not apply to it"
            meaning = "layers * directions, " + "batch, " * (len(shape) - 2) + "size"
            raise ValueError(f"{name} has {part} of shape {state.shape} but needs {shape}: ({meaning}){mend}")

    @cached_property
    def routine(self) -> Forward:
        routine: Forward = self.request.plan()._routine
        return routine

    def ranks(self, lengths: Any) -> Ranks:
        """Check `lengths`, and rank the samples by it."""
        if lengths is None:
            return Ranks(None, self.steps, self.batch)
        array = as_array("lengths", lengths)
        if array.dtype.kind not in "iu" and array.size:
            raise TypeError(f"lengths must hold integers, got dtype {array.dtype}")
        if array.shape != (self.batch,) and (array.ndim or 1 in self.axes[0]):
            raise ValueError(f"lengths has shape {array.shape} but must have {(self.batch,)}: one per sample")
        array = array.ravel()
        if array.size and not 0 <= array.min() <= array.max() <= self.steps:
            sample = np.flatnonzero((array < 0) | (array > self.steps))[0]
            raise ValueError(
                f"lengths must be from 0 to the {self.steps} steps of x, "
                f"got {array[sample]} for sample {sample}"
            )
        return Ranks(array.astype(np.intp), self.steps, self.batch)

    def native(self, array: Any) -> Any:
        return array if array is None or is_native(array, self.dtype) else converted(array, self.dtype)

    def rounded(self, array: Array) -> Array:
        return converted(array, self.result_type) if self.rounds else array

    def run(
        self,
        weights: Slots | Packs,
        x: Array,
        states: States,
        attention: Array | None,
        ranks: Ranks | None,
        tape: Tape | None = None,
    ) -> tuple[Array, Any]:
        """``(y, state)``, from raw or packed weights."""
        y, result = self.new_y(), tuple([new() for new in self.new_states])
        if self.converts:
            attention, states = self.native(attention), tuple(map(self.native, states))
        self.routine.run(weights, x, y, states, result, attention, self.axes, ranks, tape)
        if self.rounds:
            y, result = self.rounded(y), tuple(map(self.rounded, result))
        return y, result if self.is_pair else result[0]

    def shortcut(self, packs: Packs, x: Array, states: States, y: Array, state: Any) -> Any:
        """What repeats a finished `run` on arrays laid out alike, or None."""
        if not self.is_plain:
            return None
        return self.routine.shortcut(packs, x, y, states, state if self.is_pair else (state,), self.axes)


def _sequence_axes(net: Network, x: Array, batch_first: bool, is_step: bool) -> bytes:
    batched = STEP if is_step else BATCH_FIRST if batch_first else TIME_FIRST
    unbatched = UNBATCHED_STEP if is_step else UNBATCHED
    if is_step and net.directions == 2:
        raise ValueError("step needs a layer of one direction; call a bidirectional one on whole sequences")
    if x.ndim not in (len(batched), len(unbatched)):
        forms = (f"({', '.join(_AXIS_NAMES[axis] for axis in axes)})" for axes in (batched, unbatched))
        raise ValueError(f"x must be {' or '.join(forms)}, got shape {x.shape}")
    if x.shape[-1] != net.inputs:
        mend = "; move the inputs to the last axis" * (net.inputs in x.shape)
        raise ValueError(
            f"x has {x.shape[-1]} inputs on its last axis (shape {x.shape}) "
            f"but weight_ih_l0 expects {net.inputs}{mend}"
        )
    return batched if x.ndim == len(batched) else unbatched
