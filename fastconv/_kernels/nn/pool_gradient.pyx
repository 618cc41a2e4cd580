# variants: float32 float64
"""Hands each pooled output's gradient back to its window, with lanes along channels."""

from fastconv._kernels.nn.pooling cimport Counted, clipped, counted_along, counted_rows
from fastconv._kernels.primitives.copy cimport channels_last, elements, row_of
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport (
    BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved, pixels_in, round_up,
)
from fastconv._kernels.runtime.window cimport Axis, Window
from fastconv._kernels.simd cimport LANES, equal, load, load_some, real, select, splat, store, vec

cdef Primitives primitives = primitives_of(__name__)

cdef struct PoolGradientParams:
    bint largest  # only the winner gets it; else every cell gets a share
    Counted counted
    Py_ssize_t after[3]  # the padding
    Py_ssize_t shares  # a byte offset in scratch

cdef struct WindowInBox:
    # Along one axis a window has `cells`, from `at` of the box on. Those from `first` up to `end` are in the box.
    Py_ssize_t at, cells, first, end


cdef inline WindowInBox reach_of(const Axis* axis, Py_ssize_t output, Py_ssize_t start,
                                 Py_ssize_t count) noexcept nogil:
    cdef WindowInBox reach
    reach.at = clipped(axis, output, &reach.cells) - start
    reach.first, reach.end = max(0, -reach.at), count - reach.at
    if axis.dilation > 1:
        reach.first, reach.end = ceil_div(reach.first, axis.dilation), ceil_div(reach.end, axis.dilation)
    reach.end = min(reach.end, reach.cells)
    return reach


cdef inline void share_out(const PoolGradientParams* job, const real* dy, const real* winners, real cell,
                           Py_ssize_t channels, real* dx) noexcept nogil:
    cdef Py_ssize_t i = 0
    cdef vec share
    while i < channels:
        if job.largest:
            share = select(equal(load_some(winners + i, channels - i), splat(cell)),
                           load_some(dy + i, channels - i), splat(0))
        else:
            share = load(dy + i)
        store(dx + i, load(dx + i) + share)
        i += LANES


cdef void gradient_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    """A box of dx, which is the call's y. dy (its x) and the winners (its own arg) have channel lanes."""
    cdef PoolGradientParams job = (<const PoolGradientParams*>call.job)[0]
    cdef Window window = call.window[0]
    cdef Tensor dx = moved(&call.y, box.start), dy = call.x, winners = call.own[0] if job.largest else dy
    cdef Py_ssize_t channels = box.count[CHANNEL], pitch = round_up(channels, LANES), n, d, h, w, i, j, k
    cdef Tensor sums = channels_last(<real*>scratch, box.count, pitch)
    cdef real* shares = <real*>(scratch + job.shares)
    cdef const real* given
    cdef real* row
    cdef Py_ssize_t[3] first, end
    cdef WindowInBox depth, height, width
    cdef const Axis* axis
    cdef double rows
    cdef vec divisor
    for i in range(3):
        axis = &window.axis[i]
        k = box.start[DEPTH + i] + axis.pad
        first[i] = ceil_div(max(0, k - (axis.kernel - 1) * axis.dilation), axis.stride)
        j = (axis.pad + axis.size + job.after[i] - (axis.kernel - 1) * axis.dilation - 1) // axis.stride
        end[i] = min(j + 1, ceil_div(k + box.count[DEPTH + i], axis.stride))
    for i in range(pixels_in(box) * pitch // LANES):
        store(<real*>sums.data + i * LANES, splat(0))
    dy.data += box.start[BATCH] * dy.step[BATCH] + box.start[CHANNEL] * sizeof(real)
    winners.data += box.start[BATCH] * winners.step[BATCH] + box.start[CHANNEL] * sizeof(real)
    for n in range(box.count[BATCH]):
        for d in range(first[0], end[0]):
            depth = reach_of(&window.axis[0], d, box.start[DEPTH], box.count[DEPTH])
            for h in range(first[1], end[1]):
                height = reach_of(&window.axis[1], h, box.start[HEIGHT], box.count[HEIGHT])
                rows = counted_rows(&job.counted, &window, d, h)
                for w in range(first[2], end[2]):
                    width = reach_of(&window.axis[2], w, box.start[WIDTH], box.count[WIDTH])
                    given = row_of(&dy, n, d, h) + w * elements(&dy, WIDTH)
                    if not job.largest:
                        divisor = splat(rows * counted_along(&job.counted, &window, 2, w))
                        for i in range(pitch // LANES):
                            store(shares + i * LANES, load_some(given + i * LANES, channels - i * LANES) / divisor)
                        given = shares
                    for i in range(depth.first, depth.end):
                        for j in range(height.first, height.end):
                            row = row_of(&sums, n, depth.at + i * window.axis[0].dilation,
                                         height.at + j * window.axis[1].dilation)
                            for k in range(width.first, width.end):
                                share_out(&job, given, row_of(&winners, n, d, h) + w * elements(&winners, WIDTH),
                                          (i * height.cells + j) * width.cells + k, channels,
                                          row + (width.at + k * window.axis[2].dilation) * pitch)
    primitives.copy(&dx, &sums, box.count)


def channel_lanes(PoolGradientParams job):
    """Its scratch holds one box and one pixel, with whole vectors of channels."""
    return box_kernel(gradient_block, &job, sizeof(PoolGradientParams))
