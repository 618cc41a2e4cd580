"""Convolution on tensors, with autograd."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastconv as fc
from fastconv._core import settings
from fastconv._kernels.runtime.arrays import aligned_bytes
from fastconv.interop.torch._formats import Layout, Results, circumstances, layouts_of
from fastconv.interop.torch._layer import Layer, Options
from fastconv.interop.torch._tensors import (
    ORDINARY,
    array_of,
    event,
    is_plain_backward,
    needs_gradient,
    pytorchs_gradients,
    tensor_of,
    untraced,
    why_not,
    workers,
)

#: NumPy asks for huge pages from this size on. PyTorch does not, and faults can cost more than the sums.
_HUGE_BYTES = 4 << 20


class Call(NamedTuple):
    """What follows from a module's options and its tensors' layouts."""

    layer: Layer
    layouts: Results
    name: str
    keywords: dict[str, Any]

    @classmethod
    def of(cls, layer: Layer, layouts: Results) -> "Call":
        return cls(layer, layouts, layer.name, layer.keywords())


@lru_cache(1024)
def _call(options: Any, x: Any, w: Any, bias: Any, dtype: Any, _circumstances: object) -> Call | None:
    layer = Options(*options).layer(w[0])
    if layer is None or (shape := layer.result_shape(x[0], w[0], bias)) is None:
        return None
    return Call.of(layer, layouts_of(layer, Layout(*x), Layout(*w), shape, dtype))


@cache
def _on_cuda() -> Callable[..., Tensor | str]:
    from fastconv.interop.torch import _cuda

    return _cuda.convolve


def convolve(options: tuple[Any, ...], x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor | str:
    """The result, or why the call is left to PyTorch. `options` has the fields of `Options`."""
    if type(x) in ORDINARY and x.is_cuda:
        return _on_cuda()(options, x, w, bias)
    if reason := why_not(x, w, bias):
        return reason
    layouts = (x.shape, x.stride()), (w.shape, w.stride()), None if bias is None else bias.shape
    try:
        call = _call(options, *layouts, x.dtype, circumstances())
    except TypeError:  # an option is a list
        call = _call.__wrapped__(options, *layouts, x.dtype, None)
    if call is None:
        return "the options do not fit the tensors, or output_padding is not below the stride"
    if needs_gradient(x, w, bias):
        return _Convolution.apply(x, w, bias, call)
    return forward(x, w, bias, call)


def _empty(layout: Layout, like: Tensor) -> Tensor:
    shape, steps = layout
    size = prod(shape) * like.itemsize
    if size < _HUGE_BYTES:
        return like.new_empty_strided(shape, steps)
    return like.new_empty(0).set_(torch.from_numpy(aligned_bytes(size)).untyped_storage(), 0, shape, steps)


def _in_layout(tensor: Tensor, layout: Layout) -> Tensor:
    """An axis of size 1 takes its new stride without a copy."""
    if all(size == 1 or a == b for size, a, b in zip(*layout, tensor.stride(), strict=True)):
        return tensor.as_strided_(*layout)
    return _empty(layout, tensor).copy_(tensor)


def forward(x: Tensor, w: Tensor, bias: Tensor | None, call: Call) -> Tensor:
    layer, layouts, name, keywords = call
    with event(name):
        y, function = _empty(layouts.y, x), fc.conv if layer.output_padding is None else fc.conv_transpose
        function(array_of(x), array_of(w), array_of(bias), out=array_of(y), workers=workers(), **keywords)
    return y


def gradients(
    x: Tensor, w: Tensor, dy: Tensor, call: Call, needs: Sequence[bool], method: str
) -> list[Tensor | None]:
    """Of x, w and the bias."""
    layer, layouts, name, _ = call
    options = {**layer.shared(), "padding_mode": layer.padding_mode, "method": method, "workers": workers()}
    is_transposed = layer.output_padding is not None
    dx = dw = dbias = None
    with event(f"{name}_backward"):
        if needs[0]:
            dx = _empty(layouts.dx, x)
            if is_transposed:
                fc.conv(array_of(dy), array_of(w), out=array_of(dx), **options)
            else:
                fc.conv_backward_data(array_of(dy), array_of(w), tuple(x.shape), out=array_of(dx), **options)
        if needs[1]:
            fine, coarse = map(array_of, (dy, x) if is_transposed else (x, dy))
            dw, dbias = map(tensor_of, fc.conv_backward_weights(fine, coarse, tuple(w.shape), **options))
            dw = _in_layout(dw, layouts.dw)
        if needs[2] and (is_transposed or not needs[1]):
            dbias = dy.sum([axis for axis in range(dy.ndim) if axis != dy.ndim - w.ndim + 1])
    return [dx, dw, dbias if needs[2] else None]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        ctx.save_for_backward(x, w, bias)
        ctx.call, ctx.method = call, settings.current().method
        return forward(x, w, bias, call)

    @staticmethod
    @untraced
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, w, bias), call, needs = ctx.saved_tensors, ctx.call, ctx.needs_input_grad[:3]
        if is_plain_backward(dy):
            return (*gradients(x, w, dy, call, needs, ctx.method), None)
        return (*pytorchs_gradients(call.layer.in_pytorch, (x, w, bias), needs, [dy]), None)
