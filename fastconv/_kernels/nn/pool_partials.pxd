# How a large window is cut into runs, and what a piece of it reduces to.

cdef extern from *:
    ctypedef long long wide "__int128"

cpdef enum:
    RUN = 256  # cells of a row that are staged at a time

cdef struct Partial:
    wide whole          # the exact maximum or sum
    double total        # the maximum or the sum of reals
    double reduced      # the sum divided by 2 ** 64, which cannot overflow
    Py_ssize_t winner
