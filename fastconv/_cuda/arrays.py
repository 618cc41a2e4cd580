"""Arrays on a device, and how they get there."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from threading import get_ident
from typing import Any

import numpy as np

from fastconv._core.dtypes import Array, DType
from fastconv._cuda.foreign import borrowed
from fastconv._cuda.kernels import cupy
from fastconv._graph.values import TensorSpec

#: A ``cupy.ndarray``.
DeviceArray = Any


def on(ordinal: int) -> AbstractContextManager[Any]:
    """Makes a device the current one."""
    device: AbstractContextManager[Any] = cupy().cuda.Device(ordinal)
    return device


def check_native(name: str, dtype: DType) -> None:
    if not dtype.isnative:
        raise TypeError(f"{name} must have the native byte order on a CUDA device, got {dtype}")


def as_device(name: str, value: Any) -> DeviceArray:
    """Any library's array on a device as CuPy's, without a copy."""
    if not isinstance(value, cupy().ndarray):
        value = borrowed(name, value)
    check_native(name, value.dtype)
    return value


def _slowest_first(strides: Sequence[int]) -> tuple[list[int], list[int]]:
    """The dimensions in the order of their strides, and the permutation that undoes that."""
    order = sorted(range(len(strides)), key=lambda i: -abs(strides[i]))
    return order, [order.index(i) for i in range(len(order))]


def strided(array: DeviceArray, spec: TensorSpec) -> DeviceArray:
    """A view that starts where `array` does."""
    library = np if spec.device is None else cupy()
    return library.lib.stride_tricks.as_strided(array, spec.shape, spec.strides)


def upload(array: Array) -> DeviceArray:
    """A dense copy on the current device, in the same memory order and the native byte order."""
    order, back = _slowest_first(array.strides)
    dense = array.transpose(order).astype(array.dtype.newbyteorder("="), order="C", copy=False)
    return cupy().asarray(dense).transpose(back)


def download(array: DeviceArray) -> Array:
    with on(array.data.device_id):
        copy: Array = array.get()
    return copy


#: The uploads whose addresses are in a CUDA graph, which may be launched at any time.
_captured: dict[int, DeviceArray] = {}
#: `cudaStreamPerThread`, a handle that means another stream in each thread.
_PER_THREAD = 2


@lru_cache(512)
def _kept(ordinal: int, stream: object, dtype: DType, shape: tuple[int, ...], data: bytes) -> DeviceArray:
    return upload(np.frombuffer(data, dtype).reshape(shape).copy())


def uploaded(values: Array) -> DeviceArray:
    """A few values that seldom change, in C order. Each stream has its own copy, so none waits."""
    cuda = cupy().cuda
    ordinal, stream = cuda.runtime.getDevice(), cuda.get_current_stream()
    key = (get_ident(),) if stream.ptr == _PER_THREAD else stream.ptr
    array = _kept(ordinal, key, values.dtype, values.shape, values.tobytes())
    return _captured.setdefault(id(array), array) if stream.ptr and stream.is_capturing() else array
