"""Max and average pooling, with lanes along channels or along the width."""

from libc.math cimport INFINITY

from fastconv._kernels.copy cimport channels_last, copy_t, elements, has_lanes, planar, row_of
from fastconv._kernels.pooling cimport clipped
from fastconv._kernels.program cimport Call
from fastconv._kernels.simd cimport (
    LANES, at_least, is_nan, lane, less, load, load_alternate, load_some, real, select, sibling, splat,
    store, store_part, store_some, vec,
)
from fastconv._kernels.tensor cimport (
    AXES, BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved, round_up,
)
from fastconv._kernels.window cimport Axis, Window, region_of

cdef copy_t copy = <copy_t>sibling(__name__, "copy", "copy")

cdef enum:
    RUN = 256  # a window's rows are summed in runs of this many cells, which keeps long sums accurate
    VECTORS = 4

cdef struct Job:
    bint largest    # or the mean
    bint winners    # in place of the largest value, its number among the window's cells
    bint in_place   # x is read where it is
    bint piecewise  # windows are too large to stage whole
    bint stepping   # along a line, outputs are computed one at a time
    double taps
    Py_ssize_t rows, pitch            # lines that are reduced at a time, and the elements of each
    Py_ssize_t staged, lines, sums    # byte offsets in scratch

cdef struct Cells:
    # The part of one window that is not padding.
    const char* first
    Py_ssize_t depth, height, width


cdef inline vec neutral(bint largest) noexcept nogil:
    return splat(-INFINITY if largest else 0)


cdef inline vec joined(bint largest, vec total, vec value) noexcept nogil:
    return select(is_nan(value), value, at_least(total, value)) if largest else total + value


cdef inline vec finished(bint largest, vec total, const Job* job) noexcept nogil:
    return total if largest else total / splat(job.taps)


cdef inline Box input_of(const Window* window, const Box* outputs) noexcept nogil:
    """What a box of outputs reads, less the padding."""
    cdef Box region = region_of(window, outputs)
    cdef Py_ssize_t end
    cdef int i
    for i in range(3):
        end = min(region.start[DEPTH + i] + region.count[DEPTH + i], window.axis[i].size)
        region.start[DEPTH + i] = max(0, region.start[DEPTH + i])
        region.count[DEPTH + i] = max(0, end - region.start[DEPTH + i])
    return region


cdef inline const char* rows_of(const Window* window, const Tensor* x, const Box* region, Py_ssize_t d,
                                Py_ssize_t h, Cells* cells) noexcept nogil:
    """The first input row of output row (d, h). `x` starts at `region`."""
    d = clipped(&window.axis[0], d, &cells.depth) - region.start[DEPTH]
    h = clipped(&window.axis[1], h, &cells.height) - region.start[HEIGHT]
    return x.data + d * x.step[DEPTH] + h * x.step[HEIGHT]


cdef inline void add_run(bint largest, int vectors, Py_ssize_t channels, const char* x, Py_ssize_t step,
                         Py_ssize_t count, vec* totals) noexcept nogil:
    cdef vec run[VECTORS]
    cdef Py_ssize_t _
    cdef int v
    for v in range(vectors):
        run[v] = totals[v] if largest else splat(0)
    for _ in range(count):
        for v in range(vectors):
            run[v] = joined(largest, run[v], load_some(<const real*>x + v * LANES, channels))
        x += step
    for v in range(vectors):
        totals[v] = run[v] if largest else totals[v] + run[v]


