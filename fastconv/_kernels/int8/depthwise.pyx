# variants: float32
"""Depthwise and small-group convolution of 8-bit integers, with lanes along channels.

Neighbouring taps of one channel are *folded* into a word, so that one dot product serves them all. They run down
the height if the kernel has any: then the words of one row of outputs roll on to the next, taking in a new term.
"""

from fastconv._kernels.conv.groups cimport Groups, spread_groups
from fastconv._kernels.int8.depthwise_tile cimport OutputRow, RolledPlane
from fastconv._kernels.int8.requantize cimport first_part, next_part, rounding_of
from fastconv._kernels.int8.table cimport Int8, int8_from
from fastconv._kernels.primitives.copy cimport channels_last
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.linking cimport siblings
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport (
    AXES, BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved, round_up,
)
from fastconv._kernels.runtime.window cimport Window, region_of
from fastconv._kernels.simd cimport (
    LANES, ivec, lane_index, load, load_indices, permute, real, splat, store, vec,
)
from fastconv._kernels.simd.dots cimport push_term

cdef int CHANNELS_FIRST[AXES]
CHANNELS_FIRST[:] = [CHANNEL, WIDTH, HEIGHT, DEPTH, BATCH]

cdef struct FoldParams:
    Groups groups
    bint may_roll              # the rolling tile suits the kernel
    int tile, terms            # outputs in a tile, and terms in a word
    Py_ssize_t merge           # neighbouring pixels whose channels share a vector
    Py_ssize_t period, advance  # the row `period` outputs further down starts `advance` taps later
    Py_ssize_t part[AXES]      # the most outputs that are staged at a time
    Py_ssize_t staged, words, spread, sums, tables, indices  # byte offsets in scratch

cdef struct LinkedFoldParams:
    FoldParams job
    Int8 int8


cdef inline const Int8* int8_of(const Call* call) noexcept nogil:
    return &(<const LinkedFoldParams*>call.job).int8


cdef inline void push_terms(int bits, int terms, bint rolls, real* words, const char* source, Py_ssize_t step,
                            Py_ssize_t vectors) noexcept nogil:
    """Shift `terms` terms, `step` apart, into each word. Call with the first three literal."""
    cdef Py_ssize_t i
    cdef vec value
    cdef int term
    for i in range(vectors):
        value = load(words + i * LANES) if rolls else splat(0)
        for term in range(terms):
            value = push_term(value, bits, source + i * LANES + term * step)
        store(words + i * LANES, value)


cdef void fold(int capacity, Py_ssize_t terms, Py_ssize_t advance, real* words, const char* source, Py_ssize_t step,
               Py_ssize_t vectors) noexcept nogil:
    """Words of `terms` terms, the last in the lowest bits; any room above is idle.

    Unless `advance` is 0, the words still hold the terms that lay so many earlier.
    """
    if capacity == 2:
        if advance == 1 or terms == 1:
            push_terms(16, 1, True, words, source + (terms - 1) * step, step, vectors)
        else:
            push_terms(16, 2, False, words, source, step, vectors)
    elif advance == 1 or terms == 1:
        push_terms(8, 1, True, words, source + (terms - 1) * step, step, vectors)
    elif terms == 2:
        push_terms(8, 2, False, words, source, step, vectors)
    elif advance == 2:
        push_terms(8, 2, True, words, source + (terms - 2) * step, step, vectors)
    elif terms == 3:
        push_terms(8, 3, False, words, source, step, vectors)
    else:
        push_terms(8, 4, False, words, source, step, vectors)


cdef void fold_along(int bits, real* words, const char* source, Py_ssize_t step, Py_ssize_t first,
                     Py_ssize_t vectors) noexcept nogil:
    """From vector `first` on, each word is the one `step` before it, with one more term."""
    cdef Py_ssize_t i
    for i in range(first, vectors):
        store(words + i * LANES, push_term(load(words + i * LANES - step), bits, source + i * LANES))


