"""The copies that a network keeps of the arrays which its function closes over."""

import weakref
import zlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._graph.values import Value
from fastconv._kernels.calls.program import view_at


def _is_equal(a: Array, b: Array) -> bool:
    bits = f"u{a.dtype.itemsize}"
    return bool(np.array_equal(a.view(bits), b.view(bits)))


class _Place(NamedTuple):
    """Where an array's elements lie. Views such as ``w.T`` are new in each trace, but their place is not."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any


class Constants:
    """Shared by all the traces of a network, so that what is packed or folded is made once."""

    def __init__(self) -> None:
        #: With the array that owns the memory.
        self.by_place: dict[_Place, tuple[weakref.ref[Array], Value]] = {}
        #: Those of the latest trace. A function may compute the same weights anew each time that it runs.
        self.by_content: dict[Hashable, Value] = {}


class ConstantsOfTrace:
    """An array that its owner has changed since the first trace keeps its first value at every size.

    But what the function itself writes to an array counts, so each is compared with how this trace found it.
    """

    def __init__(self, shared: Constants) -> None:
        self._shared, self._used = shared, dict[Hashable, Value]()
        self._found: dict[_Place, tuple[weakref.ref[Array], Array, Value]] = {}
        for place, (owner, value) in list(shared.by_place.items()):
            if (base := owner()) is None:
                shared.by_place.pop(place, None)
            elif _is_within(place, base):
                now = view_at(*place, base)
                self._found[place] = owner, value.array if _is_equal(now, value.array) else now.copy(), value

    def value(self, array: Array) -> Value:
        base = array.base if isinstance(array.base, np.ndarray) else array
        place = _Place(array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
        if found := self._found.get(place):
            owner, elements, value = found
            if owner() is base and _is_equal(array, elements):
                return value
        copy = np.array(array, order="K")
        copy.flags.writeable = False
        key = copy.shape, copy.strides, copy.dtype, zlib.crc32(copy.ravel("K").view(np.uint8).data)
        known = self._used.get(key) or self._shared.by_content.get(key)
        value = self._used[key] = known if known and _is_equal(copy, known.array) else Value.of(copy)
        self._shared.by_place[place] = weakref.ref(base), value
        self._found[place] = weakref.ref(base), value.array, value
        return value

    def finish(self) -> None:
        self._shared.by_content = self._used


def _is_within(place: _Place, base: Array) -> bool:
    """Not so if the array has been resized in place."""
    low, high = np.lib.array_utils.byte_bounds(base)
    reaches = [(size - 1) * stride for size, stride in zip(place.shape, place.strides, strict=True)]
    first, last = (place.address + sum(limit(0, reach) for reach in reaches) for limit in (min, max))
    return 0 not in place.shape and low <= first and last + place.dtype.itemsize <= high
