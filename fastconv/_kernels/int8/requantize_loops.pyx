# variants: float32
"""Stages 8-bit input for the integer tiles, and turns their sums into results. See requantize.pxd."""

from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t

from fastconv._kernels.int8.requantize cimport (
    BYTES, EXACT, QUANTIZED, REALS, SATURATED, Requantization, multipliers_of, offsets_of, requantization_of,
)
from fastconv._kernels.int8.table cimport int8_in
from fastconv._kernels.primitives.copy cimport channels_last
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.tensor cimport (
    AXES, BATCH, CHANNEL, DEPTH, FLOAT32, HEIGHT, INT8, INT32, SWAPPED, WIDTH, Box, Tensor, ceil_div, moved, round_up,
)
from fastconv._kernels.runtime.walk cimport Walk, next_plane, start_walk, swap_axes
from fastconv._kernels.runtime.window cimport Window
from fastconv._kernels.simd cimport (
    LANES, REAL_BYTES, at_least, at_most, is_nan, load, real, select, splat, store_some, vec,
)
from fastconv._kernels.simd.dots cimport (
    VECTOR_BYTES, byte_row, byte_vec, clamp_bytes, load_bytes, load_row, move_few_bytes, splat_byte, store_bytes,
    store_few_bytes, store_row, sums_to_reals, to_bytes, zip_rows_high, zip_rows_low,
)

cdef Primitives primitives = primitives_of(__name__)

cdef enum:
    SQUARE = 16  # bytes to a side of a transposed block

ctypedef void (*plane_t)(const Walk* walk) noexcept nogil

cdef struct SumRuns:
    # `count` runs of `length` sums, each from channel `first` on. Steps are in bytes.
    Py_ssize_t count, length, first, source_step, target_step
    const char* source
    char* target


cdef inline void move_rows(bint fill, const Walk* walk) noexcept nogil:
    cdef Py_ssize_t i, _, count = walk.count[0], last = count - VECTOR_BYTES
    cdef Py_ssize_t a_step = walk.a_step[1], b_step = walk.b_step[1]
    cdef char* a = walk.a
    cdef const char* b = walk.b
    cdef byte_vec value
    for _ in range(walk.count[1]):
        value = splat_byte(b[0] if fill else 0)
        if last >= 0:
            i = 0
            while i < last:
                store_bytes(a + i, value if fill else load_bytes(b + i))
                i += VECTOR_BYTES
            store_bytes(a + last, value if fill else load_bytes(b + last))
        elif fill:
            store_few_bytes(a, value, count)
        else:
            move_few_bytes(a, b, count)
        a += a_step
        b += b_step


cdef void dense_plane(const Walk* walk) noexcept nogil:
    move_rows(False, walk)


cdef void fill_plane(const Walk* walk) noexcept nogil:
    move_rows(True, walk)


cdef void scalar_plane(const Walk* walk) noexcept nogil:
    cdef Py_ssize_t row, i, count = walk.count[0], a_step = walk.a_step[0], b_step = walk.b_step[0]
    cdef char* a
    cdef const char* b
    for row in range(walk.count[1]):
        a, b = walk.a + row * walk.a_step[1], walk.b + row * walk.b_step[1]
        for i in range(count):
            a[i * a_step] = b[i * b_step]


