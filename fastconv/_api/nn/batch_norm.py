"""`batch_norm`, with given statistics or with the batch's own."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._api.explain import explainable
from fastconv._api.inputs import as_array
from fastconv._api.nn.calls import optional, run
from fastconv._api.nn.norm import channel_axis
from fastconv._api.post import Post
from fastconv._api.traced_vjp import differentiable
from fastconv._core import checks
from fastconv._core.dtypes import Array, is_float
from fastconv._core.traced import Traced
from fastconv._graph.graph import Graph
from fastconv._graph.ops import norm
from fastconv._graph.ops.batch_norm import BatchMoments, Normalize
from fastconv._graph.ops.reduce import add_checked
from fastconv._graph.values import Value
from fastconv._planner.cache import compiled


@compiled
def _with_given(graph: Graph, x: Value, *arguments: Any, channels_last: bool, **options: Any) -> Value:
    (mean, var, weight, bias, post), axis = arguments, channel_axis(x, channels_last)
    return norm.batch_norm(
        graph, x, mean, var, weight, bias, channel_axis=axis, post=post, out=graph.out, **options
    )


@compiled
def _moments(graph: Graph, x: Value, channels_last: bool, eps: float, workers: object) -> Value:
    op = BatchMoments(channel_axis(x, channels_last) % len(x.shape), norm.checked_eps(eps), workers)
    return graph.add(op, x).outputs[0]


@compiled
def _normalize(graph: Graph, x: Value, *arguments: Any, channels_last: bool, **options: Any) -> Value:
    op = Normalize(channel_axis(x, channels_last) % len(x.shape), **options)
    return add_checked(graph, op, x, *arguments[:3], post=arguments[3], out=graph.out)


def _check_running(channels: int, momentum: object, **statistics: Any) -> None:
    checks.fraction("momentum", momentum)
    for name, given in statistics.items():
        if given is None:
            continue
        if not isinstance(given, np.ndarray | Traced) or not is_float(as_array(name, given).dtype):
            raise TypeError(
                f"training updates {name} in place, so it must be a NumPy array of floats, or None"
            )
        if (shape := as_array(name, given).shape) != (channels,):
            raise ValueError(f"{name} has shape {shape} but x has {channels} channels; pass ({channels},)")
        if isinstance(given, np.ndarray) and not given.flags.writeable:
            raise ValueError(f"{name} is read-only, but training updates it in place; pass a copy, or None")


def _update(momentum: float, rows: list[int], moments: Array, *statistics: Array) -> None:
    for row, running in zip(rows, statistics, strict=True):
        running[...] = (1 - momentum) * running + momentum * moments[row]


@explainable
def batch_norm(
    x: ArrayLike,
    mean: ArrayLike | None,
    var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    channels_last: bool = False,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array | Any:
    """``(x - mean) / sqrt(var + eps) * weight + bias``, with statistics for each channel.

    Parameters
    ----------
    x : array_like
        As for `group_norm`.
    mean, var : array_like
        ``(C,)``. In training they are updated in place, and may be None.
    training : bool
        Normalize with the mean and the biased variance of `x` itself, over all but the channels.
    momentum : float
        In training, the share of the batch's mean and unbiased variance in the new `mean` and `var`.
    weight, bias, eps, channels_last, post, dtype, out, workers
        As for `group_norm`.

    Returns
    -------
    ndarray
        As for `layer_norm`.

    See Also
    --------
    fold_batch_norm : Puts it into the weights of the convolution before it, where it costs nothing.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> fc.batch_norm([[3.0, 3]], [1.0, 0], [4.0, 1], eps=0)
    array([[1., 3.]])
    >>> mean = np.zeros(1)
    >>> fc.batch_norm([[10.0], [30]], mean, None, training=True, eps=0).ravel(), mean
    (array([-1.,  1.]), array([2.]))
    """
    x, factors = as_array("x", x), (optional("weight", weight), optional("bias", bias))
    options = {"channels_last": channels_last, "dtype": dtype, "workers": workers}
    if not checks.flag("training", training):
        arrays = x, as_array("mean", mean), as_array("var", var), *factors
        return run(_with_given, arrays, post, out, options | {"eps": eps})
    moments = _moments.run((x,), None, {"channels_last": channels_last, "eps": eps, "workers": workers})
    _check_running(moments.shape[1], momentum, mean=mean, var=var)
    y = run(_normalize, (x, moments, *factors), post, out, options)
    running: dict[int, Any] = {row: own for row, own in enumerate((mean, var)) if own is not None}
    if running and 0 not in x.shape:
        update = partial(_update, float(momentum), [*running])
        traced = [own for own in (moments, *running.values()) if isinstance(own, Traced)]
        if traced:
            traced[0].record_change(update, moments, *running.values())
        else:
            update(moments, *running.values())
    return y


differentiable(batch_norm, "x", "weight", "bias")
