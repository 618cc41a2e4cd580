"""Max and average pooling, and their gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import Array, Layout, as_real, deliver, is_quantized, result_type, widen
from ._integers import centred
from ._window import Padding, Pads, PerAxis, Window, pad, per_axis, unpad


def _overhang(size: int, before: int, after: int, span: int, stride: int) -> int:
    """The cells past the padding that the added window of `ceil_mode` needs, or 0 if there is none."""
    length = before + size + after
    start = next(at for at in range(0, length + stride, stride) if at + span >= length)
    return start + span - length if size and start < before + size and start + span - length < stride else 0


class PoolCall(ABC):
    """One call of a pool: its result `y`, and the way back from it."""

    fill: float

    def __init__(
        self,
        x: ArrayLike,
        size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        channels_last: bool = False,
        out: Array | None = None,
        method: str = "auto",
        workers: int | None = None,
    ) -> None:
        x = as_real(x, "x")
        axes = int(np.size(size)) if np.ndim(size) else x.ndim - 2
        if not 1 <= axes <= 3:
            raise ValueError(f"a pool takes 1 to 3 spatial axes, got x of shape {x.shape} and size {size}")
        self.layout = Layout.of(x, "x", axes, channels_last)
        self.window = Window.of(per_axis(size, "size", axes), size if stride is None else stride, dilation)
        planes = self.layout.to_planes(x)
        given = self.window.pads(padding, planes.shape[2:])
        lines = zip(planes.shape[2:], given, self.window.span, self.window.stride, strict=True)
        overhangs: Pads = tuple((0, ceil_mode * _overhang(n, *pair, *steps)) for n, pair, *steps in lines)
        self.pads = tuple((a, b + more) for (a, b), (_, more) in zip(given, overhangs, strict=True))
        self.padded = pad(planes, self.pads, fill=self.fill)
        positions = self.window.positions(self.padded.shape[2:])
        self.taps = [cells for _, cells in self.window.taps(positions)]
        counted = pad(pad(np.ones((1, 1, *planes.shape[2:])), given, fill=count_include_pad), overhangs)
        self.divisor = np.maximum(sum(counted[cells] for cells in self.taps), 1)
        with np.errstate(all="ignore"):
            y = self.layout.from_planes(self.reduce())
        self.y = deliver(y, result_type(x, out=out), x, out)

    @abstractmethod
    def reduce(self) -> Array:
        """The planes of the result."""

    @abstractmethod
    def shares(self, dy: Array) -> list[Array]:
        """The part of `dy` that goes to each tap."""

    def differentiate(self) -> Callable[..., tuple[Array]]:
        """The function from `dy` to ``(dx,)``."""

        def backward(dy: ArrayLike) -> tuple[Array]:
            dy = as_real(dy, "dy")
            planes = self.layout.to_planes(widen(dy, "dy", self.y.shape))
            dx = np.zeros_like(self.padded)
            with np.errstate(all="ignore"):
                for cells, share in zip(self.taps, self.shares(planes), strict=True):
                    dx[cells] += share
            return (deliver(self.layout.from_planes(unpad(dx, self.pads)), result_type(self.y), dy),)

        return backward


class MaxPoolCall(PoolCall):
    fill = -np.inf

    def reduce(self) -> Array:
        y: Array = self.padded[self.taps[0]].copy()
        for cells in self.taps[1:]:
            np.maximum(y, self.padded[cells], out=y)
        return y

    def shares(self, dy: Array) -> list[Array]:
        # As in PyTorch, the winner is the first largest cell that is not padding, or the last NaN.
        is_input = pad(unpad(np.ones(self.padded.shape, bool), self.pads), self.pads)
        best, winner = np.full(dy.shape, -np.inf), np.full(dy.shape, -1)
        for tap, cells in enumerate(self.taps):
            value = self.padded[cells]
            wins = is_input[cells] & ((winner < 0) | (value > best) | np.isnan(value))
            best[wins], winner[wins] = value[wins], tap
        return [np.where(winner == tap, dy, 0) for tap in range(len(self.taps))]


class AvgPoolCall(PoolCall):
    fill = 0

    def reduce(self) -> Array:
        return np.asarray(sum(self.padded[cells] for cells in self.taps) / self.divisor)

    def shares(self, dy: Array) -> list[Array]:
        return [dy / self.divisor] * len(self.taps)


def _pooled(call: type[PoolCall], x: Any, size: PerAxis, out: Array | None, **options: Any) -> Any:
    if not is_quantized(x):
        return call(x, size, out=out, **options).y
    steps = np.rint(call(centred(x), size, **options).y)
    zeros = np.reshape(x.zero_point, [-1 if axis == x.axis else 1 for axis in range(x.ndim)])
    return type(x)(deliver(steps + zeros, x.dtype, x.values, out), x.scale, x.zero_point, x.axis)


def max_pool(
    x: Any,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> Any:
    """The largest value of each window, with ``-inf`` as padding; see `fastconv.max_pool`.

    Examples
    --------
    >>> from fastconv import reference
    >>> reference.max_pool([[[1.0, 3.0, -2.0, -5.0]]], 2)
    array([[[ 3., -2.]]])
    """
    options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode, "channels_last": channels_last}
    return _pooled(MaxPoolCall, x, size, out, dilation=dilation, **options)


def avg_pool(
    x: Any,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channels_last: bool = False,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> Any:
    """The mean of each window; see `fastconv.avg_pool`.

    Examples
    --------
    >>> from fastconv import reference
    >>> reference.avg_pool([[[1.0, 3.0, -2.0, -5.0]]], 2)
    array([[[ 2. , -3.5]]])
    """
    options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode, "channels_last": channels_last}
    return _pooled(AvgPoolCall, x, size, out, count_include_pad=count_include_pad, **options)
