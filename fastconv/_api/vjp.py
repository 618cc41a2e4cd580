"""`vjp`, which finds the rule that a public function has registered for it."""

from collections.abc import Callable
from functools import lru_cache
from inspect import signature
from typing import Any, TypeVar

from fastconv._core import checks

F = TypeVar("F", bound=Callable[..., Any])
_RULES: dict[Callable[..., Any], Callable[..., Any]] = {}


def vjp_of(function: Callable[..., Any]) -> Callable[[F], F]:
    """Register what `vjp` calls, with the same arguments, in place of `function`. Ops have ``_vjp``."""

    def register(rule: F) -> F:
        _RULES[function] = rule
        return rule

    return register


@lru_cache(maxsize=256)
def check_arguments(function: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> None:
    """Refuse what `function` itself would, and in its name rather than in that of its part."""
    known = signature(function)
    for name in keywords:
        if name not in known.parameters:
            raise TypeError(
                f"{function.__name__} takes no argument {name!r}; it takes {', '.join(known.parameters)}"
            )
    try:
        known.bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError as error:
        raise TypeError(f"{function.__name__} cannot take these arguments: {error}") from None


def vjp(function: Callable[..., Any], /, *args: Any, **options: Any) -> tuple[Any, Callable[..., Any]]:
    """Run ``function(*args, **options)``, and return its result with a function for its gradients.

    Parameters
    ----------
    function : callable
        A `Network`, an op of `fastconv.ops`, a `Conv` or `ConvTranspose`, or a convolution, pool, product,
        norm, softmax, resize or recurrent function.
    *args, **options
        Its arguments. `backward` borrows the arrays, which must not change before it runs.

    Returns
    -------
    result
        What `function` returns. It may be changed freely.
    backward : callable
        Takes the gradient of the result, and returns a tuple with the gradient of each array
        argument. It can be called any number of times.

        - A network: ``backward(dy, needs=True)`` takes `dy` in the structure of the result, with None for
          zeros. Each gradient has the structure of its argument. `needs` is a flag, or has one, or a
          structure of them, for each argument.
        - Convolutions and `linear`: ``backward(dy, needs=(True, True, True))`` gives ``(dx, dw, dbias)``,
          with None where `needs` has False or there was no bias. Norms give ``(dx, dweight, dbias)``.
        - Recurrent functions: ``backward(dy, dstate=None)`` gives ``(dx, dweights, dstate)``, and then
          the gradient of any attention. None stands for zeros in either argument.
        - Pools, ops, softmax, `resize` and prepared layers give ``(dx,)``, and `matmul` gives ``(da, db)``.

        The gradients of arrays in `post`, or in the op, follow these. Those of `ops.linear` do so only
        with ``needs=True``.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> y, backward = fc.vjp(fc.conv, np.ones((1, 1, 4)), np.ones((1, 1, 2)), post="relu")
    >>> dx, dw, dbias = backward(np.ones_like(y))
    >>> dx, dw, dbias
    (array([[[1., 2., 2., 1.]]]), array([[[3., 3.]]]), None)
    """
    rule = None if isinstance(function, type) else getattr(function, "_vjp", None)
    if rule is None:
        if not callable(function) or function not in _RULES:
            names = ", ".join(f"fc.{known.__name__}" for known in _RULES)
            raise TypeError(f"vjp takes one of {names}, an op or a Network; got {checks.shown(function)}")
        check_arguments(function, len(args), tuple(options))
        rule = _RULES[function]
    result: tuple[Any, Callable[..., Any]] = rule(*args, **options)
    return result
