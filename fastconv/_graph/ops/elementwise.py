"""Elementwise ops: post-ops alone on an array of any rank, and the arithmetic of networks.

`unary`, `binary`, `where` and `cast` follow NumPy's rules for types, in which a Python number takes the type
of the array beside it and a `Value` does not. Each adds one `Elementwise` node, or else a host step. A result
whose type is not that of the arithmetic is rounded as it is stored, so only bools may stay within a node.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.dtypes import (
    BOOL,
    TYPE_NAMES,
    Array,
    DType,
    arithmetic_type,
    common_type,
    is_float,
    type_name,
)
from fastconv._core.problem import ElementwiseProblem
from fastconv._graph.graph import Graph, Inferred
from fastconv._graph.ops.exactness import check_exact, could_round
from fastconv._graph.post import OPCODES, Instruction, Post, broadcasting, check_post
from fastconv._graph.values import TensorSpec, Value, check_together

#: A Python bool, int or float stands for a constant.
ValueOrNumber = Value | float

#: Of floats: the opcode, with alpha and beta unless the caller gives them.
_UNARY: dict[str, tuple[str] | tuple[str, float, float]] = {
    **{
        name: (name.upper(),)
        for name in (
            *("clip", "leaky_relu", "elu", "hardsigmoid", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh"),
            *("hardswish", "mish", "softplus", "exp", "log", "sqrt", "square", "erf", "floor", "ceil"),
            *("trunc", "sign", "sin", "cos"),
        )
    },
    "relu": ("CLIP", 0, inf),
    "relu6": ("CLIP", 0, 6),
    "absolute": ("ABS",),
    "fabs": ("ABS",),
    "rint": ("ROUND",),
    "negative": ("MUL", 1, -1),
    "reciprocal": ("DIV_INTO", 1, 1),
    "logical_not": ("EQUAL", 1, 0),
}
#: The opcode for ``a op b`` with b as the operand, and the one with a as the operand.
_BINARY = {
    "add": ("ADD", "ADD"),
    "subtract": ("ADD", "SUB_FROM"),
    "multiply": ("MUL", "MUL"),
    "divide": ("DIV", "DIV_INTO"),
    "minimum": ("MINIMUM", "MINIMUM"),
    "maximum": ("MAXIMUM", "MAXIMUM"),
    "power": ("POWER", "POWER_OF"),
    "less": ("LESS", "GREATER"),
    "less_equal": ("LESS_EQUAL", "GREATER_EQUAL"),
    "greater": ("GREATER", "LESS"),
    "greater_equal": ("GREATER_EQUAL", "LESS_EQUAL"),
    "equal": ("EQUAL", "EQUAL"),
    "not_equal": ("NOT_EQUAL", "NOT_EQUAL"),
    "logical_and": ("AND", "AND"),
    "logical_or": ("OR", "OR"),
    "logical_xor": ("XOR", "XOR"),
    "prelu": ("PRELU", "PRELU"),
}
_SHORT = {
    **{"abs": "absolute", "round": "rint", "neg": "negative", "not": "logical_not", "sub": "subtract"},
    **{"mul": "multiply", "div": "divide", "min": "minimum", "max": "maximum", "pow": "power"},
    **{"and": "logical_and", "or": "logical_or", "xor": "logical_xor"},
}
_OF_BOOLS = {
    "invert": "logical_not",
    **{f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor")},
}
_UFUNCS = {
    name: ufunc
    for name, ufunc in vars(np).items()
    if isinstance(ufunc, np.ufunc) and ufunc.nout == 1 and ufunc.signature is None
}


def _names(kernels: Sequence[str], inputs: int) -> frozenset[str]:
    names = {*kernels, *(name for name, ufunc in _UFUNCS.items() if ufunc.nin == inputs)}
    return frozenset(names | {short for short, name in _SHORT.items() if name in names})


#: The ops with a kernel, their short names, and NumPy's other ufuncs, which run as host steps.
UNARY, BINARY = _names([*_UNARY], 1), _names([*_BINARY], 2)


def slowest_first(spec: TensorSpec) -> list[int]:
    """The dimensions in the order of their strides. Those that have none of their own keep their place."""
    moving = [i for i, size in enumerate(spec.shape) if size > 1 and spec.strides[i]]
    ranked = iter(sorted(moving, key=lambda i: -abs(spec.strides[i])))
    return [next(ranked) if i in moving else i for i in range(spec.ndim)]


def new_like(like: Value, dtype: DType) -> Value:
    """With its shape and its memory order."""
    return Value.new(TensorSpec.dense(like.shape, dtype, slowest_first(like.spec)))


class Elementwise(NamedTuple):
    """Its result has the memory order of its input."""

    dtype: DType | None = None  #: of a new result; by default that of the input, or float64 for integers
    workers: object = None
    method: object = "auto"
    device: int | None = None  #: of a new result; by default that of the input
    real: str | None = None  #: the type of the arithmetic; by default as the input and the result ask

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        (x,) = inputs
        assert x is not None
        dtype = common_type(x.dtype) if self.dtype is None else self.dtype
        device = x.device if self.device is None else self.device
        y = out or TensorSpec.dense(x.shape, dtype, slowest_first(x), device)
        real = self.real or arithmetic_type(y.dtype, x.dtype, is_chosen=out is None)
        return Inferred((y,), ElementwiseProblem(prod(x.shape) or 1, real), b"", x.is_empty)


def apply(
    graph: Graph, op: Elementwise, x: Value, post: Post, later_axes: int, out: Value | None = None
) -> Value:
    """`later_axes` follow the one along which values per channel run."""
    check_post(post, x, -1 - later_axes)
    if out is not None:
        check_together(x, {"out": out})
        out.spec.check_out(x.shape)
    node = graph.add(op, x, post=broadcasting(post, later_axes), out=out)
    (y,) = node.outputs
    if could_round(x.dtype, y.dtype):
        graph.add_host(check_exact, x, y.dtype.name, 1, 0, node.post, before=node)
    return y


def exact_real(*dtypes: DType) -> str:
    """The narrower arithmetic that holds every value of these types, but for 64-bit integers."""
    return "float64" if any(d.itemsize > (4 if is_float(d) else 2) for d in dtypes) else "float32"


def _rounds(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def _step(name: str, code: str, alpha: float = 1.0, operand: ValueOrNumber = 0.0) -> Instruction[Value]:
    if isinstance(operand, Value):
        return Instruction(name, OPCODES[code], Value.number(alpha), Value.number(0), operand)
    return Instruction(name, OPCODES[code], Value.number(alpha), Value.number(operand))


def _sweep(graph: Graph, x: Value, post: Post, dtype: DType, real: str, workers: object) -> Value:
    return graph.add(Elementwise(dtype, workers, real=real), x, post=post).outputs[0]


def _on_host(graph: Graph, function: Callable[..., Any], like: Value, dtype: DType, *inputs: Value) -> Value:
    """``function(*inputs, out=y)``, for a y with the shape and the order of `like`."""
    y = new_like(like, dtype)

    def run(out: Array, *arrays: Array) -> None:
        with np.errstate(all="ignore"):
            function(*arrays, out=out)

    run.__name__ = getattr(function, "func", function).__name__.lstrip("_")
    graph.add_host(run, y, *inputs, writes=(y,), ufunc=np.positive if function is _astype else function)
    return y


def _loop(name: str, *operands: ValueOrNumber) -> tuple[DType, ...]:
    """The types to which NumPy brings the inputs of a ufunc, and that of its result."""
    given = [a.dtype if isinstance(a, Value) else BOOL if type(a) is bool else type(a) for a in operands]
    types: tuple[DType, ...] = _UFUNCS[name].resolve_dtypes((*given, None))
    if type_name(types[-1]) not in TYPE_NAMES:
        raise TypeError(f"{name} would give {types[-1]}, but a network holds only real numbers")
    return types


def _as_value(operand: ValueOrNumber, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return operand
    with np.errstate(over="ignore"):
        return Value.of(np.array(operand, dtype))


def _number_or(value: Value) -> ValueOrNumber:
    """A constant of one element lies in the instruction."""
    if value.is_constant and all(type(size) is int and size == 1 for size in value.shape):
        return float(value.array.reshape(()))
    return value


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """`np.broadcast_shapes`, for symbolic sizes."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for i, size in enumerate(shape, len(result) - len(shape)):
            if result[i] == 1:
                result[i] = size
            elif size != 1 and size != result[i]:
                shown = " ".join(str(tuple(shape)) for shape in shapes)
                raise ValueError(f"operands could not be broadcast together with shapes {shown}")
    return tuple(result)


