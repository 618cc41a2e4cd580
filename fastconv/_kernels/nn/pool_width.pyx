# variants: float32 float64
"""Max and average pooling, with lanes along the width."""

from libc.math cimport INFINITY

from fastconv._kernels.nn.pool_boxes cimport (
    VECTORS, Mean, PoolParams, input_of, is_general, mean_of, rows_of, store_mean,
)
from fastconv._kernels.nn.pool_sums cimport CHAIN, WindowCells, joined, neutral, overflowed, set_aside, set_steps
from fastconv._kernels.nn.pooling cimport ZEROS_ARG, counted_along, counted_rows
from fastconv._kernels.primitives.copy cimport elements, planar, row_of
from fastconv._kernels.primitives.epilogue cimport writes_directly
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved
from fastconv._kernels.runtime.window cimport Axis, Window
from fastconv._kernels.simd cimport (
    LANES, lane, lane_sum, load, load_alternate, load_some, nearest, real, splat, store, store_some, vec,
)

cdef Primitives primitives = primitives_of(__name__)


cdef inline void reduce_columns(bint largest, bint general, int vectors, Py_ssize_t count, const WindowCells* cells,
                                real scale, real start, Py_ssize_t column, real* line) noexcept nogil:
    """`count` is LANES, unless there is one partial vector."""
    cdef vec[VECTORS] totals, earlier
    cdef vec value
    cdef const real* row
    cdef Py_ssize_t d, h, rows = 0
    cdef int v
    for v in range(vectors):
        totals[v], earlier[v] = splat(start), splat(0)
    for d in range(cells.depth):
        for h in range(cells.height):
            row = <const real*>(cells.first + d * cells.depth_step + h * cells.height_step) + column
            for v in range(vectors):
                value = load_some(row + v * LANES, count)
                totals[v] = joined(largest, totals[v], value if largest else value * splat(scale))
            rows += 1
            if general and rows % CHAIN == 0:
                for v in range(vectors):
                    set_aside(&earlier[v], &totals[v])
    for v in range(vectors):
        store_some(line + column + v * LANES, earlier[v] + totals[v] if general else totals[v], count)


cdef inline void reduce_rows(bint largest, bint general, const Mean* mean, const WindowCells* cells,
                             real* line) noexcept nogil:
    cdef Py_ssize_t column = 0
    cdef real start = -INFINITY if largest else 0, scale = mean.scale if general else 1
    if general and mean.zeros != NULL:
        start = -mean.zeros[0] * (cells.depth * cells.height)
    while column + VECTORS * LANES <= cells.width:
        reduce_columns(largest, general, VECTORS, LANES, cells, scale, start, column, line)
        column += VECTORS * LANES
    while column < cells.width:
        reduce_columns(largest, general, 1, cells.width - column, cells, scale, start, column, line)
        column += LANES


cdef inline void finish_line(const Mean* mean, vec total, Py_ssize_t at, Py_ssize_t count, real* y) noexcept nogil:
    cdef vec divisor = splat(mean.divisor)
    if mean.columns != NULL:
        divisor *= load_some(mean.columns + at, count)
    if mean.zeros == NULL:
        store_mean(mean, y + at, total / divisor, count)
    else:
        store_some(y + at, nearest(total / divisor) + splat(mean.zeros[0]), count)


cdef inline vec join_taps(bint largest, int stride, const real* line, Py_ssize_t taps, Py_ssize_t gap) noexcept nogil:
    cdef vec total = load(line) if stride == 1 else load_alternate(line)
    cdef Py_ssize_t _
    for _ in range(1, taps):
        line += gap
        total = joined(largest, total, load(line) if stride == 1 else load_alternate(line))
    return total


cdef inline void slide_line(bint largest, bint general, int stride, const Mean* mean, const Axis* along,
                            const real* line, Py_ssize_t outputs, real* y) noexcept nogil:
    """For a literal stride of 1 or 2."""
    cdef Py_ssize_t i, tap, taps = along.kernel
    cdef vec total, earlier
    for i in range(ceil_div(outputs, LANES)):
        if largest:
            store_some(y + i * LANES, join_taps(True, stride, line, taps, along.dilation), outputs - i * LANES)
        elif general:
            total, earlier, tap = splat(0), splat(0), 0
            while tap < taps:
                total += join_taps(False, stride, line + tap, min(<Py_ssize_t>CHAIN, taps - tap), 1)
                tap += CHAIN
                if tap % (CHAIN * CHAIN) == 0:
                    set_aside(&earlier, &total)
            finish_line(mean, earlier + total, i * LANES, outputs - i * LANES, y)
        else:
            total = join_taps(False, stride, line, taps, 1)
            store_some(y + i * LANES, total / splat(mean.divisor), outputs - i * LANES)
        line += stride * LANES


cdef inline real joined_scalar(bint largest, real total, real value) noexcept nogil:
    return lane(joined(True, splat(total), splat(value)), 0) if largest else total + value


