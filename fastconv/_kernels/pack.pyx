"""Packs weights into the panels that tiles read."""

from fastconv._kernels.simd cimport LANES, load, load_part, prefetch, real, store, transpose, vec
from fastconv._kernels.team cimport Team, read_team, spread

cdef enum:
    PARALLEL_ELEMENTS = 1 << 14

cdef struct Packing:
    const real* w
    real* packed
    const Py_ssize_t* lanes
    const Py_ssize_t* taps
    Py_ssize_t width, tap_count, tap_span, channels, channel_step
    Py_ssize_t packed_tap_step, packed_channel_step
    Py_ssize_t panels, panels_per_task
    bint dense_rows  # each lane's weights are one run of w


cdef void gather_lanes(const Packing* p, const Py_ssize_t* lanes, Py_ssize_t count, real* packed) noexcept nogil:
    cdef Py_ssize_t channel, tap, i
    cdef const real* source
    cdef real* target
    for channel in range(p.channels):
        for tap in range(p.tap_count):
            source = p.w + channel * p.channel_step + p.taps[tap]
            target = packed + channel * p.packed_channel_step + tap * p.packed_tap_step
            for i in range(count):
                target[i] = source[lanes[i]] if lanes[i] >= 0 else 0


cdef void spaced_lanes(const Packing* p, const real* w, Py_ssize_t spacing, real* packed) noexcept nogil:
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


cdef void short_runs(const Packing* p, const real* w, Py_ssize_t spacing, real* packed) noexcept nogil:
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


cdef void transposed_lanes(const Packing* p, const Py_ssize_t* lanes, real* packed) noexcept nogil:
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


cdef void pack_panel(const Packing* p, const Py_ssize_t* lanes, real* packed) noexcept nogil:
    cdef bint whole = p.width % LANES == 0, even = True
    cdef Py_ssize_t i
    for i in range(p.width):
        whole &= lanes[i] >= 0
        even &= i < 2 or lanes[i] - lanes[i - 1] == lanes[1] - lanes[0]
    if whole and p.dense_rows:
        for i in range(p.width // LANES):
            transposed_lanes(p, lanes + i * LANES, packed + i * LANES)
    elif whole and even and p.tap_span <= LANES and 4 * p.tap_count >= LANES:
        for i in range(p.width // LANES):
            short_runs(p, p.w + lanes[i * LANES], lanes[1] - lanes[0], packed + i * LANES)
    elif whole and even:
        spaced_lanes(p, p.w + lanes[0], lanes[1] - lanes[0], packed)
    else:
        gather_lanes(p, lanes, p.width, packed)


cdef void pack_task(const void* context, Py_ssize_t task, char* scratch) noexcept nogil:
    cdef const Packing* p = <const Packing*>context
    cdef Py_ssize_t panel, size = p.channels * p.tap_count * p.width
    for panel in range(task * p.panels_per_task, min(p.panels, (task + 1) * p.panels_per_task)):
        pack_panel(p, p.lanes + panel * p.width, p.packed + panel * size)


def pack(const real[::1] w, real[::1] packed, const Py_ssize_t[:, ::1] lanes, const Py_ssize_t[::1] taps,
         Py_ssize_t channels, Py_ssize_t channel_step, bint taps_outer, target):
    """Set packed[panel, channel, tap, lane] to w[lanes[panel, lane] + channel * channel_step + taps[tap]].

    `taps_outer` swaps the two middle axes. A negative lane is filler, and gets zeros.
    """
    cdef Packing p
    cdef Team team
    cdef Py_ssize_t tap, size = channels * taps.shape[0] * lanes.shape[1]
    if size * lanes.shape[0] == 0:
        return
    p.w, p.packed, p.lanes, p.taps = &w[0], &packed[0], &lanes[0, 0], &taps[0]
    p.panels, p.width, p.tap_count = lanes.shape[0], lanes.shape[1], taps.shape[0]
    p.channels, p.channel_step = channels, channel_step
    p.packed_tap_step = p.width * (channels if taps_outer else 1)
    p.packed_channel_step = p.width * (1 if taps_outer else p.tap_count)
    p.panels_per_task = max(1, PARALLEL_ELEMENTS // 2 // size)
    p.dense_rows = (channels == 1 or channel_step == p.tap_count) and channels * p.tap_count >= LANES
    p.tap_span = 0
    for tap in range(p.tap_count):
        p.dense_rows &= taps[tap] == tap
        p.tap_span = max(p.tap_span, taps[tap] + 1)
    read_team(target, &team)
    team.scratch_bytes, team.burst = 0, 1 + (1 << 26) // (size * p.panels_per_task)
    if size * p.panels < PARALLEL_ELEMENTS:
        team.size = team.active = 1
    spread(pack_task, &p, (p.panels + p.panels_per_task - 1) // p.panels_per_task, &team)
