# variants: float32 float64
"""Checks Winograd's weight gradient. The contract is in audit.pxd."""

from libc.math cimport INFINITY, sqrt
from libc.string cimport memset

from fastconv._kernels.conv_grad.partials cimport Pass, list_lines
from fastconv._kernels.primitives.copy cimport channels_last, planar, window_over
from fastconv._kernels.primitives.gemm cimport Product, clear_product, multiply_in_passes
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.platform cimport fetch_add
from fastconv._kernels.runtime.tensor cimport AXES, CHANNEL, WIDTH, Box, Tensor, ceil_div, moved, pixels_in
from fastconv._kernels.runtime.window cimport Axis, Window, count_taps, list_taps, output_step, region_of
from fastconv._kernels.simd cimport (
    BLOCK_LANES, LANES, REAL_BYTES, absolute, any_lane, at_least, at_most, equal, even_blocks, ivec, lane, less,
    load, load_some, nearest, odd_blocks, real, select, splat, store, vec, zip_high, zip_low,
)
from fastconv._kernels.winograd.audit cimport Audit, Block
from fastconv._kernels.winograd.sampling cimport SAMPLE
from fastconv._kernels.winograd.table cimport winograd_in
from fastconv._kernels.winograd.tile_grid cimport count_points

cdef Primitives primitives = primitives_of(__name__)
cdef real ZERO = 0
cdef Py_ssize_t redone = 0
cdef real LANE_BITS[16]
LANE_BITS[:] = [1 << i for i in range(16)]

cdef extern from * nogil:
    int lowest_bit "__builtin_ctz"(unsigned bits)
    int count_bits "__builtin_popcount"(unsigned bits)

cdef enum:
    SINGLE_COST = 4  # of a tap that is summed by itself, over one on the GEMM tile

cdef struct Doubts:
    Py_ssize_t taps, vectors
    Py_ssize_t* inputs  # for each vector of outputs, a bit for each input whose kernels are in doubt
    Py_ssize_t* singles  # [vector, input, tap]: a bit for each output that is summed by itself
    real* missing       # [input, tap, output]: what is yet to be found of the bounds
    real* fractions     # [output]: the farthest that dy was from a whole number
    real x_fractions[16]
    real least[SAMPLE * 16]  # [pixel, input]: the sample's least |x| under any tap, which may settle all at once
    real own_share      # how much of a tap's own size counts


cdef inline Py_ssize_t count_boxes(const Audit* audit, const Py_ssize_t* size) noexcept nogil:
    cdef Py_ssize_t count = 1
    cdef int axis
    for axis in range(AXES):
        count *= ceil_div(audit.pixels[axis], size[axis])
    return count


