"""Forward convolution with Winograd's transforms, a box of tiles at a time."""

from fastconv._kernels.ahead cimport Ahead, fetch_later, fetch_next_input
from fastconv._kernels.copy cimport channels_last, elements, row_of, stage_t
from fastconv._kernels.finish cimport Epilogue, epilogue_of, finish_t, writes_directly
from fastconv._kernels.gemm cimport START_C, Product, clear_product, multiply_in_passes, multiply_t
from fastconv._kernels.grouped cimport each_group
from fastconv._kernels.program cimport Call
from fastconv._kernels.simd cimport (
    LANES, REAL_BYTES, any_lane, at_least, at_most, is_nan, load, load_some, real, sibling, splat, store_some, vec,
)
from fastconv._kernels.team cimport Team, read_team, spread
from fastconv._kernels.tensor cimport (
    BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, list_pixels, moved, round_up,
)
from fastconv._kernels.transforms cimport (
    INPUT, MOST_POINTS, OUTPUT, OUTPUT_GRADIENT, WEIGHTS, Grid, find_input, grid_over, input_cells, points_of,
    tile_start, transform_tile,
)
from fastconv._kernels.window cimport count_taps, list_taps, output_step

cdef multiply_t multiply = <multiply_t>sibling(__name__, "gemm", "multiply")
cdef stage_t stage = <stage_t>sibling(__name__, "copy", "stage")
cdef finish_t finish = <finish_t>sibling(__name__, "finish", "finish")
cdef real ZERO = 0

cdef struct Job:
    int size, height_size
    Py_ssize_t in_channels, out_channels  # of one group
    Py_ssize_t panel, depth_block
    Py_ssize_t pitch, point_step          # of the transformed input
    Py_ssize_t product_step               # between the products of two points
    Py_ssize_t transformed                # where the transformed weights start, after the plain ones
    Py_ssize_t weight_step                # unless 0, weights are transformed as they are needed: per point
    bint far_weights                      # they come from beyond L2
    Py_ssize_t staged, points, products, weights, sums, tables  # byte offsets in scratch

cdef struct Tile:
    # One tile's outputs in one panel. Steps are in elements.
    Py_ssize_t rows, columns, channels
    const real* bias    # or NULL
    const real* addend  # or NULL
    real* y
    Py_ssize_t y_row_step, y_column_step, addend_row_step, addend_column_step
    const Epilogue* epilogue

ctypedef bint (*from_points_t)(const Tile* tile, const real* products, Py_ssize_t step) noexcept nogil


cdef inline bint list_cells(int height_size, int size, const Grid* grid, Py_ssize_t d, Py_ssize_t h, Py_ssize_t w,
                            const real* tile, const real** table) noexcept nogil:
    """If a tile of input holds padding, list its cells and return True."""
    cdef int rows = points_of(height_size), i, j
    if grid.zeros == NULL:
        return False
    cdef bint in_plane = grid.first[0] <= d < grid.end[0], in_column
    if (in_plane and grid.first[1] <= h and h + (rows - 1) * grid.row_gap < grid.end[1]
            and grid.first[2] <= w and w + (size + 1) * grid.column_gap < grid.end[2]):
        return False
    for j in range(size + 2):
        in_column = in_plane and grid.first[2] <= w + j * grid.column_gap < grid.end[2]
        for i in range(rows):
            table[j * rows + i] = grid.zeros
            if in_column and grid.first[1] <= h + i * grid.row_gap < grid.end[1]:
                table[j * rows + i] = tile + i * grid.row_gap * grid.height_step + j * grid.column_gap * grid.width_step
    return True


