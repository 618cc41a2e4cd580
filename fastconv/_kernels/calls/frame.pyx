"""What belongs to one call in one thread: the description of its arguments, and its working memory.

Arguments are a tree of tuples and lists. Its *leaves* are arrays and floats, which may change from call to call,
as may the ints of a `Shape`. All else, and the form of the tree, is part of the key under which programs are kept.
"""

import threading
from collections import namedtuple

import numpy as np

from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.tuple cimport PyTuple_GetItem, PyTuple_Size

from fastconv._core.traced import Traced, TracedCall
from fastconv._kernels.runtime.arrays cimport address_of, aligned_bytes, kind_of
from fastconv._kernels.runtime.ndarray cimport ArrayFields, fields_of, is_writeable
from fastconv._kernels.runtime.tensor cimport FLOAT32, FLOAT64, UNALIGNED

cdef extern from "Python.h":
    const Py_ssize_t PY_SSIZE_T_MAX
    int PyList_SetSlice(list items, Py_ssize_t low, Py_ssize_t high, void* others)

cdef enum:
    KEPT_BYTES = 64 << 20  # more memory is freed after its call
    DEVICE_ALIGNMENT = 16  # CUDA kernels load whole words from arrays that start on a multiple of this
    # Bytes of the signature. Those of an array's kind are less.
    NOTHING = 64
    NUMBER = 65
    MARK = 66
    OPEN = 67
    CLOSE = 68
    SHAPE = 69
    NO = 70
    YES = 71
    DEVICE = 72  # and an array's distance from `DEVICE_ALIGNMENT`

cdef object ndarray = np.ndarray
cdef object local = threading.local()

#: An input as the tracer is told of it. `shape` and `strides` are ranges of registers.
Leaf = namedtuple("Leaf", ["given", "shape", "strides", "aligned", "writeable"])


class Shape(tuple):
    """An argument that is a shape, and so may vary as that of an array does."""


cdef object shape_type = Shape


def map_leaves(function, tree):
    """The tree with each leaf replaced by its result. Leaves are visited in the order of the slots."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, item) for item in tree])
    if kind is not Shape and isinstance(tree, tuple):
        return kind(*[map_leaves(function, item) for item in tree])
    return tree if is_constant(tree) else function(tree)


def release_scratch():
    """Free what the calling thread has kept."""
    local.__dict__.clear()


cdef inline bint is_constant(object item):
    return item is None or type(item) is str or type(item) is int or type(item) is bool


cdef char* extend(Buffer* buffer, Py_ssize_t size) except NULL:
    cdef char* data
    if buffer.used + size >= buffer.capacity:
        data = <char*>PyMem_Realloc(buffer.data, 2 * (buffer.used + size) + 256)
        if data == NULL:
            raise MemoryError
        buffer.data, buffer.capacity = data, 2 * (buffer.used + size) + 256
    buffer.used += size
    return buffer.data + buffer.used - size


cdef inline Py_ssize_t* add_registers(Frame frame, Py_ssize_t count) except NULL:
    return <Py_ssize_t*>extend(&frame.registers, count * sizeof(Py_ssize_t))


cdef inline Slot* add_slot(Frame frame, object leaf, Py_ssize_t ndim) except NULL:
    cdef Slot* slot = <Slot*>extend(&frame.slots, sizeof(Slot))
    frame.leaves.append(leaf)
    slot.first_register, slot.ndim = frame.registers.used // sizeof(Py_ssize_t), ndim
    slot.data = slot.low = slot.high = NULL
    slot.kind, slot.writeable = FLOAT64, False
    return slot


cdef void measure(Slot* slot, Py_ssize_t* shape, Py_ssize_t itemsize) noexcept:
    """Find an array's bounds and alignment. A stride that is never taken becomes 0, so that it is alike for all."""
    cdef Py_ssize_t* strides = shape + slot.ndim
    cdef size_t bits = <size_t>slot.data
    cdef bint is_empty = False
    cdef Py_ssize_t i
    for i in range(slot.ndim):
        is_empty |= shape[i] == 0
    slot.low, slot.high = slot.data, slot.data + (0 if is_empty else itemsize)
    for i in range(slot.ndim):
        if is_empty or shape[i] == 1:
            strides[i] = 0
        bits |= <size_t>strides[i]
        if strides[i] < 0:
            slot.low += (shape[i] - 1) * strides[i]
        else:
            slot.high += (shape[i] - 1) * strides[i]
    if bits & (itemsize - 1):
        slot.kind |= UNALIGNED


