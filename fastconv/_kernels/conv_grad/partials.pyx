# variants: float32 float64
"""Runs weight-gradient kernels: sums runs of bands into partials, and adds those up in order."""

from libc.string cimport memset

from fastconv._kernels.primitives.prefetch cimport Ahead, fetch_later, input_of
from fastconv._kernels.runtime.arrays cimport read_tensor
from fastconv._kernels.runtime.program cimport read_window
from fastconv._kernels.runtime.team cimport Team, borrow_scratch, read_team, return_scratch, spread
from fastconv._kernels.runtime.tensor cimport AXES, CHANNEL, DEPTH, WIDTH, Box, ceil_div
from fastconv._kernels.simd cimport LANES, REAL_BYTES, load, real, store, vec

cdef struct Blocks:
    Py_ssize_t pixels[AXES]       # of dy, with 1 for its channels
    Py_ssize_t band[AXES]
    Py_ssize_t channels[3]        # the groups, inputs and outputs, in the kernel's own terms
    Py_ssize_t share[3]
    Py_ssize_t partials
    Py_ssize_t elements           # of a share's sums: whole cache lines
    Py_ssize_t round_bands        # bands of one partial between two looks for Ctrl-C
    Py_ssize_t run_bands          # unless 0, the second half of the sums takes this many bands, then joins the first
    Py_ssize_t own_sums           # if one task makes all of a share: where in its scratch. Else -1.
    Py_ssize_t in_channels, out_channels

cdef struct Context:
    Pass arrays
    const Blocks* blocks
    accumulate_t accumulate
    deliver_t deliver
    real* partials
    Py_ssize_t bands, shares, round

cdef bytes WEIGHT_AXES = bytes(range(AXES))


