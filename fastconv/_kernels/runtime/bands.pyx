"""Runs several layers band by band. Each intermediate is a sliding window of rows in scratch."""

from libc.string cimport memmove

from fastconv._kernels.runtime.arrays cimport address_of, read_tensor
from fastconv._kernels.runtime.boxes cimport Call, Post, PostList, Program, Step, run_step
from fastconv._kernels.runtime.team cimport load_acquire, spread, store_release
from fastconv._kernels.runtime.tensor cimport AXES, BATCH, DEPTH, Box, Tensor, ceil_div, round_up
from fastconv._kernels.runtime.window cimport Axis

cdef enum:
    MOST_LAYERS = 8  # as in _heuristics/chain.py
    SIGNATURES = 64

cdef struct Stage:
    Py_ssize_t box[AXES]    # the largest that its kernel takes
    # The window that holds its result: `capacity` rows in each of `lines`, `line_step` bytes apart.
    Py_ssize_t offset, capacity, lines, line_step
    Py_ssize_t steps[AXES]  # in bytes

cdef struct Shape:
    int axis                          # the one that rows count along
    int kind                          # of the windows' elements
    Py_ssize_t images, rows           # of the result, in a band
    Py_ssize_t scratch                # where the kernels' own starts

cdef struct Context:
    Shape shape
    Py_ssize_t count
    const Step* steps
    const Stage* stages
    Tensor x, y
    void* weights[MOST_LAYERS]
    void* bias[MOST_LAYERS]
    Post posts[MOST_LAYERS]
    # Each task signs its slot with its scratch: only then is the `Progress` there known to be this call's.
    Py_ssize_t* signatures

cdef struct Rows:
    # A window holds [base, done). For this band it must hold [needed, end).
    Py_ssize_t base, done, needed, end

cdef struct Progress:
    # It starts a thread's scratch, so that the next band can go on from the windows as they are.
    Py_ssize_t next_task
    Rows rows[MOST_LAYERS]

cdef Post NO_POST


cdef void run_boxes(const Step* step, const Call* call, const Py_ssize_t* most, Box* box, int axis,
                    char* scratch) noexcept nogil:
    """Compute `box` in pieces of at most `most` along `axis` and the axes after it."""
    while axis < AXES and box.count[axis] <= most[axis]:
        axis += 1
    if axis == AXES:
        run_step(step, call, box, scratch)
        return
    cdef Py_ssize_t i, start = box.start[axis], count = box.count[axis], pieces = ceil_div(count, most[axis])
    cdef Py_ssize_t piece = round_up(ceil_div(count, pieces), step.unit[axis])
    for i in range(ceil_div(count, piece)):
        box.start[axis], box.count[axis] = start + i * piece, min(piece, count - i * piece)
        run_boxes(step, call, most, box, axis + 1, scratch)
    box.start[axis], box.count[axis] = start, count


cdef inline void ask(const Step* step, const Step* consumer, int axis, const Rows* wanted, Rows* rows) noexcept nogil:
    """Find the rows, in whole units, that the consumer's new rows read."""
    cdef const Axis* along = &consumer.window.axis[axis - DEPTH]
    cdef Py_ssize_t first = max(0, max(wanted.done, wanted.needed) * along.stride - along.pad)
    cdef Py_ssize_t end = (wanted.end - 1) * along.stride - along.pad + (along.kernel - 1) * along.dilation + 1
    rows.needed = rows.end = rows.done
    if max(wanted.done, wanted.needed) < wanted.end and first < min(end, along.size):
        rows.needed = first - first % step.unit[axis]
        rows.end = min(round_up(end, step.unit[axis]), step.extent[axis])  # `along.size` may end inside a unit


cdef inline void make_room(const Stage* stage, Py_ssize_t row_bytes, char* window, Rows* rows) noexcept nogil:
    """Rows that are still needed move to the front once the window is full, and are not computed again."""
    cdef Py_ssize_t _
    if rows.needed >= rows.done:
        rows.base = rows.done = rows.needed
    elif rows.end - rows.base > stage.capacity:
        for _ in range(stage.lines):
            memmove(window, window + (rows.needed - rows.base) * row_bytes, (rows.done - rows.needed) * row_bytes)
            window += stage.line_step
        rows.base = rows.needed


