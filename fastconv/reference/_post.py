"""Post-ops and their derivatives, each written from its definition."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import Array, as_real, deliver, is_quantized, result_type, widen
from ._integers import real_values, rounded


class PostOp(Protocol):
    """A record from `fastconv.ops`: the op's name, and all of its arguments in order."""

    @property
    def name(self) -> str: ...

    @property
    def args(self) -> tuple[Any, ...]: ...


PostItem = str | PostOp | Callable[[], PostOp]
Post = PostItem | Sequence[PostItem] | None


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    result: Array = np.where(x >= 0, 1, small) / (1 + small)
    return result


def _softplus(x: Array) -> Any:
    return np.logaddexp(0, x)


def _normal_cdf(x: Array) -> Any:
    from scipy.special import ndtr  # SciPy is slow to import, and only gelu needs it.

    return ndtr(x)


def _gelu_tanh_gate(x: Array) -> Array:
    """``(1 + tanh(u)) / 2`` as ``sigmoid(2 u)``, which does not cancel for negative `x`."""
    return sigmoid(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))


def _gelu_tanh_slope(x: Array) -> Any:
    gate = _gelu_tanh_gate(x)
    return gate + x * gate * (1 - gate) * np.sqrt(8 / np.pi) * (1 + 3 * 0.044715 * x**2)


def _mish_slope(x: Array) -> Any:
    gate = np.tanh(_softplus(x))
    return gate + x * (1 - gate**2) * sigmoid(x)


def _between(x: Array, low: float, high: float) -> Any:
    return (x > low) & (x < high)


class _Rule(NamedTuple):
    value: Callable[..., Any]
    slope: Callable[..., Any] | None = None  # At a kink it is what PyTorch takes.
    defaults: tuple[float, ...] | None = ()  # None where the op cannot be named by a string.
    per_channel: bool = False


