# The contracts of requantize_loops.pyx: how bytes reach an integer tile, and how its sums reach y.

from libc.stdint cimport int32_t

from fastconv._kernels.int8.tile cimport Rounding
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.tensor cimport AXES, CHANNEL, INT8, Box
from fastconv._kernels.runtime.window cimport Window
from fastconv._kernels.simd cimport real

cdef enum:
    # What becomes of the sums.
    EXACT      # y is int32
    SATURATED  # the same, after an int32 offset that may take them past its range
    BYTES      # they are scaled and rounded to bytes in one step
    REALS      # they are scaled, and go through the post-ops
    QUANTIZED  # the same, and then they are multiplied by `factor` and rounded to bytes

cdef enum:
    OVERHANG = 64  # a row of multipliers or offsets starts again after its last channel, for this many

cdef struct Requantization:
    # An integer kernel's bias is the int32 start of each packed lane's sum, which cancels the input's zero point.
    # Its own args are this, the multipliers and the offsets. Those have a row for each channel of y at which a
    # section's view starts, with a float32 for each channel of that view.
    int32_t mode, channels
    int32_t x_zero  # as x holds it
    int32_t x_flip  # 128 if x and the tile's terms differ in signedness, else 0
    int32_t y_zero, low, high  # counted from y's least value
    float factor

# Copy a region of x to scratch as the tile's terms, each of `size` bytes, with the zero point for padding.
# The window counts cells, and `cells` are enough for the largest region. Whole vectors past them are touched.
ctypedef void (*stage_terms_t)(const Call* call, char* staged, Py_ssize_t size, Py_ssize_t cells,
                               const Window* window, const Box* region) noexcept nogil

# Take the sums of a box to y. They are channels-last, with `pitch` to a row, and are overwritten. Four
# vectors past them are read.
ctypedef void (*deliver_t)(const Call* call, const Box* box, real* sums, Py_ssize_t pitch) noexcept nogil


cdef inline const Requantization* requantization_of(const Call* call) noexcept nogil:
    return <const Requantization*>call.own[0].data


cdef inline const real* multipliers_of(const Call* call) noexcept nogil:
    return <const real*>(call.own[1].data + call.view.origin[CHANNEL] * call.own[1].step[0])


cdef inline const real* offsets_of(const Call* call) noexcept nogil:
    return <const real*>(call.own[2].data + call.view.origin[CHANNEL] * call.own[2].step[0])


cdef inline Rounding rounding_of(const Call* call, Py_ssize_t channel) noexcept nogil:
    """From a channel on. It has no multipliers unless tiles can store y's bytes themselves."""
    cdef const Requantization* table = requantization_of(call)
    if table.mode != BYTES or call.y.step[CHANNEL] != 1:
        return Rounding(NULL, NULL, 0, 0, 0, 0)
    return Rounding(multipliers_of(call) + channel, offsets_of(call) + channel, table.y_zero, table.low, table.high,
                    128 * (call.y.kind == INT8))


cdef inline void first_part(const Box* box, const Py_ssize_t* most, Box* part) noexcept nogil:
    cdef int axis
    for axis in range(AXES):
        part.start[axis], part.count[axis] = box.start[axis], min(most[axis], box.count[axis])


cdef inline bint next_part(const Box* box, const Py_ssize_t* most, const int* order, Box* part) noexcept nogil:
    """Move on to the next piece of a box. `order` has the axes, the fastest first."""
    cdef Py_ssize_t left
    cdef int i, axis
    for i in range(AXES):
        axis = order[i]
        part.start[axis] += most[axis]
        left = box.start[axis] + box.count[axis] - part.start[axis]
        if left > 0:
            part.count[axis] = min(most[axis], left)
            return True
        part.start[axis], part.count[axis] = box.start[axis], min(most[axis], box.count[axis])
    return False
