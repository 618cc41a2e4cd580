# variants: float32
"""Makes the tables of requantize.pxd: first what the weights alone settle, and then, in each call, the rest."""

from libc.math cimport INFINITY, fabs, rint
from libc.stdint cimport INT32_MAX, int32_t, uint32_t

from fastconv._kernels.int8.requantize cimport BYTES, EXACT, OVERHANG, QUANTIZED, REALS, SATURATED, Requantization
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor

cdef struct Scaling:
    Py_ssize_t lanes     # of all the packed weights
    Py_ssize_t channels  # of a row of the tables
    Py_ssize_t entries   # of all rows
    double largest_sum
    bint counts_steps    # the bias is in units of x.scale * w.scale
    bint is_exact        # y is int32
    bint may_fuse        # y is bytes, and only clips come before the rounding
    Py_ssize_t clips
    int x_flip, x_shift  # the latter takes a value of x to the tile's term
    int y_least

cdef struct Gathering:
    Scaling scaling
    const Py_ssize_t* lane_channels
    const Py_ssize_t* entry_channels
    Py_ssize_t scale_count

cdef struct Bounds:
    # No result is further from zero than `gain * x.scale + bias`.
    double gain, bias
    bint has_offsets

cdef struct Constants:
    # They lie in this order.
    Bounds* bounds
    double* scales  # of each entry
    double* offsets
    int32_t* starts  # of each lane

#: Bytes of a `Requantization`, and entries of a row beyond its channels.
HEADER_BYTES, ROW_OVERHANG = sizeof(Requantization), <int>OVERHANG


cdef inline Constants constants_at(const Scaling* scaling, char* data) noexcept nogil:
    cdef double* scales = <double*>(<Bounds*>data + 1)
    return Constants(<Bounds*>data, scales, scales + scaling.entries, <int32_t*>(scales + 2 * scaling.entries))


def constants_bytes(Scaling scaling):
    return sizeof(Bounds) + 2 * scaling.entries * sizeof(double) + scaling.lanes * sizeof(int32_t)


cdef inline double number(const Tensor* arg) noexcept nogil:
    return (<const double*>arg.data)[0]


cdef inline bint starts_sum(const Scaling* scaling, double bias) noexcept nogil:
    """A bias that could take a sum past the range of int32 is added later."""
    return scaling.counts_steps and fabs(bias) + scaling.largest_sum <= INT32_MAX


cdef void gather_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef const Gathering* gathering = <const Gathering*>params
    cdef const Scaling* scaling = &gathering.scaling
    cdef const double* scales = <const double*>args[0].data
    cdef const double* biases = <const double*>args[1].data
    cdef Constants constants = constants_at(scaling, args[2].data)
    cdef Bounds bounds = Bounds(0, 0, False)
    cdef Py_ssize_t i, channel
    cdef double bias, scale, late
    for i in range(scaling.lanes):
        bias = 0 if biases == NULL else biases[gathering.lane_channels[i]]
        constants.starts[i] = <int32_t>bias if starts_sum(scaling, bias) else 0
    for i in range(scaling.entries):
        channel = gathering.entry_channels[i]
        bias = 0 if biases == NULL else biases[channel]
        scale = scales[channel if channel < gathering.scale_count else channel % gathering.scale_count]
        late = 0 if starts_sum(scaling, bias) else bias
        constants.scales[i] = scale
        constants.offsets[i] = late * scale if scaling.counts_steps and not scaling.is_exact else late
        bounds.has_offsets |= late != 0
        bounds.gain = max(bounds.gain, (scaling.largest_sum + (fabs(bias) if scaling.counts_steps else 0)) * scale)
        if not scaling.counts_steps:
            bounds.bias = max(bounds.bias, fabs(bias)) if bias == bias else INFINITY
    constants.bounds[0] = bounds