_RULES = {
    "relu": _Rule(lambda x: np.maximum(x, 0), lambda x: x > 0),
    "relu6": _Rule(lambda x: np.clip(x, 0, 6), lambda x: _between(x, 0, 6)),
    "leaky_relu": _Rule(
        lambda x, slope: np.where(x > 0, x, slope * x), lambda x, slope: np.where(x > 0, 1, slope), (0.01,)
    ),
    "elu": _Rule(
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
        lambda x, alpha: np.where(x > 0, 1, alpha * np.exp(x)),
        (1.0,),
    ),
    "clip": _Rule(np.clip, lambda x, low, high: (x >= low) & (x <= high), None),
    "sigmoid": _Rule(sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "tanh": _Rule(np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "silu": _Rule(lambda x: x * sigmoid(x), lambda x: sigmoid(x) * (1 + x * sigmoid(-x))),
    "gelu": _Rule(
        lambda x: x * _normal_cdf(x), lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    ),
    "gelu_tanh": _Rule(lambda x: x * _gelu_tanh_gate(x), _gelu_tanh_slope),
    "hardsigmoid": _Rule(
        lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
        lambda x, alpha, beta: alpha * _between(alpha * x + beta, 0, 1),
        (1 / 6, 0.5),
    ),
    "hardswish": _Rule(
        lambda x: x * np.clip(x + 3, 0, 6) / 6, lambda x: np.where(_between(x, -3, 3), x / 3 + 0.5, x >= 3)
    ),
    "mish": _Rule(lambda x: x * np.tanh(_softplus(x)), _mish_slope),
    "softplus": _Rule(_softplus, sigmoid),
    "exp": _Rule(np.exp, np.exp),
    "log": _Rule(np.log, np.reciprocal),
    "sqrt": _Rule(np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "square": _Rule(np.square, lambda x: 2 * x),
    "abs": _Rule(np.abs, np.sign),
    "round": _Rule(np.rint, np.zeros_like),
    "pow": _Rule(
        lambda x, exponent: np.where(np.isnan(x), x, x**exponent),  # NumPy has NaN ** 0 == 1.
        lambda x, exponent: np.where(exponent == 0, 0, exponent * x ** (exponent - 1)),
        None,
    ),
    "linear": _Rule(lambda x, scale, shift: x * scale + shift, lambda x, scale, shift: scale, None, True),
    "prelu": _Rule(lambda x, slope: np.where(x > 0, x, slope * x), None, None, True),
    "add": _Rule(lambda x, a, scale: x + scale * a, defaults=None),
    "sub": _Rule(np.subtract, defaults=None),
    "mul": _Rule(np.multiply, defaults=None),
    "div": _Rule(np.divide, defaults=None),
    "minimum": _Rule(np.minimum, defaults=None),
    "maximum": _Rule(np.maximum, defaults=None),
}


class PostOps:
    """A list of post-ops, bound to results of one shape."""

    def __init__(self, post: Post, shape: tuple[int, ...], channel_axis: int) -> None:
        if post is None:
            post = ()
        items: Sequence[Any] = (
            post if isinstance(post, list | tuple) and not hasattr(post, "name") else [post]
        )
        #: The last op, if it is `quantize`.
        self.quantize = items[-1] if items and getattr(items[-1], "name", None) == "quantize" else None
        items = items[: len(items) - (self.quantize is not None)]
        self._steps = [self._bind(item, shape, channel_axis) for item in items]

    @staticmethod
    def _bind(item: Any, shape: tuple[int, ...], channel_axis: int) -> tuple[str, _Rule, list[Array]]:
        if callable(item) and not hasattr(item, "name"):
            item = item()
        name = item if isinstance(item, str) else item.name
        if name not in _RULES:
            raise ValueError(f"post must name one of {list(_RULES)}, got {name!r}")
        rule = _RULES[name]
        given = rule.defaults if isinstance(item, str) else item.args
        if given is None:
            raise ValueError(f"post-op {name!r} needs an argument; pass ops.{name}(...)")
        args = [real_values(a) if is_quantized(a) else widen(a, f"an argument of {name}") for a in given]
        for i, arg in enumerate(args):
            if rule.per_channel and arg.ndim:
                along_channels = [1] * len(shape)
                along_channels[channel_axis] = -1
                args[i] = arg.reshape(along_channels)
            if np.broadcast_shapes(args[i].shape, shape) != shape:
                raise ValueError(f"{name} has an argument of shape {arg.shape}, but the result is {shape}")
        return name, rule, args

    def __call__(self, y: Array) -> Array:
        with np.errstate(all="ignore"):
            for _, rule, args in self._steps:
                y = np.asarray(rule.value(y, *args))
        return y

    def slope(self, y: Array) -> Array:
        """The derivative of the whole list, where its input is `y`."""
        if self.quantize is not None:
            raise ValueError("there are no gradients of integers, so vjp takes no quantize")
        total = np.ones_like(y)
        with np.errstate(all="ignore"):
            for name, rule, args in self._steps:
                if rule.slope is None:
                    raise ValueError(f"under vjp, post may hold only activations and linear, got {name!r}")
                total *= rule.slope(y, *args)
                y = np.asarray(rule.value(y, *args))
        return total


def apply_post(y: ArrayLike, post: Post, channels_last: bool = False) -> Array | Any:
    """Apply post-ops in order.

    Parameters
    ----------
    y : array_like
        ``(N, C, *spatial)``, or ``(N, *spatial, C)`` with `channels_last`.
    post : str, op, list of them, or None
        As for `fastconv.conv`.
    channels_last : bool
        Whether per-channel arguments run along the last axis.

    Returns
    -------
    ndarray
        A new array of the type of `y` (float64 for integers).

    Examples
    --------
    >>> from fastconv import reference
    >>> reference.apply_post([[-2.0, 3.0]], ["relu", "square"])
    array([[0., 9.]])
    """
    y = as_real(y, "y")
    ops = PostOps(post, y.shape, -1 if channels_last else 1)
    if ops.quantize is not None:
        return rounded(ops(widen(y, "y")), ops.quantize, y)
    return deliver(ops(widen(y, "y")), result_type(y), y)
