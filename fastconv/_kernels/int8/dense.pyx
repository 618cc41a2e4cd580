# variants: float32
"""Dense and grouped convolution on dot products: of 8-bit integers, or of bfloat16."""

from libc.stdint cimport uint32_t

from fastconv._kernels.int8.requantize cimport first_part, next_part, requantization_of, rounding_of
from fastconv._kernels.int8.table cimport Int8, int8_from
from fastconv._kernels.int8.tile cimport SPARE_ROWS, IntegerProduct, repeat_last, tile_t
from fastconv._kernels.primitives.copy cimport channels_last
from fastconv._kernels.primitives.gemm cimport START_ROWS, Product, clear_product, multiply_in_passes, multiply_t
from fastconv._kernels.primitives.long_sums cimport multiply_in_blocks
from fastconv._kernels.primitives.table cimport Primitives, primitives_from, primitives_of
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.linking cimport siblings
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport (
    AXES, BATCH, BFLOAT16, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, list_pixels, moved, pixels_in,
)
from fastconv._kernels.runtime.window cimport Window, count_taps, is_inside, list_taps, output_step, region_of
from fastconv._kernels.simd cimport LANES, any_lane, ivec, load, load_some, real, splat
from fastconv._kernels.simd.dots cimport store_bfloat16, word_vec

cdef Primitives primitives = primitives_of(__name__)
cdef Int8 int8 = int8_from(siblings(__name__, ("int8/requantize_loops",)))
cdef real ZERO = 0
cdef int PIXELS_FIRST[AXES]
PIXELS_FIRST[:] = [WIDTH, HEIGHT, DEPTH, BATCH, CHANNEL]
cdef int CHANNELS_FIRST[AXES]
CHANNELS_FIRST[:] = [CHANNEL, WIDTH, HEIGHT, DEPTH, BATCH]

cdef struct WordParams:
    bint is_bfloat16
    bint in_place                         # x may be read where it is, if its steps allow
    bint is_far                           # the weights do not stay in L2
    Py_ssize_t size                       # bytes of a term
    Py_ssize_t in_channels, out_channels  # of one group
    Py_ssize_t panel, units               # columns of a tile, and panels of a group; boxes count these
    Py_ssize_t panel_step                 # words from one panel of weights to the next
    Py_ssize_t merge                      # neighbouring pixels whose channels share a row of the product
    Py_ssize_t row_taps, depth            # runs of terms in a kernel row, and words in a run
    Py_ssize_t depth_block                # words of each sum in one pass of the GEMM tile
    Py_ssize_t part[AXES]                 # the most outputs whose sums wait for their delivery
    Py_ssize_t cells                      # of the largest staged region
    Py_ssize_t staged, sums, tables       # byte offsets in scratch

cdef struct LinkedWordParams:
    WordParams job
    tile_t tile               # or NULL: the GEMM tile makes the sums
    multiply_t multiply
    multiply_t multiply_tiny  # or NULL: the bfloat16 tile's emulation, which keeps denormals


cdef inline Py_ssize_t channel_of(const WordParams* job, Py_ssize_t unit) noexcept nogil:
    return unit // job.units * job.out_channels + unit % job.units * job.panel


cdef bint can_read(const Call* call, const Box* box) noexcept nogil:
    """Whether x's own memory is made of the tile's words."""
    cdef const WordParams* job = <const WordParams*>call.job
    cdef const Tensor* x = &call.x
    cdef bint fits = x.kind == BFLOAT16 if job.is_bfloat16 else not requantization_of(call).x_flip
    if job.row_taps < call.window.axis[2].kernel:
        fits &= x.step[WIDTH] == job.in_channels * job.size
    return (job.in_place and fits and x.step[CHANNEL] == job.size and is_inside(call.window, box)
            and (x.step[DEPTH] | x.step[HEIGHT] | x.step[WIDTH]) & 3 == 0)


cdef const char* fetch(const Call* call, const Box* box, Window* window, char* scratch) noexcept nogil:
    """The input of a box, as terms. `window` gets its steps, in bytes."""
    cdef const WordParams* job = <const WordParams*>call.job
    cdef char* staged = scratch + job.staged
    cdef Box region = region_of(window, box)
    cdef Py_ssize_t i, group = box.start[CHANNEL] // job.units
    region.start[CHANNEL] = group * job.in_channels
    region.count[CHANNEL] = (ceil_div(box.start[CHANNEL] + box.count[CHANNEL], job.units) - group) * job.in_channels
    if can_read(call, box):
        window.batch_step = call.x.step[BATCH]
        for i in range(3):
            window.axis[i].segments = window.axis[i].spacing = 1
            window.axis[i].step = call.x.step[DEPTH + i]
        return moved(&call.x, region.start).data
    if job.is_bfloat16:
        primitives.stage(<real*>staged, &call.x, window, &region, &ZERO)
        for i in range(ceil_div(job.cells, LANES)):
            store_bfloat16(staged + 2 * i * LANES, load(<real*>staged + i * LANES))
    else:
        int8.stage_terms(call, staged, job.size, job.cells, window, &region)
    window.batch_step *= job.size
    for i in range(3):
        window.axis[i].step *= job.size
        window.axis[i].segment_step *= job.size
    return staged


