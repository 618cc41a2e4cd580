"""`conv_backward_data` and `conv_backward_weights`."""

from collections.abc import Hashable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._api.call import Call, Described, result_type
from fastconv._api.conv import run_once
from fastconv._api.dispatch import Request, cuda_calls, described_by
from fastconv._api.exactness import check_exact, could_round, largest
from fastconv._api.inputs import Array, arithmetic_type, as_array, is_float
from fastconv._core.cache import BoundedCache
from fastconv._core.device import on_device
from fastconv._graph.ops.geometry import Geometry, Options
from fastconv._graph.ops.window import Padding, PerAxis, shape_argument
from fastconv._kernels.runtime.arrays import Allocator, fingerprint
from fastconv._planner import circumstances, plan_for


def _geometry(x_shape: tuple[int, ...], name: str, dy: Array, options: Options) -> Geometry:
    geometry = options.geometry(x_shape, name)
    if dy.shape != (expected := geometry.frame.shape(geometry.y)):
        raise ValueError(
            f"dy has shape {dy.shape} but {name} {x_shape} and w {options.w_shape} give a result of shape "
            f"{expected}; pass the options of the forward call"
        )
    return geometry


def describe_data(
    dy: ArrayLike,
    w: ArrayLike,
    x_shape: Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
    **options: Any,
) -> Described:
    dy, w = as_array("dy", dy), as_array("w", w)
    geometry = _geometry(shape_argument("x_shape", x_shape), "x_shape", dy, Options.of(w.shape, **options))
    return Described.of(geometry.adjoint(), dy, w.dtype, dtype, out, method, workers)


def describe_weights(
    x: ArrayLike,
    dy: ArrayLike,
    w_shape: Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    workers: int | None = None,
    **options: Any,
) -> Described:
    x, dy = as_array("x", x), as_array("dy", dy)
    geometry = _geometry(x.shape, "x", dy, Options.of(shape_argument("w_shape", w_shape), **options))
    result = result_type(dtype, None, x.dtype, dy.dtype)
    arithmetic = arithmetic_type(result, x.dtype, dy.dtype, is_chosen=dtype is not None)
    problem = geometry.problem._replace(
        kind="weights",
        dtype=arithmetic,
        x_order=geometry.frame.order(x, arithmetic),
        y_order=geometry.frame.order(dy, arithmetic),
        exact=not is_float(x.dtype),
    )
    return Described(geometry, result, Request(problem, method, workers), problem)


