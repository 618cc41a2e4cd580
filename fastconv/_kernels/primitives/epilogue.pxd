# The contract of epilogue_loops.pyx, and the share of the post-ops that tiles do themselves.

from libc.string cimport memset

from fastconv._kernels.primitives.copy cimport has_lanes
from fastconv._kernels.primitives.opcodes cimport FUSED_ADD, FUSED_CLIP
from fastconv._kernels.runtime.boxes cimport BoundPostOp, Call, post_op
from fastconv._kernels.runtime.tensor cimport AXES, Box, Tensor, moved, viewed
from fastconv._kernels.simd cimport real

# Apply the post-ops from `first` on to the sums of a box of y, whose channels are y's own. `sums`
# starts at the box's corner. Unless it is y's memory, it is then copied there.
ctypedef void (*epilogue_t)(const Call* call, const Box* box, const Tensor* sums, Py_ssize_t first) noexcept nogil

cdef struct Epilogue:
    Py_ssize_t done  # how many post-ops this stands for
    Tensor addend    # from the box's corner; no data if there is none
    bint clamp
    real low, high


cdef inline bint writes_directly(const Call* call, int axis, Py_ssize_t count) noexcept nogil:
    """Whether tiles with their lanes along `axis` may leave their sums in y."""
    return has_lanes(&call.y, axis, count) and not call.post.reads_result


cdef inline bint lies_alike(const Tensor* a, const Tensor* b, const Box* box) noexcept nogil:
    cdef int axis
    for axis in range(AXES):
        if a.step[axis] != b.step[axis] and box.count[axis] > 1:
            return False
    return True


cdef inline Epilogue epilogue_of(const Call* call, const Box* box, int add_axis) noexcept nogil:
    """A leading add, if its operand has lanes along `add_axis` (-1: the tile cannot add); then a clip."""
    cdef Epilogue epilogue
    cdef BoundPostOp op
    cdef Tensor operand
    memset(&epilogue, 0, sizeof(Epilogue))
    if add_axis >= 0 and call.post.count:
        op = post_op(call.post, 0)
        if op.code == FUSED_ADD and op.alpha == 1 and op.operand.data != NULL:
            operand = viewed(&op.operand, call.view)
            if has_lanes(&operand, add_axis, 0):
                epilogue.addend = moved(&operand, box.start)
                epilogue.done = 1
    if epilogue.done < call.post.count:
        op = post_op(call.post, epilogue.done)
        if op.code == FUSED_CLIP and not op.gradient:
            epilogue.clamp, epilogue.low, epilogue.high = True, op.alpha, op.beta
            epilogue.done += 1
    return epilogue


cdef inline Epilogue gemm_epilogue(const Call* call, const Box* box, int add_axis, const Tensor* sums) noexcept nogil:
    """The GEMM tile takes only an addend that lies as its sums do."""
    cdef Epilogue epilogue = epilogue_of(call, box, add_axis)
    if epilogue.addend.data == NULL or lies_alike(&epilogue.addend, sums, box):
        return epilogue
    return epilogue_of(call, box, -1)
