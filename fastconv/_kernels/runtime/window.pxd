# A convolution's geometry, and where its input lies once staged in scratch.

from fastconv._kernels.runtime.tensor cimport DEPTH, Box

cdef enum:
    # In the order of `PADDING_MODES`.
    ZEROS = 0
    REFLECT = 1
    REPLICATE = 2
    CIRCULAR = 3
    SYMMETRIC = 4

cdef struct Axis:
    Py_ssize_t size, kernel, stride, dilation, pad  # `pad` is before; it may be negative
    # Staged, the axis is `segments` runs of cells. Run i starts `i * dilation` into the input, and takes
    # every `spacing`th cell: either 1 (with one segment), or the stride, which makes outputs neighbours.
    Py_ssize_t segments, spacing
    Py_ssize_t step, segment_step  # in elements of scratch

cdef struct Window:
    Axis axis[3]
    int mode
    Py_ssize_t batch_step, channel_step  # in elements of scratch


cdef inline Py_ssize_t output_step(const Axis* axis) noexcept nogil:
    """Staged elements between the windows of neighbouring outputs."""
    return axis.step * axis.stride if axis.spacing == 1 else axis.step


cdef inline Py_ssize_t tap_cell(const Axis* axis, Py_ssize_t tap) noexcept nogil:
    """How far into its segment a tap reads."""
    if axis.spacing == 1 and axis.segments == 1:
        return tap * axis.dilation
    return (tap - tap % axis.segments) * axis.dilation // axis.spacing


cdef inline Py_ssize_t tap_offset(const Axis* axis, Py_ssize_t tap) noexcept nogil:
    if axis.segments == 1:
        return tap_cell(axis, tap) * axis.step
    return tap % axis.segments * axis.segment_step + tap_cell(axis, tap) * axis.step


cdef inline Py_ssize_t count_taps(const Window* window) noexcept nogil:
    return window.axis[0].kernel * window.axis[1].kernel * window.axis[2].kernel


cdef inline Py_ssize_t list_taps(const Window* window, Py_ssize_t width_taps, Py_ssize_t* taps) noexcept nogil:
    """List the offset of each tap, with only the first `width_taps` of each kernel row."""
    cdef Py_ssize_t d, h, w, base, count = 0
    for w in range(width_taps):
        taps[w] = tap_offset(&window.axis[2], w)
    for d in range(window.axis[0].kernel):
        for h in range(window.axis[1].kernel):
            base = tap_offset(&window.axis[0], d) + tap_offset(&window.axis[1], h)
            for w in range(width_taps):
                taps[count] = base + taps[w]
                count += 1
    return count


cdef inline Box region_of(const Window* window, const Box* outputs) noexcept nogil:
    """The input that a box of outputs reads: where it starts, and the cells in each segment."""
    cdef Box region = outputs[0]
    cdef const Axis* axis
    cdef int i
    for i in range(3):
        axis = &window.axis[i]
        region.start[DEPTH + i] = outputs.start[DEPTH + i] * axis.stride - axis.pad
        region.count[DEPTH + i] = ((outputs.count[DEPTH + i] - 1) * (axis.stride if axis.spacing == 1 else 1)
                                   + tap_cell(axis, axis.kernel - 1) + 1)
    return region


cdef inline bint is_inside(const Window* window, const Box* outputs) noexcept nogil:
    """Whether a box of outputs reads no padding."""
    cdef const Axis* axis
    cdef Py_ssize_t first, span
    cdef int i
    for i in range(3):
        axis = &window.axis[i]
        first = outputs.start[DEPTH + i] * axis.stride - axis.pad
        span = (outputs.count[DEPTH + i] - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1
        if first < 0 or first + span > axis.size:
            return False
    return True
