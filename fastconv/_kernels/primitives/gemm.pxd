# The contract of the batch-reduce GEMM, which dense convolution, Winograd and the RNNs share.

from libc.string cimport memset

from fastconv._kernels.primitives.prefetch cimport Prefetch
from fastconv._kernels.runtime.tensor cimport ceil_div
from fastconv._kernels.simd cimport real

cdef enum:
    START_ZERO = 0
    START_ROWS = 1   # start[row * start_step + column]; a step of 0 gives every row the same bias
    START_SPLAT = 2  # start[row] in every column
    START_C = 3      # what c holds

cdef struct Product:
    # c[row, column] = start + the sum, over each tap in order and then each k < depth in order, of
    #     a[a_rows[row] + a_taps[tap] + k * a_step] * b[b_taps[tap] + k * b_step + column]
    # All in elements. Each sum is one chain of multiply-adds, so its bits do not depend on the tile.
    # In a dot-product variant an element is a word of terms, and only the offsets of a's rows are in bytes.
    Py_ssize_t rows, columns, taps, depth

    const real* a
    const Py_ssize_t* a_rows  # NULL: row * a_row_step
    const Py_ssize_t* a_taps  # NULL, with b_taps: one tap at offset 0
    Py_ssize_t a_row_step, a_step

    # b is read in whole vectors, past `columns` if need be. Its columns come in panels of
    # `panel` (1 to 8 vectors' worth), each `b_panel_step` after the last.
    const real* b
    const Py_ssize_t* b_taps
    Py_ssize_t b_step, panel, b_panel_step
    bint descending           # start with the last panel, which an ascending walk has just left in cache
    # Unless NULL, the next panel is fetched into L2 while one is multiplied, and `b_next` during the last.
    # That pays if dense panels come from beyond L2.
    const real* b_next
    Py_ssize_t next_step  # elements of that to fetch for each of b_step; 0: as many
    Prefetch* ahead          # or NULL. Without `b_next`, some of it is fetched, and taken off.

    int start_kind
    const real* start
    Py_ssize_t start_step

    real* c                   # only `columns` elements of a row are touched, here and in `start`
    const Py_ssize_t* c_rows  # NULL: row * c_row_step
    Py_ssize_t c_row_step

    bint accumulate           # add the sums to c. Unlike START_C, this keeps the chains short.
    const real* addend        # unless NULL, it is added next. Its rows lie as those of c do.
    bint clamp                # to [low, high], keeping NaN
    real low, high

ctypedef void (*multiply_t)(const Product* product) noexcept nogil


cdef inline void clear_product(Product* product) noexcept nogil:
    """Reset to one tap, a start of zero and no clamp."""
    memset(product, 0, sizeof(Product))
    product.taps = 1


cdef inline Py_ssize_t even_block(Py_ssize_t total, Py_ssize_t most) noexcept nogil:
    return total if total <= most else ceil_div(total, ceil_div(total, most))


cdef inline void multiply_in_passes(multiply_t multiply, const Product* whole, Py_ssize_t tap_block,
                                    Py_ssize_t depth_block) noexcept nogil:
    """Add up a product in blocks of taps and of depth, whose panels stay in L1. Only the last pass ends the sums.

    Any `b_next` stands for a single dense panel, followed by the next product's: each pass fetches what follows it.
    """
    cdef Product p = whole[0]
    cdef Py_ssize_t tap = 0, k = 0
    tap_block, depth_block = even_block(whole.taps, tap_block), even_block(whole.depth, depth_block)
    while tap < whole.taps:
        p.taps, p.a_taps, p.b_taps = min(tap_block, whole.taps - tap), whole.a_taps + tap, whole.b_taps + tap
        p.depth, p.a, p.b = min(depth_block, whole.depth - k), whole.a + k * p.a_step, whole.b + k * p.b_step
        k += depth_block
        if k >= whole.depth:
            tap, k = tap + tap_block, 0
        p.clamp, p.addend = whole.clamp and tap >= whole.taps, whole.addend if tap >= whole.taps else NULL
        if whole.b_next != NULL:
            p.b_next = p.b + p.b_taps[p.taps - 1] + p.depth * p.b_step
        multiply(&p)
        p.start_kind = START_ZERO if p.accumulate else START_C
