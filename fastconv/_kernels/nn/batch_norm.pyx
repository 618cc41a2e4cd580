# variants: float32 float64
"""Batch norm with the batch's own statistics: finding them, normalizing with them, and the gradient of both.

Tensors are `real`, with the axes (outer, channel, inner). If `across`, the channels are dense and there is no inner
axis; a row is then one outer index. Otherwise the inner axis is dense, and a row is a piece of it. A task has a slab
of the channels and a part of the rows. It sums in `real` over a few rows, and joins those sums in double.
"""

from libc.math cimport sqrt

from fastconv._kernels.nn.calls cimport share_start
from fastconv._kernels.primitives.copy cimport elements
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker, mirrored
from fastconv._kernels.runtime.tensor cimport Tensor, ceil_div, round_up
from fastconv._kernels.simd cimport (
    LANES, at_least, at_most, lane_sum, less, load, load_part, load_some, real, select, splat, store, store_some,
    unknown, vec,
)

cdef enum:
    SLAB = 512
    PIECE = 512      # elements of a row along the inner axis
    BLOCK_ROWS = 64  # that are summed in `real`, across
    AT_ONCE = 4      # rows

cdef enum:
    # What is done with each element. The first two make totals.
    MOMENTS, SUMS, NORMALIZE, GRADIENT

cdef enum:
    # "other" is an addend going forward, and dy going back. "moments" has rows of doubles: the mean, the unbiased
    # variance, and one over the deviation. The bounds are those of a clip after the norm.
    X_ARG, OTHER_ARG, Y_ARG, MOMENTS_ARG, WEIGHT_ARG, BIAS_ARG, LOW_ARG, HIGH_ARG, PARTIALS_ARG, DWEIGHT_ARG, DBIAS_ARG

ARGS = ("x", "other", "y", "moments", "weight", "bias", "low", "high", "partials", "dweight", "dbias")
#: The most channels of a slab, and the most elements of a row along the inner axis.
LIMITS = SLAB, PIECE
cdef dict KINDS = {"batch_moments": MOMENTS, "normalize": NORMALIZE, "normalize_gradient": GRADIENT}

cdef struct Job:
    int kind
    bint across
    double eps
    Py_ssize_t outer, channels, inner, slab, slabs, parts

cdef struct Line:
    # y = (x - center) * scale + shift, and dx = dy * scale + (x - center) * slope + offset.
    vec center, scale, shift, slope, offset, low, high

cdef struct Rows:
    const real* x
    const real* other
    real* y
    Py_ssize_t x_step, other_step, y_step

cdef struct Slab:
    # Its arrays have a value for each channel, and are set up to a whole vector.
    const Job* job
    const Tensor* args
    Py_ssize_t start, count
    real low, high
    real* center
    real* scale
    real* shift
    real* slope
    real* offset
    double* first   # the mean so far, or the sum of dy
    double* second  # the sum of squares about that mean, or of dy * (x - center)


cdef inline void take(int kind, bint flag, const Line* line, const Rows* rows, Py_ssize_t at, Py_ssize_t row,
                      Py_ssize_t count, vec* first, vec* second) noexcept nogil:
    """One vector. `flag`: there is an addend going forward, or a clip going back."""
    cdef vec deviation = load_some(rows.x + row * rows.x_step + at, count) - line.center, other = splat(0)
    cdef vec value = deviation * line.scale + line.shift
    if kind == MOMENTS:
        first[0] += deviation
        second[0] += deviation * deviation
        return
    if kind != NORMALIZE or flag:
        other = load_some(rows.other + row * rows.other_step + at, count)
    if kind == NORMALIZE:
        value = at_most(at_least(value + other if flag else value, line.low), line.high)
    elif flag:
        other = select(less(line.low, value) & less(value, line.high), other, splat(0))
    if kind == SUMS:
        first[0] += other
        second[0] += other * deviation
        return
    if kind == GRADIENT:
        value = other * line.scale + (deviation * line.slope + line.offset)
    store_some(rows.y + row * rows.y_step + at, value, count)


