# The values of the opcodes that only networks use. Special values are as in NumPy, and errors are a few ulps.

from libc.math cimport INFINITY, cos, pow, sin

from fastconv._kernels.primitives.activations cimport Opcode, normal_tail, polynomial, quick_power
from fastconv._kernels.simd cimport (
    LANES, REAL_BYTES, absolute, any_lane, at_least, at_most, copy_sign, equal, exponent, ivec, less, less_equal, load,
    mantissa, nearest, power_of_two, real, select, settled, splat, store, vec,
)
from fastconv._kernels.simd.vmath cimport expm1_near_zero, log1p_unit

cdef extern from *:
    """
    #define fc_xor_bits(a, b) ((fc_vec)((fc_ivec)(a) ^ (fc_ivec)(b)))
    """
    vec xor_bits "fc_xor_bits"(vec a, vec b) nogil


cdef inline vec one_if(ivec mask) noexcept nogil:
    return select(mask, splat(1), splat(0))


cdef inline vec rounded_down(vec x) noexcept nogil:
    return nearest(x) - one_if(less(x, nearest(x)))


cdef inline vec by_library(int code, ivec is_done, vec done, vec x, vec y) noexcept nogil:
    """The C library computes the lanes that are not done."""
    cdef real cells[4][16]
    cdef int i
    if not any_lane(~is_done):
        return done
    store(cells[0], done)
    store(cells[1], one_if(is_done))
    store(cells[2], x)
    store(cells[3], y)
    for i in range(LANES):
        if cells[1][i] == 0:
            cells[0][i] = (sin(cells[2][i]) if code == Opcode.SIN else cos(cells[2][i]) if code == Opcode.COS
                           else pow(cells[2][i], cells[3][i]))
    return load(cells[0])


cdef inline vec general_power(vec x, vec y) noexcept nogil:
    """With x = m * 2 ** n, it is 2 ** (y * n + y * log2(m)). Only the small second term is rounded."""
    cdef vec carry = one_if(less(splat(1.4142135623730951), mantissa(x)))
    cdef vec n = exponent(absolute(x)) + carry, m = mantissa(x) * (splat(1) - splat(0.5) * carry)
    cdef vec high = nearest(y * splat(4096)) * splat(1.0 / 4096)  # its product with n is exact
    cdef vec whole = nearest(high * n)
    cdef vec rest = ((high * n - whole) + (y - high) * n) + y * splat(1.4426950408889634) * log1p_unit(m - splat(1))
    cdef vec more = nearest(rest)
    cdef vec scale = power_of_two(at_most(at_least(whole + more, splat(-126)), splat(127)))
    cdef vec result = expm1_near_zero((rest - more) * splat(0.6931471805599453)) * scale + scale
    cdef ivec is_zero = equal(x, splat(0)) & less(splat(0), y) & less(splat(0), copy_sign(splat(1), x))
    cdef ivec is_usual = (less(splat(1.2e-38), x) & less(x, splat(INFINITY)) & less_equal(absolute(y), splat(4))
                          & less(absolute(whole), splat(120)))
    return by_library(Opcode.POWER, is_usual | is_zero, select(is_zero, splat(0), result), x, y)


cdef inline vec alternating(vec square, int first, int terms) noexcept nogil:
    """The sum of (-square) ** i * first! / (first + 2 * i)!, for 1 <= i <= terms."""
    cdef double coefficient = 1
    cdef int i
    for i in range(1, terms + 1):
        coefficient /= -(first + 2 * i) * (first + 2 * i - 1)
    cdef vec total = splat(coefficient)
    for i in range(terms - 1):
        coefficient *= -(first + 2 * (terms - i)) * (first + 2 * (terms - i) - 1)
        total = total * square + splat(coefficient)
    return total * square


