# variants: float32 float64
"""One recurrent layer as a step of a program. walk.pxd has its terms.

Its rounds go through the slices of the steps, then through the batches of streams, and in backward through the spans.
Within a slice, only the threads of one stream wait for each other.
"""

from libc.string cimport memset

from fastconv._kernels.int8.rnn cimport StaticScale
from fastconv._kernels.primitives.table cimport Primitives, primitives_from, primitives_of
from fastconv._kernels.rnn.cells cimport Cell
from fastconv._kernels.rnn.rank cimport Rank
from fastconv._kernels.rnn.table cimport Recurrent, recurrent_of
from fastconv._kernels.rnn.walk cimport CellStage, LayerLoop, PanelBlocks, Sequence
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor, ceil_div
from fastconv._kernels.simd cimport REAL_BYTES, real

cdef Primitives primitives = primitives_of(__name__)
cdef Recurrent recurrent = recurrent_of(__name__, ("rnn/loop", "rnn/cell_loops"))

cdef struct LoopArgs:
    # Sequences and states have the axes of a `Sequence`. All but x are aligned and `real`, and y's units are adjacent.
    Tensor x, y, attention, h, c, new_h, new_c, input_pack, state_pack, buffers, ranks, starts, spans, tape, gradients
    Tensor x_scale, x_zero, h_scale, h_zero  # float64, or none

ARGS = (
    "x", "y", "attention", "h", "c", "new_h", "new_c", "input_pack", "state_pack", "buffers", "ranks", "starts",
    "spans", "tape", "gradients", "x_scale", "x_zero", "h_scale", "h_zero",
)


