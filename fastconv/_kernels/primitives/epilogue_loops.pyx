# variants: float32 float64
"""Applies post-ops to a block while it is in cache. See epilogue.pxd."""

from libc.string cimport memmove

from fastconv._kernels.primitives.activations cimport Opcode, gradient_of, value_of, values_of
from fastconv._kernels.primitives.arithmetic cimport arithmetic_of
from fastconv._kernels.primitives.copy cimport channels_last, constant, planar, real_kind
from fastconv._kernels.primitives.epilogue cimport writes_directly
from fastconv._kernels.primitives.table cimport Primitives, primitives_from, primitives_in
from fastconv._kernels.runtime.boxes cimport BoundPostOp, Call, post_op
from fastconv._kernels.runtime.linking cimport siblings
from fastconv._kernels.runtime.partition cimport STACK_BOX, box_kernel
from fastconv._kernels.runtime.tensor cimport (
    AXES, CHANNEL, HEIGHT, UINT8, UINT16, WIDTH, Box, Tensor, moved, pixels_in, viewed,
)
from fastconv._kernels.runtime.walk cimport Walk, next_plane, start_walk
from fastconv._kernels.simd cimport (
    LANES, REAL_BYTES, load, load_part, load_some, real, splat, store, store_part, store_some, vec,
)

cdef enum:
    TILE_ROWS = 64
    BUFFER = 4096  # elements of an operand that are converted or transposed at a time
    ANY = -1       # any activation
    ANY_ARITHMETIC = -2
    AT_ONCE = 4     # vectors of a long activation
    LONG_ROW = 128  # elements that make the start of a row cheap

cdef struct Plane:
    Py_ssize_t rows, columns, value_step, operand_step
    Py_ssize_t source  # the bytes from where a value goes to where it is read
    char* values
    const char* operand
    bint broadcast  # the operand is constant along a row

cdef Primitives primitives = primitives_from(siblings(__name__, ("primitives/copy_loops",)))


cdef inline void sweep(int code, bint gradient, const BoundPostOp* op, const Plane* shared) noexcept nogil:
    """Whole and partial vectors take the same steps, so their bits cannot differ."""
    cdef Plane plane = shared[0]
    cdef double alpha = op.alpha, beta = op.beta
    cdef bint has_operand = gradient or code == ANY or code == ANY_ARITHMETIC, is_arithmetic = code == ANY_ARITHMETIC
    cdef Py_ssize_t row, i
    cdef real* values
    cdef const real* operand
    cdef vec value, other = splat(0)
    cdef vec several[AT_ONCE]
    cdef bint is_long = REAL_BYTES == 4 and not gradient and code in (Opcode.GELU, Opcode.SILU)
    cdef int j
    if code == ANY or code == ANY_ARITHMETIC:
        code = op.code
    for row in range(plane.rows):
        values = <real*>(plane.values + row * plane.value_step)
        operand = <const real*>(plane.operand + row * plane.operand_step)
        i = 0
        while is_long and i + AT_ONCE * LANES <= plane.columns:
            for j in range(AT_ONCE):
                several[j] = load(<real*>(<char*>values + plane.source) + i + j * LANES)
            values_of(code, AT_ONCE, several)
            for j in range(AT_ONCE):
                store(values + i + j * LANES, several[j])
            i += AT_ONCE * LANES
        while i < plane.columns:
            value = load_some(<real*>(<char*>values + plane.source) + i, plane.columns - i)
            if has_operand:
                other = splat(operand[0]) if plane.broadcast else load_some(operand + i, plane.columns - i)
            if gradient:
                value = gradient_of(code, other, value, alpha, beta)
            elif is_arithmetic:
                value = arithmetic_of(code, value, other, alpha, beta)
            else:
                value = value_of(code, value, other, alpha, beta)
            store_some(values + i, value, plane.columns - i)
            i += LANES


