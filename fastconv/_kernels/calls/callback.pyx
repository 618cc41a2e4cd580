"""Runs Python tasks on the kernels' own team of threads. They overlap wherever they release the GIL."""

from libc.string cimport memset

from fastconv._kernels.calls.frame cimport Frame, take_frame
from fastconv._kernels.runtime.step cimport Step, Worker
from fastconv._kernels.runtime.team cimport Execution, run_steps, team_bytes
from fastconv._kernels.runtime.tensor cimport Tensor


cdef void call(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    with gil:
        function, errors = <tuple>params
        if not errors:
            try:
                function(task)
            except BaseException as error:
                errors.append(error)


def parallel_for(function, Py_ssize_t tasks, Py_ssize_t workers, int threads, bint flush_denormals):
    """For host steps: call `function` with 0 to `tasks` - 1, on `workers` of a team of `threads`.

    After an exception, no further task starts.
    """
    cdef list errors = []
    cdef tuple params = (function, errors)
    cdef Execution execution
    cdef Tensor nothing
    cdef Step step
    memset(&execution, 0, sizeof(Execution))
    memset(&step, 0, sizeof(Step))
    step.run, step.tasks, step.rounds, step.flag = call, tasks, 1, -1
    step.workers, step.flush_denormals = max(1, min(workers, tasks)), flush_denormals
    execution.steps, execution.image, execution.args = &step, <const char*><void*>params, &nothing
    execution.threads = threads
    cdef Py_ssize_t size = team_bytes(&step, 1, threads)
    cdef Frame frame = take_frame()
    try:
        execution.memory = frame.reserve(size)
        memset(execution.memory, 0xFF, size)
        run_steps(&execution, 0, 1)
    finally:
        frame.release()
    if errors:
        raise errors.pop(0)