class _WeightsCall:
    """A checked and planned weight gradient. It keeps no array."""

    def __init__(self, described: Described, w_shape: tuple[int, ...]) -> None:
        self._described, self._axes = described, described.geometry.frame.axes
        self._dw, self._dbias = Allocator(w_shape, described.dtype), Allocator(w_shape[:1], described.dtype)
        self._five = (*w_shape[:2], *described.problem.kernel)
        self._dw()  # a result that cannot be allocated must fail before it is planned
        self._plan = described.request.plan()

    def __call__(self, x: Array, dy: Array) -> tuple[Array, Array]:
        dw, dbias = self._dw(), self._dbias()
        if dy.size and could_round(x.dtype, dw.dtype) and (dy.dtype.kind in "iub" or dw.itemsize == 8):
            total = largest(dy) * (dy.size // len(dbias))
            check_exact(x, dw.dtype, total, total)
        if self._described.geometry.is_empty:
            dw[...] = dbias[...] = 0
            if dy.size:  # only the bias met dy
                frame, _, y, _ = self._described.geometry
                dbias = channel_sums(dy, len(y.sizes), frame.channels_last, dtype=dbias.dtype)
            return dw, dbias
        dw_view, dbias_view = dw.reshape(self._five), dbias.reshape(-1, 1, 1, 1, 1)
        self._plan._routine(x, dy, self._axes, dw_view, dbias_view)
        if not self._plan._solver.direct and not np.isfinite(dw).all():
            # A transform spreads a NaN or an infinity over taps that never met it.
            problem, _, workers = self._described.request
            plan_for(problem, "direct", workers)._routine(x, dy, self._axes, dw_view, dbias_view)
        return dw, dbias


def channel_sums(dy: Array, rank: int, channels_last: bool, **options: Any) -> Array:
    """The bias gradient alone: that of a 1x1 layer on one channel of zeros."""
    shape, axis = list(dy.shape), -1 if channels_last else -1 - rank
    channels, shape[axis] = shape[axis], 1
    zeros = np.broadcast_to(np.zeros((), dy.dtype), shape)
    w_shape = (channels, 1, *(1,) * rank)
    return conv_backward_weights(zeros, dy, w_shape, channels_last=channels_last, **options)[1]


_data_calls: BoundedCache[Hashable, Call] = BoundedCache(256)
_weights_calls: BoundedCache[Hashable, _WeightsCall] = BoundedCache(256)


@described_by(describe_data)
def conv_backward_data(
    dy: ArrayLike,
    w: ArrayLike,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> Array:
    """The gradient of `conv` with respect to its input.

    Parameters
    ----------
    dy : array_like
        The gradient of the result of `conv`.
    w : array_like
        ``(K, C // groups, *kernel)``.
    x_shape : sequence of int
        The shape of the input. With a stride, several shapes give the same result.
    stride, padding, dilation, groups, padding_mode, channels_last
        Those of the forward call.
    dtype, out, method, workers
        As for `conv`.

    Returns
    -------
    ndarray
        Of shape `x_shape`, in the memory order of `dy`.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.conv_backward_data([[1.0, 2]], [[[1.0, 10]]], (1, 3))
    array([[ 1., 12., 20.]])
    """
    options: dict[str, Any] = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "padding_mode": padding_mode,
        "channels_last": channels_last,
        "dtype": dtype,
        "method": method,
        "workers": workers,
    }
    if type(dy) is not np.ndarray and on_device(dy):
        return cast(Array, cuda_calls().backward_data(dy, w, x_shape, out, options))
    dy, w = as_array("dy", dy), as_array("w", w)
    key = fingerprint(dy, w, x_shape, out, *options.values()), circumstances()
    call = _data_calls.get(key)
    if call is None:
        call = Call(describe_data(dy, w, x_shape, out=out, **options))
        if key[0] is not None:
            _data_calls.keep(key, call)
    return run_once(call, dy, w, None, None, out)


@described_by(describe_weights)
def conv_backward_weights(
    x: ArrayLike,
    dy: ArrayLike,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> tuple[Array, Array]:
    """The gradients of `conv` with respect to its weights and its bias, from one pass.

    Parameters
    ----------
    x : array_like
        The input of `conv`.
    dy : array_like
        The gradient of its result.
    w_shape : sequence of int
        ``(K, C // groups, *kernel)``.
    stride, padding, dilation, groups, padding_mode, channels_last
        Those of the forward call.
    dtype, method, workers
        As for `conv`.

    Returns
    -------
    dw, dbias : ndarray
        Of shapes `w_shape` and ``(K,)``.

    Notes
    -----
    Blocks of the batch are summed into at most 16 partials, which are added in a fixed order: the
    bits do not depend on `workers`. `explain` gives the size of that workspace.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.conv_backward_weights([[1.0, 2, 3]], [[1.0, 10]], (1, 1, 2))
    (array([[[21., 32.]]]), array([11.]))
    """
    options: dict[str, Any] = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "padding_mode": padding_mode,
        "channels_last": channels_last,
        "dtype": dtype,
        "method": method,
        "workers": workers,
    }
    if type(x) is not np.ndarray and on_device(x):
        return cast("tuple[Array, Array]", cuda_calls().backward_weights(x, dy, w_shape, options))
    x, dy = as_array("x", x), as_array("dy", dy)
    key = fingerprint(x, dy, w_shape, *options.values()), circumstances()
    call = _weights_calls.get(key)
    if call is None:
        call = _WeightsCall(describe_weights(x, dy, w_shape, **options), shape_argument("w_shape", w_shape))
        if key[0] is not None:
            _weights_calls.keep(key, call)
    return call(x, dy)
