"""Arrays on a device: where they are, and how they lie in its memory. Nothing here reads an element."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np

from fastconv._api.inputs import Array, DType, as_array, as_dtype, overlaps_itself
from fastconv._core.device import on_device
from fastconv._core.problem import Order
from fastconv._core.quantized import Quantized
from fastconv._cuda import kernels as cuda
from fastconv._graph.ops.axes import AxisMap, Extent

#: A ``cupy.ndarray``.
DeviceArray = Any
_ALIGNMENT = 16

cupy = cache(cuda.cupy)


def _converted(name: str, value: Any) -> DeviceArray:
    if on_device(value):
        return cupy().from_dlpack(value) if hasattr(value, "__dlpack__") else cupy().asarray(value)
    if value is None or isinstance(value, Quantized):
        as_array(name, value)  # it says why these are refused
    raise TypeError(
        f"{name} is on the host, but other arrays of this call are on a CUDA device; "
        "move it there with cupy.asarray"
    )


def _check_native(name: str, dtype: DType) -> None:
    if not dtype.isnative:
        raise TypeError(f"{name} must have the native byte order on a CUDA device, got {dtype}")


def as_device(name: str, value: Any, ordinal: int | None = None) -> DeviceArray:
    """`value` as a CuPy array, without a copy. It must be on the device `ordinal`, if that is given."""
    if not isinstance(value, cupy().ndarray):
        value = _converted(name, value)
    if ordinal is not None and value.data.device_id != ordinal and value.size:
        raise ValueError(
            f"{name} is on CUDA device {value.data.device_id}, but the call's first array is on "
            f"device {ordinal}; move them all to one device"
        )
    _check_native(name, value.dtype)
    if value.data.ptr % value.itemsize:
        raise ValueError(f"{name} does not start on a multiple of its {value.itemsize}-byte elements")
    return value


def together(**arrays: Any) -> list[DeviceArray]:
    """The arrays, which must be on the device of the first. Only `bias` and `out` may be None."""
    found: list[DeviceArray] = []
    ordinal = None
    for name, value in arrays.items():
        found.append(None if value is None and name in ("bias", "out") else as_device(name, value, ordinal))
        ordinal = found[0].data.device_id
    return found


def mark(array: DeviceArray | None) -> Hashable:
    """All that checking and planning learn from an array."""
    return None if array is None else (array.shape, array.strides, array.dtype, array.data.ptr % _ALIGNMENT)


def stand_in(array: DeviceArray) -> Array:
    """A host array of the same shape and type, for the checks that the CPU's calls make."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def check_out(out: DeviceArray, shape: tuple[int, ...]) -> None:
    if out.dtype.kind == "b":
        raise TypeError(f"out must have an integer or float type of at most 64 bits, got {out.dtype}")
    as_dtype(out.dtype)
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape} but the result has shape {shape}")
    if out.size and overlaps_itself(out):
        raise ValueError(f"out has elements that share memory (strides {out.strides}); pass a copy")


def _bounds(array: DeviceArray) -> tuple[int, int]:
    low = high = array.data.ptr
    for size, stride in zip(array.shape, array.strides, strict=True):
        low, high = low + min(0, (size - 1) * stride), high + max(0, (size - 1) * stride)
    return low, high + array.itemsize


def may_overlap(a: DeviceArray, b: DeviceArray) -> bool:
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    return a_low < b_high and b_low < a_high


def flat(array: DeviceArray) -> DeviceArray:
    return array if array.flags.c_contiguous else array.copy("C")


class Image:
    """The dense form of a call's x or y. If `like` is given, it has that array's memory order."""

    def __init__(
        self, frame: AxisMap, extent: Extent, dtype: DType, inner: bool, like: DeviceArray = None
    ) -> None:
        _check_native("dtype", dtype)
        self.shape, self.dtype, channel = frame.shape(extent), dtype, frame.channel_dimension
        self.inner = inner if like is None else frame.has_channels_inner(like.shape, like.strides)
        order = [dimension for dimension in range(len(self.shape)) if dimension != channel]
        order.insert(len(order) if self.inner else frame.has_batch, channel)
        self._memory = tuple(self.shape[dimension] for dimension in order)
        self._axes = None if order == sorted(order) else tuple(map(order.index, range(len(order))))
        #: Whether kernels can take `like` as it is.
        self.is_dense = like is not None and bool(like.transpose(order).flags.c_contiguous)
        is_aligned = not self.is_dense or like.data.ptr % _ALIGNMENT == 0
        self.order = Order(self.inner and extent.channels > 1, is_aligned)

    def allocate(self) -> DeviceArray:
        array = cupy().empty(self._memory, self.dtype)
        return array if self._axes is None else array.transpose(self._axes)

    def dense(self, array: DeviceArray) -> DeviceArray:
        if self.is_dense:
            return array
        copy = self.allocate()
        copy[...] = array
        return copy
