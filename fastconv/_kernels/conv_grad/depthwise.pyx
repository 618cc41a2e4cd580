# variants: float32 float64
"""The weight gradient of depthwise layers and small groups, with lanes along channels."""

from fastconv._kernels.conv.groups cimport Groups, spread_groups
from fastconv._kernels.conv_grad.partials cimport Pass, Share, biases_of, share_kernel_in, sums_tensor, weights_of
from fastconv._kernels.primitives.copy cimport channels_last, constant, elements, staged_tensor, window_over
from fastconv._kernels.primitives.prefetch cimport Prefetch
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.tensor cimport (
    BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved, round_up,
)
from fastconv._kernels.runtime.window cimport Axis, Window, count_taps, region_of
from fastconv._kernels.simd cimport (
    LANES, REAL_BYTES, REGISTERS, add_in_place, lane_index, load, load_indices, permute, pinned, prefetch, real,
    splat, store, vec,
)
from fastconv._kernels.simd.convert cimport size_of

cdef Primitives primitives = primitives_of(__name__)
cdef real ZERO = 0
cdef real PADDING[16]

cdef enum:
    MOST_TAPS = 7  # in a row of a tile

cdef struct VectorParams:
    Groups groups
    bint in_place   # x and dy are read where they are. The last vector is then moved back, to be whole.
    bint spreads    # x is spread over the lanes of dy. Else a group has the same lanes in both.
    bint by_windows  # a 3x3 kernel on one plane, at stride 1 or 2, may take `add_square`
    # Along the width, taps this far apart meet the same cells of x from outputs that far apart.
    Py_ssize_t tap_gap, output_gap
    Py_ssize_t ahead_step              # bytes of the next band to fetch, twice for each pixel of each tile
    Py_ssize_t lane_pixels             # the most in one chain of additions. No band is wider.
    Py_ssize_t staged, spread, panels  # byte offsets in scratch

cdef struct VectorBand:
    # One vector of channels over a band. Steps are in elements.
    const real* x       # the first pixel's first tap
    const real* dy
    Window window       # with the steps of x
    Py_ssize_t at[3]    # where `x` is along each axis; it is padding outside of 0 to the axis's size
    Py_ssize_t count[5]
    Py_ssize_t dy_step[5]
    Py_ssize_t tap_gap, output_gap
    bint by_windows
    const lane_index* lanes  # unless NULL, the lanes of dy are permuted so
    Prefetch* ahead
    Py_ssize_t ahead_step, lane_pixels

cdef struct TapTile:
    # Up to three kernel rows, with a run of taps in each.
    Py_ssize_t depth[3]
    Py_ssize_t height[3]  # in cells
    Py_ssize_t tap        # the run's first
    real* sums            # of the first row's first tap
    real* bias            # or NULL


cdef inline void add_column(int rows, int taps, int phase, bint guarded, const VectorBand* band, const real** x,
                            size_t* limits, Py_ssize_t at, size_t column, const real* dy, size_t pixel, size_t pixels,
                            vec* recent, vec* sums) noexcept nogil:
    """Load dy at `pixel` into the slot that is free. Then tap t meets this column's cells from t pixels back."""
    cdef vec cell
    cdef int row, tap
    if not guarded or pixel < pixels:
        recent[phase] = pinned(load(dy))
        sums[rows * taps] += recent[phase]
        if band.lanes != NULL:
            recent[phase] = permute(recent[phase], load_indices(band.lanes))
    for row in range(rows):
        cell = splat(0)
        if not guarded or column < limits[row]:
            cell = pinned(load(x[row] + at))
        for tap in range(taps):
            if not guarded or pixel - tap < pixels:
                sums[row * taps + tap] = add_in_place(sums[row * taps + tap], recent[(phase + taps - tap) % taps], cell)


