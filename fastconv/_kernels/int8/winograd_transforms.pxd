# Winograd's F(4, 3) in integers, at the points 0, 1, -1, 2, -2 and infinity.
#
# The rows of the weights' transform are scaled to small integers, and the output transform makes up for that. So each
# transformed axis multiplies the result by 24. Inputs of 8 bits and weights of 9 stay within 16 bits at the points.
# The sums wrap freely, and the result is exact if 8 times its size, for each transformed axis, is below 2 ** 31.

from fastconv._kernels.simd cimport ivec
from fastconv._kernels.simd.dots cimport short_vec, word_vec

cdef enum:
    POINTS = 6
    OUTPUTS = 4
    MIDDLE = 128  # is taken off each input, which halves the largest sum


cdef inline void input_points(const short_vec* cells, int step, short_vec* points) noexcept nogil:
    """Of six cells, `step` apart. Only point 1 sees a constant: it gets -6 times that."""
    cdef short_vec even = cells[4 * step] - cells[2 * step], odd = cells[3 * step] - cells[step]
    cdef short_vec far_even = cells[4 * step] - cells[2 * step] * 4, far_odd = cells[3 * step] - cells[step] * 4
    points[0] = (cells[0] - cells[2 * step]) * 4 + even
    points[1], points[2] = far_even + far_odd, far_even - far_odd
    points[3], points[4] = even + (odd + odd), even - (odd + odd)
    points[5] = cells[5 * step] - cells[3 * step] - odd * 4


cdef inline short_vec weight_point(int point, short_vec first, short_vec middle, short_vec last) noexcept nogil:
    if point == 0 or point == 5:
        return last if point else first
    if point < 3:
        return first + last + middle if point == 1 else first + last - middle
    return first + last * 4 + (middle + middle) if point == 3 else first + last * 4 - (middle + middle)


cdef inline void outputs_of(const word_vec* points, int step, word_vec* outputs, int output_step) noexcept nogil:
    cdef word_vec near_sum = (points[step] + points[2 * step]) << 2, near_gap = (points[step] - points[2 * step]) << 2
    cdef word_vec far_sum = points[3 * step] + points[4 * step], far_gap = points[3 * step] - points[4 * step]
    cdef word_vec first = points[0] + points[0] + points[0], last = points[5 * step] + points[5 * step]
    outputs[0] = first + first + far_sum - near_sum
    outputs[output_step] = far_gap + far_gap - near_gap
    outputs[2 * output_step] = (far_sum << 2) - near_sum
    outputs[3 * output_step] = ((far_gap + last + points[5 * step]) << 3) - near_gap


cdef inline word_vec divided(int axes, word_vec scaled) noexcept nogil:
    """By 24 for each axis. The factors are the inverses of 9 and 3, modulo 2 ** 32."""
    if axes == 2:
        return <word_vec>(<ivec>(scaled * 0x38E38E39U) >> 6)
    return <word_vec>(<ivec>(scaled * 0xAAAAAAABU) >> 3)


cdef inline long most_weight(int axes) noexcept nogil:
    """The largest sum of the weights' sizes for which any input gives an exact result."""
    return ((1L << (31 - 3 * axes)) - 1) // MIDDLE
