# variants: float32 float64
"""Judges Winograd's tiles by their input. The contract is in guard.pxd."""

from libc.math cimport INFINITY

from fastconv._kernels.runtime.tensor cimport BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, ceil_div, pixels_in
from fastconv._kernels.runtime.window cimport Axis
from fastconv._kernels.simd cimport (
    BLOCK_LANES, LANES, absolute, at_least, even_blocks, is_nan, less, load, load_part, odd_blocks, real, select, splat,
    store, vec, zip_high, zip_low,
)
from fastconv._kernels.winograd.guard cimport (
    ALL_ZERO, LEAST_SUM, LEAST_TERMS, SUM_DIRECTLY, TRANSFORM, largest, map_size, surest,
)
from fastconv._kernels.winograd.table cimport winograd_in
from fastconv._kernels.winograd.tile_grid cimport Input, Line, count_tiles, tile_start
from fastconv._kernels.winograd.tile_loops cimport cells_left
from fastconv._kernels.winograd.transforms cimport MOST_CELLS

cdef enum:
    MOST_PEAK = 4  # a tile's largest cell, over the sum of any of its windows
    TOGETHER = BLOCK_LANES  # cells that share the loads of the profile

cdef struct Maps:
    # One number for each cell of a region, and later for the window that starts there.
    real* sums   # of the terms |x| * surest
    real* terms  # the largest term |x| * largest
    real* peaks  # the largest of either in one cell


cdef inline vec combined(bint add, vec a, vec b) noexcept nogil:
    return a + b if add else at_least(a, b)


