"""`explain` and `vjp`: each finds the part that a public function registered for it."""

from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from inspect import signature
from typing import Any, NamedTuple, TypeVar

from fastconv._core import checks
from fastconv._core.device import on_device
from fastconv._core.quantized import Quantized
from fastconv._core.rnn import RnnProblem
from fastconv._planner import Plan, plan_for
from fastconv._solvers.protocol import Problem

F = TypeVar("F", bound=Callable[..., Any])


class Request(NamedTuple):
    """A call's checked arguments, as far as the planner needs them."""

    problem: Problem
    method: object
    workers: object

    def plan(self) -> Plan:
        return plan_for(*self)


_DESCRIBERS: dict[Callable[..., Any], Callable[..., Request]] = {}
_VJPS: dict[Callable[..., Any], Callable[..., Any]] = {}


def described_by(describe: Callable[..., Any]) -> Callable[[F], F]:
    """Register what checks a public function's arguments, and returns something with their ``request``.

    Layers have ``_describe``.
    """

    def register(function: F) -> F:
        _DESCRIBERS[function] = lambda *args, **options: describe(*args, **options).request
        return function

    return register


def vjp_of(function: Callable[..., Any]) -> Callable[[F], F]:
    """Register what `vjp` calls, with the same arguments, in place of `function`. Ops have ``_vjp``."""

    def register(rule: F) -> F:
        _VJPS[function] = rule
        return rule

    return register


def runs_on_device(x: Any) -> bool:
    """A call runs where its first array is."""
    return on_device(x.values if type(x) is Quantized else x)


@cache
def cuda_calls() -> Any:
    """The CUDA back end. It is imported when an array on a device is first met."""
    return import_module("fastconv._cuda.calls")


@lru_cache(maxsize=256)
def _check_arguments(function: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> None:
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


def _part(function: Any, method: str, table: dict[Callable[..., Any], F], caller: str, others: str) -> F:
    part: F | None = getattr(function, method, None) if not isinstance(function, type) else None
    if part is None and callable(function):
        part = table.get(function)
    if part is None:
        names = ", ".join(f"fc.{known.__name__}" for known in table)
        raise TypeError(f"{caller} takes one of {names}, or {others}; got {checks.shown(function)}")
    return part


def check_real_weights(problem: RnnProblem) -> None:
    if problem.network.integers:
        raise TypeError("the weights are Quantized, and there are no gradients of integers; dequantize them")


def describe(caller: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Request:
    if function is vjp:
        request = describe(caller, *args, **options) if args else None
        if request is None or not isinstance(request.problem, RnnProblem):
            raise TypeError(
                f"{caller} takes fc.vjp only before fc.rnn, fc.lstm or fc.gru; for a convolution's "
                "gradients, pass fc.conv_backward_data or fc.conv_backward_weights"
            )
        check_real_weights(request.problem)
        return request._replace(problem=request.problem._replace(backward=True), method="auto")
    describer = _part(function, "_describe", _DESCRIBERS, caller, "a prepared layer")
    if function in _DESCRIBERS:
        _check_arguments(function, len(args), tuple(options))
    if runs_on_device(args[0] if args else options.get("x", options.get("dy"))):
        describer = cuda_calls().describer_of(function) or describer
    return describer(*args, **options)


def explain(function: Callable[..., Any], /, *args: Any, **options: Any) -> Plan:
    """Tell how ``function(*args, **options)`` would run, without running it.

    Parameters
    ----------
    function : callable
        A convolution, pooling or recurrent function of fastconv, or a prepared layer. For the backward
        pass of a recurrent function, pass `vjp` and then that function.
    *args, **options
        Its arguments. They are checked as the call would check them.

    Returns
    -------
    Plan
        The solver, its block sizes, the threads and the workspace. It prints as a table.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> x, w = np.ones((1, 8, 20, 20), "f"), np.ones((16, 8, 3, 3), "f")
    >>> plan = fc.explain(fc.conv, x, w, padding=1)
    >>> plan.method in plan.candidates
    True
    """
    return plan_for(*describe("explain", function, *args, **options), measure=False)


def vjp(function: Callable[..., Any], /, *args: Any, **options: Any) -> tuple[Any, Callable[..., Any]]:
    """Run ``function(*args, **options)``, and return its result with a function for its gradients.

    Parameters
    ----------
    function : callable
        `conv`, `conv_transpose`, `max_pool`, `avg_pool`, `rnn`, `lstm`, `gru`, or an activation.
    *args, **options
        Its arguments. `backward` borrows the arrays, which must not change before it runs.

    Returns
    -------
    result
        What `function` returns. It may be changed freely.
    backward : callable
        Takes the gradient of the result, and returns a tuple with the gradient of each array
        argument. It can be called any number of times.

        - Convolutions: ``backward(dy, needs=(True, True, True))`` gives ``(dx, dw, dbias)``, with None where
          `needs` has False or there was no bias. Their `post` may hold only activations and `ops.linear`.
        - Recurrent functions: ``backward(dy, dstate=None)`` gives ``(dx, dweights, dstate)``, and then
          the gradient of any attention. None stands for zeros in either argument.
        - Pools and activations: ``backward(dy)`` gives ``(dx,)``.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> y, backward = fc.vjp(fc.conv, np.ones((1, 1, 4)), np.ones((1, 1, 2)), post="relu")
    >>> dx, dw, dbias = backward(np.ones_like(y))
    >>> dx, dw, dbias
    (array([[[1., 2., 2., 1.]]]), array([[[3., 3.]]]), None)
    """
    rule = _part(function, "_vjp", _VJPS, "vjp", "an activation")
    if function in _VJPS:
        _check_arguments(function, len(args), tuple(options))
    result: tuple[Any, Callable[..., Any]] = rule(*args, **options)
    return result
