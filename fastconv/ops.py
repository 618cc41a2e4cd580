"""Post-ops: elementwise steps that run on a convolution's result while it is in cache.

Pass one, or a list, as ``post=``. A string names an op that needs no argument. An op also runs
alone, when it is called with an array. Every op but `quantize` keeps a NaN.

Examples
--------
>>> import numpy as np, fastconv as fc
>>> x, w = np.array([[1.0, -2, 3]]), np.ones((1, 1, 1))
>>> fc.conv(x, w, post=[fc.ops.add(x), "relu"])
array([[2., 0., 6.]])
>>> fc.ops.relu()(x)
array([[1., 0., 3.]])
"""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._api.elementwise import Differentiable, Elementwise, Quantize
from fastconv._api.inputs import as_array, as_real_operand
from fastconv._api.post import Instructions, PostOp, as_ops, instruction
from fastconv._api.vjp import vjp
from fastconv._core.dtypes import KNOWN, Array
from fastconv._core.quantized import Quantized

_F = TypeVar("_F", bound=Callable[..., Elementwise])


def _vjp_by_name(name: str, /, *args: Any, **options: Any) -> Any:
    return vjp(*as_ops(name), *args, **options)  # type: ignore[arg-type]


def _without_arguments(function: _F) -> _F:
    @wraps(function)
    def make(*args: Any) -> Elementwise:
        if args:
            name = function.__name__
            raise TypeError(f"ops.{name} takes no argument; to run it on an array, call ops.{name}()(x)")
        return function()

    return cast(_F, make)


def _maker(function: _F) -> _F:
    if not function.__code__.co_argcount:
        function = _without_arguments(function)
    PostOp.makers[function.__name__] = function
    function._vjp = partial(_vjp_by_name, function.__name__)  # type: ignore[attr-defined]
    return function


def _number(name: str, value: Any) -> float:
    array = as_array(name, value)
    if array.ndim:
        raise ValueError(
            f"{name} must be one number, got shape {array.shape}; to run an op on an array, make the op and "
            "then call it, as in ops.elu()(x)"
        )
    if math.isnan(number := float(array)):
        raise ValueError(f"{name} must be one number, got {value!r}")
    return number


def _operand(name: str, value: ArrayLike) -> Array | float:
    array: Array = as_real_operand(name, value)
    return array if array is value or not np.isscalar(value) else float(array)


def _per_channel(name: str, value: ArrayLike) -> Array | float:
    values = _operand(name, value)
    if not isinstance(values, float) and values.ndim > 1:
        raise ValueError(
            f"{name} must be a number or one per channel, got shape {values.shape}; use .ravel()"
        )
    return values


def _activation(name: str, *args: float) -> Elementwise:
    alpha, beta = (*args, 0.0, 0.0)[:2]
    return Differentiable(name, args, (instruction(name, name.upper(), alpha, beta),))


def _binary(name: str, code: str, a: ArrayLike | Quantized, alpha: float = 1.0) -> Elementwise:
    if isinstance(a, Quantized):
        return Elementwise(name, (a,), _with_quantized(name, code, a, alpha))
    operand = _operand("a", a)
    return Elementwise(name, (operand,), (instruction(name, code, alpha, operand),))


def _with_quantized(name: str, code: str, a: Quantized, alpha: float) -> Instructions:
    """A sum reads the integers where they are. Other ops get a copy of the real values."""
    if code != "ADD" or a.axis is not None:
        return (instruction(name, code, alpha, _operand("a", a.dequantize())),)
    step = instruction(name, code, alpha * a.scale, _operand("a", a.values))
    return (step, instruction(name, code, alpha * a.scale, float(-a.zero_point))) if a.zero_point else (step,)


@_maker
def relu() -> Elementwise:
    """``max(x, 0)``."""
    return Differentiable("relu", (), (instruction("relu", "CLIP", 0.0, math.inf),))


@_maker
def relu6() -> Elementwise:
    """``min(max(x, 0), 6)``."""
    return Differentiable("relu6", (), (instruction("relu6", "CLIP", 0.0, 6.0),))


@_maker
def leaky_relu(slope: float = 0.01) -> Elementwise:
    """``x`` where positive, else ``slope * x``."""
    return _activation("leaky_relu", _number("slope", slope))


@_maker
def elu(alpha: float = 1.0) -> Elementwise:
    """``x`` where positive, else ``alpha * (exp(x) - 1)``."""
    return _activation("elu", _number("alpha", alpha))


@_maker
def clip(low: float | None, high: float | None) -> Elementwise:
    """``min(max(x, low), high)``. None stands for no bound."""
    low = -math.inf if low is None else _number("low", low)
    high = math.inf if high is None else _number("high", high)
    if low > high:
        raise ValueError(f"low must not be above high, got {low} and {high}")
    return _activation("clip", low, high)


@_maker
def sigmoid() -> Elementwise:
    """``1 / (1 + exp(-x))``."""
    return _activation("sigmoid")


@_maker
def tanh() -> Elementwise:
    """The hyperbolic tangent."""
    return _activation("tanh")


@_maker
def silu() -> Elementwise:
    """``x * sigmoid(x)``."""
    return _activation("silu")


