"""Long convolutions of which `scipy.signal` would transform an array in single precision. These take double.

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
_LENGTHS = {1: (2048, 8), 2: (256, 8), 3: (64, 6)}
#: What a task takes, unless its blocks are larger. SciPy's vectors run across several lines at once.
_TASK_ELEMENTS = 1 << 17
#: With fewer blocks than this, their overlap costs more than the cache saves.
_LEAST_BLOCKS = 4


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


def _blocks(w: Array, kept: list[range]) -> tuple[list[int], list[int]]:
    """The axes that are convolved, and a block's length along each."""
    axes = [axis for axis, taps in enumerate(w.shape) if taps > 1]
    return axes, [_length(len(kept[axis]), w.shape[axis], len(axes)) for axis in axes]


def has_few_blocks(x: Array, w: Array, kept: list[range]) -> bool:
    return prod(_blocks(w, kept)[1]) * _LEAST_BLOCKS > x.size


def overlap_save(x: Array, w: Array, kept: list[range], dtype: DType) -> Array:
    """The `kept` part of the full convolution."""
    axes, lengths = _blocks(w, kept)
    wide = np.promote_types(dtype, np.float64)
    forward, backward = (
        (scipy.fft.fftn, scipy.fft.ifftn) if dtype.kind == "c" else (scipy.fft.rfftn, scipy.fft.irfftn)
    )
    tile, lines = [1] * x.ndim, max(1, _TASK_ELEMENTS // prod(lengths))
    for axis, length in zip(axes, lengths, strict=True):
        tile[axis] = length - w.shape[axis] + 1
    for axis in reversed([axis for axis in range(x.ndim) if axis not in axes]):
        tile[axis] = min(lines, x.shape[axis])
        lines //= tile[axis]
    # A task takes several blocks along the last convolved axis. They get an axis of their own, in front.
    last, step = axes[-1], tile[axes[-1]]
    tile[last] *= min(lines, ceil_div(len(kept[last]), step))
    corners = list(product(*(range(0, len(part), size) for part, size in zip(kept, tile, strict=True))))
    y, threads = np.empty(tuple(map(len, kept)), dtype), thread_count(None)
    spectrum, shifted = forward(w.astype(wide), lengths, axes, workers=threads), [axis + 1 for axis in axes]
    valid = (slice(None), *(slice(taps - 1, None) for taps in w.shape))

    def convolve_tile(index: int) -> None:
        corner = corners[index]
        starts = [part.start + at - taps + 1 for part, at, taps in zip(kept, corner, w.shape, strict=True)]
        window = _window(x, starts, [size + taps - 1 for size, taps in zip(tile, w.shape, strict=True)], wide)
        blocks = sliding_window_view(window, lengths[-1], last).swapaxes(last, -1)[..., ::step]
        spectra = forward(np.moveaxis(blocks, -1, 0), None, shifted)
        with np.errstate(all="ignore"):
            spectra *= spectrum
        results = backward(spectra, lengths, shifted, overwrite_x=True)[valid]
        target = y[tuple(slice(at, at + size) for at, size in zip(corner, tile, strict=True))]
        for first, result in zip(range(0, target.shape[last], step), results, strict=False):
            part = target[(*[slice(None)] * last, slice(first, first + step))]
            with np.errstate(over="ignore"):
                part[...] = result[tuple(map(slice, part.shape))]

    parallel_for(convolve_tile, len(corners), threads, threads, False)
    return y
