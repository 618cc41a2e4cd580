"""Hands each pooled output's gradient back to its window, with lanes along channels."""

from fastconv._kernels.copy cimport channels_last, copy_t, elements, row_of
from fastconv._kernels.pooling cimport clipped
from fastconv._kernels.program cimport Call
from fastconv._kernels.simd cimport LANES, equal, load, load_some, real, select, sibling, splat, store, vec
from fastconv._kernels.tensor cimport (
    BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved, pixels_in, round_up,
)
from fastconv._kernels.window cimport Window

cdef copy_t copy = <copy_t>sibling(__name__, "copy", "copy")

cdef struct Job:
    bint largest  # only the winner gets it; else every cell does
    Py_ssize_t outputs[3]


cdef inline void share_out(const Job* job, const real* dy, const real* winners, real cell, Py_ssize_t channels,
                           real* dx) noexcept nogil:
    cdef Py_ssize_t i = 0
    cdef vec share
    while i < channels:
        share = load_some(dy + i, channels - i)
        if job.largest:
            share = select(equal(load_some(winners + i, channels - i), splat(cell)), share, splat(0))
        store(dx + i, load(dx + i) + share)
        i += LANES


cdef void gradient_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    """A box of dx, which is the call's y. dy (its x) and the winners (its first operand) have channel lanes."""
    cdef Job job = (<const Job*>call.job)[0]
    cdef Window window = call.window[0]
    cdef Tensor dx = moved(&call.y, box.start), dy = call.x, winners = call.post.ops.operand if job.largest else dy
    cdef Py_ssize_t channels = box.count[CHANNEL], pitch = round_up(channels, LANES), n, d, h, w, i, j, k
    cdef Tensor sums = channels_last(<real*>scratch, box.count, pitch)
    cdef Py_ssize_t[3] first, end, at, cells
    for i in range(3):
        k = box.start[DEPTH + i] + window.axis[i].pad
        first[i] = ceil_div(max(0, k - window.axis[i].kernel + 1), window.axis[i].stride)
        end[i] = min(job.outputs[i], ceil_div(k + box.count[DEPTH + i], window.axis[i].stride))
    for i in range(pixels_in(box) * pitch // LANES):
        store(<real*>sums.data + i * LANES, splat(0))
    dy.data += box.start[BATCH] * dy.step[BATCH] + box.start[CHANNEL] * sizeof(real)
    winners.data += box.start[BATCH] * winners.step[BATCH] + box.start[CHANNEL] * sizeof(real)
    for n in range(box.count[BATCH]):
        for d in range(first[0], end[0]):
            at[0] = clipped(&window.axis[0], d, &cells[0]) - box.start[DEPTH]
            for h in range(first[1], end[1]):
                at[1] = clipped(&window.axis[1], h, &cells[1]) - box.start[HEIGHT]
                for w in range(first[2], end[2]):
                    at[2] = clipped(&window.axis[2], w, &cells[2]) - box.start[WIDTH]
                    for i in range(max(0, -at[0]), min(cells[0], box.count[DEPTH] - at[0])):
                        for j in range(max(0, -at[1]), min(cells[1], box.count[HEIGHT] - at[1])):
                            for k in range(max(0, -at[2]), min(cells[2], box.count[WIDTH] - at[2])):
                                share_out(&job, row_of(&dy, n, d, h) + w * elements(&dy, WIDTH),
                                          row_of(&winners, n, d, h) + w * elements(&winners, WIDTH),
                                          (i * cells[1] + j) * cells[2] + k, channels,
                                          row_of(&sums, n, at[0] + i, at[1] + j) + (at[2] + k) * pitch)
    copy(&dx, &sums, box.count)


def channel_lanes(Job job):
    """Its scratch holds one box, with whole vectors of channels."""
    return <size_t>gradient_block, (<char*>&job)[:sizeof(Job)]
