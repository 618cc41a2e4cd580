"""Runs post-ops alone, on arrays of any rank, and carries gradients back through them."""

from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._api.call import VAST, apart_from
from fastconv._api.dispatch import Request
from fastconv._api.exactness import check_exact, could_round
from fastconv._api.inputs import (
    FLOAT64,
    Array,
    DType,
    apart,
    arithmetic_type,
    as_array,
    checked_out,
    common_type,
)
from fastconv._api.post import Op, Program, check_differentiable, gradient_of, instructions_of
from fastconv._core import checks
from fastconv._core.cache import BoundedCache
from fastconv._core.problem import ConvProblem, Order
from fastconv._kernels.runtime.arrays import Allocator, fingerprint
from fastconv._kernels.runtime.program import PostList
from fastconv._planner import circumstances
from fastconv._solvers.routine import NO_WEIGHTS

_AXES = 5


def _slowest_first(array: Array) -> list[int]:
    """The dimensions in the order of their strides. Those that have none of their own keep their place."""
    moving = [i for i, size in enumerate(array.shape) if size > 1 and array.strides[i]]
    ranked = iter(sorted(moving, key=lambda i: -abs(array.strides[i])))
    return [next(ranked) if i in moving else i for i in range(array.ndim)]


class _Sweep:
    """One planned pass over arrays of one description. It keeps no array."""

    __slots__ = ("allocate", "axes", "could_round", "program", "request")

    def __init__(self, x: Array, out: Array | None, dtype: DType | None, workers: object) -> None:
        if out is not None:
            dtype = checked_out(out, x.shape).dtype
        elif dtype is None:
            dtype = common_type(x.dtype)
        order = _slowest_first(x if out is None else out)
        self.allocate, self.could_round = Allocator(x.shape, dtype, order), could_round(x.dtype, dtype)
        order.sort(key=lambda i: x.shape[i] > 1)
        self.axes = bytes(max(0, _AXES - x.ndim + order.index(i)) for i in range(x.ndim))
        sizes = [1] * _AXES
        for axis, size in zip(self.axes, x.shape, strict=True):
            sizes[axis] *= size or 1
        if prod(sizes) > VAST and out is None:
            self.allocate()
        batch, channels, depth, height, width = sizes
        image, planar = (depth, height, width), Order(False)
        problem = ConvProblem(
            "pointwise", batch, channels, channels, image, image,
            dtype=arithmetic_type(dtype, x.dtype, is_chosen=out is None), x_order=planar, y_order=planar,
        )  # fmt: skip
        self.request = Request(problem, "auto", workers)
        self.program = self.request.plan()._routine


_sweeps: BoundedCache[Hashable, _Sweep] = BoundedCache(256)


def sweep(
    program: Program, x: Array, workers: object, out: Array | None = None, dtype: DType | None = None
) -> Array:
    """Take `x` through instructions whose operands all broadcast against it."""
    key = fingerprint(x, out, dtype, workers), circumstances()
    planned = _sweeps.get(key)
    if planned is None:
        planned = _Sweep(x, out, dtype, workers)
        if key[0] is not None:
            _sweeps.keep(key, planned)
    if out is None:
        out = planned.allocate()
    else:
        if not out.flags.writeable:
            checked_out(out, x.shape)
        if x is not out:
            x = apart(x, out)
        program = tuple([apart_from(out, instruction) for instruction in program])
        if planned.could_round:
            check_exact(x, out.dtype, post=program)
    if x.size and x.ndim <= _AXES:
        planned.program.run(x, out, planned.axes, NO_WEIGHTS, PostList(program, planned.axes))
    elif x.size:
        _sweep_slices(program, x, out, workers)
    return out


def _sweep_slices(program: Program, x: Array, out: Array, workers: object) -> None:
    """For more dimensions than kernels have: merge those that can be, and loop over any that are left."""
    arrays = [out, x, *(i.operand for i in program if i.operand is not None)]
    access: Any = [["readwrite"], *[["readonly"]] * (len(arrays) - 1)]
    views = np.nditer(arrays, ["external_loop"], access).itviews
    for index in np.ndindex(views[0].shape[:-_AXES]):
        y, source, *operands = (view[(*index, ...)] for view in views)
        sliced = tuple(i if i.operand is None else i.reading(operands.pop(0)) for i in program)
        sweep(sliced, source, workers, y)


