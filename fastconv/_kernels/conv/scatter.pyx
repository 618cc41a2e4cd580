# variants: float32 float64
"""Convolution with few output channels: each input pixel makes its share of all taps, which are then added to y.

Lanes run along the taps and the output channels together. The window is that of a transposed pass.
"""

from libc.string cimport memset

from fastconv._kernels.conv.grouped cimport each_group
from fastconv._kernels.primitives.copy cimport channels_last, constant, elements, has_lanes, planar
from fastconv._kernels.primitives.gemm cimport Product, clear_product
from fastconv._kernels.primitives.long_sums cimport LONGEST_CHAIN, multiply_in_blocks
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport (
    BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved, pixels_in, round_up,
)
from fastconv._kernels.runtime.window cimport Axis, count_taps
from fastconv._kernels.simd cimport LANES, REAL_BYTES, load, load_part, real, store

cdef Primitives primitives = primitives_of(__name__)

cdef struct ScatterParams:
    Py_ssize_t in_channels, out_channels       # of one group
    Py_ssize_t panel
    Py_ssize_t chunk                           # pixels that are multiplied at a time, counted from the row's start
    Py_ssize_t staged, products, sums, tables  # byte offsets in scratch

cdef struct Stamps:
    # The kernel rows of one row of input that land in the box. Steps are in elements.
    Py_ssize_t rows, run, pitch, step
    Py_ssize_t* sources  # where each starts in a pixel's products
    Py_ssize_t* targets  # and in the sums, for the pixel at 0


cdef inline void reaching(const Axis* axis, Py_ssize_t start, Py_ssize_t count, Py_ssize_t* first,
                          Py_ssize_t* end) noexcept nogil:
    """The inputs that have a tap among `count` outputs from `start`."""
    first[0] = ceil_div(max(0, start + axis.pad - (axis.kernel - 1) * axis.dilation), axis.stride)
    end[0] = min(axis.size, ceil_div(max(0, start + count + axis.pad), axis.stride))


cdef void add_stamps(const Stamps* shared, const real* products, Py_ssize_t first, Py_ssize_t end,
                     real* sums) noexcept nogil:
    """Pixels take turns, so that no load waits for a store that it overlaps. Turns count from the row's start."""
    cdef Stamps s = shared[0]
    cdef Py_ssize_t whole = (s.run - 1) // LANES * LANES, turns = ceil_div(whole + LANES, s.step)
    cdef Py_ssize_t turn, start, row, pixel, i, skipped = first % turns
    cdef const real* source
    cdef real* target
    for turn in range(turns):
        start = first + turn - skipped + (turns if turn < skipped else 0)
        for row in range(s.rows):
            pixel = start
            source = products + (start - first) * s.pitch + s.sources[row]
            target = sums + s.targets[row] + start * s.step
            while pixel < end:
                i = 0
                while i < whole:
                    store(target + i, load(target + i) + load(source + i))
                    i += LANES
                store(target + whole, load(target + whole) + load_part(source + whole, s.run - whole))
                pixel += turns
                source += turns * s.pitch
                target += turns * s.step


cdef void list_stamps(const Call* call, const Box* outputs, const Tensor* sums, const Box* line,
                      Stamps* s) noexcept nogil:
    cdef const Axis* axis = &call.window.axis[0]
    cdef Py_ssize_t i, j, d, h
    s.rows = 0
    for i in range(axis[0].kernel):
        d = line.start[DEPTH] * axis[0].stride + i * axis[0].dilation - axis[0].pad - outputs.start[DEPTH]
        for j in range(axis[1].kernel):
            h = line.start[HEIGHT] * axis[1].stride + j * axis[1].dilation - axis[1].pad - outputs.start[HEIGHT]
            if 0 <= d < outputs.count[DEPTH] and 0 <= h < outputs.count[HEIGHT]:
                s.sources[s.rows] = (i * axis[1].kernel + j) * s.run
                s.targets[s.rows] = ((line.start[BATCH] - outputs.start[BATCH]) * elements(sums, BATCH)
                                     + d * elements(sums, DEPTH) + h * elements(sums, HEIGHT)
                                     - (axis[2].pad + outputs.start[WIDTH]) * elements(sums, WIDTH))
                s.rows += 1