cdef inline void each_tile(int kind, int height_size, int size, const Grid* grid, const real* cells,
                           real* points) noexcept nogil:
    cdef Py_ssize_t n, d, i, j, h, w, vector, at, last = (grid.vectors - 1) * LANES - grid.back
    cdef Py_ssize_t row_step = grid.row_gap * grid.height_step, column_step = grid.column_gap * grid.width_step
    cdef Py_ssize_t point_step = grid.point_step
    cdef const real* table[MOST_POINTS]
    cdef const real* tile
    for n in range(grid.images):
        for d in range(grid.planes):
            for i in range(grid.rows):
                h = tile_start(i, height_size, grid.row_gap)
                for j in range(grid.columns):
                    w = tile_start(j, size, grid.column_gap)
                    tile = cells + n * grid.batch_step + d * grid.depth_step + h * grid.height_step
                    tile += w * grid.width_step
                    if kind == INPUT and list_cells(height_size, size, grid, d, h, w, tile, table):
                        for vector in range(grid.vectors):
                            at = min(vector * LANES, last)
                            transform_tile(kind, height_size, size, tile, at, 0, table, NULL, points + at, point_step)
                    else:
                        for vector in range(grid.vectors):
                            at = min(vector * LANES, last)
                            transform_tile(kind, height_size, size, tile + at, row_step, column_step, NULL, NULL,
                                           points + at, point_step)
                    points += grid.pitch


cdef inline void by_size(int kind, const Grid* grid, const real* cells, real* points) noexcept nogil:
    if grid.height_size == 4:
        each_tile(kind, 4, 4, grid, cells, points)
    elif grid.height_size == 2:
        each_tile(kind, 2, 2, grid, cells, points)
    elif grid.size == 4:
        each_tile(kind, 1, 4, grid, cells, points)
    else:
        each_tile(kind, 1, 2, grid, cells, points)


cdef void to_points(int kind, const Grid* grid, const real* cells, real* points) noexcept nogil:
    if kind == INPUT:
        by_size(INPUT, grid, cells, points)
    elif kind == WEIGHTS:
        by_size(WEIGHTS, grid, cells, points)
    else:
        by_size(OUTPUT_GRADIENT, grid, cells, points)


cdef inline void store_tile(int height_size, int size, bint whole, const Tile* tile, Py_ssize_t channel,
                            vec* values) noexcept nogil:
    """Add the bias and the addend to one vector of channels, clamp, and store. A `whole` tile needs no checks."""
    cdef Py_ssize_t lanes = LANES if whole else tile.channels - channel
    cdef vec bias = splat(0) if tile.bias == NULL else load(tile.bias + channel), value
    cdef vec low = splat(tile.epilogue.low), high = splat(tile.epilogue.high)
    cdef Py_ssize_t i, j
    cdef Tile t = tile[0]
    cdef bint clamp = tile.epilogue.clamp
    for i in range(height_size if whole else t.rows):
        for j in range(size if whole else t.columns):
            value = values[i * size + j] + bias
            if t.addend != NULL:
                value += load_some(t.addend + i * t.addend_row_step + j * t.addend_column_step + channel, lanes)
            if clamp:
                value = at_most(at_least(value, low), high)
            store_some(t.y + i * t.y_row_step + j * t.y_column_step + channel, value, lanes)


cdef void store_any_tile(int size, const Tile* tile, Py_ssize_t channel, vec* values) noexcept nogil:
    store_tile(0, size, False, tile, channel, values)


cdef inline bint from_points(int height_size, int size, const Tile* tile, const real* products,
                             Py_ssize_t step) noexcept nogil:
    """Transform back and store. False if anything was not finite."""
    cdef vec values[16]
    cdef vec spare[16]
    cdef vec checks[2]
    cdef Py_ssize_t channel = 0
    cdef int i
    checks[0] = checks[1] = splat(0)
    while channel < tile.channels:
        transform_tile(OUTPUT, height_size, size, products + channel, (size + 2) * step, step, NULL, values, NULL, 0)
        for i in range(height_size * size):
            checks[i % 2] += values[i] * splat(0)
        if tile.rows == height_size and tile.columns == size and channel + LANES <= tile.channels:
            store_tile(height_size, size, True, tile, channel, values)
        else:
            for i in range(height_size * size):
                spare[i] = values[i]
            store_any_tile(size, tile, channel, spare)
        channel += LANES
    return not any_lane(is_nan(checks[0] + checks[1]))


cdef bint from_4x4(const Tile* tile, const real* products, Py_ssize_t step) noexcept nogil:
    return from_points(4, 4, tile, products, step)


cdef bint from_2x2(const Tile* tile, const real* products, Py_ssize_t step) noexcept nogil:
    return from_points(2, 2, tile, products, step)


cdef bint from_4(const Tile* tile, const real* products, Py_ssize_t step) noexcept nogil:
    return from_points(1, 4, tile, products, step)


