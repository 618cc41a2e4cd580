from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")

class Leaf(NamedTuple):
    given: Any
    shape: range
    strides: range
    aligned: bool
    writeable: bool

class Shape(tuple[int, ...]): ...

def map_leaves(function: Callable[[Any], object], tree: _T) -> _T: ...
def release_scratch() -> None: ...
