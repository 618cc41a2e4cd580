# variants: float32 float64
"""Moves blocks between arrays and scratch: any strides, any type, with padding. See copy.pxd."""

from fastconv._kernels.primitives.copy cimport constant, copy_t, elements, real_kind, staged_tensor
from fastconv._kernels.primitives.table cimport primitives_in
from fastconv._kernels.runtime.tensor cimport (
    AXES, BATCH, BFLOAT16, BOOL, CHANNEL, DEPTH, FLOAT16, Box, Tensor, ceil_div,
)
from fastconv._kernels.runtime.walk cimport Walk, next_plane, start_walk, swap_axes
from fastconv._kernels.runtime.window cimport CIRCULAR, REFLECT, REPLICATE, ZEROS, Axis, Window
from fastconv._kernels.simd cimport (
    LANES, REAL_BYTES, load, load_alternate, load_part, real, splat, store, store_part, transpose, vec,
)
from fastconv._kernels.simd.convert cimport convert_dense, convert_row, convert_vectors, has_vectors, size_of

cdef enum:
    BUFFER = 2048  # cells that are converted at a time, on their way to another order

ctypedef void (*plane_t)(const Walk* walk) noexcept nogil


cdef inline vec load_spaced(int spacing, const real* source, Py_ssize_t i) noexcept nogil:
    if spacing == 0:
        return splat(source[0])
    if spacing == 1:
        return load(source + i)
    return load_alternate(source + 2 * i)


cdef inline void copy_runs(int spacing, const Walk* walk) noexcept nogil:
    """Dense rows of at least one vector, from a source with a literal `spacing`."""
    cdef Py_ssize_t i, _, last = walk.count[0] - LANES
    cdef Py_ssize_t a_step = walk.a_step[1], b_step = walk.b_step[1]
    cdef char* a = walk.a
    cdef char* b = walk.b
    for _ in range(walk.count[1]):
        i = 0
        while i < last:
            store(<real*>a + i, load_spaced(spacing, <real*>b, i))
            i += LANES
        store(<real*>a + last, load_spaced(spacing, <real*>b, last))
        a += a_step
        b += b_step


cdef void fill_plane(const Walk* walk) noexcept nogil:
    copy_runs(0, walk)


cdef void dense_plane(const Walk* walk) noexcept nogil:
    copy_runs(1, walk)


cdef void alternate_plane(const Walk* walk) noexcept nogil:
    copy_runs(2, walk)


cdef void short_plane(const Walk* walk) noexcept nogil:
    cdef Py_ssize_t row, count = walk.count[0]
    for row in range(walk.count[1]):
        store_part(<real*>(walk.a + row * walk.a_step[1]),
                   load_part(<real*>(walk.b + row * walk.b_step[1]), count), count)


