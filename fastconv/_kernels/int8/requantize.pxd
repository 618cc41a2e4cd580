# The contracts of requantize.pyx: how bytes reach an integer tile, and how its sums reach y.

from libc.stdint cimport int32_t

from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.tensor cimport AXES, Box
from fastconv._kernels.runtime.window cimport Window
from fastconv._kernels.simd cimport real

cdef enum:
    # What becomes of the sums. `_solvers.integer_packs` has the same numbers.
    EXACT = 0      # y is int32
    BYTES = 1      # they are scaled and rounded to bytes in one step
    REALS = 2      # they are scaled, and go through the post-ops
    QUANTIZED = 3  # the same, and then they are multiplied by `factor` and rounded to bytes

    HEADER = 16    # words of a `Table` before its rows
    OVERHANG = 64  # the rows that run along channels start again after the last, for this many

cdef struct Table:
    # A step's `bias`. Three rows follow: the int32 start of each packed lane's sum, which cancels the
    # input's zero point; then each output channel's multiplier, and then its offset.
    int32_t mode, lanes, channels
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


cdef inline const real* starts_of(const Call* call) noexcept nogil:
    return <const real*>call.bias + HEADER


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
