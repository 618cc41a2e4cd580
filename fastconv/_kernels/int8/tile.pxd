# The contract of the integer tile for dense layers, and the rounding in registers that Winograd's kernel shares.

from libc.string cimport memcpy

from fastconv._kernels.simd cimport LANES, load, real, splat, store_some, unknown, vec
from fastconv._kernels.simd.dots cimport (
    byte_vec, clamp_bytes, move_few_bytes, splat_byte, sums_to_reals, to_bytes,
)

cdef enum:
    SPARE_ROWS = 8  # a table of rows ends with so many copies of its last

cdef struct Rounding:
    # As `Requantization` of requantize.pxd in the mode BYTES, from the first column on. `flip` is 128 for int8.
    const real* multipliers  # NULL: the int32 sums are stored
    const real* offsets
    int zero, low, high, flip

cdef struct IntegerProduct:
    # c[row, column] = start[column] + the sum, over each tap and each k < depth, of the dot product of the words
    #     a[a_rows[row]][a_taps[tap] + k] and b[(tap * depth + k) * panel + column]
    # The rows of a and c are counted in bytes. There are at most `panel` columns. The flipped tile has at most two
    # vectors of them, and takes a b of flips.pxd.
    Py_ssize_t rows, columns, taps, depth, panel
    const char* a
    const Py_ssize_t* a_rows
    const Py_ssize_t* a_taps
    const real* b
    Py_ssize_t b_next  # unless 0, the bytes from b to a panel that is fetched meanwhile
    const real* start
    char* c
    const Py_ssize_t* c_rows
    Rounding rounding

ctypedef void (*tile_t)(const IntegerProduct* product) noexcept nogil


cdef inline void repeat_last(Py_ssize_t* table, Py_ssize_t rows) noexcept nogil:
    cdef int i
    for i in range(SPARE_ROWS):
        table[rows + i] = table[rows - 1]


cdef inline bint is_bounded(const Rounding* rounding) noexcept nogil:
    """Whether `bounded` can change anything."""
    return rounding.low | rounding.high ^ 255 | rounding.flip


cdef inline byte_vec bounded(const Rounding* rounding, byte_vec steps) noexcept nogil:
    return clamp_bytes(steps, splat_byte(rounding.low), splat_byte(rounding.high)) ^ splat_byte(rounding.flip)


cdef inline byte_vec rounded(const Rounding* rounding, const vec* reals) noexcept nogil:
    """Of four vectors that have been scaled."""
    return bounded(rounding, to_bytes(reals[0], reals[1], reals[2], reals[3], rounding.zero))


cdef inline void round_rows(int rows, int vectors, const vec* sums, const Rounding* shared, Py_ssize_t columns, char* c,
                            const Py_ssize_t* c_rows) noexcept nogil:
    """The first two are literals. Several rows fill a vector of bytes."""
    cdef Rounding rounding = shared[0]
    cdef int group, i, j, together = 4 // vectors, size = vectors * LANES
    cdef vec reals[4]
    cdef byte_vec results[8]
    cdef byte_vec kept[8]
    for group in range((rows + together - 1) // together):
        for i in range(4):
            j = i % vectors
            reals[i] = splat(0)
            if i < together * vectors and group * together + i // vectors < rows:
                reals[i] = (sums_to_reals(sums[group * together * vectors + i]) * load(rounding.multipliers + j * LANES)
                            + load(rounding.offsets + j * LANES))
        results[group] = to_bytes(reals[0], reals[1], reals[2], reals[3], rounding.zero)
    if is_bounded(shared):
        for group in range((rows + together - 1) // together):
            results[group] = bounded(shared, results[group])
    if columns >= size:
        for i in range(rows):
            memcpy(c + c_rows[i], <char*>&results[i // together] + i % together * size, size)
        return
    for group in range((rows + together - 1) // together):
        kept[group] = results[group]
    store_narrow_rows(rows, together, size, kept, columns, c, c_rows)


cdef inline void store_narrow_rows(int rows, int together, int size, const byte_vec* results, Py_ssize_t columns,
                                   char* c, const Py_ssize_t* c_rows) noexcept nogil:
    cdef Py_ssize_t i = 0, count = unknown(rows)
    while i < count:
        move_few_bytes(c + c_rows[i], <const char*>&results[i // together] + i % together * size, columns)
        i += 1


cdef inline void end_rows(int rows, int vectors, const vec* sums, const Rounding* rounding, Py_ssize_t columns, char* c,
                          const Py_ssize_t* c_rows) noexcept nogil:
    """Store a tile of literal size. Its last vector holds at least one of the `columns`."""
    cdef int i, j
    if rounding.multipliers != NULL:
        round_rows(rows, vectors, sums, rounding, columns, c, c_rows)
        return
    for i in range(rows):
        for j in range(vectors):
            store_some(<real*>(c + c_rows[i]) + j * LANES, sums[i * vectors + j],
                       LANES if j < vectors - 1 else columns - j * LANES)
