"""What one step of a recurrent cell consists of, and where its values lie. It follows from its `Cell`."""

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


class RecordLayout(NamedTuple):
    """Offsets in the *record* that each row writes at each step, and in its gradient record.

    A record starts with `h`. A gradient record starts with the gradients of the input product.
    """

    memory: int  #: `c`; or what else a cell's first kernel leaves for its late one
    middle: int  #: the operand of a step's second product: `h` before the projection, or ``r * h``
    saved: int  #: the gates, which only a tape keeps
    ring_record: int  #: a record's size without them
    record: int
    second: int  #: gradients of the projection, or of a separate state product
    extra: int  #: the terms that add up to the gradient of the peepholes or of the attention
    gradient_record: int


def layout_of(problem: RnnProblem) -> RecordLayout:
    net, cell = problem.network, problem.network.traits
    hidden = padded(net.hidden)
    has_memory, has_middle = cell.has_memory or cell.late_gates > 0, net.projection + cell.late_gates > 0
    memory = padded(net.size)
    middle = memory + hidden if has_middle else 0
    saved = memory + (has_memory + has_middle) * hidden
    second = padded(net.gates * net.hidden)
    extra = second + padded(net.gates * net.hidden if cell.separate_products else net.projection)
    terms = (3 if net.peephole else problem.attention) * net.hidden
    record, gradient_record = row_step(saved + cell.saved * hidden), row_step(extra + terms)
    return RecordLayout(memory, middle, saved, row_step(saved), record, second, extra, gradient_record)


def tape_share(problem: RnnProblem) -> int:
    """Each layer's elements of a tape: its records, and then its output unless it is the last."""
    net, tokens = problem.network, problem.steps * problem.batch
    records = net.directions * (problem.batch + tokens) * layout_of(problem).record
    return records + padded(tokens * net.outputs)


def tape_size(problem: RnnProblem) -> int:
    net = problem.network
    return net.layers * tape_share(problem) - padded(problem.steps * problem.batch * net.outputs)


class StepProduct(NamedTuple):
    """One product of a step, and the cell that finishes it. A stage needs all of the one before."""

    cell: str  #: its name in rnn/cell_loops.pyx
    gates: int
    width: int  #: units; the product has ``gates * width`` columns
    depth: int
    operand: int  #: where the product's left side lies in a record, or backward in a gradient record
    matrix: str = "weight_hh"
    first_row: int = 0  #: of the matrix, and of the input weights and biases that go with it
    has_input: bool = False

    def columns(self, lanes: int) -> int:
        return self.gates * round_up(self.width, lanes)


def stages_of(problem: RnnProblem) -> tuple[StepProduct, ...]:
    return (_backward_stages if problem.backward else _forward_stages)(problem.network, layout_of(problem))


def _forward_stages(net: Network, layout: RecordLayout) -> tuple[StepProduct, ...]:
    hidden, late = net.hidden, net.traits.late_gates
    first = StepProduct(net.cell, net.gates - late, hidden, net.size, 0, has_input=True)
    if late:
        name, rows = f"{net.cell}_late", first.gates * hidden
        return first, StepProduct(name, late, hidden, hidden, layout.middle, first_row=rows, has_input=True)
    if net.projection:
        return first, StepProduct("projection", 1, net.size, hidden, layout.middle, "weight_hr")
    return (first,)


def _backward_stages(net: Network, layout: RecordLayout) -> tuple[StepProduct, ...]:
    """Each kernel follows the product that gives the gradient of its result."""
    hidden, of_state = net.hidden, _state_gradient(net, layout)
    rows, field = of_state.rows, of_state.field
    if net.traits.late_gates:
        late = StepProduct(f"{net.cell}_late", 1, hidden, rows, field)
        return late, StepProduct(net.cell, 1, hidden, net.gates * hidden - rows, field + rows, first_row=rows)
    if net.projection:
        projection = StepProduct("projection", 1, net.size, rows, field)
        return projection, StepProduct(net.cell, 1, hidden, net.size, layout.second, "weight_hr")
    return (StepProduct(net.cell, 1, hidden, rows, field),)


class WeightGradient(NamedTuple):
    """Rows of a weight's gradient: a field of the gradient records times an operand, over all tokens."""

    matrix: str
    first_row: int
    rows: int
    field: int
    operand: str  #: "x", "h" (of the step before) or "middle"


def _state_gradient(net: Network, layout: RecordLayout) -> WeightGradient:
    """Of the gates that multiply `h`."""
    rows = (net.gates - net.traits.late_gates) * net.hidden
    return WeightGradient("weight_hh", 0, rows, layout.second if net.traits.separate_products else 0, "h")


def weight_gradients_of(problem: RnnProblem) -> tuple[WeightGradient, ...]:
    net, layout = problem.network, layout_of(problem)
    rows, of_state = net.gates * net.hidden, _state_gradient(net, layout)
    products = [WeightGradient("weight_ih", 0, rows, 0, "x"), of_state]
    if net.traits.late_gates:
        first = of_state.rows
        products.append(WeightGradient("weight_hh", first, rows - first, of_state.field + first, "middle"))
    if net.projection:
        products.append(WeightGradient("weight_hr", 0, net.size, layout.second, "middle"))
    return tuple(products)
