"""A convolution module's options at the time of a call, read as PyTorch reads them."""

from operator import ge
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

Pads = tuple[tuple[int, int], ...]
Sizes = tuple[int, ...]


class Layer(NamedTuple):
    stride: tuple[int, ...]
    padding: Pads
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str
    output_padding: tuple[int, ...] | None  #: None unless transposed

    @property
    def name(self) -> str:
        return f"conv{'' if self.output_padding is None else '_transpose'}{len(self.stride)}d"

    def shared(self) -> dict[str, Any]:
        """The keywords that all three passes take."""
        return {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "groups": self.groups,
        }

    def keywords(self) -> dict[str, Any]:
        """Those of the forward pass."""
        if self.output_padding is None:
            return {**self.shared(), "padding_mode": self.padding_mode}
        return {**self.shared(), "output_padding": self.output_padding}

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

    def result_shape(self, x: Sizes, w: Sizes, bias: Sizes | None) -> Sizes | None:
        """None for shapes that PyTorch refuses."""
        rank, extra = len(self.stride), self.output_padding
        if len(x) not in (rank + 1, rank + 2) or w[0] % self.groups:
            return None
        inputs, outputs = w[1] * self.groups, w[0]
        if extra is not None:
            inputs, outputs = outputs, inputs
        sizes = []
        for axis, size in enumerate(x[-rank:]):
            pads, stride = self.padding[axis], self.stride[axis]
            reach = self.dilation[axis] * (w[2 + axis] - 1)
            if max(pads) > {"reflect": size - 1, "circular": size}.get(self.padding_mode, max(pads)):
                return None
            if extra is None:
                sizes.append((size + sum(pads) - reach - 1) // stride + 1)
            else:
                sizes.append((size - 1) * stride + reach + 1 - sum(pads) + extra[axis])
        if x[-rank - 1] != inputs or min(sizes) < 1 or bias not in (None, (outputs,)):
            return None
        return (*x[: -rank - 1], outputs, *sizes)


def _integers(value: Any, count: int, least: int) -> tuple[int, ...] | None:
    """Models do assign plain integers, and lists, to a module's options."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,) * count
    for each in values:
        if not (type(each) is int or isinstance(each, np.integer)) or each < least:
            return None
    return values if len(values) == count else None


class Options(NamedTuple):
    """A module's attributes as they are, valid or not."""

    rank: int
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    padding_mode: Any
    #: For modes other than zeros, PyTorch keeps the padding that it worked out when the module was made.
    last_first: Any
    output_padding: Any  #: None unless transposed

    def in_pytorch(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        rank, stride, padding, dilation, groups, mode, last_first, extra = self
        if extra is not None:
            transposed = getattr(functional, f"conv_transpose{rank}d")
            return transposed(x, w, bias, stride, padding, extra, groups, dilation)
        if mode != "zeros":
            x, padding = functional.pad(x, last_first, mode=mode), (0,) * rank
        return getattr(functional, f"conv{rank}d")(x, w, bias, stride, padding, dilation, groups)

    def layer(self, w: tuple[int, ...]) -> Layer | None:
        """For weights of this shape. None if it is left to PyTorch, which most likely refuses it."""
        rank, given = self.rank, self.output_padding
        stride, dilation = _integers(self.stride, rank, 1), _integers(self.dilation, rank, 1)
        if not (stride and dilation and len(w) == rank + 2 and _integers([self.groups], 1, 1)):
            return None
        padding, extra = self._pads(w, stride, dilation), None if given is None else _integers(given, rank, 0)
        if padding is None or (given is not None and (extra is None or any(map(ge, extra, stride)))):
            return None
        return Layer(stride, padding, dilation, self.groups, self.padding_mode, extra)

    def _pads(self, w: tuple[int, ...], stride: tuple[int, ...], dilation: tuple[int, ...]) -> Pads | None:
        rank, padding = self.rank, self.padding
        if self.padding_mode in ("reflect", "replicate", "circular"):
            last_first = _integers(self.last_first, 2 * rank, 0)
            return tuple(zip(last_first[-2::-2], last_first[::-2], strict=True)) if last_first else None
        if self.padding_mode != "zeros":
            return None
        if not isinstance(padding, str):
            both = _integers(padding, rank, 0)
            return tuple(zip(both, both, strict=True)) if both else None
        if padding == "same" and max(stride) == 1:
            reaches = [gap * (taps - 1) for gap, taps in zip(dilation, w[2:], strict=True)]
            return tuple((reach // 2, reach - reach // 2) for reach in reaches)
        return ((0, 0),) * rank if padding == "valid" else None
