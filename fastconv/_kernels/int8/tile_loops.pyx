# variants: uint8 int8 int16 flipped
"""The integer tile of dense layers. Its sums stay in registers until they are bytes. See tile.pxd."""

from fastconv._kernels.int8.flips cimport HEADER_WORDS, ExtraStep, FlipHeader, extras_at, steps_at
from fastconv._kernels.int8.table cimport int8_in
from fastconv._kernels.int8.tile cimport IntegerProduct, end_rows
from fastconv._kernels.runtime.tensor cimport ceil_div
from fastconv._kernels.simd cimport (
    LANES, REGISTERS, add_in_place, in_memory, load, prefetch, real, splat, store, vec,
)
from fastconv._kernels.simd.dots cimport FLIPS, add_flipped, word_vec

cdef enum:
    WIDEST = 2 + 2 * (1 - FLIPS) * (REGISTERS // 32)

cdef struct Strip:
    # At most WIDEST vectors of a product's columns. Its tables and `ahead` move on from tile to tile.
    IntegerProduct p
    Py_ssize_t b_step, masks_at, ahead_step
    const char* ahead
    Py_ssize_t extras
    const real* extra_weights
    const ExtraStep* extra_steps

ctypedef void (*tiles_t)(Strip* strip) noexcept nogil


cdef inline int tallest(int vectors) noexcept nogil:
    """`_heuristics.int8.conv.tile_rows` mirrors this."""
    return min(8, (10 if FLIPS and REGISTERS <= 16 else REGISTERS * 3 // 4) // vectors)


cdef inline void add_step(int rows, int vectors, int masks, const real** a, Py_ssize_t at, const real* b,
                          const real* mask, vec* sums) noexcept nogil:
    cdef vec held[4]
    cdef vec value, shared = load(mask) if masks == 1 else splat(0)
    cdef int i, j
    for j in range(vectors):
        held[j] = load(b + j * LANES)
    for i in range(rows):
        value = splat(a[i][at])
        if masks == 1:
            value = <vec>(<word_vec>value ^ <word_vec>shared)
        for j in range(vectors):
            if masks == 2:
                sums[i * vectors + j] = add_flipped(sums[i * vectors + j], value, mask + j * LANES, held[j])
            else:
                sums[i * vectors + j] = add_in_place(sums[i * vectors + j], value, held[j])


cdef inline void tile(int rows, int vectors, int masks, Strip* strip) noexcept nogil:
    """The first three are literals."""
    cdef IntegerProduct* p = &strip.p
    cdef vec sums[24]
    cdef const real* a[8]
    cdef const real* b = p.b
    cdef const char* ahead = strip.ahead
    cdef Py_ssize_t tap = 0, at, last, extra = 0
    cdef bint is_known = FLIPS and vectors == 2
    cdef Py_ssize_t step = (2 + masks) * LANES if is_known else strip.b_step
    cdef Py_ssize_t masks_at = 2 * LANES if is_known else strip.masks_at
    cdef int i
    for i in range(rows):
        a[i] = <const real*>(p.a + p.a_rows[i])
    for i in range(rows * vectors):
        sums[i] = load(p.start + i * LANES) if i < vectors else sums[i - vectors]
    while True:
        at = p.a_taps[tap]
        last = at + p.depth - 1
        while at < last:
            prefetch(ahead)
            add_step(rows, vectors, masks, a, at, b, b + masks_at, sums)
            add_step(rows, vectors, masks, a, at + 1, b + step, b + step + masks_at, sums)
            at, b, ahead = at + 2, b + 2 * step, ahead + strip.ahead_step
        if at == last:
            add_step(rows, vectors, masks, a, at, b, b + masks_at, sums)
            b += step
        tap += 1
        if tap == p.taps:
            break
    while FLIPS and extra < strip.extras:
        at = p.a_taps[strip.extra_steps[extra].tap] + strip.extra_steps[extra].word
        add_step(rows, vectors, 0, a, at, strip.extra_weights + extra * p.panel, NULL, sums)
        extra += 1
    end_rows(rows, vectors, sums, &p.rounding, p.columns, p.c, p.c_rows)
    p.a_rows, p.c_rows, p.rows, strip.ahead = p.a_rows + rows, p.c_rows + rows, p.rows - rows, ahead


cdef inline void tiles(int vectors, int masks, Strip* strip) noexcept nogil:
    """A last tile may repeat the last row."""
    while strip.p.rows >= tallest(vectors) - 1:
        tile(tallest(vectors), vectors, masks, <Strip*>in_memory(strip))
    while strip.p.rows > 1:
        tile(2, vectors, masks, <Strip*>in_memory(strip))
    if strip.p.rows > 0:
        tile(1, vectors, masks, <Strip*>in_memory(strip))


cdef void tiles_1(Strip* strip) noexcept nogil:
    tiles(1, FLIPS, strip)


cdef void tiles_2(Strip* strip) noexcept nogil:
    tiles(2, FLIPS, strip)


cdef void tiles_3(Strip* strip) noexcept nogil:
    """In the flipped tile, two vectors with a mask each."""
    if FLIPS:
        tiles(2, 2, strip)
    elif WIDEST > 2:
        tiles(3, 0, strip)


cdef void tiles_4(Strip* strip) noexcept nogil:
    if WIDEST > 2:
        tiles(4, 0, strip)


cdef tiles_t TILES[4]
TILES[:] = [tiles_1, tiles_2, tiles_3, tiles_4]


cdef inline int open_flips(Strip* strip, real* start) noexcept nogil:
    """Returns the masks of a step."""
    cdef IntegerProduct* p = &strip.p
    cdef const FlipHeader* header = <const FlipHeader*>p.b
    cdef Py_ssize_t j, vectors = p.panel // LANES
    for j in range(vectors):
        store(start + j * LANES, <vec>(<word_vec>load(p.start + j * LANES)
                                       + <word_vec>load(p.b + HEADER_WORDS + j * LANES)))
    strip.extras, strip.extra_weights = header.extras, p.b + extras_at(vectors, header.masks, p.taps * p.depth)
    strip.extra_steps = <const ExtraStep*>(strip.extra_weights + strip.extras * p.panel)
    strip.masks_at, strip.b_step = p.panel, p.panel + header.masks * LANES
    p.start, p.b = start, p.b + steps_at(vectors)
    return header.masks


cdef void multiply(const IntegerProduct* whole) noexcept nogil:
    cdef Strip strip
    cdef real start[2 * 16]
    cdef Py_ssize_t vectors, column = 0
    cdef int masks = 0
    while column < whole.columns:
        strip.p, strip.b_step, strip.masks_at = whole[0], whole.panel, 0
        strip.p.columns = min(whole.columns - column, WIDEST * LANES)
        vectors = ceil_div(strip.p.columns, LANES)
        if FLIPS:
            masks = open_flips(&strip, start)
        strip.p.b, strip.p.start = strip.p.b + column, strip.p.start + column
        strip.p.c += column * (4 if whole.rounding.multipliers == NULL else 1)
        if whole.rounding.multipliers != NULL:
            strip.p.rounding.multipliers += column
            strip.p.rounding.offsets += column
        strip.ahead, strip.ahead_step = <const char*>whole.b + whole.b_next, 0
        if whole.b_next and not column:
            strip.ahead_step = min(64, ceil_div(8 * strip.b_step, ceil_div(whole.rows, tallest(vectors))))
        TILES[2 if masks == vectors == 2 else vectors - 1](&strip)
        column += WIDEST * LANES


def fill(capsule):
    """This module's entry in an `Int8`."""
    int8_in(capsule).tile = multiply
