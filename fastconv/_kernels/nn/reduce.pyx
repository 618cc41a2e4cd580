# variants: float32 float64
"""Reductions, softmax and norms: totals over some axes, and then a result made from those.

Axes 0 and 1 are kept, and axis 2 is reduced. Of the last two, one is kept and one reduced. Lanes run along the last.
A tile is some lines of that kept axis. Its terms come in pieces, which are summed in `real` and joined in double.
If the pieces make several blocks, the step's rounds sum the blocks, join them, and write the result.
"""

from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport exp

from fastconv._kernels.nn.calls cimport WholeCall, read_call, share_start
from fastconv._kernels.nn.folds cimport (
    EXPONENTIALS, GREATEST, LEAST, MOMENTS, MOST_LINES, SPLIT_EXPONENTIALS, TOTAL, Factor, Lines, Plane, fold_across,
    fold_along, identity_of, joined_total, rescale,
)
from fastconv._kernels.primitives.copy cimport constant, elements, has_lanes
from fastconv._kernels.primitives.epilogue cimport writes_directly
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call, Operands
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.partition cimport read_layer
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport AXES, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved
from fastconv._kernels.simd cimport LANES, REAL_BYTES, less, load, real, select, splat, square_root, store, vec
from fastconv._kernels.simd.vmath cimport log, log1p_unit

cdef enum:
    BUFFER = 4096

cdef enum:
    SUM, MEAN, SUM_SQUARE, MAX, MIN, SOFTMAX, LOG_SOFTMAX, NORM, GIVEN_NORM

cdef enum:
    # The kernel's own args. The weight and the bias are `real`, and dense or constant along the last axis.
    WEIGHT_ARG, BIAS_ARG, MEAN_ARG, VARIANCE_ARG, PARTIALS_ARG

cdef dict KINDS = {
    "sum": SUM, "mean": MEAN, "sum_square": SUM_SQUARE, "max": MAX, "min": MIN, "softmax": SOFTMAX,
    "log_softmax": LOG_SOFTMAX, "layer_norm": NORM, "group_norm": NORM, "batch_norm": GIVEN_NORM,
}
#: The most lines of a tile, and the most elements of one of its pieces.
LIMITS = MOST_LINES, BUFFER

cdef struct Reduction:
    Operands operands
    int kind
    bint across       # the last axis is the kept one
    bint is_split     # into rounds
    double eps
    Py_ssize_t group  # so many neighbouring lines share their totals
    Py_ssize_t extent[AXES]
    Py_ssize_t lines, terms, block_pieces  # the most of a tile, of a piece's line, and of a block
    Py_ssize_t tiles, blocks, tasks

cdef struct Tile:
    const Reduction* job
    const Call* call
    Box box                   # of the present piece
    Py_ssize_t lines, first_piece, end_piece, run_pieces
    Py_ssize_t staged         # the piece of x that the buffer holds, or -1
    double count              # of the terms in each total
    Lines* totals
    real* buffer

cdef Primitives primitives = primitives_of(__name__)
cdef real ONE = 1, MINUS_ZERO = -0.0


cdef inline void fold_either(int fold, bint across, const Plane* plane, Lines* lines) noexcept nogil:
    if across:
        fold_across(fold, plane[0], lines[0])
    else:
        fold_along(fold, plane[0], lines[0])


cdef void fold_plane(int fold, bint across, const Plane* plane, Lines* lines) noexcept nogil:
    if fold == TOTAL:
        fold_either(TOTAL, across, plane, lines)
    elif fold == MOMENTS:
        fold_either(MOMENTS, across, plane, lines)
    elif fold == EXPONENTIALS:
        fold_either(EXPONENTIALS, across, plane, lines)
    elif fold == SPLIT_EXPONENTIALS:
        fold_either(SPLIT_EXPONENTIALS, across, plane, lines)
    elif fold == GREATEST:
        fold_either(GREATEST, across, plane, lines)
    else:
        fold_either(LEAST, across, plane, lines)


