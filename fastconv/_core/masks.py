"""Finds masked arrays, whose hidden values `np.asarray` would expose."""

import sys
from collections import deque
from typing import Any

_NESTS = (list, tuple, deque)


def holds_mask(value: Any) -> bool:
    """Whether `value` is a masked array, or has one at any depth of lists and tuples."""
    masked = sys.modules.get("numpy.ma")  # slow to import, and without it there are none
    if masked is None:
        return False
    waiting, seen = [[value]], set[int]()
    while waiting:
        items = waiting.pop()
        kinds = set(map(type, items))
        if any(issubclass(kind, masked.MaskedArray) for kind in kinds):
            return True
        if any(issubclass(kind, _NESTS) for kind in kinds):
            fresh: dict[int, Any] = {id(i): i for i in items if isinstance(i, _NESTS) and id(i) not in seen}
            seen.update(fresh)
            waiting += fresh.values()
    return False


def check_unmasked(name: str, value: Any) -> None:
    if holds_mask(value):
        raise TypeError(
            f"{name} is a masked array, or holds one, and the mask would be ignored; use .filled(0)"
        )