def _leader(graph: Graph, values: Sequence[Value]) -> int:
    """The value whose order the result takes: one that is not broadcast, and at best just computed."""
    latest = getattr(graph.nodes[-1], "outputs", ()) if graph.nodes else ()

    def rank(i: int) -> tuple[int, bool, bool, bool]:
        value = values[i]
        moving = sum(size != 1 and step != 0 for size, step in zip(*value.spec[:2], strict=True))
        return moving, not value.is_constant, value.memory.slot is None, value in latest

    return max(range(len(values)), key=rank)


def _clipped(low: float, high: float, x: Array, out: Array) -> None:
    """For integers, whose type may not hold the bounds."""
    limits = np.iinfo(x.dtype)
    np.clip(x, *(int(min(max(bound, limits.min), limits.max)) for bound in (low, high)), out=out)


def unary(
    graph: Graph, name: str, x: Value, alpha: float = 0.0, beta: float = 0.0, workers: object = None
) -> Value:
    """`alpha` and `beta` are clip's bounds, the slope of leaky_relu, elu's factor, and hardsigmoid's line.

    clip, relu and relu6 keep an integer type, and the other activations give float64 for it.
    """
    name = _SHORT.get(name, name)
    name = _OF_BOOLS.get(name, name) if x.dtype == BOOL else name
    code, *own = _UNARY.get(name, ("",))
    alpha, beta = own or (alpha, beta)
    if name in _UFUNCS:
        name = _UFUNCS[name].__name__
        dtype = _loop(name, x)[-1]
        if not code or not (is_float(dtype) or name == "logical_not"):
            return _on_host(graph, _UFUNCS[name], x, dtype, x)
    elif not code:
        raise ValueError(f"there is no unary op {name!r}")
    elif code == "CLIP" and x.dtype.kind in "iu":
        dtype = x.dtype
        if _rounds(dtype):
            return _on_host(graph, partial(_clipped, alpha, beta), x, dtype, x)
    else:
        dtype = common_type(x.dtype)
    if code == "CLIP" and (alpha != alpha or beta != beta):
        code, alpha, beta = "ADD", 1, np.nan
    return _sweep(graph, x, [_step(name, code, alpha, beta)], dtype, exact_real(x.dtype, dtype), workers)