cdef inline Sequence grid_of(const Tensor* tensor) noexcept nogil:
    cdef Py_ssize_t size = REAL_BYTES
    return Sequence(<real*>tensor.data, tensor.step[0] // size, tensor.step[1] // size, tensor.step[2] // size)


cdef inline StaticScale static_scale(const Tensor* scale, const Tensor* zero) noexcept nogil:
    if scale.data == NULL:
        return StaticScale(False, 0, 0)
    return StaticScale(True, (<const double*>scale.data)[0], <int>(<const double*>zero.data)[0])


cdef inline void read_operands(LayerLoop* job, const LoopArgs* given) noexcept nogil:
    job.x, job.y, job.attention = given.x, grid_of(&given.y), grid_of(&given.attention)
    job.given[0], job.given[1] = grid_of(&given.h), grid_of(&given.c)
    job.result[0], job.result[1] = grid_of(&given.new_h), grid_of(&given.new_c)
    job.input_pack, job.state_pack = <const real*>given.input_pack.data, <const real*>given.state_pack.data
    job.ranks, job.starts = <const Rank*>given.ranks.data, <const Py_ssize_t*>given.starts.data
    job.tape, job.gradients = grid_of(&given.tape), grid_of(&given.gradients)
    job.x_scale, job.h_scale = static_scale(&given.x_scale, &given.x_zero), static_scale(&given.h_scale, &given.h_zero)
    job.last_step = job.steps if job.ranks == NULL else job.ranks[0].length


cdef void run_slice(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef LayerLoop job = (<const LayerLoop*>params)[0]
    cdef const LoopArgs* given = <const LoopArgs*>args
    cdef Py_ssize_t index = worker.round, lane = task // job.parts, part = task % job.parts
    cdef char* buffer = given.buffers.data + lane * job.scratch.buffer_bytes
    cdef Py_ssize_t counter_bytes = 2 * job.share * job.scratch.counter_step
    if job.parts > 1:  # every other round resets the counters
        if index % 2 == 0:
            memset(buffer + part * counter_bytes, 0, counter_bytes)
            return
        index //= 2
    cdef Py_ssize_t span = index // job.slices // job.stream_batches
    cdef Py_ssize_t stream = index // job.slices % job.stream_batches * job.stream_batch + lane
    read_operands(&job, given)
    if job.backward:
        job.last_step = (<const Py_ssize_t*>given.spans.data)[span]
        job.first_step = (<const Py_ssize_t*>given.spans.data)[span + 1]
        job.slice_steps = ceil_div(job.last_step - job.first_step + 1, job.slices)
    if span > 0:
        if job.last_step == 0:
            return
        job.given[0], job.given[1] = job.result[0], job.result[1]
    cdef Py_ssize_t turns = job.last_step - job.first_step + job.backward
    job.first_turn = index % job.slices * job.slice_steps
    job.last_turn, job.parity = min(turns, job.first_turn + job.slice_steps), worker.backwards
    if stream < job.groups * job.directions and job.first_turn < max(turns, 1):
        recurrent.walk_stream(&job, stream, part, buffer, worker.scratch)


cdef int read_stages(LayerLoop* job, loop, config, blocks, input_pack, state_pack) except -1:
    cdef CellStage* stage
    cdef Cell cell
    cdef Py_ssize_t i, direction
    job.stage_count = len(loop.stages)
    for i, given in enumerate(loop.stages):
        stage, cell = job.stages + i, recurrent.cell_named(given.cell)
        stage.cell = cell.backward if job.backward else cell.forward
        stage.gates, stage.width, stage.depth = given.gates, given.width, given.depth
        stage.operand, stage.has_input = given.operand, given.has_input
        stage.block, stage.grain = loop.block_of(given, config, blocks), loop.grain_of(given, config, blocks)
        for direction in range(job.directions):
            stage.state_at[direction] = state_pack.starts[direction, i]
            stage.input_at[direction] = input_pack.starts[direction, i] if given.has_input else 0
            job.peephole_at[direction] = state_pack.starts.get((direction, "peephole"), -1)
    return 0


def layer(loop, config, blocks, problem, span, Py_ssize_t index, input_pack, state_pack, tile):
    """The kernel, which has a task for each thread, and its rounds for each `span` of steps.

    `loop` is the `_heuristics.rnn.forward.TimeLoop` of the size class of `problem`. `tile` is the module of the
    GEMM tile for narrow weights, or None.
    """
    cdef Kernel kernel = new_kernel(run_slice, NULL, sizeof(LayerLoop))
    cdef LayerLoop* job = <LayerLoop*>kernel.data
    cdef Recurrent products
    network, layout = problem.network, loop.layout
    job.layout, job.scratch = {"hidden": network.hidden, **layout._asdict()}, loop.scratch(blocks)._asdict()
    job.record, job.ring_record, job.gradient_record = layout.record, layout.ring_record, layout.gradient_record
    job.directions, job.first_slot = network.directions, index * network.directions
    job.inputs, job.size = network.inputs_of(index), network.size
    job.backward, job.reverse = problem.backward, network.direction == "reverse"
    job.fused, job.has_memory = loop.fused, network.traits.has_memory
    job.clears_padding = not job.backward and (index == network.layers - 1 or network.direction == "sum")
    job.y_direction_step = 0 if job.backward and network.direction == "sum" else network.size
    job.of_inputs = PanelBlocks(config.input_panel, config.input_depth, blocks.prefetch)
    job.of_states = PanelBlocks(config.state_panel, config.state_depth, blocks.prefetch)
    job.parts, job.groups, job.rows, job.chunk = blocks.parts, blocks.groups, blocks.rows, blocks.chunk
    job.share, job.stream_batch, job.slice_steps = blocks.share, blocks.stream_batch, blocks.slice_steps
    job.stream_batches, job.copy = ceil_div(job.groups * job.directions, job.stream_batch), primitives.copy
    read_stages(job, loop, config, blocks, input_pack, state_pack)
    if tile is not None:
        products = recurrent_of(__name__, ("int8/rnn_product",))
        job.narrow_product = products.integer_product if network.integers else products.bfloat16_product
        job.dot.tile, job.dot.size, job.dot.shift = primitives_from((tile,)).gemm, 4 // loop.terms, loop.shift
    slices = span // blocks.slice_steps + 1
    kernel.put(&job.steps, problem.steps)
    kernel.put(&job.batch, problem.batch)
    kernel.put(&job.slices, slices)
    return kernel, slices * (job.stream_batches * (2 if job.parts > 1 else 1))
