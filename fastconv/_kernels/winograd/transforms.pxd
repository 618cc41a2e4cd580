# Winograd's transforms, of one line and of one tile of vectors.
#
# Six points are 0, +-NEAR, +-FAR and infinity. These lose about a quarter as much to rounding as +-1 and
# +-2 do, and cost the same with fused multiply-adds. Four points are 0, +-1 and infinity. One point stands for
# an axis that is not transformed. With p points, a line of r taps gives p + 1 - r outputs.
#
# Call with a literal `kind` and literal counts of points. Counts of cells are best literal, but need not be.

from fastconv._kernels.simd cimport load, pinned, real, splat, store, vec

cdef enum:
    MOST_POINTS = 6  # of a line
    MOST_CELLS = 5   # of its taps, or of its outputs

cdef enum:
    # What is transformed. The first three go to the points, and the last two come back.
    INPUT = 0
    WEIGHTS = 1
    OUTPUT_GRADIENT = 2
    OUTPUT = 3
    WEIGHT_GRADIENT = 4

cdef struct TileCells:
    # The side of a tile that is not its points. Taps beyond those present are zero.
    int rows, columns, present_rows, present_columns


cdef inline TileCells whole_cells(int rows, int columns) noexcept nogil:
    cdef TileCells cells
    cells.rows = cells.present_rows = rows
    cells.columns = cells.present_columns = columns
    return cells


cdef inline double position(int points, int pair) noexcept nogil:
    """The positive point of the first or the second pair."""
    return 1 if points == 4 else 1.5 if pair else 0.625


cdef inline double scale_of(int kind, int points, int pair) noexcept nogil:
    """Interpolation's divisor at a pair of points, or at zero if `pair` is -1. The weights carry it."""
    cdef double own = position(points, pair > 0), other = position(points, pair <= 0)
    if kind != WEIGHTS and kind != WEIGHT_GRADIENT:
        return 1
    if points == 4:
        return 1 if pair < 0 else 0.5
    own, other = own * own, other * other
    return 1 / (own * other) if pair < 0 else 1 / (2 * own * (own - other))


cdef inline void spread_input(int points, const vec* a, vec* b, int step) noexcept nogil:
    cdef double near = position(points, 0), far = position(points, 1)
    cdef double near2 = near * near, far2 = far * far
    cdef vec even, odd
    if points == 4:
        b[0], b[step], b[2 * step], b[3 * step] = a[0] - a[2], a[1] + a[2], a[2] - a[1], a[3] - a[1]
        return
    b[0] = a[4] + splat(near2 * far2) * a[0] - splat(near2 + far2) * a[2]
    b[5 * step] = a[5] + splat(near2 * far2) * a[1] - splat(near2 + far2) * a[3]
    even, odd = a[4] - splat(far2) * a[2], a[3] - splat(far2) * a[1]
    b[step], b[2 * step] = even + splat(near) * odd, even - splat(near) * odd
    even, odd = a[4] - splat(near2) * a[2], a[3] - splat(near2) * a[1]
    b[3 * step], b[4 * step] = even + splat(far) * odd, even - splat(far) * odd


cdef inline void evaluate(int kind, int points, int cells, const vec* a, vec* b, int step) noexcept nogil:
    """The polynomial with 2 or more coefficients `a`, at each point."""
    cdef vec even, odd, last = a[1]
    cdef double x, scale
    cdef int pair, i
    for i in range(2, points - 1):
        if i < cells:
            last = a[i]
    for pair in range(points // 2 - 1):
        x, scale = position(points, pair), scale_of(kind, points, pair)
        even, odd = a[0], a[1]
        if cells > 2:
            even += splat(x * x) * a[2]
        if points > 4 and cells > 3:
            odd += splat(x * x) * a[3]
        if points > 4 and cells > 4:
            even += splat(x * x * x * x) * a[4]
        even *= splat(scale)
        b[(2 * pair + 1) * step] = even + splat(x * scale) * odd
        b[(2 * pair + 2) * step] = even - splat(x * scale) * odd
    b[0], b[(points - 1) * step] = splat(scale_of(kind, points, -1)) * a[0], last


cdef inline void line_to_points(int kind, int points, int cells, const vec* a, vec* b, int step) noexcept nogil:
    if points == 1:
        b[0] = a[0]
    elif kind == INPUT:
        spread_input(points, a, b, step)
    else:
        evaluate(kind, points, cells, a, b, step)


cdef inline void line_from_points(int kind, int points, int cells, const vec* a, vec* b, int step) noexcept nogil:
    """The transpose of `evaluate`."""
    cdef vec halves[4]
    cdef double factors[2]
    cdef vec total
    cdef int pair, i
    if points == 1:
        b[0] = a[0]
        return
    for pair in range(points // 2 - 1):
        halves[2 * pair], halves[2 * pair + 1] = a[2 * pair + 1] + a[2 * pair + 2], a[2 * pair + 1] - a[2 * pair + 2]
        factors[pair] = scale_of(kind, points, pair)
    for i in range(points - 1):
        if i < 2 or i < cells:
            total = splat(factors[0]) * halves[i % 2]
            if i == 0:
                total += splat(scale_of(kind, points, -1)) * a[0]
            elif i == cells - 1:
                total += a[points - 1]
            if points > 4:
                total += splat(factors[1]) * halves[2 + i % 2]
            b[i * step] = total
        for pair in range(points // 2 - 1):
            factors[pair] *= position(points, pair)


cdef inline void tile_to_points(int kind, int height_points, int points, TileCells cells, const real* source,
                                Py_ssize_t row_step, Py_ssize_t column_step, const real** table, real* target,
                                Py_ssize_t step) noexcept nogil:
    """Transform the columns of one tile, and then its rows. The points go row by row to `target`, `step` apart.

    Unless `table` is a literal NULL, it lists the cells column by column, and `row_step` is added to each.
    """
    cdef vec line[MOST_POINTS]
    cdef vec middle[MOST_POINTS * MOST_POINTS]
    cdef int most_rows = height_points if kind == INPUT else max(1, height_points - 1)
    cdef int most_columns = points if kind == INPUT else max(1, points - 1)
    cdef const real* cell
    cdef int i, j
    for j in range(most_columns):
        if j < 2 or j < cells.columns:
            cell = source
            for i in range(most_rows):
                line[i] = splat(0)
                if i < cells.present_rows and j < cells.present_columns:
                    line[i] = pinned(load(cell if table == NULL else table[j * height_points + i] + row_step))
                cell += row_step
            line_to_points(kind, height_points, cells.rows, line, middle + j, points)
            source += column_step
    for i in range(height_points):
        line_to_points(kind, points, cells.columns, middle + i * points, line, 1)
        for j in range(points):
            store(target, line[j])
            target += step


cdef inline void columns_from_points(int kind, int height_points, int points, int rows, const real* source,
                                     Py_ssize_t step, vec* middle) noexcept nogil:
    """Bring back the columns of a tile whose points are `step` apart. Each row of `middle` is then a line of points."""
    cdef vec line[MOST_POINTS]
    cdef const real* cell
    cdef int i, j
    for j in range(points):
        cell = source
        for i in range(height_points):
            line[i] = pinned(load(cell))
            cell += points * step
        line_from_points(kind, height_points, rows, line, middle + j, points)
        source += step
