# variants: float32 float64
"""Forward convolution with Winograd's transforms, a box of tiles at a time."""

from libc.string cimport memset

from fastconv._kernels.conv.grouped cimport each_group
from fastconv._kernels.primitives.copy cimport channels_last, elements, row_of
from fastconv._kernels.primitives.epilogue cimport Epilogue, epilogue_of, writes_directly
from fastconv._kernels.primitives.gemm cimport START_C, START_ZERO, Product, clear_product
from fastconv._kernels.primitives.long_sums cimport LONGEST_CHAIN, multiply_in_blocks
from fastconv._kernels.primitives.prefetch cimport Prefetch, fetch_later, fetch_next_input
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.kernel cimport new_kernel
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.platform cimport fetch_add
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport (
    BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, list_pixels, moved, pixels_in, round_up,
)
from fastconv._kernels.runtime.window cimport Axis, count_taps, list_taps, output_step
from fastconv._kernels.simd cimport LANES, REAL_BYTES, real
from fastconv._kernels.winograd.direct cimport QUEUED, Queue, store_pixel, sum_queue
from fastconv._kernels.winograd.guard cimport ALL_ZERO, LEAST_TERMS, SUM_DIRECTLY, TRANSFORM, profile_size
from fastconv._kernels.winograd.table cimport WinogradTable, winograd_in, winograd_of
from fastconv._kernels.winograd.tile_grid cimport (
    Input, TileAxis, TileGrid, choose_taps, count_parts, count_points, count_tiles, input_cells, open_input, tile_start,
    transform_input,
)
from fastconv._kernels.winograd.tile_loops cimport TileRow, cells_left, each_tile, from_points, is_square, turned
from fastconv._kernels.winograd.transforms cimport INPUT, OUTPUT_GRADIENT, WEIGHTS

cdef Primitives primitives = primitives_of(__name__)
cdef WinogradTable winograd = winograd_of(__name__, ("winograd/guard_loops",))
cdef real ZERO = 0
cdef Py_ssize_t redone = 0

cdef struct WinogradParams:
    TileAxis lines[2]
    Py_ssize_t in_channels, out_channels  # of one group
    Py_ssize_t panel, depth_block
    Py_ssize_t pitch, point_step          # of the transformed input
    Py_ssize_t product_step               # between the products of two points
    Py_ssize_t transformed                # where the transformed weights start, after the plain ones
    Py_ssize_t profiles                   # and where the groups' profiles start, after those
    Py_ssize_t weight_step                # unless 0, weights are transformed as they are needed: per point
    bint far_weights                      # they come from beyond L2
    Py_ssize_t staged, points, products, weights, sums, maps, verdicts, tables  # byte offsets in scratch

cdef struct DirectSource:
    # What the tiles that are not transformed need.
    Input x
    const char* verdicts
    const real* w  # the panel's plain weights
    Py_ssize_t* tables
    TileRow corner     # the run of the box's first outputs, from which the queue counts
    Queue queue


cdef inline void by_shape(int kind, const TileGrid* grid, const real* cells, real* points) noexcept nogil:
    """The tiles of 3 by 3 kernels have loops of their own."""
    cdef int large = 3 if kind == WEIGHTS else 4, small = 3 if kind == WEIGHTS else 2
    if grid.height.points == 6:
        if kind == INPUT or is_square(grid, large):
            each_tile(kind, 6, 6, large, grid, cells, points)
        else:
            each_tile(kind, 6, 6, 0, grid, cells, points)
    elif grid.height.points == 4:
        if kind == INPUT or is_square(grid, small):
            each_tile(kind, 4, 4, small, grid, cells, points)
        else:
            each_tile(kind, 4, 4, 0, grid, cells, points)
    elif grid.width.points == 6:
        each_tile(kind, 1, 6, 0, grid, cells, points)
    elif grid.width.points == 4:
        each_tile(kind, 1, 4, 0, grid, cells, points)
    else:
        each_tile(kind, 1, 1, 0, grid, cells, points)


