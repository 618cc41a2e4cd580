# Which tiles Winograd's transforms may compute. docs/accuracy.md gives the reasoning.
#
# A tile's rounding error follows its largest input and its filter's largest weights, whichever window they belong to.
# filters.pyx sums up each group's weights in a profile. With that, guard_loops.pyx judges each tile from
# the tile's own input, so that no verdict depends on the boxes.

from fastconv._kernels.runtime.tensor cimport Box, round_up
from fastconv._kernels.simd cimport REAL_BYTES, real
from fastconv._kernels.winograd.tile_grid cimport Input, TileAxis

cdef enum:
    # A profile has these two numbers, and then two weights for each input channel: `surest` and `largest`.
    LEAST_TERMS = 0  # a window's sum must exceed this many of its largest term; 0 if no tile may be transformed
    LEAST_SUM = 1    # and this, or else the transforms would lose bits to underflow
    PROFILE_UNIT = 16  # each part of a profile takes a multiple of this

cdef enum:
    TRANSFORM = 0
    ALL_ZERO = 1
    SUM_DIRECTLY = 2

# Set the verdict of each tile of `outputs`, in the order of the tiles. `maps` is scratch: see `map_size`.
ctypedef void (*judge_t)(const TileAxis* lines, const Input* x, const Box* outputs, const real* profile, real* maps,
                         char* verdicts) noexcept nogil


cdef inline Py_ssize_t profile_size(Py_ssize_t channels) noexcept nogil:
    return PROFILE_UNIT + 2 * round_up(channels, PROFILE_UNIT)


cdef inline real* surest(const real* profile) noexcept nogil:
    """How much each channel counts at least, in any filter: generously estimated."""
    return <real*>profile + PROFILE_UNIT


cdef inline real* largest(const real* profile, Py_ssize_t channels) noexcept nogil:
    """How much each channel counts at most."""
    return surest(profile) + round_up(channels, PROFILE_UNIT)


cdef inline Py_ssize_t map_size(Py_ssize_t cells) noexcept nogil:
    """The elements of each of the three maps of a region."""
    return round_up(cells, PROFILE_UNIT) + PROFILE_UNIT


cdef inline double least_size() noexcept nogil:
    """About a million times the least normal number."""
    return 1e-32 if REAL_BYTES == 4 else 1e-295
