# The activations of the recurrent cells. They lie on the path from one step to the next, so in float32 they
# work in base 2, with a short polynomial. Both keep a NaN, and reach their limits exactly.

from fastconv._kernels.simd cimport vmath
from fastconv._kernels.simd cimport REAL_BYTES, at_least, at_most, power_from_biased, splat, vec

cdef struct Power:
    # scale * (1 + slope * rest), where the scale is a power of two.
    vec scale, slope, rest


cdef inline Power two_to(vec x, double factor) noexcept nogil:
    """2 ** (factor * x), for an exponent that rounds to -127 (which gives 0) up to 128 (infinity)."""
    cdef vec shift = splat(8388608 + 127)  # adding it rounds to a whole number, and biases that
    cdef vec biased = x * splat(factor) + shift
    cdef vec r = x * splat(factor) - (biased - shift)
    # (2 ** r - 1) / r, interpolated at the Chebyshev points of [-1/2, 1/2]: right to 1.3e-8.
    cdef vec slope = splat(0.000154531629) * r + splat(0.00133908634)
    slope = (slope * r + splat(0.00961808256)) * r + splat(0.0555035711)
    slope = (slope * r + splat(0.240226508)) * r + splat(0.693147188)
    return Power(power_from_biased(biased), slope, r)


cdef inline vec sigmoid(vec x) noexcept nogil:
    if REAL_BYTES == 8:
        return vmath.sigmoid(x)
    cdef Power p = two_to(at_most(at_least(x, splat(-89)), splat(88)), -1.4426950408889634)
    return splat(1) / ((p.slope * p.rest + splat(1)) * p.scale + splat(1))


cdef inline vec tanh(vec x) noexcept nogil:
    if REAL_BYTES == 8:
        return vmath.tanh(x)
    cdef Power p = two_to(at_most(at_least(x, splat(-12)), splat(12)), 2 * 1.4426950408889634)
    cdef vec expm1 = p.slope * p.rest * p.scale + (p.scale - splat(1))
    return expm1 / (expm1 + splat(2))
