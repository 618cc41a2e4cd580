# Weighted sums of lines, with the bits of `scipy.ndimage`.
#
# Vectors run across outputs, so each output's terms are added in SciPy's order: in double, and with every
# product rounded before it is added.

from fastconv._kernels.filters.cells cimport bytes_of, from_whole, store_doubles, to_whole
from fastconv._kernels.filters.doubles cimport Wrap, put_vector, rounded, vector_at, whole_at
from fastconv._kernels.runtime.tensor cimport FLOAT32, FLOAT64, INT32, UINT8, UINT16
from fastconv._kernels.simd cimport LANES, settled, splat, unknown, vec

cdef enum:
    # As `_heuristics.filters.problem.FORMS` lists them.
    EVEN        # the centre, and then the sums of pairs from the outside in
    ODD         # the same with differences
    LAST_FIRST  # the last tap, and then the others in order
    FROM_ZERO   # all in order

cdef enum:
    TILE = 8  # vectors
    TAIL = 2

cdef struct Weights:
    const double* w
    Py_ssize_t taps
    int form
    double divisor  # of the sums, unless 0

cdef struct Sink:
    char* data
    Py_ssize_t step  # from one output row to the next
    int kind         # as `put_vector` takes it
    bint rounds      # whether doubles are stored, which are only rounded to that type
    Wrap wrap
    const char* addend  # unless NULL: one row of a weighable `kind`, which is added in that type's arithmetic.


cdef inline char* tile_at(int kind, const char* row, Py_ssize_t at) noexcept nogil:
    """The compiler would otherwise keep an index for each vector of the tile, and spill them."""
    return <char*>unknown(<Py_ssize_t>(row + at * bytes_of(kind)))


cdef inline vec pair_at(int kind, int form, const char* a, const char* b, Py_ssize_t i) noexcept nogil:
    if kind == UINT8 or kind == UINT16:
        if form == EVEN:
            return from_whole(whole_at(kind, a, i) + whole_at(kind, b, i))
        return from_whole(whole_at(kind, a, i) - whole_at(kind, b, i))
    if form == EVEN:
        return vector_at(kind, a, i) + vector_at(kind, b, i)
    return vector_at(kind, a, i) - vector_at(kind, b, i)


cdef inline void add_pairs(int vectors, int kind, int form, const Weights* weights, const char** rows, Py_ssize_t at,
                           vec* sums) noexcept nogil:
    cdef Py_ssize_t tap, last = weights.taps - 1
    cdef char* left
    cdef char* right
    cdef vec w
    cdef int i
    for tap in range(last >> 1):
        w, left, right = splat(weights.w[tap]), tile_at(kind, rows[tap], at), tile_at(kind, rows[last - tap], at)
        for i in range(vectors):
            sums[i] += settled(pair_at(kind, form, left, right, i * LANES) * w)


cdef inline void sum_tile(int vectors, int kind, const Weights* weights, const char** rows, Py_ssize_t at,
                          vec* sums) noexcept nogil:
    """Call with literal `vectors` and `kind`."""
    cdef int i, form = weights.form
    cdef Py_ssize_t tap = weights.taps >> 1 if form <= ODD else weights.taps - 1
    cdef char* row
    cdef vec w
    if form == FROM_ZERO:
        for i in range(vectors):
            sums[i] = splat(0)
    else:
        w, row = splat(weights.w[tap]), tile_at(kind, rows[tap], at)
        for i in range(vectors):
            sums[i] = settled(vector_at(kind, row, i * LANES) * w)
    if form == EVEN:
        add_pairs(vectors, kind, EVEN, weights, rows, at, sums)
    elif form == ODD:
        add_pairs(vectors, kind, ODD, weights, rows, at, sums)
    else:
        for tap in range(weights.taps - (form == LAST_FIRST)):
            w, row = splat(weights.w[tap]), tile_at(kind, rows[tap], at)
            for i in range(vectors):
                sums[i] += settled(vector_at(kind, row, i * LANES) * w)


