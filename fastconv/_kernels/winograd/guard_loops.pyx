# variants: float32 float64
"""Judges Winograd's tiles by their input. The contract is in guard.pxd."""

from libc.math cimport INFINITY
from libc.string cimport memset

from fastconv._kernels.runtime.tensor cimport BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, ceil_div, pixels_in
from fastconv._kernels.runtime.window cimport Axis
from fastconv._kernels.simd cimport (
    BLOCK_LANES, LANES, REAL_BYTES, absolute, any_lane, at_least, at_most, even_blocks, is_nan, ivec, lane, less,
    less_equal, load, load_part, multiply_add, odd_blocks, real, select, splat, store, store_some, vec, zip_high,
    zip_low,
)
from fastconv._kernels.winograd.guard cimport (
    ALL_ZERO, LEAST_SUM, LEAST_TERMS, SUM_DIRECTLY, TRANSFORM, largest, map_size, surest,
)
from fastconv._kernels.winograd.table cimport winograd_in
from fastconv._kernels.winograd.tile_grid cimport Input, TileAxis, count_tiles, tile_start
from fastconv._kernels.winograd.tile_loops cimport cells_left
from fastconv._kernels.winograd.transforms cimport MOST_CELLS

cdef enum:
    MOST_PEAK = 4  # a tile's largest cell, over the sum of any of its windows

cdef real ONES[16]
ONES[:] = [1] * 16

cdef struct Maps:
    # One number for each cell of a region, and later for the window that starts there.
    real* sums   # of the terms |x| * surest
    real* terms  # the largest term |x| * largest
    real* peaks  # the largest of either in one cell

cdef struct Extremes:
    # The largest of `terms` and of `peaks` is in some lane.
    vec term, peak


cdef inline vec combined(bint add, vec a, vec b) noexcept nogil:
    return a + b if add else at_least(a, b)