@_maker
def gelu() -> Elementwise:
    """``x * (1 + erf(x / sqrt(2))) / 2``."""
    return _activation("gelu")


@_maker
def gelu_tanh() -> Elementwise:
    """``x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2``."""
    return _activation("gelu_tanh")


@_maker
def hardsigmoid(alpha: float = 1 / 6, beta: float = 0.5) -> Elementwise:
    """``clip(alpha * x + beta, 0, 1)``."""
    return _activation("hardsigmoid", _number("alpha", alpha), _number("beta", beta))


@_maker
def hardswish() -> Elementwise:
    """``x * clip(x + 3, 0, 6) / 6``."""
    return _activation("hardswish")


@_maker
def mish() -> Elementwise:
    """``x * tanh(softplus(x))``."""
    return _activation("mish")


@_maker
def softplus() -> Elementwise:
    """``log(1 + exp(x))``."""
    return _activation("softplus")


@_maker
def exp() -> Elementwise:
    """The exponential."""
    return _activation("exp")


@_maker
def log() -> Elementwise:
    """The natural logarithm."""
    return _activation("log")


@_maker
def sqrt() -> Elementwise:
    """The square root."""
    return _activation("sqrt")


@_maker
def square() -> Elementwise:
    """``x * x``."""
    return _activation("square")


@_maker
def abs() -> Elementwise:
    """The absolute value."""
    return _activation("abs")


@_maker
def round() -> Elementwise:
    """The nearest whole number; halves go to the even one."""
    return _activation("round")


@_maker
def pow(exponent: float) -> Elementwise:
    """``x ** exponent``."""
    return _activation("pow", _number("exponent", exponent))


@_maker
def linear(scale: ArrayLike, shift: ArrayLike) -> Elementwise:
    """``x * scale + shift``. Each is a number, or has one value per channel in either layout.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.ops.linear([1, 10], 0.5)([[[1.0, 2], [1.0, 2]]])
    array([[[ 1.5,  2.5],
            [10.5, 20.5]]])
    """
    factor, term = _per_channel("scale", scale), _per_channel("shift", shift)
    steps = instruction("linear", "MUL", 1.0, factor, True), instruction("linear", "ADD", 1.0, term, True)
    return Differentiable("linear", (factor, term), steps)


@_maker
def prelu(slope: ArrayLike) -> Elementwise:
    """``x`` where positive, else ``slope * x``, with one slope or one per channel."""
    slopes = _per_channel("slope", slope)
    return Elementwise("prelu", (slopes,), (instruction("prelu", "PRELU", 1.0, slopes, True),))


@_maker
def add(a: ArrayLike | Quantized, scale: float = 1.0) -> Elementwise:
    """``x + scale * a``, with `a` broadcast against the result. ``add(y)`` with ``out=y`` accumulates.

    Parameters
    ----------
    a : array_like or Quantized
        Of any real type and strides. It is not copied, so the op sees later changes to it.
    scale : float
        Multiplies `a`.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> y = np.array([[10.0, 20]])
    >>> fc.conv([[1.0, 2]], [[[3.0]]], post=fc.ops.add(y), out=y)
    array([[13., 26.]])
    """
    factor = 1.0 if type(scale) is float and scale == 1.0 else _number("scale", scale)
    if isinstance(a, Quantized):
        return Elementwise("add", (a, factor), _with_quantized("add", "ADD", a, factor))
    operand = a if type(a) is np.ndarray and a.dtype in KNOWN else _operand("a", a)
    return Elementwise("add", (operand, factor), (instruction("add", "ADD", factor, operand),))


@_maker
def sub(a: ArrayLike | Quantized) -> Elementwise:
    """``x - a``, with `a` broadcast against the result."""
    return _binary("sub", "ADD", a, -1.0)


@_maker
def mul(a: ArrayLike | Quantized) -> Elementwise:
    """``x * a``, with `a` broadcast against the result."""
    return _binary("mul", "MUL", a)


@_maker
def div(a: ArrayLike | Quantized) -> Elementwise:
    """``x / a``, with `a` broadcast against the result."""
    return _binary("div", "DIV", a)


@_maker
def minimum(a: ArrayLike | Quantized) -> Elementwise:
    """``np.minimum(x, a)``, with `a` broadcast against the result."""
    return _binary("minimum", "MINIMUM", a)


@_maker
def maximum(a: ArrayLike | Quantized) -> Elementwise:
    """``np.maximum(x, a)``, with `a` broadcast against the result."""
    return _binary("maximum", "MAXIMUM", a)


@_maker
def quantize(scale: float, zero_point: int = 0, dtype: DTypeLike = np.int8) -> Quantize:
    """``round(x / scale) + zero_point``, saturated to int8 or uint8. Halves go to the even number.

    It must be the last op of a list, and makes the result a `Quantized`. A NaN becomes the zero point.

    Parameters
    ----------
    scale : float
        Finite and positive.
    zero_point : int
        The value that stands for zero.
    dtype : {np.int8, np.uint8}
        The type of the values.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.conv([[1.0, 2, 100]], [[[1.0]]], post=fc.ops.quantize(0.5)).values
    array([[  2,   4, 127]], dtype=int8)
    """
    return Quantize(scale, zero_point, dtype)


__all__ = list(PostOp.makers)
