"""Runs post-ops alone, on arrays of any rank, and carries gradients back through them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._api.inputs import as_array, as_out, checked_gradient
from fastconv._api.post import Instructions, PostOp, instruction, quantized_type
from fastconv._api.traced_vjp import vjp_of_call
from fastconv._core import checks
from fastconv._core.dtypes import FLOAT64, Array, DType, arithmetic_type, common_type
from fastconv._core.quantized import LEAST_SCALE, Quantized, byte_type, checked_scale
from fastconv._graph.gradients.elementwise import slope_at
from fastconv._graph.graph import Graph
from fastconv._graph.ops import elementwise
from fastconv._graph.post import Instruction, Post
from fastconv._graph.values import Value
from fastconv._kernels.calls.aliasing import unaliased
from fastconv._planner.cache import compiled


@compiled
def _sweep(graph: Graph, x: Value, post: Post, later_axes: int, **options: Any) -> Value:
    return elementwise.apply(graph, elementwise.Elementwise(**options), x, post, later_axes, graph.out)


def sweep(
    post: Instructions, x: Array, later_axes: int, workers: object, out: Array | None, dtype: DType | None
) -> Array:
    """Take `x` through instructions. `later_axes` follow the one along which values per channel run."""
    y: Array = _sweep.run((x, post, later_axes), out, {"dtype": dtype, "workers": workers})
    return y


def _gradient_of(op: PostOp, x: Array) -> Instruction[Any]:
    """What multiplies a gradient by the slope of an activation, or of `linear`, at `x`."""
    if op.name == "linear":
        return op.instructions[0]
    return slope_at(op.instructions[0], x)


def sweep_with_slopes(
    ops: Sequence[PostOp], x: Array, later_axes: int, workers: object, out: Array | None, dtype: DType
) -> tuple[Array, Instructions]:
    """Take `x` through `ops`. Returns the result, and what takes its gradient back; that borrows `x`."""
    real = np.dtype(arithmetic_type(dtype, x.dtype))
    forward: Instructions = ()
    backward: Instructions = ()
    for op in ops:
        if forward and op.name != "linear":  # an activation's slope needs its input
            x, forward = sweep(forward, x, later_axes, workers, None, real), ()
        forward += op.instructions
        backward = (_gradient_of(op, x), *backward)
    return sweep(forward, x, later_axes, workers, out, dtype), backward


def _later_axes(x: Array, channels_last: bool) -> int:
    if channels_last is not False and checks.flag("channels_last", channels_last):
        return 0
    return max(0, x.ndim - 2)


def _applied(
    x: Array, post: Sequence[PostOp], channels_last: bool, workers: object, out: Array | None
) -> Array:
    return sweep(post[0].instructions, x, _later_axes(x, channels_last), workers, out, None)


class Elementwise(PostOp):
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
        return sweep(self.instructions, x, _later_axes(x, channels_last), workers, as_out(out), None)

    def _vjp(
        self, x: ArrayLike, *, channels_last: bool = False, out: Array | None = None, workers: object = None
    ) -> tuple[Array, Callable[..., tuple[Any, ...]]]:
        traced = partial(
            vjp_of_call, _applied, ("x",), post=self, channels_last=channels_last, workers=workers
        )
        if not self.is_activation:
            return traced(x, out=out)
        x, out = as_array("x", x), as_out(out)
        x, later_axes = x if out is None else unaliased(x, out), _later_axes(x, channels_last)
        dtype = common_type(x.dtype if out is None else out.dtype)
        y, slopes = sweep_with_slopes((self,), x, later_axes, workers, out, common_type(x.dtype))
        shape, real = y.shape, FLOAT64 if arithmetic_type(dtype, x.dtype) == "float64" else dtype

        def backward(dy: ArrayLike, needs: Any = None) -> tuple[Any, ...]:
            """The gradient of `x` in a tuple; and with ``needs=True``, those of the arrays of `linear`."""
            if needs is not None:
                return traced(x)[1](dy, needs)
            dx = sweep(slopes, checked_gradient(dy, shape), later_axes, workers, None, real)
            return (dx if real == dtype else sweep((), dx, 0, workers, None, dtype),)

        return y, backward


class Differentiable(Elementwise):
    """An activation, or `linear`."""

    __slots__ = ()
    is_activation = True


class Quantize(Elementwise):
    """It ends a list of post-ops with a `Quantized`. Its whole numbers saturate as they are stored."""

    __slots__ = ("template",)
    template: Quantized

    def __init__(self, scale: float, zero_point: int, dtype: DTypeLike) -> None:
        if np.size(scale) != 1 or np.size(zero_point) != 1:
            raise ValueError(
                "ops.quantize takes one scale and zero_point; for one per channel, use Quantized.from_float"
            )
        checked_scale(scale, LEAST_SCALE)
        self.template = own = Quantized(np.empty(0, byte_type("dtype", dtype)), scale, zero_point)
        dividing = instruction("quantize", "DIV", 1.0, own.scale)
        steps = dividing, instruction("quantize", "QUANTIZE", float(own.zero_point))
        super().__init__("quantize", (own.scale, own.zero_point, own.dtype), steps)

    def __call__(  # type: ignore[override]
        self,
        x: ArrayLike | Quantized,
        *,
        channels_last: bool = False,
        out: Array | None = None,
        workers: int | None = None,
    ) -> Quantized:
        """Quantize an array of any rank, or a `Quantized` anew. `out` takes the values."""
        x, out = x.dequantize() if isinstance(x, Quantized) else as_array("x", x), as_out(out)
        dtype = quantized_type(self.template, None, out)
        later_axes = _later_axes(x, channels_last)
        return self.template._with(sweep(self.instructions, x, later_axes, workers, out, dtype))
