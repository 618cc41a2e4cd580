"""The gradients of products, softmax, the norms and resizing, each written from its definition."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import _nn
from ._arrays import Array, as_real, deliver, result_type, widen
from ._post import PostOps
from ._resize import resize

#: Takes the gradient and the result before the post-ops, and the call's arguments, with arrays in float64.
Rule = Callable[..., tuple[Array, ...]]


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """The adjoint of broadcasting."""
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    return np.asarray(gradient.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True))


def _matmul(dy: Array, y: Array, a: Array, b: Array, **_: Any) -> tuple[Array, ...]:
    if b.ndim == 1:
        b, dy = b[:, None], dy[..., None]
    if a.ndim == 1:
        a, dy = a[None], dy[..., None, :]
    return _summed_to(dy @ b.swapaxes(-1, -2), a.shape), _summed_to(a.swapaxes(-1, -2) @ dy, b.shape)


def _linear(dy: Array, y: Array, x: Array, w: Array, **_: Any) -> tuple[Array, ...]:
    rows = tuple(range(x.ndim - 1))
    return dy @ w, np.tensordot(dy, x, (rows, rows)), dy.sum(rows)


def _softmax(dy: Array, y: Array, axis: Any, **_: Any) -> tuple[Array, ...]:
    return (y * (dy - (dy * y).sum(_nn.axes_of(axis, y), keepdims=True)),)


def _log_softmax(dy: Array, y: Array, axis: Any, **_: Any) -> tuple[Array, ...]:
    return (dy - np.exp(y) * dy.sum(_nn.axes_of(axis, y), keepdims=True),)


def _normalized(
    dy: Array,
    x: Array,
    weight: Any,
    eps: float,
    over: tuple[int, ...],
    along: tuple[int, ...],
    given: Any = None,
) -> tuple[Array, ...]:
    """The statistics are taken `over` some axes, unless they are `given`. `weight` runs `along` others."""
    sizes, count = (
        [size if i in along else 1 for i, size in enumerate(x.shape)],
        np.prod(np.take(x.shape, over)),
    )

    def mean(terms: Array) -> Any:
        return terms.sum(over, keepdims=True) / count

    center, var = [np.reshape(own, sizes) for own in given] if given else (mean(x), mean((x - mean(x)) ** 2))
    unit, dunit = (x - center) / np.sqrt(var + eps), dy if weight is None else dy * weight.reshape(sizes)
    if not given:
        dunit = dunit - mean(dunit) - unit * mean(dunit * unit)
    return dunit / np.sqrt(var + eps), _summed_to(dy * unit, (*sizes,)), _summed_to(dy, (*sizes,))


def _layer_norm(
    dy: Array, y: Array, x: Array, weight: Any, axis: Any, eps: float, **_: Any
) -> tuple[Array, ...]:
    return _normalized(dy, x, weight, eps, _nn.axes_of(axis, x), _nn.axes_of(axis, x))


def _group_norm(dy: Array, y: Array, x: Array, groups: int, **call: Any) -> tuple[Array, ...]:
    at = x.ndim - 1 if call["channels_last"] else 1
    split = (*x.shape[:at], groups, x.shape[at] // groups, *x.shape[at + 1 :])
    over = tuple(i for i in range(1, len(split)) if i != at)
    return _normalized(dy.reshape(split), x.reshape(split), call["weight"], call["eps"], over, (at, at + 1))


def _batch_norm(dy: Array, y: Array, x: Array, **call: Any) -> tuple[Array, ...]:
    at = x.ndim - 1 if call["channels_last"] else 1
    given = None if call["training"] else (widen(call["mean"], "mean"), widen(call["var"], "var"))
    return _normalized(
        dy, x, call["weight"], call["eps"], tuple(i for i in range(x.ndim) if i != at), (at,), given
    )


def _resize(dy: Array, y: Array, x: Array, scale: Any, **call: Any) -> tuple[Array, ...]:
    """Resizing the identity gives an axis's matrix."""
    name, given = ("size", call["size"]) if scale is None else ("scale", scale)
    rank = np.size(given) if np.ndim(given) else x.ndim - 2
    for axis, own in enumerate(np.broadcast_to(given, rank).tolist(), x.ndim - rank - call["channels_last"]):
        options = {name: [own], "mode": call["mode"], "align_corners": call["align_corners"]}
        dy = np.moveaxis(np.tensordot(resize(np.eye(x.shape[axis]), **options), dy, (1, axis)), 0, axis)
    return (dy,)


#: By name: the function, its rule, and the arguments that have gradients.
RULES: dict[str, tuple[Callable[..., Any], Rule, tuple[str, ...]]] = {
    "matmul": (_nn.matmul, _matmul, ("a", "b")),
    "linear": (_nn.linear, _linear, ("x", "w", "bias")),
    "softmax": (_nn.softmax, _softmax, ("x",)),
    "log_softmax": (_nn.log_softmax, _log_softmax, ("x",)),
    "layer_norm": (_nn.layer_norm, _layer_norm, ("x", "weight", "bias")),
    "group_norm": (_nn.group_norm, _group_norm, ("x", "weight", "bias")),
    "batch_norm": (_nn.batch_norm, _batch_norm, ("x", "weight", "bias")),
    "resize": (resize, _resize, ("x",)),
}


class LayerCall:
    """A call of one of `RULES`."""

    def __init__(self, name: str, /, *args: Any, **options: Any) -> None:
        function, self._rule, names = RULES[name]
        bound = signature(function).bind(*args, **options)
        bound.apply_defaults()
        call = bound.arguments
        self._given = [None if call[own] is None else as_real(call[own], own) for own in names]
        self._call = call | {own: widen(call[own], own) for own in names if call[own] is not None}
        plain = self._call | dict.fromkeys(
            ["post", "dtype", "out", *["mean", "var"] * call.get("training", 0)]
        )
        self._plain = np.asarray(function(**plain))
        if "axis" in call:
            channel = max(_nn.axes_of(call["axis"], self._plain), default=-1)
        elif name == "resize" and np.ndim(sizes := call["size"] if call["scale"] is None else call["scale"]):
            channel = -1 if call["channels_last"] else -1 - len(sizes)
        else:
            channel = -1 if call.get("channels_last", True) else 1
        self._slope = PostOps(call["post"], self._plain.shape, channel).slope(self._plain)
        self.y = function(**call)

    def differentiate(self) -> Callable[..., tuple[Array | None, ...]]:
        def backward(dy: ArrayLike, needs: Any = (True, True, True)) -> tuple[Array | None, ...]:
            with np.errstate(all="ignore"):
                found = self._rule(
                    widen(dy, "dy", self._slope.shape) * self._slope, self._plain, **self._call
                )
            return tuple(
                deliver(np.reshape(gradient, own.shape), result_type(own), own)
                if need and own is not None
                else None
                for gradient, own, need in zip(found, self._given, needs, strict=False)
            )

        return backward
