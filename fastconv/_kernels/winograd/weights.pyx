# variants: float32 float64
"""The weight gradient with Winograd's transforms: x and dy go to the points, where their products are summed."""

from libc.math cimport NAN
from libc.string cimport memset

from fastconv._kernels.conv_grad.partials cimport (
    Pass, Share, add_columns, biases_of, share_kernel_in, sums_tensor, weights_of,
)
from fastconv._kernels.primitives.copy cimport channels_last, window_over
from fastconv._kernels.primitives.gemm cimport Product, clear_product, multiply_in_passes
from fastconv._kernels.primitives.prefetch cimport Prefetch
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.tensor cimport (
    BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved, pixels_in, round_up,
)
from fastconv._kernels.runtime.window cimport ZEROS, Window, count_taps
from fastconv._kernels.simd cimport LANES, REAL_BYTES, real, store, vec
from fastconv._kernels.winograd.audit cimport Audit, Block, list_gains, raise_bound
from fastconv._kernels.winograd.table cimport WinogradTable, winograd_of
from fastconv._kernels.winograd.tile_grid cimport (
    Input, TileAxis, TileGrid, choose_taps, count_parts, count_points, count_tiles, grid_over, input_cells, open_input,
    transform_input, whole_tiles,
)
from fastconv._kernels.winograd.tile_loops cimport cells_of, is_square, turned
from fastconv._kernels.winograd.transforms cimport (
    MOST_CELLS, MOST_POINTS, OUTPUT_GRADIENT, WEIGHT_GRADIENT, TileCells, columns_from_points, line_from_points,
)

cdef Primitives primitives = primitives_of(__name__)
cdef WinogradTable winograd = winograd_of(__name__, ("winograd/forward", "winograd/audit_loops"))
cdef real ZERO = 0

cdef struct GradientParams:
    TileAxis lines[2]
    Py_ssize_t panel, pass_tiles, tile_cycles
    Py_ssize_t x_pitch, x_point_step, dy_point_step
    Py_ssize_t sum_step        # between the sums of two points
    Py_ssize_t group_elements  # of the sums: whole vectors of biases, then [depth tap, point, part, input, output]
    Py_ssize_t staged, x_points, dy_points, tables  # byte offsets in scratch


