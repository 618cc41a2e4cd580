# variants: float32 float64
"""Pools a window in pieces, each a task of its own, and then joins them in order. Also pools 64-bit integers."""

from libc.float cimport DBL_MAX
from libc.math cimport isfinite, isnan, rint
from libc.stdint cimport INT64_MAX, INT64_MIN, UINT64_MAX, int64_t, uint64_t

from fastconv._kernels.nn.pool_partials cimport Partial, wide
from fastconv._kernels.nn.pool_sums cimport (
    HEADROOM, WindowCells, count_runs, find_run, overflowed, reduce_runs, set_steps,
)
from fastconv._kernels.nn.pooling cimport PARTIALS_ARG, ZEROS_ARG, Counted, clipped, counted_along
from fastconv._kernels.primitives.copy cimport constant
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport (
    AXES, BATCH, CHANNEL, DEPTH, HEIGHT, TYPE_BITS, UINT64, WIDTH, Box, Tensor, ceil_div, moved,
)
from fastconv._kernels.simd cimport LANES, lane, real, vec
from fastconv._kernels.simd.convert cimport move_bytes

cdef Primitives primitives = primitives_of(__name__)

cdef struct PieceParams:
    bint largest, winners  # as in pool_boxes.pxd
    bint exact             # x has 64-bit integers, and so has y unless it holds winners
    Counted counted
    Py_ssize_t pieces, runs    # of a window; of a piece
    Py_ssize_t extent[AXES]    # of the largest y

ctypedef void (*output_t)(const Call* call, Py_ssize_t* at, Py_ssize_t channels, char* scratch) noexcept nogil

cdef double REDUCTION = 2.0 ** -64
cdef wide NO_INTEGER = <wide>INT64_MIN - 1


cdef inline WindowCells cells_of(const Call* call, const Py_ssize_t* at) noexcept nogil:
    cdef WindowCells cells
    cdef const Tensor* x = &call.x
    set_steps(&cells, call.window, x)
    cells.first = (x.data + at[BATCH] * x.step[BATCH] + at[CHANNEL] * x.step[CHANNEL]
                   + clipped(&call.window.axis[0], at[DEPTH], &cells.depth) * x.step[DEPTH]
                   + clipped(&call.window.axis[1], at[HEIGHT], &cells.height) * x.step[HEIGHT]
                   + clipped(&call.window.axis[2], at[WIDTH], &cells.width) * x.step[WIDTH])
    return cells


cdef inline Partial* partials_of(const Call* call, const Py_ssize_t* at) noexcept nogil:
    """The first piece of an output. Those of the next channel follow its last."""
    cdef const PieceParams* job = <const PieceParams*>call.job
    cdef Py_ssize_t index = at[BATCH]
    cdef int axis
    for axis in range(DEPTH, AXES):
        index = index * job.extent[axis] + at[axis]
    return <Partial*>call.own[<int>PARTIALS_ARG].data + (index * job.extent[CHANNEL] + at[CHANNEL]) * job.pieces


cdef inline wide read_integer(int kind, const char* p) noexcept nogil:
    cdef int64_t bits
    if kind > TYPE_BITS:
        move_bytes(kind, <char*>&bits, p)
    else:
        bits = (<const int64_t*>p)[0]
    return <wide><uint64_t>bits if kind & TYPE_BITS == UINT64 else <wide>bits


cdef inline void write_integer(int kind, char* p, wide value) noexcept nogil:
    """Saturates."""
    cdef bint is_unsigned = kind & TYPE_BITS == UINT64
    cdef wide low = 0 if is_unsigned else <wide>INT64_MIN, high = <wide>UINT64_MAX if is_unsigned else <wide>INT64_MAX
    cdef uint64_t bits = <uint64_t>(low if value < low else high if value > high else value)
    if kind > TYPE_BITS:
        move_bytes(kind, p, <char*>&bits)
    else:
        (<uint64_t*>p)[0] = bits


cdef Partial reduce_integers(bint largest, int kind, const WindowCells* cells, Py_ssize_t first,
                             Py_ssize_t end) noexcept nogil:
    cdef Partial partial
    cdef Py_ssize_t run, i, cell, count
    cdef const char* x
    cdef wide value
    partial.whole, partial.winner = NO_INTEGER if largest else 0, 0
    for run in range(first, end):
        x = find_run(cells, run, &cell, &count)
        for i in range(count):
            value = read_integer(kind, x + i * cells.width_step)
            if not largest:
                partial.whole += value
            elif value > partial.whole:
                partial.whole, partial.winner = value, cell + i
    return partial


cdef void reduce_piece(const Call* call, const Py_ssize_t* at, Py_ssize_t channels, Py_ssize_t piece,
                       Partial* partials, char* scratch) noexcept nogil:
    cdef const PieceParams* job = <const PieceParams*>call.job
    cdef WindowCells cells = cells_of(call, at)
    cdef Py_ssize_t c, first = piece * job.runs, end = min(first + job.runs, count_runs(&cells))
    cdef Partial* partial
    cdef vec total, winner
    if job.exact:
        for c in range(channels):
            partials[c * job.pieces] = reduce_integers(job.largest, call.x.kind, &cells, first, end)
            cells.first += call.x.step[CHANNEL]
        return
    total = reduce_runs(primitives.copy, job.largest, 1, &call.x, &cells, channels, first, end, <real*>scratch, &winner)
    for c in range(channels):
        partial = partials + c * job.pieces
        partial.total, partial.winner = lane(total, c), <Py_ssize_t>lane(winner, c)
        partial.reduced = partial.total * REDUCTION
    if not job.largest and overflowed():
        total = reduce_runs(primitives.copy, False, 1.0 / HEADROOM, &call.x, &cells, channels, first, end,
                            <real*>scratch, &winner)
        for c in range(channels):
            partial = partials + c * job.pieces
            if not isfinite(partial.total):
                partial.reduced = lane(total, c) * (HEADROOM * REDUCTION)


