# variants: float32 float64
"""Resizes by the taps of coordinates.pyx. Rows of x are blended first, and then cells along the width.

x is `real`, and dense along the axis of the lanes. A cell whose weight is zero is left out, so an infinity stays put.
"""

from fastconv._kernels.nn.coordinates cimport Tap
from fastconv._kernels.primitives.copy cimport channels_last, elements, planar, row_of
from fastconv._kernels.primitives.epilogue cimport writes_directly
from fastconv._kernels.primitives.table cimport Primitives, primitives_from
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.linking cimport siblings
from fastconv._kernels.runtime.partition cimport STACK_BOX, box_kernel
from fastconv._kernels.runtime.tensor cimport BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, moved, pixels_in
from fastconv._kernels.simd cimport (
    LANES, equal, indices_from, ivec, lane, lane_index, load, load_indices, load_some, permute, pinned, real, select,
    splat, store, store_some, vec,
)

cdef enum:
    COLUMNS = 512  # outputs along the width whose taps are made into vectors at a time

cdef struct ResizeJob:
    bint is_linear, has_channel_lanes

cdef struct Rows:
    # Those of x that one row of y blends: 1, 2 or 4.
    int count
    const real* start[4]
    real weight[4]

cdef struct Columns:
    # Taps as vectors. An index counts from the first cell that its vector reads.
    const Tap* taps
    Py_ssize_t count
    Py_ssize_t quick  # the leading outputs whose vectors are whole, and each read one whole vector of x
    Py_ssize_t first[COLUMNS]  # of each vector
    lane_index low[COLUMNS]
    lane_index high[COLUMNS]
    real weight[COLUMNS]

cdef Primitives primitives = primitives_from(siblings(__name__, ("primitives/epilogue_loops",)))


cdef inline void find_rows(Rows* rows, const Call* call, Py_ssize_t n, Py_ssize_t d, Py_ssize_t h) noexcept nogil:
    cdef Tap deep = (<const Tap*>call.own[0].data)[d] if call.own[0].data else Tap(d, d, 0)
    cdef Tap tall = (<const Tap*>call.own[1].data)[h] if call.own[1].data else Tap(h, h, 0)
    cdef int i, j
    rows.count = 0
    for i in range(1 + (deep.weight > 0)):
        for j in range(1 + (tall.weight > 0)):
            rows.start[rows.count] = row_of(&call.x, n, deep.high if i else deep.low, tall.high if j else tall.low)
            rows.weight[rows.count] = (deep.weight if i else 1 - deep.weight) * (tall.weight if j else 1 - tall.weight)
            rows.count += 1


cdef inline vec blended(int count, const Rows* rows, Py_ssize_t at, Py_ssize_t cells) noexcept nogil:
    """A single row keeps its bits."""
    cdef vec total = load_some(rows.start[0] + at, cells)
    cdef int i
    if count > 1:
        total = pinned(total * splat(rows.weight[0]))
    for i in range(1, count):
        total += load_some(rows.start[i] + at, cells) * splat(rows.weight[i])
    return total


cdef inline vec between(vec low, vec high, vec weight) noexcept nogil:
    """The compiler can fuse only one of the products, so every copy of this rounds alike."""
    return pinned(low * (splat(1) - weight)) + high * weight


cdef inline vec weighted(vec low, vec high, vec weight) noexcept nogil:
    return select(equal(weight, splat(0)), low, between(low, high, weight))


cdef inline bint repeats_row(const Call* call, const Box* box, Py_ssize_t h) noexcept nogil:
    """Whether row h of the box equals the one before it."""
    cdef const Tap* taps = <const Tap*>call.own[1].data
    if h == 0 or taps == NULL:
        return False
    taps += box.start[HEIGHT] + h - 1
    return taps[0].low == taps[1].low and taps[0].weight == taps[1].weight


