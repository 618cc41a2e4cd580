"""The three passes on Dask arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from numpy.typing import DTypeLike

import fastconv as fc
from fastconv.interop.dask._axes import Axis, Chunks, Reach, axes_of
from fastconv.interop.dask._graph import Array, Graph, windows

_DEFAULTS = {
    "stride": 1,
    "padding": 0,
    "dilation": 1,
    "groups": 1,
    "padding_mode": "zeros",
    "channels_last": False,
    "method": "auto",
}


class _Call:
    """What the three passes share: the axes of the forward call, in the order of x's own."""

    def __init__(self, x_shape: Sequence[int], w_shape: Sequence[int], options: dict[str, Any]) -> None:
        self.options = options
        rank, last = len(w_shape) - 2, options["channels_last"]
        first = len(x_shape) - rank - last
        self.spatial, self.channel = slice(first, first + rank), len(x_shape) - 1 if last else first - 1
        self.axes = [Axis(int(size)) for size in x_shape]
        self.axes[self.spatial] = axes_of(x_shape[self.spatial], w_shape[2:], options)
        self.outputs = int(w_shape[0])

    def _with_channels(self, chunks: list[Chunks], channels: int) -> list[Chunks]:
        chunks[self.channel] = (channels,)
        return chunks

    def y_chunks(self, x_chunks: Sequence[Chunks]) -> list[Chunks]:
        return self._with_channels(list(map(Axis.output_chunks, self.axes, x_chunks)), self.outputs)

    def x_chunks(self, y_chunks: Sequence[Chunks]) -> list[Chunks]:
        return self._with_channels(
            list(map(Axis.input_chunks, self.axes, y_chunks)), self.axes[self.channel].size
        )

    def tidied(self, dy: Any) -> list[Chunks]:
        """The chunks of `dy`, with no empty one and whole channels."""
        return self._with_channels([tuple(filter(None, sizes)) or (0,) for sizes in dy.chunks], self.outputs)

    def windows(self, x_chunks: Sequence[Chunks], y_chunks: Sequence[Chunks]) -> Any:
        y_chunks = self._with_channels(list(y_chunks), self.axes[self.channel].size)
        return windows(list(map(Axis.reaches, self.axes, x_chunks, y_chunks)))

    def on(self, window: Sequence[Reach], function: Callable[..., Any], **more: Any) -> Callable[..., Any]:
        """The function, with the options for one window."""
        padding = tuple(reach.padding for reach in window[self.spatial])
        return partial(function, **{**self.options, "padding": padding, **more})


