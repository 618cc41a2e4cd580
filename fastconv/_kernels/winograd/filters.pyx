# variants: float32 float64
"""Sums up each group's packed weights in the profile that guard.pxd describes."""

from libc.math cimport INFINITY
from libc.string cimport memset

from fastconv._kernels.runtime.kernel cimport new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor, ceil_div
from fastconv._kernels.simd cimport (
    LANES, REAL_BYTES, absolute, any_lane, at_least, at_most, equal, ivec, lane, less, less_equal, load, nearest, real,
    select, splat, store, store_some, transpose, vec,
)
from fastconv._kernels.winograd.guard cimport LEAST_SUM, LEAST_TERMS, largest, least_size, profile_size, surest

cdef enum:
    # In a trained ResNet-18, a filter's taps differ by up to 6 times, and a channel's shares of the filters by 16.
    TAP_SPREAD = 16
    CHANNEL_SPREAD = 32
    LEAST_SURE = 16        # one part in this many of the weights must be in channels that every filter reads
    NEGLIGIBLE = 128       # a weight this many times below the expected least of its kernel counts as zero
    TERMS_PER_ZERO = 40    # the more weights are zero, the more terms a window needs to meet one that is not
    MAGNIFIED = 1 << 24    # keeps denormal input from vanishing in the guard's products

cdef struct ProfileParams:
    Py_ssize_t groups, channels, taps, panels, panel
    Py_ssize_t step  # elements of each panel's `Findings`, and of its channels' least and largest shares of a filter
    double terms

cdef struct Findings:
    real zeros  # the largest share of a filter's weights that are zero; infinite if a filter is unfit
    real least  # the least sum of a filter that is not all zeros


cdef inline real least_lane(vec v) noexcept nogil:
    cdef real least = lane(v, 0)
    cdef int i
    for i in range(1, LANES):
        least = min(least, lane(v, i))
    return least


cdef inline void add_kernel(int taps, const real* w, Py_ssize_t panel, real* tap_sums, real* size,
                            real* holed) noexcept nogil:
    """Of one channel and one vector of filters. `holed` counts the kernels that have a zero."""
    cdef vec total = splat(0), least = splat(INFINITY), value
    cdef int tap
    for tap in range(taps):
        value = absolute(load(w + tap * panel))
        total, least = total + value, at_most(least, value)
        store(tap_sums + tap * panel, load(tap_sums + tap * panel) + value)
    store(size, total)
    store(holed, load(holed) + select(less(least * splat(<real>NEGLIGIBLE * taps * taps), total), splat(1), splat(0)))


cdef bint has_whole_filter(const ProfileParams* s, const real* w, ivec is_whole) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(s.channels * s.taps):
        is_whole &= equal(load(w + i * s.panel), nearest(load(w + i * s.panel)))
        if not any_lane(is_whole):
            return False
    return True


cdef vec judge_filters(const ProfileParams* s, const real* w, const real* tap_sums, vec holed,
                       Findings* found) noexcept nogil:
    """Add one vector of filters to the findings. Returns one over the sum of each, or 0 if that is 0."""
    cdef vec total = splat(0), low = splat(INFINITY), high = splat(0), value
    cdef Py_ssize_t tap
    for tap in range(s.taps):
        value = load(tap_sums + tap * s.panel)
        total, low, high = total + value, at_most(low, value), at_least(high, value)
    cdef ivec is_used = ~equal(total, splat(0))
    cdef ivec is_even = less_equal(high, splat(TAP_SPREAD) * low) & less(total, splat(INFINITY))
    if any_lane(is_used & ~(is_even & less(splat(least_size()), total))) or has_whole_filter(s, w, is_used):
        found.zeros = INFINITY
    # If a share z of the kernels has a zero, then at most z / (1 - z) / taps of the weights are zeros.
    found.zeros = max(found.zeros, -least_lane(-holed / ((splat(s.channels) - holed) * splat(s.taps))))
    found.least = min(found.least, least_lane(select(is_used, total, splat(INFINITY))))
    return select(is_used, splat(1) / total, splat(0))


