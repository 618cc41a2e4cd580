# variants: float32 float64
"""The weight gradient, one run of one row of dy at a time, with nothing but the stack."""

from fastconv._kernels.conv.row_runs cimport RUN, GroupChannels, count_runs, read_tap, run_of
from fastconv._kernels.primitives.copy cimport constant, planar
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.partition cimport read_window
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport AXES, CHANNEL, WIDTH, Box, Tensor, moved
from fastconv._kernels.runtime.window cimport Window, count_taps
from fastconv._kernels.simd cimport real

cdef Primitives primitives = primitives_of(__name__)

cdef struct Gradient:
    GroupChannels group
    Window window
    Box whole  # of dy, with one channel


cdef void weight_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    """Sum one weight over all of dy. The term after an output channel's last is its bias."""
    cdef const Gradient* g = <const Gradient*>params
    cdef real values[RUN]
    cdef real slopes[RUN]
    cdef Py_ssize_t taps = count_taps(&g.window), terms = g.group.in_channels * taps, index, i
    cdef Py_ssize_t output = task // (terms + 1), term = task % (terms + 1)
    cdef Py_ssize_t channel = output // g.group.out_channels * g.group.in_channels + term // taps
    cdef double total = 0
    cdef Tensor source, target
    cdef Box run
    for index in range(count_runs(&g.whole)):
        run = run_of(&g.whole, index)
        run.start[CHANNEL] = output
        source, target = moved(&args[1], run.start), planar(slopes, run.count, RUN)
        primitives.copy(&target, &source, run.count)
        if term < terms:
            read_tap(primitives.stage, values, &args[0], &g.window, &run, channel, term % taps)
        for i in range(run.count[WIDTH]):
            total += slopes[i] * values[i] if term < terms else slopes[i]
    values[0], run.count[WIDTH] = total, 1
    source, target = constant(values), args[2 if term < terms else 3]
    target.data += output * target.step[0] + term * target.step[WIDTH]
    primitives.copy(&target, &source, run.count)


def kernel(GroupChannels group, window, pixels):
    """A task for each weight and each bias. Its args are x, dy, dw with five axes in C order, and dbias."""
    cdef Kernel result = new_kernel(weight_task, NULL, sizeof(Gradient))
    cdef Gradient* g = <Gradient*>result.data
    cdef int axis
    g.group = group
    read_window(result, &g.window, window)
    for axis in range(AXES):
        result.put(&g.whole.count[axis], pixels[axis])
    return result
