# variants: float32 float64
"""Depthwise and small-group forward convolution with lanes along channels: brings a box to a tile."""

from fastconv._kernels.conv.groups cimport Groups, spread_groups
from fastconv._kernels.conv.vectors cimport DepthwiseTiles, Vectors
from fastconv._kernels.primitives.copy cimport channels_last, has_lanes, window_over
from fastconv._kernels.primitives.epilogue cimport epilogue_of, writes_directly
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.boxes cimport Call
from fastconv._kernels.runtime.linking cimport fill_table, siblings
from fastconv._kernels.runtime.partition cimport box_kernel
from fastconv._kernels.runtime.tensor cimport CHANNEL, DEPTH, Box, Tensor, ceil_div, moved, round_up
from fastconv._kernels.runtime.window cimport ZEROS, Window, count_taps, region_of
from fastconv._kernels.simd cimport LANES, REAL_BYTES, real

cdef Primitives primitives = primitives_of(__name__)
cdef DepthwiseTiles tiles
fill_table(&tiles, "DepthwiseTiles", siblings(__name__, ("conv/depthwise_slid", "conv/depthwise_rolled")))

cdef struct DepthwiseParams:
    Groups groups
    int chunk                                # taps in a chunk of the sliding tile (1: single taps); 0: roll
    int tile                                 # outputs in a tile: along a row if it slides, else down a column
    Py_ssize_t sweep                         # vectors that go through all rows before the next ones do
    bint in_place                            # x may be read where it is
    Py_ssize_t pitch, spread_pitch           # elements to a pixel of `staged` and of `spread`
    Py_ssize_t staged, spread, sums, tables  # byte offsets in scratch


cdef Tensor fetch(const Call* call, const Box* outputs, Box* region, char* scratch) noexcept nogil:
    """The input of a box, with a vector of channels for each vector of outputs.

    Zero padding is cut from `region`, which the result starts at.
    """
    cdef const DepthwiseParams* job = <const DepthwiseParams*>call.job
    cdef const Groups* groups = &job.groups
    cdef Py_ssize_t first = outputs.start[CHANNEL], end = first + outputs.count[CHANNEL], last
    cdef bint inside = True
    cdef Window window
    cdef Tensor x
    cdef int i
    region[0] = region_of(call.window, outputs)
    region.start[CHANNEL] = first // groups.out_channels * groups.in_channels
    region.count[CHANNEL] = ceil_div(end, groups.out_channels) * groups.in_channels - region.start[CHANNEL]
    for i in range(3):
        last = region.start[DEPTH + i] + region.count[DEPTH + i]
        if call.window.mode == ZEROS:
            region.start[DEPTH + i] = max(0, region.start[DEPTH + i])
            region.count[DEPTH + i] = max(0, min(last, call.window.axis[i].size) - region.start[DEPTH + i])
        else:
            inside &= region.start[DEPTH + i] >= 0 and last <= call.window.axis[i].size
    if job.in_place and inside and has_lanes(&call.x, CHANNEL, region.count[CHANNEL]):
        x = moved(&call.x, region.start)
    else:
        x = channels_last(<real*>(scratch + job.staged), region.count, job.pitch)
        window = window_over(call.window, &x)
        primitives.stage(<real*>x.data, &call.x, &window, region, NULL)
    if job.spread_pitch:
        spread_groups(groups, &x, region.count, first, end, <real*>(scratch + job.spread), job.spread_pitch)
        x = channels_last(<real*>(scratch + job.spread), region.count, job.spread_pitch)
    return x


cdef void block(const Call* call, const Box* box, char* scratch) noexcept nogil:
    """The box counts whole vectors; the last box takes the rest."""
    cdef const DepthwiseParams* job = <const DepthwiseParams*>call.job
    cdef Vectors v
    v.outputs = box[0]
    v.outputs.start[CHANNEL] *= LANES
    v.outputs.count[CHANNEL] *= LANES
    if job.groups.channels - v.outputs.start[CHANNEL] - v.outputs.count[CHANNEL] < LANES:
        v.outputs.count[CHANNEL] = job.groups.channels - v.outputs.start[CHANNEL]
    cdef Py_ssize_t channels = v.outputs.count[CHANNEL], left = ceil_div(channels, LANES), i
    cdef Tensor x = fetch(call, &v.outputs, &v.region, scratch), sums = moved(&call.y, v.outputs.start)
    if channels < LANES or not writes_directly(call, CHANNEL, channels):
        sums = channels_last(<real*>(scratch + job.sums), v.outputs.count, round_up(channels, LANES))
    v.window, v.x, v.sums = window_over(call.window, &x), <real*>x.data, sums
    v.epilogue = epilogue_of(call, &v.outputs, CHANNEL if channels >= LANES else -1)
    v.tile, v.chunk, v.w_step = job.tile, job.chunk, job.groups.in_channels * count_taps(call.window) * LANES
    v.w = <const real*>call.weights + box.start[CHANNEL] * v.w_step
    v.bias = NULL if call.bias == NULL else <real*>call.bias + v.outputs.start[CHANNEL]
    v.inputs = job.groups.in_channels if job.spread_pitch else 1
    v.turns = 1 if job.spread_pitch else job.groups.in_channels
    for i in range(LANES):
        v.rotation[i] = (i & -v.turns) | ((i - 1) & (v.turns - 1))
    while left:
        v.count = min(job.sweep, left)
        left -= v.count
        v.y_back = -channels & (LANES - 1) if channels > LANES and not left else 0
        v.x_back = 0 if job.spread_pitch else v.y_back
        (tiles.slide if job.chunk else tiles.roll)(&v, <Py_ssize_t*>(scratch + job.tables))
        v.x += v.count * v.inputs * LANES
        v.w += v.count * v.w_step
        v.sums.data += v.count * LANES * REAL_BYTES
        if v.bias != NULL:
            v.bias += v.count * LANES
        if v.epilogue.addend.data != NULL:
            v.epilogue.addend.data += v.count * LANES * REAL_BYTES
    primitives.epilogue(call, &v.outputs, &sums, v.epilogue.done)


def channel_lanes(DepthwiseParams job):
    return box_kernel(block, &job, sizeof(DepthwiseParams))
