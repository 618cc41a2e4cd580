"""Checks strides, dilations and padding, and finds the sizes that they give."""

from typing import Any, NamedTuple

import numpy as np

from fastconv._core import checks
from fastconv._core.problem import PADDING_MODES
from fastconv._core.sizes import greater

PerAxis = Any  #: an int, or one per spatial axis
Padding = Any  #: a name, an int, or an int or a pair per spatial axis
Pads = tuple[tuple[int, int], ...]
Sizes = tuple[int, ...]

PADDING_NAMES = ("valid", "same", "full", "causal")
#: No stride, padding or dilated kernel may span more cells, which keeps all offsets within 64 bits.
MOST_CELLS = 1 << 40


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _cells(name: str, value: Any, least: int) -> int:
    number = value if type(value) is int and value >= least else checks.integer(name, value, least)
    if number > MOST_CELLS:
        raise ValueError(f"{name} must be at most 2**40, got {number}")
    return number


def per_axis(name: str, value: PerAxis, rank: int, least: int = 1) -> tuple[int, ...]:
    if not is_sequence(value):
        return (_cells(name, value, least),) * rank
    if len(value) != rank:
        raise ValueError(
            f"{name} must be an int, or one for each of the {rank} spatial axes, got {checks.shown(value)}"
        )
    return tuple(_cells(name, item, least) for item in value)


def shape_argument(name: str, value: Any) -> tuple[int, ...]:
    if not is_sequence(value):
        raise TypeError(f"{name} must be a sequence of integers, got {checks.shown(value)}")
    if isinstance(value, np.ndarray) and value.ndim > 1:
        raise TypeError(f"{name} must be a shape, got an array of shape {value.shape}; pass its .shape")
    return tuple(checks.integer(f"each size in {name}", size, 0) for size in value)


def checked_padding(padding: Padding, rank: int) -> str | Pads:
    if isinstance(padding, str):
        if padding in PADDING_MODES:
            raise ValueError(
                f"padding says how much to pad, got {padding!r}; pass padding='same' or a number, "
                f"and padding_mode={padding!r}"
            )
        return checks.choice("padding", padding, PADDING_NAMES)
    if not is_sequence(padding):
        return ((_cells("padding", padding, 0),) * 2,) * rank
    items = [padding] if rank == 1 and len(padding) == 2 and not is_sequence(padding[0]) else padding
    if len(items) != rank or any(is_sequence(item) and len(item) != 2 for item in items):
        raise ValueError(
            f"padding must have an int or a (before, after) pair for each of the {rank} spatial axes, "
            f"got {checks.shown(padding)}"
        )
    pairs = (per_axis("padding", item, 2, 0) for item in items)
    return tuple((before, after) for before, after in pairs)


class SlidingWindow(NamedTuple):
    """A kernel and how it moves, per spatial axis of the user."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: str | Pads

    @classmethod
    def of(
        cls, kernel: tuple[int, ...], stride: PerAxis, dilation: PerAxis, padding: Padding
    ) -> "SlidingWindow":
        rank = len(kernel)
        steps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
        window = cls(kernel, *steps, checked_padding(padding, rank))
        if max(window.span) > MOST_CELLS:
            raise ValueError(f"dilation {window.dilation} makes the kernel span more than 2**40 cells")
        return window

    @property
    def span(self) -> tuple[int, ...]:
        return tuple([(taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True)])

    def pads(self, sizes: tuple[int, ...]) -> Pads:
        """The cells before and after each axis of an input."""
        if not isinstance(self.padding, str):
            return self.padding
        pads = []
        for size, span, stride in zip(sizes, self.span, self.stride, strict=True):
            if self.padding == "same":
                total = greater(0, (size - 1) // stride * stride + span - size)
                pads.append((total // 2, total - total // 2))
            else:
                pads.append(((span - 1) * (self.padding != "valid"), (span - 1) * (self.padding == "full")))
        return tuple(pads)

    def outputs(self, name: str, sizes: tuple[int, ...]) -> tuple[Pads, tuple[int, ...]]:
        """The padding and the output sizes of a forward pass over the array `name`."""
        pads, outputs = self.pads(sizes), []
        for size, (before, after), span, stride in zip(sizes, pads, self.span, self.stride, strict=True):
            if size == 0 and self.padding in ("same", "causal"):
                outputs.append(0)
            elif before + size + after < span:
                raise ValueError(
                    f"{name} has spatial size {sizes}, which with padding {pads} is smaller than the "
                    f"kernel's span {self.span}; pad more, or check channels_last"
                )
            else:
                outputs.append((before + size + after - span) // stride + 1)
        return pads, tuple(outputs)

    def transposed_outputs(self, sizes: Sizes, extra: Sizes) -> tuple[Pads, Sizes]:
        """The cells trimmed from a transposed pass, and its output sizes."""
        grown = tuple(size * stride for size, stride in zip(sizes, self.stride, strict=True))
        pads = self.pads(grown)
        if self.padding == "causal":
            pads = tuple((0, before) for before, _ in pads)
        outputs = []
        for i, (before, after) in enumerate(pads):
            trimmed = grown[i] - self.stride[i] + self.span[i] - before - after
            outputs.append(extra[i] + (grown[i] if self.padding in ("same", "causal") else trimmed))
            if outputs[-1] < min(sizes[i], 1):
                raise ValueError(
                    f"padding {pads} trims away the whole result for x of spatial size {sizes}; use less"
                )
        return pads, tuple(outputs)
