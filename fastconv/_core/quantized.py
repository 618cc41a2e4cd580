"""8-bit integers that stand for real numbers."""

import sys
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._core import checks
from fastconv._core.device import misplaced, on_device
from fastconv._core.dtypes import Array
from fastconv._core.masks import check_unmasked
from fastconv._core.traced import Traced

T = TypeVar("T")

#: The range of float32's normal numbers. A scale that divides stays within it; any other may be down to 0.
LEAST_SCALE, MOST_SCALE = 2.0**-126, 3.4028234663852886e38
_RANGES: dict[np.dtype[Any], tuple[int, int]] = {np.dtype(np.int8): (-128, 127), np.dtype(np.uint8): (0, 255)}


def byte_type(name: str, dtype: DTypeLike) -> np.dtype[Any]:
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be int8 or uint8, got {dtype!r}") from None
    if found not in _RANGES:
        raise TypeError(f"{name} must be int8 or uint8, got {found}")
    return found


def range_of(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The least and the greatest value of int8 or uint8."""
    return _RANGES[dtype]


def _plain_array(name: str, value: Any) -> Array:
    if name == "values" and isinstance(value, Traced):
        return cast(Array, value)
    check_unmasked(name, value)
    if type(value) is not np.ndarray and on_device(value):
        if name == "values" and isinstance(value.dtype, np.dtype):
            return cast(Array, value)
        raise misplaced(name)
    only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    array = np.from_dlpack(value) if only_dlpack else np.asanyarray(value)
    check_unmasked(name, array)
    return np.asarray(array)


def _reals(name: str, value: Any) -> Array:
    array = _plain_array(name, value)
    if array.dtype.kind not in "iuf" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    return array


def checked_scale(scale: ArrayLike, least: float = 0.0) -> Array:
    scales = _reals("scale", scale).astype(np.float64)
    if (wrong := scales[~((scales >= least) & (scales <= MOST_SCALE))]).size:
        sign = "positive" if least else "not negative"
        raise ValueError(
            f"scale must be finite and {sign} (from {least:.2g} to {MOST_SCALE:.2g}), got {wrong[0]}"
        )
    return scales


def checked_zero_point(zero_point: ArrayLike, dtype: np.dtype[Any]) -> Array:
    zeros, (low, high) = _plain_array("zero_point", zero_point), _RANGES[dtype]
    if zeros.dtype.kind not in "iu" and type(zero_point) is not int and zeros.size:
        raise TypeError(f"zero_point must be an integer or hold integers, got {zero_point!r}")
    if (wrong := zeros[(zeros < low) | (zeros > high)]).size:
        raise ValueError(f"zero_point must be from {low} to {high} for {dtype}, got {wrong[0]}")
    return zeros.astype(np.int32)


def _checked_axis(axis: int, shape: tuple[int, ...]) -> int:
    if not -len(shape) <= (axis := checks.integer("axis", axis)) < len(shape):
        raise ValueError(f"axis={axis} is out of range for an array of shape {shape}")
    return axis % len(shape)


def _along(name: str, array: Array, axis: int | None, shape: tuple[int, ...]) -> Any:
    """One Python number if `axis` is None, else a read-only array with one value per index of it."""
    if axis is None:
        if array.size != 1:
            raise ValueError(f"{name} has {array.size} values; pass one, or the axis that they run along")
        return array.item()
    if array.shape not in ((), (shape[axis],)):
        raise ValueError(
            f"{name} has shape {array.shape} but values has {shape[axis]} channels on axis {axis}; "
            f"pass one number, or shape ({shape[axis]},)"
        )
    each = np.full(shape[axis], array)
    each.flags.writeable = False
    return each


class QuantizedOperand(NamedTuple, Generic[T]):
    """A `Quantized` as programs take it: floats and arrays in a call's arguments, and values in a graph.

    The first three may change from call to call. Without an axis the scale and the zero point are floats;
    with one they are arrays of float64 and int32, on the host.
    """

    values: T
    scale: T
    zero_point: T
    axis: int | None
    #: Known only of a convolution's weights: whether every zero point is the middle of the type,
    is_centred: bool = False
    #: and, if they have too many terms for any weights to be safe in int32, a bound on their sums.
    largest_sum: int | None = None
    #: False if it is known to be 0. That is found only on a device, where it saves work.
    has_zero_point: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return cast(Array, self.values).shape


class Quantized:
    """An array of 8-bit integers that stands for ``(values - zero_point) * scale``.

    Parameters
    ----------
    values : array_like of int8 or uint8
        It is not copied. It may be a CuPy array.
    scale : float, or one per index of `axis`
        Finite and not negative. A pruned channel may have a scale of 0.
    zero_point : int, or one per index of `axis`
        The value that stands for zero.
    axis : int, optional
        For weights, that of the output channels: 0, or 1 in a transposed convolution.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> fc.Quantized(np.array([8, 10, 13], np.uint8), 0.5, 10).dequantize()
    array([-1. ,  0. ,  1.5], dtype=float32)
    """

    __module__ = "fastconv"  # pickles name the public class
    __slots__ = ("_axis", "_scale", "_values", "_zero_point")

    def __init__(
        self, values: ArrayLike, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None
    ) -> None:
        self._values = array = _plain_array("values", values)
        if array.dtype not in _RANGES:
            raise TypeError(
                f"values must be int8 or uint8, got {array.dtype}; for real numbers, use Quantized.from_float"
            )
        self._axis = axis = None if axis is None else _checked_axis(axis, array.shape)
        self._scale = _along("scale", checked_scale(scale), axis, array.shape)
        zeros = checked_zero_point(zero_point, array.dtype)
        self._zero_point = _along("zero_point", zeros, axis, array.shape)

    @classmethod
    def from_float(cls, a: ArrayLike, dtype: DTypeLike = np.int8, axis: int | None = None) -> "Quantized":
        """Quantize finite numbers, with one scale or with one per index of `axis`.

        int8 is symmetric, from -127 to 127. uint8 spans the least value to the greatest, zero included.

        Parameters
        ----------
        a : array_like
            The real numbers.
        dtype : {np.int8, np.uint8}
            The type of the values.
        axis : int, optional
            The axis whose indices each get a scale and a zero point.

        Returns
        -------
        Quantized

        Examples
        --------
        >>> import fastconv as fc
        >>> fc.Quantized.from_float([-2.0, 0.5, 1.0]).values
        array([-127,   32,   64], dtype=int8)
        """
        reals, dtype = _reals("a", a).astype(np.float64), byte_type("dtype", dtype)
        axis = None if axis is None else _checked_axis(axis, reals.shape)
        others = tuple(i for i in range(reals.ndim) if i != axis)
        low, high = reals.min(others, keepdims=True, initial=0), reals.max(others, keepdims=True, initial=0)
        if not ((low >= -MOST_SCALE) & (high <= MOST_SCALE)).all():
            raise ValueError("a must be finite in float32, since no integer stands for NaN or infinity")
        signed = dtype.kind == "i"
        with np.errstate(under="ignore"):
            step = np.maximum(high, -low) / 127 if signed else (high - low) / 255
            scale = np.where(step > 0, np.maximum(step, LEAST_SCALE), 1).astype(np.float32)
            zero = np.zeros(scale.shape) if signed else np.minimum(np.rint(-low / scale), 255)
            values = np.clip(np.rint(reals / scale) + zero, *_RANGES[dtype]).astype(dtype)
        return cls(values, scale.ravel(), zero.ravel().astype(np.int32), axis)

    @property
    def values(self) -> Array:
        """The integers."""
        return self._values

    @property
    def scale(self) -> Any:
        """A float, or with `axis` a read-only array."""
        return self._scale

    @property
    def zero_point(self) -> Any:
        """An int, or with `axis` a read-only array."""
        return self._zero_point

    @property
    def axis(self) -> int | None:
        """The axis that `scale` and `zero_point` run along, counted from the front."""
        return self._axis

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `values`."""
        return self._values.shape

    @property
    def ndim(self) -> int:
        """That of `values`."""
        return self._values.ndim

    @property
    def size(self) -> int:
        """That of `values`."""
        return self._values.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of `values`."""
        return self._values.dtype

    def dequantize(self) -> Array:
        """The real numbers, as float32 in the memory order of `values`."""
        shape = [-1 if axis == self._axis else 1 for axis in range(self.ndim)]
        reals = self._values.astype(np.float32)
        beside = sys.modules["cupy"].asarray if on_device(reals) else np.asarray
        reals -= beside(np.asarray(self._zero_point, np.float32).reshape(shape))
        with np.errstate(all="ignore"):
            reals *= beside(np.asarray(self._scale, np.float32).reshape(shape))
        return reals

    def _is_centred(self) -> bool:
        """Whether every zero point is the middle of the type."""
        same = self._zero_point == _RANGES[self.dtype][0] + 128
        return bool(same if self._axis is None else same.all())

    def _centred(self, dtype: DTypeLike) -> Array:
        """The values less their zero points, in C order."""
        zeros = np.reshape(self._zero_point, [-1 if axis == self._axis else 1 for axis in range(self.ndim)])
        centred: Array = np.subtract(self._values, zeros, dtype=dtype, order="C")
        return centred

    def _with(self, values: Array) -> "Quantized":
        """Other values that fit the same scale and zero point. Nothing is checked."""
        other = object.__new__(Quantized)
        other._values = np.asarray(values) if isinstance(values, np.ndarray) else values  # never a subclass
        other._scale = self._scale
        other._zero_point, other._axis = self._zero_point, self._axis
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return Quantized, (self._values, self._scale, self._zero_point, self._axis)

    def __repr__(self) -> str:
        if self._axis is None:
            rest = f"scale={self._scale:g}, zero_point={self._zero_point}"
        else:
            rest = f"<{len(self._scale)} scales and zero points>, axis={self._axis}"
        return f"Quantized(<{self.dtype} {self.shape}>, {rest})"
