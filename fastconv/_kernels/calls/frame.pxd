cdef struct Slot:
    # One input of a call: an array, or a number.
    char* data
    char* low    # the bounds of its memory
    char* high
    Py_ssize_t first_register, ndim, kind  # its sizes, and then its strides, are in consecutive registers
    double number
    bint writeable

cdef struct Buffer:
    char* data
    Py_ssize_t used, capacity


cdef class Frame:
    cdef Buffer registers  # of Py_ssize_t
    cdef Buffer slots      # of Slot
    cdef Buffer signature  # the bytes of the key
    cdef Buffer args       # of Tensor
    cdef list leaves       # the object in each slot
    cdef list marks        # the rest of the key
    cdef object program    # the one that fits
    cdef object memory
    cdef char* memory_data
    cdef Py_ssize_t memory_size
    cdef bint in_use
    cdef Frame inner       # for a call that is made during this one

    cdef int read(self, object item) except -1
    cdef int read_array(self, object array) except -1
    cdef int sign(self, Py_ssize_t code) except -1
    cdef list describe(self)
    cdef char* reserve(self, Py_ssize_t size) except NULL
    cdef void release(self) noexcept


# The calling thread's frame, emptied. The caller must release it.
cdef Frame take_frame()
# Room for `size` more bytes at the end of a buffer, which may move.
cdef char* extend(Buffer* buffer, Py_ssize_t size) except NULL