cdef inline void transpose_block(Py_ssize_t columns, Py_ssize_t rows, char* a, Py_ssize_t a_step, const char* b,
                                 Py_ssize_t b_step) noexcept nogil:
    cdef byte_row block[SQUARE]
    cdef byte_row mixed[SQUARE]
    cdef int i, _
    for i in range(SQUARE):
        block[i] = load_row(b + min(i, columns - 1) * b_step, rows)
    for _ in range(4):
        for i in range(SQUARE // 2):
            mixed[2 * i] = zip_rows_low(block[i], block[i + SQUARE // 2])
            mixed[2 * i + 1] = zip_rows_high(block[i], block[i + SQUARE // 2])
        for i in range(SQUARE):
            block[i] = mixed[i]
    for i in range(rows):
        store_row(a + i * a_step, block[i], columns)


cdef void transposed_plane(const Walk* walk) noexcept nogil:
    """The target is dense along axis 0, and the source along axis 1. Last blocks overlap their neighbours."""
    cdef Py_ssize_t columns = min(walk.count[0], <Py_ssize_t>SQUARE), rows = min(walk.count[1], <Py_ssize_t>SQUARE)
    cdef Py_ssize_t a_step = walk.a_step[1], b_step = walk.b_step[0], i, j, column, row
    cdef Py_ssize_t column_blocks = ceil_div(walk.count[0], SQUARE), row_blocks = ceil_div(walk.count[1], SQUARE)
    cdef bint rows_inner = b_step > a_step
    cdef char* a
    cdef const char* b
    for i in range(column_blocks if rows_inner else row_blocks):
        for j in range(row_blocks if rows_inner else column_blocks):
            column = min((i if rows_inner else j) * SQUARE, walk.count[0] - columns)
            row = min((j if rows_inner else i) * SQUARE, walk.count[1] - rows)
            a, b = walk.a + row * a_step + column, walk.b + column * b_step + row
            if rows == SQUARE and columns == SQUARE:
                transpose_block(SQUARE, SQUARE, a, a_step, b, b_step)
            else:
                transpose_block(columns, rows, a, a_step, b, b_step)


cdef plane_t choose_plane(Walk* walk) noexcept nogil:
    cdef int axis
    if walk.a_step[0] == 1:
        if walk.b_step[0] == 1:
            return dense_plane
        if walk.b_step[0] == 0:
            return fill_plane
        for axis in range(1, walk.axes):
            if walk.b_step[axis] == 1 and min(walk.count[0], SQUARE) * min(walk.count[axis], SQUARE) >= 64:
                swap_axes(walk, 1, axis)
                return transposed_plane
    if walk.count[0] < 8 and walk.count[1] > walk.count[0]:
        swap_axes(walk, 0, 1)
    return scalar_plane


cdef void copy_bytes(const Tensor* target, const Tensor* source, const Py_ssize_t* count) noexcept nogil:
    cdef Walk walk
    cdef plane_t plane
    if start_walk(&walk, target, source, count, 1):
        plane = choose_plane(&walk)
        plane(&walk)
        while next_plane(&walk):
            plane(&walk)


cdef void widen(short* target, const unsigned char* source, Py_ssize_t vectors, int flip) noexcept nogil:
    """The source may be the second half of the target."""
    cdef unsigned char block[64]
    cdef Py_ssize_t i
    cdef int j
    for i in range(vectors):
        store_bytes(block, load_bytes(source + i * VECTOR_BYTES) ^ splat_byte(flip))
        for j in range(VECTOR_BYTES):
            target[i * VECTOR_BYTES + j] = block[j]


cdef void stage_terms(const Call* call, char* staged, Py_ssize_t size, Py_ssize_t cells, const Window* window,
                      const Box* region) noexcept nogil:
    cdef const Requantization* table = requantization_of(call)
    cdef char fill = <char>table.x_zero
    cdef byte_vec flip = splat_byte(table.x_flip)
    cdef Py_ssize_t i, vectors = ceil_div(cells, VECTOR_BYTES)
    cdef char* raw = staged + (size - 1) * round_up(cells, VECTOR_BYTES)
    primitives.stage_cells(copy_bytes, 1, raw, &call.x, window, region, &fill)
    if size == 2:
        widen(<short*>staged, <unsigned char*>raw, vectors, table.x_flip)
    elif table.x_flip:
        for i in range(vectors):
            store_bytes(raw + i * VECTOR_BYTES, load_bytes(raw + i * VECTOR_BYTES) ^ flip)


cdef inline vec real_at(int mode, const Requantization* table, const real* source, const real* multipliers,
                        const real* offsets, int i) noexcept nogil:
    cdef vec value = load(source + i * LANES)
    if mode != QUANTIZED:
        return sums_to_reals(value) * load(multipliers + i * LANES) + load(offsets + i * LANES)
    value = at_most(at_least(value * splat(table.factor), splat(-512)), splat(512))
    return select(is_nan(value), splat(0), value)


cdef inline void convert_runs(int mode, const Call* call, int flip, const SumRuns* given) noexcept nogil:
    """Call with a literal mode: REALS scales sums, BYTES also rounds them, and QUANTIZED rounds reals."""
    cdef Requantization table = requantization_of(call)[0]
    cdef SumRuns runs = given[0]
    cdef const real* multipliers = multipliers_of(call)
    cdef const real* offsets = offsets_of(call)
    cdef const real* source
    cdef char* target
    cdef byte_vec low = splat_byte(table.low), high = splat_byte(table.high), sign = splat_byte(flip), result
    cdef Py_ssize_t run, left, channel, turn = VECTOR_BYTES
    cdef int i, zero = table.y_zero
    cdef vec values[4]
    if turn >= table.channels:
        turn %= table.channels
    for run in range(runs.count):
        source, target = <const real*>(runs.source + run * runs.source_step), runs.target + run * runs.target_step
        channel, left = runs.first, runs.length
        while left > 0:
            for i in range(4):
                values[i] = splat(0)
                if i < 2 or left > 2 * LANES:
                    values[i] = real_at(mode, &table, source, multipliers + channel, offsets + channel, i)
            if mode == REALS:
                for i in range(4):
                    if left > i * LANES:
                        store_some(<real*>target + i * LANES, values[i], left - i * LANES)
            else:
                result = clamp_bytes(to_bytes(values[0], values[1], values[2], values[3], zero), low, high) ^ sign
                if left >= VECTOR_BYTES:
                    store_bytes(target, result)
                else:
                    store_few_bytes(target, result, left)
            source += VECTOR_BYTES
            target += VECTOR_BYTES * (REAL_BYTES if mode == REALS else 1)
            left -= VECTOR_BYTES
            channel += turn
            if channel >= table.channels:
                channel -= table.channels


cdef void convert_box(int mode, const Call* call, const Box* box, const Tensor* sums,
                      const Tensor* target) noexcept nogil:
    """Both tensors are dense along channels. With all channels in the box, runs go on from pixel to pixel."""
    cdef const Requantization* table = requantization_of(call)
    cdef Py_ssize_t n, d, h, size = REAL_BYTES if mode == REALS else 1, lines = box.count[HEIGHT]
    cdef int axis = WIDTH, flip = 128 if call.y.kind == INT8 else 0
    cdef SumRuns runs
    runs.length, runs.first = box.count[CHANNEL], box.start[CHANNEL]
    if runs.length == table.channels and target.step[WIDTH] == runs.length * size:
        runs.length, axis, lines = runs.length * box.count[WIDTH], HEIGHT, 1
    runs.count, runs.source_step, runs.target_step = box.count[axis], sums.step[axis], target.step[axis]
    for n in range(box.count[BATCH]):
        for d in range(box.count[DEPTH]):
            for h in range(lines):
                runs.source = sums.data + n * sums.step[BATCH] + d * sums.step[DEPTH] + h * sums.step[HEIGHT]
                runs.target = target.data + n * target.step[BATCH] + d * target.step[DEPTH] + h * target.step[HEIGHT]
                if mode == BYTES:
                    convert_runs(BYTES, call, flip, &runs)
                elif mode == REALS:
                    convert_runs(REALS, call, flip, &runs)
                else:
                    convert_runs(QUANTIZED, call, flip, &runs)


cdef void round_to_bytes(int mode, const Call* call, const Box* box, const Tensor* sums) noexcept nogil:
    cdef Tensor narrow, y = moved(&call.y, box.start)
    cdef int axis
    if y.step[CHANNEL] == 1 or (box.count[CHANNEL] == 1 and y.step[WIDTH] == 1):
        convert_box(mode, call, box, sums, &y)
        return
    narrow = sums[0]
    for axis in range(AXES):
        narrow.step[axis] //= <Py_ssize_t>REAL_BYTES
    convert_box(mode, call, box, sums, &narrow)
    copy_bytes(&y, &narrow, box.count)


cdef void finish_in_place(const Call* call, const Box* box, const Tensor* sums) noexcept nogil:
    """Apply the post-ops, with the sums standing in for y."""
    cdef Call inner = call[0]
    cdef int axis
    inner.y = sums[0]
    for axis in range(AXES):
        inner.y.data -= box.start[axis] * sums.step[axis]
    primitives.epilogue(&inner, box, sums, 0)


cdef void store_saturated(const int32_t* offsets, const Py_ssize_t* count, const Tensor* sums,
                          const Tensor* y) noexcept nogil:
    """Add an offset to each channel. The int32s of y may have any alignment and byte order."""
    cdef Py_ssize_t at[AXES]
    cdef Py_ssize_t pixel, rest, channel
    cdef const int32_t* source
    cdef char* target
    cdef int32_t total
    cdef int axis, i, swap = 3 if y.kind & SWAPPED else 0
    for pixel in range(count[BATCH] * count[DEPTH] * count[HEIGHT] * count[WIDTH]):
        rest = pixel
        for axis in range(AXES - 1, -1, -1):
            at[axis] = 0 if axis == CHANNEL else rest % count[axis]
            rest //= 1 if axis == CHANNEL else count[axis]
        source, target = <const int32_t*>moved(sums, at).data, moved(y, at).data
        for channel in range(count[CHANNEL]):
            total = <int32_t>min(max(<int64_t>source[channel] + offsets[channel], <int64_t>INT32_MIN),
                                 <int64_t>INT32_MAX)
            for i in range(4):
                target[channel * y.step[CHANNEL] + (i ^ swap)] = (<const char*>&total)[i]


cdef void deliver(const Call* call, const Box* box, real* data, Py_ssize_t pitch) noexcept nogil:
    cdef int mode = requantization_of(call).mode
    cdef Tensor y, sums = channels_last(data, box.count, box.count[CHANNEL])
    sums.step[HEIGHT] = pitch * REAL_BYTES
    sums.step[DEPTH] = sums.step[HEIGHT] * box.count[HEIGHT]
    sums.step[BATCH] = sums.step[DEPTH] * box.count[DEPTH]
    if mode == BYTES:
        round_to_bytes(BYTES, call, box, &sums)
        return
    y = moved(&call.y, box.start)
    if mode == SATURATED or (mode == EXACT and y.kind != INT32):
        store_saturated(<const int32_t*>offsets_of(call) + box.start[CHANNEL], box.count, &sums, &y)
    elif mode == EXACT:
        y.kind = FLOAT32  # a plain copy keeps the bits
        primitives.copy(&y, &sums, box.count)
    elif mode == QUANTIZED:
        convert_box(REALS, call, box, &sums, &sums)
        finish_in_place(call, box, &sums)
        round_to_bytes(QUANTIZED, call, box, &sums)
    elif y.kind == FLOAT32 and y.step[CHANNEL] == REAL_BYTES and not call.post.reads_result:
        convert_box(REALS, call, box, &sums, &y)
        primitives.epilogue(call, box, &y, 0)
    else:
        convert_box(REALS, call, box, &sums, &sums)
        primitives.epilogue(call, box, &sums, 0)


def fill(capsule):
    """This module's entries in an `Int8`."""
    int8_in(capsule).stage_terms, int8_in(capsule).deliver = stage_terms, deliver
