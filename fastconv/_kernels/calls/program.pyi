from collections.abc import Callable
from enum import IntEnum
from typing import Any

from fastconv._core.dtypes import Array, DType

FENCE: int

class Overlap(IntEnum):
    NEVER = 0
    IF_SAME = 1
    ALWAYS = 2

class Source(IntEnum):
    CONSTANT = -1
    ARENA = -2

class Program:
    assemble: Callable[[list[Array]], object] | None
    observer: Callable[[list[float], int], None] | None
    def __init__(self, listing: object) -> None: ...
    def __call__(self, *inputs: object) -> Any: ...

def view_at(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, owner: object
) -> Array: ...