cdef bint from_2(const Tile* tile, const real* products, Py_ssize_t step) noexcept nogil:
    return from_points(1, 2, tile, products, step)


cdef void redo_directly(const Call* call, const Tile* tile, const Grid* grid, const real* cells, const real* w,
                        Py_ssize_t* tables) noexcept nogil:
    """Sum a tile's products themselves, so that a NaN or an infinity stays within its windows."""
    cdef const Job* job = <const Job*>call.job
    cdef Py_ssize_t rows[16]
    cdef vec values[16]
    cdef Py_ssize_t i, vector
    cdef Product p
    clear_product(&p)
    p.taps = list_taps(call.window, 3, tables)
    for i in range(p.taps):
        tables[p.taps + i] = i * job.panel
    p.rows, p.columns, p.depth = job.height_size * job.size, LANES, job.in_channels
    for i in range(p.rows):
        rows[i] = i // job.size * grid.row_gap * grid.height_step + i % job.size * grid.column_gap * grid.width_step
    p.a, p.a_rows, p.a_taps, p.a_step = cells, rows, tables, 1
    p.b_taps, p.b_step, p.panel = tables + p.taps, p.taps * job.panel, LANES
    p.c, p.c_row_step = <real*>values, LANES
    for vector in range(ceil_div(tile.channels, LANES)):
        p.b = w + vector * LANES
        multiply(&p)
        store_any_tile(job.size, tile, vector * LANES, values)


cdef void store_panel(const Call* call, const Box* outputs, const Box* region, Grid* grid, const Tensor* sums,
                      Tile* tile, Py_ssize_t channel, const real* w, Py_ssize_t* tables, char* scratch) noexcept nogil:
    """Bring back every tile of the panel that starts at `channel` of the box, and has the plain weights `w`."""
    cdef const Job* job = <const Job*>call.job
    cdef const Tensor* addend = &tile.epilogue.addend
    cdef const real* products = <real*>(scratch + job.products)
    cdef from_points_t back = ((from_4x4 if job.size == 4 else from_2x2) if job.height_size > 1
                               else (from_4 if job.size == 4 else from_2))
    cdef Py_ssize_t n, d, i, j, h, x
    tile.y_row_step, tile.y_column_step = elements(sums, HEIGHT) * grid.row_gap, elements(sums, WIDTH) * grid.column_gap
    tile.addend, tile.addend_row_step, tile.addend_column_step = NULL, 0, 0
    if addend.data != NULL:
        tile.addend_row_step = elements(addend, HEIGHT) * grid.row_gap
        tile.addend_column_step = elements(addend, WIDTH) * grid.column_gap
    for n in range(outputs.count[BATCH]):
        for d in range(outputs.count[DEPTH]):
            for i in range(grid.rows):
                h = tile_start(i, job.height_size, grid.row_gap)
                tile.rows = cells_left(outputs.count[HEIGHT] - h, job.height_size, grid.row_gap)
                for j in range(grid.columns):
                    x = tile_start(j, job.size, grid.column_gap)
                    tile.columns = cells_left(outputs.count[WIDTH] - x, job.size, grid.column_gap)
                    tile.y = row_of(sums, n, d, h) + x * elements(sums, WIDTH) + channel
                    if addend.data != NULL:
                        tile.addend = row_of(addend, n, d, h) + x * elements(addend, WIDTH) + channel
                    if not back(tile, products, job.product_step):
                        if grid.zeros != NULL:  # the direct sums need their padding staged
                            stage(<real*>(scratch + job.staged), &call.x, call.window, region, &ZERO)
                            grid[0] = grid_over(call.window, outputs, job.height_size, job.size)
                        redo_directly(call, tile, grid, <real*>(scratch + job.staged) + n * grid.batch_step
                                      + d * output_step(&call.window.axis[0]) + h * grid.height_step
                                      + x * grid.width_step, w, tables)
                    products += job.panel


cdef inline Py_ssize_t cells_left(Py_ssize_t outputs, Py_ssize_t size, Py_ssize_t gap) noexcept nogil:
    return size if outputs > (size - 1) * gap else ceil_div(outputs, gap)


