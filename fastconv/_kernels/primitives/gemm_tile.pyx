# variants: float32 float64 uint8 int8 int16 bfloat16
"""The batch-reduce GEMM tile. Its contract is `Product`, in gemm.pxd."""

from fastconv._kernels.primitives.gemm cimport START_ROWS, START_SPLAT, START_ZERO, Product
from fastconv._kernels.primitives.gemm_lean cimport (
    MOST_LISTED, NO_OFFSET, SUM_REGISTERS, LeanPanel, by_height, open_lean, place_lean, suits_lean, tile_rows,
)
from fastconv._kernels.primitives.prefetch cimport Prefetch
from fastconv._kernels.primitives.table cimport primitives_in
from fastconv._kernels.runtime.tensor cimport ceil_div
from fastconv._kernels.simd cimport (
    LANES, REAL_BYTES, REGISTERS, at_least, at_most, lane_sum, load, load_part, multiply_add, pinned, prefetch,
    real, row_at, splat, store, store_part, vec,
)

cdef enum:
    MAX_ROWS = 10
    MAX_VECTORS = 8
    CACHE_LINE = 64
    AHEAD_BYTES = 16 + 24 * (REGISTERS // 32)  # per step of a tile: slow enough to leave the tile its own loads

cdef struct PanelStrip:
    # The rows from `first` to `last` of one panel.
    Py_ssize_t first, last, column, tail
    const real* b
    const char* ahead      # what the tiles fetch between them, or NULL
    Py_ssize_t ahead_step  # bytes for each step of a tile's depth

ctypedef void (*strip_t)(const Product* p, const PanelStrip* strip, Py_ssize_t rows) noexcept nogil
ctypedef void (*lean_t)(LeanPanel* panel, Py_ssize_t rows, Py_ssize_t tiles) noexcept nogil


cdef inline real* c_row(const Product* p, Py_ssize_t row) noexcept nogil:
    return p.c + (p.c_rows[row] if p.c_rows != NULL else row * p.c_row_step)


cdef inline void load_row(int vectors, const real* source, Py_ssize_t tail, vec* sums) noexcept nogil:
    cdef int j
    for j in range(vectors - 1):
        sums[j] = load(source + j * LANES)
    sums[vectors - 1] = load_part(source + (vectors - 1) * LANES, tail)


cdef inline void start_tile(int rows, int vectors, const Product* p, const PanelStrip* strip, Py_ssize_t row,
                            vec* sums) noexcept nogil:
    cdef int i, j
    if p.start_kind == START_ZERO:
        for i in range(rows * vectors):
            sums[i] = splat(0)
    elif p.start_kind == START_SPLAT:
        for i in range(rows):
            for j in range(vectors):
                sums[i * vectors + j] = splat(p.start[row + i])
    elif p.start_kind == START_ROWS:
        for i in range(rows):
            load_row(vectors, p.start + (row + i) * p.start_step + strip.column, strip.tail,
                     sums + i * vectors)
    else:
        for i in range(rows):
            load_row(vectors, c_row(p, row + i) + strip.column, strip.tail, sums + i * vectors)


cdef inline void add_outer_product(int rows, int vectors, const real** a, Py_ssize_t at, const real* b,
                                   vec* sums) noexcept nogil:
    """Hold the shorter side in registers, and stream the other through one."""
    cdef vec held[MAX_VECTORS]
    cdef vec value
    cdef int i, j
    if rows >= vectors:
        for j in range(vectors):
            held[j] = load(b + j * LANES)
        for i in range(rows):
            value = splat(a[i][at])
            for j in range(vectors):
                sums[i * vectors + j] = multiply_add(sums[i * vectors + j], value, held[j])
    else:
        for i in range(rows):
            held[i] = splat(a[i][at])
        for j in range(vectors):
            value = load(b + j * LANES)
            if rows > 1:
                value = pinned(value)
            for i in range(rows):
                sums[i * vectors + j] = multiply_add(sums[i * vectors + j], held[i], value)


cdef inline void store_tile(int rows, int vectors, const Product* p, const PanelStrip* strip, Py_ssize_t row,
                            vec* sums) noexcept nogil:
    cdef int i, j, term
    cdef real* c
    cdef const real* source
    cdef vec old[MAX_VECTORS]
    for term in range(p.accumulate == 0, 1 + (p.addend != NULL)):
        for i in range(rows):
            source = (p.addend if term else <const real*>p.c) + (c_row(p, row + i) - p.c)
            load_row(vectors, source + strip.column, strip.tail, old)
            for j in range(vectors):
                sums[i * vectors + j] += old[j]
    if p.clamp:
        for i in range(rows * vectors):
            sums[i] = at_most(at_least(sums[i], splat(p.low)), splat(p.high))
    for i in range(rows):
        c = c_row(p, row + i) + strip.column
        for j in range(vectors - 1):
            store(c + j * LANES, sums[i * vectors + j])
        if strip.tail == LANES:
            store(c + (vectors - 1) * LANES, sums[i * vectors + vectors - 1])
        else:
            store_part(c + (vectors - 1) * LANES, sums[i * vectors + vectors - 1], strip.tail)


cdef inline void tiles(int rows, int vectors, const Product* p, const PanelStrip* strip) noexcept nogil:
    """Compute a strip in tiles of literal `rows` by `vectors`: the loops unroll, and sums stay in registers."""
    cdef vec sums[MAX_ROWS * 4]
    cdef const real* a[MAX_ROWS]
    cdef const Py_ssize_t* a_taps = p.a_taps if p.a_taps != NULL else &NO_OFFSET
    cdef const Py_ssize_t* b_taps = p.b_taps if p.a_taps != NULL else &NO_OFFSET
    cdef Py_ssize_t a_step = p.a_step, b_step = p.b_step, depth = p.depth
    cdef Py_ssize_t tap, at, left, row = strip.first
    cdef const real* b
    cdef const char* ahead = strip.ahead
    cdef Py_ssize_t ahead_step = 0 if ahead == NULL else strip.ahead_step
    cdef int i
    if rows > tile_rows(vectors):
        return
    while row < strip.last:
        for i in range(rows):
            a[i] = row_at(p.a, p.a_rows[row + i] if p.a_rows != NULL else (row + i) * p.a_row_step)
        start_tile(rows, vectors, p, strip, row, sums)
        for tap in range(p.taps):
            at = a_taps[tap]
            b = strip.b + b_taps[tap]
            left = depth
            if vectors > 1 and ahead != NULL:
                while left > 0:
                    prefetch(ahead)
                    add_outer_product(rows, vectors, a, at, b, sums)
                    at, b, ahead, left = at + a_step, b + b_step, ahead + ahead_step, left - 1
            while left > 0:
                add_outer_product(rows, vectors, a, at, b, sums)
                at += a_step
                b += b_step
                left -= 1
        store_tile(rows, vectors, p, strip, row, sums)
        row += rows


cdef inline void specialise(int vectors, const Product* p, const PanelStrip* strip, Py_ssize_t rows) noexcept nogil:
    if rows == 1:
        tiles(1, vectors, p, strip)
    elif rows == 2:
        tiles(2, vectors, p, strip)
    elif rows == 3:
        tiles(3, vectors, p, strip)
    elif rows == 4:
        tiles(4, vectors, p, strip)
    elif rows == 5:
        tiles(5, vectors, p, strip)
    elif rows == 6:
        tiles(6, vectors, p, strip)
    elif rows == 7:
        tiles(7, vectors, p, strip)
    elif rows == 8:
        tiles(8, vectors, p, strip)
    elif rows == 9:
        tiles(9, vectors, p, strip)
    else:
        tiles(10, vectors, p, strip)


cdef void strip_1(const Product* p, const PanelStrip* strip, Py_ssize_t rows) noexcept nogil:
    specialise(1, p, strip, rows)


cdef void strip_2(const Product* p, const PanelStrip* strip, Py_ssize_t rows) noexcept nogil:
    specialise(2, p, strip, rows)


cdef void strip_3(const Product* p, const PanelStrip* strip, Py_ssize_t rows) noexcept nogil:
    specialise(3, p, strip, rows)


cdef void strip_4(const Product* p, const PanelStrip* strip, Py_ssize_t rows) noexcept nogil:
    specialise(4, p, strip, rows)


cdef void strip_5(const Product* p, const PanelStrip* strip, Py_ssize_t rows) noexcept nogil:
    specialise(5, p, strip, rows)


cdef void strip_6(const Product* p, const PanelStrip* strip, Py_ssize_t rows) noexcept nogil:
    specialise(6, p, strip, rows)


cdef void strip_7(const Product* p, const PanelStrip* strip, Py_ssize_t rows) noexcept nogil:
    specialise(7, p, strip, rows)


cdef void strip_8(const Product* p, const PanelStrip* strip, Py_ssize_t rows) noexcept nogil:
    specialise(8, p, strip, rows)


cdef strip_t STRIPS[MAX_VECTORS]
STRIPS[:] = [strip_1, strip_2, strip_3, strip_4, strip_5, strip_6, strip_7, strip_8]


cdef void lean_2(LeanPanel* panel, Py_ssize_t rows, Py_ssize_t tiles) noexcept nogil:
    by_height(2, panel, rows, tiles)


cdef void lean_3(LeanPanel* panel, Py_ssize_t rows, Py_ssize_t tiles) noexcept nogil:
    by_height(3, panel, rows, tiles)


cdef void lean_4(LeanPanel* panel, Py_ssize_t rows, Py_ssize_t tiles) noexcept nogil:
    if REGISTERS > 16:
        by_height(4, panel, rows, tiles)


cdef lean_t LEAN[3]
LEAN[:] = [lean_2, lean_3, lean_4]


cdef inline void take_ahead(Prefetch* ahead, PanelStrip* strip, Py_ssize_t steps) noexcept nogil:
    cdef int top = ahead.count - 1
    cdef Py_ssize_t left = ahead.end[top] - ahead.start[top]
    strip.ahead, strip.ahead_step = <const char*>ahead.start[top], AHEAD_BYTES
    ahead.start[top] += AHEAD_BYTES * steps
    if left <= AHEAD_BYTES * steps:
        strip.ahead_step, ahead.count = ceil_div(left, max(steps, 1)), top


cdef inline void aim(const Product* p, PanelStrip* strip, Py_ssize_t way, Py_ssize_t tiles) noexcept nogil:
    """Share the next panel out among the tiles, each of which fetches at most one line per step."""
    strip.ahead, strip.ahead_step = <const char*>p.b_next, 0
    if p.b_next != NULL:
        strip.ahead_step = min(<Py_ssize_t>CACHE_LINE, ceil_div((p.next_step or p.b_step) * REAL_BYTES, tiles))
        if 0 <= strip.column + way * p.panel < p.columns:
            strip.ahead = <const char*>(strip.b + way * p.b_panel_step)
    elif p.ahead != NULL and p.ahead.count:
        take_ahead(p.ahead, strip, tiles * p.taps * p.depth)


cdef void multiply(const Product* p) noexcept nogil:
    """Compute a product panel by panel. Rows are shared evenly among the tiles, so that none is tiny."""
    cdef PanelStrip strip
    cdef Py_ssize_t columns, vectors, count = 0, rows = 0, tall_rows = 0, planned = 0
    cdef Py_ssize_t way = -1 if p.descending else 1
    if p.rows <= 0 or p.columns <= 0:
        return
    cdef Py_ssize_t tables[3 * MOST_LISTED]
    cdef LeanPanel lean, panel
    cdef bint is_whole, may_be_lean = open_lean(p, &lean, tables)
    cdef Py_ssize_t first_panel = (p.columns - 1) // p.panel if p.descending else 0
    strip.b = p.b + first_panel * p.b_panel_step
    strip.column = first_panel * p.panel
    while 0 <= strip.column < p.columns:
        columns = min(p.panel, p.columns - strip.column)
        vectors = ceil_div(columns, LANES)
        strip.tail = columns - (vectors - 1) * LANES
        if vectors != planned:
            planned = vectors
            count = ceil_div(p.rows, tile_rows(vectors))
            rows = ceil_div(p.rows, count)
            tall_rows = (p.rows - (rows - 1) * count) * rows
        aim(p, &strip, way, count)
        is_whole = may_be_lean and strip.tail == LANES
        if is_whole and suits_lean(p, vectors, rows - (tall_rows < p.rows), strip.ahead_step):
            panel = lean
            place_lean(p, &panel, strip.column, strip.b, strip.ahead, strip.ahead_step)
            LEAN[vectors - 2](&panel, rows, count - (count * rows - p.rows))
            if tall_rows < p.rows:
                LEAN[vectors - 2](&panel, rows - 1, count * rows - p.rows)
        else:
            strip.first, strip.last = 0, tall_rows
            STRIPS[vectors - 1](p, &strip, rows)
            if tall_rows < p.rows:
                strip.first, strip.last = tall_rows, p.rows
                if strip.ahead != NULL:
                    strip.ahead += tall_rows // rows * p.taps * p.depth * strip.ahead_step
                STRIPS[vectors - 1](p, &strip, rows - 1)
        strip.column += way * p.panel
        strip.b += way * p.b_panel_step


cdef real run_chains(Py_ssize_t rounds, real factor) noexcept nogil:
    cdef vec sums[24]
    cdef vec total = splat(0)
    cdef Py_ssize_t _
    cdef int i
    for i in range(SUM_REGISTERS):
        sums[i] = splat(i)
    for _ in range(rounds):
        for i in range(SUM_REGISTERS):
            sums[i] = sums[i] * splat(factor) + splat(factor)
    for i in range(SUM_REGISTERS):
        total += sums[i]
    return lane_sum(total)


def saturate(Py_ssize_t rounds, double factor=0.5):
    """Keep one core's multiply-add units full, without the GIL. Returns (operations, checksum)."""
    cdef real checksum
    with nogil:
        checksum = run_chains(rounds, factor)
    return 2 * rounds * <int>SUM_REGISTERS * <int>LANES, checksum


def fill(capsule):
    """This module's entry in a `Primitives`."""
    primitives_in(capsule).gemm = multiply