cdef void to_points(int kind, const TileGrid* upright, const real* cells, real* points) noexcept nogil:
    cdef TileGrid grid = turned(upright)
    if kind == INPUT:
        by_shape(INPUT, &grid, cells, points)
    elif kind == WEIGHTS:
        by_shape(WEIGHTS, &grid, cells, points)
    else:
        by_shape(OUTPUT_GRADIENT, &grid, cells, points)


cdef bint bring_back(const TileRow* run, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
    """`from_points`, for any shape of tile."""
    cdef const TileAxis* lines = run.lines
    cdef Py_ssize_t points = count_points(lines)
    cdef bint whole_vectors = run.channels % LANES == 0
    if points == 36:
        if lines[0].size == lines[1].size == 4 and whole_vectors:
            return from_points(6, 6, 4, True, run, first, end)
        return from_points(6, 6, 0, False, run, first, end)
    if points == 16:
        if lines[0].size == lines[1].size == 2 and whole_vectors:
            return from_points(4, 4, 2, True, run, first, end)
        return from_points(4, 4, 0, False, run, first, end)
    if points == 6:
        if whole_vectors and lines[1].size == 4:
            return from_points(1, 6, 4, True, run, first, end)
        if whole_vectors:
            return from_points(1, 6, 0, True, run, first, end)
        return from_points(1, 6, 0, False, run, first, end)
    if points == 4:
        return from_points(1, 4, 0, False, run, first, end)
    return from_points(1, 1, 0, False, run, first, end)


cdef void empty_queue(const Call* call, DirectSource* source, char* scratch) noexcept nogil:
    cdef const WinogradParams* job = <const WinogradParams*>call.job
    cdef real* staged = <real*>(scratch + job.staged)
    cdef Py_ssize_t taps = list_taps(call.window, call.window.axis[2].kernel, source.tables), i
    for i in range(taps):
        source.tables[taps + i] = i * job.panel
    if source.x.zeros != NULL:
        primitives.stage(staged, &call.x, call.window, &source.x.region, &ZERO)
        source.x.zeros = NULL
    sum_queue(primitives.gemm, &source.queue, &source.corner, staged, source.w, job.in_channels, taps, source.tables)
    fetch_add(&redone, source.queue.count * source.corner.channels)
    source.queue.count = 0


cdef void bypass(const Call* call, const TileRow* run, Py_ssize_t tile, bint is_zero, DirectSource* source,
                 Py_ssize_t corner, char* scratch) noexcept nogil:
    """Store a tile of zeros, or else queue its outputs. `corner` is where the run's input starts, once staged."""
    cdef const TileAxis* along = &run.lines[1]
    cdef Queue* queue = &source.queue
    cdef Py_ssize_t w = tile_start(tile, along.size, along.gap), row, i, column, at, addend_at
    for row in range(run.rows):
        for i in range(cells_left(along, run.outputs - w)):
            column = w + i * along.gap
            at = row * run.y_row_step + column * run.y_step
            addend_at = row * run.addend_row_step + column * run.addend_step
            if is_zero:
                store_pixel(run, NULL, at, addend_at)
                continue
            queue.inputs[queue.count] = corner + column * output_step(&call.window.axis[2])
            queue.outputs[queue.count] = run.y - source.corner.y + at
            queue.addends[queue.count] = run.addend - source.corner.addend + addend_at
            queue.count += 1
            if queue.count == QUEUED:
                empty_queue(call, source, scratch)
        corner += run.lines[0].gap * output_step(&call.window.axis[1])


cdef void store_run(const Call* call, const TileRow* run, Py_ssize_t tiles, const char* verdicts, DirectSource* source,
                    Py_ssize_t corner, char* scratch) noexcept nogil:
    """A transformed tile that overflowed is summed again directly."""
    cdef Py_ssize_t first = 0, end, tile
    while first < tiles:
        end = first + 1
        if verdicts[first] != TRANSFORM:
            bypass(call, run, first, verdicts[first] == ALL_ZERO, source, corner, scratch)
        else:
            while end < tiles and verdicts[end] == TRANSFORM:
                end += 1
            if not bring_back(run, first, end):
                for tile in range(first, end):
                    if not bring_back(run, tile, tile + 1):
                        bypass(call, run, tile, False, source, corner, scratch)
        first = end


cdef void store_panel(const Call* call, const Box* outputs, const Box* tiles, const Tensor* sums, const Tensor* addend,
                      TileRow* run, Py_ssize_t channel, DirectSource* source, char* scratch) noexcept nogil:
    """Bring back every tile of the panel that starts at `channel` of the box."""
    cdef const WinogradParams* job = <const WinogradParams*>call.job
    cdef const TileAxis* height = &job.lines[0]
    cdef const Axis* axes = &call.window.axis[0]
    cdef const char* verdicts = source.verdicts
    cdef Py_ssize_t n, d, i, h
    run.lines, run.outputs = height, outputs.count[WIDTH]
    run.products, run.pitch, run.point_step = <real*>(scratch + job.products), job.panel, job.product_step
    run.y_row_step, run.y_step = elements(sums, HEIGHT) * height.gap, elements(sums, WIDTH)
    run.addend, run.addend_row_step, run.addend_step = NULL, 0, 0
    if addend.data != NULL:
        run.addend_row_step, run.addend_step = elements(addend, HEIGHT) * height.gap, elements(addend, WIDTH)
    for n in range(outputs.count[BATCH]):
        for d in range(outputs.count[DEPTH]):
            for i in range(tiles.count[HEIGHT]):
                h = tile_start(i, height.size, height.gap)
                run.rows, run.y = cells_left(height, outputs.count[HEIGHT] - h), row_of(sums, n, d, h) + channel
                if addend.data != NULL:
                    run.addend = row_of(addend, n, d, h) + channel
                if verdicts == source.verdicts:
                    source.corner = run[0]
                store_run(call, run, tiles.count[WIDTH], verdicts, source, n * call.window.batch_step
                          + d * output_step(&axes[0]) + h * output_step(&axes[1]), scratch)
                run.products += tiles.count[WIDTH] * job.panel
                verdicts += tiles.count[WIDTH]
    if source.queue.count:
        empty_queue(call, source, scratch)


cdef void transform_term(const TileAxis* lines, const Axis* axes, Py_ssize_t term, const real* w, Py_ssize_t channels,
                         Py_ssize_t panel, Py_ssize_t columns, real* points, Py_ssize_t point_step) noexcept nogil:
    """Bring one term of plain weights, which are [channel, tap, column], to [point, channel, column]."""
    cdef TileGrid grid
    w += choose_taps(&grid, lines, axes, term, panel)
    grid.images, grid.batch_step, grid.planes = 1, 0, channels
    grid.depth_step = axes[0].kernel * axes[1].kernel * axes[2].kernel * panel
    grid.vectors, grid.back, grid.width.pitch, grid.point_step = columns // LANES, 0, panel, point_step
    to_points(WEIGHTS, &grid, w, points)


cdef void multiply_plain(const Call* call, const Product* whole, const real* w, char* scratch) noexcept nogil:
    """The products at all points, from a panel of plain weights: several times less to fetch from memory."""
    cdef const WinogradParams* job = <const WinogradParams*>call.job
    cdef Py_ssize_t points = count_points(job.lines), parts = count_parts(job.lines), taps = count_taps(call.window)
    cdef Py_ssize_t block, first, term, point
    cdef const real* a
    cdef Product p = whole[0]
    p.taps, p.a_taps, p.next_step = 1, NULL, ceil_div(taps * job.panel, whole.taps * parts * points)
    for block in range(ceil_div(job.in_channels, job.depth_block)):
        first = block * job.depth_block
        p.depth = min(job.depth_block, job.in_channels - first)
        if job.far_weights:
            p.b_next = w + (first + p.depth) * taps * job.panel
        for term in range(whole.taps * parts):
            transform_term(job.lines, &call.window.axis[0], term, w + first * taps * job.panel, p.depth, job.panel,
                           p.columns, <real*>(scratch + job.weights), job.weight_step)
            a = <real*>(scratch + job.points) + whole.a_taps[term // parts] + term % parts * job.in_channels + first
            for point in range(points):
                p.a = a + point * job.point_step
                p.b = <real*>(scratch + job.weights) + point * job.weight_step
                p.c = <real*>(scratch + job.products) + point * job.product_step
                primitives.gemm(&p)
                if job.far_weights:
                    p.b_next += p.depth * p.next_step
            p.accumulate = whole.taps * parts * job.in_channels > LONGEST_CHAIN
            p.start_kind = START_ZERO if p.accumulate else START_C


cdef void multiply_transformed(const WinogradParams* job, Product* p, const real* w, char* scratch) noexcept nogil:
    """The same, from a panel of transformed weights: [point, term, channel, column]."""
    cdef Py_ssize_t point
    for point in range(count_points(job.lines)):
        p.a = <real*>(scratch + job.points) + point * job.point_step
        p.b = w + point * p.taps * p.depth * job.panel
        p.c = <real*>(scratch + job.products) + point * job.product_step
        p.b_next = p.b if job.far_weights else NULL
        multiply_in_blocks(primitives.gemm, p, max(1, job.depth_block // p.depth), job.depth_block, 1)


cdef void judge_tiles(const Call* call, const Input* x, const Box* outputs, Py_ssize_t tiles, Py_ssize_t group,
                      char* scratch) noexcept nogil:
    """A stride phase of one point has no transform, and so nothing to fear."""
    cdef const WinogradParams* job = <const WinogradParams*>call.job
    if count_points(job.lines) == 1:
        memset(scratch + job.verdicts, TRANSFORM, tiles)
        return
    cdef const real* profile = <const real*>call.weights + job.profiles + group * profile_size(job.in_channels)
    if profile[LEAST_TERMS] == 0:
        memset(scratch + job.verdicts, SUM_DIRECTLY, tiles)
    else:
        winograd.judge(job.lines, x, outputs, profile, <real*>(scratch + job.maps), scratch + job.verdicts)


cdef void keep_transformed(Product* p, const char* verdicts, Py_ssize_t* a_rows, Py_ssize_t* c_rows) noexcept nogil:
    """Leave the other tiles out of the products."""
    cdef Py_ssize_t tile, kept = 0
    for tile in range(p.rows):
        a_rows[kept], c_rows[kept] = a_rows[tile], tile * p.c_row_step
        kept += verdicts[tile] == TRANSFORM
    p.rows, p.c_rows = kept, c_rows


cdef void convolve_group(const Call* call, const Box* outputs, Py_ssize_t group, char* scratch) noexcept nogil:
    """Depth taps and the kernel's parts are summed directly, in the products."""
    cdef const WinogradParams* job = <const WinogradParams*>call.job
    cdef DirectSource source
    source.x.region = input_cells(job.lines, call.window, outputs)
    source.x.region.start[CHANNEL], source.x.region.count[CHANNEL] = group * job.in_channels, job.in_channels
    open_input(&source.x, primitives.stage, &call.x, call.window, <real*>(scratch + job.staged))
    source.verdicts, source.queue.count = scratch + job.verdicts, 0

    cdef Tensor sums = moved(&call.y, outputs.start)
    cdef Epilogue epilogue = epilogue_of(call, outputs, CHANNEL)
    if not writes_directly(call, CHANNEL, outputs.count[CHANNEL]):
        sums = channels_last(<real*>(scratch + job.sums), outputs.count, round_up(outputs.count[CHANNEL], LANES))
    cdef Box tiles = outputs[0]
    tiles.count[HEIGHT] = count_tiles(&job.lines[0], outputs.count[HEIGHT])
    tiles.count[WIDTH] = count_tiles(&job.lines[1], outputs.count[WIDTH])
    cdef Py_ssize_t row = tiles.count[WIDTH] * job.pitch, plane = tiles.count[HEIGHT] * row, i
    cdef Product p
    clear_product(&p)
    p.rows = pixels_in(&tiles)
    p.taps, p.depth = call.window.axis[0].kernel, count_parts(job.lines) * job.in_channels
    cdef Py_ssize_t* a_rows = <Py_ssize_t*>(scratch + job.tables)
    cdef Py_ssize_t* a_taps = a_rows + 2 * p.rows
    cdef Py_ssize_t* b_taps = a_taps + p.taps
    source.tables = b_taps + p.taps
    list_pixels(tiles.count, source.x.region.count[DEPTH] * plane, call.window.axis[0].stride * plane, row, job.pitch,
                a_rows)
    for i in range(p.taps):
        a_taps[i], b_taps[i] = i * call.window.axis[0].dilation * plane, i * p.depth * job.panel
    p.a_rows, p.a_taps, p.b_taps, p.a_step = a_rows, a_taps, b_taps, 1
    p.b_step = p.panel = p.c_row_step = job.panel
    judge_tiles(call, &source.x, outputs, p.rows, group, scratch)
    keep_transformed(&p, source.verdicts, a_rows, a_rows + p.rows)
    if p.rows:
        transform_input(to_points, job.lines, &source.x, outputs, <real*>(scratch + job.points), job.pitch,
                        job.point_step)

    cdef Py_ssize_t first = outputs.start[CHANNEL] + group * (round_up(job.out_channels, job.panel) - job.out_channels)
    cdef TileRow run
    run.clamp, run.low, run.high = epilogue.clamp, epilogue.low, epilogue.high
    cdef Prefetch ahead
    ahead.count, p.ahead = 0, &ahead
    fetch_next_input(&ahead, call, outputs, source.x.region.start[CHANNEL], job.in_channels, REAL_BYTES)
    if sums.data != scratch + job.sums:
        fetch_later(&ahead, &call.y, outputs, REAL_BYTES)
    for i in range(ceil_div(outputs.count[CHANNEL], job.panel)):
        run.channels = min(job.panel, outputs.count[CHANNEL] - i * job.panel)
        run.bias = NULL if call.bias == NULL else <real*>call.bias + first
        p.columns = round_up(run.channels, LANES)
        source.w = <const real*>call.weights + first * count_taps(call.window) * job.in_channels
        if p.rows and job.weight_step:
            multiply_plain(call, &p, source.w, scratch)
        elif p.rows:
            multiply_transformed(job, &p, <const real*>call.weights + job.transformed
                                 + first * count_points(job.lines) * p.taps * p.depth, scratch)
        store_panel(call, outputs, &tiles, &sums, &epilogue.addend, &run, i * job.panel, &source, scratch)
        first += job.panel
    primitives.epilogue(call, outputs, &sums, epilogue.done)


cdef void block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef const WinogradParams* job = <const WinogradParams*>call.job
    each_group(convolve_group, call, box, job.out_channels, job.panel, scratch)


def kernel(WinogradParams job):
    return box_kernel(block, &job, sizeof(WinogradParams))


def summed_directly():
    """How many elements of y were summed directly since this module was loaded."""
    return redone


cdef struct FilterParams:
    TileAxis lines[2]
    Axis axes[3]  # only their kernels
    Py_ssize_t channels, panels, panel, taps, terms, pieces


cdef void transform_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    """Some of the channels of one panel."""
    cdef const FilterParams* w = <const FilterParams*>params
    cdef real* plain = <real*>args[0].data
    cdef real* transformed = plain + w.panels * w.channels * w.taps * w.panel
    cdef Py_ssize_t piece = task % w.pieces, panel = task // w.pieces, point_step = w.terms * w.channels * w.panel
    cdef Py_ssize_t first = w.channels * piece // w.pieces, count = w.channels * (piece + 1) // w.pieces - first, term
    for term in range(w.terms):
        transform_term(w.lines, w.axes, term, plain + (panel * w.channels + first) * w.taps * w.panel, count,
                       w.panel, w.panel, transformed + panel * count_points(w.lines) * point_step
                       + (term * w.channels + first) * w.panel, point_step)


def transforming(TileAxis height, TileAxis width, tuple kernel, Py_ssize_t channels, Py_ssize_t panels,
                 Py_ssize_t panel, Py_ssize_t pieces):
    """Follows the panels of plain weights in its arg with the transformed ones. A panel is `pieces` tasks."""
    cdef FilterParams w
    cdef int i
    w.lines[0], w.lines[1], w.channels, w.panels, w.panel, w.taps = height, width, channels, panels, panel, 1
    for i in range(3):
        w.axes[i].kernel = kernel[i]
        w.taps *= w.axes[i].kernel
    w.terms, w.pieces = w.axes[0].kernel * count_parts(w.lines), pieces
    return new_kernel(transform_task, &w, sizeof(FilterParams))


def fill(capsule):
    winograd_in(capsule).to_points = to_points
