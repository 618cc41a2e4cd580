"""`vjp` of `conv` and `conv_transpose`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._api.call import result_type
from fastconv._api.conv import conv, conv_transpose
from fastconv._api.dispatch import vjp_of
from fastconv._api.elementwise import checked_gradient, record, sweep
from fastconv._api.exactness import check_exact, could_round, gain_of, largest
from fastconv._api.gradients import channel_sums, conv_backward_data, conv_backward_weights
from fastconv._api.inputs import Array, DType, apart, arithmetic_type, as_array, checked_out, common_type
from fastconv._api.post import Post, Program, as_ops, check_differentiable, instructions_of
from fastconv._core import checks, settings
from fastconv._graph.ops.window import Window, is_sequence, per_axis

Gradients = tuple[Array | None, Array | None, Array | None]


class _Backward:
    """The way back through one call of `conv`. It borrows x and w."""

    slopes: Program = ()
    narrower: DType | None = None  #: the gradients' type, if their sums need a wider one

    def __init__(self, x: Array, w: Array, y: Array, has_bias: bool, options: dict[str, Any]) -> None:
        self.x, self.w, self.shape, self.has_bias = x, w, y.shape, has_bias
        self.rank, self.channels_last = w.ndim - 2, options.get("channels_last", False)
        self.later_axes = 0 if self.channels_last else self.rank
        self.options = {name: _snapshot(value) for name, value in options.items()}
        # A solver's name means nothing to the other passes.
        method = settings.current().chosen_method(options.get("method", "auto"))
        self.options["method"] = "auto" if method == "auto" else "direct"

    def __call__(self, dy: ArrayLike, needs: Sequence[bool] = (True, True, True)) -> Gradients:
        """The gradients of x, w and the bias. Where `needs` has False, one is skipped and None."""
        dy = checked_gradient(dy, self.shape)
        if not is_sequence(needs) or len(needs) != 3:
            raise ValueError(f"needs must have True or False for each of x, w and bias, got {needs!r}")
        needs_dx, needs_dw, needs_dbias = (checks.flag("each of needs", need) for need in needs)
        needs_dbias &= self.has_bias
        if self.slopes and (needs_dx or needs_dw or needs_dbias):
            real = np.dtype(arithmetic_type(self.options["dtype"]))
            dy = sweep(self.slopes, dy, self.options.get("workers"), None, real)
        dx, dw, dbias = self.gradients(dy, needs_dx, needs_dw)
        if needs_dbias and dbias is None:
            options = {name: self.options.get(name) for name in ("dtype", "method", "workers")}
            dbias = channel_sums(dy, self.rank, self.channels_last, **options)
        return self._rounded(dx), self._rounded(dw), self._rounded(dbias) if needs_dbias else None

    def _rounded(self, gradient: Array | None) -> Array | None:
        if gradient is None or self.narrower is None:
            return gradient
        return sweep((), gradient, self.options.get("workers"), None, self.narrower)

    def gradients(self, dy: Array, needs_dx: bool, needs_dw: bool) -> Gradients:
        """Those wanted, and the bias gradient if it comes for free."""
        dx = conv_backward_data(dy, self.w, self.x.shape, **self.options) if needs_dx else None
        if not needs_dw:
            return dx, None, None
        return dx, *conv_backward_weights(self.x, dy, self.w.shape, **self.options)


class _TransposedBackward(_Backward):
    """The adjoint of `conv_transpose` is `conv`, from dy to dx, with the same weights."""

    def gradients(self, dy: Array, needs_dx: bool, needs_dw: bool) -> Gradients:
        x, w, options = self.x, self.w, dict(self.options)
        if not (x.size and dy.size):
            dx, dw = np.zeros_like(x, options["dtype"]), np.zeros(w.shape, options["dtype"])
            return dx if needs_dx else None, dw if needs_dw else None, None
        dy, options["padding"] = self._reached(dy, options.pop("output_padding", 0))
        return (
            conv(dy, w, **options) if needs_dx else None,
            conv_backward_weights(dy, x, w.shape, **options)[0] if needs_dw else None,
            None,
        )

    def _reached(self, dy: Array, output_padding: Any) -> tuple[Array, list[tuple[int, int]]]:
        """The part of dy that the kernel's copies reach, and the padding that puts back what was trimmed."""
        option = self.options.get
        window = Window.of(self.w.shape[2:], option("stride", 1), option("dilation", 1), option("padding", 0))
        first = dy.ndim - self.rank - self.channels_last
        sizes = self.x.shape[first : first + self.rank]
        trims, outputs = window.transposed_outputs(
            sizes, per_axis("output_padding", output_padding, self.rank, 0)
        )
        index, padding = [slice(None)] * first, []
        for i, (before, _) in enumerate(trims):
            reach = (sizes[i] - 1) * window.stride[i] + window.span[i]
            kept = max(0, min(outputs[i], reach - before))
            index.append(slice(kept))
            padding.append((min(before, reach), max(0, reach - before - kept)))
        return dy[tuple(index)], padding


def _snapshot(value: Any) -> Any:
    """An option that the caller cannot change before `backward` runs."""
    return tuple(map(_snapshot, value)) if is_sequence(value) else value


def _conv_vjp(
    function: Callable[..., Array],
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    **options: Any,
) -> tuple[Array, _Backward]:
    transposed = function is conv_transpose
    ops = as_ops(post)
    check_differentiable(ops)
    x, w = as_array("x", x), as_array("w", w)
    if out is not None:
        checked_out(out, np.shape(out))
        x, w = apart(x, out), apart(w, out)
    result = result_type(dtype, out, x.dtype, w.dtype)
    real = arithmetic_type(result, x.dtype, w.dtype, is_chosen=dtype is not None)
    if ops:
        y = function(x, w, bias, dtype=real, **options)
    else:
        y = function(x, w, bias, dtype=dtype, out=out, **options)
    gradient_type = common_type(result)
    options["dtype"] = np.dtype(real) if real == "float64" else gradient_type
    backward = (_TransposedBackward if transposed else _Backward)(x, w, y, bias is not None, options)
    if options["dtype"] != gradient_type:
        backward.narrower = gradient_type
    if ops:
        program = instructions_of(ops, y.shape, y.shape[-1 - backward.later_axes])
        if could_round(x.dtype, result):
            added = 0.0 if bias is None else largest(as_array("bias", bias))
            check_exact(x, result, gain_of(w, transposed, result), added, program)
        y, backward.slopes = record(ops, y, backward.later_axes, options.get("workers"), out, result)
    return y, backward


vjp_of(conv)(partial(_conv_vjp, conv))
vjp_of(conv_transpose)(partial(_conv_vjp, conv_transpose))
