"""Allocates aligned arrays, and finds their addresses and element types."""

import numpy as np

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer

from fastconv._kernels.runtime cimport tensor as t

cdef object ndarray = np.ndarray
cdef object np_empty = np.empty
cdef object byte = np.dtype(np.uint8)

cdef dict TYPES = {
    "float32": t.FLOAT32, "float64": t.FLOAT64, "float16": t.FLOAT16, "bfloat16": t.BFLOAT16,
    "int8": t.INT8, "uint8": t.UINT8, "int16": t.INT16, "uint16": t.UINT16,
    "int32": t.INT32, "uint32": t.UINT32, "int64": t.INT64, "uint64": t.UINT64, "bool": t.BOOL,
}
cdef dict kinds = {}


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


cdef int kind_of(object dtype) except -1:
    kind = kinds.get(dtype)
    if kind is None:
        kind = kinds[dtype] = TYPES[dtype.name] | (0 if dtype.isnative else t.SWAPPED)
    return kind


cpdef object aligned_bytes(Py_ssize_t size):
    """Uninitialised bytes that start on a cache line."""
    memory = np_empty(size + 64, byte)
    cdef Py_ssize_t skip = -<size_t>address_of(memory) & 63
    return memory[skip:skip + size]


cdef object aligned_array(tuple shape, tuple strides, object dtype, object size):
    memory = np_empty(size + 64, byte)
    return ndarray(shape, dtype, memory, -<size_t>address_of(memory) & 63, strides)
