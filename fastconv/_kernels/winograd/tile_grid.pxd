# Where Winograd's tiles lie, in the input, the outputs and the weights.

from libc.string cimport memset

from fastconv._kernels.primitives.copy cimport has_lanes, stage_t, window_over
from fastconv._kernels.runtime.tensor cimport BATCH, CHANNEL, DEPTH, Box, Tensor, ceil_div, moved
from fastconv._kernels.runtime.window cimport ZEROS, Axis, Window, region_of
from fastconv._kernels.simd cimport LANES, REAL_BYTES, real
from fastconv._kernels.winograd.transforms cimport INPUT

cdef struct TileAxis:
    # `TileAxis` of the heuristics: how the height or the width is tiled, and its kernel cut into parts.
    Py_ssize_t points, size, taps, gap, tap_step, parts

cdef struct Side:
    # A grid's tiles along the height or the width. Cell j of a tile is at `(tile_start + j * gap) * stride`.
    Py_ssize_t tiles, size, gap, stride
    Py_ssize_t step        # elements between two cells
    Py_ssize_t first, end  # the cells that are not padding
    Py_ssize_t pitch       # elements between the points of two tiles
    int points, cells
    int present            # cells that count: a kernel's last parts may have fewer taps, and so need less input

cdef struct TileGrid:
    # Tiles over channels-last cells, whose points are [point, tile, channel].
    Side height, width
    Py_ssize_t images, planes, batch_step, depth_step
    Py_ssize_t vectors, back  # of channels. The last is moved back, to overlap its neighbour.
    const real* zeros         # stands for padding; NULL if that is staged
    Py_ssize_t first_plane, end_plane
    Py_ssize_t point_step

cdef struct Input:
    # A region of x, read where it is or else staged.
    Box region
    Window window       # its steps are those of `cells`
    const real* cells   # the region's corner
    const real* zeros   # stands for padding; NULL if the region is staged

# Transform every tile.
ctypedef void (*to_points_t)(int kind, const TileGrid* grid, const real* cells, real* points) noexcept nogil


cdef inline Py_ssize_t count_points(const TileAxis* lines) noexcept nogil:
    return lines[0].points * lines[1].points


cdef inline Py_ssize_t count_parts(const TileAxis* lines) noexcept nogil:
    return lines[0].parts * lines[1].parts


cdef inline Py_ssize_t count_tiles(const TileAxis* line, Py_ssize_t outputs) noexcept nogil:
    """Each run of `size * gap` outputs holds `gap` interleaved tiles."""
    return outputs // (line.size * line.gap) * line.gap + min(line.gap, outputs % (line.size * line.gap))


cdef inline Py_ssize_t tile_start(Py_ssize_t tile, Py_ssize_t size, Py_ssize_t gap) noexcept nogil:
    return tile * size if gap == 1 else tile // gap * gap * size + tile % gap


cdef inline Py_ssize_t first_tap(const TileAxis* line, Py_ssize_t part) noexcept nogil:
    return part // line.tap_step * line.tap_step * line.taps + part % line.tap_step


cdef inline int taps_present(const TileAxis* line, const Axis* axis, Py_ssize_t part) noexcept nogil:
    return min(line.taps, ceil_div(axis.kernel - first_tap(line, part), line.tap_step))


cdef inline Box whole_tiles(const TileAxis* lines, const Box* outputs) noexcept nogil:
    """The outputs, with those beyond them that their last tiles also cover."""
    cdef Box box = outputs[0]
    cdef Py_ssize_t last
    cdef int i
    for i in range(2):
        last = tile_start(count_tiles(&lines[i], box.count[DEPTH + 1 + i]) - 1, lines[i].size, lines[i].gap)
        box.count[DEPTH + 1 + i] = last + (lines[i].size - 1) * lines[i].gap + 1
    return box


cdef inline Box input_cells(const TileAxis* lines, const Window* window, const Box* outputs) noexcept nogil:
    cdef Box tiled = whole_tiles(lines, outputs)
    return region_of(window, &tiled)


cdef inline Side side_over(const TileAxis* line, Py_ssize_t outputs, Py_ssize_t step, Py_ssize_t pitch) noexcept nogil:
    cdef Side side
    side.tiles, side.size, side.gap, side.stride = count_tiles(line, outputs), line.size, line.gap, 1
    side.step, side.pitch, side.first, side.end = step, pitch, 0, 0
    side.points, side.cells, side.present = line.points, line.size, line.size
    return side