cdef inline void sweep_cheap(int code, bint broadcast, const BoundPostOp* op, const Plane* shared) noexcept nogil:
    """For ops that take less time than `sweep`'s own branches."""
    cdef Plane plane = shared[0]
    cdef double alpha = op.alpha, beta = op.beta
    cdef Py_ssize_t row, i, whole = plane.columns // LANES * LANES, rest = plane.columns - whole
    cdef real* values
    cdef const real* source
    cdef const real* operand
    cdef vec other
    for row in range(plane.rows):
        values = <real*>(plane.values + row * plane.value_step)
        source = <const real*>(<char*>values + plane.source)
        operand = <const real*>(plane.operand + row * plane.operand_step)
        other = splat(operand[0])
        i = 0
        while i < whole:
            if not broadcast:
                other = load(operand + i)
            store(values + i, value_of(code, load(source + i), other, alpha, beta))
            i += LANES
        if rest:
            if not broadcast:
                other = load_part(operand + i, rest)
            store_part(values + i, value_of(code, load_part(source + i, rest), other, alpha, beta), rest)


cdef inline void sweep_either(int code, const BoundPostOp* op, const Plane* plane) noexcept nogil:
    if plane.broadcast:
        sweep_cheap(code, True, op, plane)
    else:
        sweep_cheap(code, False, op, plane)


cdef void apply_gradient(const BoundPostOp* op, const Plane* plane) noexcept nogil:
    if op.code == Opcode.OPEN_CLIP:
        sweep(Opcode.OPEN_CLIP, True, op, plane)
    elif op.code == Opcode.LEAKY_RELU:
        sweep(Opcode.LEAKY_RELU, True, op, plane)
    elif op.code == Opcode.SILU:
        sweep(Opcode.SILU, True, op, plane)
    elif op.code == Opcode.GELU:
        sweep(Opcode.GELU, True, op, plane)
    else:
        sweep(ANY, True, op, plane)


cdef void apply_plane(const BoundPostOp* op, const Plane* plane) noexcept nogil:
    """The common ops have loops of their own, which keep their constants in registers."""
    if op.gradient:
        apply_gradient(op, plane)
    elif op.code == Opcode.ADD:
        sweep_either(Opcode.ADD, op, plane)
    elif op.code == Opcode.MUL:
        sweep_either(Opcode.MUL, op, plane)
    elif op.code == Opcode.PRELU:
        sweep_either(Opcode.PRELU, op, plane)
    elif op.code == Opcode.DIV:
        sweep_either(Opcode.DIV, op, plane)
    elif op.code > Opcode.QUANTIZE:
        sweep(ANY_ARITHMETIC, False, op, plane)
    elif op.code == Opcode.CLIP:
        sweep_cheap(Opcode.CLIP, True, op, plane)
    elif op.code == Opcode.LEAKY_RELU:
        sweep_cheap(Opcode.LEAKY_RELU, True, op, plane)
    elif op.code == Opcode.HARDSWISH:
        sweep_cheap(Opcode.HARDSWISH, True, op, plane)
    elif op.code == Opcode.HARDSIGMOID:
        sweep(Opcode.HARDSIGMOID, False, op, plane)
    elif op.code == Opcode.ELU:
        sweep(Opcode.ELU, False, op, plane)
    elif op.code == Opcode.SIGMOID:
        sweep(Opcode.SIGMOID, False, op, plane)
    elif op.code == Opcode.TANH:
        sweep(Opcode.TANH, False, op, plane)
    elif op.code == Opcode.SILU:
        sweep(Opcode.SILU, False, op, plane)
    elif op.code == Opcode.GELU:
        sweep(Opcode.GELU, False, op, plane)
    elif op.code == Opcode.GELU_TANH:
        sweep(Opcode.GELU_TANH, False, op, plane)
    elif op.code == Opcode.MISH:
        sweep(Opcode.MISH, False, op, plane)
    else:
        sweep(ANY, False, op, plane)


