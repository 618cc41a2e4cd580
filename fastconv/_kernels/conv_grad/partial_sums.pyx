# variants: float32 float64
"""Runs weight-gradient kernels: sums runs of bands into partials, and adds those up in order."""

from libc.stdint cimport int32_t
from libc.string cimport memset

from fastconv._kernels.conv_grad.partials cimport Pass, Share, ShareKernel
from fastconv._kernels.primitives.copy cimport constant, has_lanes
from fastconv._kernels.primitives.prefetch cimport Prefetch, fetch_later, input_of
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.linking cimport fill_table
from fastconv._kernels.runtime.partition cimport read_window
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport AXES, CHANNEL, DEPTH, WIDTH, Box, Tensor, ceil_div
from fastconv._kernels.runtime.window cimport Window
from fastconv._kernels.simd cimport LANES, REAL_BYTES, any_lane, is_nan, load, load_some, real, splat, store, vec

cdef Primitives primitives = primitives_of(__name__)

cdef enum:
    X_ARG, DY_ARG, DW_ARG, DBIAS_ARG, PARTIALS_ARG

cdef enum:
    CHECKED_AT_ONCE = 1024

cdef struct Blocks:
    Py_ssize_t channels[3]        # the groups, inputs and outputs, in the kernel's own terms
    Py_ssize_t share[3]
    Py_ssize_t shares, partials
    Py_ssize_t elements           # of a share's sums: whole cache lines
    Py_ssize_t round_bands        # bands of one partial between two looks for Ctrl-C
    Py_ssize_t run_bands          # unless 0, so many bands are summed from zero, and then join their partial
    Py_ssize_t run_sums           # where in scratch. A round has whole runs.
    Py_ssize_t own_sums           # if one task makes all of a share: where in its scratch. Else -1.
    Py_ssize_t in_channels, out_channels

cdef struct Search:
    Py_ssize_t count, tasks

cdef struct Summation:
    Blocks blocks
    ShareKernel kernel
    const void* job
    Window window
    Py_ssize_t pixels[AXES]       # of dy, with 1 for its channels
    Py_ssize_t band[AXES]
    Py_ssize_t bands


cdef Pass pass_of(const Summation* summation, const Tensor* args) noexcept nogil:
    cdef Pass p
    p.x, p.dy, p.dw, p.dbias = args[<int>X_ARG], args[<int>DY_ARG], args[<int>DW_ARG], args[<int>DBIAS_ARG]
    p.in_channels, p.out_channels = summation.blocks.in_channels, summation.blocks.out_channels
    p.pixels = <Py_ssize_t*>summation.pixels
    p.band = <Py_ssize_t*>summation.band
    p.job, p.window = summation.job, summation.window
    return p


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


