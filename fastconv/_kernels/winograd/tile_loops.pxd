# The loops around Winograd's transforms: over a grid's tiles to the points, and back into y.
#
# `height_points` and `points` are literals. So is `square`: the cells along each transformed side, or 0 if they vary.
# A tile that is transformed along its height alone is turned, so that it looks like a row.

from fastconv._kernels.runtime.tensor cimport ceil_div
from fastconv._kernels.simd cimport (
    LANES, REAL_BYTES, any_lane, at_least, at_most, is_nan, load, load_some, prefetch, real, splat, store_some, vec,
)
from fastconv._kernels.winograd.tile_grid cimport Side, TileAxis, TileGrid, tile_start
from fastconv._kernels.winograd.transforms cimport (
    INPUT, MOST_CELLS, MOST_POINTS, OUTPUT, TileCells, columns_from_points, line_from_points, tile_to_points,
    whole_cells,
)

cdef struct TileRow:
    # The outputs of one row of tiles in one panel, from its first. Steps are in elements.
    const TileAxis* lines
    Py_ssize_t rows, outputs, channels  # that y has: along a tile's height, along the whole row, and in the panel
    const real* bias    # or NULL
    const real* addend  # or NULL
    real* y
    Py_ssize_t y_row_step, y_step, addend_row_step, addend_step  # between a tile's rows, and neighbouring outputs
    const real* products
    Py_ssize_t pitch, point_step
    bint clamp
    real low, high


cdef inline bint holds(const Side* side, Py_ssize_t start, int cell) noexcept nogil:
    return side.first <= start + cell * side.gap * side.stride < side.end


cdef inline bint has_padding(const TileGrid* grid, Py_ssize_t d, Py_ssize_t h, Py_ssize_t w) noexcept nogil:
    return grid.zeros != NULL and not (
        grid.first_plane <= d < grid.end_plane and holds(&grid.height, h, 0) and holds(&grid.width, w, 0)
        and holds(&grid.height, h, grid.height.present - 1) and holds(&grid.width, w, grid.width.present - 1))


cdef inline void list_side(int points, const Side* side, Py_ssize_t start, bint padded, Py_ssize_t* offsets,
                           size_t* masks) noexcept nogil:
    """A cell that only absent taps would read may hold anything, so it repeats the last. Padding has a mask of 0."""
    cdef Py_ssize_t cell
    cdef int i
    for i in range(points):
        cell = min(i, side.present - 1)
        offsets[i] = cell * side.gap * side.stride * side.step * REAL_BYTES
        masks[i] = -<size_t>((padded == 0) | (<size_t>(start + cell * side.gap * side.stride - side.first)
                                              < <size_t>(side.end - side.first)))


cdef inline void list_cells(int height_points, int points, bint padded, const TileGrid* grid, Py_ssize_t d,
                            Py_ssize_t h, Py_ssize_t w, const real* tile, const real** table) noexcept nogil:
    """List a tile of input, column by column. Masks in place of branches keep the code short."""
    cdef Py_ssize_t rows[MOST_POINTS]
    cdef Py_ssize_t columns[MOST_POINTS]
    cdef size_t row_masks[MOST_POINTS]
    cdef size_t column_masks[MOST_POINTS]
    cdef size_t zeros = <size_t>grid.zeros, column, mask
    cdef size_t plane_mask = -<size_t>(not padded or grid.first_plane <= d < grid.end_plane)
    cdef int i, j
    list_side(height_points, &grid.height, h, padded, rows, row_masks)
    list_side(points, &grid.width, w, padded, columns, column_masks)
    for j in range(points):
        column, mask = <size_t>tile + columns[j] - zeros, plane_mask & column_masks[j]
        for i in range(height_points):
            table[j * height_points + i] = <const real*>(zeros + (column + rows[i] & mask & row_masks[i]))


cdef inline TileCells cells_of(int square, const TileGrid* grid) noexcept nogil:
    cdef TileCells cells = whole_cells(square, square)
    if not square:
        cells.rows, cells.present_rows = grid.height.cells, grid.height.present
        cells.columns, cells.present_columns = grid.width.cells, grid.width.present
    return cells