cdef Partial join_pieces(const PieceParams* job, const Partial* partials) noexcept nogil:
    cdef Partial result = partials[0]
    cdef const Partial* other
    cdef Py_ssize_t piece
    for piece in range(1, job.pieces):
        other = partials + piece
        if job.largest:
            if other.whole > result.whole if job.exact else other.total > result.total or isnan(other.total):
                result = other[0]
        elif job.exact:
            result.whole += other.whole
        else:
            result.total += other.total
            result.reduced += other.reduced
    return result


cdef inline wide rounded_quotient(wide total, wide divisor) noexcept nogil:
    """Half to even."""
    cdef wide size = -total if total < 0 else total
    cdef wide quotient = size // divisor
    quotient += 2 * (size - quotient * divisor) + (quotient & 1) > divisor
    return -quotient if total < 0 else quotient


cdef inline double real_mean(const Partial* sums, double divisor) noexcept nogil:
    if isfinite(sums.total):
        return sums.total / divisor
    if isfinite(sums.reduced):
        return max(-DBL_MAX, min(DBL_MAX, sums.reduced / divisor / REDUCTION))
    return sums.reduced


cdef void write_output(const Call* call, const Py_ssize_t* at, const Partial* partials) noexcept nogil:
    cdef const PieceParams* job = <const PieceParams*>call.job
    cdef Partial result = join_pieces(job, partials)
    cdef Tensor y = moved(&call.y, at), source
    cdef const real* zeros = <const real*>call.own[<int>ZEROS_ARG].data
    cdef Box cell
    cdef wide divisor = 1
    cdef WindowCells cells
    cdef double zero
    cdef real value
    cdef int i
    for i in range(3):
        divisor *= counted_along(&job.counted, call.window, i, at[DEPTH + i])
    if job.winners:
        value = result.winner
    elif job.exact:
        write_integer(y.kind, y.data, result.whole if job.largest else rounded_quotient(result.whole, divisor))
        return
    elif job.largest:
        value = result.total
    elif zeros == NULL:
        value = real_mean(&result, <double>divisor)
    else:
        cells, zero = cells_of(call, at), zeros[at[CHANNEL]]
        value = rint((result.total - zero * (cells.depth * cells.height * cells.width)) / <double>divisor) + zero
    for i in range(AXES):
        cell.start[i], cell.count[i] = at[i], 1
    source = constant(&value)
    primitives.epilogue(call, &cell, &source, 0)


cdef void reduce_output(const Call* call, Py_ssize_t* at, Py_ssize_t channels, char* scratch) noexcept nogil:
    """The width counts pieces."""
    cdef Py_ssize_t pieces = (<const PieceParams*>call.job).pieces, piece = at[WIDTH] % pieces
    at[WIDTH] //= pieces
    reduce_piece(call, at, channels, piece, partials_of(call, at) + piece, scratch)


cdef void join_output(const Call* call, Py_ssize_t* at, Py_ssize_t channels, char* scratch) noexcept nogil:
    cdef Py_ssize_t _
    for _ in range(channels):
        write_output(call, at, partials_of(call, at))
        at[CHANNEL] += 1


cdef void pool_output(const Call* call, Py_ssize_t* at, Py_ssize_t channels, char* scratch) noexcept nogil:
    """Both steps at once, for a window of one piece."""
    cdef Partial partials[16]
    cdef Py_ssize_t c
    reduce_piece(call, at, channels, 0, partials, scratch)
    for c in range(channels):
        write_output(call, at, partials + c)
        at[CHANNEL] += 1


cdef void each_output(output_t visit, const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef Py_ssize_t at[AXES]
    cdef Py_ssize_t n, v, d, h, w
    for n in range(box.count[BATCH]):
        for v in range(ceil_div(box.count[CHANNEL], LANES)):
            for d in range(box.count[DEPTH]):
                for h in range(box.count[HEIGHT]):
                    for w in range(box.count[WIDTH]):
                        at[BATCH], at[CHANNEL] = box.start[BATCH] + n, box.start[CHANNEL] + v * LANES
                        at[DEPTH], at[HEIGHT] = box.start[DEPTH] + d, box.start[HEIGHT] + h
                        at[WIDTH] = box.start[WIDTH] + w
                        visit(call, at, min(<Py_ssize_t>LANES, box.count[CHANNEL] - v * LANES), scratch)


cdef void reduce_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    each_output(reduce_output, call, box, scratch)


cdef void join_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    each_output(join_output, call, box, scratch)


cdef void whole_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    each_output(pool_output, call, box, scratch)


def reducing(PieceParams job):
    return box_kernel(reduce_block, &job, sizeof(PieceParams))


def joining(PieceParams job):
    return box_kernel(join_block, &job, sizeof(PieceParams))


def whole(PieceParams job):
    return box_kernel(whole_block, &job, sizeof(PieceParams))
