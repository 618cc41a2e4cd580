# variants: float64
"""Maximum and minimum filters in the type of x. Of equal zeros, they keep the one that SciPy keeps: the last
along each axis of a box, and the first of a footprint.
"""

from fastconv._kernels.filters.cells cimport VECTOR_BYTES, Strided, cells, extreme, load_cells, store_cells, type_of
from fastconv._kernels.filters.order cimport check, deliver_cells, fetch_cells
from fastconv._kernels.filters.rows cimport (
    COLUMN, OUTER, PLANE, ROW, X, Y, Grid, Ring, Walk, advance, cells_at, enter_plane, extend, is_plain, set_grid,
    source_index, start_walk, take_lines, take_ring, take_table, target_of,
)
from fastconv._kernels.filters.windows cimport walk_windows
from fastconv._kernels.runtime cimport tensor as t
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker

cdef enum:
    TILE = 4   # vectors
    RADIX = 4  # by which a window along a line grows in one sweep

cdef struct Params:
    Grid grid
    bint is_max
    bint by_blocks    # whether the rows take prefixes and suffixes, whose cost does not depend on the taps
    Py_ssize_t taps   # of a footprint

cdef struct Job:
    Walk walk
    const Params* params
    int kind
    Py_ssize_t span_bytes, output_bytes
    bint reads_plainly, writes_plainly
    const char** planes
    const char** suffixes
    char* staged
    char* suffix_lines
    char* prefix
    char* between
    char* spare


cdef inline void fold_tile(int vectors, int kind, bint is_max, const char** rows, Py_ssize_t count, Py_ssize_t at,
                           char* out) noexcept nogil:
    cdef cells best[TILE]
    cdef Py_ssize_t row
    cdef int i
    for i in range(vectors):
        best[i] = load_cells(rows[0] + at + i * VECTOR_BYTES)
    for row in range(1, count):
        for i in range(vectors):
            best[i] = extreme(kind, is_max, best[i], load_cells(rows[row] + at + i * VECTOR_BYTES))
    for i in range(vectors):
        store_cells(out + at + i * VECTOR_BYTES, best[i])


cdef inline void fold_one_way(int kind, bint is_max, const char** rows, Py_ssize_t count, Py_ssize_t size,
                              char* out) noexcept nogil:
    cdef Py_ssize_t at = 0
    while at + TILE * VECTOR_BYTES <= size:
        fold_tile(TILE, kind, is_max, rows, count, at, out)
        at += TILE * VECTOR_BYTES
    while at < size:
        fold_tile(1, kind, is_max, rows, count, max(0, min(at, size - VECTOR_BYTES)), out)
        at += VECTOR_BYTES


cdef inline void fold_typed(int kind, bint is_max, const char** rows, Py_ssize_t count, Py_ssize_t size,
                            char* out) noexcept nogil:
    if is_max:
        fold_one_way(kind, True, rows, count, size, out)
    else:
        fold_one_way(kind, False, rows, count, size, out)


cdef void fold(const Job* job, const char** rows, Py_ssize_t count, Py_ssize_t size, char* out) noexcept nogil:
    """The extreme of `count` rows of `size` bytes, or of one vector if that is more. `out` may be the first."""
    cdef bint is_max = job.params.is_max
    if job.kind == t.UINT8:
        fold_typed(t.UINT8, is_max, rows, count, size, out)
    elif job.kind == t.UINT16:
        fold_typed(t.UINT16, is_max, rows, count, size, out)
    elif job.kind == t.FLOAT32:
        fold_typed(t.FLOAT32, is_max, rows, count, size, out)
    elif job.kind == t.FLOAT64:
        fold_typed(t.FLOAT64, is_max, rows, count, size, out)
    elif job.kind == t.INT8:
        fold_typed(t.INT8, is_max, rows, count, size, out)
    elif job.kind == t.INT16:
        fold_typed(t.INT16, is_max, rows, count, size, out)
    elif job.kind == t.INT32:
        fold_typed(t.INT32, is_max, rows, count, size, out)
    elif job.kind == t.UINT32:
        fold_typed(t.UINT32, is_max, rows, count, size, out)
    else:
        fold_typed(t.INT64, is_max, rows, count, size, out)


