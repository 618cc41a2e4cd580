# variants: float32 float64
"""Checks Winograd's weight gradient. The contract is in audit.pxd."""

from libc.math cimport INFINITY, sqrt
from libc.string cimport memset

from fastconv._kernels.conv_grad.partials cimport Pass
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.platform cimport fetch_add
from fastconv._kernels.runtime.tensor cimport AXES, WIDTH, Box, ceil_div
from fastconv._kernels.runtime.window cimport Window, count_taps
from fastconv._kernels.simd cimport (
    BLOCK_LANES, LANES, REAL_BYTES, absolute, at_least, at_most, equal, even_blocks, ivec, lane, lane_sum,
    less, load, load_some, nearest, odd_blocks, real, select, splat, store, vec, zip_high, zip_low,
)
from fastconv._kernels.winograd.audit cimport (
    Audit, Block, Redo, copy_dy, count_boxes, count_pixels, find_box, stage_input,
)
from fastconv._kernels.winograd.sampling cimport SAMPLE
from fastconv._kernels.winograd.table cimport WinogradTable, winograd_in, winograd_of
from fastconv._kernels.winograd.tile_grid cimport count_points

cdef Primitives primitives = primitives_of(__name__)
cdef WinogradTable winograd = winograd_of(__name__, ("winograd/redo_loops",))
cdef Py_ssize_t redone = 0
cdef real LANE_BITS[16]
LANE_BITS[:] = [1 << i for i in range(16)]

cdef extern from * nogil:
    int lowest_bit "__builtin_ctz"(unsigned bits)
    int count_bits "__builtin_popcount"(unsigned bits)

cdef real OUTPUT_COST = 1.5  # of a sum over the nonzero pixels of an output, over one of an input

cdef enum:
    TURNING_COST = 60      # in nonzero pixels: to gather an output's taps from a block, and to put them back
    SPARSE_SAMPLING = 128  # Where x has many zeros, the second pass is quicker than more samples than one in so many.

cdef struct Doubts:
    Py_ssize_t taps, vectors
    Py_ssize_t* inputs  # for each vector of outputs, a bit for each input whose kernels are in doubt
    real* missing       # [input, tap, output]: what is yet to be found of the bounds
    real* fractions     # [output]: the farthest that dy was from a whole number
    real x_fractions[16]
    Py_ssize_t pixels   # that were sampled
    real* dy_counts     # [output]: at how many of those dy was not zero
    real x_counts[16]   # likewise, as a mean over the taps
    Py_ssize_t whole_inputs  # a bit for each that has been whole numbers so far
    Py_ssize_t zero_inputs   # and for each whose latest sample is all zeros
    real least[SAMPLE * 16]  # [pixel, input]: the sample's least |x| under any tap, which may settle all at once
    real own_share      # how much of a tap's own size counts


cdef inline bint is_strided(const Pass* p) noexcept nogil:
    return p.window.axis[0].stride * p.window.axis[1].stride * p.window.axis[2].stride > 1


cdef Window sample_window(const Window* window) noexcept nogil:
    """It stages a sample's input as [tap, pixel, channel]."""
    cdef Window own = window[0]
    cdef Py_ssize_t step = SAMPLE * LANES
    cdef int i
    for i in range(2, -1, -1):
        own.axis[i].segments, own.axis[i].spacing = own.axis[i].kernel, own.axis[i].stride
        own.axis[i].step, own.axis[i].segment_step = LANES if i == 2 else SAMPLE * LANES, step
        step *= own.axis[i].kernel
    own.batch_step = step
    return own


