# The depthwise tile for square kernels at stride 1: a few rows of one vector, rolled along the width.
#
# Each column of input is loaded once, and feeds the sums of all the outputs whose windows hold it.
# A sum adds its taps column by column, in the same order whatever the tile's height.

from fastconv._kernels.primitives.epilogue cimport Epilogue
from fastconv._kernels.simd cimport (
    LANES, add_in_place, at_least, at_most, lane_index, load, load_indices, permute, pinned, real, splat, store, vec,
)

cdef struct RollStrip:
    # Rows of outputs. All steps are in elements.
    Py_ssize_t outputs                    # in a row
    Py_ssize_t first_column, end_column   # the columns of input that are not padding, from the first tap on
    Py_ssize_t first_row, end_row         # likewise
    const real* x                         # the first output's first tap
    const real* w
    const real* bias                      # or NULL
    const real* addend                    # or NULL
    real* y
    Py_ssize_t x_step, x_row_step, y_step, y_row_step, addend_step, addend_row_step
    const Epilogue* epilogue

    # The squares of taps that are summed: one for each depth tap, and for each input that was spread.
    Py_ssize_t planes
    const Py_ssize_t* x_planes
    const Py_ssize_t* w_planes

    # Groups with as many outputs as inputs stay in their lanes. Each square is added in `turns`, each with
    # weights of its own, and between them the input moves on by one lane within its group.
    Py_ssize_t turns, w_turn_step
    const lane_index* rotation


cdef inline void add_column(int taps, int rows, int phase, const RollStrip* s, const real* x, const real* w,
                            vec* sums) noexcept nogil:
    """Add one column of one plane. The sums of the output `i` columns back are in slot `phase - i`."""
    cdef vec cells[9]
    cdef vec weight
    cdef Py_ssize_t turn = 1
    cdef int row, i, j, at
    for row in range(rows + taps - 1):
        if (row < taps - 1 or row >= rows) and not s.first_row <= row < s.end_row:
            cells[row] = splat(0)
        else:
            cells[row] = pinned(load(x))
        x += s.x_row_step
    while True:
        for i in range(taps):
            for j in range(taps):
                weight = load(w + (i * taps + j) * LANES)
                if rows > 1:
                    weight = pinned(weight)
                for row in range(rows):
                    at = (phase + taps - j) % taps * rows + row
                    sums[at] = add_in_place(sums[at], weight, cells[row + i])
        if turn == s.turns:
            break
        for row in range(rows + taps - 1):
            cells[row] = permute(cells[row], load_indices(s.rotation))
        w += s.w_turn_step
        turn += 1


cdef inline void store_column(int rows, const RollStrip* s, Py_ssize_t column, vec* sums) noexcept nogil:
    cdef const real* addend
    cdef real* y = s.y + column * s.y_step
    cdef Py_ssize_t y_row_step = s.y_row_step
    cdef int row
    if s.addend != NULL:
        addend = s.addend + column * s.addend_step
        for row in range(rows):
            sums[row] += load(addend)
            addend += s.addend_row_step
    if s.epilogue.clamp:
        for row in range(rows):
            sums[row] = at_most(at_least(sums[row], splat(s.epilogue.low)), splat(s.epilogue.high))
    for row in range(rows):
        store(y, sums[row])
        y += y_row_step


cdef inline bint roll_column(int taps, int rows, int phase, const RollStrip* s, Py_ssize_t column, const real* bias,
                             vec* sums) noexcept nogil:
    """Add a column, store the output that it completes, and start the next in its slot. False after the last."""
    cdef int done = (phase + 1) % taps * rows, i
    cdef Py_ssize_t plane
    if s.first_column <= column < s.end_column:
        for plane in range(s.planes):
            add_column(taps, rows, phase, s, s.x + column * s.x_step + s.x_planes[plane], s.w + s.w_planes[plane], sums)
    if column >= taps - 1:
        store_column(rows, s, column - (taps - 1), sums + done)
    if taps > 3:
        for i in range(rows, taps * rows):
            sums[i] = sums[(i + rows) % (taps * rows)]
        done = 0
    for i in range(rows):
        sums[done + i] = load(bias)
    return column < s.outputs + taps - 2


cdef inline void roll(int taps, int rows, const RollStrip* s) noexcept nogil:
    """Call with literal `taps` and `rows`. Only the first and last `taps - 1` rows of input may be padding.

    Three taps take turns in their slots; more would make too much code, so their sums are moved along.
    """
    cdef vec sums[21]
    cdef real bias[16]
    cdef Py_ssize_t column = min(s.first_column, taps - 1)
    cdef int i
    store(bias, splat(0) if s.bias == NULL else load(s.bias))
    for i in range(taps * rows):
        sums[i] = load(bias)
    if taps == 3:
        while (roll_column(3, rows, 0, s, column, bias, sums) and roll_column(3, rows, 1, s, column + 1, bias, sums)
               and roll_column(3, rows, 2, s, column + 2, bias, sums)):
            column += 3
    else:
        while roll_column(taps, rows, 0, s, column, bias, sums):
            column += 1