cdef inline TileGrid grid_over(const TileAxis* lines, const Window* window, const Box* outputs, Py_ssize_t channels,
                               Py_ssize_t pitch, Py_ssize_t point_step) noexcept nogil:
    """The tiles of `outputs` themselves, which lie as `window` says."""
    cdef TileGrid grid
    grid.width = side_over(&lines[1], outputs.count[DEPTH + 2], window.axis[2].step, pitch)
    grid.height = side_over(&lines[0], outputs.count[DEPTH + 1], window.axis[1].step, pitch * grid.width.tiles)
    grid.images, grid.planes = outputs.count[BATCH], outputs.count[DEPTH]
    grid.batch_step, grid.depth_step = window.batch_step, window.axis[0].step
    grid.vectors, grid.back, grid.zeros, grid.point_step = ceil_div(channels, LANES), 0, NULL, point_step
    return grid


cdef inline Py_ssize_t choose_part(Side* side, const TileAxis* line, const Axis* axis, Py_ssize_t start,
                                   Py_ssize_t part) noexcept nogil:
    """Make a side walk one part's input, in a region from `start`. Returns where that begins, in elements."""
    cdef Py_ssize_t cell = first_tap(line, part) * axis.dilation
    side.stride, side.first, side.end = axis.stride, -start - cell, axis.size - start - cell
    side.present = line.size + taps_present(line, axis, part) - 1
    return cell * side.step


cdef inline void open_input(Input* source, stage_t stage, const Tensor* x, const Window* window,
                            real* staged) noexcept nogil:
    """Fill in all but the region, which is staged unless x can be read in place."""
    cdef Py_ssize_t channels = source.region.count[CHANNEL]
    cdef real zero = 0
    if window.mode == ZEROS and channels >= LANES and has_lanes(x, CHANNEL, channels):
        memset(staged, 0, channels * REAL_BYTES)
        source.window, source.zeros = window_over(window, x), staged
        source.cells = <real*>moved(x, source.region.start).data
    else:
        stage(staged, x, window, &source.region, &zero)
        source.window, source.cells, source.zeros = window[0], staged, NULL


cdef inline void transform_input(to_points_t to_points, const TileAxis* lines, const Input* source, const Box* outputs,
                                 real* points, Py_ssize_t pitch, Py_ssize_t point_step) noexcept nogil:
    """Bring the input to the points, where each part follows the last as further channels."""
    cdef const Box* region = &source.region
    cdef const Window* window = &source.window
    cdef Py_ssize_t channels = region.count[CHANNEL], row, column, corner
    cdef TileGrid grid = grid_over(lines, window, outputs, channels, pitch, point_step)
    grid.planes = region.count[DEPTH]
    if source.zeros != NULL:
        grid.zeros, grid.back = source.zeros, grid.vectors * LANES - channels
        grid.first_plane, grid.end_plane = -region.start[DEPTH], window.axis[0].size - region.start[DEPTH]
    for row in range(lines[0].parts):
        corner = choose_part(&grid.height, &lines[0], &window.axis[1], region.start[DEPTH + 1], row)
        for column in range(lines[1].parts):
            to_points(INPUT, &grid, source.cells + corner
                      + choose_part(&grid.width, &lines[1], &window.axis[2], region.start[DEPTH + 2], column), points)
            points += channels


cdef inline Side side_of_taps(const TileAxis* line, const Axis* axis, Py_ssize_t part, Py_ssize_t step) noexcept nogil:
    cdef Side side = side_over(line, 1, line.tap_step * step, 0)
    side.gap, side.cells, side.present = 1, line.taps, taps_present(line, axis, part)
    return side


cdef inline Py_ssize_t choose_taps(TileGrid* grid, const TileAxis* lines, const Axis* axes, Py_ssize_t term,
                                   Py_ssize_t step) noexcept nogil:
    """Make a grid's sides those of one term's taps, which are `step` apart. Returns where the first lies.

    Terms count the parts of the width, then those of the height, then the depth taps.
    """
    cdef Py_ssize_t column = term % lines[1].parts, row = term // lines[1].parts % lines[0].parts
    cdef Py_ssize_t plane = term // count_parts(lines)
    grid.height = side_of_taps(&lines[0], &axes[1], row, axes[2].kernel * step)
    grid.width = side_of_taps(&lines[1], &axes[2], column, step)
    return ((plane * axes[1].kernel + first_tap(&lines[0], row)) * axes[2].kernel + first_tap(&lines[1], column)) * step
