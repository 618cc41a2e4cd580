# variants: float32 float64
"""The weight gradient of depthwise layers and small groups, with lanes along the width."""

from fastconv._kernels.conv_grad.partials cimport (
    Pass, Share, add_columns, biases_of, list_lines, share_kernel_in, sums_tensor, weights_of,
)
from fastconv._kernels.primitives.copy cimport planar
from fastconv._kernels.primitives.prefetch cimport Prefetch
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.tensor cimport BATCH, CHANNEL, WIDTH, Box, Tensor, ceil_div, moved, pixels_in
from fastconv._kernels.runtime.window cimport Window, count_taps, list_taps, region_of
from fastconv._kernels.simd cimport (
    LANES, lane_sum, load, load_part, real, splat, store, store_some, load_some, transpose, vec,
)

cdef Primitives primitives = primitives_of(__name__)
cdef real ZERO = 0

cdef enum:
    MAX_TAPS = 10  # of a tile

cdef struct PlaneParams:
    Py_ssize_t staged, panels, tables  # byte offsets in scratch

cdef struct Lines:
    # Lines of `count` vectors, and then one of `tail` lanes. Steps are in elements.
    Py_ssize_t lines, count, tail
    const real* x
    const real* dy
    const Py_ssize_t* x_lines
    Py_ssize_t dy_line_step


cdef inline void correlate(int taps, const Lines* lines, const Py_ssize_t* offsets, vec* result) noexcept nogil:
    """Set `result` to the lane by lane sums of dy times x at each of a literal number of offsets.

    With few taps, odd and even vectors have sums of their own, so that the chains are not too few.
    """
    cdef int ways = 2 if taps <= 5 else 1, tap, way
    cdef vec sums[2 * MAX_TAPS]
    cdef const real* x[MAX_TAPS]
    cdef const real* dy
    cdef Py_ssize_t line, at, left
    cdef vec value
    for tap in range(taps):
        x[tap] = lines.x + offsets[tap]
    for tap in range(ways * taps):
        sums[tap] = splat(0)
    for line in range(lines.lines):
        at, dy, left = lines.x_lines[line], lines.dy + line * lines.dy_line_step, lines.count
        while left >= ways:
            for way in range(ways):
                value = load(dy)
                for tap in range(taps):
                    sums[way * taps + tap] += value * load(x[tap] + at)
                at += LANES
                dy += LANES
            left -= ways
        if ways > 1 and left:
            value = load(dy)
            for tap in range(taps):
                sums[tap] += value * load(x[tap] + at)
            at += LANES
            dy += LANES
        if lines.tail:
            value = load_part(dy, lines.tail)
            for tap in range(taps):
                sums[(ways - 1) * taps + tap] += value * load_part(x[tap] + at, lines.tail)
    for tap in range(taps):
        result[tap] = sums[tap] + sums[taps + tap] if ways > 1 else sums[tap]


cdef void correlate_any(Py_ssize_t taps, const Lines* lines, const Py_ssize_t* offsets, vec* result) noexcept nogil:
    if taps == 1:
        correlate(1, lines, offsets, result)
    elif taps == 2:
        correlate(2, lines, offsets, result)
    elif taps == 3:
        correlate(3, lines, offsets, result)
    elif taps == 4:
        correlate(4, lines, offsets, result)
    elif taps == 5:
        correlate(5, lines, offsets, result)
    elif taps == 6:
        correlate(6, lines, offsets, result)
    elif taps == 7:
        correlate(7, lines, offsets, result)
    elif taps == 8:
        correlate(8, lines, offsets, result)
    elif taps == 9:
        correlate(9, lines, offsets, result)
    else:
        correlate(10, lines, offsets, result)


cdef void add_lane_sums(vec* values, Py_ssize_t count, real* sums) noexcept nogil:
    """Add the sum of the lanes of each of `count` values to `sums`."""
    cdef vec block[16]
    cdef Py_ssize_t part, left
    cdef int i
    for part in range(ceil_div(count, LANES)):
        left = count - part * LANES
        for i in range(LANES):
            block[i] = values[part * LANES + min(i, left - 1)]
        transpose(block)
        for i in range(1, LANES):
            block[0] += block[i]
        store_some(sums + part * LANES, load_some(sums + part * LANES, left) + block[0], left)


