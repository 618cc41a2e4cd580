"""`conv` and `conv_transpose`."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._api import quantized_conv
from fastconv._api.call import Call, Described, checked_bias
from fastconv._api.dispatch import cuda_calls, described_by, runs_on_device
from fastconv._api.inputs import Array, apart, as_array
from fastconv._api.post import Post, as_ops, instructions_of
from fastconv._api.quantized_conv import is_quantized
from fastconv._core.cache import BoundedCache
from fastconv._core.quantized import Quantized
from fastconv._graph.ops.geometry import Options
from fastconv._graph.ops.window import Padding, PerAxis
from fastconv._kernels.runtime.arrays import fingerprint
from fastconv._planner import circumstances

_calls: BoundedCache[Hashable, Call] = BoundedCache(256)


def describe_conv(
    x: ArrayLike | Quantized,
    w: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
    **options: Any,
) -> Described:
    if is_quantized(x, w, ops := as_ops(post)):
        options.update(dtype=dtype, method=method, workers=workers)
        return quantized_conv.describe(describe_conv, x, w, bias, ops, out, options)
    x, w = as_array("x", x), as_array("w", w)
    geometry = Options.of(w.shape, **options).geometry(x.shape)
    checked_bias(bias, geometry.y.channels)
    if post is not None:
        instructions_of(ops, geometry.frame.shape(geometry.y), geometry.y.channels)
    return Described.of(geometry, x, w.dtype, dtype, out, method, workers)


def run_once(call: Call, x: Array, w: Array, bias: Array | None, post: Post, out: Array | None) -> Array:
    """Pack the weights and run. Nothing of them is kept."""
    program = () if post is None else instructions_of(as_ops(post), call.shape, call.channels)
    if out is not None:  # a pack may borrow its weights
        w = apart(w, out)
        bias = None if bias is None else apart(bias, out)
    return call.run(x, call.pack(w, bias), program, out)


def _convolve(
    x: Any, w: Any, bias: Any, post: Post, out: Array | None, options: dict[str, Any]
) -> Array | Any:
    if type(x) is not np.ndarray or type(w) is not np.ndarray or post is not None:
        post = as_ops(post)
        if type(x) is not np.ndarray and runs_on_device(x):
            return cuda_calls().convolve(x, w, bias, post, out, options)
        if is_quantized(x, w, post):
            return quantized_conv.convolve(_convolve, x, w, bias, post, out, options)
    x, w = as_array("x", x), as_array("w", w)
    bias = None if bias is None else as_array("bias", bias)
    key = fingerprint(x, w, bias, out, *options.values()), circumstances()
    call = _calls.get(key)
    if call is None:
        call = Call(describe_conv(x, w, bias, out=out, **options))
        if key[0] is not None:
            _calls.keep(key, call)
    return run_once(call, x, w, bias, post, out)


@described_by(describe_conv)
def conv(
    x: ArrayLike | Quantized,
    w: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    channels_last: bool = False,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> Array | Any:
    """Cross-correlate `x` with `w` over 1, 2 or 3 spatial axes, as PyTorch and ONNX do.

    Parameters
    ----------
    x : array_like
        ``(N, C, *spatial)``, or ``(N, *spatial, C)`` with `channels_last`. ``N`` may be left out.
        Any strides and any real type. If `x` and `w` are both `Quantized`, the sums are made in integers.
    w : array_like
        ``(K, C // groups, *kernel)``.
    bias : array_like, optional
        ``(K,)``. With `Quantized` `w`, floats, or int32 in units of ``x.scale * w.scale``.
    stride, dilation : int or one per spatial axis
    padding : int, str, or an int or a (before, after) pair per spatial axis
        ``"valid"``: none. ``"same"``: ``ceil(size / stride)`` outputs, with the odd cell after.
        ``"causal"``: ``dilation * (kernel - 1)`` before. ``"full"``: that much on both sides.
    groups : int
        Each of these shares of the output channels reads only its share of the input channels.
    padding_mode : {"zeros", "reflect", "replicate", "circular", "symmetric"}
        As `numpy.pad`'s constant, reflect, edge, wrap and symmetric.
    channels_last : bool
        What the axes of `x` and of the result mean. How they lie in memory is a separate matter.
    post : op, str or list of them, optional
        Ops of `fastconv.ops`, applied in order after the bias while the result is in cache.
    dtype : dtype, optional
        The result's type. The default is that of `out`, else ``np.result_type(x, w)``, or float64 for
        integers alone. 16-bit floats are summed in float32. Integer results are rounded and saturated;
        from an integer `x` they are refused if a sum could reach ``2**53``.
        `Quantized` `x` and `w` give float32, or with ``np.int32`` their exact sums.
    out : ndarray, optional
        Where the result goes. It may overlap any input, and its type never narrows the arithmetic.
    method : str
        ``"auto"``; ``"direct"``, which rules out Winograd and FFT; or a solver's name from `explain`.
    workers : int, optional
        Threads; negative counts back from the usable CPUs. The result's bits do not depend on it.

    Returns
    -------
    ndarray
        ``(N, K, *spatial)`` or ``(N, *spatial, K)``, in the memory order of `x`. After `ops.quantize`, it is
        a `Quantized`.

    See Also
    --------
    Conv : The prepared layer.
    vjp : The result together with its gradients.

    Notes
    -----
    The weights are packed on every call. `Conv` packs them once, and is faster for repeated use.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.conv([[1.0, 2, 3, 4, 5]], [[[1.0, 10]]], padding="same")
    array([[21., 32., 43., 54.,  5.]])
    """
    options = {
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
    return _convolve(x, w, bias, post, out, options)


@described_by(partial(describe_conv, transposed=True))
def conv_transpose(
    x: ArrayLike | Quantized,
    w: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    output_padding: PerAxis = 0,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> Array | Any:
    """The adjoint of `conv`: each cell of `x` adds a copy of the kernel to the result.

    Parameters
    ----------
    x : array_like
        As for `conv`.
    w : array_like
        ``(C, K // groups, *kernel)``.
    bias : array_like, optional
        ``(K,)``.
    output_padding : int or one per spatial axis
        More outputs at the end of each axis; below ``max(stride, dilation)``.
    padding : int, str, or an int or a (before, after) pair per spatial axis
        Cells trimmed from the result. ``"same"`` and ``"causal"`` give ``size * stride`` outputs;
        ``"causal"`` trims only the end, so that it never looks ahead.
    stride, dilation, groups, channels_last, post, dtype, out, method, workers
        As for `conv`.

    Returns
    -------
    ndarray
        ``(N, K, *spatial)`` or ``(N, *spatial, K)``, in the memory order of `x`.

    See Also
    --------
    ConvTranspose : The prepared layer.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.conv_transpose([[1.0, 2]], [[[1.0, 10, 100]]], stride=2)
    array([[  1.,  10., 102.,  20., 200.]])
    """
    options = {
        "transposed": True,
        "output_padding": output_padding,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "channels_last": channels_last,
        "dtype": dtype,
        "method": method,
        "workers": workers,
    }
    return _convolve(x, w, bias, post, out, options)
