"""Runs several layers band by band. Each intermediate is a sliding window of rows in scratch."""

from libc.string cimport memmove, memset

from fastconv._kernels.runtime.arrays cimport kind_of
from fastconv._kernels.runtime.boxes cimport Call, Operands, Post, Section, read_operands, run_section
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.partition cimport read_layer, read_section
from fastconv._kernels.runtime.platform cimport load_acquire, store_release
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.team cimport CACHE_LINE
from fastconv._kernels.runtime.tensor cimport AXES, BATCH, DEPTH, Box, Tensor, ceil_div, round_up
from fastconv._kernels.runtime.window cimport Axis

cdef enum:
    # Each task signs a slot with its scratch: only then is the `Progress` there known to be this call's.
    SIGNATURES = 64
    SIGNATURES_ARG = 0

cdef struct RowWindow:
    # It holds a layer's result: `capacity` rows in each of `lines`, `line_step` bytes apart.
    Py_ssize_t offset, capacity, lines, line_step
    Py_ssize_t steps[AXES]  # in bytes

cdef struct BandLayer:
    Section section
    Operands operands
    Py_ssize_t box[AXES]  # the largest that its kernel takes
    RowWindow window

cdef struct Banding:
    # Its layers follow it.
    Py_ssize_t layers
    int axis             # the one that rows count along
    int kind             # of the windows' elements
    Py_ssize_t images    # in a band
    Py_ssize_t bands     # of an image
    Py_ssize_t scratch   # where the kernels' own starts

cdef struct Rows:
    # A window holds [base, done). For this band it must hold [needed, end).
    Py_ssize_t base, done, needed, end

cdef struct Progress:
    # With the `Rows` of each layer it starts a thread's scratch, so that the next band can go on from there.
    Py_ssize_t next_task

SIGNATURE_BYTES = SIGNATURES * sizeof(Py_ssize_t)


def progress_bytes(Py_ssize_t layers):
    return round_up(sizeof(Progress) + layers * sizeof(Rows), CACHE_LINE)


cdef void run_boxes(const Section* section, const Call* call, const Py_ssize_t* most, Box* box, int axis,
                    char* scratch) noexcept nogil:
    """Compute `box` in pieces of at most `most` along `axis` and the axes after it."""
    while axis < AXES and box.count[axis] <= most[axis]:
        axis += 1
    if axis == AXES:
        run_section(section, call, box, scratch)
        return
    cdef Py_ssize_t i, start = box.start[axis], count = box.count[axis], pieces = ceil_div(count, most[axis])
    cdef Py_ssize_t piece = round_up(ceil_div(count, pieces), section.unit[axis])
    for i in range(ceil_div(count, piece)):
        box.start[axis], box.count[axis] = start + i * piece, min(piece, count - i * piece)
        run_boxes(section, call, most, box, axis + 1, scratch)
    box.start[axis], box.count[axis] = start, count


cdef inline void ask(const Section* section, const Section* consumer, int axis, const Rows* wanted,
                     Rows* rows) noexcept nogil:
    """Find the rows, in whole units, that the consumer's new rows read."""
    cdef const Axis* along = &consumer.window.axis[axis - DEPTH]
    cdef Py_ssize_t first = max(0, max(wanted.done, wanted.needed) * along.stride - along.pad)
    cdef Py_ssize_t end = (wanted.end - 1) * along.stride - along.pad + (along.kernel - 1) * along.dilation + 1
    rows.needed = rows.end = rows.done
    if max(wanted.done, wanted.needed) < wanted.end and first < min(end, along.size):
        rows.needed = first - first % section.unit[axis]
        rows.end = min(round_up(end, section.unit[axis]), section.extent[axis])  # `along.size` may end inside a unit


cdef inline void make_room(const RowWindow* window, Py_ssize_t row_bytes, char* line, Rows* rows) noexcept nogil:
    """Rows that are still needed move to the front once the window is full, and are not computed again."""
    cdef Py_ssize_t _
    if rows.needed >= rows.done:
        rows.base = rows.done = rows.needed
    elif rows.end - rows.base > window.capacity:
        for _ in range(window.lines):
            memmove(line, line + (rows.needed - rows.base) * row_bytes, (rows.done - rows.needed) * row_bytes)
            line += window.line_step
        rows.base = rows.needed