cdef void correlate_all(const Lines* lines, const Py_ssize_t* offsets, Py_ssize_t terms, real* sums) noexcept nogil:
    cdef Py_ssize_t tiles = ceil_div(terms, MAX_TAPS), done = 0, taps
    cdef vec result[MAX_TAPS]
    while done < terms:
        taps = ceil_div(terms - done, tiles)
        correlate_any(taps, lines, offsets + done, result)
        add_lane_sums(result, taps, sums + done)
        done += taps
        tiles -= 1


cdef Py_ssize_t list_terms(const Window* window, Py_ssize_t inputs, Py_ssize_t input_step,
                           Py_ssize_t* offsets) noexcept nogil:
    cdef Py_ssize_t taps = list_taps(window, window.axis[2].kernel, offsets), i
    for i in range(taps, inputs * taps):
        offsets[i] = offsets[i - taps] + input_step
    return inputs * taps


cdef real plane_sum(const real* values, Py_ssize_t count) noexcept nogil:
    cdef real total[16]
    store(total, load_part(values + count - count % LANES, count % LANES))
    add_columns(values, count // LANES, LANES, 1, total)
    return lane_sum(load(total))


cdef void accumulate(const Pass* p, const Share* share, const Box* band, real* sums, Prefetch* next_band,
                     char* scratch) noexcept nogil:
    """A share has whole groups. Each output channel's sums are [input, tap], then its bias."""
    cdef const PlaneParams* job = <const PlaneParams*>p.job
    cdef Box region = region_of(&p.window, band), outputs = band[0]
    cdef real* staged = <real*>(scratch + job.staged)
    region.start[CHANNEL], region.count[CHANNEL] = share.group * p.in_channels, share.groups * p.in_channels
    primitives.stage(staged, &p.x, &p.window, &region, &ZERO)
    outputs.start[CHANNEL], outputs.count[CHANNEL] = share.group * p.out_channels, share.groups * p.out_channels
    cdef Tensor source = moved(&p.dy, outputs.start)
    cdef Tensor target = planar(<real*>(scratch + job.panels), outputs.count, band.count[WIDTH])
    primitives.copy(&target, &source, outputs.count)

    cdef Py_ssize_t* x_lines = <Py_ssize_t*>(scratch + job.tables)
    cdef Py_ssize_t pixels = pixels_in(band), channel
    cdef Lines lines
    lines.lines, lines.x_lines = list_lines(&p.window, band, x_lines), x_lines
    lines.count, lines.tail = band.count[WIDTH] // LANES, band.count[WIDTH] % LANES
    lines.dy_line_step = band.count[WIDTH]
    cdef Py_ssize_t terms = list_terms(&p.window, p.in_channels, p.window.channel_step, x_lines + lines.lines)
    for channel in range(outputs.count[CHANNEL]):
        lines.x = staged + channel // p.out_channels * p.in_channels * p.window.channel_step
        lines.dy = <real*>target.data + channel * pixels
        correlate_all(&lines, x_lines + lines.lines, terms, sums)
        sums[terms] += plane_sum(lines.dy, pixels)
        sums += terms + 1


cdef void deliver(const Pass* p, const Share* share, const real* sums, char* scratch) noexcept nogil:
    cdef Py_ssize_t taps = count_taps(&p.window), terms = p.in_channels * taps
    cdef Box box = weights_of(&p.window, share.group * p.out_channels, share.groups * p.out_channels, 0, p.in_channels)
    cdef Tensor source = sums_tensor(sums, &box, terms + 1, taps, 1), target = moved(&p.dw, box.start)
    primitives.copy(&target, &source, box.count)
    box = biases_of(box.start[BATCH], box.count[BATCH])
    source, target = sums_tensor(sums + terms, &box, terms + 1, 0, 0), moved(&p.dbias, box.start)
    primitives.copy(&target, &source, box.count)


def fill(capsule):
    table = share_kernel_in(capsule)
    table.accumulate, table.deliver = accumulate, deliver


def job_of(PlaneParams job):
    return (<char*>&job)[:sizeof(PlaneParams)]
