# Walks a box of outputs in runs of one row, which are short enough for the stack.

from fastconv._kernels.primitives.copy cimport stage_t
from fastconv._kernels.runtime.tensor cimport AXES, CHANNEL, DEPTH, WIDTH, Box, Tensor, ceil_div, pixels_in
from fastconv._kernels.runtime.window cimport Window
from fastconv._kernels.simd cimport real

cdef enum:
    RUN = 256

cdef struct GroupChannels:
    Py_ssize_t in_channels, out_channels


cdef inline Py_ssize_t count_runs(const Box* box) noexcept nogil:
    return pixels_in(box) // box.count[WIDTH] * box.count[CHANNEL] * ceil_div(box.count[WIDTH], RUN)


cdef inline Box run_of(const Box* box, Py_ssize_t index) noexcept nogil:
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


cdef inline void read_tap(stage_t stage, real* values, const Tensor* x, const Window* window, const Box* run,
                          Py_ssize_t channel, Py_ssize_t tap) noexcept nogil:
    """What one tap of one channel meets for each output of a run."""
    cdef Box region = run[0]
    cdef real zero = 0
    cdef int i
    region.start[CHANNEL] = channel
    for i in range(2, -1, -1):
        region.start[DEPTH + i] = (run.start[DEPTH + i] * window.axis[i].stride - window.axis[i].pad
                                   + tap % window.axis[i].kernel * window.axis[i].dilation)
        tap //= window.axis[i].kernel
    stage(values, x, window, &region, &zero)
