# variants: float32
"""Max pooling of bytes as bytes. x and y have one type, and at least a vector of adjacent channels."""

from fastconv._kernels.nn.pooling cimport clipped
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport BATCH, CHANNEL, DEPTH, HEIGHT, INT8, WIDTH, Box, Tensor
from fastconv._kernels.simd.dots cimport VECTOR_BYTES, byte_vec, clamp_bytes, load_bytes, splat_byte, store_bytes

cdef struct Cells:
    # Those of one window that are not padding. Steps are in bytes.
    Py_ssize_t count[3]
    Py_ssize_t step[3]


cdef inline byte_vec largest(const char* x, const Cells* cells, byte_vec flip) noexcept nogil:
    cdef byte_vec found = splat_byte(0)
    cdef Py_ssize_t d, h, w
    for d in range(cells.count[0]):
        for h in range(cells.count[1]):
            for w in range(cells.count[2]):
                found = clamp_bytes(load_bytes(x + d * cells.step[0] + h * cells.step[1] + w * cells.step[2]) ^ flip,
                                    found, splat_byte(255))
    return found ^ flip


cdef void block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    """A box has all channels, whose last vector overlaps its neighbour."""
    cdef Tensor x = call.x, y = call.y
    cdef byte_vec flip = splat_byte(128 * (x.kind == INT8))
    cdef Py_ssize_t n, d, h, w, channel, last = box.count[CHANNEL] - VECTOR_BYTES
    cdef const char* plane
    cdef const char* row
    cdef const char* corner
    cdef char* target
    cdef Cells cells
    cdef int i
    for i in range(3):
        cells.step[i] = call.window.axis[i].dilation * x.step[DEPTH + i]
    for n in range(box.start[BATCH], box.start[BATCH] + box.count[BATCH]):
        for d in range(box.start[DEPTH], box.start[DEPTH] + box.count[DEPTH]):
            plane = x.data + n * x.step[BATCH] + clipped(&call.window.axis[0], d, &cells.count[0]) * x.step[DEPTH]
            for h in range(box.start[HEIGHT], box.start[HEIGHT] + box.count[HEIGHT]):
                row = plane + clipped(&call.window.axis[1], h, &cells.count[1]) * x.step[HEIGHT]
                for w in range(box.start[WIDTH], box.start[WIDTH] + box.count[WIDTH]):
                    corner = row + clipped(&call.window.axis[2], w, &cells.count[2]) * x.step[WIDTH]
                    target = y.data + n * y.step[BATCH] + d * y.step[DEPTH] + h * y.step[HEIGHT] + w * y.step[WIDTH]
                    channel = 0
                    while channel < last:
                        store_bytes(target + channel, largest(corner + channel, &cells, flip))
                        channel += VECTOR_BYTES
                    store_bytes(target + last, largest(corner + last, &cells, flip))


def kernel():
    return box_kernel(block, NULL, 0)
