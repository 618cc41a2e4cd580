# variants: amx
"""The batch-reduce GEMM on AMX's tile registers. Its contract is `Product`, in gemm.pxd, but for the order of the sums.

Registers 0 to 3 hold two by two tiles of sums, 4 and 5 hold a, and 6 and 7 hold b. All runs of terms in a pass have one
length, so a depth that is no multiple of it takes a second pass.
"""

from libc.stdint cimport uint8_t, uint16_t
from libc.string cimport memcpy, memset

from fastconv._kernels.primitives.gemm cimport START_C, START_ROWS, START_SPLAT, START_ZERO, Product
from fastconv._kernels.primitives.table cimport primitives_in
from fastconv._kernels.runtime.tensor cimport ceil_div
from fastconv._kernels.simd cimport LANES, at_least, at_most, load, load_some, real, splat, store, store_some, vec

cdef extern from "simd/amx.h" nogil:
    ctypedef struct TileShapes "fc_tile_shapes":
        uint8_t palette
        uint16_t row_bytes[16]
        uint8_t rows[16]

    void configure_tiles "fc_configure_tiles"(const TileShapes* shapes)
    void release_tiles "fc_release_tiles"()
    void load_tile "fc_load_tile"(int tile, const void* p, Py_ssize_t step)
    void store_tile "fc_store_tile"(int tile, void* p, Py_ssize_t step)
    void multiply_tiles "fc_multiply_tiles"(int c, int a, int b)

cdef enum:
    SIDE = 16  # the most rows of a tile, and words in a row
    SUMS_STEP = 2 * LANES

cdef struct Rows:
    # Those of one tile of a.
    Py_ssize_t count, step  # `step` is in bytes, and 0 if they must be gathered
    const char* starts[SIDE]

cdef struct Pass:
    Py_ssize_t height, run, first, last  # rows of a tile, words of a run, and the depth that it covers


cdef void configure(const Pass* own) noexcept nogil:
    cdef TileShapes shapes
    cdef int tile
    memset(&shapes, 0, sizeof(shapes))
    shapes.palette = 1
    for tile in range(8):
        shapes.rows[tile] = own.run if tile >= 6 else own.height
        shapes.row_bytes[tile] = 4 * (own.run if 4 <= tile < 6 else LANES)
    configure_tiles(&shapes)


cdef void find_rows(const Product* p, Py_ssize_t first, Py_ssize_t height, Rows* rows) noexcept nogil:
    cdef Py_ssize_t i
    rows.count = max(0, min(height, p.rows - first))
    for i in range(rows.count):
        rows.starts[i] = <const char*>p.a + (p.a_rows[first + i] if p.a_rows != NULL else (first + i) * p.a_row_step)
    rows.step = 0
    if rows.count == height and p.a_step == 1:
        rows.step = rows.starts[1] - rows.starts[0] if height > 1 else 4
    for i in range(2, rows.count):
        if rows.starts[i] - rows.starts[i - 1] != rows.step:
            rows.step = 0


cdef inline const char* words_of(const Rows* rows, Py_ssize_t at, Py_ssize_t step, Py_ssize_t run,
                                 char* gathered) noexcept nogil:
    """A tile of a. Rows past the last keep what they held, and their sums are dropped."""
    cdef Py_ssize_t i, k
    if rows.step:
        return rows.starts[0] + 4 * at
    for i in range(rows.count):
        if step == 1 and run == SIDE:
            memcpy(gathered + 4 * SIDE * i, rows.starts[i] + 4 * at, 4 * SIDE)
            continue
        for k in range(run):
            memcpy(gathered + 4 * (SIDE * i + k), rows.starts[i] + 4 * (at + k * step), 4)
    return gathered


