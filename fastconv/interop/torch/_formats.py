"""The strides that PyTorch gives a convolution's results. Models go on to `view` them.

Each step of PyTorch's call reads a memory format from strides, so the steps are followed here, without data.
"""

from math import prod
from typing import Any, NamedTuple

import torch

from fastconv.interop.torch._layer import Layer, Sizes


def _inner_first(ndim: int, is_last: bool) -> Sizes:
    return (1, *range(ndim - 1, 1, -1), 0) if is_last else tuple(range(ndim - 1, -1, -1))


class Layout(NamedTuple):
    shape: Sizes
    strides: Sizes

    @classmethod
    def dense(cls, shape: Sizes, is_last: bool = False) -> "Layout":
        order = _inner_first(len(shape), is_last)
        steps = [prod(shape[inner] for inner in order[: order.index(axis)]) for axis in range(len(shape))]
        return cls(shape, tuple(steps))

    @property
    def is_last(self) -> bool:
        """Whether PyTorch takes it for channels-last. The strides of axes of size 1 count too."""
        if len(self.shape) < 4:
            return False
        order = _inner_first(len(self.shape), True)
        extents = [self.shape[axis] * self.strides[axis] for axis in order[:-1]]
        is_nested = all(self.strides[axis] >= extent for axis, extent in zip(order[1:], extents, strict=True))
        return is_nested and extents[-1] > self.strides[1] > 0

    def contiguous(self, is_last: bool) -> "Layout":
        """As `Tensor.contiguous`, which leaves alone a tensor that differs only along axes of size 1."""
        dense = self.dense(self.shape, is_last)
        return self if self.is_like(dense) else dense

    def is_like(self, other: "Layout") -> bool:
        """Whether the strides differ only along axes of size 1."""
        return all(size == 1 or a == b for size, a, b in zip(*self, other.strides, strict=True))

    def with_axis(self, axis: int) -> "Layout":
        shape, strides = self
        step = shape[axis] * strides[axis]
        return Layout((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], step, *strides[axis:]))

    def without_axis(self, axis: int) -> "Layout":
        return Layout(*(values[:axis] + values[axis + 1 :] for values in self))

    def group(self, axis: int, groups: int) -> "Layout":
        """The first of equal parts, made contiguous."""
        shape = (*self.shape[:axis], self.shape[axis] // groups, *self.shape[axis + 1 :])
        return Layout(shape, self.strides).contiguous(self.is_last)


class Results(NamedTuple):
    y: Layout
    dx: Layout
    dw: Layout


def _backend(layer: Layer, x: Sizes, w: Sizes, dtype: Any) -> tuple[bool, bool]:
    """Whether the implementation that PyTorch picks for these sizes takes channels-last, and takes groups."""
    one, (_, padding) = torch.empty((), dtype=dtype, device="cpu"), layer.split_padding()
    transposed = (layer.output_padding is not None, layer.output_padding or (0,) * len(padding))
    options = (layer.stride, padding, layer.dilation, *transposed, layer.groups)
    backend = torch._C._select_conv_backend(one.expand(x), one.expand(w), None, *options, None)
    probe = one.new_empty_strided(*Layout.dense((2,) * max(len(x), 4), True))
    found = torch._C._conv_determine_backend_memory_format(probe, probe, backend)
    return found != torch.contiguous_format, not backend.name.startswith("Slow")


def _are_last(x: Layout, w: Layout, y: Sizes, groups: int, takes_groups: bool) -> list[bool]:
    """For y, dx and dw, in an implementation that takes channels-last."""
    if takes_groups or not (x.is_last or w.is_last):
        return [x.is_last or w.is_last] * 3
    # The others look at the strides again, group by group, and so does the `cat` that joins their results.
    x, w = x.contiguous(True), w.contiguous(True)
    if groups == 1:
        return [x.is_last or w.is_last] * 3
    parts = (Layout.dense(y).group(1, groups), x.group(1, groups), w.group(0, groups))
    return [Layout.dense(part.shape, parts[1].is_last or parts[2].is_last).is_last for part in parts]


def layouts_of(layer: Layer, x: Layout, w: Layout, y: Sizes, dtype: Any, on_cuda: bool = False) -> Results:
    """Those of the result, whose shape is `y`, and of the gradients. They follow the `circumstances` too."""
    rank, mode, (pads, _) = len(layer.stride), layer.padding_mode, layer.split_padding()
    if is_single := len(x.shape) == rank + 1:
        x, y = x.with_axis(0), (1, *y)
    padded = x
    if mode != "zeros" or any(map(any, pads)):
        keeps_format = mode == "zeros" or (mode != "circular" and not is_single)
        sizes = (size + sum(pair) for size, pair in zip(x.shape[2:], pads, strict=True))
        padded = Layout.dense((*x.shape[:2], *sizes), keeps_format and x.is_last)
    if on_cuda:
        takes_last, takes_groups = torch._C._get_cudnn_enabled(), True
    else:
        takes_last, takes_groups = _backend(layer, padded.shape, w.shape, dtype)
    images = (padded, w, y)
    if rank == 1:  # it runs as an image of one row
        images = (padded.contiguous(False).with_axis(2), w.with_axis(2), (*y[:2], 1, y[2]))
    are_last = _are_last(*images, layer.groups, takes_groups) if takes_last else [False] * 3
    if mode != "zeros":  # dx comes from the padding's own gradient
        are_last[1] = padded.is_last
    found = Results(*map(Layout.dense, (y, x.shape, w.shape), are_last))
    return Results(found.y.without_axis(0), found.dx.without_axis(0), found.dw) if is_single else found


def circumstances() -> tuple[int, bool, bool]:
    return torch.get_num_threads(), torch._C._get_mkldnn_enabled(), torch._C._get_nnpack_enabled()
