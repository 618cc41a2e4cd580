"""One kernel over one array, without batch or channels, by `fc.conv`."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

import fastconv as fc
from fastconv._core.dtypes import Array, DType
from fastconv._kernels.runtime.arrays import aligned_bytes

#: Whole numbers below this are exact in float64.
EXACT = 2**53
#: An unfiltered last axis that is shorter than this would leave most of a vector empty.
_SHORT_AXIS = 16


def magnitude(array: Array) -> float:
    """The largest absolute value; NaN if there is one."""
    return max(float(array.max()), -float(array.min()))


def cut_to(x: Array, kernel: tuple[int, ...], kept: list[range]) -> tuple[Array, list[tuple[int, int]]]:
    """The cells of `x` that the `kept` part of a full convolution reads, and the padding that they need."""
    pads = [
        (taps - 1 - part.start, part.stop - size)
        for size, taps, part in zip(x.shape, kernel, kept, strict=True)
    ]
    x = x[tuple(slice(max(0, -before), min(0, after) or None) for before, after in pads)]
    return x, [(max(0, before), max(0, after)) for before, after in pads]


def correlated(x: Array, w: Array, pads: Sequence[tuple[int, int]], dtype: DType, method: str) -> Array:
    """The correlation of `w` with `x` amid zeros, as `dtype`. `fits(w.shape)` must hold.

    If `w` is float64, so are the sums.
    """
    shape = tuple(size + sum(pad) - taps + 1 for size, pad, taps in zip(x.shape, pads, w.shape, strict=True))
    runs = _runs(w.shape)
    sizes = [prod(x.shape[run]) for run in runs]
    kernel, padding = [w.shape[run][0] for run in runs], [pads[run.start] for run in runs]
    outputs = [prod(shape[run]) for run in runs]
    batch = channels = 1
    if len(runs) > 1 and kernel[-1] == 1 and (sizes[-1] < _SHORT_AXIS or len(runs) > 3 + (kernel[0] == 1)):
        channels, *_ = sizes.pop(), kernel.pop(), padding.pop(), outputs.pop()
    if len(sizes) > 3:
        batch, *_ = sizes.pop(0), kernel.pop(0), padding.pop(0), outputs.pop(0)
    last = channels > 1
    w = w.reshape(1, 1, *kernel)
    y = np.ndarray(shape, dtype, aligned_bytes(prod(shape) * dtype.itemsize))
    with fc.config_context(flush_denormals=False, float32_math="float32"):
        fc.conv(
            x.reshape((batch, *sizes, channels) if last else (batch, 1, *sizes)),
            w.repeat(channels, 0) if last else w,
            padding=padding,
            groups=channels,
            channels_last=last,
            out=y.reshape((batch, *outputs, channels) if last else (batch, 1, *outputs)),
            method=method,
        )
    return y


def by_parts(real: Callable[[Array, Array], Array], x: Array, w: Array, dtype: DType) -> Array:
    """A complex convolution from real ones."""
    parts: list[Array | None] = [None, None]
    for i, of_x in enumerate((x.real, x.imag) if x.dtype.kind == "c" else (x,)):
        for j, of_w in enumerate((w.real, w.imag) if w.dtype.kind == "c" else (w,)):
            term, earlier = real(of_x, of_w), parts[i ^ j]
            parts[i ^ j] = (
                term if earlier is None else (np.subtract if i and j else np.add)(earlier, term, earlier)
            )
    return np.stack(parts, -1, dtype=np.finfo(dtype).dtype).view(dtype)[..., 0]  # type: ignore[arg-type]


def fits(kernel: tuple[int, ...]) -> bool:
    """Whether the axes that a kernel extends along, and those between them, make at most three."""
    if len(kernel) <= 3:
        return len(kernel) > 0
    runs = _runs(kernel)
    return len(runs) - (kernel[0] == 1) - (kernel[-1] == 1) <= 3


def _runs(kernel: tuple[int, ...]) -> list[slice]:
    """The axes, with neighbours joined where the kernel has one tap along both."""
    starts = [i for i, taps in enumerate(kernel) if i == 0 or taps > 1 or kernel[i - 1] > 1]
    return list(map(slice, starts, [*starts[1:], len(kernel)]))
