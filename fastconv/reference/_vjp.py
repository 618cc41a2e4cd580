"""Gradients: a function's result together with its vector-Jacobian product."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import Array, as_real, deliver, result_type, widen
from ._cells import gru_cell, lstm_cell, rnn_cell
from ._conv import ConvCall
from ._layers import Convolution, Transposed
from ._nn_gradients import RULES, LayerCall
from ._pool import AvgPoolCall, MaxPoolCall
from ._post import Post, PostOps
from ._recurrent import RecurrentCall


class _ActivationCall:
    def __init__(
        self, op: Post, x: ArrayLike, *, channels_last: bool = False, workers: int | None = None
    ) -> None:
        x = as_real(x, "x")
        self.x, self.op = widen(x, "x"), PostOps(op, x.shape, -1 if channels_last else 1)
        self.y = deliver(self.op(self.x), result_type(x), x)

    def differentiate(self) -> Callable[..., tuple[Array]]:
        slope = self.op.slope(self.x)

        def backward(dy: ArrayLike) -> tuple[Array]:
            with np.errstate(all="ignore"):
                return (deliver(widen(dy, "dy", slope.shape) * slope, self.y.dtype, self.y),)

        return backward


def _rnn_call(*args: Any, activation: str = "tanh", **options: Any) -> RecurrentCall:
    return RecurrentCall(rnn_cell(activation), *args, record=True, **options)


def _gru_call(*args: Any, linear_before_reset: bool = True, **options: Any) -> RecurrentCall:
    return RecurrentCall(gru_cell(linear_before_reset), *args, record=True, **options)


_CALLS: dict[str, Callable[..., Any]] = {
    "conv": partial(ConvCall, Convolution),
    "conv_transpose": partial(ConvCall, Transposed),
    "max_pool": MaxPoolCall,
    "avg_pool": AvgPoolCall,
    "rnn": _rnn_call,
    "lstm": partial(RecurrentCall, lstm_cell(), record=True),
    "gru": _gru_call,
    **{name: partial(LayerCall, name) for name in RULES},
}


def vjp(function: Any, /, *args: Any, **options: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """Call `function`, and return its result with a function for its gradients; see `fastconv.vjp`.

    It takes the same functions, with activations as their post-ops, and the activations alone. `function` is
    known by its name, so `fastconv.conv` serves as well as `fastconv.reference.conv`.

    Examples
    --------
    >>> from fastconv import reference
    >>> y, backward = reference.vjp(reference.conv, [[1, 2, -3]], [[[1, 10]]], post="relu")
    >>> backward([[1, 1]])
    (array([[ 1., 10.,  0.]]), array([[[1., 2.]]]), None)
    """
    start = _CALLS.get(getattr(function, "__name__", ""), partial(_ActivationCall, function))
    call = start(*args, **options)
    return call.y, call.differentiate()
