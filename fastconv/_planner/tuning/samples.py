"""Seeded random arrays, and how results on them are compared."""

from collections.abc import Sequence
from math import inf, prod

import numpy as np
from numpy.typing import DTypeLike

from fastconv._core.dtypes import FLOAT32, Array, DType, type_name
from fastconv._graph.values import TensorSpec
from fastconv._kernels.runtime.arrays import aligned_bytes

#: The largest `relative_error` of a right result.
TOLERANCE = {"float32": 1e-4, "float64": 1e-10}
#: Values repeat after this many. It is prime, so no axis shares the period.
_PERIOD = 65521


def noise(shape: tuple[int, ...], dtype: DTypeLike, seed: int, scale: float = 1.0) -> Array:
    """Values between ``-scale`` and `scale`; small ones for an integer type."""
    dtype = np.dtype(dtype)
    flat: Array = aligned_bytes(prod(shape) * dtype.itemsize).view(dtype)
    low, high = {"i": (-9, 9), "u": (0, 9), "b": (0, 1)}.get(dtype.kind, (-scale, scale))
    values = np.random.default_rng(seed).uniform(low, high, min(_PERIOD, flat.size)).astype(dtype)
    for start in range(0, flat.size, _PERIOD):
        flat[start : start + _PERIOD] = values[: flat.size - start]
    return flat.reshape(shape)


def like(spec: TensorSpec, seed: int) -> Array:
    """`noise` that every solver's checks take for that tensor. Its gaps are closed, but for one element.

    The terms of a matrix are small enough that errors fade in a recurrence, and bfloat16 holds every float32.
    """
    if not spec.ndim:  # a scale, or a zero point
        return np.ones((), spec.dtype)
    size, strides = spec.dtype.itemsize, [0] * spec.ndim
    span = size
    for i in sorted(range(spec.ndim), key=lambda i: abs(spec.strides[i])):
        if spec.shape[i] > 1 and spec.strides[i]:
            strides[i] = size if spec.strides[i] == size else max(span, 2 * size)
            span += strides[i] * (spec.shape[i] - 1)
    memory = noise((span // size,), spec.dtype, seed, 0.5 * spec.shape[1] ** -0.5 if spec.ndim == 2 else 1)
    if spec.dtype == FLOAT32:
        memory.view(np.uint32)[...] &= 0xFFFF0000
    return np.ndarray(spec.shape, spec.dtype, memory.view(np.uint8), 0, strides)


def tolerance(arithmetic: str, result: DType) -> float:
    """For two sums that are each rounded to a result, which may be narrower."""
    rounding = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "float64": 0}
    return TOLERANCE[arithmetic] + rounding.get(type_name(result), 2**-6)


def relative_error(results: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest difference, as a share of its array's largest expected value (or of 1). NaN is infinite."""
    worst = 0.0
    for result, right in zip(results, expected, strict=True):
        if result.shape != right.shape:
            return inf
        wide = np.float64 if right.itemsize == 8 else np.float32
        with np.errstate(all="ignore"):
            error = _largest(np.subtract(result, right, dtype=wide)) / max(_largest(right), 1.0)
        worst = max(worst, error) if error < inf else inf
    return worst


def _largest(array: Array) -> float:
    return float(np.maximum(float(array.max(initial=0)), -float(array.min(initial=0))))
