from typing import Any

from numpy.typing import NDArray

class PostList:
    instructions: tuple[Any, ...]
    def __init__(self, instructions: tuple[Any, ...], axes: bytes) -> None: ...

class Program:
    def __init__(
        self, steps: tuple[Any, ...], parts: tuple[int, ...], channels_outer: bool, target: Any
    ) -> None: ...
    def run(
        self, x: NDArray[Any], y: NDArray[Any], axes: bytes, packed: Any, post: PostList | None
    ) -> None: ...