cdef bint has_tiny_terms(const Product* p, const char* x, uint32_t floor) noexcept nogil:
    """Whether a product reads a bfloat16 that is not 0, and whose magnitude's bits are below `floor`."""
    cdef uint32_t sizes = 0x7FFF7FFF, to_top = (0x8000 - floor) * 0x10001U
    cdef word_vec terms, found = <word_vec>splat(0)
    cdef const real* run
    cdef Py_ssize_t row, tap, k
    for row in range(p.rows):
        for tap in range(p.taps):
            run, k = <const real*>(x + p.a_rows[row]) + p.a_taps[tap], 0
            while k < p.depth:
                terms = <word_vec>load_some(run + k, p.depth - k) & sizes
                found |= (terms + sizes) & ~(terms + to_top)  # each comparison carries into a term's top bit
                k += LANES
    return any_lane(<ivec>(found & ~sizes))


cdef multiply_t tile_for(const Call* call, const Product* p, const char* x) noexcept nogil:
    """The bfloat16 instruction flushes denormals. The kernel's own arg is pack.pyx's `flushless_floor`."""
    cdef const LinkedWordParams* job = <const LinkedWordParams*>call.job
    cdef uint32_t floor = 0 if job.multiply_tiny == NULL else (<const uint32_t*>call.own[0].data)[0]
    if floor and (floor == 0x8000 or has_tiny_terms(p, x, floor)):
        return job.multiply_tiny
    return job.multiply


