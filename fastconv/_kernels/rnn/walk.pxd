# What the time loop of one recurrent layer works on, and how it finds a row's data.
#
# Rows are ranked by length, longest first, so the rows that take a step are always the first ones. A *stream*
# is one direction of one group of rows, and depends on no other. Its hidden units are split among `parts` threads,
# each with `share` pieces. Up to `stream_batch` streams run side by side, each with a state buffer.
#
# Step s of a row is its time s, or its time length - 1 - s in reverse. Each step of a row writes a *record*,
# which starts with the new state; the record of step -1 holds the initial state.

from fastconv._kernels.int8.rnn cimport DotProduct, Operand, StaticScale, narrow_product_t
from fastconv._kernels.primitives.copy cimport copy_t
from fastconv._kernels.primitives.gemm cimport Product
from fastconv._kernels.rnn.cells cimport RecordLayout, Span, cell_t
from fastconv._kernels.rnn.phase_sync cimport PhaseSync
from fastconv._kernels.rnn.rank cimport Rank
from fastconv._kernels.runtime.tensor cimport Tensor
from fastconv._kernels.simd cimport real

cdef struct Sequence:
    # An array of (time or slot, sample, unit), with steps in elements. NULL data stands for zeros.
    real* data
    Py_ssize_t outer, sample, unit

cdef struct CellStage:
    # One product and the cell that finishes it; see `_heuristics.rnn.layout.CellStage`.
    cell_t cell
    Py_ssize_t gates, width, depth, operand, block, grain
    bint has_input
    Py_ssize_t state_at[2]
    Py_ssize_t input_at[2]

cdef struct PanelBlocks:
    # The columns of a panel, the rows of it that are multiplied at a time, and whether to fetch them ahead.
    Py_ssize_t panel, depth
    bint is_far

cdef struct Scratch:
    # See `_heuristics.rnn.forward.Scratch`.
    Py_ssize_t counter_step, ring_at, merged_at, buffer_bytes
    Py_ssize_t sums_step, scores_at, staged_at, staged_step
    Py_ssize_t scales_at[2]
    Py_ssize_t terms_at[2]
    Py_ssize_t terms_step[2]

cdef struct LayerLoop:
    # What the program fixes.
    CellStage stages[2]
    RecordLayout layout
    Scratch scratch
    copy_t copy
    Py_ssize_t stage_count, directions, first_slot, inputs, size, steps, batch
    Py_ssize_t peephole_at[2]
    bint backward, reverse, fused, has_memory
    bint clears_padding  # y is zero from each row's length on
    PanelBlocks of_inputs, of_states
    Py_ssize_t parts, share, groups, rows, chunk
    Py_ssize_t stream_batch, stream_batches, slices, slice_steps
    Py_ssize_t record, gradient_record, ring_record, y_direction_step
    DotProduct dot
    narrow_product_t narrow_product

    # What each task finds from its args and its round.
    const real* input_pack
    const real* state_pack
    Tensor x              # of any type, with its axes numbered as a grid's
    Sequence y, attention     # in backward, y is dy, and the states are their gradients
    Sequence given[2]
    Sequence result[2]
    Sequence tape                 # (direction, record). NULL: the state buffer keeps the last two steps' records.
    Sequence gradients            # (direction, token of the span): a gradient record for each
    StaticScale x_scale, h_scale  # h is rounded to its own at every step
    const Rank* ranks         # NULL if all rows take every step
    const Py_ssize_t* starts  # the first record of each step from -1 on, in a direction's tape
    Py_ssize_t parity
    Py_ssize_t first_step, last_step  # backward takes one span of the steps at a time
    Py_ssize_t first_turn, last_turn

cdef struct StreamCursor:
    # One thread's position in a stream.
    const LayerLoop* job
    const CellStage* stage
    PhaseSync sync
    Py_ssize_t direction, first_rank, rank_step, rows
    Py_ssize_t step, product_rows
    Py_ssize_t merged_row  # where this step's rows start among the merged input products
    Py_ssize_t staged_rows  # of the chunk; 0 until this thread has staged them
    bint starts_chunk
    bint is_closing        # backward, before the first step: only the product for the state's gradient
    const real* unfetched  # of the records that the next step needs
    const real* fetch_end
    real* ring
    real* merged
    real* staged
    real* scores
    Span span
    Product of_state, of_input
    Operand operands[2]  # of these two, if the weights are narrow


cdef inline Py_ssize_t length_of(const StreamCursor* walk, Py_ssize_t row) noexcept nogil:
    if walk.job.ranks == NULL:
        return walk.job.steps
    return walk.job.ranks[walk.first_rank + row * walk.rank_step].length


cdef inline Py_ssize_t rows_at(const StreamCursor* walk, Py_ssize_t step) noexcept nogil:
    """How many of the stream's rows take a step."""
    cdef Py_ssize_t middle, low = 0, high = walk.rows
    if step >= walk.job.last_step:
        return 0
    if walk.job.ranks == NULL:
        return walk.rows
    while low < high:
        middle = (low + high) // 2
        if length_of(walk, middle) > step:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline Py_ssize_t sample_of(const StreamCursor* walk, Py_ssize_t row) noexcept nogil:
    cdef Py_ssize_t rank = walk.first_rank + row * walk.rank_step
    return rank if walk.job.ranks == NULL else walk.job.ranks[rank].sample


cdef inline Py_ssize_t time_of(const StreamCursor* walk, Py_ssize_t step, Py_ssize_t row) noexcept nogil:
    if walk.direction == 1 or walk.job.reverse:
        return length_of(walk, row) - 1 - step
    return step


cdef inline real* row_in(const StreamCursor* walk, const Sequence* grid, Py_ssize_t outer,
                         Py_ssize_t row) noexcept nogil:
    return grid.data + outer * grid.outer + sample_of(walk, row) * grid.sample


cdef inline real* step_in(const StreamCursor* walk, const Sequence* grid, Py_ssize_t step,
                          Py_ssize_t row) noexcept nogil:
    """A row's place in a sequence."""
    return row_in(walk, grid, time_of(walk, step, row), row)


cdef inline real* records_at(const StreamCursor* walk, Py_ssize_t step) noexcept nogil:
    """The record of the stream's first row."""
    cdef const LayerLoop* job = walk.job
    if job.tape.data == NULL:
        return walk.ring + (step & 1) * job.rows * job.ring_record
    cdef Py_ssize_t record = job.starts[step + 1] + walk.first_rank
    return job.tape.data + walk.direction * job.tape.outer + record * job.record


cdef inline real* gradients_at(const StreamCursor* walk, Py_ssize_t step) noexcept nogil:
    """The gradient record of the stream's first row."""
    cdef const LayerLoop* job = walk.job
    cdef Py_ssize_t token = job.starts[step + 1] - job.starts[job.first_step + 1] + walk.first_rank
    return job.gradients.data + walk.direction * job.gradients.outer + token * job.gradient_record
