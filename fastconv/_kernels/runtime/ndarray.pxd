# The leading fields of a NumPy array. They are part of NumPy's ABI, and quicker to read than a buffer is to get.

from cpython.object cimport PyObject

cdef extern from *:
    """
    typedef struct {
        PyObject_HEAD
        char* data;
        int ndim;
        Py_ssize_t *shape, *strides;
        PyObject *base, *dtype;
        unsigned flags;
    } fc_array;
    #define fc_is_writeable(array) (((array)->flags & 0x80000400u) == 0x400u)
    """
    ctypedef struct ArrayFields "fc_array":
        char* data
        int ndim
        Py_ssize_t* shape
        Py_ssize_t* strides
        PyObject* dtype
    # Not so if NumPy would warn of a write, as for the result of `broadcast_arrays`.
    bint is_writeable "fc_is_writeable"(const ArrayFields* array)


cdef inline const ArrayFields* fields_of(object array) noexcept:
    """The caller knows that it is an ndarray."""
    return <const ArrayFields*><PyObject*>array
