# Runs tasks on a team of threads.

from libc.stdint cimport uint64_t

cdef extern from "runtime/platform.h" nogil:
    Py_ssize_t fetch_add "fc_fetch_add"(Py_ssize_t* counter, Py_ssize_t amount)
    bint swap_if "fc_swap_if"(Py_ssize_t* counter, Py_ssize_t expected, Py_ssize_t value)
    Py_ssize_t load_acquire "fc_load_acquire"(Py_ssize_t* counter)
    void store_release "fc_store_release"(Py_ssize_t* counter, Py_ssize_t value)
    void spin_pause "fc_spin_pause"()
    uint64_t enter_fp_mode "fc_enter_fp_mode"(bint flush)
    void restore_fp_mode "fc_restore_fp_mode"(uint64_t mode)

ctypedef void (*task_t)(const void* context, Py_ssize_t task, char* scratch) noexcept nogil

cdef struct Team:
    int size                  # threads asked of OpenMP: one, or the whole team
    int active                # how many of them work
    Py_ssize_t burst          # tasks that a thread runs between two looks for Ctrl-C
    Py_ssize_t scratch_bytes  # per active thread, a multiple of 64
    bint flush_denormals

cdef int read_team(object target, Team* team) except -1
cdef int spread(task_t run, const void* context, Py_ssize_t tasks, const Team* team) except -1
cdef object borrow_scratch(Py_ssize_t size, char** data)
cdef int return_scratch(object scratch) except -1


cdef inline Py_ssize_t first_task(Py_ssize_t thread, Py_ssize_t tasks, Py_ssize_t threads) noexcept nogil:
    """Where a thread's own share of the tasks starts."""
    return (tasks * thread + threads - 1) // threads


cdef inline Py_ssize_t mirrored(Py_ssize_t task, Py_ssize_t tasks, Py_ssize_t threads) noexcept nogil:
    """The task as far from the end of the same thread's share as this one is from its start."""
    cdef Py_ssize_t thread = task * threads // tasks
    return first_task(thread, tasks, threads) + first_task(thread + 1, tasks, threads) - 1 - task
