# variants: float32 float64
"""Convolution, one run of one output row at a time, with nothing but the stack."""

from fastconv._kernels.conv.row_runs cimport RUN, GroupChannels, count_runs, read_tap, run_of
from fastconv._kernels.primitives.copy cimport planar
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport CHANNEL, WIDTH, Box, Tensor
from fastconv._kernels.runtime.window cimport count_taps
from fastconv._kernels.simd cimport real

cdef Primitives primitives = primitives_of(__name__)


cdef void forward_block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    """Weights are [output channel, channel, tap]."""
    cdef const GroupChannels* job = <const GroupChannels*>call.job
    cdef real values[RUN]
    cdef double sums[RUN]
    cdef Py_ssize_t taps = count_taps(call.window), terms = job.in_channels * taps, index, term, first, i
    cdef const real* w
    cdef Tensor result
    cdef Box run
    for index in range(count_runs(box)):
        run = run_of(box, index)
        w = <const real*>call.weights + run.start[CHANNEL] * terms
        first = run.start[CHANNEL] // job.out_channels * job.in_channels
        for i in range(run.count[WIDTH]):
            sums[i] = 0 if call.bias == NULL else (<const real*>call.bias)[run.start[CHANNEL]]
        for term in range(terms):
            read_tap(primitives.stage, values, &call.x, call.window, &run, first + term // taps, term % taps)
            for i in range(run.count[WIDTH]):
                sums[i] += w[term] * values[i]
        for i in range(run.count[WIDTH]):
            values[i] = <real>sums[i]
        result = planar(values, run.count, RUN)
        primitives.epilogue(call, &run, &result, 0)


def forward(GroupChannels job):
    return box_kernel(forward_block, &job, sizeof(GroupChannels))
