# variants: float32 float64
"""The gate arithmetic of each recurrent cell, forward and backward. The contract is in cells.pxd."""

from fastconv._kernels.rnn.cells cimport Cell, Span
from fastconv._kernels.rnn.gates cimport sigmoid, tanh
from fastconv._kernels.rnn.table cimport recurrent_in
from fastconv._kernels.simd cimport (
    LANES, at_least, less, load, real, select, splat, store, store_some, vec,
)

cdef struct Place:
    # One vector of units of one row. Each pointer is at these units' first lane.
    real* sums
    const real* inputs
    const real* old
    real* new
    real* saved
    real* gradient
    real* carry
    const real* peephole
    Py_ssize_t count  # units left in the span
    real passed       # the share of the update gate that the attention lets through

ctypedef void (*formula_t)(const Span* span, const Place* at) noexcept nogil


cdef inline vec gate(const real* gates, int index) noexcept nogil:
    return load(gates + index * LANES)


cdef inline vec total(const Place* at, int index) noexcept nogil:
    return gate(at.sums, index) + gate(at.inputs, index)


cdef inline void save(const Span* span, const Place* at, int index, vec value) noexcept nogil:
    if span.saving:
        store(at.saved + index * LANES, value)


cdef inline void put(const Span* span, const Place* at, Py_ssize_t field, int index,
                     vec value) noexcept nogil:
    """Store a gate's gradient. These lie end to end, as the rows of the weights do."""
    store_some(at.gradient + field + index * span.layout.hidden, value, at.count)


cdef inline vec sigmoid_slope(vec y) noexcept nogil:
    return y * (splat(1) - y)


cdef inline vec tanh_slope(vec y) noexcept nogil:
    return splat(1) - y * y


cdef inline void sweep(formula_t formula, int gates, int saved, const Span* given) noexcept nogil:
    """Apply a literal formula to a span whose sums have `gates` gates and whose records keep `saved`.

    A cell whose activations depend on each other takes two sweeps: the CPU then overlaps neighbouring units.
    """
    cdef Span span = given[0]
    cdef Place at
    cdef Py_ssize_t row, unit
    for row in range(span.rows):
        at.passed = 1 if span.attention == NULL else 1 - span.attention[row]
        unit = span.first
        while unit < span.last:
            at.sums = span.sums + row * span.sums_step + (unit - span.first) * gates
            at.inputs = span.inputs + row * span.inputs_step + (unit - span.first) * gates
            at.old = span.old + row * span.record_step + unit
            at.new = span.new + row * span.record_step + unit
            at.saved = span.new + row * span.record_step + span.layout.saved + unit * saved
            at.gradient = span.gradient + row * span.gradient_step + unit
            at.carry = span.carry + row * span.carry_step + unit
            at.peephole = span.peephole + 3 * unit
            at.count = span.last - unit
            formula(&span, &at)
            unit += LANES


# Plain cells, and the projection of an LSTM.

cdef inline void tanh_units(const Span* span, const Place* at) noexcept nogil:
    store(at.new, tanh(total(at, 0)))


cdef inline void tanh_back(const Span* span, const Place* at) noexcept nogil:
    put(span, at, 0, 0, load(at.sums) * tanh_slope(load(at.new)))


cdef void tanh_cell(const Span* span) noexcept nogil:
    sweep(tanh_units, 1, 0, span)


cdef void tanh_cell_back(const Span* span) noexcept nogil:
    sweep(tanh_back, 1, 0, span)


cdef inline void relu_units(const Span* span, const Place* at) noexcept nogil:
    store(at.new, at_least(total(at, 0), splat(0)))


cdef inline void relu_back(const Span* span, const Place* at) noexcept nogil:
    put(span, at, 0, 0, load(at.sums) * select(less(splat(0), load(at.new)), splat(1), splat(0)))


cdef void relu_cell(const Span* span) noexcept nogil:
    sweep(relu_units, 1, 0, span)


cdef void relu_cell_back(const Span* span) noexcept nogil:
    sweep(relu_back, 1, 0, span)


cdef inline void sigmoid_units(const Span* span, const Place* at) noexcept nogil:
    store(at.new, sigmoid(total(at, 0)))


cdef inline void sigmoid_back(const Span* span, const Place* at) noexcept nogil:
    put(span, at, 0, 0, load(at.sums) * sigmoid_slope(load(at.new)))