cdef inline Tensor buffer_of(const Tile* tile) noexcept nogil:
    cdef Tensor tensor = constant(tile.buffer)
    tensor.step[HEIGHT], tensor.step[WIDTH] = tile.box.count[WIDTH] * REAL_BYTES, REAL_BYTES
    return tensor


cdef Tensor find_piece(Tile* tile, Py_ssize_t piece, bint reads_x, Plane* plane) noexcept nogil:
    """Move the box to a piece, and stage x if need be. Returns where its results go: to y, or to the buffer."""
    cdef int axis = HEIGHT if tile.job.across else WIDTH
    cdef Box* box = &tile.box
    box.start[DEPTH] = piece // tile.run_pieces if piece >= tile.run_pieces else 0
    box.start[axis] = (piece - box.start[DEPTH] * tile.run_pieces) * tile.job.terms
    box.count[axis] = min(tile.job.terms, tile.job.extent[axis] - box.start[axis])
    cdef Tensor x = moved(&tile.call.x, box.start), buffer = buffer_of(tile), y = buffer
    if writes_directly(tile.call, WIDTH, box.count[WIDTH]):
        y = moved(&tile.call.y, box.start)
    if not reads_x:
        x = y
    elif not has_lanes(&x, WIDTH, box.count[WIDTH]):
        if tile.staged != piece:
            primitives.copy(&buffer, &x, box.count)
        x, tile.staged = buffer, piece
    plane.rows, plane.columns = box.count[HEIGHT], box.count[WIDTH]
    plane.x, plane.x_step = <real*>x.data, elements(&x, HEIGHT)
    plane.y, plane.y_step = <real*>y.data, elements(&y, HEIGHT)
    return y