cdef inline Grid weight_grid(int height_size, int size, Py_ssize_t depth_taps, Py_ssize_t channels, Py_ssize_t panel,
                             Py_ssize_t point_step) noexcept nogil:
    """One depth tap of plain weights, which are [channel, tap, column]: a tile for each channel."""
    cdef Grid grid
    grid.size, grid.height_size, grid.planes, grid.back = size, height_size, channels, 0
    grid.images = grid.rows = grid.columns = grid.row_gap = grid.column_gap = 1
    grid.width_step, grid.height_step, grid.batch_step = panel, 3 * panel, 0
    grid.depth_step = depth_taps * (9 if height_size > 1 else 3) * panel
    grid.vectors, grid.pitch, grid.point_step = panel // LANES, panel, point_step
    return grid


cdef void multiply_plain(const Job* job, const Product* whole, const real* w, char* scratch) noexcept nogil:
    """The products at all points, from a panel of plain weights: a quarter as much to fetch from memory."""
    cdef Py_ssize_t points = points_of(job.height_size) * points_of(job.size), block, first, tap, point
    cdef Grid grid = weight_grid(job.height_size, job.size, whole.taps, 0, job.panel, job.weight_step)
    cdef Py_ssize_t square = grid.depth_step // whole.taps
    cdef Product p = whole[0]
    p.taps, p.a_taps, p.next_step, grid.vectors = 1, NULL, ceil_div(square, points), p.columns // LANES
    for block in range(ceil_div(job.in_channels, job.depth_block)):
        first = block * job.depth_block
        p.depth = grid.planes = min(job.depth_block, job.in_channels - first)
        if job.far_weights:
            p.b_next = w + (first + p.depth) * grid.depth_step
        for tap in range(whole.taps):
            to_points(WEIGHTS, &grid, w + first * grid.depth_step + tap * square, <real*>(scratch + job.weights))
            for point in range(points):
                p.a = <real*>(scratch + job.points) + point * job.point_step + whole.a_taps[tap] + first
                p.b = <real*>(scratch + job.weights) + point * job.weight_step
                p.c = <real*>(scratch + job.products) + point * job.product_step
                multiply(&p)
                if job.far_weights:
                    p.b_next += p.depth * p.next_step
            p.start_kind = START_C


