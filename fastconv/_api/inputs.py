"""Turns array arguments into NumPy arrays that the kernels can read."""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.device import misplaced, on_device
from fastconv._core.dtypes import KNOWN, TYPE_NAMES, Array, DType, type_name
from fastconv._core.masks import check_unmasked
from fastconv._core.quantized import Quantized, QuantizedOperand
from fastconv._core.traced import Traced
from fastconv._graph.ops.geometry import Options
from fastconv._graph.ops.quantized import SAFE_TERMS, measured_sum


def as_array(name: str, value: Any) -> Array:
    """`value` as an array of real numbers, without a copy if it already is one."""
    if type(value) is not np.ndarray:
        value = _converted(name, value)
    return _of_reals(name, value)


def _of_reals(name: str, value: Any) -> Array:
    if value.dtype not in KNOWN and type_name(value.dtype) not in TYPE_NAMES:
        mend = "; pass its real and imaginary parts in turn" if value.dtype.kind == "c" else ""
        raise TypeError(
            f"{name} must hold integers or floats of at most 64 bits, got dtype {value.dtype}{mend}"
        )
    array: Array = value
    return array


@cache
def _device_arrays() -> ModuleType:
    from fastconv._cuda import arrays

    return arrays


#: CuPy's array, and the types of its elements, once they have been met.
_CUPY_ARRAYS: set[type] = set()
_CUPY_DTYPES: set[DType] = set()


def on_host(name: str, value: Any) -> Any:
    """`value`, or a copy on the host if it is on a device."""
    return _device_arrays().download(as_real_operand(name, value)) if on_device(value) else value


def beside(x: Any, array: Array) -> Any:
    """A copy of `array` on the device of `x`."""
    with _device_arrays().on(x.data.device_id):
        return _device_arrays().upload(array)


def _converted(name: str, value: Any) -> Array:
    if isinstance(value, Traced):
        return cast(Array, value)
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


def as_out(out: Any) -> Any:
    """An ``out`` argument. Its shape and strides are checked with those of the result."""
    if out is None or (type(out) is np.ndarray and KNOWN.get(out.dtype, "bool") != "bool"):
        return out
    if on_device(out):
        out = _device_arrays().as_device("out", out)
    elif not isinstance(out, np.ndarray | Traced) or hasattr(out, "mask"):
        raise TypeError(f"out must be a plain NumPy array, got {type(out).__name__}")
    if type_name(out.dtype) not in TYPE_NAMES or out.dtype.kind == "b":
        raise TypeError(f"out must have an integer or float type of at most 64 bits, got {out.dtype}")
    return out


def as_real_operand(name: str, value: Any) -> Any:
    """An argument that cannot be `Quantized`, as a program's cache takes it: an array of NumPy or of CuPy."""
    if type(value) is np.ndarray and value.dtype in KNOWN:
        return value
    if type(value) in _CUPY_ARRAYS and value.dtype in _CUPY_DTYPES:
        return value
    if on_device(value):
        array = _of_reals(name, _device_arrays().as_device(name, value))
        _CUPY_ARRAYS.add(type(array))
        _CUPY_DTYPES.add(array.dtype)
        return array
    return as_array(name, value)


def as_operand(name: str, value: Any) -> Any:
    """An argument as a program's cache takes it. A `Quantized` becomes a `QuantizedOperand`."""
    if type(value) is np.ndarray and value.dtype in KNOWN:
        return value
    if type(value) in _CUPY_ARRAYS and value.dtype in _CUPY_DTYPES:
        return value
    if not isinstance(value, Quantized):
        return as_real_operand(name, value)
    values, axis, has_zero_point = value._values, value._axis, True
    if type(values) is not np.ndarray:
        values, has_zero_point = as_real_operand(name, values), axis is not None or bool(value._zero_point)
    zero_point = float(value._zero_point) if axis is None else value._zero_point
    fields = values, value._scale, zero_point, axis, False, None, has_zero_point
    return tuple.__new__(QuantizedOperand, fields)


def as_weight(w: Any) -> Any:
    """`as_operand` for any weights."""
    operand = as_operand("w", w)
    return operand._replace(is_centred=w._is_centred()) if isinstance(w, Quantized) else operand


def as_conv_weights(w: Any, keywords: dict[str, Any]) -> Any:
    """`as_operand` for the weights of a convolution with these options."""
    if type(w) is np.ndarray and w.dtype in KNOWN:
        return w
    if not isinstance(w, Quantized):
        return as_real_operand("w", w)
    operand = as_weight(w)
    if w.size > SAFE_TERMS * min(w.shape[:2], default=1):
        own = {name: value for name, value in keywords.items() if name not in ("dtype", "method", "workers")}
        return operand._replace(largest_sum=measured_sum(w, Options.of(w.shape, **own)))
    return operand


def checked_gradient(
    dy: ArrayLike, shape: tuple[int, ...], convert: Callable[..., Array] = as_array
) -> Array:
    array = convert("dy", dy)
    if array.shape != shape:
        raise ValueError(f"dy has shape {array.shape} but the result has shape {shape}")
    return array
