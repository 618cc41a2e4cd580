# Lets one vector of output channels span several small groups.

from fastconv._kernels.primitives.copy cimport elements
from fastconv._kernels.runtime.tensor cimport BATCH, DEPTH, HEIGHT, WIDTH, Tensor
from fastconv._kernels.simd cimport (
    LANES, indices_from, ivec, lane_index, load_indices, load_part, permute, real, select, store, vec,
)

cdef struct Groups:
    Py_ssize_t in_channels, out_channels  # of one group
    Py_ssize_t channels                   # output channels of all groups


cdef inline void spread_row(const real* x, Py_ssize_t x_step, Py_ssize_t span, ivec index, real* target,
                            Py_ssize_t target_step, Py_ssize_t count) noexcept nogil:
    """Permute the `span` channels of each pixel into one vector."""
    cdef Py_ssize_t _, part
    cdef vec value
    for _ in range(count):
        value = permute(load_part(x, min(span, <Py_ssize_t>LANES)), index)
        part = LANES
        while part < span:
            value = select(indices_from(index, part),
                           permute(load_part(x + part, min(span - part, <Py_ssize_t>LANES)), index), value)
            part += LANES
        store(target, value)
        x += x_step
        target += target_step


cdef inline void spread_groups(const Groups* groups, const Tensor* x, const Py_ssize_t* count, Py_ssize_t first,
                               Py_ssize_t end, real* target, Py_ssize_t pitch) noexcept nogil:
    """For output channels `first` to `end`, set target[pixel, vector, j, lane] to input j of the lane's group.

    x has channel lanes and starts at the group of `first`. The last vector is moved back to end at
    `end`, if there is room.
    """
    cdef lane_index indices[16]
    cdef Py_ssize_t vector, channel, base, index, place, j, n, d, h, lanes = min(end - first, <Py_ssize_t>LANES)
    cdef const real* source
    cdef real* row
    cdef int i
    for vector in range((end - first + LANES - 1) // LANES):
        channel = min(first + vector * LANES, end - lanes)
        base = channel // groups.out_channels
        index, place = 0, channel - base * groups.out_channels
        for i in range(LANES):
            indices[i], place = index, place + (i < lanes - 1)
            if place == groups.out_channels:
                index, place = index + groups.in_channels, 0
        source = <const real*>x.data + (base - first // groups.out_channels) * groups.in_channels
        row = target + vector * groups.in_channels * LANES
        for n in range(count[BATCH]):
            for d in range(count[DEPTH]):
                for h in range(count[HEIGHT]):
                    for j in range(groups.in_channels):
                        spread_row(source + j + n * elements(x, BATCH) + d * elements(x, DEPTH)
                                   + h * elements(x, HEIGHT), elements(x, WIDTH), indices[LANES - 1] + 1,
                                   load_indices(indices), row + j * LANES, pitch, count[WIDTH])
                    row += count[WIDTH] * pitch
