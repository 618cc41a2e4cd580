"""Memory that lies flush against inaccessible pages, so that one byte too far ends the process."""

import ctypes
import mmap
import os
from contextlib import contextmanager

import numpy as np

import fastconv as fc
from fastconv._kernels.calls import frame
from fastconv._kernels.runtime import arrays, team

PAGE = mmap.PAGESIZE
LINE = 64
SIDES = ("start", "end")
#: QEMU 7.2 reads the lanes that an AVX2 load masks out, which no real CPU does.
_CAN_GUARD = not (os.environ.get("FASTCONV_TEST_EMULATED") == "qemu" and "avx2" in fc.available_isas())

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _bytes_from(size, side):
    """`size` bytes of NaN with an inaccessible page at one side, and all that is mapped after them."""
    room = -(-size // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE, mmap.MAP_PRIVATE), np.uint8)
    memory[PAGE : PAGE + room] = 0xFF
    for offset in (0, PAGE + room) if _CAN_GUARD else ():
        if _mprotect(memory.ctypes.data + offset, PAGE, 0):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    return memory[PAGE + (room - size if side == "end" else 0) :]


def guarded(value, side):
    """A copy, with the same strides, of an array or of each array in nested tuples and dicts."""
    if isinstance(value, tuple):
        return tuple(guarded(item, side) for item in value)
    if isinstance(value, dict):
        return {key: guarded(item, side) for key, item in value.items()}
    if not isinstance(value, np.ndarray) or value.size == 0:
        return value
    reaches = [stride * (size - 1) for stride, size in zip(value.strides, value.shape, strict=True)]
    memory = _bytes_from(sum(map(abs, reaches)) + value.itemsize, side)
    copy = np.ndarray(
        value.shape, value.dtype, memory, -sum(min(0, reach) for reach in reaches), value.strides
    )
    copy[...] = value
    return copy


@contextmanager
def guarded_allocations(side):
    """The same for the results, packs and scratch of calls, to within a cache line."""

    def empty(size, dtype):
        # Callers ask for one more line than they use, to align with. That one is inaccessible.
        return _bytes_from(-(-size // LINE) * LINE - LINE, side)[:size]

    frame.release_scratch()
    team.check_scratch(False)  # its fence would hide a read past the end
    arrays.replace_allocator(empty)
    try:
        yield
    finally:
        arrays.replace_allocator(np.empty)
        team.check_scratch(True)
        frame.release_scratch()
