"""The gradients of what NumPy computes on the host. They are host steps too."""

from collections.abc import Callable, Sequence
from functools import partial
from math import log
from typing import Any, cast

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._graph.gradients.adjoints import Adjoints, NoGradient
from fastconv._graph.graph import HostNode
from fastconv._graph.ops.reduce import checked_axes
from fastconv._graph.values import Value

#: By the name of NumPy's or SciPy's function: the slope for each input, from the result and the inputs.
_SLOPES: dict[str, tuple[Callable[..., Any], ...]] = {
    "positive": (lambda y, x: 1,),
    "log1p": (lambda y, x: 1 / (1 + x),),
    "expm1": (lambda y, x: np.exp(x),),
    "log2": (lambda y, x: 1 / (x * log(2)),),
    "log10": (lambda y, x: 1 / (x * log(10)),),
    "exp2": (lambda y, x: y * log(2),),
    "cbrt": (lambda y, x: 1 / (3 * y * y),),
    "tan": (lambda y, x: 1 + y * y,),
    "sinh": (lambda y, x: np.cosh(x),),
    "cosh": (lambda y, x: np.sinh(x),),
    "arcsin": (lambda y, x: 1 / np.sqrt(1 - x * x),),
    "arccos": (lambda y, x: -1 / np.sqrt(1 - x * x),),
    "arctan": (lambda y, x: 1 / (1 + x * x),),
    "arcsinh": (lambda y, x: 1 / np.hypot(x, 1),),
    "arccosh": (lambda y, x: 1 / np.sqrt(x * x - 1),),
    "arctanh": (lambda y, x: 1 / (1 - x * x),),
    "logaddexp": (lambda y, a, b: 1 / (1 + np.exp(b - a)), lambda y, a, b: 1 / (1 + np.exp(a - b))),
    "hypot": (lambda y, a, b: np.where(y == 0, 0, a / y), lambda y, a, b: np.where(y == 0, 0, b / y)),
    "log_expit": (lambda y, x: -np.expm1(y),),
    "logit": (lambda y, x: 1 / (x * (1 - x)),),
    "xlogy": (
        lambda y, a, b: np.where((a == 0) & (b <= 0), 0, np.log(b)),
        lambda y, a, b: np.where(a == 0, 0, a / b),
    ),
    "round": (lambda y, x: 0,),
    "arctan2": (lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)),
    "remainder": (lambda y, a, b: 1, lambda y, a, b: -(a // b)),
    "floor_divide": (lambda y, a, b: 0, lambda y, a, b: 0),
}


def _others(axes: Sequence[int], x: Array) -> Array:
    """For each factor of a product, the product of the others. It does not divide, since one may be 0."""
    moved = np.moveaxis(x, axes, range(len(axes)))
    factors = moved.reshape(-1, *moved.shape[len(axes) :])
    result = np.ones_like(factors)
    result[1:] = factors[:-1].cumprod(0)
    result[:-1] *= factors[:0:-1].cumprod(0)[::-1]
    return np.moveaxis(result.reshape(moved.shape), range(len(axes)), axes)


def _sums_from_the_end(axis: int, dy: Array) -> Array:
    return np.flip(np.flip(dy, axis).cumsum(axis), axis)


def _computed(adjoints: Adjoints, formula: Callable[..., Any], like: Value, *inputs: Value) -> Value:
    def gradient(out: Array, *arrays: Array) -> None:
        with np.errstate(all="ignore"):
            out[...] = formula(*(array.astype(out.dtype, copy=False) for array in arrays))

    y = adjoints.new(like)
    adjoints.graph.add_host(gradient, y, *inputs, writes=(y,))
    return y


def host_rule(adjoints: Adjoints, node: HostNode, dy: Value) -> None:
    function, options = getattr(node.ufunc, "func", node.ufunc), getattr(node.ufunc, "keywords", {})
    if (name := getattr(function, "__name__", "")) not in (*_SLOPES, "cumsum", "prod"):
        raise NoGradient(node.name)
    y, *inputs = cast(Sequence[Value], node.arguments)
    for i, x in enumerate(inputs):
        if not adjoints.wants(x):
            continue
        if name == "cumsum":
            adjoints.add(x, _computed(adjoints, partial(_sums_from_the_end, options["axis"]), x, dy))
        elif name == "prod":
            axes = checked_axes(options["axis"], len(x.shape))
            left = [j for j in range(len(x.shape)) if options["keepdims"] or j not in axes]
            slope = _computed(adjoints, partial(_others, axes), x, x)
            adjoints.add(x, adjoints.sweep(x, slope, ("MUL", dy.placed(left, len(x.shape)))))
        else:
            slope = _computed(adjoints, _SLOPES[name][i], y, y, *inputs)
            adjoints.add(x, adjoints.sweep(y, dy, ("MUL", slope)))
