from typing import Any

from numpy.typing import NDArray

from fastconv._kernels.runtime.program import PostList, Program

class BandedProgram:
    def __init__(
        self, program: Program, shape: dict[str, int], stages: list[dict[str, Any]], tasks: int
    ) -> None: ...
    def run(
        self,
        x: NDArray[Any],
        y: NDArray[Any],
        axes: bytes,
        packs: tuple[Any, ...],
        posts: tuple[PostList | None, ...],
    ) -> None: ...
