"""Allocates aligned arrays, and finds their addresses and element types."""

import numpy as np

from fastconv._kernels.runtime cimport tensor as t
from fastconv._kernels.runtime.ndarray cimport fields_of

cdef enum:
    SMALL_BYTES = 4096  # to align so small a result would take longer than it saves

cdef object ndarray = np.ndarray
cdef object np_empty = np.empty
cdef bint is_replaced = False
cdef object byte = np.dtype(np.uint8)

cdef dict TYPES = {
    "float32": t.FLOAT32, "float64": t.FLOAT64, "float16": t.FLOAT16, "bfloat16": t.BFLOAT16,
    "int8": t.INT8, "uint8": t.UINT8, "int16": t.INT16, "uint16": t.UINT16,
    "int32": t.INT32, "uint32": t.UINT32, "int64": t.INT64, "uint64": t.UINT64, "bool": t.BOOL,
}
cdef dict kinds = {}
cdef object last_dtype = None
cdef int last_kind = 0


def replace_allocator(empty):
    """For tests: take all results, packs and scratch from `empty`, which is called as `np.empty` is."""
    global np_empty, is_replaced
    np_empty, is_replaced = empty, empty is not np.empty


def is_allocator_replaced():
    return is_replaced


cdef char* address_of(object array) except? NULL:
    """The first element of an array, valid while the array lives."""
    if type(array) is not ndarray and not isinstance(array, ndarray):
        raise TypeError(f"expected a NumPy array, got {type(array).__name__}")
    return fields_of(array).data


cdef int kind_of(object dtype) except -1:
    global last_dtype, last_kind
    if dtype is not last_dtype:
        kind = kinds.get(dtype)
        if kind is None:
            kind = kinds[dtype] = TYPES[dtype.name] | (0 if dtype.isnative else t.SWAPPED)
        last_kind, last_dtype = kind, dtype
    return last_kind


cpdef object aligned_bytes(Py_ssize_t size):
    """Uninitialised bytes that start on a cache line."""
    memory = np_empty(size + 64, byte)
    cdef Py_ssize_t skip = -<size_t>address_of(memory) & 63
    return memory[skip:skip + size]


cdef object aligned_array(tuple shape, tuple strides, object dtype, object size):
    if not is_replaced and 0 < <Py_ssize_t>size <= SMALL_BYTES:
        return ndarray(shape, dtype, None, 0, strides)
    memory = np_empty(size + 64, byte)
    return ndarray(shape, dtype, memory, -<size_t>address_of(memory) & 63, strides)
