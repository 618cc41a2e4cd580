# variants: float32 float64
"""Dense and grouped forward convolution on the GEMM tile, with lanes along channels or along pixels."""

from fastconv._kernels.conv.grouped cimport each_group
from fastconv._kernels.primitives.copy cimport channels_last, elements, has_lanes, real_kind, row_of, window_over
from fastconv._kernels.primitives.epilogue cimport Epilogue, epilogue_of, gemm_epilogue, writes_directly
from fastconv._kernels.primitives.gemm cimport (
    START_C, START_ROWS, START_SPLAT, START_ZERO, Product, clear_product, even_block,
)
from fastconv._kernels.primitives.long_sums cimport BLOCK_TERMS, LONGEST_CHAIN, multiply_in_blocks
from fastconv._kernels.primitives.prefetch cimport Prefetch, fetch_next_input
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport (
    BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, list_pixels, moved, pixels_in, round_up,
)
from fastconv._kernels.runtime.window cimport (
    Axis, Window, count_taps, is_inside, list_taps, output_step, region_of, tap_offset,
)
from fastconv._kernels.simd cimport LANES, REAL_BYTES, real

cdef Primitives primitives = primitives_of(__name__)
cdef real ZERO = 0

cdef struct DenseParams:
    Py_ssize_t in_channels, out_channels  # of one group
    Py_ssize_t unit                       # output channels in a unit of the box's channel axis
    Py_ssize_t panel                      # columns of a tile
    Py_ssize_t depth_block                # terms of each sum in one pass, so that a panel stays in L1
    bint far_weights                      # they come from beyond L2
    bint skip_padding                     # channel lanes: each tap is added only where it reads x itself
    bint has_lanes                        # channel lanes: a box that meets no padding reads x itself
    bint in_place                         # channel lanes: every box reads x itself, and nothing is staged
    bint flatten                          # pixel lanes run on from one row to the next
    Py_ssize_t staged, sums, tables       # byte offsets in scratch


cdef inline Box input_region(const DenseParams* job, const Window* window, const Box* outputs,
                             Py_ssize_t group) noexcept nogil:
    cdef Box region = region_of(window, outputs)
    region.start[CHANNEL], region.count[CHANNEL] = group * job.in_channels, job.in_channels
    return region


cdef inline bint keep_readers(const Window* window, const Box* outputs, const Py_ssize_t* tap, int i,
                              Box* readers) noexcept nogil:
    """Along axis `i`, the outputs of a box, counted from its corner, for which a tap is not padding. False if none."""
    cdef const Axis* axis = &window.axis[i]
    cdef Py_ssize_t cell = outputs.start[DEPTH + i] * axis.stride + tap[i] * axis.dilation - axis.pad
    cdef Py_ssize_t first = ceil_div(max(0, -cell), axis.stride)
    cdef Py_ssize_t end = min(outputs.count[DEPTH + i], ceil_div(max(0, axis.size - cell), axis.stride))
    readers.start[DEPTH + i], readers.count[DEPTH + i] = first, end - first
    return first < end


cdef void add_tap(const DenseParams* job, const Window* window, const Box* readers, const Py_ssize_t* tap,
                  const Tensor* sums, const Product* whole) noexcept nogil:
    cdef Product p = whole[0]
    cdef Py_ssize_t first = 0, depth = even_block(job.in_channels, job.depth_block)
    cdef int i
    if p.accumulate:
        depth = min(depth, <Py_ssize_t>BLOCK_TERMS)
    list_pixels(readers.count, window.batch_step, output_step(&window.axis[0]), output_step(&window.axis[1]),
                output_step(&window.axis[2]), <Py_ssize_t*>p.a_rows)
    list_pixels(readers.count, elements(sums, BATCH), elements(sums, DEPTH), elements(sums, HEIGHT),
                elements(sums, WIDTH), <Py_ssize_t*>p.c_rows)
    for i in range(3):
        p.a += tap_offset(&window.axis[i], tap[i]) + readers.start[DEPTH + i] * output_step(&window.axis[i])
        p.c += readers.start[DEPTH + i] * elements(sums, DEPTH + i)
    p.b += ((tap[0] * window.axis[1].kernel + tap[1]) * window.axis[2].kernel + tap[2]) * job.in_channels * job.panel
    p.rows = pixels_in(readers)
    while first < job.in_channels:
        p.depth = min(depth, job.in_channels - first)
        p.b_next = p.b + p.depth * job.panel if job.far_weights else NULL
        primitives.gemm(&p)
        p.a, p.b, first = p.a + depth, p.b + depth * job.panel, first + depth