cdef inline void step_line(bint largest, bint general, const Mean* mean, const Axis* along, const real* line,
                           Py_ssize_t outputs, real* y) noexcept nogil:
    """One output at a time, with lanes along its window if that is wide."""
    cdef Py_ssize_t i, tap, whole = along.kernel // LANES if along.dilation == 1 else 0
    cdef real result
    cdef vec total, earlier
    for i in range(outputs):
        result = lane(neutral(largest), 0)
        for tap in range(whole * LANES, along.kernel):
            result = joined_scalar(largest, result, line[tap * along.dilation if largest else tap])
        if whole:
            total, earlier = load(line), splat(0)
            for tap in range(1, whole):
                if general and tap % CHAIN == 0:
                    set_aside(&earlier, &total)
                total = joined(largest, total, load(line + tap * LANES))
            if largest:
                for tap in range(LANES):
                    result = joined_scalar(True, result, lane(total, tap))
            else:
                result += lane_sum(earlier + total)
        if largest:
            y[i] = result
        elif general:
            finish_line(mean, splat(result), i, 1, y)
        else:
            y[i] = result / mean.divisor
        line += along.stride


cdef inline void pool_plane(bint largest, bint general, const PoolParams* job, Mean* mean, const Window* window,
                            const Box* box, const Box* region, const Tensor* x, Py_ssize_t d, real* lines, real* y,
                            Py_ssize_t y_step) noexcept nogil:
    """First down the rows of each window, into lines that hold the padding already; then along these."""
    cdef const Axis* along = &window.axis[2]
    cdef Py_ssize_t before = region.start[WIDTH] - (box.start[WIDTH] * along.stride - along.pad)
    cdef Py_ssize_t i, rows, h = box.start[HEIGHT], end = h + box.count[HEIGHT], outputs = box.count[WIDTH]
    cdef WindowCells cells
    set_steps(&cells, window, x)
    cells.width = region.count[WIDTH]
    while h < end:
        rows = min(job.rows, end - h)
        for i in range(rows):
            cells.first = rows_of(window, x, region, d, h + i, &cells)
            reduce_rows(largest, general, mean, &cells, lines + i * job.pitch + before)
        for i in range(rows):
            if general and mean.columns != NULL:
                mean.divisor = counted_rows(&job.counted, window, d, h + i)
            if job.stepping:
                step_line(largest, general, mean, along, lines + i * job.pitch, outputs, y)
            elif along.stride == 1:
                slide_line(largest, general, 1, mean, along, lines + i * job.pitch, outputs, y)
            else:
                slide_line(largest, general, 2, mean, along, lines + i * job.pitch, outputs, y)
            y += y_step
        h += rows


cdef void pool_planes(const Call* call, const Box* box, const Box* region, const Tensor* x, const Tensor* sums,
                      char* scratch, bint again) noexcept nogil:
    cdef PoolParams job = (<const PoolParams*>call.job)[0]
    cdef Window window = call.window[0]
    cdef Mean mean = mean_of(call, box, again)
    cdef Tensor image = x[0]
    cdef real* lines = <real*>(scratch + job.lines)
    cdef real* columns = <real*>(scratch + job.columns)
    cdef real* y
    cdef Py_ssize_t n, c, d, y_step = elements(sums, HEIGHT), rows = window.axis[0].kernel * window.axis[1].kernel
    for n in range(job.rows * job.pitch // LANES):
        store(lines + n * LANES, neutral(job.largest))
    mean.divisor = rows * window.axis[2].kernel
    if not job.counted.all:
        mean.columns = columns
        for n in range(box.count[WIDTH]):
            columns[n] = counted_along(&job.counted, &window, 2, box.start[WIDTH] + n)
    for n in range(box.count[BATCH]):
        for c in range(box.count[CHANNEL]):
            image.data = x.data + n * x.step[BATCH] + c * x.step[CHANNEL]
            if mean.zeros != NULL:
                mean.zeros = <const real*>call.own[<int>ZEROS_ARG].data + box.start[CHANNEL] + c
            for d in range(box.start[DEPTH], box.start[DEPTH] + box.count[DEPTH]):
                y = row_of(sums, n, d - box.start[DEPTH], 0) + c * elements(sums, CHANNEL)
                if job.largest:
                    pool_plane(True, False, &job, &mean, &window, box, region, &image, d, lines, y, y_step)
                elif is_general(&mean, &window):
                    pool_plane(False, True, &job, &mean, &window, box, region, &image, d, lines, y, y_step)
                else:
                    pool_plane(False, False, &job, &mean, &window, box, region, &image, d, lines, y, y_step)


cdef void width_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef const PoolParams* job = <const PoolParams*>call.job
    cdef Box region = input_of(call.window, box)
    cdef Tensor source = moved(&call.x, region.start), x = source, sums = moved(&call.y, box.start)
    if not job.in_place:
        x = planar(<real*>(scratch + job.staged), region.count, region.count[WIDTH])
        primitives.copy(&x, &source, region.count)
    if not writes_directly(call, WIDTH, box.count[WIDTH]):
        sums = planar(<real*>(scratch + job.sums), box.count, box.count[WIDTH])
    pool_planes(call, box, &region, &x, &sums, scratch, False)
    if not job.largest and call.own[<int>ZEROS_ARG].data == NULL and overflowed():
        pool_planes(call, box, &region, &x, &sums, scratch, True)
    primitives.epilogue(call, box, &sums, 0)


def kernel(PoolParams job):
    return box_kernel(width_block, &job, sizeof(PoolParams))
