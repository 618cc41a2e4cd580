"""Packs narrow weights into the 32-bit words that dot products take."""

from libc.stdint cimport int8_t, int16_t, uint32_t
from libc.string cimport memcpy

from fastconv._kernels.runtime.arrays cimport address_of
from fastconv._kernels.runtime.team cimport Team, read_team, spread

cdef enum:
    TASK_WORDS = 1 << 12
    BLOCK = 64  # words of each lane at a time, so that the lines being written stay in L1

ctypedef fused term_t:
    int8_t
    int16_t

cdef struct Packing:
    const char* w
    uint32_t* packed
    uint32_t* sums
    const Py_ssize_t* lanes
    const Py_ssize_t* shifts
    const Py_ssize_t* terms
    Py_ssize_t size, width, words, panels, panels_per_task


cdef inline uint32_t pack_lane(const term_t* w, const Py_ssize_t* terms, Py_ssize_t words, uint32_t* target,
                               Py_ssize_t step) noexcept nogil:
    cdef term_t word[4]
    cdef Py_ssize_t i, offset
    cdef int j, capacity = 4 // sizeof(term_t)
    cdef uint32_t total = 0
    for i in range(words):
        for j in range(capacity):
            offset = terms[i * capacity + j]
            word[j] = w[offset] if offset >= 0 else 0
            total += word[j]
        memcpy(target + i * step, word, 4)
    return total


cdef void pack_panel(const Packing* p, Py_ssize_t panel) noexcept nogil:
    cdef Py_ssize_t first = 0, i, j, lane, words
    cdef const Py_ssize_t* terms
    cdef uint32_t* target
    while first < p.words:
        words = min(<Py_ssize_t>BLOCK, p.words - first)
        for i in range(p.width):
            lane = panel * p.width + i
            target = p.packed + (panel * p.words + first) * p.width + i
            terms = p.terms + p.shifts[lane] + first * (4 // p.size)
            if p.lanes[lane] < 0:
                for j in range(words):
                    target[j * p.width] = 0
            elif p.size == 1:
                p.sums[lane] += pack_lane(<const int8_t*>p.w + p.lanes[lane], terms, words, target, p.width)
            else:
                p.sums[lane] += pack_lane(<const int16_t*>p.w + p.lanes[lane], terms, words, target, p.width)
        first += BLOCK


cdef void pack_task(const void* context, Py_ssize_t task, char* scratch) noexcept nogil:
    cdef const Packing* p = <const Packing*>context
    cdef Py_ssize_t panel
    for panel in range(task * p.panels_per_task, min(p.panels, (task + 1) * p.panels_per_task)):
        pack_panel(p, panel)


def pack(w, packed, sums, lanes, shifts, terms, Py_ssize_t words, target):
    """Set term t of packed[panel, :, lane] to w[lanes[panel, lane] + terms[shifts[panel, lane] + t]].

    All arrays are dense, and `w` has 8 or 16 bits. A negative lane or term is filler, and gives zero.
    Each lane's terms are also added to sums[panel, lane], which is its response to an input of ones.
    """
    cdef Packing p
    cdef Team team
    p.w, p.size, p.words = address_of(w), w.itemsize, words
    p.packed, p.sums = <uint32_t*>address_of(packed), <uint32_t*>address_of(sums)
    p.lanes, p.shifts = <Py_ssize_t*>address_of(lanes), <Py_ssize_t*>address_of(shifts)
    p.terms = <Py_ssize_t*>address_of(terms)
    p.panels, p.width = lanes.shape
    p.panels_per_task = max(1, TASK_WORDS // (words * p.width))
    read_team(target, &team)
    team.scratch_bytes, team.burst = 0, 1 + (1 << 24) // (words * p.width * p.panels_per_task)
    if p.panels <= p.panels_per_task:
        team.size = team.active = 1
    spread(pack_task, &p, (p.panels + p.panels_per_task - 1) // p.panels_per_task, &team)
