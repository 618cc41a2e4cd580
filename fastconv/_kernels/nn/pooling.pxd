# What pools and their gradients share: the cells of a window, and what its mean is divided by.

from fastconv._kernels.runtime.tensor cimport ceil_div
from fastconv._kernels.runtime.window cimport Axis, Window

cdef enum:
    # The own args of a pool. For the mean of quantized values, each channel's zero point; and the workspace of pieces.
    ZEROS_ARG, PARTIALS_ARG

cdef struct Counted:
    # Along each axis, a mean counts so many cells of padding before and after the input.
    Py_ssize_t before[3]
    Py_ssize_t after[3]
    bint all  # no window has a cell beyond them


cdef inline Py_ssize_t clipped(const Axis* axis, Py_ssize_t output, Py_ssize_t* count) noexcept nogil:
    """The first input cell of an output's window; `count` gets how many there are."""
    cdef Py_ssize_t at = output * axis.stride - axis.pad, first = max(0, at), skipped
    if axis.dilation == 1:
        count[0] = max(0, min(at + axis.kernel, axis.size) - first)
        return first
    skipped = ceil_div(first - at, axis.dilation)
    count[0] = max(0, min(axis.kernel, ceil_div(axis.size - at, axis.dilation)) - skipped)
    return at + skipped * axis.dilation


cdef inline Py_ssize_t counted_along(const Counted* counted, const Window* window, int i,
                                     Py_ssize_t output) noexcept nogil:
    """The factor that spatial axis `i` gives an output's divisor. It is 1 for a window that counts no cell."""
    cdef const Axis* axis = &window.axis[i]
    cdef Py_ssize_t at = output * axis.stride - axis.pad
    if counted.all:
        return axis.kernel
    return max(1, min(at + axis.kernel, axis.size + counted.after[i]) - max(at, -counted.before[i]))


cdef inline double counted_rows(const Counted* counted, const Window* window, Py_ssize_t d,
                                Py_ssize_t h) noexcept nogil:
    return <double>counted_along(counted, window, 0, d) * counted_along(counted, window, 1, h)
