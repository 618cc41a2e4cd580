# The code, the value and the gradient of each post-op that kernels know. Every value before QUANTIZE keeps a NaN.

from libc.math cimport INFINITY, NAN, fabs, floor

from fastconv._kernels.primitives.opcodes cimport FUSED_ADD, FUSED_CLIP
from fastconv._kernels.rnn.gates cimport Power, sigmoid, sigmoids, tanh, two_to
from fastconv._kernels.simd cimport (
    REAL_BYTES, absolute, at_least, at_most, copy_sign, equal, is_nan, less, less_equal, nearest, select,
    splat, square_root, vec,
)
from fastconv._kernels.simd.vmath cimport exp, exp_negative, expm1_negative, log, log1p_unit

# x is the value, and a the operand.
cpdef enum Opcode:
    CLIP = FUSED_CLIP  # to [alpha, beta]
    ADD = FUSED_ADD    # x + alpha * a
    OPEN_CLIP          # CLIP, with a gradient of zero at the bounds
    MUL
    DIV
    MINIMUM
    MAXIMUM
    PRELU              # a is the slope
    LEAKY_RELU         # alpha is the slope
    ELU
    SIGMOID
    TANH
    SILU
    GELU
    GELU_TANH
    HARDSIGMOID        # alpha * x + beta, clipped to [0, 1]
    HARDSWISH
    MISH
    SOFTPLUS
    EXP
    LOG
    SQRT
    SQUARE
    ABS
    ROUND
    POW                # alpha is the exponent
    QUANTIZE           # ROUND, with 0 for a NaN, plus the zero point alpha
    # Those that only networks use. They have no gradient, and arithmetic.pxd has their values.
    SUB_FROM           # a - x
    DIV_INTO           # a / x
    POWER              # x ** a
    POWER_OF           # a ** x
    ERF
    FLOOR
    CEIL
    TRUNC
    SIGN
    SIN
    COS
    LESS               # this and the next eight give 1 or 0
    LESS_EQUAL
    GREATER
    GREATER_EQUAL
    EQUAL
    NOT_EQUAL
    AND
    OR
    XOR
    WHERE              # x where a is not 0, and else alpha
    XOR_BITS           # with WHERE between two of these, it chooses between two arrays
    ADD_DEQUANTIZED    # x + (a - alpha) * beta, with each step rounded
    MUL_DEQUANTIZED


cdef inline vec clip(vec x, double low, double high) noexcept nogil:
    return at_most(at_least(x, splat(low)), splat(high))


cdef inline vec polynomial(vec v, const double* coefficients, int terms) noexcept nogil:
    cdef vec total = splat(coefficients[0])
    cdef int i
    for i in range(1, terms):
        total = total * v + splat(coefficients[i])
    return total


cdef inline vec quick_power(vec x, double factor) noexcept nogil:
    """2 ** (factor * x) in float32, within the bounds of `two_to`."""
    cdef Power p = two_to(x, factor)
    return (p.slope * p.rest + splat(1)) * p.scale


cdef inline vec decay(vec x, double rate) noexcept nogil:
    """exp(-rate * x) for x >= 0, with 0 in place of denormal results."""
    if REAL_BYTES == 4:
        return quick_power(at_most(x, splat(88 / rate)), -1.4426950408889634 * rate)
    return exp_negative(x * splat(-rate))


cdef inline vec normal_tail(vec x) noexcept nogil:
    """The normal distribution's share beyond x >= 0, in float64. tools/fit_gelu.py gives the formulas and the fits."""
    cdef const double* full = [
        -1.5977365577824216e-9, -6.3415367163092925e-9, 2.4714575140865845e-9, 4.868775597194424e-8,
        4.0041847444327497e-8, -2.3303502945222669e-7, -4.0237432479110907e-7, 9.9940274831574857e-7,
        2.7622450411862414e-6, -4.7497472953427333e-6, -1.7469449948582028e-5, 3.0398383997775377e-5,
        1.0756123658039005e-4, -2.7677789785317214e-4, -5.4830965742490146e-4, 3.0340620080244931e-3,
        -1.2124166299148505e-3, -2.6827234624960974e-2, 1.1952776128739828e-1, -3.1046726190055212e-1,
        5.9022835710410017e-1, -8.8339445316988377e-1, 1.0740069070883397,
    ]
    cdef vec t = at_most(x * splat(0.7071067811865476), splat(28))
    cdef vec inverse = splat(1) / (t + splat(3))
    return splat(0.5) * exp_negative(-t * t) * polynomial((t - splat(3)) * inverse, full, 23) * inverse


