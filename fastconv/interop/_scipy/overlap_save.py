"""Long convolutions in the precision of their result, as `scipy.signal.fftconvolve` makes them.

SciPy makes the transforms, of blocks that stay in cache, on fastconv's threads.
"""

from itertools import product
from math import prod

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from fastconv._core.dtypes import Array, DType
from fastconv._heuristics.threads import ceil_div
from fastconv._kernels.calls.callback import parallel_for
from fastconv._planner.target import thread_count

#: With one, two and more axes: a block's least length, and its length in kernels.
_LENGTHS = {1: (1024, 6), 2: (128, 5), 3: (32, 4)}
#: What a task takes, unless its blocks are larger. SciPy's vectors run across several lines at once.
_TASK_ELEMENTS, _LEAST_LINES = 1 << 15, 4


def _length(outputs: int, taps: int, rank: int) -> int:
    """Of a block along one axis. Blocks share the outputs evenly."""
    least, kernels = _LENGTHS[min(rank, 3)]
    blocks = ceil_div(outputs, max(least, kernels * taps) - taps + 1)
    wanted = ceil_div(outputs, blocks) + taps - 1
    if (
        blocks > 8
    ):  # their number can absorb the rounding, and powers of two are the quickest and most accurate
        return 1 << (wanted * 3 // 4).bit_length()
    return int(scipy.fft.next_fast_len(wanted, real=True))


def _window(x: Array, starts: list[int], shape: list[int], dtype: DType) -> Array:
    """Of x amid zeros."""
    inside = x[
        tuple(slice(max(0, start), max(0, start + size)) for start, size in zip(starts, shape, strict=True))
    ]
    if list(inside.shape) == shape:
        return inside.astype(dtype, copy=False)
    padded = np.zeros(shape, dtype)
    places = zip(starts, inside.shape, strict=True)
    padded[tuple(slice(max(0, -start), max(0, -start) + size) for start, size in places)] = inside
    return padded


def overlap_save(x: Array, w: Array, kept: list[range], dtype: DType) -> Array:
    """The `kept` part of the full convolution."""
    axes = [axis for axis, taps in enumerate(w.shape) if taps > 1]
    lengths = [_length(len(kept[axis]), w.shape[axis], len(axes)) for axis in axes]
    forward, backward = (
        (scipy.fft.fftn, scipy.fft.ifftn) if dtype.kind == "c" else (scipy.fft.rfftn, scipy.fft.irfftn)
    )
    tile, lines = [1] * x.ndim, max(_TASK_ELEMENTS // prod(lengths), _LEAST_LINES if len(axes) == 1 else 1)
    for axis, length in zip(axes, lengths, strict=True):
        tile[axis] = length - w.shape[axis] + 1
    for axis in reversed([axis for axis in range(x.ndim) if axis not in axes]):
        tile[axis] = min(lines, x.shape[axis])
        lines //= tile[axis]
    # A task takes several blocks along the last convolved axis. They get an axis of their own, in front.
    last, step = axes[-1], tile[axes[-1]]
    tile[last] *= min(lines, ceil_div(len(kept[last]), step))
    corners = list(product(*(range(0, len(part), size) for part, size in zip(kept, tile, strict=True))))
    y, threads, shifted = (
        np.empty(tuple(map(len, kept)), dtype),
        thread_count(None),
        [axis + 1 for axis in axes],
    )
    workers = threads if len(corners) == 1 else 1
    spectrum = forward(w.astype(dtype), lengths, axes, workers=threads)
    valid = (slice(None), *(slice(taps - 1, None) for taps in w.shape))

    def convolve_tile(index: int) -> None:
        corner = corners[index]
        starts = [part.start + at - taps + 1 for part, at, taps in zip(kept, corner, w.shape, strict=True)]
        window = _window(
            x, starts, [size + taps - 1 for size, taps in zip(tile, w.shape, strict=True)], dtype
        )
        blocks = sliding_window_view(window, lengths[-1], last).swapaxes(last, -1)[..., ::step]
        spectra = forward(np.moveaxis(blocks, -1, 0), None, shifted, workers=workers)
        with np.errstate(all="ignore"):
            spectra *= spectrum
        results = backward(spectra, lengths, shifted, overwrite_x=True, workers=workers)[valid]
        target = y[tuple(slice(at, at + size) for at, size in zip(corner, tile, strict=True))]
        for first, result in zip(range(0, target.shape[last], step), results, strict=False):
            part = target[(*[slice(None)] * last, slice(first, first + step))]
            part[...] = result[tuple(map(slice, part.shape))]

    parallel_for(convolve_tile, len(corners), threads, threads, False)
    return y
