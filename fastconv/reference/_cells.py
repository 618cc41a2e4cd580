"""One step of each recurrent cell, with its derivative beside it.

A step takes one direction's weights, the rows of `x`, their state and their attention. It returns the new
state and a function from that state's gradient to those of `x`, the old state and the attention, which
also adds to the weights' gradients. Weights are keyed ``weight_ih`` and so on, and biases are always there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._arrays import Array
from ._post import PostOps, sigmoid

Weights = dict[str, Array]
State = tuple[Array, ...]
StepBack = Callable[[State, Weights], tuple[Array, State, Any]]


@dataclass(frozen=True)
class Cell:
    step: Callable[[Weights, Array, State, Array], tuple[State, StepBack]]
    gates: int
    states: int = 1
    extra_weights: tuple[str, ...] = ()


class Rounded(np.ndarray[Any, Any]):
    """Marks real values that are whole steps of a static scale. What is computed from them is unmarked."""

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        return np.asarray(array)


def _operand(weights: Weights, x: Array) -> Array:
    """A product's left side. For integer weights, each row is rounded to 127 steps either side of zero."""
    if not weights["integers"] or type(x) is Rounded:
        return x
    step = np.abs(x).max(axis=1, keepdims=True) / 127
    rounded: Array = np.rint(x / np.where(step == 0, 1, step)) * step
    return rounded


def _affine(weights: Weights, kind: str, x: Array, rows: slice = slice(None)) -> Array:
    y: Array = _operand(weights, x) @ weights[f"weight_{kind}"][rows].T + weights[f"bias_{kind}"][rows]
    return y


def _affine_back(
    weights: Weights, dweights: Weights, kind: str, x: Array, dy: Array, rows: slice = slice(None)
) -> Array:
    dweights[f"weight_{kind}"][rows] += dy.T @ x
    dweights[f"bias_{kind}"][rows] += dy.sum(axis=0)
    dx: Array = dy @ weights[f"weight_{kind}"][rows]
    return dx


def rnn_cell(activation: str = "tanh") -> Cell:
    if activation not in ("tanh", "relu", "sigmoid"):
        raise ValueError(f"activation must be 'tanh', 'relu' or 'sigmoid', got {activation!r}")
    activate = PostOps(activation, (), 0)

    def step(weights: Weights, x: Array, state: State, attention: Array) -> tuple[State, StepBack]:
        (h,) = state
        sums = _affine(weights, "ih", x) + _affine(weights, "hh", h)

        def back(dstate: State, dweights: Weights) -> tuple[Array, State, Any]:
            dsums = dstate[0] * activate.slope(sums)
            dh = _affine_back(weights, dweights, "hh", h, dsums)
            return _affine_back(weights, dweights, "ih", x, dsums), (dh,), 0

        return (activate(sums),), back

    return Cell(step, gates=1)


def lstm_cell() -> Cell:
    def step(weights: Weights, x: Array, state: State, attention: Array) -> tuple[State, StepBack]:
        h, c = state
        peephole, projection = weights.get("weight_peephole"), weights.get("weight_hr")

        def peep(gate: int, value: Array) -> Any:
            return 0 if peephole is None else peephole.reshape(3, -1)[gate] * value

        sum_i, sum_f, sum_g, sum_o = np.hsplit(_affine(weights, "ih", x) + _affine(weights, "hh", h), 4)
        i, f, g = sigmoid(sum_i + peep(0, c)), sigmoid(sum_f + peep(1, c)), np.tanh(sum_g)
        new_c = f * c + i * g
        o, squashed = sigmoid(sum_o + peep(2, new_c)), np.tanh(new_c)
        output = o * squashed

        def back(dstate: State, dweights: Weights) -> tuple[Array, State, Any]:
            doutput, dnew_c = dstate
            if projection is not None:
                dweights["weight_hr"] += doutput.T @ output
                doutput = doutput @ projection
            do = doutput * squashed * o * (1 - o)
            dnew_c = dnew_c + doutput * o * (1 - squashed**2) + peep(2, do)
            di, df, dg = dnew_c * g * i * (1 - i), dnew_c * c * f * (1 - f), dnew_c * i * (1 - g**2)
            if peephole is not None:
                dweights["weight_peephole"] += np.hstack([di * c, df * c, do * new_c]).sum(axis=0)
            dsums = np.hstack([di, df, dg, do])
            dh = _affine_back(weights, dweights, "hh", h, dsums)
            dc = dnew_c * f + peep(0, di) + peep(1, df)
            return _affine_back(weights, dweights, "ih", x, dsums), (dh, dc), 0

        return (output if projection is None else _operand(weights, output) @ projection.T, new_c), back

    return Cell(step, gates=4, states=2, extra_weights=("weight_hr", "weight_peephole"))


def gru_cell(linear_before_reset: bool = True) -> Cell:
    def step(weights: Weights, x: Array, state: State, attention: Array) -> tuple[State, StepBack]:
        (h,) = state
        gate_rows, new_rows = slice(2 * h.shape[1]), slice(2 * h.shape[1], None)
        from_x = _affine(weights, "ih", x)
        r, z = np.hsplit(sigmoid(from_x[:, gate_rows] + _affine(weights, "hh", h, gate_rows)), 2)
        operand = h if linear_before_reset else r * h
        from_h = _affine(weights, "hh", operand, new_rows)
        n = np.tanh(from_x[:, new_rows] + (r * from_h if linear_before_reset else from_h))
        keep = (1 - attention) * z

        def back(dstate: State, dweights: Weights) -> tuple[Array, State, Any]:
            (dnew_h,) = dstate
            dkeep, dn = dnew_h * (h - n), dnew_h * (1 - keep) * (1 - n**2)
            if linear_before_reset:
                dr, dh = dn * from_h, _affine_back(weights, dweights, "hh", operand, dn * r, new_rows)
            else:
                doperand = _affine_back(weights, dweights, "hh", operand, dn, new_rows)
                dr, dh = doperand * h, doperand * r
            dgates = np.hstack([dr * r * (1 - r), dkeep * (1 - attention) * z * (1 - z)])
            dh = dh + dnew_h * keep + _affine_back(weights, dweights, "hh", h, dgates, gate_rows)
            dx = _affine_back(weights, dweights, "ih", x, np.hstack([dgates, dn]))
            return dx, (dh,), -(dkeep * z).sum(axis=1)

        return (keep * h + (1 - keep) * n,), back

    return Cell(step, gates=3)
