"""Views, which add no node, and the ops that move elements of any type exactly. Sizes may be symbolic."""

import operator
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from fastconv._core import checks
from fastconv._core.dtypes import INT64, DType
from fastconv._core.problem import MoveProblem
from fastconv._core.sizes import Size, peek, peeked
from fastconv._graph.graph import Graph, Inferred
from fastconv._graph.ops import elementwise
from fastconv._graph.ops.elementwise import Elementwise, exact_real, slowest_first
from fastconv._graph.values import TensorSpec, Value

PAD_MODES = ("constant", "reflect", "edge", "wrap", "symmetric")


def axis_of(axis: int, ndim: int) -> int:
    """Counted from 0."""
    if not -ndim <= (axis := operator.index(axis)) < ndim:
        raise np.exceptions.AxisError(axis, ndim)
    return axis % ndim


def _size(given: Any) -> int:
    return cast(int, given) if type(given) is Size else operator.index(given)


def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    ndim = len(x.shape)
    order = range(ndim)[::-1] if axes is None else [axis_of(axis, ndim) for axis in axes]
    if sorted(order) != list(range(ndim)):
        raise ValueError(f"axes {tuple(axes or ())} are no permutation of the dimensions of shape {x.shape}")
    return x.view([x.shape[i] for i in order], [x.spec.strides[i] for i in order])


def inverse_order(order: Sequence[int]) -> list[int]:
    """The axes that undo a `transpose`."""
    return sorted(range(len(order)), key=order.__getitem__)


