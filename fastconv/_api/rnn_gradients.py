"""The gradients of a recurrent call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv._api.dispatch import check_real_weights
from fastconv._api.inputs import Array, as_array
from fastconv._api.rnn_call import BATCH_FIRST, TIME_FIRST, Call, as_states
from fastconv._api.rnn_weights import with_rows
from fastconv._kernels.runtime.arrays import Allocator
from fastconv._solvers.rnn.backward import Arguments, Backward
from fastconv._solvers.rnn.forward import States
from fastconv._solvers.rnn.packs import Slots


class Gradients:
    """The backward pass of a `Call`. It is planned with it, since the tape suits one instruction set only."""

    def __init__(self, call: Call) -> None:
        self.call = call
        check_real_weights(call.problem)
        request = call.request._replace(problem=call.problem._replace(backward=True), method="auto")
        self.routine: Backward = request.plan()._routine
        net = call.stack.network
        self.new_dx = Allocator((*call.new_y.shape[:-1], net.inputs), call.dtype)
        self.new_dweights = {
            key: Allocator(net.shapes_of(slot // net.directions)[kind], call.dtype)
            for key, (slot, kind) in call.stack.places.items()
        }

    def record(
        self, slots: Slots, x: Array, has_state: bool, states: States, attention: Array | None, lengths: Any
    ) -> tuple[Any, Callable[..., Any]]:
        """Run forward with a tape, and return what `vjp` does."""
        call, axes = self.call, self.call.axes
        ranks, attention = call.ranks(lengths), call.native(attention)
        tape = call.routine.new_tape(with_rows(x, call.dtype), ranks)
        result = call.run(slots, tape.inputs[0], states, attention, ranks, tape)
        tape.inputs = [_time_first(sequence, axes[0]) for sequence in tape.inputs]
        given = [part is not None for part in states]

        def backward(dy: Any, dstate: Any = None) -> tuple[Any, ...]:
            """The gradients of `x`, the weights, the state and any attention. None stands for zeros."""
            dy, dresult = self._checked(dy, dstate)
            dx, dgiven = self.new_dx(), tuple(new() for new in call.new_states)
            dweights = {key: new() for key, new in self.new_dweights.items()}
            dattention = None if attention is None else np.zeros(attention.shape, call.dtype)
            arguments = Arguments(
                slots,
                tape,
                ranks,
                _time_first(attention, axes[0]),
                _time_first(dy, axes[0]),
                tuple(_time_first(part, axes[1]) for part in dresult),
                _time_first(dx, axes[0]),
                call.stack.slots(dweights),
                tuple(_time_first(part, axes[1]) for part in dgiven),
                _time_first(dattention, axes[0]),
            )
            self.routine.run(arguments)
            parts = tuple(
                call.rounded(d) if wanted else None for d, wanted in zip(dgiven, given, strict=True)
            )
            dweights = {key: call.rounded(gradient) for key, gradient in dweights.items()}
            gradients = (call.rounded(dx), dweights, parts if call.is_pair and has_state else parts[0])
            return gradients if dattention is None else (*gradients, call.rounded(dattention))

        return result, backward

    def _checked(self, dy: Any, dstate: Any) -> tuple[Array | None, States]:
        call = self.call
        dstates = as_states("dstate", dstate, call.is_pair)
        call.check_states("dstate", dstates)
        if dy is not None:
            dy = as_array("dy", dy)
            if dy.shape != call.new_y.shape:
                raise ValueError(f"dy has shape {dy.shape} but y has shape {call.new_y.shape}")
            dy = with_rows(dy, call.dtype)
        return dy, tuple(map(call.native, dstates))


def _time_first(array: Any, axes: bytes) -> Any:
    """A view with the samples on its second axis."""
    if array is None or axes == TIME_FIRST:
        return array
    return array.swapaxes(0, 1) if axes == BATCH_FIRST else array[:, None]
