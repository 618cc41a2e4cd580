"""The step of every box kernel: it cuts the result into boxes, and each task computes one."""

from fastconv._kernels.runtime.boxes cimport (
    BIAS_ARG, OWN_ARGS, WEIGHTS_ARG, X_ARG, Y_ARG, Call, Instruction, Post, read_operands, run_section,
)
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker, mirrored
from fastconv._kernels.runtime.tensor cimport AXES, BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, ceil_div
from fastconv._kernels.runtime.window cimport Axis

cdef struct PartitionParams:
    # Its sections follow it.
    Operands operands
    Py_ssize_t sections, tasks
    Py_ssize_t parts[AXES]
    int order[AXES]  # in which tasks walk the axes, the fastest first


cdef class BoxKernel:
    """A function that computes a box of outputs, with its constants."""


cdef BoxKernel box_kernel(block_t run, const void* job, Py_ssize_t size):
    cdef BoxKernel kernel = BoxKernel()
    kernel.run, kernel.job = run, (<const char*>job)[:size] if size else b""
    return kernel


cdef int read_window(Image image, Window* window, object source) except -1:
    cdef Axis* axis = window.axis
    window.mode, window.batch_step, window.channel_step = source.mode, source.batch_step, source.channel_step
    for given in source.axes:
        image.put(&axis.size, given.size)
        image.put(&axis.pad, given.pad)
        axis.kernel, axis.stride, axis.dilation = given.kernel, given.stride, given.dilation
        axis.segments, axis.spacing = given.segments, given.spacing
        axis.step, axis.segment_step = given.step, given.segment_step
        axis += 1
    return 0


cdef int read_section(Image image, Section* section, object source) except -1:
    cdef BoxKernel kernel = source.kernel
    cdef int axis
    image.keep.append(kernel)
    section.run, section.job = kernel.run, <const char*>kernel.job
    section.weights_offset, section.bias_offset = source.weights_offset, source.bias_offset
    if source.window is not None:
        read_window(image, &section.window, source.window)
    view = source.y_view
    for axis in range(AXES):
        image.put(&section.y_view.origin[axis], view.origin[axis])
        section.y_view.scale[axis], section.y_view.along[axis] = view.scale[axis], view.along[axis]
        image.put(&section.extent[axis], source.extent[axis])
        section.unit[axis] = source.unit[axis]
    return 0


cdef Py_ssize_t read_layer(Image image, Operands* operands, object source, Py_ssize_t first) except -1:
    cdef Image instructions = Image(len(source.post) * sizeof(Instruction))
    cdef Py_ssize_t i
    image.keep.append(instructions)
    for i, given in enumerate(source.post):
        (<Instruction*>instructions.data)[i] = Instruction(given.code, given.gradient)
    operands.instructions, operands.post_count = <Instruction*>instructions.data, len(source.post)
    operands.first, operands.first_post = first, first + OWN_ARGS + len(source.own)
    return operands.first_post + 3 * operands.post_count


def args_of(source):
    """The args of a `_solvers.boxes.Operands`, in the order in which kernels read them."""
    named = {<int>X_ARG: source.x, <int>Y_ARG: source.y, <int>WEIGHTS_ARG: source.weights, <int>BIAS_ARG: source.bias}
    post = [arg for each in source.post for arg in (each.alpha, each.beta, each.operand)]
    return [*[named[i] for i in range(OWN_ARGS)], *source.own, *post]


cdef inline bint find_box(const Section* section, const Py_ssize_t* parts, const Py_ssize_t* part,
                          Box* box) noexcept nogil:
    """Share each axis's units as evenly as can be, the larger shares first. False if this one is empty."""
    cdef Py_ssize_t units, share, larger
    cdef int axis
    for axis in range(AXES):
        box.start[axis], box.count[axis] = 0, section.extent[axis]
        if parts[axis] > 1:
            units = ceil_div(section.extent[axis], section.unit[axis])
            share, larger = units // parts[axis], units % parts[axis]
            box.start[axis] = (part[axis] * share + min(part[axis], larger)) * section.unit[axis]
            box.count[axis] = min((share + (part[axis] < larger)) * section.unit[axis],
                                  section.extent[axis] - box.start[axis])
        if box.count[axis] <= 0:
            return False
    return True


cdef void run_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    """Every section's share of one part of the result, so that they find their common input in cache."""
    cdef const PartitionParams* partition = <const PartitionParams*>params
    cdef const Section* sections = <const Section*>(partition + 1)
    cdef Py_ssize_t part[AXES]
    cdef Py_ssize_t i
    cdef Box box
    cdef Call call
    cdef Post post
    cdef int axis
    read_operands(&partition.operands, args, &call, &post)
    call.direction = 0 if partition.tasks <= worker.workers else -1 if worker.backwards else 1
    if call.direction < 0:
        task = mirrored(task, partition.tasks, worker.workers)
    for i in range(AXES):
        axis = partition.order[i]
        if partition.parts[axis] > 1:
            part[axis] = task % partition.parts[axis]
            task //= partition.parts[axis]
    for i in range(partition.sections):
        if find_box(&sections[i], partition.parts, part, &box):
            run_section(&sections[i], &call, &box, worker.scratch)


def partitioned(sections, operands, parts, tasks, bint channels_outer):
    """The kernel whose `tasks` cut each axis into `parts`. Together the sections write every output once."""
    cdef Kernel kernel = new_kernel(run_task, NULL, sizeof(PartitionParams) + len(sections) * sizeof(Section))
    cdef PartitionParams* partition = <PartitionParams*>kernel.data
    cdef Py_ssize_t i
    read_layer(kernel, &partition.operands, operands, 0)
    kernel.put(&partition.tasks, tasks)
    order = [WIDTH, HEIGHT, DEPTH, BATCH]
    order.insert(len(order) if channels_outer else 0, CHANNEL)
    for i in range(AXES):
        kernel.put(&partition.parts[i], parts[i])
        partition.order[i] = order[i]
    partition.sections = len(sections)
    for i, source in enumerate(sections):
        read_section(kernel, <Section*>(partition + 1) + i, source)
    return kernel
