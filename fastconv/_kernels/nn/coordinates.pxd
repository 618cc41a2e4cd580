cdef struct Tap:
    # One output of a resized axis: (1 - weight) * x[low] + weight * x[high]. With no weight, the two are equal.
    Py_ssize_t low, high
    double weight
