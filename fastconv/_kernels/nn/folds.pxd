# The loops of reduce.pyx, on a plane with dense rows. A line of it has one total: each column if the loop
# runs `across` the rows, and otherwise each row. The bits of a total do not depend on the other lines.

from libc.math cimport INFINITY

from fastconv._kernels.runtime.tensor cimport ceil_div
from fastconv._kernels.simd cimport (
    BLOCK_LANES, LANES, at_least, at_most, even_blocks, is_nan, lane, less, load, load_part, load_some, odd_blocks,
    real, select, splat, store, store_part, store_some, vec, zip_high, zip_low,
)
from fastconv._kernels.simd.vmath cimport exp_negative

cdef enum:
    MOST_LINES = 256

cdef enum:
    # What a fold adds to `first`: x; x - center, and its square to `second`; exp(x - center). Or it keeps an extreme.
    # SPLIT_EXPONENTIALS adds those that are 1 to `second`, where they cannot swallow the small ones.
    TOTAL, MOMENTS, EXPONENTIALS, SPLIT_EXPONENTIALS, GREATEST, LEAST

cdef struct Plane:
    Py_ssize_t rows, columns, x_step, y_step
    const real* x
    real* y  # may be x. A fold leaves its exponentials there, unless it is NULL.

cdef struct Lines:
    # Each has MOST_LINES values. They are not arrays, since the compiler would unroll every loop to that bound.
    real* center  # this and the next two are set up to a whole vector
    real* scale
    real* shift
    double* first
    double* second
    real* spare   # twice as long

cdef struct Factor:
    # A weight or a bias over a plane. Its steps are in elements, and that of a column is 0 or 1.
    const real* data
    Py_ssize_t row_step, column_step


cdef inline real identity_of(int fold) noexcept nogil:
    return -INFINITY if fold == GREATEST else INFINITY if fold == LEAST else 0


cdef inline vec term_of(int fold, vec x, vec center) noexcept nogil:
    if fold == EXPONENTIALS or fold == SPLIT_EXPONENTIALS:
        return exp_negative(x - center)
    return x - center if fold == MOMENTS else x


cdef inline vec joined(int fold, vec a, vec b) noexcept nogil:
    """A NaN wins."""
    if fold == GREATEST:
        return select(is_nan(a), a, at_least(b, a))
    if fold == LEAST:
        return select(is_nan(a), a, at_most(b, a))
    return a + b


cdef inline double joined_total(int fold, double a, double b) noexcept nogil:
    if fold == GREATEST:
        return a if (a > b) | (a != a) else b
    if fold == LEAST:
        return a if (a < b) | (a != a) else b
    return a + b


