# A box of a depthwise layer with lanes along channels, as depthwise.pyx hands it to either kind of tile.

from fastconv._kernels.primitives.epilogue cimport Epilogue
from fastconv._kernels.runtime.linking cimport table_in
from fastconv._kernels.runtime.tensor cimport DEPTH, Box, Tensor, ceil_div
from fastconv._kernels.runtime.window cimport Window
from fastconv._kernels.simd cimport lane_index, real

cdef struct Vectors:
    # Steps are in elements.
    Box outputs, region  # `region` is the input that is not zero padding
    Window window        # with the steps of `x`
    const real* x        # the region's corner
    const real* w        # [vector, group input or turn, tap, lane]
    const real* bias     # or NULL
    Tensor sums
    Epilogue epilogue
    Py_ssize_t count, w_step    # of vectors
    Py_ssize_t x_back, y_back   # the last vector is moved back by this much, to overlap its neighbour
    Py_ssize_t inputs           # vectors of x for each of y
    Py_ssize_t turns            # the size of groups that stay in their lanes
    lane_index rotation[16]     # the lane before each, within its group
    int tile, chunk

ctypedef void (*compute_t)(const Vectors* vectors, Py_ssize_t* tables) noexcept nogil

cdef struct DepthwiseTiles:
    compute_t slide, roll


cdef inline DepthwiseTiles* tiles_in(object capsule) except NULL:
    return <DepthwiseTiles*>table_in(capsule, "DepthwiseTiles")


cdef inline Py_ssize_t first_tap(const Vectors* v, int i) noexcept nogil:
    """The first output's first tap along spatial axis `i`, counted from the region's start."""
    return v.outputs.start[DEPTH + i] * v.window.axis[i].stride - v.window.axis[i].pad - v.region.start[DEPTH + i]


cdef inline void cells_inside(Py_ssize_t at, Py_ssize_t spacing, Py_ssize_t cells, Py_ssize_t size,
                              Py_ssize_t* first, Py_ssize_t* end) noexcept nogil:
    """Which of the cells `at`, `at + spacing` and so on lie in [0, size)."""
    first[0] = 0 if at >= 0 else min(cells, ceil_div(-at, spacing))
    end[0] = cells
    if at + (cells - 1) * spacing >= size:
        end[0] = max(first[0], ceil_div(size - at, spacing))
