"""How a user's array maps to the five axes that kernels see."""

from collections.abc import Sequence
from typing import NamedTuple

from fastconv._core.dtypes import HALVES, DType, type_name
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, Order, Triple
from fastconv._graph.values import TensorSpec

_SPATIAL_NAMES = {1: "L", 2: "H, W", 3: "D, H, W"}


class Extent(NamedTuple):
    """An array's shape by meaning."""

    batch: int
    channels: int
    sizes: tuple[int, ...]


class AxisMap(NamedTuple):
    """What the dimensions of a call's x and y mean."""

    has_batch: bool
    channels_last: bool
    #: For each of the three spatial axes, the user's axis that it is; -1 for none.
    slots: tuple[int, ...]

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], rank: int, channels_last: bool, source: str) -> "AxisMap":
        """`source` says where the number of spatial axes, `rank`, comes from."""
        if len(shape) not in (rank + 1, rank + 2):
            raise ValueError(
                f"{name} has shape {shape} but {source} means {rank} spatial ax{'i' if rank == 1 else 'e'}s, "
                f"so {name} must be {layout_name(rank, channels_last)}, with or without N"
            )
        return cls(len(shape) == rank + 2, channels_last, (*(-1,) * (3 - rank), *range(rank)))

    def without(self, idle: Sequence[bool]) -> "AxisMap":
        """Put the axes along which nothing happens first, since lanes run along the last."""
        if not any(idle):
            return self
        return self._replace(slots=tuple(sorted(self.slots, key=lambda axis: axis >= 0 and not idle[axis])))

    @property
    def channel_dimension(self) -> int:
        return self.has_batch + (1 + max(self.slots) if self.channels_last else 0)

    @property
    def kernel_axes(self) -> bytes:
        """The axis of each dimension."""
        spatial = [DEPTH + self.slots.index(axis) for axis in range(1 + max(self.slots))]
        image = [*spatial, CHANNEL] if self.channels_last else [CHANNEL, *spatial]
        return bytes([BATCH, *image] if self.has_batch else image)

    def triple(self, values: Sequence[int], missing: int) -> Triple:
        """One value per spatial axis of the user, as one for each of the three."""
        padded = (*values, missing)
        depth, height, width = self.slots
        return padded[depth], padded[height], padded[width]

    def extent(self, shape: tuple[int, ...]) -> Extent:
        batch, image = (shape[0], shape[1:]) if self.has_batch else (1, shape)
        channels, sizes = (image[-1], image[:-1]) if self.channels_last else (image[0], image[1:])
        return Extent(batch, channels, sizes)

    def shape(self, extent: Extent) -> tuple[int, ...]:
        image = (*extent.sizes, extent.channels) if self.channels_last else (extent.channels, *extent.sizes)
        return (extent.batch, *image) if self.has_batch else image

    def has_channels_inner(self, spec: TensorSpec) -> bool:
        """Where sizes of 1 leave the memory order open, it is as the shape reads."""
        shape, strides = spec.shape, spec.strides
        channel, first = self.channel_dimension, self.has_batch + (not self.channels_last)
        spatial = [first + axis for axis in self.slots if axis >= 0 and shape[first + axis] > 1]
        if shape[channel] > 1 and spatial and strides[channel] and strides[spatial[-1]]:
            return abs(strides[channel]) < abs(strides[spatial[-1]])
        return self.channels_last

    def order(self, spec: TensorSpec, arithmetic: str) -> Order:
        """How a tensor lies in memory."""
        inner, channel = self.has_channels_inner(spec), self.channel_dimension
        width = self.has_batch + (not self.channels_last) + self.slots[2]
        along = channel if inner and spec.shape[channel] > 1 else width
        is_dense = spec.shape[along] == 1 or spec.strides[along] == spec.dtype.itemsize
        return _order(inner, is_dense and spec.aligned, spec.dtype, arithmetic)

    def dense(self, extent: Extent, dtype: DType, inner: bool, device: int | None = None) -> TensorSpec:
        """With the channels `inner`, or else outer."""
        return TensorSpec.dense(self.shape(extent), dtype, image_order(self.kernel_axes, inner), device)

    def result(
        self,
        extent: Extent,
        dtype: DType,
        arithmetic: str,
        x: TensorSpec,
        out: TensorSpec | None,
        inner: bool = False,
    ) -> tuple[TensorSpec, Order]:
        """`out`, or else a new tensor in the memory order of `x`, or with its channels `inner`."""
        if out is not None:
            return out, self.order(out, arithmetic)
        inner = inner or self.has_channels_inner(x)
        return self.dense(extent, dtype, inner, x.device), _order(inner, True, dtype, arithmetic)


def image_order(axes: bytes, channels_inner: bool) -> list[int]:
    """The dimensions of a dense x or y, from the slowest in memory to the fastest."""
    channel = axes.index(CHANNEL)
    order = [dimension for dimension in range(len(axes)) if dimension != channel]
    order.insert(len(order) if channels_inner else BATCH in axes, channel)
    return order


def _order(channels_inner: bool, is_dense: bool, dtype: DType, arithmetic: str) -> Order:
    name = type_name(dtype) if is_dense and dtype.isnative else None
    return Order(channels_inner, name == arithmetic, name not in HALVES)


def layout_name(rank: int, channels_last: bool) -> str:
    return f"(N, {_SPATIAL_NAMES[rank]}, C)" if channels_last else f"(N, C, {_SPATIAL_NAMES[rank]})"
