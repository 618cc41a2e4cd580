# variants: float32 float64
"""The time loop of one recurrent layer, for every cell, forward and backward. walk.pxd has its terms."""

from libc.string cimport memset

from fastconv._kernels.int8.rnn cimport PackedMatrix, StaticScale
from fastconv._kernels.primitives.gemm cimport START_C, START_ROWS, START_ZERO, Product, clear_product
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.rnn.cells cimport Span
from fastconv._kernels.rnn.phase_sync cimport run_phase
from fastconv._kernels.rnn.rows cimport (
    Units, clear_padding, copy_units, read_attention, stage_inputs, units_of, write_output, write_outputs,
)
from fastconv._kernels.rnn.table cimport recurrent_in
from fastconv._kernels.rnn.walk cimport (
    CellStage, LayerLoop, PanelBlocks, Sequence, StreamCursor, gradients_at, length_of, records_at, row_in, rows_at,
    step_in,
)
from fastconv._kernels.runtime.tensor cimport ceil_div, round_up
from fastconv._kernels.simd cimport (
    LANES, REAL_BYTES, at_least, at_most, is_nan, load, load_some, nearest, real, select, splat, store, vec,
)

cdef Primitives primitives = primitives_of(__name__)


cdef inline PackedMatrix weights_at(const real* pack, const CellStage* stage, Units units, bint biased,
                                    Py_ssize_t depth, const PanelBlocks* tiling) noexcept nogil:
    cdef const real* bias = NULL
    if biased:
        bias, pack = pack, pack + round_up(stage.gates * round_up(stage.width, LANES), 16)
    return PackedMatrix(bias, pack, depth, tiling.depth, tiling.panel, units.first * stage.gates,
                        units.last * stage.gates, tiling.is_far)


