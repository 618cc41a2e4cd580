"""The copies that a network keeps of the arrays which its function closes over."""

import weakref
import zlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._graph.values import Value
from fastconv._kernels.calls.cache import forget_programs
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

    @classmethod
    def of(cls, array: Array) -> "_Place":
        return cls(array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)

    def bounds(self) -> tuple[int, int]:
        """The first byte, and the one after the last."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        first, last = (self.address + sum(limit(0, reach) for reach in reaches) for limit in (min, max))
        return first, last + self.dtype.itemsize


class Constants:
    """Shared by all the traces of a network, so that what is packed or folded is made once."""

    def __init__(self) -> None:
        #: With the array that owns the memory.
        self.by_place: dict[_Place, tuple[weakref.ref[Array], Value]] = {}
        #: Those of the latest trace. A function may compute the same weights anew each time that it runs.
        self.by_content: dict[Hashable, Value] = {}
        #: The running statistics that some trace updates. They are no constants to the others.
        self.changed: dict[_Place, weakref.ref[Array]] = {}


class ConstantsOfTrace:
    """An array that its owner has changed since the first trace keeps its first value at every size.

    But what the function itself writes to an array counts, so each is compared with how this trace found it.
    """

    def __init__(self, shared: Constants) -> None:
        self._shared, self._used = shared, dict[Hashable, Value]()
        self._read: dict[_Place, weakref.ref[Array]] = {}
        self._changed = []
        for place, owner in list(shared.changed.items()):
            if (base := owner()) is None:
                shared.changed.pop(place, None)
            elif _is_within(place, base):
                self._changed.append((base, view_at(*place, base)))
        self._found: dict[_Place, tuple[weakref.ref[Array], Array, Value]] = {}
        for place, (owner, value) in list(shared.by_place.items()):
            if (base := owner()) is None:
                shared.by_place.pop(place, None)
            elif _is_within(place, base):
                now = view_at(*place, base)
                self._found[place] = owner, value.array if _is_equal(now, value.array) else now.copy(), value

    def value(self, array: Array) -> Value | None:
        """None if the network itself changes it."""
        base, place = _base(array), _Place.of(array)
        self._read[place] = weakref.ref(base)
        if any(owner is base and np.shares_memory(array, changed) for owner, changed in self._changed):
            return None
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

    def has_read(self, array: Array) -> bool:
        return any(_overlaps(place, owner(), array) for place, owner in self._read.items())

    def add_changed(self, array: Array) -> None:
        """Programs that took it for a constant are dropped."""
        self._shared.changed[_Place.of(array)] = weakref.ref(_base(array))
        for place, (owner, _) in list(self._shared.by_place.items()):
            if _overlaps(place, owner(), array):
                self._shared.by_place.pop(place, None)
                forget_programs()

    def finish(self) -> None:
        self._shared.by_content = self._used


def _base(array: Array) -> Array:
    return array.base if isinstance(array.base, np.ndarray) else array


def _overlaps(place: _Place, base: Array | None, array: Array) -> bool:
    if base is None or base is not _base(array) or not _is_within(place, base):
        return False
    return np.shares_memory(view_at(*place, base), array)


def _is_within(place: _Place, base: Array) -> bool:
    """Not so if the array has been resized in place."""
    (low, high), (first, end) = _Place.of(base).bounds(), place.bounds()
    return 0 not in place.shape + base.shape and low <= first and end <= high