cdef void apply_repeated(const BoundPostOp* op, const Plane* rows) noexcept nogil:
    """Joins short, adjacent rows that share one row of the operand, such as pixels with a value per channel."""
    cdef real buffer[BUFFER]
    cdef Plane plane = rows[0]
    cdef Py_ssize_t i, at, joined = 1
    cdef vec some
    while joined * rows.columns % LANES or joined * rows.columns < LONG_ROW:
        joined *= 2
    at = 0
    while at < rows.columns:
        some = load_some(<const real*>rows.operand + at, rows.columns - at)
        for i in range(joined):
            store_some(buffer + i * rows.columns + at, some, rows.columns - at)
        at += LANES
    plane.operand, plane.rows, plane.columns = <char*>buffer, rows.rows // joined, joined * rows.columns
    plane.value_step = plane.columns * REAL_BYTES
    apply_plane(op, &plane)
    plane.values += plane.rows * plane.value_step
    plane.rows, plane.columns = 1, rows.rows % joined * rows.columns
    apply_plane(op, &plane)


cdef inline bint repeats(const Plane* plane) noexcept nogil:
    if plane.operand_step or plane.broadcast or plane.rows < 64 or plane.value_step != plane.columns * REAL_BYTES:
        return False
    return plane.columns <= (BUFFER // 32 if plane.columns % LANES else 2 * LANES)


cdef void apply_buffered(const BoundPostOp* op, const Walk* walk, int kind, Py_ssize_t offset) noexcept nogil:
    """Bring the operand to the values' type and order piece by piece."""
    cdef real buffer[BUFFER]
    cdef Py_ssize_t count[AXES]
    cdef Py_ssize_t columns = min(walk.count[0], BUFFER // min(walk.count[1], TILE_ROWS)), rows = BUFFER // columns
    cdef Py_ssize_t i, j
    cdef Tensor source, target
    cdef Plane plane
    if rows > LANES:  # whole blocks for a transposition
        rows -= rows % LANES
    for i in range(AXES):
        count[i], source.step[i] = 1, 0
    source.kind, source.step[WIDTH], source.step[HEIGHT] = kind, walk.b_step[0], walk.b_step[1]
    plane.value_step, plane.operand, plane.broadcast = walk.a_step[1], <char*>buffer, False
    plane.source = offset
    for i in range((walk.count[1] + rows - 1) // rows):
        for j in range((walk.count[0] + columns - 1) // columns):
            plane.rows = count[HEIGHT] = min(rows, walk.count[1] - i * rows)
            plane.columns = count[WIDTH] = min(columns, walk.count[0] - j * columns)
            source.data = walk.b + i * rows * walk.b_step[1] + j * columns * walk.b_step[0]
            target = channels_last(buffer, count, 1)
            primitives.copy(&target, &source, count)
            plane.values = walk.a + i * rows * walk.a_step[1] + j * columns * REAL_BYTES
            plane.operand_step = target.step[HEIGHT]
            if plane.operand_step == plane.value_step:
                plane.rows, plane.columns = 1, plane.rows * plane.columns
            apply_plane(op, &plane)


cdef void apply_strided(const BoundPostOp* op, const Walk* walk, int kind, Py_ssize_t offset) noexcept nogil:
    """Values that have no dense axis (one channel of several, say) are rows of one element."""
    cdef Walk column = walk[0]
    cdef Py_ssize_t row
    column.count[0], column.count[1] = 1, walk.count[0]
    column.a_step[1], column.b_step[1] = walk.a_step[0], walk.b_step[0]
    for row in range(walk.count[1]):
        column.a, column.b = walk.a + row * walk.a_step[1], walk.b + row * walk.b_step[1]
        apply_buffered(op, &column, kind, offset)


cdef void apply(const BoundPostOp* op, const Tensor* values, const Tensor* operand, const Py_ssize_t* count,
                Py_ssize_t offset) noexcept nogil:
    """Each value is read `offset` bytes from where its result goes."""
    cdef Walk walk
    cdef Plane plane
    cdef bint more = start_walk(&walk, values, operand, count, REAL_BYTES)
    plane.source = offset
    while more:
        if walk.a_step[0] != REAL_BYTES:
            apply_strided(op, &walk, operand.kind, offset)
        elif operand.kind == real_kind() and (walk.b_step[0] == 0 or walk.b_step[0] == REAL_BYTES):
            plane.columns, plane.rows = walk.count[0], walk.count[1]
            plane.values, plane.value_step = walk.a, walk.a_step[1]
            plane.operand, plane.operand_step, plane.broadcast = walk.b, walk.b_step[1], walk.b_step[0] == 0
            if repeats(&plane):
                apply_repeated(op, &plane)
            else:
                apply_plane(op, &plane)
        else:
            apply_buffered(op, &walk, operand.kind, offset)
        more = next_plane(&walk)


cdef void apply_to_box(const Call* call, Py_ssize_t index, const Box* box, const Tensor* sums,
                       Py_ssize_t offset) noexcept nogil:
    cdef BoundPostOp op = post_op(call.post, index)
    cdef real scalar = op.beta
    cdef Tensor operand = constant(&scalar)
    if op.operand.data != NULL:
        operand = viewed(&op.operand, call.view)
        operand = moved(&operand, box.start)
    apply(&op, sums, &operand, box.count, offset)


cdef void apply_epilogue(const Call* call, const Box* box, const Tensor* sums, Py_ssize_t first) noexcept nogil:
    cdef Tensor y = moved(&call.y, box.start)
    cdef Py_ssize_t i
    for i in range(first, call.post.count):
        apply_to_box(call, i, box, sums, 0)
    if sums.data != y.data:
        primitives.copy(&y, sums, box.count)


cdef bint copy_dense_rows(const Tensor* target, const Tensor* source, const Py_ssize_t* count) noexcept nogil:
    """Of one or two bytes to an element. False, with nothing done, if the rows are short or have gaps."""
    cdef Walk walk
    cdef Py_ssize_t row, size = 1 if target.kind == UINT8 else 2
    cdef bint more = start_walk(&walk, target, source, count, size)
    if not more or walk.a_step[0] != size or walk.b_step[0] != size or walk.count[0] < 8:
        return False
    while more:
        for row in range(walk.count[1]):
            memmove(walk.a + row * walk.a_step[1], walk.b + row * walk.b_step[1], walk.count[0] * size)
        more = next_plane(&walk)
    return True


cdef void elementwise_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    cdef real small[STACK_BOX]
    cdef Tensor source = moved(&call.x, box.start), sums = moved(&call.y, box.start)
    cdef int axis
    if not call.post.count and source.kind == sums.kind and sums.kind in (UINT8, UINT16):
        if copy_dense_rows(&sums, &source, box.count):
            return
    if sums.kind != real_kind() or (call.post.count and not writes_directly(call, WIDTH, box.count[WIDTH])):
        if pixels_in(box) * box.count[CHANNEL] <= STACK_BOX:
            scratch = <char*>small
        sums = planar(<real*>scratch, box.count, box.count[WIDTH])
    cdef bint alike = call.post.count > 0 and source.kind == sums.kind
    for axis in range(AXES):
        alike &= box.count[axis] == 1 or source.step[axis] == sums.step[axis]
    if alike:  # the first op does the copying
        apply_to_box(call, 0, box, &sums, source.data - sums.data)
    else:
        primitives.copy(&sums, &source, box.count)
    apply_epilogue(call, box, &sums, alike)


def elementwise():
    """The kernel that takes x through the post-ops, with lanes along the width. Its scratch holds one box."""
    return box_kernel(elementwise_block, NULL, 0)


def fill(capsule):
    """This module's entry in a `Primitives`."""
    primitives_in(capsule).epilogue = apply_epilogue
