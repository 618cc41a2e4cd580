"""Allocates aligned arrays, and reads arrays' descriptions at less cost than Python can."""

import numpy as np

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer

from fastconv._kernels.runtime cimport tensor as t
from fastconv._kernels.runtime.tensor cimport AXES, Tensor

cdef object ndarray = np.ndarray
cdef object np_empty = np.empty
cdef object byte = np.dtype(np.uint8)

cdef dict TYPES = {
    "float32": t.FLOAT32, "float64": t.FLOAT64, "float16": t.FLOAT16, "bfloat16": t.BFLOAT16,
    "int8": t.INT8, "uint8": t.UINT8, "int16": t.INT16, "uint16": t.UINT16,
    "int32": t.INT32, "uint32": t.UINT32, "int64": t.INT64, "uint64": t.UINT64, "bool": t.BOOL,
}

#: The types that kernels read and write.
TYPE_NAMES = frozenset(TYPES)

cdef dict kinds = {np.dtype(name): kind for name, kind in TYPES.items() if name != "bfloat16"}


def replace_allocator(empty):
    """For tests: take all results, packs and scratch from `empty`, which is called as `np.empty` is."""
    global np_empty
    np_empty = empty


cdef char* address_of(object array) except? NULL:
    """The first element of an array, valid while the array lives."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef char* data = <char*>view.buf
    PyBuffer_Release(&view)
    return data


cdef bint is_aligned(const Py_buffer* view) noexcept:
    cdef size_t bits = <size_t>view.buf
    cdef int i
    for i in range(view.ndim):
        if view.shape[i] > 1:
            bits |= <size_t>view.strides[i]
    return bits & (view.itemsize - 1) == 0


cdef int read_tensor(object array, bytes axes, Tensor* tensor) except -1:
    """Describe `array`, whose dimensions are the last of `axes`. Axes of size 1 broadcast."""
    cdef Py_buffer view
    cdef const char* axis = axes
    cdef int i
    dtype = array.dtype
    kind = kinds.get(dtype)
    if kind is None:
        kind = kinds[dtype] = TYPES[dtype.name] | (0 if dtype.isnative else t.SWAPPED)
    tensor.kind = kind
    for i in range(AXES):
        tensor.step[i] = 0
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    tensor.data = <char*>view.buf
    axis += len(axes) - view.ndim
    for i in range(view.ndim):
        if view.shape[i] > 1:
            tensor.step[<int>axis[i]] = view.strides[i]
    if not is_aligned(&view):
        tensor.kind |= t.UNALIGNED
    PyBuffer_Release(&view)
    return 0


cpdef object aligned_bytes(Py_ssize_t size):
    """Uninitialised bytes that start on a 64-byte boundary."""
    memory = np_empty(size + 64, byte)
    cdef Py_ssize_t skip = -<size_t>address_of(memory) & 63
    return memory[skip:skip + size]


cdef class Allocator:
    """Makes uninitialised, 64-byte aligned arrays of one shape and type.

    `order` lists the dimensions from the slowest in memory to the fastest; the default is C order.
    """

    cdef readonly tuple shape, strides
    cdef readonly object dtype
    cdef object padded_bytes

    def __init__(self, tuple shape, dtype, order=None):
        self.shape = shape
        self.dtype = np.dtype(dtype)
        size = span = self.dtype.itemsize
        strides = [0] * len(shape)
        for dimension in reversed(range(len(shape)) if order is None else order):
            strides[dimension] = span
            size *= shape[dimension]
            span *= max(shape[dimension], 1)
        if span >= 2 ** 62:
            raise MemoryError(f"cannot allocate an array of shape {shape} and type {self.dtype}")
        self.strides = tuple(strides)
        self.padded_bytes = size + 64

    def __call__(self):
        memory = np_empty(self.padded_bytes, byte)
        return ndarray(self.shape, self.dtype, memory, -<size_t>address_of(memory) & 63, self.strides)


cdef enum:
    MOST_OPTION_VALUES = 6  # a pair of pads for each of three axes


cdef object mark(object value):
    """A hashable stand-in for an argument, or NotImplemented if it has none."""
    cdef Py_buffer view
    cdef bint may_be_option
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is ndarray:
        dtype = value.dtype
        if dtype not in kinds:
            return NotImplemented
        PyObject_GetBuffer(value, &view, PyBUF_STRIDES)
        aligned = is_aligned(&view)
        may_be_option = view.ndim <= 2 and view.len <= MOST_OPTION_VALUES * view.itemsize
        PyBuffer_Release(&view)
        if may_be_option and dtype.kind in "iu":
            return (dtype, value.shape, value.strides, aligned, value.tobytes())
        return (dtype, value.shape, value.strides, aligned)
    if kind is tuple or kind is list:
        return mark_all(value)
    if kind is bool or kind is float or kind is type or isinstance(value, (np.dtype, np.integer)):
        return (kind, value)
    return NotImplemented


cdef object mark_all(object values):
    cdef list marks = []
    for value in values:
        value = mark(value)
        if value is NotImplemented:
            return value
        marks.append(value)
    return tuple(marks)


def fingerprint(*arguments):
    """A key that is equal for two calls only if checking and planning them gives the same.

    Arrays count by shape, strides, type and alignment, and also by value if they could be an option,
    such as a stride or a shape; 1, 1.0 and True all differ. The result is None if an argument is of
    a kind that has to be converted, so that the call is not cached.
    """
    key = mark_all(arguments)
    return None if key is NotImplemented else key
