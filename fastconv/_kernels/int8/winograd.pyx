# variants: int16
"""Exact integer convolution with Winograd's F(4, 3). winograd_transforms.pxd has the arithmetic.

Weights stay plain, as [panel, depth tap, pair of channels, tap, lane], and each box transforms them block by block.
That costs less than fetching four times as many. Blocks are summed at the points for as long as that is exact.
"""

from libc.stdint cimport int16_t
from libc.stdlib cimport abs
from libc.string cimport memset

from fastconv._kernels.conv.grouped cimport each_group
from fastconv._kernels.int8.requantize cimport rounding_of
from fastconv._kernels.int8.table cimport Int8, int8_from
from fastconv._kernels.int8.tile cimport Rounding, end_rows
from fastconv._kernels.int8.winograd_transforms cimport (
    MIDDLE, OUTPUTS, POINTS, divided, input_points, most_weight, outputs_of, weight_point,
)
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.kernel cimport new_kernel
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved
from fastconv._kernels.runtime.window cimport Window, region_of
from fastconv._kernels.simd cimport (
    LANES, REGISTERS, add_in_place, load, prefetch, prefetch_near, real, splat, store, unknown, vec,
)
from fastconv._kernels.simd.dots cimport load_shorts, short_vec, splat_short, word_vec
from fastconv._kernels.winograd.tile_grid cimport TileAxis, count_tiles, tile_start

