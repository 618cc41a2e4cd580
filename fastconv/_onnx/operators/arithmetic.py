"""Elementwise operators."""

import operator as python
from collections.abc import Callable
from functools import partial, reduce
from math import inf, prod
from typing import Any

import numpy as np

from fastconv._core.dtypes import BOOL, Array, DType, is_float
from fastconv._core.sizes import greater, lesser
from fastconv._graph.ops import elementwise
from fastconv._graph.ops.elementwise import broadcast_shape
from fastconv._onnx.files import DTYPES, PLAIN, dtype_of
from fastconv._onnx.nodes import Node
from fastconv._onnx.operators.reference import on_reference
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import (
    SMALL,
    Context,
    Symbolic,
    Tensor,
    is_constant,
    same_type,
    symbolic,
    whole_numbers,
)


def _truncated(a: int, b: int) -> int:
    """ONNX divides integers as C does."""
    return (abs(a) // abs(b)) * (1 if (a < 0) == (b < 0) else -1)


def _same(size: int) -> int:
    return size


#: What NumPy's ufuncs do to sizes.
_OF_SIZES: dict[str, Callable[..., Any]] = {
    **{"add": python.add, "subtract": python.sub, "multiply": python.mul, "remainder": python.mod},
    **{"less": python.lt, "less_equal": python.le, "greater": python.gt, "greater_equal": python.ge},
    **{"equal": python.eq, "minimum": lesser, "maximum": greater},
}
_OF_SIZES.update(negative=python.neg, absolute=abs, floor=_same, ceil=_same, rint=_same)
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal")


def _on_sizes(function: Callable[..., Any] | None, dtype: DType, *tensors: Tensor) -> Tensor | None:
    """None unless some of the tensors are symbolic and all are known."""
    if function is None or not any(type(tensor) is Symbolic for tensor in tensors):
        return None
    items = [whole_numbers(tensor) for tensor in tensors]
    if (
        any(each is None for each in items)
        or prod(sizes := broadcast_shape(*(t.shape for t in tensors))) > SMALL
    ):
        return None
    columns = [np.broadcast_to(each, sizes).ravel().tolist() for each in items]  # type: ignore[arg-type]
    return symbolic(list(map(function, *columns)), sizes, dtype)


def unary(c: Context, name: str, x: Tensor, alpha: float = 0.0, beta: float = 0.0) -> Tensor:
    """`name` is one of `elementwise.UNARY`."""
    if (found := _on_sizes(_OF_SIZES.get(name), x.dtype, x)) is not None:
        return found
    dtype = BOOL if name.startswith("is") else x.dtype
    if hasattr(np, name) and name != "clip" and (x.dtype not in PLAIN or type(x) is np.ndarray):
        return c.host(getattr(np, name), [x], (x.shape, dtype))
    return c.cast(elementwise.unary(c.graph, name, c.value(x), alpha, beta, c.workers), dtype)


def binary(c: Context, name: str, a: Tensor, b: Tensor | float) -> Tensor:
    """`name` is a ufunc's. A number takes the type of `a`."""
    b = np.array(b, a.dtype) if isinstance(b, int | float) else b
    dtype = BOOL if same_type(a, b) is not None and name in _COMPARISONS else a.dtype
    if (found := _on_sizes(_OF_SIZES.get(name), dtype, a, b)) is not None:
        return found
    if type(a) is type(b) is np.ndarray:
        sizes = broadcast_shape(a.shape, b.shape)
        if c.folds([a, b], (sizes, dtype)):
            with np.errstate(all="ignore"):
                return np.asarray(getattr(np, name)(a, b), dtype)
    return c.cast(elementwise.binary(c.graph, name, c.value(a), c.value(b), c.workers), dtype)


def number(c: Context, tensor: Tensor) -> float | None:
    """The one element of a constant."""
    is_single = is_constant(tensor) and all(type(size) is int and size == 1 for size in tensor.shape)
    return float(c.array(tensor).reshape(())) if is_single else None


_UFUNCS = {
    **{"Abs": "absolute", "Neg": "negative", "Floor": "floor", "Ceil": "ceil", "Round": "rint"},
    **{"Not": "logical_not", "BitwiseNot": "invert", "IsNaN": "isnan"},
    **{name: name.lower() for name in ("Exp", "Log", "Sqrt", "Reciprocal", "Sign", "Expm1", "Log1p")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: name.lower() for name in ("Erf", "Relu", "Sigmoid", "Softplus", "HardSwish", "Mish")},
}
_PAIRS = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Sum": "add", "Min": "minimum", "Max": "maximum"},
    **{"Less": "less", "LessOrEqual": "less_equal", "Greater": "greater", "GreaterOrEqual": "greater_equal"},
    **{"Equal": "equal", "And": "logical_and", "Or": "logical_or", "Xor": "logical_xor"},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}


@operator(*_UFUNCS, is_symbolic=True)
def function_of_one(c: Context, x: Tensor) -> Tensor:
    return unary(c, _UFUNCS[c.node.op], x)


@operator(*_PAIRS, is_symbolic=True)
def function_of_pairs(c: Context, *tensors: Tensor) -> Tensor:
    return reduce(partial(binary, c, _PAIRS[c.node.op]), tensors)


@operator("Mean")
def mean(c: Context, *tensors: Tensor) -> Tensor:
    return binary(c, "divide", reduce(partial(binary, c, "add"), tensors), len(tensors))


def _on_host(c: Context, function: Callable[..., Any], a: Tensor, b: Tensor) -> Tensor:
    return c.host(function, [a, b], (broadcast_shape(a.shape, b.shape), a.dtype))


def _quotient(a: Array, b: Array) -> Any:
    if not b.all():
        raise ValueError("an integer is divided by zero")
    return (a - np.fmod(a, b)) // b


