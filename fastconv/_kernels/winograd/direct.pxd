# The tiles that Winograd's transforms would spoil: their outputs are queued, and summed on the GEMM tile.

from fastconv._kernels.primitives.gemm cimport Product, clear_product, multiply_t
from fastconv._kernels.primitives.long_sums cimport multiply_in_blocks
from fastconv._kernels.runtime.tensor cimport ceil_div
from fastconv._kernels.simd cimport LANES, REAL_BYTES, load, real, splat, vec
from fastconv._kernels.winograd.tile_loops cimport TileRow, store_output

cdef enum:
    QUEUED = 96         # whole GEMM tiles of 4, 6 and 8 rows
    MOST_VECTORS = 4    # of a panel
    PASS_BYTES = 16384  # of the weights in one pass, which stay in L1

cdef struct Queue:
    # Outputs of one panel. Offsets are in elements: in the staged input, and from a run's `y` and `addend`.
    Py_ssize_t count
    Py_ssize_t inputs[QUEUED]
    Py_ssize_t outputs[QUEUED]
    Py_ssize_t addends[QUEUED]


cdef inline void store_pixel(const TileRow* run, const real* sums, Py_ssize_t at, Py_ssize_t addend_at) noexcept nogil:
    """Store one output in every channel of the panel. NULL stands for sums of zero."""
    cdef Py_ssize_t vector, channel
    cdef vec value
    for vector in range(ceil_div(run.channels, LANES)):
        channel = vector * LANES
        value = splat(0) if sums == NULL else load(sums + channel)
        if run.bias != NULL:
            value += load(run.bias + channel)
        store_output(run, value, at + channel, addend_at + channel, run.channels - channel)


cdef inline void sum_queue(multiply_t multiply, Queue* queue, const TileRow* run, const real* staged, const real* w,
                           Py_ssize_t channels, Py_ssize_t taps, const Py_ssize_t* offsets) noexcept nogil:
    """`w` is [channel, tap, column]. `offsets` has those of the taps in the input, and then in `w`."""
    cdef vec sums[QUEUED * MOST_VECTORS]
    cdef Py_ssize_t terms = PASS_BYTES // (run.pitch * REAL_BYTES), depth = min(channels, max(32, terms // taps)), i
    cdef Product p
    clear_product(&p)
    p.rows, p.columns, p.taps, p.depth = queue.count, ceil_div(run.channels, LANES) * LANES, taps, channels
    p.a, p.a_rows, p.a_taps, p.a_step = staged, queue.inputs, offsets, 1
    p.b, p.b_taps, p.b_step, p.panel = w, offsets + taps, taps * run.pitch, run.pitch
    p.c, p.c_row_step = <real*>sums, run.pitch
    multiply_in_blocks(multiply, &p, max(1, terms // depth), depth, 1)
    for i in range(queue.count):
        store_pixel(run, p.c + i * run.pitch, queue.outputs[i], queue.addends[i])
