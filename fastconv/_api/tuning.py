"""`tune`."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from fastconv._api.dispatch import describe
from fastconv._core import checks
from fastconv._planner import Plan, plan_for, thread_count


def tune(
    function: Callable[..., Any], /, *args: Any, budget: float = 2.0, exhaustive: bool = False, **options: Any
) -> Plan:
    """Time the ways to run ``function(*args, **options)``, and use the fastest from now on.

    The winner is stored in the tuning database, so other processes on this kind of CPU use it too.

    Parameters
    ----------
    function : callable
        Whatever `explain` takes.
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
    from fastconv._planner.tuning.tuner import tune_problem

    if isinstance(budget, bool) or not isinstance(budget, Real):
        raise TypeError(f"budget must be a number of seconds, got {budget!r}")
    if not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, got {budget!r}")
    exhaustive = checks.flag("exhaustive", exhaustive)
    problem, method, workers = request = describe("tune", function, *args, **options)
    plan_for(*request, measure=False)
    tune_problem(problem, str(method), thread_count(workers), float(min(budget, 1e9)), exhaustive)
    return plan_for(*request, measure=False)
