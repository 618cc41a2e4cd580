# variants: float64
"""Medians and other ranks: by a network of comparisons on whole vectors, or for bytes by a sliding histogram."""

from libc.stdint cimport uint8_t
from libc.string cimport memset

from fastconv._kernels.filters.cells cimport VECTOR_BYTES, Strided, cells, extreme, load_cells, store_cells, type_of
from fastconv._kernels.filters.order cimport DOUBT, check, deliver_cells, fetch_cells
from fastconv._kernels.filters.rows cimport COLUMN, X, Y, Grid, Walk, extend, is_plain, set_grid, start_walk, take_lines
from fastconv._kernels.filters.windows cimport walk_windows
from fastconv._kernels.runtime cimport tensor as t
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker

cdef enum:
    TILE = 4  # vectors on each wire of a network
    TILE_BYTES = TILE * VECTOR_BYTES
    NETWORK = DOUBT + 1  # the arg with its steps

cdef enum:
    # As `_heuristics.filters.networks` numbers them.
    SORT_TWO, SORT_FOUR, MERGE_FOUR

cdef enum:
    BY_NETWORK, BY_HISTOGRAM, MEDIAN_OF_NINE

cdef struct Step:
    int kind
    int wires[4]

cdef struct Params:
    Grid grid
    int way
    Py_ssize_t taps   # for a histogram: the first and the last of each run along the columns
    Py_ssize_t rank, steps

cdef struct Job:
    Walk walk
    const Params* params
    char* wires


cdef inline void order(int kind, cells* low, cells* high) noexcept nogil:
    low[0], high[0] = extreme(kind, False, low[0], high[0]), extreme(kind, True, low[0], high[0])


cdef inline cells middle(int kind, cells a, cells b, cells c) noexcept nogil:
    order(kind, &a, &b)
    return extreme(kind, True, a, extreme(kind, False, b, c))


cdef inline cells median_of_nine(int kind, const char** taps, Py_ssize_t at) noexcept nogil:
    """With each three sorted: the middle of the largest low, the middle middle and the smallest high."""
    cdef cells low[3]
    cdef cells mid[3]
    cdef cells high[3]
    cdef int i
    for i in range(3):
        low[i], mid[i] = load_cells(taps[3 * i] + at), load_cells(taps[3 * i + 1] + at)
        high[i] = load_cells(taps[3 * i + 2] + at)
        order(kind, &low[i], &mid[i])
        order(kind, &mid[i], &high[i])
        order(kind, &low[i], &mid[i])
    return middle(kind, extreme(kind, True, extreme(kind, True, low[0], low[1]), low[2]),
                  middle(kind, mid[0], mid[1], mid[2]),
                  extreme(kind, False, extreme(kind, False, high[0], high[1]), high[2]))


cdef inline void run_step(int kind, int form, int count, const Step* step, char* wires) noexcept nogil:
    """Several comparisons for each load and store of a wire."""
    cdef char* places[4]
    cdef cells v[4]
    cdef int i, j
    for j in range(count):
        places[j] = wires + step.wires[j] * TILE_BYTES
    for i in range(TILE):
        for j in range(count):
            v[j] = load_cells(places[j] + i * VECTOR_BYTES)
        if form == SORT_TWO or form == SORT_FOUR:
            order(kind, &v[0], &v[1])
        if form == SORT_FOUR:
            order(kind, &v[2], &v[3])
        if form == SORT_FOUR or form == MERGE_FOUR:
            order(kind, &v[0], &v[2])
            order(kind, &v[1], &v[3])
            order(kind, &v[1], &v[2])
        for j in range(count):
            store_cells(places[j] + i * VECTOR_BYTES, v[j])


cdef inline void select_typed(int kind, const Job* job, const char** taps, Py_ssize_t size, char* out) noexcept nogil:
    """`size` is at least a tile. The last one overlaps its neighbour."""
    cdef const Params* params = job.params
    cdef const Step* steps = <const Step*>job.walk.args[<int>NETWORK].data
    cdef char* wires = job.wires
    cdef const char* nine[9]
    cdef Py_ssize_t i, j, at
    if params.way == MEDIAN_OF_NINE:
        for i in range(9):
            nine[i] = taps[i]
        for i in range(t.ceil_div(size, VECTOR_BYTES)):
            at = min(i * VECTOR_BYTES, size - VECTOR_BYTES)
            store_cells(out + at, median_of_nine(kind, nine, at))
        return
    at = 0
    while at < size:
        at = min(at, size - TILE_BYTES)
        for j in range(params.taps):
            for i in range(TILE):
                store_cells(wires + j * TILE_BYTES + i * VECTOR_BYTES, load_cells(taps[j] + at + i * VECTOR_BYTES))
        for j in range(params.steps):
            if steps[j].kind == SORT_TWO:
                run_step(kind, SORT_TWO, 2, &steps[j], wires)
            elif steps[j].kind == SORT_FOUR:
                run_step(kind, SORT_FOUR, 4, &steps[j], wires)
            else:
                run_step(kind, MERGE_FOUR, 4, &steps[j], wires)
        for i in range(TILE):
            store_cells(out + at + i * VECTOR_BYTES, load_cells(wires + params.rank * TILE_BYTES + i * VECTOR_BYTES))
        at += TILE_BYTES


