# Memory that a kernel will need soon, and that the GEMM tile fetches into L2 while it multiplies.

from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.tensor cimport AXES, CHANNEL, DEPTH, Box, Tensor, moved
from fastconv._kernels.runtime.window cimport Window

cdef struct Prefetch:
    # A stack of runs of bytes. They are only hints, and may lie outside any array.
    int count
    size_t start[2]
    size_t end[2]


cdef inline void fetch_later(Prefetch* ahead, const Tensor* tensor, const Box* box, Py_ssize_t itemsize) noexcept nogil:
    """Push a box, unless it is scattered. At most two fit."""
    cdef Py_ssize_t span = itemsize, size = itemsize
    cdef int axis
    for axis in range(AXES):
        if tensor.step[axis] < 0 or box.count[axis] <= 0:
            return
        span += (box.count[axis] - 1) * tensor.step[axis]
        size *= box.count[axis]
    if 2 * span <= 3 * size:
        ahead.start[ahead.count] = <size_t>moved(tensor, box.start).data
        ahead.end[ahead.count] = ahead.start[ahead.count] + span
        ahead.count += 1


cdef inline Box input_of(const Window* window, const Box* outputs) noexcept nogil:
    """The cells from the first to the last that a box of outputs reads, less padding. It may be empty."""
    cdef Box box = outputs[0]
    cdef Py_ssize_t first, end
    cdef int i
    for i in range(3):
        first = outputs.start[DEPTH + i] * window.axis[i].stride - window.axis[i].pad
        end = (first + (outputs.count[DEPTH + i] - 1) * window.axis[i].stride
               + (window.axis[i].kernel - 1) * window.axis[i].dilation + 1)
        box.start[DEPTH + i] = max(0, min(first, window.axis[i].size))
        box.count[DEPTH + i] = max(0, min(end, window.axis[i].size) - box.start[DEPTH + i])
    return box


cdef inline void fetch_next_input(Prefetch* ahead, const Call* call, const Box* outputs, Py_ssize_t first_channel,
                                  Py_ssize_t channels, Py_ssize_t itemsize) noexcept nogil:
    """Push as much of x as this box reads, from where the thread is heading."""
    cdef Box inputs = input_of(call.window, outputs)
    cdef int top = ahead.count
    cdef size_t shift
    inputs.start[CHANNEL], inputs.count[CHANNEL] = first_channel, channels
    if call.direction:
        fetch_later(ahead, &call.x, &inputs, itemsize)
    if ahead.count > top:
        shift = (ahead.end[top] - ahead.start[top]) * call.direction
        ahead.start[top] += shift
        ahead.end[top] += shift