cdef inline real joined_lanes(int fold, vec v) noexcept nogil:
    cdef int _
    for _ in range(LANES // BLOCK_LANES // 2):
        v = joined(fold, even_blocks(v, v), odd_blocks(v, v))
    for _ in range(BLOCK_LANES // 2):
        v = joined(fold, zip_low(v, v), zip_high(v, v))
    return lane(v, 0)


cdef inline void take(int fold, vec term, vec* first, vec* second) noexcept nogil:
    if fold == SPLIT_EXPONENTIALS:
        second[0] += select(less(term, splat(1)), splat(0), term)
        term = select(less(term, splat(1)), term, splat(0))
    first[0] = joined(fold, first[0], term)
    if fold == MOMENTS:
        second[0] += term * term


cdef inline int chains_of(int fold) noexcept nogil:
    """Enough to hide the latency of a join."""
    return 2 if fold == EXPONENTIALS or fold == SPLIT_EXPONENTIALS else 4


cdef inline void start_chains(int fold, vec* first, vec* second) noexcept nogil:
    cdef int j
    for j in range(chains_of(fold)):
        first[j], second[j] = splat(identity_of(fold)), splat(0)


cdef inline void join_chains(int fold, vec* first, vec* second) noexcept nogil:
    cdef int j
    for j in range(1, chains_of(fold)):
        first[0], second[0] = joined(fold, first[0], first[j]), second[0] + second[j]


cdef inline void fold_along(int fold, Plane p, Lines lines) noexcept nogil:
    cdef vec first[4]
    cdef vec second[4]
    cdef real indices[16]
    cdef vec center, term
    cdef Py_ssize_t row, i, stride = chains_of(fold) * LANES
    cdef bint keeps = fold == EXPONENTIALS and p.y != NULL
    cdef int j
    for j in range(LANES):
        indices[j] = j
    cdef vec lane_numbers = load(indices)
    for row in range(p.rows):
        center, i = splat(lines.center[row]), 0
        start_chains(fold, first, second)
        if p.columns >= stride:
            while i + stride <= p.columns:
                for j in range(chains_of(fold)):
                    term = term_of(fold, load(p.x + i + j * LANES), center)
                    if keeps:
                        store(p.y + row * p.y_step + i + j * LANES, term)
                    take(fold, term, first + j, second + j)
                i += stride
            join_chains(fold, first, second)
        while i < p.columns:
            term = term_of(fold, load_some(p.x + i, p.columns - i), center)
            if keeps:
                store_some(p.y + row * p.y_step + i, term, p.columns - i)
            take(fold, select(less(lane_numbers, splat(p.columns - i)), term, splat(identity_of(fold))), first, second)
            i += LANES
        lines.first[row] = joined_total(fold, lines.first[row], joined_lanes(fold, first[0]))
        if fold == MOMENTS or fold == SPLIT_EXPONENTIALS:
            lines.second[row] += joined_lanes(fold, second[0])
        p.x += p.x_step


cdef inline void take_cell(int fold, const Plane* p, Py_ssize_t row, Py_ssize_t column, vec center, vec* first,
                           vec* second) noexcept nogil:
    cdef vec term = term_of(fold, load_some(p.x + row * p.x_step + column, p.columns - column), center)
    if fold == EXPONENTIALS and p.y != NULL:
        store_some(p.y + row * p.y_step + column, term, p.columns - column)
    take(fold, term, first, second)


cdef inline void fold_across(int fold, Plane p, Lines lines) noexcept nogil:
    cdef vec first[4]
    cdef vec second[4]
    cdef real* firsts = lines.spare
    cdef real* seconds = lines.spare + <int>MOST_LINES
    cdef vec center
    cdef Py_ssize_t row, i, vector
    cdef int j
    for vector in range(ceil_div(p.columns, LANES)):
        i, row = vector * LANES, 0
        center = load(lines.center + i)
        start_chains(fold, first, second)
        while row + chains_of(fold) <= p.rows:
            for j in range(chains_of(fold)):
                take_cell(fold, &p, row + j, i, center, first + j, second + j)
            row += chains_of(fold)
        join_chains(fold, first, second)
        while row < p.rows:
            take_cell(fold, &p, row, i, center, first, second)
            row += 1
        store(firsts + i, first[0])
        store(seconds + i, second[0])
    for i in range(p.columns):
        lines.first[i] = joined_total(fold, lines.first[i], firsts[i])
        if fold == MOMENTS or fold == SPLIT_EXPONENTIALS:
            lines.second[i] += seconds[i]


cdef inline void rescale(bint across, Plane p, Lines lines, Factor weight, Factor bias) noexcept nogil:
    """y = ((x - center) * scale + shift) * weight + bias."""
    cdef real same_weight[16]
    cdef real same_bias[16]
    cdef const real* w
    cdef const real* b
    cdef vec center, scale, shift, value
    cdef Py_ssize_t row, i, rest
    for row in range(p.rows):
        # A factor that is constant along the row is read from one vector, so that one loop serves both kinds.
        w, b, i = weight.data + row * weight.row_step, bias.data + row * bias.row_step, 0
        if not weight.column_step:
            store(same_weight, splat(w[0]))
            w = same_weight
        if not bias.column_step:
            store(same_bias, splat(b[0]))
            b = same_bias
        if not across:
            center, scale, shift = splat(lines.center[row]), splat(lines.scale[row]), splat(lines.shift[row])
        while i + LANES <= p.columns:
            if across:
                center, scale, shift = load(lines.center + i), load(lines.scale + i), load(lines.shift + i)
            value = (load(p.x + i) - center) * scale + shift
            store(p.y + i, value * load(w) + load(b))
            i, w, b = i + LANES, w + weight.column_step * LANES, b + bias.column_step * LANES
        rest = p.columns - i
        if rest:
            if across:
                center, scale, shift = load(lines.center + i), load(lines.scale + i), load(lines.shift + i)
            value = (load_part(p.x + i, rest) - center) * scale + shift
            store_part(p.y + i, value * load_part(w, rest) + load_part(b, rest), rest)
        p.x, p.y = p.x + p.x_step, p.y + p.y_step
