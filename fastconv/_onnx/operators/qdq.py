"""The operators on bytes that `_onnx.qdq` makes of a model's own."""

from typing import Any, NamedTuple

import numpy as np

from fastconv._core.dtypes import FLOAT32, DType
from fastconv._graph.ops import reduce as reductions
from fastconv._graph.ops.conv import Conv, convolve
from fastconv._graph.ops.elementwise import Elementwise, broadcast_shape
from fastconv._graph.ops.geometry import Options
from fastconv._graph.ops.matmul import as_convolution
from fastconv._graph.ops.quantized import Operand, rounding
from fastconv._graph.post import Post, with_numbers
from fastconv._graph.values import Value
from fastconv._onnx.operators.arithmetic import binary, unary
from fastconv._onnx.operators.attributes import WindowAttributes
from fastconv._onnx.operators.quantized import dequantize, operand_of
from fastconv._onnx.operators.table import operator
from fastconv._onnx.operators.windows import conv_transpose
from fastconv._onnx.tensors import Context, Tensor, transposed

Bounds = tuple[float, float] | None


class Encoding(NamedTuple):
    """What the bytes of a tensor stand for."""

    scale: float
    zero: int
    dtype: DType

    def retyped(self, dtype: DType) -> "Encoding":
        return Encoding(self.scale, self.zero + np.iinfo(dtype).min - np.iinfo(self.dtype).min, dtype)

    def numbers(self, c: Context) -> tuple[Value, Value]:
        return c.value(np.array(self.scale)), c.value(np.array(float(self.zero)))

    def to_reals(self) -> Post:
        return [with_numbers("ADD", 1, -self.zero), with_numbers("MUL", 1, self.scale)]


def _sweep(c: Context, x: Value, post: Post, dtype: DType = FLOAT32) -> Value:
    return c.graph.add(Elementwise(dtype, c.workers, real="float32"), x, post=post).outputs[0]


@operator("SameBytes", folds=False)
def checked(c: Context, x: Tensor, steps: Encoding) -> Value:
    if x.dtype != steps.dtype:
        raise TypeError(f"its inputs must have one type, got {x.dtype} and {steps.dtype}")
    return c.value(x)


@operator("BytesToReals", folds=False)
def to_reals(c: Context, x: Tensor, steps: Encoding) -> Value:
    return _sweep(c, checked(c, x, steps), steps.to_reals())


@operator("RealsToBytes", folds=False)
def to_bytes(c: Context, x: Tensor, steps: Encoding) -> Value:
    return _sweep(c, c.value(c.cast(x, FLOAT32)), rounding(*steps.numbers(c)), steps.dtype)


@operator("BytesAdd", "BytesMul", folds=False)
def pair(c: Context, a: Tensor, b: Tensor, steps: list[Encoding | None]) -> Tensor:
    """An operand of bytes is dequantized on its way in. The other has the result's shape, if either has."""
    shape, is_sum = broadcast_shape(a.shape, b.shape), c.node.op == "BytesAdd"
    sides = list(zip((a, b), steps, strict=True))
    if tuple(b.shape) == shape and (tuple(a.shape) != shape or steps[1] is None):
        sides.reverse()
    (a, of_a), (b, of_b) = sides
    a = to_reals(c, a, of_a) if of_a else a
    if of_b is None or a.dtype != FLOAT32:
        return binary(c, "add" if is_sum else "multiply", a, to_reals(c, b, of_b) if of_b else b)
    step = with_numbers("ADD_DEQUANTIZED" if is_sum else "MUL_DEQUANTIZED", of_b.zero, of_b.scale)
    return _sweep(c, c.value(a).broadcast_to(shape), [step._replace(operand=checked(c, b, of_b))])


@operator("BytesMean", folds=False)
def mean(c: Context, x: Tensor, steps: Encoding) -> Value:
    axes, values = range(2, len(x.shape)), checked(c, x, steps)
    means = reductions.reduce(c.graph, values, "mean", axes, True, workers=c.workers, dtype=FLOAT32)
    return _sweep(c, means, steps.to_reals())


class _Product(NamedTuple):
    x: Operand
    w: Operand
    post: Post
    dtype: DType


def _product(
    c: Context, x: Tensor, weights: tuple[Tensor, Tensor, Tensor], axis: int, **own: Any
) -> _Product:
    steps, bounds, ending = own["steps"], own["bounds"], own["rounding"]
    post = [with_numbers("CLIP", *bounds)] if bounds else []
    post += rounding(*ending.numbers(c)) if ending else []
    scale, zero = steps.numbers(c)
    values = Operand(checked(c, x, steps), scale, zero, None)
    return _Product(values, operand_of(c, *weights, axis), post, ending.dtype if ending else FLOAT32)


def _ended(c: Context, y: Tensor, bounds: Bounds, rounding: Encoding | None, **_: Any) -> Tensor:
    y = unary(c, "clip", y, *bounds) if bounds else y
    return to_bytes(c, y, rounding) if rounding else y


def _checked_bias(c: Context, bias: Tensor) -> Value | None:
    if bias is not None and bias.dtype != FLOAT32:
        raise TypeError(f"its inputs must have one type, got float32 and {bias.dtype}")
    return c.optional(bias)


@operator("BytesConv", "BytesConvTranspose", folds=False)
def convolution(c: Context, x: Tensor, *inputs: Tensor, given: dict[str, Any], **own: Any) -> Tensor:
    """Outputs beyond the reach of a transposed kernel are added on the real values."""
    (w, scale, zero, bias), is_transposed = inputs, c.node.op == "BytesConvTranspose"
    window = WindowAttributes(x.shape, w.shape, given)
    options, beyond = window.transposed() if is_transposed else (window.forward(), ())
    if any(beyond):
        reals = to_reals(c, x, own["steps"]), dequantize(c, w, scale, zero, 1)
        return _ended(c, conv_transpose(c, *reals, bias, **given), **own)
    job = _product(c, x, (w, scale, zero), int(is_transposed), **own)
    op = Conv(Options.of(w.shape, transposed=is_transposed, **options), job.dtype, "auto", c.workers, True)
    return convolve(c.graph, op, job.x, job.w, _checked_bias(c, bias), job.post)


@operator("BytesMatMul", "BytesGemm", folds=False)
def product(c: Context, x: Tensor, *inputs: Tensor, given: dict[str, Any], **own: Any) -> Tensor:
    w, scale, zero, bias = inputs
    if c.node.op == "BytesGemm" and len(x.shape) != 2 and c.node.version < 29:
        raise ValueError(f"A must be a matrix, got shape {x.shape}")
    if bias is not None and tuple(bias.shape) != (w.shape[0],):
        y = product(c, x, w, scale, zero, None, given=given, **own | {"bounds": None, "rounding": None})
        return _ended(c, binary(c, "add", y, bias), **own)
    job = _product(c, x, (w, scale, zero), 0, **own)
    columns = job.w._replace(values=transposed(job.w.values, (1, 0)))
    return as_convolution(c.graph, job.x, columns, _checked_bias(c, bias), job.post, job.dtype, c.workers)
