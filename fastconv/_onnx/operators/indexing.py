"""Operators that move elements by indices. All but Gather are NumPy."""

from math import prod
from typing import Any

import numpy as np

from fastconv._core.dtypes import INT64, Array
from fastconv._graph.ops import shape
from fastconv._graph.ops.shape import axis_of
from fastconv._graph.values import Value
from fastconv._onnx.nodes import Node
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import SMALL, Context, Symbolic, Tensor, rearranged, same_type

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@operator("Gather", is_symbolic=True)
def gather(c: Context, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis = axis_of(axis, len(x.shape))
    sizes = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if type(indices) is not Value and not indices.shape:
        return c.sliced(x, [slice(None)] * axis + c.sizes(indices))
    is_small = type(x) is Symbolic and type(indices) is np.ndarray and prod(sizes) <= SMALL
    if is_small or c.folds([x, indices], (sizes, x.dtype)):
        return rearranged(x, lambda a: np.take(a, indices, axis))
    return shape.gather(c.graph, c.value(x), c.value(indices), axis, c.workers)


def _elements(indices: Array, axis: int) -> tuple[Array, ...]:
    """The index of the cells that `indices` name along an axis."""
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def _same_rank(x: Tensor, indices: Tensor) -> int:
    if len(x.shape) != len(indices.shape):
        raise ValueError(f"data and indices must have one rank, got shapes {x.shape} and {indices.shape}")
    return len(x.shape)


@operator("GatherElements")
def gather_elements(c: Context, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, _same_rank(x, indices))
    return c.host(lambda a, at: a[_elements(at, axis)], [x, indices], (indices.shape, x.dtype))


@operator("GatherND")
def gather_nd(c: Context, x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    depth = batch_dims + int(indices.shape[-1])
    if depth > len(x.shape) or not 0 <= batch_dims < len(indices.shape):
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")

    def taken(a: Array, at: Array) -> Any:
        batches = np.indices(at.shape[:-1], sparse=True)[:batch_dims]
        found = a[(*batches, *np.moveaxis(at, -1, 0), ...)]
        return found if at.shape[-1] else np.broadcast_to(found, at.shape[:-1] + a.shape[depth:])

    return c.host(taken, [x, indices], ((*indices.shape[:-1], *x.shape[depth:]), x.dtype))


def _scattered(x: Array, index: Any, updates: Array, reduction: str) -> Array:
    y = x.copy()
    if reduction == "none":
        y[index] = updates
    else:
        _REDUCTIONS[reduction].at(y, index, updates)
    return y


def _refuses_reduction(node: Node) -> str | None:
    reduction = node.attributes.get("reduction", "none")
    return None if reduction in ("none", *_REDUCTIONS) else f"reduction={reduction!r}"


@operator("Scatter", "ScatterElements", refuses=_refuses_reduction)
def scatter_elements(
    c: Context, x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "none"
) -> Tensor:
    axis = axis_of(axis, _same_rank(x, indices))
    if tuple(indices.shape) != tuple(updates.shape):
        raise ValueError(f"indices have shape {indices.shape} but updates have {updates.shape}")
    spec = x.shape, same_type(x, updates)
    return c.host(
        lambda a, at, new: _scattered(a, _elements(at, axis), new, reduction), [x, indices, updates], spec
    )


@operator("ScatterND", refuses=_refuses_reduction)
def scatter_nd(c: Context, x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    if tuple(updates.shape) != (*indices.shape[:-1], *x.shape[int(indices.shape[-1]) :]):
        raise ValueError(
            f"updates of shape {updates.shape} do not fit {x.shape} at indices of {indices.shape}"
        )

    def updated(a: Array, at: Array, new: Array) -> Any:
        index = (np.zeros(at.shape[:-1], int), *np.moveaxis(at, -1, 0))  # so an empty tuple has an index too
        return _scattered(a[None], index, new, reduction)[0, ...]

    return c.host(updated, [x, indices, updates], (x.shape, same_type(x, updates)))


@operator("NonZero", needs_arrays=True)
def nonzero(c: Context, x: Array) -> Tensor:
    """As in ONNX Runtime, a scalar counts as a vector."""
    return np.array(np.nonzero(np.atleast_1d(x)), INT64)


@operator("Compress", needs_arrays=True)
def compress(c: Context, x: Array, condition: Array, axis: int | None = None) -> Tensor:
    return np.compress(condition[: x.size if axis is None else x.shape[axis]], x, axis)


@operator("OneHot", steering=slice(1, 2))
def one_hot(c: Context, indices: Tensor, depth: Tensor, values: Tensor, axis: int) -> Tensor:
    count, axis = int(c.array(depth).item()), axis_of(axis, len(indices.shape) + 1)
    if count < 1:
        raise ValueError(f"depth must be positive, got {count}")

    def spread(at: Array, pair: Array) -> Any:
        at = at.astype(INT64)
        is_on = np.where(at < 0, at + count, at)[..., None] == np.arange(count)
        return pair[np.moveaxis(is_on, -1, axis).astype(np.uint8)]

    return c.host(
        spread, [indices, values], ((*indices.shape[:axis], count, *indices.shape[axis:]), values.dtype)
    )


@operator("TopK", steering=slice(1, 2))
def top_k(c: Context, x: Tensor, k: Tensor, axis: int, largest: int = 1, sorted: int = 1) -> Tensor:
    (count,), axis = c.sizes(k), axis_of(axis, len(x.shape))
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, but axis {axis} has shape {x.shape}")
    sizes = (*x.shape[:axis], count, *x.shape[axis + 1 :])

    def best(a: Array, like: Array) -> tuple[Array, Array]:
        keys = (~a if a.dtype.kind in "iu" else -a) if largest else a
        order = np.argsort(keys, axis, kind="stable").take(np.arange(like.shape[axis]), axis)
        return np.take_along_axis(a, order, axis), order

    like = c.sliced(x, [slice(None)] * axis + [slice(0, count)])
    return c.host(best, [x, like], (sizes, x.dtype), (sizes, INT64))


@operator("ReverseSequence")
def reverse_sequence(c: Context, x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    if {batch_axis, time_axis} != {0, 1} or tuple(lengths.shape) != (x.shape[batch_axis],):
        raise ValueError(f"sequence_lens of shape {lengths.shape} and its axes do not fit shape {x.shape}")

    def reversed_within(a: Array, own: Array) -> Any:
        a = a.swapaxes(0, time_axis)
        if ((own < 0) | (own > len(a))).any():
            raise ValueError(f"sequence_lens must be from 0 to {len(a)}")
        steps = np.arange(len(a))[:, None]
        return a[np.where(steps < own, own - 1 - steps, steps), np.arange(len(own))].swapaxes(0, time_axis)

    return c.host(reversed_within, [x, lengths], (x.shape, x.dtype))
