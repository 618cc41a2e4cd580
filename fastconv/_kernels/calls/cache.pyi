from collections.abc import Callable
from typing import Any

from fastconv._kernels.calls.frame import Leaf
from fastconv._kernels.calls.program import Program

def forget_programs() -> None: ...

class Compiled:
    count: int
    limit: int
    def __init__(
        self,
        compile: Callable[[tuple[Any, ...], Any, dict[str, Any], list[Leaf], list[int]], Program],
        limit: int,
        build: Callable[..., object] | None = None,
    ) -> None: ...
    def run(self, arguments: tuple[object, ...], out: object, options: dict[str, Any]) -> Any: ...
    def prepare(self, arguments: tuple[object, ...], out: object, options: dict[str, Any]) -> None: ...