cdef void scatter_line(const Call* call, const Box* line, Product* p, const Stamps* stamps, real* sums,
                       char* scratch) noexcept nogil:
    cdef const ScatterParams* job = <const ScatterParams*>call.job
    cdef Py_ssize_t end = line.start[WIDTH] + line.count[WIDTH]
    cdef Box chunk = line[0]
    cdef Tensor x, staged
    while chunk.start[WIDTH] < end:
        chunk.count[WIDTH] = p.rows = min(end - chunk.start[WIDTH], job.chunk - chunk.start[WIDTH] % job.chunk)
        x = moved(&call.x, chunk.start)
        if not has_lanes(&x, CHANNEL, job.in_channels):
            staged = planar(<real*>(scratch + job.staged), chunk.count, job.chunk)
            primitives.copy(&staged, &x, chunk.count)
            x = staged
        p.a, p.a_row_step, p.a_step = <real*>x.data, elements(&x, WIDTH), elements(&x, CHANNEL)
        if p.depth > LONGEST_CHAIN:
            multiply_in_blocks(primitives.gemm, p, 1, p.depth, 1)
        else:
            primitives.gemm(p)
        add_stamps(stamps, p.c, chunk.start[WIDTH], chunk.start[WIDTH] + p.rows, sums)
        chunk.start[WIDTH] += p.rows


cdef void scatter_group(const Call* call, const Box* outputs, Py_ssize_t group, char* scratch) noexcept nogil:
    """Weights are [group, panel, channel, column], and a column is a tap and an output channel."""
    cdef const ScatterParams* job = <const ScatterParams*>call.job
    cdef const Axis* axis = &call.window.axis[0]
    cdef Box wide = outputs[0], line = outputs[0]
    wide.count[WIDTH] += 2 * (axis[2].kernel - 1)  # whole stamps land in the margins
    cdef Tensor sums = channels_last(<real*>(scratch + job.sums), wide.count, job.out_channels), bias
    memset(sums.data, 0, (pixels_in(&wide) * job.out_channels + LANES) * REAL_BYTES)
    sums.data += (axis[2].kernel - 1) * sums.step[WIDTH]
    if call.bias != NULL:
        bias = constant(<const real*>call.bias + outputs.start[CHANNEL])
        bias.step[CHANNEL] = REAL_BYTES
        primitives.copy(&sums, &bias, outputs.count)

    cdef Py_ssize_t columns = count_taps(call.window) * job.out_channels
    cdef Product p
    clear_product(&p)
    p.columns = p.c_row_step = round_up(columns, LANES)
    p.depth, p.panel, p.b_step, p.b_panel_step = job.in_channels, job.panel, job.panel, job.in_channels * job.panel
    p.b = <const real*>call.weights + group * round_up(columns, job.panel) * job.in_channels
    p.c = <real*>(scratch + job.products)
    cdef Stamps stamps
    stamps.run, stamps.pitch = axis[2].kernel * job.out_channels, p.columns
    stamps.step = axis[2].stride * job.out_channels
    stamps.sources = <Py_ssize_t*>(scratch + job.tables)
    stamps.targets = stamps.sources + axis[0].kernel * axis[1].kernel

    cdef Py_ssize_t first[3]
    cdef Py_ssize_t end[3]
    cdef Py_ssize_t n, d, h
    cdef int i
    for i in range(3):
        reaching(&axis[i], outputs.start[DEPTH + i], outputs.count[DEPTH + i], &first[i], &end[i])
    line.count[BATCH] = line.count[DEPTH] = line.count[HEIGHT] = 1
    line.start[CHANNEL], line.count[CHANNEL] = group * job.in_channels, job.in_channels
    line.start[WIDTH], line.count[WIDTH] = first[2], end[2] - first[2]
    for n in range(outputs.start[BATCH], outputs.start[BATCH] + outputs.count[BATCH]):
        for d in range(first[0], end[0]):
            for h in range(first[1], end[1]):
                line.start[BATCH], line.start[DEPTH], line.start[HEIGHT] = n, d, h
                list_stamps(call, outputs, &sums, &line, &stamps)
                if stamps.rows:
                    scatter_line(call, &line, &p, &stamps, <real*>sums.data, scratch)
    primitives.epilogue(call, outputs, &sums, 0)


cdef void block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef const ScatterParams* job = <const ScatterParams*>call.job
    each_group(scatter_group, call, box, job.out_channels, job.out_channels, scratch)


def kernel(ScatterParams job):
    return box_kernel(block, &job, sizeof(ScatterParams))