def gather(Scaling scaling, const Py_ssize_t[::1] lane_channels, const Py_ssize_t[::1] entry_channels,
           Py_ssize_t scale_count):
    """Its args are the scales of w, which repeat, and the bias or none, both dense float64; and the constants."""
    cdef Gathering gathering = Gathering(scaling, &lane_channels[0], &entry_channels[0], scale_count)
    cdef Kernel kernel = new_kernel(gather_task, &gathering, sizeof(Gathering))
    kernel.keep += [lane_channels.base, entry_channels.base]
    return kernel


cdef enum:
    # The args of `tables`. The bounds of each clip follow.
    CONSTANTS, LANE_SUMS, X_SCALE, X_ZERO, Y_SCALE, Y_ZERO, HEADER, STARTS, MULTIPLIERS, OFFSETS, CLIPS


cdef inline int32_t byte_of(double bound, double scale, int zero) noexcept nogil:
    return <int32_t>rint(min(max(bound / scale, <double>-zero), <double>(255 - zero))) + zero


cdef void fuse_clips(const Scaling* scaling, const Tensor* args, Requantization* header) noexcept nogil:
    cdef double low = -INFINITY, high = INFINITY, least, most, scale = number(&args[<int>Y_SCALE])
    cdef Py_ssize_t i
    for i in range(scaling.clips):
        least, most = number(&args[CLIPS + 2 * i]), number(&args[CLIPS + 2 * i + 1])
        low, high = min(max(low, least), most), min(max(high, least), most)
    header.mode = BYTES
    header.low, header.high = byte_of(low, scale, header.y_zero), byte_of(high, scale, header.y_zero)


cdef void scale_row(float* target, const double* source, Py_ssize_t count, double factor) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        target[i] = <float>(source[i] * factor)


cdef void tables_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    """Padding is staged as the zero point, so one sum of each lane's weights cancels it everywhere."""
    cdef Scaling scaling = (<const Scaling*>params)[0]
    cdef Constants constants = constants_at(&scaling, args[<int>CONSTANTS].data)
    cdef Requantization* header = <Requantization*>args[<int>HEADER].data
    cdef const uint32_t* sums = <const uint32_t*>args[<int>LANE_SUMS].data
    cdef uint32_t* starts = <uint32_t*>args[<int>STARTS].data
    cdef double x_scale = number(&args[<int>X_SCALE]), y_scale, divisor = 1
    cdef Py_ssize_t i
    cdef int32_t x_zero = <int32_t>number(&args[<int>X_ZERO])
    cdef uint32_t zero = x_zero + scaling.x_shift
    header[0] = Requantization(REALS, scaling.channels, x_zero, scaling.x_flip, 0, 0, 255, 1)
    for i in range(scaling.lanes):
        starts[i] = <uint32_t>constants.starts[i] - sums[i] * zero
    if scaling.is_exact:
        header.mode = SATURATED if constants.bounds.has_offsets else EXACT
        for i in range(scaling.entries):
            (<int32_t*>args[<int>OFFSETS].data)[i] = <int32_t>constants.offsets[i]
        return
    if args[<int>Y_SCALE].data != NULL:
        y_scale = number(&args[<int>Y_SCALE])
        header.mode, header.factor = QUANTIZED, <float>(1 / y_scale)
        header.y_zero = <int32_t>number(&args[<int>Y_ZERO]) - scaling.y_least
        # Rounding in one step goes through int32.
        if scaling.may_fuse and constants.bounds.gain * x_scale + constants.bounds.bias < (1 << 30) * y_scale:
            fuse_clips(&scaling, args, header)
            divisor = y_scale
    scale_row(<float*>args[<int>MULTIPLIERS].data, constants.scales, scaling.entries, x_scale / divisor)
    scale_row(<float*>args[<int>OFFSETS].data, constants.offsets, scaling.entries,
              (x_scale if scaling.counts_steps else 1) / divisor)


def tables(Scaling scaling, constants, lane_sums, x_numbers, y_numbers, header, starts, multipliers, offsets, bounds):
    """The kernel and its args. `x_numbers` are a scale and a zero point, as are `y_numbers` unless they are None."""
    args = [constants, lane_sums, *x_numbers, *y_numbers, header, starts, multipliers, offsets, *bounds]
    return new_kernel(tables_task, &scaling, sizeof(Scaling)), args
