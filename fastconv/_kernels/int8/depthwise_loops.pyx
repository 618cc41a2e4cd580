# variants: uint8 int8 int16
"""The integer tile whose lanes are channels with inputs of their own. Its contract is in depthwise_tile.pxd."""

from libc.string cimport memcpy

from fastconv._kernels.int8.depthwise_pairs cimport roll_pairs
from fastconv._kernels.int8.depthwise_tile cimport OutputRow, RolledPlane
from fastconv._kernels.int8.table cimport int8_in
from fastconv._kernels.int8.tile cimport rounded
from fastconv._kernels.runtime.tensor cimport ceil_div
from fastconv._kernels.simd cimport LANES, load, multiply_add, real, splat, store, vec
from fastconv._kernels.simd.dots cimport TERM_BYTES, VECTOR_BYTES, byte_vec, push_term, store_bytes, sums_to_reals

cdef enum:
    BAND = 8  # rows of a rolling tile: more would have it cross too many pages at once
    RUN = 16  # the same for its cells along a row


cdef inline void tiles(int tile, int tap_count, const OutputRow* line, const real* x, const real* w, vec start,
                       real* target) noexcept nogil:
    """One vector of every output. A literal `tap_count` of 3 keeps the weights in registers; 0 takes any."""
    cdef Py_ssize_t x_step = line.x_step, sums_step = line.sums_step, left = line.outputs, tap
    cdef Py_ssize_t taps = tap_count if tap_count else line.tap_count
    cdef Py_ssize_t offsets[3]
    cdef vec held[3]
    cdef vec sums[8]
    cdef vec weight
    cdef const real* source
    cdef int i
    for i in range(tap_count):
        held[i], offsets[i] = load(w + i * LANES), line.taps[i]
    while left > 0:
        for i in range(tile):
            sums[i] = start
        for tap in range(taps):
            weight = held[tap] if tap_count else load(w + tap * LANES)
            source = x + (offsets[tap] if tap_count else line.taps[tap])
            for i in range(tile):
                sums[i] = multiply_add(sums[i], load(source + i * x_step), weight)
        for i in range(tile):
            store(target, sums[i])
            target += sums_step
        x += tile * x_step
        left -= tile


cdef inline void vectors(int tile, int tap_count, const OutputRow* line) noexcept nogil:
    cdef Py_ssize_t vector
    cdef bint last
    for vector in range(line.vectors):
        last = vector == line.vectors - 1
        tiles(tile, tap_count, line, line.x + vector * line.x_vector_step - last * line.x_back,
              line.w + vector * line.tap_count * LANES, load(line.start + vector * LANES),
              line.sums + vector * LANES - last * line.sums_back)


cdef void run_line(const OutputRow* line) noexcept nogil:
    if line.tap_count == 3:
        if line.tile == 7:
            vectors(7, 3, line)
        else:
            vectors(8, 3, line)
    elif line.tile == 7:
        vectors(7, 0, line)
    else:
        vectors(8, 0, line)


cdef inline void push_row(int cells, vec* words, const char* x, Py_ssize_t x_step) noexcept nogil:
    cdef int i
    for i in range(cells):
        words[i] = push_term(words[i], 8, x)
        x += x_step


