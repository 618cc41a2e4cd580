"""The order in which a batch of sequences goes through the time loop."""

import numpy as np

from fastconv._kernels.runtime.arrays cimport address_of

cdef object np_empty = np.empty, index_type = np.dtype(np.intp)


cdef Py_ssize_t* indices_of(object array) except? NULL:
    return NULL if array is None else <Py_ssize_t*>address_of(array)


cdef class Ranks:
    """Samples ranked by length, longest first. A *token* is one step of one sample.

    Tokens are numbered step by step, and within a step by rank. A tape has one record per sample for the
    initial state, and then one per token. `given` holds lengths that are in range, or is None.
    """

    cdef readonly object order, lengths
    cdef readonly Py_ssize_t batch, longest, tokens
    cdef object known_starts

    def __init__(self, given, Py_ssize_t steps, Py_ssize_t batch):
        cdef const Py_ssize_t* lengths
        cdef Py_ssize_t rank
        self.batch, self.longest, self.tokens = batch, steps, steps * batch
        if given is not None and batch > 0:
            self.order = np.argsort(-given, kind="stable")
            self.lengths = given[self.order].astype(index_type)
            lengths = indices_of(self.lengths)
            self.longest, self.tokens = lengths[0], 0
            for rank in range(batch):
                self.tokens += lengths[rank]

    @property
    def starts(self):
        """The first record of each step from -1 on, and the number of records."""
        if self.known_starts is not None:
            return self.known_starts
        result = np_empty(self.longest + 2, index_type)
        cdef Py_ssize_t* starts = indices_of(result)
        cdef const Py_ssize_t* lengths = indices_of(self.lengths)
        cdef Py_ssize_t step, rows = self.batch
        starts[0], starts[1] = 0, rows
        for step in range(self.longest):
            while lengths != NULL and lengths[rows - 1] <= step:
                rows -= 1
            starts[step + 2] = starts[step + 1] + rows
        self.known_starts = result
        return result

    def spans(self, Py_ssize_t most_tokens):
        """Cut the steps into runs of so many tokens at most, the last run first. There is always one.

        Each is its first step, the step after its last, and the slice of its tokens.
        """
        cdef const Py_ssize_t* starts = indices_of(self.starts)
        cdef Py_ssize_t last, first = self.longest
        spans = []
        while first > 0 or not spans:
            last, first = first, max(0, first - 1)
            while first > 0 and starts[last + 1] - starts[first] <= most_tokens:
                first -= 1
            spans.append((first, last, slice(starts[first + 1] - self.batch, starts[last + 1] - self.batch)))
        return spans

    def places(self, Py_ssize_t time_step, Py_ssize_t sample_step, bint reverse):
        """The offset of each token in a sequence that has these strides."""
        result = np_empty(self.tokens, index_type)
        cdef Py_ssize_t* places = indices_of(result)
        cdef const Py_ssize_t* starts = indices_of(self.starts)
        cdef const Py_ssize_t* order = indices_of(self.order)
        cdef const Py_ssize_t* lengths = indices_of(self.lengths)
        cdef Py_ssize_t step, rank, sample, length, token = 0
        for step in range(self.longest):
            for rank in range(starts[step + 2] - starts[step + 1]):
                sample, length = rank, self.longest
                if order != NULL:
                    sample, length = order[rank], lengths[rank]
                places[token] = (length - 1 - step if reverse else step) * time_step + sample * sample_step
                token += 1
        return result

    def records(self, Py_ssize_t record_step, bint previous):
        """The offset in a tape of each token's record, or of the record of the step before."""
        result = np_empty(self.tokens, index_type)
        cdef Py_ssize_t* places = indices_of(result)
        cdef const Py_ssize_t* starts = indices_of(self.starts)
        cdef Py_ssize_t step, rank, token = 0
        for step in range(self.longest):
            for rank in range(starts[step + 2] - starts[step + 1]):
                places[token] = (starts[step + 1 - previous] + rank) * record_step
                token += 1
        return result
