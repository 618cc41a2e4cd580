"""`vjp` of the pools."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._api.dispatch import vjp_of
from fastconv._api.elementwise import checked_gradient, sweep
from fastconv._api.inputs import Array, as_array, common_type, overlaps
from fastconv._api.pool import PoolCall, avg_pool, max_pool, pool_call
from fastconv._api.post import with_operand
from fastconv._api.window import Padding, PerAxis
from fastconv._core.cache import BoundedCache
from fastconv._core.problem import Order
from fastconv._kernels.program import PostList
from fastconv._planner import plan_for
from fastconv._solvers.routine import NO_WEIGHTS

#: float32 cannot number more cells of a window.
_MOST_CELLS = 1 << 24


class _Gradient:
    """The way back through one call. Kernels get dy, and the number of each winner, with channels inner."""

    def __init__(self, call: PoolCall) -> None:
        geometry, result, request, problem, _ = call.described
        self.call, self.workers, self.taps = call, request.workers, problem.taps
        self.largest = problem.kind == "max_pool"
        self.real = np.dtype(problem.dtype)
        if self.largest and prod(map(min, problem.kernel, problem.size)) > _MOST_CELLS:
            self.real = np.dtype(np.float64)
            problem = problem._replace(dtype="float64", x_order=problem.x_order._replace(plain=False))
        self.dtype = common_type(result)
        self.new_pooled = geometry.frame.allocator(geometry.y, self.real, True)
        self.new_dx = [geometry.frame.allocator(geometry.x, self.dtype, inner) for inner in (False, True)]
        self.program = plan_for(
            problem._replace(kind=f"{problem.kind}_gradient"), "auto", self.workers
        )._routine
        if self.largest:
            winners = problem._replace(kind="pool_winners", y_order=Order(True))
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
            if dy.strides != winners.strides or dy.dtype != self.real or not dy.flags.aligned:
                dy = sweep((), dy, self.workers, self.new_pooled())
        else:
            dy = sweep((with_operand("DIV", float(self.taps)),), dy, self.workers, self.new_pooled())
        self.program.run(dy, dx, call.axes, NO_WEIGHTS, post)
        return (dx,)


_gradients: BoundedCache[PoolCall, _Gradient] = BoundedCache(64)


def _pool_vjp(
    kind: str,
    x: ArrayLike,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    channels_last: bool = False,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> tuple[Array, Callable[..., Any]]:
    x = as_array("x", x)
    if isinstance(out, np.ndarray) and overlaps(x, out):
        x = x.copy(order="K")
    call = pool_call(
        kind, x, size, stride=stride, padding=padding, channels_last=channels_last, out=out,
        method=method, workers=workers,
    )  # fmt: skip
    gradient = _gradients.get(call) or _gradients.keep(call, _Gradient(call))
    return call.run(x, out), partial(gradient.run, x)


vjp_of(max_pool)(partial(_pool_vjp, "max_pool"))
vjp_of(avg_pool)(partial(_pool_vjp, "avg_pool"))
