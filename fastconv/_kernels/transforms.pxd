# Winograd's transforms for three taps, in one dimension, and where tiles lie.
#
# F(4, 3) interpolates at 0, +-NEAR, +-FAR and infinity. These points lose about a quarter as much
# to rounding as +-1 and +-2 do, and cost the same with fused multiply-adds. F(2, 3) uses 0, +-1 and
# infinity. A size of 1 stands for an axis that is not transformed. Call with a literal `size`.

from libc.string cimport memset

from fastconv._kernels.copy cimport has_lanes, stage_t, window_over
from fastconv._kernels.simd cimport LANES, REAL_BYTES, load, pinned, real, splat, store, vec
from fastconv._kernels.tensor cimport BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved
from fastconv._kernels.window cimport ZEROS, Window, region_of

cdef enum:
    MOST_POINTS = 36

cdef enum:
    # What is transformed. The first three go to the points, and the last two come back.
    INPUT = 0
    WEIGHTS = 1
    OUTPUT_GRADIENT = 2
    OUTPUT = 3
    WEIGHT_GRADIENT = 4

cdef struct Grid:
    # The tiles over staged, channels-last cells. Steps are in elements.
    int size, height_size  # outputs of a tile along the width, and along the height: the same, or 1
    Py_ssize_t images, planes, rows, columns
    Py_ssize_t row_gap, column_gap  # dilation: a tile takes every so many cells
    Py_ssize_t batch_step, depth_step, height_step, width_step
    Py_ssize_t vectors, back        # of channels. The last is moved back, to overlap its neighbour.
    # Unless `zeros` is NULL, it stands for the cells outside these bounds along the depth, height and width.
    const real* zeros
    Py_ssize_t first[3]
    Py_ssize_t end[3]
    Py_ssize_t pitch, point_step    # of the points, which are [point, tile, channel]

# Transform every tile.
ctypedef void (*to_points_t)(int kind, const Grid* grid, const real* cells, real* points) noexcept nogil


cdef inline int points_of(int size) noexcept nogil:
    return 1 if size == 1 else size + 2


cdef inline int cells_of(int kind, int size) noexcept nogil:
    """The length of a transform's other side."""
    if size == 1:
        return 1
    return size + 2 if kind == INPUT else 3 if kind == WEIGHTS or kind == WEIGHT_GRADIENT else size


cdef inline Py_ssize_t count_tiles(Py_ssize_t outputs, int size, Py_ssize_t gap) noexcept nogil:
    """Each run of `size * gap` outputs holds `gap` interleaved tiles."""
    return outputs // (size * gap) * gap + min(gap, outputs % (size * gap))


cdef inline Py_ssize_t tile_start(Py_ssize_t tile, int size, Py_ssize_t gap) noexcept nogil:
    return tile * size if gap == 1 else tile // gap * gap * size + tile % gap