cdef inline void take_columns(int kind, bint flag, const Slab* slab, const Rows* rows, int height, Py_ssize_t at,
                              Py_ssize_t count) noexcept nogil:
    """Totals pass through `slope` and `offset`, which are not yet in use."""
    cdef Line line
    cdef int row
    line.center, line.scale, line.shift = load(slab.center + at), load(slab.scale + at), load(slab.shift + at)
    line.slope, line.offset = load(slab.slope + at), load(slab.offset + at)
    line.low, line.high = splat(slab.low), splat(slab.high)
    for row in range(height):
        take(kind, flag, &line, rows, at, row, count, &line.slope, &line.offset)
    if kind <= SUMS:
        store(slab.slope + at, line.slope)
        store(slab.offset + at, line.offset)


cdef inline void take_rows(int kind, bint flag, const Slab* slab, Rows* rows, int height) noexcept nogil:
    cdef Py_ssize_t at = 0
    while at + LANES <= slab.count:
        take_columns(kind, flag, slab, rows, height, at, LANES)
        at += LANES
    if at < slab.count:
        take_columns(kind, flag, slab, rows, height, at, slab.count - at)
    rows.x, rows.other = rows.x + height * rows.x_step, rows.other + height * rows.other_step
    rows.y += height * rows.y_step


cdef inline void join(int kind, double* first, double* second, double done, double count, double center, double total,
                      double products) noexcept nogil:
    """Add the totals of `count` terms to those of `done` terms. Moments are about `center`."""
    cdef double rest = total * (1 / count), gap = (center - first[0]) + rest, share = count / (done + count)
    if kind == MOMENTS:
        first[0] += gap * share
        second[0] += (products - total * rest) + gap * gap * (done * share)
    else:
        first[0] += total
        second[0] += products


cdef inline real* element_at(const Tensor* tensor, Py_ssize_t outer, Py_ssize_t channel) noexcept nogil:
    return <real*>(tensor.data + outer * tensor.step[0] + channel * tensor.step[1])


cdef inline Rows rows_at(const Slab* slab, Py_ssize_t outer, Py_ssize_t channel) noexcept nogil:
    """An absent tensor is stood in for by x, and is never touched."""
    cdef const Tensor* x = slab.args + <int>X_ARG
    cdef const Tensor* other = slab.args + <int>OTHER_ARG if slab.args[<int>OTHER_ARG].data else x
    cdef const Tensor* y = slab.args + <int>Y_ARG if slab.args[<int>Y_ARG].data else x
    channel += slab.start
    return Rows(element_at(x, outer, channel), element_at(other, outer, channel), element_at(y, outer, channel),
                elements(x, 0), elements(other, 0), elements(y, 0))


cdef void start_block(int kind, const Slab* slab, const Rows* rows, Py_ssize_t height) noexcept nogil:
    """Moments are taken about the mean of the first rows, which is near enough that their squares do not cancel."""
    cdef Py_ssize_t at = 0, row
    cdef vec total
    height = min(height, AT_ONCE)
    while at < slab.count:
        store(slab.slope + at, splat(0))
        store(slab.offset + at, splat(0))
        if kind == MOMENTS:
            total = splat(0)
            for row in range(unknown(height)):
                total += load_some(rows.x + row * rows.x_step + at, slab.count - at) * splat(1.0 / height)
            store(slab.center + at, total)
        at += LANES


