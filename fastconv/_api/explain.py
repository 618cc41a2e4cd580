"""`explain` and `tune`, which find out from a dry run what a call would compute."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, TypeVar

from fastconv._api.post import PostOp
from fastconv._api.vjp import check_arguments, vjp
from fastconv._core import checks, settings
from fastconv._graph.graph import Node, main_node
from fastconv._planner.cache import DryRun
from fastconv._planner.plan import Plan, log_plan, plan_of
from fastconv._planner.report import plan_of_call

F = TypeVar("F", bound=Callable[..., Any])
_FUNCTIONS: list[Callable[..., Any]] = []
_WITH_BACKWARD: list[Callable[..., Any]] = []


class Prepared:
    """The base of all that keeps weights and is called."""

    __slots__ = ("__weakref__",)


class Whole(Prepared):
    """The base of `Network`, which has a plan for each of its steps."""

    __slots__ = ()
    _explain: Callable[..., object]


def explainable(function: F) -> F:
    """Marks a public function that runs one program."""
    _FUNCTIONS.append(function)
    return function


def explainable_with_backward(function: F) -> F:
    """Marks one whose rule for `vjp` gives the node of its backward pass in a dry run."""
    _WITH_BACKWARD.append(function)
    return explainable(function)


def node_of(caller: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Node:
    """The last node of a call's graph. Any others only bring its inputs to their types."""
    if isinstance(function, Whole):
        raise TypeError(f"{caller} takes one layer; call a network within fc.config_context(tune=True)")
    if function is vjp:
        if not args or not any(args[0] is known for known in _WITH_BACKWARD):
            raise TypeError(
                f"{caller} takes fc.vjp only before fc.rnn, fc.lstm or fc.gru; for a convolution's "
                "gradients, pass fc.conv_backward_data or fc.conv_backward_weights; for others, explain "
                "the vjp of a Network"
            )
    elif any(function is known for known in _FUNCTIONS):
        check_arguments(function, len(args), tuple(options))
    elif not isinstance(function, Prepared | PostOp):
        names = ", ".join(f"fc.{known.__name__}" for known in _FUNCTIONS)
        raise TypeError(f"{caller} takes one of {names}, or a prepared layer; got {checks.shown(function)}")
    try:
        with settings.dry_run():
            function(*args, **options)
    except DryRun as run:
        return main_node(run.graph)
    raise TypeError(f"{caller} found that {function!r} runs nothing of fastconv's")


def _both_passes(network: Any, /, *args: Any, **keywords: Any) -> None:
    """The result stands in for its gradient."""
    result, backward = vjp(network, *args, **keywords)
    backward(result)


def explain(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Tell how ``function(*args, **options)`` would run, without running it.

    Parameters
    ----------
    function : callable
        A convolution, pooling or recurrent function of fastconv, a prepared layer or a `Network`. For
        the backward pass of a recurrent function, or both passes of a network, pass `vjp` and then that.
    *args, **options
        Its arguments. They are checked as the call would check them.

    Returns
    -------
    Plan or NetworkPlan
        The solver, its block sizes, the threads and the workspace; or a network's steps. It prints as a
        table. A network does run, since its sizes and branches may follow its values.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> x, w = np.ones((1, 8, 20, 20), "f"), np.ones((16, 8, 3, 3), "f")
    >>> plan = fc.explain(fc.conv, x, w, padding=1)
    >>> plan.method in plan.candidates
    True
    """
    if isinstance(function, Whole):
        return function._explain(*args, **options)
    if function is vjp and args and isinstance(args[0], Whole):
        return plan_of_call(partial(_both_passes, *args, **options), False)
    node = node_of("explain", function, *args, **options)
    log_plan(node)
    return plan_of(node)


def tune(
    function: Callable[..., Any], /, *args: Any, budget: float = 2.0, exhaustive: bool = False, **options: Any
) -> Plan:
    """Time the ways to run ``function(*args, **options)``, and use the fastest from now on.

    The winner is stored in the tuning database, so other processes on this kind of CPU use it too.

    Parameters
    ----------
    function : callable
        Whatever `explain` takes, except a `Network`: call that under the ``tune`` setting.
    *args, **options
        Its arguments. Only their shapes, types and memory orders matter: the search runs on arrays of its
        own. `method` limits the solvers, and the timing uses `workers` threads.
    budget : float
        Seconds to spend at most. The default solver runs once, however long that takes.
    exhaustive : bool
        Try every config of every solver that the budget allows, and not only the promising ones.

    Returns
    -------
    Plan
        The winner's plan. Its `tuned` is False if there was nothing to measure: the pass has no choices,
        its arrays exceed 1 GiB, or one run would take seconds and overrun the budget.

    Notes
    -----
    A candidate wins only if its result agrees with the default's and it is at least 5% faster. It may add
    in another order, so the last bits of results can change. They still do not depend on `workers`.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> x, w = np.ones((1, 8, 20, 20), "f"), np.ones((16, 8, 5, 5), "f")
    >>> fc.tune(fc.conv, x, w, padding=2, budget=0.1).tuned
    True
    >>> fc.explain(fc.conv, x, w, padding=2).tuned
    True
    """
    from fastconv._planner.tuning.tuner import tune_node  # few programs need the search

    if isinstance(budget, bool) or not isinstance(budget, Real):
        raise TypeError(f"budget must be a number of seconds, got {budget!r}")
    if not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, got {budget!r}")
    exhaustive = checks.flag("exhaustive", exhaustive)
    node = node_of("tune", function, *args, **options)
    tune_node(node, float(min(budget, 1e9)), exhaustive)
    log_plan(node)
    return plan_of(node)
