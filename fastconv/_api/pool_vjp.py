"""`vjp` of the pools."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from fastconv._api.dispatch import vjp_of
from fastconv._api.elementwise import checked_gradient, sweep
from fastconv._api.inputs import Array, apart, as_array, common_type, type_name
from fastconv._api.pool import avg_pool, max_pool
from fastconv._api.pool_call import PoolCall, PoolOptions, pool_call
from fastconv._api.post import with_operand
from fastconv._core.cache import BoundedCache
from fastconv._core.pool import PoolProblem, window_cells
from fastconv._core.problem import Order
from fastconv._graph.ops.window import PerAxis
from fastconv._heuristics.nn.pool import overlap
from fastconv._kernels.runtime.program import PostList
from fastconv._planner import plan_for
from fastconv._solvers.routine import NO_WEIGHTS

#: float32 cannot number more cells of a window.
_MOST_CELLS = 1 << 24
#: A cell's shares of more means are added in float64, or the error would grow with their number.
_MOST_SHARES = 64


class _Gradient:
    """The way back through one call. Kernels get dy, and the number of each winner, with channels inner."""

    def __init__(self, call: PoolCall) -> None:
        geometry, result, request, conv, _ = call.described
        problem = cast(PoolProblem, request.problem)
        self.call, self.workers = call, request.workers
        self.largest, self.dtype = conv.kind == "max_pool", common_type(result)
        is_long = window_cells(conv) > _MOST_CELLS if self.largest else overlap(conv) > _MOST_SHARES
        if conv.dtype == "float32" and (is_long or type_name(self.dtype) == "float64"):
            problem = problem.changed(dtype="float64", x_order=conv.x_order._replace(is_contiguous=False))
        self.real = np.dtype(problem.dtype)
        self.new_pooled = geometry.frame.allocator(geometry.y, self.real, True)
        self.new_dx = [geometry.frame.allocator(geometry.x, self.dtype, inner) for inner in (False, True)]
        self.program = plan_for(problem.changed(kind=f"{conv.kind}_gradient"), "auto", self.workers)._routine
        if self.largest:
            winners = problem.changed(kind="pool_winners", y_order=Order(True))
            self.find_winners = plan_for(winners, "auto", self.workers)._routine

    def run(self, x: Array, dy: ArrayLike) -> tuple[Array]:
        """The gradient of `x`, alone in a tuple."""
        call, problem = self.call, self.call.described.problem
        dy = checked_gradient(dy, call.allocate.shape)
        order = (
            call.described.geometry.frame.order(dy, problem.dtype)
            if prod(problem.output) > 1
            else problem.x_order
        )
        dx = self.new_dx[order.channels_inner]()
        if call.described.geometry.is_empty:
            dx[...] = 0
            return (dx,)
        post = None
        if self.largest:
            winners = self.new_pooled()
            self.find_winners.run(x, winners, call.axes, NO_WEIGHTS, None)
            post = PostList((with_operand("ADD", winners),), call.axes)
        if dy.strides != self.new_pooled.strides or dy.dtype != self.real or not dy.flags.aligned:
            dy = sweep((), dy, self.workers, self.new_pooled())
        self.program.run(dy, dx, call.axes, NO_WEIGHTS, post)
        return (dx,)


_gradients: BoundedCache[PoolCall, _Gradient] = BoundedCache(64)


def _pool_vjp(kind: str, x: ArrayLike, size: PerAxis, **options: Any) -> tuple[Array, Callable[..., Any]]:
    x, given = as_array("x", x), PoolOptions(**options)
    call = pool_call(kind, x, size, given)
    if given.out is not None:
        x = apart(x, given.out)
    gradient = _gradients.get(call) or _gradients.keep(call, _Gradient(call))
    return call.run(x, given.out), partial(gradient.run, x)


vjp_of(max_pool)(partial(_pool_vjp, "max_pool"))
vjp_of(avg_pool)(partial(_pool_vjp, "avg_pool"))