cdef void sigmoid_cell(const Span* span) noexcept nogil:
    sweep(sigmoid_units, 1, 0, span)


cdef void sigmoid_cell_back(const Span* span) noexcept nogil:
    sweep(sigmoid_back, 1, 0, span)


cdef inline void projection_units(const Span* span, const Place* at) noexcept nogil:
    store(at.new, load(at.sums))


cdef inline void projection_back(const Span* span, const Place* at) noexcept nogil:
    put(span, at, span.layout.second, 0, load(at.sums))


cdef void projection_cell(const Span* span) noexcept nogil:
    sweep(projection_units, 1, 0, span)


cdef void projection_cell_back(const Span* span) noexcept nogil:
    sweep(projection_back, 1, 0, span)


# The LSTM.

cdef inline vec peeping(const Span* span, const Place* at, int index, vec value, vec c) noexcept nogil:
    if span.peephole == NULL:
        return value
    return value + gate(at.peephole, index) * c


cdef inline void lstm_memory(const Span* span, const Place* at) noexcept nogil:
    cdef vec c = load(at.old + span.layout.memory)
    cdef vec admit = sigmoid(peeping(span, at, 0, total(at, 0), c))
    cdef vec forget = sigmoid(peeping(span, at, 1, total(at, 1), c))
    cdef vec candidate = tanh(total(at, 2))
    store(at.new + span.layout.memory, forget * c + admit * candidate)
    save(span, at, 0, admit)
    save(span, at, 1, forget)
    save(span, at, 2, candidate)


cdef inline void lstm_output(const Span* span, const Place* at) noexcept nogil:
    cdef vec c = load(at.new + span.layout.memory)
    cdef vec show = sigmoid(peeping(span, at, 2, total(at, 3), c))
    store(at.new + span.layout.middle, show * tanh(c))
    save(span, at, 3, show)


cdef inline void lstm_back(const Span* span, const Place* at) noexcept nogil:
    cdef vec admit = gate(at.saved, 0), forget = gate(at.saved, 1)
    cdef vec candidate = gate(at.saved, 2), show = gate(at.saved, 3)
    cdef vec old_c = load(at.old + span.layout.memory), c = load(at.new + span.layout.memory)
    cdef vec dh = load(at.sums), squashed = tanh(c)
    cdef vec dshow = dh * squashed * sigmoid_slope(show)
    cdef vec dc = load(at.carry + span.layout.memory) + dh * show * tanh_slope(squashed)
    dc = peeping(span, at, 2, dc, dshow)
    cdef vec dadmit = dc * candidate * sigmoid_slope(admit)
    cdef vec dforget = dc * old_c * sigmoid_slope(forget)
    put(span, at, 0, 0, dadmit)
    put(span, at, 0, 1, dforget)
    put(span, at, 0, 2, dc * admit * tanh_slope(candidate))
    put(span, at, 0, 3, dshow)
    dc = peeping(span, at, 0, dc * forget, dadmit)
    store(at.carry + span.layout.memory, peeping(span, at, 1, dc, dforget))
    if span.peephole != NULL:
        put(span, at, span.layout.extra, 0, dadmit * old_c)
        put(span, at, span.layout.extra, 1, dforget * old_c)
        put(span, at, span.layout.extra, 2, dshow * c)


cdef void lstm_cell(const Span* span) noexcept nogil:
    sweep(lstm_memory, 4, 4, span)
    sweep(lstm_output, 4, 4, span)


cdef void lstm_cell_back(const Span* span) noexcept nogil:
    sweep(lstm_back, 1, 4, span)


# The GRU. Its kernels leave the blend's operands in the sums; or in the record, if it resets first.

cdef inline void blend(const Span* span, const Place* at, vec update, vec candidate) noexcept nogil:
    cdef vec keep = splat(at.passed) * update
    store(at.new, keep * load(at.old) + (splat(1) - keep) * candidate)
    save(span, at, 2, candidate)