def _slice_range(index: slice, size: int) -> tuple[int, int, int]:
    """The start, the count and the step."""
    step = 1 if index.step is None else operator.index(index.step)
    if not step:
        raise ValueError("slice step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: int) -> int:
        if given is None:
            return default
        at = _size(given)
        if at < 0:
            return at + size if size >= low - at else low
        return at if at <= high else high

    start, stop = bound(index.start, low if step > 0 else high), bound(index.stop, high if step > 0 else low)
    span = stop - start if step > 0 else start - stop
    if span <= 0:
        return 0, 0, 1
    if abs(step) > 1 and span <= abs(step):
        return start, 1, 1
    return start, (span + (abs(step) - 1)) // abs(step), step


def sliced(x: Value, index: Any) -> Value:
    """``x[index]`` for slices, ints, None and an ellipsis."""
    items = list(index) if isinstance(index, tuple | list) else [index]
    taken = sum(item is not None and item is not ... for item in items)
    ellipses = [i for i, item in enumerate(items) if item is ...]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if taken > len(x.shape):
        raise IndexError(
            f"too many indices: the array has {len(x.shape)} dimensions, but {taken} were indexed"
        )
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (len(x.shape) - taken)
    dimensions, shape, strides, offset = enumerate(zip(*x.spec[:2], strict=True)), [], [], 0
    for item in items:
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        axis, (size, stride) = next(dimensions)
        if isinstance(item, slice):
            is_whole = item.start is None and item.stop is None and item.step is None
            start, count, step = (0, size, 1) if is_whole else _slice_range(item, size)
            shape.append(count)
            strides.append(stride * step)
        else:
            start = _size(item)
            if not (size >= -start if start < 0 else start < size):
                raise out_of_bounds(start, axis, size)
            start = start + size if start < 0 else start
        offset += start * stride
    return x.view(shape, strides, offset)


def out_of_bounds(index: int, axis: int, size: int) -> IndexError:
    return IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")


def _resolved(old: Sequence[int], shape: Sequence[int]) -> list[int]:
    """With the size that -1 stands for."""
    new = [_size(size) for size in shape]
    unknown = [i for i, size in enumerate(new) if size < 0]
    if len(unknown) == 1 and new[unknown[0]] == -1:
        left, known = list(old), []
        for size in (size for i, size in enumerate(new) if i != unknown[0]):  # a size cancels itself
            twins = [i for i, own in enumerate(left) if own is size]
            if twins and size > 0:
                del left[twins[0]]
            else:
                known.append(size)
        if prod(known) > 0:
            new[unknown.pop()] = prod(left) // prod(known)
    if unknown or prod(peeked(tuple(new))) != prod(peeked(tuple(old))):
        if not unknown:
            bool(prod(new) == prod(old))  # a caller may catch the error
        raise ValueError(f"cannot reshape an array of shape {tuple(old)} into shape {tuple(shape)}")
    return new


def _groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new dimensions that have as many elements. Sizes of 1 are in none."""
    olds, news = (iter([i for i, size in enumerate(shape) if size != 1]) for shape in (old, new))
    groups = []
    for first in olds:
        own, theirs = [first], [next(news)]
        have, want = old[first], new[theirs[0]]
        while peek(have) != peek(want):
            if peek(have) < peek(want):
                own.append(next(olds))
                have *= old[own[-1]]
            else:
                theirs.append(next(news))
                want *= new[theirs[-1]]
        bool(have == want)  # holds the program to the sizes with these groups
        groups.append((own, theirs))
    return groups


def reshape(graph: Graph, x: Value, shape: Sequence[int], workers: object = None) -> Value:
    """A view if strides can say it. A copy keeps as much of x's memory order as the new shape allows."""
    old, new = x.shape, _resolved(x.shape, shape)
    if x.spec.is_empty:
        bool(0 in new)
        return x.view(new, TensorSpec.dense(new, x.dtype).strides)
    groups, steps = _groups(old, new), x.spec.strides
    if not all(steps[i] == steps[j] * old[j] for own, _ in groups for i, j in pairwise(own)):
        ranks = slowest_first(x.spec)
        order = [
            i for own, _ in sorted(groups, key=lambda group: min(map(ranks.index, group[0]))) for i in own
        ]
        x = copy(graph, x, [i for i in ranks if i not in order] + order, workers=workers)
    strides = [0] * len(new)
    for own, theirs in groups:
        step = x.spec.strides[own[-1]]
        for i in reversed(theirs):
            strides[i], step = step, step * new[i] if i != theirs[0] else 0
    return x.view(new, strides)


def copy(
    graph: Graph,
    x: Value,
    order: Sequence[int] | None = None,
    out: Value | None = None,
    workers: object = None,
) -> Value:
    """`order` lists the dimensions from the slowest in memory; by default it is x's. `out` has x's type.

    The node is an `Elementwise` without instructions.
    """
    if out is None and order is not None:
        out = Value.new(TensorSpec.dense(x.shape, x.dtype, order))
    elif out is not None:
        if out.dtype != x.dtype:
            raise TypeError(f"out has type {out.dtype} but the result has type {x.dtype}")
        if out.memory.slot is not None:
            out.spec.check_out(x.shape)
    return graph.add(Elementwise(x.dtype, workers, real=exact_real(x.dtype)), x, out=out).outputs[0]


def full(graph: Graph, shape: Sequence[int], value: Any, dtype: DType, workers: object = None) -> Value:
    """In C order. `value` is a number, a symbolic size, or a `Value` that broadcasts."""
    sizes = tuple(map(_size, shape))
    if any(size < 0 for size in sizes):
        raise ValueError(f"negative dimensions are not allowed, got {sizes}")
    cell = _cell(graph, value, np.dtype(dtype))
    if elementwise.broadcast_shape(sizes, cell.shape) != sizes:
        raise ValueError(f"cannot fill shape {sizes} with a value of shape {cell.shape}")
    return copy(graph, cell.broadcast_to(sizes), range(len(sizes)), workers=workers)


def _cell(graph: Graph, value: Any, dtype: DType) -> Value:
    if type(value) is Size:
        value = sliced(arange(graph, cast(int, value), 1), 0)
    if isinstance(value, Value):
        return elementwise.cast(graph, value, dtype)
    return Value.of(np.full(np.shape(value), value, dtype))


def concat(graph: Graph, values: Sequence[Value], axis: int, workers: object = None) -> Value:
    """Of the type that NumPy promotes to, in the order of the part with the most dimensions above 1."""
    if not values:
        raise ValueError("need at least one array to concatenate")
    first, axis = values[0].shape, axis_of(axis, len(values[0].shape))
    for value in values:
        shape = value.shape
        if len(shape) != len(first) or any(shape[i] != first[i] for i in range(len(first)) if i != axis):
            raise ValueError(f"cannot concatenate shapes {first} and {shape} along axis {axis}")
    dtype = np.result_type(*(value.dtype for value in values))
    like = max(
        values, key=lambda v: (sum(size > 1 for size in v.shape), not v.is_constant, v.memory.slot is None)
    )
    shape = (*first[:axis], sum(value.shape[axis] for value in values), *first[axis + 1 :])
    y, start = Value.new(TensorSpec.dense(shape, dtype, slowest_first(like.spec))), 0
    for value in values:
        if count := value.shape[axis]:
            part = elementwise.cast(graph, value, dtype, workers)
            copy(graph, part, out=y.sliced(axis, start, count), workers=workers)
            start += count
    return y


def _moved(kind: str, y: TensorSpec) -> Inferred:
    return Inferred((y,), MoveProblem(kind, prod(y.shape) or 1, exact_real(y.dtype)), b"", y.is_empty)


class Pad(NamedTuple):
    """Its inputs are x and, in constant mode, the value in its type. It has no post-ops."""

    pads: tuple[tuple[int, int], ...]  #: before and after each dimension; none is negative
    mode: str
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x = cast(TensorSpec, inputs[0])
        shape = [before + size + after for size, (before, after) in zip(x.shape, self.pads, strict=True)]
        return _moved("pad", out or TensorSpec.dense(shape, x.dtype, slowest_first(x)))


def pad(
    graph: Graph,
    x: Value,
    pads: Sequence[Sequence[int]],
    mode: str = "constant",
    value: Any = 0,
    workers: object = None,
) -> Value:
    """`np.pad` with a (before, after) pair for each dimension. Negative pads crop first.

    `value` is a number, or a `Value` of one element.
    """
    checks.choice("mode", mode, PAD_MODES)
    if len(pads) != len(x.shape):
        raise ValueError(f"pads has {len(pads)} pairs, but x has shape {x.shape}")
    grown = []
    for axis, pair in enumerate(pads):
        (before, after), size = map(_size, pair), x.shape[axis]
        if before < 0 or after < 0:
            if before + size + after < 0:
                raise ValueError(f"pads {(before, after)} crop more than the {size} cells of axis {axis}")
            length, start = before + size + after, min(max(-before, 0), size)
            x = x.sliced(axis, start, count := max(size - start + min(after, 0), 0))
            before = min(max(before, 0), length)
            after = length - before - count
        if mode != "constant" and (before or after) and not x.shape[axis]:
            raise ValueError(f"cannot extend the empty axis {axis} in mode {mode!r}")
        grown.append((before, after))
    if not any(before or after for before, after in grown):
        return x
    cell = reshape(graph, _cell(graph, value, x.dtype), ()) if mode == "constant" else None
    return graph.add(Pad(tuple(grown), mode, workers), x, cell).outputs[0]


class Gather(NamedTuple):
    """Its inputs are x and int64 indices. It takes no post-ops."""

    axis: int
    workers: object = None
    method: object = "auto"

    def order(self, x: TensorSpec, rank: int) -> list[int]:
        """That of x, with the `rank` dimensions of the indices in the place of its axis."""
        order: list[int] = []
        for i in slowest_first(x):
            order += range(i, i + rank) if i == self.axis else [i + (rank - 1) * (i > self.axis)]
        return order

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x, indices = cast(Sequence[TensorSpec], inputs)
        shape = (*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :])
        y = out or TensorSpec.dense(shape, x.dtype, self.order(x, indices.ndim))
        return _moved("gather", y)._replace(is_empty=indices.is_empty)


