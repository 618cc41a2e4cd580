"""Applies post-ops to a block while it is in cache. See finish.pxd."""

from fastconv._kernels.activations cimport gradient_of, value_of
from fastconv._kernels.copy cimport channels_last, constant, copy_t, planar, real_kind
from fastconv._kernels.opcodes cimport Opcode
from fastconv._kernels.simd cimport LANES, REAL_BYTES, load, load_part, sibling, splat, store, store_part, vec
from fastconv._kernels.tensor cimport AXES, CHANNEL, HEIGHT, WIDTH, pixels_in
from fastconv._kernels.walk cimport Walk, next_plane, start_walk

cdef enum:
    BUFFER = 2048  # elements of an operand that are converted or transposed at a time
    ANY = -1
    STACK_BOX = 64  # as in _solvers/pointwise.py

cdef struct Plane:
    Py_ssize_t rows, columns, value_step, operand_step
    char* values
    const char* operand
    bint broadcast  # the operand is constant along a row

cdef copy_t copy = <copy_t>sibling(__name__, "copy", "copy")


cdef inline vec result_of(int code, const PostOp* op, vec value, vec operand) noexcept nogil:
    if code == ANY and op.gradient:
        return gradient_of(op.code, operand, value, op.alpha, op.beta)
    return value_of(op.code if code == ANY else code, value, operand, op.alpha, op.beta)


cdef vec any_result(const PostOp* op, vec value, vec operand) noexcept nogil:
    """One copy of the dearer ops, for whole and partial vectors alike: their bits cannot differ."""
    return result_of(ANY, op, value, operand)


cdef inline vec apply_op(int code, const PostOp* op, vec value, vec operand) noexcept nogil:
    if code == ANY:
        return any_result(op, value, operand)
    return result_of(code, op, value, operand)


cdef inline void sweep(int code, bint broadcast, const PostOp* shared, const Plane* plane) noexcept nogil:
    cdef PostOp op = shared[0]
    cdef Py_ssize_t row, i, columns = plane.columns
    cdef real* values
    cdef const real* operand
    cdef vec other
    for row in range(plane.rows):
        values = <real*>(plane.values + row * plane.value_step)
        operand = <const real*>(plane.operand + row * plane.operand_step)
        other = splat(operand[0])
        i = 0
        while i + LANES <= columns:
            if not broadcast:
                other = load(operand + i)
            store(values + i, apply_op(code, &op, load(values + i), other))
            i += LANES
        if i < columns:
            if not broadcast:
                other = load_part(operand + i, columns - i)
            store_part(values + i, apply_op(code, &op, load_part(values + i, columns - i), other), columns - i)


cdef inline void sweep_either(int code, const PostOp* op, const Plane* plane) noexcept nogil:
    if plane.broadcast:
        sweep(code, True, op, plane)
    else:
        sweep(code, False, op, plane)


cdef void apply_plane(const PostOp* op, const Plane* plane) noexcept nogil:
    if op.code == Opcode.ADD:
        sweep_either(Opcode.ADD, op, plane)
    elif op.code == Opcode.MUL:
        sweep_either(Opcode.MUL, op, plane)
    elif op.code == Opcode.CLIP and not op.gradient:
        sweep(Opcode.CLIP, True, op, plane)
    else:
        sweep_either(ANY, op, plane)


