"""Quantized operators. Sums are exact, and ties round to even."""

from math import prod
from typing import Any

import numpy as np

from fastconv._core.dtypes import FLOAT32, FLOAT64, DType
from fastconv._graph.ops.conv import Conv, convolve
from fastconv._graph.ops.elementwise import Elementwise
from fastconv._graph.ops.geometry import Options
from fastconv._graph.ops.matmul import as_convolution
from fastconv._graph.ops.quantized import Operand, rounding
from fastconv._graph.ops.shape import axis_of
from fastconv._graph.post import Post
from fastconv._graph.values import Value
from fastconv._onnx.files import PLAIN, dtype_of
from fastconv._onnx.operators.arithmetic import binary, clip, unary, where
from fastconv._onnx.operators.attributes import WindowAttributes
from fastconv._onnx.operators.products import matmul
from fastconv._onnx.operators.reductions import reduced
from fastconv._onnx.operators.reference import on_reference
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import Context, Tensor, is_constant, same_type

UINT8, INT32 = np.dtype(np.uint8), np.dtype(np.int32)
BYTES = np.dtype(np.int8), UINT8
_ONE = np.ones(())
#: float32 holds every sum of so many products of bytes less their zero points.
_MOST_SINGLE_TERMS = (1 << 24) // (255 * 255)


def _is_single(tensor: Tensor) -> bool:
    return all(size == 1 for size in tensor.shape)