cdef inline void add_line(int rows, int taps, const VectorBand* band, const real** x, size_t* limits, Py_ssize_t column,
                          const real* dy, Py_ssize_t pixels, vec* sums) noexcept nogil:
    """Roll along a line, loading each cell of x and of dy once. The last few of dy take turns in their registers."""
    cdef Py_ssize_t gap = band.output_gap * band.window.axis[2].stride, x_step = gap * band.window.axis[2].step
    cdef Py_ssize_t dy_step = band.output_gap * band.dy_step[WIDTH], pixel = 0
    cdef Py_ssize_t at = (column - band.at[2]) * band.window.axis[2].step
    cdef vec recent[MOST_TAPS]
    cdef int row, i, top = band.ahead.count - 1
    cdef size_t ahead = <size_t>dy, ahead_step = 0
    if top >= 0:  # one vector of each pixel is no pattern that the CPU fetches by itself
        ahead, ahead_step = band.ahead.start[top], band.ahead_step
        band.ahead.start[top] += 2 * pixels * ahead_step
        band.ahead.count -= band.ahead.start[top] >= band.ahead.end[top]
    for i in range(taps):
        recent[i] = splat(0)
    cdef Py_ssize_t clear = limits[0]  # turns that start before this column meet no padding
    for row in range(1, rows):
        clear = min(clear, <Py_ssize_t>limits[row])
    clear -= (taps - 1) * gap
    while pixel < pixels + taps - 1:
        for i in range(taps):
            if pixel + i < pixels + taps - 1:
                add_column(rows, taps, i, True, band, x, limits, at, column, dy, pixel + i, pixels, recent, sums)
                prefetch(<char*>ahead)
                at, column, dy, ahead = at + x_step, column + gap, dy + dy_step, ahead + 2 * ahead_step
        pixel += taps
        while pixel + taps <= pixels and 0 <= column < clear:
            for i in range(taps):
                add_column(rows, taps, i, False, band, x, limits, at, 0, dy, 0, 0, recent, sums)
                prefetch(<char*>ahead)
                prefetch(<char*>ahead + ahead_step)
                at, dy, ahead = at + x_step, dy + dy_step, ahead + 2 * ahead_step
            column, pixel = column + taps * gap, pixel + taps


cdef inline bint fits(Py_ssize_t rows, Py_ssize_t taps) noexcept nogil:
    """Whether there is a tile of this size."""
    return (rows + 1) * taps + 2 <= REGISTERS and (rows < 3 or taps <= 3)


cdef inline void empty_tile(int rows, int taps, Py_ssize_t tap_gap, const VectorBand* band, const TapTile* tile,
                            vec* sums) noexcept nogil:
    """Move the sums from the registers to those of the share."""
    cdef real* target
    cdef int row, i
    for row in range(rows):
        for i in range(taps):
            target = tile.sums + (row * band.window.axis[2].kernel + i * tap_gap) * LANES
            store(target, load(target) + sums[row * taps + i])
    if tile.bias != NULL:
        store(tile.bias, load(tile.bias) + sums[rows * taps])
    for i in range(rows * taps + 1):
        sums[i] = splat(0)


cdef inline void add_tile(int rows, int taps, const VectorBand* band, const TapTile* tile) noexcept nogil:
    """Call with literal `rows` and `taps`."""
    cdef const Axis* axis = &band.window.axis[0]
    cdef vec sums[15]
    cdef const real* x[3]
    cdef size_t limits[3]
    cdef size_t depth, height
    cdef Py_ssize_t n, d, h, first, left, pixels = 0
    cdef int row, i
    if not fits(rows, taps):
        return
    for i in range(rows * taps + 1):
        sums[i] = splat(0)
    for n in range(band.count[BATCH]):
        for d in range(band.count[DEPTH]):
            for h in range(band.count[HEIGHT]):
                for row in range(rows):
                    depth, height = d * axis[0].stride + tile.depth[row], h * axis[1].stride + tile.height[row]
                    x[row] = band.x + (n * band.window.batch_step + <Py_ssize_t>depth * axis[0].step
                                       + <Py_ssize_t>height * axis[1].step)
                    limits[row] = axis[2].size * ((depth + <size_t>band.at[0] < <size_t>axis[0].size)
                                                  & (height + <size_t>band.at[1] < <size_t>axis[1].size))
                for first in range(min(band.output_gap, band.count[WIDTH])):
                    left = band.count[WIDTH]
                    if band.output_gap > 1:
                        left = ceil_div(left - first, band.output_gap)
                    add_line(rows, taps, band, x, limits,
                             band.at[2] + first * axis[2].stride + tile.tap * axis[2].dilation,
                             band.dy + n * band.dy_step[BATCH] + d * band.dy_step[DEPTH] + h * band.dy_step[HEIGHT]
                             + first * band.dy_step[WIDTH], left, sums)
                pixels += band.count[WIDTH]
                if pixels + band.count[WIDTH] > band.lane_pixels:
                    empty_tile(rows, taps, band.tap_gap, band, tile, sums)
                    pixels = 0
    empty_tile(rows, taps, band.tap_gap, band, tile, sums)


