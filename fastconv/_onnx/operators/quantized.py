"""Quantized operators. Sums are exact, and ties round to even."""

from typing import Any

import numpy as np

from fastconv._core.dtypes import FLOAT32, FLOAT64, Array, DType
from fastconv._core.quantized import QuantizedOperand
from fastconv._graph.ops.conv import Conv, convolve
from fastconv._graph.ops.geometry import Options
from fastconv._graph.ops.shape import axis_of
from fastconv._graph.values import Value
from fastconv._onnx.files import PLAIN, dtype_of
from fastconv._onnx.operators.arithmetic import binary, clip, unary
from fastconv._onnx.operators.attributes import WindowAttributes
from fastconv._onnx.operators.products import matmul
from fastconv._onnx.operators.reference import on_reference
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import Context, Tensor, same_type

UINT8, INT32 = np.dtype(np.uint8), np.dtype(np.int32)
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
    def fitted(a: Array) -> tuple[Any, Any]:
        low, high = a.min(initial=0), a.max(initial=0)
        scale = (high - low) / np.float32(255) if high != low else np.float32(1)
        return scale, np.rint(np.clip(-low / scale, 0, 255))

    scale, zero = c.host(fitted, [x], ((), FLOAT32), ((), UINT8))
    return _rounded(c, binary(c, "divide", x, scale), zero, UINT8), scale, zero


def _by_rows(c: Context, given: Tensor) -> Tensor:
    """A vector beside the left matrix has a value for each row."""
    return (
        c.reshaped(given, (-1, 1))
        if given is not None and len(given.shape) == 1 and not _is_single(given)
        else given
    )


def _scalar_or(c: Context, given: Tensor) -> Tensor:
    return c.reshaped(given, ()) if given is not None and _is_single(given) else given


@operator("MatMulInteger", folds=False)
def integer_matmul(c: Context, a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None) -> Tensor:
    real = FLOAT32 if a.shape[-1] <= _MOST_SINGLE_TERMS else FLOAT64
    a_zero, b_zero = _by_rows(c, _scalar_or(c, a_zero)), _scalar_or(c, b_zero)
    return c.cast(matmul(c, _centred(c, a, a_zero, real), _centred(c, b, b_zero, real)), INT32)


def _requantized(c: Context, sums: Tensor, scales: tuple[Tensor, Tensor, Tensor], zero: Tensor) -> Tensor:
    """In float32, as ONNX Runtime does."""
    first, second, last = (c.cast(_scalar_or(c, scale), FLOAT32) for scale in scales)
    factor = binary(c, "divide", binary(c, "multiply", first, second), last)
    return _rounded(c, binary(c, "multiply", c.cast(sums, FLOAT32), factor), _scalar_or(c, zero), zero.dtype)


@operator("QLinearMatMul", folds=False)
def quantized_matmul(c: Context, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    if not PLAIN.issuperset(each.dtype for each in inputs):
        raise TypeError("it takes only int8 and uint8")
    sums = integer_matmul(c, a, b, a_zero, b_zero)
    return _requantized(c, sums, (_by_rows(c, a_scale), b_scale, _by_rows(c, y_scale)), _by_rows(c, y_zero))


def _operand(c: Context, values: Tensor, zero: Tensor) -> QuantizedOperand[Value]:
    """With a scale of 1."""
    if same_type(values, zero).itemsize != 1:
        raise TypeError(f"it takes only int8 and uint8, got {values.dtype}")
    zero = np.zeros((), values.dtype) if zero is None else zero
    middle = 128 * (values.dtype == UINT8)
    is_centred = type(zero) is np.ndarray and bool((zero == middle).all())
    if _is_single(zero):
        parts = np.ones(()), c.cast(c.reshaped(zero, ()), FLOAT64)
        return QuantizedOperand(c.value(values), c.value(parts[0]), c.value(parts[1]), None, is_centred)
    zeros = c.value(c.cast(c.reshaped(zero, (values.shape[0],)), INT32))
    return QuantizedOperand(c.value(values), c.value(np.ones(int(values.shape[0]))), zeros, 0, is_centred)


@operator("ConvInteger", folds=False)
def integer_conv(
    c: Context,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor = None,
    w_zero: Tensor = None,
    bias: Tensor = None,
    **given: Any,
) -> Tensor:
    weights = _operand(c, w, w_zero)
    options = Options.of(w.shape, **WindowAttributes(x.shape, w.shape, given).forward())
    is_prepared = all(part.is_constant for part in weights[:3])
    op = Conv(options, INT32, "auto", c.workers, is_prepared)
    return convolve(c.graph, op, _operand(c, x, x_zero), weights, c.optional(bias), ())


@operator("QLinearConv", folds=False)
def quantized_conv(c: Context, *inputs: Tensor, **given: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    sums = integer_conv(c, x, w, x_zero, w_zero, *bias, **given)
    return _requantized(c, sums, (x_scale, _along(c, w_scale, sums, 1), y_scale), y_zero)
