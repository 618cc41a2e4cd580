# Checks a block of Winograd's weight gradient, and sums directly what may be too inexact.
#
# A tap's rounding error follows the sums at the points that it came from. The tap stands if that error is small beside
# a lower bound on its sum of |x| |dy|: part of the tap's own size, plus the products of some pixels. Pixels are taken
# in a fixed order until the bound suffices, so no verdict depends on the shares. Each is given for a tile: one vector's
# worth of inputs with one of outputs.

from fastconv._kernels.conv_grad.partials cimport Pass
from fastconv._kernels.primitives.copy cimport channels_last, copy_t, stage_t
from fastconv._kernels.runtime.tensor cimport AXES, CHANNEL, Box, Tensor, ceil_div, moved
from fastconv._kernels.runtime.window cimport Window, region_of
from fastconv._kernels.simd cimport REAL_BYTES, absolute, at_least, load, real, splat, store, vec
from fastconv._kernels.winograd.tile_grid cimport TileAxis
from fastconv._kernels.winograd.transforms cimport WEIGHT_GRADIENT, position, scale_of

cdef struct Block:
    # Up to one vector's worth of input channels, with all outputs of a share. Channels count in all groups.
    Py_ssize_t input, inputs, output, outputs
    Py_ssize_t pitch          # the outputs, in whole vectors
    real* taps                # [input, tap, output]
    real* bounds              # [input, output]: the sum of |x| |dy| from which a tap's error is small enough

cdef struct Audit:
    # What is the same for all blocks.
    const TileAxis* lines
    const Py_ssize_t* pixels  # of dy along each axis, with 1 for its channels
    const Py_ssize_t* band    # the most pixels that `staged` and `dy` hold, along each axis
    Py_ssize_t panel, pass_pixels
    Py_ssize_t tile_cycles    # the most that a tile's direct sums may take, lest Ctrl-C wait
    real* staged
    real* dy                  # a panel for each pixel of a band, or all outputs for each of a sample
    real* missing             # like a block's taps: what is yet to be found of their bounds
    real* work                # `WinogradShares.layout` has its size, and that of `tables`
    Py_ssize_t* tables

cdef struct Redo:
    # What is summed directly of a tile, with a bit for each channel.
    Py_ssize_t kernels          # inputs, on the GEMM tile
    # Or else, over their nonzero pixels. A channel's bit is cleared once its partial sums have proved its bounds.
    Py_ssize_t inputs, outputs
    Py_ssize_t doubted          # inputs for which `missing` is set
    Py_ssize_t cycles           # spent so far

# Both return False if all of dw is left to a direct solver. There is a `Redo` for each vector of outputs.
ctypedef bint (*audit_t)(const Pass* p, const Audit* audit, const Block* block) noexcept nogil
ctypedef bint (*redo_t)(const Pass* p, const Audit* audit, const Block* block, Redo* redo) noexcept nogil


cdef inline Py_ssize_t count_pixels(const Pass* p) noexcept nogil:
    cdef Py_ssize_t count = 1
    cdef int axis
    for axis in range(AXES):
        count *= p.pixels[axis]
    return count


cdef inline Py_ssize_t count_boxes(const Audit* audit, const Py_ssize_t* size) noexcept nogil:
    cdef Py_ssize_t count = 1
    cdef int axis
    for axis in range(AXES):
        count *= ceil_div(audit.pixels[axis], size[axis])
    return count


cdef inline Box find_box(const Audit* audit, const Py_ssize_t* size, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t parts
    cdef Box box
    cdef int axis
    for axis in range(AXES - 1, -1, -1):
        parts = ceil_div(audit.pixels[axis], size[axis])
        box.start[axis] = index % parts * size[axis]
        box.count[axis] = min(size[axis], audit.pixels[axis] - box.start[axis])
        index //= parts
    return box


cdef inline void stage_input(stage_t stage, const Pass* p, const Window* window, const Block* block, const Box* pixels,
                             real* staged) noexcept nogil:
    cdef Box region = region_of(window, pixels)
    region.start[CHANNEL], region.count[CHANNEL] = block.input, block.inputs
    cdef real zero = 0
    stage(staged, &p.x, window, &region, &zero)


cdef inline void copy_dy(copy_t copy, const Pass* p, const Block* block, Box pixels, Py_ssize_t first, Py_ssize_t pitch,
                         real* staged) noexcept nogil:
    """Up to `pitch` outputs of the block, from its `first`."""
    pixels.start[CHANNEL], pixels.count[CHANNEL] = block.output + first, min(pitch, block.outputs - first)
    cdef Tensor source = moved(&p.dy, pixels.start), target = channels_last(staged, pixels.count, pitch)
    copy(&target, &source, pixels.count)


cdef inline double gain(const TileAxis* line, int point) noexcept nogil:
    """The largest factor with which a point enters a tap."""
    cdef int pair = (point - 1) // 2, _
    if point == line.points - 1:
        return 1
    if point == 0:
        return scale_of(WEIGHT_GRADIENT, line.points, -1)
    cdef double factor = scale_of(WEIGHT_GRADIENT, line.points, pair)
    for _ in range(line.taps - 1):
        factor *= max(1, position(line.points, pair))
    return max(factor, -factor)


cdef inline void list_gains(const TileAxis* lines, real* gains) noexcept nogil:
    """The error is taken as two roundings of every point, all of one sign. The bound is that over the tolerance."""
    cdef double ratio = 1.2e-7 / 1e-4 if REAL_BYTES == 4 else 2.2e-16 / 1e-11
    cdef int i, j
    for i in range(lines[0].points):
        for j in range(lines[1].points):
            gains[i * lines[1].points + j] = ratio * gain(&lines[0], i) * gain(&lines[1], j)


cdef inline void raise_bound(int points, const real* sums, Py_ssize_t step, const real* gains,
                             real* bound) noexcept nogil:
    """Make one vector of bounds cover a term of the kernels, whose sums are `step` apart."""
    cdef vec even = splat(0), odd = splat(0)
    cdef int pair
    for pair in range(points // 2):
        even += splat(gains[2 * pair]) * absolute(load(sums + 2 * pair * step))
        odd += splat(gains[2 * pair + 1]) * absolute(load(sums + (2 * pair + 1) * step))
    store(bound, at_least(even + odd, load(bound)))