cdef void apply_buffered(const PostOp* op, const Walk* walk, int kind) noexcept nogil:
    """Bring the operand to the values' type and order piece by piece."""
    cdef real buffer[BUFFER]
    cdef Py_ssize_t count[AXES]
    cdef Py_ssize_t columns = min(walk.count[0], BUFFER // min(walk.count[1], 16)), rows = BUFFER // columns
    cdef Py_ssize_t i, j
    cdef Tensor source, target
    cdef Plane plane
    for i in range(AXES):
        count[i], source.step[i] = 1, 0
    source.kind, source.step[WIDTH], source.step[HEIGHT] = kind, walk.b_step[0], walk.b_step[1]
    plane.value_step, plane.operand, plane.broadcast = walk.a_step[1], <char*>buffer, False
    for i in range((walk.count[1] + rows - 1) // rows):
        for j in range((walk.count[0] + columns - 1) // columns):
            plane.rows = count[HEIGHT] = min(rows, walk.count[1] - i * rows)
            plane.columns = count[WIDTH] = min(columns, walk.count[0] - j * columns)
            source.data = walk.b + i * rows * walk.b_step[1] + j * columns * walk.b_step[0]
            target = channels_last(buffer, count, 1)
            copy(&target, &source, count)
            plane.values = walk.a + i * rows * walk.a_step[1] + j * columns * REAL_BYTES
            plane.operand_step = target.step[HEIGHT]
            apply_plane(op, &plane)


cdef void apply_strided(const PostOp* op, const Walk* walk, int kind) noexcept nogil:
    """Values that have no dense axis (one channel of several, say) are rows of one element."""
    cdef Walk column = walk[0]
    cdef Py_ssize_t row
    column.count[0], column.count[1] = 1, walk.count[0]
    column.a_step[1], column.b_step[1] = walk.a_step[0], walk.b_step[0]
    for row in range(walk.count[1]):
        column.a, column.b = walk.a + row * walk.a_step[1], walk.b + row * walk.b_step[1]
        apply_buffered(op, &column, kind)


cdef void apply(const PostOp* op, const Tensor* values, const Tensor* operand,
                const Py_ssize_t* count) noexcept nogil:
    cdef Walk walk
    cdef Plane plane
    cdef bint more = start_walk(&walk, values, operand, count, REAL_BYTES)
    while more:
        if walk.a_step[0] != REAL_BYTES:
            apply_strided(op, &walk, operand.kind)
        elif operand.kind == real_kind() and (walk.b_step[0] == 0 or walk.b_step[0] == REAL_BYTES):
            plane.columns, plane.rows = walk.count[0], walk.count[1]
            plane.values, plane.value_step = walk.a, walk.a_step[1]
            plane.operand, plane.operand_step, plane.broadcast = walk.b, walk.b_step[1], walk.b_step[0] == 0
            apply_plane(op, &plane)
        else:
            apply_buffered(op, &walk, operand.kind)
        more = next_plane(&walk)


cdef void finish(const Call* call, const Box* box, const Tensor* sums, Py_ssize_t first) noexcept nogil:
    cdef const PostOp* op
    cdef Tensor operand, y = moved(&call.y, box.start)
    cdef real scalar
    cdef Py_ssize_t i
    for i in range(first, call.post.count):
        op = &call.post.ops[i]
        if op.operand.data == NULL:
            scalar = op.beta
            operand = constant(&scalar)
        else:
            operand = viewed(&op.operand, call.view)
            operand = moved(&operand, box.start)
        apply(op, sums, &operand, box.count)
    if sums.data != y.data:
        copy(&y, sums, box.count)


cdef struct Job:
    bint from_bias  # or from x
    bint planar     # the order of the sums in scratch


cdef void pointwise_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef const Job* job = <const Job*>call.job
    cdef real zero = 0
    cdef real small[STACK_BOX]
    cdef Tensor source = call.x, sums = moved(&call.y, box.start)
    cdef int lanes = WIDTH if job.planar else CHANNEL
    if job.from_bias:
        source = constant(&zero if call.bias == NULL else <real*>call.bias)
        source.step[CHANNEL] = 0 if call.bias == NULL else REAL_BYTES
    source = moved(&source, box.start)
    if sums.kind != real_kind() or (call.post.count and not writes_directly(call, lanes, box.count[lanes])):
        if pixels_in(box) * box.count[CHANNEL] <= STACK_BOX:
            scratch = <char*>small
        if job.planar:
            sums = planar(<real*>scratch, box.count, box.count[WIDTH])
        else:
            sums = channels_last(<real*>scratch, box.count, box.count[CHANNEL])
    copy(&sums, &source, box.count)
    finish(call, box, &sums, 0)


def pointwise(Job job):
    """The kernel that takes x, or the bias alone, through the post-ops. Its scratch holds one box."""
    return <size_t>pointwise_block, (<char*>&job)[:sizeof(Job)]


EXPORTS = {"finish": <size_t>finish}