cdef inline void roll_tile(int stride, const RolledPlane* plane, const char* x, char* y, Py_ssize_t rows,
                           Py_ssize_t packed, Py_ssize_t channel) noexcept nogil:
    """One vector of four columns. Their words stay in registers, and take in `stride` terms for each row."""
    cdef vec words[9]
    cdef vec weights[3]
    cdef vec sums[4]
    cdef vec start = load(plane.start + packed)
    cdef vec multipliers = load(plane.rounding.multipliers + channel), offsets = load(plane.rounding.offsets + channel)
    cdef byte_vec result
    cdef int i, _, tap, cells = 3 * stride + 3
    for tap in range(3):
        weights[tap] = load(plane.w + 3 * packed + tap * LANES)
    for i in range(cells):
        words[i] = splat(0)
    for _ in range(plane.kernel_height - stride):
        push_row(cells, words, x, plane.x_step)
        x += plane.x_row_step
    while rows > 0:
        for _ in range(stride):
            push_row(cells, words, x, plane.x_step)
            x += plane.x_row_step
        for i in range(4):
            sums[i] = start
            for tap in range(3):
                sums[i] = multiply_add(sums[i], words[i * stride + tap], weights[tap])
            sums[i] = sums_to_reals(sums[i]) * multipliers + offsets
        result = rounded(&plane.rounding, sums)
        for i in range(4):
            memcpy(y + i * plane.y_step, <char*>&result + i * LANES, LANES)
        y += plane.y_row_step
        rows -= 1


cdef inline void roll_tiles(int stride, const RolledPlane* shared) noexcept nogil:
    """The last tile of a row, and the last vector of a pixel, overlap their neighbours."""
    cdef RolledPlane plane = shared[0]
    cdef Py_ssize_t band = ceil_div(plane.height, ceil_div(plane.height, BAND)), row = 0, tile, vector, column, channel
    while row < plane.height:
        for tile in range(ceil_div(plane.width, 4)):
            column = min(4 * tile, plane.width - 4)
            for vector in range(ceil_div(plane.channels, LANES)):
                channel = min(vector * LANES, plane.channels - LANES)
                roll_tile(stride, &plane,
                          plane.x + stride * (row * plane.x_row_step + column * plane.x_step) + channel,
                          plane.y + row * plane.y_row_step + column * plane.y_step + channel,
                          min(band, plane.height - row), vector * LANES, channel)
        row += band


cdef inline void roll_run(const RolledPlane* plane, const char* x, char* y, Py_ssize_t outputs,
                          Py_ssize_t channel) noexcept nogil:
    """Four vectors of neighbouring outputs of one row. Their words take in one term for each."""
    cdef vec words[4]
    cdef vec sums[4]
    cdef Py_ssize_t at, _
    cdef int i
    for i in range(4):
        words[i] = splat(0)
    for _ in range(plane.kernel_width - 1):
        push_row(4, words, x, LANES)
        x += plane.x_step
    for _ in range(outputs):
        push_row(4, words, x, LANES)
        for i in range(4):
            at = channel + i * LANES
            sums[i] = multiply_add(load(plane.start + at), words[i], load(plane.w + at))
            sums[i] = (sums_to_reals(sums[i]) * load(plane.rounding.multipliers + at)
                       + load(plane.rounding.offsets + at))
        store_bytes(y, rounded(&plane.rounding, sums))
        x += plane.x_step
        y += plane.y_step


cdef void roll_rows(const RolledPlane* shared) noexcept nogil:
    cdef RolledPlane plane = shared[0]
    cdef Py_ssize_t row, run, block, channel
    for row in range(plane.height):
        for run in range(ceil_div(plane.width, RUN)):
            for block in range(ceil_div(plane.channels, VECTOR_BYTES)):
                channel = min(block * VECTOR_BYTES, plane.channels - VECTOR_BYTES)
                roll_run(&plane, plane.x + row * plane.x_row_step + run * RUN * plane.x_step + channel,
                         plane.y + row * plane.y_row_step + run * RUN * plane.y_step + channel,
                         min(<Py_ssize_t>RUN, plane.width - run * RUN), channel)


cdef void roll(const RolledPlane* plane) noexcept nogil:
    if TERM_BYTES == 2 and plane.stride == 1:
        roll_pairs(1, plane)
    elif TERM_BYTES == 2:
        roll_pairs(2, plane)
    elif plane.kernel_height == 1:
        roll_rows(plane)
    elif plane.stride == 1:
        roll_tiles(1, plane)
    else:
        roll_tiles(2, plane)


def fill(capsule):
    """This module's entries in an `Int8`."""
    int8_in(capsule).line, int8_in(capsule).roll = run_line, roll
