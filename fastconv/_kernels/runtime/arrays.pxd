from fastconv._kernels.runtime.tensor cimport Tensor

cdef char* address_of(object array) except? NULL
cdef int read_tensor(object array, bytes axes, Tensor* tensor) except -1
cpdef object aligned_bytes(Py_ssize_t size)
