# The vectors of cells.h, and copies of elements whose type is known only by its size.
#
# A *cell* is the elements of one column of a row: the channels of a pixel.

from libc.string cimport memcpy

from fastconv._kernels.runtime cimport tensor as t
from fastconv._kernels.simd cimport vec

cdef extern from "filters/cells.h" nogil:
    ctypedef long whole "fc_whole"  # LANES of int32; they take + -
    ctypedef float single "fc_single"
    ctypedef long cells "fc_cells"

    enum:
        VECTOR_BYTES "FC_VECTOR_BYTES"

    whole load_uint8 "fc_load_uint8"(const char* p)
    whole load_uint16 "fc_load_uint16"(const char* p)
    whole load_words "fc_load_words"(const char* p)
    single load_singles "fc_load_singles"(const char* p)
    vec load_doubles "fc_load_doubles"(const char* p)
    cells load_cells "fc_load_cells"(const char* p)
    void store_low8 "fc_store_low8"(char* p, whole v)
    void store_low16 "fc_store_low16"(char* p, whole v)
    void store_words "fc_store_words"(char* p, whole v)
    void store_singles "fc_store_singles"(char* p, single v)
    void store_doubles "fc_store_doubles"(char* p, vec v)
    void store_cells "fc_store_cells"(char* p, cells v)
    vec from_whole "fc_from_whole"(whole v)
    vec from_single "fc_from_single"(single v)
    whole to_whole "fc_to_whole"(vec v)  # towards zero
    single to_single "fc_to_single"(vec v)
    whole wrapped "fc_wrapped"(whole v, int mask, int sign)

    cells fc_extreme_uint8(bint is_max, cells a, cells b)
    cells fc_extreme_int8(bint is_max, cells a, cells b)
    cells fc_extreme_uint16(bint is_max, cells a, cells b)
    cells fc_extreme_int16(bint is_max, cells a, cells b)
    cells fc_extreme_uint32(bint is_max, cells a, cells b)
    cells fc_extreme_int32(bint is_max, cells a, cells b)
    cells fc_extreme_int64(bint is_max, cells a, cells b)
    cells fc_extreme_float32(bint is_max, cells a, cells b)
    cells fc_extreme_float64(bint is_max, cells a, cells b)

cdef struct Strided:
    # Cells in memory. Steps are in bytes.
    char* data
    Py_ssize_t column_step, channel_step


cdef inline int type_of(int kind) noexcept nogil:
    """Booleans count as bytes, as they do in SciPy."""
    kind &= t.TYPE_BITS
    return t.UINT8 if kind == t.BOOL else kind


cdef inline Py_ssize_t bytes_of(int kind) noexcept nogil:
    kind = type_of(kind)
    if kind == t.FLOAT32 or kind == t.FLOAT64:
        return 4 if kind == t.FLOAT32 else 8
    return 1 << (kind - t.INT8) // 2


cdef inline cells extreme(int kind, bint is_max, cells a, cells b) noexcept nogil:
    """The larger or smaller in each lane, and b where they are equal. uint64 must be below 2**63."""
    if kind == t.UINT8:
        return fc_extreme_uint8(is_max, a, b)
    if kind == t.INT8:
        return fc_extreme_int8(is_max, a, b)
    if kind == t.UINT16:
        return fc_extreme_uint16(is_max, a, b)
    if kind == t.INT16:
        return fc_extreme_int16(is_max, a, b)
    if kind == t.UINT32:
        return fc_extreme_uint32(is_max, a, b)
    if kind == t.INT32:
        return fc_extreme_int32(is_max, a, b)
    if kind == t.FLOAT32:
        return fc_extreme_float32(is_max, a, b)
    if kind == t.FLOAT64:
        return fc_extreme_float64(is_max, a, b)
    return fc_extreme_int64(is_max, a, b)


cdef inline Strided packed(char* data, Py_ssize_t item, Py_ssize_t channels) noexcept nogil:
    cdef Strided dense
    dense.data, dense.column_step, dense.channel_step = data, item * channels, item
    return dense


cdef inline bint is_packed(Strided place, Py_ssize_t item, Py_ssize_t channels) noexcept nogil:
    return place.column_step == item * channels and (channels == 1 or place.channel_step == item)


cdef inline void copy_sized(Py_ssize_t item, Strided source, Strided target, Py_ssize_t columns,
                            Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t i, channel
    for channel in range(channels):
        for i in range(columns):
            memcpy(target.data + i * target.column_step + channel * target.channel_step,
                   source.data + i * source.column_step + channel * source.channel_step, item)


cdef inline void copy_cells(Py_ssize_t item, Strided source, Strided target, Py_ssize_t columns,
                            Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t i
    if is_packed(source, item, channels) and is_packed(target, item, channels):
        memcpy(target.data, source.data, item * columns * channels)
    elif channels >= 8 and source.channel_step == item and target.channel_step == item:
        for i in range(columns):
            memcpy(target.data + i * target.column_step, source.data + i * source.column_step, item * channels)
    elif item == 1:
        copy_sized(1, source, target, columns, channels)
    elif item == 2:
        copy_sized(2, source, target, columns, channels)
    elif item == 4:
        copy_sized(4, source, target, columns, channels)
    else:
        copy_sized(8, source, target, columns, channels)


cdef inline void gather(int kind, Strided source, char* target, Py_ssize_t columns, Py_ssize_t channels) noexcept nogil:
    """Copy cells side by side, in this machine's byte order."""
    cdef Py_ssize_t _, j, item = bytes_of(kind)
    copy_cells(item, source, packed(target, item, channels), columns, channels)
    if kind & t.SWAPPED:
        for _ in range(columns * channels):
            for j in range(item // 2):
                target[j], target[item - 1 - j] = target[item - 1 - j], target[j]
            target += item
