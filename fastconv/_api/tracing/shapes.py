"""How NumPy's functions that only arrange elements are recorded."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from fastconv._api.tracing.functions import operand, records
from fastconv._api.tracing.sizes import TracedSize
from fastconv._api.tracing.tracer import Recorder, Tracer, refuse
from fastconv._core.sizes import Size
from fastconv._graph.ops import elementwise, shape
from fastconv._graph.ops.reduce import checked_axes
from fastconv._graph.values import Value


def _view(a: Tracer, value: Value) -> Tracer:
    return Tracer(a.recorder, value, a)


def _sizes(recorder: Recorder, given: Any) -> list[int]:
    """A shape, which may be one size."""
    is_one = (
        type(given) is TracedSize or np.ndim(given) == 0 if not isinstance(given, tuple | list) else False
    )
    return list(recorder.sizes([given] if is_one else list(given)))


def _only_c_order(order: str) -> None:
    if order != "C":
        refuse(f"order={order!r}", "transpose the array")


records(np.shape)(lambda recorder, a: a.shape)
records(np.ndim)(lambda recorder, a: a.ndim)
records(np.size)(lambda recorder, a, axis=None: a.size if axis is None else a.shape[axis])
records(np.copy, "copy")(lambda recorder, a, order="K": a.value)


@records(np.reshape)
def _reshape(recorder: Recorder, a: Tracer, /, shape: Any, order: str = "C") -> Tracer:
    _only_c_order(order)
    return _view(a, _reshaped(recorder.graph, a.value, _sizes(recorder, shape)))


_reshaped = shape.reshape


@records(np.transpose)
def _transpose(recorder: Recorder, a: Tracer, axes: Any = None) -> Tracer:
    return _view(a, shape.transpose(a.value, None if axes is None else _sizes(recorder, axes)))


records("reshape")(
    lambda recorder, a, *sizes, order="C": _reshape(
        recorder, a, sizes[0] if len(sizes) == 1 else sizes, order
    )
)
records(np.ravel, "ravel")(lambda recorder, a, order="C": _reshape(recorder, a, -1, order))
records("flatten")(lambda recorder, a, order="C": _reshape(recorder, a, -1, order).value)
records("transpose")(
    lambda recorder, a, *axes: _transpose(recorder, a, axes[0] if len(axes) == 1 else axes or None)
)


@records(np.swapaxes, "swapaxes")
def _swapaxes(recorder: Recorder, a: Tracer, axis1: int, axis2: int) -> Tracer:
    order, (i, j) = list(range(a.ndim)), (shape.axis_of(axis, a.ndim) for axis in (axis1, axis2))
    order[i], order[j] = j, i
    return _transpose(recorder, a, order)


@records(np.moveaxis)
def _moveaxis(recorder: Recorder, a: Tracer, source: Any, destination: Any) -> Tracer:
    """NumPy moves the axes of an empty array, whose sizes say which is which."""
    return _transpose(recorder, a, np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


@records(np.expand_dims)
def _expand_dims(recorder: Recorder, a: Tracer, axis: Any) -> Any:
    ndim = a.ndim + np.size(axis)
    new = checked_axes(axis, ndim)
    return a[tuple(None if i in new else slice(None) for i in range(ndim))]


@records(np.squeeze, "squeeze")
def _squeeze(recorder: Recorder, a: Tracer, axis: Any = None) -> Tracer:
    sizes = a.value.shape
    axes = [i for i, size in enumerate(sizes) if size == 1] if axis is None else checked_axes(axis, a.ndim)
    if any(sizes[i] != 1 for i in axes):
        raise ValueError(f"cannot squeeze axis {axis} out of shape {sizes}, since its size is not 1")
    return _view(a, shape.sliced(a.value, tuple(0 if i in axes else slice(None) for i in range(a.ndim))))


@records(np.flip)
def _flip(recorder: Recorder, m: Tracer, axis: Any = None) -> Any:
    axes = checked_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else None) for i in range(m.ndim))]


def broadcast(x: Value, sizes: Sequence[int]) -> Value:
    if any(size < 0 for size in sizes) or elementwise.broadcast_shape(sizes, x.shape) != tuple(sizes):
        raise ValueError(f"cannot broadcast an array of shape {x.shape} to shape {tuple(sizes)}")
    return x.broadcast_to(sizes)


@records(np.broadcast_to)
def _broadcast_to(recorder: Recorder, array: Tracer, shape: Any) -> Tracer:
    sizes = [size if type(size) is Size else int(size) for size in _sizes(recorder, shape)]
    return _view(array, broadcast(array.value, sizes))


@records(np.take, "take")
def _take(recorder: Recorder, a: Tracer, indices: Any, axis: int | None = None) -> Value:
    x = _reshape(recorder, a, -1).value if axis is None else a.value
    return shape.gather(recorder.graph, x, recorder.value(indices), axis or 0)


@records(np.concatenate)
def _concatenate(recorder: Recorder, arrays: Any, /, axis: int | None = 0) -> Value:
    values = [recorder.value(np.ravel(array) if axis is None else array) for array in arrays]
    return shape.concat(recorder.graph, values, axis or 0)


@records(np.stack)
def _stack(recorder: Recorder, arrays: Any, axis: int = 0) -> Value:
    return _concatenate(recorder, [np.expand_dims(array, axis) for array in arrays], axis)


def _split(
    is_even: bool, recorder: Recorder, ary: Tracer, indices_or_sections: Any, axis: int = 0
) -> list[Tracer]:
    axis, cuts = shape.axis_of(axis, ary.ndim), indices_or_sections
    if not hasattr(cuts, "__len__"):
        if (count := int(cuts)) <= 0:
            raise ValueError("the number of sections must be greater than 0")
        each, rest = ary.shape[axis] // count, ary.shape[axis] % count
        if is_even and rest:
            raise ValueError("array split does not result in an equal division")
        cuts = [i * each + min(i, rest) for i in range(1, count)]
    return [ary[(*[slice(None)] * axis, slice(*pair))] for pair in pairwise([None, *cuts, None])]


records(np.split)(partial(_split, True))
records(np.array_split)(partial(_split, False))


def _pairs(recorder: Recorder, given: Any, ndim: int, convert: Callable[[Any], Any]) -> list[tuple[Any, Any]]:
    """One for each axis, as `np.pad` broadcasts them."""
    flat: list[Any] = []

    def numbered(tree: Any) -> Any:
        if isinstance(tree, tuple | list) or (isinstance(tree, np.ndarray) and tree.ndim):
            return [numbered(item) for item in tree]
        flat.append(convert(tree))
        return len(flat) - 1

    return [(flat[before], flat[after]) for before, after in np.broadcast_to(numbered(given), (ndim, 2))]


@records(np.pad)
def _pad(
    recorder: Recorder, array: Tracer, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0
) -> Value:
    if mode not in shape.PAD_MODES:
        refuse(f"np.pad in mode {mode!r}", f"use one of {', '.join(shape.PAD_MODES)}")
    x, pads = array.value, _pairs(recorder, pad_width, array.ndim, recorder.sizes)
    if any(cells < 0 for pair in pads for cells in pair):
        raise ValueError(f"pad_width must not be negative, got {pads}")
    if not isinstance(constant_values, tuple | list) and not np.ndim(constant_values):
        return shape.pad(recorder.graph, x, pads, mode, operand(recorder, constant_values))
    for axis, cells in enumerate(_pairs(recorder, constant_values, array.ndim, partial(operand, recorder))):
        for side, cell in zip(((pads[axis][0], 0), (0, pads[axis][1])), cells, strict=True):
            x = shape.pad(
                recorder.graph, x, [side if i == axis else (0, 0) for i in range(array.ndim)], mode, cell
            )
    return x


@records(np.full_like)
def _full_like(recorder: Recorder, a: Tracer, fill_value: Any, dtype: Any = None) -> Value:
    own = a.dtype if dtype is None else dtype
    return shape.full(recorder.graph, a.value.shape, operand(recorder, fill_value), own)


records(np.zeros_like, np.empty_like)(lambda recorder, a, dtype=None: _full_like(recorder, a, 0, dtype))
records(np.ones_like)(lambda recorder, a, dtype=None: _full_like(recorder, a, 1, dtype))


@records(np.repeat, "repeat")
def _repeat(recorder: Recorder, a: Tracer, repeats: Any, axis: int | None = None) -> Value:
    a = _reshape(recorder, a, -1) if axis is None else a
    axis, sizes = shape.axis_of(axis or 0, a.ndim), list(a.value.shape)
    if type(repeats) is not TracedSize and np.ndim(repeats):
        return _take(recorder, a, np.repeat(np.arange(int(sizes[axis])), repeats), axis)
    times = recorder.sizes(repeats) if type(repeats) is TracedSize else int(repeats)
    spread = broadcast(
        _expand_dims(recorder, a, axis + 1).value, [*sizes[: axis + 1], times, *sizes[axis + 1 :]]
    )
    sizes[axis] *= times
    return shape.reshape(recorder.graph, spread, sizes)