cdef inline void put_tile(int vectors, int kind, bint rounds, Wrap wrap, char* out, Py_ssize_t at,
                          const vec* sums) noexcept nogil:
    cdef int i
    out = tile_at(FLOAT64 if rounds else kind, out, at)
    for i in range(vectors):
        if rounds:
            store_doubles(out + 8 * i * LANES, rounded(kind, wrap, sums[i]))
        else:
            put_vector(kind, out, i * LANES, sums[i])


cdef inline void add_tile(int vectors, int kind, const Sink* sink, Py_ssize_t at, vec* sums) noexcept nogil:
    cdef char* addend = tile_at(kind, sink.addend, at)
    cdef int i
    for i in range(vectors):
        if kind == UINT8 or kind == UINT16:
            sums[i] = from_whole(to_whole(sums[i]) + whole_at(kind, addend, i * LANES))
        else:
            sums[i] = rounded(kind, sink.wrap, sums[i]) + vector_at(kind, addend, i * LANES)


cdef inline void weigh_tile(int vectors, int kind, const Weights* weights, const char** rows, Py_ssize_t at,
                            const Sink* sink, char* out) noexcept nogil:
    """The type of the input and that of the output are chosen apart, so that the code is their sum."""
    cdef vec sums[TILE]
    cdef int i
    if kind == FLOAT64:
        sum_tile(vectors, FLOAT64, weights, rows, at, sums)
    elif kind == FLOAT32:
        sum_tile(vectors, FLOAT32, weights, rows, at, sums)
    elif kind == UINT8:
        sum_tile(vectors, UINT8, weights, rows, at, sums)
    else:
        sum_tile(vectors, UINT16, weights, rows, at, sums)
    if weights.divisor != 0:
        for i in range(vectors):
            sums[i] = sums[i] / splat(weights.divisor)
    if sink.addend != NULL:
        if sink.kind == FLOAT64:
            add_tile(vectors, FLOAT64, sink, at, sums)
        elif sink.kind == FLOAT32:
            add_tile(vectors, FLOAT32, sink, at, sums)
        elif sink.kind == UINT8:
            add_tile(vectors, UINT8, sink, at, sums)
        else:
            add_tile(vectors, UINT16, sink, at, sums)
    if sink.kind == FLOAT64:
        put_tile(vectors, FLOAT64, False, sink.wrap, out, at, sums)
    elif sink.rounds and sink.kind == FLOAT32:
        put_tile(vectors, FLOAT32, True, sink.wrap, out, at, sums)
    elif sink.rounds:
        put_tile(vectors, INT32, True, sink.wrap, out, at, sums)
    elif sink.kind == FLOAT32:
        put_tile(vectors, FLOAT32, False, sink.wrap, out, at, sums)
    elif sink.kind == UINT8:
        put_tile(vectors, UINT8, False, sink.wrap, out, at, sums)
    elif sink.kind == UINT16:
        put_tile(vectors, UINT16, False, sink.wrap, out, at, sums)
    else:
        put_tile(vectors, INT32, False, sink.wrap, out, at, sums)


cdef inline bint is_weighable(int kind) noexcept nogil:
    return kind == FLOAT64 or kind == FLOAT32 or kind == UINT8 or kind == UINT16


cdef inline void weigh_rows(int kind, Weights weights, const char** rows, Py_ssize_t group, Py_ssize_t count,
                            Sink sink) noexcept nogil:
    """Output row r is the sum over ``rows[r:]``. The rows of a group take turns, while their inputs are in L1.

    At least TAIL vectors are read and written. The last tile overlaps its neighbour.
    """
    cdef Py_ssize_t r, at = 0
    count = max(count, <Py_ssize_t>(TAIL * LANES))
    while count >= TILE * LANES and at + TAIL * LANES < count:
        at = min(at, count - TILE * LANES)
        for r in range(group):
            weigh_tile(TILE, kind, &weights, rows + r, at, &sink, sink.data + r * sink.step)
        at += TILE * LANES
    while at < count:
        at = min(at, count - TAIL * LANES)
        for r in range(group):
            weigh_tile(TAIL, kind, &weights, rows + r, at, &sink, sink.data + r * sink.step)
        at += TAIL * LANES