def broadcasting(program: Program, later_axes: int) -> Program:
    """The same, with values per channel as plain operands. `later_axes` follow the channel axis."""
    shape, steps = (-1, *(1,) * later_axes), list(program)
    for i, step in enumerate(program):
        if step.per_channel and step.operand is not None:
            steps[i] = step.reading(step.operand.reshape(shape))
    return tuple(steps)


def checked_gradient(dy: ArrayLike, shape: tuple[int, ...]) -> Array:
    array = as_array("dy", dy)
    if array.shape != shape:
        raise ValueError(f"dy has shape {array.shape} but the result has shape {shape}")
    return array


def record(
    ops: Sequence[Op], x: Array, later_axes: int, workers: object, out: Array | None, dtype: DType
) -> tuple[Array, Program]:
    """Take `x` through `ops`. Returns the result, and what takes its gradient back; that borrows `x`."""
    real = np.dtype(arithmetic_type(dtype, x.dtype))
    forward: Program = ()
    backward: Program = ()
    for op in ops:
        if forward and op.name != "linear":  # an activation's slope needs its input
            x, forward = sweep(broadcasting(forward, later_axes), x, workers, None, real), ()
        forward += op.instructions
        backward = (gradient_of(op, x), *backward)
    y = sweep(broadcasting(forward, later_axes), x, workers, out, dtype)
    return y, broadcasting(backward, later_axes)


class Elementwise(Op):
    """An op of `fastconv.ops`. Pass it as ``post=``, or call it."""

    __slots__ = ()

    def __call__(
        self,
        x: ArrayLike,
        *,
        channels_last: bool = False,
        out: Array | None = None,
        workers: int | None = None,
    ) -> Array:
        """Apply the op to an array.

        Parameters
        ----------
        x : array_like
            Of any rank, strides and real type.
        channels_last : bool
            Whether values per channel run along the last axis, or else along axis 1.
        out : ndarray, optional
            Where the result goes. It may be `x`.
        workers : int, optional
            As for `conv`.

        Returns
        -------
        ndarray
            In the memory order of `x`. Its type is that of `out`, else of `x`, or float64 for integers.
        """
        x = as_array("x", x)
        return sweep(broadcasting(self.instructions, self._later_axes(x, channels_last)), x, workers, out)

    def _later_axes(self, x: Array, channels_last: bool) -> int:
        """How many axes follow the channel axis, if the operands fit."""
        later = (
            0 if channels_last is not False and checks.flag("channels_last", channels_last) else x.ndim - 2
        )
        later = max(0, later)
        instructions_of((self,), x.shape, x.shape[-1 - later] if x.ndim else 1)
        return later

    def _describe(
        self, x: ArrayLike, *, channels_last: bool = False, out: Array | None = None, workers: object = None
    ) -> Request:
        x = as_array("x", x)
        self._later_axes(x, channels_last)
        return _Sweep(x, out, None, workers).request

    def _vjp(
        self, x: ArrayLike, *, channels_last: bool = False, out: Array | None = None, workers: object = None
    ) -> tuple[Array, Callable[..., tuple[Array]]]:
        check_differentiable((self,))
        x = as_array("x", x)
        if out is not None:
            x = apart(x, checked_out(out, x.shape))
        dtype = common_type(x.dtype if out is None else out.dtype)
        y, program = record(
            (self,), x, self._later_axes(x, channels_last), workers, out, common_type(x.dtype)
        )
        shape, real = y.shape, FLOAT64 if arithmetic_type(dtype, x.dtype) == "float64" else dtype

        def backward(dy: ArrayLike) -> tuple[Array]:
            """The gradient of `x`, alone in a tuple."""
            dx = sweep(program, checked_gradient(dy, shape), workers, None, real)
            return (dx if real == dtype else sweep((), dx, workers, None, dtype),)

        return y, backward


class Differentiable(Elementwise):
    """An op that `vjp` takes: an activation, or `linear`."""

    __slots__ = ()
    has_gradient = True
