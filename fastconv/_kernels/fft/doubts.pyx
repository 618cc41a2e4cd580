# variants: float64
"""Holds each output of the FFT solver to the size of its own window, the sum of its terms' magnitudes.

`values` has the axes (image, channel, depth, height, width), and is dense along the last. `errors` has a bound for
each block of `steps` outputs. An output is *in doubt* if it is smaller than `gain` times that bound.
"""

from libc.math cimport fabs

from fastconv._kernels.simd cimport (
    LANES,
    REAL_BYTES,
    absolute,
    any_lane,
    ivec,
    lane_sum,
    less,
    less_equal,
    load_some,
    nearest,
    real,
    select,
    splat,
    store_some,
    vec,
)

cdef enum:
    RUN = 256
    FIRST_LOOK = 2  # vectors of terms, after which a window's size is first compared with its limit
    WINDOW_CYCLES = 40
    VECTOR_CYCLES = 3
    GATHER_CYCLES = 24

cdef struct StagedAxis:
    # Of the staged input. Cells outside of `first` to `end` are zero.
    Py_ssize_t stride, dilation, first, end

cdef struct DirectTerms:
    # Along the channels and the three axes, one with several taps last. Steps are in elements.
    const real* x
    const real* w
    Py_ssize_t count[4]
    Py_ssize_t x_step[4]
    Py_ssize_t w_step[4]

cdef real ONES[16]
for lane in range(16):
    ONES[lane] = 1


cdef inline bint snap_run(real* values, const real* errors, bint shared, Py_ssize_t count, real gain) noexcept nogil:
    cdef vec value, whole, error = splat(errors[0])
    cdef ivec doubts = less(error, error)
    cdef Py_ssize_t i = 0
    while i < count:
        if not shared:
            error = load_some(errors + i, count - i)
        value = load_some(values + i, count - i)
        whole = nearest(value) + splat(0)  # never -0
        value = select(less_equal(absolute(value - whole), error), whole, value)
        store_some(values + i, value, count - i)
        if shared and count - i < LANES:  # the lanes past the end are in no doubt
            error = select(less(splat(0), load_some(ONES, count - i)), error, splat(0))
        doubts = doubts | less(absolute(value), error * splat(gain))
        i += LANES
    return any_lane(doubts)


