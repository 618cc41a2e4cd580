"""The recurrent cells, forward and back, against their equations and the slopes of those."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.kernels import around, fenced

ROWS = 2


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(sums, inputs, h, c, peephole, passed):
    i, f, g, o = sums + inputs
    c = sigmoid(f + peephole[1] * c) * c + sigmoid(i + peephole[0] * c) * np.tanh(g)
    return sigmoid(o + peephole[2] * c) * np.tanh(c), c


def gru(sums, inputs, h, c, peephole, passed):
    reset, update = sigmoid(sums[:2] + inputs[:2])
    return passed * update * h + (1 - passed * update) * np.tanh(inputs[2] + reset * sums[2]), 0 * c


def gru_reset_first(sums, inputs, h, c, peephole, passed):
    """The late product, of ``reset * h``, is left out."""
    update = sigmoid(sums[1] + inputs[1])
    return passed * update * h + (1 - passed * update) * np.tanh(sums[2] + inputs[2]), 0 * c


def plain(activation):
    return lambda sums, inputs, h, c, peephole, passed: (activation(sums[0] + inputs[0]), 0 * c)


#: The equations, and the gates that each of the cell's kernels takes.
CELLS = {
    "tanh": (plain(np.tanh), {"tanh": slice(1)}),
    "relu": (plain(lambda x: x * (x.real > 0)), {"relu": slice(1)}),
    "sigmoid": (plain(sigmoid), {"sigmoid": slice(1)}),
    "projection": (lambda sums, inputs, h, c, *_: (sums[0] + inputs[0], 0 * c), {"projection": slice(1)}),
    "lstm": (lstm, {"lstm": slice(4)}),
    "gru": (gru, {"gru": slice(3)}),
    "gru_reset_first": (gru_reset_first, {"gru_reset_first": slice(2), "gru_reset_first_late": slice(2, 3)}),
}


def interleaved(variant, gates):
    """[row, vector, gate, lane] of [gate, row, unit]."""
    vectors = gates.reshape(*gates.shape[:2], -1, variant.lanes)
    return fenced(np.ascontiguousarray(vectors.transpose(1, 2, 0, 3), variant.dtype))


@pytest.mark.parametrize("has_extras", [False, True], ids=["plain", "peephole or attention"])
@pytest.mark.parametrize("name", CELLS)
def test_a_span_of_units_forward_and_back(variant, rng, name, has_extras):
    cell_named = variant.table("rnn.table.Recurrent", "rnn/cell_loops").cell_named
    (equations, stages), lanes = CELLS[name], variant.lanes
    gates = max(own.stop for own in stages.values())

    def random(*shape):
        return rng.uniform(-1, 1, shape).astype(variant.dtype).astype(float)

    for first, count in product((0, lanes), (1, *around(lanes, 2 * lanes))):
        hidden, units = first + count, slice(first, first + count)
        room = hidden + -hidden % lanes
        sums, inputs = random(2, gates, ROWS, room)
        inputs *= name != "projection"
        (h, c, dh, dc), peephole = random(4, ROWS, room), random(3, 1, room) * has_extras
        attention = np.abs(random(ROWS, 1)) * has_extras
        old, new, carry = (variant.nans(ROWS, 7, room) for _ in range(3))
        old[:, 0], old[:, 1], carry[:, 1] = h, c, dc
        gradient = variant.nans(ROWS, 10, hidden)
        span = variant["rnn.cells.Span"](rows=ROWS, first=first, last=hidden, old=old, new=new, saving=True)
        span.record_step = span.carry_step = 7 * room
        span.gradient, span.gradient_step, span.carry = gradient, 10 * hidden, carry
        span.layout = type(span.layout)(
            hidden=hidden,
            memory=room,
            middle=2 * room * (len(stages) > 1),
            saved=3 * room,
            second=4 * hidden * (name != "projection"),
            extra=7 * hidden,
        )
        if has_extras:
            span.peephole, span.attention = (
                interleaved(variant, peephole),
                fenced(attention.astype(variant.dtype)),
            )

        def hold(result, expected, units=units):
            assert_allclose(result[:, units], expected[:, units], 0, variant.tolerance, equal_nan=False)
            assert np.isnan(result[:, : units.start]).all()

        for stage, own in stages.items():
            span.sums, span.inputs = (interleaved(variant, array[own, :, first:]) for array in (sums, inputs))
            span.sums_step = span.inputs_step = len(sums[own]) * (room - first)
            cell_named(stage).forward(span)
        others = h, c, peephole, 1 - attention
        new_h, new_c = equations(sums, inputs, *others)
        hold(new[:, 0], new_h)
        if name == "lstm":
            hold(new[:, 1], new_c)
        if len(stages) > 1:
            hold(new[:, 2], sigmoid(sums[0] + inputs[0]) * h)

        for stage in reversed(stages):
            incoming = dh * (stage != "gru_reset_first")  # nothing depends on ``reset * h``
            span.sums, span.sums_step = interleaved(variant, incoming[None, :, first:]), room - first
            cell_named(stage).backward(span)
        for gate in range(gates):
            nudge = 1e-30j * (np.arange(gates) == gate)[:, None, None]  # the complex-step derivative
            new_h, new_c = equations(sums, inputs + nudge, *others)
            hold(gradient[:, gate], 1e30 * (dh * new_h + dc * new_c).imag)
