"""`conv_backward_data` and `conv_backward_weights`."""

from collections.abc import Sequence
from typing import Any, cast

from numpy.typing import ArrayLike, DTypeLike

from fastconv._api.explain import explainable
from fastconv._api.inputs import as_operand, as_out, as_real_operand, as_weight
from fastconv._core.dtypes import Array
from fastconv._core.quantized import Quantized
from fastconv._core.sizes import LIMIT
from fastconv._graph.graph import Graph
from fastconv._graph.ops.conv_grad import (
    BackwardData,
    BackwardWeights,
    quantized_data_gradient,
    weight_gradients,
)
from fastconv._graph.ops.geometry import Options
from fastconv._graph.ops.window import Padding, PerAxis, shape_argument
from fastconv._graph.values import Value
from fastconv._kernels.calls.frame import Shape
from fastconv._planner.cache import compiled

#: The options of the forward call, and then those of the gradient's own.
_SHARED: tuple[str, ...] = ("stride", "padding", "dilation", "groups", "padding_mode", "channels_last")
_SHARED += ("dtype", "method", "workers")


def _shape(name: str, value: Any) -> tuple[int, ...]:
    if type(value) is not tuple or set(map(type, value)) != {int} or min(value) < 0:
        value = shape_argument(name, value)
    return Shape(value) if max(value, default=0) < LIMIT else value


@compiled
def _data(graph: Graph, dy: Any, w: Any, x_shape: tuple[int, ...], **options: Any) -> Value:
    op = options.pop("dtype"), options.pop("method"), options.pop("workers")
    backward = BackwardData(Options.of(w.shape, **options), x_shape, *op)
    return quantized_data_gradient(graph, backward, dy, w, graph.out)


@compiled
def _weights(graph: Graph, x: Value, dy: Value, w_shape: tuple[int, ...], **options: Any) -> Sequence[Value]:
    op = options.pop("dtype"), options.pop("method"), options.pop("workers")
    return weight_gradients(graph, BackwardWeights(Options.of(w_shape, **options), *op), x, dy)


@explainable
def conv_backward_data(
    dy: ArrayLike | Quantized,
    w: ArrayLike | Quantized,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> Array:
    """The gradient of `conv` with respect to its input.

    Parameters
    ----------
    dy : array_like
        The gradient of the result of `conv`.
    w : array_like
        ``(K, C // groups, *kernel)``. If `dy` and `w` are both `Quantized`, `w` with one scale or with
        ``axis=1``, and the padding is zeros, the sums are made in integers. Otherwise real values are used.
    x_shape : sequence of int
        The shape of the input. With a stride, several shapes give the same result.
    stride, padding, dilation, groups, padding_mode, channels_last
        Those of the forward call.
    dtype, out, method, workers
        As for `conv`.

    Returns
    -------
    ndarray
        Of shape `x_shape`, in the memory order of `dy`.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.conv_backward_data([[1.0, 2]], [[[1.0, 10]]], (1, 3))
    array([[ 1., 12., 20.]])
    """
    values = stride, padding, dilation, groups, padding_mode, channels_last, dtype, method, workers
    arguments = as_operand("dy", dy), as_weight(w), _shape("x_shape", x_shape)
    dx = _data.run(arguments, target := as_out(out), dict(zip(_SHARED, values, strict=True)))
    return cast(Array, dx if target is out else out)


@explainable
def conv_backward_weights(
    x: ArrayLike,
    dy: ArrayLike,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    channels_last: bool = False,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    workers: int | None = None,
) -> tuple[Array, Array]:
    """The gradients of `conv` with respect to its weights and its bias, from one pass.

    Parameters
    ----------
    x : array_like
        The input of `conv`.
    dy : array_like
        The gradient of its result.
    w_shape : sequence of int
        ``(K, C // groups, *kernel)``.
    stride, padding, dilation, groups, padding_mode, channels_last
        Those of the forward call.
    dtype, method, workers
        As for `conv`.

    Returns
    -------
    dw, dbias : ndarray
        Of shapes `w_shape` and ``(K,)``.

    Notes
    -----
    Blocks of the batch are summed into at most 16 partials, which are added in a fixed order: the
    bits do not depend on `workers`. `explain` gives the size of that workspace.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.conv_backward_weights([[1.0, 2, 3]], [[1.0, 10]], (1, 1, 2))
    (array([[[21., 32.]]]), array([11.]))
    """
    values = stride, padding, dilation, groups, padding_mode, channels_last, dtype, method, workers
    arguments = as_real_operand("x", x), as_real_operand("dy", dy), _shape("w_shape", w_shape)
    return cast("tuple[Array, Array]", _weights.run(arguments, None, dict(zip(_SHARED, values, strict=True))))
