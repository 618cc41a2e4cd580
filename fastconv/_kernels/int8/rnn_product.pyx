# variants: float32
"""The recurrent layers' products with 8-bit or bfloat16 weights. See rnn.pxd."""

from libc.float cimport FLT_MIN

from fastconv._kernels.int8.rnn cimport DotProduct, Operand, PackedMatrix, StaticScale
from fastconv._kernels.primitives.gemm cimport START_C, START_ROWS, START_ZERO, Product, clear_product
from fastconv._kernels.rnn.panels cimport narrow_row
from fastconv._kernels.rnn.table cimport recurrent_in
from fastconv._kernels.runtime.tensor cimport ceil_div
from fastconv._kernels.simd cimport (
    LANES, absolute, at_least, lane, lane_sum, load, load_part, load_some, real, splat, store, vec,
)
from fastconv._kernels.simd.dots cimport VECTOR_BYTES, splat_byte, store_bytes, sums_to_reals, to_bytes, word_vec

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


cdef real quantize_row(const DotProduct* dot, const StaticScale* given, const real* row, Py_ssize_t depth,
                       char* terms) noexcept nogil:
    """Round a row to terms, and return their scale. Without a given one they run from -LIMIT to LIMIT."""
    cdef real largest = 0 if given.is_given else largest_size(row, depth)
    cdef vec factor = splat(LIMIT / largest if largest > 1e-36 else 0)
    cdef vec values[4]
    cdef signed char block[64]
    cdef Py_ssize_t first = 0
    cdef int i
    if given.is_given and given.scale >= FLT_MIN:
        factor = splat(1 / given.scale)
    while first < depth:
        for i in range(4):
            values[i] = load_from(row, first + i * LANES, depth) * factor
        store_bytes(terms + first if dot.size == 1 else <char*>block,
                    to_bytes(values[0], values[1], values[2], values[3], 128 + given.zero)
                    ^ splat_byte(128 - dot.shift))
        for i in range(VECTOR_BYTES if dot.size == 2 else 0):
            (<short*>terms)[first + i] = block[i]
        first += VECTOR_BYTES
    return given.scale if given.is_given else largest / LIMIT


cdef void rescale(const Product* p, const real* row_scales, const real* scales, const real* bias) noexcept nogil:
    cdef Py_ssize_t row, i, vectors = p.columns // LANES
    cdef real* c = p.c
    cdef vec scale
    for row in range(p.rows):
        scale = splat(row_scales[row])
        for i in range(vectors):
            store(c + i * LANES, sums_to_reals(load(c + i * LANES)) * load(scales + i * LANES) * scale
                  + load(bias + i * LANES))
        c += p.c_row_step


cdef inline void multiply_panel(const DotProduct* dot, const Operand* operand, Product* p, const PackedMatrix* weights,
                                const real* panel, Py_ssize_t column, Py_ssize_t following) noexcept nogil:
    """From `column` of the panel on. The next panel is `following` words away."""
    cdef Py_ssize_t done = 0, words = ceil_div(weights.depth * dot.size, 4)
    p.a_row_step, p.a_step, p.b_step, p.panel = operand.pitch, 1, weights.panel, weights.panel
    while done < words:
        p.a, p.b = <const real*>operand.terms + done, panel + done * p.panel + column
        p.depth = min(weights.depth_block, words - done)
        done += p.depth
        if weights.is_far:
            p.b_next = panel + (done * p.panel if done < words else following)
        dot.tile(p)
        p.start_kind = START_C


cdef void integer_product(const DotProduct* dot, Operand* operand, const Product* given, const PackedMatrix* weights,
                          Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef Py_ssize_t panel = weights.panel, words = ceil_div(weights.depth * dot.size, 4)
    cdef Py_ssize_t row, i, column, columns = weights.panels - weights.bias, way = -panel if given.descending else panel
    cdef Py_ssize_t edge = <size_t>(last - 1 if given.descending else first) // panel * panel
    cdef unsigned int zero = -(dot.shift + operand.given.zero)
    cdef real starts[8 * LANES]
    cdef Product p
    for row in range(0 if operand.is_ready else given.rows):
        operand.scales[row] = quantize_row(dot, &operand.given, given.a + row * given.a_row_step, weights.depth,
                                           operand.terms + row * operand.pitch)
    operand.is_ready = True
    clear_product(&p)
    p.rows, p.c_row_step, p.start = given.rows, given.c_row_step, starts
    while first - panel < edge < last:
        column = max(first, edge)
        p.columns, p.c, p.start_kind = min(last, edge + panel) - column, given.c + column - first, START_ROWS
        for i in range(p.columns // LANES):
            store(starts + i * LANES, <vec>(<word_vec>load(weights.panels + columns + column + i * LANES) * zero))
        multiply_panel(dot, operand, &p, weights, weights.panels + 2 * columns + edge * words, column - edge,
                       way * words)
        rescale(&p, operand.scales, weights.panels + column, weights.bias + column)
        edge += way


cdef void bfloat16_product(const DotProduct* dot, Operand* operand, const Product* given, const PackedMatrix* weights,
                           Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef Py_ssize_t row, column, panel = weights.panel, way = -panel if given.descending else panel
    cdef Py_ssize_t edge = <size_t>(last - 1 if given.descending else first) // panel * panel
    cdef Product p
    for row in range(0 if operand.is_ready else given.rows):
        narrow_row(given.a + row * given.a_row_step, weights.depth, operand.terms + row * operand.pitch)
    operand.is_ready = True
    clear_product(&p)
    p.rows, p.c_row_step = given.rows, given.c_row_step
    while first - panel < edge < last:
        column = max(first, edge)
        p.columns, p.c = min(last, edge + panel) - column, given.c + column - first
        p.start_kind, p.start = START_ZERO if weights.bias == NULL else START_ROWS, weights.bias + column
        multiply_panel(dot, operand, &p, weights, weights.panels + edge * weights.depth, column - edge,
                       way * weights.depth)
        edge += way


def fill(capsule):
    """This module's entries in a `Recurrent`."""
    recurrent_in(capsule).integer_product, recurrent_in(capsule).bfloat16_product = integer_product, bfloat16_product