cdef void run_band(const Banding* banding, const Tensor* args, Box* box, Rows* rows, char* scratch) noexcept nogil:
    """Bring each layer up to the last one's `rows`, for the images of `box`."""
    cdef const BandLayer* layers = <const BandLayer*>(banding + 1)
    cdef const RowWindow* window
    cdef int axis = banding.axis, j
    cdef Py_ssize_t i, last = banding.layers - 1
    cdef Tensor between
    cdef Call call
    cdef Post post
    call.direction, between.kind = 0, banding.kind
    for i in range(last - 1, -1, -1):
        ask(&layers[i].section, &layers[i + 1].section, axis, &rows[i + 1], &rows[i])
    for i in range(banding.layers):
        read_operands(&layers[i].operands, args, &call, &post)
        if i > 0:
            call.x = between
        if i < last:
            window = &layers[i].window
            if rows[i].needed < rows[i].end:
                make_room(window, window.steps[axis], scratch + window.offset, &rows[i])
            # Kernels index it as if it were the whole array.
            between.data = (scratch + window.offset - rows[i].base * window.steps[axis]
                            - box.start[BATCH] * window.steps[BATCH])
            for j in range(AXES):
                between.step[j] = window.steps[j]
            call.y = between
        if rows[i].done < rows[i].end:
            for j in range(BATCH + 1, AXES):
                box.start[j], box.count[j] = 0, layers[i].section.extent[j]
            box.start[axis], box.count[axis] = rows[i].done, rows[i].end - rows[i].done
            run_boxes(&layers[i].section, &call, &layers[i].box[0], box, 0, scratch + banding.scratch)
            rows[i].done = rows[i].end


cdef void run_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    """One band. It computes its halo only if this thread has not just done the band above."""
    cdef const Banding* banding = <const Banding*>params
    cdef const Section* last = &(<const BandLayer*>(banding + 1))[banding.layers - 1].section
    cdef Py_ssize_t* signatures = <Py_ssize_t*>args[<int>SIGNATURES_ARG].data
    cdef Py_ssize_t bands = banding.bands, band = task % bands
    cdef Progress* progress = <Progress*>worker.scratch
    cdef Rows* rows = <Rows*>(progress + 1)
    cdef Rows* result = &rows[banding.layers - 1]
    cdef Box box
    if not (band and load_acquire(&signatures[(task - 1) % SIGNATURES]) == <Py_ssize_t>progress
            and progress.next_task == task):
        memset(rows, 0, banding.layers * sizeof(Rows))
    box.start[BATCH] = task // bands * banding.images
    box.count[BATCH] = min(banding.images, last.extent[BATCH] - box.start[BATCH])
    # Bands differ by one unit at most, so that equal numbers of them are equal work.
    cdef Py_ssize_t unit = last.unit[banding.axis], units = ceil_div(last.extent[banding.axis], unit)
    result.needed = result.done = band * units // bands * unit
    result.end = min((band + 1) * units // bands * unit, last.extent[banding.axis])
    run_band(banding, args, &box, rows, worker.scratch)
    progress.next_task = task + 1
    store_release(&signatures[task % SIGNATURES], <Py_ssize_t>progress)


cdef void clear_signatures(const void* params, const Tensor* args, Py_ssize_t task,
                           const Worker* worker) noexcept nogil:
    memset(args[<int>SIGNATURES_ARG].data, 0, SIGNATURES * sizeof(Py_ssize_t))


def clearing():
    """The step before `banded`. Its one arg is the signatures."""
    return new_kernel(clear_signatures, NULL, 0)


def banded(layers, int axis, dtype, Py_ssize_t images, bands, scratch):
    """Its args are the signatures, and then those of each layer, which reads the result of the one before."""
    cdef Kernel kernel = new_kernel(run_task, NULL, sizeof(Banding) + len(layers) * sizeof(BandLayer))
    cdef Banding* banding = <Banding*>kernel.data
    cdef BandLayer* layer = <BandLayer*>(banding + 1)
    cdef Py_ssize_t i, first = SIGNATURES_ARG + 1
    banding[0] = Banding(len(layers), axis, kind_of(dtype), images, 0, 0)
    kernel.put(&banding.scratch, scratch)
    kernel.put(&banding.bands, bands)
    for section, operands, box, window in layers:
        read_section(kernel, &layer.section, section)
        first = read_layer(kernel, &layer.operands, operands, first)
        layer.box, layer.window.lines = box, window.lines
        kernel.put(&layer.window.offset, window.offset)
        kernel.put(&layer.window.capacity, window.capacity)
        kernel.put(&layer.window.line_step, window.line_step)
        for i in range(AXES):
            kernel.put(&layer.window.steps[i], window.steps[i])
        layer += 1
    return kernel