cdef inline vec within_blocks(bint add, vec* rows) noexcept nogil:
    """Lane i of each 128-bit block is the sum, or else the maximum, of that block of rows[i]."""
    cdef int i, _, width = BLOCK_LANES
    for _ in range(BLOCK_LANES // 2):
        width //= 2
        for i in range(width):
            rows[i] = combined(add, zip_low(rows[i], rows[i + width]), zip_high(rows[i], rows[i + width]))
    return rows[0]


cdef inline vec across_blocks(bint add, vec* rows) noexcept nogil:
    """Block i is the sum, or else the maximum, of the blocks of rows[i]. All rows are added up in the same order."""
    cdef int i, _, width = LANES // BLOCK_LANES
    for _ in range(LANES // BLOCK_LANES // 2):
        width //= 2
        for i in range(width):
            rows[i] = combined(add, even_blocks(rows[2 * i], rows[2 * i + 1]), odd_blocks(rows[2 * i], rows[2 * i + 1]))
    return rows[0]


cdef inline void add_channels(bint in_full, bint is_tail, const real** cells, Py_ssize_t at, Py_ssize_t channels,
                              const real* profile, vec* sums, vec* terms) noexcept nogil:
    """Unless `in_full`, the first of `terms` stands for all cells."""
    cdef vec low = load(surest(profile) + at), high = load(largest(profile, channels) + at), size, most = splat(0)
    cdef int i
    for i in range(BLOCK_LANES):
        size = absolute(load_part(cells[i] + at, channels - at) if is_tail else load(cells[i] + at))
        sums[i], most = multiply_add(sums[i], size, low), at_least(most, size) if i else size
        if in_full:
            terms[i] = at_least(terms[i], size * high)
    if not in_full:
        terms[0] = at_least(terms[0], most * high)


cdef inline void measure_cells(bint in_full, const real* first, Py_ssize_t step, Py_ssize_t count, Py_ssize_t channels,
                               const real* profile, Maps maps, Extremes* extremes) noexcept nogil:
    """Fill up to one vector of the maps: of all three if `in_full`, and else of the sums alone."""
    cdef const real* cells[4]
    cdef vec sums[4]
    cdef vec terms[4]
    cdef vec block_sums[4]
    cdef vec block_terms[4]
    cdef Py_ssize_t at
    cdef int block, i
    for block in range(LANES // BLOCK_LANES):
        block_sums[block] = block_terms[block] = splat(0)
        if block * BLOCK_LANES >= count:
            continue
        for i in range(BLOCK_LANES):
            sums[i] = terms[i] = splat(0)
            cells[i] = first + min(block * BLOCK_LANES + i, count - 1) * step
        at = 0
        while at + LANES <= channels:
            add_channels(in_full, False, cells, at, channels, profile, sums, terms)
            at += LANES
        if at < channels:
            add_channels(in_full, True, cells, at, channels, profile, sums, terms)
        block_sums[block] = within_blocks(True, sums)
        if in_full:
            block_terms[block] = within_blocks(False, terms)
        else:
            extremes.term = at_least(extremes.term, terms[0])
    cdef vec total = across_blocks(True, block_sums), peak = select(is_nan(total), splat(INFINITY), total), term
    store_some(maps.sums, total, count)
    if in_full:
        term = across_blocks(False, block_terms)
        store_some(maps.terms, term, count)
        store_some(maps.peaks, at_least(peak, term), count)
    else:
        extremes.peak = at_least(extremes.peak, peak)


cdef inline Maps maps_from(Maps maps, Py_ssize_t at) noexcept nogil:
    maps.sums, maps.terms, maps.peaks = maps.sums + at, maps.terms + at, maps.peaks + at
    return maps


cdef inline Extremes measure_region(bint in_full, const Input* x, const real* profile, Maps maps) noexcept nogil:
    """Padding that is not staged is left at zero."""
    cdef const Box* region = &x.region
    cdef const Axis* axes = &x.window.axis[0]
    cdef Py_ssize_t first[3]
    cdef Py_ssize_t end[3]
    cdef Py_ssize_t n, d, h, w, at, step = axes[2].step, channels = region.count[CHANNEL]
    cdef const real* row
    cdef Extremes extremes
    extremes.term = extremes.peak = splat(0)
    for d in range(3):
        first[d], end[d] = 0, region.count[DEPTH + d]
        if x.zeros != NULL:
            first[d], end[d] = max(0, -region.start[DEPTH + d]), min(end[d], axes[d].size - region.start[DEPTH + d])
    memset(maps.sums, 0, (3 if in_full else 1) * map_size(pixels_in(region)) * REAL_BYTES)
    for n in range(region.count[BATCH]):
        for d in range(first[0], end[0]):
            for h in range(first[1], end[1]):
                row = x.cells + n * x.window.batch_step + d * axes[0].step + h * axes[1].step
                at, w = ((n * region.count[DEPTH] + d) * region.count[HEIGHT] + h) * region.count[WIDTH], first[2]
                while w + LANES <= end[2]:
                    measure_cells(in_full, row + w * step, step, LANES, channels, profile, maps_from(maps, at + w),
                                  &extremes)
                    w += LANES
                if w < end[2]:
                    measure_cells(in_full, row + w * step, step, end[2] - w, channels, profile, maps_from(maps, at + w),
                                  &extremes)
    return extremes


cdef inline void gather_taps(bint add, int taps, real* cells, Py_ssize_t count, Py_ssize_t step) noexcept nogil:
    cdef Py_ssize_t vector, tap
    cdef vec value
    for vector in range(ceil_div(count, LANES)):
        value = load(cells + vector * LANES)
        for tap in range(1, taps):
            value = combined(add, value, load(cells + vector * LANES + tap * step))
        store(cells + vector * LANES, value)


cdef inline Py_ssize_t gather_windows(bint add, const Input* x, real* cells) noexcept nogil:
    """Let each cell of a map stand for the window that starts there. Returns how far there are whole windows."""
    cdef Py_ssize_t count = pixels_in(&x.region), step, axis, inner
    for axis in range(3):
        step = x.window.axis[axis].dilation
        for inner in range(axis + 1, 3):
            step *= x.region.count[DEPTH + inner]
        count -= (x.window.axis[axis].kernel - 1) * step
        if x.window.axis[axis].kernel == 3:
            gather_taps(add, 3, cells, count, step)
        elif x.window.axis[axis].kernel > 1:
            gather_taps(add, x.window.axis[axis].kernel, cells, count, step)
    return count


cdef inline Py_ssize_t row_start(const Input* x, Py_ssize_t n, Py_ssize_t d, Py_ssize_t h) noexcept nogil:
    """Where a map has the windows of a row of outputs."""
    return (((n * x.region.count[DEPTH] + d * x.window.axis[0].stride) * x.region.count[HEIGHT]
             + h * x.window.axis[1].stride) * x.region.count[WIDTH])


cdef bint is_even(const Input* x, const Box* outputs, const real* profile, Maps maps) noexcept nogil:
    """Whether every window bears the extremes of the whole region. Each tile would then pass on its own."""
    cdef Extremes extremes = measure_region(False, x, profile, maps)
    cdef vec needs = at_least(splat(profile[LEAST_TERMS]) * extremes.term,
                              splat(1.0 / MOST_PEAK) * at_least(extremes.peak, extremes.term))
    cdef Py_ssize_t n, d, h, i, width = (outputs.count[WIDTH] - 1) * x.window.axis[2].stride + 1
    cdef real needed = profile[LEAST_SUM]
    cdef const real* sums
    cdef vec least = splat(INFINITY)
    cdef ivec is_tail = less(splat(0), load_part(ONES, width % LANES))
    for i in range(LANES):
        needed = max(needed, lane(needs, i))
    gather_windows(True, x, maps.sums)
    for n in range(outputs.count[BATCH]):
        for d in range(outputs.count[DEPTH]):
            for h in range(outputs.count[HEIGHT]):
                sums = maps.sums + row_start(x, n, d, h)
                for i in range(width // LANES):
                    least = at_most(least, load(sums + i * LANES))
                least = at_most(least, select(is_tail, load(sums + width // LANES * LANES), splat(INFINITY)))
    return not any_lane(less_equal(least, splat(needed)))


cdef void set_limits(Maps maps, Py_ssize_t windows, const real* profile) noexcept nogil:
    """Replace each window's sum by the peak that it can bear. A sum of few terms bears none: their weights may be 0."""
    cdef vec terms = splat(profile[LEAST_TERMS]), least = splat(profile[LEAST_SUM]), total, needed
    cdef Py_ssize_t vector
    for vector in range(ceil_div(windows, LANES)):
        total, needed = load(maps.sums + vector * LANES), at_least(terms * load(maps.terms + vector * LANES), least)
        store(maps.sums + vector * LANES, select(less(needed, total), splat(MOST_PEAK) * total, splat(0)))


cdef inline char verdict_of(const TileAxis* lines, const real* limits, const real* peaks, Py_ssize_t rows,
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


cdef void judge_each(const TileAxis* lines, const Input* x, const Box* outputs, const real* profile, Maps maps,
                     char* verdicts) noexcept nogil:
    cdef Py_ssize_t stride = x.window.axis[2].stride, across = count_tiles(&lines[1], outputs.count[WIDTH])
    cdef Py_ssize_t row_step = row_start(x, 0, 0, lines[0].gap), n, d, i, j, h, w, phase, at, rows
    measure_region(True, x, profile, maps)
    gather_windows(False, x, maps.terms)
    gather_windows(False, x, maps.peaks)
    set_limits(maps, gather_windows(True, x, maps.sums), profile)
    for n in range(outputs.count[BATCH]):
        for d in range(outputs.count[DEPTH]):
            for i in range(count_tiles(&lines[0], outputs.count[HEIGHT])):
                h = tile_start(i, lines[0].size, lines[0].gap)
                rows, w, phase = cells_left(&lines[0], outputs.count[HEIGHT] - h), 0, 0
                for j in range(across):
                    at = row_start(x, n, d, h) + w * stride
                    verdicts[j] = verdict_of(lines, maps.sums + at, maps.peaks + at, rows,
                                             cells_left(&lines[1], outputs.count[WIDTH] - w), row_step,
                                             lines[1].gap * stride)
                    w, phase = w + 1, phase + 1
                    if phase == lines[1].gap:
                        w, phase = w + (lines[1].size - 1) * lines[1].gap, 0
                verdicts += across


cdef void judge(const TileAxis* lines, const Input* x, const Box* outputs, const real* profile, real* scratch,
                char* verdicts) noexcept nogil:
    cdef Py_ssize_t size = map_size(pixels_in(&x.region))
    cdef Maps maps
    maps.sums, maps.terms, maps.peaks = scratch, scratch + size, scratch + 2 * size
    if is_even(x, outputs, profile, maps):
        memset(verdicts, TRANSFORM, outputs.count[BATCH] * outputs.count[DEPTH]
               * count_tiles(&lines[0], outputs.count[HEIGHT]) * count_tiles(&lines[1], outputs.count[WIDTH]))
    else:
        judge_each(lines, x, outputs, profile, maps, verdicts)


def fill(capsule):
    winograd_in(capsule).judge = judge