cdef void share_totals(double* totals, Py_ssize_t lines, Py_ssize_t group) noexcept nogil:
    cdef Py_ssize_t i, _
    cdef double total
    for _ in range(lines // group):
        total = 0
        for i in range(group):
            total += totals[i]
        for i in range(group):
            totals[i] = total
        totals += group


cdef void fill(real* values, Py_ssize_t lines, real value) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(ceil_div(lines, LANES)):
        store(values + i * LANES, splat(value))


cdef void clear_totals(Tile* tile, int fold) noexcept nogil:
    cdef double identity = identity_of(fold)
    cdef Py_ssize_t i
    tile.count = 0
    for i in range(tile.lines):
        tile.totals.first[i], tile.totals.second[i] = identity, 0


cdef void fold_block(Tile* tile, int fold, bint keeps) noexcept nogil:
    """`keeps`: exponentials are left where the results go."""
    cdef Plane plane
    cdef Py_ssize_t piece
    clear_totals(tile, fold)
    for piece in range(tile.first_piece, tile.end_piece):
        find_piece(tile, piece, True, &plane)
        if not keeps:
            plane.y = NULL
        fold_plane(fold, tile.job.across, &plane, tile.totals)
        tile.count += (plane.rows if tile.job.across else plane.columns) * tile.job.group
    if tile.job.group > 1:
        share_totals(tile.totals.first, tile.lines, tile.job.group)
        share_totals(tile.totals.second, tile.lines, tile.job.group)


cdef inline int first_fold(int kind) noexcept nogil:
    if kind == MAX or kind == SOFTMAX or kind == LOG_SOFTMAX:
        return GREATEST
    return LEAST if kind == MIN else MOMENTS if kind == SUM_SQUARE else TOTAL


cdef void find_centers(Tile* tile) noexcept nogil:
    """The mean, or the maximum. That is kept finite, so that a block of -inf adds nothing to a softmax."""
    cdef Lines* totals = tile.totals
    cdef double factor = 1 / tile.count if tile.job.kind == NORM else 1
    cdef real center, lowest = -FLT_MAX if REAL_BYTES == 4 else -DBL_MAX
    cdef Py_ssize_t i
    for i in range(tile.lines):
        center = <real>(totals.first[i] * factor)
        totals.center[i] = lowest if center < lowest else center


cdef void sum_block(Tile* tile, bint keeps) noexcept nogil:
    cdef int kind = tile.job.kind
    fold_block(tile, first_fold(kind), False)
    if kind >= SOFTMAX:
        find_centers(tile)
        fold_block(tile, MOMENTS if kind == NORM else EXPONENTIALS if kind == SOFTMAX else SPLIT_EXPONENTIALS, keeps)


cdef inline double* partial_at(const Tile* tile, Py_ssize_t item) noexcept nogil:
    """A block's count, and then the center and both totals of each line."""
    return <double*>tile.call.own[<int>PARTIALS_ARG].data + item * (1 + 3 * tile.job.lines)


cdef void save_totals(const Tile* tile, double* partial) noexcept nogil:
    cdef Py_ssize_t i, lines = tile.lines
    partial[0] = tile.count
    for i in range(lines):
        partial[1 + i] = tile.totals.center[i]
        partial[1 + lines + i], partial[1 + 2 * lines + i] = tile.totals.first[i], tile.totals.second[i]


cdef void load_totals(Tile* tile, const double* partial) noexcept nogil:
    cdef Py_ssize_t i, lines = tile.lines
    tile.count = partial[0]
    for i in range(lines):
        tile.totals.center[i] = <real>partial[1 + i]
        tile.totals.first[i], tile.totals.second[i] = partial[1 + lines + i], partial[1 + 2 * lines + i]


cdef void join_blocks(Tile* tile, Py_ssize_t item) noexcept nogil:
    """Find the center of all blocks, move each one's totals to it, and join those in order."""
    cdef Lines* totals = tile.totals
    cdef int kind = tile.job.kind, fold = first_fold(kind)
    cdef Py_ssize_t block, i, lines = tile.lines
    cdef const double* partial
    cdef double gap, first, second
    if kind >= SOFTMAX:
        clear_totals(tile, fold)
        for block in range(tile.job.blocks):
            partial = partial_at(tile, item + block)
            tile.count += partial[0]
            for i in range(lines):
                first = partial[1 + i] * (partial[0] if kind == NORM else 1)
                totals.first[i] = joined_total(fold, totals.first[i], first)
        find_centers(tile)
        fold = TOTAL
    clear_totals(tile, fold)
    for block in range(tile.job.blocks):
        partial = partial_at(tile, item + block)
        tile.count += partial[0]
        for i in range(lines):
            gap, first, second = partial[1 + i] - totals.center[i], partial[1 + lines + i], partial[1 + 2 * lines + i]
            if kind == NORM:
                first, second = first + partial[0] * gap, second + gap * (2 * first + partial[0] * gap)
            elif kind >= SOFTMAX and gap != 0:
                first, second = (first + second) * exp(gap), 0
            totals.first[i] = joined_total(fold, totals.first[i], first)
            totals.second[i] += second


cdef inline Tensor one_per_line(Tile* tile, real* values) noexcept nogil:
    """It also shrinks the box to the tile's first term."""
    cdef Tensor tensor = constant(values)
    cdef int axis = HEIGHT if tile.job.across else WIDTH
    tensor.step[WIDTH if tile.job.across else HEIGHT] = REAL_BYTES
    tile.box.start[DEPTH], tile.box.start[axis], tile.box.count[axis] = 0, 0, 1
    return tensor


cdef void write_totals(Tile* tile) noexcept nogil:
    cdef const double* totals = tile.totals.second if tile.job.kind == SUM_SQUARE else tile.totals.first
    cdef double count = tile.count if tile.job.kind == MEAN else 1
    cdef Tensor results = one_per_line(tile, tile.buffer)
    cdef Py_ssize_t i
    for i in range(tile.lines):
        tile.buffer[i] = <real>(totals[i] / count)
    primitives.epilogue(tile.call, &tile.box, &results, 0)


cdef void read_statistic(Tile* tile, int arg, real* values) noexcept nogil:
    cdef Tensor target = one_per_line(tile, values), source = moved(&tile.call.own[arg], tile.box.start)
    primitives.copy(&target, &source, tile.box.count)


cdef void find_scales(Tile* tile) noexcept nogil:
    """The mean is the center and a small rest, so a large one costs no digits."""
    cdef vec excess, near
    cdef Lines* totals = tile.totals
    cdef int kind = tile.job.kind
    cdef double rest, variance, share = 1 / tile.count
    cdef Py_ssize_t i, vector
    fill(totals.scale, tile.lines, 1)
    fill(totals.shift, tile.lines, 0)
    if kind == GIVEN_NORM:
        read_statistic(tile, MEAN_ARG, totals.center)
        read_statistic(tile, VARIANCE_ARG, totals.scale)
    elif kind == NORM:
        for i in range(tile.lines):
            rest = totals.first[i] * share
            variance = totals.second[i] * share - rest * rest
            totals.scale[i], totals.shift[i] = <real>(0 if variance < 0 else variance), <real>-rest
    else:
        for i in range(tile.lines):
            totals.scale[i] = <real>(totals.first[i] + (totals.second[i] - 1 if kind == LOG_SOFTMAX else 0))
    for vector in range(ceil_div(tile.lines, LANES)):
        i = vector * LANES
        if kind == SOFTMAX:
            store(totals.scale + i, splat(1) / load(totals.scale + i))
        elif kind == LOG_SOFTMAX:
            excess = load(totals.scale + i)  # of the sum over 1
            near = log1p_unit(excess)
            store(totals.shift + i, -select(less(excess * excess, splat(0.25)), near, log(splat(1) + excess)))
            store(totals.scale + i, splat(1))
        else:
            store(totals.scale + i, splat(1) / square_root(load(totals.scale + i) + splat(tile.job.eps)))
            store(totals.shift + i, load(totals.shift + i) * load(totals.scale + i))


cdef inline Factor factor_of(const Tile* tile, int arg, const real* absent) noexcept nogil:
    cdef const Tensor* given = &tile.call.own[arg]
    if given.data == NULL:
        return Factor(absent, 0, 0)
    return Factor(<real*>moved(given, tile.box.start).data, elements(given, HEIGHT), elements(given, WIDTH))


cdef void write_block(Tile* tile, bint is_kept) noexcept nogil:
    """`is_kept`: the exponentials already lie where the results go."""
    cdef real zeros[MOST_LINES]
    cdef Lines totals = tile.totals[0]
    cdef Py_ssize_t piece
    cdef Plane plane
    cdef Tensor results
    cdef Factor weight, bias
    find_scales(tile)
    if tile.job.kind == SOFTMAX:
        fill(zeros, tile.lines, 0)
        totals.center = zeros
    for piece in range(tile.first_piece, tile.end_piece):
        results = find_piece(tile, piece, not is_kept, &plane)
        if tile.job.kind == SOFTMAX and not is_kept:
            fold_plane(EXPONENTIALS, tile.job.across, &plane, tile.totals)
            plane.x, plane.x_step = plane.y, plane.y_step
        weight, bias = factor_of(tile, WEIGHT_ARG, &ONE), factor_of(tile, BIAS_ARG, &MINUS_ZERO)
        if tile.job.across:
            rescale(True, plane, totals, weight, bias)
        else:
            rescale(False, plane, totals, weight, bias)
        primitives.epilogue(tile.call, &tile.box, &results, 0)


cdef void run_item(Tile* tile, Py_ssize_t item, Py_ssize_t round) noexcept nogil:
    """One block of one tile."""
    cdef const Reduction* job = tile.job
    cdef int kept = WIDTH if job.across else HEIGHT
    cdef Py_ssize_t block = item % job.blocks, index = item // job.blocks
    cdef Py_ssize_t run_tiles = ceil_div(job.extent[kept], job.lines), outer = index // run_tiles
    cdef bint keeps
    tile.box.start[0], tile.box.start[1] = outer // job.extent[1], outer % job.extent[1]
    tile.box.start[kept] = index % run_tiles * job.lines
    tile.lines = tile.box.count[kept] = min(job.lines, job.extent[kept] - tile.box.start[kept])
    tile.first_piece, tile.staged, tile.count = block * job.block_pieces, -1, 1
    tile.end_piece = min(tile.first_piece + job.block_pieces, job.extent[DEPTH] * tile.run_pieces)
    fill(tile.totals.center, tile.lines, 0)
    if job.kind == GIVEN_NORM:
        write_block(tile, False)
    elif not job.is_split:
        keeps = job.kind == SOFTMAX and (tile.end_piece == 1 or writes_directly(tile.call, WIDTH, 0))
        sum_block(tile, keeps)
        if job.kind >= SOFTMAX:
            write_block(tile, keeps)
        else:
            write_totals(tile)
    elif round == 0:
        sum_block(tile, False)
        save_totals(tile, partial_at(tile, item))
    elif round == 2:
        load_totals(tile, partial_at(tile, item - block))
        write_block(tile, False)
    elif block == 0:
        join_blocks(tile, item)
        if job.kind >= SOFTMAX:
            save_totals(tile, partial_at(tile, item))
        else:
            write_totals(tile)


cdef void run_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const Reduction* job = <const Reduction*>params
    cdef real buffer[BUFFER]
    cdef Py_ssize_t item, items = job.tiles * job.blocks
    cdef WholeCall whole
    cdef real reals[5 * MOST_LINES]
    cdef double doubles[2 * MOST_LINES]
    cdef int n = MOST_LINES
    cdef Lines totals
    cdef Tile tile
    totals.center, totals.scale, totals.shift, totals.spare = reals, reals + n, reals + 2 * n, reals + 3 * n
    totals.first, totals.second = doubles, doubles + n
    tile.job, tile.call, tile.totals, tile.buffer = job, read_call(&whole, &job.operands, args), &totals, buffer
    tile.box.count[0] = tile.box.count[1] = tile.box.count[DEPTH] = 1
    tile.run_pieces = ceil_div(job.extent[HEIGHT if job.across else WIDTH], job.terms)
    for item in range(share_start(task, job.tasks, items), share_start(task + 1, job.tasks, items)):
        run_item(&tile, item, worker.round)


def kernel(str kind, operands, extent, cut, bint across, bint is_split, Py_ssize_t group, double eps):
    """`cut` is a `_heuristics.nn.reduce.Cut`. Returns the kernel, its rounds, and the bytes of its partial totals."""
    cdef Kernel result = new_kernel(run_task, NULL, sizeof(Reduction))
    cdef Reduction* job = <Reduction*>result.data
    cdef int axis
    read_layer(result, &job.operands, operands, 0)
    job.kind, job.across, job.is_split, job.group, job.eps = KINDS[kind], across, is_split, group, eps
    for axis in range(AXES):
        result.put(&job.extent[axis], extent[axis])
    result.put(&job.lines, cut.lines)
    result.put(&job.terms, cut.terms)
    result.put(&job.block_pieces, cut.block_pieces)
    result.put(&job.tiles, cut.tiles)
    result.put(&job.blocks, cut.blocks)
    result.put(&job.tasks, cut.tasks)
    if not is_split or job.kind == GIVEN_NORM:
        return result, 1, 0
    return result, 3 if job.kind >= SOFTMAX else 2, cut.tiles * cut.blocks * (1 + 3 * cut.lines) * sizeof(double)