def gather(graph: Graph, x: Value, indices: Value, axis: int, workers: object = None) -> Value:
    """`np.take`. Constant indices are checked now, and give a view if they are evenly spaced."""
    axis = axis_of(axis, len(x.shape))
    if indices.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, got {indices.dtype}")
    if indices.is_constant and not indices.spec.is_empty:
        given, size, whole = indices.array, x.shape[axis], (slice(None),) * axis
        low, high = int(given.min()), int(given.max())
        if not (size >= -low and size > high):
            raise out_of_bounds(high if size >= -low else low, axis, size)
        if not given.ndim:
            return sliced(x, (*whole, low))
        steps = np.diff(given.astype(INT64).ravel())
        if given.ndim == 1 and (low >= 0 or high < 0) and (steps == steps[:1]).all():
            first, strides = sliced(x, (*whole, int(given[0]), None)), list(x.spec.strides)
            strides[axis] *= int(steps[0]) if steps.size else 1
            return first.view((*x.shape[:axis], given.size, *x.shape[axis + 1 :]), strides)
    elif indices.dtype.kind == "u" and indices.dtype.itemsize == 8:  # int64 would make the largest negative
        indices = elementwise.binary(graph, "min", indices, np.iinfo(INT64).max)
    if indices.is_constant and indices.dtype != INT64:
        indices = Value.of(indices.array.astype(INT64))
    return graph.add(Gather(axis, workers), x, elementwise.cast(graph, indices, INT64, workers)).outputs[0]


class Arange(NamedTuple):
    """It has no input, and takes no post-ops."""

    start: int
    size: int
    step: int
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        return _moved("arange", out or TensorSpec.dense((self.size,), INT64))


def arange(graph: Graph, start: int, count: int, step: int = 1) -> Value:
    """int64 values from ints that may be symbolic. It is how a size becomes data without being pinned."""
    return graph.add(Arange(_size(start), _size(count), _size(step)), None, None).outputs[0]
