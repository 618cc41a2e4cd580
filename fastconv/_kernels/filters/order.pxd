# What the filters that only compare share. Their lines have the type of x, which is also that of y.

from libc.stdint cimport int32_t, int64_t, uint64_t

from fastconv._kernels.filters.cells cimport Strided, copy_cells, gather, packed, type_of
from fastconv._kernels.filters.rows cimport COLUMN, ELEMENT, OWN_ARGS, X, Walk, cells_at
from fastconv._kernels.runtime.tensor cimport FLOAT32, FLOAT64, INT64, UINT64

cdef enum:
    DOUBT = OWN_ARGS + 1  # the arg with an int32, which is set if SciPy's result could differ


cdef inline void check(const Walk* walk, const char* line, bint minds_signs) noexcept nogil:
    """Look for what has no plain order in SciPy: a NaN, an integer that a double rounds, and perhaps -0.0."""
    cdef int kind = type_of(walk.args[<int>X].kind)
    cdef const int32_t* words = <const int32_t*>line
    cdef const int64_t* longs = <const int64_t*>line
    cdef int64_t one = 1, size_bits = <int64_t>(<uint64_t>-1 >> 1), found = 0
    cdef int32_t found_word = 0
    cdef uint64_t shift = one << 53 if kind == INT64 else 0
    cdef Py_ssize_t i, count = walk.span
    # Each test leaves its answer in the sign bit.
    if kind == FLOAT32:
        for i in range(count):
            found_word |= 0x7F800000 - (words[i] & 0x7FFFFFFF)
        for i in range(count if minds_signs else 0):
            found_word |= words[i] & ((words[i] & 0x7FFFFFFF) - 1)
    elif kind == FLOAT64:
        for i in range(count):
            found |= (<int64_t>0x7FF << 52) - (longs[i] & size_bits)
        for i in range(count if minds_signs else 0):
            found |= longs[i] & ((longs[i] & size_bits) - 1)
    elif kind == INT64 or kind == UINT64:
        for i in range(count):
            found |= -<int64_t>((<uint64_t>longs[i] + shift) >> (53 + (kind == INT64)))
    if found < 0 or found_word < 0:
        (<int*>walk.args[<int>DOUBT].data)[0] = 1


cdef inline void fetch_cells(const Walk* walk, Py_ssize_t plane, Py_ssize_t row, char* line) noexcept nogil:
    cdef int i
    for i in range(walk.segments):
        gather(walk.args[<int>X].kind, cells_at(walk, X, plane, row, walk.first[i]), line, walk.columns[i],
               walk.grid.size[<int>ELEMENT])
        line += walk.columns[i] * walk.cell


cdef inline void deliver_cells(const Walk* walk, char* line, Strided target) noexcept nogil:
    cdef Py_ssize_t item = walk.grid.lines.item, channels = walk.grid.size[<int>ELEMENT]
    copy_cells(item, packed(line, item, channels), target, walk.count[<int>COLUMN], channels)
