"""ONNX's operators that make, move, compare or convert elements."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np


def constant(
    *, value: Any = None, value_float: Any = None, value_int: Any = None, value_ints: Any = None
) -> Any:
    if value_float is not None:
        return np.float32(value_float)
    return np.array(value_ints if value_int is None else value_int, np.int64) if value is None else value


def cast(x: Any, *, to: int, saturate: int = 1) -> Any:
    from onnx import helper

    return x.astype(helper.tensor_dtype_to_np_dtype(to))


def divide(a: Any, b: Any) -> Any:
    """Integers round towards zero."""
    return np.sign(a) * np.sign(b) * (abs(a) // abs(b)) if a.dtype.kind in "iu" else a / b


def reshape(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


def flatten(x: Any, *, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def slice_(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(int(starts[i]), -x.shape[axis])  # ONNX clamps it to the first element, even going back
        index[axis] = slice(start, int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def split_(x: Any, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> list[Any]:
    sizes = [-(-x.shape[axis] // outputs)] * outputs if split is None else split
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def pad(x: Any, pads: Any, value: Any = None, axes: Any = None, *, mode: Any = "constant") -> Any:
    """Negative pads crop first."""
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    x = x[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths)]
    if mode == "constant":
        return np.pad(x, widths.clip(0), constant_values=0 if value is None else value)
    return np.pad(x, widths.clip(0), mode)


def depth_to_space(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, _, height, width = x.shape
    if mode == "DCR":
        y = x.reshape(batch, blocksize, blocksize, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        y = x.reshape(batch, -1, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return y.reshape(batch, -1, height * blocksize, width * blocksize)


def _binary(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda a, b: function(a, b)


TENSORS: dict[str, Callable[..., Any]] = {
    "Add": _binary(np.add),
    "And": _binary(np.logical_and),
    "Cast": cast,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Constant": constant,
    "ConstantOfShape": lambda shape, *, value=None: np.full(shape, np.float32(0) if value is None else value),
    "DepthToSpace": depth_to_space,
    "Div": divide,
    "Equal": _binary(np.equal),
    "Expand": lambda x, shape: x * np.ones(shape, x.dtype),
    "Flatten": flatten,
    "Gather": lambda x, indices, *, axis=0: np.take(x, indices, axis),
    "Greater": _binary(np.greater),
    "GreaterOrEqual": _binary(np.greater_equal),
    "Identity": lambda x: x,
    "Less": _binary(np.less),
    "LessOrEqual": _binary(np.less_equal),
    "Max": lambda *parts: reduce(np.maximum, parts),
    "Min": lambda *parts: reduce(np.minimum, parts),
    "Mod": lambda a, b, *, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": _binary(np.multiply),
    "Not": lambda x: ~x,
    "Or": _binary(np.logical_or),
    "Pad": pad,
    "Range": lambda start, limit, delta: np.arange(start, limit, delta, dtype=start.dtype),
    "Reshape": reshape,
    "Shape": lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.int64(x.size),
    "Slice": slice_,
    "Split": split_,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Sub": _binary(np.subtract),
    "Sum": lambda *parts: reduce(np.add, parts),
    "Tile": lambda x, repeats: np.tile(x, repeats),
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
    "Where": lambda mask, a, b: np.where(mask, a, b),
}
