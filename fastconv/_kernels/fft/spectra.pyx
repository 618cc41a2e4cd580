# variants: float64
"""Products of spectra, summed over channels or blocks: the step between the FFT solver's transforms."""

from fastconv._kernels.simd cimport (
    LANES,
    REAL_BYTES,
    REGISTERS,
    ivec,
    lane_index,
    load,
    load_indices,
    load_some,
    permute,
    real,
    splat,
    store_some,
    vec,
)

cdef enum:
    MOST_SIDE = 4
    CHUNK_VECTORS = 8  # of frequencies, that meet every tile before the next ones do

cdef struct SpectrumMatrix:
    # Steps are in elements.
    real* data
    Py_ssize_t row_step, column_step

# For each lane: the other part of its complex number, the real part, the imaginary part; and 1, -1, 1, -1...
cdef lane_index PARTNER[16]
cdef lane_index REAL_PART[16]
cdef lane_index IMAGINARY_PART[16]
cdef real SIGNS[16]
for lane in range(16):
    PARTNER[lane], REAL_PART[lane], IMAGINARY_PART[lane] = lane ^ 1, lane & ~1, lane | 1
    SIGNS[lane] = -1 if lane & 1 else 1


cdef inline void tile(int rows, int columns, SpectrumMatrix a, SpectrumMatrix b, SpectrumMatrix out, Py_ssize_t depth,
                      Py_ssize_t count, bint adds) noexcept nogil:
    """`count` elements, at most one vector, of each entry. Call with literal `rows` and `columns`."""
    cdef ivec partner = load_indices(PARTNER), real_part = load_indices(REAL_PART)
    cdef ivec imaginary_part = load_indices(IMAGINARY_PART)
    cdef vec sums[MOST_SIDE][MOST_SIDE]
    cdef vec values[MOST_SIDE]
    cdef vec turned[MOST_SIDE]
    cdef vec factor, signs = load(SIGNS)
    cdef real* entry
    cdef Py_ssize_t term
    cdef int i, j
    for i in range(rows):
        for j in range(columns):
            sums[i][j] = splat(0)
    for term in range(depth):
        for j in range(columns):
            values[j] = load_some(b.data + term * b.row_step + j * b.column_step, count)
            turned[j] = permute(values[j], partner) * signs
        for i in range(rows):
            factor = load_some(a.data + i * a.row_step + term * a.column_step, count)
            for j in range(columns):
                sums[i][j] += values[j] * permute(factor, real_part)
                sums[i][j] += turned[j] * permute(factor, imaginary_part)
    for i in range(rows):
        for j in range(columns):
            entry = out.data + i * out.row_step + j * out.column_step
            store_some(entry, sums[i][j] + load_some(entry, count) if adds else sums[i][j], count)


cdef inline SpectrumMatrix moved(SpectrumMatrix matrix, Py_ssize_t row, Py_ssize_t column,
                                 Py_ssize_t element) noexcept nogil:
    matrix.data += row * matrix.row_step + column * matrix.column_step + element
    return matrix


cdef inline void sweep(int rows, int columns, SpectrumMatrix a, SpectrumMatrix b, SpectrumMatrix out, Py_ssize_t depth,
                       Py_ssize_t count, bint adds) noexcept nogil:
    while count >= LANES:
        tile(rows, columns, a, b, out, depth, LANES, adds)
        a, b, out, count = moved(a, 0, 0, LANES), moved(b, 0, 0, LANES), moved(out, 0, 0, LANES), count - LANES
    if count:
        tile(rows, columns, a, b, out, depth, count, adds)


cdef void multiply(SpectrumMatrix a, SpectrumMatrix b, SpectrumMatrix out, Py_ssize_t rows, Py_ssize_t columns,
                   Py_ssize_t depth, Py_ssize_t count, bint adds) noexcept nogil:
    cdef int side = MOST_SIDE if REGISTERS > 16 else 2
    cdef Py_ssize_t i = 0, j
    cdef bint tall, wide
    cdef SpectrumMatrix left, right, sums
    while i < rows:
        tall, j = i + side <= rows, 0
        while j < columns:
            wide = j + side <= columns
            left, right, sums = moved(a, i, 0, 0), moved(b, 0, j, 0), moved(out, i, j, 0)
            if tall and wide:
                sweep(side, side, left, right, sums, depth, count, adds)
            elif tall:
                sweep(side, 1, left, right, sums, depth, count, adds)
            elif wide:
                sweep(1, side, left, right, sums, depth, count, adds)
            else:
                sweep(1, 1, left, right, sums, depth, count, adds)
            j += side if wide else 1
        i += side if tall else 1


cdef inline SpectrumMatrix matrix_of(const real[:, :, :, :] stack, Py_ssize_t group, Py_ssize_t element) noexcept nogil:
    cdef SpectrumMatrix matrix
    matrix.data = <real*>&stack[group, 0, 0, element]
    matrix.row_step, matrix.column_step = stack.strides[1] // REAL_BYTES, stack.strides[2] // REAL_BYTES
    return matrix


def correlate(const real[:, :, :, :] a, const real[:, :, :, :] b, real[:, :, :, :] out, bint adds):
    """For each group and frequency, `out` becomes, or gains, the matrix product of conj(a) and b.

    The axes are the group, the row, the column, and dense frequencies as pairs of real and imaginary parts.
    """
    cdef Py_ssize_t group, part, first, elements = out.shape[3]
    cdef Py_ssize_t chunk = CHUNK_VECTORS * LANES * max(1, 32 // a.shape[2])
    with nogil:
        for group in range(out.shape[0]):
            for part in range((elements + chunk - 1) // chunk):
                first = part * chunk
                multiply(matrix_of(a, group, first), matrix_of(b, group, first), matrix_of(out, group, first),
                         out.shape[1], out.shape[2], a.shape[2], min(chunk, elements - first), adds)
