"""Convolution of `Quantized` operands: in int32 where that is exact, and else on their real values."""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from fastconv._core.dtypes import FLOAT32, FLOAT64, DType, is_float, result_type, type_name
from fastconv._core.problem import IntegerProblem, Order
from fastconv._core.quantized import Quantized, QuantizedOperand
from fastconv._graph.graph import Graph, Inferred
from fastconv._graph.ops.elementwise import Elementwise
from fastconv._graph.ops.geometry import Options
from fastconv._graph.post import OPCODES, Post, with_numbers, with_value
from fastconv._graph.values import TensorSpec, Value

#: No sum of this many products of bytes passes the range of int32.
SAFE_TERMS = 33_025
INT32_MAX = (1 << 31) - 1
Operand = QuantizedOperand[Value]


def counts_steps(bias: Value | None, x_is_quantized: bool = True) -> bool:
    """Whether the bias of `Quantized` weights is in units of ``x.scale * w.scale``, as integers must be."""
    if bias is None or is_float(bias.dtype):
        return False
    if type_name(bias.dtype) != "int32" or not x_is_quantized:
        raise TypeError(
            "with Quantized w, an integer bias counts in units of x.scale * w.scale, so it must be int32 and "
            f"x must be Quantized; got a bias of {bias.dtype}{'' if x_is_quantized else ' and a real x'}. "
            "For real values, pass floats"
        )
    return True


def check_weights(w: Operand, bias: Value | None, options: Options) -> None:
    if w.axis not in (None, axis := int(options.transposed)):
        raise ValueError(f"w has its scales along axis {w.axis}, but its output channels are axis={axis}")
    counts_steps(bias)


def _terms(options: Options) -> int:
    """The most in one sum. An output of a transposed pass meets the taps of one stride phase."""
    kernel, stride, dilation, _ = options.window
    if options.transposed:
        kernel = tuple(-(-k * gcd(s, d) // s) for k, s, d in zip(kernel, stride, dilation, strict=True))
    return options.channels[0] // options.groups * prod(kernel)


def measured_sum(w: Quantized, options: Options) -> int | None:
    """`QuantizedOperand.largest_sum`. It is part of a program's key, so it is rounded up to one of a few."""
    if _terms(options) <= SAFE_TERMS or not w.size or not isinstance(w.values, np.ndarray):
        return None
    sizes = np.abs(w._centred(np.int16))
    if options.transposed:
        sizes = sizes.reshape(options.groups, -1, *sizes.shape[1:]).swapaxes(1, 2)
    largest = 255 * int(sizes.reshape(options.channels[1], -1).sum(axis=1, dtype=np.int64).max())
    return min(largest | 0xFFFFFF, INT32_MAX + 1)


class IntegerConv(NamedTuple):
    """Its inputs are x, w and the bias; then the scale and zero point of x, of w, and of a `Quantized` y."""

    options: Options
    dtype: DType
    method: object
    workers: object
    prepared: bool
    is_centred: bool
    largest_sum: int  #: a bound on the sums, for any x
    x_has_zero_point: bool
    channels_inner: bool = False  #: in a new result, whatever the order of x

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x = inputs[0]
        assert x is not None
        geometry = self.options.geometry(x.shape)
        axes = geometry.axes
        if out is not None:
            out.check_out(axes.shape(geometry.y))
        y, y_order = axes.result(geometry.y, self.dtype, type_name(self.dtype), x, out, self.channels_inner)
        x_order = axes.order(x, type_name(x.dtype))
        y_order = y_order if out else Order(y_order.channels_inner)
        conv = geometry.problem._replace(x_order=x_order, y_order=y_order, prepared=self.prepared, exact=True)
        return Inferred((y,), IntegerProblem(conv, self.is_centred), axes.kernel_axes, geometry.is_empty)


def largest_sum(w: Operand, options: Options) -> int:
    return 255 * 255 * _terms(options) if w.largest_sum is None else w.largest_sum


def split_rounding(post: Post) -> tuple[Post, Value | None, Value | None]:
    """The instructions before those of ``ops.quantize``, and its scale and zero point."""
    if post and post[-1].code == OPCODES["QUANTIZE"]:
        return post[:-2], post[-2].beta, post[-1].alpha
    return post, None, None


def rounding(scale: Value, zero_point: Value) -> Post:
    """What `split_rounding` takes off. Both are float64 numbers, and the scale is positive."""
    return [with_numbers("DIV")._replace(beta=scale), with_numbers("QUANTIZE")._replace(alpha=zero_point)]


def integer_result(x: Operand, bias: Value | None, post: Post, dtype: object, out: Value | None) -> DType:
    """The type that `Quantized` x and w give."""
    if x.axis is not None:
        raise ValueError(f"x must have one scale and zero point, but has one per index of axis {x.axis}")
    result = result_type(dtype, None if out is None else out.dtype, FLOAT32)
    if type_name(result) == "int32":
        if post or not (bias is None or counts_steps(bias)):
            raise ValueError(
                "dtype=int32 gives the exact integer sums, so it takes no post and only an int32 bias; "
                "leave dtype out for real values"
            )
    elif not is_float(result) and split_rounding(post)[1] is None:
        raise TypeError(
            f"the result of Quantized x and w cannot be {result}; it is a float, int32 for exact sums, "
            "or Quantized with post=fc.ops.quantize(scale, zero_point)"
        )
    return result


def converted(graph: Graph, given: Operand, workers: object, unscaled: DType | None = None) -> Value:
    """The real values in float32; or, in the type `unscaled`, the values less their zero points.

    Constants are converted once.
    """
    parts = values, scale, zero_point = given[:3]
    if values.is_constant:
        kept, key = values.memory.converted, (str(unscaled), *(part.identity for part in parts))
        if key not in kept:
            own = Quantized(values.array, scale.array, zero_point.array.astype(np.int32), given.axis)
            kept[key] = Value.of(own.dequantize() if unscaled is None else own._centred(unscaled))
        return kept[key]
    if given.axis is not None:
        later = values.spec.ndim - 1 - given.axis
        scale, zero_point = (
            part.view(part.shape + (1,) * later, part.spec.strides + (0,) * later) for part in parts[1:]
        )
    post = [with_value("ADD", zero_point)._replace(alpha=Value.number(-1))]
    if unscaled is None:
        post.append(with_value("MUL", scale))
    op = Elementwise(FLOAT32 if unscaled is None else unscaled, workers, device=values.spec.device)
    return graph.add(op, values, post=post).outputs[0]


def by_groups(scale: Value, options: Options) -> Value:
    """Each output channel's scale, as (groups, channels). The groups of a transposed pass share theirs."""
    shape = options.groups, options.channels[1] // options.groups
    if scale.shape and not options.transposed:
        return scale.view(shape, (shape[1] * scale.spec.strides[0], *scale.spec.strides))
    return scale.broadcast_to(shape)


def scaling(graph: Graph, x: Operand, w: Operand, options: Options) -> Post:
    """Takes sums of the values less their zero points to real numbers."""
    scales = by_groups(w.scale, options)
    op = Elementwise(FLOAT64, 1, device=x.values.spec.device)
    (product,) = graph.add(op, scales, post=[with_value("MUL", x.scale)]).outputs
    return [with_value("MUL", product.view([options.channels[1]], [FLOAT64.itemsize]), per_channel=True)]