cdef inline vec across_lanes(bint add, vec* rows) noexcept nogil:
    """Lane i is the sum, or else the maximum, of the lanes of rows[i]. Every row is added up in the same order."""
    cdef int block, i, width, _
    cdef vec* own
    for block in range(LANES // BLOCK_LANES):
        own, width = rows + block * BLOCK_LANES, BLOCK_LANES
        for _ in range(BLOCK_LANES // 2):
            width //= 2
            for i in range(width):
                own[i] = combined(add, zip_low(own[i], own[i + width]), zip_high(own[i], own[i + width]))
        rows[block] = own[0]
    width = LANES // BLOCK_LANES
    for _ in range(LANES // BLOCK_LANES // 2):
        width //= 2
        for i in range(width):
            rows[i] = combined(add, even_blocks(rows[2 * i], rows[2 * i + 1]), odd_blocks(rows[2 * i], rows[2 * i + 1]))
    return rows[0]


cdef inline void add_channels(bint is_tail, const real** cells, Py_ssize_t at, Py_ssize_t channels,
                              const real* profile, vec* sums, vec* terms) noexcept nogil:
    cdef vec low = load(surest(profile) + at), high = load(largest(profile, channels) + at), size
    cdef int i
    for i in range(TOGETHER):
        size = absolute(load_part(cells[i] + at, channels - at) if is_tail else load(cells[i] + at))
        sums[i], terms[i] = sums[i] + size * low, at_least(terms[i], size * high)


cdef void measure_cells(const real** cells, Py_ssize_t channels, const real* profile, const Maps* maps,
                        Py_ssize_t at) noexcept nogil:
    """Fill one vector of each map."""
    cdef vec sums[16]
    cdef vec terms[16]
    cdef vec own_sums[4]
    cdef vec own_terms[4]
    cdef Py_ssize_t vector
    cdef int batch, i
    for batch in range(LANES // TOGETHER):
        for i in range(TOGETHER):
            own_sums[i] = own_terms[i] = splat(0)
        for vector in range(channels // LANES):
            add_channels(False, cells, vector * LANES, channels, profile, own_sums, own_terms)
        if channels % LANES:
            add_channels(True, cells, channels // LANES * LANES, channels, profile, own_sums, own_terms)
        for i in range(TOGETHER):
            sums[batch * TOGETHER + i], terms[batch * TOGETHER + i] = own_sums[i], own_terms[i]
        cells += TOGETHER
    cdef vec total = across_lanes(True, sums), term = across_lanes(False, terms)
    store(maps.sums + at, total)
    store(maps.terms + at, term)
    store(maps.peaks + at, select(is_nan(total), splat(INFINITY), at_least(total, term)))


cdef void measure_region(const Input* x, const real* profile, const Maps* maps) noexcept nogil:
    cdef const Box* region = &x.region
    cdef const Axis* axes = &x.window.axis[0]
    cdef const real* cells[16]
    cdef const real* row
    cdef const real* zeros = x.zeros
    cdef Py_ssize_t n, d, h, w, first = 0, at = 0, listed = 0, width = region.count[WIDTH], step = axes[2].step
    cdef size_t inside = width
    for n in range(region.count[BATCH]):
        for d in range(region.count[DEPTH]):
            for h in range(region.count[HEIGHT]):
                row = x.cells + n * x.window.batch_step + d * axes[0].step + h * axes[1].step
                if zeros != NULL:
                    first, inside = -region.start[WIDTH], axes[2].size
                    if not (0 <= region.start[DEPTH] + d < axes[0].size
                            and 0 <= region.start[HEIGHT] + h < axes[1].size):
                        inside = 0
                for w in range(width):
                    cells[listed] = row + w * step if <size_t>(w - first) < inside else zeros
                    listed += 1
                    if listed == LANES:
                        measure_cells(cells, region.count[CHANNEL], profile, maps, at)
                        at, listed = at + LANES, 0
    if listed:
        for w in range(listed, LANES):
            cells[w] = cells[0]
        measure_cells(cells, region.count[CHANNEL], profile, maps, at)


cdef Py_ssize_t gather_taps(Maps maps, Py_ssize_t cells, Py_ssize_t taps, Py_ssize_t step) noexcept nogil:
    """Let each cell stand for `taps` of them, `step` apart. Returns how many cells have them all."""
    cdef Py_ssize_t vector, tap, at
    cdef vec total, term, peak
    cells -= (taps - 1) * step
    for vector in range(ceil_div(cells, LANES) if taps > 1 else 0):
        at = vector * LANES
        total, term, peak = load(maps.sums + at), load(maps.terms + at), load(maps.peaks + at)
        for tap in range(1, taps):
            total += load(maps.sums + at + tap * step)
            term = at_least(term, load(maps.terms + at + tap * step))
            peak = at_least(peak, load(maps.peaks + at + tap * step))
        store(maps.sums + at, total)
        store(maps.terms + at, term)
        store(maps.peaks + at, peak)
    return cells


cdef void set_limits(Maps maps, Py_ssize_t windows, const real* profile) noexcept nogil:
    """Replace each window's sum by the peak that it can bear. A sum of few terms bears none: their weights may be 0."""
    cdef vec terms = splat(profile[LEAST_TERMS]), least = splat(profile[LEAST_SUM]), total, needed
    cdef Py_ssize_t vector
    for vector in range(ceil_div(windows, LANES)):
        total, needed = load(maps.sums + vector * LANES), at_least(terms * load(maps.terms + vector * LANES), least)
        store(maps.sums + vector * LANES, select(less(needed, total), splat(MOST_PEAK) * total, splat(0)))


cdef inline char verdict_of(const Line* lines, const real* limits, const real* peaks, Py_ssize_t rows,
                            Py_ssize_t columns, Py_ssize_t row_step, Py_ssize_t step) noexcept nogil:
    """The windows past the last output have no limit, but their input is transformed with the rest."""
    cdef real limit = INFINITY, peak = 0
    cdef Py_ssize_t i, j
    for i in range(lines[0].size):
        for j in range(MOST_CELLS):
            if j < lines[1].size:
                peak = max(peak, peaks[i * row_step + j * step])
            if i < rows and j < columns:
                limit = min(limit, limits[i * row_step + j * step])
    return TRANSFORM if peak < limit else ALL_ZERO if peak == 0 else SUM_DIRECTLY


cdef void judge(const Line* lines, const Input* x, const Box* outputs, const real* profile, real* scratch,
                char* verdicts) noexcept nogil:
    cdef const Axis* axes = &x.window.axis[0]
    cdef Py_ssize_t cells = pixels_in(&x.region), row = x.region.count[WIDTH], plane = row * x.region.count[HEIGHT]
    cdef Py_ssize_t n, d, i, j, h, w, phase, at, rows, corner, across = count_tiles(&lines[1], outputs.count[WIDTH])
    cdef Maps maps
    maps.sums, maps.terms, maps.peaks = scratch, scratch + map_size(cells), scratch + 2 * map_size(cells)
    measure_region(x, profile, &maps)
    cells = gather_taps(maps, cells, axes[0].kernel, axes[0].dilation * plane)
    cells = gather_taps(maps, cells, axes[1].kernel, axes[1].dilation * row)
    cells = gather_taps(maps, cells, axes[2].kernel, axes[2].dilation)
    set_limits(maps, cells, profile)
    for n in range(outputs.count[BATCH]):
        for d in range(outputs.count[DEPTH]):
            for i in range(count_tiles(&lines[0], outputs.count[HEIGHT])):
                h = tile_start(i, lines[0].size, lines[0].gap)
                rows = cells_left(&lines[0], outputs.count[HEIGHT] - h)
                corner = (n * x.region.count[DEPTH] + d * axes[0].stride) * plane + h * axes[1].stride * row
                w = phase = 0
                for j in range(across):
                    at = corner + w * axes[2].stride
                    verdicts[j] = verdict_of(lines, maps.sums + at, maps.peaks + at, rows,
                                             cells_left(&lines[1], outputs.count[WIDTH] - w),
                                             lines[0].gap * axes[1].stride * row, lines[1].gap * axes[2].stride)
                    w, phase = w + 1, phase + 1
                    if phase == lines[1].gap:
                        w, phase = w + (lines[1].size - 1) * lines[1].gap, 0
                verdicts += across


def fill(capsule):
    winograd_in(capsule).judge = judge
