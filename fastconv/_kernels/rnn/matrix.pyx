# variants: float32 float64
"""Turns the gradient records of one span of one direction into the gradients of a layer's arguments."""

from libc.string cimport memset

from fastconv._kernels.primitives.gemm cimport START_C, START_ZERO, Product, clear_product, multiply_t
from fastconv._kernels.primitives.table cimport Primitives, primitives_from, primitives_of
from fastconv._kernels.rnn.panels cimport RowMatrix, copy_panels, matrix_of, narrow_row, pair_rows, row_of, turn_band
from fastconv._kernels.runtime.kernel cimport new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor, ceil_div
from fastconv._kernels.simd cimport LANES, REAL_BYTES, lane_sum, load, load_some, real, splat, store_some, vec

cdef Primitives primitives = primitives_of(__name__)

cdef enum:
    FEW_ROWS = 8  # too few to repay packing the right side of a product

cdef struct ProductArgs:
    # `places` has each token's offset in `operand` for a weight's gradient, and else in `result`.
    Tensor gradients, operand, result, sums, places, starts, spans

#: The args of every kernel here.
ARGS = ("gradients", "operand", "result", "sums", "places", "starts", "spans")

cdef struct Tokens:
    Py_ssize_t first, count

cdef struct MatmulBlocks:
    # See `_heuristics.rnn.products.MatmulBlocks`.
    Py_ssize_t rows, columns, depth, panel, panel_step, turned_step, depth_slice, slices

cdef struct Multiplication:
    MatmulBlocks blocks
    Py_ssize_t rows, columns, depth
    bint transposed, accumulate
    multiply_t bfloat16_tile  # or NULL

    # Each task sets the rest.
    RowMatrix a, b, c
    real* sums
    Py_ssize_t first, last


cdef inline Tokens tokens_of(const ProductArgs* given, Py_ssize_t span) noexcept nogil:
    cdef const Py_ssize_t* starts = <const Py_ssize_t*>given.starts.data + 1
    cdef const Py_ssize_t* edges = <const Py_ssize_t*>given.spans.data + span
    return Tokens(starts[edges[1]] - starts[0], starts[edges[0]] - starts[edges[1]])


cdef void add_rows(const real* rows, Py_ssize_t step, Py_ssize_t count, Py_ssize_t length, real* sums,
                   bint accumulate) noexcept nogil:
    """Sum each of `count` rows, which are filled up with zeros to whole vectors."""
    cdef Py_ssize_t row, i
    cdef vec total
    for row in range(count):
        total = splat(0)
        for i in range(ceil_div(length, LANES)):
            total += load(rows + row * step + i * LANES)
        sums[row] = lane_sum(total) + (sums[row] if accumulate else 0)


cdef void multiply_narrowed(multiply_t tile, const Product* given, real* rows, Py_ssize_t row_step) noexcept nogil:
    """With a rounded to bfloat16 in `rows`, and b in place."""
    cdef Product p = given[0]
    cdef Py_ssize_t i
    for i in range(p.rows):
        narrow_row(p.a + i * p.a_row_step, p.depth, <char*>(rows + i * row_step))
    for i in range(ceil_div(p.columns, p.panel)):
        pair_rows(<real*>p.b + i * p.b_panel_step, p.depth, p.panel, min(p.panel, p.columns - i * p.panel))
    p.a, p.a_row_step, p.depth = rows, row_step * REAL_BYTES, ceil_div(p.depth, 2)
    tile(&p)


cdef void multiply_block(const Multiplication* job, Py_ssize_t row, Py_ssize_t column, char* scratch) noexcept nogil:
    """One block of c, over the depth from `first` to `last`. Both operands are packed as they are needed."""
    cdef Py_ssize_t turned_step = job.blocks.turned_step
    cdef Py_ssize_t i, done = job.first
    cdef real* turned = <real*>scratch
    cdef real* panels = turned + job.blocks.rows * turned_step
    cdef Product p
    clear_product(&p)
    p.rows = min(job.blocks.rows, job.rows - row)
    p.columns = min(job.blocks.columns, job.columns - column)
    p.a, p.a_row_step, p.a_step = turned, turned_step, 1
    p.b, p.b_step, p.panel, p.b_panel_step = panels, job.blocks.panel, job.blocks.panel, job.blocks.panel_step
    if job.c.places == NULL:
        p.c, p.c_row_step = row_of(&job.c, row) + column, job.c.row_step
    else:
        p.c, p.c_rows = job.c.data + column, job.c.places + row
    cdef bint in_place = job.b.places == NULL and p.rows <= FEW_ROWS and p.columns % LANES == 0
    in_place &= job.bfloat16_tile == NULL
    while done < job.last:
        p.depth = min(job.blocks.depth, job.last - done)
        if job.transposed:
            for i in range(ceil_div(p.depth, LANES)):
                turn_band(row_of(&job.a, done + i * LANES) + row, job.a.row_step,
                          min(<Py_ssize_t>LANES, p.depth - i * LANES), p.rows, turned + i * LANES,
                          turned_step)
            if job.sums != NULL and column == 0:
                add_rows(turned, turned_step, p.rows, p.depth, job.sums + row, done > 0 or job.accumulate)
        else:
            p.a, p.a_row_step = row_of(&job.a, row) + done, job.a.row_step
        if in_place:
            p.b, p.b_step, p.b_panel_step = row_of(&job.b, done) + column, job.b.row_step, job.blocks.panel
        else:
            copy_panels(&job.b, done, p.depth, column, p.columns, panels, job.blocks.panel, p.b_panel_step)
        p.start_kind = START_C if done > 0 or job.accumulate else START_ZERO
        if job.bfloat16_tile != NULL:
            multiply_narrowed(job.bfloat16_tile, &p, turned, turned_step)
        else:
            primitives.gemm(&p)
        done += p.depth


