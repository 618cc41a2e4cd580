"""Convolution, its transpose and their gradients, on the caller's arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._arrays import Array, Layout, as_real, check_whole, deliver, is_quantized, narrow, result_type, widen
from ._integers import centred, real_values, rounded
from ._layers import Convolution, Layer, Transposed
from ._post import Post, PostOps
from ._window import Padding, PerAxis


class ConvCall:
    """One call of `conv` or `conv_transpose`: its result `y`, and the way back from it."""

    def __init__(
        self,
        kind: Callable[..., Layer],
        x: ArrayLike,
        w: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        channels_last: bool = False,
        post: Post = None,
        dtype: DTypeLike | None = None,
        out: Array | None = None,
        method: str = "auto",
        workers: int | None = None,
        **geometry: Any,
    ) -> None:
        self.has_integers, steps = is_quantized(x) or is_quantized(w), None
        bias_type = None if bias is None else as_real(bias, "bias").dtype
        is_whole = bias_type is not None and bias_type.kind in "biu"
        if is_quantized(w) and is_whole and not (is_quantized(x) and np.dtype(bias_type).name == "int32"):
            raise TypeError("with Quantized w, an integer bias must be int32, and x must be Quantized")
        if is_quantized(x) and is_quantized(w):
            x, w, steps = _as_integers(x, w, kind is Transposed, geometry.get("groups", 1))
            dtype = np.float32 if dtype is None and out is None else dtype
        x, w = (real_values(a).astype(np.float32) if is_quantized(a) else a for a in (x, w))
        x, w = as_real(x, "x"), as_real(w, "w")
        dtype = result_type(x, w, dtype=dtype, out=out)
        self.layout = Layout.of(x, "x", _spatial_axes(w.shape), channels_last)
        self.layer = kind(self.layout.planes_shape(x.shape), w.shape, **geometry)
        self.x, self.w, self.has_bias = self.layout.to_planes(x), widen(w, "w"), bias is not None
        planes = self.layer.forward(self.x, self.w)
        each = (-1, *[1] * (planes.ndim - 1))
        added = 0 if bias is None else widen(bias, "bias", planes.shape[:1]).reshape(each)
        counts_steps = bias is None or is_whole
        if steps is None:
            planes += added
        elif dtype.name != "int32":
            planes = (
                (planes + added) * steps.reshape(each)
                if counts_steps
                else planes * steps.reshape(each) + added
            )
        elif counts_steps and not post:
            planes += added
        else:
            raise ValueError("dtype=int32 takes no post and only an int32 bias")
        self.sums = self.layout.from_planes(planes)
        self.post = PostOps(post, self.sums.shape, self.layout.channel_axis())
        if self.post.quantize is None:
            values = self.post(self.sums)
            check_whole(values, dtype, x, w)
            self.y = deliver(values, dtype, x, out)
        else:
            self.y = rounded(self.post(self.sums), self.post.quantize, x, out)

    def differentiate(self) -> Callable[..., tuple[Array | None, ...]]:
        """The function from `dy` to ``(dx, dw, dbias)``."""
        if self.has_integers:
            raise TypeError("there are no gradients of integers; pass x and w as real values")
        slope, dtype = self.post.slope(self.sums), result_type(self.y)

        def backward(dy: ArrayLike, needs: Sequence[bool] = (True, True, True)) -> tuple[Array | None, ...]:
            dy = as_real(dy, "dy")
            with np.errstate(all="ignore"):
                planes = self.layout.to_planes(widen(dy, "dy", slope.shape) * slope)
            needs_dx, needs_dw, needs_dbias = needs
            dx = dw = dbias = None
            if needs_dx:
                dx = deliver(self.layout.from_planes(self.layer.backward_data(planes, self.w)), dtype, dy)
            if needs_dw:
                dw = narrow(self.layer.backward_weights(self.x, planes), dtype)
            if needs_dbias and self.has_bias:
                dbias = narrow(self.layer.backward_bias(planes), dtype)
            return dx, dw, dbias

        return backward


def _as_integers(x: Any, w: Any, transposed: bool, groups: int) -> tuple[Array, Array, Array]:
    """x and w less their zero points, whose sums are exact in float64, and each output channel's step."""
    if x.axis is not None or w.axis not in (None, int(transposed)):
        raise ValueError(f"x must have one scale, and w one or one per index of axis {int(transposed)}")
    return centred(x), centred(w), np.tile(w.scale, groups if w.axis == 1 else 1) * x.scale


def _spatial_axes(w_shape: tuple[int, ...]) -> int:
    if not 3 <= len(w_shape) <= 5:
        raise ValueError(f"w must have two channel axes and 1 to 3 spatial axes, got shape {w_shape}")
    return len(w_shape) - 2


def _output_planes(dy: Array, layout: Layout, layer: Layer) -> Array:
    expected = layout.from_planes(np.broadcast_to(0, layer.y_shape)).shape
    if dy.shape != expected:
        raise ValueError(f"dy has shape {dy.shape} but these x and w give {expected}")
    return layout.to_planes(dy)


