# variants: float32 float64
"""Convolution and its weight gradient, one run of one output row at a time, with nothing but the stack."""

from fastconv._kernels.primitives.copy cimport constant, planar
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.arrays cimport read_tensor
from fastconv._kernels.runtime.boxes cimport Call, read_window
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.team cimport Team, read_team, spread
from fastconv._kernels.runtime.tensor cimport AXES, BATCH, CHANNEL, DEPTH, WIDTH, Box, Tensor, ceil_div, moved, pixels_in
from fastconv._kernels.runtime.window cimport Window, count_taps
from fastconv._kernels.simd cimport real

cdef Primitives primitives = primitives_of(__name__)
cdef real ZERO = 0

cdef enum:
    RUN = 256

cdef struct Job:
    Py_ssize_t in_channels, out_channels  # of one group

cdef struct Gradient:
    Job job
    Window window
    Box whole  # of dy, with one channel
    Tensor x, dy
    Tensor dw, dbias  # output channels along the batch axis, and terms along the channel axis


cdef inline Py_ssize_t count_runs(const Box* box) noexcept nogil:
    return pixels_in(box) // box.count[WIDTH] * box.count[CHANNEL] * ceil_div(box.count[WIDTH], RUN)


cdef Box run_of(const Box* box, Py_ssize_t index) noexcept nogil:
    """One of the runs that a box is made of."""
    cdef Box run
    cdef Py_ssize_t runs = ceil_div(box.count[WIDTH], RUN), first = index % runs * RUN
    cdef int axis
    run.start[WIDTH], run.count[WIDTH] = box.start[WIDTH] + first, min(RUN, box.count[WIDTH] - first)
    index //= runs
    for axis in range(AXES - 1):
        run.start[axis], run.count[axis] = box.start[axis] + index % box.count[axis], 1
        index //= box.count[axis]
    return run


cdef void read_tap(real* values, const Tensor* x, const Window* window, const Box* run, Py_ssize_t channel,
                   Py_ssize_t tap) noexcept nogil:
    """What one tap of one channel meets for each output of a run."""
    cdef Box region = run[0]
    cdef int i
    region.start[CHANNEL] = channel
    for i in range(2, -1, -1):
        region.start[DEPTH + i] = (run.start[DEPTH + i] * window.axis[i].stride - window.axis[i].pad
                                   + tap % window.axis[i].kernel * window.axis[i].dilation)
        tap //= window.axis[i].kernel
    primitives.stage(values, x, window, &region, &ZERO)


cdef void forward_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    """Weights are [output channel, channel, tap]."""
    cdef const Job* job = <const Job*>call.job
    cdef real values[RUN]
    cdef double sums[RUN]
    cdef Py_ssize_t taps = count_taps(call.window), terms = job.in_channels * taps, index, term, first, i
    cdef const real* w
    cdef Tensor result
    cdef Box run
    for index in range(count_runs(box)):
        run = run_of(box, index)
        w = <const real*>call.weights + run.start[CHANNEL] * terms
        first = run.start[CHANNEL] // job.out_channels * job.in_channels
        for i in range(run.count[WIDTH]):
            sums[i] = 0 if call.bias == NULL else (<const real*>call.bias)[run.start[CHANNEL]]
        for term in range(terms):
            read_tap(values, &call.x, call.window, &run, first + term // taps, term % taps)
            for i in range(run.count[WIDTH]):
                sums[i] += w[term] * values[i]
        for i in range(run.count[WIDTH]):
            values[i] = <real>sums[i]
        result = planar(values, run.count, RUN)
        primitives.epilogue(call, &run, &result, 0)


def forward(Job job):
    return box_kernel(forward_block, &job, sizeof(Job))


cdef void weight_task(const void* pointer, Py_ssize_t task, char* scratch) noexcept nogil:
    """Sum one weight over all of dy. The term after an output channel's last is its bias."""
    cdef const Gradient* g = <const Gradient*>pointer
    cdef real values[RUN]
    cdef real slopes[RUN]
    cdef Py_ssize_t taps = count_taps(&g.window), terms = g.job.in_channels * taps, index, i
    cdef Py_ssize_t output = task // (terms + 1), term = task % (terms + 1)
    cdef Py_ssize_t channel = output // g.job.out_channels * g.job.in_channels + term // taps
    cdef double total = 0
    cdef Tensor source, target
    cdef Box run
    for index in range(count_runs(&g.whole)):
        run = run_of(&g.whole, index)
        run.start[CHANNEL] = output
        source, target = moved(&g.dy, run.start), planar(slopes, run.count, RUN)
        primitives.copy(&target, &source, run.count)
        if term < terms:
            read_tap(values, &g.x, &g.window, &run, channel, term % taps)
        for i in range(run.count[WIDTH]):
            total += slopes[i] * values[i] if term < terms else slopes[i]
    values[0], run.count[WIDTH] = total, 1
    source, target = constant(values), g.dw if term < terms else g.dbias
    target.data += output * target.step[BATCH] + term * target.step[CHANNEL]
    primitives.copy(&target, &source, run.count)


def weights(Job job, Box whole, window, target, x, dy, bytes axes, dw, dbias):
    """Compute the five-dimensional, C-ordered `dw` and `dbias`. Nothing is checked here."""
    cdef Gradient g
    cdef Team team
    g.job, g.whole = job, whole
    read_window(window, &g.window)
    read_tensor(x, axes, &g.x)
    read_tensor(dy, axes, &g.dy)
    read_tensor(dw.reshape(len(dw), -1), bytes([BATCH, CHANNEL]), &g.dw)
    read_tensor(dbias, bytes(range(AXES)), &g.dbias)
    read_team(target, &team)
    spread(weight_task, &g, dw.size + dbias.size, &team)
