"""The adjoint of gathering or resizing along one axis. Memory sets its pace, so it is built once.

A task owns some cells of the result, and adds their terms in order. So the bits do not depend on the tasks.
"""

from cython cimport floating
from libc.stdint cimport int64_t
from libc.string cimport memset

from fastconv._kernels.nn.calls cimport share_start
from fastconv._kernels.nn.coordinates cimport Tap
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport FLOAT32, Tensor

cdef struct Scatter:
    Py_ssize_t outer, count, size, run, outer_parts, size_parts
    bint has_taps


cdef inline void add_run(floating* target, const floating* source, floating weight, Py_ssize_t run) noexcept nogil:
    cdef Py_ssize_t i
    if run == 1:
        target[0] += weight * source[0]
        return
    for i in range(run):
        target[i] += weight * source[i]


cdef inline void scatter(Scatter job, const floating* dy, const char* table, floating* dx, Py_ssize_t first,
                         Py_ssize_t end) noexcept nogil:
    cdef Py_ssize_t i, index
    cdef Tap tap
    memset(dx + first * job.run, 0, (end - first) * job.run * sizeof(floating))
    for i in range(job.count):
        if job.has_taps:
            tap = (<const Tap*>table)[i]
        else:
            index = (<const int64_t*>table)[i]
            tap.low, tap.high, tap.weight = index + job.size if index < 0 else index, -1, 0
        if first <= tap.low < end:
            add_run(dx + tap.low * job.run, dy + i * job.run, <floating>(1 - tap.weight), job.run)
        if tap.weight > 0 and first <= tap.high < end:
            add_run(dx + tap.high * job.run, dy + i * job.run, <floating>tap.weight, job.run)


cdef void scatter_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef Scatter job = (<const Scatter*>params)[0]
    cdef Py_ssize_t part = task // job.size_parts, outer, source, target
    cdef Py_ssize_t first = share_start(task % job.size_parts, job.size_parts, job.size)
    cdef Py_ssize_t end = share_start(task % job.size_parts + 1, job.size_parts, job.size)
    cdef Py_ssize_t last = share_start(part + 1, job.outer_parts, job.outer)
    for outer in range(share_start(part, job.outer_parts, job.outer), last):
        source, target = outer * job.count * job.run, outer * job.size * job.run
        if args[2].kind == FLOAT32:
            scatter(job, <float*>args[0].data + source, args[1].data, <float*>args[2].data + target, first, end)
        else:
            scatter(job, <double*>args[0].data + source, args[1].data, <double*>args[2].data + target, first, end)


def scatterer(outer, count, size, run, outer_parts, size_parts, bint has_taps):
    """Its args are dy as (outer, count, run), `count` taps or int64 indices, and dx as (outer, size, run).

    dy and dx are dense, and both float32 or both float64. It has a task for each pair of parts.
    """
    cdef Kernel kernel = new_kernel(scatter_task, NULL, sizeof(Scatter))
    cdef Scatter* job = <Scatter*>kernel.data
    kernel.put(&job.outer, outer)
    kernel.put(&job.count, count)
    kernel.put(&job.size, size)
    kernel.put(&job.run, run)
    kernel.put(&job.outer_parts, outer_parts)
    kernel.put(&job.size_parts, size_parts)
    job.has_taps = has_taps
    return kernel
