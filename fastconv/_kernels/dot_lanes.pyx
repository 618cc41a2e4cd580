"""The integer tile whose lanes are channels with inputs of their own. Its contract is in dot_lanes.pxd."""

from fastconv._kernels.simd cimport LANES, load, multiply_add, store, vec


cdef inline void tiles(int tile, int tap_count, const Line* line, const real* x, const real* w, vec start,
                       real* target) noexcept nogil:
    """One vector of every output. A literal `tap_count` of 3 keeps the weights in registers; 0 takes any."""
    cdef Py_ssize_t x_step = line.x_step, sums_step = line.sums_step, left = line.outputs, tap
    cdef Py_ssize_t taps = tap_count if tap_count else line.tap_count
    cdef Py_ssize_t offsets[3]
    cdef vec held[3]
    cdef vec sums[8]
    cdef vec weight
    cdef const real* source
    cdef int i
    for i in range(tap_count):
        held[i], offsets[i] = load(w + i * LANES), line.taps[i]
    while left > 0:
        for i in range(tile):
            sums[i] = start
        for tap in range(taps):
            weight = held[tap] if tap_count else load(w + tap * LANES)
            source = x + (offsets[tap] if tap_count else line.taps[tap])
            for i in range(tile):
                sums[i] = multiply_add(sums[i], load(source + i * x_step), weight)
        for i in range(tile):
            store(target, sums[i])
            target += sums_step
        x += tile * x_step
        left -= tile


cdef inline void vectors(int tile, int tap_count, const Line* line) noexcept nogil:
    cdef Py_ssize_t vector
    cdef bint last
    for vector in range(line.vectors):
        last = vector == line.vectors - 1
        tiles(tile, tap_count, line, line.x + vector * line.x_vector_step - last * line.x_back,
              line.w + vector * line.tap_count * LANES, load(line.start + vector * LANES),
              line.sums + vector * LANES - last * line.sums_back)


cdef void run_line(const Line* line) noexcept nogil:
    if line.tap_count == 3:
        if line.tile == 7:
            vectors(7, 3, line)
        else:
            vectors(8, 3, line)
    elif line.tile == 7:
        vectors(7, 0, line)
    else:
        vectors(8, 0, line)


EXPORTS = {"line": <size_t>run_line}