cdef void multiply_transformed(const Job* job, Product* p, const real* w, char* scratch) noexcept nogil:
    """The same, from a panel of transformed weights: [point, depth tap, channel, column]."""
    cdef Py_ssize_t point
    for point in range(points_of(job.height_size) * points_of(job.size)):
        p.a = <real*>(scratch + job.points) + point * job.point_step
        p.b = w + point * p.taps * job.in_channels * job.panel
        p.c = <real*>(scratch + job.products) + point * job.product_step
        p.b_next = p.b if job.far_weights else NULL
        multiply_in_passes(multiply, p, max(1, job.depth_block // p.depth), job.depth_block)


cdef void convolve_group(const Call* call, const Box* outputs, Py_ssize_t group, char* scratch) noexcept nogil:
    """Depth taps are summed directly, in the products."""
    cdef const Job* job = <const Job*>call.job
    cdef Box region = input_cells(call.window, outputs, job.height_size, job.size, group * job.in_channels,
                                  job.in_channels)
    cdef Grid grid
    grid.height_size, grid.size, grid.pitch, grid.point_step = job.height_size, job.size, job.pitch, job.point_step
    cdef const real* cells = find_input(stage, &call.x, call.window, outputs, &region, <real*>(scratch + job.staged),
                                        &grid)
    to_points(INPUT, &grid, cells, <real*>(scratch + job.points))

    cdef Tensor sums = moved(&call.y, outputs.start)
    cdef Epilogue epilogue = epilogue_of(call, outputs, CHANNEL)
    if not writes_directly(call, CHANNEL, outputs.count[CHANNEL]):
        sums = channels_last(<real*>(scratch + job.sums), outputs.count, round_up(outputs.count[CHANNEL], LANES))
    cdef Py_ssize_t plane = grid.rows * grid.columns * job.pitch, block = job.in_channels * job.panel, i
    cdef Box tiles = outputs[0]
    cdef Product p
    clear_product(&p)
    tiles.count[HEIGHT], tiles.count[WIDTH] = 1, grid.rows * grid.columns
    p.rows, p.taps = tiles.count[BATCH] * tiles.count[DEPTH] * tiles.count[WIDTH], call.window.axis[0].kernel
    cdef Py_ssize_t* a_rows = <Py_ssize_t*>(scratch + job.tables)
    cdef Py_ssize_t* a_taps = a_rows + p.rows
    cdef Py_ssize_t* b_taps = a_taps + p.taps
    list_pixels(tiles.count, grid.planes * plane, call.window.axis[0].stride * plane, 0, job.pitch, a_rows)
    for i in range(p.taps):
        a_taps[i], b_taps[i] = i * call.window.axis[0].dilation * plane, i * block
    p.a_rows, p.a_taps, p.b_taps, p.depth, p.a_step = a_rows, a_taps, b_taps, job.in_channels, 1
    p.b_step = p.panel = p.c_row_step = job.panel

    cdef Py_ssize_t points = points_of(job.height_size) * points_of(job.size)
    cdef Py_ssize_t first = outputs.start[CHANNEL] + group * (round_up(job.out_channels, job.panel) - job.out_channels)
    cdef Tile tile
    tile.epilogue = &epilogue
    cdef Ahead ahead
    ahead.count, p.ahead = 0, &ahead
    fetch_next_input(&ahead, call, outputs, region.start[CHANNEL], job.in_channels, REAL_BYTES)
    if sums.data != scratch + job.sums:
        fetch_later(&ahead, &call.y, outputs, REAL_BYTES)
    cdef const real* plain
    for i in range(ceil_div(outputs.count[CHANNEL], job.panel)):
        tile.channels = min(job.panel, outputs.count[CHANNEL] - i * job.panel)
        tile.bias = NULL if call.bias == NULL else <real*>call.bias + first
        p.columns = round_up(tile.channels, LANES)
        plain = <const real*>call.weights + first * count_taps(call.window) * job.in_channels
        if job.weight_step:
            multiply_plain(job, &p, plain, scratch)
        else:
            multiply_transformed(job, &p, <const real*>call.weights + job.transformed
                                 + first * points * p.taps * job.in_channels, scratch)
        store_panel(call, outputs, &region, &grid, &sums, &tile, i * job.panel, plain, b_taps + p.taps, scratch)
        first += job.panel
    finish(call, outputs, &sums, epilogue.done)


cdef void block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef const Job* job = <const Job*>call.job
    each_group(convolve_group, call, box, job.out_channels, job.panel, scratch)


def kernel(Job job):
    return <size_t>block, (<char*>&job)[:sizeof(Job)]


cdef struct Weights:
    Grid grid
    const real* plain
    real* transformed
    Py_ssize_t depth_taps, points, pieces


cdef void transform_task(const void* context, Py_ssize_t task, char* scratch) noexcept nogil:
    """Some of the channels of one panel."""
    cdef const Weights* w = <const Weights*>context
    cdef Grid grid = w.grid
    cdef Py_ssize_t piece = task % w.pieces, panel = task // w.pieces, channels = grid.planes, tap
    cdef Py_ssize_t first = channels * piece // w.pieces
    grid.planes = channels * (piece + 1) // w.pieces - first
    for tap in range(w.depth_taps):
        to_points(WEIGHTS, &grid,
                  w.plain + (panel * channels + first) * grid.depth_step + tap * (grid.depth_step // w.depth_taps),
                  w.transformed + panel * w.points * grid.point_step + (tap * channels + first) * grid.pitch)


def transform_weights(real[::1] packed, int size, tuple kernel, Py_ssize_t channels, Py_ssize_t panels,
                      Py_ssize_t panel, target):
    """Follow the panels of plain weights with the transformed ones."""
    cdef Weights w
    cdef Team team
    cdef int height_size = size if kernel[1] == 3 else 1
    w.depth_taps, w.points, w.pieces = kernel[0], points_of(height_size) * points_of(size), ceil_div(channels, 32)
    w.grid = weight_grid(height_size, size, w.depth_taps, channels, panel, w.depth_taps * channels * panel)
    w.plain, w.transformed = &packed[0], &packed[panels * channels * w.grid.depth_step]
    read_team(target, &team)
    team.scratch_bytes, team.burst = 0, 1024
    if panels * w.pieces == 1:
        team.size = team.active = 1
    spread(transform_task, &w, panels * w.pieces, &team)


EXPORTS = {"to_points": <size_t>to_points}
