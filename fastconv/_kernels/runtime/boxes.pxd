# What a box kernel is given: one call's arrays, and a box of outputs to compute.

from fastconv._kernels.runtime.tensor cimport AXES, Box, Tensor, View, viewed
from fastconv._kernels.runtime.window cimport Window

cdef enum:
    # The args of a box kernel. Any that are its own follow, and then three for each post-op.
    X_ARG, Y_ARG, WEIGHTS_ARG, BIAS_ARG, OWN_ARGS

cdef struct Instruction:
    int code
    bint gradient  # the value is an activation's output gradient, and the operand its input

cdef struct Post:
    Py_ssize_t count
    const Instruction* instructions
    const Tensor* args  # alpha, beta and the operand of each
    bint reads_result   # an operand is the result's own memory, so sums may not be left there

cdef struct BoundPostOp:
    # An instruction with the values of its args.
    int code
    bint gradient
    double alpha, beta
    Tensor operand  # no data: `beta` everywhere

cdef struct Call:
    Tensor x, y
    const void* weights
    const void* bias   # or NULL
    const Tensor* own  # further args
    const void* job    # the kernel's own constants
    const Window* window
    const Post* post
    const View* view   # the one that `y` was seen through; operands need it too
    int direction      # a hint: the thread's next box lies after this one (1), before it (-1), or anywhere

# Compute a box of y, of any size up to the planned one. The box counts channels in the kernel's own units.
ctypedef void (*block_t)(const Call* call, const Box* box, char* scratch) noexcept nogil

cdef struct Section:
    # One kernel over one view of y.
    block_t run
    const void* job
    Window window
    View y_view
    Py_ssize_t extent[AXES]
    Py_ssize_t unit[AXES]
    Py_ssize_t weights_offset, bias_offset  # in bytes

cdef struct Operands:
    # Where one layer's args lie among a step's.
    Py_ssize_t first, first_post, post_count
    const Instruction* instructions


cdef inline BoundPostOp post_op(const Post* post, Py_ssize_t index) noexcept nogil:
    cdef const Tensor* args = post.args + 3 * index
    cdef BoundPostOp op
    op.code, op.gradient, op.operand = post.instructions[index].code, post.instructions[index].gradient, args[2]
    op.alpha, op.beta = (<const double*>args[0].data)[0], (<const double*>args[1].data)[0]
    return op


cdef inline void read_operands(const Operands* operands, const Tensor* args, Call* call, Post* post) noexcept nogil:
    """Fill all of `call` but what `run_section` does, and its direction."""
    cdef const Tensor* own = args + operands.first
    cdef Py_ssize_t i
    call.x, call.y, call.own, call.post = own[<int>X_ARG], own[<int>Y_ARG], own + <int>OWN_ARGS, post
    call.weights, call.bias = own[<int>WEIGHTS_ARG].data, own[<int>BIAS_ARG].data
    post.count, post.instructions, post.args = operands.post_count, operands.instructions, args + operands.first_post
    post.reads_result = False
    for i in range(post.count):
        post.reads_result |= call.y.data != NULL and post.args[3 * i + 2].data == call.y.data


cdef inline void run_section(const Section* section, const Call* whole, const Box* box, char* scratch) noexcept nogil:
    """Compute one box of one section."""
    cdef Call call = whole[0]
    call.y = viewed(&whole.y, &section.y_view)
    call.weights = <const char*>whole.weights + section.weights_offset
    call.bias = NULL if whole.bias == NULL else <char*>whole.bias + section.bias_offset
    call.job, call.window, call.view = section.job, &section.window, &section.y_view
    section.run(&call, box, scratch)
