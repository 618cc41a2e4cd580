cdef struct Rank:
    # A sample in its place in the time loop: the longest first, and of equals, the earlier.
    Py_ssize_t length, sample