cdef inline void add_rows(int rows, Py_ssize_t taps, const VectorBand* band, const TapTile* tile) noexcept nogil:
    if taps == 1:
        add_tile(rows, 1, band, tile)
    elif taps == 2:
        add_tile(rows, 2, band, tile)
    elif taps == 3 or rows == 3:
        add_tile(rows, 3, band, tile)
    elif taps == 4:
        add_tile(rows, 4, band, tile)
    elif taps == 5:
        add_tile(rows, 5, band, tile)
    elif taps == 6:
        add_tile(rows, 6, band, tile)
    else:
        add_tile(rows, 7, band, tile)


cdef void add_any(Py_ssize_t rows, Py_ssize_t taps, const VectorBand* band, const TapTile* tile) noexcept nogil:
    if rows == 1:
        add_rows(1, taps, band, tile)
    elif rows == 2:
        add_rows(2, taps, band, tile)
    else:
        add_rows(3, taps, band, tile)


cdef inline void add_window(int first, int end, const real** x, const Py_ssize_t* steps, const real* dy,
                            vec* sums) noexcept nogil:
    """The taps of each row from `first` to `end` meet x, and the others padding."""
    cdef vec value = pinned(load(dy))
    cdef int row, tap
    sums[9] += value
    for row in range(3):
        for tap in range(3):
            sums[3 * row + tap] += value * (load(x[row] + tap * steps[row]) if first <= tap < end else splat(0))


cdef inline void move_on(const real** x, const Py_ssize_t* steps, Py_ssize_t stride) noexcept nogil:
    cdef int row
    for row in range(3):
        x[row] += steps[row] * stride


cdef inline void add_windows(int stride, const VectorBand* band, const real** x, const Py_ssize_t* steps,
                             const real* dy, vec* sums) noexcept nogil:
    """Along one line, with at most a cell of padding at each end. `steps` are 0 in a row of padding."""
    cdef Py_ssize_t dy_step = band.dy_step[WIDTH], count = band.count[WIDTH]
    cdef bint overhangs = band.at[2] + (count - 1) * stride + 3 > band.window.axis[2].size
    cdef const real* end = dy + (count - overhangs) * dy_step
    if band.at[2] < 0:
        add_window(1, 3, x, steps, dy, sums)
        move_on(x, steps, stride)
        dy += dy_step
    while dy != end:
        add_window(0, 3, x, steps, dy, sums)
        move_on(x, steps, stride)
        dy += dy_step
    if overhangs:
        add_window(0, 2, x, steps, dy, sums)


cdef inline void fetch_some(Prefetch* ahead, size_t size) noexcept nogil:
    cdef int top = ahead.count - 1
    if top < 0:
        return
    cdef size_t at = ahead.start[top], end = at + size
    ahead.start[top] = end
    ahead.count -= end >= ahead.end[top]
    while at < end:
        prefetch(<char*>at)
        at += 64


