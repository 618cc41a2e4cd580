"""The weight gradient with Winograd's transforms: x and dy go to the points, where their products are summed."""

from fastconv._kernels.ahead cimport Ahead
from fastconv._kernels.copy cimport channels_last, copy_t, stage_t, window_over
from fastconv._kernels.gemm cimport Product, clear_product, multiply_in_passes, multiply_t
from fastconv._kernels.partials cimport Pass, Share, add_columns, biases_of, sums_tensor, weights_of
from fastconv._kernels.simd cimport LANES, real, sibling
from fastconv._kernels.tensor cimport BATCH, CHANNEL, DEPTH, Box, Tensor, ceil_div, moved, pixels_in, round_up
from fastconv._kernels.transforms cimport (
    INPUT, OUTPUT_GRADIENT, WEIGHT_GRADIENT, Grid, find_input, grid_over, input_cells, points_of, to_points_t,
    transform_tile, whole_tiles,
)
from fastconv._kernels.window cimport ZEROS, Window, count_taps

cdef multiply_t multiply = <multiply_t>sibling(__name__, "gemm", "multiply")
cdef copy_t copy = <copy_t>sibling(__name__, "copy", "copy")
cdef stage_t stage = <stage_t>sibling(__name__, "copy", "stage")
cdef to_points_t to_points = <to_points_t>sibling(__name__, "winograd", "to_points")
cdef real ZERO = 0

cdef struct Job:
    int size, height_size
    Py_ssize_t panel, pass_tiles
    Py_ssize_t x_pitch, x_point_step, dy_point_step
    Py_ssize_t sum_step        # between the sums of two points
    Py_ssize_t group_elements  # of the sums: the biases in whole vectors, then [depth tap, point, input, output]
    Py_ssize_t staged, x_points, dy_points, tables  # byte offsets in scratch


