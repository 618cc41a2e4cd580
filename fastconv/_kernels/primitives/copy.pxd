# The contracts of copy_loops.pyx.

from fastconv._kernels.runtime.tensor cimport AXES, BATCH, CHANNEL, DEPTH, FLOAT32, FLOAT64, HEIGHT, WIDTH, Box, Tensor
from fastconv._kernels.runtime.window cimport Window
from fastconv._kernels.simd cimport REAL_BYTES, real

# Copy `count` cells per axis, with any steps. One side is `real`; the other is converted.
ctypedef void (*copy_t)(const Tensor* target, const Tensor* source, const Py_ssize_t* count) noexcept nogil

# Copy a region of x (see `region_of`) to scratch, laid out as the window says. Zero padding becomes
# `fill[0]`; a NULL `fill` leaves those cells as they are.
ctypedef void (*stage_t)(real* staged, const Tensor* x, const Window* window, const Box* region,
                         const real* fill) noexcept nogil

# The same for cells of `size` bytes, which `move` copies from x and from `fill`.
ctypedef void (*stage_cells_t)(copy_t move, Py_ssize_t size, char* staged, const Tensor* x, const Window* window,
                               const Box* region, const char* fill) noexcept nogil


cdef inline int real_kind() noexcept nogil:
    return FLOAT32 if REAL_BYTES == 4 else FLOAT64


cdef inline bint has_lanes(const Tensor* tensor, int axis, Py_ssize_t count) noexcept nogil:
    """Whether vectors can be loaded from a tensor as it is, along an axis of `count` cells."""
    return tensor.kind == real_kind() and (count == 1 or tensor.step[axis] == REAL_BYTES)


cdef inline Py_ssize_t elements(const Tensor* tensor, int axis) noexcept nogil:
    """A step of a `real` tensor, in elements."""
    return tensor.step[axis] >> (2 if REAL_BYTES == 4 else 3)


cdef inline real* row_of(const Tensor* tensor, Py_ssize_t n, Py_ssize_t d, Py_ssize_t h) noexcept nogil:
    return <real*>(tensor.data + n * tensor.step[BATCH] + d * tensor.step[DEPTH] + h * tensor.step[HEIGHT])


cdef inline Tensor planar(real* data, const Py_ssize_t* count, Py_ssize_t pitch) noexcept nogil:
    """Dense scratch with channels outermost and `pitch` elements to a row."""
    cdef Tensor tensor
    tensor.data, tensor.kind = <char*>data, real_kind()
    tensor.step[WIDTH] = REAL_BYTES
    tensor.step[HEIGHT] = pitch * REAL_BYTES
    tensor.step[DEPTH] = tensor.step[HEIGHT] * count[HEIGHT]
    tensor.step[BATCH] = tensor.step[DEPTH] * count[DEPTH]
    tensor.step[CHANNEL] = tensor.step[BATCH] * count[BATCH]
    return tensor


cdef inline Tensor constant(const real* value) noexcept nogil:
    cdef Tensor tensor
    cdef int axis
    tensor.data, tensor.kind = <char*>value, real_kind()
    for axis in range(AXES):
        tensor.step[axis] = 0
    return tensor


cdef inline Tensor channels_last(real* data, const Py_ssize_t* count, Py_ssize_t pitch) noexcept nogil:
    """Dense scratch with `pitch` elements to a pixel."""
    cdef Tensor tensor
    cdef int axis
    tensor.data, tensor.kind = <char*>data, real_kind()
    tensor.step[CHANNEL] = REAL_BYTES
    pitch *= REAL_BYTES
    for axis in range(AXES - 1, CHANNEL, -1):
        tensor.step[axis] = pitch
        pitch *= count[axis]
    tensor.step[BATCH] = pitch
    return tensor


cdef inline Tensor staged_tensor(real* data, const Window* window) noexcept nogil:
    """The first segment of a staged region."""
    cdef Tensor tensor
    cdef int i
    tensor.data, tensor.kind = <char*>data, real_kind()
    tensor.step[BATCH] = window.batch_step * REAL_BYTES
    tensor.step[CHANNEL] = window.channel_step * REAL_BYTES
    for i in range(3):
        tensor.step[DEPTH + i] = window.axis[i].step * REAL_BYTES
    return tensor


cdef inline Window window_over(const Window* window, const Tensor* x) noexcept nogil:
    """The same geometry, read from a `real` tensor in place of scratch."""
    cdef Window result = window[0]
    cdef int i
    result.batch_step = elements(x, BATCH)
    result.channel_step = elements(x, CHANNEL)
    for i in range(3):
        result.axis[i].segments = result.axis[i].spacing = 1
        result.axis[i].step = elements(x, DEPTH + i)
    return result