cdef void multiply_panel(StreamCursor* walk, Product* p, const PackedMatrix* weights,
                         const real* following) noexcept nogil:
    """Multiply by one panel, block by block of its depth, fetching what is needed next."""
    cdef const real* a = p.a
    cdef Py_ssize_t left = weights.depth
    while left > 0:
        p.depth = min(weights.depth_block, left)
        left -= p.depth
        if weights.is_far:
            p.b_next = p.b + p.depth * p.panel if left > 0 else following
        elif walk.unfetched < walk.fetch_end:
            p.b_next = walk.unfetched
            walk.unfetched += p.depth * min(p.panel, ceil_div(p.rows, 8) * (64 // REAL_BYTES))
        else:
            p.b_next = NULL
        primitives.gemm(p)
        p.a += p.depth
        p.b += p.depth * p.panel
        p.start_kind = START_C
    p.a = a


cdef void multiply_columns(StreamCursor* walk, Product* p, const PackedMatrix* weights, Py_ssize_t first,
                           Py_ssize_t last) noexcept nogil:
    """Multiply by the columns from `first` to `last`, which may lie inside panels."""
    if walk.job.dot.tile != NULL:
        walk.job.narrow_product(&walk.job.dot, &walk.operands[p == &walk.of_input], p, weights, first, last)
        return
    cdef real* c = p.c
    cdef Py_ssize_t panel = weights.panel, way = -panel if p.descending else panel
    cdef Py_ssize_t column, edge = <size_t>(last - 1 if p.descending else first) // panel * panel
    cdef const real* start
    p.b_step = p.panel = panel
    while first - panel < edge < last:
        column = max(first, edge)
        start = weights.panels + edge * weights.depth
        p.b, p.columns = start + column - edge, min(last, edge + panel) - column
        p.start_kind = START_ZERO if weights.bias == NULL else START_ROWS
        p.start, p.c = weights.bias + column, c + column - first
        edge += way
        if weights.first - panel < edge < weights.last:
            start += way * weights.depth
        multiply_panel(walk, p, weights, start)
    p.c = c


cdef void join_gradients(const StreamCursor* walk) noexcept nogil:
    """Complete the gradient of a step's output in the sums. When closing, it goes to the carry."""
    cdef const LayerLoop* job = walk.job
    cdef const Span* span = &walk.span
    cdef const real* dy = NULL
    cdef real* sums
    cdef real* carry
    cdef Py_ssize_t row, unit
    cdef vec dh
    for row in range(span.rows):
        sums = span.sums + row * span.sums_step - span.first
        carry = span.carry + row * span.carry_step
        if job.y.data != NULL and not walk.is_closing:
            dy = step_in(walk, &job.y, walk.step, row) + walk.direction * job.y_direction_step
        unit = span.first
        while unit < span.last:
            dh = load(carry + unit)
            if row < walk.product_rows:
                dh += load(sums + unit)
            if dy != NULL:
                dh += load_some(dy + unit, span.last - unit)
            store(sums + unit, dh)
            store(carry + unit, dh if walk.is_closing else splat(0))
            unit += LANES


cdef inline void start_product(Product* p, const StreamCursor* walk, const real* a, Py_ssize_t a_row_step,
                               real* c) noexcept nogil:
    """Set what differs between the walk's products. The rest stays as `place` cleared it."""
    p.rows, p.descending = walk.product_rows, (walk.step + walk.job.parity) & 1
    p.a, p.a_row_step, p.a_step = a, a_row_step, 1
    p.c, p.c_row_step = c, walk.span.sums_step


cdef inline real* prepare_inputs(StreamCursor* walk, Units units, Units owned, PackedMatrix* weights) noexcept nogil:
    """CellStage `x`. Unless fused, merge a chunk's input products, and return those of this step and piece."""
    cdef const LayerLoop* job = walk.job
    cdef const CellStage* stage = walk.stage
    cdef Product* p = &walk.of_input
    cdef Py_ssize_t first = units.first * stage.gates, last = round_up(units.last, LANES) * stage.gates
    cdef Py_ssize_t before = 0 if stage == job.stages else job.stages[0].gates * round_up(stage.width, LANES)
    cdef real* merged = walk.merged + (before + first) * job.chunk * job.rows
    if walk.starts_chunk:
        weights[0] = weights_at(job.input_pack + stage.input_at[walk.direction], stage, owned, True,
                                job.inputs, &job.of_inputs)
        start_product(p, walk, walk.staged, job.scratch.staged_step, walk.span.sums + job.rows * walk.span.sums_step)
        if walk.staged_rows == 0:
            walk.staged_rows, walk.operands[1].is_ready = stage_inputs(walk, job.chunk), False
        p.rows = walk.staged_rows
    if job.fused:
        walk.span.inputs, walk.span.inputs_step = p.c, p.c_row_step
        return NULL
    walk.span.inputs_step = last - first
    if walk.starts_chunk:
        p.c, p.c_row_step = merged, last - first
        multiply_columns(walk, p, weights, first, last)
    return merged + walk.merged_row * (last - first)


cdef void round_state(const Span* span, const StaticScale* given) noexcept nogil:
    cdef vec steps, scale = splat(given.scale), low = splat(-128 - given.zero), high = splat(127 - given.zero)
    cdef real* h
    cdef Py_ssize_t row, i
    for row in range(span.rows):
        h = span.new + row * span.record_step + span.first
        for i in range(ceil_div(span.last - span.first, LANES)):
            steps = nearest(at_most(at_least(load(h + i * LANES) / scale, low), high))
            store(h + i * LANES, select(is_nan(steps), splat(0), steps) * scale)


cdef void run_stage(void* context, Py_ssize_t piece) noexcept nogil:
    """One piece of one stage of one step: its products, block by block, each followed by its cell."""
    cdef StreamCursor* walk = <StreamCursor*>context
    cdef const LayerLoop* job = walk.job
    cdef const CellStage* stage = walk.stage
    cdef Span* span = &walk.span
    cdef bint is_first = stage == job.stages, is_fused = stage.has_input and job.fused
    cdef Py_ssize_t part = piece if job.share == 1 else piece // job.share
    cdef Units units = units_of(stage.width, stage.grain, piece, job.parts * job.share)
    cdef Units owned = units if job.share == 1 else units_of(stage.width, stage.grain, part, job.parts)
    cdef PackedMatrix of_inputs, of_states
    cdef const real* merged = NULL
    if is_first and not job.backward and walk.step > 0 and piece == part * job.share:
        write_outputs(walk, part)
    if units.first >= units.last:
        return
    read_attention(walk)
    if stage.has_input:
        merged = prepare_inputs(walk, units, owned, &of_inputs)
    of_states = weights_at(job.state_pack + stage.state_at[walk.direction], stage, owned, not job.backward,
                           stage.depth, &job.of_states)
    if job.backward:
        start_product(&walk.of_state, walk, gradients_at(walk, walk.step + is_first) + stage.operand,
                      span.gradient_step, span.sums)
    else:
        start_product(&walk.of_state, walk, (span.old if is_first else <const real*>span.new) + stage.operand,
                      span.record_step, span.sums)

    cdef Py_ssize_t first, last, way = -stage.block if walk.of_state.descending else stage.block
    cdef Py_ssize_t edge = (units.last - 1 if way < 0 else units.first) // stage.block * stage.block
    while units.first - stage.block < edge < units.last:
        span.first, span.last = max(units.first, edge), min(units.last, edge + stage.block)
        first, last = span.first * stage.gates, round_up(span.last, LANES) * stage.gates
        if merged != NULL:
            span.inputs = merged + first - units.first * stage.gates
        if is_fused and way > 0:
            multiply_columns(walk, &walk.of_input, &of_inputs, first, last)
        multiply_columns(walk, &walk.of_state, &of_states, first, last)
        if is_fused and way < 0:  # the mirror of the other way, so that each starts with what is in cache
            multiply_columns(walk, &walk.of_input, &of_inputs, first, last)
        if job.backward and is_first:
            join_gradients(walk)
        if not walk.is_closing:
            stage.cell(span)
        if job.h_scale.is_given and stage == job.stages + job.stage_count - 1:
            round_state(span, &job.h_scale)
        edge += way


cdef inline void move_state(bint entering, StreamCursor* walk, Py_ssize_t part) noexcept nogil:
    """Copy the given state into the first records, or the last records into the resulting state and `y`."""
    cdef const LayerLoop* job = walk.job
    cdef const Sequence* grid
    cdef Py_ssize_t i, row, unit
    cdef Units units
    cdef real* record
    cdef real* state
    for i in range(1 + job.has_memory):
        grid = &job.result[i]
        if entering:
            grid = &job.given[i]
        units = units_of(job.layout.hidden if i else job.size, LANES, part, job.parts)
        for row in range(walk.rows if units.first < units.last else 0):
            if job.backward:
                record = walk.span.carry + row * walk.span.carry_step
            else:
                record = records_at(walk, -1 if entering else length_of(walk, row) - 1)
                record += row * walk.span.record_step
            record += i * job.layout.memory
            state = row_in(walk, grid, job.first_slot + walk.direction, row)
            if not entering:
                copy_units(state, grid.unit, record, 1, units)
                if i == 0 and not job.backward and length_of(walk, row) > 0:
                    write_output(walk, length_of(walk, row) - 1, row, record, units)
                if i == 0 and job.clears_padding:
                    clear_padding(walk, row, units)
                continue
            unit = units.first if grid.data == NULL else units.last // LANES * LANES
            while unit < units.last:
                store(record + unit, splat(0))
                unit += LANES
            if grid.data != NULL:
                copy_units(record, 1, state, grid.unit, units)


cdef void enter(void* context, Py_ssize_t piece) noexcept nogil:
    cdef StreamCursor* walk = <StreamCursor*>context
    if piece % walk.job.share == 0:
        move_state(True, walk, piece // walk.job.share)


cdef void take_step(StreamCursor* walk, Py_ssize_t step) noexcept nogil:
    """Run every stage of a step."""
    cdef const LayerLoop* job = walk.job
    cdef Span* span = &walk.span
    cdef Py_ssize_t i
    walk.step, walk.is_closing = step, step < job.first_step
    span.rows = rows_at(walk, step + walk.is_closing)
    if span.rows == 0:
        return
    walk.unfetched = walk.fetch_end = NULL
    if not walk.is_closing:
        span.old, span.new = records_at(walk, step - 1), records_at(walk, step)
        if span.saving and job.parts == 1 and walk.rank_step == 1:
            walk.unfetched = span.old if job.backward else <const real*>records_at(walk, step + 1)
            walk.fetch_end = walk.unfetched + span.rows * job.record
    if job.backward:
        span.gradient = gradients_at(walk, step + walk.is_closing)
    walk.starts_chunk = job.chunk == 1 or (step - job.first_turn) % job.chunk == 0  # as does a slice
    if walk.starts_chunk:
        walk.merged_row = walk.staged_rows = 0
    for i in range(1 if walk.is_closing else job.stage_count):
        walk.stage = job.stages + i
        walk.product_rows = rows_at(walk, step + 1) if job.backward and i == 0 else span.rows
        walk.operands[0].is_ready = False
        walk.operands[0].given = StaticScale(False, 0, 0) if i else job.h_scale
        run_phase(&walk.sync, run_stage, walk, (step + job.parity) & 1)
    walk.merged_row += span.rows


cdef void place(StreamCursor* walk, const LayerLoop* job, Py_ssize_t stream, Py_ssize_t part, char* buffer,
                char* scratch) noexcept nogil:
    cdef Py_ssize_t i, group = stream // job.directions
    cdef Span* span = &walk.span
    memset(walk, 0, sizeof(StreamCursor))
    walk.job = job
    walk.sync.counters, walk.sync.spacing = <Py_ssize_t*>buffer, job.scratch.counter_step // sizeof(Py_ssize_t)
    walk.sync.size, walk.sync.place, walk.sync.share = job.parts, part, job.share
    walk.direction = stream % job.directions
    if job.ranks == NULL:
        walk.first_rank, walk.rank_step = job.batch * group // job.groups, 1
        walk.rows = job.batch * (group + 1) // job.groups - walk.first_rank
    else:  # dealt out like cards, so that each group gets long rows and short ones
        walk.first_rank, walk.rank_step = group, job.groups
        walk.rows = ceil_div(job.batch - group, job.groups)
    walk.ring, walk.merged = <real*>(buffer + job.scratch.ring_at), <real*>(buffer + job.scratch.merged_at)
    clear_product(&walk.of_state)
    clear_product(&walk.of_input)
    span.sums, span.sums_step = <real*>scratch, job.scratch.sums_step
    walk.scores, walk.staged = <real*>(scratch + job.scratch.scores_at), <real*>(scratch + job.scratch.staged_at)
    for i in range(2):
        walk.operands[i].scales = <real*>(scratch + job.scratch.scales_at[i])
        walk.operands[i].terms, walk.operands[i].pitch = scratch + job.scratch.terms_at[i], job.scratch.terms_step[i]
    walk.operands[1].given, span.layout = job.x_scale, job.layout
    span.saving = job.tape.data != NULL
    span.record_step = job.record * walk.rank_step if span.saving else job.ring_record
    span.gradient_step = job.gradient_record * walk.rank_step
    span.carry, span.carry_step = walk.ring, job.ring_record
    if job.attention.data != NULL:
        span.attention = walk.scores
    if job.peephole_at[0] >= 0:
        span.peephole = job.state_pack + job.peephole_at[walk.direction]


cdef void walk_stream(const LayerLoop* job, Py_ssize_t stream, Py_ssize_t part, char* buffer,
                      char* scratch) noexcept nogil:
    """One thread's way through one slice of one stream. A turn is a step, counted in the order taken."""
    cdef StreamCursor walk
    cdef Py_ssize_t turn
    place(&walk, job, stream, part, buffer, scratch)
    if job.first_turn == 0:
        run_phase(&walk.sync, enter, &walk, False)
    for turn in range(job.first_turn, job.last_turn):
        take_step(&walk, job.last_step - 1 - turn if job.backward else turn)
    if job.last_turn == job.last_step - job.first_step + job.backward:
        move_state(False, &walk, walk.sync.place)


def fill(capsule):
    """This module's entry in a `Recurrent`."""
    recurrent_in(capsule).walk_stream = walk_stream