def _along(c: Context, given: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, so that it broadcasts to x."""
    if _is_single(given):
        return c.reshaped(given, ())
    axis = axis_of(axis, len(x.shape))
    if not block_size:
        return c.reshaped(given, (x.shape[axis], *[1] * (len(x.shape) - 1 - axis)))
    before, blocks, after = given.shape[:axis], given.shape[axis], given.shape[axis + 1 :]
    if blocks != (x.shape[axis] + block_size - 1) // block_size:
        raise ValueError(f"shape {given.shape} does not hold the blocks of {block_size} of shape {x.shape}")
    block_size = block_size if blocks > 1 else x.shape[axis]
    spread = c.expanded(
        c.reshaped(given, (*before, blocks, 1, *after)), (*before, blocks, block_size, *after)
    )
    whole = c.reshaped(spread, (*before, blocks * block_size, *after))
    return c.sliced(whole, [slice(None)] * axis + [slice(0, x.shape[axis])])


def _centred(c: Context, x: Tensor, zero: Tensor, real: DType) -> Tensor:
    x = c.cast(x, real)
    is_zero = zero is None or (
        type(zero) is np.ndarray and c.folds([zero]) and not zero.astype(FLOAT32).any()
    )
    return x if is_zero else binary(c, "subtract", x, c.cast(zero, real))


def _rounded(c: Context, x: Tensor, zero: Tensor, dtype: DType) -> Tensor:
    x = c.cast(unary(c, "rint", x), FLOAT32)
    x = x if zero is None else binary(c, "add", x, c.cast(zero, FLOAT32))
    return c.cast(clip(c, x, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)), dtype)


@operator("DequantizeLinear")
def dequantize(
    c: Context,
    x: Tensor,
    scale: Tensor,
    zero: Tensor = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    same_type(x, zero)
    real = _centred(c, x, None if zero is None else _along(c, zero, x, axis, block_size), FLOAT32)
    y = binary(c, "multiply", real, _along(c, c.cast(scale, FLOAT32), x, axis, block_size))
    return c.cast(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("QuantizeLinear")
def quantize(c: Context, x: Tensor, scale: Tensor, zero: Tensor = None, **given: int) -> Tensor:
    dtype = (
        zero.dtype
        if zero is not None
        else dtype_of(given["output_dtype"])
        if given.get("output_dtype")
        else UINT8
    )
    if dtype not in PLAIN or scale.dtype not in PLAIN:
        return c.host(on_reference(c.node), [x, scale, zero], (x.shape, dtype))
    real = dtype_of(given["precision"]) if given.get("precision") else scale.dtype
    real, place = FLOAT32 if real == INT32 else real, (x, given.get("axis", 1), given.get("block_size", 0))
    steps = binary(c, "divide", c.cast(x, real), _along(c, c.cast(scale, real), *place))
    return _rounded(c, steps, None if zero is None else _along(c, zero, *place), dtype)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(c: Context, x: Tensor) -> Tensor:
    low, high = (
        binary(c, f"{kind}imum", reduced(c, kind, x, range(len(x.shape)), False), 0)
        for kind in ("min", "max")
    )
    span = binary(c, "subtract", high, low)
    scale = where(c, binary(c, "equal", span, 0), np.ones((), FLOAT32), binary(c, "divide", span, 255))
    zero = _rounded(c, binary(c, "divide", unary(c, "negative", low), scale), None, UINT8)
    post = rounding(*(c.value(c.cast(own, FLOAT64)) for own in (scale, zero)))
    y = c.graph.add(Elementwise(UINT8, c.workers, real="float32"), c.value(x), post=post).outputs[0]
    return y, scale, zero


def _by_rows(c: Context, given: Tensor) -> Tensor:
    """A vector beside the left matrix has a value for each row."""
    return (
        c.reshaped(given, (-1, 1))
        if given is not None and len(given.shape) == 1 and not _is_single(given)
        else given
    )


def _scalar_or(c: Context, given: Tensor) -> Tensor:
    return c.reshaped(given, ()) if given is not None and _is_single(given) else given


def _converted(c: Context, tensor: Tensor, sizes: tuple[int, ...], dtype: DType) -> Value:
    """A constant stays one, and is converted once."""
    if not is_constant(tensor):
        return c.value(
            c.cast(c.expanded(c.reshaped(tensor, () if _is_single(tensor) else sizes), sizes), dtype)
        )
    value = c.value(tensor)
    kept, key = value.memory.converted, (value.identity, sizes, dtype)
    return kept.get(key) or kept.setdefault(key, Value.of(np.full(sizes, value.array.squeeze(), dtype)))


def operand_of(c: Context, values: Tensor, scale: Tensor, zero: Tensor, axis: int = 0) -> Operand:
    """`scale` and `zero` have one number, or one for each index of `axis`."""
    same_type(values, zero)
    _check_bytes(values)
    zero, middle = np.zeros((), values.dtype) if zero is None else zero, 128 * (values.dtype == UINT8)
    is_centred = is_constant(zero) and bool((c.value(zero).array == middle).all())
    sizes = () if _is_single(scale) and _is_single(zero) else (int(values.shape[axis]),)
    for own in (scale, zero):
        if not _is_single(own) and prod(own.shape) != prod(sizes):
            raise ValueError(
                f"a scale or zero point of shape {own.shape} does not fit {prod(sizes)} channels"
            )
    numbers = _converted(c, scale, sizes, FLOAT64), _converted(c, zero, sizes, INT32 if sizes else FLOAT64)
    return Operand(c.value(values), *numbers, axis if sizes else None, is_centred)


def _input_of(c: Context, x: Tensor, zero: Tensor) -> Operand:
    if zero is not None and not _is_single(zero):
        raise ValueError(f"x must have one zero point, got shape {zero.shape}")
    return operand_of(c, x, _ONE, zero)


def _check_bytes(*tensors: Tensor) -> None:
    for own in tensors:
        if own.dtype not in BYTES:
            raise TypeError(f"it takes only int8 and uint8, got {own.dtype}")


def _takes_tiles(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> bool:
    """Whether the product is that of a 1x1 layer."""
    has_columns = b_zero is None or len(b_zero.shape) < 2
    return len(b.shape) == 2 and 0 not in b.shape and has_columns and (a_zero is None or _is_single(a_zero))


@operator("MatMulInteger", folds=False)
def integer_matmul(
    c: Context, a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None, dtype: DType = INT32
) -> Tensor:
    if _takes_tiles(a, b, a_zero, b_zero):
        x, w = operand_of(c, a, _ONE, a_zero), operand_of(c, b, _ONE, b_zero, 1)
        return as_convolution(c.graph, x, w._replace(axis=w.axis and 0), None, (), dtype, c.workers)
    real = FLOAT32 if a.shape[-1] <= _MOST_SINGLE_TERMS else FLOAT64
    a_zero, b_zero = _by_rows(c, _scalar_or(c, a_zero)), _scalar_or(c, b_zero)
    return c.cast(matmul(c, _centred(c, a, a_zero, real), _centred(c, b, b_zero, real)), dtype)


def _factor(c: Context, first: Tensor, second: Tensor, last: Tensor) -> Tensor:
    """Takes sums to the steps of the result. It is made in float32, as in ONNX Runtime."""
    if not all(map(is_constant, (first, second, last))):
        first, second, last = (c.cast(scale, FLOAT32) for scale in (first, second, last))
        return binary(c, "divide", binary(c, "multiply", first, second), last)
    values = [c.value(scale) for scale in (first, second, last)]
    kept, key = values[1].memory.converted, ("factor", *(own.identity for own in values))
    if key not in kept:
        first, second, last = (own.array.astype(FLOAT32) for own in values)
        with np.errstate(all="ignore"):
            kept[key] = Value.of(np.asarray(first * second / last))
    return kept[key]


def _ending(c: Context, factor: Tensor, zero: Tensor) -> Post | None:
    """The rounding of a layer whose weights have the scale `factor`, if the integer kernels can do it."""
    if not (is_constant(factor) and _is_single(zero) and (factor.array >= 0).all()):
        return None
    return (
        rounding(c.value(_ONE), _converted(c, zero, (), FLOAT64)) if np.isfinite(factor.array).all() else None
    )


@operator("QLinearMatMul", folds=False)
def quantized_matmul(c: Context, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    if not PLAIN.issuperset(each.dtype for each in inputs):
        raise TypeError("it takes only int8 and uint8")
    _check_bytes(y_zero)
    a_scale, b_scale, y_scale, y_zero = (_scalar_or(c, own) for own in (a_scale, b_scale, y_scale, y_zero))
    factor = _factor(c, _by_rows(c, a_scale), b_scale, _by_rows(c, y_scale))
    if len(factor.shape) < 2 and _takes_tiles(a, b, a_zero, b_zero) and (post := _ending(c, factor, y_zero)):
        x, w = operand_of(c, a, _ONE, a_zero), operand_of(c, b, factor, b_zero, 1)
        return as_convolution(c.graph, x, w._replace(axis=w.axis and 0), None, post, y_zero.dtype, c.workers)
    sums = integer_matmul(c, a, b, a_zero, b_zero, FLOAT32)
    return _rounded(c, binary(c, "multiply", sums, factor), _by_rows(c, y_zero), y_zero.dtype)


def _convolved(
    c: Context, x: Operand, w: Operand, bias: Tensor, post: Post, dtype: DType, given: dict[str, Any]
) -> Tensor:
    options = Options.of(w.shape, **WindowAttributes(x.shape, w.shape, given).forward())
    op = Conv(options, dtype, "auto", c.workers, all(part.is_constant for part in w[:3]))
    return convolve(c.graph, op, x, w, c.optional(bias), post)


@operator("ConvInteger", folds=False)
def integer_conv(
    c: Context,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor = None,
    w_zero: Tensor = None,
    dtype: DType = INT32,
    **given: Any,
) -> Tensor:
    return _convolved(c, _input_of(c, x, x_zero), operand_of(c, w, _ONE, w_zero), None, (), dtype, given)


@operator("QLinearConv", folds=False)
def quantized_conv(c: Context, *inputs: Tensor, **given: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = inputs[:8]
    bias = (*inputs, None)[8]
    _check_bytes(y_zero)
    if bias is not None and bias.dtype != INT32:
        raise TypeError(f"its bias must be int32, got {bias.dtype}")
    values, factor = (
        _input_of(c, x, x_zero),
        _factor(c, c.reshaped(x_scale, ()), w_scale, c.reshaped(y_scale, ())),
    )
    if post := _ending(c, factor, y_zero):
        return _convolved(c, values, operand_of(c, w, factor, w_zero), bias, post, y_zero.dtype, given)
    sums = _convolved(c, values, operand_of(c, w, _ONE, w_zero), bias, (), FLOAT32, given)
    return _rounded(
        c, binary(c, "multiply", sums, _along(c, factor, sums, 1)), c.reshaped(y_zero, ()), y_zero.dtype
    )
