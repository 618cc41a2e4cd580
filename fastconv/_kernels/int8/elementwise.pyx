# variants: float32
"""Elementwise steps that end in bytes, in one pass. They give the very bits of the post-ops that they stand for.

Every array is dense along the width.
"""

from libc.math cimport INFINITY
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memset

from fastconv._kernels.int8.tile cimport Rounding, rounded
from fastconv._kernels.runtime.boxes cimport BoundPostOp, Call, post_op
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport AXES, FLOAT32, INT8, WIDTH, Box, Tensor, moved, pixels_in
from fastconv._kernels.simd cimport LANES, at_least, at_most, is_nan, load, real, select, settled, splat, vec
from fastconv._kernels.simd.dots cimport VECTOR_BYTES, store_bytes, sums_to_reals, widened, word_vec

cdef enum:
    # What is done to x before it is rounded.
    REAL, SCALED, ADDED, MULTIPLIED

cdef struct RequantizeParams:
    # Where these lie among the post-ops, or -1. Those of a float32 x are -1 but for the clip. DIV and QUANTIZE follow.
    int zero, scale, other, clip
    bint multiplies

cdef struct Dequantization:
    # Of bytes that are made unsigned by `flip`.
    int flip
    real offset, scale

cdef struct Numbers:
    Dequantization x, other
    real low, high, divisor
    Rounding rounding


cdef inline vec dequantized(const char* p, const Dequantization* own) noexcept nogil:
    cdef word_vec values = widened(p, 1) ^ <unsigned int>own.flip
    return settled((sums_to_reals(<vec>values) + splat(own.offset)) * splat(own.scale))


cdef inline void round_vector(int kind, const Numbers* numbers, const char* x, const char* other,
                              char* y) noexcept nogil:
    cdef vec reals[4]
    cdef vec value
    cdef int i
    for i in range(4):
        value = load(<const real*>x + i * LANES) if kind == REAL else dequantized(x + i * LANES, &numbers.x)
        if kind == ADDED:
            value += dequantized(other + i * LANES, &numbers.other)
        elif kind == MULTIPLIED:
            value *= dequantized(other + i * LANES, &numbers.other)
        value = at_most(at_least(value / splat(numbers.divisor), splat(numbers.low)), splat(numbers.high))
        reals[i] = select(is_nan(value), splat(0), value)
    store_bytes(y, rounded(&numbers.rounding, reals))


cdef inline void round_row(int kind, const Numbers* shared, const char* x, const char* other, char* y,
                           Py_ssize_t count) noexcept nogil:
    """The last elements go through buffers, since y may be x."""
    cdef Numbers numbers = shared[0]
    cdef char buffers[3][4 * VECTOR_BYTES]
    cdef Py_ssize_t i = 0, size = 4 if kind == REAL else 1
    while i + VECTOR_BYTES <= count:
        round_vector(kind, &numbers, x + i * size, other + i, y + i)
        i += VECTOR_BYTES
    if i < count:
        memset(buffers, 0, sizeof(buffers))
        memcpy(buffers[0], x + i * size, (count - i) * size)
        if kind > SCALED:
            memcpy(buffers[1], other + i, count - i)
        round_vector(kind, &numbers, buffers[0], buffers[1], buffers[2])
        memcpy(y + i, buffers[2], count - i)


cdef inline char* row_of(const Tensor* corner, const Box* box, Py_ssize_t row) noexcept nogil:
    cdef char* at = corner.data
    cdef int axis
    for axis in range(AXES - 2, -1, -1):
        if row < box.count[axis]:
            return at + row * corner.step[axis]
        at, row = at + row % box.count[axis] * corner.step[axis], row // box.count[axis]
    return at


cdef inline Py_ssize_t count_rows(const Box* box) noexcept nogil:
    return pixels_in(box) * box.count[1] // box.count[WIDTH]


cdef inline Dequantization dequantization(int kind, double offset, double scale) noexcept nogil:
    return Dequantization(128 * (kind == INT8), offset - 128 * (kind == INT8), scale)


cdef void requantize_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    """Dividing keeps the order of numbers, so the clip's bounds are divided too."""
    cdef const RequantizeParams* job = <const RequantizeParams*>call.job
    cdef Tensor x = moved(&call.x, box.start), y = moved(&call.y, box.start), other = x
    cdef BoundPostOp op
    cdef Numbers numbers
    cdef Py_ssize_t row, count = box.count[WIDTH]
    cdef int flip = 128 * (y.kind == INT8)
    cdef real low = -INFINITY, high = INFINITY
    numbers.x = dequantization(x.kind, 0 if job.zero < 0 else post_op(call.post, job.zero).beta,
                               1 if job.scale < 0 else post_op(call.post, job.scale).beta)
    if job.other >= 0:
        op = post_op(call.post, job.other)
        other = moved(&op.operand, box.start)
        numbers.other = dequantization(other.kind, -op.alpha, op.beta)
    if job.clip >= 0:
        low, high = post_op(call.post, job.clip).alpha, post_op(call.post, job.clip).beta
    numbers.divisor = post_op(call.post, call.post.count - 2).beta
    numbers.low = min(max(low / numbers.divisor, <real>-512), <real>512)
    numbers.high = min(max(high / numbers.divisor, <real>-512), <real>512)
    numbers.rounding = Rounding(NULL, NULL, <int>post_op(call.post, call.post.count - 1).alpha + flip, 0, 255, flip)
    for row in range(count_rows(box)):
        if x.kind == FLOAT32:
            round_row(REAL, &numbers, row_of(&x, box, row), x.data, row_of(&y, box, row), count)
        elif job.other < 0:
            round_row(SCALED, &numbers, row_of(&x, box, row), x.data, row_of(&y, box, row), count)
        elif job.multiplies:
            round_row(MULTIPLIED, &numbers, row_of(&x, box, row), row_of(&other, box, row), row_of(&y, box, row), count)
        else:
            round_row(ADDED, &numbers, row_of(&x, box, row), row_of(&other, box, row), row_of(&y, box, row), count)


def requantize(RequantizeParams job):
    return box_kernel(requantize_block, &job, sizeof(job))


cdef void lookup_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef Tensor x = moved(&call.x, box.start), y = moved(&call.y, box.start)
    cdef const uint8_t* table = <const uint8_t*>call.weights
    cdef const uint8_t* source
    cdef uint8_t* target
    cdef uint8_t found[8]
    cdef Py_ssize_t row, i, count = box.count[WIDTH]
    cdef int j
    for row in range(count_rows(box)):
        source, target = <const uint8_t*>row_of(&x, box, row), <uint8_t*>row_of(&y, box, row)
        for i in range(count // 8):
            for j in range(8):
                found[j] = table[source[8 * i + j]]
            memcpy(target + 8 * i, found, 8)
        for i in range(count // 8 * 8, count):
            target[i] = table[source[i]]


def lookup():
    """Its weights are the result for each of the 256 bytes."""
    return box_kernel(lookup_block, NULL, 0)
