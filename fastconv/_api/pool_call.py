"""One checked and planned call of a pool."""

from collections.abc import Hashable
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._api.call import Described, result_type
from fastconv._api.dispatch import Request
from fastconv._api.inputs import HALVES, Array, DType, apart, as_array, checked_out, is_float, type_name
from fastconv._core import checks
from fastconv._core.cache import BoundedCache
from fastconv._core.pool import PoolProblem
from fastconv._core.problem import Order
from fastconv._core.quantized import Quantized
from fastconv._graph.ops.axes import AxisMap
from fastconv._graph.ops.geometry import Options
from fastconv._graph.ops.window import Padding, Pads, PerAxis, Window, is_sequence, per_axis
from fastconv._kernels.runtime.arrays import fingerprint
from fastconv._planner import circumstances
from fastconv._solvers.routine import NO_WEIGHTS

#: The mean of up to this many bytes rounds to the same integer from float32 as it does exactly.
_MOST_BYTES = 1 << 15


class PoolOptions(NamedTuple):
    """The keywords of both pools, unchecked."""

    stride: PerAxis | None = None
    padding: Padding = 0
    dilation: PerAxis = 1
    ceil_mode: bool = False
    count_include_pad: bool = True
    channels_last: bool = False
    out: Array | None = None
    method: str = "auto"
    workers: int | None = None


def as_pooled(x: ArrayLike | Quantized) -> Array | Quantized:
    if not isinstance(x, Quantized):
        return as_array("x", x)
    as_array("x", x.values)
    return x


def _with_overhang(window: Window, pads: Pads, sizes: tuple[int, ...]) -> Window:
    """With more padding after each axis where ``ceil_mode`` adds a window."""
    longer = []
    for size, (before, after), span, stride in zip(sizes, pads, window.span, window.stride, strict=True):
        last = before + size + after - span
        overhang = -last % stride
        is_added = size > 0 and 0 <= last + overhang < before + size
        longer.append((before, after + overhang * is_added))
    return window if tuple(longer) == pads else window._replace(padding=tuple(longer))


def _arithmetic(kind: str, x_type: DType, result: DType, taps: int) -> str:
    """float32, if it holds every value of x and no more is asked of the result."""
    if is_float(x_type):
        is_wide = x_type.itemsize == 8
    elif kind == "max_pool":
        is_wide = x_type.itemsize > 2
    else:
        is_wide = x_type.itemsize > 1 or taps > _MOST_BYTES
    return "float64" if is_wide or type_name(result) == "float64" else "float32"


def _quantized_type(x: Quantized, frame: AxisMap, out: Array | None) -> DType:
    if x.axis not in (None, frame.channel_dimension):
        raise ValueError(
            f"x has its scales along axis {x.axis}, but its channels are axis={frame.channel_dimension}"
        )
    if out is not None and out.dtype != x.dtype:
        raise TypeError(
            f"out gets the values of a Quantized, so it must be {x.dtype} as x is, got {out.dtype}"
        )
    return x.dtype


def describe_pool(kind: str, x: ArrayLike | Quantized, size: PerAxis, **keywords: Any) -> Described:
    x, given = as_pooled(x), PoolOptions(**keywords)
    values, out = x.values if isinstance(x, Quantized) else x, given.out
    rank = len(size) if is_sequence(size) else x.ndim - 2
    if not 1 <= rank <= 3:
        raise ValueError(
            f"{kind} takes 1 to 3 spatial axes, got x of shape {x.shape} and size {size!r}; with one int "
            "as size, x must have both N and C"
        )
    kernel = per_axis("size", size, rank)
    frame = AxisMap.of(
        "x", x.shape, rank, checks.flag("channels_last", given.channels_last), f"size {kernel}"
    )
    _, channels, sizes = frame.extent(x.shape)
    options = Options.of(
        (channels, min(channels, 1), *kernel),
        stride=kernel if given.stride is None else given.stride,
        padding=given.padding,
        dilation=given.dilation,
        groups=max(channels, 1),
        channels_last=given.channels_last,
    )
    pads = options.window.pads(sizes)
    if checks.flag("ceil_mode", given.ceil_mode):
        options = options._replace(window=_with_overhang(options.window, pads, sizes))
    if not checks.flag("count_include_pad", given.count_include_pad):
        pads = ((0, 0),) * rank
    geometry = options.geometry(x.shape)
    frame = geometry.frame
    if out is not None:
        checked_out(out, frame.shape(geometry.y))
    result = _quantized_type(x, frame, out) if isinstance(x, Quantized) else result_type(None, out, x.dtype)
    real = _arithmetic(kind, x.dtype, result, geometry.problem.taps)
    x_order, name = frame.order(values, real), type_name(result) if result.isnative else None
    y_order = (
        Order(x_order.channels_inner, name == real, name not in HALVES)
        if out is None
        else frame.order(out, real)
    )
    conv = geometry.problem._replace(kind=kind, dtype=real, x_order=x_order, y_order=y_order)
    befores, afters = (frame.triple(side, 0) for side in zip(*pads, strict=True))
    exact = all(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in (x.dtype, result))
    request = Request(PoolProblem(conv, (befores, afters), exact), given.method, given.workers)
    return Described(geometry, result, request, conv, out is not None)


class PoolCall:
    """It keeps no array."""

    __slots__ = ("allocate", "axes", "described", "is_empty", "is_mean", "program")

    def __init__(self, described: Described) -> None:
        self.described, self.axes = described, described.geometry.frame.axes
        self.is_empty, self.is_mean = described.geometry.is_empty, described.problem.kind == "avg_pool"
        self.allocate = described.allocator()
        self.program = described.request.plan()._routine

    def run(self, x: Array | Quantized, out: Array | None) -> Any:
        if not isinstance(x, Quantized):
            return self._run(x, out, None)
        channels, real = self.described.geometry.x.channels, self.described.problem.dtype
        return x._with(
            self._run(x.values, out, np.full(channels, x.zero_point, real) if self.is_mean else None)
        )

    def _run(self, x: Array, out: Array | None, zeros: Array | None) -> Array:
        if out is None:
            out = self.allocate()
        else:
            x = apart(x, checked_out(out, self.allocate.shape))
        if not self.is_empty:
            self.program.run(x, out, self.axes, NO_WEIGHTS if zeros is None else (None, zeros), None)
        elif self.is_mean:
            np.moveaxis(out, self.described.geometry.frame.channel_dimension, -1)[...] = (
                0 if zeros is None else zeros
            )
        else:
            out[...] = np.iinfo(out.dtype).min if out.dtype.kind in "iu" else -inf
        return out


_calls: BoundedCache[Hashable, PoolCall] = BoundedCache(256)


def pool_call(kind: str, x: Array | Quantized, size: PerAxis, options: PoolOptions) -> PoolCall:
    arrays = (x.values, x.axis) if isinstance(x, Quantized) else x
    key = kind, fingerprint(arrays, size, *options), circumstances()
    call = _calls.get(key)
    if call is None:
        call = PoolCall(describe_pool(kind, x, size, **options._asdict()))
        if key[1] is not None:
            _calls.keep(key, call)
    return call
