# What pools and their gradients share.

from fastconv._kernels.window cimport Axis


cdef inline Py_ssize_t clipped(const Axis* axis, Py_ssize_t output, Py_ssize_t* count) noexcept nogil:
    """The first input cell of an output's window; `count` gets how many there are."""
    cdef Py_ssize_t at = output * axis.stride - axis.pad, first = max(0, at)
    count[0] = min(at + axis.kernel, axis.size) - first
    return first
