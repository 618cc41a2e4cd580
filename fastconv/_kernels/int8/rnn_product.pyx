# variants: float32
"""The recurrent layers' products with 8-bit weights. See rnn.pxd."""

from fastconv._kernels.int8.rnn cimport Integers, Operand, PackedMatrix
from fastconv._kernels.primitives.gemm cimport START_C, START_ROWS, Product, clear_product
from fastconv._kernels.rnn.table cimport recurrent_in
from fastconv._kernels.runtime.tensor cimport ceil_div
from fastconv._kernels.simd cimport (
    LANES, absolute, at_least, lane, lane_sum, load, load_part, load_some, real, splat, store, vec,
)
from fastconv._kernels.simd.dots cimport VECTOR_BYTES, splat_byte, store_bytes, sums_to_reals, to_bytes

cdef enum:
    LIMIT = 127  # of a term


cdef inline vec load_from(const real* row, Py_ssize_t first, Py_ssize_t depth) noexcept nogil:
    return load_some(row + first, depth - first) if first < depth else splat(0)


cdef real largest_size(const real* row, Py_ssize_t depth) noexcept nogil:
    """NaN unless every value is finite."""
    cdef vec value = load_part(row + depth // LANES * LANES, depth % LANES)
    cdef vec sizes = absolute(value), zeros = value * splat(0)
    cdef real largest = 0
    cdef Py_ssize_t i
    for i in range(depth // LANES):
        value = load(row + i * LANES)
        sizes, zeros = at_least(sizes, absolute(value)), zeros + value * splat(0)
    for i in range(LANES):
        largest = max(largest, lane(sizes, i))
    return largest + lane_sum(zeros)


cdef real quantize_row(const Integers* integers, const real* row, Py_ssize_t depth, char* terms) noexcept nogil:
    """Round a row to terms from -LIMIT to LIMIT, and return their scale."""
    cdef real largest = largest_size(row, depth)
    cdef vec factor = splat(LIMIT / largest if largest > 1e-36 else 0)
    cdef vec values[4]
    cdef signed char block[64]
    cdef Py_ssize_t first = 0
    cdef int i
    while first < depth:
        for i in range(4):
            values[i] = load_from(row, first + i * LANES, depth) * factor
        store_bytes(terms + first if integers.size == 1 else <char*>block,
                    to_bytes(values[0], values[1], values[2], values[3], 128) ^ splat_byte(128 - integers.shift))
        for i in range(VECTOR_BYTES if integers.size == 2 else 0):
            (<short*>terms)[first + i] = block[i]
        first += VECTOR_BYTES
    return largest / LIMIT


cdef void rescale(real* c, const Product* p, const real* row_scales, const real* scales,
                  const real* bias) noexcept nogil:
    cdef Py_ssize_t row, i, vectors = p.columns // LANES
    cdef vec scale
    for row in range(p.rows):
        scale = splat(row_scales[row])
        for i in range(vectors):
            store(c + i * LANES, sums_to_reals(load(c + i * LANES)) * load(scales + i * LANES) * scale
                  + load(bias + i * LANES))
        c += p.c_row_step


cdef void product(const Integers* integers, Operand* operand, const Product* given, const PackedMatrix* weights,
                  Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef Py_ssize_t pitch = operand.pitch, panel = weights.panel
    cdef Py_ssize_t words = ceil_div(weights.depth * integers.size, 4), columns = weights.panels - weights.bias
    cdef real* row_scales = operand.scales
    cdef char* terms = operand.terms
    cdef Py_ssize_t row, column, done, way = -panel if given.descending else panel
    cdef Py_ssize_t edge = <size_t>(last - 1 if given.descending else first) // panel * panel
    cdef const real* start
    cdef Product p
    for row in range(0 if operand.is_ready else given.rows):
        row_scales[row] = quantize_row(integers, given.a + row * given.a_row_step, weights.depth, terms + row * pitch)
    operand.is_ready = True
    clear_product(&p)
    p.rows, p.a_row_step, p.a_step, p.c_row_step = given.rows, pitch, 1, given.c_row_step
    p.b_step = p.panel = panel
    while first - panel < edge < last:
        column, start = max(first, edge), weights.panels + 2 * columns + edge * words
        p.columns, p.c = min(last, edge + panel) - column, given.c + column - first
        p.start_kind, p.start, done = START_ROWS, weights.panels + columns + column, 0
        while done < words:
            p.a, p.b = <const real*>terms + done, start + done * panel + column - edge
            p.depth = min(weights.depth_block, words - done)
            done += p.depth
            if weights.is_far:
                p.b_next = start + (done * panel if done < words else way * words)
            integers.tile(&p)
            p.start_kind = START_C
        rescale(p.c, &p, row_scales, weights.panels + column, weights.bias + column)
        edge += way


def fill(capsule):
    """This module's entry in a `Recurrent`."""
    recurrent_in(capsule).integer_product = product
