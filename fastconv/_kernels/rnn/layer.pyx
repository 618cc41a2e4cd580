# variants: float32 float64
"""Hands one recurrent layer's arrays to the time loop, wave by wave and slice by slice."""

import numpy as np

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memset

from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.rnn.cells cimport cell_t
from fastconv._kernels.rnn.walk cimport Grid, Job, Stage, Tiling, posts_of
from fastconv._kernels.runtime.arrays cimport address_of, aligned_bytes, read_tensor
from fastconv._kernels.runtime.phase_sync cimport Post
from fastconv._kernels.runtime.team cimport Team, borrow_scratch, read_team, return_scratch, spread, task_t
from fastconv._kernels.runtime.tensor cimport Tensor, round_up
from fastconv._kernels.simd cimport REAL_BYTES, real, sibling

cdef task_t walk_stream = <task_t>sibling(__name__, "rnn/loop", "walk_stream")
cdef Primitives primitives = primitives_of(__name__)
cdef object ndarray = np.ndarray

cdef enum:
    SLAB_BYTES = 16 << 10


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
    cdef Py_ssize_t wave, slice_steps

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
        job.fused, job.has_memory = loop.fused, network.traits.has_memory
        job.y_direction_step = 0 if problem.backward and network.direction == "sum" else network.size
        job.of_inputs = Tiling(config.input_panel, config.input_depth, blocks.prefetch)
        job.of_states = Tiling(config.state_panel, config.state_depth, blocks.prefetch)
        job.parts, job.groups, job.rows, job.chunk = blocks.parts, blocks.groups, blocks.rows, blocks.chunk
        job.staged_step, job.sums_step = scratch.staged_step, scratch.sums_step
        job.bay_bytes, job.merged_at = scratch.bay_bytes, scratch.merged_at
        job.share, job.copy = blocks.share, primitives.copy
        self.read_stages(loop, config, blocks, input_pack, state_pack)
        if network.integers:
            job.integer_product = sibling(__name__, "int8/rnn", "product")
            job.integers.tile, job.integers.shift = state_pack.tile, state_pack.shift
            job.integers.size = 4 // loop.terms
            job.integers.state_at, job.integers.input_at = scratch.operands_at
        job.longest = job.last_step = problem.steps
        self.wave, self.slice_steps = blocks.wave, blocks.slice_steps
        read_team(target, &self.team)
        self.team.active = self.team.burst = blocks.wave * blocks.parts
        self.team.scratch_bytes = scratch.thread_bytes
        if self.team.active == 1:
            self.team.size = 1

    cdef int read_stages(self, loop, config, blocks, input_pack, state_pack) except -1:
        cdef Stage* stage
        cdef Py_ssize_t i, direction
        self.job.stage_count = len(loop.stages)
        for i, given in enumerate(loop.stages):
            stage = self.job.stages + i
            stage.cell = <cell_t>sibling(__name__, "rnn/cells", given.cell)
            stage.gates, stage.width, stage.depth = given.gates, given.width, given.depth
            stage.operand, stage.has_input = given.operand, given.has_input
            stage.block = loop.block_of(given, config, blocks)
            stage.grain = loop.grain_of(given, config, blocks)
            for direction in range(self.job.directions):
                stage.state_at[direction] = state_pack.starts[direction, i]
                stage.input_at[direction] = input_pack.starts[direction, i] if given.has_input else 0
                self.job.peephole_at[direction] = state_pack.starts.get((direction, "peephole"), -1)
        return 0

    def run(self, input_pack, state_pack, x, y, tuple given, tuple result, attention, tuple axes, ranks,
            tape=None, gradients=None, span=None):
        """Run on arrays that fit the plan. All but `x` are aligned and `real`; y's units lie side by side.

        `axes` has those of the sequences, the states and the attention, as `read_grid` takes them. `ranks`
        may be None if there are neither lengths nor a tape. Backward takes the steps from ``span[0]`` to
        ``span[1]``; its `x` is None, its `y` is dy, and its states are gradients.
        """
        cdef Job job = self.job
        self.read_call(&job, input_pack, state_pack, x, y, given, result, axes)
        read_grid(attention, axes[2], &job.attention)
        if ranks is not None:
            job.longest = job.last_step = ranks.longest
            job.order = <const Py_ssize_t*>address_or_null(ranks.order)
            job.lengths = <const Py_ssize_t*>address_or_null(ranks.lengths)
        if tape is not None:
            job.starts = <const Py_ssize_t*>address_of(ranks.starts)
            job.tape, job.tape_records = <real*>address_of(tape), job.starts[job.longest + 1]
        if job.backward:
            job.gradients, job.first_step, job.last_step = <real*>address_of(gradients), span[0], span[1]
        self.launch(&job)

    cdef int read_call(self, Job* job, input_pack, state_pack, x, y, tuple given, tuple result,
                       tuple axes) except -1:
        cdef Py_ssize_t i
        job.input_pack = <const real*>address_or_null(input_pack)
        job.state_pack = <const real*>address_of(state_pack)
        if x is not None:
            read_tensor(x, axes[0], &job.x)
        read_grid(y, axes[0], &job.y)
        for i in range(1 + job.has_memory):
            read_grid(given[i], axes[1], &job.given[i])
            read_grid(result[i], axes[1], &job.result[i])
        return 0

    cdef int launch(self, Job* job) except -1:
        if job.batch == 0:
            return 0
        self.job.parity += 1  # a stream of single steps walks its weights in alternate directions too
        job.parity = self.job.parity
        owner = borrow_scratch(self.wave * job.bay_bytes, &job.bays)
        while job.first_stream < job.groups * job.directions:
            self.run_wave(job)
            job.first_stream += self.wave
        return return_scratch(owner)

    cdef int run_wave(self, Job* job) except -1:
        cdef Py_ssize_t bay, streams = min(self.wave, job.groups * job.directions - job.first_stream)
        cdef Py_ssize_t turns = job.last_step - job.first_step + job.backward
        job.last_turn = 0
        while True:
            job.first_turn = job.last_turn
            job.last_turn = min(turns, job.first_turn + self.slice_steps)
            for bay in range(streams if job.parts > 1 else 0):
                memset(posts_of(job, bay), 0, job.parts * job.share * sizeof(Post))
            spread(walk_stream, job, streams * job.parts, &self.team)
            if job.last_turn == turns:
                return 0