cdef Window stage_part(const Call* call, const Box* outputs, Box* region, char* staged) noexcept nogil:
    """Stage the input of some outputs, padding and all, with nothing between its cells."""
    cdef const Groups* groups = &(<const FoldParams*>call.job).groups
    cdef Py_ssize_t first = outputs.start[CHANNEL], end = first + outputs.count[CHANNEL]
    cdef Window window = call.window[0]
    cdef int i
    region[0] = region_of(&window, outputs)
    region.start[CHANNEL] = first // groups.out_channels * groups.in_channels
    region.count[CHANNEL] = ceil_div(end, groups.out_channels) * groups.in_channels - region.start[CHANNEL]
    window.channel_step, window.batch_step = 1, region.count[CHANNEL]
    for i in range(2, -1, -1):
        window.axis[i].step = window.batch_step
        window.batch_step *= region.count[DEPTH + i]
    int8_of(call).stage_terms(call, staged, 1, window.batch_step * region.count[BATCH], &window, region)
    return window


cdef struct WordRows:
    # The words that one row of outputs reads: `across` rows of them for each tap along the depth.
    Py_ssize_t across, cells, vectors
    Py_ssize_t pitch  # words to a cell, as the tile reads them
    bint is_upright   # terms run down the height


cdef Py_ssize_t list_taps(const FoldParams* job, const Window* window, const WordRows* rows, Py_ssize_t row_step,
                          Py_ssize_t* taps) noexcept nogil:
    """In the order of the packed weights: row of words, word along the width, input of the group."""
    cdef Py_ssize_t row, j, tap, count = 0, kernel = window.axis[2].kernel
    for row in range(window.axis[0].kernel * rows.across):
        tap = 0
        while tap < kernel:
            for j in range(job.groups.in_channels):
                taps[count] = row * row_step + tap * window.axis[2].dilation * rows.pitch + j * LANES
                count += 1
            tap += 1 if rows.is_upright else job.terms
    return count