def conv(
    x: ArrayLike,
    w: ArrayLike,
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
) -> Array:
    """Cross-correlate `x` with `w`; see `fastconv.conv`.

    Examples
    --------
    >>> from fastconv import reference
    >>> reference.conv([[1, 2, 3, 4, 5]], [[[1, 10]]], padding="same")
    array([[21., 32., 43., 54.,  5.]])
    """
    return ConvCall(
        Convolution,
        x,
        w,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        padding_mode=padding_mode,
        channels_last=channels_last,
        post=post,
        dtype=dtype,
        out=out,
    ).y


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> Array:
    """Add a copy of `w` to the result for each cell of `x`; see `fastconv.conv_transpose`.

    Examples
    --------
    >>> from fastconv import reference
    >>> reference.conv_transpose([[1, 2]], [[[1, 10, 100]]], stride=2)
    array([[  1.,  10., 102.,  20., 200.]])
    """
    return ConvCall(
        Transposed,
        x,
        w,
        bias,
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        dilation=dilation,
        groups=groups,
        channels_last=channels_last,
        post=post,
        dtype=dtype,
        out=out,
    ).y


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
    """The gradient of `conv` with respect to `x`; see `fastconv.conv_backward_data`.

    Examples
    --------
    >>> from fastconv import reference
    >>> reference.conv_backward_data([[1, 2]], [[[1, 10]]], (1, 3))
    array([[ 1., 12., 20.]])
    """
    given: list[Any] = [dy, w]
    if (
        all(map(is_quantized, given))
        and result_type(np.zeros((), np.float32), dtype=dtype, out=out).name == "int32"
    ):
        dy, w = map(centred, given)
    else:
        dy, w = (real_values(a).astype(np.float32) if is_quantized(a) else a for a in given)
    dy, w = as_real(dy, "dy"), as_real(w, "w")
    layout = Layout.of(dy, "dy", _spatial_axes(w.shape), channels_last)
    if len(x_shape) != dy.ndim:
        raise ValueError(f"x_shape must have {dy.ndim} axes, as dy has, got {x_shape}")
    layer = Convolution(
        layout.planes_shape(tuple(x_shape)),
        w.shape,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        padding_mode=padding_mode,
    )
    dx = layer.backward_data(_output_planes(dy, layout, layer), widen(w, "w"))
    dtype = result_type(dy, w, dtype=dtype, out=out)
    check_whole(dx, dtype, dy, w)
    return deliver(layout.from_planes(dx), dtype, dy, out)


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
    """The gradients of `conv` with respect to `w` and `bias`; see `fastconv.conv_backward_weights`.

    Examples
    --------
    >>> from fastconv import reference
    >>> reference.conv_backward_weights([[1, 2, 3]], [[1, 10]], (1, 1, 2))
    (array([[[21., 32.]]]), array([11.]))
    """
    x, dy, w_shape = as_real(x, "x"), as_real(dy, "dy"), tuple(w_shape)
    layout = Layout.of(x, "x", _spatial_axes(w_shape), channels_last)
    layer = Convolution(
        layout.planes_shape(x.shape),
        w_shape,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        padding_mode=padding_mode,
    )
    planes = _output_planes(dy, layout, layer)
    dw, dbias = layer.backward_weights(layout.to_planes(x), planes), layer.backward_bias(planes)
    dtype = result_type(x, dy, dtype=dtype)
    check_whole(np.append(dw, dbias), dtype, x, dy)
    return narrow(dw, dtype), narrow(dbias, dtype)


def fold_batch_norm(
    w: ArrayLike,
    bias: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    transposed: bool = False,
    groups: int | None = None,
) -> tuple[Array, Array]:
    """Merge a batch norm into the convolution before it; see `fastconv.fold_batch_norm`.

    Examples
    --------
    >>> from fastconv import reference
    >>> reference.fold_batch_norm([[[2.0]]], None, mean=[1.0], var=[4.0], eps=0)
    (array([[[1.]]]), array([-0.5]))
    """
    w = as_real(w, "w")
    if transposed:
        groups = groups or np.size(mean) // w.shape[1]
        w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
        scaled, shift = fold_batch_norm(w.reshape(-1, *w.shape[2:]), bias, mean, var, gamma, beta, eps=eps)
        return np.concatenate(scaled.reshape(w.shape).swapaxes(1, 2)), shift
    shape = w.shape[:1]

    def per_channel(value: ArrayLike | None, name: str, default: float) -> Array:
        return np.full(shape, default) if value is None else widen(value, name, shape)

    scale = per_channel(gamma, "gamma", 1) / np.sqrt(widen(var, "var", shape) + eps)
    shift = (per_channel(bias, "bias", 0) - widen(mean, "mean", shape)) * scale + per_channel(beta, "beta", 0)
    scaled = widen(w, "w") * scale.reshape(-1, *[1] * (w.ndim - 1))
    return narrow(scaled, result_type(w)), narrow(shift, result_type(w))
