"""A task function with its parameters, some of which may follow the shapes of a call."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.string cimport memcpy

from fastconv._core.sizes import term_of


cdef class Image:
    """Zeroed memory for structs. They are copied for each shape, so none may point into it."""

    def __cinit__(self, Py_ssize_t size):
        self.data, self.size, self.patches, self.keep = <char*>PyMem_Calloc(1, size + 1), size, [], []
        if self.data == NULL:
            raise MemoryError

    def __dealloc__(self):
        PyMem_Free(self.data)

    cdef int put(self, Py_ssize_t* field, object size) except -1:
        """Set a field to an int or a `Size`. Plain assignment would hold the program to the present value."""
        term = term_of(size)
        if term.register:
            self.patches.append((<char*>field - self.data, term))
        else:
            field[0] = term.offset
        return 0

    cdef int embed(self, Py_ssize_t offset, Image other) except -1:
        memcpy(self.data + offset, other.data, other.size)
        self.patches += [(offset + own, term) for own, term in other.patches]
        self.keep += other.keep
        return 0


cdef class Kernel(Image):
    """What a kernel module hands to `Builder.step`."""


cdef Kernel new_kernel(task_fn run, const void* params, Py_ssize_t size):
    cdef Kernel kernel = Kernel(size)
    kernel.run = run
    if params != NULL:
        memcpy(kernel.data, params, size)
    return kernel
