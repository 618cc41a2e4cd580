# Elementary functions on vectors, in either type. All keep a NaN and handle infinities.

from libc.math cimport INFINITY, NAN

from fastconv._kernels.simd cimport (
    REAL_BYTES, absolute, at_least, at_most, copy_sign, equal, exponent, less, mantissa, nearest,
    power_of_two, select, splat, vec,
)


cdef inline vec expm1_near_zero(vec r) noexcept nogil:
    """exp(r) - 1 for abs(r) <= log(2) / 2, by its Taylor series."""
    cdef int terms = 7 if REAL_BYTES == 4 else 13
    cdef double coefficient = 1
    cdef int i
    for i in range(terms):
        coefficient /= i + 1
    cdef vec total = splat(coefficient)
    for i in range(terms - 2):
        coefficient *= terms - i
        total = total * r + splat(coefficient)
    return total * (r * r) + r


cdef inline vec halvings(vec x) noexcept nogil:
    return nearest(x * splat(1.4426950408889634))


cdef inline vec remainder(vec x, vec n) noexcept nogil:
    """x - n * log(2). The logarithm comes in two parts, the first of which multiplies exactly."""
    return (x - n * splat(0.693359375)) + n * splat(2.1219444005469058e-4)


cdef inline vec exp(vec x) noexcept nogil:
    cdef vec limit = splat(104 if REAL_BYTES == 4 else 746)  # exp(-limit) rounds to 0
    x = at_most(at_least(x, -limit), limit)
    cdef vec n = halvings(x)
    cdef vec half = nearest(n * splat(0.5))  # two factors reach both denormals and the largest numbers
    cdef vec rest = select(equal(x, -limit), splat(0), power_of_two(n - half))  # an underflow would be slow
    return (expm1_near_zero(remainder(x, n)) + splat(1)) * power_of_two(half) * rest


cdef inline vec expm1_negative(vec x) noexcept nogil:
    """exp(x) - 1 for x <= 0."""
    x = at_least(x, splat(-40))
    cdef vec n = halvings(x)
    cdef vec scale = power_of_two(n)
    return expm1_near_zero(remainder(x, n)) * scale + (scale - splat(1))


cdef inline vec exp_negative(vec x) noexcept nogil:
    """exp(x) for x <= 0, with 0 in place of denormal results."""
    x = at_least(x, splat(-88 if REAL_BYTES == 4 else -709))
    cdef vec n = halvings(x)
    cdef vec scale = power_of_two(n)
    return expm1_near_zero(remainder(x, n)) * scale + scale


cdef inline vec sigmoid(vec x) noexcept nogil:
    cdef vec small = exp_negative(-absolute(x))
    return select(less(x, splat(0)), small, splat(1)) / (splat(1) + small)


cdef inline vec tanh(vec x) noexcept nogil:
    cdef vec m = expm1_negative(splat(-2) * absolute(x))
    return copy_sign(m / (splat(2) + m), x)


cdef inline vec twice_atanh(vec s) noexcept nogil:
    """log((1 + s) / (1 - s)) for abs(s) <= 1/3, by its Taylor series."""
    cdef int terms = 7 if REAL_BYTES == 4 else 17
    cdef vec total = splat(2.0 / (2 * terms - 1))
    cdef vec square = s * s + splat(1e-30)  # too little to count, but a fused sum then never underflows
    cdef int i
    for i in range(1, terms):
        total = total * square + splat(2.0 / (2 * (terms - i) - 1))
    return total * s


cdef inline vec log1p_unit(vec x) noexcept nogil:
    """log(1 + x) for x in [-1/2, 1]."""
    return twice_atanh(x / (splat(2) + x))


cdef inline vec log(vec x) noexcept nogil:
    cdef vec shift = select(less(x, splat(1e-30)), splat(60), splat(0))  # makes denormals normal
    cdef vec normal = x * power_of_two(shift)
    cdef vec m = mantissa(normal)
    cdef vec carry = select(less(splat(1.4142135623730951), m), splat(1), splat(0))
    cdef vec n = exponent(normal) - shift + carry
    cdef vec result = log1p_unit(m - splat(0.5) * carry * m - splat(1)) + n * splat(0.6931471805599453)
    result = select(less(x, splat(INFINITY)), result, x)
    result = select(equal(x, splat(0)), splat(-INFINITY), result)
    return select(less(x, splat(0)), splat(NAN), result)