cdef void transform_dy(const Pass* p, const Box* band, Py_ssize_t first, Py_ssize_t count, real* bias_sums,
                       char* scratch) noexcept nogil:
    """Bring `count` channels of dy to the points. Tiles that reach past the band are filled with zeros."""
    cdef const Job* job = <const Job*>p.job
    cdef Box region = whole_tiles(&p.window, band, job.height_size, job.size)
    cdef Py_ssize_t pitch = round_up(count, LANES)
    cdef real* staged = <real*>(scratch + job.staged)
    region.start[CHANNEL], region.count[CHANNEL] = first, count
    cdef Tensor target = channels_last(staged, region.count, pitch)
    cdef Window window = window_over(&p.window, &target)
    cdef int i
    window.mode = ZEROS
    for i in range(3):
        window.axis[i].size = band.start[DEPTH + i] + band.count[DEPTH + i]
    stage(staged, &p.dy, &window, &region, &ZERO)
    if bias_sums != NULL:
        add_columns(staged, pixels_in(&region), pitch, pitch // LANES, bias_sums)
    cdef Grid grid = grid_over(&window, band, job.height_size, job.size)
    grid.vectors, grid.pitch, grid.point_step = pitch // LANES, job.panel, job.dy_point_step
    to_points(OUTPUT_GRADIENT, &grid, staged, <real*>(scratch + job.dy_points))


cdef void accumulate(const Pass* p, const Share* share, const Box* band, real* sums, Ahead* next_band,
                     char* scratch) noexcept nogil:
    cdef const Job* job = <const Job*>p.job
    cdef Box region = input_cells(&p.window, band, job.height_size, job.size, 0, share.inputs)
    cdef const real* cells
    cdef Grid grid = grid_over(&p.window, band, job.height_size, job.size)
    cdef Py_ssize_t points = points_of(job.height_size) * points_of(job.size), biases = round_up(share.outputs, LANES)
    cdef Py_ssize_t group, i, tap, point, channel, plane = grid.rows * grid.columns
    cdef Product product
    clear_product(&product)
    product.ahead = next_band
    grid.planes, grid.pitch, grid.point_step = region.count[DEPTH], job.x_pitch, job.x_point_step

    product.taps, product.depth = band.count[BATCH] * band.count[DEPTH], plane
    if p.window.axis[0].kernel == 1 and p.window.axis[0].stride == 1:  # the planes of x and of dy match
        product.taps, product.depth = 1, product.taps * plane
    cdef Py_ssize_t* x_planes = <Py_ssize_t*>(scratch + job.tables)
    cdef Py_ssize_t* dy_planes = x_planes + product.taps
    for i in range(product.taps):
        x_planes[i] = plane * job.x_pitch * (i // band.count[DEPTH] * grid.planes
                                             + i % band.count[DEPTH] * p.window.axis[0].stride)
        dy_planes[i] = i * plane * job.panel
    product.rows, product.accumulate, product.c_row_step = share.inputs, True, biases
    product.a_taps, product.a_row_step, product.a_step = x_planes, 1, job.x_pitch
    product.b_taps, product.b_step, product.panel = dy_planes, job.panel, job.panel

    for group in range(share.group, share.group + share.groups):
        region.start[CHANNEL] = group * p.in_channels + share.input
        cells = find_input(stage, &p.x, &p.window, band, &region, <real*>(scratch + job.staged), &grid)
        to_points(INPUT, &grid, cells, <real*>(scratch + job.x_points))
        for i in range(ceil_div(share.outputs, job.panel)):
            channel = i * job.panel
            product.columns = min(job.panel, biases - channel)
            transform_dy(p, band, group * p.out_channels + share.output + channel,
                         min(job.panel, share.outputs - channel), sums + channel if share.input == 0 else NULL, scratch)
            for point in range(points):
                product.b = <real*>(scratch + job.dy_points) + point * job.dy_point_step
                for tap in range(p.window.axis[0].kernel):
                    product.a = (<real*>(scratch + job.x_points) + point * job.x_point_step
                                 + tap * p.window.axis[0].dilation * plane * job.x_pitch)
                    product.c = sums + biases + (tap * points + point) * job.sum_step + channel
                    multiply_in_passes(multiply, &product, max(1, job.pass_tiles // product.depth), job.pass_tiles)
        sums += job.group_elements


cdef inline void from_points(int height_size, int size, const real* sums, Py_ssize_t sum_step, real* taps,
                             Py_ssize_t outputs) noexcept nogil:
    cdef Py_ssize_t vector
    for vector in range(outputs // LANES):
        transform_tile(WEIGHT_GRADIENT, height_size, size, sums + vector * LANES, (size + 2) * sum_step, sum_step,
                       NULL, NULL, taps + vector * LANES, outputs)


cdef void taps_of(const Job* job, const real* sums, real* taps, Py_ssize_t outputs) noexcept nogil:
    """Set [tap, output] for one input and one depth tap."""
    if job.height_size == 4:
        from_points(4, 4, sums, job.sum_step, taps, outputs)
    elif job.height_size == 2:
        from_points(2, 2, sums, job.sum_step, taps, outputs)
    elif job.size == 4:
        from_points(1, 4, sums, job.sum_step, taps, outputs)
    else:
        from_points(1, 2, sums, job.sum_step, taps, outputs)


cdef void deliver(const Pass* p, const Share* share, const real* sums, char* scratch) noexcept nogil:
    """Scratch holds the taps of one vector's worth of inputs at a time."""
    cdef const Job* job = <const Job*>p.job
    cdef Py_ssize_t biases = round_up(share.outputs, LANES), taps = count_taps(&p.window)
    cdef Py_ssize_t points = points_of(job.height_size) * points_of(job.size), depth_taps = p.window.axis[0].kernel
    cdef Py_ssize_t group, output, part, first, channel, tap
    cdef real* staged = <real*>(scratch + job.staged)
    cdef Tensor source, target
    cdef Box box
    for group in range(share.group, share.group + share.groups):
        output = group * p.out_channels + share.output
        for part in range(ceil_div(share.inputs, LANES)):
            first = part * LANES
            box = weights_of(&p.window, output, share.outputs, share.input + first,
                             min(<Py_ssize_t>LANES, share.inputs - first))
            for channel in range(box.count[CHANNEL]):
                for tap in range(depth_taps):
                    taps_of(job, sums + (1 + first + channel) * biases + tap * points * job.sum_step,
                            staged + (channel * taps + tap * (taps // depth_taps)) * biases, biases)
            source, target = sums_tensor(staged, &box, 1, taps * biases, biases), moved(&p.dw, box.start)
            copy(&target, &source, box.count)
        if share.input == 0:
            box = biases_of(output, share.outputs)
            source, target = sums_tensor(sums, &box, 1, 0, 0), moved(&p.dbias, box.start)
            copy(&target, &source, box.count)
        sums += job.group_elements


def kernel(Job job):
    return <size_t>accumulate, <size_t>deliver, (<char*>&job)[:sizeof(Job)]
