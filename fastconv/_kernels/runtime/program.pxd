# What a forward kernel is given: one call's arrays, and a box of outputs to compute.

from fastconv._kernels.runtime.team cimport Team
from fastconv._kernels.runtime.tensor cimport AXES, Box, Tensor, View
from fastconv._kernels.runtime.window cimport Window

cdef struct PostOp:
    int code
    bint gradient  # the value is an activation's output gradient, and the operand its input
    double alpha, beta
    Tensor operand  # no data: `beta` everywhere

cdef struct Post:
    Py_ssize_t count
    PostOp* ops
    bint reads_result  # an operand is the result's own memory, so sums may not be left there

cdef struct Call:
    Tensor x, y
    const void* weights
    const void* bias  # or NULL
    const void* job   # the kernel's own constants
    const Window* window
    const Post* post
    const View* view  # the one that `y` was seen through; operands need it too
    int direction     # a hint: the thread's next box lies after this one (1), before it (-1), or anywhere

# Compute a box of y. The box counts channels in the kernel's own units.
ctypedef void (*block_t)(const Call* call, const Box* box, char* scratch) noexcept nogil

cdef struct Step:
    block_t run
    const void* job
    Window window
    View y_view
    Py_ssize_t extent[AXES]
    Py_ssize_t unit[AXES]
    Py_ssize_t weights_offset, bias_offset


cdef class PostList:
    cdef Post post
    cdef object keep


cdef class Program:
    cdef Step* steps
    cdef Py_ssize_t count, tasks
    cdef Py_ssize_t parts[AXES]
    cdef bint channels_outer
    cdef Team team
    cdef object keep


cdef int read_window(object source, Window* window) except -1
cdef void run_step(const Step* step, const Call* arrays, const Box* box, char* scratch) noexcept nogil