cdef void fold_rows(const FoldParams* job, const Window* window, const WordRows* rows, const char* source,
                    Py_ssize_t advance, real* words) noexcept nogil:
    cdef int along = 1 if rows.is_upright else 2
    cdef Py_ssize_t _, j, step = window.axis[along].dilation * window.axis[along].step
    cdef Py_ssize_t terms, direct = rows.vectors
    if not rows.is_upright and (step % LANES == 0 or step > 16 * LANES):  # else a load would wait for two stores
        direct = min(direct, ceil_div(step, LANES))
    for _ in range(window.axis[0].kernel):
        for j in range(rows.across):
            terms = min(<Py_ssize_t>job.terms, window.axis[along].kernel - j * job.terms)
            fold(job.terms, terms, advance, words, source + j * job.terms * step, step, direct)
            if direct < rows.vectors:
                fold_along(32 // job.terms, words, source + (terms - 1) * step, step, direct, rows.vectors)
            words += rows.vectors * LANES
        source += window.axis[0].dilation * window.axis[0].step


cdef bint list_sources(const Groups* groups, const Box* outputs, lane_index* table) noexcept nogil:
    """For each vector of outputs: where its inputs start, then which of them each lane takes, input by input.

    False if a vector's inputs do not fit one vector.
    """
    cdef Py_ssize_t first = outputs.start[CHANNEL], lanes = min(outputs.count[CHANNEL], <Py_ssize_t>LANES)
    cdef Py_ssize_t vector, channel, group, place, index, j
    cdef int i
    for vector in range(ceil_div(outputs.count[CHANNEL], LANES)):
        channel = first + min(vector * LANES, outputs.count[CHANNEL] - lanes)
        group, place, index = channel // groups.out_channels, channel % groups.out_channels, 0
        table[0] = (group - first // groups.out_channels) * groups.in_channels
        for i in range(LANES):
            for j in range(groups.in_channels):
                table[(1 + j) * LANES + i] = index + j
            place += i < lanes - 1
            if place == groups.out_channels:
                index, place = index + groups.in_channels, 0
        if index + groups.in_channels > LANES:
            return False
        table += (1 + groups.in_channels) * LANES
    return True


cdef void permute_rows(Py_ssize_t inputs, const WordRows* given, Py_ssize_t count, Py_ssize_t channels,
                       const lane_index* table, const real* words, real* spread) noexcept nogil:
    """`spread_rows`, with the table of `list_sources`."""
    cdef WordRows rows = given[0]
    cdef Py_ssize_t vector, j, row, cell
    cdef const real* source
    cdef real* target
    cdef ivec indices
    for vector in range(rows.pitch // (inputs * LANES)):
        for j in range(inputs):
            indices, target = load_indices(table + (1 + j) * LANES), spread + (vector * inputs + j) * LANES
            for row in range(count):
                source = words + row * rows.vectors * LANES + table[0]
                for cell in range(rows.cells):
                    store(target, permute(load(source + cell * channels), indices))
                    target += rows.pitch
        table += (1 + inputs) * LANES


cdef void spread_rows(const FoldParams* job, const Box* outputs, const WordRows* rows, Py_ssize_t count,
                      Py_ssize_t channels, real* words, real* spread) noexcept nogil:
    cdef Py_ssize_t sizes[AXES]
    sizes[BATCH] = sizes[DEPTH] = 1
    sizes[HEIGHT], sizes[WIDTH] = count, rows.cells
    cdef Tensor folded = channels_last(words, sizes, channels)
    folded.step[HEIGHT] = rows.vectors * LANES * sizeof(real)
    spread_groups(&job.groups, &folded, sizes, outputs.start[CHANNEL],
                  outputs.start[CHANNEL] + outputs.count[CHANNEL], spread, rows.pitch)


cdef bint roll_planes(const Call* call, const Box* outputs, const Window* window, const char* staged) noexcept nogil:
    """Compute staged outputs with the tile that stores y's bytes itself. False if it cannot.

    Outputs that lie a dilation apart make a plane with none.
    """
    cdef const FoldParams* job = <const FoldParams*>call.job
    cdef Tensor y = moved(&call.y, outputs.start)
    cdef Py_ssize_t n, d, h, w, first = outputs.start[CHANNEL]
    cdef Py_ssize_t down = window.axis[1].dilation, along = window.axis[2].dilation
    cdef RolledPlane plane
    cdef bint is_flat = window.axis[1].kernel == 1
    cdef bint is_small = outputs.count[CHANNEL] < 4 * LANES if is_flat else outputs.count[WIDTH] < 4 * along
    if job.terms == 2:
        is_small = outputs.count[CHANNEL] < 2 * LANES
    plane.rounding = rounding_of(call, first)
    if not job.may_roll or plane.rounding.multipliers == NULL or is_small:
        return False
    plane.channels = outputs.count[CHANNEL]
    plane.kernel_height, plane.kernel_width = window.axis[1].kernel, window.axis[2].kernel
    plane.stride = window.axis[2].stride
    plane.x_row_step, plane.x_step = down * window.axis[1].step, along * window.axis[2].step
    plane.y_row_step, plane.y_step = down * y.step[HEIGHT], along * y.step[WIDTH]
    plane.w = <const real*>call.weights + (1 if is_flat else 3 * 4 // job.terms) * first
    plane.start = <const real*>call.bias + first
    for n in range(outputs.count[BATCH]):
        for d in range(outputs.count[DEPTH]):
            for h in range(min(down, outputs.count[HEIGHT])):
                for w in range(min(along, outputs.count[WIDTH])):
                    plane.height = ceil_div(outputs.count[HEIGHT] - h, down)
                    plane.width = ceil_div(outputs.count[WIDTH] - w, along)
                    plane.x = (staged + n * window.batch_step + d * window.axis[0].stride * window.axis[0].step
                               + h * window.axis[1].step + w * window.axis[2].step)
                    plane.y = y.data + n * y.step[BATCH] + d * y.step[DEPTH] + h * y.step[HEIGHT] + w * y.step[WIDTH]
                    int8_of(call).roll(&plane)
    return True


cdef void convolve_part(const Call* call, const Box* part, char* scratch) noexcept nogil:
    cdef const FoldParams* job = <const FoldParams*>call.job
    cdef Box region, row, outputs = part[0]
    outputs.start[CHANNEL] *= LANES
    outputs.count[CHANNEL] *= LANES
    if job.groups.channels - outputs.start[CHANNEL] - outputs.count[CHANNEL] < LANES:
        outputs.count[CHANNEL] = job.groups.channels - outputs.start[CHANNEL]
    cdef Window window = stage_part(call, &outputs, &region, scratch + job.staged)
    if roll_planes(call, &outputs, &window, scratch + job.staged):
        return
    cdef Py_ssize_t channels = outputs.count[CHANNEL], n, d, h, first
    cdef bint spreads = job.groups.in_channels * job.groups.out_channels > 1
    cdef lane_index* sources = <lane_index*>(scratch + job.indices)
    cdef bint permutes = spreads and list_sources(&job.groups, &outputs, sources)
    cdef real* words = <real*>(scratch + job.words)
    cdef real* spread = <real*>(scratch + job.spread)
    cdef Py_ssize_t* taps = <Py_ssize_t*>(scratch + job.tables)
    cdef const char* plane
    cdef OutputRow line
    cdef WordRows rows
    line.vectors, line.x_vector_step = ceil_div(channels, LANES), job.groups.in_channels * LANES
    rows.is_upright, rows.cells = window.axis[1].kernel > 1, region.count[WIDTH]
    rows.across = ceil_div(window.axis[1].kernel, job.terms)
    rows.vectors = ceil_div(rows.cells * region.count[CHANNEL], LANES)
    rows.pitch = line.vectors * line.x_vector_step if spreads else channels
    line.tap_count = list_taps(job, &window, &rows, rows.cells * rows.pitch if spreads else rows.vectors * LANES, taps)
    line.outputs, line.tile, line.taps = ceil_div(outputs.count[WIDTH], job.merge), job.tile, taps
    line.x_step, line.sums_step = rows.pitch * window.axis[2].stride * job.merge, channels * job.merge
    line.sums_back = round_up(channels, LANES) - channels if channels > LANES else 0
    line.x, line.x_back = (spread if spreads else words), (0 if spreads else line.sums_back)
    line.w = <const real*>call.weights + outputs.start[CHANNEL] * line.tap_count
    line.start, line.sums = <const real*>call.bias + outputs.start[CHANNEL], <real*>(scratch + job.sums)

    row = outputs
    row.count[BATCH] = row.count[DEPTH] = row.count[HEIGHT] = 1
    for n in range(outputs.count[BATCH]):
        for d in range(outputs.count[DEPTH]):
            row.start[BATCH], row.start[DEPTH] = outputs.start[BATCH] + n, outputs.start[DEPTH] + d
            plane = scratch + job.staged + n * window.batch_step + d * window.axis[0].stride * window.axis[0].step
            for first in range(min(job.period, outputs.count[HEIGHT])):
                h = first
                while h < outputs.count[HEIGHT]:
                    fold_rows(job, &window, &rows, plane + h * window.axis[1].stride * window.axis[1].step,
                              job.advance if h > first else 0, words)
                    if permutes:
                        permute_rows(job.groups.in_channels, &rows, window.axis[0].kernel * rows.across,
                                     region.count[CHANNEL], sources, words, spread)
                    elif spreads:
                        spread_rows(job, &outputs, &rows, window.axis[0].kernel * rows.across,
                                    region.count[CHANNEL], words, spread)
                    int8_of(call).line(&line)
                    row.start[HEIGHT] = outputs.start[HEIGHT] + h
                    int8_of(call).deliver(call, &row, line.sums, channels * row.count[WIDTH])
                    h += job.period


cdef void block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    """Weights are [vector, word, lane]. The box counts whole vectors; the last takes the rest."""
    cdef const FoldParams* job = <const FoldParams*>call.job
    cdef Box part
    first_part(box, job.part, &part)
    convolve_part(call, &part, scratch)
    while next_part(box, job.part, CHANNELS_FIRST, &part):
        convolve_part(call, &part, scratch)


def channel_lanes(FoldParams job, tiles):
    """`tiles` is a dot product's variant of depthwise_loops.pyx."""
    cdef LinkedFoldParams linked = LinkedFoldParams(
        job, int8_from((tiles, *siblings(__name__, ("int8/requantize_loops",))))
    )
    return box_kernel(block, &linked, sizeof(LinkedFoldParams))
