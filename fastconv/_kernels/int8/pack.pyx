"""Packs narrow weights into the 32-bit words that dot products take."""

from libc.math cimport fabsf
from libc.stdint cimport int8_t, int16_t, int32_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy

from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport FLOAT32, INT8, INT32, Tensor

cdef enum:
    BLOCK = 64  # words of each lane at a time, so that the lines being written stay in L1

ctypedef fused byte_t:
    int8_t
    uint8_t

cdef struct WordPacking:
    const Py_ssize_t* lanes
    const Py_ssize_t* shifts
    const Py_ssize_t* channels
    const Py_ssize_t* terms
    Py_ssize_t capacity, width, words, panels, panels_per_task

cdef struct LaneWords:
    const Py_ssize_t* terms
    Py_ssize_t count, step
    uint32_t* target


cdef inline uint32_t pack_bytes(int capacity, const byte_t* w, int zero, LaneWords lane) noexcept nogil:
    """Call with a literal capacity. Returns the sum of the terms."""
    cdef int8_t narrow[4]
    cdef int16_t wide[2]
    cdef Py_ssize_t i, offset
    cdef int j, term
    cdef uint32_t total = 0
    for i in range(lane.count):
        for j in range(capacity):
            offset = lane.terms[i * capacity + j]
            term = w[offset] - zero if offset >= 0 else 0
            total += term
            if capacity == 4:
                narrow[j] = term
            else:
                wide[j] = term
        memcpy(lane.target + i * lane.step, <void*>narrow if capacity == 4 else <void*>wide, 4)
    return total


cdef uint32_t pack_integers(int capacity, const byte_t* w, int zero, LaneWords lane) noexcept nogil:
    return pack_bytes(4, w, zero, lane) if capacity == 4 else pack_bytes(2, w, zero, lane)


cdef uint32_t pack_bfloat16(const uint32_t* w, uint32_t least, LaneWords lane) noexcept nogil:
    """Round float32s to nearest even. Returns the least of `least` and the terms' magnitudes but 0, as bits less 1."""
    cdef uint16_t word[2]
    cdef Py_ssize_t i, offset
    cdef uint32_t bits, magnitude = 0x7FFFFFFF, infinity = 0x7F800000, quiet = 0x400000
    cdef int j
    for i in range(lane.count):
        for j in range(2):
            offset = lane.terms[2 * i + j]
            bits = w[offset] if offset >= 0 else 0
            word[j] = (bits | quiet if bits & magnitude > infinity else bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            least = min(least, <uint32_t><uint16_t>((word[j] & 0x7FFF) - 1))
        memcpy(lane.target + i * lane.step, word, 4)
    return least


cdef inline int zero_of(const Tensor* zero_points, Py_ssize_t channel) noexcept nogil:
    if zero_points.data == NULL:
        return 0
    cdef const char* zero = zero_points.data + channel * zero_points.step[0]
    return (<const int32_t*>zero)[0] if zero_points.kind == INT32 else <int>(<const double*>zero)[0]


cdef void pack_panel(const WordPacking* p, const Tensor* args, Py_ssize_t panel) noexcept nogil:
    cdef const char* w = args[0].data
    cdef uint32_t* sums = <uint32_t*>args[3].data
    cdef Py_ssize_t first = 0, i, j, lane
    cdef LaneWords words
    cdef int zero
    for i in range(p.width):
        sums[panel * p.width + i] = 0x7FFF if args[0].kind == FLOAT32 else 0
    while first < p.words:
        words.count, words.step = min(<Py_ssize_t>BLOCK, p.words - first), p.width
        for i in range(p.width):
            lane = panel * p.width + i
            words.target = <uint32_t*>args[2].data + (panel * p.words + first) * p.width + i
            if p.lanes[lane] < 0:
                for j in range(words.count):
                    words.target[j * p.width] = 0
                continue
            words.terms, zero = p.terms + p.shifts[lane] + first * p.capacity, zero_of(&args[1], p.channels[lane])
            if args[0].kind == FLOAT32:
                sums[lane] = pack_bfloat16(<const uint32_t*>w + p.lanes[lane], sums[lane], words)
            elif args[0].kind == INT8:
                sums[lane] += pack_integers(p.capacity, <const int8_t*>w + p.lanes[lane], zero, words)
            else:
                sums[lane] += pack_integers(p.capacity, <const uint8_t*>w + p.lanes[lane], zero, words)
        first += BLOCK


cdef void pack_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const WordPacking* p = <const WordPacking*>params
    cdef Py_ssize_t panel
    for panel in range(task * p.panels_per_task, min(p.panels, (task + 1) * p.panels_per_task)):
        pack_panel(p, args, panel)


def kernel(const Py_ssize_t[:, ::1] lanes, const Py_ssize_t[:, ::1] shifts, const Py_ssize_t[:, ::1] channels,
           const Py_ssize_t[::1] terms, Py_ssize_t words, Py_ssize_t capacity, Py_ssize_t panels_per_task):
    """Sets term t of packed[panel, :, lane] to w[lanes[panel, lane] + terms[shifts[panel, lane] + t]].

    Its args are w, its zero points, packed and sums. A negative lane or term is filler, and gives zero.
    Bytes are packed less zero_points[channels[panel, lane]], and sums[panel, lane] is the sum of a lane's terms: its
    response to an input of ones. float32s are rounded to bfloat16, and their `sums` are for `flushless_floor`.
    """
    cdef WordPacking p = WordPacking(&lanes[0, 0], &shifts[0, 0], &channels[0, 0], &terms[0], capacity, lanes.shape[1],
                                     words, lanes.shape[0], panels_per_task)
    cdef Kernel result = new_kernel(pack_task, &p, sizeof(WordPacking))
    result.keep += [lanes.base, shifts.base, channels.base, terms.base]
    return result


cdef void floor_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    """There are no denormals while every term is normal, and so is the last bit of each product and start."""
    cdef const float* starts = <const float*>args[1].data
    cdef uint32_t least = 0x7FFF
    cdef bint is_tiny = False
    cdef Py_ssize_t i
    for i in range((<const Py_ssize_t*>params)[0]):
        least = min(least, (<const uint32_t*>args[0].data)[i])
        is_tiny |= 0 < fabsf(starts[i]) < 2.0 ** -103
    cdef int exponent = (least + 1) >> 7
    (<uint32_t*>args[2].data)[0] = 0x8000 if is_tiny or not exponent else max(1, 2 * (127 + 7) - 126 - exponent) << 7


def flushless_floor(Py_ssize_t lanes):
    """Finds the bits of the least bfloat16 input that keeps denormals out of some weights' sums, or else 0x8000.

    Its args are the `sums` of `kernel`, the float32 start of each lane, and the uint32 that it sets.
    """
    return new_kernel(floor_task, &lanes, sizeof(lanes))
