"""Turns array arguments into NumPy arrays that the kernels can read, and settles types."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastconv._core import checks
from fastconv._core.device import misplaced, on_device
from fastconv._core.masks import check_unmasked
from fastconv._core.quantized import Quantized
from fastconv._kernels.runtime.arrays import TYPE_NAMES, aligned_bytes

Array = NDArray[Any]
DType = np.dtype[Any]

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
HALVES = ("float16", "bfloat16")
_FLOAT_NAMES = (*HALVES, "float32", "float64")
_names: dict[DType, str] = {}


def type_name(dtype: DType) -> str:
    """``dtype.name``, which NumPy takes microseconds to work out."""
    if dtype in _names:
        return _names[dtype]
    if dtype.name in TYPE_NAMES:
        _names[dtype] = dtype.name
    return dtype.name


def is_float(dtype: DType) -> bool:
    return type_name(dtype) in _FLOAT_NAMES


def as_array(name: str, value: Any) -> Array:
    """`value` as an array of real numbers, without a copy if it already is one."""
    if type(value) is not np.ndarray:
        value = _converted(name, value)
    if type_name(value.dtype) not in TYPE_NAMES:
        mend = "; pass its real and imaginary parts in turn" if value.dtype.kind == "c" else ""
        raise TypeError(
            f"{name} must hold integers or floats of at most 64 bits, got dtype {value.dtype}{mend}"
        )
    array: Array = value
    return array


def _converted(name: str, value: Any) -> Array:
    check_unmasked(name, value)
    if isinstance(value, Quantized):
        raise TypeError(
            f"{name} is Quantized, but real numbers are needed here, and there are no gradients of integers; "
            f"pass {name}.dequantize()"
        )
    if value is None:
        raise TypeError(f"{name} must be an array, got None")
    if on_device(value):
        raise misplaced(name)
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        array = np.asanyarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{name} cannot be read as an array: {error}") from error
    if array.dtype.kind == "O" and not array.ndim and not isinstance(value, np.ndarray | int):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    check_unmasked(name, array)  # a netCDF variable, for one, converts to a masked array
    return np.asarray(array)


def as_dtype(value: Any) -> DType:
    """A ``dtype`` argument."""
    try:
        dtype: DType = np.dtype(value)
    except (TypeError, ValueError):
        raise TypeError(f"dtype must be a NumPy type, got {checks.shown(value)}") from None
    if type_name(dtype) not in TYPE_NAMES or dtype.kind == "b":
        raise TypeError(f"dtype must be an integer or float type of at most 64 bits, got {dtype}")
    return dtype


def common_type(*dtypes: DType) -> DType:
    """The type that NumPy promotes to, or float64 for integers alone."""
    try:
        common: DType = np.result_type(*dtypes)
    except TypeError:  # NumPy has no rule for bfloat16 with float16 or with most integers
        common = np.result_type(*(FLOAT32 if type_name(d) == "bfloat16" else d for d in dtypes))
    return common if is_float(common) else FLOAT64


def arithmetic_type(result: DType, *inputs: DType, is_chosen: bool = False) -> str:
    """The type that sums are made in. As in a ufunc, only a float chosen as ``dtype`` can narrow it."""
    types = [result] if not inputs or (is_chosen and is_float(result)) else [result, common_type(*inputs)]
    return "float64" if "float64" in map(type_name, types) else "float32"


def checked_out(out: Any, shape: tuple[int, ...]) -> Array:
    """An ``out`` argument, if a result of this shape can be written to it."""
    if not isinstance(out, np.ndarray) or hasattr(out, "mask"):
        if on_device(out):
            raise misplaced("out")
        raise TypeError(f"out must be a plain NumPy array, got {type(out).__name__}")
    if type_name(out.dtype) not in TYPE_NAMES or out.dtype.kind == "b":
        raise TypeError(f"out must have an integer or float type of at most 64 bits, got {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape} but the result has shape {shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only; pass a writeable array, or leave it out")
    if out.size and not out.flags.forc and overlaps_itself(out):
        raise ValueError(f"out has elements that share memory (strides {out.strides}); pass a copy")
    return out


def overlaps_itself(array: Array) -> bool:
    span = array.itemsize
    for stride, size in sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1):
        if stride < span:
            return True
        span += stride * (size - 1)
    return False


def overlaps(a: Array, b: Array) -> bool:
    """Whether two arrays share an element. True where that is too hard to tell."""
    try:
        return np.may_share_memory(a, b) and np.shares_memory(a, b, max_work=1000)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def apart(array: Array, out: Array) -> Array:
    """`array`, or if it overlaps `out` a copy that any plan made for `array` can read."""
    if not overlaps(array, out):
        return array
    if not overlaps_itself(array):
        return array.copy(order="K")
    # A broadcast or sliding view has no order of axes for a dense copy to keep, so it keeps its strides.
    reaches = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
    memory = aligned_bytes(sum(map(abs, reaches)) + array.itemsize)
    copy: Array = np.ndarray(
        array.shape, array.dtype, memory, -sum(min(0, r) for r in reaches), array.strides
    )
    copy[...] = array
    return copy