cdef Box find_band(const Pass* p, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t parts
    cdef Box band
    cdef int axis
    for axis in range(AXES - 1, -1, -1):
        parts = ceil_div(p.pixels[axis], p.band[axis])
        band.start[axis] = index % parts * p.band[axis]
        band.count[axis] = min(p.band[axis], p.pixels[axis] - band.start[axis])
        index //= parts
    return band


cdef void aim_at(const Pass* p, const Share* share, const Box* band, Py_ssize_t index, Prefetch* ahead) noexcept nogil:
    """Push the band that follows `band`, less the halo that they share."""
    cdef Box outputs = find_band(p, index)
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


cdef void sum_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const Summation* summation = <const Summation*>params
    cdef const Blocks* blocks = &summation.blocks
    cdef Pass p = pass_of(summation, args)
    cdef Share share = find_share(blocks, task % blocks.shares)
    cdef Py_ssize_t partial = task // blocks.shares, index
    cdef Py_ssize_t start = summation.bands * partial // blocks.partials
    cdef Py_ssize_t stop = summation.bands * (partial + 1) // blocks.partials
    cdef Py_ssize_t first = start + worker.round * blocks.round_bands, end = min(stop, first + blocks.round_bands)
    cdef real* sums = <real*>(worker.scratch + blocks.own_sums)
    cdef Prefetch ahead
    cdef Box band
    if blocks.own_sums < 0:
        sums = <real*>args[<int>PARTIALS_ARG].data + task * blocks.elements
    if worker.round == 0:
        memset(sums, 0, blocks.elements * REAL_BYTES)
    cdef real* run = <real*>(worker.scratch + blocks.run_sums) if blocks.run_bands else sums
    for index in range(first, end):
        if blocks.run_bands and (index - first) % blocks.run_bands == 0:
            memset(run, 0, blocks.elements * REAL_BYTES)
        band = find_band(&p, index)
        ahead.count = 0
        if index + 1 < (summation.bands if blocks.shares == 1 else end):
            aim_at(&p, &share, &band, index + 1, &ahead)
        summation.kernel.accumulate(&p, &share, &band, run, &ahead, worker.scratch)
        if blocks.run_bands and (index + 1 == end or (index + 1 - first) % blocks.run_bands == 0):
            add_in_order(sums, blocks.elements, run, 1, 0)
    if blocks.own_sums >= 0:
        summation.kernel.deliver(&p, &share, sums, worker.scratch)


cdef void add_in_order(real* sums, Py_ssize_t elements, const real* others, Py_ssize_t count,
                       Py_ssize_t step) noexcept nogil:
    cdef Py_ssize_t i, partial
    cdef vec total
    for i in range(elements // LANES):
        total = load(sums + i * LANES)
        for partial in range(count):
            total += load(others + partial * step + i * LANES)
        store(sums + i * LANES, total)


cdef void reduce_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const Summation* summation = <const Summation*>params
    cdef const Blocks* blocks = &summation.blocks
    cdef Pass p = pass_of(summation, args)
    cdef Share share = find_share(blocks, task)
    cdef real* sums = <real*>args[<int>PARTIALS_ARG].data + task * blocks.elements
    cdef Py_ssize_t step = blocks.shares * blocks.elements
    add_in_order(sums, blocks.elements, sums + step, blocks.partials - 1, step)
    summation.kernel.deliver(&p, &share, sums, worker.scratch)


cdef void check_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef real values[CHECKED_AT_ONCE]
    cdef Py_ssize_t[AXES] count = [1, 1, 1, 1, 1]
    cdef const Search* search = <const Search*>params
    cdef Py_ssize_t share = ceil_div(search.count, search.tasks), left = min(share, search.count - task * share), i
    cdef Tensor source = constant(NULL), target = constant(values)
    cdef const real* checked = values
    cdef vec value, zeros = splat(0)  # or NaN
    if worker.round == 0:
        if task == 0:
            (<int32_t*>args[1].data)[0] = False
        return
    source.data, source.kind = args[0].data + task * share * args[0].step[0], args[0].kind
    source.step[WIDTH], target.step[WIDTH] = args[0].step[0], REAL_BYTES
    while left > 0:
        count[WIDTH] = min(left, <Py_ssize_t>CHECKED_AT_ONCE)
        if has_lanes(&source, WIDTH, left):
            checked = <const real*>source.data
        else:
            primitives.copy(&target, &source, count)
        for i in range(ceil_div(count[WIDTH], LANES)):
            value = load_some(checked + i * LANES, count[WIDTH] - i * LANES)
            zeros += value - value
        source.data += count[WIDTH] * source.step[WIDTH]
        left -= count[WIDTH]
    if any_lane(is_nan(zeros)):
        (<int32_t*>args[1].data)[0] = True


def finding_non_finite(Py_ssize_t count, Py_ssize_t tasks):
    """Two rounds. Its args are a vector of `count` elements, and an int32 that says if any is infinite or NaN."""
    cdef Search search = Search(count, tasks)
    return new_kernel(check_task, &search, sizeof(search))


def kernels(module, bytes job, Blocks blocks, window, pixels, band, bands):
    """The sum step's and the reduce step's, for the `ShareKernel` that `module` provides.

    Their args are x, dy, dw, dbias and the partials. The first has a task for each share of each partial, and
    the second one for each share.
    """
    cdef Kernel summing = new_kernel(sum_task, NULL, sizeof(Summation))
    cdef Kernel reducing = new_kernel(reduce_task, NULL, sizeof(Summation))
    cdef Summation* summation = <Summation*>summing.data
    cdef int axis
    summing.keep.append(job)
    summation.blocks, summation.job = blocks, <const char*>job
    fill_table(&summation.kernel, "ShareKernel", (module,))
    read_window(summing, &summation.window, window)
    for axis in range(AXES):
        summing.put(&summation.pixels[axis], pixels[axis])
        summing.put(&summation.band[axis], band[axis])
    summing.put(&summation.bands, bands)
    reducing.embed(0, summing)
    return summing, reducing
