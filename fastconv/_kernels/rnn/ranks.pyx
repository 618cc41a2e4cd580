"""The order in which a batch of sequences goes through the time loop.

A *token* is one step of one sample. Tokens are numbered step by step, and within a step by rank. A tape has one
record per sample for the initial state, and then one per token.
"""

from libc.stdint cimport int32_t
from libc.stdlib cimport qsort
from libc.string cimport memset

from fastconv._kernels.rnn.rank cimport Rank
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor

RANK_BYTES, INDEX_BYTES = sizeof(Rank), sizeof(Py_ssize_t)

cdef enum:
    CLEARED_BYTES = 1 << 20  # by one task

cdef struct Batch:
    Py_ssize_t steps, batch, span, spans

cdef struct Placing:
    Py_ssize_t steps, time_step, sample_step
    bint reverse, in_tape


cdef int compare(const void* first, const void* second) noexcept nogil:
    cdef Rank a = (<const Rank*>first)[0], b = (<const Rank*>second)[0]
    if a.length != b.length:
        return -1 if a.length > b.length else 1
    return (a.sample > b.sample) - (a.sample < b.sample)


cdef void sort_samples(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const Batch* sizes = <const Batch*>params
    cdef const double* lengths = <const double*>args[0].data
    cdef Rank* ranks = <Rank*>args[1].data
    cdef Py_ssize_t sample
    cdef bint fits, any_wrong = False
    for sample in range(sizes.batch):
        fits = 0 <= lengths[sample] <= sizes.steps
        any_wrong |= not fits
        ranks[sample] = Rank(<Py_ssize_t>lengths[sample] if fits else 0, sample)
    (<int32_t*>args[2].data)[0] = any_wrong
    qsort(ranks, sizes.batch, sizeof(Rank), compare)


cdef void count_tokens(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const Batch* sizes = <const Batch*>params
    cdef const Rank* ranks = <const Rank*>args[0].data
    cdef Py_ssize_t* starts = <Py_ssize_t*>args[1].data
    cdef Py_ssize_t* edges = <Py_ssize_t*>args[2].data
    cdef Py_ssize_t i, rows = sizes.batch, first = sizes.steps if ranks == NULL else ranks[0].length
    starts[0], starts[1] = 0, rows
    for i in range(sizes.steps):
        while ranks != NULL and rows > 0 and ranks[rows - 1].length <= i:
            rows -= 1
        starts[i + 2] = starts[i + 1] + rows
    for i in range(0 if edges == NULL else sizes.spans + 1):
        edges[i] = first
        while first > 0 and starts[edges[i] + 1] - starts[first] <= sizes.span * sizes.batch:
            first -= 1


cdef void place_tokens(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef Placing how = (<const Placing*>params)[0]
    cdef const Rank* ranks = <const Rank*>args[0].data
    cdef const Py_ssize_t* starts = <const Py_ssize_t*>args[1].data
    cdef Py_ssize_t* places = <Py_ssize_t*>args[2].data
    cdef Py_ssize_t step, rank
    cdef Rank own
    for step in range(how.steps):
        for rank in range(starts[step + 2] - starts[step + 1]):
            own = Rank(how.steps, rank) if ranks == NULL else ranks[rank]
            if how.in_tape:
                places[0] = (starts[step + 1 - how.reverse] + rank) * how.time_step
            else:
                places[0] = (own.length - 1 - step if how.reverse else step) * how.time_step
                places[0] += own.sample * how.sample_step
            places += 1


cdef void clear_bytes(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef Py_ssize_t first = task * CLEARED_BYTES
    memset(args[0].data + first, 0, min(<Py_ssize_t>CLEARED_BYTES, (<const Py_ssize_t*>params)[0] - first))


def clear(size):
    """The kernel and its tasks, for zeroing a dense sequence of `size` bytes before its tokens are added to it."""
    cdef Kernel kernel = new_kernel(clear_bytes, NULL, sizeof(Py_ssize_t))
    kernel.put(<Py_ssize_t*>kernel.data, size)
    return kernel, size // CLEARED_BYTES + 1


cdef Kernel sized(Kernel kernel, steps, batch):
    kernel.put(&(<Batch*>kernel.data).steps, steps)
    kernel.put(&(<Batch*>kernel.data).batch, batch)
    return kernel


def rank(steps, batch):
    """Args: dense float64 lengths; the ranks, which it sets; and an int32, which says if a length is out of range."""
    return sized(new_kernel(sort_samples, NULL, sizeof(Batch)), steps, batch)


def count(steps, batch, span, spans):
    """Args: the ranks or None; then the starts, and the spans' edges or None, which it sets.

    The starts are the first record of each step from -1 to `steps`. The ``spans + 1`` edges cut the steps, from
    the last, into runs with no more tokens than `span` full steps have. Any that are not needed are 0.
    """
    cdef Kernel kernel = sized(new_kernel(count_tokens, NULL, sizeof(Batch)), steps, batch)
    kernel.put(&(<Batch*>kernel.data).span, span)
    kernel.put(&(<Batch*>kernel.data).spans, spans)
    return kernel


def place(steps, time_step, sample_step, bint reverse):
    """Args: the ranks or None; the starts; and each token's offset in a sequence with these strides, which it sets.

    With no `sample_step` it is the offset in a tape of the token's record, or with `reverse` of the one before.
    """
    cdef Kernel kernel = new_kernel(place_tokens, NULL, sizeof(Placing))
    cdef Placing* how = <Placing*>kernel.data
    how.reverse, how.in_tape = reverse, sample_step is None
    kernel.put(&how.steps, steps)
    kernel.put(&how.time_step, time_step)
    kernel.put(&how.sample_step, 0 if how.in_tape else sample_step)
    return kernel
