# Moves blocks of matrices into the panels that the GEMM tile reads.

from fastconv._kernels.runtime.tensor cimport Tensor
from fastconv._kernels.simd cimport LANES, REAL_BYTES, load, load_some, real, splat, store, transpose, vec
from fastconv._kernels.simd.dots cimport paired_bfloat16, store_bfloat16

cdef struct RowMatrix:
    # Its columns lie side by side. Row i is at places[i], or if that is NULL, at i * row_step.
    real* data
    const Py_ssize_t* places
    Py_ssize_t row_step


cdef inline RowMatrix matrix_of(const Tensor* tensor) noexcept nogil:
    return RowMatrix(<real*>tensor.data, NULL, tensor.step[0] // <Py_ssize_t>REAL_BYTES)


cdef inline real* row_of(const RowMatrix* matrix, Py_ssize_t row) noexcept nogil:
    return matrix.data + (matrix.places[row] if matrix.places != NULL else row * matrix.row_step)


cdef inline void turn_square(const real* source, Py_ssize_t source_step, real* target,
                             Py_ssize_t target_step) noexcept nogil:
    cdef vec square[16]
    cdef int i
    for i in range(LANES):
        square[i] = load(source + i * source_step)
    transpose(square)
    for i in range(LANES):
        store(target + i * target_step, square[i])


cdef inline void turn_band(const real* source, Py_ssize_t source_step, Py_ssize_t rows, Py_ssize_t columns,
                           real* target, Py_ssize_t target_step) noexcept nogil:
    """Write each column of at most LANES rows as one vector, filled up with zeros."""
    cdef Py_ssize_t row, column = 0
    while rows == LANES and column + LANES <= columns:
        turn_square(source + column, source_step, target + column * target_step, target_step)
        column += LANES
    while column < columns:
        store(target + column * target_step, splat(0))
        for row in range(rows):
            target[column * target_step + row] = source[row * source_step + column]
        column += 1


cdef inline void copy_panels(const RowMatrix* matrix, Py_ssize_t first_row, Py_ssize_t rows, Py_ssize_t first_column,
                             Py_ssize_t columns, real* target, Py_ssize_t panel, Py_ssize_t panel_step) noexcept nogil:
    """Cut rows into panels. The last vector of each row is filled up with zeros."""
    cdef Py_ssize_t row, column, inside
    cdef const real* source
    cdef real* place
    for row in range(rows):
        source, place = row_of(matrix, first_row + row) + first_column, target + row * panel
        column = inside = 0
        while column < columns:
            store(place + inside, load_some(source + column, columns - column))
            column += LANES
            inside += LANES
            if inside == panel:
                place += panel_step
                inside = 0


cdef inline void pair_rows(real* panel, Py_ssize_t rows, Py_ssize_t width, Py_ssize_t columns) noexcept nogil:
    """Make each two rows of a panel one row of bfloat16 words, in place. Only whole vectors of `columns` are set."""
    cdef Py_ssize_t row, i
    cdef const real* source
    for row in range((rows + 1) // 2):
        for i in range((columns + LANES - 1) // LANES):
            source = panel + 2 * row * width + i * LANES
            store(panel + row * width + i * LANES,
                  paired_bfloat16(load(source), load(source + width) if 2 * row + 1 < rows else splat(0)))


cdef inline void narrow_row(const real* row, Py_ssize_t depth, char* terms) noexcept nogil:
    """To bfloat16, filled up with zeros to whole vectors of reals. It may be done in place."""
    cdef Py_ssize_t i
    for i in range((depth + LANES - 1) // LANES):
        store_bfloat16(terms + 2 * i * LANES, load_some(row + i * LANES, depth - i * LANES))