cdef void find_shares(const ProfileParams* s, const real* factors, const real* sizes, Py_ssize_t first,
                      real* shares) noexcept nogil:
    """The least and the largest share of a filter that each of one vector of channels has."""
    cdef vec low[16]
    cdef vec high[16]
    cdef vec factor, unused, share
    cdef Py_ssize_t vector, left = s.channels - first
    cdef int i
    for i in range(LANES):
        low[i], high[i] = splat(1), splat(0)
    for vector in range(s.panel // LANES):
        factor = load(factors + vector * LANES)
        unused = select(equal(factor, splat(0)), splat(1), splat(0))
        for i in range(LANES):
            share = factor * load(sizes + (first + min(i, left - 1)) * s.panel + vector * LANES)
            low[i], high[i] = at_most(low[i], share + unused), at_least(high[i], share)
    transpose(low)
    transpose(high)
    for i in range(1, LANES):
        low[0], high[0] = at_most(low[0], low[i]), at_least(high[0], high[i])
    store_some(shares + first, low[0], left)
    store_some(shares + s.channels + first, high[0], left)


cdef void survey_panel(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    """Scratch has a row of the panel's width for `factors`, for each tap and for each channel."""
    cdef const ProfileParams* s = <const ProfileParams*>params
    cdef Py_ssize_t channel, vector, at, panel = s.panel, vectors = s.panel // LANES
    cdef const real* w = <const real*>args[0].data + task * s.channels * s.taps * panel
    cdef real* factors = <real*>worker.scratch
    cdef real* tap_sums = factors + panel
    cdef real* sizes = tap_sums + s.taps * panel
    cdef Findings* found = <Findings*>(<real*>args[1].data + task * s.step)
    memset(factors, 0, (1 + s.taps) * panel * REAL_BYTES)
    for channel in range(s.channels):
        for vector in range(vectors):
            at = vector * LANES
            if s.taps == 9:
                add_kernel(9, w + channel * 9 * panel + at, panel, tap_sums + at, sizes + channel * panel + at,
                           factors + at)
            else:
                add_kernel(s.taps, w + channel * s.taps * panel + at, panel, tap_sums + at,
                           sizes + channel * panel + at, factors + at)
    found.zeros, found.least = 0, 1
    for vector in range(vectors):
        at = vector * LANES
        store(factors + at, judge_filters(s, w + at, tap_sums + at, load(factors + at), found))
    for vector in range(ceil_div(s.channels, LANES)):
        find_shares(s, factors, sizes, vector * LANES, <real*>(found + 1))


cdef void write_profile(const ProfileParams* s, const real* findings, Py_ssize_t panels, real terms,
                        real* profile) noexcept nogil:
    """Join the findings of one group's panels."""
    cdef real* low = surest(profile)
    cdef real* high = largest(profile, s.channels)
    cdef const Findings* found
    cdef const real* shares
    cdef real zeros = 0, least = 1, sure = 0, total = 0
    cdef Py_ssize_t panel, channel
    memset(profile, 0, profile_size(s.channels) * REAL_BYTES)
    for channel in range(s.channels):
        low[channel] = 1
    for panel in range(panels):
        found = <const Findings*>(findings + panel * s.step)
        zeros, least, shares = max(zeros, found.zeros), min(least, found.least), <const real*>(found + 1)
        for channel in range(s.channels):
            low[channel] = min(low[channel], shares[channel])
            high[channel] = max(high[channel], shares[s.channels + channel])
    for channel in range(s.channels):
        low[channel] = MAGNIFIED * min(high[channel], CHANNEL_SPREAD * low[channel])
        high[channel] *= MAGNIFIED
        sure, total = sure + low[channel], total + high[channel]
    if zeros < 0.5 and LEAST_SURE * sure >= total:
        profile[LEAST_TERMS], profile[LEAST_SUM] = terms + TERMS_PER_ZERO * zeros, MAGNIFIED * least_size() / least


cdef void write_profiles(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const ProfileParams* s = <const ProfileParams*>params
    cdef Py_ssize_t group, panels = s.panels // s.groups
    for group in range(s.groups):
        write_profile(s, <const real*>args[0].data + group * panels * s.step, panels, s.terms,
                      <real*>args[1].data + group * profile_size(s.channels))


def profile_elements(Py_ssize_t channels):
    """Of one group."""
    return profile_size(channels)


cdef class Profiler:
    """Two steps. `survey` has a task for each panel, and takes plain weights to findings; `join` those to profiles."""

    cdef readonly object survey, join
    cdef readonly Py_ssize_t findings_bytes, scratch_bytes

    def __init__(self, groups, channels, taps, panels, panel, terms):
        cdef ProfileParams s = ProfileParams(groups, channels, taps, panels, panel, 2 + 2 * channels, terms)
        self.survey, self.join = new_kernel(survey_panel, &s, sizeof(s)), new_kernel(write_profiles, &s, sizeof(s))
        self.findings_bytes = s.panels * s.step * REAL_BYTES
        self.scratch_bytes = (1 + s.taps + s.channels) * s.panel * REAL_BYTES
