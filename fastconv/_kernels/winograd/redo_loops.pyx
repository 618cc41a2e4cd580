# variants: float32 float64
"""Sums directly what the check of Winograd's weight gradient doubts. The contract is in audit.pxd."""

from libc.stdint cimport int32_t
from libc.string cimport memset

from fastconv._kernels.conv_grad.partials cimport Pass, list_lines
from fastconv._kernels.primitives.copy cimport channels_last, window_over
from fastconv._kernels.primitives.gemm cimport Product, clear_product, multiply_in_passes
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.tensor cimport CHANNEL, WIDTH, Box, Tensor, ceil_div, moved, pixels_in
from fastconv._kernels.runtime.window cimport Window, count_taps, list_taps, output_step, region_of
from fastconv._kernels.simd cimport (
    LANES, REAL_BYTES, absolute, any_lane, at_least, equal, less, load, real, select, splat, store, vec,
)
from fastconv._kernels.winograd.audit cimport (
    Audit, Block, Redo, copy_dy, count_boxes, count_pixels, find_box, stage_input,
)
from fastconv._kernels.winograd.sampling cimport WORD
from fastconv._kernels.winograd.table cimport winograd_in

cdef Primitives primitives = primitives_of(__name__)

cdef extern from * nogil:
    int lowest_bit "__builtin_ctz"(unsigned bits)
    int count_bits "__builtin_popcount"(unsigned bits)

cdef enum:
    CHAIN = 8         # products that are summed from zero
    MOST_TAPS = 9     # in registers
    PIXEL_CYCLES = 2  # to stage one vector

cdef struct Nonzeros:
    const real* values
    int32_t* offsets  # into `values`
    Py_ssize_t count

cdef struct Strip:
    # One channel with a vector of the other side's. All are [tap, lane].
    real* sums
    real* missing
    real* band_sums


cdef inline Strip strip_of(const Audit* audit, Py_ssize_t taps, Py_ssize_t vector, bint is_output,
                           Py_ssize_t channel) noexcept nogil:
    cdef real* sums = audit.work + (1 + 2 * ((2 * vector + is_output) * LANES + channel)) * taps * LANES
    return Strip(sums, sums + taps * LANES, audit.work)


cdef inline Py_ssize_t kernel_at(const Block* block, Py_ssize_t taps, Py_ssize_t input,
                                 Py_ssize_t vector) noexcept nogil:
    return input * taps * block.pitch + vector * LANES


cdef void open_strips(const Audit* audit, const Block* block, Py_ssize_t taps, Py_ssize_t vector,
                      const Redo* redo) noexcept nogil:
    """A doubt belongs to its output's strip if there is one, and else to its input's."""
    cdef Py_ssize_t channel, input, tap, at
    cdef real taken[16]
    cdef Strip strip
    for channel in range(LANES):
        taken[channel] = redo.outputs >> channel & 1
        if taken[channel]:
            strip = strip_of(audit, taps, vector, True, channel)
            memset(strip.sums, 0, 2 * taps * LANES * REAL_BYTES)
            for input in range(block.inputs):
                at = kernel_at(block, taps, input, vector) + channel
                for tap in range(taps * (redo.doubted >> input & 1)):
                    strip.missing[tap * LANES + input] = audit.missing[at + tap * block.pitch]
    for input in range(block.inputs):
        at = kernel_at(block, taps, input, vector)
        if redo.inputs >> input & 1:
            strip = strip_of(audit, taps, vector, False, input)
            for tap in range(taps):
                store(strip.sums + tap * LANES, splat(0))
                store(strip.missing + tap * LANES,
                      select(equal(load(taken), splat(0)), load(audit.missing + at + tap * block.pitch), splat(0)))
        for tap in range(taps * (redo.kernels >> input & 1)):
            store(block.taps + at + tap * block.pitch, splat(0))


