# What the time loop of one recurrent layer works on, and how it finds a row's data.
#
# Rows are ranked by length, longest first, so the rows that take a step are always the first ones. A *stream*
# is one direction of one group of rows, and depends on no other. A crew of threads runs it, each on its own
# *part* of the units, which is a *share* of so many *pieces*. The streams that run side by side are a *wave*,
# and each has a *bay* of the scratch.
#
# Step s of a row is its time s, or its time length - 1 - s in reverse. Each step of a row writes a *record*,
# which starts with the new state; the record of step -1 holds the initial state.

from fastconv._kernels.int8.rnn cimport Integers, Operand
from fastconv._kernels.primitives.copy cimport copy_t
from fastconv._kernels.primitives.gemm cimport Product
from fastconv._kernels.rnn.cells cimport Layout, Span, cell_t
from fastconv._kernels.runtime.phase_sync cimport Member, Post
from fastconv._kernels.runtime.tensor cimport Tensor
from fastconv._kernels.simd cimport real

cdef struct Grid:
    # An array of (time or slot, sample, unit), with steps in elements. NULL data stands for zeros.
    real* data
    Py_ssize_t outer, sample, unit

cdef struct Stage:
    # One product and the cell that finishes it; see `_heuristics.rnn_layout.Stage`.
    cell_t cell
    Py_ssize_t gates, width, depth, operand, block, grain
    bint has_input
    Py_ssize_t state_at[2]
    Py_ssize_t input_at[2]

cdef struct Tiling:
    # The columns of a panel, the rows of it that are multiplied at a time, and whether to fetch them ahead.
    Py_ssize_t panel, depth
    bint is_far

cdef struct Job:
    # What the plan fixes.
    Stage stages[2]
    Layout layout
    copy_t copy
    Py_ssize_t stage_count, directions, first_slot, inputs, size, batch
    Py_ssize_t peephole_at[2]
    bint backward, reverse, fused, has_memory
    Tiling of_inputs, of_states
    Py_ssize_t parts, share, groups, rows, chunk
    Py_ssize_t record, gradient_record, ring_record, staged_step, y_direction_step
    Py_ssize_t bay_bytes, merged_at, sums_step
    Integers integers
    void* integer_product

    # One call.
    const real* input_pack
    const real* state_pack
    Tensor x              # of any type, with its axes numbered as a grid's
    Grid y, attention     # in backward, y is dy, and the states are their gradients
    Grid given[2]
    Grid result[2]
    const Py_ssize_t* order    # the sample of each rank, and its length; both NULL if all are `longest`
    const Py_ssize_t* lengths
    const Py_ssize_t* starts   # the first record of each step from -1 on, in a direction's tape
    Py_ssize_t longest, parity, tape_records
    Py_ssize_t first_step, last_step  # backward can take a span of the steps
    real* tape                 # NULL: only the last two steps' records are kept, in the bay
    real* gradients            # one gradient record for each token of the span

    # One slice of one wave.
    char* bays
    Py_ssize_t first_stream, first_turn, last_turn

cdef struct Walk:
    # One thread's position in a stream.
    const Job* job
    const Stage* stage
    Member member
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
    Operand operands[2]  # of these two, if the weights are integers


cdef inline Post* posts_of(const Job* job, Py_ssize_t bay) noexcept nogil:
    return <Post*>(job.bays + bay * job.bay_bytes)


cdef inline Py_ssize_t length_of(const Walk* walk, Py_ssize_t row) noexcept nogil:
    if walk.job.lengths == NULL:
        return walk.job.longest
    return walk.job.lengths[walk.first_rank + row * walk.rank_step]


cdef inline Py_ssize_t rows_at(const Walk* walk, Py_ssize_t step) noexcept nogil:
    """How many of the stream's rows take a step."""
    cdef Py_ssize_t middle, low = 0, high = walk.rows
    if step >= walk.job.last_step:
        return 0
    if walk.job.lengths == NULL:
        return walk.rows
    while low < high:
        middle = (low + high) // 2
        if length_of(walk, middle) > step:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline Py_ssize_t sample_of(const Walk* walk, Py_ssize_t row) noexcept nogil:
    cdef Py_ssize_t rank = walk.first_rank + row * walk.rank_step
    return rank if walk.job.order == NULL else walk.job.order[rank]


cdef inline Py_ssize_t time_of(const Walk* walk, Py_ssize_t step, Py_ssize_t row) noexcept nogil:
    if walk.direction == 1 or walk.job.reverse:
        return length_of(walk, row) - 1 - step
    return step


cdef inline real* row_in(const Walk* walk, const Grid* grid, Py_ssize_t outer, Py_ssize_t row) noexcept nogil:
    return grid.data + outer * grid.outer + sample_of(walk, row) * grid.sample


cdef inline real* step_in(const Walk* walk, const Grid* grid, Py_ssize_t step, Py_ssize_t row) noexcept nogil:
    """A row's place in a sequence."""
    return row_in(walk, grid, time_of(walk, step, row), row)


cdef inline real* records_at(const Walk* walk, Py_ssize_t step) noexcept nogil:
    """The record of the stream's first row."""
    cdef const Job* job = walk.job
    if job.tape == NULL:
        return walk.ring + (step & 1) * job.rows * job.ring_record
    cdef Py_ssize_t record = job.starts[step + 1] + walk.first_rank
    return job.tape + (walk.direction * job.tape_records + record) * job.record


cdef inline real* gradients_at(const Walk* walk, Py_ssize_t step) noexcept nogil:
    """The gradient record of the stream's first row."""
    cdef const Job* job = walk.job
    cdef Py_ssize_t tokens = job.starts[job.last_step + 1] - job.starts[job.first_step + 1]
    cdef Py_ssize_t token = job.starts[step + 1] - job.starts[job.first_step + 1] + walk.first_rank
    return job.gradients + (walk.direction * tokens + token) * job.gradient_record
