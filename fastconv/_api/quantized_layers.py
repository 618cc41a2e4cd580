"""A prepared layer's way when its weights, its input or its result is `Quantized`."""

from typing import TYPE_CHECKING, Any

from fastconv._api.call import Described
from fastconv._api.conv import conv, conv_transpose, describe_conv
from fastconv._api.dispatch import Request
from fastconv._api.inputs import Array, DType
from fastconv._api.integer_call import (
    IntegerCall,
    IntegerWeights,
    PackedCall,
    counts_steps,
    describe_integers,
)
from fastconv._api.post import Op, instructions_of
from fastconv._api.quantized_conv import Ending, packed_for, reals_of
from fastconv._core.quantized import Quantized
from fastconv._kernels.runtime.arrays import fingerprint
from fastconv._planner import circumstances

if TYPE_CHECKING:
    from fastconv._api.layers import Layer


def call(layer: "Layer", x: Any, ops: list[Op], out: Array | None) -> Array | Quantized:
    """`ops` run after the layer's own."""
    weights = layer._integers
    if weights is None or not isinstance(x, Quantized):
        ending = Ending.of(layer._ops + ops, layer._dtype, out)
        twin, post = _real_twin(layer, ending, ops)
        return ending.wrap(twin(reals_of("x", x), post=post, out=out))
    if ops or out is not None:
        ending = Ending.of(layer._ops + ops, layer._dtype, out)
        packed = _packed_call(layer, weights, x, ending, out)
        if packed is not None:
            return ending.wrap(packed.run(x, ending.ops, out))
    else:
        key = fingerprint(x._values), x._axis, circumstances()
        found = layer._quantized.get(key)
        if found is None:
            ending = Ending.of(layer._ops, layer._dtype, None)
            found = _packed_call(layer, weights, x, ending, None), ending
            if key[0] is not None:
                layer._quantized.keep(key, found)
        packed, ending = found
        if packed is not None:
            y: Array | Quantized = ending.wrap(packed.repeat(x, ending.ops))
            return y
    function = conv_transpose if layer._transposed else conv
    return function(x, weights.w, weights.bias, post=ending.ops, out=out, **_keywords(layer))


def describe(layer: "Layer", x: Any, ops: list[Op], out: Array | None) -> Request:
    weights, ending = layer._integers, Ending.of(layer._ops + ops, layer._dtype, out)
    if weights is None or not isinstance(x, Quantized):
        twin, post = _real_twin(layer, ending, ops)
        return twin._describe(reals_of("x", x), post=post, out=out)
    if (dtype := ending.integer_type(x, weights, out)) is None:
        options = {**_keywords(layer), "transposed": layer._transposed}
        return describe_conv(x, weights.w, weights.bias, post=ending.ops, out=out, **options).request
    described = _described(layer, weights, x, dtype, out)
    frame, _, y, _ = described.geometry
    instructions_of(ending.ops, frame.shape(y), y.channels)
    return described.request


def _keywords(layer: "Layer") -> dict[str, Any]:
    own = {"dtype": layer._dtype, "method": layer._method, "workers": layer._workers}
    return {**layer._options.keywords(), **own}


def _real_twin(layer: "Layer", ending: Ending, ops: list[Op]) -> tuple["Layer", list[Op]]:
    """A layer of real weights that gives the result's values, and the ops that follow its own."""
    plain, own = ending.plain_ops(), len(layer._ops)
    key = ("reals", ending.dtype is None or ending.dtype.str)
    twin = layer._quantized.get(key)
    if twin is None:
        twin = layer._twin(layer._options)
        twin._ops, twin._dtype, twin._integers, twin._is_quantized = plain[:own], ending.dtype, None, False
        if layer._integers is not None:
            counts_steps(layer._bias, x_is_quantized=False)
            twin._w = layer._integers.w.dequantize()
        twin = layer._quantized.keep(key, twin)
    return twin, plain[own:]


def _described(layer: "Layer", weights: IntegerWeights, x: Quantized, dtype: DType, out: Any) -> Described:
    geometry = layer._options.geometry(x.shape)
    return describe_integers(geometry, x, weights, dtype, out, layer._method, layer._workers, True)


def _packed_call(
    layer: "Layer", weights: IntegerWeights, x: Quantized, ending: Ending, out: Array | None
) -> PackedCall | None:
    """None if sums in int32 cannot give the result."""
    if (dtype := ending.integer_type(x, weights, out)) is None:
        return None
    key = fingerprint(x.values, out, dtype), circumstances()
    found: PackedCall | None = layer._quantized.get(key)
    if found is None:
        planned = IntegerCall(_described(layer, weights, x, dtype, out))
        pack_key = planned.routine and planned.routine.pack_key
        packed = layer._packs.get(pack_key)
        if packed is None:
            if len(layer._packs) == layer._packs.limit:
                layer._quantized.clear()  # its entries would keep a forgotten pack alive
            packed = layer._packs.keep(pack_key, packed_for(planned, weights))
        found = PackedCall(planned, weights, packed)
        if key[0] is not None:
            layer._quantized.keep(key, found)
    return found