cdef void close_strips(const Audit* audit, const Block* block, Py_ssize_t taps, Py_ssize_t vector,
                       const Redo* redo) noexcept nogil:
    """A tap that is not finite stays so, since a product of zero and infinity may have been left out."""
    cdef Py_ssize_t channel, input, tap
    cdef const real* sums
    cdef real* kernel
    for channel in range(LANES):
        if redo.inputs >> channel & 1:
            sums = strip_of(audit, taps, vector, False, channel).sums
            kernel = block.taps + kernel_at(block, taps, channel, vector)
            for tap in range(taps):
                store(kernel, splat(0) * load(kernel) + load(sums + tap * LANES))
                kernel += block.pitch
        if redo.outputs >> channel & 1:
            sums = strip_of(audit, taps, vector, True, channel).sums
            for input in range(block.inputs):
                kernel = block.taps + kernel_at(block, taps, input, vector) + channel
                for tap in range(taps):
                    kernel[tap * block.pitch] = 0 * kernel[tap * block.pitch] + sums[tap * LANES + input]


cdef Py_ssize_t list_doubts(const Pass* p, const Block* block, Py_ssize_t inputs, const Py_ssize_t* taps,
                            Py_ssize_t* a_rows, Py_ssize_t* c_rows) noexcept nogil:
    cdef Py_ssize_t count = count_taps(&p.window), rows = 0, tap, channel
    for tap in range(count):
        for channel in range(block.inputs):
            if inputs >> channel & 1:
                a_rows[rows], c_rows[rows] = taps[tap] + channel, (channel * count + tap) * block.pitch
                rows += 1
    return rows


