# The GEMM tile for the usual product: a dense panel of whole vectors, and many rows.
#
# All that the general tile decides for each tile is settled here once for a panel. That counts where sums are short.
# Both make the same sums in the same order.

from libc.math cimport INFINITY

from fastconv._kernels.primitives.gemm cimport START_C, START_ROWS, START_SPLAT, START_ZERO, Product
from fastconv._kernels.simd cimport (
    ADDS_IN_PLACE, LANES, REGISTERS, add_in_place, at_least, at_most, in_memory, load, prefetch, real, row_at, splat,
    store, vec,
)

cdef enum:
    # Steps of the depth in one turn of the loop. More leave the decoder less to do, which counts when a core's
    # other thread is busy.
    BUNCH = 1 + 3 * ADDS_IN_PLACE
    MOST_LISTED = 384  # rows that get a table on the stack
    SUM_REGISTERS = REGISTERS * 3 // 4

cdef struct LeanPanel:
    # The fields of a `Product`, from the panel's first column. Rows always come from tables.
    const real* a
    const real* b
    const real* start
    const real* addend  # or NULL
    real* c
    const Py_ssize_t* a_rows
    const Py_ssize_t* start_rows  # NULL: every row starts alike
    const Py_ssize_t* c_rows
    const Py_ssize_t* a_taps
    const Py_ssize_t* b_taps
    Py_ssize_t taps, depth, a_step
    const char* ahead      # what the tiles fetch between them
    Py_ssize_t ahead_step  # bytes for each bunch: at most two cache lines, or one if that is a single step
    bint has_low, has_high
    real low, high

cdef extern from * nogil:
    """
    static const Py_ssize_t fc_no_offset = 0;
    static const double fc_zeros[32] = {0};
    """
    const Py_ssize_t NO_OFFSET "fc_no_offset"
    const double ZEROS "fc_zeros"[32]


