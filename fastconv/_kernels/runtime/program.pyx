"""Runs forward kernels: cuts the result into boxes, and hands each to a thread."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc

from fastconv._kernels.runtime.arrays cimport address_of, read_tensor
from fastconv._kernels.runtime.team cimport mirrored, read_team, spread
from fastconv._kernels.runtime.tensor cimport BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, ceil_div, viewed
from fastconv._kernels.runtime.window cimport Axis

cdef struct Context:
    const Step* steps
    Py_ssize_t count
    const Py_ssize_t* parts
    const int* order
    Py_ssize_t tasks, workers
    bint backwards
    Call arrays

# The axes in the order in which tasks walk them, the fastest first.
cdef int CHANNELS_INNER[AXES]
cdef int CHANNELS_OUTER[AXES]
CHANNELS_INNER[:] = [CHANNEL, WIDTH, HEIGHT, DEPTH, BATCH]
CHANNELS_OUTER[:] = [WIDTH, HEIGHT, DEPTH, BATCH, CHANNEL]

cdef bytes CHANNEL_AXIS = bytes([CHANNEL])
cdef Post NO_POST
# Each call walks its boxes the other way from the last, so it starts where the caches are still warm.
cdef bint last_backwards = False


cdef void* allocate(size_t size) except NULL:
    cdef void* memory = PyMem_Malloc(size)
    if memory == NULL:
        raise MemoryError()
    return memory


cdef int read_window(object source, Window* window) except -1:
    cdef Axis* axis
    cdef int i
    axes, window.mode, window.batch_step, window.channel_step = source
    for i in range(3):
        axis = &window.axis[i]
        (axis.size, axis.kernel, axis.stride, axis.dilation, axis.pad,
         axis.segments, axis.spacing, axis.step, axis.segment_step) = axes[i]
    return 0


cdef int read_view(object source, View* view) except -1:
    cdef int i
    origin, scale, along = source
    for i in range(AXES):
        view.origin[i], view.scale[i], view.along[i] = origin[i], scale[i], along[i]
    return 0


cdef class PostList:
    """Post-ops as kernels read them: `_api.post.Instruction`s, whose operands broadcast against `axes`."""

    def __cinit__(self, tuple instructions, bytes axes):
        cdef PostOp* op
        self.keep = instructions
        self.post.ops = op = <PostOp*>allocate(len(instructions) * sizeof(PostOp))
        self.post.count = len(instructions)
        for instruction in instructions:
            op.code, op.alpha, op.beta, operand, per_channel, op.gradient = instruction
            op.operand.data = NULL
            if operand is not None:
                read_tensor(operand, CHANNEL_AXIS if per_channel else axes, &op.operand)
            op += 1

    @property
    def instructions(self):
        return self.keep

    def __dealloc__(self):
        PyMem_Free(self.post.ops)


cdef void run_step(const Step* step, const Call* arrays, const Box* box, char* scratch) noexcept nogil:
    """Compute one box of one step. `arrays` has the whole call's x, y, weights, bias and post-ops."""
    cdef Call call
    call.x = arrays.x
    call.y = viewed(&arrays.y, &step.y_view)
    call.weights = <const char*>arrays.weights + step.weights_offset
    call.bias = NULL if arrays.bias == NULL else <char*>arrays.bias + step.bias_offset
    call.job, call.window, call.post, call.view = step.job, &step.window, arrays.post, &step.y_view
    call.direction = arrays.direction
    step.run(&call, box, scratch)


cdef inline bint find_box(const Step* step, const Py_ssize_t* parts, const Py_ssize_t* part,
                          Box* box) noexcept nogil:
    """Share each axis's units as evenly as can be, the larger shares first. False if this one is empty."""
    cdef Py_ssize_t units, share, larger
    cdef int axis
    for axis in range(AXES):
        box.start[axis], box.count[axis] = 0, step.extent[axis]
        if parts[axis] > 1:
            units = ceil_div(step.extent[axis], step.unit[axis])
            share, larger = units // parts[axis], units % parts[axis]
            box.start[axis] = (part[axis] * share + min(part[axis], larger)) * step.unit[axis]
            box.count[axis] = min((share + (part[axis] < larger)) * step.unit[axis],
                                  step.extent[axis] - box.start[axis])
        if box.count[axis] <= 0:
            return False
    return True


cdef void run_task(const void* pointer, Py_ssize_t task, char* scratch) noexcept nogil:
    """Every step's share of one part of the result, so that steps find their common input in cache."""
    cdef const Context* context = <const Context*>pointer
    cdef Py_ssize_t part[AXES]
    cdef Py_ssize_t i
    cdef Box box
    cdef int axis
    if context.backwards:
        task = mirrored(task, context.tasks, context.workers)
    for i in range(AXES):
        axis = context.order[i]
        if context.parts[axis] > 1:
            part[axis] = task % context.parts[axis]
            task //= context.parts[axis]
    for i in range(context.count):
        if find_box(&context.steps[i], context.parts, part, &box):
            run_step(&context.steps[i], &context.arrays, &box, scratch)


cdef class Program:
    """Steps (`_solvers.routine.Step`) that together write every output once, cut into `parts` per axis."""

    def __cinit__(self, tuple steps, tuple parts, bint channels_outer, target):
        cdef Step* step
        cdef bytes job
        cdef int axis
        self.keep = steps
        self.count = len(steps)
        self.steps = step = <Step*>allocate(self.count * sizeof(Step))
        self.channels_outer = channels_outer
        self.tasks = 1
        read_team(target, &self.team)
        for axis in range(AXES):
            self.parts[axis] = parts[axis]
            self.tasks *= self.parts[axis]
        for source in steps:
            address, job = source.kernel
            step.run, step.job = <block_t><size_t>address, <const char*>job
            read_window(source.window, &step.window)
            read_view(source.y_view, &step.y_view)
            for axis in range(AXES):
                step.extent[axis], step.unit[axis] = source.extent[axis], source.unit[axis]
            step.weights_offset, step.bias_offset = source.weights_offset, source.bias_offset
            step += 1

    def __dealloc__(self):
        PyMem_Free(self.steps)

    def run(self, x, y, bytes axes, tuple packed, PostList post):
        """Compute y. The arrays must be as the plan's problem describes them: nothing is checked here."""
        global last_backwards
        cdef Context context
        cdef Post ops = NO_POST if post is None else post.post
        cdef Py_ssize_t i
        weights, bias = packed
        read_tensor(x, axes, &context.arrays.x)
        read_tensor(y, axes, &context.arrays.y)
        context.arrays.weights = NULL if weights is None else address_of(weights)
        context.arrays.bias = NULL if bias is None else address_of(bias)
        context.arrays.post = &ops
        ops.reads_result = False
        for i in range(ops.count):
            ops.reads_result |= ops.ops[i].operand.data == context.arrays.y.data
        context.steps, context.count, context.parts = self.steps, self.count, self.parts
        context.order = &CHANNELS_OUTER[0] if self.channels_outer else &CHANNELS_INNER[0]
        last_backwards = context.backwards = not last_backwards
        context.arrays.direction = 0 if self.tasks <= self.team.active else -1 if context.backwards else 1
        context.tasks, context.workers = self.tasks, self.team.active
        spread(run_task, &context, self.tasks, &self.team)
