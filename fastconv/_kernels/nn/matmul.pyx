# variants: float32 float64
"""Batches of matrix products on the GEMM tile. The first three axes of x, b and y are the batch."""

from fastconv._kernels.nn.calls cimport WholeCall, read_call, share_start
from fastconv._kernels.nn.folds cimport TOTAL, joined_lanes
from fastconv._kernels.primitives.copy cimport constant, elements
from fastconv._kernels.primitives.epilogue cimport Epilogue, epilogue_of
from fastconv._kernels.primitives.gemm cimport START_ROWS, START_SPLAT, START_ZERO, Product, clear_product, even_block
from fastconv._kernels.primitives.long_sums cimport BLOCK_TERMS
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call, Operands
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.partition cimport read_layer
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport AXES, HEIGHT, WIDTH, Box, Tensor, ceil_div, moved, round_up
from fastconv._kernels.simd cimport LANES, REAL_BYTES, load, load_part, real, splat, store, vec

cdef enum:
    DOTS = 4  # columns whose dot products share the loads of a row

cdef struct Blocking:
    Py_ssize_t panel, depth_block
    bint packed      # b is [batch, panel, depth, column], and its last step is that of a panel
    bint far         # such a b comes from beyond L2
    bint b_in_place  # panels of whole vectors are read where they lie
    bint dots        # lanes run along the depth, where x and b are both dense
    bint bias_per_row
    Py_ssize_t staged_x, staged_b, sums  # byte offsets in scratch; -1: x is read, or y written, in place

cdef struct Matmul:
    Operands operands  # its own arg is b
    Blocking blocking
    Py_ssize_t extent[AXES]
    Py_ssize_t row_parts, column_parts, depth
    Py_ssize_t slab, slab_bytes  # each slab of the depth has a y of its own, so many bytes after the last
    Py_ssize_t items, tasks

cdef Primitives primitives = primitives_of(__name__)


cdef inline Tensor matrix_at(char* data, Py_ssize_t pitch) noexcept nogil:
    cdef Tensor tensor = constant(<real*>data)
    tensor.step[HEIGHT], tensor.step[WIDTH] = pitch * REAL_BYTES, REAL_BYTES
    return tensor


