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
from fastconv._core import checks
from fastconv._core.dtypes import Array, common_type, is_float
from fastconv._graph.ops.window import is_sequence
from fastconv._kernels.calls.aliasing import unaliased

#: Options that the call itself changes, and which so must stay the arrays that they are.
_CHANGED = ("mean", "var")


def _call(function: Callable[..., Any], arrays: dict[str, Any], post: Any, options: dict[str, Any]) -> Any:
    ops = [PostOp.makers[name](*args) for name, args in post]
    return function(**arrays, **options, post=ops or None)


@cache
def differentiated(function: Callable[..., Any], *arguments: Any) -> Differentiated:
    """Of ``partial(function, *arguments)``."""
    return Differentiated(partial(function, *arguments), Constants(), None, is_network=False)


def plain(option: Any) -> Any:
    """With Python's numbers for NumPy's, which a network would take for arrays."""
    if isinstance(option, np.ndarray | np.generic):
        return option.tolist()
    return [plain(item) for item in option] if isinstance(option, list | tuple | range) else option


def as_floats(arrays: Sequence[Array]) -> list[Array]:
    """Integers get the type that they would be promoted to."""
    dtype = common_type(*(array.dtype for array in arrays if array.ndim >= min(2, arrays[0].ndim)))
    return [array if is_float(array.dtype) else array.astype(dtype) for array in arrays]


def vjp_of_call(
    function: Callable[..., Any], names: Sequence[str], /, *args: Any, **options: Any
) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """`backward` gives the gradients of the arguments so named, and then of the arrays in ``post``."""
    options |= dict(zip(signature(function).parameters, args, strict=False))
    check_differentiable(ops := as_ops(options.pop("post", None)))
    given = {name: options.pop(name, None) for name in names}
    optional = [name for name in ("weight", "bias") if given.get(name) is None]
    arrays = {name: as_array(name, own) for name, own in given.items() if name not in optional}
    operands = [(op, i) for op in ops for i, arg in enumerate(op.args) if isinstance(arg, np.ndarray)]
    borrowed = as_floats([*arrays.values(), *(op.args[i] for op, i in operands)])
    if (out := as_out(options.pop("out", None))) is not None:
        borrowed = [unaliased(array, out) for array in borrowed]
        options["dtype"] = options.get("dtype") or out.dtype
    remaining = iter(borrowed)
    arrays = {name: next(remaining) for name in arrays}
    post = [
        (op.name, [next(remaining) if isinstance(arg, np.ndarray) else arg for arg in op.args]) for op in ops
    ]
    options = {name: own if name in _CHANGED else plain(own) for name, own in options.items()}
    if not options.get("training"):
        options |= {name: as_array(name, options[name]) for name in _CHANGED if name in options}
    y, whole = differentiated(_call, function).vjp((arrays, post, options), {})
    if out is not None:
        if out.shape != y.shape or out.dtype != y.dtype:
            raise ValueError(f"out is {out.dtype} {out.shape} but the result is {y.dtype} {y.shape}")
        out[...] = y
    usual = [True] * len(names) + [op.name != "linear" for op, _ in operands]

    def backward(dy: Any, needs: Any = None) -> tuple[Any, ...]:
        """`needs` has a flag for each gradient, or is True to include the arrays of `ops.linear`."""
        shown = [True] * len(usual) if needs is True else usual
        if needs is not None and needs is not True and (not is_sequence(needs) or len(needs) != sum(shown)):
            raise ValueError(
                f"needs must have True or False for each of the {sum(shown)} gradients, got {needs!r}"
            )
        flags = iter(needs if is_sequence(needs) else [True] * len(shown))
        wanted = iter([own and checks.flag("each of needs", next(flags)) for own in shown])
        of_arrays = {name: flag for name, flag in zip(names, wanted, strict=False) if name in arrays}
        of_post = [
            (False, [isinstance(arg, np.ndarray) and next(wanted) for arg in args]) for _, args in post
        ]
        darrays, dpost, _ = whole(as_array("dy", dy), (of_arrays, of_post, False))
        found = [darrays.get(name) for name in names]
        found += [
            own[1][i]
            for op, own in zip(ops, dpost, strict=True)
            for i, arg in enumerate(op.args)
            if isinstance(arg, np.ndarray)
        ]
        return tuple(gradient for gradient, own in zip(found, shown, strict=True) if own)

    return np.asarray(y) if out is None else out, backward


def differentiable(function: Callable[..., Any], *names: str) -> None:
    """Let `vjp` take a public function, for the gradients of these arguments."""
    vjp_of(function)(partial(vjp_of_call, function, names))
