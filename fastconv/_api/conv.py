"""`conv` and `conv_transpose`."""

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from fastconv._api.explain import explainable
from fastconv._api.inputs import as_conv_weights, as_operand, as_out, as_real_operand
from fastconv._api.post import Post, as_ops, joined, quantized_type
from fastconv._core.dtypes import Array
from fastconv._core.quantized import Quantized
from fastconv._graph.graph import Graph
from fastconv._graph.ops.conv import Conv, convolve
from fastconv._graph.ops.geometry import Options
from fastconv._graph.ops.window import Padding, PerAxis
from fastconv._graph.values import Value
from fastconv._kernels.calls.cache import Compiled
from fastconv._planner.cache import compiled


def _build(graph: Graph, x: Any, w: Any, bias: Value | None, post: Any, **options: Any) -> Value:
    own = options.pop("dtype"), options.pop("method"), options.pop("workers")
    return convolve(graph, Conv(Options.of(w.shape, **options), *own), x, w, bias, post, graph.out)


_conv, _conv_transpose = compiled(_build), compiled(_build)


def _run(function: Compiled, x: Any, w: Any, bias: Any, post: Post, out: Any, options: dict[str, Any]) -> Any:
    instructions, template = ((), None) if post is None else joined(as_ops(post))
    x, w = as_operand("x", x), as_conv_weights(w, options)
    arguments = x, w, None if bias is None else as_real_operand("bias", bias), instructions
    target = None if out is None else as_out(out)
    if template is None:
        y = function.run(arguments, target, options)
        return y if target is out else out  # another library's array, of which CuPy had a view
    options["dtype"] = quantized_type(template, options["dtype"], target)
    return template._with(function.run(arguments, target, options))


@explainable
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
        ``"valid"``: none. ``"same"``: ``ceil(size / stride)`` outputs, with an odd pad after.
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
    return _run(_conv, x, w, bias, post, out, options)


@explainable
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
    """The adjoint of `conv`: each element of `x` adds a copy of the kernel to the result.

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
        Elements trimmed from the result. ``"same"`` and ``"causal"`` give ``size * stride`` outputs;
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
    return _run(_conv_transpose, x, w, bias, post, out, options)
