"""Runs a list of steps in one parallel region.

Every thread walks the list: its own tasks, then any that others have not started, then a wait until the step's
tasks are finished. Nobody waits for a thread to arrive, so the work ends even if one thread is left with it all.
"""

import os
import threading

from fastconv._core.affinity import kept_affinity
from fastconv._core.places import PLACES, take_place

from cpython.exc cimport PyErr_CheckSignals
from cython.parallel cimport prange
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from fastconv._kernels.runtime.platform cimport (
    FC_OPENMP, SPINS_BEFORE_SLEEPING, enter_fp_mode, fc_stop_idle_threads, fetch_add, load_acquire, omp_threads,
    restore_fp_mode, spin_pause, store_release, swap_if, usleep,
)
from fastconv._kernels.runtime.step cimport Worker, first_task

cdef enum:
    # Times are in nanoseconds.
    SIGNAL_INTERVAL = 50_000_000  # after this long the threads leave the region, so that Python sees Ctrl-C
    STALL = 1_000_000             # see `note_loss`
    STALLS_IN_A_ROW = 3
    LONGEST_SOLO = 250_000_000
    POISON = 0xFF                 # NaN in every float type

cdef struct Counter:
    # Alone on its cache line. Tasks are numbered on from round to round, so no counter is ever reset.
    Py_ssize_t value
    int64_t busy  # in a thread's own: the time that it spent on tasks
    char filler[48]

cdef struct Cursor:
    Py_ssize_t step, round
    Py_ssize_t base  # the number of the round's first task

cdef struct Region:
    const Execution* execution
    Cursor start
    Py_ssize_t end
    int workers
    int64_t deadline   # 0 if there is only one task
    Counter* finished
    Counter* queues    # the next task of each thread's share
    char* scratch
    bint overran

HAS_OPENMP = bool(FC_OPENMP)

cdef object local = threading.local()
cdef bint is_bound = bool(PLACES)
cdef bint checking = False
cdef int stalls = 0
cdef int64_t solo_until = 0


def max_threads():
    """The team size that OMP_NUM_THREADS and threadpoolctl allow the calling thread."""
    return omp_threads()


def check_scratch(bint enabled):
    """For tests: fill scratch and dead temporaries with NaN, and raise if a task writes past the end of either."""
    global checking
    checking = enabled


def stop_idle_threads():
    fc_stop_idle_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=stop_idle_threads)


cdef bint is_checking() noexcept:
    return checking


cdef inline Py_ssize_t scratch_pitch(const Step* step) noexcept nogil:
    return step.scratch_bytes + (FENCE_BYTES if checking else 0)


cdef inline Py_ssize_t counter_bytes(int threads) noexcept:
    return (1 + threads) * sizeof(Counter)


cdef Py_ssize_t team_bytes(const Step* steps, Py_ssize_t count, int threads) noexcept:
    """The counters, and then one scratch that the steps use in turn."""
    cdef Py_ssize_t i, most = 0
    for i in range(count):
        most = max(most, steps[i].workers * scratch_pitch(&steps[i]))
    return counter_bytes(threads) + most


cdef inline int64_t now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1_000_000_000 + time.tv_nsec


cdef inline Py_ssize_t tickets(const Step* step) noexcept nogil:
    """The tasks of a round. One without work still has a task, so that some thread closes it."""
    return max(step.tasks, 1)


cdef inline void advance(const Step* steps, Cursor* at) noexcept nogil:
    """Closing a round counts as one more task."""
    at.base += tickets(&steps[at.step]) + 1
    at.round += 1
    if at.round >= steps[at.step].rounds:
        at.step, at.round = at.step + 1, 0


cdef inline bint is_closed(const Region* region, const Cursor* at) noexcept nogil:
    return region.finished.value > at.base + tickets(&region.execution.steps[at.step])


cdef bint is_intact(const char* fence) noexcept nogil:
    cdef int i
    for i in range(FENCE_BYTES):
        if <unsigned char>fence[i] != POISON:
            return False
    return True


cdef void audit(Region* region, Py_ssize_t index) noexcept nogil:
    """Check the fences of what a step leaves dead, and poison it."""
    cdef const Execution* execution = region.execution
    cdef const Step* step = &execution.steps[index]
    cdef const Temporary* temporary
    cdef Py_ssize_t i
    for i in range(step.workers):
        region.overran |= not is_intact(region.scratch + i * scratch_pitch(step) + step.scratch_bytes)
    memset(region.scratch, POISON, step.workers * scratch_pitch(step))
    for i in range(execution.temporary_count):
        temporary = &execution.temporaries[i]
        if temporary.last_step == index:
            region.overran |= not is_intact(execution.arena + temporary.offset + temporary.size)
            memset(execution.arena + temporary.offset, POISON, temporary.size)


