"""A convolution module's options at the time of a call, read as PyTorch reads them."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from fastconv.interop.torch._tensors import workers

Pads = tuple[tuple[int, int], ...]


class Layer(NamedTuple):
    stride: tuple[int, ...]
    padding: Pads
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str
    output_padding: tuple[int, ...] | None  #: None unless transposed

    def options(self) -> dict[str, Any]:
        shared = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return {**shared, "groups": self.groups, "workers": workers()}

    def split_padding(self) -> tuple[Pads, tuple[int, ...]]:
        """What PyTorch pads in a step of its own, and what its convolution then adds on both sides."""
        both = tuple(min(pads) if self.padding_mode == "zeros" else 0 for pads in self.padding)
        return tuple((a - pad, b - pad) for (a, b), pad in zip(self.padding, both, strict=True)), both

    def in_pytorch(self, x: Tensor, w: Tensor, bias: Tensor | None) -> list[Tensor]:
        (first, both), rank = self.split_padding(), len(self.stride)
        if self.output_padding is not None:
            options = (self.stride, both, self.output_padding, self.groups, self.dilation)
            return [getattr(functional, f"conv_transpose{rank}d")(x, w, bias, *options)]
        if self.padding_mode != "zeros" or any(map(any, first)):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x = functional.pad(x, [pad for pads in first[::-1] for pad in pads], mode)
        return [
            getattr(functional, f"conv{rank}d")(x, w, bias, self.stride, both, self.dilation, self.groups)
        ]

    def result_shape(self, x: Tensor, w: Tensor, bias: Tensor | None) -> tuple[int, ...] | None:
        """None for a call that PyTorch refuses, or whose gradients are not the plain passes."""
        rank, extra = len(self.stride), self.output_padding
        if x.ndim not in (rank + 1, rank + 2) or w.shape[0] % self.groups:
            return None
        inputs, outputs = w.shape[1] * self.groups, w.shape[0]
        if extra is not None:
            inputs, outputs = outputs, inputs
        sizes = []
        for axis, size in enumerate(x.shape[-rank:]):
            pads, stride = self.padding[axis], self.stride[axis]
            reach = self.dilation[axis] * (w.shape[2 + axis] - 1)
            widest = {"reflect": size - 1, "circular": size}.get(self.padding_mode, max(pads))
            if max(pads) > widest or (extra and extra[axis] >= stride):
                return None
            if extra is None:
                sizes.append((size + sum(pads) - reach - 1) // stride + 1)
            else:
                sizes.append((size - 1) * stride + reach + 1 - sum(pads) + extra[axis])
        if x.shape[-rank - 1] != inputs or min(sizes) < 1 or (bias is not None and bias.shape != (outputs,)):
            return None
        return (*x.shape[: -rank - 1], outputs, *sizes)


def _integers(value: Any, count: int, least: int) -> tuple[int, ...] | None:
    """Models do assign plain integers, and lists, to a module's options."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,) * count
    for each in values:
        if not (type(each) is int or isinstance(each, np.integer)) or each < least:
            return None
    return values if len(values) == count else None


def _padding(module: Any, w: Tensor, stride: tuple[int, ...], dilation: tuple[int, ...]) -> Pads | None:
    rank, padding = len(stride), module.padding
    if module.padding_mode in ("reflect", "replicate", "circular"):
        # For these modes alone, PyTorch keeps the padding that it worked out when the module was made.
        last_first = _integers(module._reversed_padding_repeated_twice, 2 * rank, 0)
        return tuple(zip(last_first[-2::-2], last_first[::-2], strict=True)) if last_first else None
    if module.padding_mode != "zeros":
        return None
    if not isinstance(padding, str):
        both = _integers(padding, rank, 0)
        return tuple(zip(both, both, strict=True)) if both else None
    if padding == "same" and max(stride) == 1:
        reaches = [gap * (taps - 1) for gap, taps in zip(dilation, w.shape[2:], strict=True)]
        return tuple((reach // 2, reach - reach // 2) for reach in reaches)
    return ((0, 0),) * rank if padding == "valid" else None


def layer_of(module: Any, rank: int, w: Tensor, output_padding: Any = None) -> Layer | None:
    """None if the options are better left to PyTorch, which most likely refuses them."""
    stride, dilation = _integers(module.stride, rank, 1), _integers(module.dilation, rank, 1)
    if not (stride and dilation and w.ndim == rank + 2 and _integers([module.groups], 1, 1)):
        return None
    padding = _padding(module, w, stride, dilation)
    extra = None if output_padding is None else _integers(output_padding, rank, 0)
    if padding is None or (extra is None and output_padding is not None):
        return None
    return Layer(stride, padding, dilation, module.groups, module.padding_mode, extra)
