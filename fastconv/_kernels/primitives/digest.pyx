# variants: float32
"""Digests blocks of memory with NH, the universal hash of UMAC. The variant's type only sets the lanes."""

from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from fastconv._kernels.runtime.kernel cimport new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor
from fastconv._kernels.simd cimport LANES, prefetch

cdef extern from "primitives/digest.h" nogil:
    ctypedef uint64_t pairs "fc_pairs"  # a vector of them
    pairs no_pairs "fc_no_pairs"()
    uint64_t pair "fc_pair"(pairs vector, int i)
    pairs keyed_products "fc_keyed_products"(const char* data, const char* key)

cdef enum:
    LINE = 64
    LINES = 256  # of a block
    AHEAD = 2048

cdef struct Block:
    const char* start
    Py_ssize_t size

#: The most that a block may have.
BLOCK_BYTES = LINES * LINE
#: The second sum takes the key from one line further on.
KEY_BYTES = BLOCK_BYTES + LINE


cdef inline void add_line(const char* data, const char* key, pairs* sums) noexcept nogil:
    cdef int i, width = 4 * LANES
    for i in range(LINE // width):
        sums[0] += keyed_products(data + i * width, key + i * width)
        sums[1] += keyed_products(data + i * width, key + i * width + LINE)


cdef void digest_block(Block block, const char* key, uint64_t* digest) noexcept nogil:
    cdef pairs sums[2]
    cdef char tail[LINE]
    cdef Py_ssize_t i, whole = block.size // LINE
    sums[0] = sums[1] = no_pairs()
    for i in range(whole):
        prefetch(block.start + i * LINE + AHEAD)
        add_line(block.start + i * LINE, key + i * LINE, sums)
    if block.size % LINE:
        memset(tail, 0, LINE)
        memcpy(tail, block.start + whole * LINE, block.size % LINE)
        add_line(tail, key + whole * LINE, sums)
    digest[0] = digest[1] = 0
    for i in range(LANES // 2):
        digest[0] += pair(sums[0], i)
        digest[1] += pair(sums[1], i)


cdef void digest_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const Py_ssize_t* firsts = <const Py_ssize_t*>args[1].data
    cdef Py_ssize_t i
    for i in range(firsts[task], firsts[task + 1]):
        digest_block((<const Block*>args[0].data)[i], args[2].data, <uint64_t*>args[3].data + 2 * i)


def kernel():
    """Its args are each block's address and size, each task's first block, the key, and two uint64 for each block."""
    return new_kernel(digest_task, NULL, 0)