cdef void run_band(const Context* context, Box* box, Rows* rows, char* scratch) noexcept nogil:
    """Bring each layer up to the last one's `rows`, for the images of `box`."""
    cdef int axis = context.shape.axis, j
    cdef Py_ssize_t i, last = context.count - 1
    cdef const Stage* stage
    cdef Call call
    call.direction = 0
    for i in range(last - 1, -1, -1):
        ask(&context.steps[i], &context.steps[i + 1], axis, &rows[i + 1], &rows[i])
    call.y = context.x
    for i in range(context.count):
        stage, call.x = &context.stages[i], call.y
        if i == last:
            call.y = context.y
        else:
            if rows[i].needed < rows[i].end:
                make_room(stage, stage.steps[axis], scratch + stage.offset, &rows[i])
            # Kernels index it as if it were the whole array.
            call.y.data = (scratch + stage.offset - rows[i].base * stage.steps[axis]
                           - box.start[BATCH] * stage.steps[BATCH])
            call.y.kind = context.shape.kind
            for j in range(AXES):
                call.y.step[j] = stage.steps[j]
        if rows[i].done < rows[i].end:
            for j in range(BATCH + 1, AXES):
                box.start[j], box.count[j] = 0, context.steps[i].extent[j]
            box.start[axis], box.count[axis] = rows[i].done, rows[i].end - rows[i].done
            call.weights = context.weights[i]
            call.bias = context.bias[i]
            call.post = &context.posts[i]
            run_boxes(&context.steps[i], &call, &stage.box[0], box, 0, scratch + context.shape.scratch)
            rows[i].done = rows[i].end


cdef void run_task(const void* pointer, Py_ssize_t task, char* scratch) noexcept nogil:
    """One band. It computes its halo only if this thread has not just done the band above."""
    cdef const Context* context = <const Context*>pointer
    cdef const Shape* shape = &context.shape
    cdef const Step* last = &context.steps[context.count - 1]
    cdef Py_ssize_t i, bands = ceil_div(last.extent[shape.axis], shape.rows)
    cdef Progress* progress = <Progress*>scratch
    cdef Rows* result = &progress.rows[context.count - 1]
    cdef Box box
    if not (task % bands and load_acquire(&context.signatures[(task - 1) % SIGNATURES]) == <Py_ssize_t>scratch
            and progress.next_task == task):
        for i in range(context.count):
            progress.rows[i].base = progress.rows[i].done = 0
    box.start[BATCH] = task // bands * shape.images
    box.count[BATCH] = min(shape.images, last.extent[BATCH] - box.start[BATCH])
    # Bands differ by one unit at most, so that equal numbers of them are equal work.
    cdef Py_ssize_t unit = last.unit[shape.axis], units = ceil_div(last.extent[shape.axis], unit)
    cdef Py_ssize_t band = task % bands
    result.needed = result.done = band * units // bands * unit
    result.end = min((band + 1) * units // bands * unit, last.extent[shape.axis])
    run_band(context, &box, progress.rows, scratch)
    progress.next_task = task + 1
    store_release(&context.signatures[task % SIGNATURES], <Py_ssize_t>scratch)


cdef class BandedProgram:
    """The steps of `program` are layers, each of which reads the result of the one before."""

    cdef Program program
    cdef Shape shape
    cdef Stage stages[MOST_LAYERS]
    cdef Py_ssize_t tasks

    def __cinit__(self, Program program, Shape shape, list stages, Py_ssize_t tasks):
        cdef Py_ssize_t i
        if not 0 < len(stages) == program.count <= MOST_LAYERS:
            raise ValueError(f"needs a stage for each of 1 to {<int>MOST_LAYERS} steps")
        self.program, self.shape, self.tasks = program, shape, tasks
        for i in range(program.count):
            self.stages[i] = stages[i]

    def run(self, x, y, bytes axes, tuple packs, tuple posts):
        """As `Program.run`, with a pack and post-ops for each layer."""
        cdef Context context
        cdef PostList ops
        cdef Post* post
        cdef Py_ssize_t i
        cdef Py_ssize_t signatures[SIGNATURES]
        for i in range(SIGNATURES):
            signatures[i] = 0
        context.signatures = signatures
        context.shape, context.stages = self.shape, self.stages
        context.steps, context.count = self.program.steps, self.program.count
        read_tensor(x, axes, &context.x)
        read_tensor(y, axes, &context.y)
        for i in range(context.count):
            weights, bias = packs[i]
            ops = posts[i]
            context.weights[i] = address_of(weights)
            context.bias[i] = NULL if bias is None else address_of(bias)
            context.posts[i] = NO_POST if ops is None else ops.post
            context.posts[i].reads_result = False
        post = &context.posts[context.count - 1]
        for i in range(post.count):
            post.reads_result |= post.ops[i].operand.data == context.y.data
        spread(run_task, &context, self.tasks, &self.program.team)
