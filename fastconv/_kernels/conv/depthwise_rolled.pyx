# variants: float32 float64
"""Depthwise and small-group forward convolution with square kernels at stride 1. Lanes run along channels."""

from fastconv._kernels.conv.roll cimport RollStrip, roll
from fastconv._kernels.conv.vectors cimport Vectors, cells_inside, first_tap, tiles_in
from fastconv._kernels.primitives.copy cimport elements, row_of
from fastconv._kernels.runtime.tensor cimport BATCH, DEPTH, HEIGHT, WIDTH, ceil_div
from fastconv._kernels.runtime.window cimport Axis
from fastconv._kernels.simd cimport LANES, REGISTERS, lane_index, real


cdef void roll_3(const RollStrip* s, Py_ssize_t rows) noexcept nogil:
    if rows == 1:
        roll(3, 1, s)
    elif rows == 2:
        roll(3, 2, s)
    elif rows == 3 or REGISTERS < 32:
        roll(3, 3, s)
    elif rows == 4:
        roll(3, 4, s)
    else:
        roll(3, 7, s)


cdef void roll_5(const RollStrip* s, Py_ssize_t rows) noexcept nogil:
    if rows == 1 or REGISTERS < 32:
        roll(5, 1, s)
    elif rows == 2:
        roll(5, 2, s)
    elif rows == 3:
        roll(5, 3, s)
    else:
        roll(5, 4, s)


cdef void roll_7(const RollStrip* s, Py_ssize_t rows) noexcept nogil:
    if rows == 1 or REGISTERS < 32:
        roll(7, 1, s)
    elif rows == 2:
        roll(7, 2, s)
    else:
        roll(7, 3, s)


cdef inline Py_ssize_t tile_rows(Py_ssize_t left, Py_ssize_t most) noexcept nogil:
    """The next tile's height, with `left` rows to go. Tiles of 5 and 6 rows do not exist."""
    if most == 7 and (left >= 10 or left == 7):
        return 7
    most = min(most, 4)
    return left if left <= most else (left + 1) // 2 if left < 2 * most else most


cdef void roll_vectors(const Vectors* v, const RollStrip* first, Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t vector, taps = v.window.axis[2].kernel
    cdef RollStrip s = first[0]
    for vector in range(v.count):
        if vector == v.count - 1:
            s.x -= v.x_back
            s.y -= v.y_back
            if s.addend != NULL:
                s.addend -= v.y_back
        if taps == 3:
            roll_3(&s, rows)
        elif taps == 5:
            roll_5(&s, rows)
        else:
            roll_7(&s, rows)
        s.x += v.inputs * LANES
        s.w += v.w_step
        s.y += LANES
        if s.bias != NULL:
            s.bias += LANES
        if s.addend != NULL:
            s.addend += LANES


cdef void roll_rows(const Vectors* v, RollStrip* s, Py_ssize_t n, Py_ssize_t d, Py_ssize_t h, Py_ssize_t rows,
                    const real* x) noexcept nogil:
    """The `rows` from `h` on, a dilation apart. `x` is their first tap's row."""
    cdef const Axis* along = &v.window.axis[2]
    cdef Py_ssize_t column, at, width = v.outputs.count[WIDTH]
    for column in range(min(width, along.dilation)):
        at = first_tap(v, 2) + column
        s.outputs = width if along.dilation == 1 else ceil_div(width - column, along.dilation)
        cells_inside(at, along.dilation, s.outputs + along.kernel - 1, v.region.count[WIDTH],
                     &s.first_column, &s.end_column)
        s.x = x + at * along.step
        s.y = row_of(&v.sums, n, d, h) + column * elements(&v.sums, WIDTH)
        if v.epilogue.addend.data != NULL:
            s.addend = row_of(&v.epilogue.addend, n, d, h) + column * elements(&v.epilogue.addend, WIDTH)
        roll_vectors(v, s, rows)


cdef void roll_plane(const Vectors* v, RollStrip* s, Py_ssize_t n, Py_ssize_t d, const real* x) noexcept nogil:
    cdef const Axis* across = &v.window.axis[1]
    cdef Py_ssize_t taps = across.kernel, gap = across.dilation, height = v.outputs.count[HEIGHT]
    cdef Py_ssize_t first, h, left, rows
    for first in range(min(height, gap)):
        h, left = first, height if gap == 1 else ceil_div(height - first, gap)
        while left:
            rows = tile_rows(left, v.tile)
            cells_inside(first_tap(v, 1) + h, gap, rows + taps - 1, v.region.count[HEIGHT], &s.first_row, &s.end_row)
            if rows >= taps and (s.first_row >= taps or s.end_row < rows):  # padding reaches its middle rows
                rows = taps - 1
            roll_rows(v, s, n, d, h, rows, x + (first_tap(v, 1) + h) * across.step)
            h += rows * gap
            left -= rows


cdef void roll_box(const Vectors* v, Py_ssize_t* tables) noexcept nogil:
    cdef const Axis* deep = &v.window.axis[0]
    cdef Py_ssize_t square = v.window.axis[1].kernel * v.window.axis[2].kernel * LANES
    cdef Py_ssize_t* w_planes = tables + deep.kernel * v.inputs
    cdef Py_ssize_t n, d, at, first, end, tap, j
    cdef RollStrip s
    s.w = v.w
    s.bias = v.bias
    s.addend = NULL
    s.epilogue = &v.epilogue
    s.x_step = v.window.axis[2].step * v.window.axis[2].dilation
    s.x_row_step = v.window.axis[1].step * v.window.axis[1].dilation
    s.y_step = elements(&v.sums, WIDTH) * v.window.axis[2].dilation
    s.y_row_step = elements(&v.sums, HEIGHT) * v.window.axis[1].dilation
    if v.epilogue.addend.data != NULL:
        s.addend_step = elements(&v.epilogue.addend, WIDTH) * v.window.axis[2].dilation
        s.addend_row_step = elements(&v.epilogue.addend, HEIGHT) * v.window.axis[1].dilation
    s.x_planes, s.w_planes = tables, w_planes
    s.turns, s.w_turn_step, s.rotation = v.turns, deep.kernel * square, <lane_index*>v.rotation
    for n in range(v.outputs.count[BATCH]):
        for d in range(v.outputs.count[DEPTH]):
            at, s.planes = first_tap(v, 0) + d * deep.stride, 0
            cells_inside(at, deep.dilation, deep.kernel, v.region.count[DEPTH], &first, &end)
            for tap in range(first, end):
                for j in range(v.inputs):
                    tables[s.planes] = (at + tap * deep.dilation) * deep.step + j * LANES
                    w_planes[s.planes] = (j * deep.kernel + tap) * square
                    s.planes += 1
            roll_plane(v, &s, n, d, v.x + n * v.window.batch_step)


def fill(capsule):
    tiles_in(capsule).roll = roll_box