cdef class Frame:
    def __cinit__(self):
        self.leaves, self.marks = [], []

    def __dealloc__(self):
        PyMem_Free(self.registers.data)
        PyMem_Free(self.slots.data)
        PyMem_Free(self.signature.data)
        PyMem_Free(self.args.data)

    cdef int sign(self, Py_ssize_t code) except -1:
        extend(&self.signature, 1)[0] = <char>code
        return 0

    cdef int read(self, object item) except -1:
        cdef Py_ssize_t i
        kind = type(item)
        if kind is ndarray:
            return self.read_array(item)
        if item is None:
            return self.sign(NOTHING)
        if kind is float:
            add_slot(self, item, 0).number = item
            return self.sign(NUMBER)
        if kind is bool:
            return self.sign(YES if item is True else NO)
        if kind is int or kind is str:
            self.marks.append(item)
            return self.sign(MARK)
        if kind is not tuple and kind is not list and not isinstance(item, tuple):
            return self.read_array(item)
        if kind is shape_type:
            add_slot(self, item, len(item))
            for size in item:
                add_registers(self, 1)[0] = size
                self.sign(SHAPE)
        else:
            self.sign(OPEN)
            if kind is list:
                item = tuple(item)
            for i in range(PyTuple_Size(item)):
                self.read(<object>PyTuple_GetItem(item, i))
        return self.sign(CLOSE)

    cdef int read_array(self, object array) except -1:
        """NumPy's, or else CuPy's."""
        cdef const ArrayFields* fields
        cdef Py_ssize_t* sizes
        cdef Py_ssize_t i
        cdef Slot* slot
        if type(array) is ndarray or isinstance(array, ndarray):
            fields = fields_of(array)
            slot, sizes = add_slot(self, array, fields.ndim), add_registers(self, 2 * fields.ndim)
            for i in range(fields.ndim):
                sizes[i], sizes[fields.ndim + i] = fields.shape[i], fields.strides[i]
            slot.data, slot.writeable, dtype = fields.data, is_writeable(fields), <object>fields.dtype
        elif isinstance(array, Traced):
            raise TracedCall(array)
        else:
            shape, strides, start = <tuple?>array.shape, <tuple?>array.strides, array.data
            slot, sizes = add_slot(self, array, len(shape)), add_registers(self, 2 * len(shape))
            for i in range(slot.ndim):
                sizes[i], sizes[slot.ndim + i] = shape[i], strides[i]
            slot.data, slot.writeable, dtype = <char*><size_t>start.ptr, True, array.dtype
            self.marks.append(start.device_id)
            self.sign(DEVICE + <size_t>slot.data % DEVICE_ALIGNMENT)
        slot.kind = kind_of(dtype)
        measure(slot, sizes, 4 if slot.kind == FLOAT32 else dtype.itemsize)
        self.sign(slot.kind)
        return self.sign(slot.ndim)

    cdef list describe(self):
        cdef const Slot* slot = <const Slot*>self.slots.data
        cdef list leaves = []
        for given in self.leaves:
            shape = range(slot.first_register, slot.first_register + slot.ndim)
            strides = range(shape.stop, shape.stop + (0 if type(given) is Shape else slot.ndim))
            leaves.append(Leaf(given, shape, strides, not slot.kind & UNALIGNED, slot.writeable))
            slot += 1
        return leaves

    cdef char* reserve(self, Py_ssize_t size) except NULL:
        """Uninitialised bytes that start on a cache line."""
        if size > self.memory_size:
            # It grows in strides, since ever larger inputs would else pay for fresh pages at each call.
            size += min(self.memory_size // 4, max(0, KEPT_BYTES - size))
            self.memory, self.memory_size = None, 0
            self.memory = aligned_bytes(size)
            self.memory_data, self.memory_size = address_of(self.memory), size
        return self.memory_data

    cdef void release(self) noexcept:
        PyList_SetSlice(self.leaves, 0, PY_SSIZE_T_MAX, NULL)
        PyList_SetSlice(self.marks, 0, PY_SSIZE_T_MAX, NULL)
        if self.memory_size > KEPT_BYTES:
            self.memory, self.memory_size = None, 0
        self.program, self.in_use = None, False


cdef Frame take_frame():
    cdef Frame frame = getattr(local, "frame", None)
    if frame is None:
        frame = local.frame = Frame()
    while frame.in_use:
        if frame.inner is None:
            frame.inner = Frame()
        frame = frame.inner
    frame.registers.used = frame.slots.used = frame.signature.used = frame.args.used = 0
    add_registers(frame, 1)[0] = 0
    frame.in_use = True
    return frame
