"""How NumPy's indexing and assignment are recorded."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from fastconv._api.tracing.functions import host_step, records
from fastconv._api.tracing.shapes import broadcast
from fastconv._api.tracing.sizes import pinned
from fastconv._api.tracing.tracer import Recorder, Tracer, is_weak, refuse
from fastconv._core.dtypes import INT64, Array
from fastconv._graph.graph import Graph
from fastconv._graph.ops import elementwise, shape
from fastconv._graph.values import TensorSpec, Value

_WHOLE = slice(None)


def _is_array(item: Any) -> bool:
    return isinstance(item, list | tuple | range | np.ndarray | Tracer)


def _items(recorder: Recorder, index: Any) -> list[Any]:
    """Sequences become arrays."""
    items = []
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, list | tuple | range):
            item = np.asarray(pinned(item), None if np.size(item) else np.intp)
        if isinstance(item, bool | np.bool_) or (_is_array(item) and item.dtype == bool and not item.ndim):
            refuse("True or False as an index", "use None")
        items.append(recorder.sizes(item))
    return items


def _row_of(a: Tracer, items: Sequence[Any]) -> tuple[int, int] | None:
    """The axis and the place, if the index is one int that counts from the start, and else takes all."""
    places = [i for i, item in enumerate(items) if type(item) is int and item >= 0]
    if len(places) != 1 or len(items) > a.ndim or sum(item is ... for item in items) > 1:
        return None
    (at,) = places
    if not all(
        item is ... or (type(item) is slice and item == _WHOLE) for item in [*items[:at], *items[at + 1 :]]
    ):
        return None
    axis = at + a.ndim - len(items) if ... in items[:at] else at
    return (axis, items[at]) if items[at] < a.shape[axis] else None


def _flat_places(like: Array, *indices: Array) -> Array:
    flat = np.zeros((), np.int64)
    for size, at in zip(like.shape, indices, strict=True):
        if at.size and not -size <= int(at.min()) <= int(at.max()) < size:
            worst = at.max() if int(at.max()) >= size else at.min()
            raise IndexError(f"index {worst} is out of bounds for an axis of size {size}")
        flat = flat * size + at.astype(np.int64) % max(size, 1)
    return flat


def _gathered(recorder: Recorder, x: Value, axes: list[int], indices: list[Value]) -> Value:
    """The indices broadcast together, and their dimensions take the place of the first of the axes."""
    graph, first = recorder.graph, axes[0]
    if len(axes) == 1:
        return shape.gather(graph, x, indices[0], first)
    if any(own.dtype.kind not in "iu" for own in indices):
        raise IndexError(f"indices must be integers, got {', '.join(str(own.dtype) for own in indices)}")
    try:
        spec = TensorSpec.dense(elementwise.broadcast_shape(*(own.shape for own in indices)), INT64)
    except ValueError as error:
        raise IndexError(f"the index arrays do not match: {error}") from None
    sizes, later = [x.shape[i] for i in axes], [i for i in range(first, len(x.shape)) if i not in axes]
    flat = host_step(recorder, _flat_places, spec, Value.number(0).broadcast_to(sizes), *indices)
    joined = (*x.shape[:first], prod(sizes), *(x.shape[i] for i in later))
    x = shape.reshape(graph, shape.transpose(x, [*range(first), *axes, *later]), joined)
    return shape.gather(graph, x, flat, first)


def _picked(recorder: Recorder, x: Value, given: Sequence[Any]) -> Value:
    """``x[given]``, where some items are arrays."""
    items, arrays = list[Any](), list[tuple[int, Value, int | None]]()
    for item in given:
        if not _is_array(item):
            items.append(item)
            continue
        if item.dtype == bool and type(item) is Tracer:
            refuse(
                "indexing with a mask, whose result's shape follows the values",
                "use np.where, or where= in a sum or mean",
            )
        for own, size in (
            zip(item.nonzero(), item.shape, strict=True) if item.dtype == bool else [(item, None)]
        ):
            arrays.append((len(items), recorder.value(own), size))
            items.append(_WHOLE)
    x, axes = shape.sliced(x, tuple(items)), []
    spans = [item is None or isinstance(item, slice) for item in items]
    for at, _, size in arrays:
        axes.append(len(x.shape) - sum(spans[at:]) if ... in items[:at] else sum(spans[:at]))
        if size is not None and size != x.shape[axes[-1]]:
            raise IndexError(f"a mask of {size} values does not match an axis of size {x.shape[axes[-1]]}")
    y = _gathered(recorder, x, axes, [own for _, own, _ in arrays])
    places = [i for i, item in enumerate(given) if not (item is None or item is ... or type(item) is slice)]
    if places[-1] - places[0] < len(places):
        return y
    # NumPy puts the indexed axes first if a slice lies between them.
    end = axes[0] + len(y.shape) - len(x.shape) + len(axes)
    return shape.transpose(y, [*range(axes[0], end), *range(axes[0]), *range(end, len(y.shape))])


@records("getitem")
def _getitem(recorder: Recorder, a: Tracer, index: Any) -> Any:
    items = _items(recorder, index)
    if any(map(_is_array, items)):
        return _picked(recorder, a.value, items)
    row = _row_of(a, items) if a.rows else None
    value = a.row(*row) if row else shape.sliced(a.value, tuple(items))
    return Tracer(recorder, value, a) if value.shape or ... in items else value


def _fitted(source: Value, sizes: Sequence[int]) -> Value:
    while len(source.shape) > len(sizes) and source.shape[0] == 1:
        source = shape.sliced(source, 0)
    return broadcast(source, sizes)


def _numbered(graph: Graph, like: Value, start: int = 0) -> Value:
    return shape.reshape(graph, shape.arange(graph, start, prod(like.shape)), like.shape)


def _put(cells: Array, places: Array, others: Array) -> Array:
    result = cells.copy()
    result.put(places, others)
    return result


def _scattered(recorder: Recorder, x: Value, items: Sequence[Any], source: Value) -> Value:
    """As a gather from both arrays. The assignment itself is made on the numbers of their elements."""
    graph, cells = recorder.graph, _numbered(recorder.graph, x)
    places = _picked(recorder, cells, items)
    others = _fitted(_numbered(graph, source, prod(x.shape)), places.shape)
    origins = host_step(recorder, _put, TensorSpec.dense(x.shape, INT64), cells, places, others)
    both = shape.concat(graph, [shape.reshape(graph, own, [prod(own.shape)]) for own in (x, source)], 0)
    return shape.gather(graph, both, origins, 0)


@records("setitem")
def _setitem(recorder: Recorder, a: Tracer, index: Any, given: Any) -> None:
    graph, items = recorder.graph, _items(recorder, index)
    recorder.target(a)
    source = recorder.value(np.array(pinned(given), a.dtype) if is_weak(given) else given)
    source = elementwise.cast(graph, source, a.dtype)
    if row := _row_of(a, items):
        sizes = [size for axis, size in enumerate(recorder.sizes(a.shape)) if axis != row[0]]
        a.set_row(*row, _fitted(source, sizes))
    elif not any(map(_is_array, items)):
        y = shape.copy(graph, a.value)
        part = shape.sliced(y, tuple(items))
        shape.copy(graph, _fitted(source, part.shape), out=part)
        a.value = y
    elif (
        getattr(index, "dtype", None) == np.bool_
        and index.shape == a.shape[: index.ndim]
        and not source.shape
    ):
        mask = recorder.value(index).placed(range(index.ndim), a.ndim)
        a.value = elementwise.where(graph, mask, source, a.value)
    else:
        a.value = _scattered(recorder, a.value, items, source)


def _along_axis(recorder: Recorder, a: Tracer, indices: Any, axis: int) -> tuple[Any, ...]:
    if np.ndim(indices) != a.ndim:
        raise ValueError(f"indices must have the {a.ndim} dimensions of the array, got shape {indices.shape}")
    if indices.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, got {indices.dtype}")
    axis = shape.axis_of(axis, a.ndim)
    return tuple(
        indices if i == axis else Tracer(recorder, shape.arange(recorder.graph, 0, size).placed([i], a.ndim))
        for i, size in enumerate(a.value.shape)
    )


@records(np.take_along_axis)
def _take_along_axis(recorder: Recorder, arr: Any, indices: Any, axis: int | None = -1) -> Any:
    a = Tracer(recorder, recorder.value(np.ravel(arr) if axis is None else arr))
    return a[_along_axis(recorder, a, indices, axis or 0)]


@records(np.put_along_axis)
def _put_along_axis(recorder: Recorder, arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    if axis is None:
        refuse("np.put_along_axis without an axis", "reshape the array")
    arr[_along_axis(recorder, recorder.target(arr), indices, axis)] = values