cdef inline Tensor part_of(const Tensor* tensor, const Box* box, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    """The box's matrix of the batch, from one of its elements on."""
    cdef Box corner = box[0]
    corner.start[HEIGHT], corner.start[WIDTH] = row, column
    return moved(tensor, corner.start)


cdef Tensor staged(const Tensor* source, Py_ssize_t rows, Py_ssize_t columns, char* scratch) noexcept nogil:
    """A copy whose rows are filled up to whole vectors with zeros."""
    cdef Py_ssize_t count[AXES]
    cdef Py_ssize_t row, pitch = round_up(columns, LANES)
    cdef Tensor target = matrix_at(scratch, pitch)
    count[0], count[1], count[2], count[HEIGHT], count[WIDTH] = 1, 1, 1, rows, columns
    if pitch != columns:
        for row in range(rows):
            store(<real*>scratch + (row + 1) * pitch - LANES, splat(0))
    primitives.copy(&target, source, count)
    return target


cdef void multiply_panels(const Blocking* blocking, const Product* whole, Tensor b, char* scratch) noexcept nogil:
    """With a b that is not packed."""
    cdef Product p = whole[0]
    cdef Tensor panel
    cdef Py_ssize_t _
    for _ in range(ceil_div(whole.columns, p.panel)):
        p.columns, panel = min(p.panel, whole.columns - (p.c - whole.c)), b
        if not blocking.b_in_place or p.columns % LANES:
            panel = staged(&b, p.depth, p.columns, scratch + blocking.staged_b)
        p.b, p.b_step = <real*>panel.data, elements(&panel, HEIGHT)
        primitives.gemm(&p)
        b.data, p.c = b.data + p.panel * b.step[WIDTH], p.c + p.panel
        if p.start_kind == START_ROWS:
            p.start += p.panel


cdef void multiply_dots(const Product* p, const real* b, Py_ssize_t column_step) noexcept nogil:
    """For so few rows that transposing b would take most of the time. It does not clamp."""
    cdef const real* columns[DOTS]
    cdef vec sums[DOTS]
    cdef const real* a
    cdef real* c
    cdef real start
    cdef Py_ssize_t bunch, first, row, k, depth = p.depth
    cdef int j
    for bunch in range(ceil_div(p.columns, DOTS)):
        first = bunch * DOTS
        for row in range(p.rows):
            a, c, k = p.a + row * p.a_row_step, p.c + row * p.c_row_step + first, 0
            for j in range(DOTS):
                columns[j], sums[j] = b + min(first + j, p.columns - 1) * column_step, splat(0)
            while k + LANES <= depth:
                for j in range(DOTS):
                    sums[j] += load(a + k) * load(columns[j] + k)
                k += LANES
            for j in range(DOTS):
                if first + j < p.columns:
                    if k < depth:
                        sums[j] += load_part(a + k, depth - k) * load_part(columns[j] + k, depth - k)
                    start = c[j] if p.accumulate else 0
                    if p.start_kind != START_ZERO:
                        start = p.start[row if p.start_kind == START_SPLAT else first + j]
                    c[j] = start + joined_lanes(TOTAL, sums[j])


cdef void multiply_box(const Matmul* job, const Call* call, const Box* box, Py_ssize_t k, Py_ssize_t end,
                       char* scratch) noexcept nogil:
    """Over the depth from `k` to `end`. Each block of it is summed from zero, which keeps the chains short."""
    cdef const Blocking* blocking = &job.blocking
    cdef Py_ssize_t column = box.start[WIDTH], depth_block = even_block(end - k, blocking.depth_block)
    cdef Epilogue epilogue = epilogue_of(call, box, -1)
    cdef Tensor x, b, sums = moved(&call.y, box.start)
    cdef Product p
    clear_product(&p)
    p.rows, p.columns, p.panel = box.count[HEIGHT], box.count[WIDTH], blocking.panel
    if blocking.sums >= 0:
        sums = matrix_at(scratch + blocking.sums, round_up(p.columns, LANES))
    p.c, p.c_row_step, p.low, p.high = <real*>sums.data, elements(&sums, HEIGHT), epilogue.low, epilogue.high
    if call.bias != NULL:
        p.start_kind = START_SPLAT if blocking.bias_per_row else START_ROWS
        p.start = <const real*>call.bias + (box.start[HEIGHT] if blocking.bias_per_row else column)
    while k < end:
        p.depth = min(depth_block, end - k)
        p.clamp = epilogue.clamp and k + p.depth == end
        x = part_of(&call.x, box, box.start[HEIGHT], k)
        if blocking.staged_x >= 0:
            x = staged(&x, p.rows, p.depth, scratch + blocking.staged_x)
        p.a, p.a_row_step, p.a_step = <real*>x.data, elements(&x, HEIGHT), elements(&x, WIDTH)
        if blocking.packed:
            b = part_of(call.own, box, k, column // p.panel)
            p.b, p.b_step, p.b_panel_step = <real*>b.data, p.panel, elements(&b, WIDTH)
            p.b_next = p.b + p.depth * p.panel if blocking.far else NULL
            primitives.gemm(&p)
        elif blocking.dots:
            b = part_of(call.own, box, k, column)
            multiply_dots(&p, <real*>b.data, elements(&b, WIDTH))
        else:
            multiply_panels(blocking, &p, part_of(call.own, box, k, column), scratch)
        p.start_kind, p.accumulate, k = START_ZERO, True, k + p.depth
    primitives.epilogue(call, box, &sums, 0 if blocking.dots else epilogue.done)


cdef inline Py_ssize_t take_part(Box* box, int axis, Py_ssize_t item, Py_ssize_t parts, Py_ssize_t size,
                                 Py_ssize_t unit) noexcept nogil:
    """Set an axis to the share of its units that the item's lowest digit names. Returns the other digits."""
    cdef Py_ssize_t units, part
    box.start[axis], box.count[axis] = 0, size
    if parts == 1:
        return item
    units, part = ceil_div(size, unit), item % parts
    box.start[axis] = share_start(part, parts, units) * unit
    box.count[axis] = min(size, share_start(part + 1, parts, units) * unit) - box.start[axis]
    return item // parts


cdef void run_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const Matmul* job = <const Matmul*>params
    cdef WholeCall whole
    cdef const Call* call = read_call(&whole, &job.operands, args)
    cdef char* y = call.y.data
    cdef Py_ssize_t item, rest
    cdef Box box
    cdef int axis
    for item in range(share_start(task, job.tasks, job.items), share_start(task + 1, job.tasks, job.items)):
        rest = take_part(&box, HEIGHT, item, job.row_parts, job.extent[HEIGHT], 1)
        rest = take_part(&box, WIDTH, rest, job.column_parts, job.extent[WIDTH], job.blocking.panel)
        for axis in range(2, -1, -1):
            rest = take_part(&box, axis, rest, job.extent[axis], job.extent[axis], 1)
        if box.count[HEIGHT] > 0 and box.count[WIDTH] > 0:
            whole.call.y.data = y + rest * job.slab_bytes
            multiply_box(job, call, &box, rest * job.slab, min(job.depth, (rest + 1) * job.slab), worker.scratch)


def kernel(Blocking blocking, operands, extent, parts, depth, slab, slab_bytes, items, tasks):
    """An item is one part of one matrix of one slab."""
    cdef Kernel result = new_kernel(run_task, NULL, sizeof(Matmul))
    cdef Matmul* job = <Matmul*>result.data
    cdef int axis
    read_layer(result, &job.operands, operands, 0)
    job.blocking = blocking
    job.blocking.depth_block = min(blocking.depth_block, BLOCK_TERMS * (<int>LANES if blocking.dots else 1))
    for axis in range(AXES):
        result.put(&job.extent[axis], extent[axis])
    result.put(&job.row_parts, parts[0])
    result.put(&job.column_parts, parts[1])
    result.put(&job.depth, depth)
    result.put(&job.slab, slab)
    result.put(&job.slab_bytes, slab_bytes)
    result.put(&job.items, items)
    result.put(&job.tasks, tasks)
    return result
