"""`vjp` of a single call, as that of a network of just this call."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from inspect import signature
from typing import Any

import numpy as np

from fastconv._api.inputs import as_array, as_out
from fastconv._api.post import PostOp, as_ops, check_differentiable
from fastconv._api.tracing.constants import Constants
from fastconv._api.tracing.gradients import Differentiated
from fastconv._api.vjp import vjp_of
from fastconv._core.dtypes import Array, common_type, is_float
from fastconv._graph.ops.window import is_sequence
from fastconv._graph.values import Value
from fastconv._kernels.calls.aliasing import unaliased


@cache
def differentiated(function: Callable[..., Any], *arguments: Any) -> Differentiated:
    """Of ``partial(function, *arguments)``."""
    return Differentiated(partial(function, *arguments), Constants(), None, is_network=False)


def with_python_numbers(option: Any) -> Any:
    """With Python's numbers for NumPy's, which a network would take for arrays."""
    if isinstance(option, np.ndarray | np.generic):
        return option.tolist()
    return (
        [with_python_numbers(item) for item in option] if isinstance(option, list | tuple | range) else option
    )


def as_floats(arrays: Sequence[Array | None]) -> list[Any]:
    """Integers get the type that they would be promoted to."""
    given = [array for array in arrays if array is not None]
    dtype = common_type(*(array.dtype for array in given if array.ndim >= min(2, given[0].ndim)))
    return [array if array is None or is_float(array.dtype) else array.astype(dtype) for array in arrays]


def _call(function: Callable[..., Any], names: Sequence[str], arrays: Any, post: Any, options: Any) -> Any:
    """`arrays` has one for each name, and then one for each place where `post` has the type of arrays."""
    operands = iter(arrays[len(names) :])
    ops = [
        PostOp.makers[name](*[next(operands) if arg is np.ndarray else arg for arg in args])
        for name, args in post
    ]
    if options["out"] is not None:
        options["out"] = options["out"].copy()  # a trace cannot write to its arguments
    y = function(**dict(zip(names, arrays, strict=False)), **options, post=ops or None)
    if not is_float(y.dtype):
        raise ValueError(f"the result would be {y.dtype}, and there are no gradients of integers")
    return y


def vjp_of_call(
    function: Callable[..., Any], names: tuple[str, ...], /, *args: Any, **given: Any
) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """`backward` gives the gradients of the arguments so named, and then of the arrays in ``post``."""
    given |= dict(zip(signature(function).parameters, args, strict=False))
    check_differentiable(ops := as_ops(given.pop("post", None)))
    named = [(name, given.pop(name, None)) for name in names]
    operands = [(op.name, arg) for op in ops for arg in op.args if isinstance(arg, np.ndarray)]
    arrays = as_floats(
        [
            None if own is None and name in ("weight", "bias") else as_array(name, own)
            for name, own in named + operands
        ]
    )
    if (out := as_out(given.pop("out", None))) is not None:
        Value.of(out).spec._replace(writeable=out.flags.writeable).check_out(out.shape)
        arrays = [None if array is None else unaliased(array, out) for array in arrays]
    post = [(op.name, [np.ndarray if isinstance(arg, np.ndarray) else arg for arg in op.args]) for op in ops]
    options = {
        name: own if name in ("mean", "var") else with_python_numbers(own) for name, own in given.items()
    }
    y, whole = differentiated(_call, function, names).vjp((arrays, post, options | {"out": out}), {})
    if out is not None:
        out[...] = y
    usual = [i for i, (name, _) in enumerate(named + operands) if name != "linear"]

    def backward(dy: Any, needs: Any = None) -> tuple[Any, ...]:
        """`needs` has a flag for each gradient, or is True to include the arrays of `ops.linear`."""
        shown = range(len(arrays)) if needs is True else usual
        flags = [True] * len(shown) if needs is None or needs is True else needs
        if not is_sequence(flags) or len(flags) != len(shown):
            raise ValueError(
                f"needs must have True or False for each of the {len(shown)} gradients, got {needs!r}"
            )
        wanted = dict.fromkeys(range(len(arrays)), False) | dict(zip(shown, flags, strict=True))
        found = whole(as_array("dy", dy), ([*wanted.values()], False, False))[0]
        return tuple(found[i] for i in shown)

    return np.asarray(y) if out is None else out, backward


def differentiable(function: Callable[..., Any], *names: str) -> None:
    """Let `vjp` take a public function, for the gradients of these arguments."""
    vjp_of(function)(partial(vjp_of_call, function, names))