cdef void multiply_real_taps(const DenseParams* job, const Window* window, const Box* outputs, const Tensor* sums,
                             Product* p) noexcept nogil:
    """Start every sum, and then add each tap to the outputs that have input under it."""
    cdef Box readers = outputs[0]
    cdef Py_ssize_t tap[3]
    cdef Py_ssize_t d, h, w
    p.taps, p.depth, p.a_taps, p.ahead = 1, 0, NULL, NULL
    primitives.gemm(p)
    p.accumulate = count_taps(window) * job.in_channels > LONGEST_CHAIN
    p.start_kind = START_ZERO if p.accumulate else START_C
    for d in range(window.axis[0].kernel):
        tap[0] = d
        if keep_readers(window, outputs, tap, 0, &readers):
            for h in range(window.axis[1].kernel):
                tap[1] = h
                if keep_readers(window, outputs, tap, 1, &readers):
                    for w in range(window.axis[2].kernel):
                        tap[2] = w
                        if keep_readers(window, outputs, tap, 2, &readers):
                            add_tap(job, window, &readers, tap, sums, p)


cdef inline bint has_dense_rows(const DenseParams* job, const Window* window) noexcept nogil:
    return window.axis[2].segments == 1 and tap_offset(&window.axis[2], 1) == job.in_channels


cdef bint joins_taps(const Call* call, const Window* window) noexcept nogil:
    """Whether a kernel row's taps make one run. That sets a long sum's bits, so all its boxes must agree."""
    cdef const DenseParams* job = <const DenseParams*>call.job
    if count_taps(window) * job.in_channels <= LONGEST_CHAIN:
        return has_dense_rows(job, window)
    if window.axis[2].dilation > 1 or window.axis[2].stride > window.axis[2].kernel:
        return False
    if has_lanes(&call.x, CHANNEL, job.in_channels) and elements(&call.x, WIDTH) != job.in_channels:
        return False
    return has_dense_rows(job, call.window)


