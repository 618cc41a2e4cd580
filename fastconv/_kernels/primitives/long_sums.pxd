# Products whose sums are too long for one chain of additions.

from fastconv._kernels.primitives.gemm cimport (
    START_ROWS, START_SPLAT, START_ZERO, Product, multiply_in_passes, multiply_t,
)
from fastconv._kernels.simd cimport real
from fastconv._kernels.runtime.tensor cimport ceil_div

cdef enum:
    LONGEST_CHAIN = 1536  # as in `_heuristics.long_sums`
    BLOCK_TERMS = LONGEST_CHAIN // 2
    PATCH_ROWS = 8
    PATCH_COLUMNS = 128   # the widest panel


cdef inline void multiply_patch(multiply_t multiply, const Product* patch) noexcept nogil:
    """Up to PATCH_ROWS rows of one panel. Blocks of terms are added up in double precision."""
    cdef real block[PATCH_ROWS * PATCH_COLUMNS]
    cdef double totals[PATCH_ROWS * PATCH_COLUMNS]
    cdef Product p = patch[0]
    cdef Py_ssize_t tap = 0, k = 0, tap_block = max(1, BLOCK_TERMS // patch.depth), i
    p.c, p.c_rows, p.c_row_step, p.clamp = block, NULL, p.columns, False
    for i in range(p.rows * p.columns):
        totals[i] = 0
    while tap < patch.taps:
        p.taps, p.a_taps, p.b_taps = min(tap_block, patch.taps - tap), patch.a_taps + tap, patch.b_taps + tap
        p.depth = min(<Py_ssize_t>BLOCK_TERMS, patch.depth - k)
        p.a, p.b = patch.a + k * p.a_step, patch.b + k * p.b_step
        multiply(&p)
        for i in range(p.rows * p.columns):
            totals[i] += block[i]
        p.start_kind, k = START_ZERO, k + BLOCK_TERMS
        if k >= patch.depth:
            tap, k = tap + tap_block, 0
    for i in range(p.rows * p.columns):
        block[i] = <real>totals[i]
    p = patch[0]
    p.taps, p.start_kind, p.start, p.start_step = 0, START_ROWS, block, p.columns
    multiply(&p)


cdef inline void multiply_by_patches(multiply_t multiply, const Product* whole) noexcept nogil:
    cdef Product p = whole[0]
    cdef Py_ssize_t panel, patch, row, column
    p.b_next, p.ahead = NULL, NULL
    for panel in range(ceil_div(whole.columns, whole.panel)):
        for patch in range(ceil_div(whole.rows, PATCH_ROWS)):
            row, column = patch * PATCH_ROWS, panel * whole.panel
            p.rows, p.columns = min(<Py_ssize_t>PATCH_ROWS, whole.rows - row), min(whole.panel, whole.columns - column)
            p.b, p.c = whole.b + panel * whole.b_panel_step, whole.c + column
            if whole.a_rows == NULL:
                p.a = whole.a + row * whole.a_row_step
            else:
                p.a_rows = whole.a_rows + row
            if whole.c_rows == NULL:
                p.c += row * whole.c_row_step
            else:
                p.c_rows = whole.c_rows + row
            if whole.start_kind != START_ZERO:
                p.start = whole.start + (row if whole.start_kind == START_SPLAT else row * whole.start_step + column)
            multiply_patch(multiply, &p)


cdef inline void multiply_in_blocks(multiply_t multiply, const Product* whole, Py_ssize_t tap_block,
                                    Py_ssize_t depth_block, Py_ssize_t word_terms) noexcept nogil:
    """`multiply_in_passes` on floats, with no term in more than LONGEST_CHAIN additions. It does not start from c.

    Each pass of a longer sum starts from zero, so the bits then depend on how the terms are split into taps.
    Such a sum takes no addend.
    """
    cdef Product p = whole[0]
    cdef Py_ssize_t most = BLOCK_TERMS // word_terms
    if p.taps * p.depth * word_terms > LONGEST_CHAIN:
        depth_block = min(depth_block, p.depth, most)
        tap_block = min(tap_block, most // depth_block)
        if ceil_div(p.taps, tap_block) * ceil_div(p.depth, depth_block) > BLOCK_TERMS:
            multiply_by_patches(multiply, whole)
            return
        p.taps, p.clamp, p.b_next, p.ahead = 0, False, NULL, NULL
        multiply(&p)
        p = whole[0]
        p.start_kind, p.accumulate = START_ZERO, True
    multiply_in_passes(multiply, &p, tap_block, depth_block)