cdef inline vec sine(int code, vec x) noexcept nogil:
    """Or the cosine. pi / 2 comes in three parts, of which two multiply exactly."""
    cdef bint single = REAL_BYTES == 4
    cdef vec n = nearest(x * splat(0.6366197723675814))
    cdef vec r = x - n * splat(1.5703125 if single else 1.5707963267341256)
    r -= n * splat(4.837512969970703e-4 if single else 6.077100506303966e-11)
    r -= n * splat(7.549789954891882e-8 if single else 2.0222662487959506e-21)
    cdef ivec is_accurate = (less(absolute(n), splat(8192 if single else 1048576))
                             & less_equal(absolute(n) * splat(5e-7 if single else 1e-18), absolute(r)))
    n += splat(code == Opcode.COS)
    n -= splat(4) * rounded_down(n * splat(0.25))
    cdef vec result = select(equal(n, splat(1)) | equal(n, splat(3)),
                             splat(1) + alternating(r * r, 0, 5 if single else 8),
                             r + r * alternating(r * r, 1, 4 if single else 8))
    result = select(less(n, splat(2)), result, -result)
    if code == Opcode.SIN:
        result = select(equal(x, splat(0)), x, result)
    return by_library(code, is_accurate, result, x, x)


cdef inline vec error_function(vec x) noexcept nogil:
    """Its Taylor series near 0, where one minus the tail would cancel."""
    cdef int i, terms = 9 if REAL_BYTES == 4 else 17
    cdef double factor = 1.1283791670955126
    for i in range(1, terms):
        factor /= -i
    cdef vec square = at_most(x * x, splat(1)), total = splat(factor / (2 * terms - 1))
    for i in range(1, terms):
        factor *= i - terms
        total = total * square + splat(factor / (2 * (terms - i) - 1))
    # log2(erfc(x)) on [0.866, 4], by least squares with the weight erfc(x) ** 0.9.
    cdef const double* fit = [
        2.748840198e-04, -4.319833433e-03, 3.180872428e-02, -1.494551932e-01,
        -9.197588880e-01, -1.626627670e+00, -3.387143423e-04,
    ]
    cdef vec tail = (quick_power(polynomial(at_most(absolute(x), splat(4)), fit, 7), 1) if REAL_BYTES == 4
                     else splat(2) * normal_tail(absolute(x) * splat(1.4142135623730951)))
    return select(less(splat(0.75), square), copy_sign(splat(1) - tail, x), x * total)


cdef inline vec arithmetic_of(int code, vec x, vec operand, double alpha, double beta) noexcept nogil:
    cdef vec zero = splat(0)
    if code == Opcode.SUB_FROM:
        return operand - x
    if code == Opcode.ADD_DEQUANTIZED:
        return x + settled((operand - splat(alpha)) * splat(beta))
    if code == Opcode.MUL_DEQUANTIZED:
        return x * ((operand - splat(alpha)) * splat(beta))
    if code == Opcode.DIV_INTO:
        return operand / x
    if code == Opcode.WHERE:
        return select(equal(operand, zero), splat(alpha), x)
    if code == Opcode.XOR_BITS:
        return xor_bits(x, operand)
    if code == Opcode.LESS:
        return one_if(less(x, operand))
    if code == Opcode.LESS_EQUAL:
        return one_if(less_equal(x, operand))
    if code == Opcode.GREATER:
        return one_if(less(operand, x))
    if code == Opcode.GREATER_EQUAL:
        return one_if(less_equal(operand, x))
    if code == Opcode.EQUAL:
        return one_if(equal(x, operand))
    if code == Opcode.NOT_EQUAL:
        return one_if(~equal(x, operand))
    if code == Opcode.AND:
        return one_if(~(equal(x, zero) | equal(operand, zero)))
    if code == Opcode.OR:
        return one_if(~(equal(x, zero) & equal(operand, zero)))
    if code == Opcode.XOR:
        return one_if(equal(x, zero) ^ equal(operand, zero))
    if code == Opcode.FLOOR:
        return rounded_down(x)
    if code == Opcode.CEIL:
        return -rounded_down(-x)
    if code == Opcode.TRUNC:
        return copy_sign(rounded_down(absolute(x)), x)
    if code == Opcode.SIGN:
        return select(less(zero, absolute(x)), copy_sign(splat(1), x), absolute(x))
    if code == Opcode.ERF:
        return error_function(x)
    if code == Opcode.SIN or code == Opcode.COS:
        return sine(code, x)
    return general_power(x if code == Opcode.POWER else operand, operand if code == Opcode.POWER else x)