cdef inline void pool_vectors(bint largest, int vectors, Py_ssize_t channels, const Job* job, const Tensor* x,
                              const Cells* cells, Py_ssize_t channel, real* y) noexcept nogil:
    """`channels` is LANES, unless there is one partial vector."""
    cdef vec totals[VECTORS]
    cdef Py_ssize_t d, h, w
    cdef const char* row
    cdef int v
    for v in range(vectors):
        totals[v] = neutral(largest)
    for d in range(cells.depth):
        for h in range(cells.height):
            row = <const char*>(<const real*>cells.first + channel) + d * x.step[DEPTH] + h * x.step[HEIGHT]
            w = 0
            while not largest and w + RUN < cells.width:
                add_run(largest, vectors, channels, row + w * x.step[WIDTH], x.step[WIDTH], RUN, totals)
                w += RUN
            add_run(largest, vectors, channels, row + w * x.step[WIDTH], x.step[WIDTH], cells.width - w, totals)
    for v in range(vectors):
        store_some(y + channel + v * LANES, finished(largest, totals[v], job), channels)


cdef inline void contest_run(Py_ssize_t channels, const char* x, Py_ssize_t step, Py_ssize_t count, vec* cell,
                             vec* best, vec* winner) noexcept nogil:
    """As in PyTorch, the first largest cell wins, or the last NaN."""
    cdef Py_ssize_t i
    cdef vec value
    for i in range(count):
        value = load_some(<const real*>(x + i * step), channels)
        winner[0] = select(less(best[0], value) | is_nan(value), cell[0], winner[0])
        best[0] = joined(True, best[0], value)
        cell[0] += splat(1)


cdef inline void find_winners(const Tensor* x, const Cells* cells, Py_ssize_t channels, real* y) noexcept nogil:
    cdef Py_ssize_t v, d, h
    cdef vec cell, best, winner
    for v in range(ceil_div(channels, LANES)):
        cell, best, winner = splat(0), neutral(True), splat(0)
        for d in range(cells.depth):
            for h in range(cells.height):
                contest_run(channels - v * LANES, cells.first + v * sizeof(vec) + d * x.step[DEPTH]
                            + h * x.step[HEIGHT], x.step[WIDTH], cells.width, &cell, &best, &winner)
        store_some(y + v * LANES, winner, channels - v * LANES)


cdef void pool_piecewise(const Job* job, const Tensor* x, const Cells* cells, Py_ssize_t channels, real* y,
                         real* buffer) noexcept nogil:
    """The same sums as `pool_vectors`, with each run staged by itself."""
    cdef Py_ssize_t count[AXES]
    cdef Py_ssize_t v, d, h, piece
    cdef Tensor source = x[0], staged
    cdef vec total, cell, winner
    count[BATCH] = count[DEPTH] = count[HEIGHT] = 1
    for v in range(ceil_div(channels, LANES)):
        count[CHANNEL] = min(<Py_ssize_t>LANES, channels - v * LANES)
        total, cell, winner = neutral(job.largest), splat(0), splat(0)
        for d in range(cells.depth):
            for h in range(cells.height):
                for piece in range(ceil_div(cells.width, RUN)):
                    count[WIDTH] = min(<Py_ssize_t>RUN, cells.width - piece * RUN)
                    source.data = (<char*>cells.first + v * LANES * x.step[CHANNEL] + d * x.step[DEPTH]
                                   + h * x.step[HEIGHT] + piece * RUN * x.step[WIDTH])
                    staged = channels_last(buffer, count, LANES)
                    copy(&staged, &source, count)
                    if job.largest:
                        contest_run(count[CHANNEL], staged.data, sizeof(vec), count[WIDTH], &cell, &total, &winner)
                    else:
                        add_run(False, 1, count[CHANNEL], staged.data, sizeof(vec), count[WIDTH], &total)
        store_part(y + v * LANES, winner if job.winners else finished(job.largest, total, job), count[CHANNEL])


cdef inline void pool_pixel(bint largest, const Job* job, const Tensor* x, const Cells* cells,
                            Py_ssize_t channels, real* y) noexcept nogil:
    cdef Py_ssize_t channel = 0
    while channel + VECTORS * LANES <= channels:
        pool_vectors(largest, VECTORS, LANES, job, x, cells, channel, y)
        channel += VECTORS * LANES
    if channel + 2 * LANES <= channels:
        pool_vectors(largest, 2, LANES, job, x, cells, channel, y)
        channel += 2 * LANES
    while channel < channels:
        pool_vectors(largest, 1, channels - channel, job, x, cells, channel, y)
        channel += LANES