cdef inline void normal_cdfs(int count, const vec* x, vec* cdf) noexcept nogil:
    """In float32 the tail is 1 / (2 * P(|x|) ** 16). That needs no exponential, and is 0 once the power overflows.

    The steps of `count` vectors alternate, since one vector's chain is longer than a CPU looks ahead.
    """
    cdef const double* fit = [
        6.670014254e-7, -5.080525816e-7, 6.848241564e-5, 7.218389839e-6, 3.301050568e-3,
        2.113317679e-2, 4.986817897e-2, 1,
    ]
    cdef vec half, tail
    cdef int i, j
    for j in range(count):
        cdf[j] = splat(fit[0])
    for i in range(1, 12 if REAL_BYTES == 4 else 0):
        for j in range(count):
            cdf[j] = cdf[j] * absolute(x[j]) + splat(fit[i]) if i < 8 else cdf[j] * cdf[j]
    for j in range(count):
        half = copy_sign(splat(0.5), x[j])
        tail = half / cdf[j] if REAL_BYTES == 4 else copy_sign(normal_tail(absolute(x[j])), x[j])
        cdf[j] = (half + splat(0.5)) - tail


cdef inline vec normal_cdf(vec x) noexcept nogil:
    cdef vec cdf
    normal_cdfs(1, &x, &cdf)
    return cdf


cdef inline void values_of(int code, int count, vec* x) noexcept nogil:
    """`value_of` for several vectors at once, of GELU or SILU."""
    cdef vec gates[8]
    cdef int j
    if code == Opcode.GELU:
        normal_cdfs(count, x, gates)
    else:
        sigmoids(count, x, gates)
    for j in range(count):
        x[j] *= gates[j]


cdef inline vec gelu_tanh_logit(vec x) noexcept nogil:
    return x * (splat(1.5957691216057308) + splat(1.5957691216057308 * 0.044715) * x * x)


cdef inline vec mish_gate(vec x) noexcept nogil:
    """tanh(softplus(x)), with one exponential."""
    x = at_most(x, splat(20))
    cdef vec grown = quick_power(at_least(x, splat(-88)), 1.4426950408889634) if REAL_BYTES == 4 else exp(x)
    grown *= grown + splat(2)
    return grown / (grown + splat(2))


cdef inline vec power(vec x, double exponent) noexcept nogil:
    cdef bint whole = exponent == floor(exponent)
    cdef vec result = splat(1), factor = x
    cdef int left
    if whole and fabs(exponent) <= 64:
        left = <int>fabs(exponent)
        if exponent < 0:
            factor = splat(1) / x
        while left:
            if left & 1:
                result *= factor
            left >>= 1
            if left:
                factor *= factor
        return select(is_nan(x), x, result)
    if exponent == 0.5:
        return square_root(x)
    result = select(equal(absolute(x), splat(1)), splat(1), exp(splat(exponent) * log(absolute(x))))
    if not whole:
        return select(less(x, splat(0)) & less(splat(-INFINITY), x), splat(NAN), result)
    return result if exponent / 2 == floor(exponent / 2) else copy_sign(result, x)


