# Weighted sums of lines for `scipy.signal`, in any order. Whole tiles are read and written.

from fastconv._kernels.simd cimport LANES, is_nan, load, pinned, select, splat, store, unknown, vec

cdef enum:
    SUM_TILE = 8  # vectors
    HALF = SUM_TILE // 2


cdef inline void add_products(int sets, int vectors, const double** rows, const double* w, Py_ssize_t taps,
                              Py_ssize_t first, Py_ssize_t stop, Py_ssize_t at, vec* sums) noexcept nogil:
    """Of the taps from `first` to `stop`. Each of a literal number of `sets` has `taps` weights and `vectors` sums."""
    cdef Py_ssize_t tap
    cdef const double* row = <const double*>unknown(<Py_ssize_t>(rows[first] + at))  # or each vector gets an index
    cdef vec value
    cdef int i, j
    for i in range(vectors):
        for j in range(sets):
            sums[j * vectors + i] = load(row + i * LANES) * splat(w[j * taps + first])
    for tap in range(first + 1, stop):
        row = <const double*>unknown(<Py_ssize_t>(rows[tap] + at))
        for i in range(vectors):
            value = load(row + i * LANES)
            if sets > 1:
                value = pinned(value)
            for j in range(sets):
                sums[j * vectors + i] += value * splat(w[j * taps + tap])


cdef inline void weigh_plainly(int sets, const double** rows, const double* w, Py_ssize_t taps, Py_ssize_t count,
                               double* out, Py_ssize_t set_step) noexcept nogil:
    cdef vec sums[SUM_TILE]
    cdef Py_ssize_t at = 0
    cdef int i, vectors = SUM_TILE // sets
    while at < count:
        add_products(sets, vectors, rows, w, taps, 0, taps, at, sums)
        for i in range(SUM_TILE):
            store(out + i // vectors * set_step + at + i % vectors * LANES, sums[i] + splat(0))  # never -0.0
        at += vectors * LANES


cdef inline void weigh_compensated(const double** rows, const double* w, Py_ssize_t taps, Py_ssize_t chain,
                                   Py_ssize_t count, double* out) noexcept nogil:
    """Each `chain` of terms is added to a total whose lost bits are kept, so the error hardly grows with `taps`."""
    cdef vec totals[HALF]
    cdef vec lost[HALF]
    cdef vec sums[HALF]
    cdef vec total
    cdef Py_ssize_t first, at = 0
    cdef int i
    while at < count:
        for i in range(HALF):
            totals[i] = lost[i] = splat(0)
        first = 0
        while first < taps:
            add_products(1, HALF, rows, w, taps, first, min(first + chain, taps), at, sums)
            for i in range(HALF):
                total = totals[i] + sums[i]
                lost[i] += sums[i] - (total - totals[i])
                totals[i] = total
            first += chain
        for i in range(HALF):
            total = totals[i] + lost[i]
            store(out + at + i * LANES, select(is_nan(total), totals[i], total))  # an infinity loses a NaN
        at += HALF * LANES
