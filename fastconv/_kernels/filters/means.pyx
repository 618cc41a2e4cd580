# variants: float64
"""The running means of `scipy.ndimage.uniform_filter1d`. Their rounding follows the whole way from the first
element, so a box is never cut along the filtered axis. x may be y.
"""

from libc.string cimport memset

from fastconv._kernels.filters.cells cimport bytes_of, load_doubles, store_doubles
from fastconv._kernels.filters.doubles cimport read_doubles, write_doubles
from fastconv._kernels.filters.rows cimport (
    COLUMN, ELEMENT, OUTER, PLANE, ROW, X, Y, Grid, Walk, cells_at, extend, set_grid, source_index, start_walk,
    take_lines, take_table, target_of,
)
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor, ceil_div
from fastconv._kernels.simd cimport LANES, prefetch, splat, transpose, vec

cdef enum:
    HISTORY = 64  # a power of two above the elements of a cell


cdef const char* fetch(Walk* walk, Py_ssize_t plane, Py_ssize_t row, char* line) noexcept nogil:
    row = source_index(walk.grid, ROW, row)
    if row < 0:
        return walk.filled
    read_doubles(walk.args[<int>X].kind, cells_at(walk, X, plane, row, walk.first[0]), walk.columns[0],
                 walk.grid.size[<int>ELEMENT], walk.raw, line)
    return line


cdef void deliver(Walk* walk, Py_ssize_t plane, Py_ssize_t row, char* line) noexcept nogil:
    write_doubles(walk.args[<int>Y].kind, line, walk.count[<int>COLUMN], walk.grid.size[<int>ELEMENT], walk.raw,
                  target_of(walk, plane, row))


cdef void run_down(Walk* walk, Py_ssize_t plane, char* lines, const char** held) noexcept nogil:
    """The rows beyond the last are read first, since they repeat rows that may be written over."""
    cdef Py_ssize_t taps = walk.grid.reach[<int>ROW].taps, before = walk.grid.reach[<int>ROW].before
    cdef Py_ssize_t rows = walk.grid.size[<int>ROW], pitch = walk.grid.lines.pitch
    cdef Py_ssize_t i, j, at, slot = 0, vectors = ceil_div(walk.outputs, LANES)
    cdef const char** beyond = held + taps + 1
    cdef char* sums = lines + 2 * taps * pitch
    cdef char* means = sums + pitch
    cdef const char* entering
    cdef const char* leaving
    cdef const char* next_x
    cdef const char* next_y
    cdef Py_ssize_t x_step = LANES * bytes_of(walk.args[<int>X].kind), y_step = LANES * bytes_of(walk.args[<int>Y].kind)
    cdef vec total, divisor = splat(taps)
    for i in range(taps - 1 - before):
        beyond[i] = fetch(walk, plane, rows + i, lines + (taps + 1 + i) * pitch)
    memset(sums, 0, 8 * LANES * vectors)
    memset(means, 0, 8 * LANES * vectors)
    for i in range(rows + taps - 1):
        if i - before < rows:
            entering = fetch(walk, plane, i - before, lines + slot * pitch)
        else:
            entering = beyond[i - before - rows]
        held[slot] = entering
        slot = 0 if slot == taps else slot + 1
        leaving = means  # zeros, until the first window is whole
        if i >= taps:
            leaving = held[slot]
        # A strip's rows lie too far apart for the processor to foresee them.
        next_x = cells_at(walk, X, plane, i - before + 1, walk.first[0]).data
        next_y = target_of(walk, plane, i - taps + 2).data
        for j in range(vectors):
            prefetch(next_x + j * x_step)
            prefetch(next_y + j * y_step)
            at = 8 * LANES * j
            total = load_doubles(sums + at) + (load_doubles(entering + at) - load_doubles(leaving + at))
            store_doubles(sums + at, total)
            if i >= taps - 1:
                store_doubles(means + at, total / divisor)
        if i >= taps - 1:
            deliver(walk, plane, i - taps + 1, means)


cdef inline void scan(bint is_grey, const Walk* walk, const char* lines, char* means) noexcept nogil:
    """Run along LANES lines at once, with one in each lane. A window of zeros precedes each."""
    cdef Py_ssize_t taps = walk.grid.reach[<int>COLUMN].taps, channels = walk.grid.size[<int>ELEMENT]
    cdef Py_ssize_t block, at, pitch = walk.grid.lines.pitch, window = taps * walk.cell
    cdef vec history[HISTORY]
    cdef vec tile[LANES]
    cdef vec total = splat(0), divisor = splat(taps)
    cdef int i
    for i in range(0 if is_grey else HISTORY):
        history[i] = total
    for block in range(ceil_div(walk.outputs + (taps - 1) * channels, LANES)):
        at = block * LANES
        for i in range(LANES):
            tile[i] = load_doubles(lines + i * pitch + 8 * at) - load_doubles(lines + i * pitch + 8 * at - window)
        transpose(tile)
        for i in range(LANES):
            if is_grey:
                total = total + tile[i]
            else:
                total = history[(at + i - channels) & (HISTORY - 1)] + tile[i]
                history[(at + i) & (HISTORY - 1)] = total
            tile[i] = total / divisor
        transpose(tile)
        for i in range(LANES):
            store_doubles(means + i * pitch + 8 * at, tile[i])


cdef void run_along(Walk* walk, Py_ssize_t plane, char* lines) noexcept nogil:
    cdef Py_ssize_t i, group, pitch = walk.grid.lines.pitch, window = walk.grid.reach[<int>COLUMN].taps * walk.cell
    cdef Py_ssize_t row = walk.start[<int>ROW], stop = row + walk.count[<int>ROW]
    cdef char* means = lines + LANES * pitch - walk.lead
    while row < stop:
        group = min(<Py_ssize_t>LANES, stop - row)
        for i in range(group):
            fetch(walk, plane, row + i, lines + i * pitch)
            extend(walk, 8, lines + i * pitch)
        if walk.cell == 8:
            scan(True, walk, lines - walk.lead, means)
        else:
            scan(False, walk, lines - walk.lead, means)
        for i in range(group):
            deliver(walk, plane, row + i, means + i * pitch + window - walk.cell)
        row += group


cdef void task(const void* params, const Tensor* args, Py_ssize_t index, const Worker* worker) noexcept nogil:
    cdef const Grid* grid = <const Grid*>params
    cdef Walk walk
    if not start_walk(&walk, grid, args, index, worker.scratch):
        return
    cdef Py_ssize_t plane, taps = grid.reach[<int>ROW].taps
    cdef char* lines = take_lines(&walk, 2 * taps + 2 if taps > 1 else 2 * LANES)
    cdef const char** held = <const char**>take_table(&walk, 2 * taps)
    if taps == 1:
        memset(lines - grid.lines.margin, 0, LANES * grid.lines.pitch)
    for walk.outer in range(walk.start[<int>OUTER], walk.start[<int>OUTER] + walk.count[<int>OUTER]):
        for plane in range(walk.start[<int>PLANE], walk.start[<int>PLANE] + walk.count[<int>PLANE]):
            if taps > 1:
                run_down(&walk, plane, lines, held)
            else:
                run_along(&walk, plane, lines)


def running(dict grid):
    """Along the rows if their window has several taps, and else along the columns."""
    cdef Kernel kernel = new_kernel(task, NULL, sizeof(Grid))
    set_grid(kernel, <Grid*>kernel.data, grid)
    return kernel