cdef inline void blend_back(const Span* span, const Place* at, vec* dupdate, vec* dcandidate) noexcept nogil:
    """The gradients of the two gates' sums."""
    cdef vec update = gate(at.saved, 1), candidate = gate(at.saved, 2)
    cdef vec dh = load(at.sums), keep = splat(at.passed) * update
    cdef vec dkeep = dh * (load(at.old) - candidate)
    dcandidate[0] = dh * (splat(1) - keep) * tanh_slope(candidate)
    dupdate[0] = dkeep * splat(at.passed) * sigmoid_slope(update)
    store(at.carry, dh * keep)
    put(span, at, 0, 1, dupdate[0])
    put(span, at, 0, 2, dcandidate[0])
    if span.attention != NULL:
        put(span, at, span.layout.extra, 0, -dkeep * update)


cdef inline void gru_gates(const Span* span, const Place* at) noexcept nogil:
    cdef vec reset = sigmoid(total(at, 0)), update = sigmoid(total(at, 1))
    save(span, at, 0, reset)
    save(span, at, 1, update)
    save(span, at, 3, gate(at.sums, 2))
    store(at.sums, gate(at.inputs, 2) + reset * gate(at.sums, 2))
    store(at.sums + LANES, update)


cdef inline void gru_blend(const Span* span, const Place* at) noexcept nogil:
    blend(span, at, gate(at.sums, 1), tanh(gate(at.sums, 0)))


cdef inline void gru_back(const Span* span, const Place* at) noexcept nogil:
    cdef vec reset = gate(at.saved, 0), dupdate, dcandidate
    blend_back(span, at, &dupdate, &dcandidate)
    cdef vec dreset = dcandidate * gate(at.saved, 3) * sigmoid_slope(reset)
    put(span, at, 0, 0, dreset)
    put(span, at, span.layout.second, 0, dreset)
    put(span, at, span.layout.second, 1, dupdate)
    put(span, at, span.layout.second, 2, dcandidate * reset)


cdef void gru_cell(const Span* span) noexcept nogil:
    sweep(gru_gates, 3, 4, span)
    sweep(gru_blend, 3, 4, span)


cdef void gru_cell_back(const Span* span) noexcept nogil:
    sweep(gru_back, 1, 4, span)


cdef inline void reset_gates(const Span* span, const Place* at) noexcept nogil:
    cdef vec reset = sigmoid(total(at, 0)), update = sigmoid(total(at, 1))
    save(span, at, 0, reset)
    save(span, at, 1, update)
    store(at.new + span.layout.middle, reset * load(at.old))
    store(at.new + span.layout.memory, update)


cdef inline void late_blend(const Span* span, const Place* at) noexcept nogil:
    blend(span, at, load(at.new + span.layout.memory), tanh(total(at, 0)))


cdef inline void late_blend_back(const Span* span, const Place* at) noexcept nogil:
    cdef vec dupdate, dcandidate
    blend_back(span, at, &dupdate, &dcandidate)


cdef inline void reset_gates_back(const Span* span, const Place* at) noexcept nogil:
    cdef vec reset = gate(at.saved, 0), dmiddle = load(at.sums)
    put(span, at, 0, 0, dmiddle * load(at.old) * sigmoid_slope(reset))
    store(at.carry, load(at.carry) + dmiddle * reset)


cdef void reset_cell(const Span* span) noexcept nogil:
    sweep(reset_gates, 2, 3, span)


cdef void reset_cell_back(const Span* span) noexcept nogil:
    sweep(reset_gates_back, 1, 3, span)


cdef void late_cell(const Span* span) noexcept nogil:
    sweep(late_blend, 1, 3, span)


cdef void late_cell_back(const Span* span) noexcept nogil:
    sweep(late_blend_back, 1, 3, span)


cdef Cell cell_named(str name) except *:
    """By the names of `_core.cells.CELLS`."""
    if name == "tanh":
        return Cell(tanh_cell, tanh_cell_back)
    if name == "relu":
        return Cell(relu_cell, relu_cell_back)
    if name == "sigmoid":
        return Cell(sigmoid_cell, sigmoid_cell_back)
    if name == "projection":
        return Cell(projection_cell, projection_cell_back)
    if name == "lstm":
        return Cell(lstm_cell, lstm_cell_back)
    if name == "gru":
        return Cell(gru_cell, gru_cell_back)
    if name == "gru_reset_first":
        return Cell(reset_cell, reset_cell_back)
    if name == "gru_reset_first_late":
        return Cell(late_cell, late_cell_back)
    raise KeyError(name)


def fill(capsule):
    """This module's entry in a `Recurrent`."""
    recurrent_in(capsule).cell_named = cell_named