cdef inline int tile_rows(Py_ssize_t vectors) noexcept nogil:
    """The most rows whose sums fit the registers. `Machine.tile_rows` mirrors this."""
    if vectors == 1:
        return 10
    return min(8, SUM_REGISTERS // vectors)  # taller tiles would run out of registers for their rows' addresses


cdef inline void add_steps(int steps, int rows, int vectors, const real** a, Py_ssize_t at, Py_ssize_t a_step,
                           const real* b, vec* sums) noexcept nogil:
    cdef vec held[4]
    cdef vec value
    cdef int i, j, k
    for k in range(steps):
        for j in range(vectors):
            held[j] = load(b + (k * vectors + j) * LANES)
        for i in range(rows):
            value = splat(a[i][at])
            for j in range(vectors):
                sums[i * vectors + j] = add_in_place(sums[i * vectors + j], value, held[j])
        at += a_step


cdef inline const char* add_run(int rows, int vectors, bint is_plain, const LeanPanel* p, const real** a,
                                Py_ssize_t at, const real* b, const char* ahead, vec* sums) noexcept nogil:
    """The terms of one tap. There are at least BUNCH."""
    cdef Py_ssize_t a_step = 1 if is_plain else p.a_step
    cdef const real* last = b + (p.depth - BUNCH) * vectors * LANES
    while True:
        prefetch(ahead)
        if BUNCH > 1:
            prefetch(ahead + 64)
        add_steps(BUNCH, rows, vectors, a, at, a_step, b, sums)
        at, b, ahead = at + BUNCH * a_step, b + BUNCH * vectors * LANES, ahead + p.ahead_step
        if b > last:
            break
    while BUNCH > 1 and not is_plain and b < last + BUNCH * vectors * LANES:
        add_steps(1, rows, vectors, a, at, a_step, b, sums)
        at, b = at + a_step, b + vectors * LANES
    return ahead


cdef inline void end_tile(int rows, int vectors, const LeanPanel* p, vec* sums) noexcept nogil:
    cdef const Py_ssize_t* c_rows = p.c_rows
    cdef real* c = p.c
    cdef int i, j
    if p.addend != NULL:
        for i in range(rows):
            for j in range(vectors):
                sums[i * vectors + j] += load(p.addend + c_rows[i] + j * LANES)
    if p.has_low:
        for i in range(rows * vectors):
            sums[i] = at_least(sums[i], splat(p.low))
    if p.has_high:
        for i in range(rows * vectors):
            sums[i] = at_most(sums[i], splat(p.high))
    for i in range(rows):
        for j in range(vectors):
            store(c + c_rows[i] + j * LANES, sums[i * vectors + j])


cdef inline void lean_tile(int rows, int vectors, bint is_plain, LeanPanel* p) noexcept nogil:
    """The first three are literals. A plain tile has one tap at offset 0, of whole bunches and dense rows."""
    cdef vec sums[24]
    cdef const real* a[8]
    cdef const char* ahead = p.ahead
    cdef Py_ssize_t tap = 0
    cdef int i, j
    for i in range(rows):
        a[i] = row_at(p.a, p.a_rows[i])
    if p.start_rows == NULL:
        for i in range(rows * vectors):
            sums[i] = load(p.start + i * LANES) if i < vectors else sums[i - vectors]
    else:
        for i in range(rows):
            for j in range(vectors):
                sums[i * vectors + j] = load(p.start + p.start_rows[i] + j * LANES)
        p.start_rows += rows
    if p.addend != NULL:
        for i in range(rows):  # for the next panel
            prefetch(p.addend + p.c_rows[i] + vectors * LANES)
    if is_plain:
        ahead = add_run(rows, vectors, True, p, a, 0, p.b, ahead, sums)
    while not is_plain:
        ahead = add_run(rows, vectors, False, p, a, p.a_taps[tap], p.b + p.b_taps[tap], ahead, sums)
        tap += 1
        if tap == p.taps:
            break
    end_tile(rows, vectors, p, sums)
    p.a_rows, p.c_rows, p.ahead = p.a_rows + rows, p.c_rows + rows, ahead


cdef inline void lean_tiles(int rows, int vectors, LeanPanel* panel, Py_ssize_t tiles) noexcept nogil:
    """It moves the tables and `ahead` past them."""
    cdef Py_ssize_t _
    cdef bint is_one_run = panel.taps == 1 and panel.a_taps[0] == panel.b_taps[0] == 0
    if is_one_run and panel.depth % BUNCH == 0 and panel.a_step == 1:
        for _ in range(tiles):
            lean_tile(rows, vectors, True, <LeanPanel*>in_memory(panel))
    else:
        for _ in range(tiles):
            lean_tile(rows, vectors, False, <LeanPanel*>in_memory(panel))


cdef inline void by_height(int vectors, LeanPanel* panel, Py_ssize_t rows, Py_ssize_t tiles) noexcept nogil:
    if rows == tile_rows(vectors):
        lean_tiles(tile_rows(vectors), vectors, panel, tiles)
    elif rows == tile_rows(vectors) - 1:
        lean_tiles(tile_rows(vectors) - 1, vectors, panel, tiles)
    else:
        lean_tiles(tile_rows(vectors) - 2, vectors, panel, tiles)


cdef inline const Py_ssize_t* listed(const Py_ssize_t* table, Py_ssize_t step, Py_ssize_t rows,
                                     Py_ssize_t* own) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(0 if table != NULL else rows):
        own[i] = i * step
    return table if table != NULL else <const Py_ssize_t*>own


cdef inline bint open_lean(const Product* p, LeanPanel* lean, Py_ssize_t* tables) noexcept nogil:
    """Fill in what all panels share, with up to three `tables`. False if the lean tile can take no panel."""
    cdef bint has_starts = p.start_kind == START_ROWS and p.start_step != 0
    if p.rows < 3 or p.taps < 1 or p.depth < BUNCH or p.start_kind == START_SPLAT:
        return False
    if p.accumulate and p.addend != NULL:
        return False
    if p.rows > MOST_LISTED and (p.a_rows == NULL or p.c_rows == NULL or has_starts):
        return False
    lean.a, lean.taps, lean.depth, lean.a_step, lean.low, lean.high = p.a, p.taps, p.depth, p.a_step, p.low, p.high
    lean.has_low, lean.has_high = p.clamp and p.low != -INFINITY, p.clamp and p.high != INFINITY
    lean.a_taps = p.a_taps if p.a_taps != NULL else &NO_OFFSET
    lean.b_taps = p.b_taps if p.a_taps != NULL else &NO_OFFSET
    lean.a_rows = listed(p.a_rows, p.a_row_step, p.rows, tables)
    lean.c_rows = listed(p.c_rows, p.c_row_step, p.rows, tables + MOST_LISTED)
    lean.start_rows = lean.c_rows if p.start_kind == START_C else NULL
    if has_starts:
        lean.start_rows = listed(NULL, p.start_step, p.rows, tables + 2 * MOST_LISTED)
    return True


cdef inline bint suits_lean(const Product* p, Py_ssize_t vectors, Py_ssize_t least_rows,
                            Py_ssize_t ahead_step) noexcept nogil:
    """Of a panel of whole vectors."""
    if not 2 <= vectors <= (4 if REGISTERS > 16 else 3) or p.b_step != vectors * LANES:
        return False
    return least_rows >= tile_rows(vectors) - 2 and BUNCH * ahead_step <= 128


cdef inline void place_lean(const Product* p, LeanPanel* lean, Py_ssize_t column, const real* b, const char* ahead,
                            Py_ssize_t ahead_step) noexcept nogil:
    """Fill in the rest, for the panel that starts at a column."""
    lean.b, lean.c, lean.addend, lean.start = b, p.c + column, NULL, <const real*>ZEROS
    if p.start_kind != START_ZERO:
        lean.start = (<const real*>p.c if p.start_kind == START_C else p.start) + column
    if p.accumulate or p.addend != NULL:
        lean.addend = (<const real*>p.c if p.accumulate else p.addend) + column
    lean.ahead, lean.ahead_step = <const char*>b if ahead == NULL else ahead, BUNCH * ahead_step