cdef void multiply_units(const Call* call, const Box* part, const char* x, Product* p, real* sums) noexcept nogil:
    """One product for each panel of a part. `x` starts at the group of the first."""
    cdef const WordParams* job = <const WordParams*>call.job
    cdef const real* starts = <const real*>call.bias
    cdef Py_ssize_t unit, inner = part.start[CHANNEL] % job.units
    cdef multiply_t multiply = NULL
    p.c = sums
    for unit in range(part.start[CHANNEL], part.start[CHANNEL] + part.count[CHANNEL]):
        if multiply == NULL or inner == 0:
            multiply = tile_for(call, p, x)
        p.a, p.start = <const real*>x, starts + unit * job.panel
        p.b = <const real*>call.weights + unit * p.b_panel_step
        p.b_next = p.b if job.is_far else NULL
        p.columns = min(job.panel, job.out_channels * job.merge - inner * job.panel)
        if job.is_bfloat16:
            multiply_in_blocks(multiply, p, max(1, job.depth_block // job.depth), job.depth_block, 2)
        else:
            multiply_in_passes(multiply, p, max(1, job.depth_block // job.depth), job.depth_block)
        p.c += p.columns
        inner += 1
        if inner == job.units:
            inner, x = 0, x + job.in_channels * job.size


cdef bint tile_units(const Call* call, const Box* part, const Box* outputs, const char* x, const Product* given,
                     real* sums, Py_ssize_t* sum_rows) noexcept nogil:
    """`multiply_units` on the integer tile. True if that has stored y's bytes, at the rows that follow `sum_rows`."""
    cdef const LinkedWordParams* linked = <const LinkedWordParams*>call.job
    cdef const WordParams* job = &linked.job
    cdef Py_ssize_t unit, inner = part.start[CHANNEL] % job.units
    cdef IntegerProduct p
    p.rows, p.taps, p.depth, p.panel = given.rows, given.taps, given.depth, job.panel
    p.a, p.a_rows, p.a_taps, p.b_next = x, given.a_rows, given.a_taps, 4 * job.panel_step * job.is_far
    p.rounding, p.c, p.c_rows = rounding_of(call, outputs.start[CHANNEL]), <char*>sums, sum_rows
    cdef bint rounds = p.rounding.multipliers != NULL and job.merge == 1
    if rounds:
        p.c, p.c_rows = moved(&call.y, outputs.start).data, sum_rows + p.rows + SPARE_ROWS
    else:
        p.rounding.multipliers = NULL
        if sum_rows[1] != 4 * given.c_row_step:
            for unit in range(p.rows):
                sum_rows[unit] = 4 * unit * given.c_row_step
            repeat_last(sum_rows, p.rows)
    for unit in range(part.start[CHANNEL], part.start[CHANNEL] + part.count[CHANNEL]):
        p.start, p.b = <const real*>call.bias + unit * job.panel, <const real*>call.weights + unit * job.panel_step
        p.columns = min(job.panel, job.out_channels * job.merge - inner * job.panel)
        linked.tile(&p)
        p.c += p.columns * (1 if rounds else 4)
        if rounds:
            p.rounding.multipliers += p.columns
            p.rounding.offsets += p.columns
        inner += 1
        if inner == job.units:
            inner, p.a = 0, p.a + job.in_channels * job.size
    return rounds


cdef void list_rows(const Call* call, const Box* rows, const Py_ssize_t* steps, Py_ssize_t* a_rows) noexcept nogil:
    """Three tables: of x, one for the sums that is still to be filled in, and of y."""
    cdef const LinkedWordParams* linked = <const LinkedWordParams*>call.job
    cdef const Py_ssize_t* y_steps = &call.y.step[0]
    cdef Py_ssize_t count = pixels_in(rows), length = count + SPARE_ROWS
    list_pixels(rows.count, steps[BATCH], steps[DEPTH], steps[HEIGHT], steps[WIDTH] * linked.job.merge, a_rows)
    if linked.tile != NULL:
        list_pixels(rows.count, y_steps[BATCH], y_steps[DEPTH], y_steps[HEIGHT], y_steps[WIDTH], a_rows + 2 * length)
        repeat_last(a_rows, count)
        repeat_last(a_rows + 2 * length, count)
        a_rows[length + 1] = -1


cdef void block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    """Rows are pixels, columns are output channels. Weights are [group, panel, run, word, column]."""
    cdef const WordParams* job = <const WordParams*>call.job
    cdef bint has_tile = (<const LinkedWordParams*>call.job).tile != NULL
    cdef Window window = call.window[0]
    cdef const char* x = fetch(call, box, &window, scratch)
    cdef const char* corner
    cdef Py_ssize_t* a_taps = <Py_ssize_t*>(scratch + job.tables)
    cdef Py_ssize_t* b_taps = a_taps + count_taps(&window)
    cdef Py_ssize_t* a_rows = b_taps + count_taps(&window)
    cdef real* sums = <real*>(scratch + job.sums)
    cdef Py_ssize_t steps[AXES]
    cdef Py_ssize_t i
    cdef bint more = True, is_listed, is_stored = False
    cdef Box part, outputs, rows
    cdef Tensor reals
    cdef Product p
    clear_product(&p)
    p.taps, p.depth = list_taps(&window, job.row_taps, a_taps), job.depth
    for i in range(p.taps):
        a_taps[i], b_taps[i] = a_taps[i] >> 2, i * job.depth * job.panel
    p.a_rows, p.a_taps, p.b_taps, p.a_step, p.b_step = a_rows, a_taps, b_taps, 1, job.panel
    p.panel, p.b_panel_step, p.start_kind = job.panel, job.panel_step, START_ROWS
    steps[BATCH], steps[CHANNEL], rows.count[BATCH] = window.batch_step, 0, 0
    for i in range(3):
        steps[DEPTH + i] = output_step(&window.axis[i])

    first_part(box, job.part, &part)
    while more:
        outputs = part
        outputs.count[CHANNEL], outputs.count[WIDTH] = 1, ceil_div(part.count[WIDTH], job.merge)
        corner = x + (part.start[CHANNEL] // job.units - box.start[CHANNEL] // job.units) * job.in_channels * job.size
        is_listed = True
        for i in range(AXES):
            corner += (part.start[i] - box.start[i]) * steps[i]
            is_listed = is_listed and outputs.count[i] == rows.count[i]
        if not is_listed:
            rows = outputs
            list_rows(call, &rows, steps, a_rows)
        outputs.start[CHANNEL], outputs.count[WIDTH] = channel_of(job, part.start[CHANNEL]), part.count[WIDTH]
        outputs.count[CHANNEL] = channel_of(job, part.start[CHANNEL] + part.count[CHANNEL]) - outputs.start[CHANNEL]
        p.rows, p.c_row_step = pixels_in(&rows), outputs.count[CHANNEL] * job.merge
        if has_tile:
            is_stored = tile_units(call, &part, &outputs, corner, &p, sums, a_rows + p.rows + SPARE_ROWS)
        else:
            multiply_units(call, &part, corner, &p, sums)
        if job.is_bfloat16:
            reals = channels_last(sums, outputs.count, outputs.count[CHANNEL])
            primitives.epilogue(call, &outputs, &reals, 0)
        elif not is_stored:
            int8.deliver(call, &outputs, sums, rows.count[WIDTH] * p.c_row_step)
        more = next_part(box, job.part, &CHANNELS_FIRST[0] if has_tile and not job.is_far else &PIXELS_FIRST[0], &part)


def channel_lanes(WordParams job, tuple tile, tuple gemm, tuple emulation):
    """Each has the module of that entry of `LinkedWordParams`, or none."""
    cdef LinkedWordParams linked = LinkedWordParams(
        job, int8_from(tile).tile, primitives_from(gemm).gemm, primitives_from(emulation).gemm
    )
    return box_kernel(block, &linked, sizeof(LinkedWordParams))
