# variants: float64
"""Upsampling, an FIR filter and downsampling at once: y[m] is the sum of h[m * down + shift - n * up] * x[n].

x and y are (signals, samples, channels). Outputs that lie `up` apart share their weights, and their inputs lie
`down` apart. So a box's input is dealt out to `down` lines, and vectors run along those.
"""

from libc.string cimport memset

from fastconv._kernels.filters.cells cimport Strided
from fastconv._kernels.filters.doubles cimport read_doubles, write_doubles
from fastconv._kernels.filters.products cimport SUM_TILE, weigh_compensated, weigh_plainly
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor, ceil_div
from fastconv._kernels.simd cimport LANES

cdef enum:
    X, Y, H

cdef struct Blocks:
    # `_heuristics.filters.polyphase.Blocks`
    Py_ssize_t periods, channels, pitch, table_bytes

cdef struct Params:
    Py_ssize_t inputs, outputs, channels
    Py_ssize_t up, down, shift, taps, chain
    Blocks blocks


cdef inline Strided cells_of(const Tensor* tensor, Py_ssize_t signal, Py_ssize_t sample, Py_ssize_t channel,
                             Py_ssize_t stride) noexcept nogil:
    cdef Strided place
    place.data = tensor.data + signal * tensor.step[0] + sample * tensor.step[1] + channel * tensor.step[2]
    place.column_step, place.channel_step = stride * tensor.step[1], tensor.step[2]
    return place


cdef void task(const void* given, const Tensor* args, Py_ssize_t index, const Worker* worker) noexcept nogil:
    """A box is some periods of `up` outputs, of some channels."""
    cdef const Params* params = <const Params*>given
    cdef Py_ssize_t up = params.up, down = params.down, pitch = params.blocks.pitch
    cdef Py_ssize_t groups = ceil_div(params.channels, params.blocks.channels)
    cdef Py_ssize_t boxes = ceil_div(params.outputs, params.blocks.periods * up)
    cdef Py_ssize_t channel = index % groups * params.blocks.channels, signal = index // groups // boxes
    cdef Py_ssize_t period = index // groups % boxes * params.blocks.periods
    cdef Py_ssize_t channels = min(params.blocks.channels, params.channels - channel)
    cdef Py_ssize_t outputs = min(params.blocks.periods * up, params.outputs - period * up)
    cdef Py_ssize_t longest = ceil_div(params.taps, up)
    cdef Py_ssize_t columns = ceil_div(outputs, up) + ceil_div(longest, down)
    cdef Py_ssize_t origin = period * down + params.shift // up - (longest - 1)
    cdef const double** rows = <const double**>worker.scratch
    cdef double* w = <double*>(rows + longest)
    cdef char* raw = worker.scratch + params.blocks.table_bytes
    cdef char* result = raw + pitch
    cdef char* lines = result + pitch
    cdef Py_ssize_t i, tap, taps, low, high, time, line, column, cell = 8 * channels
    for i in range(down):
        low = min(columns, ceil_div(max(0, -origin - i), down))
        high = max(low, min(columns, ceil_div(max(0, params.inputs - origin - i), down)))
        memset(lines + i * pitch, 0, low * cell)
        if low < high:
            read_doubles(args[<int>X].kind, cells_of(&args[<int>X], signal, origin + i + low * down, channel, down),
                         high - low, channels, raw, lines + i * pitch + low * cell)
        memset(lines + i * pitch + high * cell, 0, (columns - high) * cell + 8 * SUM_TILE * LANES)
    for i in range(min(up, outputs)):
        time = i * down + params.shift % up
        taps = ceil_div(max(0, params.taps - time % up), up)
        line, column = (time // up + longest - 1) % down, (time // up + longest - 1) // down
        for tap in range(taps):  # the oldest sample comes first, as in SciPy
            rows[taps - 1 - tap] = <const double*>(lines + line * pitch + column * cell)
            w[taps - 1 - tap] = (<const double*>args[<int>H].data)[time % up + tap * up]
            line, column = (line - 1, column) if line else (down - 1, column - 1)
        high = ceil_div(outputs - i, up)
        if taps > params.chain or taps == 0:
            weigh_compensated(rows, w, taps, params.chain, high * channels, <double*>result)
        else:
            weigh_plainly(1, rows, w, taps, high * channels, <double*>result, 0)
        write_doubles(args[<int>Y].kind, result, high, channels, raw,
                      cells_of(&args[<int>Y], signal, period * up + i, channel, up))


def polyphase(inputs, outputs, channels, up, down, shift, taps, chain, Blocks blocks):
    cdef Kernel kernel = new_kernel(task, NULL, sizeof(Params))
    cdef Params* params = <Params*>kernel.data
    kernel.put(&params.inputs, inputs)
    kernel.put(&params.outputs, outputs)
    kernel.put(&params.channels, channels)
    params.up, params.down, params.shift, params.taps, params.blocks = up, down, shift, taps, blocks
    params.chain = chain
    return kernel
