from typing import Any

from numpy.typing import NDArray

def pack(
    w: NDArray[Any],
    packed: NDArray[Any],
    sums: NDArray[Any],
    lanes: NDArray[Any],
    shifts: NDArray[Any],
    terms: NDArray[Any],
    words: int,
    target: Any,
) -> None: ...
