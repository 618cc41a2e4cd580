# variants: float32 float64
"""Max and average pooling, with lanes along channels."""

from fastconv._kernels.nn.pool_boxes cimport (
    VECTORS, Mean, PoolParams, input_of, is_general, mean_of, rows_of, store_mean,
)
from fastconv._kernels.nn.pool_sums cimport (
    CHAIN, WindowCells, contest_run, count_runs, joined, neutral, overflowed, reduce_runs, set_aside, set_steps,
)
from fastconv._kernels.nn.pooling cimport ZEROS_ARG, clipped, counted_along, counted_rows
from fastconv._kernels.primitives.copy cimport channels_last, elements, row_of
from fastconv._kernels.primitives.epilogue cimport writes_directly
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport (
    BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved, round_up,
)
from fastconv._kernels.runtime.window cimport Window
from fastconv._kernels.simd cimport LANES, load_some, nearest, real, splat, store_some, vec

cdef Primitives primitives = primitives_of(__name__)


cdef inline void finish_channels(bint largest, bint general, const Mean* mean, const WindowCells* cells, vec total,
                                 Py_ssize_t channel, Py_ssize_t channels, real* y) noexcept nogil:
    cdef vec zero
    if largest:
        store_some(y + channel, total, channels)
    elif not general:
        store_some(y + channel, total / splat(mean.divisor), channels)
    elif mean.zeros == NULL:
        store_mean(mean, y + channel, total / splat(mean.divisor), channels)
    else:
        zero = load_some(mean.zeros + channel, channels)
        total -= zero * splat(cells.depth * cells.height * cells.width)
        store_some(y + channel, nearest(total / splat(mean.divisor)) + zero, channels)


cdef inline void join_run(bint largest, int vectors, Py_ssize_t channels, const char* x, Py_ssize_t step,
                          Py_ssize_t count, real scale, vec* totals) noexcept nogil:
    cdef vec run[VECTORS]
    cdef vec value
    cdef Py_ssize_t _
    cdef int v
    for v in range(vectors):
        run[v] = totals[v] if largest else splat(0)
    for _ in range(count):
        for v in range(vectors):
            value = load_some(<const real*>x + v * LANES, channels)
            run[v] = joined(largest, run[v], value if largest else value * splat(scale))
        x += step
    for v in range(vectors):
        totals[v] = run[v] if largest else totals[v] + run[v]


cdef inline void pool_vectors(bint largest, bint general, int vectors, Py_ssize_t channels, const Mean* mean,
                              const WindowCells* cells, Py_ssize_t channel, real* y) noexcept nogil:
    """`channels` is LANES, unless there is one partial vector."""
    cdef vec[VECTORS] totals, earlier
    cdef Py_ssize_t d, h, chain, chains = 0
    cdef const char* row
    cdef int v
    for v in range(vectors):
        totals[v], earlier[v] = neutral(largest), splat(0)
    for d in range(cells.depth):
        for h in range(cells.height):
            row = <const char*>(<const real*>cells.first + channel) + d * cells.depth_step + h * cells.height_step
            if not general:
                join_run(largest, vectors, channels, row, cells.width_step, cells.width, 1, totals)
                continue
            for chain in range(ceil_div(cells.width, CHAIN)):
                join_run(False, vectors, channels, row + chain * CHAIN * cells.width_step, cells.width_step,
                         min(<Py_ssize_t>CHAIN, cells.width - chain * CHAIN), mean.scale, totals)
                chains += 1
                if chains % CHAIN == 0:
                    for v in range(vectors):
                        set_aside(&earlier[v], &totals[v])
    for v in range(vectors):
        finish_channels(largest, general, mean, cells, earlier[v] + totals[v] if general else totals[v],
                        channel + v * LANES, channels, y)


cdef inline void pool_pixel(bint largest, bint general, const Mean* mean, const WindowCells* cells, Py_ssize_t channels,
                            real* y) noexcept nogil:
    cdef Py_ssize_t channel = 0
    while channel + VECTORS * LANES <= channels:
        pool_vectors(largest, general, VECTORS, LANES, mean, cells, channel, y)
        channel += VECTORS * LANES
    if channel + 2 * LANES <= channels:
        pool_vectors(largest, general, 2, LANES, mean, cells, channel, y)
        channel += 2 * LANES
    while channel < channels:
        pool_vectors(largest, general, 1, channels - channel, mean, cells, channel, y)
        channel += LANES