cdef void clear_block(const Multiplication* job, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(row, min(job.rows, row + job.blocks.rows)):
        memset(row_of(&job.c, i) + column, 0, min(job.blocks.columns, job.columns - column) * REAL_BYTES)
        if job.sums != NULL and column == 0:
            job.sums[i] = 0


cdef void multiply(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef Multiplication job = (<const Multiplication*>params)[0]
    cdef const ProductArgs* given = <const ProductArgs*>args
    cdef Py_ssize_t span = worker.round // job.blocks.slices
    cdef Py_ssize_t column_blocks = ceil_div(job.columns, job.blocks.columns)
    cdef Tokens tokens = tokens_of(given, span)
    cdef const Py_ssize_t* places = <const Py_ssize_t*>given.places.data + tokens.first
    job.a, job.b, job.c = matrix_of(&given.gradients), matrix_of(&given.operand), matrix_of(&given.result)
    if job.transposed:
        job.b.places, job.depth, job.accumulate, job.sums = places, tokens.count, span > 0, <real*>given.sums.data
    else:  # with few tokens the blocks shrink
        job.blocks.rows = ceil_div(tokens.count, ceil_div(job.rows, job.blocks.rows))
        job.c.places, job.rows = places, tokens.count
    job.first = worker.round % job.blocks.slices * job.blocks.depth_slice
    job.last = min(job.depth, job.first + job.blocks.depth_slice)
    cdef Py_ssize_t row = task // column_blocks * job.blocks.rows, column = task % column_blocks * job.blocks.columns
    if job.depth == 0 and worker.round == 0:
        clear_block(&job, row, column)
    elif row < job.rows:
        multiply_block(&job, row, column, worker.scratch)


def product(given, bint accumulate, tuple tile):
    """`given` is a `_heuristics.rnn.products.Matmul`. Each span takes its blocks' `slices` rounds.

    If it is transposed, the spans add up to ``result = gradients.T @ operand`` and ``sums = gradients.sum(0)``.
    Otherwise each sets, or with `accumulate` adds to, its own rows of ``result = gradients @ operand``.
    `tile` has the module of a bfloat16 GEMM, or none.
    """
    cdef Multiplication job
    job.rows, job.columns, job.depth, job.transposed = given.rows, given.columns, given.depth, given.transposed
    job.blocks, job.accumulate, job.sums = given.blocks._asdict(), accumulate, NULL
    job.bfloat16_tile = primitives_from(tile).gemm
    return new_kernel(multiply, &job, sizeof(job))


cdef void sum_columns(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const ProductArgs* given = <const ProductArgs*>args
    cdef Py_ssize_t i, token, left, width = (<const Py_ssize_t*>params)[0]
    cdef Py_ssize_t count = tokens_of(given, worker.round).count
    cdef RowMatrix terms = matrix_of(&given.gradients)
    cdef real* sums
    cdef vec total
    for i in range(ceil_div(width, LANES)):
        sums, left, total = <real*>given.result.data + i * LANES, width - i * LANES, splat(0)
        for token in range(count):
            total += load_some(row_of(&terms, token) + i * LANES, left)
        store_some(sums, total + load_some(sums, left) if worker.round else total, left)


def column_sums(Py_ssize_t width):
    """One task, and a round for each span. They add up to ``result = gradients[:, :width].sum(0)``."""
    return new_kernel(sum_columns, &width, sizeof(width))


cdef void sum_rows(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const ProductArgs* given = <const ProductArgs*>args
    cdef Py_ssize_t i, token, width = (<const Py_ssize_t*>params)[0]
    cdef Tokens tokens = tokens_of(given, worker.round)
    cdef const Py_ssize_t* places = <const Py_ssize_t*>given.places.data + tokens.first
    cdef RowMatrix terms = matrix_of(&given.gradients)
    cdef vec total
    for token in range(tokens.count):
        total = splat(0)
        for i in range(ceil_div(width, LANES)):
            total += load_some(row_of(&terms, token) + i * LANES, width - i * LANES)
        (<real*>given.result.data)[places[token]] += lane_sum(total)


def row_sums(Py_ssize_t width):
    """One task, and a round for each span. It adds ``gradients[:, :width].sum(1)`` to its tokens of `result`."""
    return new_kernel(sum_rows, &width, sizeof(width))