cdef inline void copy_row(real* y, const real* source, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i + LANES < count:
        store(y + i, load(source + i))
        i += LANES
    store_some(y + i, load_some(source + i, count - i), count - i)


cdef inline void pixel_row(int count, const Rows* shared, const Tap* taps, Py_ssize_t pixels, Py_ssize_t channels,
                           Py_ssize_t x_step, real* y, Py_ssize_t y_step) noexcept nogil:
    cdef Rows rows = shared[0]
    cdef Py_ssize_t i, c, low, high
    cdef vec weight
    for i in range(pixels):
        low, high, weight, c = taps[i].low * x_step, taps[i].high * x_step, splat(taps[i].weight), 0
        if taps[i].low == taps[i].high:
            while c < channels:
                store_some(y + c, blended(count, &rows, low + c, channels - c), channels - c)
                c += LANES
        while c < channels:
            store_some(y + c, between(blended(count, &rows, low + c, channels - c),
                                      blended(count, &rows, high + c, channels - c), weight), channels - c)
            c += LANES
        y += y_step


cdef void resize_pixels(const Call* call, const Box* box, const Tensor* sums) noexcept nogil:
    cdef const Tap* taps = <const Tap*>call.own[2].data + box.start[WIDTH]
    cdef Py_ssize_t n, d, h, pixels = box.count[WIDTH], channels = box.count[CHANNEL]
    cdef Py_ssize_t x_step = elements(&call.x, WIDTH), y_step = elements(sums, WIDTH)
    cdef Rows rows
    cdef int i
    for n in range(box.count[BATCH]):
        for d in range(box.count[DEPTH]):
            for h in range(box.count[HEIGHT]):
                if y_step == channels and repeats_row(call, box, h):
                    copy_row(row_of(sums, n, d, h), row_of(sums, n, d, h - 1), pixels * channels)
                    continue
                find_rows(&rows, call, box.start[BATCH] + n, box.start[DEPTH] + d, box.start[HEIGHT] + h)
                for i in range(rows.count):
                    rows.start[i] += box.start[CHANNEL]
                if rows.count == 1:
                    pixel_row(1, &rows, taps, pixels, channels, x_step, row_of(sums, n, d, h), y_step)
                elif rows.count == 2:
                    pixel_row(2, &rows, taps, pixels, channels, x_step, row_of(sums, n, d, h), y_step)
                else:
                    pixel_row(4, &rows, taps, pixels, channels, x_step, row_of(sums, n, d, h), y_step)


cdef void pick_far(const Rows* rows, const Tap* taps, Py_ssize_t count, real* low, real* high) noexcept nogil:
    """For cells so far apart that whole vectors of them would be read in vain."""
    cdef Py_ssize_t i
    for i in range(count):
        low[i] = lane(blended(rows.count, rows, taps[i].low, 1), 0)
        high[i] = lane(blended(rows.count, rows, taps[i].high, 1), 0)


cdef inline void cell_row(int count, bint is_linear, const Rows* shared, const Columns* columns,
                          real* y) noexcept nogil:
    cdef Rows rows = shared[0]
    cdef const Tap* taps = columns.taps
    cdef Py_ssize_t i = 0, outputs = columns.count, end = taps[outputs - 1].high + 1, first, span, at
    cdef real far[2][16]
    cdef vec cells, low, high
    cdef ivec lows, highs
    cdef Py_ssize_t quick = columns.quick
    while i < quick:
        cells = blended(count, &rows, columns.first[<size_t>i // LANES], LANES)
        low = permute(cells, load_indices(columns.low + i))
        if is_linear:
            low = weighted(low, permute(cells, load_indices(columns.high + i)), load(columns.weight + i))
        store(y + i, low)
        i += LANES
    while i < outputs:
        first = columns.first[<size_t>i // LANES]
        span = taps[min(i + LANES, outputs) - 1].high - first
        if span < LANES * LANES // 2:
            lows, highs = load_indices(columns.low + i), load_indices(columns.high + i)
            cells = blended(count, &rows, first, end - first)
            low, high, at = permute(cells, lows), permute(cells, highs), LANES
            while at <= span:
                cells = blended(count, &rows, first + at, end - first - at)
                low = select(indices_from(lows, at), permute(cells, lows), low)
                high = select(indices_from(highs, at), permute(cells, highs), high)
                at += LANES
        else:
            pick_far(shared, taps + i, min(<Py_ssize_t>LANES, outputs - i), far[0], far[1])
            low, high = load_some(far[0], outputs - i), load_some(far[1], outputs - i)
        if is_linear:
            low = weighted(low, high, load(columns.weight + i))
        store_some(y + i, low, outputs - i)
        i += LANES


cdef void prepare_columns(Columns* columns, const Tap* taps, Py_ssize_t count) noexcept nogil:
    """A vector that would reach past the last cell that is read starts earlier, if the row allows."""
    cdef Py_ssize_t i, vector, first, latest = taps[count - 1].high + 1 - LANES
    cdef const Tap* tap
    columns.taps, columns.count, columns.quick = taps, count, 0
    for vector in range((count + LANES - 1) // LANES):
        first = columns.first[vector] = max(0, min(taps[vector * LANES].low, latest))
        for i in range(vector * LANES, (vector + 1) * LANES):
            tap = taps + min(i, count - 1)
            columns.low[i], columns.high[i], columns.weight[i] = tap.low - first, tap.high - first, tap.weight
        if columns.quick == vector * LANES <= count - LANES and latest >= 0 and tap.high - first < LANES:
            columns.quick += LANES


cdef void resize_cells(const Call* call, const Box* box, const Tensor* sums, Py_ssize_t done) noexcept nogil:
    """The box's next `COLUMNS` columns after those that are done."""
    cdef Columns columns
    cdef Rows rows
    cdef Py_ssize_t n, c, d, h
    cdef real* y
    cdef Call plane = call[0]
    prepare_columns(&columns, <const Tap*>call.own[2].data + box.start[WIDTH] + done,
                    min(<Py_ssize_t>COLUMNS, box.count[WIDTH] - done))
    for n in range(box.count[BATCH]):
        for c in range(box.count[CHANNEL]):
            plane.x.data = call.x.data + (box.start[CHANNEL] + c) * call.x.step[CHANNEL]
            for d in range(box.count[DEPTH]):
                for h in range(box.count[HEIGHT]):
                    y = row_of(sums, n, d, h) + c * elements(sums, CHANNEL) + done
                    if repeats_row(call, box, h):
                        copy_row(y, y - elements(sums, HEIGHT), columns.count)
                        continue
                    find_rows(&rows, &plane, box.start[BATCH] + n, box.start[DEPTH] + d, box.start[HEIGHT] + h)
                    if not (<const ResizeJob*>call.job).is_linear:
                        cell_row(1, False, &rows, &columns, y)
                    elif rows.count == 1:
                        cell_row(1, True, &rows, &columns, y)
                    elif rows.count == 2:
                        cell_row(2, True, &rows, &columns, y)
                    else:
                        cell_row(4, True, &rows, &columns, y)


cdef void resize_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef real small[STACK_BOX]
    cdef real* own = &small[0] if pixels_in(box) * box.count[CHANNEL] <= STACK_BOX else <real*>scratch
    cdef int axis = CHANNEL if (<const ResizeJob*>call.job).has_channel_lanes else WIDTH
    cdef Tensor sums = moved(&call.y, box.start)
    cdef Py_ssize_t i
    if not writes_directly(call, axis, box.count[axis]):
        sums = (channels_last(own, box.count, box.count[CHANNEL]) if axis == CHANNEL
                else planar(own, box.count, box.count[WIDTH]))
    if axis == CHANNEL:
        resize_pixels(call, box, &sums)
    else:
        for i in range((box.count[WIDTH] + COLUMNS - 1) // COLUMNS):
            resize_cells(call, box, &sums, i * COLUMNS)
    primitives.epilogue(call, box, &sums, 0)


def resize(bint is_linear, bint has_channel_lanes):
    """Its own args are the taps of the depth, the height and the width; the first two may be absent.

    Its scratch holds one box.
    """
    cdef ResizeJob job = ResizeJob(is_linear, has_channel_lanes)
    return box_kernel(resize_block, &job, sizeof(job))
