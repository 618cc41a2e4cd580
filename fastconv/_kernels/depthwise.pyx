"""Depthwise and small-group forward convolution, with lanes along channels."""

from libc.stdint cimport uint32_t

from fastconv._kernels.copy cimport channels_last, elements, has_lanes, row_of, stage_t, window_over
from fastconv._kernels.finish cimport Epilogue, epilogue_of, finish_t, writes_directly
from fastconv._kernels.groups cimport Groups, spread_groups
from fastconv._kernels.program cimport Call
from fastconv._kernels.simd cimport LANES, real, sibling
from fastconv._kernels.slide cimport Line, slide
from fastconv._kernels.tensor cimport (
    BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved, round_up,
)
from fastconv._kernels.window cimport ZEROS, Axis, Window, count_taps, region_of

cdef stage_t stage = <stage_t>sibling(__name__, "copy", "stage")
cdef finish_t finish = <finish_t>sibling(__name__, "finish", "finish")

cdef struct Job:
    Groups groups
    int tile, chunk                          # outputs in a tile, and taps in a chunk (1: single taps only)
    bint in_place                            # x may be read where it is
    Py_ssize_t pitch, spread_pitch           # elements to a pixel of `staged` and of `spread`
    Py_ssize_t staged, spread, sums, tables  # byte offsets in scratch

ctypedef void (*slide_t)(const Line* line) noexcept nogil


cdef void slide_7(const Line* line) noexcept nogil:
    slide(7, False, line)


cdef void slide_8(const Line* line) noexcept nogil:
    slide(8, False, line)


cdef inline void cells_inside(Py_ssize_t at, Py_ssize_t spacing, Py_ssize_t cells, Py_ssize_t size,
                              Py_ssize_t* first, Py_ssize_t* end) noexcept nogil:
    """Which of the cells `at`, `at + spacing` and so on lie in [0, size)."""
    first[0] = 0 if at >= 0 else min(cells, ceil_div(-at, spacing))
    end[0] = cells
    if at + (cells - 1) * spacing >= size:
        end[0] = max(first[0], ceil_div(size - at, spacing))


cdef void list_masks(const Line* line, const Axis* axis, int tile, Py_ssize_t at, Py_ssize_t size,
                     uint32_t* masks) noexcept nogil:
    """For a line whose first tap is at `at`, in a row of `size` cells. Padding is left out, not multiplied."""
    cdef Py_ssize_t i, piece, tap, outputs, cells, first, end
    cdef bint single
    for i in range(ceil_div(line.outputs, tile)):
        outputs = min(<Py_ssize_t>tile, line.outputs - i * tile)
        masks[0], tap = outputs < tile, 0
        for piece in range(line.chunks + line.singles):
            single = piece >= line.chunks
            cells = outputs if single else (outputs - 1) * axis.stride + line.chunk
            cells_inside(at + tap * axis.dilation, axis.stride if single else 1, cells, size, &first, &end)
            masks[0] |= end - first < cells
            masks[1 + piece] = (<uint32_t>1 << end) - (<uint32_t>1 << first)
            tap += 1 if single else line.chunk
        masks += 1 + line.chunks + line.singles
        at += tile * axis.stride


cdef Py_ssize_t list_rows(const Window* window, const Py_ssize_t* inside, Py_ssize_t inputs, Py_ssize_t* x_rows,
                          Py_ssize_t* w_rows) noexcept nogil:
    """The kernel rows in `inside` (first and end along the depth, then the height), for each group input."""
    cdef Py_ssize_t d, h, j, rows = 0
    for d in range(inside[0], inside[1]):
        for h in range(inside[2], inside[3]):
            for j in range(inputs):
                x_rows[rows] = (d * window.axis[0].dilation * window.axis[0].step
                                + h * window.axis[1].dilation * window.axis[1].step + j * LANES)
                w_rows[rows] = LANES * (j * count_taps(window)
                                        + (d * window.axis[1].kernel + h) * window.axis[2].kernel)
                rows += 1
    return rows


cdef Tensor fetch(const Call* call, const Box* outputs, Box* region, char* scratch) noexcept nogil:
    """The input of a box, with a vector of channels for each vector of outputs.

    Zero padding is cut from `region`, which the result starts at.
    """
    cdef const Job* job = <const Job*>call.job
    cdef const Groups* groups = &job.groups
    cdef Py_ssize_t first = outputs.start[CHANNEL], end = first + outputs.count[CHANNEL], last
    cdef bint inside = True
    cdef Window window
    cdef Tensor x
    cdef int i
    region[0] = region_of(call.window, outputs)
    region.start[CHANNEL] = first // groups.out_channels * groups.in_channels
    region.count[CHANNEL] = ceil_div(end, groups.out_channels) * groups.in_channels - region.start[CHANNEL]
    for i in range(3):
        last = region.start[DEPTH + i] + region.count[DEPTH + i]
        if call.window.mode == ZEROS:
            region.start[DEPTH + i] = max(0, region.start[DEPTH + i])
            region.count[DEPTH + i] = max(0, min(last, call.window.axis[i].size) - region.start[DEPTH + i])
        else:
            inside &= region.start[DEPTH + i] >= 0 and last <= call.window.axis[i].size
    if job.in_place and inside and has_lanes(&call.x, CHANNEL, region.count[CHANNEL]):
        x = moved(&call.x, region.start)
    else:
        x = channels_last(<real*>(scratch + job.staged), region.count, job.pitch)
        window = window_over(call.window, &x)
        stage(<real*>x.data, &call.x, &window, region, NULL)
    if job.spread_pitch:
        spread_groups(groups, &x, region.count, first, end, <real*>(scratch + job.spread), job.spread_pitch)
        x = channels_last(<real*>(scratch + job.spread), region.count, job.spread_pitch)
    return x