cdef inline void add_square(int stride, const VectorBand* band, const TapTile* tile) noexcept nogil:
    """All of a 3x3 kernel, window by window. On short lines, rolling would mostly be starting and ending."""
    cdef const Axis* axis = &band.window.axis[0]
    cdef vec sums[10]
    cdef const real* x[3]
    cdef Py_ssize_t steps[3]
    cdef Py_ssize_t n, h, height, pixels = 0
    cdef bint is_inside
    cdef int i
    for i in range(10):
        sums[i] = splat(0)
    for n in range(band.count[BATCH]):
        for h in range(band.count[HEIGHT]):
            for i in range(3):
                height = h * axis[1].stride + i * axis[1].dilation
                is_inside = <size_t>(height + band.at[1]) < <size_t>axis[1].size
                x[i] = band.x + (n * band.window.batch_step + height * axis[1].step) if is_inside else PADDING
                steps[i] = axis[2].step if is_inside else 0
            add_windows(stride, band, x, steps, band.dy + n * band.dy_step[BATCH] + h * band.dy_step[HEIGHT], sums)
            fetch_some(band.ahead, 2 * band.count[WIDTH] * band.ahead_step * stride)
            pixels += band.count[WIDTH]
            if pixels + band.count[WIDTH] > band.lane_pixels:
                empty_tile(3, 3, 1, band, tile, sums)
                pixels = 0
    empty_tile(3, 3, 1, band, tile, sums)


cdef void add_taps(const VectorBand* band, real* sums, real* bias) noexcept nogil:
    """Add to [tap, lane], and to `bias` unless it is NULL."""
    cdef const Axis* axis = &band.window.axis[0]
    cdef Py_ssize_t all_rows = axis[0].kernel * axis[1].kernel, phase, left, taps, row, rows, most, d, h, i
    cdef TapTile tile
    tile.bias = bias
    cdef Py_ssize_t last = band.at[2] + (band.count[WIDTH] - 1) * axis[2].stride
    if band.by_windows and -1 <= band.at[2] < last <= axis[2].size - 2:
        tile.sums = sums
        if axis[2].stride == 1:
            add_square(1, band, &tile)
        else:
            add_square(2, band, &tile)
        return
    for phase in range(min(band.tap_gap, axis[2].kernel)):
        tile.tap, left = phase, 0
        while tile.tap + left * band.tap_gap < axis[2].kernel:
            left += 1
        while left:
            taps = left if left <= MOST_TAPS else ceil_div(left, ceil_div(left, MOST_TAPS))
            most = 3 if fits(3, taps) else 2 if fits(2, taps) else 1
            row = d = h = 0
            while row < all_rows:
                rows = min(most, all_rows - row)
                for i in range(rows):
                    tile.depth[i], tile.height[i] = d * axis[0].dilation, h * axis[1].dilation
                    h += 1
                    if h == axis[1].kernel:
                        d, h = d + 1, 0
                tile.sums = sums + (row * axis[2].kernel + tile.tap) * LANES
                add_any(rows, taps, band, &tile)
                row, tile.bias = row + rows, NULL
            tile.tap += taps * band.tap_gap
            left -= taps


cdef inline Py_ssize_t moved_back(const VectorParams* job, Py_ssize_t first) noexcept nogil:
    """How far before channel `first` its vector starts."""
    return max(0, first + LANES - job.groups.channels) if job.in_place else 0


