# What a weight-gradient kernel is given: a share of dw, and a band of pixels to add to that share's sums.

from fastconv._kernels.primitives.copy cimport constant
from fastconv._kernels.primitives.prefetch cimport Prefetch
from fastconv._kernels.runtime.linking cimport table_in
from fastconv._kernels.runtime.tensor cimport BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Tensor, list_pixels
from fastconv._kernels.runtime.window cimport Window, output_step
from fastconv._kernels.simd cimport LANES, REAL_BYTES, load, real, splat, store, vec

cdef struct Pass:
    Tensor x, dy
    Tensor dw     # its batch axis has the output channels
    Tensor dbias  # likewise
    Py_ssize_t in_channels, out_channels  # of one group
    const Py_ssize_t* pixels  # of dy along each axis, with 1 for its channels
    const Py_ssize_t* band    # likewise, of the largest band
    const void* job
    Window window

cdef struct Share:
    # The first and the count of its groups, and of the channels within each.
    Py_ssize_t group, groups, input, inputs, output, outputs

# Sums start as zeros, and are laid out as the kernel likes.
ctypedef void (*accumulate_t)(const Pass* p, const Share* share, const Box* band, real* sums, Prefetch* next_band,
                              char* scratch) noexcept nogil
# Write a share's finished sums to dw, and to dbias if it has the first input.
ctypedef void (*deliver_t)(const Pass* p, const Share* share, const real* sums, char* scratch) noexcept nogil

cdef struct ShareKernel:
    # A module's `fill` sets it.
    accumulate_t accumulate
    deliver_t deliver


cdef inline ShareKernel* share_kernel_in(object capsule) except NULL:
    return <ShareKernel*>table_in(capsule, "ShareKernel")


cdef inline Py_ssize_t list_lines(const Window* window, const Box* band, Py_ssize_t* offsets) noexcept nogil:
    """Where the staged input of each row of a band starts."""
    cdef Box lines = band[0]
    lines.count[WIDTH] = 1
    list_pixels(lines.count, window.batch_step, output_step(&window.axis[0]), output_step(&window.axis[1]), 0, offsets)
    return band.count[BATCH] * band.count[DEPTH] * band.count[HEIGHT]


cdef inline Box weights_of(const Window* window, Py_ssize_t output, Py_ssize_t outputs, Py_ssize_t input,
                           Py_ssize_t inputs) noexcept nogil:
    """A box of dw with whole kernels."""
    cdef Box box
    cdef int i
    box.start[BATCH], box.count[BATCH], box.start[CHANNEL], box.count[CHANNEL] = output, outputs, input, inputs
    for i in range(3):
        box.start[DEPTH + i], box.count[DEPTH + i] = 0, window.axis[i].kernel
    return box


cdef inline Box biases_of(Py_ssize_t output, Py_ssize_t outputs) noexcept nogil:
    cdef Box box
    cdef int axis
    box.start[BATCH], box.count[BATCH] = output, outputs
    for axis in range(CHANNEL, WIDTH + 1):
        box.start[axis], box.count[axis] = 0, 1
    return box


cdef inline Tensor sums_tensor(const real* sums, const Box* box, Py_ssize_t filter_step, Py_ssize_t input_step,
                               Py_ssize_t tap_step) noexcept nogil:
    """Sums as a box of dw. Steps are in elements."""
    cdef Tensor tensor = constant(sums)
    tensor.step[BATCH], tensor.step[CHANNEL] = filter_step * REAL_BYTES, input_step * REAL_BYTES
    tensor.step[WIDTH] = tap_step * REAL_BYTES
    tensor.step[HEIGHT] = tensor.step[WIDTH] * box.count[WIDTH]
    tensor.step[DEPTH] = tensor.step[HEIGHT] * box.count[HEIGHT]
    return tensor


cdef inline void add_columns(const real* rows, Py_ssize_t count, Py_ssize_t pitch, Py_ssize_t vectors,
                             real* sums) noexcept nogil:
    """Add `count` rows of whole vectors to `sums`, in four chains for each 1024 rows."""
    cdef vec chains[4]
    cdef Py_ssize_t vector, row, block
    cdef int i
    while count > 0:
        block = min(count, 1024)
        for vector in range(vectors):
            for i in range(4):
                chains[i] = splat(0)
            for row in range(block // 4):
                for i in range(4):
                    chains[i] += load(rows + (4 * row + i) * pitch + vector * LANES)
            for row in range(block - block % 4, block):
                chains[0] += load(rows + row * pitch + vector * LANES)
            store(sums + vector * LANES,
                  load(sums + vector * LANES) + ((chains[0] + chains[1]) + (chains[2] + chains[3])))
        rows, count = rows + block * pitch, count - block
