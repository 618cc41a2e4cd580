"""The one rule for inputs that overlap ``out``: unless the program allows it, they are copied first."""

from typing import Any

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._kernels.calls.frame import Shape, map_leaves
from fastconv._kernels.calls.program import Overlap
from fastconv._kernels.runtime.arrays import aligned_bytes


def overlaps(a: Array, b: Array) -> bool:
    """Whether two arrays share an element. True where that is too hard to tell. CuPy answers for its own."""
    try:
        if not np.may_share_memory(a, b):
            return False
        return not isinstance(a, np.ndarray) or np.shares_memory(a, b, max_work=1000)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def unaliased(array: Array, out: Array) -> Array:
    """`array`, or a copy if it overlaps `out`. Unless sparse, it keeps its strides, and so its solver."""
    if not overlaps(array, out):
        return array
    if not isinstance(array, np.ndarray):
        with array.device:
            return array.copy(order="K")
    reaches = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
    span = sum(map(abs, reaches)) + array.itemsize
    if span > 4 * array.nbytes:
        return array.copy(order="K")
    start = -sum(min(0, reach) for reach in reaches)
    copy: Array = np.ndarray(array.shape, array.dtype, aligned_bytes(span), start, array.strides)
    distinct = (*(slice(None if stride else 1) for stride in array.strides), ...)
    copy[distinct] = array[distinct]
    return copy


def _is_same(a: Array, b: Array) -> bool:
    return a is b or getattr(a, "__array_interface__", 0) == getattr(b, "__array_interface__", 1)


def unaliased_arguments(arguments: tuple[Any, ...], out: Array, allowed: bytes) -> tuple[Any, ...] | None:
    """With copies in place of the leaves that need one; None if none does. `allowed` has the `Overlap`s."""
    rules, copied = iter(allowed), False

    def apart(leaf: Any) -> Any:
        nonlocal copied
        rule = next(rules)
        if rule == Overlap.ALWAYS or type(leaf) in (float, Shape):
            return leaf
        own = leaf if rule == Overlap.IF_SAME and _is_same(leaf, out) else unaliased(leaf, out)
        copied |= own is not leaf
        return own

    copies = map_leaves(apart, arguments)
    return copies if copied else None
