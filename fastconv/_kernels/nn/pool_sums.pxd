# Reduces the windows of pools: maxima, their places, and sums whose error does not grow with the window.

from libc.math cimport INFINITY

from fastconv._kernels.nn.pool_partials cimport RUN
from fastconv._kernels.primitives.copy cimport channels_last, copy_t, has_lanes
from fastconv._kernels.runtime.tensor cimport AXES, BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Tensor, ceil_div
from fastconv._kernels.runtime.window cimport Window
from fastconv._kernels.simd cimport LANES, at_least, is_nan, less, load_some, real, select, splat, vec

cdef extern from "<fenv.h>" nogil:
    enum:
        FE_OVERFLOW
    int fetestexcept(int flags)
    int feclearexcept(int flags)

cdef enum:
    CHAIN = 16  # terms that are added plainly, before their sum is set aside
    HEADROOM = 1 << 26  # divided by this, no sum of one box or one piece can overflow

cdef struct WindowCells:
    # The part of one window that is not padding.
    const char* first
    Py_ssize_t depth, height, width
    Py_ssize_t depth_step, height_step, width_step  # in bytes


cdef inline void set_steps(WindowCells* cells, const Window* window, const Tensor* x) noexcept nogil:
    cells.depth_step = x.step[DEPTH] * min(window.axis[0].dilation, window.axis[0].size)
    cells.height_step = x.step[HEIGHT] * min(window.axis[1].dilation, window.axis[1].size)
    cells.width_step = x.step[WIDTH] * min(window.axis[2].dilation, window.axis[2].size)


cdef inline bint overflowed() noexcept nogil:
    """Whether a result may have overflowed on this thread since it last asked. Data of inf or NaN is no cause."""
    if not fetestexcept(FE_OVERFLOW):
        return False
    feclearexcept(FE_OVERFLOW)
    return True


cdef inline vec neutral(bint largest) noexcept nogil:
    return splat(-INFINITY if largest else 0)


cdef inline vec joined(bint largest, vec total, vec value) noexcept nogil:
    return select(is_nan(value), value, at_least(total, value)) if largest else total + value


cdef inline void set_aside(vec* earlier, vec* recent) noexcept nogil:
    """Add `recent` to `earlier`, and leave in `recent` what rounding lost."""
    cdef vec total = earlier[0] + recent[0]
    cdef vec lost = recent[0] - (total - earlier[0])
    earlier[0], recent[0] = total, select(is_nan(lost), splat(0), lost)


cdef inline void contest_run(Py_ssize_t channels, const char* x, Py_ssize_t step, Py_ssize_t count, vec cell,
                             vec* best, vec* winner) noexcept nogil:
    """As in PyTorch, the first largest cell wins, or the last NaN. `cell` is the number of the first."""
    cdef Py_ssize_t i
    cdef vec value
    for i in range(count):
        value = load_some(<const real*>(x + i * step), channels)
        winner[0] = select(less(best[0], value) | is_nan(value), cell, winner[0])
        best[0] = joined(True, best[0], value)
        cell += splat(1)


cdef inline void sum_run(Py_ssize_t channels, const char* x, Py_ssize_t step, Py_ssize_t count, real scale,
                         vec* earlier, vec* recent) noexcept nogil:
    cdef Py_ssize_t chain, i
    cdef vec total
    for chain in range(ceil_div(count, CHAIN)):
        total = splat(0)
        for i in range(chain * CHAIN, min(count, (chain + 1) * CHAIN)):
            total += load_some(<const real*>(x + i * step), channels) * splat(scale)
        recent[0] += total
        set_aside(earlier, recent)


cdef inline Py_ssize_t count_runs(const WindowCells* cells) noexcept nogil:
    return cells.depth * cells.height * ceil_div(cells.width, RUN)


cdef inline const char* find_run(const WindowCells* cells, Py_ssize_t run, Py_ssize_t* cell,
                                 Py_ssize_t* count) noexcept nogil:
    """Where a run starts. `cell` gets the number of its first cell in the window, and `count` its length."""
    cdef Py_ssize_t runs = ceil_div(cells.width, RUN), row = run // runs, w = run % runs * RUN
    cell[0], count[0] = row * cells.width + w, min(<Py_ssize_t>RUN, cells.width - w)
    return (cells.first + row // cells.height * cells.depth_step + row % cells.height * cells.height_step
            + w * cells.width_step)


cdef inline vec reduce_runs(copy_t copy, bint largest, real scale, const Tensor* x, const WindowCells* cells,
                            Py_ssize_t channels, Py_ssize_t first, Py_ssize_t end, real* buffer,
                            vec* winner) noexcept nogil:
    """The maximum and its `winner`, or the sum times `scale`, of some runs of at most LANES channels.

    `x` may have any type and steps. `buffer` holds RUN vectors.
    """
    cdef Py_ssize_t count[AXES]
    cdef Py_ssize_t run, cell
    cdef Tensor source = x[0], staged
    cdef vec total = neutral(largest), recent = splat(0)
    count[BATCH] = count[DEPTH] = count[HEIGHT] = 1
    count[CHANNEL], source.step[WIDTH], winner[0] = channels, cells.width_step, splat(0)
    for run in range(first, end):
        source.data = <char*>find_run(cells, run, &cell, &count[WIDTH])
        staged = source
        if not has_lanes(x, CHANNEL, channels):
            staged = channels_last(buffer, count, LANES)
            copy(&staged, &source, count)
        if largest:
            contest_run(channels, staged.data, staged.step[WIDTH], count[WIDTH], splat(cell), &total, winner)
        else:
            sum_run(channels, staged.data, staged.step[WIDTH], count[WIDTH], scale, &total, &recent)
    return total if largest else total + recent
