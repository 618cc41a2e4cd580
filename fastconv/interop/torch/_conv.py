"""Convolution on tensors, with autograd."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import fastconv as fc
from fastconv.interop.torch._tensors import (
    array_of,
    is_plain_backward,
    needs_gradient,
    pytorchs_gradients,
    tensor_of,
    workers,
)

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
#: NumPy asks for huge pages from this size on. PyTorch does not, and faults can cost more than the sums.
_HUGE_BYTES = 4 << 20


class Layer(NamedTuple):
    """A module's options at the time of a call."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str
    output_padding: tuple[int, ...] | None  #: None unless transposed
    in_pytorch: Callable[..., Tensor]  #: of x, w and the bias

    def options(self) -> dict[str, Any]:
        shared = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return {**shared, "groups": self.groups, "workers": workers()}

    def result_shape(self, x: Tensor, w: Tensor) -> list[int] | None:
        """None for a call that PyTorch refuses, or whose gradients are not the plain passes."""
        rank, extra = w.ndim - 2, self.output_padding
        lengths = {len(self.stride), len(self.padding), len(self.dilation), len(extra or self.stride)}
        if x.ndim not in (rank + 1, rank + 2) or lengths != {rank}:
            return None
        inputs, outputs = w.shape[1] * self.groups, w.shape[0]
        if extra is not None:
            inputs, outputs = outputs, inputs
        sizes = []
        for axis, size in enumerate(x.shape[-rank:]):
            pads, stride = self.padding[axis], self.stride[axis]
            reach = self.dilation[axis] * (w.shape[2 + axis] - 1)
            widest = {"reflect": size - 1, "circular": size}.get(self.padding_mode, max(pads))
            if min(pads) < 0 or max(pads) > widest or stride < 1 or (extra and extra[axis] >= stride):
                return None
            if extra is None:
                sizes.append((size + sum(pads) - reach - 1) // stride + 1)
            else:
                sizes.append((size - 1) * stride + reach + 1 - sum(pads) + extra[axis])
        is_valid = x.shape[-rank - 1] == inputs and min(sizes) > 0
        return [*x.shape[: -rank - 1], outputs, *sizes] if is_valid else None


def convolve(layer: Layer, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    shape = layer.result_shape(x, w)
    if shape is None:
        return layer.in_pytorch(x, w, bias)
    if needs_gradient(x, w, bias):
        y: Tensor = _Convolution.apply(x, w, bias, layer, shape)
        return y
    return _forward(x, w, bias, layer, shape)


def _is_channels_last(tensor: Tensor) -> bool:
    steps = tensor.stride()
    return bool(steps[1] == 1 and steps[2] > 1 and steps[2] >= steps[-1] >= tensor.shape[1])


def _empty(shape: Any, x: Tensor, w: Tensor) -> Tensor:
    """In the memory format that PyTorch would give, since the model may go on to `view` it."""
    is_last = x.ndim == w.ndim > 3 and (_is_channels_last(x) or _is_channels_last(w))
    order = _CHANNELS_LAST[x.ndim] if is_last else torch.contiguous_format
    size = prod(shape) * x.element_size()
    if size < _HUGE_BYTES:
        return torch.empty(shape, dtype=x.dtype, device="cpu", memory_format=order)
    steps = torch.empty(shape, device="meta", memory_format=order).stride()
    memory, strides = np.empty(size + 64, np.uint8), [step * x.element_size() for step in steps]
    return torch.from_numpy(np.ndarray(shape, array_of(x).dtype, memory, -memory.ctypes.data % 64, strides))


def _forward(x: Tensor, w: Tensor, bias: Tensor | None, layer: Layer, shape: list[int]) -> Tensor:
    y = _empty(shape, x, w)
    arrays, options = (array_of(x), array_of(w), array_of(bias)), layer.options()
    if layer.output_padding is None:
        fc.conv(*arrays, padding_mode=layer.padding_mode, out=array_of(y), **options)
    else:
        fc.conv_transpose(*arrays, output_padding=layer.output_padding, out=array_of(y), **options)
    return y


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, layer: Layer, shape: list[int]
    ) -> Tensor:
        ctx.save_for_backward(x, w, bias)
        ctx.layer = layer
        return _forward(x, w, bias, layer, shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, w, bias), layer, needs = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad[:3]
        if not is_plain_backward(dy):
            found = pytorchs_gradients(lambda *inputs: [layer.in_pytorch(*inputs)], (x, w, bias), needs, [dy])
            return (*found, None, None)
        options = {**layer.options(), "padding_mode": layer.padding_mode}
        is_transposed = layer.output_padding is not None
        dx = dw = dbias = None
        if needs[0]:
            dx = _empty(x.shape, x, w)
            if is_transposed:
                fc.conv(array_of(dy), array_of(w), out=array_of(dx), **options)
            else:
                fc.conv_backward_data(array_of(dy), array_of(w), tuple(x.shape), out=array_of(dx), **options)
        if needs[1]:
            fine, coarse = map(array_of, (dy, x) if is_transposed else (x, dy))
            dw, dbias = map(tensor_of, fc.conv_backward_weights(fine, coarse, tuple(w.shape), **options))
        if needs[2] and (is_transposed or not needs[1]):
            dbias = dy.sum([axis for axis in range(dy.ndim) if axis != dy.ndim - w.ndim + 1])
        return dx, dw, dbias if needs[2] else None, None, None
