# variants: float32 float64
"""Adds cells of a padded gradient to the cells that the padding repeated."""

from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport AXES, BATCH, Tensor
from fastconv._kernels.runtime.walk cimport Walk, next_plane, start_walk
from fastconv._kernels.runtime.window cimport CIRCULAR, REFLECT, REPLICATE
from fastconv._kernels.simd cimport REAL_BYTES, real

cdef struct Fold:
    int axis, mode
    Py_ssize_t count[AXES]  # of the border
    Py_ssize_t size         # of the whole axis, without padding
    Py_ssize_t first, held  # the cells of it that the target has
    # Cell `window * taps + tap` of the border lies at `origin + window * stride + tap * dilation`.
    Py_ssize_t origin, taps, stride, dilation


cdef inline Py_ssize_t source_of(Py_ssize_t at, Py_ssize_t size, int mode) noexcept nogil:
    if mode == REPLICATE or size == 1:
        return min(max(at, 0), size - 1)
    cdef Py_ssize_t period = size if mode == CIRCULAR else 2 * size - (2 if mode == REFLECT else 0)
    at = (at % period + period) % period
    return at if at < size else period - at - (0 if mode == REFLECT else 1)


cdef inline void add_plane(Py_ssize_t step, const Walk* walk) noexcept nogil:
    cdef Py_ssize_t row, i
    cdef real* target
    cdef const real* source
    for row in range(walk.count[1]):
        target, source = <real*>(walk.a + row * walk.a_step[1]), <const real*>(walk.b + row * walk.b_step[1])
        for i in range(walk.count[0]):
            target[i * step] += source[i * step]


cdef void fold_image(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef Fold fold = (<const Fold*>params)[0]
    cdef Py_ssize_t cells = fold.count[fold.axis], step = args[0].step[fold.axis], image = task * args[0].step[BATCH]
    cdef Py_ssize_t cell, at
    cdef Tensor target = args[0], border = args[1]
    cdef Walk walk
    cdef bint more
    fold.count[BATCH] = fold.count[fold.axis] = 1
    for cell in range(cells):
        at = fold.origin + cell // fold.taps * fold.stride + cell % fold.taps * fold.dilation
        at = source_of(at, fold.size, fold.mode) - fold.first
        if 0 <= at < fold.held:
            target.data, border.data = args[0].data + image + at * step, args[1].data + image + cell * step
            more = start_walk(&walk, &target, &border, fold.count, REAL_BYTES)
            while more:
                if walk.a_step[0] == REAL_BYTES:
                    add_plane(1, &walk)
                else:
                    add_plane(walk.a_step[0] // REAL_BYTES, &walk)
                more = next_plane(&walk)


def kernel(int axis, int mode, count, size, first, held, origin, Py_ssize_t taps, Py_ssize_t stride,
           Py_ssize_t dilation):
    """A task for each image. Its args are the target and the border: parts of one `real` tensor."""
    cdef Kernel result = new_kernel(fold_image, NULL, sizeof(Fold))
    cdef Fold* fold = <Fold*>result.data
    cdef int i
    fold.axis, fold.mode, fold.taps, fold.stride, fold.dilation = axis, mode, taps, stride, dilation
    for i in range(AXES):
        result.put(&fold.count[i], count[i])
    result.put(&fold.size, size)
    result.put(&fold.first, first)
    result.put(&fold.held, held)
    result.put(&fold.origin, origin)
    return result
