"""The three passes on Dask arrays."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection, tokenize
from numpy.typing import DTypeLike

import fastconv as fc
from fastconv._api.inputs import as_array
from fastconv._core import settings
from fastconv.interop.dask._axes import Axis, Chunks, axes_of
from fastconv.interop.dask._graph import Array, Blocks, Graph, Key, Tiling, array_of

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
        self.options = deepcopy(options)
        # Unlike `get_config`, these leave the instruction set to each worker, unless one was set.
        self.settings = {name: getattr(settings.current(), name) for name in settings.get_config()}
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

    def tiling(self, x_chunks: Sequence[Chunks], y_chunks: Sequence[Chunks]) -> Tiling:
        return Tiling(self.axes, x_chunks, self._with_channels(list(y_chunks), self.axes[self.channel].size))

    def name(self, function: str, *arguments: Any) -> str:
        """Dask takes arrays of one name for the same array, so it covers all that can change a value."""
        return f"{function}-{tokenize(*arguments, self.options, self.settings)}"

    def on(self, tiling: Tiling, function: Callable[..., Any], **more: Any) -> Callable[..., Any]:
        """The function, with the options for one window and the settings of the call."""
        options = {**self.options, "padding": tiling.padding()[self.spatial], **more}
        return partial(_under, self.settings, function, **options)

    def cast(self, sums: Any, dtype: Any) -> Any:
        if sums.dtype == dtype:
            return sums
        exact = {**self.settings, "float32_math": "float32", "tune": False}
        rounded = partial(_under, exact, _rounded, dtype=dtype)
        name = self.name("cast", sums, dtype)
        return sums.map_blocks(rounded, name=name, meta=np.empty((0,) * sums.ndim, dtype))


def _under(config: dict[str, Any], function: Callable[..., Any], /, *arrays: Array, **options: Any) -> Any:
    with fc.config_context(**config):
        return function(*arrays, **options)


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
    """One chunk. What is not lazy is copied, since the caller may change it before it is computed."""
    return _lazy(name, value if is_dask_collection(value) else as_array(name, value).copy()).rechunk(-1)


def _only_key(array: Any) -> Key:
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

    The weights, the operands of `post` and the settings are taken as they are now.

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
        With about one chunk for each of `x`'s, and all channels in each. Regular chunks stay regular.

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
    post, tiling = deepcopy(post), call.tiling(x.chunks, chunks)
    function = call.on(tiling, fc.conv, post=post, dtype=dtype)
    fill = partial(_forward_tasks, function, tiling, Blocks.of(x), list(map(_only_key, weights)))
    return array_of(Blocks(call.name("conv", x, weights, post, dtype), chunks, dtype), fill, x, *weights)


def _forward_tasks(
    function: Callable[..., Any], tiling: Tiling, x: Blocks, weights: list[Key], graph: Graph
) -> None:
    for index, window in tiling.windows():
        graph.gather(index, function, x, window, *weights)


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
    tiling = call.tiling(call.x_chunks(dy.chunks), dy.chunks)
    function = call.on(tiling, fc.conv_backward_data, dtype=sums)
    dx = Blocks(call.name("conv_backward_data", dy, w, tuple(x_shape), sums), tiling.x_chunks, sums)
    fill = partial(_data_tasks, function, tiling, dy.name, _only_key(w))
    return call.cast(array_of(dx, fill, dy, w), dtype)


def _data_tasks(function: Callable[..., Any], tiling: Tiling, dy: str, w: Key, graph: Graph) -> None:
    blocks = []
    for index, window in tiling.windows():
        shape, key = tuple(reach.size for reach in window), (f"window-{graph.result.name}", *index)
        graph.tasks[key] = (partial(function, x_shape=shape), (dy, *index), w)
        blocks.append((key, window))
    graph.scatter(blocks)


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
    tiling, count = call.tiling(x.chunks, dy.chunks), prod(w_shape)
    function = partial(_in_one_row, call.on(tiling, fc.conv_backward_weights, w_shape=w_shape, dtype=sums))
    chunks = [*((1,) * blocks for blocks in dy.numblocks), (count + w_shape[0],)]
    rows = Blocks(call.name("conv_backward_weights", x, dy, w_shape, sums), chunks, sums)
    parts = array_of(rows, partial(_weights_tasks, function, tiling, Blocks.of(x), dy.name), x, dy)
    total = call.cast(parts.sum(tuple(range(dy.ndim)), split_every=8), dtype)
    return total[:count].reshape(w_shape), total[count:]


def _weights_tasks(function: Callable[..., Any], tiling: Tiling, x: Blocks, dy: str, graph: Graph) -> None:
    for index, window in tiling.windows():
        graph.gather((*index, 0), function, x, window, (dy, *index))


def _in_one_row(gradients: Callable[..., tuple[Array, Array]], x: Array, dy: Array) -> Array:
    dw, dbias = gradients(x, dy)
    return np.concatenate([dw.ravel(), dbias]).reshape(*(1,) * dy.ndim, -1)