cdef enum:
    BLOCK = 32  # pairs of channels. Their weights are always within `most_weight`.
    PANEL = 2 * LANES
    TALLEST = 6 + 2 * (REGISTERS // 32)
    SHORTEST = 4

cdef struct IntegerWinogradParams:
    TileAxis lines[2]
    Py_ssize_t in_channels, out_channels  # of one group
    Py_ssize_t marks                      # words from the weights to what `marking` has found
    Py_ssize_t cells                      # of the largest staged region
    Py_ssize_t point_step, product_step   # words between two points of a block of input, and of the products
    Py_ssize_t staged, points, weights, products, sums  # byte offsets in scratch

cdef struct LinkedParams:
    IntegerWinogradParams job
    Int8 int8

cdef struct Tiles:
    # They lie as [plane, image, row, column], so a depth tap is the same distance for all.
    Py_ssize_t images, rows, columns, plane, count

cdef struct Target:
    # Where a panel's outputs go. Steps are in bytes.
    Tensor y
    Rounding rounding
    Py_ssize_t columns
    const real* start     # or NULL: the earlier sums
    Tensor sums


cdef inline void transform_tile(int height, const char* x, Py_ssize_t row_step, Py_ssize_t step, real* points,
                                Py_ssize_t point_step) noexcept nogil:
    """One vector of channels. `height` is a literal: 6 points, or 1."""
    cdef short_vec cells[POINTS]
    cdef short_vec rows[POINTS * POINTS]
    cdef int i, j
    for i in range(height):
        for j in range(POINTS):
            cells[j] = load_shorts(x + i * row_step + j * step)
        input_points(cells, 1, rows + i * POINTS)
    for j in range(POINTS):
        cells[0] = rows[j]
        if height > 1:
            input_points(rows + j, POINTS, cells)
        if j == 1:
            cells[height > 1] -= splat_short(MIDDLE * (36 if height > 1 else -6))
        for i in range(height):
            store(points + (i * POINTS + j) * point_step, <vec>cells[i])


cdef inline void transform_input(int height, const IntegerWinogradParams* job, const Window* window, const Tiles* tiles,
                                 Py_ssize_t planes, const char* staged, real* points) noexcept nogil:
    """To [block, point, tile, pair]. What lies past the last window or channel cancels exactly, whatever it is."""
    cdef Py_ssize_t d, n, row, column, vector, pair, point_step = job.point_step
    cdef Py_ssize_t row_step = job.lines[0].gap * window.axis[1].step, step = job.lines[1].gap * window.axis[2].step
    cdef const char* line
    cdef const char* x
    for d in range(planes):
        for n in range(tiles.images):
            for row in range(tiles.rows):
                line = (staged + d * window.axis[0].step + n * window.batch_step
                        + tile_start(row, job.lines[0].size, job.lines[0].gap) * window.axis[1].step)
                for column in range(tiles.columns):
                    x = line + tile_start(column, OUTPUTS, job.lines[1].gap) * window.axis[2].step
                    for vector in range(ceil_div(job.in_channels, PANEL)):
                        pair = vector * LANES
                        transform_tile(height, x + 2 * pair, row_step, step,
                                       points + pair // BLOCK * height * POINTS * point_step + pair % BLOCK, point_step)
                    points += BLOCK


cdef inline void transform_weights(int point, const real* w, Py_ssize_t pairs, real* points,
                                   const char* ahead) noexcept nogil:
    """To [point along the width, pair, lane], at a literal `point` along the height; -1 if that is not transformed."""
    cdef short_vec taps[3]
    cdef Py_ssize_t _
    cdef int i, j
    for _ in range(unknown(pairs)):
        for j in range((3 if point < 0 else 2) * LANES // 8):
            prefetch(ahead + 64 * j)
        for j in range(2):
            for i in range(3):
                taps[i] = <short_vec>load(w + i * PANEL + j * LANES)
                if point > 0:
                    taps[i] = weight_point(point, taps[i], <short_vec>load(w + (3 + i) * PANEL + j * LANES),
                                           <short_vec>load(w + (6 + i) * PANEL + j * LANES))
            for i in range(POINTS):
                store(points + i * (BLOCK + 1) * PANEL + j * LANES, <vec>weight_point(i, taps[0], taps[1], taps[2]))
        w, points, ahead = w + (3 if point < 0 else 9) * PANEL, points + PANEL, ahead + (12 if point < 0 else 6) * PANEL


cdef void weights_at(int point, const real* w, Py_ssize_t pairs, real* points) noexcept nogil:
    """Meanwhile it fetches this point's share of the next block."""
    cdef const char* ahead = <const char*>(w + pairs * (3 if point < 0 else 9) * PANEL)
    ahead += max(point, 0) * pairs * 6 * PANEL
    if point < 0:
        transform_weights(-1, w, pairs, points, ahead)
    elif point == 0 or point == 5:
        transform_weights(0, w + (6 * PANEL if point else 0), pairs, points, ahead)
    elif point == 1:
        transform_weights(1, w, pairs, points, ahead)
    elif point == 2:
        transform_weights(2, w, pairs, points, ahead)
    elif point == 3:
        transform_weights(3, w, pairs, points, ahead)
    else:
        transform_weights(4, w, pairs, points, ahead)


cdef inline void add_pair(int rows, const real* a, const real* b, vec* sums) noexcept nogil:
    cdef vec value, left = load(b), right = load(b + LANES)
    cdef int i
    for i in range(rows):
        value = splat(a[i * BLOCK])
        sums[2 * i] = add_in_place(sums[2 * i], value, left)
        sums[2 * i + 1] = add_in_place(sums[2 * i + 1], value, right)


cdef inline void multiply_tiles(int rows, const real* a, const real* b, Py_ssize_t pairs, real* c, bint adds,
                                const real* ahead) noexcept nogil:
    """A literal number of tiles, at one point. It fetches the next ones from `ahead` on."""
    cdef vec sums[2 * TALLEST]
    cdef const real* last = a + unknown(pairs) - 1
    cdef int i
    for i in range(2 * rows):
        sums[i] = splat(0)
    if adds:
        for i in range(2 * rows):
            sums[i] = load(c + i * LANES)
    while a < last:
        prefetch_near(ahead)
        add_pair(rows, a, b, sums)
        add_pair(rows, a + 1, b + PANEL, sums)
        a, b, ahead = a + 2, b + 2 * PANEL, ahead + 2 * rows
    if a == last:
        add_pair(rows, a, b, sums)
    for i in range(2 * rows):
        store(c + i * LANES, sums[i])


cdef void multiply_point(const real* a, const real* b, Py_ssize_t pairs, real* c, Py_ssize_t count, bint adds,
                         const real* following) noexcept nogil:
    """It may run on for three tiles. The next point's are `following`."""
    cdef Py_ssize_t rows, middle = (TALLEST + SHORTEST) // 2, left = ceil_div(count, TALLEST)
    while count > 0:
        if count > middle * left:
            rows = TALLEST
            multiply_tiles(TALLEST, a, b, pairs, c, adds, a + rows * BLOCK if left > 1 else following)
        elif count > SHORTEST * left:
            rows = middle
            multiply_tiles(middle, a, b, pairs, c, adds, a + rows * BLOCK if left > 1 else following)
        else:
            rows = SHORTEST
            multiply_tiles(SHORTEST, a, b, pairs, c, adds, a + rows * BLOCK if left > 1 else following)
        a, c, count, left = a + rows * BLOCK, c + rows * PANEL, count - rows, left - 1


cdef inline void store_tile(int height, int vectors, const real* products, Py_ssize_t product_step,
                            const Target* target, Py_ssize_t rows, const Py_ssize_t* at, const Py_ssize_t* y_cells,
                            const Py_ssize_t* sum_cells) noexcept nogil:
    """`at` has the offsets of the tile's first row, and then of its next, in y and in the earlier sums.

    The cells are those of a row, from its last to its first.
    """
    cdef word_vec points[POINTS]
    cdef word_vec lines[OUTPUTS * POINTS * 2]
    cdef word_vec outputs[OUTPUTS * 2]
    cdef vec sums[OUTPUTS * 2]
    cdef const real* start
    cdef Py_ssize_t row
    cdef int i, j
    for j in range(POINTS * vectors):
        for i in range(height):
            points[i] = <word_vec>load(products + (i * POINTS + j // vectors) * product_step + j % vectors * LANES)
        lines[j] = points[0]
        if height > 1:
            outputs_of(points, 1, lines + j, POINTS * vectors)
    for row in range(rows):
        for j in range(vectors):
            outputs_of(lines + row * POINTS * vectors + j, vectors, outputs + j, vectors)
        for i in range(OUTPUTS):
            start = target.start
            if start == NULL:
                start = <const real*>(target.sums.data + at[2] + row * at[3] + sum_cells[i])
            for j in range(vectors):
                sums[i * vectors + j] = <vec>(divided(1 + (height > 1), outputs[(OUTPUTS - 1 - i) * vectors + j])
                                              + <word_vec>load(start + j * LANES))
        end_rows(OUTPUTS, vectors, sums, &target.rounding, target.columns, target.y.data + at[0] + row * at[1], y_cells)


cdef inline void store_tiles(int height, const IntegerWinogradParams* job, const Box* outputs, const Tiles* tiles,
                             const real* products, const Target* target) noexcept nogil:
    """Outputs past a row's end go to the place of its last, which is stored after them."""
    cdef Py_ssize_t d, n, row, column, h, w, rows, down = job.lines[0].gap, along = job.lines[1].gap
    cdef Py_ssize_t at[4]
    cdef Py_ssize_t y_cells[OUTPUTS]
    cdef Py_ssize_t sum_cells[OUTPUTS]
    cdef int i
    at[1], at[3] = down * target.y.step[HEIGHT], down * target.sums.step[HEIGHT]
    for d in range(outputs.count[DEPTH]):
        for n in range(tiles.images):
            for row in range(tiles.rows):
                h = tile_start(row, job.lines[0].size, down)
                rows = 1 if height == 1 else min(<Py_ssize_t>OUTPUTS, ceil_div(outputs.count[HEIGHT] - h, down))
                at[0] = n * target.y.step[BATCH] + d * target.y.step[DEPTH] + h * target.y.step[HEIGHT]
                at[2] = n * target.sums.step[BATCH] + d * target.sums.step[DEPTH] + h * target.sums.step[HEIGHT]
                for column in range(tiles.columns):
                    w = tile_start(column, OUTPUTS, along)
                    for i in range(OUTPUTS - 1, -1, -1):
                        y_cells[i], sum_cells[i] = w * target.y.step[WIDTH], w * target.sums.step[WIDTH]
                        w += along * (w + along < outputs.count[WIDTH])
                    if target.columns > LANES:
                        store_tile(height, 2, products, job.product_step, target, rows, at, y_cells, sum_cells)
                    else:
                        store_tile(height, 1, products, job.product_step, target, rows, at, y_cells, sum_cells)
                    products += PANEL


cdef void store_panel(const IntegerWinogradParams* job, const Box* outputs, const Tiles* tiles, const real* products,
                      const Target* target) noexcept nogil:
    if job.lines[0].points > 1:
        store_tiles(POINTS, job, outputs, tiles, products, target)
    else:
        store_tiles(1, job, outputs, tiles, products, target)


cdef void convolve_panel(const Call* call, const Box* outputs, const Tiles* tiles, Py_ssize_t panel,
                         char* scratch) noexcept nogil:
    """`outputs` has only the panel's channels."""
    cdef const LinkedParams* linked = <const LinkedParams*>call.job
    cdef const IntegerWinogradParams* job = &linked.job
    cdef Py_ssize_t height = job.lines[0].points, taps = 9 if height > 1 else 3, depth = call.window.axis[0].kernel
    cdef Py_ssize_t all_pairs = ceil_div(job.in_channels, 2), blocks = ceil_div(all_pairs, BLOCK), block, pairs, i, j
    cdef const real* w = <const real*>call.weights + panel * depth * all_pairs * taps * PANEL
    cdef const char* marks = <const char*>(<const real*>call.weights + job.marks) + panel * depth * blocks
    cdef real* weights = <real*>(scratch + job.weights)
    cdef real* products = <real*>(scratch + job.products)
    cdef const real* points
    cdef Target target
    target.sums.data, target.sums.step[WIDTH] = scratch + job.sums, outputs.count[CHANNEL] * 4
    for i in range(WIDTH, DEPTH, -1):
        target.sums.step[i - 1] = target.sums.step[i] * outputs.count[i]
    target.sums.step[BATCH] = target.sums.step[DEPTH] * outputs.count[DEPTH]
    target.y, target.columns, target.rounding.multipliers = target.sums, outputs.count[CHANNEL], NULL
    target.start = <const real*>call.bias + panel * PANEL
    for block in range(depth * blocks):
        if marks[block]:
            store_panel(job, outputs, tiles, products, &target)
            target.start = NULL
        pairs = min(<Py_ssize_t>BLOCK, all_pairs - block % blocks * BLOCK)
        points = (<const real*>(scratch + job.points) + block % blocks * height * POINTS * job.point_step
                  + block // blocks * call.window.axis[0].dilation * tiles.plane * BLOCK)
        for i in range(height):
            weights_at(i if height > 1 else -1, w, pairs, weights)
            for j in range(POINTS):
                multiply_point(points, weights + j * (BLOCK + 1) * PANEL, pairs,
                               products + (i * POINTS + j) * job.product_step, tiles.count, block and not marks[block],
                               points + job.point_step)
                points += job.point_step
        w += pairs * taps * PANEL
    target.rounding = rounding_of(call, outputs.start[CHANNEL])
    if target.rounding.multipliers != NULL:
        target.y = moved(&call.y, outputs.start)
    store_panel(job, outputs, tiles, products, &target)
    if target.rounding.multipliers == NULL:
        linked.int8.deliver(call, outputs, <real*>target.sums.data, outputs.count[CHANNEL] * outputs.count[WIDTH])


cdef void convolve_group(const Call* call, const Box* outputs, Py_ssize_t group, char* scratch) noexcept nogil:
    cdef const LinkedParams* linked = <const LinkedParams*>call.job
    cdef const IntegerWinogradParams* job = &linked.job
    cdef Box panel = outputs[0], region = region_of(call.window, outputs)
    cdef char* staged = scratch + job.staged
    cdef Py_ssize_t i, first = (outputs.start[CHANNEL] - group * job.out_channels) // PANEL
    cdef Tiles tiles
    tiles.images, tiles.rows = outputs.count[BATCH], count_tiles(&job.lines[0], outputs.count[HEIGHT])
    tiles.columns = count_tiles(&job.lines[1], outputs.count[WIDTH])
    tiles.plane = tiles.images * tiles.rows * tiles.columns
    tiles.count = tiles.plane * outputs.count[DEPTH]
    region.start[CHANNEL], region.count[CHANNEL] = group * job.in_channels, job.in_channels
    linked.int8.stage_terms(call, staged, 1, job.cells, call.window, &region)
    if job.lines[0].points > 1:
        transform_input(POINTS, job, call.window, &tiles, region.count[DEPTH], staged, <real*>(scratch + job.points))
    else:
        transform_input(1, job, call.window, &tiles, region.count[DEPTH], staged, <real*>(scratch + job.points))
    for i in range(ceil_div(outputs.count[CHANNEL], PANEL)):
        panel.start[CHANNEL] = outputs.start[CHANNEL] + i * PANEL
        panel.count[CHANNEL] = min(<Py_ssize_t>PANEL, outputs.count[CHANNEL] - i * PANEL)
        convolve_panel(call, &panel, &tiles, group * ceil_div(job.out_channels, PANEL) + first + i, scratch)


cdef void block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    each_group(convolve_group, call, box, (<const IntegerWinogradParams*>call.job).out_channels, PANEL, scratch)


def kernel(IntegerWinogradParams job, requantizing):
    """`requantizing` is the module of requantize_loops.pyx."""
    cdef LinkedParams linked = LinkedParams(job, int8_from((requantizing,)))
    return box_kernel(block, &linked, sizeof(LinkedParams))


cdef struct MarkParams:
    Py_ssize_t depth, pairs, axes, marks


cdef void mark_task(const void* params, const Tensor* args, Py_ssize_t panel, const Worker* worker) noexcept nogil:
    cdef const MarkParams* job = <const MarkParams*>params
    cdef Py_ssize_t block, _, blocks = ceil_div(job.pairs, BLOCK), taps = 9 if job.axes == 2 else 3
    cdef const int16_t* w = <const int16_t*>args[0].data + panel * job.depth * job.pairs * taps * 2 * PANEL
    cdef char* marks = args[0].data + 4 * job.marks + panel * job.depth * blocks
    cdef int own[2 * PANEL]
    cdef int totals[PANEL]
    cdef int i
    memset(totals, 0, sizeof(totals))
    for block in range(job.depth * blocks):
        memset(own, 0, sizeof(own))
        for _ in range(min(<Py_ssize_t>BLOCK, job.pairs - block % blocks * BLOCK) * taps):
            for i in range(2 * PANEL):
                own[i] += abs(w[i])
            w += 2 * PANEL
        marks[block] = False
        for i in range(PANEL):
            marks[block] |= totals[i] + own[2 * i] + own[2 * i + 1] > most_weight(job.axes)
        for i in range(PANEL):
            totals[i] = (0 if marks[block] else totals[i]) + own[2 * i] + own[2 * i + 1]


def marking(MarkParams job):
    """Marks each block before which the sums must leave the points. A task for each panel of its arg, the weights."""
    return new_kernel(mark_task, &job, sizeof(job))
