"""Runs tasks on a team of threads, with the calling thread's scratch."""

import os
import threading

from fastconv._core.affinity import kept_affinity
from fastconv._core.places import PLACES, take_place

from cpython.exc cimport PyErr_CheckSignals
from cython.parallel cimport prange
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from fastconv._kernels.runtime.arrays cimport address_of, aligned_bytes

cdef extern from "runtime/platform.h" nogil:
    enum:
        FC_OPENMP
    int fc_max_threads()
    void fc_stop_idle_threads()

cdef enum:
    KEPT_SCRATCH_BYTES = 64 << 20  # a larger scratch is freed after its call
    FENCE_BYTES = 256
    # See `note_loss`. Times are in nanoseconds.
    STALL = 1_000_000
    STALLS_IN_A_ROW = 3
    LONGEST_SOLO = 250_000_000


cdef struct Queue:
    # One thread's share of the tasks, alone on its cache line.
    Py_ssize_t next
    Py_ssize_t end
    int64_t busy  # the time that the thread spent on tasks
    char filler[40]

HAS_OPENMP = bool(FC_OPENMP)

cdef object local = threading.local()
cdef bint is_bound = bool(PLACES)
cdef bint checking = False
cdef int stalls = 0
cdef int64_t solo_until = 0


def max_threads():
    """The team size that OMP_NUM_THREADS and threadpoolctl allow the calling thread."""
    return fc_max_threads()


def check_scratch(bint enabled):
    """For tests: start all scratch as NaN, and raise if a task writes past its share."""
    global checking
    checking = enabled


def release_scratch():
    """Free what the calling thread has kept."""
    local.__dict__.clear()


def stop_idle_threads():
    fc_stop_idle_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=stop_idle_threads)


cdef int read_team(object target, Team* team) except -1:
    schedule = target.schedule
    team.size = target.team
    team.active = schedule.workers
    team.burst = schedule.burst
    team.scratch_bytes = schedule.scratch_bytes
    team.flush_denormals = target.flush_denormals
    return 0


cdef object borrow_scratch(Py_ssize_t size, char** data):
    """Take `size` aligned bytes from this thread's pool. A nested borrower gets others."""
    cdef list pool = local.__dict__.get("pool")
    scratch = pool.pop() if pool else None
    if scratch is None or len(scratch) < size:
        scratch = None  # freed before its replacement is allocated
        scratch = aligned_bytes(size)
    data[0] = address_of(scratch)
    if checking:
        memset(data[0], 0xFF, size)
    return scratch


cdef int return_scratch(object scratch) except -1:
    if len(scratch) <= KEPT_SCRATCH_BYTES:
        local.__dict__.setdefault("pool", []).append(scratch)
    return 0


cdef void work(task_t run, const void* context, const Team* team, Queue* queues, int thread,
               char* scratch) noexcept nogil:
    """Run this thread's own tasks in order, then help the others with theirs."""
    cdef uint64_t mode = enter_fp_mode(team.flush_denormals)
    cdef Py_ssize_t task, left = team.burst
    cdef Queue* queue
    cdef int i
    for i in range(team.active):
        queue = queues + (thread + i) % team.active
        while left > 0 and load_acquire(&queue.next) < queue.end:
            task = fetch_add(&queue.next, 1)
            if task < queue.end:
                run(context, task, scratch)
                left -= 1
    restore_fp_mode(mode)


cdef inline int64_t now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1_000_000_000 + time.tv_nsec


cdef void timed_work(task_t run, const void* context, const Team* team, Queue* queues, int thread,
                     char* scratch) noexcept nogil:
    cdef int64_t start = now()
    work(run, context, team, queues, thread, scratch)
    queues[thread].busy = now() - start


cdef void note_loss(int64_t start, int64_t end, const Queue* queues, int active) noexcept:
    """Leave the team asleep for a while if it keeps taking longer than one thread would have.

    On a crowded machine two of its threads can share a CPU. Each then spins in OpenMP's barriers for a
    whole time slice, waiting for the other.
    """
    global stalls, solo_until
    cdef int64_t loss = end - start
    cdef int thread
    if loss > STALL:
        for thread in range(active):
            loss -= queues[thread].busy
    stalls = min(stalls + 1, STALLS_IN_A_ROW) if loss > STALL else 0
    if stalls == STALLS_IN_A_ROW:
        solo_until = end + min(20 * loss, LONGEST_SOLO)


cdef int check_fences(const char* scratch, const Team* team, Py_ssize_t share) except -1:
    cdef Py_ssize_t thread, i
    for thread in range(team.active):
        for i in range(team.scratch_bytes, share):
            if <unsigned char>scratch[thread * share + i] != 0xFF:
                raise RuntimeError("a kernel wrote past its scratch")
    return 0


cdef int stay_unbound() except -1:
    """OpenMP would bind every thread that starts a team to the first place, and leave it there."""
    if "has_place" not in local.__dict__:
        with kept_affinity():
            take_place()
        local.has_place = True
    return 0


cdef int spread(task_t run, const void* context, Py_ssize_t tasks, const Team* team) except -1:
    """Run tasks 0 to `tasks` - 1 without the GIL. Any thread may get any task."""
    cdef Py_ssize_t share = team.scratch_bytes + (FENCE_BYTES if checking else 0)
    cdef char* memory
    owner = borrow_scratch(team.active * (sizeof(Queue) + share), &memory)
    cdef Queue* queues = <Queue*>memory
    cdef char* scratch = memory + team.active * sizeof(Queue)
    cdef int thread
    cdef bint pending = tasks > 0
    cdef int64_t start, end
    if is_bound and team.size > 1:
        stay_unbound()
    for thread in range(team.active):
        queues[thread].next = first_task(thread, tasks, team.active)
        queues[thread].end = first_task(thread + 1, tasks, team.active)
    while pending:
        start = 0 if team.size == 1 else now()
        if start <= solo_until:
            with nogil:
                work(run, context, team, queues, 0, scratch)
        else:
            with nogil:
                for thread in prange(team.active, num_threads=team.size, schedule="static", chunksize=1):
                    timed_work(run, context, team, queues, thread, scratch + thread * share)
                end = now()
            note_loss(start, end, queues, team.active)
        PyErr_CheckSignals()
        pending = False
        for thread in range(team.active):
            pending |= queues[thread].next < queues[thread].end
    check_fences(scratch, team, share)
    return return_scratch(owner)