cdef inline void transform_4(int kind, const vec* a, int a_step, vec* b, int b_step) noexcept nogil:
    cdef double near = 0.625, far = 1.5
    cdef double near2 = near * near, far2 = far * far
    cdef double zero_scale = 1 / (near2 * far2)
    cdef double near_scale = 1 / (2 * near2 * (near2 - far2)), far_scale = 1 / (2 * far2 * (far2 - near2))
    cdef vec near_even, near_odd, far_even, far_odd
    if kind == OUTPUT or kind == WEIGHT_GRADIENT:
        near_even, near_odd = a[a_step] + a[2 * a_step], a[a_step] - a[2 * a_step]
        far_even, far_odd = a[3 * a_step] + a[4 * a_step], a[3 * a_step] - a[4 * a_step]
        if kind == OUTPUT:
            b[0] = a[0] + near_even + far_even
            b[b_step] = splat(near) * near_odd + splat(far) * far_odd
            b[2 * b_step] = splat(near2) * near_even + splat(far2) * far_even
            b[3 * b_step] = a[5 * a_step] + splat(near * near2) * near_odd + splat(far * far2) * far_odd
        else:
            b[0] = splat(zero_scale) * a[0] + splat(near_scale) * near_even + splat(far_scale) * far_even
            b[b_step] = splat(near * near_scale) * near_odd + splat(far * far_scale) * far_odd
            b[2 * b_step] = a[5 * a_step] + splat(near2 * near_scale) * near_even + splat(far2 * far_scale) * far_even
        return
    if kind == INPUT:
        b[0] = a[4 * a_step] + splat(near2 * far2) * a[0] - splat(near2 + far2) * a[2 * a_step]
        b[5 * b_step] = a[5 * a_step] + splat(near2 * far2) * a[a_step] - splat(near2 + far2) * a[3 * a_step]
        near_even, near_odd = a[4 * a_step] - splat(far2) * a[2 * a_step], a[3 * a_step] - splat(far2) * a[a_step]
        far_even, far_odd = a[4 * a_step] - splat(near2) * a[2 * a_step], a[3 * a_step] - splat(near2) * a[a_step]
    elif kind == WEIGHTS:
        b[0], b[5 * b_step] = splat(zero_scale) * a[0], a[2 * a_step]
        near_even, near_odd = splat(near_scale) * (a[0] + splat(near2) * a[2 * a_step]), splat(near_scale) * a[a_step]
        far_even, far_odd = splat(far_scale) * (a[0] + splat(far2) * a[2 * a_step]), splat(far_scale) * a[a_step]
    else:
        b[0], b[5 * b_step] = a[0], a[3 * a_step]
        near_even, near_odd = a[0] + splat(near2) * a[2 * a_step], a[a_step] + splat(near2) * a[3 * a_step]
        far_even, far_odd = a[0] + splat(far2) * a[2 * a_step], a[a_step] + splat(far2) * a[3 * a_step]
    b[b_step], b[2 * b_step] = near_even + splat(near) * near_odd, near_even - splat(near) * near_odd
    b[3 * b_step], b[4 * b_step] = far_even + splat(far) * far_odd, far_even - splat(far) * far_odd


cdef inline void transform_2(int kind, const vec* a, int a_step, vec* b, int b_step) noexcept nogil:
    cdef vec even, odd, half = splat(0.5)
    if kind == INPUT:
        b[0], b[b_step] = a[0] - a[2 * a_step], a[a_step] + a[2 * a_step]
        b[2 * b_step], b[3 * b_step] = a[2 * a_step] - a[a_step], a[3 * a_step] - a[a_step]
    elif kind == WEIGHTS:
        even, odd = half * (a[0] + a[2 * a_step]), half * a[a_step]
        b[0], b[b_step], b[2 * b_step], b[3 * b_step] = a[0], even + odd, even - odd, a[2 * a_step]
    elif kind == OUTPUT_GRADIENT:
        b[0], b[b_step], b[2 * b_step], b[3 * b_step] = a[0], a[0] + a[a_step], a[0] - a[a_step], a[a_step]
    else:
        even, odd = a[a_step] + a[2 * a_step], a[a_step] - a[2 * a_step]
        if kind == OUTPUT:
            b[0], b[b_step] = a[0] + even, odd + a[3 * a_step]
        else:
            b[0], b[b_step], b[2 * b_step] = a[0] + half * even, half * odd, a[3 * a_step] + half * even


cdef inline void transform_line(int kind, int size, const vec* a, int a_step, vec* b, int b_step) noexcept nogil:
    if size == 4:
        transform_4(kind, a, a_step, b, b_step)
    elif size == 2:
        transform_2(kind, a, a_step, b, b_step)
    else:
        b[0] = a[0]


