# The GEMM tile for the usual product: dense rows of a, a dense panel of whole vectors, and many rows.
#
# All that the general tile decides for each tile is settled here once for a panel. That counts where sums are short.
# Both make the same sums in the same order.

from fastconv._kernels.simd cimport (
    ADDS_IN_PLACE, LANES, add_in_place, at_least, at_most, load, prefetch, real, row_at, splat, store, vec,
)

cdef enum:
    # Steps of the depth in one turn of the loop. More leave the decoder less to do, which counts when a core's
    # other thread is busy.
    BUNCH = 1 + 3 * ADDS_IN_PLACE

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
    Py_ssize_t taps, depth
    const char* ahead      # what the tiles fetch between them
    Py_ssize_t ahead_step  # bytes for each bunch: at most two cache lines, or one if that is a single step
    bint has_low, has_high
    real low, high

# Compute so many tiles, and move the tables and `ahead` past them.
ctypedef void (*lean_t)(LeanPanel* panel, Py_ssize_t tiles) noexcept nogil


cdef inline void add_steps(int steps, int rows, int vectors, const real** a, Py_ssize_t at, const real* b,
                           vec* sums) noexcept nogil:
    cdef vec held[4]
    cdef vec value
    cdef int i, j, k
    for k in range(steps):
        for j in range(vectors):
            held[j] = load(b + (k * vectors + j) * LANES)
        for i in range(rows):
            value = splat(a[i][at + k])
            for j in range(vectors):
                sums[i * vectors + j] = add_in_place(sums[i * vectors + j], value, held[j])


cdef inline const char* add_run(int rows, int vectors, const LeanPanel* p, const real** a, Py_ssize_t at,
                                const real* b, const char* ahead, vec* sums) noexcept nogil:
    """The terms of one tap. There are at least BUNCH."""
    cdef Py_ssize_t last = at + p.depth - BUNCH
    while True:
        prefetch(ahead)
        if BUNCH > 1:
            prefetch(ahead + 64)
        add_steps(BUNCH, rows, vectors, a, at, b, sums)
        at, b, ahead = at + BUNCH, b + BUNCH * vectors * LANES, ahead + p.ahead_step
        if at > last:
            break
    while BUNCH > 1 and at < last + BUNCH:
        add_steps(1, rows, vectors, a, at, b, sums)
        at, b = at + 1, b + vectors * LANES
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


cdef inline void lean_tile(int rows, int vectors, bint has_taps, LeanPanel* p) noexcept nogil:
    """With literal `rows`, `vectors` and `has_taps`."""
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
        for i in range(rows):
            prefetch(p.addend + p.c_rows[i] + vectors * LANES)
    while True:
        ahead = add_run(rows, vectors, p, a, p.a_taps[tap], p.b + p.b_taps[tap], ahead, sums)
        tap += 1
        if not has_taps or tap == p.taps:
            break
    end_tile(rows, vectors, p, sums)
    p.a_rows, p.c_rows, p.ahead = p.a_rows + rows, p.c_rows + rows, ahead


cdef extern from * nogil:
    """
    /* The compiler would otherwise copy the struct to its stack, and keep the copies up to date. */
    #define fc_in_memory(p) ({ __typeof__(p) hidden = (p); __asm__ volatile("" : "+r"(hidden) : : "memory"); hidden; })
    """
    LeanPanel* in_memory "fc_in_memory"(LeanPanel* panel)


cdef inline void lean_tiles(int rows, int vectors, LeanPanel* panel, Py_ssize_t tiles) noexcept nogil:
    cdef Py_ssize_t _
    if panel.taps == 1:
        for _ in range(tiles):
            lean_tile(rows, vectors, False, in_memory(panel))
    else:
        for _ in range(tiles):
            lean_tile(rows, vectors, True, in_memory(panel))