cdef inline void gather_row(Py_ssize_t spacing, real* target, const real* source,
                            Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        target[i] = source[i * spacing]


cdef inline void interleave_colours(real* target, const real* red, const real* green, const real* blue,
                                    Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        target[3 * i], target[3 * i + 1], target[3 * i + 2] = red[i], green[i], blue[i]


cdef void scalar_plane(const Walk* walk) noexcept nogil:
    cdef Py_ssize_t row, i, count = walk.count[0], a_step = walk.a_step[0], b_step = walk.b_step[0]
    cdef char* a = walk.a
    cdef char* b = walk.b
    if walk.count[1] == 3 and a_step == 3 * REAL_BYTES and b_step == walk.a_step[1] == REAL_BYTES:
        interleave_colours(<real*>a, <real*>b, <real*>(b + walk.b_step[1]), <real*>(b + 2 * walk.b_step[1]), count)
        return
    for row in range(walk.count[1]):
        a = walk.a + row * walk.a_step[1]
        b = walk.b + row * walk.b_step[1]
        if a_step == REAL_BYTES and b_step == 3 * REAL_BYTES:  # colour images: worth vectorizing
            gather_row(3, <real*>a, <real*>b, count)
        else:
            for i in range(count):
                (<real*>(a + i * a_step))[0] = (<real*>(b + i * b_step))[0]


cdef inline void transpose_block(Py_ssize_t columns, Py_ssize_t rows, char* a, Py_ssize_t a_step,
                                 const char* b, Py_ssize_t b_step) noexcept nogil:
    cdef vec block[16]
    cdef int i
    for i in range(LANES):
        if rows == LANES:
            block[i] = load(<real*>(b + min(i, columns - 1) * b_step))
        else:
            block[i] = load_part(<real*>(b + min(i, columns - 1) * b_step), rows)
    transpose(block)
    for i in range(LANES):
        if i < rows:
            if columns == LANES:
                store(<real*>(a + i * a_step), block[i])
            else:
                store_part(<real*>(a + i * a_step), block[i], columns)


cdef void transposed_plane(const Walk* walk) noexcept nogil:
    """The target is dense along axis 0, and the source along axis 1. Last blocks overlap their neighbours."""
    cdef Py_ssize_t columns = min(walk.count[0], <Py_ssize_t>LANES), rows = min(walk.count[1], <Py_ssize_t>LANES)
    cdef Py_ssize_t a_step = walk.a_step[1], b_step = walk.b_step[0]
    cdef Py_ssize_t column_blocks = ceil_div(walk.count[0], LANES), row_blocks = ceil_div(walk.count[1], LANES)
    # The side with the longer step is the one in main memory: finish its few rows before moving on.
    cdef bint rows_inner = b_step > a_step
    cdef Py_ssize_t outer, inner, column, row
    cdef char* a
    cdef char* b
    for outer in range(column_blocks if rows_inner else row_blocks):
        for inner in range(row_blocks if rows_inner else column_blocks):
            column = min((outer if rows_inner else inner) * LANES, walk.count[0] - columns)
            row = min((inner if rows_inner else outer) * LANES, walk.count[1] - rows)
            a = walk.a + row * a_step + column * REAL_BYTES
            b = walk.b + column * b_step + row * REAL_BYTES
            if rows == LANES and columns == LANES:
                transpose_block(LANES, LANES, a, a_step, b, b_step)
            else:
                transpose_block(columns, rows, a, a_step, b, b_step)


cdef inline void lengthen_rows(Walk* walk) noexcept nogil:
    """Before a scalar loop, trade a short inner axis for the longest."""
    cdef int axis, longest = 0
    if walk.count[0] < 8:
        for axis in range(1, min(walk.axes, 3)):
            if walk.count[axis] > walk.count[longest]:
                longest = axis
        swap_axes(walk, 0, longest)


cdef plane_t choose_plane(Walk* walk) noexcept nogil:
    cdef int axis
    if walk.a_step[0] == REAL_BYTES and walk.count[0] >= LANES:
        if walk.b_step[0] == REAL_BYTES:
            return dense_plane
        if walk.b_step[0] == 0:
            return fill_plane
        if walk.b_step[0] == 2 * REAL_BYTES:
            return alternate_plane
    if walk.a_step[0] == REAL_BYTES and 2 * walk.count[0] >= LANES:
        if walk.b_step[0] == REAL_BYTES:
            return short_plane
        for axis in range(1, walk.axes):
            if walk.b_step[axis] == REAL_BYTES and 2 * walk.count[axis] >= LANES:
                swap_axes(walk, 1, axis)
                return transposed_plane
    lengthen_rows(walk)
    return scalar_plane


cdef inline void convert_halves(int kind, bint reading, const Walk* walk) noexcept nogil:
    cdef Py_ssize_t row, count = walk.count[0], a_step = walk.a_step[1], b_step = walk.b_step[1]
    cdef char* a = walk.a
    cdef char* b = walk.b
    for row in range(walk.count[1]):
        convert_vectors(kind, reading, a + row * a_step, <real*>(b + row * b_step), count)


cdef void convert_plane(int kind, bint reading, const Walk* walk) noexcept nogil:
    """`a` is of the foreign kind."""
    cdef Py_ssize_t row
    cdef char* a
    cdef char* b
    if has_vectors(kind) and walk.a_step[0] == 2 and walk.b_step[0] == REAL_BYTES and walk.count[0] >= LANES:
        if reading and kind == FLOAT16:
            convert_halves(FLOAT16, True, walk)
        elif reading:
            convert_halves(BFLOAT16, True, walk)
        elif kind == FLOAT16:
            convert_halves(FLOAT16, False, walk)
        else:
            convert_halves(BFLOAT16, False, walk)
        return
    for row in range(walk.count[1]):
        a, b = walk.a + row * walk.a_step[1], walk.b + row * walk.b_step[1]
        if reading and kind == BOOL and walk.a_step[0] == 1 and walk.b_step[0] == REAL_BYTES:
            convert_dense(BOOL, True, a, <real*>b, walk.count[0])
        elif reading:
            convert_row(kind, True, a, walk.a_step[0], b, walk.b_step[0], walk.count[0])
        else:
            convert_row(kind, False, a, walk.a_step[0], b, walk.b_step[0], walk.count[0])


cdef void convert_buffered(int kind, bint reading, const Walk* walk) noexcept nogil:
    """Convert dense runs, the cells skipped in them too, and leave the change of order to a plain copy."""
    cdef real buffer[BUFFER]
    cdef Py_ssize_t size = size_of(kind), spacing = walk.a_step[0] // size, i, j, span
    cdef Py_ssize_t columns = min(walk.count[0], BUFFER // (spacing * min(walk.count[1], <Py_ssize_t>LANES)))
    cdef Py_ssize_t rows = BUFFER // (columns * spacing)
    cdef Py_ssize_t count[AXES]
    cdef Tensor held = constant(buffer), native = held
    cdef Walk runs
    count[0] = count[1] = count[2] = 1
    held.step[4], native.step[4], native.step[3] = spacing * REAL_BYTES, walk.b_step[0], walk.b_step[1]
    runs.b, runs.a_step[0], runs.a_step[1], runs.b_step[0] = <char*>buffer, size, walk.a_step[1], REAL_BYTES
    for i in range(ceil_div(walk.count[1], rows)):
        for j in range(ceil_div(walk.count[0], columns)):
            count[3], count[4] = min(rows, walk.count[1] - i * rows), min(columns, walk.count[0] - j * columns)
            span = (count[4] - 1) * spacing + 1
            runs.a = walk.a + i * rows * walk.a_step[1] + j * columns * walk.a_step[0]
            runs.count[0], runs.count[1] = span, count[3]
            if walk.a_step[1] == span * size:
                runs.count[0], runs.count[1] = span * count[3], 1
            runs.b_step[1] = held.step[3] = span * REAL_BYTES
            native.data = walk.b + i * rows * walk.b_step[1] + j * columns * walk.b_step[0]
            if reading:
                convert_plane(kind, True, &runs)
                copy(&native, &held, count)
            else:
                copy(&held, &native, count)
                convert_plane(kind, False, &runs)


cdef bint wants_buffer(Walk* walk, int kind, bint reading) noexcept nogil:
    """Whether converting cell by cell would be slower. If so, the walk's planes suit `convert_buffered`."""
    cdef Py_ssize_t size = size_of(kind)
    cdef int axis
    if size > 2 or not (walk.a_step[0] == size or (reading and walk.a_step[0] == 2 * size)):
        return False
    for axis in range(1, walk.axes):
        if walk.b_step[axis] == REAL_BYTES and walk.count[axis] > 1:
            swap_axes(walk, 1, axis)
    if walk.a_step[0] == size and walk.b_step[0] == REAL_BYTES and walk.count[0] >= LANES:
        return False
    return walk.count[0] * walk.count[1] >= 4 * LANES and (
        walk.count[0] >= LANES or walk.a_step[1] == walk.count[0] * size)


cdef void convert(const Tensor* foreign, const Tensor* native, const Py_ssize_t* count,
                  bint reading) noexcept nogil:
    cdef Walk walk
    cdef bint more = start_walk(&walk, foreign, native, count, size_of(foreign.kind))
    cdef bint buffered = more and wants_buffer(&walk, foreign.kind, reading)
    if more and not buffered:
        lengthen_rows(&walk)
    while more:
        if buffered:
            convert_buffered(foreign.kind, reading, &walk)
        else:
            convert_plane(foreign.kind, reading, &walk)
        more = next_plane(&walk)


cdef void copy(const Tensor* target, const Tensor* source, const Py_ssize_t* count) noexcept nogil:
    cdef Walk walk
    cdef plane_t plane
    if source.kind != real_kind():
        convert(source, target, count, True)
    elif target.kind != real_kind():
        convert(target, source, count, False)
    elif start_walk(&walk, target, source, count, REAL_BYTES):
        plane = choose_plane(&walk)
        plane(&walk)
        while next_plane(&walk):
            plane(&walk)


cdef struct StagedRun:
    # `count` staged cells that come from the input at `first`, `first + step` and so on.
    Py_ssize_t first, step, count
    bint is_zero


cdef inline StagedRun next_run(const Axis* axis, int mode, Py_ssize_t at, Py_ssize_t most) noexcept nogil:
    """The longest run, of at most `most` cells, from position `at` of the padded input."""
    cdef StagedRun run
    cdef Py_ssize_t period, end = axis.size
    run.is_zero, run.step = False, axis.spacing
    if 0 <= at < axis.size:
        run.first = at
    elif mode == ZEROS or mode == REPLICATE or axis.size == 1:
        run.is_zero, run.step = mode == ZEROS, 0
        run.first = 0 if at < 0 else axis.size - 1
        end = 0 if at < 0 else at + most * axis.spacing
    else:
        period = axis.size if mode == CIRCULAR else 2 * axis.size - (2 if mode == REFLECT else 0)
        at = (at % period + period) % period
        run.first = at
        if at >= axis.size:
            run.first = period - at - (0 if mode == REFLECT else 1)
            run.step = -axis.spacing
            end = period
    run.count = min(most, end - at if axis.spacing == 1 else ceil_div(end - at, axis.spacing))
    return run


cdef void stage_axis(copy_t move, Py_ssize_t size, int i, Tensor* target, Tensor* source, Py_ssize_t* count,
                     const Window* window, const Box* region, const Tensor* fill, bint is_zero) noexcept nogil:
    """Cut spatial axis `i` into runs, and stage each with the axes after it."""
    cdef const Axis* axis = &window.axis[i]
    cdef char* target_data = target.data
    cdef char* source_data = source.data
    cdef Py_ssize_t segment, done, step = source.step[DEPTH + i], cells = region.count[DEPTH + i]
    cdef StagedRun run
    for segment in range(axis.segments):
        done = 0
        while done < cells:
            run.count, run.is_zero = cells, True
            if not is_zero:
                run = next_run(axis, window.mode, region.start[DEPTH + i] + segment * axis.dilation
                               + done * axis.spacing, cells - done)
                source.data = source_data + run.first * step
                source.step[DEPTH + i] = run.step * step
            target.data = target_data + (segment * axis.segment_step + done * axis.step) * size
            count[DEPTH + i] = run.count
            done += run.count
            if run.is_zero and fill.data == NULL:
                continue
            if i < 2:
                stage_axis(move, size, i + 1, target, source, count, window, region, fill, run.is_zero)
            else:
                move(target, fill if run.is_zero else source, count)
    target.data, source.data, source.step[DEPTH + i] = target_data, source_data, step


cdef void stage_cells(copy_t move, Py_ssize_t size, char* staged, const Tensor* x, const Window* window,
                      const Box* region, const char* fill) noexcept nogil:
    cdef Tensor target = staged_tensor(<real*>staged, window), source = x[0], padding = constant(<real*>fill)
    cdef Box sizes = region[0]
    cdef int axis
    for axis in range(AXES):
        target.step[axis] = elements(&target, axis) * size
    source.data += region.start[BATCH] * x.step[BATCH] + region.start[CHANNEL] * x.step[CHANNEL]
    stage_axis(move, size, 0, &target, &source, sizes.count, window, region, &padding, False)


cdef void stage(real* staged, const Tensor* x, const Window* window, const Box* region,
                const real* fill) noexcept nogil:
    stage_cells(copy, REAL_BYTES, <char*>staged, x, window, region, <const char*>fill)


def fill(capsule):
    """This module's entries in a `Primitives`."""
    table = primitives_in(capsule)
    table.copy, table.stage, table.stage_cells = copy, stage, stage_cells
