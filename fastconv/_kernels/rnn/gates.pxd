# The activations of the recurrent cells. They lie on the path from one step to the next, so in float32 they
# work in base 2, with a short polynomial. Both keep a NaN, and reach their limits exactly.

from fastconv._kernels.simd cimport vmath
from fastconv._kernels.simd cimport REAL_BYTES, at_least, at_most, power_from_biased, splat, vec

cdef struct Power:
    # scale * (1 + slope * rest), where the scale is a power of two.
    vec scale, slope, rest


cdef inline void twos_to(int count, const vec* x, double factor, Power* powers) noexcept nogil:
    """2 ** (factor * x), for an exponent that rounds to -127 (which gives 0) up to 128 (infinity).

    The steps of `count` vectors alternate, so that the CPU overlaps their chains.
    """
    # (2 ** r - 1) / r, interpolated at the Chebyshev points of [-1/2, 1/2]: right to 1.3e-8.
    cdef const double* fit = [0.000154531629, 0.00133908634, 0.00961808256, 0.0555035711, 0.240226508, 0.693147188]
    cdef vec biased, shift = splat(8388608 + 127)  # adding it rounds to a whole number, and biases that
    cdef int i, j
    for j in range(count):
        biased = x[j] * splat(factor) + shift
        powers[j] = Power(power_from_biased(biased), splat(fit[0]), x[j] * splat(factor) - (biased - shift))
    for i in range(1, 6):
        for j in range(count):
            powers[j].slope = powers[j].slope * powers[j].rest + splat(fit[i])


cdef inline Power two_to(vec x, double factor) noexcept nogil:
    cdef Power power
    twos_to(1, &x, factor, &power)
    return power


cdef inline void sigmoids(int count, const vec* x, vec* y) noexcept nogil:
    cdef Power p[8]
    cdef int j
    if REAL_BYTES == 8:
        for j in range(count):
            y[j] = vmath.sigmoid(x[j])
        return
    for j in range(count):
        y[j] = at_most(at_least(x[j], splat(-89)), splat(88))
    twos_to(count, y, -1.4426950408889634, p)
    for j in range(count):
        y[j] = splat(1) / ((p[j].slope * p[j].rest + splat(1)) * p[j].scale + splat(1))


cdef inline vec sigmoid(vec x) noexcept nogil:
    cdef vec y
    sigmoids(1, &x, &y)
    return y


cdef inline vec tanh(vec x) noexcept nogil:
    if REAL_BYTES == 8:
        return vmath.tanh(x)
    cdef Power p = two_to(at_most(at_least(x, splat(-12)), splat(12)), 2 * 1.4426950408889634)
    cdef vec expm1 = p.slope * p.rest * p.scale + (p.scale - splat(1))
    return expm1 / (expm1 + splat(2))
