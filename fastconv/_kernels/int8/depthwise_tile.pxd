# The contract of the integer tile for depthwise layers and small groups.

from fastconv._kernels.int8.tile cimport Rounding
from fastconv._kernels.simd cimport real

cdef struct OutputRow:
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

ctypedef void (*line_t)(const OutputRow* line) noexcept nogil

cdef struct RolledPlane:
    # A kernel three cells wide and at most a word high, from staged bytes straight to y's. Steps are in bytes.
    # There are at least four outputs to a row, and a vector of channels. Or else the kernel is one row of at
    # most a word at stride 1, and the channels are at least four whole vectors.
    # With 16-bit terms it is 3x3, there are at least two vectors of channels, and any outputs.
    Py_ssize_t height, width, channels
    int kernel_height, kernel_width
    int stride                          # 1 or 2, along both axes
    const char* x
    char* y
    Py_ssize_t x_row_step, x_step, y_row_step, y_step
    const real* w
    const real* start
    Rounding rounding

ctypedef void (*roll_t)(const RolledPlane* plane) noexcept nogil
