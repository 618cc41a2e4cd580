from fastconv._kernels.runtime.step cimport task_fn


cdef class Image:
    cdef char* data
    cdef Py_ssize_t size
    cdef list patches  # (offset, term): the fields that each new shape sets
    cdef list keep     # whatever its pointers point into

    cdef int put(self, Py_ssize_t* field, object size) except -1
    cdef int embed(self, Py_ssize_t offset, Image other) except -1


cdef class Kernel(Image):
    cdef task_fn run


# A kernel with `size` bytes of parameters: a copy of `params`, or zeros if that is NULL.
cdef Kernel new_kernel(task_fn run, const void* params, Py_ssize_t size)
