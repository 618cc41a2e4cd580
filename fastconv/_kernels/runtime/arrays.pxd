cdef char* address_of(object array) except? NULL
# The `kind` of a `Tensor` with aligned elements of this type.
cdef int kind_of(object dtype) except -1
cpdef object aligned_bytes(Py_ssize_t size)
# An uninitialised array that starts on a cache line. Its strides are positive, and it takes `size` bytes.
cdef object aligned_array(tuple shape, tuple strides, object dtype, object size)
