from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

TYPE_NAMES: frozenset[str]

class Allocator:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    def __init__(
        self, shape: tuple[int, ...], dtype: DTypeLike, order: Sequence[int] | None = None
    ) -> None: ...
    def __call__(self) -> NDArray[Any]: ...

def aligned_bytes(size: int) -> NDArray[np.uint8]: ...
def fingerprint(*arguments: object) -> Hashable | None: ...
def replace_allocator(empty: Any) -> None: ...
