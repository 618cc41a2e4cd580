# The walk of a filter whose window is not separable: each output row is made from a list of shifted lines.

from fastconv._kernels.filters.cells cimport Strided
from fastconv._kernels.filters.rows cimport (
    OUTER, OWN_ARGS, PLANE, ROW, Ring, Walk, advance, enter_plane, source_index, stage_fn, take_ring, take_table,
    target_of,
)

cdef enum:
    TAPS = OWN_ARGS  # the arg with the `Tap`s

cdef struct Tap:
    int plane, row, column, level

# `taps` has the address of each tap of the row's first window.
ctypedef void (*reduce_fn)(Walk* walk, const char** taps, Strided target) noexcept nogil


cdef inline void walk_windows(Walk* walk, Py_ssize_t count, stage_fn stage, reduce_fn reduce) noexcept nogil:
    """`stage` must extend its lines."""
    cdef const Tap* taps = <const Tap*>walk.args[<int>TAPS].data
    cdef Py_ssize_t i, row, plane, pitch = walk.grid.lines.pitch, planes = walk.grid.reach[<int>PLANE].taps
    cdef Py_ssize_t cell = walk.cell, lead = walk.lead
    cdef const char** shifted = <const char**>take_table(walk, count)
    cdef Ring* rings = <Ring*>take_table(walk, planes * sizeof(Ring) // sizeof(Py_ssize_t))
    for i in range(planes):
        take_ring(walk, &rings[i])
    for walk.outer in range(walk.start[<int>OUTER], walk.start[<int>OUTER] + walk.count[<int>OUTER]):
        for plane in range(walk.start[<int>PLANE], walk.start[<int>PLANE] + walk.count[<int>PLANE]):
            for i in range(planes):
                enter_plane(walk, &rings[i],
                            source_index(walk.grid, PLANE, plane - walk.grid.reach[<int>PLANE].before + i))
            for row in range(walk.count[<int>ROW]):
                for i in range(planes):
                    advance(walk, &rings[i], stage, row + 1)
                for i in range(count):
                    shifted[i] = (rings[taps[i].plane].rows[row + taps[i].row]
                                  + (taps[i].level * pitch + taps[i].column * cell - lead))
                reduce(walk, shifted, target_of(walk, plane, walk.start[<int>ROW] + row))
