from fastconv._kernels.runtime.boxes cimport Operands, Section, block_t
from fastconv._kernels.runtime.kernel cimport Image
from fastconv._kernels.runtime.window cimport Window

cpdef enum:
    STACK_BOX = 64  # elements that the elementwise kernel keeps on its stack, so that it can do without scratch


cdef class BoxKernel:
    cdef block_t run
    cdef bytes job


# `run` with a copy of its constants.
cdef BoxKernel box_kernel(block_t run, const void* job, Py_ssize_t size)
# Each of these fills a struct within `image` from the Python record of the same name.
cdef int read_window(Image image, Window* window, object source) except -1
cdef int read_section(Image image, Section* section, object source) except -1
# Its args start at `first`. Returns where the next layer's would.
cdef Py_ssize_t read_layer(Image image, Operands* operands, object source, Py_ssize_t first) except -1
