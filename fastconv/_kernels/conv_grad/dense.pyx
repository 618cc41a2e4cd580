# variants: float32 float64
"""The weight gradient on the GEMM tile, which sums over pixels. Lanes run along output or input channels."""

from fastconv._kernels.conv_grad.partials cimport (
    Pass, Share, add_columns, biases_of, list_lines, share_kernel_in, sums_tensor, weights_of,
)
from fastconv._kernels.primitives.copy cimport channels_last
from fastconv._kernels.primitives.gemm cimport Product, clear_product, multiply_in_passes
from fastconv._kernels.primitives.prefetch cimport Prefetch
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.tensor cimport CHANNEL, WIDTH, Box, Tensor, ceil_div, moved, pixels_in, round_up
from fastconv._kernels.runtime.window cimport count_taps, list_taps, output_step, region_of, tap_offset
from fastconv._kernels.simd cimport LANES, real

cdef Primitives primitives = primitives_of(__name__)
cdef real ZERO = 0

cdef struct GemmParams:
    bint input_lanes
    Py_ssize_t panel                   # columns of a tile
    Py_ssize_t pass_pixels             # terms of each sum in one pass, so that a panel stays in L1
    Py_ssize_t group_elements          # of the sums: the biases in whole vectors, then the weights
    Py_ssize_t staged, panels, tables  # byte offsets in scratch


cdef void output_lanes(const Pass* p, const Share* share, Product* product, Py_ssize_t* tables,
                       real* sums) noexcept nogil:
    """Sums are [input, tap, output]. A tile's rows are neighbours in the staged input."""
    cdef const GemmParams* job = <const GemmParams*>p.job
    cdef Py_ssize_t taps = list_taps(&p.window, p.window.axis[2].kernel, tables), tap, channel, row
    cdef Py_ssize_t* a_rows = tables + taps
    cdef Py_ssize_t* c_rows = a_rows + taps * share.inputs
    product.rows, product.columns = taps * share.inputs, round_up(share.outputs, LANES)
    for tap in range(taps):
        for channel in range(share.inputs):
            row = tap * share.inputs + channel if p.window.channel_step == 1 else channel * taps + tap
            a_rows[row] = tables[tap] + channel * p.window.channel_step
            c_rows[row] = (channel * taps + tap) * product.columns
    product.a_rows, product.c_rows, product.c = a_rows, c_rows, sums
    multiply_in_passes(primitives.gemm, product, max(1, job.pass_pixels // product.depth), job.pass_pixels)


cdef void input_lanes(const Pass* p, const Share* share, const Product* swapped, Py_ssize_t* tables,
                      real* sums) noexcept nogil:
    """Sums are [output, tap, input]. Where a kernel row's taps lie side by side, they make one wider product."""
    cdef const GemmParams* job = <const GemmParams*>p.job
    cdef Py_ssize_t width = p.window.axis[2].kernel
    cdef bint joined = p.window.axis[2].segments == 1 and tap_offset(&p.window.axis[2], 1) == share.inputs
    cdef Product product = swapped[0]
    cdef Py_ssize_t run
    product.a, product.a_taps, product.a_step = swapped.b, swapped.b_taps, swapped.b_step
    product.b_taps, product.b_step, product.b_panel_step = swapped.a_taps, swapped.a_step, job.panel
    product.rows, product.columns = share.outputs, share.inputs * (width if joined else 1)
    product.a_row_step, product.c_row_step = 1, share.inputs * count_taps(&p.window)
    for run in range(list_taps(&p.window, 1 if joined else width, tables)):
        product.b, product.c = swapped.a + tables[run], sums + run * product.columns
        multiply_in_passes(primitives.gemm, &product, max(1, job.pass_pixels // product.depth), job.pass_pixels)


cdef void accumulate(const Pass* p, const Share* share, const Box* band, real* sums, Prefetch* next_band,
                     char* scratch) noexcept nogil:
    cdef const GemmParams* job = <const GemmParams*>p.job
    cdef Py_ssize_t* x_lines = <Py_ssize_t*>(scratch + job.tables)
    cdef Py_ssize_t lines = list_lines(&p.window, band, x_lines), pixels = pixels_in(band), group, i
    cdef Py_ssize_t* dy_lines = x_lines + lines
    cdef Py_ssize_t biases = round_up(share.outputs, LANES), pitch = biases if job.input_lanes else job.panel
    cdef Box region = region_of(&p.window, band), panel = band[0]
    cdef Tensor source, target
    cdef Product product
    clear_product(&product)
    product.ahead = next_band
    for i in range(lines):
        dy_lines[i] = i * band.count[WIDTH] * pitch
    product.taps, product.depth, product.accumulate = lines, band.count[WIDTH], True
    product.a, product.a_taps, product.a_step = <real*>(scratch + job.staged), x_lines, output_step(&p.window.axis[2])
    product.b, product.b_taps, product.b_step = <real*>(scratch + job.panels), dy_lines, pitch
    product.panel, product.b_panel_step = job.panel, pixels * pitch
    for group in range(share.group, share.group + share.groups):
        region.start[CHANNEL], region.count[CHANNEL] = group * p.in_channels + share.input, share.inputs
        primitives.stage(<real*>product.a, &p.x, &p.window, &region, &ZERO)
        for i in range(ceil_div(share.outputs, pitch)):
            panel.start[CHANNEL] = group * p.out_channels + share.output + i * pitch
            panel.count[CHANNEL] = min(pitch, share.outputs - i * pitch)
            source = moved(&p.dy, panel.start)
            target = channels_last(<real*>product.b + i * pixels * pitch, panel.count, pitch)
            primitives.copy(&target, &source, panel.count)
            if share.input == 0:
                add_columns(<real*>target.data, pixels, pitch, ceil_div(panel.count[CHANNEL], LANES), sums + i * pitch)
        if job.input_lanes:
            input_lanes(p, share, &product, dy_lines + lines, sums + biases)
        else:
            output_lanes(p, share, &product, dy_lines + lines, sums + biases)
        sums += job.group_elements


cdef void deliver(const Pass* p, const Share* share, const real* sums, char* scratch) noexcept nogil:
    cdef const GemmParams* job = <const GemmParams*>p.job
    cdef Py_ssize_t biases = round_up(share.outputs, LANES), taps = count_taps(&p.window), group, output
    cdef Tensor source, target
    cdef Box box
    for group in range(share.group, share.group + share.groups):
        output = group * p.out_channels + share.output
        box = weights_of(&p.window, output, share.outputs, share.input, share.inputs)
        if job.input_lanes:
            source = sums_tensor(sums + biases, &box, taps * share.inputs, 1, share.inputs)
        else:
            source = sums_tensor(sums + biases, &box, 1, taps * biases, biases)
        target = moved(&p.dw, box.start)
        primitives.copy(&target, &source, box.count)
        if share.input == 0:
            box = biases_of(output, share.outputs)
            source, target = sums_tensor(sums, &box, 1, 0, 0), moved(&p.dbias, box.start)
            primitives.copy(&target, &source, box.count)
        sums += job.group_elements


def fill(capsule):
    table = share_kernel_in(capsule)
    table.accumulate, table.deliver = accumulate, deliver


def job_of(GemmParams job):
    return (<char*>&job)[:sizeof(GemmParams)]
