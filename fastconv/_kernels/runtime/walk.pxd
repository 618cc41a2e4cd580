# Walks two tensors of the same shape together, one plane of two axes at a time.

from fastconv._kernels.runtime.tensor cimport AXES, Tensor

cdef struct Walk:
    # Axes run from a's fastest to its slowest, merged where both tensors allow. Steps are in bytes.
    int axes
    Py_ssize_t count[AXES]
    Py_ssize_t a_step[AXES]
    Py_ssize_t b_step[AXES]
    Py_ssize_t index[AXES]
    char* a
    char* b


cdef inline Py_ssize_t magnitude(Py_ssize_t step) noexcept nogil:
    return -step if step < 0 else step


cdef inline void swap_axes(Walk* walk, int i, int j) noexcept nogil:
    walk.count[i], walk.count[j] = walk.count[j], walk.count[i]
    walk.a_step[i], walk.a_step[j] = walk.a_step[j], walk.a_step[i]
    walk.b_step[i], walk.b_step[j] = walk.b_step[j], walk.b_step[i]


cdef inline void add_axis(Walk* walk, int at, Py_ssize_t count, Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    walk.count[at] = count
    walk.a_step[at] = a
    walk.b_step[at] = b
    walk.index[at] = 0


cdef inline bint start_walk(Walk* walk, const Tensor* a, const Tensor* b, const Py_ssize_t* count,
                            Py_ssize_t unit) noexcept nogil:
    """Stand at the first plane, if there is one. Axes added to make up a plane have steps of `unit`."""
    cdef int axis = AXES, i, found = 0, last = -1
    while axis > 0:
        axis -= 1
        if count[axis] <= 0:
            return False
        if count[axis] > 1:
            add_axis(walk, found, count[axis], a.step[axis], b.step[axis])
            i = found
            while i > 0 and magnitude(walk.a_step[i]) < magnitude(walk.a_step[i - 1]):
                swap_axes(walk, i, i - 1)
                i -= 1
            found += 1
    for i in range(found):
        if (last >= 0 and walk.a_step[i] == walk.a_step[last] * walk.count[last]
                and walk.b_step[i] == walk.b_step[last] * walk.count[last]):
            walk.count[last] *= walk.count[i]
        else:
            last += 1
            add_axis(walk, last, walk.count[i], walk.a_step[i], walk.b_step[i])
    while last < 1:
        last += 1
        add_axis(walk, last, 1, unit, unit)
    walk.axes = last + 1
    walk.a, walk.b = a.data, b.data
    return True


cdef inline bint next_plane(Walk* walk) noexcept nogil:
    cdef int axis
    for axis in range(2, walk.axes):
        if walk.index[axis] + 1 < walk.count[axis]:
            walk.index[axis] += 1
            walk.a += walk.a_step[axis]
            walk.b += walk.b_step[axis]
            return True
        walk.a -= walk.a_step[axis] * walk.index[axis]
        walk.b -= walk.b_step[axis] * walk.index[axis]
        walk.index[axis] = 0
    return False
