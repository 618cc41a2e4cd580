"""The rules of activations and arithmetic. The operators also serve sizes."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from fastconv import ops
from fastconv.interop.torch._compile.table import Kind, require, translates


def _spellings(name: str) -> list[Any]:
    found = [getattr(owner, name) for owner in (torch, functional) if hasattr(owner, name)]
    return [*found, name] if hasattr(torch.Tensor, name) else found


def _named(name: str, rule: Callable[..., Any], **traits: Any) -> None:
    """As a function and a method, and the same in place."""
    translates(Kind.PLAIN, *_spellings(name), **traits)(rule)
    translates(Kind.IN_PLACE, *_spellings(f"{name}_"), **traits)(rule)


def _without_options(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, inplace=False: op(input)


for _name in ("relu", "relu6", "sigmoid", "tanh", "silu", "hardsigmoid", "hardswish", "mish"):
    _named(_name, _without_options(getattr(ops, _name)()))
for _name in ("exp", "log", "sqrt", "square", "abs", "sin", "cos"):
    _named(_name, _without_options(getattr(np, _name)))


def _hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    return (ops.relu6() if (min_val, max_val) == (0, 6) else ops.clip(min_val, max_val))(input)


def _is_not_relu6(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> bool:
    return (min_val, max_val) != (0, 6)


def _softplus(input: Any, beta: float = 1, threshold: float = 20) -> Any:
    require((beta, threshold) == (1, 20) and input.itemsize < 8, "this beta or threshold")
    return ops.softplus()(input)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    return ops.clip(min, max)(input)


def _prelu(input: Any, weight: Any) -> Any:
    return ops.prelu(weight)(input)


def _glu(input: Any, dim: int = -1) -> Any:
    value, gate = np.split(input, 2, dim)
    return value * ops.sigmoid()(gate)


def _gelu(input: Any, approximate: str = "none") -> Any:
    return (ops.gelu() if approximate == "none" else ops.gelu_tanh())(input)


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    require(rounding_mode is None, "a rounding_mode")
    return input / other


def _pow(input: Any, exponent: Any) -> Any:
    require(isinstance(exponent, int | float), "a tensor as the exponent")
    return input**exponent


_named("hardtanh", _hardtanh, differs=_is_not_relu6)
_named("softplus", _softplus)
_named("clamp", _clamp)
_named("clip", _clamp)
_named("prelu", _prelu)
_named("glu", _glu)
_named("gelu", _gelu)
_named("leaky_relu", lambda input, negative_slope=0.01, inplace=False: ops.leaky_relu(negative_slope)(input))
_named("elu", lambda input, alpha=1.0, inplace=False: ops.elu(alpha)(input))
_named("rsqrt", lambda input: 1 / np.sqrt(input))
_named("neg", lambda input: -input)
_named("add", lambda input, other, *, alpha=1: input + (other if alpha == 1 else alpha * other))
_named("sub", lambda input, other, *, alpha=1: input - (other if alpha == 1 else alpha * other))
_named("mul", lambda input, other: input * other)
_named("div", _div)
_named("pow", _pow)
for _name in ("maximum", "minimum"):
    _named(_name, getattr(np, _name), differs=lambda *_: True)

for _name in ("add", "sub", "mul", "truediv"):
    translates(Kind.PLAIN, getattr(operator, _name))(getattr(operator, _name))
    translates(Kind.IN_PLACE, getattr(operator, f"i{_name}"))(getattr(operator, _name))
translates(Kind.PLAIN, operator.neg)(operator.neg)
translates(Kind.PLAIN, operator.pow)(_pow)


def _of_sizes(operation: Callable[..., Any]) -> Callable[..., Any]:
    def rule(a: Any, b: Any) -> Any:
        require(isinstance(a, int) and isinstance(b, int), "this for tensors")
        return operation(a, b)

    return rule


for _operation in (operator.floordiv, operator.mod):
    translates(Kind.PLAIN, _operation)(_of_sizes(_operation))