cdef inline vec value_of(int code, vec x, vec operand, double alpha, double beta) noexcept nogil:
    cdef vec zero = splat(0)
    if code == Opcode.CLIP or code == Opcode.OPEN_CLIP:
        return clip(x, alpha, beta)
    if code == Opcode.ADD:
        return x + splat(alpha) * operand
    if code == Opcode.MUL:
        return x * operand
    if code == Opcode.DIV:
        return x / operand
    if code == Opcode.MINIMUM:
        return select(is_nan(operand), operand, at_most(x, operand))
    if code == Opcode.MAXIMUM:
        return select(is_nan(operand), operand, at_least(x, operand))
    if code == Opcode.PRELU:
        return select(less(zero, x), x, x * operand)
    if code == Opcode.LEAKY_RELU:
        return select(less(zero, x), x, x * splat(alpha))
    if code == Opcode.ELU:
        return select(less(zero, x), x, splat(alpha) * expm1_negative(at_most(x, zero)))
    if code == Opcode.SIGMOID:
        return sigmoid(x)
    if code == Opcode.TANH:
        return tanh(x)
    if code == Opcode.SILU:
        return x * sigmoid(x)
    if code == Opcode.GELU:
        return x * normal_cdf(x)
    if code == Opcode.GELU_TANH:
        return x * sigmoid(gelu_tanh_logit(x))
    if code == Opcode.HARDSIGMOID:
        return clip(splat(alpha) * x + splat(beta), 0, 1)
    if code == Opcode.HARDSWISH:
        return x * (clip(x + splat(3), 0, 6) * splat(1.0 / 6))
    if code == Opcode.MISH:
        return x * mish_gate(x)
    if code == Opcode.SOFTPLUS:
        return at_least(x, zero) + log1p_unit(decay(absolute(x), 1))
    if code == Opcode.EXP:
        return exp(x)
    if code == Opcode.LOG:
        return log(x)
    if code == Opcode.SQRT:
        return square_root(x)
    if code == Opcode.SQUARE:
        return x * x
    if code == Opcode.ABS:
        return absolute(x)
    if code == Opcode.ROUND:
        return nearest(x)
    if code == Opcode.QUANTIZE:
        return select(is_nan(x), zero, nearest(x)) + splat(alpha)
    return power(x, alpha)


cdef inline vec if_between(vec x, double low, double high, vec value) noexcept nogil:
    return select(less(splat(low), x) & less(x, splat(high)), value, splat(0))


cdef inline vec slope_of(int code, vec x, double alpha) noexcept nogil:
    cdef vec zero = splat(0), one = splat(1), gate, small
    if code == Opcode.LEAKY_RELU:
        return select(less(zero, x), one, splat(alpha))
    if code == Opcode.ELU:
        return select(less(zero, x), one, splat(alpha) * exp_negative(at_most(x, zero)))
    if code == Opcode.SIGMOID or code == Opcode.TANH:
        gate = decay(absolute(x), 1 if code == Opcode.SIGMOID else 2)
        return splat(1 if code == Opcode.SIGMOID else 4) * gate / ((one + gate) * (one + gate))
    if code == Opcode.SILU:
        small = decay(absolute(x), 1)
        gate = one / (one + small)
        return select(less(x, zero), small * gate, gate) + x * (small * gate * gate)
    if code == Opcode.GELU:
        return normal_cdf(x) + x * decay(x * x, 0.5) * splat(0.3989422804014327)
    if code == Opcode.GELU_TANH:
        gate = sigmoid(gelu_tanh_logit(x))
        x = clip(x, -1e4, 1e4)  # the gate is flat there, and the square must not overflow
        return gate + x * gate * (one - gate) * splat(1.5957691216057308) * (one + splat(0.134145) * x * x)
    if code == Opcode.HARDSWISH:
        return select(less_equal(splat(3), x), one, if_between(x, -3, 3, x * splat(1.0 / 3) + splat(0.5)))
    if code == Opcode.MISH:
        gate = mish_gate(x)
        return gate + x * (one - gate * gate) * sigmoid(x)
    if code == Opcode.SOFTPLUS:
        return sigmoid(x)
    if code == Opcode.EXP:
        return exp(x)
    if code == Opcode.LOG:
        return one / x
    if code == Opcode.SQRT:
        return splat(0.5) / square_root(x)
    if code == Opcode.SQUARE:
        return x + x
    if code == Opcode.ABS:
        return select(less(zero, absolute(x)), copy_sign(one, x), x)
    if code == Opcode.POW and alpha != 0:
        return splat(alpha) * power(x, alpha - 1)
    return zero


cdef inline vec gradient_of(int code, vec x, vec dy, double alpha, double beta) noexcept nogil:
    """The gradient of an activation's input `x`. At a kink it is what PyTorch gives."""
    if code == Opcode.CLIP:
        return select(less_equal(splat(alpha), x) & less_equal(x, splat(beta)), dy, splat(0))
    if code == Opcode.OPEN_CLIP:
        if beta == INFINITY:
            return select(less(splat(alpha), x), dy, splat(0))
        return if_between(x, alpha, beta, dy)
    if code == Opcode.HARDSIGMOID:
        # The kinks are found in x: a fused alpha * x + beta would miss 0 at x = -3.
        return if_between(x, ((alpha < 0) - beta) / alpha, ((alpha >= 0) - beta) / alpha, dy * splat(alpha))
    return dy * slope_of(code, x, alpha)
