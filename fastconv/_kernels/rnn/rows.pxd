# Moves a stream's rows between the caller's sequences and the time loop.

from libc.string cimport memset

from fastconv._kernels.primitives.copy cimport real_kind
from fastconv._kernels.rnn.walk cimport LayerLoop, StreamCursor, length_of, row_in, rows_at, sample_of, step_in, time_of
from fastconv._kernels.runtime.tensor cimport AXES, Tensor, ceil_div
from fastconv._kernels.simd cimport LANES, REAL_BYTES, load, prefetch, real, store

cdef enum:
    # Steps this small are over before a line arrives from memory, so their rows are fetched in advance.
    SMALL_STEP_UNITS = 256
    STEPS_AHEAD = 8

cdef struct Units:
    Py_ssize_t first, last


cdef inline Units units_of(Py_ssize_t width, Py_ssize_t grain, Py_ssize_t index,
                           Py_ssize_t count) noexcept nogil:
    """One of `count` runs of `width` units, cut at multiples of `grain`."""
    if count == 1:
        return Units(0, width)
    cdef Py_ssize_t grains = ceil_div(width, grain)
    return Units(grains * index // count * grain, min(width, grains * (index + 1) // count * grain))


cdef inline void copy_units(real* target, Py_ssize_t target_step, const real* source, Py_ssize_t source_step,
                            Units units) noexcept nogil:
    cdef Py_ssize_t unit = units.first
    if source_step == 1 and target_step == 1:
        while unit + LANES <= units.last:
            store(target + unit, load(source + unit))
            unit += LANES
    while unit < units.last:
        target[unit * target_step] = source[unit * source_step]
        unit += 1


cdef inline char* input_at(const StreamCursor* walk, Py_ssize_t step, Py_ssize_t row) noexcept nogil:
    cdef const Tensor* x = &walk.job.x
    return x.data + time_of(walk, step, row) * x.step[0] + sample_of(walk, row) * x.step[1]


cdef inline void stage_row(const LayerLoop* job, real* staged, char* source) noexcept nogil:
    cdef Tensor given, wanted
    cdef Py_ssize_t count[AXES]
    cdef int axis
    if job.x.kind == real_kind():
        copy_units(staged, 1, <const real*>source, job.x.step[2] // <Py_ssize_t>REAL_BYTES, Units(0, job.inputs))
        return
    for axis in range(AXES):
        count[axis], given.step[axis], wanted.step[axis] = 1, 0, 0
    count[AXES - 1], given.step[AXES - 1], wanted.step[AXES - 1] = job.inputs, job.x.step[2], REAL_BYTES
    given.data, given.kind, wanted.data, wanted.kind = source, job.x.kind, <char*>staged, real_kind()
    job.copy(&wanted, &given, count)


cdef inline Py_ssize_t stage_inputs(const StreamCursor* walk, Py_ssize_t steps) noexcept nogil:
    """Gather the rows of `x` that this step and the next ones read. Returns their number."""
    cdef const LayerLoop* job = walk.job
    cdef Py_ssize_t step, row, count = 0
    cdef char* source
    for step in range(walk.step, walk.step + steps):
        for row in range(rows_at(walk, step)):
            source = input_at(walk, step, row)
            stage_row(job, walk.staged + count * job.scratch.staged_step, source)
            count += 1
    return count


cdef inline void read_attention(const StreamCursor* walk) noexcept nogil:
    cdef Py_ssize_t row
    if walk.job.attention.data != NULL and not walk.is_closing:
        for row in range(walk.span.rows):
            walk.scores[row] = step_in(walk, &walk.job.attention, walk.step, row)[0]


cdef inline void write_output(const StreamCursor* walk, Py_ssize_t step, Py_ssize_t row, const real* record,
                              Units units) noexcept nogil:
    cdef const LayerLoop* job = walk.job
    copy_units(step_in(walk, &job.y, step, row) + walk.direction * job.y_direction_step, 1, record, 1, units)


cdef inline void clear_padding(const StreamCursor* walk, Py_ssize_t row, Units units) noexcept nogil:
    cdef const LayerLoop* job = walk.job
    cdef Py_ssize_t time, first = walk.direction * job.y_direction_step + units.first
    for time in range(length_of(walk, row), job.steps):
        memset(row_in(walk, &job.y, time, row) + first, 0, (units.last - units.first) * REAL_BYTES)


cdef inline void fetch_row(const StreamCursor* walk, Py_ssize_t row, Units units) noexcept nogil:
    cdef const LayerLoop* job = walk.job
    cdef Py_ssize_t line
    cdef const real* y = step_in(walk, &job.y, walk.step + STEPS_AHEAD, row) + units.first
    cdef const char* x = input_at(walk, walk.step + job.chunk, row)
    for line in range(ceil_div((units.last - units.first) * REAL_BYTES, 64)):
        prefetch(<const char*>(y + walk.direction * job.y_direction_step) + 64 * line)
    for line in range(ceil_div(job.inputs * REAL_BYTES, 64) if job.x.step[2] == REAL_BYTES else 0):
        prefetch(x + 64 * line)


cdef inline void write_outputs(const StreamCursor* walk, Py_ssize_t part) noexcept nogil:
    """Copy the step before to `y`. Here the stores' misses hide behind a product, and hold up no other thread."""
    cdef Units units = units_of(walk.job.size, LANES, part, walk.job.parts)
    cdef Py_ssize_t row
    for row in range(walk.span.rows):
        write_output(walk, walk.step - 1, row, walk.span.old + row * walk.span.record_step, units)
        if walk.span.rows * (walk.job.size + walk.job.inputs) <= SMALL_STEP_UNITS:
            fetch_row(walk, row, units)
