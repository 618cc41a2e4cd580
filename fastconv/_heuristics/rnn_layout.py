"""What one step of each recurrent cell consists of, and where its values lie."""

from typing import NamedTuple

from fastconv._core.rnn import Network, RnnProblem
from fastconv._heuristics.threads import round_up

#: Fields start at multiples of this many elements: whole vectors and cache lines, in either type.
ALIGNMENT = 16


def padded(elements: int) -> int:
    return round_up(elements, ALIGNMENT)


def row_step(elements: int) -> int:
    """A distance between rows that spreads them over the cache's sets."""
    return padded(elements) + (ALIGNMENT if padded(elements) % 128 == 0 else 0)


class Layout(NamedTuple):
    """Offsets in the *record* that each row writes at each step, and in its gradient record.

    A record starts with `h`. A gradient record starts with the gradients of the input product.
    """

    memory: int  #: an LSTM's `c`; the update gate of a GRU that resets first
    middle: int  #: the operand of a step's second product: `h` before the projection, or ``r * h``
    saved: int  #: the gates, which only a tape keeps
    ring_record: int  #: a record's size without them
    record: int
    second: int  #: gradients of the projection, or of a GRU's state product
    extra: int  #: the terms that add up to the gradient of the peepholes or of the attention
    gradient_record: int


def layout_of(problem: RnnProblem) -> Layout:
    net = problem.network
    hidden = padded(net.hidden)
    resets_first = net.cell == "gru_reset_first"
    has_memory, has_middle = net.cell == "lstm" or resets_first, net.projection > 0 or resets_first
    memory = padded(net.size)
    middle = memory + hidden if has_middle else 0
    saved = memory + (has_memory + has_middle) * hidden
    saved_gates = {"lstm": 4, "gru": 4, "gru_reset_first": 3}.get(net.cell, 0)
    second = padded(net.gates * net.hidden)
    extra = second + padded(3 * net.hidden if net.cell == "gru" else net.projection)
    terms = (3 if net.peephole else problem.attention) * net.hidden
    record = row_step(saved + saved_gates * hidden)
    return Layout(memory, middle, saved, row_step(saved), record, second, extra, row_step(extra + terms))


class Stage(NamedTuple):
    """One product of a step, and the cell that finishes it. A stage needs all of the one before."""

    cell: str  #: its name in rnn_cells.pyx
    gates: int
    width: int  #: units; the product has ``gates * width`` columns
    depth: int
    operand: int  #: where the product's left side lies in a record, or backward in a gradient record
    matrix: str = "weight_hh"
    first_row: int = 0  #: of the matrix, and of the input weights and biases that go with it
    has_input: bool = False

    def columns(self, lanes: int) -> int:
        return self.gates * round_up(self.width, lanes)


def stages_of(problem: RnnProblem) -> tuple[Stage, ...]:
    return (_backward_stages if problem.backward else _forward_stages)(problem.network, layout_of(problem))


def _forward_stages(net: Network, layout: Layout) -> tuple[Stage, ...]:
    hidden = net.hidden
    if net.cell == "gru_reset_first":
        return (
            Stage("reset", 2, hidden, hidden, 0, has_input=True),
            Stage("blend", 1, hidden, hidden, layout.middle, first_row=2 * hidden, has_input=True),
        )
    gates = Stage(net.cell, net.gates, hidden, net.size, 0, has_input=True)
    if net.projection:
        return gates, Stage("projection", 1, net.size, hidden, layout.middle, "weight_hr")
    return (gates,)


def _backward_stages(net: Network, layout: Layout) -> tuple[Stage, ...]:
    hidden = net.hidden
    if net.cell == "gru_reset_first":
        return (
            Stage("blend_back", 1, hidden, 2 * hidden, 0),
            Stage("reset_back", 1, hidden, hidden, 2 * hidden, first_row=2 * hidden),
        )
    if net.projection:
        return (
            Stage("projection_back", 1, net.size, 4 * hidden, 0),
            Stage("lstm_back", 1, hidden, net.size, layout.second, "weight_hr"),
        )
    operand = layout.second if net.cell == "gru" else 0
    return (Stage(f"{net.cell}_back", 1, hidden, net.gates * hidden, operand),)


class WeightGradient(NamedTuple):
    """Rows of a weight's gradient: a field of the gradient records times an operand, over all tokens."""

    matrix: str
    first_row: int
    rows: int
    field: int
    operand: str  #: "x", "h" (of the step before) or "middle"


def weight_gradients_of(problem: RnnProblem) -> tuple[WeightGradient, ...]:
    net, layout = problem.network, layout_of(problem)
    hidden, rows = net.hidden, net.gates * net.hidden
    products = [WeightGradient("weight_ih", 0, rows, 0, "x")]
    if net.cell == "gru_reset_first":
        products.append(WeightGradient("weight_hh", 0, 2 * hidden, 0, "h"))
        products.append(WeightGradient("weight_hh", 2 * hidden, hidden, 2 * hidden, "middle"))
    else:
        products.append(WeightGradient("weight_hh", 0, rows, layout.second if net.cell == "gru" else 0, "h"))
    if net.projection:
        products.append(WeightGradient("weight_hr", 0, net.size, layout.second, "middle"))
    return tuple(products)
