"""`scipy.signal`'s own transforms, on several threads.

In one precision, any other way to cut a convolution is less accurate on some inputs. These keep SciPy's bits.
"""

from collections.abc import Callable
from functools import partial
from math import ceil, e, prod
from typing import Any

import numpy as np
import scipy.fft
import scipy.special

from fastconv._core.dtypes import Array, DType
from fastconv._heuristics.threads import ceil_div, round_up
from fastconv._kernels.calls.callback import parallel_for
from fastconv._planner.target import thread_count

#: What a task takes, unless its blocks are larger.
_TASK_ELEMENTS = 1 << 16
#: SciPy's vectors run across lines, and hold this many bytes of their real parts.
_VECTOR_BYTES = 16


def _transforms(in1: Array, in2: Array) -> tuple[Any, Any]:
    is_complex = "c" in (in1.dtype.kind, in2.dtype.kind)
    return (scipy.fft.fft, scipy.fft.ifft) if is_complex else (scipy.fft.rfft, scipy.fft.irfft)


def on_threads(function: Callable[..., Array], *args: Any) -> Array:
    """SciPy deals the lines of each transform to its threads."""
    with scipy.fft.set_workers(thread_count(None)):
        return function(*args)


def fft_of_vectors(in1: Array, in2: Array, kept: range) -> Array:
    """`fftconvolve`, with its two forward transforms side by side."""
    (forward, backward), threads, spectra = _transforms(in1, in2), thread_count(None), [in1, in2]
    length = scipy.fft.next_fast_len(len(in1) + len(in2) - 1, forward is scipy.fft.rfft)

    def transform(i: int) -> None:
        spectra[i] = forward(spectra[i], length)

    parallel_for(transform, 2, threads, threads, False)
    with np.errstate(all="ignore"):
        spectra[0] *= spectra[1]
    full: Array = backward(spectra[0], length, overwrite_x=True)
    return full[kept.start : kept.stop].copy()


def _in_blocks(function: Callable[[tuple[slice, ...]], None], axis: int, size: int, elements: int) -> None:
    """Call it with the index of each block along an axis, of so many elements in all."""
    step, threads = round_up(ceil_div(_TASK_ELEMENTS * size, elements), 4), thread_count(None)

    def task(i: int) -> None:
        with np.errstate(all="ignore"):
            function((*[slice(None)] * axis, slice(i * step, (i + 1) * step)))

    parallel_for(task, ceil_div(size, step), threads, threads, False)


def fft_of_images(in1: Array, in2: Array, kept: list[range], axes: list[int], dtype: DType) -> Array:
    """`fftconvolve` of real arrays along several axes, in ascending order, with no transform of mere padding.

    Between the transforms along the last of them, all else is done to a few columns while they are in cache.
    """
    *lengths, width = (scipy.fft.next_fast_len(in1.shape[i] + in2.shape[i] - 1, True) for i in axes)
    (*others, last), columns, pair = axes, width // 2 + 1, np.promote_types(dtype, np.complex64)
    y, first = np.empty(tuple(map(len, kept)), dtype), axes[0]
    parts = [slice(part.start, part.stop) for part in kept]
    spectra = [np.empty((*a.shape[:last], columns, *a.shape[last + 1 :]), pair) for a in (in1, in2, y)]

    def along_rows(a: Array, spectrum: Array, rows: tuple[slice, ...]) -> None:
        spectrum[rows] = scipy.fft.rfft(a[rows], width, last)

    def along_columns(block: tuple[slice, ...]) -> None:
        product = np.multiply(*(scipy.fft.fftn(each[block], lengths, others) for each in spectra[:2]))
        full = scipy.fft.ifftn(product, None, others, "forward", overwrite_x=True)
        spectra[2][block] = full[(*parts[:last], slice(None), *parts[last + 1 :])]

    def back_along_rows(rows: tuple[slice, ...]) -> None:
        full = scipy.fft.irfft(spectra[2][rows], width, last, "forward")
        scale = dtype.type(np.longdouble(1) / (prod(lengths) * width))
        np.multiply(full[(*[slice(None)] * last, parts[last])], scale, y[rows])

    for a, spectrum in zip((in1, in2), spectra, strict=False):
        _in_blocks(partial(along_rows, a, spectrum), first, a.shape[first], 2 * spectrum.size)
    _in_blocks(along_columns, last, columns, 2 * max(each.size for each in spectra))
    _in_blocks(back_along_rows, first, y.shape[first], 2 * spectra[2].size)
    return y


def overlap_add_length(taps: int) -> int:
    """That of `oaconvolve`'s blocks: where the transforms' cost for each output is least."""
    best = -(taps - 1) * scipy.special.lambertw(-1 / (2 * e * (taps - 1)), -1).real
    return int(scipy.fft.next_fast_len(ceil(best)))


def overlap_add(in1: Array, in2: Array, kept: range, length: int) -> Array:
    """`oaconvolve` of vectors, a few blocks at a time. One is longer than a block."""
    (forward, backward), threads = _transforms(in1, in2), thread_count(None)
    x, w = (in1, in2) if len(in1) > len(in2) else (in2, in1)
    spectrum, overlap, step = forward(w, length), len(w) - 1, length - len(w) + 1
    lanes = _VECTOR_BYTES // spectrum.real.itemsize
    count, blocks = lanes * ceil_div(_TASK_ELEMENTS, lanes * length), ceil_div(len(x) + overlap, step)
    y = np.empty((blocks, step), np.result_type(spectrum.real if forward is scipy.fft.rfft else spectrum))
    tails = np.empty((ceil_div(blocks, count), overlap), y.dtype)

    def convolve_blocks(task: int) -> None:
        own, piece = y[task * count : (task + 1) * count], x[task * count * step : (task + 1) * count * step]
        if len(piece) < own.size:
            piece = np.concatenate((piece, np.zeros(own.size - len(piece), x.dtype)))
        spectra = forward(piece.reshape(own.shape), length)
        with np.errstate(all="ignore"):
            np.multiply(*((spectra, spectrum) if x is in1 else (spectrum, spectra)), spectra)
            results = backward(spectra, length, overwrite_x=True)
            own[...], tails[task] = results[:, :step], results[-1, step:]
            own[1:, :overlap] += results[:-1, step:]

    parallel_for(convolve_blocks, len(tails), threads, threads, False)
    with np.errstate(all="ignore"):
        y[count::count, :overlap] += tails[:-1]
    return y.ravel()[kept.start : kept.stop]
