# The contract of the integer tile for depthwise layers and small groups.

from fastconv._kernels.simd cimport real

cdef struct Line:
    # sums[output, lane] = start[lane] + the dot products of x[output, taps[tap] + lane] and w[tap, lane].
    # Steps are in words. The outputs are computed in whole tiles, so x and sums need room past their ends.
    Py_ssize_t outputs, x_step, sums_step
    int tile  # 7 or 8
    Py_ssize_t tap_count
    const Py_ssize_t* taps
    const real* x
    const real* w
    const real* start
    real* sums
    # Repeated for `vectors` vectors. The last is moved back, to overlap its neighbour. A single one may have
    # idle lanes, whose sums the next output's replace.
    Py_ssize_t vectors, x_vector_step, x_back, sums_back

ctypedef void (*line_t)(const Line* line) noexcept nogil
