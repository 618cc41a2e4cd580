"""Gathers elements of any type, and counts. Nothing here does arithmetic on floats, so it is built once."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor

cdef struct Indices:
    Py_ssize_t count, size

cdef struct Gather:
    Py_ssize_t outer, count, tasks
    Py_ssize_t run  # the bytes that one index stands for

cdef struct Sequence:
    Py_ssize_t start, step, count


cdef void check_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef Indices job = (<const Indices*>params)[0]
    cdef const int64_t* given = <const int64_t*>args[0].data
    cdef int64_t* checked = <int64_t*>args[1].data
    cdef int64_t index
    cdef Py_ssize_t i
    cdef bint is_outside = False
    for i in range(job.count):
        index = given[i]
        is_outside |= not -job.size <= index < job.size
        checked[i] = index + job.size if index < 0 else index
    (<int*>args[2].data)[0] = is_outside


def checker(count, size):
    """One task. Its args are int64 indices, their copy counted from 0, and a flag: whether any is outside `size`."""
    cdef Kernel kernel = new_kernel(check_task, NULL, sizeof(Indices))
    kernel.put(&(<Indices*>kernel.data).count, count)
    kernel.put(&(<Indices*>kernel.data).size, size)
    return kernel


cdef inline void copy_runs(Py_ssize_t run, char* target, const char* source, Py_ssize_t step, const int64_t* indices,
                           Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(target + i * run, source + indices[i] * step, run)


cdef void gather_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef Gather job = (<const Gather*>params)[0]
    cdef Py_ssize_t total = job.outer * job.count, share = (total + job.tasks - 1) // job.tasks
    cdef Py_ssize_t at = task * share, end = min(total, at + share), count, step = args[0].step[1]
    cdef const int64_t* indices
    cdef const char* source
    cdef char* target
    while at < end:
        count, indices = min(end - at, job.count - at % job.count), <const int64_t*>args[1].data + at % job.count
        source, target = args[0].data + at // job.count * args[0].step[0], args[2].data + at * job.run
        if job.run == 4:
            copy_runs(4, target, source, step, indices, count)
        elif job.run == 8:
            copy_runs(8, target, source, step, indices, count)
        else:
            copy_runs(job.run, target, source, step, indices, count)
        at += count


def gatherer(outer, count, run, tasks):
    """Its args are x as (outer, size, run), `count` checked indices, and a dense y."""
    cdef Kernel kernel = new_kernel(gather_task, NULL, sizeof(Gather))
    cdef Gather* job = <Gather*>kernel.data
    kernel.put(&job.outer, outer)
    kernel.put(&job.count, count)
    kernel.put(&job.run, run)
    kernel.put(&job.tasks, tasks)
    return kernel


cdef void count_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef Sequence job = (<const Sequence*>params)[0]
    cdef Py_ssize_t i
    for i in range(job.count):
        (<int64_t*>args[0].data)[i] = job.start + i * job.step


def counter(start, step, count):
    """One task, which fills its dense int64 arg."""
    cdef Kernel kernel = new_kernel(count_task, NULL, sizeof(Sequence))
    cdef Sequence* job = <Sequence*>kernel.data
    kernel.put(&job.start, start)
    kernel.put(&job.step, step)
    kernel.put(&job.count, count)
    return kernel
