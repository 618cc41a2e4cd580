"""`vjp` of `conv`, `conv_transpose` and their prepared layers."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._api.conv import conv, conv_transpose
from fastconv._api.elementwise import sweep_with_slopes
from fastconv._api.inputs import as_out, as_real_operand, beside, checked_gradient
from fastconv._api.post import Instructions, PostOp, as_ops, joined
from fastconv._api.traced_vjp import vjp_of_call
from fastconv._api.vjp import vjp_of
from fastconv._core import checks, settings
from fastconv._core.device import on_device
from fastconv._core.dtypes import FLOAT64, Array, arithmetic_type, common_type, result_type
from fastconv._graph.ops.conv_grad import backward_pass
from fastconv._graph.ops.exactness import check_sums, could_round
from fastconv._graph.ops.window import is_sequence
from fastconv._kernels.calls.aliasing import unaliased
from fastconv._kernels.calls.frame import map_leaves
from fastconv._planner.cache import compiled

Gradients = tuple[Array | None, ...]
_backward = compiled(backward_pass)


def _snapshot(value: Any) -> Any:
    """An option that the caller cannot change before `backward` runs."""
    return tuple(map(_snapshot, value)) if is_sequence(value) else value


_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "padding_mode": "zeros"}
_DEFAULTS |= {"output_padding": 0, "channels_last": False, "method": "auto", "workers": None}


def _traced(
    function: Callable[..., Array], x: Any, *args: Any, **options: Any
) -> tuple[Array, Callable[..., Gradients]]:
    if on_device(x):
        raise TypeError(
            "on a CUDA device, vjp gives no gradients of the arrays in post, which may hold only activations "
            "and ops.linear; apply the other ops to the result yourself"
        )
    return vjp_of_call(function, ("x", "w", "bias"), x, *args, **options)


def _conv_vjp(
    function: Callable[..., Array], x: Any, w: Any, bias: Any = None, **options: Any
) -> tuple[Array, Callable[..., Gradients]]:
    """Unless `post` has operands with gradients, it needs no tape, and so no trace."""
    ops, traced = as_ops(options.pop("post", None)), partial(_traced, function)
    if not all(op.is_activation for op in ops):
        return traced(x, w, bias, post=ops, **options)
    dtype, out = options.pop("dtype", None), as_out(given_out := options.pop("out", None))
    x, w, transposed = as_real_operand("x", x), as_real_operand("w", w), function is conv_transpose
    borrowed = (x, w) if out is None else (unaliased(x, out), unaliased(w, out))
    result = result_type(dtype, None if out is None else out.dtype, x.dtype, w.dtype)
    real = arithmetic_type(result, x.dtype, w.dtype, is_chosen=dtype is not None)
    y = function(*borrowed, bias, dtype=real if ops else dtype, out=None if ops else out, **options)
    own: dict[str, Any] = _DEFAULTS | {name: _snapshot(value) for name, value in options.items()}
    # A solver's name means nothing to the other passes.
    own["method"] = "auto" if settings.current().chosen_method(own["method"]) == "auto" else "direct"
    own["result"] = common_type(result)
    own["dtype"], own["transposed"] = FLOAT64 if real == "float64" else own["result"], transposed
    slopes: Instructions = ()
    if ops:
        if could_round(x.dtype, result):
            added = None if bias is None else as_real_operand("bias", bias)
            check_sums(result, transposed, 1, x, w, added, joined(ops)[0])
        y, slopes = sweep_with_slopes(
            ops, y, 0 if own["channels_last"] else w.ndim - 2, own["workers"], out, result
        )
    shape, has_bias = y.shape, bias is not None

    def backward(dy: ArrayLike, needs: Any = (True, True, True)) -> Gradients:
        """The gradients of x, w and the bias. Where `needs` has False, one is skipped and None."""
        if needs is True:
            return traced(*borrowed, bias, post=ops, dtype=dtype, **options)[1](dy, True)
        dy = checked_gradient(dy, shape, as_real_operand)
        if not is_sequence(needs) or len(needs) != 3:
            raise ValueError(f"needs must have True or False for each of x, w and bias, got {needs!r}")
        wanted = [checks.flag("each of needs", need) for need in needs]
        wanted[2] &= has_bias
        found = _backward.run((*borrowed, dy, slopes, wanted), None, own)
        gradients = iter(found if type(found) is tuple else [found])
        return tuple([next(gradients) if need else None for need in wanted])

    return y if out is given_out else given_out, backward


def layer_vjp(
    transposed: bool, x: Any, w: Any, bias: Any, own: list[PostOp], post: list[PostOp], **options: Any
) -> tuple[Array, Callable[..., Gradients]]:
    """Of a prepared layer, whose arrays are on the host. They are constants, and have no gradients."""
    x, w = as_real_operand("x", x), as_real_operand("w", w)
    if on_device(x):
        w, bias, *arguments = map_leaves(
            lambda leaf: beside(x, leaf) if isinstance(leaf, np.ndarray) else leaf,
            (w, bias, *(op.args for op in own)),
        )
        own = [PostOp.makers[op.name](*args) for op, args in zip(own, arguments, strict=True)]
    y, through = _conv_vjp(conv_transpose if transposed else conv, x, w, bias, post=own + post, **options)

    needs = [True, False, False]
    for ops, flag in (own, False), (post, True):
        needs += [flag for op in ops if not op.is_activation for a in op.args if isinstance(a, np.ndarray)]

    def backward(dy: ArrayLike) -> Gradients:
        """The gradient of x, and those of the arrays in the call's `post`."""
        return tuple(compress(through(dy, needs), needs))

    return y, backward


vjp_of(conv)(partial(_conv_vjp, conv))
vjp_of(conv_transpose)(partial(_conv_vjp, conv_transpose))
