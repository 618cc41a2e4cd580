"""Recurrent layers: the loops over layers, directions and steps, forward and backward."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import Array, as_real, is_quantized, narrow, widen
from ._cells import Cell, Rounded, StepBack, gru_cell, lstm_cell, rnn_cell
from ._integers import quantized_like, real_values
from ._stack import Stack


def _marked(array: Array, is_rounded: bool) -> Array:
    return array.view(Rounded) if is_rounded else array


class RecurrentCall:
    """One call of a recurrent layer: its result `y`, as ``(outputs, state)``, and the way back from it.

    Inside, sequences are ``(T, N, ...)``. A step works on the rows that are still within their length, and
    on no others. Only a call made with `record` can be differentiated.
    """

    def __init__(
        self,
        cell: Cell,
        x: ArrayLike,
        weights: Mapping[str, ArrayLike],
        state: Any = None,
        attention: ArrayLike | None = None,
        *,
        record: bool = False,
        lengths: ArrayLike | None = None,
        batch_first: bool = False,
        reverse: bool = False,
        merge: str = "concat",
        prefix: str = "",
        dropout: float = 0.0,
        rng: np.random.Generator | int | None = None,
        method: str = "auto",
        workers: int | None = None,
    ) -> None:
        self.cell, self.stack = cell, Stack(cell, weights, prefix, merge)
        if record and self.stack.has_integers:
            raise TypeError("there are no gradients of integers; dequantize the weights")
        h = state[0] if cell.states == 2 and state is not None else state
        if record and (is_quantized(x) or is_quantized(h)):
            raise TypeError("there are no gradients of integers; dequantize x and the state")
        self.like, is_rounded = h if is_quantized(h) else None, is_quantized(x)
        if self.like is not None:
            state = real_values(h) if cell.states == 1 else (real_values(h), *state[1:])
        x = as_real(real_values(x).astype(np.float32) if is_rounded else x, "x")
        if x.ndim not in (2, 3) or x.shape[-1] != self.stack.inputs:
            raise ValueError(f"x must have 2 or 3 axes, the last of size {self.stack.inputs}, got {x.shape}")
        if reverse and self.stack.directions == 2:
            raise ValueError("reverse=True needs weights of one direction, but these are bidirectional")
        self.batched, self.batch_first, self.reverse, self.merge = x.ndim == 3, batch_first, reverse, merge
        self.dtype, self.given_state, self.has_attention = (
            self.stack.result_type(x),
            state,
            attention is not None,
        )
        if self.like is not None and self.dtype.itemsize < 4:
            self.dtype = np.dtype(np.float32)

        sequence = self._sequence_in(x, "x", x.shape)
        self.steps, self.batch = sequence.shape[:2]
        self.lengths = np.full(self.batch, self.steps) if lengths is None else np.ravel(lengths)
        if len(self.lengths) != self.batch or not np.isin(self.lengths, range(self.steps + 1)).all():
            raise ValueError(f"lengths must be {self.batch} ints from 0 to {self.steps}, got {self.lengths}")
        self.attention = self._sequence_in(attention, "attention", x.shape[:-1])
        self.tape: list[list[tuple[int, Array, StepBack]]] = [[] for _ in self.stack.slots]
        states = self._state_in(state, "state")
        self.masks: list[Any] = [1.0] * self.stack.layers  # of each layer's input
        if dropout and self.stack.layers > 1:
            shape = (*x.shape[:-1], self.stack.outputs)
            draws = np.random.default_rng(rng).random((self.stack.layers - 1, *shape), np.float32)
            self.masks[1:] = [
                self._sequence_in(own >= dropout, "", shape) / (1 - dropout or 1) for own in draws
            ]
        with np.errstate(all="ignore"):
            for layer in range(self.stack.layers):
                sequence = sequence * self.masks[layer]
                sequence = self._run_layer(layer, _marked(sequence, is_rounded), states, record)
                is_rounded = self.like is not None and (merge == "concat" or self.stack.directions == 1)
        y, state = self._sequence_out(sequence), self._state_out(states)
        if self.like is not None:
            y, h = (quantized_like(own, self.like) for own in (y, state if cell.states == 1 else state[0]))
            state = h if cell.states == 1 else (h, state[1])
        self.y = (y, state)

    def _sequence_in(self, value: ArrayLike | None, name: str, shape: tuple[int, ...]) -> Array:
        array = np.zeros(shape) if value is None else widen(value, name, shape)
        if not self.batched:
            return array[:, None]
        return array.swapaxes(0, 1) if self.batch_first else array

    def _sequence_out(self, array: Array) -> Array:
        if not self.batched:
            array = array[:, 0]
        elif self.batch_first:
            array = array.swapaxes(0, 1)
        return narrow(np.ascontiguousarray(array), self.dtype)

    def _state_in(self, state: Any, name: str) -> list[Array]:
        parts = [state] * self.cell.states if state is None or self.cell.states == 1 else state
        if len(parts) != self.cell.states:
            raise ValueError(f"{name} must be a pair (h, c), got {len(parts)} items")
        arrays = []
        for part, size in zip(parts, (self.stack.size, self.stack.hidden), strict=False):
            shape = (len(self.stack.slots), self.batch, size)
            expected = shape if self.batched else shape[::2]
            arrays.append(np.zeros(shape) if part is None else widen(part, name, expected).reshape(shape))
        return arrays

    def _state_out(self, arrays: list[Array]) -> Any:
        parts = tuple(narrow(array if self.batched else array[:, 0], self.dtype) for array in arrays)
        return parts if self.cell.states == 2 else parts[0]

    def _columns(self, direction: int) -> slice:
        """Where a direction's outputs go in the layer's."""
        start = direction * self.stack.size if self.merge == "concat" else 0
        return slice(start, start + self.stack.size)

    def _run_layer(self, layer: int, x: Array, states: list[Array], record: bool) -> Array:
        y = np.zeros((self.steps, self.batch, self.stack.outputs))
        for direction in range(self.stack.directions):
            slot = layer * self.stack.directions + direction
            for step in range(self.steps)[:: -1 if direction or self.reverse else 1]:
                rows = np.flatnonzero(self.lengths > step)
                h, *others = (part[slot, rows] for part in states)
                old = (_marked(h, self.like is not None), *others)
                attention = self.attention[step, rows, None]
                new, back = self.cell.step(self.stack.slots[slot], x[step, rows], old, attention)
                if self.like is not None:
                    new = (real_values(quantized_like(new[0], self.like)), *new[1:])
                for part, value in zip(states, new, strict=True):
                    part[slot, rows] = value
                y[step, rows, self._columns(direction)] += new[0]
                if record:
                    self.tape[slot].append((step, rows, back))
        return y

    def _backward(self, dy: ArrayLike | None, dstate: Any = None) -> tuple[Any, ...]:
        stack = self.stack
        dsequence = self._sequence_in(dy, "dy", self.y[0].shape)
        dstates = self._state_in(dstate, "dstate")
        dslots = [{kind: np.zeros_like(array) for kind, array in slot.items()} for slot in stack.slots]
        dattention = np.zeros((self.steps, self.batch))
        for layer in reversed(range(stack.layers)):
            dx = np.zeros((self.steps, self.batch, stack.outputs if layer else stack.inputs))
            for direction in range(stack.directions):
                slot = layer * stack.directions + direction
                for step, rows, back in reversed(self.tape[slot]):
                    with np.errstate(all="ignore"):
                        dstates[0][slot, rows] += dsequence[step, rows, self._columns(direction)]
                        drows, dold, dscores = back(tuple(part[slot, rows] for part in dstates), dslots[slot])
                        dx[step, rows] += drows
                        dattention[step, rows] += dscores
                    for part, value in zip(dstates, dold, strict=True):
                        part[slot, rows] = value
            dsequence = dx * self.masks[layer]

        dinitial = None if self.given_state is None else self._state_out(dstates)
        if isinstance(dinitial, tuple):
            pairs = zip(self.given_state, dinitial, strict=True)
            dinitial = tuple(None if given is None else gradient for given, gradient in pairs)
        gradients = (self._sequence_out(dsequence), stack.by_key(dslots, self.dtype), dinitial)
        return (*gradients, self._sequence_out(dattention)) if self.has_attention else gradients

    def differentiate(self) -> Callable[..., tuple[Any, ...]]:
        """The function from `dy` and `dstate` to ``(dx, dweights, dstate)``, and the attention's gradient."""
        return self._backward


