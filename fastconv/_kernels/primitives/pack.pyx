# variants: float32 float64
"""Packs weights into the panels that tiles read."""

from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor
from fastconv._kernels.simd cimport LANES, load, load_part, prefetch, real, store, transpose, vec

cdef struct PackParams:
    const real* w  # only in a task's own copy
    const Py_ssize_t* lanes
    const Py_ssize_t* taps
    Py_ssize_t width, tap_count, tap_span, channels, channel_step
    Py_ssize_t packed_tap_step, packed_channel_step
    Py_ssize_t panels, panels_per_task
    bint dense_rows  # each lane's weights are one run of w


cdef void gather_lanes(const PackParams* p, const Py_ssize_t* lanes, Py_ssize_t count, real* packed) noexcept nogil:
    cdef Py_ssize_t channel, tap, i
    cdef const real* source
    cdef real* target
    for channel in range(p.channels):
        for tap in range(p.tap_count):
            source = p.w + channel * p.channel_step + p.taps[tap]
            target = packed + channel * p.packed_channel_step + tap * p.packed_tap_step
            for i in range(count):
                target[i] = source[lanes[i]] if lanes[i] >= 0 else 0


cdef void spaced_lanes(const PackParams* p, const real* w, Py_ssize_t spacing, real* packed) noexcept nogil:
    """A panel whose lanes are evenly spaced in w."""
    cdef Py_ssize_t channel, tap, _, j
    cdef const real* source
    cdef real* target
    for channel in range(p.channels):
        for tap in range(p.tap_count):
            source = w + channel * p.channel_step + p.taps[tap]
            target = packed + channel * p.packed_channel_step + tap * p.packed_tap_step
            for _ in range(p.width // LANES):
                if spacing == 1:
                    store(target, load(source))
                else:
                    for j in range(LANES):
                        target[j] = source[j * spacing]
                source += LANES * spacing
                target += LANES


cdef void short_runs(const PackParams* p, const real* w, Py_ssize_t spacing, real* packed) noexcept nogil:
    """One vector of evenly spaced lanes, each with its taps within a vector's length."""
    cdef vec block[16]
    cdef real turned[256]
    cdef Py_ssize_t channel, tap
    cdef int i
    for channel in range(p.channels):
        for i in range(LANES):
            block[i] = load_part(w + channel * p.channel_step + i * spacing, p.tap_span)
            prefetch(w + (channel + 4) * p.channel_step + i * spacing)  # too far apart for the CPU to foresee
        transpose(block)
        for i in range(LANES):
            store(turned + i * LANES, block[i])
        for tap in range(p.tap_count):
            store(packed + tap * p.packed_tap_step, load(turned + p.taps[tap] * LANES))
        packed += p.packed_channel_step


cdef void transposed_lanes(const PackParams* p, const Py_ssize_t* lanes, real* packed) noexcept nogil:
    """One vector of lanes, each with a run of at least LANES weights."""
    cdef vec block[16]
    cdef Py_ssize_t first = 0, channel = 0, tap = 0, rows = p.channels * p.tap_count
    cdef int i
    while first < rows:
        if first + LANES > rows:
            first = rows - LANES
            channel, tap = first // p.tap_count, first % p.tap_count
        for i in range(LANES):
            block[i] = load(p.w + lanes[i] + first)
        transpose(block)
        for i in range(LANES):
            store(packed + channel * p.packed_channel_step + tap * p.packed_tap_step, block[i])
            tap += 1
            if tap == p.tap_count:
                channel, tap = channel + 1, 0
        first += LANES


cdef void channel_runs(const PackParams* p, const Py_ssize_t* lanes, real* packed) noexcept nogil:
    """One vector of lanes, each with a run of at least LANES channels for every tap."""
    cdef vec block[16]
    cdef Py_ssize_t first, tap, j, step = p.packed_channel_step
    cdef const real* source
    cdef real* target
    cdef int i
    for tap in range(p.tap_count):
        for j in range((p.channels + LANES - 1) // LANES):
            first = min(j * LANES, p.channels - LANES)
            source, target = p.w + p.taps[tap] + first, packed + tap * p.packed_tap_step + first * step
            for i in range(LANES):
                block[i] = load(source + lanes[i])
            transpose(block)
            for i in range(LANES):
                store(target + i * step, block[i])


cdef void pack_panel(const PackParams* p, const Py_ssize_t* lanes, real* packed) noexcept nogil:
    cdef bint whole = p.width % LANES == 0, even = True
    cdef Py_ssize_t i
    for i in range(p.width):
        whole &= lanes[i] >= 0
        even &= i < 2 or lanes[i] - lanes[i - 1] == lanes[1] - lanes[0]
    if whole and p.dense_rows:
        for i in range(p.width // LANES):
            transposed_lanes(p, lanes + i * LANES, packed + i * LANES)
    elif whole and p.channel_step == 1 and p.channels >= LANES:
        for i in range(p.width // LANES):
            channel_runs(p, lanes + i * LANES, packed + i * LANES)
    elif whole and even and p.tap_span <= LANES and 4 * p.tap_count >= LANES:
        for i in range(p.width // LANES):
            short_runs(p, p.w + lanes[i * LANES], lanes[1] - lanes[0], packed + i * LANES)
    elif whole and even:
        spaced_lanes(p, p.w + lanes[0], lanes[1] - lanes[0], packed)
    else:
        gather_lanes(p, lanes, p.width, packed)


cdef void pack_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef PackParams p = (<const PackParams*>params)[0]
    cdef Py_ssize_t panel, size = p.channels * p.tap_count * p.width
    p.w = <const real*>args[0].data
    for panel in range(task * p.panels_per_task, min(p.panels, (task + 1) * p.panels_per_task)):
        pack_panel(&p, p.lanes + panel * p.width, <real*>args[1].data + panel * size)


def kernel(const Py_ssize_t[:, ::1] lanes, const Py_ssize_t[::1] taps, Py_ssize_t channels, Py_ssize_t channel_step,
           bint taps_outer, Py_ssize_t panels_per_task):
    """Sets packed[panel, channel, tap, lane] to w[lanes[panel, lane] + channel * channel_step + taps[tap]].

    Its args are w and packed. `taps_outer` swaps the two middle axes. A negative lane is filler, and gets zeros.
    """
    cdef Kernel result = new_kernel(pack_task, NULL, sizeof(PackParams))
    cdef PackParams* p = <PackParams*>result.data
    cdef Py_ssize_t tap
    result.keep += [lanes.base, taps.base]
    p.lanes, p.taps, p.panels_per_task = &lanes[0, 0], &taps[0], panels_per_task
    p.panels, p.width, p.tap_count = lanes.shape[0], lanes.shape[1], taps.shape[0]
    p.channels, p.channel_step = channels, channel_step
    p.packed_tap_step = p.width * (channels if taps_outer else 1)
    p.packed_channel_step = p.width * (1 if taps_outer else p.tap_count)
    p.dense_rows = (channels == 1 or channel_step == p.tap_count) and channels * p.tap_count >= LANES
    for tap in range(p.tap_count):
        p.dense_rows &= taps[tap] == tap
        p.tap_span = max(p.tap_span, taps[tap] + 1)
    return result
