"""The element types that kernels take, and the rules by which they combine."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastconv._core import checks

Array = NDArray[Any]
DType = np.dtype[Any]

BYTE, FLOAT32, FLOAT64 = np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.float64)
BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
HALVES = ("float16", "bfloat16")
_FLOATS = (*HALVES, "float32", "float64")
TYPE_NAMES = frozenset(
    [*_FLOATS, "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
)
#: The names of the types met so far that kernels take. NumPy needs microseconds to work one out.
KNOWN: dict[DType, str] = {}


def type_name(dtype: DType) -> str:
    if dtype in KNOWN:
        return KNOWN[dtype]
    if dtype.name in TYPE_NAMES:
        KNOWN[dtype] = dtype.name
    return dtype.name


def is_float(dtype: DType) -> bool:
    return type_name(dtype) in _FLOATS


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


def result_type(dtype: Any, out: DType | None, *inputs: DType) -> DType:
    """From a ``dtype`` argument, the type of ``out``, and those of the inputs."""
    if dtype is None:
        return common_type(*inputs) if out is None else out
    wanted = as_dtype(dtype)
    if out is not None and type_name(out) != type_name(wanted):
        raise TypeError(f"dtype is {wanted} but out has type {out}; pass only one of them")
    return wanted


def arithmetic_type(result: DType, *inputs: DType, is_chosen: bool = False) -> str:
    """The type that sums are made in. As in a ufunc, only a float chosen as ``dtype`` can narrow it."""
    types = [result] if not inputs or (is_chosen and is_float(result)) else [result, common_type(*inputs)]
    return "float64" if "float64" in map(type_name, types) else "float32"