def snap(real[:, :, :, :, :] values, const real[:, :, :, :, :] errors, steps, double gain):
    """Round each value that is within its bound of a whole number. Returns whether any is in doubt."""
    cdef Py_ssize_t depth_step = steps[0], height_step = steps[1], step = steps[2], width = values.shape[4]
    cdef Py_ssize_t run = width if step == 1 else step, image, channel, d, h, block
    cdef bint has_doubts = False
    with nogil:
        for image in range(values.shape[0]):
            for channel in range(values.shape[1]):
                for d in range(values.shape[2]):
                    for h in range(values.shape[3]):
                        for block in range((width + run - 1) // run):
                            has_doubts |= snap_run(
                                &values[image, channel, d, h, block * run],
                                &errors[image, channel, d // depth_step, h // height_step, block],
                                step > 1, min(run, width - block * run), gain)
    return has_doubts


cdef inline vec gathered(const real* p, Py_ssize_t step, Py_ssize_t count) noexcept nogil:
    cdef real cells[16]
    cdef Py_ssize_t i
    if step == 1:
        return load_some(p, count)
    for i in range(LANES):
        cells[i] = p[i * step] if i < count else 0
    return load_some(cells, LANES)


cdef Py_ssize_t resolve(real* value, DirectTerms* terms, real limit) noexcept nogil:
    """Sum one window into `value`, unless its size reaches `limit` first. Returns the vectors that it took."""
    cdef Py_ssize_t x_step = terms.x_step[3], w_step = terms.w_step[3], count = terms.count[3], i, j, k, tap
    cdef Py_ssize_t vectors = 0, next_look = FIRST_LOOK
    cdef vec term, total = splat(0), size = splat(0)
    cdef const real* x
    cdef const real* w
    for i in range(terms.count[0]):
        for j in range(terms.count[1]):
            for k in range(terms.count[2]):
                x = terms.x + i * terms.x_step[0] + j * terms.x_step[1] + k * terms.x_step[2]
                w = terms.w + i * terms.w_step[0] + j * terms.w_step[1] + k * terms.w_step[2]
                tap = 0
                while tap < count:
                    term = gathered(x + tap * x_step, x_step, count - tap)
                    term *= gathered(w + tap * w_step, w_step, count - tap)
                    total, size = total + term, size + absolute(term)
                    tap, vectors = tap + LANES, vectors + 1
                    if vectors == next_look:
                        if lane_sum(size) >= limit:
                            return vectors
                        next_look += next_look // 2
    value[0] = lane_sum(total)
    return vectors


cdef inline Py_ssize_t doubts_in(const real* row, Py_ssize_t first, Py_ssize_t end, real limit,
                                 Py_ssize_t* columns) noexcept nogil:
    """List the columns in doubt, without a branch to mispredict, and count them."""
    cdef Py_ssize_t column, count = 0
    for column in range(first, end):
        columns[count] = column
        count += fabs(row[column]) < limit
    return count


cdef inline void clip(DirectTerms* terms, int place, const StagedAxis* axis, Py_ssize_t output) noexcept nogil:
    """Move to an output's window along one axis, and leave out the taps that meet only zeros."""
    cdef Py_ssize_t start = output * axis.stride, skipped = 0
    if start < axis.first:
        skipped = (axis.first - start + axis.dilation - 1) // axis.dilation
    if start + (terms.count[place] - 1) * axis.dilation >= axis.end:
        terms.count[place] = (axis.end - start + axis.dilation - 1) // axis.dilation
    terms.count[place] -= skipped
    terms.x += (start + skipped * axis.dilation) * terms.x_step[place]
    terms.w += skipped * terms.w_step[place]
    terms.x_step[place] *= axis.dilation


cdef Py_ssize_t settle_run(real* row, const unsigned char* live, Py_ssize_t live_step, Py_ssize_t first, Py_ssize_t end,
                           real limit, const DirectTerms* of_row, int place, const StagedAxis* axis) noexcept nogil:
    """Up to `RUN` outputs of one block. Returns an estimate of the cycles."""
    cdef Py_ssize_t columns[RUN]
    cdef Py_ssize_t i, column, cycles = 0
    cdef DirectTerms terms
    for i in range(doubts_in(row, first, end, limit, columns)):
        column = columns[i]
        if live[column * live_step]:
            terms = of_row[0]
            clip(&terms, place, axis, column)
            cycles += WINDOW_CYCLES + resolve(&row[column], &terms, limit) * (
                VECTOR_CYCLES if terms.x_step[3] == 1 else GATHER_CYCLES)
        else:
            row[column] = 0
    return cycles


def settle(real[:, :, :, :, :] values, const real[:, :, :, :, :] errors, steps, double gain,
           const unsigned char[:, :, :, :, :] live, const real[:, :, :, :, :] x, const real[:, :, :, :, :] w,
           axes, double budget):
    """Sum directly each output in doubt whose window is too small for its bound.

    `x` is the staged input, and `live` says for each group which windows hold more than zeros; their axes are those
    of `values`. `w` is (output, input, *kernel). Returns False, with the work unfinished, once it is set to take
    more than `budget` cycles: a fifth of them may be spent at once, and the rest in step with the outputs.
    """
    cdef Py_ssize_t depth_step = steps[0], height_step = steps[1], step = steps[2], width = values.shape[4]
    cdef Py_ssize_t outputs = values.shape[1] // live.shape[1], image, channel, group, d, h, first, last, end
    cdef int i, inner = 2 if w.shape[4] > 1 else 1 if w.shape[3] > 1 else 0
    cdef int places[3]
    cdef StagedAxis[3] axis = axes
    cdef DirectTerms whole, terms
    cdef const real* error
    cdef double share = 0.8 * budget / values.size
    budget *= 0.2
    whole.count[0] = w.shape[1]
    whole.x_step[0], whole.w_step[0] = x.strides[1] // REAL_BYTES, w.strides[1] // REAL_BYTES
    for i in range(3):
        places[i] = 1 + (i + 2 - inner) % 3
        whole.count[places[i]] = w.shape[2 + i]
        whole.x_step[places[i]] = x.strides[2 + i] // REAL_BYTES
        whole.w_step[places[i]] = w.strides[2 + i] // REAL_BYTES
    with nogil:
        for image in range(values.shape[0]):
            for channel in range(values.shape[1]):
                group = channel // outputs
                whole.x, whole.w = &x[image, group * w.shape[1], 0, 0, 0], &w[channel, 0, 0, 0, 0]
                for d in range(values.shape[2]):
                    for h in range(values.shape[3]):
                        terms, first, end = whole, 0, step
                        clip(&terms, places[0], &axis[0], d)
                        clip(&terms, places[1], &axis[1], h)
                        error = &errors[image, channel, d // depth_step, h // height_step, 0]
                        while first < width and budget >= 0:
                            last = min(first + RUN, end, width)
                            budget += share * (last - first) - settle_run(
                                &values[image, channel, d, h, 0], &live[image, group, d, h, 0], live.strides[4],
                                first, last, gain * error[0], &terms, places[2], &axis[2])
                            first += RUN
                            if first >= end:
                                first, end, error = end, end + step, error + 1
    return budget >= 0
