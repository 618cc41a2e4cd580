# variants: float32 float64
"""Depthwise forward convolution with lanes along the width, one plane at a time."""

from fastconv._kernels.conv.slide cimport SlideLine, slide
from fastconv._kernels.primitives.copy cimport elements, planar, row_of
from fastconv._kernels.primitives.epilogue cimport Epilogue, epilogue_of, writes_directly
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved
from fastconv._kernels.runtime.window cimport Window, count_taps, list_taps, output_step, region_of, tap_offset
from fastconv._kernels.simd cimport LANES, real

cdef Primitives primitives = primitives_of(__name__)
cdef real ZERO = 0

cdef struct PlanarParams:
    Py_ssize_t multiplier            # output channels of each input channel
    Py_ssize_t planes                # input channels staged at a time
    int tile, chunk                  # outputs in a tile, and taps in a chunk (1: single taps only)
    bint along_rows                  # tiles are vectors in one row, in place of rows under one another
    Py_ssize_t staged, sums, tables  # byte offsets in scratch

ctypedef void (*slide_t)(const SlideLine* line) noexcept nogil


cdef void slide_7(const SlideLine* line) noexcept nogil:
    slide(7, True, line)


cdef void slide_8(const SlideLine* line) noexcept nogil:
    slide(8, True, line)


cdef void lay_out(const PlanarParams* job, const Window* window, Py_ssize_t* tables, SlideLine* line) noexcept nogil:
    """Fill in the taps along and across the line."""
    cdef Py_ssize_t taps = count_taps(window), height = window.axis[1].kernel, width = window.axis[2].kernel
    cdef Py_ssize_t* x_rows = tables
    cdef Py_ssize_t* w_rows = x_rows + taps
    cdef Py_ssize_t* x_pieces = w_rows + taps
    cdef Py_ssize_t i, d
    line.x_rows, line.w_rows, line.x_pieces, line.masks = x_rows, w_rows, x_pieces, NULL
    line.chunk, line.stride, line.w_step = job.chunk, window.axis[1].stride, width
    line.x_vector_step, line.w_vector_step = LANES, 0
    if job.along_rows:
        line.chunks, line.singles, line.x_output_step, x_pieces[0] = 0, 1, LANES, 0
        line.rows = list_taps(window, width, x_rows)
        for i in range(taps):
            w_rows[i] = i
        return
    line.x_step, line.x_output_step = window.axis[1].step, output_step(&window.axis[1])
    line.chunks = height // job.chunk if job.chunk > 1 else 0
    line.singles = height - line.chunks * job.chunk
    for i in range(line.chunks + line.singles):
        x_pieces[i] = tap_offset(&window.axis[1], i + min(i, line.chunks) * (job.chunk - 1))
    line.rows = window.axis[0].kernel * width
    for d in range(window.axis[0].kernel):
        for i in range(width):
            x_rows[d * width + i] = tap_offset(&window.axis[0], d) + tap_offset(&window.axis[2], i)
            w_rows[d * width + i] = d * height * width + i


cdef void slide_rows(slide_t run, SlideLine* line, Py_ssize_t width) noexcept nogil:
    """One row of at least a vector: its whole vectors, then one that overlaps them."""
    line.outputs = width // LANES
    run(line)
    if width % LANES:
        line.outputs = 1
        line.x += width - LANES
        line.y += width - LANES
        if line.addend != NULL:
            line.addend += width - LANES
        run(line)


cdef void convolve_planes(const Call* call, const Box* outputs, SlideLine* line, char* scratch) noexcept nogil:
    cdef const PlanarParams* job = <const PlanarParams*>call.job
    cdef const Window* window = call.window
    cdef slide_t run = slide_7 if job.tile == 7 else slide_8
    cdef Py_ssize_t width = max(outputs.count[WIDTH], <Py_ssize_t>LANES), k, n, d, h
    cdef bint whole = width == outputs.count[WIDTH]
    cdef Tensor sums = moved(&call.y, outputs.start)
    cdef Epilogue epilogue = epilogue_of(call, outputs, WIDTH if whole else -1)
    cdef const Tensor* addend = &epilogue.addend
    if not (whole and writes_directly(call, WIDTH, width)):
        sums = planar(<real*>(scratch + job.sums), outputs.count, width)
    line.epilogue, line.addend = &epilogue, NULL
    if job.along_rows:
        line.vectors, line.x_back, line.y_back, line.y_step, line.addend_step = 1, 0, 0, LANES, LANES
    else:
        line.outputs, line.vectors, line.y_step = outputs.count[HEIGHT], ceil_div(width, LANES), elements(&sums, HEIGHT)
        line.x_back = line.y_back = line.vectors * LANES - width
        if addend.data != NULL:
            line.addend_step = elements(addend, HEIGHT)
    cdef const real* plane
    for k in range(outputs.count[CHANNEL]):
        plane = <real*>(scratch + job.staged)
        plane += (k if job.multiplier == 1 else k // job.multiplier) * window.channel_step
        line.w = <const real*>call.weights + (outputs.start[CHANNEL] + k) * count_taps(window)
        line.bias = NULL if call.bias == NULL else <real*>call.bias + outputs.start[CHANNEL] + k
        for n in range(outputs.count[BATCH]):
            for d in range(outputs.count[DEPTH]):
                for h in range(outputs.count[HEIGHT] if job.along_rows else 1):
                    line.x = (plane + n * window.batch_step + d * output_step(&window.axis[0])
                              + h * output_step(&window.axis[1]))
                    line.y = row_of(&sums, n, d, h) + k * elements(&sums, CHANNEL)
                    if addend.data != NULL:
                        line.addend = row_of(addend, n, d, h) + k * elements(addend, CHANNEL)
                    if job.along_rows:
                        slide_rows(run, line, width)
                    else:
                        run(line)
    primitives.epilogue(call, outputs, &sums, epilogue.done)


cdef void block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    """Weights are [output channel, tap]. The box counts input channels."""
    cdef const PlanarParams* job = <const PlanarParams*>call.job
    cdef Box region = region_of(call.window, box), outputs = box[0]
    cdef Py_ssize_t done = 0
    cdef SlideLine line
    lay_out(job, call.window, <Py_ssize_t*>(scratch + job.tables), &line)
    while done < box.count[CHANNEL]:
        region.start[CHANNEL] = box.start[CHANNEL] + done
        region.count[CHANNEL] = min(job.planes, box.count[CHANNEL] - done)
        # Later planes have their padding in the same cells as the first.
        primitives.stage(<real*>(scratch + job.staged), &call.x, call.window, &region, NULL if done else &ZERO)
        outputs.start[CHANNEL] = region.start[CHANNEL] * job.multiplier
        outputs.count[CHANNEL] = region.count[CHANNEL] * job.multiplier
        convolve_planes(call, &outputs, &line, scratch)
        done += job.planes


def width_lanes(PlanarParams job):
    return box_kernel(block, &job, sizeof(PlanarParams))
