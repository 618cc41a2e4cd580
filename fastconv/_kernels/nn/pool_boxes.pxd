# What the forward kernels of pools share.

from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport INFINITY

from fastconv._kernels.nn.pool_sums cimport CHAIN, HEADROOM, WindowCells
from fastconv._kernels.nn.pooling cimport ZEROS_ARG, Counted, clipped
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.tensor cimport CHANNEL, DEPTH, HEIGHT, Box, Tensor
from fastconv._kernels.runtime.window cimport Axis, Window
from fastconv._kernels.simd cimport (
    REAL_BYTES, absolute, at_least, at_most, less, load_some, real, select, splat, store_some, vec,
)

cdef enum:
    VECTORS = 4

cdef struct PoolParams:
    bint largest    # or the mean
    bint winners    # in place of the largest value, its number among the window's cells
    bint in_place   # x is read where it is
    bint piecewise  # windows are too large to stage whole
    bint stepping   # along a line, outputs are computed one at a time
    Counted counted
    Py_ssize_t rows, pitch                    # lines that are reduced at a time, and the elements of each
    Py_ssize_t staged, lines, columns, sums   # byte offsets in scratch

cdef struct Mean:
    # A box in which a sum has overflowed is summed again, with the terms scaled down.
    bint again
    real scale
    real divisor
    const real* columns  # or NULL: a further factor of the divisor for each output of a line
    const real* zeros    # or NULL


cdef inline void store_mean(const Mean* mean, real* y, vec value, Py_ssize_t count) noexcept nogil:
    """The second time, replace only what is not finite, so that no bit depends on the rest of the box."""
    cdef vec first, most = splat(FLT_MAX if REAL_BYTES == 4 else DBL_MAX)
    if mean.again:
        first = load_some(y, count)
        value = select(less(absolute(value), splat(INFINITY)),
                       at_most(at_least(value * splat(HEADROOM), -most), most), value)
        value = select(less(absolute(first), splat(INFINITY)), first, value)
    store_some(y, value, count)


cdef inline Mean mean_of(const Call* call, const Box* box, bint again) noexcept nogil:
    cdef Mean mean
    mean.again, mean.scale, mean.columns = again, 1.0 / HEADROOM if again else 1, NULL
    mean.zeros = <const real*>call.own[<int>ZEROS_ARG].data
    if mean.zeros != NULL:
        mean.zeros += box.start[CHANNEL]
    return mean


cdef inline bint is_general(const Mean* mean, const Window* window) noexcept nogil:
    """Whether a mean takes more than two short sums and a division. Kernels pass it on as a literal."""
    return (mean.again or mean.columns != NULL or mean.zeros != NULL or window.axis[2].kernel > CHAIN
            or <double>window.axis[0].kernel * window.axis[1].kernel > CHAIN)


cdef inline Box input_of(const Window* window, const Box* outputs) noexcept nogil:
    """What a box of outputs reads, less the padding."""
    cdef Box region = outputs[0]
    cdef const Axis* axis
    cdef Py_ssize_t first, end
    cdef int i
    for i in range(3):
        axis = &window.axis[i]
        first = outputs.start[DEPTH + i] * axis.stride - axis.pad
        end = first + (outputs.count[DEPTH + i] - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1
        region.start[DEPTH + i] = max(0, first)
        region.count[DEPTH + i] = max(0, min(end, axis.size) - max(0, first))
    return region


cdef inline const char* rows_of(const Window* window, const Tensor* x, const Box* region, Py_ssize_t d, Py_ssize_t h,
                                WindowCells* cells) noexcept nogil:
    """The first input row of output row (d, h). `x` starts at `region`."""
    d = clipped(&window.axis[0], d, &cells.depth) - region.start[DEPTH]
    h = clipped(&window.axis[1], h, &cells.height) - region.start[HEIGHT]
    return x.data + d * x.step[DEPTH] + h * x.step[HEIGHT]
