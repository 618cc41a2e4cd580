# Lines of doubles from and to elements of any type. A cast to an integer truncates and then wraps, as SciPy's does.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from fastconv._kernels.filters.cells cimport (
    Strided, bytes_of, copy_cells, from_single, from_whole, gather, is_packed, load_doubles, load_singles, load_uint8,
    load_uint16, load_words, packed, store_doubles, store_low8, store_low16, store_singles, store_words, to_single,
    to_whole, type_of, whole, wrapped,
)
from fastconv._kernels.runtime cimport tensor as t
from fastconv._kernels.simd cimport LANES, vec

cdef struct Wrap:
    # How an int32 is cut down to a narrower type.
    int mask, sign


cdef inline bint is_wide(int kind) noexcept nogil:
    """Whether it is an integer type that int32 does not hold."""
    return kind == t.UINT32 or kind == t.INT64 or kind == t.UINT64


cdef inline Wrap wrap_of(int kind) noexcept nogil:
    cdef Wrap wrap
    wrap.mask = 0xFF if bytes_of(kind) == 1 else 0xFFFF if bytes_of(kind) == 2 else -1
    wrap.sign = 0x80 if kind == t.INT8 else 0x8000 if kind == t.INT16 else 0
    return wrap


cdef inline whole whole_at(int kind, const char* p, Py_ssize_t i) noexcept nogil:
    if kind == t.UINT8 or kind == t.INT8:
        return load_uint8(p + i) if kind == t.UINT8 else wrapped(load_uint8(p + i), -1, 0x80)
    if kind == t.UINT16 or kind == t.INT16:
        return load_uint16(p + 2 * i) if kind == t.UINT16 else wrapped(load_uint16(p + 2 * i), -1, 0x8000)
    return load_words(p + 4 * i)


cdef inline vec vector_at(int kind, const char* p, Py_ssize_t i) noexcept nogil:
    """Elements i onwards, of a type that is not wide."""
    if kind == t.FLOAT64:
        return load_doubles(p + 8 * i)
    if kind == t.FLOAT32:
        return from_single(load_singles(p + 4 * i))
    return from_whole(whole_at(kind, p, i))


cdef inline void put_vector(int kind, char* p, Py_ssize_t i, vec v) noexcept nogil:
    if kind == t.FLOAT64:
        store_doubles(p + 8 * i, v)
    elif kind == t.FLOAT32:
        store_singles(p + 4 * i, to_single(v))
    elif kind == t.UINT8:
        store_low8(p + i, to_whole(v))
    elif kind == t.UINT16:
        store_low16(p + 2 * i, to_whole(v))
    else:
        store_words(p + 4 * i, to_whole(v))


cdef inline int stored_as(int kind) noexcept nogil:
    """The type that `put_vector` takes for it."""
    return t.UINT8 if kind == t.INT8 else t.UINT16 if kind == t.INT16 else kind


cdef inline vec rounded(int kind, Wrap wrap, vec v) noexcept nogil:
    """What would be read back from an array of a type that is not wide."""
    if kind == t.FLOAT64:
        return v
    if kind == t.FLOAT32:
        return from_single(to_single(v))
    return from_whole(wrapped(to_whole(v), wrap.mask, wrap.sign))


cdef inline void convert(int source_kind, const char* source, int kind, char* target, Py_ssize_t count) noexcept nogil:
    """`count` is at least LANES; the last vector overlaps its neighbour."""
    cdef Py_ssize_t i = 0, last = count - LANES
    while i + LANES < last:
        put_vector(kind, target, i, vector_at(source_kind, source, i))
        put_vector(kind, target, i + LANES, vector_at(source_kind, source, i + LANES))
        i += 2 * LANES
    if i < last:
        put_vector(kind, target, i, vector_at(source_kind, source, i))
    put_vector(kind, target, last, vector_at(source_kind, source, last))


cdef inline uint64_t wide_bits(int kind, double value) noexcept nogil:
    cdef double half = 9223372036854775808.0
    if kind == t.UINT64 and value >= half:
        return <uint64_t><int64_t>(value - half) ^ (<uint64_t>1 << 63)
    return <uint64_t><int64_t>value


cdef inline double wide_value(int kind, uint64_t bits) noexcept nogil:
    if kind == t.UINT32:
        return <double><uint32_t>bits
    return <double>bits if kind == t.UINT64 else <double><int64_t>bits


cdef inline void read_doubles(int given, Strided source, Py_ssize_t columns, Py_ssize_t channels, char* raw,
                              char* line) noexcept nogil:
    """`raw` is a spare line. At least a vector of `line` is written."""
    cdef int kind = type_of(given)
    cdef Py_ssize_t i, count = columns * channels
    cdef const char* dense = source.data
    if given > t.TYPE_BITS or count < LANES or not is_packed(source, bytes_of(kind), channels):
        gather(given, source, line if kind == t.FLOAT64 else raw, columns, channels)
        if kind == t.FLOAT64:
            return
        dense, count = raw, max(count, <Py_ssize_t>LANES)
    if kind == t.FLOAT64:
        memcpy(line, dense, 8 * count)
    elif kind == t.FLOAT32:
        convert(t.FLOAT32, dense, t.FLOAT64, line, count)
    elif kind == t.UINT8:
        convert(t.UINT8, dense, t.FLOAT64, line, count)
    elif kind == t.UINT16:
        convert(t.UINT16, dense, t.FLOAT64, line, count)
    elif kind == t.INT8:
        convert(t.INT8, dense, t.FLOAT64, line, count)
    elif kind == t.INT16:
        convert(t.INT16, dense, t.FLOAT64, line, count)
    elif kind == t.INT32:
        convert(t.INT32, dense, t.FLOAT64, line, count)
    elif kind == t.UINT32:
        for i in range(count):
            (<double*>line)[i] = (<const uint32_t*>dense)[i]
    else:
        for i in range(count):
            (<double*>line)[i] = wide_value(kind, (<const uint64_t*>dense)[i])


cdef inline void write_doubles(int given, char* line, Py_ssize_t columns, Py_ssize_t channels, char* raw,
                               Strided target) noexcept nogil:
    """The target is aligned, and in this machine's byte order."""
    cdef int kind = stored_as(type_of(given))
    cdef Py_ssize_t i, item = bytes_of(kind), count = max(columns * channels, <Py_ssize_t>LANES)
    cdef char* dense = target.data if count == columns * channels and is_packed(target, item, channels) else raw
    if kind == t.FLOAT64:
        dense = line
    elif kind == t.FLOAT32:
        convert(t.FLOAT64, line, t.FLOAT32, dense, count)
    elif kind == t.UINT8:
        convert(t.FLOAT64, line, t.UINT8, dense, count)
    elif kind == t.UINT16:
        convert(t.FLOAT64, line, t.UINT16, dense, count)
    elif kind == t.INT32:
        convert(t.FLOAT64, line, t.INT32, dense, count)
    elif kind == t.UINT32:
        for i in range(count):
            (<uint32_t*>dense)[i] = <uint32_t>wide_bits(kind, (<double*>line)[i])
    else:
        for i in range(count):
            (<uint64_t*>dense)[i] = wide_bits(kind, (<double*>line)[i])
    if dense != target.data:
        copy_cells(item, packed(dense, item, channels), target, columns, channels)