cdef inline real folded(vec v) noexcept nogil:
    """The sum of the lanes, in few steps."""
    cdef int _
    for _ in range(BLOCK_LANES // 2):
        v = zip_low(v, v) + zip_high(v, v)
    for _ in range(LANES // BLOCK_LANES // 2):
        v = even_blocks(v, v) + odd_blocks(v, v)
    return lane(v, 0)


cdef inline Py_ssize_t bits_of(ivec mask) noexcept nogil:
    return <Py_ssize_t>folded(select(mask, load(LANE_BITS), splat(0)))


cdef inline vec take_size(const real* value, vec* fraction) noexcept nogil:
    cdef vec size = absolute(load(value))
    fraction[0] = at_least(fraction[0], absolute(size - nearest(size)))
    return size


cdef inline vec ones_of(vec size) noexcept nogil:
    return select(less(splat(0), size), splat(1), splat(0))


cdef inline vec less_products(vec value, const real* x, const vec* dy) noexcept nogil:
    cdef int i
    for i in range(SAMPLE):
        value -= splat(x[i * LANES]) * dy[i]
    return value


cdef inline vec weigh_kernel(bint is_first, const Block* block, const Doubts* doubts, const real* x, const vec* dy,
                             Py_ssize_t at, vec bound) noexcept nogil:
    """Take a sample's products off what the taps miss. Returns the most that any of them still does."""
    cdef Py_ssize_t _, pitch = block.pitch
    cdef const real* sums = block.taps
    cdef real* missing = doubts.missing
    cdef vec own_share = splat(doubts.own_share), most = splat(0), value
    for _ in range(doubts.taps):
        value = less_products(bound - own_share * absolute(load(sums + at)) if is_first else load(missing + at), x, dy)
        store(missing + at, value)
        most, x, at = at_least(most, value), x + SAMPLE * LANES, at + pitch
    return most


cdef inline vec mark_input(vec marks, vec missing, Py_ssize_t channel) noexcept nogil:
    """Set an input's bit in the lanes that miss something."""
    return marks + select(less(splat(0), missing), splat(LANE_BITS[channel]), splat(0))


cdef inline Py_ssize_t marked_inputs(vec marks) noexcept nogil:
    cdef int i, bits = 0
    for i in range(LANES):
        bits |= <int>lane(marks, i)
    return bits


cdef inline void weigh_vector(bint is_first, const Audit* audit, const Block* block, Doubts* doubts,
                              Py_ssize_t vector) noexcept nogil:
    """Whole x and dy stay in doubt, since their sums must be exact."""
    cdef vec dy[SAMPLE]
    cdef vec fraction = splat(0) if is_first else load(doubts.fractions + vector * LANES), bound, most
    cdef vec counts = splat(0) if is_first else load(doubts.dy_counts + vector * LANES), marks = splat(0)
    cdef const real* bounds = block.bounds + vector * LANES
    cdef Py_ssize_t channel, inputs = doubts.inputs[vector]
    cdef int i
    for i in range(SAMPLE):
        dy[i] = take_size(audit.dy + i * block.pitch + vector * LANES, &fraction)
        counts += ones_of(dy[i])
    store(doubts.dy_counts + vector * LANES, counts)
    store(doubts.fractions + vector * LANES, fraction)
    if is_first:
        for channel in range(block.inputs):
            most = less_products(load(bounds + channel * block.pitch), doubts.least + channel, dy)
            marks = mark_input(marks, most, channel)
        inputs &= marked_inputs(marks) | doubts.whole_inputs
    doubts.inputs[vector] = 0 if is_first else inputs & doubts.zero_inputs
    inputs, marks = inputs ^ doubts.inputs[vector], splat(0)
    while inputs:
        channel, inputs = lowest_bit(inputs), inputs & inputs - 1
        bound = load(bounds + channel * block.pitch)
        most = weigh_kernel(is_first, block, doubts, audit.staged + channel, dy,
                            channel * doubts.taps * block.pitch + vector * LANES, bound)
        if doubts.whole_inputs >> channel & 1:
            most = at_least(most, select(equal(fraction, splat(0)), bound, splat(0)))
        marks = mark_input(marks, most, channel)
    doubts.inputs[vector] |= marked_inputs(marks)


cdef bint weigh_sample(const Pass* p, const Audit* audit, const Block* block, Doubts* doubts, const Box* pixels,
                       bint is_first) noexcept nogil:
    """Returns whether doubts remain."""
    cdef Window window = sample_window(&p.window)
    cdef Py_ssize_t i, tap, left = 0
    cdef vec fractions = splat(0) if is_first else load(doubts.x_fractions), least, size
    cdef vec counts = splat(0), largest = splat(0)
    cdef real* x
    if pixels.count[WIDTH] < SAMPLE or block.outputs < block.pitch:
        memset(audit.staged, 0, doubts.taps * SAMPLE * LANES * REAL_BYTES)
        memset(audit.dy, 0, SAMPLE * block.pitch * REAL_BYTES)
    stage_input(primitives.stage, p, &window, block, pixels, audit.staged)
    copy_dy(primitives.copy, p, block, pixels[0], 0, block.pitch, audit.dy)
    for i in range(SAMPLE):
        least = splat(INFINITY)
        for tap in range(doubts.taps):
            x = audit.staged + (tap * SAMPLE + i) * LANES
            size = take_size(x, &fractions)
            store(x, size)
            least, largest, counts = at_most(least, size), at_least(largest, size), counts + ones_of(size)
        store(doubts.least + i * LANES, least)
    store(doubts.x_fractions, fractions)
    doubts.whole_inputs = bits_of(equal(fractions, splat(0)))
    doubts.zero_inputs = bits_of(equal(largest, splat(0)))
    store(doubts.x_counts, counts * splat(1.0 / doubts.taps) + (splat(0) if is_first else load(doubts.x_counts)))
    doubts.pixels += pixels.count[WIDTH]
    for i in range(doubts.vectors):
        if is_first:
            weigh_vector(True, audit, block, doubts, i)
        elif doubts.inputs[i]:
            weigh_vector(False, audit, block, doubts, i)
        left |= doubts.inputs[i]
    return left != 0


cdef Py_ssize_t scattering_step(Py_ssize_t count) noexcept nogil:
    """A step that visits each of `count` things once, and spreads its first visits evenly."""
    cdef Py_ssize_t step = <Py_ssize_t>(0.382 * count), a = 0, b
    while a != 1:
        step += 1
        a, b = count, step
        while b:
            a, b = b, a % b
    return step


cdef bint dispel_doubts(const Pass* p, const Audit* audit, const Block* block, Doubts* doubts) noexcept nogil:
    """Errors grow as the root of the pixels, and so do the samples that ordinary data needs. False if doubts remain."""
    cdef Py_ssize_t size[AXES]
    cdef Py_ssize_t axis, i, index = 0
    for axis in range(AXES):
        size[axis] = SAMPLE if axis == WIDTH else 1
        index = index * ceil_div(audit.pixels[axis], size[axis]) + (audit.pixels[axis] - 1) // 2 // size[axis]
    cdef Py_ssize_t count = count_boxes(audit, size), step = scattering_step(count)
    cdef Box pixels
    for i in range(min(count, 3 + <Py_ssize_t>(sqrt(count) / 3))):
        pixels = find_box(audit, size, index)
        if not weigh_sample(p, audit, block, doubts, &pixels, i == 0):
            return True
        if (not is_strided(p) and i >= count // SPARSE_SAMPLING
                and 4 * lane_sum(load_some(doubts.x_counts, block.inputs)) < 3 * block.inputs * doubts.pixels):
            break
        index = (index + step) % count
    return False


cdef inline ivec reopen(const Block* block, const Doubts* doubts, Py_ssize_t vector, Py_ssize_t channel,
                        vec* wholes) noexcept nogil:
    """The kernels in doubt of one input and one vector of outputs. Counts those that must be whole numbers.

    A tap in doubt forgets its samples, since the second pass meets their pixels again.
    """
    cdef Py_ssize_t first = channel * doubts.taps * block.pitch + vector * LANES, tap, at
    cdef vec bound = load(block.bounds + channel * block.pitch + vector * LANES), fraction = splat(0), least = splat(0)
    cdef vec own_share = splat(doubts.own_share), most = splat(0), value
    cdef ivec is_whole
    if doubts.whole_inputs >> channel & 1:
        for tap in range(doubts.taps):
            take_size(block.taps + first + tap * block.pitch, &fraction)
        is_whole = less(fraction, splat(0.01) * bound) & equal(load(doubts.fractions + vector * LANES), splat(0))
        least = select(is_whole, splat(INFINITY), splat(0))
        wholes[0] += ones_of(least)
    for tap in range(doubts.taps):
        at = first + tap * block.pitch
        value = bound - own_share * absolute(load(block.taps + at))
        value = select(less(splat(0), load(doubts.missing + at)), value, splat(0)) + least
        store(doubts.missing + at, value)
        most = at_least(most, value)
    return less(splat(0), most)


cdef bint plan_tile(const Pass* p, const Block* block, const Doubts* doubts, Py_ssize_t vector,
                    Redo* redo) noexcept nogil:
    """Cover the doubts by channels with few nonzero pixels. Strides and dense whole numbers take the GEMM tile.

    False if nearly all are such numbers, which a direct solver had better sum.
    """
    cdef vec wholes = splat(0), savings = splat(0)
    cdef Py_ssize_t lanes[16]
    cdef Py_ssize_t channel, count, kernels = 0
    cdef real nonzeros = 0
    cdef ivec mask
    for channel in range(block.inputs):
        lanes[channel] = 0
        if doubts.inputs[vector] >> channel & 1:
            mask = reopen(block, doubts, vector, channel, &wholes)
            lanes[channel] = bits_of(mask)
        if lanes[channel]:
            kernels, count = kernels | 1 << channel, count_bits(lanes[channel])
            nonzeros += doubts.x_counts[channel]
            savings += select(mask, splat(doubts.x_counts[channel]) + splat(1), splat(0)) / splat(count)
    cdef Py_ssize_t rows = count_bits(kernels)
    if is_strided(p) or 2 * folded(wholes) > rows * LANES and 2 * nonzeros > rows * doubts.pixels:
        redo.kernels = kernels
        return 4 * folded(wholes) < 3 * LANES * LANES
    cdef real fixed = 1 + <real>(TURNING_COST * doubts.pixels) / count_pixels(p)
    redo.outputs = bits_of(less(splat(OUTPUT_COST) * (load(doubts.dy_counts + vector * LANES) + splat(fixed)), savings))
    for channel in range(block.inputs):
        redo.inputs |= <Py_ssize_t>(lanes[channel] & ~redo.outputs != 0) << channel
    redo.doubted = kernels
    return True


cdef bint check_block(const Pass* p, const Audit* audit, const Block* block) noexcept nogil:
    cdef Doubts doubts
    cdef Py_ssize_t i, outputs, inputs, count = 0
    cdef real* last = block.bounds + block.pitch - LANES
    doubts.taps, doubts.vectors, doubts.inputs = count_taps(&p.window), block.pitch // LANES, audit.tables
    doubts.missing, doubts.fractions = audit.missing, audit.work
    doubts.dy_counts, doubts.pixels = audit.work + block.pitch, 0
    # A sum that one product dominates absorbs the others with a rounding each, which few points do not cover.
    doubts.own_share = 1.0 / 2 if count_points(audit.lines) > 16 else 1.0 / 16
    for i in range(doubts.vectors):
        doubts.inputs[i] = (1 << block.inputs) - 1
    for i in range(block.inputs):  # the lanes past the last output hold anything
        store(last + i * block.pitch, load_some(last + i * block.pitch, block.outputs + LANES - block.pitch))
    if dispel_doubts(p, audit, block, &doubts):
        return True
    cdef Redo* redo = <Redo*>(audit.tables + doubts.vectors)
    cdef bint stands = True
    memset(redo, 0, doubts.vectors * sizeof(Redo))
    for i in range(doubts.vectors):
        if doubts.inputs[i]:
            stands &= plan_tile(p, block, &doubts, i, redo + i)
    stands = stands and winograd.redo_block(p, audit, block, redo)
    for i in range(doubts.vectors):
        inputs = count_bits(redo[i].kernels | redo[i].inputs)
        outputs = min(<Py_ssize_t>LANES, block.outputs - i * LANES)
        count += inputs * outputs + (block.inputs - inputs) * count_bits(redo[i].outputs)
    fetch_add(&redone, count * doubts.taps)
    return stands


def summed_directly():
    """How many elements of dw were summed directly since this module was loaded."""
    return redone


def fill(capsule):
    winograd_in(capsule).check_block = check_block