cdef void block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    """Weights are [vector, group input, tap, lane]. The box counts whole vectors; the last takes the rest."""
    cdef const Job* job = <const Job*>call.job
    cdef Py_ssize_t inputs = job.groups.in_channels
    cdef Box outputs = box[0], region
    outputs.start[CHANNEL] *= LANES
    outputs.count[CHANNEL] *= LANES
    if job.groups.channels - outputs.start[CHANNEL] - outputs.count[CHANNEL] < LANES:
        outputs.count[CHANNEL] = job.groups.channels - outputs.start[CHANNEL]
    cdef Py_ssize_t channels = outputs.count[CHANNEL]
    cdef Tensor x = fetch(call, &outputs, &region, scratch), sums = moved(&call.y, outputs.start)
    cdef Window window = window_over(call.window, &x)
    cdef const Axis* along = &window.axis[2]
    cdef Epilogue epilogue = epilogue_of(call, &outputs, CHANNEL if channels >= LANES else -1)
    if channels < LANES or not writes_directly(call, CHANNEL, channels):
        sums = channels_last(<real*>(scratch + job.sums), outputs.count, round_up(channels, LANES))

    cdef Py_ssize_t* x_pieces = <Py_ssize_t*>(scratch + job.tables)
    cdef Py_ssize_t* x_rows = x_pieces + along.kernel
    cdef Py_ssize_t* w_rows = x_rows + inputs * window.axis[0].kernel * window.axis[1].kernel
    cdef uint32_t* masks = <uint32_t*>(w_rows + (w_rows - x_rows))
    cdef Py_ssize_t i, n, d, h
    cdef Line line
    line.outputs, line.epilogue, line.addend = outputs.count[WIDTH], &epilogue, NULL
    line.x_step, line.x_output_step, line.y_step = along.step, along.step * along.stride, elements(&sums, WIDTH)
    line.chunk, line.stride = job.chunk, along.stride
    line.chunks = along.kernel // job.chunk if job.chunk > 1 else 0
    line.singles = along.kernel - line.chunks * job.chunk
    for i in range(line.chunks + line.singles):
        x_pieces[i] = (i + min(i, line.chunks) * (job.chunk - 1)) * along.dilation * along.step
    line.x_pieces, line.x_rows, line.w_rows, line.masks = x_pieces, x_rows, w_rows, masks
    line.vectors, line.x_vector_step = ceil_div(channels, LANES), inputs * LANES
    line.w_vector_step = inputs * count_taps(&window) * LANES
    line.y_back = line.vectors * LANES - channels if channels > LANES else 0
    line.x_back = 0 if job.spread_pitch else line.y_back
    line.w = <const real*>call.weights + box.start[CHANNEL] * line.w_vector_step
    line.bias = NULL if call.bias == NULL else <real*>call.bias + outputs.start[CHANNEL]

    cdef Py_ssize_t corner[3]  # the first output's first tap, counted from the region's start
    for i in range(3):
        corner[i] = outputs.start[DEPTH + i] * window.axis[i].stride - window.axis[i].pad - region.start[DEPTH + i]
    list_masks(&line, along, job.tile, corner[2], region.count[WIDTH], masks)

    cdef slide_t run = slide_7 if job.tile == 7 else slide_8
    cdef Py_ssize_t inside[4]
    cdef Py_ssize_t at_depth, at_height, first, end
    for n in range(outputs.count[BATCH]):
        for d in range(outputs.count[DEPTH]):
            at_depth = corner[0] + d * window.axis[0].stride
            cells_inside(at_depth, window.axis[0].dilation, window.axis[0].kernel, region.count[DEPTH],
                         &inside[0], &inside[1])
            for h in range(outputs.count[HEIGHT]):
                at_height = corner[1] + h * window.axis[1].stride
                cells_inside(at_height, window.axis[1].dilation, window.axis[1].kernel, region.count[HEIGHT],
                             &first, &end)
                if h == 0 or first != inside[2] or end != inside[3]:
                    inside[2], inside[3] = first, end
                    line.rows = list_rows(&window, inside, inputs, x_rows, w_rows)
                line.x = (<const real*>x.data + n * window.batch_step + at_depth * window.axis[0].step
                          + at_height * window.axis[1].step + corner[2] * along.step)
                line.y = row_of(&sums, n, d, h)
                if epilogue.addend.data != NULL:
                    line.addend, line.addend_step = row_of(&epilogue.addend, n, d, h), elements(&epilogue.addend, WIDTH)
                run(&line)
    finish(call, &outputs, &sums, epilogue.done)


def channel_lanes(Job job):
    return <size_t>block, (<char*>&job)[:sizeof(Job)]
