"""Hands one recurrent layer's arrays to the time loop, wave by wave and slice by slice."""

from libc.string cimport memset

from fastconv._kernels.arrays cimport address_of, read_tensor
from fastconv._kernels.crew cimport Post
from fastconv._kernels.rnn_cells cimport cell_t
from fastconv._kernels.rnn_walk cimport Grid, Job, Stage, Tiling, posts_of
from fastconv._kernels.simd cimport REAL_BYTES, real, sibling
from fastconv._kernels.team cimport Team, borrow_scratch, read_team, return_scratch, spread, task_t
from fastconv._kernels.tensor cimport Tensor

cdef task_t walk_stream = <task_t>sibling(__name__, "rnn_loop", "walk_stream")


cdef int read_grid(object array, bytes axes, Grid* grid) except -1:
    """Describe an aligned array of `real`, or None. `axes` numbers its axes in the grid's order."""
    cdef Tensor tensor
    if array is None:
        grid.data = NULL
        return 0
    read_tensor(array, axes, &tensor)
    grid.data = <real*>tensor.data
    grid.outer = tensor.step[0] // <Py_ssize_t>REAL_BYTES
    grid.sample = tensor.step[1] // <Py_ssize_t>REAL_BYTES
    grid.unit = tensor.step[2] // <Py_ssize_t>REAL_BYTES
    return 0


cdef void* address_or_null(object array) except? NULL:
    return NULL if array is None else address_of(array)


cdef class Layer:
    """One layer of one plan, forward or backward. `loop` is a `_heuristics.rnn.TimeLoop`."""

    cdef Job job
    cdef Team team
    cdef Py_ssize_t wave, slice_steps, steps

    def __init__(self, loop, config, Py_ssize_t layer, input_pack, state_pack, target):
        cdef Job* job = &self.job
        problem, network, layout = loop.problem, loop.problem.network, loop.layout
        blocks = target.schedule.blocks
        scratch = loop.scratch(blocks)
        job.layout.hidden, job.layout.memory, job.layout.middle = network.hidden, layout.memory, layout.middle
        job.layout.saved, job.layout.second, job.layout.extra = layout.saved, layout.second, layout.extra
        job.record, job.ring_record = layout.record, layout.ring_record
        job.gradient_record = layout.gradient_record
        job.directions, job.first_slot = network.directions, layer * network.directions
        job.inputs, job.size, job.batch = network.inputs_of(layer), network.size, problem.batch
        job.backward, job.reverse = problem.backward, network.direction == "reverse"
        job.fused, job.has_memory = loop.fused, network.cell == "lstm"
        job.y_direction_step = 0 if problem.backward and network.direction == "sum" else network.size
        job.of_inputs = Tiling(config.input_panel, config.input_depth, blocks.prefetch)
        job.of_states = Tiling(config.state_panel, config.state_depth, blocks.prefetch)
        job.parts, job.groups, job.rows, job.chunk = blocks.parts, blocks.groups, blocks.rows, blocks.chunk
        job.staged_step, job.sums_step = scratch.staged_step, scratch.sums_step
        job.bay_bytes, job.merged_at = scratch.bay_bytes, scratch.merged_at
        self.read_stages(loop.stages, blocks.units, input_pack, state_pack)
        self.wave, self.slice_steps, self.steps = blocks.wave, blocks.slice_steps, problem.steps
        read_team(target, &self.team)
        self.team.active = self.team.burst = blocks.wave * blocks.parts
        self.team.scratch_bytes = scratch.thread_bytes
        if self.team.active == 1:
            self.team.size = 1

    cdef int read_stages(self, stages, Py_ssize_t units, input_pack, state_pack) except -1:
        cdef Stage* stage
        cdef Py_ssize_t i, direction
        self.job.stage_count = len(stages)
        for i, given in enumerate(stages):
            stage = self.job.stages + i
            stage.cell = <cell_t>sibling(__name__, "rnn_cells", given.cell)
            stage.gates, stage.width, stage.depth = given.gates, given.width, given.depth
            stage.operand, stage.has_input = given.operand, given.has_input
            stage.block = units * self.job.stages[0].gates // stage.gates
            for direction in range(self.job.directions):
                stage.state_at[direction] = state_pack.starts[direction, i]
                stage.input_at[direction] = input_pack.starts[direction, i] if given.has_input else 0
                self.job.peephole_at[direction] = state_pack.starts.get((direction, "peephole"), -1)
        return 0

    def run(self, input_pack, state_pack, x, y, tuple given, tuple result, attention, tuple axes, ranks,
            tape=None, gradients=None):
        """Run on aligned arrays of `real` that fit the plan. The units of `y` lie side by side.

        Backward, `x` is None, `y` is dy, and the states are gradients. `axes` has those of the sequences,
        the states and the attention, as `read_grid` takes them. `ranks` may be None if there are neither
        lengths nor a tape.
        """
        cdef Job job = self.job
        cdef Py_ssize_t i
        if job.batch == 0:
            return
        self.job.parity += 1  # a stream of single steps walks its weights in alternate directions too
        job.input_pack = <const real*>address_or_null(input_pack)
        job.state_pack = <const real*>address_of(state_pack)
        read_grid(x, axes[0], &job.x)
        read_grid(y, axes[0], &job.y)
        read_grid(attention, axes[2], &job.attention)
        for i in range(1 + job.has_memory):
            read_grid(given[i], axes[1], &job.given[i])
            read_grid(result[i], axes[1], &job.result[i])
        job.longest = self.steps
        if ranks is not None:
            job.longest = ranks.longest
            job.order = <const Py_ssize_t*>address_or_null(ranks.order)
            job.lengths = <const Py_ssize_t*>address_or_null(ranks.lengths)
        if tape is not None:
            job.starts = <const Py_ssize_t*>address_of(ranks.starts)
            job.tape = <real*>address_of(tape)
            job.gradients = <real*>address_or_null(gradients)
        owner = borrow_scratch(self.wave * job.bay_bytes, &job.bays)
        while job.first_stream < job.groups * job.directions:
            self.run_wave(&job)
            job.first_stream += self.wave
        return_scratch(owner)

    cdef int run_wave(self, Job* job) except -1:
        cdef Py_ssize_t bay, streams = min(self.wave, job.groups * job.directions - job.first_stream)
        cdef Py_ssize_t turns = job.longest + job.backward
        job.last_turn = 0
        while True:
            job.first_turn = job.last_turn
            job.last_turn = min(turns, job.first_turn + self.slice_steps)
            for bay in range(streams if job.parts > 1 else 0):
                memset(posts_of(job, bay), 0, job.parts * sizeof(Post))
            spread(walk_stream, job, streams * job.parts, &self.team)
            if job.last_turn == turns:
                return 0
