"""Convolution on tensors, with autograd."""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastconv as fc
from fastconv.interop.torch._formats import Layout, Results, layouts_of
from fastconv.interop.torch._layer import Layer
from fastconv.interop.torch._tensors import (
    array_of,
    is_plain_backward,
    needs_gradient,
    pytorchs_gradients,
    tensor_of,
)

#: NumPy asks for huge pages from this size on. PyTorch does not, and faults can cost more than the sums.
_HUGE_BYTES = 4 << 20


def convolve(layer: Layer | None, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor | None:
    """None if the call is left to PyTorch."""
    if layer is None or (shape := layer.result_shape(x, w, bias)) is None:
        return None
    layouts = layouts_of(layer, x, w, shape)
    if needs_gradient(x, w, bias):
        y: Tensor = _Convolution.apply(x, w, bias, layer, layouts)
        return y
    return _forward(x, w, bias, layer, layouts)


def _empty(layout: Layout, like: Tensor) -> Tensor:
    shape, steps = layout
    size = prod(shape) * like.element_size()
    if size < _HUGE_BYTES:
        return torch.empty_strided(shape, steps, dtype=like.dtype, device="cpu")
    memory, strides = np.empty(size + 64, np.uint8), [step * like.element_size() for step in steps]
    return torch.from_numpy(
        np.ndarray(shape, array_of(like).dtype, memory, -memory.ctypes.data % 64, strides)
    )


def _in_layout(tensor: Tensor, layout: Layout) -> Tensor:
    return tensor if tensor.stride() == layout.strides else _empty(layout, tensor).copy_(tensor)


def _forward(x: Tensor, w: Tensor, bias: Tensor | None, layer: Layer, layouts: Results) -> Tensor:
    y = _empty(layouts.y, x)
    arrays, options = (array_of(x), array_of(w), array_of(bias)), layer.options()
    if layer.output_padding is None:
        fc.conv(*arrays, padding_mode=layer.padding_mode, out=array_of(y), **options)
    else:
        fc.conv_transpose(*arrays, output_padding=layer.output_padding, out=array_of(y), **options)
    return y


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, layer: Layer, layouts: Results
    ) -> Tensor:
        ctx.save_for_backward(x, w, bias)
        ctx.layer, ctx.layouts, ctx.method = layer, layouts, fc.get_config()["method"]
        return _forward(x, w, bias, layer, layouts)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, w, bias), layer, needs = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad[:3]
        if not is_plain_backward(dy):
            found = pytorchs_gradients(layer.in_pytorch, (x, w, bias), needs, [dy])
            return (*found, None, None)
        options = {**layer.options(), "padding_mode": layer.padding_mode, "method": ctx.method}
        is_transposed = layer.output_padding is not None
        dx = dw = dbias = None
        if needs[0]:
            dx = _empty(ctx.layouts.dx, x)
            if is_transposed:
                fc.conv(array_of(dy), array_of(w), out=array_of(dx), **options)
            else:
                fc.conv_backward_data(array_of(dy), array_of(w), tuple(x.shape), out=array_of(dx), **options)
        if needs[1]:
            fine, coarse = map(array_of, (dy, x) if is_transposed else (x, dy))
            dw, dbias = map(tensor_of, fc.conv_backward_weights(fine, coarse, tuple(w.shape), **options))
            dw = _in_layout(dw, ctx.layouts.dw)
        if needs[2] and (is_transposed or not needs[1]):
            dbias = dy.sum([axis for axis in range(dy.ndim) if axis != dy.ndim - w.ndim + 1])
        return dx, dw, dbias if needs[2] else None, None, None
