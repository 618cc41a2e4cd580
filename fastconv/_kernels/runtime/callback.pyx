"""Runs Python tasks on the kernels' own team of threads. They overlap wherever they release the GIL."""

from fastconv._kernels.runtime.team cimport Team, read_team, spread


cdef void call(const void* context, Py_ssize_t task, char* scratch) noexcept nogil:
    with gil:
        function, errors = <tuple>context
        if not errors:
            try:
                function(task)
            except BaseException as error:
                errors.append(error)


def run_tasks(function, Py_ssize_t tasks, target):
    """Call `function` with 0 to `tasks` - 1, on any threads. After an exception, no further task starts."""
    cdef Team team
    cdef list errors = []
    cdef tuple context = (function, errors)
    read_team(target, &team)
    team.scratch_bytes = 0  # tasks allocate their own
    if tasks == 1:
        team.size = team.active = 1
    spread(call, <void*>context, tasks, &team)
    if errors:
        raise errors.pop(0)
