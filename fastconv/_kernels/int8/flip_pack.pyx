# variants: flipped
"""Rewrites panels of 8-bit weights for the flipped tile. See flips.pxd."""

from libc.stdint cimport int32_t, uint32_t

from fastconv._kernels.int8.flips cimport HEADER_WORDS, ExtraStep, FlipHeader, extras_at, steps_at
from fastconv._kernels.runtime.kernel cimport new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor, round_up
from fastconv._kernels.simd cimport LANES, any_lane, ivec, less, load, real, splat, store, vec
from fastconv._kernels.simd.dots cimport short_vec, splat_short, word_vec

cdef enum:
    STEPS_PER_EXTRA = 8  # with fewer, a mask for each vector is quicker

cdef struct FlipParams:
    Py_ssize_t vectors, taps, depth

cdef struct Pairs:
    short_vec first, second


cdef inline Pairs pairs_at(const real* words) noexcept nogil:
    cdef short_vec both = <short_vec>load(words)
    cdef Pairs pairs
    pairs.first, pairs.second = <short_vec>(<word_vec>both << 8) >> 8, both >> 8
    return pairs


cdef inline vec joined(short_vec first, short_vec second) noexcept nogil:
    return <vec>(<word_vec>(first & 255) | <word_vec>(second & 255) << 8)


cdef inline short_vec is_safe(short_vec total) noexcept nogil:
    return <short_vec>(less(total, splat_short(129)) & less(splat_short(-129), total))


cdef inline short_vec has_opposite(short_vec weights) noexcept nogil:
    return <short_vec>less(splat_short(-128), weights)


cdef inline bint flip_together(int vectors, const real* words, real* weights, real* mask, real* extra,
                               real* sums) noexcept nogil:
    """Of a literal number of vectors that share a mask. True if anything is left for the extra step."""
    cdef Pairs pairs[2]
    cdef short_vec plain = splat_short(-1), firsts = plain, seconds = plain, left = ~plain, moved, flipped
    cdef int j
    for j in range(vectors):
        pairs[j] = pairs_at(words + j * LANES)
        plain &= is_safe(pairs[j].first + pairs[j].second)
        firsts &= is_safe(pairs[j].first - pairs[j].second) & has_opposite(pairs[j].first)
        seconds &= is_safe(pairs[j].first - pairs[j].second) & has_opposite(pairs[j].second)
    seconds &= ~plain
    firsts &= ~plain & ~seconds
    store(mask, joined(firsts, seconds))
    for j in range(vectors):
        moved = pairs[j].second & ~(plain | firsts | seconds)
        left |= moved
        store(extra + j * LANES, joined(splat_short(0), moved))
        store(weights + j * LANES,
              joined((pairs[j].first ^ firsts) - firsts, (pairs[j].second ^ seconds) - seconds - moved))
        flipped = (pairs[j].first & firsts) + (pairs[j].second & seconds)
        store(sums + j * LANES, <vec>(<word_vec>load(sums + j * LANES) + <word_vec>(<ivec>flipped >> 16) * 255
                                      + <word_vec>(<ivec>(<word_vec>flipped << 16) >> 16) * 255))
    return any_lane(<ivec>left)


cdef bint flip_panel(const FlipParams* job, Py_ssize_t masks, const real* words, real* target) noexcept nogil:
    """False if a shared mask leaves too many extra steps."""
    cdef Py_ssize_t vectors = job.vectors, steps = job.taps * job.depth, step, j, count = 0
    cdef real* sums = target + HEADER_WORDS
    cdef real* weights = target + steps_at(vectors)
    cdef real* extras = target + extras_at(vectors, masks, steps)
    cdef ExtraStep* listed = <ExtraStep*>(extras + steps * vectors * LANES)
    cdef bint has_extra
    for j in range(vectors):
        store(sums + j * LANES, splat(0))
    for step in range(steps):
        has_extra = masks < vectors and flip_together(2, words, weights, weights + 2 * LANES, extras, sums)
        for j in range(0 if masks < vectors else vectors):
            has_extra |= flip_together(1, words + j * LANES, weights + j * LANES, weights + (vectors + j) * LANES,
                                       extras + j * LANES, sums + j * LANES)
        if has_extra:
            listed[count] = ExtraStep(step // job.depth, step % job.depth)
            count, extras = count + 1, extras + vectors * LANES
            if masks < vectors and count * STEPS_PER_EXTRA > steps:
                return False
        words, weights = words + vectors * LANES, weights + (vectors + masks) * LANES
    for j in range(count):
        (<ExtraStep*>extras)[j] = listed[j]
    (<FlipHeader*>target)[0] = FlipHeader(<int32_t>masks, <int32_t>count)
    return True


cdef inline Py_ssize_t room_for(Py_ssize_t vectors, Py_ssize_t steps) noexcept nogil:
    return round_up(extras_at(vectors, vectors, steps) + steps * (vectors * LANES + sizeof(ExtraStep) // 4), 16)


def panel_words(Py_ssize_t vectors, Py_ssize_t steps):
    """From one rewritten panel to the next. Any weights fit."""
    return room_for(vectors, steps)


cdef void flip_task(const void* params, const Tensor* args, Py_ssize_t panel, const Worker* worker) noexcept nogil:
    cdef const FlipParams* job = <const FlipParams*>params
    cdef Py_ssize_t steps = job.taps * job.depth
    cdef const real* words = <const real*>args[0].data + panel * steps * job.vectors * LANES
    cdef real* target = <real*>(<uint32_t*>args[1].data + panel * room_for(job.vectors, steps))
    if not flip_panel(job, 1, words, target):
        flip_panel(job, job.vectors, words, target)


def kernel(FlipParams job):
    """A task for each panel. Its args are the plain words, and the target."""
    return new_kernel(flip_task, &job, sizeof(job))
