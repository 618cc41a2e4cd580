"""Makes one step of several that take turns, so that the number of turns can follow a size."""

from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Step, Worker, first_task
from fastconv._kernels.runtime.tensor cimport Tensor, ceil_div, round_up

cdef struct Turn:
    # It is followed by its steps, and then by their parameters.
    Py_ssize_t rounds, worker_tasks


cdef void run_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    """Each thread has the tasks that it would have in a step of its own."""
    cdef const Turn* turn = <const Turn*>params
    cdef const Step* step = <const Step*>(turn + 1)
    cdef Py_ssize_t index = worker.round % turn.rounds, thread = task // turn.worker_tasks
    cdef Worker inner = worker[0]
    while index >= step.rounds:
        index -= step.rounds
        step += 1
    inner.round, inner.workers = worker.round // turn.rounds * step.rounds + index, step.workers
    task = first_task(thread, step.tasks, step.workers) + task % turn.worker_tasks
    if thread < step.workers and task < first_task(thread + 1, step.tasks, step.workers):
        step.run(<const char*>params + step.params, args + step.first_arg, task, &inner)


def interleaved(steps):
    """The kernel, each thread's tasks, and the rounds of one turn. Its args are those of all `steps` in order.

    A step sees its own rounds numbered on from turn to turn.
    """
    cdef Py_ssize_t first_arg = 0, at = sizeof(Turn) + len(steps) * sizeof(Step)
    size = at + sum([round_up((<Kernel?>given.kernel).size, 8) for given in steps])
    cdef Kernel inner, kernel = new_kernel(run_task, NULL, size)
    cdef Turn* turn = <Turn*>kernel.data
    cdef Step* step = <Step*>(turn + 1)
    for given in steps:
        inner = given.kernel
        step.run, step.params, step.first_arg = inner.run, at, first_arg
        step.tasks, step.rounds, step.workers = given.tasks, given.rounds, given.workers
        turn.rounds += step.rounds
        turn.worker_tasks = max(turn.worker_tasks, ceil_div(step.tasks, step.workers))
        kernel.embed(at, inner)
        at += round_up(inner.size, 8)
        first_arg += len(given.args)
        step += 1
    return kernel, turn.worker_tasks, turn.rounds