def _lazy(name: str, value: Any) -> Any:
    if isinstance(getattr(value, "_meta", value), np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; fill it first")
    if value is None:
        raise TypeError(f"{name} must be an array, got None")
    array = da.asarray(value)
    if np.isnan(array.size):
        raise ValueError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first")
    return array


def _whole(name: str, value: Any) -> Any:
    return _lazy(name, value).rechunk(-1)


def _only_key(array: Any) -> tuple[Any, ...]:
    return (array.name, *(0,) * array.ndim)


def _stand_in(array: Any, shape: Sequence[int] | None = None) -> Array:
    """Zeros that take no memory."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape if shape is None else shape)


def _options(function: str, given: dict[str, Any], workers: int | None) -> dict[str, Any]:
    for name in given.keys() - _DEFAULTS.keys():
        raise TypeError(f"{function} takes no argument {name!r} on Dask arrays")
    return {**_DEFAULTS, **given, "workers": workers}


def _types(dtype: Any, first: Any, second: Any) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """The type of a result, and the type in which parts of it are added."""
    tiny = [_stand_in(array, (1, 1, 1)) for array in (first, second)]
    result = fc.conv(tiny[0], tiny[1], dtype=dtype).dtype
    sums = fc.conv(tiny[0], tiny[1]).dtype if result.kind in "iu" else result
    return result, np.dtype(np.float64 if sums.itemsize == 8 else np.float32)


def _rounded(sums: Array, dtype: Any) -> Array:
    """Cast as fastconv does: integers are rounded and saturated."""
    return fc.conv(
        sums.reshape(1, -1), np.ones((1, 1, 1), sums.dtype), padding="same", dtype=dtype, workers=1
    ).reshape(sums.shape)


def _cast(sums: Any, dtype: Any) -> Any:
    if sums.dtype == dtype:
        return sums
    return sums.map_blocks(partial(_rounded, dtype=dtype), meta=np.empty((0,) * sums.ndim, dtype))


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    post: Any = None,
    dtype: DTypeLike | None = None,
    workers: int | None = 1,
    **options: Any,
) -> Any:
    """`fastconv.conv`, chunk by chunk. Nothing is computed yet.

    Parameters
    ----------
    x : dask.array.Array or array_like
        With any chunks, even ones smaller than the kernel.
    w, bias : dask.array.Array or array_like
        Each task gets the whole of them.
    post : op, str or list of them, optional
        Ops that are the same at every position: any operand is a scalar, or has one value per channel.
    workers : int or None
        The threads of each task. Dask runs tasks side by side, so the default is 1.
    dtype, **options
        As for `fastconv.conv`, less `out`.

    Returns
    -------
    dask.array.Array
        With about one chunk for each of `x`'s, and all channels in each.

    Examples
    --------
    >>> import dask.array as da
    >>> from fastconv.interop.dask import conv
    >>> y = conv(da.arange(1.0, 7, chunks=2)[None], [[[1.0, 10]]], padding="same")
    >>> y.chunks, y.compute()
    (((1,), (2, 2, 2)), array([[21., 32., 43., 54., 65.,  6.]]))
    """
    options = _options("conv", options, workers)
    x, weights = _lazy("x", x), [_whole("w", w), *([] if bias is None else [_whole("bias", bias)])]
    stand_ins: list[Any] = list(map(_stand_in, (x, *weights)))
    fc.explain(fc.conv, *stand_ins, post=post, dtype=dtype, **options)
    call = _Call(x.shape, weights[0].shape, options)
    dtype, chunks = _types(dtype, x, weights[0])[0], call.y_chunks(x.chunks)
    if post is not None:
        _check_post(post, call, x.ndim, dtype)
    graph = Graph(f"conv-{tokenize(x, weights, post, dtype, options)}")
    for index, window in call.windows(x.chunks, chunks):
        graph.gather(
            index, call.on(window, fc.conv, post=post, dtype=dtype), x, window, *map(_only_key, weights)
        )
    return graph.array(chunks, dtype, x, *weights)


def _check_post(post: Any, call: _Call, ndim: int, dtype: Any) -> None:
    """Try the ops on one pixel, against which no operand that varies with position can be broadcast."""
    w = np.ones((call.outputs, 1, *(1,) * len(call.axes[call.spatial])))
    try:
        y = fc.conv(
            np.ones((1,) * ndim), w, post=post, dtype=dtype, channels_last=call.options["channels_last"]
        )
    except ValueError as error:
        raise ValueError(
            "post may only have operands that are scalars or have one value per channel; "
            "apply any other to the result, with Dask's own arithmetic"
        ) from error
    if not isinstance(y, np.ndarray):
        raise TypeError("post cannot quantize a Dask array; pass an integer dtype, after ops.linear")


def conv_backward_data(
    dy: Any,
    w: Any,
    x_shape: Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    workers: int | None = 1,
    **options: Any,
) -> Any:
    """`fastconv.conv_backward_data`, chunk by chunk. Nothing is computed yet.

    Parameters
    ----------
    dy : dask.array.Array or array_like
        With any chunks.
    x_shape : sequence of int
        The shape of the input.
    w, dtype, workers, **options
        As for `conv`.

    Returns
    -------
    dask.array.Array
        With about one chunk for each of `dy`'s.
    """
    options, dy, w = _options("conv_backward_data", options, workers), _lazy("dy", dy), _whole("w", w)
    fc.explain(fc.conv_backward_data, _stand_in(dy), _stand_in(w), x_shape, dtype=dtype, **options)
    call, (dtype, sums) = _Call(x_shape, w.shape, options), _types(dtype, dy, w)
    dy = dy.rechunk(tuple(call.tidied(dy)))
    chunks, blocks = call.x_chunks(dy.chunks), []
    graph = Graph(f"conv_backward_data-{tokenize(dy, w, tuple(x_shape), sums, options)}")
    for index, window in call.windows(chunks, dy.chunks):
        shape, key = tuple(reach.size for reach in window), (f"window-{graph.name}", *index)
        function = call.on(window, fc.conv_backward_data, x_shape=shape, dtype=sums)
        graph.tasks[key] = (function, (dy.name, *index), _only_key(w))
        blocks.append((key, window))
    graph.scatter(blocks, chunks, sums)
    return _cast(graph.array(chunks, sums, dy, w), dtype)


def conv_backward_weights(
    x: Any,
    dy: Any,
    w_shape: Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    workers: int | None = 1,
    **options: Any,
) -> tuple[Any, Any]:
    """`fastconv.conv_backward_weights`, chunk by chunk. The chunks' gradients are added in a tree.

    Parameters
    ----------
    x, dy : dask.array.Array or array_like
        They need not be chunked alike.
    w_shape : sequence of int
        ``(K, C // groups, *kernel)``.
    dtype, workers, **options
        As for `conv`.

    Returns
    -------
    dw, dbias : dask.array.Array
        They share their work: compute them together, with `dask.compute`.
    """
    options, x, dy = _options("conv_backward_weights", options, workers), _lazy("x", x), _lazy("dy", dy)
    fc.explain(fc.conv_backward_weights, _stand_in(x), _stand_in(dy), w_shape, dtype=dtype, **options)
    w_shape = tuple(map(int, w_shape))
    call, (dtype, sums) = _Call(x.shape, w_shape, options), _types(dtype, x, dy)
    dy = dy.rechunk(tuple(map(partial(max, key=len), call.tidied(dy), call.y_chunks(x.chunks))))
    graph = Graph(f"conv_backward_weights-{tokenize(x, dy, w_shape, sums, options)}")
    for index, window in call.windows(x.chunks, dy.chunks):
        gradients = call.on(window, fc.conv_backward_weights, w_shape=w_shape, dtype=sums)
        graph.gather((*index, 0), partial(_in_one_row, gradients), x, window, (dy.name, *index))
    count = prod(w_shape)
    chunks = [*((1,) * blocks for blocks in dy.numblocks), (count + w_shape[0],)]
    total = _cast(graph.array(chunks, sums, x, dy).sum(tuple(range(dy.ndim)), split_every=8), dtype)
    return total[:count].reshape(w_shape), total[count:]


def _in_one_row(gradients: Callable[..., tuple[Array, Array]], x: Array, dy: Array) -> Array:
    dw, dbias = gradients(x, dy)
    return np.concatenate([dw.ravel(), dbias]).reshape(*(1,) * dy.ndim, -1)
