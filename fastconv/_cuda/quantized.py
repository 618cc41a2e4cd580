"""A call on a device whose arguments or result may be `Quantized`, as one on plain arrays."""

from collections.abc import Hashable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastconv._api.call import result_type
from fastconv._api.inputs import FLOAT32, FLOAT64, Array, type_name
from fastconv._api.integer_call import SAFE_TERMS, IntegerWeights, counts_steps
from fastconv._api.post import Op
from fastconv._api.quantized_conv import Ending
from fastconv._core.cache import BoundedCache
from fastconv._core.quantized import LEAST_SCALE, Quantized
from fastconv._cuda.arrays import DeviceArray, cupy, stand_in, together
from fastconv._cuda.passes import Sums
from fastconv._cuda.solvers.forward import Quantization
from fastconv._graph.ops.geometry import Options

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


def _widened(array: Quantized, is_scaled: bool = True) -> DeviceArray:
    """The values less their zero points, in float64."""
    shape = [-1 if axis == array.axis else 1 for axis in range(array.ndim)]
    zero, scale = (np.asarray(values, FLOAT64).reshape(shape) for values in (array.zero_point, array.scale))
    centred = array.values.astype(FLOAT64) - _uploaded(zero)
    return centred * _uploaded(scale) if is_scaled else centred


def _has_denormal_scale(array: Any) -> bool:
    """CuPy's own float32 arithmetic, which `dequantize` uses, takes such a scale for zero."""
    return isinstance(array, Quantized) and bool(np.any((array.scale > 0) & (array.scale < LEAST_SCALE)))


class _Weights(IntegerWeights):
    """Checked weights whose values stay on the device. The kernel adds an int32 bias in 64 bits."""

    @property
    def largest_sum(self) -> int:
        terms = self.options.channels[0] // self.options.groups * prod(self.options.window.kernel)
        return 255 * 255 * min(terms, SAFE_TERMS + 1)


class Lowered(NamedTuple):
    arrays: list[DeviceArray]  #: x, w, bias and out
    ending: Ending
    options: dict[str, Any]
    sums: Sums
    quantization: Quantization | None = None  #: None if the sums are of real values

    @classmethod
    def of(cls, x: Any, w: Any, bias: Any, ops: list[Op], out: Any, options: dict[str, Any]) -> "Lowered":
        x_values, w_values = (a.values if isinstance(a, Quantized) else a for a in (x, w))
        arrays = x_values, w_values, bias, out = together(x=x_values, w=w_values, bias=bias, out=out)
        like_out = None if out is None else np.empty(0, out.dtype)
        like_bias = None if bias is None else stand_in(bias)
        ending = Ending.of(ops, options["dtype"], like_out)
        if not (isinstance(x, Quantized) and isinstance(w, Quantized)):
            if isinstance(w, Quantized):
                counts_steps(like_bias, x_is_quantized=False)
            return cls._of_reals(x, w, arrays, ending, options)
        shapes = {
            name: value for name, value in options.items() if name not in ("dtype", "method", "workers")
        }
        weights = _Weights(w, like_bias, Options.of(w.shape, **shapes))
        dtype = ending.integer_type(x, weights, like_out)
        with np.errstate(all="ignore"):
            scales = weights.scales * x.scale
            narrow_scales = scales.astype(FLOAT32)
        if dtype is None:  # sums in int32 cannot give this result
            dtype = result_type(ending.dtype, like_out, FLOAT32)
            is_scaled = type_name(dtype) != "int32"
            if weights.counts_steps and is_scaled:
                bias = bias * _uploaded(scales)
            arrays = [_widened(x, is_scaled), _widened(w, is_scaled), bias, out]
            return cls(arrays, ending, {**options, "dtype": dtype}, "float64")
        zeros = np.resize(np.asarray(w.zero_point, np.int32), len(scales))
        quantization = Quantization(_uploaded(zeros), _uploaded(narrow_scales), x.zero_point)
        sums: Sums = "compensated" if x.zero_point else "int32"
        return cls(arrays, ending, {**options, "dtype": dtype}, sums, quantization)

    @classmethod
    def _of_reals(
        cls, x: Any, w: Any, arrays: list[DeviceArray], ending: Ending, options: dict[str, Any]
    ) -> "Lowered":
        """At most one of x and w is `Quantized`."""
        place, given = (1, w) if isinstance(w, Quantized) else (0, x)
        if _has_denormal_scale(given):
            arrays[place] = _widened(given)
            dtype = result_type(ending.dtype, arrays[3], FLOAT32, arrays[1 - place].dtype)
            return cls(arrays, ending, {**options, "dtype": dtype}, "float64")
        if isinstance(given, Quantized):
            arrays[place] = given.dequantize()
        return cls(arrays, ending, {**options, "dtype": ending.dtype}, "real")

    @property
    def is_exact(self) -> bool:
        return self.quantization is not None and type_name(self.options["dtype"]) == "int32"