cdef inline void transform_tile(int kind, int height_size, int size, const real* source, Py_ssize_t row_step,
                                Py_ssize_t column_step, const real** table, vec* result, real* target,
                                Py_ssize_t step) noexcept nogil:
    """Transform the columns of one tile of vectors, and then its rows.

    Unless `table` is a literal NULL, it lists the cells column by column, and `row_step` is added to each.
    The results go row by row to `target`, `step` apart; or to `result`, if that is not a literal NULL.
    """
    cdef bint forth = kind < OUTPUT
    cdef int rows = cells_of(kind, height_size) if forth else points_of(height_size)
    cdef int columns = cells_of(kind, size) if forth else points_of(size)
    cdef int new_rows = points_of(height_size) if forth else cells_of(kind, height_size)
    cdef int new_columns = points_of(size) if forth else cells_of(kind, size)
    cdef vec line[6]
    cdef vec middle[MOST_POINTS]
    cdef const real* cell
    cdef int i, j
    for j in range(columns):
        cell = source
        for i in range(rows):
            line[i] = pinned(load(cell if table == NULL else table[j * rows + i] + row_step))
            cell += row_step
        transform_line(kind, height_size, line, 1, middle + j, columns)
        source += column_step
    for i in range(new_rows):
        transform_line(kind, size, middle + i * columns, 1, line, 1)
        for j in range(new_columns):
            if result != NULL:
                result[i * new_columns + j] = line[j]
            else:
                store(target, line[j])
                target += step


cdef inline Box whole_tiles(const Window* window, const Box* outputs, int height_size, int size) noexcept nogil:
    """The outputs, with those beyond them that their last tiles also cover."""
    cdef Box box = outputs[0]
    cdef Py_ssize_t gap, last
    cdef int i, cells
    for i in range(1, 3):
        cells = size if i == 2 else height_size
        gap = window.axis[i].dilation
        last = count_tiles(outputs.count[DEPTH + i], cells, gap) - 1
        box.count[DEPTH + i] = tile_start(last, cells, gap) + (cells - 1) * gap + 1
    return box


cdef inline Grid grid_over(const Window* window, const Box* outputs, int height_size, int size) noexcept nogil:
    """The tiles of `outputs` in cells that are staged as `window` says. The caller adds vectors and points."""
    cdef Grid grid
    grid.size, grid.height_size, grid.back, grid.zeros = size, height_size, 0, NULL
    grid.row_gap, grid.column_gap = window.axis[1].dilation, window.axis[2].dilation
    grid.images, grid.planes = outputs.count[BATCH], outputs.count[DEPTH]
    grid.rows = count_tiles(outputs.count[HEIGHT], height_size, grid.row_gap)
    grid.columns = count_tiles(outputs.count[WIDTH], size, grid.column_gap)
    grid.batch_step, grid.depth_step = window.batch_step, window.axis[0].step
    grid.height_step, grid.width_step = window.axis[1].step, window.axis[2].step
    return grid


cdef inline Box input_cells(const Window* window, const Box* outputs, int height_size, int size, Py_ssize_t first,
                            Py_ssize_t channels) noexcept nogil:
    cdef Box tiled = whole_tiles(window, outputs, height_size, size)
    cdef Box region = region_of(window, &tiled)
    region.start[CHANNEL], region.count[CHANNEL] = first, channels
    return region


cdef inline const real* find_input(stage_t stage, const Tensor* x, const Window* window, const Box* outputs,
                                   const Box* region, real* staged, Grid* grid) noexcept nogil:
    """The corner of `region`: in x itself if it can be read there, else staged.

    `grid` comes with its sizes and its points, and is set to match.
    """
    cdef Py_ssize_t channels = region.count[CHANNEL], pitch = grid.pitch, point_step = grid.point_step
    cdef bint in_place = window.mode == ZEROS and channels >= LANES and has_lanes(x, CHANNEL, channels)
    cdef Window own = window_over(window, x) if in_place else window[0]
    cdef real zero = 0
    cdef int i
    grid[0] = grid_over(&own, outputs, grid.height_size, grid.size)
    grid.planes, grid.vectors = region.count[DEPTH], ceil_div(channels, LANES)
    grid.pitch, grid.point_step = pitch, point_step
    if not in_place:
        stage(staged, x, window, region, &zero)
        return staged
    memset(staged, 0, channels * REAL_BYTES)
    grid.zeros, grid.back = staged, grid.vectors * LANES - channels
    for i in range(3):
        grid.first[i], grid.end[i] = -region.start[DEPTH + i], window.axis[i].size - region.start[DEPTH + i]
    return <real*>moved(x, region.start).data