cdef void sum_kernels(const Pass* p, const Audit* audit, const Block* block, const Redo* redo,
                      const Box* band) noexcept nogil:
    """Add a band to the kernels in doubt. Neighbouring vectors with the same doubts share a panel."""
    cdef Py_ssize_t vectors = block.pitch // LANES
    cdef Py_ssize_t* taps = <Py_ssize_t*>(redo + vectors)
    cdef Py_ssize_t* a_rows = taps + list_taps(&p.window, p.window.axis[2].kernel, taps)
    cdef Py_ssize_t* c_rows = a_rows + LANES * count_taps(&p.window)
    cdef Py_ssize_t* x_lines = c_rows + LANES * count_taps(&p.window)
    cdef Py_ssize_t lines = list_lines(&p.window, band, x_lines), first = 0, end, i
    cdef Py_ssize_t* dy_lines = x_lines + lines
    cdef Product product
    clear_product(&product)
    product.taps, product.depth, product.accumulate = lines, band.count[WIDTH], True
    product.a, product.a_taps, product.a_step = audit.staged, x_lines, output_step(&p.window.axis[2])
    product.a_rows, product.b, product.b_taps, product.c_rows = a_rows, audit.dy, dy_lines, c_rows
    stage_input(primitives.stage, p, &p.window, block, band, audit.staged)
    while first < vectors:
        end = first + 1
        while end < min(vectors, first + audit.panel // LANES) and redo[end].kernels == redo[first].kernels:
            end += 1
        if redo[first].kernels:
            product.rows = list_doubts(p, block, redo[first].kernels, taps, a_rows, c_rows)
            product.columns = product.panel = product.b_step = (end - first) * LANES
            product.c = block.taps + first * LANES
            for i in range(lines):
                dy_lines[i] = i * product.depth * product.panel
            copy_dy(primitives.copy, p, block, band[0], first * LANES, product.panel, audit.dy)
            multiply_in_passes(primitives.gemm, &product, max(1, audit.pass_pixels // product.depth), audit.pass_pixels)
        first = end


cdef void mark_nonzeros(const real* cells, Py_ssize_t count, real* words) noexcept nogil:
    """Set [word, channel] to a bit for each nonzero pixel. It reads whole words."""
    cdef Py_ssize_t word
    cdef vec bits
    cdef int i
    for word in range(ceil_div(count, WORD)):
        bits = splat(0)
        for i in range(WORD):
            bits += select(equal(load(cells + (word * WORD + i) * LANES), splat(0)), splat(0), splat(1 << i))
        store(words + word * LANES, bits)


cdef Nonzeros list_nonzeros(const real* values, const real* words, Py_ssize_t count, int32_t* offsets) noexcept nogil:
    """Of the channel at which `values` and `words` start."""
    cdef Nonzeros nonzeros = Nonzeros(values, offsets, 0)
    cdef Py_ssize_t word
    cdef unsigned bits
    for word in range(ceil_div(count, WORD)):
        bits = <int>words[word * LANES]
        while bits:
            offsets[nonzeros.count] = (word * WORD + lowest_bit(bits)) * LANES
            nonzeros.count += 1
            bits &= bits - 1
    return nonzeros


cdef inline vec add_chain(int count, const Nonzeros* nonzeros, Py_ssize_t i, Py_ssize_t step, const real* others,
                          const Py_ssize_t* taps, real* sums, real* missing) noexcept nogil:
    """Add every `step`th nonzero from the `i`th to `count` taps. Returns the most that any of them still misses."""
    cdef vec chains[MOST_TAPS]
    cdef const real* starts[MOST_TAPS]
    cdef vec value, most = splat(0)
    cdef Py_ssize_t at
    cdef int tap
    for tap in range(count):
        chains[tap], starts[tap] = splat(0), others + taps[tap]
    while i < nonzeros.count:
        at = nonzeros.offsets[i]
        value = splat(nonzeros.values[at])
        for tap in range(count):
            chains[tap] += value * load(starts[tap] + at)
        i += step
    for tap in range(count):
        value = load(missing + tap * LANES) - absolute(chains[tap])
        store(missing + tap * LANES, value)
        store(sums + tap * LANES, load(sums + tap * LANES) + chains[tap])
        most = at_least(most, value)
    return most


cdef bint add_products(const Nonzeros* nonzeros, const real* others, const Py_ssize_t* taps, Py_ssize_t count,
                       Strip strip) noexcept nogil:
    """Add each nonzero times the vector of `others` that lies a tap's offset from it, to that tap's sums.

    The size of a chain's sum is at most that of its products, so it counts towards the bound. True once all are proved.
    """
    cdef Py_ssize_t chains = ceil_div(nonzeros.count, CHAIN), chain, tap
    cdef real* sums = strip.band_sums
    cdef vec most, own
    for tap in range(count):
        store(sums + tap * LANES, splat(0))
    for chain in range(chains):
        most, tap = splat(0), 0
        while tap < count:
            if count - tap >= MOST_TAPS:
                own = add_chain(MOST_TAPS, nonzeros, chain, chains, others, taps + tap, sums + tap * LANES,
                                strip.missing + tap * LANES)
                tap += MOST_TAPS
            elif count - tap >= 3:
                own = add_chain(3, nonzeros, chain, chains, others, taps + tap, sums + tap * LANES,
                                strip.missing + tap * LANES)
                tap += 3
            else:
                own = add_chain(1, nonzeros, chain, chains, others, taps + tap, sums + tap * LANES,
                                strip.missing + tap * LANES)
                tap += 1
            most = at_least(most, own)
        if (chain & chain + 1 == 0 or chain % 8 == 7) and not any_lane(less(splat(0), most)):
            return True
    for tap in range(count):
        store(strip.sums + tap * LANES, load(strip.sums + tap * LANES) + load(sums + tap * LANES))
    return False


cdef void sum_sparse(const Pass* p, const Audit* audit, const Block* block, Redo* redo, Py_ssize_t inputs,
                     const Box* band) noexcept nogil:
    """Add a band's nonzero pixels. A vector of dy is staged as x is, with zeros before it and in place of the halo."""
    cdef Box region = region_of(&p.window, band), pixels = band[0]
    cdef Tensor target = channels_last(audit.dy, region.count, LANES), source
    cdef Window window = window_over(&p.window, &target)
    cdef Py_ssize_t vectors = block.pitch // LANES, cells = pixels_in(&region), vector, channel, bits, i, used = 0
    cdef Py_ssize_t* ahead = <Py_ssize_t*>(redo + vectors)
    cdef Py_ssize_t taps = list_taps(&window, window.axis[2].kernel, ahead)
    cdef Py_ssize_t* behind = ahead + taps
    cdef real* dy = audit.dy + ahead[taps - 1]
    cdef real* words = strip_of(audit, taps, vectors, False, 0).sums
    cdef Strip strip
    cdef int32_t* offsets = <int32_t*>(words + ceil_div(cells, WORD) * LANES)
    cdef Nonzeros x[16]
    cdef Nonzeros nonzeros
    for i in range(taps):
        behind[i] = -ahead[i]
    target.data = <char*>dy
    memset(audit.dy, 0, (ahead[taps - 1] + (cells + WORD) * LANES) * REAL_BYTES)
    i = cells if block.inputs == LANES else 0  # lanes past the last input must hold no NaN
    memset(audit.staged + i * LANES, 0, (cells + WORD - i) * LANES * REAL_BYTES)
    stage_input(primitives.stage, p, &window, block, band, audit.staged)
    mark_nonzeros(audit.staged, cells, words)
    while inputs:
        channel, inputs = lowest_bit(inputs), inputs & inputs - 1
        x[channel] = list_nonzeros(audit.staged + channel, words + channel, cells, offsets)
        offsets += x[channel].count
        used |= <Py_ssize_t>(x[channel].count > 0) << channel
    for vector in range(vectors):
        bits = redo[vector].inputs & used
        redo[vector].cycles += cells * (redo[vector].inputs != 0)
        if not bits | redo[vector].outputs:
            continue
        pixels.start[CHANNEL] = block.output + vector * LANES
        pixels.count[CHANNEL] = min(<Py_ssize_t>LANES, block.outputs - vector * LANES)
        source = moved(&p.dy, pixels.start)
        primitives.copy(&target, &source, pixels.count)
        redo[vector].cycles += cells * PIXEL_CYCLES
        while bits:
            channel, bits = lowest_bit(bits), bits & bits - 1
            strip = strip_of(audit, taps, vector, False, channel)
            redo[vector].inputs ^= <Py_ssize_t>add_products(&x[channel], dy, behind, taps, strip) << channel
            redo[vector].cycles += x[channel].count * taps
        bits = redo[vector].outputs
        if bits:
            mark_nonzeros(dy, cells, words)
        while bits:
            channel, bits = lowest_bit(bits), bits & bits - 1
            nonzeros = list_nonzeros(dy + channel, words + channel, cells, offsets)
            strip = strip_of(audit, taps, vector, True, channel)
            redo[vector].outputs ^= <Py_ssize_t>add_products(&nonzeros, audit.staged, ahead, taps, strip) << channel
            redo[vector].cycles += nonzeros.count * taps


cdef bint redo_block(const Pass* p, const Audit* audit, const Block* block, Redo* redo) noexcept nogil:
    cdef Py_ssize_t taps = count_taps(&p.window), vectors = block.pitch // LANES
    cdef Py_ssize_t kernels, inputs, outputs, index, i
    cdef Box band
    for i in range(vectors):
        redo[i].cycles = count_pixels(p) * taps * count_bits(redo[i].kernels) // 2
        open_strips(audit, block, taps, i, redo + i)
    for index in range(count_boxes(audit, audit.band)):
        kernels = inputs = outputs = 0
        for i in range(vectors):
            kernels, inputs, outputs = kernels | redo[i].kernels, inputs | redo[i].inputs, outputs | redo[i].outputs
            if redo[i].cycles > audit.tile_cycles and redo[i].kernels | redo[i].inputs | redo[i].outputs:
                return False
        band = find_box(audit, audit.band, index)
        if kernels:
            sum_kernels(p, audit, block, redo, &band)
        if inputs | outputs:
            sum_sparse(p, audit, block, redo, inputs, &band)
    for i in range(vectors):
        close_strips(audit, block, taps, i, redo + i)
    return True


def fill(capsule):
    winograd_in(capsule).redo_block = redo_block
