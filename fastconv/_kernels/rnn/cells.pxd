# The contract between the time loop and the cells.

from fastconv._kernels.simd cimport real

cdef struct RecordLayout:
    # Where things lie in one row's records. `_heuristics.rnn.layout.RecordLayout` explains the fields.
    Py_ssize_t hidden, memory, middle, saved, second, extra

cdef struct Span:
    # The units from `first` (a multiple of LANES) to `last` of some rows, at one step. Each `_step` is the
    # distance between two rows. Sums start at unit `first`, and hold each vector's gates side by side.
    Py_ssize_t rows, first, last
    RecordLayout layout

    real* sums              # forward: the state product; backward: the gradient of the stage's result
    const real* inputs      # the input product
    Py_ssize_t sums_step, inputs_step

    const real* old         # the records of the step before, and of this one
    real* new
    Py_ssize_t record_step
    bint saving             # whether the records keep the gates

    real* gradient          # this step's gradient records
    real* carry             # the state's gradient, as far as it bypasses the state product
    Py_ssize_t gradient_step, carry_step

    const real* attention   # one per row, or NULL
    const real* peephole    # interleaved like sums of three gates, or NULL

ctypedef void (*cell_t)(const Span* span) noexcept nogil

cdef struct Cell:
    cell_t forward, backward
