from fastconv._kernels.runtime.step cimport Step, Temporary
from fastconv._kernels.runtime.tensor cimport Tensor

cdef enum:
    CACHE_LINE = 64
    FENCE_BYTES = 64  # behind each temporary, and when checking, behind each thread's scratch

cdef struct Execution:
    # One call of a program.
    const Step* steps
    const char* image
    const Tensor* args
    const Temporary* temporaries
    Py_ssize_t temporary_count
    char* arena
    char* memory  # of `team_bytes`
    int threads   # the team's size. OpenMP would stop and start threads if it followed each program's needs.
    bint backwards

# Whether tests have asked for NaN in all unused memory, and for its fences to be checked.
cdef bint is_checking() noexcept
cdef Py_ssize_t team_bytes(const Step* steps, Py_ssize_t count, int threads) noexcept
# Run the steps from `first` to `end`, none of which is a host step, without the GIL.
cdef int run_steps(const Execution* execution, Py_ssize_t first, Py_ssize_t end) except -1
