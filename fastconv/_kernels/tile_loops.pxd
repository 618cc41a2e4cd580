# The loops around Winograd's transforms: over a grid's tiles to the points, and back into y.
#
# `height_points` and `points` are literals. So is `square`: the cells along each side, or 0 if they vary.
# A tile that is transformed along its height alone is turned, so that it looks like a row.

from fastconv._kernels.finish cimport Epilogue
from fastconv._kernels.simd cimport (
    LANES, any_lane, at_least, at_most, is_nan, load, load_some, real, splat, store_some, vec,
)
from fastconv._kernels.tile_grid cimport Grid, Side, tile_start
from fastconv._kernels.transforms cimport (
    INPUT, MOST_CELLS, MOST_POINTS, OUTPUT, Cells, tile_from_points, tile_to_points, whole_cells,
)

cdef struct Tile:
    # One tile's outputs in one panel. Steps are in elements.
    int height, width
    Py_ssize_t rows, columns, channels  # those that y has
    const real* bias    # or NULL
    const real* addend  # or NULL
    real* y
    Py_ssize_t y_row_step, y_column_step, addend_row_step, addend_column_step
    const Epilogue* epilogue


cdef inline bint holds(const Side* side, Py_ssize_t start, int cell) noexcept nogil:
    return side.first <= start + cell * side.gap * side.stride < side.end


cdef inline bint list_cells(int height_points, int points, const Grid* grid, Py_ssize_t d, Py_ssize_t h, Py_ssize_t w,
                            const real* tile, Py_ssize_t row_step, Py_ssize_t column_step,
                            const real** table) noexcept nogil:
    """If a tile of input holds padding, list its cells and return True."""
    cdef int i, j
    if grid.zeros == NULL:
        return False
    cdef bint in_plane = grid.first_plane <= d < grid.end_plane, in_column
    if (in_plane and holds(&grid.height, h, 0) and holds(&grid.height, h, height_points - 1)
            and holds(&grid.width, w, 0) and holds(&grid.width, w, points - 1)):
        return False
    for j in range(points):
        in_column = in_plane and holds(&grid.width, w, j)
        for i in range(height_points):
            table[j * height_points + i] = grid.zeros
            if in_column and holds(&grid.height, h, i):
                table[j * height_points + i] = tile + i * row_step + j * column_step
    return True


cdef inline Cells cells_of(int square, const Grid* grid) noexcept nogil:
    cdef Cells cells = whole_cells(square, square)
    if not square:
        cells.rows, cells.present_rows = grid.height.cells, grid.height.present
        cells.columns, cells.present_columns = grid.width.cells, grid.width.present
    return cells


cdef inline void each_tile(int kind, int height_points, int points, int square, const Grid* grid, const real* source,
                           real* target) noexcept nogil:
    cdef Py_ssize_t n, d, i, j, h, w, vector, at, last = (grid.vectors - 1) * LANES - grid.back
    cdef Py_ssize_t row_step = grid.height.gap * grid.height.stride * grid.height.step
    cdef Py_ssize_t column_step = grid.width.gap * grid.width.stride * grid.width.step
    cdef Py_ssize_t plane = max(grid.height.tiles * grid.height.pitch, grid.width.tiles * grid.width.pitch)
    cdef Py_ssize_t point_step = grid.point_step
    cdef Cells cells = whole_cells(height_points, points) if kind == INPUT else cells_of(square, grid)
    cdef const real* table[MOST_POINTS * MOST_POINTS]
    cdef const real* tile
    cdef real* own
    for n in range(grid.images):
        for d in range(grid.planes):
            for i in range(grid.height.tiles):
                h = tile_start(i, grid.height.size, grid.height.gap) * grid.height.stride
                for j in range(grid.width.tiles):
                    w = tile_start(j, grid.width.size, grid.width.gap) * grid.width.stride
                    tile = source + n * grid.batch_step + d * grid.depth_step + h * grid.height.step
                    tile += w * grid.width.step
                    own = target + i * grid.height.pitch + j * grid.width.pitch
                    if kind == INPUT and list_cells(height_points, points, grid, d, h, w, tile, row_step, column_step,
                                                    table):
                        for vector in range(grid.vectors):
                            at = min(vector * LANES, last)
                            tile_to_points(kind, height_points, points, cells, tile, at, 0, table, own + at, point_step)
                    else:
                        for vector in range(grid.vectors):
                            at = min(vector * LANES, last)
                            tile_to_points(kind, height_points, points, cells, tile + at, row_step, column_step, NULL,
                                           own + at, point_step)
            target += plane


cdef inline Grid turned(const Grid* grid) noexcept nogil:
    cdef Grid result = grid[0]
    if grid.width.points < grid.height.points:
        result.height, result.width = grid.width, grid.height
    return result


cdef inline bint is_square(const Grid* grid, int cells) noexcept nogil:
    return grid.height.cells == grid.width.cells == grid.height.present == grid.width.present == cells


cdef inline vec store_tile(int square, const Tile* tile, Py_ssize_t channel, const vec* values) noexcept nogil:
    """Add the bias and the addend to one vector of channels, clamp, and store. A `square` tile must be whole.

    Returns NaN in the lanes where a value was not finite.
    """
    cdef Py_ssize_t lanes = LANES if square else tile.channels - channel
    cdef vec bias = splat(0) if tile.bias == NULL else load(tile.bias + channel), value, row_check
    cdef vec low = splat(tile.epilogue.low), high = splat(tile.epilogue.high), check = splat(0)
    cdef Py_ssize_t i, j
    cdef Tile t = tile[0]
    cdef bint clamp = tile.epilogue.clamp
    for i in range(square if square else t.rows):
        row_check = splat(0)
        for j in range(square if square else t.columns):
            value = values[i * MOST_CELLS + j]
            row_check += value * splat(0)
            value += bias
            if t.addend != NULL:
                value += load_some(t.addend + i * t.addend_row_step + j * t.addend_column_step + channel, lanes)
            if clamp:
                value = at_most(at_least(value, low), high)
            store_some(t.y + i * t.y_row_step + j * t.y_column_step + channel, value, lanes)
        check += row_check
    return check


cdef inline bint from_points(int height_points, int points, int square, const Tile* tile, const real* products,
                             Py_ssize_t step) noexcept nogil:
    """Transform back and store. False if anything was not finite."""
    cdef vec values[MOST_CELLS * MOST_CELLS]
    cdef vec check = splat(0)
    cdef Cells cells = whole_cells(square, square)
    cdef Py_ssize_t channel = 0
    if not square:
        cells = whole_cells(1 if height_points == 1 else tile.height, tile.width)
    while channel < tile.channels:
        tile_from_points(OUTPUT, height_points, points, cells, products + channel, step, values)
        check += store_tile(square, tile, channel, values)
        channel += LANES
    return not any_lane(is_nan(check))