cdef inline Py_ssize_t claim(Counter* queue, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
    """The next task of a share, or -1 if all have been started."""
    cdef Py_ssize_t seen
    while True:
        seen = load_acquire(&queue.value)
        if max(seen, first) >= end:
            return -1
        if swap_if(&queue.value, seen, max(seen, first) + 1):
            return max(seen, first)


cdef inline bint is_skipped(const Step* step, const Tensor* args) noexcept nogil:
    """Only while it holds a task can a thread be sure that the flag's memory is still the flag's."""
    if step.tasks <= 0 or step.rounds <= 0:
        return True
    return step.flag >= 0 and ((<const int32_t*>args[step.flag].data)[0] != 0) != step.wanted


cdef bint take_tasks(Region* region, const Cursor* at, int thread) noexcept nogil:
    """This thread's own tasks in order, and then the others'. False if it is time to leave the region."""
    cdef const Execution* execution = region.execution
    cdef const Step* step = &execution.steps[at.step]
    cdef const Tensor* args = execution.args + step.first_arg
    cdef Py_ssize_t task, first, end, owner, i, done = 0, count = tickets(step)
    cdef int64_t start = now() if region.workers > 1 and region.deadline else 0, time = start
    cdef uint64_t mode = enter_fp_mode(step.flush_denormals)
    cdef Worker worker
    worker.scratch, worker.round = region.scratch + thread * scratch_pitch(step), at.round
    worker.workers, worker.backwards = step.workers, (execution.backwards + at.step) & 1
    for i in range(step.workers):
        owner = (thread + i) % step.workers
        first = at.base + first_task(owner, count, step.workers)
        end = at.base + first_task(owner + 1, count, step.workers)
        while not done or time <= region.deadline:
            task = claim(&region.queues[owner], first, end)
            if task < 0:
                break
            if not is_skipped(step, args):
                step.run(execution.image + step.params, args, task - at.base, &worker)
            done += 1
            if region.deadline:
                time = now()
    restore_fp_mode(mode)
    region.queues[thread].busy += time - start
    if done and fetch_add(&region.finished.value, done) + done == at.base + count:
        if checking and at.round + 1 >= step.rounds:
            audit(region, at.step)
        store_release(&region.finished.value, at.base + count + 1)
    return time <= region.deadline


cdef bint wait_for(Region* region, Py_ssize_t count) noexcept nogil:
    """Until so many tasks are finished, and what they wrote can be read. False if it is time to leave."""
    cdef int spins = 0
    while load_acquire(&region.finished.value) < count:
        if spins < 16 * SPINS_BEFORE_SLEEPING:
            spins += 1
            spin_pause()
        elif now() > region.deadline:
            return False
        else:
            usleep(20)
    return True


cdef void walk_steps(Region* region, int thread) noexcept nogil:
    cdef const Step* steps = region.execution.steps
    cdef Cursor at = region.start
    while thread >= steps[at.step].workers or take_tasks(region, &at, thread):
        advance(steps, &at)
        if at.step == region.end or not wait_for(region, at.base):
            return


cdef void note_loss(int64_t start, int64_t end, const Region* region) noexcept:
    """Leave the team asleep for a while if it keeps taking longer than one thread would have.

    On a crowded machine two of its threads can share a CPU. Each then spins for a whole time slice, waiting
    for the other.
    """
    global stalls, solo_until
    cdef int64_t loss = end - start
    cdef int thread
    for thread in range(region.workers):
        loss -= region.queues[thread].busy
        region.queues[thread].busy = 0
    stalls = min(stalls + 1, STALLS_IN_A_ROW) if loss > STALL else 0
    if stalls == STALLS_IN_A_ROW:
        solo_until = end + min(20 * loss, LONGEST_SOLO)


cdef int stay_unbound() except -1:
    """OpenMP would bind every thread that starts a team to the first place, and leave it there."""
    if "has_place" not in local.__dict__:
        with kept_affinity():
            take_place()
        local.has_place = True
    return 0


cdef int run_steps(const Execution* execution, Py_ssize_t first, Py_ssize_t end) except -1:
    cdef const Step* steps = execution.steps
    cdef bint is_brief = end - first == 1 and steps[first].tasks <= 1 and steps[first].rounds <= 1
    cdef int64_t start = 0, finish = 0
    cdef Py_ssize_t i
    cdef int thread
    cdef Region region
    region.execution, region.start, region.end = execution, Cursor(first, 0, 0), end
    region.workers, region.overran, region.deadline = 1, False, 0
    for i in range(first, end):
        region.workers = max(region.workers, steps[i].workers)
    if is_bound and region.workers > 1:
        stay_unbound()
    region.finished = <Counter*>execution.memory
    region.queues = region.finished + 1
    region.scratch = execution.memory + counter_bytes(execution.threads)
    memset(region.finished, 0, counter_bytes(region.workers))
    while region.start.step < end:
        if not is_brief:
            start = now()
            region.deadline = start + SIGNAL_INTERVAL
        if region.workers == 1 or is_brief or start <= solo_until:
            with nogil:
                walk_steps(&region, 0)
        else:
            with nogil:
                for thread in prange(region.workers, num_threads=execution.threads, schedule="static", chunksize=1):
                    walk_steps(&region, thread)
                finish = now()
            note_loss(start, finish, &region)
        PyErr_CheckSignals()
        while region.start.step < end and is_closed(&region, &region.start):
            advance(steps, &region.start)
    if region.overran:
        raise RuntimeError("a kernel wrote past its scratch")
    return 0
