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

cdef struct Post:
    # The last phase in which one piece was started, and finished. Both begin as 0. They lie on separate
    # cache lines, so that waiting for the second does not slow the owner's claim of the first.
    Py_ssize_t started
    char gap[120]
    Py_ssize_t finished
    char filler[120]

cdef struct Member:
    Post* posts  # shared by the crew, one per piece
    Py_ssize_t size, place, share, phase
    bint helped  # in the last phase: somebody is absent, and not worth waiting for

ctypedef void (*piece_t)(void* context, Py_ssize_t piece) noexcept nogil


cdef inline bint attempt(Member* member, Py_ssize_t piece, piece_t run, void* context) noexcept nogil:
    """Do a piece of the current phase, unless it has been started."""
    cdef Post* post = member.posts + piece
    if load_acquire(&post.started) >= member.phase:
        return False
    if not swap_if(&post.started, member.phase - 1, member.phase):
        return False
    run(context, piece)
    store_release(&post.finished, member.phase)
    return True


cdef inline void take_pieces(Member* member, piece_t run, void* context, bint descending) noexcept nogil:
    """This member's pieces in order, and then the others' from the end that their owners reach last."""
    cdef Py_ssize_t i, turn, first, share = member.share
    for turn in range(member.size if share > 1 else 1):
        first = (member.place + turn) % member.size * share
        for i in range(share):
            if not attempt(member, first + (share - 1 - i if descending == (turn == 0) else i), run, context):
                break


cdef inline void run_phase(Member* member, piece_t run, void* context, bint descending) noexcept nogil:
    """Return once every piece of the next phase is finished, and what they wrote can be read."""
    cdef Py_ssize_t piece, spins = 0
    cdef Py_ssize_t patience = 0 if member.helped or member.share > 1 else SPINS_BEFORE_HELPING
    cdef bint tried
    if member.size == 1:
        run(context, 0)
        return
    member.phase += 1
    member.helped = False
    take_pieces(member, run, context, descending)
    for piece in range(member.size * member.share):
        tried = False
        while load_acquire(&member.posts[piece].finished) < member.phase:
            if spins >= patience and not tried:
                tried = True
                member.helped |= attempt(member, piece, run, context)
            elif spins >= SPINS_BEFORE_SLEEPING:
                usleep(20)
            else:
                spins += 1
                spin_pause()
