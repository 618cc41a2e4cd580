from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

class KernelStep:
    def __init__(
        self, function: Any, blocks: int, threads: int, shared_bytes: int, words: bytes, places: bytes
    ) -> None: ...

class Launches:
    ordinal: int
    sizes: list[int]
    def __init__(
        self,
        cupy: Any,
        ordinal: int,
        *,
        slots: list[int],
        sizes: list[int],
        readers: list[tuple[int, Callable[[Any], Any]]],
        steps: list[KernelStep | Callable[..., object]],
        results: list[Any],
        kept: object,
        borrowed: dict[type, bool],
        guard: Callable[[Any], AbstractContextManager[Any]],
    ) -> None: ...
    def run(self, *inputs: Any) -> Any: ...
    def queue(self, stream: int, addresses: list[int]) -> None: ...
