# Threads that go through the same phases together. In each phase, each member owns a run of pieces of work.
#
# There is no barrier at which all must arrive. A member does its own pieces, and then takes over any that
# nobody has started. So the work ends even if a single thread runs every member in turn, a member that loses
# its CPU between two pieces holds nobody up, and quick cores relieve slow ones.

from fastconv._kernels.runtime.platform cimport (
    SPINS_BEFORE_SLEEPING, load_acquire, spin_pause, store_release, swap_if, usleep,
)

cdef enum:
    SPINS_BEFORE_HELPING = 128  # with a member's only piece: it is about to start, and has the data in cache

cdef struct PhaseSync:
    # Each piece has two counters, `spacing` apart: the last phase in which it was started, and finished. Both begin
    # as 0. They lie on separate cache lines, so that waiting for the second does not slow the claim of the first.
    Py_ssize_t* counters
    Py_ssize_t spacing
    Py_ssize_t size, place, share, phase
    bint helped  # in the last phase: somebody is absent, and not worth waiting for

ctypedef void (*piece_t)(void* context, Py_ssize_t piece) noexcept nogil


cdef inline bint attempt(PhaseSync* sync, Py_ssize_t piece, piece_t run, void* context) noexcept nogil:
    """Do a piece of the current phase, unless it has been started."""
    cdef Py_ssize_t* started = sync.counters + 2 * piece * sync.spacing
    if load_acquire(started) >= sync.phase:
        return False
    if not swap_if(started, sync.phase - 1, sync.phase):
        return False
    run(context, piece)
    store_release(started + sync.spacing, sync.phase)
    return True


cdef inline void take_pieces(PhaseSync* sync, piece_t run, void* context, bint descending) noexcept nogil:
    """This member's pieces in order, and then the others' from the end that their owners reach last."""
    cdef Py_ssize_t i, turn, first, share = sync.share
    for turn in range(sync.size if share > 1 else 1):
        first = (sync.place + turn) % sync.size * share
        for i in range(share):
            if not attempt(sync, first + (share - 1 - i if descending == (turn == 0) else i), run, context):
                break


cdef inline void run_phase(PhaseSync* sync, piece_t run, void* context, bint descending) noexcept nogil:
    """Return once every piece of the next phase is finished, and what they wrote can be read."""
    cdef Py_ssize_t piece, spins = 0
    cdef Py_ssize_t patience = 0 if sync.helped or sync.share > 1 else SPINS_BEFORE_HELPING
    cdef bint tried
    if sync.size == 1:
        run(context, 0)
        return
    sync.phase += 1
    sync.helped = False
    take_pieces(sync, run, context, descending)
    for piece in range(sync.size * sync.share):
        tried = False
        while load_acquire(sync.counters + (2 * piece + 1) * sync.spacing) < sync.phase:
            if spins >= patience and not tried:
                tried = True
                sync.helped |= attempt(sync, piece, run, context)
            elif spins >= SPINS_BEFORE_SLEEPING:
                usleep(20)
            else:
                spins += 1
                spin_pause()
