"""Sliding windows over planes: padding, output sizes and the cells that each tap reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import index
from typing import Any

import numpy as np

from ._arrays import Array

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Pads = tuple[tuple[int, int], ...]

_NUMPY_MODES: dict[str, Any] = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}


def per_axis(value: PerAxis, name: str, axes: int, least: int = 1) -> tuple[int, ...]:
    """One int per axis, from one int or a sequence of them."""
    values = tuple(index(item) for item in np.ravel(value))
    if np.ndim(value) == 0:
        values *= axes
    if len(values) != axes or min(values) < least:
        raise ValueError(f"{name} must be one int or {axes} of them, each at least {least}, got {value}")
    return values


def _named_pad(name: str, size: int, span: int, stride: int) -> tuple[int, int]:
    outputs = -(-size // stride)
    missing = max((outputs - 1) * stride + span - size, 0)
    pads = {
        "valid": (0, 0),
        "full": (span - 1, span - 1),
        "causal": (span - 1, 0),
        "same": (missing // 2, missing - missing // 2),
    }
    if name not in pads:
        raise ValueError(f"padding must be numbers or one of {list(pads)}, got {name!r}")
    return pads[name]


@dataclass(frozen=True)
class Window:
    """A kernel's extent and the steps that it takes."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def of(cls, kernel: tuple[int, ...], stride: PerAxis, dilation: PerAxis) -> "Window":
        axes = len(kernel)
        if not 1 <= axes <= 3 or min(kernel) < 1:
            raise ValueError(f"a kernel must have 1 to 3 spatial axes, none of them empty, got {kernel}")
        return cls(kernel, per_axis(stride, "stride", axes), per_axis(dilation, "dilation", axes))

    @property
    def span(self) -> tuple[int, ...]:
        return tuple(gap * (taps - 1) + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True))

    def pads(self, padding: Padding, sizes: Sequence[int]) -> Pads:
        """Cells before and after each axis of an input of these sizes."""
        if isinstance(padding, str):
            return tuple(
                _named_pad(padding, *axis) for axis in zip(sizes, self.span, self.stride, strict=True)
            )
        items: list[Any] = [padding] * len(sizes) if isinstance(padding, int | np.integer) else list(padding)
        if len(sizes) == 1 and len(items) == 2:
            items = [items]
        if len(items) != len(sizes):
            raise ValueError(
                f"padding must have one int or pair for each of {len(sizes)} axes, got {padding}"
            )
        pairs = (per_axis(item, "padding", 2, least=0) for item in items)
        return tuple((before, after) for before, after in pairs)

    def positions(self, padded: Sequence[int]) -> tuple[int, ...]:
        """How many times the window fits along each axis of a padded input."""
        if any(size < span for size, span in zip(padded, self.span, strict=True)):
            raise ValueError(f"the kernel spans {self.span} but the padded input is only {tuple(padded)}")
        axes = zip(padded, self.span, self.stride, strict=True)
        return tuple((size - span) // stride + 1 for size, span, stride in axes)

    def taps(self, positions: Sequence[int]) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """For each tap in row-major order, its index into the weights and the cells that it meets."""
        for tap in np.ndindex(*self.kernel):
            axes = zip(tap, self.dilation, self.stride, positions, strict=True)
            cells = (slice(i * gap, i * gap + count * stride, stride) for i, gap, stride, count in axes)
            yield (..., *tap), (..., *cells)


def padded_sizes(sizes: Sequence[int], pads: Pads) -> tuple[int, ...]:
    return tuple(size + sum(pair) for size, pair in zip(sizes, pads, strict=True))


def _sources(size: int, before: int, after: int, mode: str) -> Array:
    """The cell that each padded one copies. NumPy 1 reflects wide pads wrongly unless they are equal."""
    if mode not in _NUMPY_MODES:
        raise ValueError(f"padding_mode must be one of {['zeros', *_NUMPY_MODES]}, got {mode!r}")
    most = max(before, after)
    cells: Array = np.pad(np.arange(size), most, _NUMPY_MODES[mode])
    return cells[most - before : most + size + after]


def pad(planes: Array, pads: Pads, mode: str = "zeros", fill: float = 0) -> Array:
    if mode == "zeros":
        return np.pad(planes, ((0, 0), (0, 0), *pads), constant_values=fill)
    for axis, (before, after) in enumerate(pads, start=2):
        planes = planes.take(_sources(planes.shape[axis], before, after, mode), axis)
    return planes


def unpad(padded: Array, pads: Pads, mode: str = "zeros") -> Array:
    """The adjoint of `pad`: each border cell is added to the cell that it was copied from."""
    for axis, (before, after) in enumerate(pads, start=2):
        lines = np.moveaxis(padded, axis, 0)
        size = len(lines) - before - after
        inner = lines[before : before + size].copy(order="K")
        if mode != "zeros":
            source = _sources(size, before, after, mode)
            for cell in (*range(before), *range(before + size, len(lines))):
                inner[source[cell]] += lines[cell]
        padded = np.moveaxis(inner, 0, axis)
    return padded