cdef inline void fold_two(const Job* job, const char* a, const char* b, Py_ssize_t size, char* out) noexcept nogil:
    cdef const char* rows[2]
    rows[0], rows[1] = a, b
    fold(job, rows, 2, size, out)


cdef void into_y(Job* job, const char** rows, Py_ssize_t count, Strided target) noexcept nogil:
    fold(job, rows, count, job.output_bytes, target.data if job.writes_plainly else job.walk.raw)
    if not job.writes_plainly:
        deliver_cells(&job.walk, job.walk.raw, target)


cdef const char* row_of(Job* job, bint in_place, bint checks, Py_ssize_t plane, Py_ssize_t row,
                        char* line) noexcept nogil:
    cdef const char* found = line
    if in_place:
        found = cells_at(&job.walk, X, plane, row, job.walk.first[0]).data
    else:
        fetch_cells(&job.walk, plane, row, line)
    if checks:
        check(&job.walk, found, False)
    return found


cdef const char* stage_planes(Walk* walk, Py_ssize_t plane, Py_ssize_t row, char* line) noexcept nogil:
    cdef Job* job = <Job*>walk
    cdef Py_ssize_t tap, source, taps = walk.grid.reach[<int>PLANE].taps, before = walk.grid.reach[<int>PLANE].before
    if taps == 1:
        return row_of(job, job.reads_plainly, True, plane, row, line)
    for tap in range(taps):
        source = source_index(walk.grid, PLANE, plane - before + tap)
        job.planes[tap] = walk.filled
        if source >= 0:
            job.planes[tap] = row_of(job, job.reads_plainly, tap == before, source, row,
                                     job.staged + tap * walk.grid.lines.pitch)
    fold(job, job.planes, taps, job.span_bytes, line)
    return line


cdef void split_window(Job* job, const char** rows, Py_ssize_t place, const char** halves) noexcept nogil:
    """A window is a suffix of one block of `taps` rows, and a prefix of the next. It starts at `place` in its block."""
    cdef Py_ssize_t i, taps = job.walk.grid.reach[<int>ROW].taps
    cdef char* line
    if place == 0:
        job.suffixes[taps - 1] = rows[taps - 1]
        for i in range(taps - 2, 0, -1):
            line = job.suffix_lines + i * job.walk.grid.lines.pitch
            fold_two(job, rows[i], job.suffixes[i + 1], job.span_bytes, line)
            job.suffixes[i] = line
        halves[0], halves[1] = rows[0], job.suffixes[1]
        return
    if place > 1:
        fold_two(job, rows[taps - 2] if place == 2 else job.prefix, rows[taps - 1], job.span_bytes, job.prefix)
    halves[0], halves[1] = job.suffixes[place], rows[taps - 1] if place == 1 else job.prefix


cdef void fold_along(Job* job, Strided target) noexcept nogil:
    """Of the line `between`."""
    cdef Walk* walk = &job.walk
    cdef Py_ssize_t i, count, width = 1, taps = walk.grid.reach[<int>COLUMN].taps
    cdef char* line = job.between - walk.lead
    cdef char* other = job.spare - walk.lead
    cdef const char* shifted[RADIX]
    extend(walk, walk.grid.lines.item, job.between)
    while RADIX * width < taps:
        for i in range(RADIX):
            shifted[i] = line + i * width * walk.cell
        width *= RADIX
        fold(job, shifted, RADIX, job.output_bytes + (taps - width) * walk.cell, other)
        line, other = other, line
    count = t.ceil_div(taps, width)
    for i in range(count):
        shifted[i] = line + min(i * width, taps - width) * walk.cell
    into_y(job, shifted, count, target)