cdef Box find_box(const Audit* audit, const Py_ssize_t* size, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t parts
    cdef Box box
    cdef int axis
    for axis in range(AXES - 1, -1, -1):
        parts = ceil_div(audit.pixels[axis], size[axis])
        box.start[axis] = index % parts * size[axis]
        box.count[axis] = min(size[axis], audit.pixels[axis] - box.start[axis])
        index //= parts
    return box


cdef void stage_input(const Pass* p, const Window* window, const Block* block, const Box* pixels,
                      real* staged) noexcept nogil:
    cdef Box region = region_of(window, pixels)
    region.start[CHANNEL], region.count[CHANNEL] = block.input, block.inputs
    primitives.stage(staged, &p.x, window, &region, &ZERO)


cdef void copy_dy(const Pass* p, const Block* block, Box pixels, Py_ssize_t first, Py_ssize_t pitch,
                  real* staged) noexcept nogil:
    """Up to `pitch` outputs of the block, from its `first`."""
    pixels.start[CHANNEL], pixels.count[CHANNEL] = block.output + first, min(pitch, block.outputs - first)
    cdef Tensor source = moved(&p.dy, pixels.start), target = channels_last(staged, pixels.count, pitch)
    primitives.copy(&target, &source, pixels.count)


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


cdef inline vec take_size(const real* value, vec* fraction) noexcept nogil:
    cdef vec size = absolute(load(value))
    fraction[0] = at_least(fraction[0], absolute(size - nearest(size)))
    return size


cdef inline bint is_missing(vec value) noexcept nogil:
    return any_lane(less(splat(0), value))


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


cdef inline void weigh_vector(bint is_first, const Audit* audit, const Block* block, Doubts* doubts,
                              Py_ssize_t vector) noexcept nogil:
    """Whole x and dy stay in doubt, since their sums must be exact."""
    cdef vec dy[SAMPLE]
    cdef vec fraction = splat(0) if is_first else load(doubts.fractions + vector * LANES), bound, most
    cdef Py_ssize_t channel, inputs = doubts.inputs[vector]
    cdef bint may_be_whole
    cdef int i
    for i in range(SAMPLE):
        dy[i] = take_size(audit.dy + i * block.pitch + vector * LANES, &fraction)
    store(doubts.fractions + vector * LANES, fraction)
    for channel in range(block.inputs):
        if not inputs >> channel & 1:
            continue
        bound = load(block.bounds + channel * block.pitch + vector * LANES)
        may_be_whole = doubts.x_fractions[channel] == 0
        if is_first and not may_be_whole and not is_missing(less_products(bound, doubts.least + channel, dy)):
            inputs ^= 1 << channel
            continue
        most = weigh_kernel(is_first, block, doubts, audit.staged + channel, dy,
                            channel * doubts.taps * block.pitch + vector * LANES, bound)
        if may_be_whole:
            most = at_least(most, select(equal(fraction, splat(0)), bound, splat(0)))
        inputs ^= <Py_ssize_t>(not is_missing(most)) << channel
    doubts.inputs[vector] = inputs


cdef bint weigh_sample(const Pass* p, const Audit* audit, const Block* block, Doubts* doubts, const Box* pixels,
                       bint is_first) noexcept nogil:
    """Returns whether doubts remain."""
    cdef Window window = sample_window(&p.window)
    cdef Py_ssize_t i, tap, left = 0
    cdef vec fractions = splat(0) if is_first else load(doubts.x_fractions), least, size
    cdef real* x
    if pixels.count[WIDTH] < SAMPLE:
        memset(audit.staged, 0, doubts.taps * SAMPLE * LANES * REAL_BYTES)
        memset(audit.dy, 0, SAMPLE * block.pitch * REAL_BYTES)
    stage_input(p, &window, block, pixels, audit.staged)
    copy_dy(p, block, pixels[0], 0, block.pitch, audit.dy)
    for i in range(SAMPLE):
        least = splat(INFINITY)
        for tap in range(doubts.taps):
            x = audit.staged + (tap * SAMPLE + i) * LANES
            size = take_size(x, &fractions)
            store(x, size)
            least = at_most(least, size)
        store(doubts.least + i * LANES, least)
    store(doubts.x_fractions, fractions)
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
        index = (index + step) % count
    return False


cdef Py_ssize_t list_doubts(const Pass* p, const Block* block, Py_ssize_t inputs, const Py_ssize_t* taps,
                            Py_ssize_t* a_rows, Py_ssize_t* c_rows) noexcept nogil:
    cdef Py_ssize_t count = count_taps(&p.window), rows = 0, tap, channel
    for tap in range(count):
        for channel in range(block.inputs):
            if inputs >> channel & 1:
                a_rows[rows], c_rows[rows] = taps[tap] + channel, (channel * count + tap) * block.pitch
                rows += 1
    return rows


cdef void sum_kernels(const Pass* p, const Audit* audit, const Block* block, const Doubts* doubts, const Box* band,
                      bint is_first) noexcept nogil:
    """Add a band to the kernels in doubt. Neighbouring vectors with the same doubts share a panel."""
    cdef Py_ssize_t* taps = doubts.singles + doubts.vectors * LANES * doubts.taps
    cdef Py_ssize_t* a_rows = taps + list_taps(&p.window, p.window.axis[2].kernel, taps)
    cdef Py_ssize_t* c_rows = a_rows + LANES * doubts.taps
    cdef Py_ssize_t* x_lines = c_rows + LANES * doubts.taps
    cdef Py_ssize_t lines = list_lines(&p.window, band, x_lines), first = 0, end, i
    cdef Py_ssize_t* dy_lines = x_lines + lines
    cdef Product product
    clear_product(&product)
    product.taps, product.depth, product.accumulate = lines, band.count[WIDTH], True
    product.a, product.a_taps, product.a_step = audit.staged, x_lines, output_step(&p.window.axis[2])
    product.a_rows, product.b, product.b_taps, product.c_rows = a_rows, audit.dy, dy_lines, c_rows
    stage_input(p, &p.window, block, band, audit.staged)
    while first < doubts.vectors:
        end = first + 1
        while end < min(doubts.vectors, first + audit.panel // LANES) and doubts.inputs[end] == doubts.inputs[first]:
            end += 1
        if doubts.inputs[first]:
            product.rows = list_doubts(p, block, doubts.inputs[first], taps, a_rows, c_rows)
            product.columns = product.panel = product.b_step = (end - first) * LANES
            product.c = block.taps + first * LANES
            if is_first:
                fetch_add(&redone, product.rows * min(product.columns, block.outputs - first * LANES))
                for i in range(product.rows):
                    memset(product.c + c_rows[i], 0, product.columns * REAL_BYTES)
            for i in range(lines):
                dy_lines[i] = i * product.depth * product.panel
            copy_dy(p, block, band[0], first * LANES, product.panel, audit.dy)
            multiply_in_passes(primitives.gemm, &product, max(1, audit.pass_pixels // product.depth), audit.pass_pixels)
        first = end


cdef inline real folded(vec v) noexcept nogil:
    """The sum of the lanes, in few steps."""
    cdef int _
    for _ in range(BLOCK_LANES // 2):
        v = zip_low(v, v) + zip_high(v, v)
    for _ in range(LANES // BLOCK_LANES // 2):
        v = even_blocks(v, v) + odd_blocks(v, v)
    return lane(v, 0)


cdef Py_ssize_t mark_singles(const Block* block, const Doubts* doubts, Py_ssize_t vector, Py_ssize_t channel,
                             Py_ssize_t* singles) noexcept nogil:
    """Mark the taps in doubt of one input and one vector of outputs, and count them."""
    cdef Py_ssize_t first = channel * doubts.taps * block.pitch + vector * LANES, tap, count = 0
    cdef vec bound = load(block.bounds + channel * block.pitch + vector * LANES), fraction = splat(0), whole, missing
    for tap in range(doubts.taps):
        take_size(block.taps + first + tap * block.pitch, &fraction)
    cdef ivec is_whole = less(fraction, splat(0.01) * bound) & equal(load(doubts.fractions + vector * LANES), splat(0))
    whole = select(is_whole, splat(doubts.x_fractions[channel] == 0), splat(0))
    for tap in range(doubts.taps):
        missing = at_least(whole, load(doubts.missing + first + tap * block.pitch))
        singles[tap] = <Py_ssize_t>folded(select(less(splat(0), missing), load(LANE_BITS), splat(0)))
        count += count_bits(singles[tap])
    return count


cdef Py_ssize_t single_out(const Pass* p, const Block* block, Doubts* doubts) noexcept nogil:
    """Where few taps of a vector of kernels are in doubt, they alone are summed again. Returns how many those are."""
    cdef const Axis* axes = &p.window.axis[0]
    cdef bint is_dense = axes[0].stride == axes[1].stride == axes[2].stride == 1
    cdef Py_ssize_t vector, channel, count, total = 0
    cdef Py_ssize_t* singles
    memset(doubts.singles, 0, doubts.vectors * LANES * doubts.taps * sizeof(Py_ssize_t))
    for vector in range(doubts.vectors):
        for channel in range(block.inputs):
            if doubts.inputs[vector] >> channel & 1:
                singles = doubts.singles + (vector * LANES + channel) * doubts.taps
                count = mark_singles(block, doubts, vector, channel, singles)
                if count * SINGLE_COST <= is_dense * LANES * doubts.taps:
                    doubts.inputs[vector] ^= 1 << channel
                    total += count
                else:
                    memset(singles, 0, doubts.taps * sizeof(Py_ssize_t))
    return total


cdef inline real dot(const real* a, const real* b, Py_ssize_t vectors) noexcept nogil:
    cdef vec even = splat(0), odd = splat(0)
    cdef Py_ssize_t pair
    for pair in range(vectors // 2):
        even += load(a + 2 * pair * LANES) * load(b + 2 * pair * LANES)
        odd += load(a + (2 * pair + 1) * LANES) * load(b + (2 * pair + 1) * LANES)
    if vectors % 2:
        even += load(a + (vectors - 1) * LANES) * load(b + (vectors - 1) * LANES)
    return folded(even + odd)


cdef void sum_singles(const Pass* p, const Audit* audit, const Block* block, const Doubts* doubts, const Box* band,
                      bint is_first) noexcept nogil:
    """Add a band to single taps. Each channel of dy is staged as one of x is, with zeros in place of the halo."""
    cdef Box region = region_of(&p.window, band), pixels = band[0]
    cdef Tensor target = planar(audit.dy, region.count, region.count[WIDTH]), source
    cdef Py_ssize_t vectors = ceil_div(pixels_in(&region), LANES), vector, channel, tap, bits, output
    target.step[CHANNEL] = vectors * LANES * REAL_BYTES
    cdef Window window = window_over(&p.window, &target)
    cdef Py_ssize_t* taps = doubts.singles + doubts.vectors * LANES * doubts.taps
    cdef const Py_ssize_t* singles = doubts.singles
    cdef real* sums
    cdef bint is_staged
    vectors = ceil_div(pixels_in(&region) - taps[list_taps(&window, window.axis[2].kernel, taps) - 1], LANES)
    memset(audit.staged, 0, (block.inputs * window.channel_step + LANES) * REAL_BYTES)
    memset(audit.dy, 0, LANES * window.channel_step * REAL_BYTES)
    stage_input(p, &window, block, band, audit.staged)
    for vector in range(doubts.vectors):
        pixels.start[CHANNEL] = block.output + vector * LANES
        pixels.count[CHANNEL] = min(<Py_ssize_t>LANES, block.outputs - vector * LANES)
        source, is_staged = moved(&p.dy, pixels.start), False
        for channel in range(LANES):
            for tap in range(doubts.taps):
                bits, sums = singles[tap], block.taps + (channel * doubts.taps + tap) * block.pitch + vector * LANES
                if bits and not is_staged:
                    primitives.copy(&target, &source, pixels.count)
                    is_staged = True
                while bits:
                    output, bits = lowest_bit(bits), bits & bits - 1
                    sums[output] = (0 if is_first else sums[output]) + dot(
                        audit.staged + channel * window.channel_step + taps[tap],
                        audit.dy + output * window.channel_step, vectors)
            singles += doubts.taps


cdef void check_block(const Pass* p, const Audit* audit, const Block* block) noexcept nogil:
    cdef Doubts doubts
    cdef Py_ssize_t i
    cdef Box band
    cdef real* last = block.bounds + block.pitch - LANES
    doubts.taps, doubts.vectors, doubts.inputs = count_taps(&p.window), block.pitch // LANES, audit.tables
    doubts.singles = audit.tables + doubts.vectors
    doubts.fractions, doubts.missing = audit.work, audit.work + block.pitch
    # A sum that one product dominates absorbs the others with a rounding each, which few points do not cover.
    doubts.own_share = 1.0 / 2 if count_points(audit.lines) > 16 else 1.0 / 16
    for i in range(doubts.vectors):
        doubts.inputs[i] = (1 << block.inputs) - 1
    for i in range(block.inputs):  # the lanes past the last output hold anything
        store(last + i * block.pitch, load_some(last + i * block.pitch, block.outputs + LANES - block.pitch))
    if dispel_doubts(p, audit, block, &doubts):
        return
    cdef Py_ssize_t singles = single_out(p, block, &doubts), kernels = 0
    for i in range(doubts.vectors):
        kernels |= doubts.inputs[i]
    fetch_add(&redone, singles)
    for i in range(count_boxes(audit, audit.band)):
        band = find_box(audit, audit.band, i)
        if kernels:
            sum_kernels(p, audit, block, &doubts, &band, i == 0)
        if singles:
            sum_singles(p, audit, block, &doubts, &band, i == 0)


def summed_directly():
    """How many elements of dw were summed directly since this module was loaded."""
    return redone


def fill(capsule):
    winograd_in(capsule).check_block = check_block
