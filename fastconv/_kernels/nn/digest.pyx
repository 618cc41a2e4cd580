# variants: float32
"""Digests blocks of memory with NH, the universal hash of UMAC. The variant's type plays no part."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset

from fastconv._kernels.runtime.kernel cimport new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor
from fastconv._kernels.simd cimport prefetch, unknown

cdef enum:
    WORDS = 256  # of a chunk, each of whose first half is paired with one of the second
    CHUNK = 4 * WORDS
    CHUNKS = 16
    AHEAD = 2048

cdef struct Block:
    const char* start
    Py_ssize_t size

#: The most that a block may have.
BLOCK_BYTES = CHUNKS * CHUNK
#: The second sum takes the key from one chunk further on.
KEY_BYTES = BLOCK_BYTES + CHUNK


cdef inline void add_chunk(const char* data, const uint32_t* key, uint64_t* sums) noexcept nogil:
    cdef uint32_t a, b
    cdef uint64_t first = 0, second = 0
    cdef Py_ssize_t i, j
    for i in range(unknown(WORDS // 2)):  # unrolled, it would not be vectorized
        j = i + WORDS // 2
        memcpy(&a, data + 4 * i, 4)
        memcpy(&b, data + 4 * j, 4)
        first += <uint64_t><uint32_t>(a + key[i]) * <uint32_t>(b + key[j])
        second += <uint64_t><uint32_t>(a + key[WORDS + i]) * <uint32_t>(b + key[WORDS + j])
    sums[0] += first
    sums[1] += second


cdef void digest_block(Block block, const uint32_t* key, uint64_t* digest) noexcept nogil:
    cdef uint64_t sums[2]
    cdef char tail[CHUNK]
    cdef Py_ssize_t i, line, whole = block.size // CHUNK
    sums[0] = sums[1] = 0
    for i in range(whole):
        for line in range(CHUNK // 64):
            prefetch(block.start + i * CHUNK + AHEAD + line * 64)
        add_chunk(block.start + i * CHUNK, key + i * WORDS, sums)
    if block.size % CHUNK:
        memset(tail, 0, CHUNK)
        memcpy(tail, block.start + whole * CHUNK, block.size % CHUNK)
        add_chunk(tail, key + whole * WORDS, sums)
    digest[0], digest[1] = sums[0], sums[1]


cdef void digest_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const Py_ssize_t* firsts = <const Py_ssize_t*>args[1].data
    cdef Py_ssize_t i
    for i in range(firsts[task], firsts[task + 1]):
        digest_block((<const Block*>args[0].data)[i], <const uint32_t*>args[2].data, <uint64_t*>args[3].data + 2 * i)


def kernel():
    """Its args are each block's address and size, each task's first block, the key, and two uint64 for each block."""
    return new_kernel(digest_task, NULL, 0)
