from fastconv._kernels.calls.frame cimport Frame
from fastconv._kernels.runtime.kernel cimport Image
from fastconv._kernels.runtime.team cimport Execution

cdef struct Formula:
    # What one register holds, and the range within which the program fits.
    int operation
    Py_ssize_t left, left_offset, right, right_offset
    Py_ssize_t low, high

cdef struct Patch:
    Py_ssize_t field, register, offset


cdef class Sized:
    cdef bytes registers  # of the inputs
    cdef Image image
    cdef list layouts     # of the results, and then of the host steps' arrays
    cdef Py_ssize_t team_bytes
    cdef bint is_checked  # whether that has room for fences


cdef class Program:
    cdef Image image, formulas, patches
    cdef Py_ssize_t step_count, arg_count, temporary_count, result_count, register_count, patch_count
    cdef Py_ssize_t steps_at, args_at, temporaries_at  # offsets in the image
    cdef int threads
    cdef list arrays, hosts
    cdef bytes overlaps
    cdef object launch
    # Unless None: makes what a call returns of the list of results.
    cdef public object assemble
    # Unless None: the steps run one by one, and it is given their seconds and the bytes of working memory.
    cdef public object observer
    cdef Sized last
    cdef Py_ssize_t last_used

    cdef Sized fit(self, Frame frame)
    cdef Sized resized(self, Frame frame)
    cdef bint may_overlap(self, Frame frame) noexcept
    cdef int run_observed(self, const Execution* execution, Sized sized, Frame frame) except -1
    cdef object run(self, Sized sized, Frame frame)