cdef void channels_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef Job job = (<const Job*>call.job)[0]
    cdef Window window = call.window[0]
    cdef Box region = input_of(&window, box)
    cdef Tensor source = moved(&call.x, region.start), x = source, y = moved(&call.y, box.start), sums = y
    cdef Py_ssize_t n, d, h, w, channels = box.count[CHANNEL]
    cdef const char* row
    cdef real* result
    cdef Cells cells
    if not (job.in_place or job.piecewise):
        x = channels_last(<real*>(scratch + job.staged), region.count, round_up(channels, LANES))
        copy(&x, &source, region.count)
    if not has_lanes(&y, CHANNEL, channels):
        sums = channels_last(<real*>(scratch + job.sums), box.count, channels)
    for n in range(box.count[BATCH]):
        for d in range(box.count[DEPTH]):
            for h in range(box.count[HEIGHT]):
                row = n * x.step[BATCH] + rows_of(&window, &x, &region, box.start[DEPTH] + d,
                                                  box.start[HEIGHT] + h, &cells)
                for w in range(box.count[WIDTH]):
                    cells.first = row + x.step[WIDTH] * (clipped(&window.axis[2], box.start[WIDTH] + w, &cells.width)
                                                         - region.start[WIDTH])
                    result = row_of(&sums, n, d, h) + w * elements(&sums, WIDTH)
                    if job.piecewise:
                        pool_piecewise(&job, &x, &cells, channels, result, <real*>(scratch + job.staged))
                    elif job.winners:
                        find_winners(&x, &cells, channels, result)
                    elif job.largest:
                        pool_pixel(True, &job, &x, &cells, channels, result)
                    else:
                        pool_pixel(False, &job, &x, &cells, channels, result)
    if sums.data != y.data:
        copy(&y, &sums, box.count)


cdef inline void reduce_columns(bint largest, int vectors, Py_ssize_t count, const Tensor* x, const Cells* cells,
                                Py_ssize_t column, real* line) noexcept nogil:
    """`count` is LANES, unless there is one partial vector."""
    cdef vec totals[VECTORS]
    cdef const real* row
    cdef Py_ssize_t d, h
    cdef int v
    for v in range(vectors):
        totals[v] = neutral(largest)
    for d in range(cells.depth):
        for h in range(cells.height):
            row = <const real*>(cells.first + d * x.step[DEPTH] + h * x.step[HEIGHT]) + column
            for v in range(vectors):
                totals[v] = joined(largest, totals[v], load_some(row + v * LANES, count))
    for v in range(vectors):
        store_some(line + column + v * LANES, totals[v], count)


cdef inline void reduce_rows(bint largest, const Tensor* x, const Cells* cells, real* line) noexcept nogil:
    cdef Py_ssize_t column = 0
    while column + VECTORS * LANES <= cells.width:
        reduce_columns(largest, VECTORS, LANES, x, cells, column, line)
        column += VECTORS * LANES
    while column < cells.width:
        reduce_columns(largest, 1, cells.width - column, x, cells, column, line)
        column += LANES


cdef inline void slide_line(bint largest, int stride, const Job* job, Py_ssize_t taps, const real* line,
                            Py_ssize_t outputs, real* y) noexcept nogil:
    """For a literal stride of 1 or 2."""
    cdef Py_ssize_t i, tap
    cdef vec total
    for i in range(ceil_div(outputs, LANES)):
        total = load(line) if stride == 1 else load_alternate(line)
        for tap in range(1, taps):
            total = joined(largest, total, load(line + tap) if stride == 1 else load_alternate(line + tap))
        store_some(y + i * LANES, finished(largest, total, job), outputs - i * LANES)
        line += stride * LANES


cdef inline real joined_scalar(bint largest, real total, real value) noexcept nogil:
    return lane(joined(True, splat(total), splat(value)), 0) if largest else total + value