cdef void transform_dy(const Pass* p, const Box* band, Py_ssize_t first, Py_ssize_t count, real* bias_sums,
                       char* scratch) noexcept nogil:
    """Bring `count` channels of dy to the points. Tiles that reach past the band are filled with zeros."""
    cdef const GradientParams* job = <const GradientParams*>p.job
    cdef Box region = whole_tiles(job.lines, band)
    cdef Py_ssize_t pitch = round_up(count, LANES)
    cdef real* staged = <real*>(scratch + job.staged)
    region.start[CHANNEL], region.count[CHANNEL] = first, count
    cdef Tensor target = channels_last(staged, region.count, pitch)
    cdef Window window = window_over(&p.window, &target)
    cdef int i
    window.mode = ZEROS
    for i in range(3):
        window.axis[i].size = band.start[DEPTH + i] + band.count[DEPTH + i]
    primitives.stage(staged, &p.dy, &window, &region, &ZERO)
    if bias_sums != NULL:
        add_columns(staged, pixels_in(&region), pitch, pitch // LANES, bias_sums)
    cdef TileGrid grid = grid_over(job.lines, &window, band, count, job.panel, job.dy_point_step)
    winograd.to_points(OUTPUT_GRADIENT, &grid, staged, <real*>(scratch + job.dy_points))


cdef void accumulate(const Pass* p, const Share* share, const Box* band, real* sums, Prefetch* next_band,
                     char* scratch) noexcept nogil:
    cdef const GradientParams* job = <const GradientParams*>p.job
    cdef Input x
    x.region = input_cells(job.lines, &p.window, band)
    cdef Py_ssize_t points = count_points(job.lines), biases = round_up(share.outputs, LANES)
    cdef Py_ssize_t plane = count_tiles(&job.lines[0], band.count[HEIGHT])
    cdef Py_ssize_t group, i, tap, point, channel
    plane *= count_tiles(&job.lines[1], band.count[WIDTH])
    cdef Product product
    clear_product(&product)
    product.ahead = next_band

    product.taps, product.depth = band.count[BATCH] * band.count[DEPTH], plane
    if p.window.axis[0].kernel == 1 and p.window.axis[0].stride == 1:  # the planes of x and of dy match
        product.taps, product.depth = 1, product.taps * plane
    cdef Py_ssize_t* x_planes = <Py_ssize_t*>(scratch + job.tables)
    cdef Py_ssize_t* dy_planes = x_planes + product.taps
    for i in range(product.taps):
        x_planes[i] = plane * job.x_pitch * (i // band.count[DEPTH] * x.region.count[DEPTH]
                                             + i % band.count[DEPTH] * p.window.axis[0].stride)
        dy_planes[i] = i * plane * job.panel
    product.rows, product.accumulate, product.c_row_step = count_parts(job.lines) * share.inputs, True, biases
    product.a_taps, product.a_row_step, product.a_step = x_planes, 1, job.x_pitch
    product.b_taps, product.b_step, product.panel = dy_planes, job.panel, job.panel

    for group in range(share.group, share.group + share.groups):
        x.region.start[CHANNEL], x.region.count[CHANNEL] = group * p.in_channels + share.input, share.inputs
        open_input(&x, primitives.stage, &p.x, &p.window, <real*>(scratch + job.staged))
        transform_input(winograd.to_points, job.lines, &x, band, <real*>(scratch + job.x_points), job.x_pitch,
                        job.x_point_step)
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
                    multiply_in_passes(primitives.gemm, &product, max(1, job.pass_tiles // product.depth),
                                       job.pass_tiles)
        sums += job.group_elements


cdef inline void to_taps(int height_points, int points, int square, const TileGrid* grid, const real* sums, real* taps,
                         const real* gains, real* bounds) noexcept nogil:
    cdef vec middle[MOST_CELLS * MOST_POINTS]
    cdef vec line[MOST_CELLS]
    cdef TileCells cells = cells_of(square, grid)
    cdef Py_ssize_t channel, vector, at, outputs = grid.vectors * LANES
    cdef int i, j
    for channel in range(grid.planes):
        for vector in range(grid.vectors):
            at = channel * outputs + vector * LANES
            raise_bound(height_points * points, sums + at, grid.point_step, gains, bounds + at)
            columns_from_points(WEIGHT_GRADIENT, height_points, points, cells.rows, sums + at, grid.point_step, middle)
            for i in range(1 if height_points == 1 else cells.present_rows):
                line_from_points(WEIGHT_GRADIENT, points, cells.columns, middle + i * points, line, 1)
                at = channel * grid.depth_step + vector * LANES + i * grid.height.step
                for j in range(points - 1):
                    if j < cells.present_columns:
                        store(taps + at + j * grid.width.step, line[j])


cdef void taps_of(const TileGrid* upright, const real* sums, real* taps, const real* gains,
                  real* bounds) noexcept nogil:
    """Set one term's taps in [input, tap, output], and raise their bounds. The inputs are the grid's planes."""
    cdef TileGrid grid = turned(upright)
    if grid.height.points == 6 and is_square(&grid, 3):
        to_taps(6, 6, 3, &grid, sums, taps, gains, bounds)
    elif grid.height.points == 6:
        to_taps(6, 6, 0, &grid, sums, taps, gains, bounds)
    elif grid.height.points == 4:
        to_taps(4, 4, 0, &grid, sums, taps, gains, bounds)
    elif grid.width.points == 6:
        to_taps(1, 6, 0, &grid, sums, taps, gains, bounds)
    else:
        to_taps(1, 4, 0, &grid, sums, taps, gains, bounds)


cdef void deliver(const Pass* p, const Share* share, const real* sums, char* scratch) noexcept nogil:
    """Scratch holds the taps of one vector's worth of inputs at a time."""
    cdef const GradientParams* job = <const GradientParams*>p.job
    cdef Py_ssize_t biases = round_up(share.outputs, LANES), taps = count_taps(&p.window)
    cdef Py_ssize_t plane = count_points(job.lines) * job.sum_step, parts = count_parts(job.lines)
    cdef Py_ssize_t group, i, first, term, at
    cdef Tensor source, target
    cdef Box box
    cdef TileGrid grid
    cdef Block block
    block.outputs, block.pitch, block.taps = share.outputs, biases, <real*>(scratch + job.x_points)
    block.bounds = block.taps + LANES * taps * biases
    cdef real gains[MOST_POINTS * MOST_POINTS]
    list_gains(job.lines, gains)
    cdef Audit audit
    audit.lines, audit.pixels, audit.band = <TileAxis*>job.lines, <Py_ssize_t*>p.pixels, <Py_ssize_t*>p.band
    audit.panel, audit.pass_pixels, audit.tables = job.panel, job.pass_tiles, <Py_ssize_t*>(scratch + job.tables)
    audit.staged, audit.dy = <real*>(scratch + job.staged), <real*>(scratch + job.dy_points)
    audit.missing, audit.tile_cycles = block.bounds + LANES * biases, job.tile_cycles
    audit.work = audit.missing + LANES * taps * biases
    cdef bint stands
    grid.vectors, grid.depth_step, grid.point_step = biases // LANES, taps * biases, job.sum_step
    for group in range(share.group, share.group + share.groups):
        block.output = group * p.out_channels + share.output
        for i in range(ceil_div(share.inputs, LANES)):
            first = i * LANES
            block.input = group * p.in_channels + share.input + first
            block.inputs = grid.planes = min(<Py_ssize_t>LANES, share.inputs - first)
            memset(block.bounds, 0, LANES * biases * REAL_BYTES)
            for term in range(p.window.axis[0].kernel * parts):
                at = choose_taps(&grid, job.lines, p.window.axis, term, biases)
                taps_of(&grid, sums + term // parts * plane + (1 + term % parts * share.inputs + first) * biases,
                        block.taps + at, gains, block.bounds)
            stands = winograd.check_block(p, &audit, &block)
            if not stands:
                block.taps[0] = NAN  # which makes the program run a direct solver
            box = weights_of(&p.window, block.output, share.outputs, share.input + first, block.inputs)
            source, target = sums_tensor(block.taps, &box, 1, taps * biases, biases), moved(&p.dw, box.start)
            primitives.copy(&target, &source, box.count)
            if not stands:
                return
        if share.input == 0:
            box = biases_of(block.output, share.outputs)
            source, target = sums_tensor(sums, &box, 1, 0, 0), moved(&p.dbias, box.start)
            primitives.copy(&target, &source, box.count)
        sums += job.group_elements


def fill(capsule):
    table = share_kernel_in(capsule)
    table.accumulate, table.deliver = accumulate, deliver


def job_of(GradientParams job):
    return (<char*>&job)[:sizeof(GradientParams)]
