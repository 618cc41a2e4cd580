# Converts rows of any element type to and from `real`. Steps are in bytes.

from libc.math cimport rint
from libc.stdint cimport (
    INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN, UINT32_MAX, UINT64_MAX, int8_t, int16_t, int32_t, int64_t,
    uint8_t, uint16_t, uint32_t, uint64_t,
)
from libc.string cimport memcpy

from fastconv._kernels.runtime cimport tensor as t
from fastconv._kernels.simd cimport LANES, REAL_BYTES, load, real, store
from fastconv._kernels.simd.dots cimport load_bfloat16, load_float16, store_bfloat16, store_float16


cdef inline float from_bits(uint32_t bits) noexcept nogil:
    cdef float value
    memcpy(&value, &bits, 4)
    return value


cdef inline uint32_t to_bits(float value) noexcept nogil:
    cdef uint32_t bits
    memcpy(&bits, &value, 4)
    return bits


cdef inline float from_half(uint32_t half) noexcept nogil:
    cdef uint32_t size = half & 0x7FFF
    cdef uint32_t bits = (size << 13) + (112 << 23)
    if size >= 0x7C00:
        bits += 112 << 23
    elif size < 0x400:
        bits = to_bits(<float><int32_t>size * <float>5.9604644775390625e-8)
    return from_bits(bits | (half & 0x8000) << 16)


cdef inline uint16_t to_half(float value) noexcept nogil:
    cdef uint32_t size = to_bits(value) & 0x7FFFFFFF
    cdef uint32_t half = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    if size >= 0x47800000:
        half = 0x7E00 if size > 0x7F800000 else 0x7C00
    elif size < 0x38800000:  # adding 1/2 rounds to the spacing of half's denormals
        half = to_bits(from_bits(size) + <float>0.5) - 0x3F000000
    return half | to_bits(value) >> 16 & 0x8000


cdef inline uint16_t to_bfloat(float value) noexcept nogil:
    cdef uint32_t bits = to_bits(value)
    if value != value:
        return bits >> 16 | 0x40
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


cdef inline int32_t to_small_integer(real value, real low, real high) noexcept nogil:
    """Round half to even and saturate. NaN gives 0."""
    value = value if value == value else 0
    return <int32_t>rint(min(max(value, low), high))


cdef inline int64_t to_integer(double value, int64_t low, int64_t high) noexcept nogil:
    if value != value:
        return 0
    return low if value <= <double>low else high if value >= <double>high else <int64_t>rint(value)


cdef inline uint64_t to_unsigned(double value) noexcept nogil:
    return UINT64_MAX if value >= 18446744073709551616.0 else <uint64_t>rint(value) if value > 0 else 0


cdef inline int size_of(int kind) noexcept nogil:
    kind &= t.TYPE_BITS
    if kind in (t.INT8, t.UINT8, t.BOOL):
        return 1
    if kind in (t.FLOAT16, t.BFLOAT16, t.INT16, t.UINT16):
        return 2
    return 4 if kind in (t.FLOAT32, t.INT32, t.UINT32) else 8


cdef inline real read_one(int kind, const char* p) noexcept nogil:
    if kind == t.FLOAT32:
        return (<float*>p)[0]
    if kind == t.FLOAT64:
        return (<double*>p)[0]
    if kind == t.FLOAT16:
        return from_half((<uint16_t*>p)[0])
    if kind == t.BFLOAT16:
        return from_bits(<uint32_t>(<uint16_t*>p)[0] << 16)
    if kind == t.INT8:
        return (<int8_t*>p)[0]
    if kind == t.UINT8:
        return (<uint8_t*>p)[0]
    if kind == t.INT16:
        return (<int16_t*>p)[0]
    if kind == t.UINT16:
        return (<uint16_t*>p)[0]
    if kind == t.INT32:
        return (<int32_t*>p)[0]
    if kind == t.UINT32:
        return (<uint32_t*>p)[0]
    if kind == t.INT64:
        return (<int64_t*>p)[0]
    if kind == t.UINT64:
        return (<uint64_t*>p)[0]
    return p[0] != 0