cdef void filter_plane(Job* job, Ring* ring, Py_ssize_t plane) noexcept nogil:
    cdef Walk* walk = &job.walk
    cdef Py_ssize_t row, count, taps = walk.grid.reach[<int>ROW].taps
    cdef const char* halves[2]
    cdef const char** rows
    cdef Strided target
    enter_plane(walk, ring, plane)
    for row in range(walk.count[<int>ROW]):
        advance(walk, ring, stage_planes, row + 1)
        rows, count, target = ring.rows + row, taps, target_of(walk, plane, walk.start[<int>ROW] + row)
        if job.params.by_blocks:
            split_window(job, rows, row % taps, halves)
            rows, count = halves, 2
        if walk.grid.reach[<int>COLUMN].taps == 1:
            into_y(job, rows, count, target)
        else:
            fold(job, rows, count, job.span_bytes, job.between)
            fold_along(job, target)


cdef bint start_job(Job* job, const Params* params, const t.Tensor* args, Py_ssize_t task,
                    char* scratch) noexcept nogil:
    cdef Walk* walk = &job.walk
    if not start_walk(walk, &params.grid, args, task, scratch):
        return False
    job.params, job.kind = params, type_of(args[<int>X].kind)
    job.span_bytes, job.output_bytes = walk.span * params.grid.lines.item, walk.outputs * params.grid.lines.item
    job.reads_plainly = is_plain(walk, X) and walk.segments == 1 and job.span_bytes >= VECTOR_BYTES
    job.writes_plainly = is_plain(walk, Y) and job.output_bytes >= VECTOR_BYTES
    return True


cdef void box_task(const void* given, const t.Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const Params* params = <const Params*>given
    cdef Py_ssize_t plane, planes = params.grid.reach[<int>PLANE].taps, rows = params.grid.reach[<int>ROW].taps
    cdef Job job
    cdef Walk* walk = &job.walk
    cdef Ring ring
    if not start_job(&job, params, args, task, worker.scratch):
        return
    job.planes = <const char**>take_table(walk, planes)
    job.suffixes = <const char**>take_table(walk, rows)
    job.prefix = take_lines(walk, 1)
    job.between = take_lines(walk, 1)
    job.spare = take_lines(walk, 1)
    job.staged = take_lines(walk, planes)
    job.suffix_lines = take_lines(walk, rows)
    take_ring(walk, &ring)
    for walk.outer in range(walk.start[<int>OUTER], walk.start[<int>OUTER] + walk.count[<int>OUTER]):
        for plane in range(walk.start[<int>PLANE], walk.start[<int>PLANE] + walk.count[<int>PLANE]):
            filter_plane(&job, &ring, plane)


cdef const char* stage_levels(Walk* walk, Py_ssize_t plane, Py_ssize_t row, char* line) noexcept nogil:
    """The line of level n has the extremes of 2**n neighbouring cells."""
    cdef Job* job = <Job*>walk
    cdef Py_ssize_t _, width = 1, pitch = walk.grid.lines.pitch, taps = walk.grid.reach[<int>COLUMN].taps
    cdef char* level = line - walk.lead
    row_of(job, False, True, plane, row, line)
    extend(walk, walk.grid.lines.item, line)
    for _ in range(1, walk.grid.lines.levels):
        fold_two(job, level + width * walk.cell, level, job.output_bytes + (taps - 2 * width) * walk.cell,
                 level + pitch)
        level, width = level + pitch, 2 * width
    return line


cdef void fold_windows(Walk* walk, const char** taps, Strided target) noexcept nogil:
    into_y(<Job*>walk, taps, (<Job*>walk).params.taps, target)


cdef void window_task(const void* given, const t.Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef Job job
    if start_job(&job, <const Params*>given, args, task, worker.scratch):
        walk_windows(&job.walk, job.params.taps, stage_levels, fold_windows)


def extrema(dict grid, bint is_max, bint by_blocks, Py_ssize_t taps):
    """Of a footprint, whose taps are listed from the last to the first; or of a box, if there are none."""
    cdef Kernel kernel = new_kernel(window_task if taps else box_task, NULL, sizeof(Params))
    cdef Params* params = <Params*>kernel.data
    set_grid(kernel, &params.grid, grid)
    params.is_max, params.by_blocks, params.taps = is_max, by_blocks, taps
    return kernel