def rnn(
    x: ArrayLike,
    weights: Mapping[str, ArrayLike],
    state: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    lengths: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    merge: str = "concat",
    prefix: str = "",
    dropout: float = 0.0,
    rng: np.random.Generator | int | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> tuple[Array, Array]:
    """Run a plain recurrent network; see `fastconv.rnn`.

    Examples
    --------
    >>> from fastconv import reference
    >>> weights = {"weight_ih": [[1.0]], "weight_hh": [[2.0]]}
    >>> y, h = reference.rnn([[1.0], [1.0], [1.0]], weights, activation="relu")
    >>> y.ravel()
    array([1., 3., 7.])
    """
    return RecurrentCall(
        rnn_cell(activation),
        x,
        weights,
        state,
        lengths=lengths,
        batch_first=batch_first,
        reverse=reverse,
        merge=merge,
        prefix=prefix,
        dropout=dropout,
        rng=rng,
    ).y


def lstm(
    x: ArrayLike,
    weights: Mapping[str, ArrayLike],
    state: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    *,
    lengths: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    merge: str = "concat",
    prefix: str = "",
    dropout: float = 0.0,
    rng: np.random.Generator | int | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """Run a long short-term memory network; see `fastconv.lstm`.

    Examples
    --------
    >>> from fastconv import reference
    >>> weights = {"weight_ih": [[0.0]] * 4, "weight_hh": [[0.0]] * 4}
    >>> y, (h, c) = reference.lstm([[1.0], [1.0]], weights, ([[0.0]], [[8.0]]))
    >>> c
    array([[2.]])
    """
    return RecurrentCall(
        lstm_cell(),
        x,
        weights,
        state,
        lengths=lengths,
        batch_first=batch_first,
        reverse=reverse,
        merge=merge,
        prefix=prefix,
        dropout=dropout,
        rng=rng,
    ).y


def gru(
    x: ArrayLike,
    weights: Mapping[str, ArrayLike],
    state: ArrayLike | None = None,
    attention: ArrayLike | None = None,
    *,
    linear_before_reset: bool = True,
    lengths: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    merge: str = "concat",
    prefix: str = "",
    dropout: float = 0.0,
    rng: np.random.Generator | int | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> tuple[Array, Array]:
    """Run a network of gated recurrent units; see `fastconv.gru`.

    Examples
    --------
    >>> from fastconv import reference
    >>> weights = {"weight_ih": [[0.0]] * 3, "weight_hh": [[0.0]] * 3}
    >>> y, h = reference.gru([[1.0], [1.0]], weights, [[8.0]])
    >>> y.ravel()
    array([4., 2.])
    """
    return RecurrentCall(
        gru_cell(linear_before_reset),
        x,
        weights,
        state,
        attention,
        lengths=lengths,
        batch_first=batch_first,
        reverse=reverse,
        merge=merge,
        prefix=prefix,
        dropout=dropout,
        rng=rng,
    ).y