cdef void slide_histogram(const Job* job, const uint8_t** ends, int flip, uint8_t* out) noexcept nogil:
    """Each column adds and removes one element of each run. `flip` puts signed bytes in order."""
    cdef Py_ssize_t channels = job.walk.cell, rank = job.params.rank, runs = job.params.taps // 2
    cdef Py_ssize_t channel, run, column, at, below
    cdef const uint8_t* cell
    cdef int counts[256]
    cdef int level, entering, leaving
    for channel in range(channels):
        memset(counts, 0, sizeof(counts))
        for run in range(runs):
            cell = ends[2 * run]
            while cell <= ends[2 * run + 1]:
                counts[cell[channel] ^ flip] += 1
                cell += channels
        level = below = 0
        for column in range(job.walk.count[<int>COLUMN]):
            at = column * channels + channel
            for run in range(runs if column else 0):
                leaving, entering = ends[2 * run][at - channels] ^ flip, ends[2 * run + 1][at] ^ flip
                counts[leaving] -= 1
                counts[entering] += 1
                below += (entering < level) - (leaving < level)
            while below > rank:
                level -= 1
                below -= counts[level]
            while below + counts[level] <= rank:
                below += counts[level]
                level += 1
            out[at] = level ^ flip


cdef void select(Walk* walk, const char** taps, Strided target) noexcept nogil:
    cdef const Job* job = <Job*>walk
    cdef int kind = type_of(walk.args[<int>X].kind)
    cdef Py_ssize_t size = walk.outputs * walk.grid.lines.item
    cdef char* out = target.data if is_plain(walk, Y) and size >= TILE_BYTES else walk.raw
    size = max(size, <Py_ssize_t>TILE_BYTES)
    if job.params.way == BY_HISTOGRAM:
        slide_histogram(job, <const uint8_t**>taps, 128 * (kind == t.INT8), <uint8_t*>out)
    elif kind == t.UINT8:
        select_typed(t.UINT8, job, taps, size, out)
    elif kind == t.UINT16:
        select_typed(t.UINT16, job, taps, size, out)
    elif kind == t.FLOAT32:
        select_typed(t.FLOAT32, job, taps, size, out)
    elif kind == t.FLOAT64:
        select_typed(t.FLOAT64, job, taps, size, out)
    elif kind == t.INT8:
        select_typed(t.INT8, job, taps, size, out)
    elif kind == t.INT16:
        select_typed(t.INT16, job, taps, size, out)
    elif kind == t.INT32:
        select_typed(t.INT32, job, taps, size, out)
    elif kind == t.UINT32:
        select_typed(t.UINT32, job, taps, size, out)
    else:
        select_typed(t.INT64, job, taps, size, out)
    if out != target.data:
        deliver_cells(walk, out, target)


cdef const char* stage(Walk* walk, Py_ssize_t plane, Py_ssize_t row, char* line) noexcept nogil:
    fetch_cells(walk, plane, row, line)
    check(walk, line, True)
    extend(walk, walk.grid.lines.item, line)
    return line


cdef void task(const void* given, const t.Tensor* args, Py_ssize_t index, const Worker* worker) noexcept nogil:
    cdef const Params* params = <const Params*>given
    cdef Job job
    if not start_walk(&job.walk, &params.grid, args, index, worker.scratch):
        return
    job.params = params
    if params.way == BY_NETWORK:
        job.wires = take_lines(&job.walk, t.ceil_div(params.taps * TILE_BYTES, params.grid.lines.pitch))
        job.wires -= params.grid.lines.margin
    walk_windows(&job.walk, params.taps, stage, select)


def ranks(dict grid, str way, Py_ssize_t taps, Py_ssize_t rank, Py_ssize_t steps):
    cdef Kernel kernel = new_kernel(task, NULL, sizeof(Params))
    cdef Params* params = <Params*>kernel.data
    set_grid(kernel, &params.grid, grid)
    params.way = ("network", "histogram", "nine").index(way)
    params.taps, params.rank, params.steps = taps, rank, steps
    return kernel