def _power(exponent: float) -> Instruction[Value]:
    """Products and roots are quicker than POWER, and as accurate for these exponents."""
    if exponent in (2, 0.5):
        return _step("power", "SQUARE" if exponent == 2 else "SQRT")
    if exponent in (-4, -3, -2, -1, 1, 3, 4):
        return _step("power", "POW", exponent)
    return _step("power", "POWER", 1, exponent)


def _is_beyond(operand: ValueOrNumber, dtype: DType) -> bool:
    if type(operand) is not int or dtype.kind not in "iu":
        return False
    return not np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max


def _prelu(x: Array, slope: Array, out: Array) -> None:
    out[...] = np.where(x > 0, x, x * slope)


def binary(graph: Graph, name: str, a: ValueOrNumber, b: ValueOrNumber, workers: object = None) -> Value:
    """Both broadcast. As in NumPy, "div" of integers gives floats. "prelu" takes its slopes as `b`."""
    name = _SHORT.get(name, name)
    if name not in BINARY:
        raise ValueError(f"there is no binary op {name!r}")
    function: Callable[..., Any] = _UFUNCS.get(name, _prelu)
    *types, dtype = _loop("multiply" if name == "prelu" else name, a, b)
    name = function.__name__.lstrip("_")
    name = _OF_BOOLS.get(name, name) if dtype == BOOL else name
    if dtype == BOOL and any(map(_is_beyond, (a, b), types)):  # NumPy compares any int exactly
        a, b = ((inf if each > 0 else -inf) if type(each) is int else each for each in (a, b))
        return binary(graph, name, a, b, workers)
    values = [_as_value(a, types[0]), _as_value(b, types[1])]
    shape = broadcast_shape(values[0].shape, values[1].shape)
    first = 0 if name == "prelu" else _leader(graph, values)
    x, other = values[first].broadcast_to(shape), _number_or(values[1 - first])
    only_chooses = name in ("minimum", "maximum") or (dtype == BOOL and name not in ("add", "multiply"))
    if name not in _BINARY or not (is_float(dtype) or only_chooses) or any(map(_rounds, types)):
        return _on_host(graph, function, x, dtype, *values)
    if name == "power" and not first and not isinstance(other, Value):
        step = _power(other)
    else:
        step = _step(name, _BINARY[name][first], -1 if name == "subtract" else 1, other)
    held = [value.dtype for value in values] if name.startswith("logical") else types
    return _sweep(graph, x, [step], dtype, exact_real(*held), workers)