cdef inline void step_line(bint largest, Py_ssize_t stride, const Job* job, Py_ssize_t taps, const real* line,
                           Py_ssize_t outputs, real* y) noexcept nogil:
    """One output at a time, with lanes along its window if that is wide."""
    cdef Py_ssize_t i, tap, whole = taps // LANES
    cdef real result
    cdef vec total
    for i in range(outputs):
        result = lane(neutral(largest), 0)
        if whole:
            total = load(line)
            for tap in range(1, whole):
                total = joined(largest, total, load(line + tap * LANES))
            for tap in range(LANES):
                result = joined_scalar(largest, result, lane(total, tap))
        for tap in range(whole * LANES, taps):
            result = joined_scalar(largest, result, line[tap])
        y[i] = result if largest else result / <real>job.taps
        line += stride


cdef inline void pool_plane(bint largest, const Job* job, const Window* window, const Box* box, const Box* region,
                            const Tensor* x, Py_ssize_t d, real* lines, real* y, Py_ssize_t y_step) noexcept nogil:
    """First down the rows of each window, into lines that hold the padding already; then along these."""
    cdef const Axis* along = &window.axis[2]
    cdef Py_ssize_t before = region.start[WIDTH] - (box.start[WIDTH] * along.stride - along.pad)
    cdef Py_ssize_t i, rows, h = 0, outputs = box.count[WIDTH]
    cdef Cells cells
    cells.width = region.count[WIDTH]
    while h < box.count[HEIGHT]:
        rows = min(job.rows, box.count[HEIGHT] - h)
        for i in range(rows):
            cells.first = rows_of(window, x, region, d, box.start[HEIGHT] + h + i, &cells)
            reduce_rows(largest, x, &cells, lines + i * job.pitch + before)
        for i in range(rows):
            if job.stepping:
                step_line(largest, along.stride, job, along.kernel, lines + i * job.pitch, outputs, y)
            elif along.stride == 1:
                slide_line(largest, 1, job, along.kernel, lines + i * job.pitch, outputs, y)
            else:
                slide_line(largest, 2, job, along.kernel, lines + i * job.pitch, outputs, y)
            y += y_step
        h += rows


cdef void width_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef Job job = (<const Job*>call.job)[0]
    cdef Window window = call.window[0]
    cdef Box region = input_of(&window, box)
    cdef Tensor source = moved(&call.x, region.start), x = source, y = moved(&call.y, box.start), sums = y, image
    cdef real* lines = <real*>(scratch + job.lines)
    cdef real* result
    cdef Py_ssize_t n, c, d
    if not job.in_place:
        x = planar(<real*>(scratch + job.staged), region.count, region.count[WIDTH])
        copy(&x, &source, region.count)
    if not has_lanes(&y, WIDTH, box.count[WIDTH]):
        sums = planar(<real*>(scratch + job.sums), box.count, box.count[WIDTH])
    for n in range(job.rows * job.pitch // LANES):
        store(lines + n * LANES, neutral(job.largest))
    image = x
    for n in range(box.count[BATCH]):
        for c in range(box.count[CHANNEL]):
            image.data = x.data + n * x.step[BATCH] + c * x.step[CHANNEL]
            for d in range(box.count[DEPTH]):
                result = row_of(&sums, n, d, 0) + c * elements(&sums, CHANNEL)
                if job.largest:
                    pool_plane(True, &job, &window, box, &region, &image, box.start[DEPTH] + d, lines, result,
                               elements(&sums, HEIGHT))
                else:
                    pool_plane(False, &job, &window, box, &region, &image, box.start[DEPTH] + d, lines, result,
                               elements(&sums, HEIGHT))
    if sums.data != y.data:
        copy(&y, &sums, box.count)


def channel_lanes(Job job):
    return <size_t>channels_block, (<char*>&job)[:sizeof(Job)]


def width_lanes(Job job):
    return <size_t>width_block, (<char*>&job)[:sizeof(Job)]