cdef void channel_lanes_group(const Call* call, const Box* outputs, Py_ssize_t group,
                              char* scratch) noexcept nogil:
    """Rows are pixels, columns are output channels. Weights are [group, panel, tap, channel, column]."""
    cdef const DenseParams* job = <const DenseParams*>call.job
    cdef Window window = call.window[0]
    cdef Py_ssize_t pixels = pixels_in(outputs), taps = count_taps(&window), i
    cdef Py_ssize_t* a_rows = <Py_ssize_t*>(scratch + job.tables)
    cdef Py_ssize_t* c_rows = a_rows + pixels
    cdef Py_ssize_t* a_taps = c_rows + pixels
    cdef Py_ssize_t* b_taps = a_taps + taps
    cdef Box region = input_region(job, &window, outputs, group)
    cdef Tensor sums = moved(&call.y, outputs.start)
    cdef Prefetch ahead
    cdef Product p
    clear_product(&p)

    if job.in_place or (job.has_lanes and is_inside(&window, outputs)):
        p.a = <real*>moved(&call.x, region.start).data
        window = window_over(&window, &call.x)
    else:
        p.a = <real*>(scratch + job.staged)
        primitives.stage(<real*>p.a, &call.x, &window, &region, &ZERO)
    if not job.far_weights:
        ahead.count, p.ahead = 0, &ahead
        fetch_next_input(&ahead, call, outputs, region.start[CHANNEL], job.in_channels, REAL_BYTES)
    list_pixels(outputs.count, window.batch_step, output_step(&window.axis[0]), output_step(&window.axis[1]),
                output_step(&window.axis[2]), a_rows)
    if joins_taps(call, &window):
        p.taps, p.depth = list_taps(&window, 1, a_taps), job.in_channels * window.axis[2].kernel
    else:
        p.taps, p.depth = list_taps(&window, window.axis[2].kernel, a_taps), job.in_channels
    for i in range(p.taps):
        b_taps[i] = i * p.depth * job.panel

    if not writes_directly(call, CHANNEL, outputs.count[CHANNEL]):
        sums = channels_last(<real*>(scratch + job.sums), outputs.count, round_up(outputs.count[CHANNEL], LANES))
    list_pixels(outputs.count, elements(&sums, BATCH), elements(&sums, DEPTH), elements(&sums, HEIGHT),
                elements(&sums, WIDTH), c_rows)

    cdef Py_ssize_t first = outputs.start[CHANNEL] + group * (round_up(job.out_channels, job.panel)
                                                              - job.out_channels)
    p.a_taps, p.b_taps, p.a_step, p.b_step = a_taps, b_taps, 1, job.panel
    p.panel, p.b_panel_step = job.panel, taps * job.in_channels * job.panel
    p.b = <const real*>call.weights + first * taps * job.in_channels
    p.c, p.columns = <real*>sums.data, outputs.count[CHANNEL]
    if sums.data == scratch + job.sums:
        p.columns = round_up(p.columns, LANES)
    if call.bias != NULL:
        p.start_kind, p.start = START_ROWS, <const real*>call.bias + first
    p.rows, p.a_rows, p.c_rows = pixels, a_rows, c_rows
    if job.skip_padding:
        multiply_real_taps(job, &window, outputs, &sums, &p)
        primitives.epilogue(call, outputs, &sums, 0)
        return
    cdef bint adds = p.columns == outputs.count[CHANNEL] and taps * job.in_channels <= LONGEST_CHAIN
    cdef Epilogue epilogue = gemm_epilogue(call, outputs, CHANNEL if adds else -1, &sums)
    p.addend, p.clamp, p.low, p.high = <real*>epilogue.addend.data, epilogue.clamp, epilogue.low, epilogue.high
    cdef Py_ssize_t tap_block = max(1, job.depth_block // p.depth), columns = p.columns
    # Panel by panel, the weights are read in the order in which they lie.
    for i in range(ceil_div(columns, job.panel)):
        p.columns, p.b_next = min(job.panel, columns - i * job.panel), p.b if job.far_weights else NULL
        multiply_in_blocks(primitives.gemm, &p, tap_block, job.depth_block, 1)
        p.b += p.b_panel_step
        p.c += job.panel
        if p.start != NULL:
            p.start += job.panel
        if p.addend != NULL:
            p.addend += job.panel
    primitives.epilogue(call, outputs, &sums, epilogue.done)


cdef void pixel_lanes_group(const Call* call, const Box* outputs, Py_ssize_t group, char* scratch) noexcept nogil:
    """Rows are output channels, columns are pixels. Weights are [output channel, channel, tap]."""
    cdef const DenseParams* job = <const DenseParams*>call.job
    cdef const Window* window = call.window
    cdef Py_ssize_t taps = count_taps(window), pitch = window.axis[1].step, n, d, h
    cdef Py_ssize_t* a_taps = <Py_ssize_t*>(scratch + job.tables)
    cdef Py_ssize_t* b_taps = a_taps + taps
    cdef real* staged = <real*>(scratch + job.staged)
    cdef Box region = input_region(job, window, outputs, group)
    cdef Tensor sums = moved(&call.y, outputs.start)
    cdef Epilogue epilogue = epilogue_of(call, outputs, -1)
    cdef Py_ssize_t lines = outputs.count[HEIGHT]
    cdef Product p
    clear_product(&p)

    primitives.stage(staged, &call.x, window, &region, &ZERO)
    p.taps = list_taps(window, window.axis[2].kernel, b_taps)
    for n in range(taps):
        a_taps[n] = n
    p.columns = outputs.count[WIDTH]
    cdef bint direct = writes_directly(call, WIDTH, p.columns)
    if job.flatten and lines > 1:
        direct &= pitch == p.columns and sums.step[HEIGHT] == pitch * REAL_BYTES
        p.columns, lines = p.columns + (lines - 1) * pitch, 1
    if not direct:
        p.columns = round_up(p.columns, LANES)
        sums.data, sums.kind = scratch + job.sums, real_kind()
        sums.step[WIDTH] = REAL_BYTES
        sums.step[HEIGHT] = REAL_BYTES * (pitch if lines == 1 else p.columns)
        sums.step[DEPTH] = REAL_BYTES * p.columns * lines
        sums.step[BATCH] = sums.step[DEPTH] * outputs.count[DEPTH]
        sums.step[CHANNEL] = sums.step[BATCH] * outputs.count[BATCH]

    p.rows, p.depth, p.a_taps, p.b_taps = outputs.count[CHANNEL], job.in_channels, a_taps, b_taps
    p.a_row_step, p.a_step, p.b_step = taps * job.in_channels, taps, window.channel_step
    p.a = <const real*>call.weights + outputs.start[CHANNEL] * p.a_row_step
    p.panel = p.b_panel_step = job.panel
    p.c_row_step = elements(&sums, CHANNEL)
    if call.bias != NULL:
        p.start_kind, p.start = START_SPLAT, <const real*>call.bias + outputs.start[CHANNEL]
    p.clamp, p.low, p.high = epilogue.clamp, epilogue.low, epilogue.high
    for n in range(outputs.count[BATCH]):
        for d in range(outputs.count[DEPTH]):
            for h in range(lines):
                p.b = staged + n * window.batch_step + d * window.axis[0].step + h * pitch
                p.c = row_of(&sums, n, d, h)
                multiply_in_blocks(primitives.gemm, &p, taps, max(1, job.depth_block // taps), 1)
    primitives.epilogue(call, outputs, &sums, epilogue.done)


cdef void channel_lanes_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef const DenseParams* job = <const DenseParams*>call.job
    each_group(channel_lanes_group, call, box, job.out_channels, job.unit, scratch)


cdef void pixel_lanes_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef const DenseParams* job = <const DenseParams*>call.job
    each_group(pixel_lanes_group, call, box, job.out_channels, job.unit, scratch)


def channel_lanes(DenseParams job):
    return box_kernel(channel_lanes_block, &job, sizeof(DenseParams))


def pixel_lanes(DenseParams job):
    return box_kernel(pixel_lanes_block, &job, sizeof(DenseParams))
