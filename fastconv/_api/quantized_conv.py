"""The convolutions' way when an argument or the result is `Quantized`: in integers, or as real values."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from fastconv._api.call import Described, result_type
from fastconv._api.inputs import FLOAT32, FLOAT64, Array, DType, as_array, checked_out, is_float, type_name
from fastconv._api.integer_call import (
    IntegerCall,
    IntegerWeights,
    PackedCall,
    counts_steps,
    describe_integers,
)
from fastconv._api.post import Op, check_ending, instructions_of
from fastconv._api.quantize import Quantize
from fastconv._core.cache import BoundedCache
from fastconv._core.quantized import Quantized
from fastconv._graph.ops.geometry import Options
from fastconv._kernels.runtime.arrays import fingerprint
from fastconv._planner import circumstances

_calls: BoundedCache[Hashable, IntegerCall] = BoundedCache(256)


def is_quantized(x: object, w: object, ops: list[Op]) -> bool:
    return isinstance(x, Quantized) or isinstance(w, Quantized) or (bool(ops) and ops[-1].name == "quantize")


def reals_of(name: str, value: Any) -> Array:
    return value.dequantize() if isinstance(value, Quantized) else as_array(name, value)


class Ending(NamedTuple):
    """How a call ends. `template` is None unless the result is `Quantized`."""

    ops: list[Op]
    dtype: Any
    template: Quantized | None

    @classmethod
    def of(cls, ops: list[Op], dtype: Any, out: Array | None) -> "Ending":
        check_ending(ops)
        if ops and isinstance(last := ops[-1], Quantize):
            return cls(ops, last.result_type(dtype, out), last.template)
        return cls(ops, dtype, None)

    def wrap(self, y: Array) -> Array | Quantized:
        return y if self.template is None else self.template._with(y)

    def plain_ops(self) -> list[Op]:
        """The ops, for a call whose `dtype` does the saturating."""
        if self.template is None:
            return self.ops
        return [*self.ops[:-1], Op("round", (), self.ops[-1].instructions)]

    def integer_type(self, x: Quantized, weights: IntegerWeights, out: Array | None) -> DType | None:
        """The result's type; None if sums in int32 cannot give that result."""
        if x.axis is not None:
            raise ValueError(f"x must have one scale and zero point, but has one per index of axis {x.axis}")
        if out is not None:
            checked_out(out, getattr(out, "shape", ()))
        dtype = result_type(self.dtype, out, FLOAT32)
        if type_name(dtype) == "int32":
            if self.ops or not (weights.bias is None or weights.counts_steps):
                raise ValueError(
                    "dtype=int32 gives the exact integer sums, so it takes no post and only an int32 bias; "
                    "leave dtype out for real values"
                )
            return dtype if weights.largest_exact < 1 << 31 else None
        if not is_float(dtype) and self.template is None:
            raise TypeError(
                f"the result of Quantized x and w cannot be {dtype}; it is a float, int32 for exact sums, "
                "or Quantized with post=fc.ops.quantize(scale, zero_point)"
            )
        return None if type_name(dtype) == "float64" or weights.largest_sum >= 1 << 31 else dtype


def widened(x: Quantized, weights: IntegerWeights, dtype: DType) -> tuple[Array, Array, Array | None]:
    """x, w and the bias for sums in float64, with the scales in w. An int32 result has no scales."""
    w = weights.w
    if type_name(dtype) == "int32":
        return x._centred(np.int16), w._centred(FLOAT64), weights.bias
    scales = np.reshape(w.scale, [-1 if axis == w.axis else 1 for axis in range(w.ndim)]) * x.scale
    return x._centred(np.int16), w._centred(FLOAT64) * scales, weights.real_bias(x.scale)


def packed_for(call: IntegerCall, weights: IntegerWeights) -> tuple[Array, Array] | None:
    return None if call.routine is None else call.routine.pack(weights.w)


class _Checked(NamedTuple):
    """A plain function's arguments. `w` is `IntegerWeights` if the sums are made in integers."""

    x: Any
    w: Any
    bias: Any
    ending: Ending

    @classmethod
    def of(cls, x: Any, w: Any, bias: Any, ops: list[Op], out: Any, options: dict[str, Any]) -> "_Checked":
        ending = Ending.of(ops, options.get("dtype"), out)
        if not (isinstance(x, Quantized) and isinstance(w, Quantized)):
            if isinstance(w, Quantized) and bias is not None:
                counts_steps(as_array("bias", bias), x_is_quantized=False)
            return cls(reals_of("x", x), reals_of("w", w), bias, ending)
        shapes = {
            name: value for name, value in options.items() if name not in ("dtype", "method", "workers")
        }
        as_array("w", w.values)  # they may be on a device
        weights = IntegerWeights(w, bias, Options.of(w.shape, **shapes))
        if (dtype := ending.integer_type(x, weights, out)) is not None:
            return cls(x, weights, None, ending._replace(dtype=dtype))
        dtype = result_type(ending.dtype, out, FLOAT32)
        return cls(*widened(x, weights, dtype), ending._replace(dtype=dtype))

    def described(self, out: Array | None, options: dict[str, Any]) -> Described:
        geometry, method, workers = (
            self.w.options.geometry(self.x.shape),
            options["method"],
            options["workers"],
        )
        return describe_integers(geometry, self.x, self.w, self.ending.dtype, out, method, workers)


def describe(
    of_reals: Callable[..., Described],
    x: Any,
    w: Any,
    bias: Any,
    ops: list[Op],
    out: Any,
    options: dict[str, Any],
) -> Described:
    x, w, bias, ending = checked = _Checked.of(x, w, bias, ops, out, options)
    if not isinstance(w, IntegerWeights):
        return of_reals(x, w, bias, post=ending.plain_ops(), out=out, **{**options, "dtype": ending.dtype})
    described = checked.described(out, options)
    frame, _, y, _ = described.geometry
    instructions_of(ops, frame.shape(y), y.channels)
    return described


def convolve(
    of_reals: Callable[..., Array],
    x: Any,
    w: Any,
    bias: Any,
    ops: list[Op],
    out: Any,
    options: dict[str, Any],
) -> Array | Quantized:
    x, w, bias, ending = checked = _Checked.of(x, w, bias, ops, out, options)
    if not isinstance(w, IntegerWeights):
        return ending.wrap(of_reals(x, w, bias, ending.plain_ops(), out, {**options, "dtype": ending.dtype}))
    arguments = fingerprint(x.values, w.w.shape, w.is_centred, ending.dtype, out, *options.values())
    key = arguments, circumstances()
    call = _calls.get(key)
    if call is None:
        call = IntegerCall(checked.described(out, options))
        if arguments is not None:
            _calls.keep(key, call)
    return ending.wrap(PackedCall(call, w, packed_for(call, w)).run(x, ops, out))
