# How kernels see arrays: always five axes, whatever the array's own rank, order and type.

cdef enum:
    BATCH = 0
    CHANNEL = 1
    DEPTH = 2
    HEIGHT = 3
    WIDTH = 4
    AXES = 5

cdef enum:
    # An element type is one of these, plus the flags below.
    FLOAT32 = 0
    FLOAT64 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    INT8 = 4
    UINT8 = 5
    INT16 = 6
    UINT16 = 7
    INT32 = 8
    UINT32 = 9
    INT64 = 10
    UINT64 = 11
    BOOL = 12
    TYPE_BITS = 15
    SWAPPED = 16
    UNALIGNED = 32

cdef struct Tensor:
    char* data
    Py_ssize_t step[AXES]  # in bytes
    int kind

cdef struct Box:
    Py_ssize_t start[AXES]
    Py_ssize_t count[AXES]

cdef struct View:
    # Axis i of the view starts at `origin[i]` and walks `scale[i]` cells at a time along axis `along[i]`.
    Py_ssize_t origin[AXES]
    Py_ssize_t scale[AXES]
    int along[AXES]


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline Py_ssize_t round_up(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return ceil_div(a, b) * b


cdef inline Py_ssize_t pixels_in(const Box* box) noexcept nogil:
    return box.count[BATCH] * box.count[DEPTH] * box.count[HEIGHT] * box.count[WIDTH]


cdef inline Tensor moved(const Tensor* tensor, const Py_ssize_t* start) noexcept nogil:
    """The same tensor, counted from `start`."""
    cdef Tensor result = tensor[0]
    cdef int axis
    for axis in range(AXES):
        result.data += start[axis] * tensor.step[axis]
    return result


cdef inline Tensor viewed(const Tensor* tensor, const View* view) noexcept nogil:
    cdef Tensor result = moved(tensor, view.origin)
    cdef int axis
    for axis in range(AXES):
        result.step[axis] = tensor.step[view.along[axis]] * view.scale[axis]
    return result


cdef inline void list_pixels(const Py_ssize_t* count, Py_ssize_t batch_step, Py_ssize_t depth_step,
                             Py_ssize_t height_step, Py_ssize_t width_step, Py_ssize_t* offsets) noexcept nogil:
    cdef Py_ssize_t n, d, h, w, offset, width = count[WIDTH]
    for n in range(count[BATCH]):
        for d in range(count[DEPTH]):
            for h in range(count[HEIGHT]):
                offset = n * batch_step + d * depth_step + h * height_step
                for w in range(width):
                    offsets[w] = offset
                    offset += width_step
                offsets += width