cdef void add_runs(const Product* p, const Pass* own, const Rows* rows, const real* panel, bint is_wide, real* sums,
                   char* gathered) noexcept nogil:
    cdef Py_ssize_t tap, k, at
    cdef const real* b
    cdef real* lower = sums + own.height * SUMS_STEP
    load_tile(0, sums, 4 * SUMS_STEP)
    load_tile(1, sums + LANES, 4 * SUMS_STEP)
    load_tile(2, lower, 4 * SUMS_STEP)
    load_tile(3, lower + LANES, 4 * SUMS_STEP)
    for tap in range(p.taps):
        k = own.first
        while k < own.last:
            at = (0 if p.a_taps == NULL else p.a_taps[tap]) + k * p.a_step
            b = panel + (0 if p.a_taps == NULL else p.b_taps[tap]) + k * p.b_step
            load_tile(4, words_of(rows, at, p.a_step, own.run, gathered), rows[0].step or 4 * SIDE)
            load_tile(6, b, 4 * p.b_step)
            multiply_tiles(0, 4, 6)
            if is_wide:
                load_tile(7, b + LANES, 4 * p.b_step)
                multiply_tiles(1, 4, 7)
            if rows[1].count:
                load_tile(5, words_of(rows + 1, at, p.a_step, own.run, gathered + 4 * SIDE * SIDE),
                          rows[1].step or 4 * SIDE)
                multiply_tiles(2, 5, 6)
                if is_wide:
                    multiply_tiles(3, 5, 7)
            k += own.run
    store_tile(0, sums, 4 * SUMS_STEP)
    store_tile(1, sums + LANES, 4 * SUMS_STEP)
    store_tile(2, lower, 4 * SUMS_STEP)
    store_tile(3, lower + LANES, 4 * SUMS_STEP)


cdef inline Py_ssize_t c_row(const Product* p, Py_ssize_t row) noexcept nogil:
    return p.c_rows[row] if p.c_rows != NULL else row * p.c_row_step


cdef inline vec start_of(const Product* p, Py_ssize_t row, Py_ssize_t column, Py_ssize_t count) noexcept nogil:
    if p.start_kind == START_ZERO:
        return splat(0)
    if p.start_kind == START_SPLAT:
        return splat(p.start[row])
    if p.start_kind == START_ROWS:
        return load_some(p.start + row * p.start_step + column, count)
    return load_some(p.c + c_row(p, row) + column, count)


cdef inline void finish(const Product* p, Py_ssize_t at, Py_ssize_t count, vec sums) noexcept nogil:
    if p.accumulate:
        sums += load_some(p.c + at, count)
    if p.addend != NULL:
        sums += load_some(p.addend + at, count)
    store_some(p.c + at, at_most(at_least(sums, splat(p.low)), splat(p.high)) if p.clamp else sums, count)


cdef void run_pass(const Product* p, const Pass* own) noexcept nogil:
    cdef real sums[2 * SIDE * SUMS_STEP]
    cdef char gathered[2 * 4 * SIDE * SIDE]
    cdef Rows rows[2]
    cdef Py_ssize_t first, count, i, j, vectors, width, column = 0
    memset(sums, 0, sizeof(sums))
    memset(gathered, 0, sizeof(gathered))
    configure(own)
    while column < p.columns:
        width, first = min(<Py_ssize_t>SUMS_STEP, p.columns - column, p.panel - column % p.panel), 0
        vectors = ceil_div(width, LANES)
        while first < p.rows:
            for i in range(2):
                find_rows(p, first + i * own.height, own.height, rows + i)
            count = rows[0].count + rows[1].count
            for i in range(count):
                for j in range(vectors):
                    store(sums + i * SUMS_STEP + j * LANES,
                          start_of(p, first + i, column + j * LANES, width - j * LANES))
            add_runs(p, own, rows, p.b + column // p.panel * p.b_panel_step + column % p.panel, vectors > 1, sums,
                     gathered)
            for i in range(count):
                for j in range(vectors):
                    finish(p, c_row(p, first + i) + column + j * LANES, width - j * LANES,
                           load(sums + i * SUMS_STEP + j * LANES))
            first += count
        column += width


cdef void multiply(const Product* whole) noexcept nogil:
    """Other libraries configure the tiles too, so nothing is kept from call to call."""
    cdef Product p = whole[0]
    cdef Py_ssize_t run = max(1, ceil_div(p.depth, max(1, ceil_div(p.depth, SIDE))))
    cdef Pass own = Pass(min(p.rows, <Py_ssize_t>SIDE), run, 0, p.depth - p.depth % run)
    if p.rows <= 0 or p.columns <= 0:
        return
    if own.last < p.depth:
        p.clamp, p.addend = False, NULL
        run_pass(&p, &own)
        p.clamp, p.addend, p.start_kind = whole.clamp, whole.addend, START_ZERO if p.accumulate else START_C
        own = Pass(own.height, p.depth - own.last, own.last, p.depth)
    run_pass(&p, &own)
    release_tiles()


def fill(capsule):
    """This module's entry in a `Primitives`."""
    primitives_in(capsule).gemm = multiply
