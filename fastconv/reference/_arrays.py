"""The way from a caller's arrays to float64, and back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


def is_quantized(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("values", "scale", "zero_point", "axis"))


def _has_mask(value: Any) -> bool:
    return any(map(_has_mask, value)) if isinstance(value, list | tuple) else np.ma.isMaskedArray(value)


def as_real(value: Any, name: str) -> Array:
    """View `value` as an array of real numbers, keeping its type."""
    if is_quantized(value):
        raise TypeError(
            f"{name} is Quantized, but there are no gradients of integers; pass {name}.dequantize()"
        )
    only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    if _has_mask(value) or _has_mask(value := np.from_dlpack(value) if only_dlpack else np.asanyarray(value)):
        raise TypeError(f"{name} is or holds a masked array; fill it first")
    array: Array = np.asarray(value)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    return array


def widen(value: Any, name: str, shape: tuple[int, ...] | None = None) -> Array:
    """Copy `value` to float64, checking its shape if one is given."""
    array = as_real(value, name)
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array.astype(np.float64)


def result_type(*inputs: Array, dtype: DTypeLike | None = None, out: Array | None = None) -> np.dtype[Any]:
    """`dtype`, else that of `out`, else the inputs' common type, with float64 for integers alone."""
    if dtype is not None:
        return np.dtype(dtype)
    if out is not None:
        return out.dtype
    common = np.result_type(*(array.dtype for array in inputs))
    return np.dtype(np.float64) if common.kind in "biu" else common


def narrow(values: Array, dtype: np.dtype[Any]) -> Array:
    """Round float64 values to `dtype`. Integers round half to even and saturate, and NaN becomes 0."""
    with np.errstate(all="ignore"):
        if dtype.kind not in "iu":
            return values.astype(dtype)
        limits = np.iinfo(dtype)
        whole = np.maximum(np.rint(np.nan_to_num(values)), limits.min)
        # The largest 64-bit integers are not floats, so the upper limit is put in after the cast.
        rounded: Array = np.where(whole >= limits.max, dtype.type(limits.max), whole.astype(dtype))
    return rounded


def check_whole(values: Array, dtype: np.dtype[Any], *inputs: Array) -> None:
    """Integers must give exact integers, but float64 rounds them from 2**53."""
    if dtype.kind in "iu" and inputs[0].dtype.kind in "iub":
        held = [a for a in inputs if a.dtype.kind in "iu"] + [values] * (dtype.itemsize == 8)
        if any((np.abs(array.astype(np.float64)) >= 2.0**53).any() for array in held):
            raise ValueError(f"the {dtype} result might not be exact, since float64 rounds from 2**53")


def deliver(values: Array, dtype: np.dtype[Any], like: Array, out: Array | None = None) -> Array:
    """Round `values` into `out`, or into a new array with the memory order of `like`."""
    if out is None:
        out = np.empty_like(like, dtype=dtype, shape=values.shape)
    elif out.shape != values.shape:
        raise ValueError(f"out must have shape {values.shape}, got {out.shape}")
    elif out.dtype != dtype:
        raise TypeError(f"out has type {out.dtype} but dtype is {dtype}")
    out[...] = narrow(values, dtype)
    return out


@dataclass(frozen=True)
class Layout:
    """What a caller's axes mean. The arithmetic works on *planes*: float64 ``(C, N, *spatial)``."""

    batched: bool
    channels_last: bool

    @classmethod
    def of(cls, x: Array, name: str, spatial_axes: int, channels_last: bool) -> "Layout":
        if x.ndim - spatial_axes not in (1, 2):
            raise ValueError(
                f"{name} must have {spatial_axes + 2} axes, or {spatial_axes + 1} without a batch, "
                f"got shape {x.shape}"
            )
        return cls(x.ndim == spatial_axes + 2, channels_last)

    def to_planes(self, x: Array) -> Array:
        batch = x if self.batched else x[None]
        return np.moveaxis(batch, -1 if self.channels_last else 1, 0).astype(np.float64, order="C")

    def from_planes(self, planes: Array) -> Array:
        batch = np.moveaxis(planes, 0, -1 if self.channels_last else 1)
        return batch if self.batched else batch[0, ...]

    def planes_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        batch, *rest = shape if self.batched else (1, *shape)
        channels = rest.pop(-1 if self.channels_last else 0)
        return (channels, batch, *rest)

    def channel_axis(self) -> int:
        return -1 if self.channels_last else int(self.batched)
