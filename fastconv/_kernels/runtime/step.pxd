# A step of a program: tasks that any threads may run, in any order.

from fastconv._kernels.runtime.tensor cimport Tensor

cdef struct Worker:
    char* scratch      # this thread's. It keeps its contents from task to task within a step.
    Py_ssize_t round   # all tasks of a round are finished before one of the next starts
    Py_ssize_t workers
    bint backwards     # a hint that alternates, so that a step can start on what is still in cache

# `params` are the step's constants and sizes. They name an operand by its index in `args`.
ctypedef void (*task_fn)(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil

cdef struct Step:
    task_fn run               # NULL for a host step
    Py_ssize_t params         # their offset in the program's image
    Py_ssize_t first_arg
    Py_ssize_t tasks, rounds
    Py_ssize_t workers
    Py_ssize_t scratch_bytes  # of each worker; a multiple of the cache line
    Py_ssize_t flag           # unless -1: the arg with an int32, which must be nonzero if `wanted`, and else zero
    bint wanted
    bint flush_denormals

cdef struct Temporary:
    # Bytes of the arena that are free again after a step. At least a fence's bytes lie unused behind them.
    Py_ssize_t offset, size, last_step


cdef inline Py_ssize_t first_task(Py_ssize_t thread, Py_ssize_t tasks, Py_ssize_t threads) noexcept nogil:
    """Where a thread's own share of the tasks starts."""
    return (tasks * thread + threads - 1) // threads


cdef inline Py_ssize_t mirrored(Py_ssize_t task, Py_ssize_t tasks, Py_ssize_t threads) noexcept nogil:
    """The task as far from the end of the same thread's share as this one is from its start."""
    cdef Py_ssize_t thread = task * threads // tasks
    return first_task(thread, tasks, threads) + first_task(thread + 1, tasks, threads) - 1 - task
