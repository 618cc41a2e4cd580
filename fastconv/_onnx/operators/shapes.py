"""Operators that make shapes, and those that move elements by a fixed rule."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from fastconv._core.dtypes import FLOAT32, INT64, Array, is_float
from fastconv._graph.ops import shape
from fastconv._graph.ops.shape import axis_of
from fastconv._graph.values import Value
from fastconv._onnx.files import PLAIN, dtype_of
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import (
    SMALL,
    Context,
    Symbolic,
    Tensor,
    are_fixed,
    same_type,
    symbolic,
    transposed,
    whole_numbers,
    widened,
)

AFTER_FIRST = slice(1, None)
WHOLE = slice(None)


@operator("Identity", is_symbolic=True)
def identity(c: Context, x: Tensor) -> Tensor:
    return [x]


@operator("Handover", is_symbolic=True, folds=False)
def hand_over(c: Context, x: Tensor) -> Tensor:
    """A program's results are its own. What is handed over between programs is copied."""
    if c.run_body is None:
        return [x]
    return [[a.copy() for a in x] if type(x) is list else x.copy() if type(x) is np.ndarray else deepcopy(x)]


@operator("Shape")
def shape_of(c: Context, x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    sizes = x.shape[start:end]
    return symbolic(sizes, (len(sizes),))


@operator("Size")
def size_of(c: Context, x: Tensor) -> Tensor:
    return symbolic([prod(x.shape)], ())


@operator("Reshape", steering=AFTER_FIRST, is_symbolic=True)
def reshape(c: Context, x: Tensor, sizes: Tensor, allowzero: int = 0) -> Tensor:
    wanted = [x.shape[i] if not allowzero and size == 0 else size for i, size in enumerate(c.sizes(sizes))]
    if any(size < -1 for size in wanted):
        raise ValueError(f"a shape cannot be {tuple(wanted)}")
    return c.reshaped(x, wanted)


@operator("Flatten", is_symbolic=True)
def flatten(c: Context, x: Tensor, axis: int) -> Tensor:
    axis = axis if axis == len(x.shape) else axis_of(axis, len(x.shape))
    return c.reshaped(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@operator("Squeeze", steering=AFTER_FIRST, is_symbolic=True)
def squeeze(c: Context, x: Tensor, axes: Tensor = None) -> Tensor:
    gone = [] if axes is None else {axis_of(axis, len(x.shape)) for axis in c.ints(axes)}
    gone = gone or [i for i, size in enumerate(x.shape) if size == 1]
    if any(x.shape[axis] != 1 for axis in gone):
        raise ValueError(f"axes {sorted(gone)} of shape {x.shape} do not all have size 1")
    return c.sliced(x, [0 if i in gone else WHOLE for i in range(len(x.shape))])


@operator("Unsqueeze", steering=AFTER_FIRST, is_symbolic=True)
def unsqueeze(c: Context, x: Tensor, axes: Tensor) -> Tensor:
    ndim = len(x.shape) + len(axes := c.ints(axes))
    new = c.axes(axes, ndim)
    return c.sliced(x, [None if i in new else WHOLE for i in range(ndim)])


@operator("Transpose", is_symbolic=True)
def transpose(c: Context, x: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    return transposed(x, range(len(x.shape))[::-1] if perm is None else perm)


@operator("Expand", steering=AFTER_FIRST, is_symbolic=True)
def expand(c: Context, x: Tensor, sizes: Tensor) -> Tensor:
    return c.expanded(x, c.sizes(sizes))


@operator("ConstantOfShape", steering=WHOLE)
def constant_of_shape(c: Context, sizes: Tensor, value: Array | None = None) -> Tensor:
    cell, wanted = np.zeros((), FLOAT32) if value is None else value.reshape(()), c.sizes(sizes)
    if cell.dtype not in PLAIN and not are_fixed(wanted):
        c.between_programs()
    return c.expanded(cell, wanted)


@operator("Concat", is_symbolic=True)
def concat(c: Context, *parts: Tensor, axis: int) -> Tensor:
    """As in ONNX Runtime, the other sizes of an empty part do not matter."""
    axis, full = axis_of(axis, len(parts[0].shape)), [part for part in parts if 0 not in part.shape]
    if full:
        same_type(*parts)
        parts = tuple(part for part in parts if part.shape[axis:] and part.shape[axis] != 0)
    return parts[0] if len(parts) == 1 else c.joined(parts, axis)


def _along(axis: int, item: Any) -> list[Any]:
    return [WHOLE] * axis + [item]


def pieces(c: Context, x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    if any(length < 0 for length in lengths) or sum(lengths) != x.shape[axis]:
        raise ValueError(f"axis {axis} of shape {x.shape} cannot be split into {list(lengths)}")
    starts = accumulate(lengths, initial=0)
    return [c.sliced(x, _along(axis, slice(at, at + n))) for at, n in zip(starts, lengths, strict=False)]


@operator("Split", steering=AFTER_FIRST, is_symbolic=True)
def split(
    c: Context, x: Tensor, split: Tensor = None, axis: int = 0, num_outputs: int | None = None
) -> Tensor:
    axis, count = axis_of(axis, len(x.shape)), len(c.node.outputs)
    lengths, size = [] if split is None else c.sizes(split), x.shape[axis]
    if not lengths and num_outputs is None:
        lengths = [size // count] * count
    elif not lengths and num_outputs == count:
        most = (size + count - 1) // count
        lengths = [max(0, min(most, size - i * most)) for i in range(count)]
    if len(lengths) != count:
        raise ValueError(f"it has {count} outputs, but is told to make {len(lengths) or num_outputs}")
    return pieces(c, x, axis, lengths)


@operator("Slice", steering=AFTER_FIRST, is_symbolic=True)
def slice_of(
    c: Context, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor = None, steps: Tensor = None
) -> Tensor:
    starts, ends, index = c.sizes(starts), c.sizes(ends), [WHOLE] * len(x.shape)
    axes = c.axes(range(len(starts)) if axes is None else axes, len(index))
    steps = [1] * len(starts) if steps is None else c.ints(steps)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and start < 0 and start < -x.shape[axis]:  # Python would take nothing
            start = 0
        index[axis] = slice(start, end, step)
    return c.sliced(x, index)


@operator("Tile", steering=AFTER_FIRST, is_symbolic=True)
def tile(c: Context, x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(c.sizes(repeats), x.shape, strict=True))
    spread = c.expanded(c.sliced(x, [None, WHOLE] * len(pairs)), [size for pair in pairs for size in pair])
    return c.reshaped(spread, [count * size for count, size in pairs])


@operator("Pad", steering=slice(1, None, 2))
def pad(
    c: Context, x: Tensor, pads: Tensor, value: Tensor = None, axes: Tensor = None, mode: str = "constant"
) -> Tensor:
    counts, pairs = c.sizes(pads), [(0, 0)] * len(x.shape)
    axes = c.axes(range(len(pairs)) if axes is None else axes, len(pairs))
    if len(counts) != 2 * len(axes):
        raise ValueError(f"pads must have two values for each of {len(axes)} axes, got {counts}")
    for axis, before, after in zip(axes, counts, counts[len(axes) :], strict=False):
        pairs[axis] = before, after
    if value is None or (not isinstance(value, float) and 0 in value.shape):
        value = "" if x.dtype == object else 0
    if x.dtype not in PLAIN:
        inner = x[
            tuple(slice(max(-a, 0), size + min(b, 0)) for size, (a, b) in zip(x.shape, pairs, strict=True))
        ]
        options = {"constant_values": np.ravel(value)[0]} if mode == "constant" else {}
        sizes = [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]
        padded = partial(np.pad, pad_width=np.maximum(pairs, 0), mode=mode, **options)
        return c.host(padded, [inner], (sizes, x.dtype))
    cell = c.value(np.array(value, x.dtype) if isinstance(value, int | float) else value)
    return shape.pad(c.graph, c.value(x), pairs, mode, cell, c.workers)


@operator("CenterCropPad", steering=AFTER_FIRST)
def center_crop_pad(c: Context, x: Tensor, sizes: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    own = c.axes(range(len(x.shape)) if axes is None else axes, len(x.shape))
    totals = [size - x.shape[axis] for axis, size in zip(own, c.sizes(sizes), strict=True)]
    befores = [total // 2 if total >= 0 else -(-total // 2) for total in totals]
    counts = befores + [total - before for total, before in zip(totals, befores, strict=True)]
    return pad(c, x, symbolic(counts, (len(counts),)), None, own)


@operator("DepthToSpace")
def depth_to_space(c: Context, x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    depth = channels // (n * n)
    inner, order = {"DCR": ((n, n, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, n, n), (0, 1, 4, 2, 5, 3))}[
        mode
    ]
    blocks = transposed(c.reshaped(x, (batch, *inner, height, width)), order)
    return c.reshaped(blocks, (batch, depth, height * n, width * n))


@operator("SpaceToDepth")
def space_to_depth(c: Context, x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    blocks = c.reshaped(x, (batch, channels, height // n, n, width // n, n))
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    return c.reshaped(transposed(blocks, order), (batch, channels * n * n, height // n, width // n))


@operator("Range", steering=WHOLE)
def arange(c: Context, start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    dtype, given = same_type(start, limit, delta), (start, limit, delta)
    if is_float(dtype) and any(type(each) is Value for each in given):
        c.between_programs()  # each new float would make a new program
    items = [whole_numbers(each if type(each) is Symbolic else c.array(each)) for each in given]
    if all(each is not None for each in items):
        first, last, step = (each.item() for each in items)  # type: ignore[union-attr]
    else:
        first, last, step = (c.array(each).item() for each in given)
    if step == 0:
        raise ValueError("delta is 0")
    if isinstance(step, float):
        real = widened(dtype)
        count = max(0, int(np.ceil((last - first) / step)))
        if not c.folds([], ((count,), real)):
            c.between_programs()
        return (np.arange(count, dtype=real) * real.type(step) + real.type(first)).astype(dtype)
    count = max(0, (last - first + step - (1 if step > 0 else -1)) // step)
    if are_fixed([first, count, step]) and c.folds([], ((count,), INT64)):
        return (np.arange(int(count)) * int(step) + int(first)).astype(dtype)
    if are_fixed([count]) and count <= SMALL:
        return symbolic([first + i * step for i in range(count)], (int(count),), dtype)
    return c.cast(shape.arange(c.graph, first, count, step), dtype)


@operator("EyeLike")
def eye_like(c: Context, x: Tensor, k: int, dtype: int | None = None) -> Tensor:
    result = x.dtype if dtype is None else dtype_of(dtype)
    return c.host(lambda a: np.eye(*a.shape, k), [x], (x.shape, result))  # type: ignore[call-overload]


@operator("Trilu")
def triangle(c: Context, x: Tensor, k: Tensor = None, upper: int = 1) -> Tensor:
    def kept(a: Array, diagonal: Array | None) -> Array:
        most = sum(a.shape[-2:])
        return (np.triu if upper else np.tril)(
            a, 0 if diagonal is None else min(max(diagonal.item(), -most), most)
        )

    return c.host(kept, [x, k], (x.shape, x.dtype))