cdef Share find_share(const Blocks* blocks, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t first[3]
    cdef Py_ssize_t count[3]
    cdef Py_ssize_t parts
    cdef Share share
    cdef int i, axis
    for i in range(3):
        axis = (i + 1) % 3  # inputs change fastest, then outputs, then groups
        parts = ceil_div(blocks.channels[axis], blocks.share[axis])
        first[axis] = index % parts * blocks.share[axis]
        count[axis] = min(blocks.share[axis], blocks.channels[axis] - first[axis])
        index //= parts
    share.group, share.input, share.output = first[0], first[1], first[2]
    share.groups, share.inputs, share.outputs = count[0], count[1], count[2]
    return share


cdef Box find_band(const Blocks* blocks, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t parts
    cdef Box band
    cdef int axis
    for axis in range(AXES - 1, -1, -1):
        parts = ceil_div(blocks.pixels[axis], blocks.band[axis])
        band.start[axis] = index % parts * blocks.band[axis]
        band.count[axis] = min(blocks.band[axis], blocks.pixels[axis] - band.start[axis])
        index //= parts
    return band


cdef void aim_at(const Context* context, const Share* share, const Box* band, Py_ssize_t index,
                 Ahead* ahead) noexcept nogil:
    """Push the band that follows `band`, less the halo that they share."""
    cdef const Pass* p = &context.arrays
    cdef Box outputs = find_band(context.blocks, index)
    cdef Box inputs = input_of(&p.window, &outputs), held = input_of(&p.window, band)
    cdef Py_ssize_t shared
    cdef int axis = WIDTH
    while axis >= DEPTH and outputs.start[axis] == band.start[axis]:
        axis -= 1
    if axis >= DEPTH and outputs.start[axis] > band.start[axis]:
        shared = max(0, held.start[axis] + held.count[axis] - inputs.start[axis])
        inputs.start[axis] += shared
        inputs.count[axis] -= shared
    outputs.start[CHANNEL] = share.group * p.out_channels + share.output
    outputs.count[CHANNEL] = (share.groups - 1) * p.out_channels + share.outputs
    inputs.start[CHANNEL] = share.group * p.in_channels + share.input
    inputs.count[CHANNEL] = (share.groups - 1) * p.in_channels + share.inputs
    fetch_later(ahead, &p.dy, &outputs, REAL_BYTES)
    fetch_later(ahead, &p.x, &inputs, REAL_BYTES)


cdef void sum_task(const void* pointer, Py_ssize_t task, char* scratch) noexcept nogil:
    cdef const Context* context = <const Context*>pointer
    cdef const Blocks* blocks = context.blocks
    cdef Share share = find_share(blocks, task % context.shares)
    cdef Py_ssize_t partial = task // context.shares, index
    cdef Py_ssize_t start = context.bands * partial // blocks.partials
    cdef Py_ssize_t stop = context.bands * (partial + 1) // blocks.partials
    cdef Py_ssize_t first = start + context.round * blocks.round_bands, end = min(stop, first + blocks.round_bands)
    cdef Py_ssize_t half = blocks.elements // 2 if blocks.run_bands else 0
    cdef real* sums = <real*>(scratch + blocks.own_sums)
    cdef Ahead ahead
    cdef Box band
    if blocks.own_sums < 0:
        sums = context.partials + task * blocks.elements
    if context.round == 0:
        memset(sums, 0, blocks.elements * REAL_BYTES)
    for index in range(first, end):
        band = find_band(blocks, index)
        ahead.count = 0
        if index + 1 < (context.bands if context.shares == 1 else end):
            aim_at(context, &share, &band, index + 1, &ahead)
        context.accumulate(&context.arrays, &share, &band, sums + half, &ahead, scratch)
        if half and (index + 1 == stop or (index + 1 - start) % blocks.run_bands == 0):
            add_in_order(sums, half, 2, half)
            memset(sums + half, 0, half * REAL_BYTES)
    if blocks.own_sums >= 0:
        context.deliver(&context.arrays, &share, sums, scratch)


cdef void add_in_order(real* sums, Py_ssize_t elements, Py_ssize_t partials, Py_ssize_t step) noexcept nogil:
    cdef Py_ssize_t i, partial
    cdef vec total
    for i in range(elements // LANES):
        total = load(sums + i * LANES)
        for partial in range(1, partials):
            total += load(sums + partial * step + i * LANES)
        store(sums + i * LANES, total)


cdef void reduce_task(const void* pointer, Py_ssize_t task, char* scratch) noexcept nogil:
    cdef const Context* context = <const Context*>pointer
    cdef const Blocks* blocks = context.blocks
    cdef Share share = find_share(blocks, task)
    cdef real* sums = context.partials + task * blocks.elements
    add_in_order(sums, blocks.elements, blocks.partials, context.shares * blocks.elements)
    context.deliver(&context.arrays, &share, sums, scratch)


def blocks_of(Blocks blocks):
    return (<char*>&blocks)[:sizeof(Blocks)]


def run(bytes cut, tuple kernel, window, target, x, dy, bytes axes, dw, dbias):
    """Compute the five-dimensional `dw` and `dbias`. Nothing is checked here."""
    cdef const Blocks* blocks = <const Blocks*><const char*>cut
    cdef Context context
    cdef Team team
    cdef bytes job
    cdef int axis
    accumulate, deliver, job = kernel
    context.accumulate, context.deliver = <accumulate_t><size_t>accumulate, <deliver_t><size_t>deliver
    context.arrays.job, context.blocks = <const char*>job, blocks
    context.arrays.in_channels, context.arrays.out_channels = blocks.in_channels, blocks.out_channels
    read_window(window, &context.arrays.window)
    read_tensor(x, axes, &context.arrays.x)
    read_tensor(dy, axes, &context.arrays.dy)
    read_tensor(dw, WEIGHT_AXES, &context.arrays.dw)
    read_tensor(dbias, WEIGHT_AXES, &context.arrays.dbias)
    read_team(target, &team)
    context.bands = context.shares = 1
    for axis in range(AXES):
        context.bands *= ceil_div(blocks.pixels[axis], blocks.band[axis])
    for axis in range(3):
        context.shares *= ceil_div(blocks.channels[axis], blocks.share[axis])
    context.round = 0
    if blocks.own_sums >= 0:
        spread(sum_task, &context, context.shares, &team)
        return
    owner = borrow_scratch(blocks.partials * context.shares * blocks.elements * REAL_BYTES, <char**>&context.partials)
    while context.round * blocks.round_bands < ceil_div(context.bands, blocks.partials):
        spread(sum_task, &context, blocks.partials * context.shares, &team)
        context.round += 1
    if context.shares == 1:
        team.size = team.active = 1
    spread(reduce_task, &context, context.shares, &team)
    return_scratch(owner)