cdef inline void walk_across(int kind, bint flag, Slab slab, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
    cdef Rows rows = rows_at(&slab, start, 0)
    cdef Py_ssize_t i, _, height, done = 0
    while done < end - start:
        height = min(BLOCK_ROWS, end - start - done)
        if kind <= SUMS:
            start_block(kind, &slab, &rows, height)
        for _ in range(unknown(height // AT_ONCE)):
            take_rows(kind, flag, &slab, &rows, AT_ONCE)
        for _ in range(unknown(height % AT_ONCE)):
            take_rows(kind, flag, &slab, &rows, 1)
        for i in range(slab.count if kind <= SUMS else 0):
            join(kind, slab.first + i, slab.second + i, done, height, slab.center[i], slab.slope[i], slab.offset[i])
        done += height


cdef inline void walk_along(int kind, bint flag, Slab slab, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
    cdef Py_ssize_t inner = slab.job.inner, pieces = ceil_div(inner, PIECE), channel, outer, at, stop, count, done, _
    cdef real ones[16]
    cdef real center
    cdef vec first, second
    cdef Line line
    cdef Rows rows
    store(ones, splat(1))
    line.low, line.high = splat(slab.low), splat(slab.high)
    for channel in range(slab.count):
        center, outer, at, done = slab.center[channel], start // pieces, start % pieces * PIECE, 0
        line.scale, line.shift = splat(slab.scale[channel]), splat(slab.shift[channel])
        line.slope, line.offset = splat(slab.slope[channel]), splat(slab.offset[channel])
        for _ in range(end - start):
            rows, count = rows_at(&slab, outer, channel), min(PIECE, inner - at)
            if kind == MOMENTS:
                center = lane_sum(load_some(rows.x + at, count) * splat(1.0 / min(count, LANES)))
            line.center, first, second, stop = splat(center), splat(0), splat(0), at + count
            while at + LANES <= stop:
                take(kind, flag, &line, &rows, at, 0, LANES, &first, &second)
                at += LANES
            if at < stop:
                line.center *= load_part(ones, stop - at)
                take(kind, flag, &line, &rows, at, 0, stop - at, &first, &second)
            if kind <= SUMS:
                join(kind, slab.first + channel, slab.second + channel, done, count, center, lane_sum(first),
                     lane_sum(second))
            done, outer, at = done + count, outer + (stop == inner), 0 if stop == inner else stop


cdef inline void walk_either(int kind, bint flag, const Slab* slab, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
    if slab.job.across:
        walk_across(kind, flag, slab[0], start, end)
    else:
        walk_along(kind, flag, slab[0], start, end)


cdef inline void walk_flagged(int kind, const Slab* slab, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
    if slab.args[<int>(OTHER_ARG if kind == NORMALIZE else LOW_ARG)].data:
        walk_either(kind, True, slab, start, end)
    else:
        walk_either(kind, False, slab, start, end)


cdef inline Py_ssize_t first_row(const Job* job, Py_ssize_t part) noexcept nogil:
    return share_start(part, job.parts, job.outer * ceil_div(job.inner, PIECE))


cdef inline double terms_before(const Job* job, Py_ssize_t part) noexcept nogil:
    cdef Py_ssize_t row = first_row(job, part), pieces = ceil_div(job.inner, PIECE)
    return row // pieces * job.inner + row % pieces * PIECE


cdef inline double* partial_at(const Slab* slab, Py_ssize_t part) noexcept nogil:
    """Its first totals. The second ones are `channels` further on."""
    return <double*>slab.args[<int>PARTIALS_ARG].data + 2 * part * slab.job.channels + slab.start


cdef void join_parts(const Slab* slab) noexcept nogil:
    """Into the first part's totals, and from those the results for each channel."""
    cdef const Job* job = slab.job
    cdef double* moments = <double*>slab.args[<int>MOMENTS_ARG].data + slab.start
    cdef double done = 0, count, squares
    cdef const double* partial
    cdef Py_ssize_t part, i, channels = job.channels
    for part in range(1, job.parts):
        partial, done = partial_at(slab, part), terms_before(job, part)
        count = terms_before(job, part + 1) - done
        for i in range(slab.count):
            join(job.kind, slab.first + i, slab.second + i, done, count, partial[i],
                 0 if job.kind == MOMENTS else partial[i], partial[channels + i])
    count = job.outer * job.inner
    for i in range(slab.count):
        if job.kind == MOMENTS:
            squares = 0 if slab.second[i] < 0 else slab.second[i]
            moments[i], moments[channels + i] = slab.first[i], squares / (count - 1)
            moments[2 * channels + i] = 1 / sqrt(squares / count + job.eps)
        else:
            slab.second[i] -= (moments[i] - <real>moments[i]) * slab.first[i]
            slab.second[i] *= moments[2 * channels + i]
            (<real*>slab.args[<int>DWEIGHT_ARG].data)[slab.start + i] = <real>slab.second[i]
            (<real*>slab.args[<int>DBIAS_ARG].data)[slab.start + i] = <real>slab.first[i]


cdef void find_lines(const Slab* slab, bint has_totals) noexcept nogil:
    """The mean is the center and a small rest, so a large one costs no digits."""
    cdef const double* mean = <const double*>slab.args[<int>MOMENTS_ARG].data + slab.start
    cdef const double* inverse = mean + 2 * slab.job.channels
    cdef const real* weight = <const real*>slab.args[<int>WEIGHT_ARG].data
    cdef const real* bias = <const real*>slab.args[<int>BIAS_ARG].data
    cdef double scale, rest, slope, share = 1.0 / (slab.job.outer * slab.job.inner)
    cdef Py_ssize_t i
    for i in range(slab.count):
        slab.center[i] = <real>mean[i]
        scale, rest = inverse[i] * (weight[slab.start + i] if weight else 1), mean[i] - <real>mean[i]
        slab.scale[i], slab.shift[i] = <real>scale, <real>((bias[slab.start + i] if bias else 0) - rest * scale)
    for i in range(slab.count if has_totals else 0):
        slope = -share * slab.scale[i] * inverse[i] * slab.second[i]
        slab.slope[i] = <real>slope
        slab.offset[i] = <real>(-share * slab.scale[i] * slab.first[i] - (mean[i] - slab.center[i]) * slope)


cdef void run_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    """The rounds make the totals of the parts, join them, and write dx. Normalizing has one."""
    cdef const Job* job = <const Job*>params
    cdef real reals[5 * SLAB]
    cdef Slab slab
    cdef Py_ssize_t i, pitch
    if worker.backwards != (worker.round > 0):
        task = mirrored(task, job.parts * job.slabs, worker.workers)
    cdef Py_ssize_t part = task // job.slabs, start = first_row(job, part), end = first_row(job, part + 1)
    slab.job, slab.args, slab.start = job, args, task % job.slabs * job.slab
    slab.count, slab.first, slab.second = min(job.slab, job.channels - slab.start), NULL, NULL
    if job.kind != NORMALIZE:
        slab.first = partial_at(&slab, 0 if worker.round else part)
        slab.second = slab.first + job.channels
    if worker.round == 1:
        if part == 0:
            join_parts(&slab)
        return
    pitch, slab.low, slab.high = round_up(slab.count, LANES), 0, 0
    for i in range(5 * pitch // LANES):
        store(reals + i * LANES, splat(0))
    slab.center, slab.scale, slab.shift = reals, reals + pitch, reals + 2 * pitch
    slab.slope, slab.offset = reals + 3 * pitch, reals + 4 * pitch
    if args[<int>LOW_ARG].data:
        slab.low, slab.high = (<const double*>args[<int>LOW_ARG].data)[0], (<const double*>args[<int>HIGH_ARG].data)[0]
    if job.kind != MOMENTS:
        find_lines(&slab, worker.round > 0)
    if job.kind == NORMALIZE:
        walk_flagged(NORMALIZE, &slab, start, end)
    elif worker.round:
        walk_flagged(GRADIENT, &slab, start, end)
    else:
        for i in range(slab.count):
            slab.first[i] = slab.second[i] = 0
        if job.kind == MOMENTS:
            walk_either(MOMENTS, False, &slab, start, end)
        else:
            walk_flagged(SUMS, &slab, start, end)


def kernel(str kind, extent, cut, bint across, double eps):
    """`cut` is a `_heuristics.nn.batch_norm.Cut`. Returns the kernel, its rounds, and the bytes of its partials."""
    cdef Kernel result = new_kernel(run_task, NULL, sizeof(Job))
    cdef Job* job = <Job*>result.data
    job.kind, job.across, job.eps = KINDS[kind], across, eps
    result.put(&job.outer, extent[0])
    result.put(&job.channels, extent[1])
    result.put(&job.inner, extent[2])
    result.put(&job.slab, cut.slab)
    result.put(&job.slabs, cut.slabs)
    result.put(&job.parts, cut.parts)
    if job.kind == NORMALIZE:
        return result, 1, 0
    return result, 2 if job.kind == MOMENTS else 3, cut.parts * extent[1] * (2 * sizeof(double))
