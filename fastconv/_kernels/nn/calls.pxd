# For steps that find their own boxes, and use the epilogue of box kernels.

from fastconv._kernels.runtime.boxes cimport Call, Operands, Post, read_operands
from fastconv._kernels.runtime.tensor cimport AXES, Tensor, View

cdef struct WholeCall:
    # A call on all of y, with what it points to.
    Call call
    Post post
    View view


cdef inline const Call* read_call(WholeCall* whole, const Operands* operands, const Tensor* args) noexcept nogil:
    cdef int axis
    read_operands(operands, args, &whole.call, &whole.post)
    for axis in range(AXES):
        whole.view.origin[axis], whole.view.scale[axis], whole.view.along[axis] = 0, 1, axis
    whole.call.view = &whole.view
    return &whole.call


cdef inline Py_ssize_t share_start(Py_ssize_t part, Py_ssize_t parts, Py_ssize_t total) noexcept nogil:
    """Where one of `parts` even shares starts. The larger ones come first."""
    return part * (total // parts) + min(part, total % parts)
