# The rolling tile of a 3x3 depthwise layer, for words of two terms. Its contract is `RolledPlane`.
#
# It walks along a row, two columns at a time, with two vectors of channels. The first two kernel rows of a column make
# one word, and the last row of both columns another. Zipping makes both vectors of words at once, with their channels
# in blocks of four: the even blocks, and then the odd ones.

from libc.string cimport memcpy

from fastconv._kernels.int8.depthwise_tile cimport RolledPlane
from fastconv._kernels.int8.tile cimport Rounding, bounded, is_bounded
from fastconv._kernels.runtime.tensor cimport ceil_div
from fastconv._kernels.simd cimport LANES, add_in_place, even_blocks, in_memory, load, odd_blocks, real, store, vec
from fastconv._kernels.simd.dots cimport (
    byte_vec, load_shorts, short_vec, sums_to_reals, word_vec, zip_shorts_high, zip_shorts_low, zipped_to_bytes,
)

cdef enum:
    PAIR = 2 * LANES
    TOGETHER = 4  # pairs of vectors that take turns on each row, so that they share its cache lines

cdef enum:
    # The weights of the three columns come first. Those of the last row follow, for the first output of two and then
    # for the second: each has one word for the columns before a step, and one for those after.
    FIRST_BEFORE = 3
    FIRST_AFTER, SECOND_BEFORE, SECOND_AFTER, START, MULTIPLIERS, OFFSETS, CONSTANTS

cdef struct PairConstants:
    real rows[CONSTANTS][PAIR]


cdef inline void zip_constants(const real* source, real* target) noexcept nogil:
    store(target, even_blocks(load(source), load(source + LANES)))
    store(target + LANES, odd_blocks(load(source), load(source + LANES)))


cdef inline void find_constants(const RolledPlane* plane, Py_ssize_t channel, PairConstants* own) noexcept nogil:
    """The last vector of the packed weights overlaps its neighbour, so they are put in the channels' order first."""
    cdef real natural[7][4 * LANES]
    cdef Py_ssize_t vector, at, first = channel // LANES
    cdef word_vec last[3]
    cdef int i, j
    for vector in range(first, ceil_div(channel + PAIR, LANES)):
        at = min(vector * LANES, plane.channels - LANES) - first * LANES
        for i in range(7):
            store(&natural[i][at], load(plane.w + (6 * vector + i) * LANES if i < 6 else plane.start + vector * LANES))
    for i in range(7):
        zip_constants(&natural[i][channel % LANES], own.rows[i if i < 6 else <int>START])
    for j in range(2):
        for i in range(3):
            last[i] = <word_vec>load(&own.rows[3 + i][j * LANES])
        store(&own.rows[<int>FIRST_BEFORE][j * LANES], <vec>(last[0] | last[1] << 16))
        store(&own.rows[<int>FIRST_AFTER][j * LANES], <vec>last[2])
        store(&own.rows[<int>SECOND_BEFORE][j * LANES], <vec>(last[0] << 16))
        store(&own.rows[<int>SECOND_AFTER][j * LANES], <vec>(last[1] | last[2] << 16))
    zip_constants(plane.rounding.multipliers + channel, own.rows[<int>MULTIPLIERS])
    zip_constants(plane.rounding.offsets + channel, own.rows[<int>OFFSETS])


cdef inline void zip_cells(const char* low, const char* high, vec* words) noexcept nogil:
    cdef short_vec first = load_shorts(low), second = load_shorts(high)
    words[0], words[1] = zip_shorts_low(first, second), zip_shorts_high(first, second)


cdef inline void read_columns(const char* x, Py_ssize_t row_step, Py_ssize_t step, vec* words) noexcept nogil:
    """Two words for each column, and two for the last row."""
    zip_cells(x + row_step, x, words)
    zip_cells(x + row_step + step, x + step, words + 2)
    zip_cells(x + 2 * row_step, x + 2 * row_step + step, words + 4)


cdef inline void add_pair(vec* sums, const vec* words, const PairConstants* own, int row) noexcept nogil:
    sums[0] = add_in_place(sums[0], words[0], load(&own.rows[row][0]))
    sums[1] = add_in_place(sums[1], words[1], load(&own.rows[row][LANES]))


cdef inline void roll_row(int stride, const RolledPlane* plane, PairConstants* own, const char* x,
                          char* y) noexcept nogil:
    """It reads up to two columns past the last window."""
    cdef Py_ssize_t row_step = plane.x_row_step, step = plane.x_step, y_step = plane.y_step, left = plane.width
    cdef Rounding rounding = plane.rounding
    cdef bint has_bounds = is_bounded(&rounding)
    cdef vec words[6]
    cdef vec sums[4]
    cdef byte_vec result
    cdef int i
    read_columns(x, row_step, step, words)
    while left > 0:
        own = <PairConstants*>in_memory(own)
        for i in range(4):
            sums[i] = load(&own.rows[<int>START][i % 2 * LANES])
        for i in range(stride):
            add_pair(sums + 2 * i, words, own, 0)
            add_pair(sums + 2 * i, words + 2, own, 1)
            add_pair(sums + 2 * i, words + 4, own, FIRST_BEFORE)
            if stride == 1:
                add_pair(sums + 2, words + 2, own, 0)
                add_pair(sums + 2, words + 4, own, SECOND_BEFORE)
            x += 2 * step
            read_columns(x, row_step, step, words)
            add_pair(sums + 2 * i, words, own, 2)
            add_pair(sums + 2 * i, words + 4, own, FIRST_AFTER)
            if stride == 1:
                add_pair(sums + 2, words, own, 1)
                add_pair(sums + 2, words + 2, own, 2)
                add_pair(sums + 2, words + 4, own, SECOND_AFTER)
        for i in range(4):
            sums[i] = (sums_to_reals(sums[i]) * load(&own.rows[<int>MULTIPLIERS][i % 2 * LANES])
                       + load(&own.rows[<int>OFFSETS][i % 2 * LANES]))
        result = zipped_to_bytes(sums[0], sums[1], sums[2], sums[3], rounding.zero)
        if has_bounds:
            result = bounded(&plane.rounding, result)
        memcpy(y, &result, PAIR)
        if left > 1:
            memcpy(y + y_step, <char*>&result + PAIR, PAIR)
        y, left = y + 2 * y_step, left - 2


cdef inline void roll_pairs(int stride, const RolledPlane* plane) noexcept nogil:
    """The last pair of vectors overlaps its neighbour."""
    cdef PairConstants constants[TOGETHER]
    cdef Py_ssize_t row, i, channel, count, first = 0
    while first < plane.channels:
        count = min(<Py_ssize_t>TOGETHER, ceil_div(plane.channels - first, PAIR))
        for i in range(count):
            find_constants(plane, min(first + i * PAIR, plane.channels - PAIR), constants + i)
        for row in range(plane.height):
            for i in range(count):
                channel = min(first + i * PAIR, plane.channels - PAIR)
                roll_row(stride, plane, constants + i, plane.x + stride * row * plane.x_row_step + channel,
                         plane.y + row * plane.y_row_step + channel)
        first += TOGETHER * PAIR
