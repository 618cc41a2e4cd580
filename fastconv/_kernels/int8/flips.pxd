# The weights of the flipped tile, which makes exact sums with x86's saturating multiply of bytes.
#
# That instruction adds two products in 16 bits, which can saturate only if |w0 + w1| > 128. But
# w * x = -w * (255 - x) + 255 * w, and 255 - x is x ^ 255. So such a pair has one weight negated, and a mask flips
# that byte of the input. The sums of 255 * w are part of the start.
#
# A panel is a `FlipHeader`; a vector of those sums for each vector of columns; the steps, each of which is its
# vectors of weights and then its masks; the weights of the extra steps; and an `ExtraStep` for each of them.
# An extra step has no mask. It holds the second weight of each pair that no mask suits.

from libc.stdint cimport int32_t

from fastconv._kernels.simd cimport LANES

cdef enum:
    HEADER_WORDS = 16

cdef struct FlipHeader:
    int32_t masks  # of a step: two vectors share one, unless that leaves too many extra steps
    int32_t extras

cdef struct ExtraStep:
    int32_t tap, word


cdef inline Py_ssize_t steps_at(Py_ssize_t vectors) noexcept nogil:
    """In words, like the next."""
    return HEADER_WORDS + vectors * LANES


cdef inline Py_ssize_t extras_at(Py_ssize_t vectors, Py_ssize_t masks, Py_ssize_t steps) noexcept nogil:
    return steps_at(vectors) + steps * (vectors + masks) * LANES
