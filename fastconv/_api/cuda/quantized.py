"""A call on a device whose arguments or result may be `Quantized`, as one on plain arrays."""

from collections.abc import Hashable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastconv._api.call import result_type
from fastconv._api.cuda.arrays import DeviceArray, cupy, stand_in, together
from fastconv._api.geometry import Options
from fastconv._api.inputs import FLOAT32, FLOAT64, Array, type_name
from fastconv._api.integer_call import SAFE_TERMS, IntegerWeights
from fastconv._api.post import Op
from fastconv._api.quantized_conv import Ending
from fastconv._core.cache import BoundedCache
from fastconv._core.quantized import Quantized
from fastconv._solvers.cuda.forward import Quantization

_uploads: BoundedCache[Hashable, DeviceArray] = BoundedCache(512)


def _uploaded(values: Array) -> DeviceArray:
    """Scales or zero points on the current device. Each stream has its own copy, so none waits."""
    cuda = cupy().cuda
    key = (
        cuda.runtime.getDevice(),
        cuda.get_current_stream().ptr,
        values.dtype,
        values.shape,
        values.tobytes(),
    )
    found = _uploads.get(key)
    return _uploads.keep(key, cupy().asarray(values)) if found is None else found


def _widened(array: Quantized) -> DeviceArray:
    """The real values in float64."""
    shape = [-1 if axis == array.axis else 1 for axis in range(array.ndim)]
    zero, scale = (np.asarray(values, FLOAT64).reshape(shape) for values in (array.zero_point, array.scale))
    return (array.values.astype(FLOAT64) - _uploaded(zero)) * _uploaded(scale)


class _Weights(IntegerWeights):
    """Checked weights whose values stay on the device."""

    @property
    def largest_sum(self) -> int:
        terms = self.options.channels[0] // self.options.groups * prod(self.options.window.kernel)
        return 255 * 255 * min(terms, SAFE_TERMS + 1)


class Lowered(NamedTuple):
    arrays: list[DeviceArray]  #: x, w, bias and out
    ending: Ending
    options: dict[str, Any]
    quantization: Quantization | None = None  #: None if the sums are of real values

    @classmethod
    def of(cls, x: Any, w: Any, bias: Any, ops: list[Op], out: Any, options: dict[str, Any]) -> "Lowered":
        x_values, w_values = (a.values if isinstance(a, Quantized) else a for a in (x, w))
        arrays = x_values, w_values, bias, out = together(x=x_values, w=w_values, bias=bias, out=out)
        like_out = None if out is None else np.empty(0, out.dtype)
        ending = Ending.of(ops, options["dtype"], like_out)
        if not (isinstance(x, Quantized) and isinstance(w, Quantized)):
            for place, given in enumerate((x, w)):
                arrays[place] = given.dequantize() if isinstance(given, Quantized) else arrays[place]
            return cls(arrays, ending, {**options, "dtype": ending.dtype})
        shapes = {
            name: value for name, value in options.items() if name not in ("dtype", "method", "workers")
        }
        weights = _Weights(w, None if bias is None else stand_in(bias), Options.of(w.shape, **shapes))
        dtype, scales = ending.integer_type(x, weights, like_out), weights.scales * x.scale
        if dtype is None:  # sums in int32 cannot give this result
            if weights.counts_steps:
                bias = bias * _uploaded(scales)
            dtype = result_type(ending.dtype, like_out, FLOAT32)
            return cls([_widened(x), _widened(w), bias, out], ending, {**options, "dtype": dtype})
        zeros = np.resize(np.asarray(w.zero_point, np.int32), len(scales))
        quantization = Quantization(_uploaded(zeros), _uploaded(scales.astype(FLOAT32)), x.zero_point)
        return cls(arrays, ending, {**options, "dtype": dtype}, quantization)

    @property
    def integers(self) -> tuple[bool, bool]:
        """Whether the sums are made in integers, and whether x has a zero point to compensate."""
        return self.quantization is not None, bool(self.quantization and self.quantization.x_zero)

    @property
    def is_exact(self) -> bool:
        return self.quantization is not None and type_name(self.options["dtype"]) == "int32"
