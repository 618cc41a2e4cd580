# The contract of epilogue_loops.pyx, and the share of the post-ops that tiles do themselves.

from fastconv._kernels.primitives.copy cimport has_lanes
from fastconv._kernels.primitives.opcodes cimport FUSED_ADD, FUSED_CLIP
from fastconv._kernels.runtime.boxes cimport BoundPostOp, Call, post_op
from fastconv._kernels.runtime.tensor cimport Box, Tensor, moved, viewed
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


cdef inline Epilogue epilogue_of(const Call* call, const Box* box, int add_axis) noexcept nogil:
    """A leading add, if its operand has lanes along `add_axis` (-1: the tile cannot add); then a clip."""
    cdef Epilogue epilogue
    cdef BoundPostOp op
    cdef Tensor operand
    epilogue.done, epilogue.addend.data, epilogue.clamp = 0, NULL, False
    epilogue.low = epilogue.high = 0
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
