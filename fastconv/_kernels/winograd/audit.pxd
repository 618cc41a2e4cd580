# Checks a block of Winograd's weight gradient, and sums directly what may be too inexact.
#
# A tap's rounding error follows the sums at the points that it came from. The tap stands if that error is small beside
# a lower bound on its sum of |x| |dy|: part of the tap's own size, plus the products of some pixels. Pixels are taken
# in a fixed order until the bound suffices, so no verdict depends on the shares.

from fastconv._kernels.conv_grad.partials cimport Pass
from fastconv._kernels.simd cimport real
from fastconv._kernels.winograd.tile_grid cimport Line

cdef struct Block:
    # Up to one vector's worth of input channels, with all outputs of a share. Channels count in all groups.
    Py_ssize_t input, inputs, output, outputs
    Py_ssize_t pitch          # the outputs, in whole vectors
    real* taps                # [input, tap, output]
    const real* sums          # [depth tap, point, part, input, output]
    Py_ssize_t point_step, part_step

cdef struct Audit:
    # What is the same for all blocks.
    const Line* lines
    const Py_ssize_t* pixels  # of dy along each axis, with 1 for its channels
    const Py_ssize_t* band    # the most pixels that `staged` and `dy` hold, along each axis
    Py_ssize_t panel, pass_pixels
    real* staged
    real* dy                  # a panel for each pixel of a band, or all outputs for each of a sample
    real* work                # `WinogradShares.layout` has its size, and that of `tables`
    Py_ssize_t* tables

ctypedef void (*audit_t)(const Pass* p, const Audit* audit, const Block* block) noexcept nogil