def _where(mask: Array, a: Array, b: Array, out: Array) -> None:
    out[...] = np.where(mask, a, b)


def where(graph: Graph, mask: Value, a: ValueOrNumber, b: ValueOrNumber, workers: object = None) -> Value:
    """`a` where `mask` is not zero, and else `b`. All three broadcast."""
    dtype = np.result_type(*(each.dtype if isinstance(each, Value) else each for each in (a, b)))
    values = [_as_value(a, dtype), _as_value(b, dtype)]
    shape = broadcast_shape(mask.shape, values[0].shape, values[1].shape)
    like = [*values, mask][_leader(graph, [*values, mask])].broadcast_to(shape)
    if _rounds(dtype):
        return _on_host(graph, _where, like, dtype, mask, *values)
    if mask.dtype != BOOL:
        mask = cast(graph, mask, BOOL, workers)
    other = _number_or(values[1])
    if isinstance(other, Value):
        flip = _step("where", "XOR_BITS", 1, other)
        post = [flip, _step("where", "WHERE", 0, mask), flip]
    else:
        post = [_step("where", "WHERE", other, mask)]
    y = new_like(like, dtype)
    op = Elementwise(dtype, workers, real=exact_real(dtype))
    return graph.add(op, values[0].broadcast_to(shape), post=post, out=y).outputs[0]


def _astype(x: Array, out: Array) -> None:
    np.copyto(out, x, casting="unsafe")


def cast(graph: Graph, x: Value, dtype: DType, workers: object = None) -> Value:
    """As ``x.astype(dtype, copy=False)``. Floats beyond an integer type saturate, and NaN gives 0."""
    dtype = np.dtype(dtype)
    if type_name(dtype) not in TYPE_NAMES:
        raise TypeError(f"a network holds only bools, and integers and floats of up to 64 bits, not {dtype}")
    if dtype == x.dtype:
        return x
    post, real = [], exact_real(x.dtype)
    if dtype == BOOL:
        post = [_step("cast", "NOT_EQUAL")]
    elif is_float(dtype):
        real = exact_real(dtype)
        if dtype.itemsize == 2 and exact_real(x.dtype) == "float64":  # by way of float32 it would round twice
            return _on_host(graph, _astype, x, dtype, x)
    elif is_float(x.dtype):
        post = [_step("cast", "TRUNC")]
    elif _rounds(x.dtype) or not np.can_cast(x.dtype, dtype):
        return _on_host(graph, _astype, x, dtype, x)
    return _sweep(graph, x, post, dtype, real, workers)
