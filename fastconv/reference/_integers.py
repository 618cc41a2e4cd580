"""8-bit integers: anything with the fields of `fastconv.Quantized`, and the way to and from real values."""

from typing import Any

import numpy as np

from ._arrays import Array, deliver


def _along(quantized: Any, values: Any) -> Array:
    ndim = quantized.values.ndim
    return np.reshape(values, [-1 if axis == quantized.axis else 1 for axis in range(ndim)])


def centred(quantized: Any) -> Array:
    """The values less their zero points, in int64."""
    return np.asarray(quantized.values.astype(np.int64) - _along(quantized, quantized.zero_point))


def real_values(quantized: Any) -> Array:
    """In float64."""
    return np.asarray(centred(quantized) * _along(quantized, quantized.scale))


def quantized_like(values: Array, like: Any) -> Any:
    """With the class, the type, the one scale and the zero point of `like`."""
    limits = np.iinfo(like.values.dtype)
    whole = np.rint(np.nan_to_num(np.asarray(values, np.float64) / like.scale)) + like.zero_point
    return type(like)(
        np.clip(whole, limits.min, limits.max).astype(limits.dtype), like.scale, like.zero_point
    )


def rounded(values: Array, op: Any, like: Array, out: Array | None = None) -> Any:
    """The result of the op `quantize`, whose `template` is of the class to return."""
    scale, zero_point, dtype = op.args
    with np.errstate(all="ignore"):
        whole = np.rint(np.nan_to_num(values / scale)) + zero_point
    return type(op.template)(deliver(whole, dtype, like, out), scale, zero_point)