cdef inline void find_winners(const WindowCells* cells, Py_ssize_t channels, real* y) noexcept nogil:
    cdef Py_ssize_t v, d, h
    cdef vec cell, best, winner
    for v in range(ceil_div(channels, LANES)):
        cell, best, winner = splat(0), neutral(True), splat(0)
        for d in range(cells.depth):
            for h in range(cells.height):
                contest_run(channels - v * LANES, cells.first + v * sizeof(vec) + d * cells.depth_step
                            + h * cells.height_step, cells.width_step, cells.width, cell, &best, &winner)
                cell += splat(cells.width)
        store_some(y + v * LANES, winner, channels - v * LANES)


cdef void pool_piecewise(const PoolParams* job, Mean mean, const Tensor* x, WindowCells cells, Py_ssize_t channels,
                         real* y, real* buffer) noexcept nogil:
    """Each run of a window is staged by itself."""
    cdef Py_ssize_t v, count
    cdef vec total, winner
    for v in range(ceil_div(channels, LANES)):
        count = min(<Py_ssize_t>LANES, channels - v * LANES)
        total = reduce_runs(primitives.copy, job.largest, mean.scale, x, &cells, count, 0, count_runs(&cells), buffer,
                            &winner)
        finish_channels(job.largest, True, &mean, &cells, winner if job.winners else total, v * LANES, count, y)
        cells.first += LANES * x.step[CHANNEL]


cdef void pool_pixels(const Call* call, const Box* box, const Box* region, const Tensor* x, const Tensor* sums,
                      char* scratch, bint again) noexcept nogil:
    cdef PoolParams job = (<const PoolParams*>call.job)[0]
    cdef Window window = call.window[0]
    cdef Mean mean = mean_of(call, box, again)
    cdef Py_ssize_t n, d, h, w, channels = box.count[CHANNEL], x_step = x.step[WIDTH], y_step = elements(sums, WIDTH)
    cdef const char* row
    cdef real* result
    cdef bint general = is_general(&mean, &window)
    cdef double rows
    cdef WindowCells cells
    set_steps(&cells, &window, x)
    for n in range(box.count[BATCH]):
        for d in range(box.start[DEPTH], box.start[DEPTH] + box.count[DEPTH]):
            for h in range(box.start[HEIGHT], box.start[HEIGHT] + box.count[HEIGHT]):
                row = n * x.step[BATCH] + rows_of(&window, x, region, d, h, &cells)
                rows = counted_rows(&job.counted, &window, d, h)
                mean.divisor = rows * window.axis[2].kernel
                result = row_of(sums, n, d - box.start[DEPTH], h - box.start[HEIGHT])
                for w in range(box.start[WIDTH], box.start[WIDTH] + box.count[WIDTH]):
                    cells.first = row + x_step * (clipped(&window.axis[2], w, &cells.width) - region.start[WIDTH])
                    if not job.counted.all:
                        mean.divisor = rows * counted_along(&job.counted, &window, 2, w)
                    if job.piecewise:
                        pool_piecewise(&job, mean, x, cells, channels, result, <real*>(scratch + job.staged))
                    elif job.winners:
                        find_winners(&cells, channels, result)
                    elif job.largest:
                        pool_pixel(True, False, &mean, &cells, channels, result)
                    elif general:
                        pool_pixel(False, True, &mean, &cells, channels, result)
                    else:
                        pool_pixel(False, False, &mean, &cells, channels, result)
                    result += y_step


cdef void channels_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef const PoolParams* job = <const PoolParams*>call.job
    cdef Box region = input_of(call.window, box)
    cdef Tensor source = moved(&call.x, region.start), x = source, sums = moved(&call.y, box.start)
    cdef Py_ssize_t channels = box.count[CHANNEL]
    if not (job.in_place or job.piecewise):
        x = channels_last(<real*>(scratch + job.staged), region.count, round_up(channels, LANES))
        primitives.copy(&x, &source, region.count)
    if not writes_directly(call, CHANNEL, channels):
        sums = channels_last(<real*>(scratch + job.sums), box.count, channels)
    pool_pixels(call, box, &region, &x, &sums, scratch, False)
    if not job.largest and call.own[<int>ZEROS_ARG].data == NULL and overflowed():
        pool_pixels(call, box, &region, &x, &sums, scratch, True)
    primitives.epilogue(call, box, &sums, 0)


def kernel(PoolParams job):
    return box_kernel(channels_block, &job, sizeof(PoolParams))