@operator("Div", is_symbolic=True)
def divide(c: Context, a: Tensor, b: Tensor) -> Tensor:
    if is_float(same_type(a, b)):
        return binary(c, "divide", a, b)
    found = _on_sizes(_truncated, a.dtype, a, b)
    return _on_host(c, _quotient, a, b) if found is None else found


@operator("Mod", is_symbolic=True)
def modulo(c: Context, a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    return binary(c, "fmod" if fmod else "remainder", a, b)


def _integer_power(a: Array, b: Array) -> Any:
    if b.dtype.kind not in "iu":
        return np.power(a.astype(np.float64), b.astype(np.float64))
    whole = np.power(a.astype(np.int64), abs(b.astype(np.int64)))
    return np.where((b < 0) & (abs(a) != 1), 0, whole)


@operator("Pow")
def power(c: Context, a: Tensor, b: Tensor) -> Tensor:
    if not is_float(a.dtype):
        return _on_host(c, _integer_power, a, b)
    if a.dtype == b.dtype or (
        (exponent := number(c, b)) is not None and abs(exponent) <= 256 and exponent % 0.5 == 0
    ):
        return binary(c, "power", a, c.cast(b, a.dtype))
    wide = np.dtype(np.float64)
    return c.cast(binary(c, "power", c.cast(a, wide), c.cast(b, wide)), a.dtype)


@operator("BitShift")
def shift(c: Context, a: Tensor, b: Tensor, direction: str) -> Tensor:
    return binary(c, {"LEFT": "left_shift", "RIGHT": "right_shift"}[direction], a, b)


@operator("Where", is_symbolic=True)
def where(c: Context, mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    dtype = same_type(a, b)
    if (found := _on_sizes(lambda own, x, y: x if own else y, dtype, mask, a, b)) is not None:
        return found
    if type(mask) is type(a) is type(b) is np.ndarray:
        return c.host(np.where, [mask, a, b], (broadcast_shape(mask.shape, a.shape, b.shape), dtype))
    return elementwise.where(c.graph, c.value(mask), c.value(a), c.value(b), c.workers)


@operator("IsInf")
def is_infinite(c: Context, x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    def test(a: Array) -> Any:
        return np.isinf(a) & np.where(a > 0, bool(detect_positive), bool(detect_negative))

    return c.host(test, [x], (x.shape, BOOL))


@operator("Clip", is_symbolic=True)
def clip(c: Context, x: Tensor, min: Tensor = None, max: Tensor = None) -> Tensor:
    given = (-inf if min is None else min, inf if max is None else max)
    low, high = (bound if isinstance(bound, float) else number(c, bound) for bound in given)
    if (
        is_float(x.dtype)
        and type(x) is not np.ndarray
        and low is not None
        and high is not None
        and low <= high
    ):
        return unary(c, "clip", x, low, high)
    for name, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            x = binary(c, name, x, bound if isinstance(bound, float) else c.reshaped(bound, ()))
    return x


@operator("LeakyRelu", "Elu", "HardSigmoid")
def activation(c: Context, x: Tensor, alpha: float, beta: float = 0.0) -> Tensor:
    return unary(c, "leaky_relu" if c.node.op == "LeakyRelu" else c.node.op.lower(), x, alpha, beta)


@operator("Gelu")
def gelu(c: Context, x: Tensor, approximate: str) -> Tensor:
    return unary(c, {"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


@operator("Swish")
def swish(c: Context, x: Tensor, alpha: float) -> Tensor:
    if alpha == 1:
        return unary(c, "silu", x)
    return binary(c, "multiply", x, unary(c, "sigmoid", binary(c, "multiply", x, alpha)))


@operator("Selu")
def selu(c: Context, x: Tensor, alpha: float, gamma: float) -> Tensor:
    return binary(c, "multiply", unary(c, "elu", x, alpha), gamma)


@operator("Celu")
def celu(c: Context, x: Tensor, alpha: float) -> Tensor:
    below = binary(
        c, "multiply", unary(c, "expm1" if alpha < 0 else "elu", binary(c, "divide", x, alpha), 1), alpha
    )
    return where(c, binary(c, "greater", x, 0), x, below)


@operator("PRelu")
def prelu(c: Context, x: Tensor, slope: Tensor) -> Tensor:
    same_type(x, slope)
    return elementwise.binary(c.graph, "prelu", c.value(x), c.value(slope), c.workers)


@operator("Softsign")
def softsign(c: Context, x: Tensor) -> Tensor:
    return binary(c, "divide", x, binary(c, "add", unary(c, "absolute", x), 1))


@operator("ThresholdedRelu")
def thresholded_relu(c: Context, x: Tensor, alpha: float) -> Tensor:
    return where(c, binary(c, "greater", x, alpha), x, np.zeros((), x.dtype))


@operator("Shrink")
def shrink(c: Context, x: Tensor, bias: float, lambd: float) -> Tensor:
    return c.host(
        lambda a: np.where(a < -lambd, a + bias, np.where(a > lambd, a - bias, 0)), [x], (x.shape, x.dtype)
    )


@operator("Cast", "CastLike", is_symbolic=True)
def cast(
    c: Context, x: Tensor, like: Tensor = None, to: int = 0, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    dtype = dtype_of(to) if like is None else like.dtype
    if dtype in PLAIN and x.dtype != object:
        return c.cast(x, dtype)
    node, code = c.node, next(code for code, own in DTYPES.items() if own == dtype)
    plain = Node(
        "Cast", node.version, node.name, node.inputs[:1], node.outputs, node.attributes | {"to": code}
    )
    return c.host(on_reference(plain), [x], (x.shape, dtype))