cdef void accumulate(const Pass* p, const Share* share, const Box* outputs, real* sums, Prefetch* next_band,
                     char* scratch) noexcept nogil:
    """A share's outputs count in all groups. Each vector's sums are its biases, then [turn, tap, lane].

    A turn has one input of each group if x is spread, and else one output.
    """
    cdef const VectorParams* job = <const VectorParams*>p.job
    cdef const Groups* groups = &job.groups
    cdef Py_ssize_t end = share.output + share.outputs, turns = groups.in_channels, taps = count_taps(&p.window)
    cdef Py_ssize_t vector, turn, first, offset
    cdef Box region = region_of(&p.window, outputs), box = outputs[0]
    cdef lane_index lanes[16]
    cdef VectorBand band
    cdef int i
    region.start[CHANNEL] = share.output // groups.out_channels * groups.in_channels
    region.count[CHANNEL] = ceil_div(end, groups.out_channels) * groups.in_channels - region.start[CHANNEL]
    box.start[CHANNEL], box.count[CHANNEL] = share.output, share.outputs
    cdef Tensor x = moved(&p.x, region.start), dy = moved(&p.dy, box.start), given = dy, spread
    if not job.in_place:
        x = staged_tensor(<real*>(scratch + job.staged), &p.window)
        primitives.stage(<real*>x.data, &p.x, &p.window, &region, &ZERO)
        dy = channels_last(<real*>(scratch + job.panels), box.count, round_up(share.outputs, LANES))
        primitives.copy(&dy, &given, box.count)
    spread = channels_last(<real*>(scratch + job.spread), region.count, turns * LANES)
    band.window = window_over(&p.window, &spread if job.spreads else &x)
    band.tap_gap, band.output_gap, band.by_windows = job.tap_gap, job.output_gap, job.by_windows
    band.ahead, band.ahead_step, band.lane_pixels = next_band, job.ahead_step, job.lane_pixels
    band.lanes = &lanes[0] if turns > 1 and not job.spreads else NULL
    for i in range(5):
        band.count[i], band.dy_step[i] = box.count[i], elements(&dy, i)
    for i in range(3):
        band.at[i] = region.start[DEPTH + i] if job.in_place else 0
        if not job.in_place:
            band.window.axis[i].size = region.count[DEPTH + i]
    for vector in range(ceil_div(share.outputs, LANES)):
        first = share.output + vector * LANES
        offset = vector * LANES - moved_back(job, first)
        band.x, band.dy = <real*>x.data + offset, <real*>dy.data + offset
        if job.spreads:
            given = x
            given.data += (first // groups.out_channels * groups.in_channels - region.start[CHANNEL]) * REAL_BYTES
            spread_groups(groups, &given, region.count, first, min(end, first + LANES), <real*>spread.data,
                          turns * LANES)
        for turn in range(turns):
            if job.spreads:
                band.x = <real*>spread.data + turn * LANES
            for i in range(LANES):
                lanes[i] = (i & -turns) + turn
            add_taps(&band, sums + (1 + turn * taps) * LANES, NULL if turn else sums)
        sums += (1 + turns * taps) * LANES


cdef void deliver_turned(const Pass* p, const real* sums, Py_ssize_t first, Py_ssize_t channels) noexcept nogil:
    """Sums whose turns are outputs and whose lanes are inputs. dw is dense, so any axes can walk it."""
    cdef Py_ssize_t taps = count_taps(&p.window), size = p.in_channels
    cdef Py_ssize_t[5] count = [1, channels // size, size, size, taps]
    cdef Py_ssize_t[5] source_steps = [0, size, taps * LANES, 1, LANES]
    cdef Py_ssize_t[5] target_steps = [0, size * size * taps, size * taps, taps, 1]
    cdef Tensor source = constant(sums), target = p.dw
    cdef int axis
    target.data += first * p.dw.step[BATCH]
    for axis in range(5):
        source.step[axis] = source_steps[axis] * REAL_BYTES
        target.step[axis] = target_steps[axis] * size_of(target.kind)
    primitives.copy(&target, &source, count)


cdef void deliver(const Pass* p, const Share* share, const real* sums, char* scratch) noexcept nogil:
    cdef const VectorParams* job = <const VectorParams*>p.job
    cdef Py_ssize_t taps = count_taps(&p.window), vector, first, channels
    cdef const real* own
    cdef Tensor source, target
    cdef Box box
    for vector in range(ceil_div(share.outputs, LANES)):
        first, channels = share.output + vector * LANES, min(<Py_ssize_t>LANES, share.outputs - vector * LANES)
        own = sums + vector * (1 + p.in_channels * taps) * LANES + moved_back(job, first)
        box = biases_of(first, channels)
        source, target = sums_tensor(own, &box, 1, 0, 0), moved(&p.dbias, box.start)
        primitives.copy(&target, &source, box.count)
        if p.in_channels > 1 and not job.spreads:
            deliver_turned(p, own + LANES, first, channels)
        else:
            box = weights_of(&p.window, first, channels, 0, p.in_channels)
            source, target = sums_tensor(own + LANES, &box, 1, taps * LANES, LANES), moved(&p.dw, box.start)
            primitives.copy(&target, &source, box.count)


def fill(capsule):
    table = share_kernel_in(capsule)
    table.accumulate, table.deliver = accumulate, deliver


def job_of(VectorParams job):
    return (<char*>&job)[:sizeof(VectorParams)]
