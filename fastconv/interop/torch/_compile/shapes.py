"""The rules of operators that read sizes, or only arrange elements."""

import operator
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from fastconv.interop.torch._compile.table import Kind, listed, require, translates

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@translates(Kind.VIEW, "size", torch.ops.aten.sym_size.int)
def _size(input: Any, dim: int | None = None) -> Any:
    return input.shape if dim is None else input.shape[dim]


@translates(Kind.VIEW, getattr)
def _attribute(input: Any, name: str) -> Any:
    require(name in ("shape", "T", "mT"), f"the attribute {name}")
    return getattr(input, name)


@translates(Kind.VIEW, operator.getitem)
def _item(input: Any, index: Any) -> Any:
    for item in index if type(index) is tuple else (index,):
        is_number = isinstance(item, int) and not isinstance(item, bool)
        require(is_number or item is None or item is ... or type(item) is slice, "advanced indexing")
    return input[index]


@translates(Kind.VIEW, torch.reshape, "reshape", "view")
def _reshape(input: Any, *sizes: Any, shape: Any = None) -> Any:
    require(not any(isinstance(size, torch.dtype) for size in sizes), "a view as another type")
    return input.reshape(listed(sizes or shape))


@translates(Kind.VIEW, torch.flatten, "flatten")
def _flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape, first, end = input.shape, start_dim % input.ndim, end_dim % input.ndim + 1
    return input.reshape(*shape[:first], prod(shape[first:end]), *shape[end:])


@translates(Kind.VIEW, torch.unflatten, "unflatten")
def _unflatten(input: Any, dim: int, sizes: Any) -> Any:
    return input.reshape(*input.shape[:dim], *sizes, *input.shape[dim % input.ndim + 1 :])


@translates(Kind.VIEW, torch.squeeze, "squeeze")
def _squeeze(input: Any, dim: Any = None) -> Any:
    return input.squeeze(None if dim is None else tuple(i for i in listed(dim) if input.shape[i] == 1))


@translates(Kind.VIEW, "expand")
def _expand(input: Any, *sizes: Any) -> Any:
    wanted = listed(sizes)
    own = enumerate(wanted, -len(wanted))
    return np.broadcast_to(input, [input.shape[axis] if size == -1 else size for axis, size in own])


@translates(Kind.VIEW, torch.split, "split")
def _split(tensor: Any, split_size_or_sections: Any, dim: int = 0) -> Any:
    if not isinstance(each := split_size_or_sections, int):
        return np.split(tensor, list(accumulate(each))[:-1], dim)
    return np.split(tensor, [i * each for i in range(1, (tensor.shape[dim] + each - 1) // each)], dim)


@translates(Kind.VIEW, torch.chunk, "chunk")
def _chunk(input: Any, chunks: int, dim: int = 0) -> Any:
    return _split(input, (input.shape[dim] + chunks - 1) // chunks, dim)


@translates(Kind.VIEW, functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    require(not (training and p), "dropout, which draws from PyTorch's generator")
    return input


translates(Kind.VIEW, torch.permute, "permute")(
    lambda input, *axes, dims=None: input.transpose(listed(axes or dims))
)
translates(Kind.VIEW, torch.transpose, "transpose")(lambda input, dim0, dim1: input.swapaxes(dim0, dim1))
translates(Kind.VIEW, torch.t, "t")(lambda input: input.T)
translates(Kind.VIEW, torch.unsqueeze, "unsqueeze")(lambda input, dim: np.expand_dims(input, dim))
translates(Kind.VIEW, "view_as", "reshape_as")(lambda input, other: input.reshape(other.shape))
translates(Kind.VIEW, "expand_as")(lambda input, other: np.broadcast_to(input, other.shape))
# A node whose result has another type or device than the rule's is declined.
translates(Kind.VIEW, "contiguous", "to", "float", "double", "type_as")(lambda input, *_, **__: input)
translates(Kind.PLAIN, torch.clone, "clone")(lambda input, memory_format=None: input.copy())
translates(Kind.PLAIN, torch.cat, torch.concat)(lambda tensors, dim=0: np.concatenate(list(tensors), dim))
translates(Kind.PLAIN, torch.stack)(lambda tensors, dim=0: np.stack(list(tensors), dim))


@translates(Kind.PLAIN, functional.pad, torch._C._nn.pad)
def _pad(input: Any, pad: Any, mode: str = "constant", value: float | None = None) -> Any:
    pairs = [(0, 0)] * (input.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    if mode != "constant":
        return np.pad(input, pairs, _PAD_MODES[mode])  # type: ignore[call-overload]
    if any(cells < 0 for cells in pad):
        crops = zip(input.shape, pairs, strict=True)
        input = input[tuple(slice(max(-before, 0), size + min(after, 0)) for size, (before, after) in crops)]
    return np.pad(input, [(max(a, 0), max(b, 0)) for a, b in pairs], constant_values=value or 0)


@translates(Kind.PLAIN, functional.pixel_shuffle)
def _pixel_shuffle(input: Any, upscale_factor: int) -> Any:
    (*batch, _, height, width), factor = input.shape, upscale_factor
    cells = input.reshape(*batch, -1, factor, factor, height, width)
    return np.moveaxis(cells, (-4, -3), (-3, -1)).reshape(*batch, -1, height * factor, width * factor)