cdef inline void write_one(int kind, char* p, real value) noexcept nogil:
    if kind == t.FLOAT32:
        (<float*>p)[0] = value
    elif kind == t.FLOAT64:
        (<double*>p)[0] = value
    elif kind == t.FLOAT16:
        (<uint16_t*>p)[0] = to_half(value)
    elif kind == t.BFLOAT16:
        (<uint16_t*>p)[0] = to_bfloat(value)
    elif kind == t.INT8:
        (<int8_t*>p)[0] = to_small_integer(value, -128, 127)
    elif kind == t.UINT8:
        (<uint8_t*>p)[0] = to_small_integer(value, 0, 255)
    elif kind == t.INT16:
        (<int16_t*>p)[0] = to_small_integer(value, -32768, 32767)
    elif kind == t.UINT16:
        (<uint16_t*>p)[0] = to_small_integer(value, 0, 65535)
    elif kind == t.INT32:
        (<int32_t*>p)[0] = to_integer(value, INT32_MIN, INT32_MAX)
    elif kind == t.UINT32:
        (<uint32_t*>p)[0] = to_integer(value, 0, UINT32_MAX)
    elif kind == t.INT64:
        (<int64_t*>p)[0] = to_integer(value, INT64_MIN, INT64_MAX)
    else:
        (<uint64_t*>p)[0] = to_unsigned(value)


cdef inline void convert_one(int kind, bint reading, char* foreign, real* native) noexcept nogil:
    if reading:
        native[0] = read_one(kind, foreign)
    else:
        write_one(kind, foreign, native[0])


cdef inline void move_bytes(int kind, char* target, const char* source) noexcept nogil:
    cdef int i, size = size_of(kind)
    for i in range(size):
        target[i] = source[size - 1 - i if kind & t.SWAPPED else i]


cdef inline void convert_dense(int kind, bint reading, char* foreign, real* native,
                               Py_ssize_t count) noexcept nogil:
    """Call with literal `kind` and `reading`, for the compiler to vectorize."""
    cdef Py_ssize_t i
    for i in range(count):
        convert_one(kind, reading, foreign + i * size_of(kind), native + i)


cdef inline void convert_vector(int kind, bint reading, char* foreign, real* native) noexcept nogil:
    if reading:
        store(native, load_float16(foreign) if kind == t.FLOAT16 else load_bfloat16(foreign))
    elif kind == t.FLOAT16:
        store_float16(foreign, load(native))
    else:
        store_bfloat16(foreign, load(native))


cdef inline bint has_vectors(int kind) noexcept nogil:
    return REAL_BYTES == 4 and kind in (t.FLOAT16, t.BFLOAT16)


cdef inline void convert_vectors(int kind, bint reading, char* foreign, real* native,
                                 Py_ssize_t count) noexcept nogil:
    """A dense row of at least one vector, of a literal kind that `has_vectors`."""
    cdef Py_ssize_t i = 0, last = count - LANES
    while i < last:
        convert_vector(kind, reading, foreign + 2 * i, native + i)
        i += LANES
    convert_vector(kind, reading, foreign + 2 * last, native + last)


cdef inline void convert_row(int kind, bint reading, char* foreign, Py_ssize_t foreign_step, char* native,
                             Py_ssize_t native_step, Py_ssize_t count) noexcept nogil:
    cdef bint dense = foreign_step == size_of(kind) and native_step == sizeof(real)
    cdef double aligned[1]
    cdef Py_ssize_t i
    if dense and kind == t.UINT8:
        convert_dense(t.UINT8, reading, foreign, <real*>native, count)
    elif dense and kind == t.INT8:
        convert_dense(t.INT8, reading, foreign, <real*>native, count)
    elif dense and kind == t.INT32 and reading:
        convert_dense(t.INT32, True, foreign, <real*>native, count)
    elif dense and kind == t.UINT16:
        convert_dense(t.UINT16, reading, foreign, <real*>native, count)
    elif dense and kind == t.INT16:
        convert_dense(t.INT16, reading, foreign, <real*>native, count)
    elif dense and kind == t.BFLOAT16:
        convert_dense(t.BFLOAT16, reading, foreign, <real*>native, count)
    elif dense and kind == t.FLOAT16:
        convert_dense(t.FLOAT16, reading, foreign, <real*>native, count)
    elif dense and kind == t.FLOAT32:
        convert_dense(t.FLOAT32, reading, foreign, <real*>native, count)
    elif dense and kind == t.FLOAT64:
        convert_dense(t.FLOAT64, reading, foreign, <real*>native, count)
    elif kind <= t.TYPE_BITS:
        for i in range(count):
            convert_one(kind, reading, foreign + i * foreign_step, <real*>(native + i * native_step))
    else:
        for i in range(count):
            if reading:
                move_bytes(kind, <char*>aligned, foreign + i * foreign_step)
            convert_one(kind & t.TYPE_BITS, reading, <char*>aligned, <real*>(native + i * native_step))
            if not reading:
                move_bytes(kind, foreign + i * foreign_step, <char*>aligned)