cdef inline void each_tile(int kind, int height_points, int points, int square, const TileGrid* grid,
                           const real* source, real* target) noexcept nogil:
    cdef Py_ssize_t n, d, i, j, h, w, vector, at, shift, last = (grid.vectors - 1) * LANES - grid.back
    cdef Py_ssize_t row_step = grid.height.gap * grid.height.stride * grid.height.step
    cdef Py_ssize_t column_step = grid.width.gap * grid.width.stride * grid.width.step
    cdef Py_ssize_t plane = max(grid.height.tiles * grid.height.pitch, grid.width.tiles * grid.width.pitch)
    cdef Py_ssize_t point_step = grid.point_step
    cdef TileCells cells = whole_cells(height_points, points) if kind == INPUT else cells_of(square, grid)
    cdef bint is_short = kind == INPUT and (grid.height.present < height_points or grid.width.present < points)
    cdef const real* border[MOST_POINTS * MOST_POINTS]
    cdef const real* inner[MOST_POINTS * MOST_POINTS]
    cdef const real** table
    cdef const real* tile
    cdef real* own
    if is_short:
        list_cells(height_points, points, False, grid, 0, 0, 0, source, inner)
    for n in range(grid.images):
        for d in range(grid.planes):
            for i in range(grid.height.tiles):
                h = tile_start(i, grid.height.size, grid.height.gap) * grid.height.stride
                for j in range(grid.width.tiles):
                    w = tile_start(j, grid.width.size, grid.width.gap) * grid.width.stride
                    tile = source + n * grid.batch_step + d * grid.depth_step + h * grid.height.step
                    tile += w * grid.width.step
                    own = target + i * grid.height.pitch + j * grid.width.pitch
                    table, shift = NULL, tile - source
                    if is_short:
                        table = inner
                    if kind == INPUT and has_padding(grid, d, h, w):
                        list_cells(height_points, points, True, grid, d, h, w, tile, border)
                        table, shift = border, 0
                    if kind == INPUT and table != NULL:
                        for vector in range(grid.vectors):
                            at = min(vector * LANES, last)
                            tile_to_points(kind, height_points, points, cells, tile, shift + at, 0, table, own + at,
                                           point_step)
                    else:
                        for vector in range(grid.vectors):
                            at = min(vector * LANES, last)
                            tile_to_points(kind, height_points, points, cells, tile + at, row_step, column_step, NULL,
                                           own + at, point_step)
            target += plane


cdef inline TileGrid turned(const TileGrid* grid) noexcept nogil:
    cdef TileGrid result = grid[0]
    if grid.width.points < grid.height.points:
        result.height, result.width = grid.width, grid.height
    return result


cdef inline bint is_square(const TileGrid* grid, int cells) noexcept nogil:
    return grid.height.cells == grid.width.cells == grid.height.present == grid.width.present == cells


cdef inline Py_ssize_t cells_left(const TileAxis* line, Py_ssize_t outputs) noexcept nogil:
    return line.size if outputs > (line.size - 1) * line.gap else ceil_div(outputs, line.gap)


cdef inline void store_output(const TileRow* run, vec value, Py_ssize_t at, Py_ssize_t addend_at,
                              Py_ssize_t lanes) noexcept nogil:
    """Add the addend to a value that has its bias, clamp, and store."""
    prefetch(run.y + at + run.pitch)  # for the next panel
    if run.addend != NULL:
        prefetch(run.addend + addend_at + run.pitch)
        value += load_some(run.addend + addend_at, lanes)
    if run.clamp:
        value = at_most(at_least(value, splat(run.low)), splat(run.high))
    store_some(run.y + at, value, lanes)


cdef inline bint from_points(int height_points, int points, int square, bint whole_vectors, const TileRow* shared,
                             Py_ssize_t first, Py_ssize_t end) noexcept nogil:
    """Transform some tiles of a run back, and store them. False if anything was not finite."""
    cdef TileRow run = shared[0]
    cdef TileAxis along = run.lines[1]
    cdef bint is_turned = along.points < points
    cdef int height = 1 if height_points == 1 else square if square else run.lines[0].size
    cdef int width = square if square else run.lines[0].size if is_turned else along.size
    cdef Py_ssize_t y_step = run.y_row_step if is_turned else run.y_step * along.gap
    cdef Py_ssize_t addend_step = run.addend_row_step if is_turned else run.addend_step * along.gap
    cdef Py_ssize_t w = tile_start(first, along.size, along.gap), phase = w % along.gap
    cdef Py_ssize_t tile, channel, columns, lanes, at, addend_at, i
    cdef vec middle[MOST_CELLS * MOST_POINTS]
    cdef vec line[MOST_CELLS]
    cdef vec check = splat(0), row_check, bias
    cdef int j
    for tile in range(first, end):
        columns = run.rows if is_turned else cells_left(&along, run.outputs - w)
        channel = 0
        while channel < run.channels:
            lanes = LANES if whole_vectors else run.channels - channel
            bias = splat(0) if run.bias == NULL else load(run.bias + channel)
            at, addend_at = w * run.y_step + channel, w * run.addend_step + channel
            columns_from_points(OUTPUT, height_points, points, height, run.products + tile * run.pitch + channel,
                                run.point_step, middle)
            for i in range(height if square or height_points == 1 else run.rows):
                if square and i >= run.rows:
                    break
                line_from_points(OUTPUT, points, width, middle + i * points, line, 1)
                row_check = line[0] * splat(0)
                for j in range(square if square else max(1, points - 1)):
                    if j == 0 or j < columns:
                        if j:
                            row_check += line[j] * splat(0)
                        store_output(&run, line[j] + bias, at + j * y_step, addend_at + j * addend_step, lanes)
                check += row_check
                at, addend_at = at + run.y_row_step, addend_at + run.addend_row_step
            channel += LANES
        w, phase = w + 1, phase + 1
        if phase == along.gap:
            w, phase = w + (along.size - 1) * along.gap, 0
    return not any_lane(is_nan(check))