cdef class Pattern:
    """The type, shape and strides of an array, or the absence of one."""

    cdef object dtype
    cdef int ndim
    cdef Py_ssize_t shape[3]
    cdef Py_ssize_t strides[3]

    def __init__(self, array):
        if array is not None:
            self.dtype, self.ndim = array.dtype, array.ndim
            for i in range(self.ndim):
                self.shape[i], self.strides[i] = array.shape[i], array.strides[i]

    cdef bint read(self, object array, char** data) except -1:
        """Whether an argument fits the pattern and is aligned. If it does, `data` is its address."""
        cdef Py_buffer view
        cdef int i
        data[0] = NULL
        if self.dtype is None:
            return array is None
        if type(array) is not ndarray or array.dtype is not self.dtype:
            return False
        PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
        cdef bint fits = view.ndim == self.ndim and <size_t>view.buf % REAL_BYTES == 0
        for i in range(self.ndim if fits else 0):
            fits &= view.shape[i] == self.shape[i] and (view.shape[i] == 1 or view.strides[i] == self.strides[i])
        data[0] = <char*>view.buf
        PyBuffer_Release(&view)
        return fits


cdef class Supply:
    """Uninitialised arrays like one given. Small ones are cut from a shared slab, which is several times quicker.

    Each kind of result has a supply of its own, so that a kept state does not keep an output alive.
    """

    cdef object dtype, slab
    cdef tuple shape, strides
    cdef char* data
    cdef Py_ssize_t stride, count, used

    def __init__(self, like):
        self.stride = round_up(like.nbytes, 64)
        self.count = self.used = max(1, SLAB_BYTES // max(64, self.stride))
        self.dtype, self.shape, self.strides = like.dtype, (self.count, *like.shape), (self.stride, *like.strides)

    cdef object take(self, char** data):
        cdef char* start
        if self.used == self.count:
            memory = aligned_bytes(self.count * self.stride)
            fresh = ndarray(self.shape, self.dtype, memory, 0, self.strides)
            start = address_of(memory)
            self.data, self.used = start, 0
            self.slab = fresh
        # No Python code runs until the place is claimed, so no other thread gets it.
        cdef Py_ssize_t place = self.used
        slab = self.slab
        data[0] = self.data + place * self.stride
        self.used += 1
        return slab[place]


cdef class Shortcut:
    """Repeats a small call of a prepared stack on other arrays that are laid out as its own were.

    The call has aligned arrays of `real`, no lengths, no attention and no sum of directions.
    """

    cdef Job* jobs
    cdef list layers, given
    cdef Pattern x
    cdef Supply new_y, new_h, new_c, new_spare
    cdef object packs

    def __init__(self, list layers, packs, x, y, tuple given, tuple result, tuple axes):
        cdef Py_ssize_t i
        cdef Layer layer
        self.layers, self.packs = layers, packs
        self.x, self.given = Pattern(x), [Pattern(part) for part in given]
        self.new_y, self.new_spare = Supply(y), Supply(y)
        self.new_h, self.new_c = Supply(result[0]), Supply(result[len(result) - 1])
        self.jobs = <Job*>PyMem_Malloc(len(layers) * sizeof(Job))
        if self.jobs == NULL:
            raise MemoryError
        for i, layer in enumerate(layers):
            self.jobs[i] = layer.job
            layer.read_call(self.jobs + i, packs[0][i], packs[1][i], y if i else x, y, given, result, axes)

    def __dealloc__(self):
        PyMem_Free(self.jobs)

    def __call__(self, x, state):
        """``(y, state)``, or None if the arguments are not like those of the first call."""
        cdef char* source
        cdef char* h
        cdef char* c = NULL
        cdef bint is_pair = len(self.given) == 2
        if is_pair:
            if state is None:
                state = (None, None)
            if type(state) is not tuple or len(<tuple>state) != 2:
                return None
            if not (<Pattern>self.given[1]).read((<tuple>state)[1], &c):
                return None
        if not (<Pattern>self.given[0]).read((<tuple>state)[0] if is_pair else state, &h):
            return None
        if not self.x.read(x, &source):
            return None
        return self.run(source, h, c, is_pair)

    cdef tuple run(self, char* x, char* given_h, char* given_c, bint is_pair):
        cdef Py_ssize_t i, last = len(self.layers) - 1
        cdef char* outputs[2]
        cdef char* h_data
        cdef char* c_data = NULL
        cdef Job job
        y, h = self.new_y.take(outputs), self.new_h.take(&h_data)
        state = (h, self.new_c.take(&c_data)) if is_pair else h
        _spare = self.new_spare.take(outputs + 1) if last else None
        for i in range(last + 1):
            job = self.jobs[i]
            job.x.data, job.given[0].data, job.given[1].data = x, <real*>given_h, <real*>given_c
            x = outputs[(last - i) % 2]
            job.y.data = <real*>x
            job.result[0].data, job.result[1].data = <real*>h_data, <real*>c_data
            (<Layer>self.layers[i]).launch(&job)
        return y, state
