# Walks the groups in a box whose channels count units of a few output channels.

from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.tensor cimport CHANNEL, Box, ceil_div

# `outputs` counts y's own channels, all of one group.
ctypedef void (*group_t)(const Call* call, const Box* outputs, Py_ssize_t group, char* scratch) noexcept nogil


cdef inline void each_group(group_t run, const Call* call, const Box* box, Py_ssize_t out_channels, Py_ssize_t unit,
                            char* scratch) noexcept nogil:
    """A group has `out_channels`, and starts a new unit."""
    cdef Py_ssize_t units = ceil_div(out_channels, unit)
    cdef Py_ssize_t group, first, last, end = box.start[CHANNEL] + box.count[CHANNEL]
    cdef Box outputs = box[0]
    for group in range(box.start[CHANNEL] // units, ceil_div(end, units)):
        first = max(0, box.start[CHANNEL] - group * units) * unit
        last = min(out_channels, (end - group * units) * unit)
        outputs.start[CHANNEL], outputs.count[CHANNEL] = group * out_channels + first, last - first
        run(call, &outputs, group, scratch)
