from collections.abc import Sequence

from fastconv._kernels.runtime.kernel import Kernel

COORDINATES: dict[str, int]
ROUNDINGS: dict[str, int]
TAP_BYTES: int

def mapper(
    lines: Sequence[tuple[int, int, float | None, str | None]], tasks: int, coordinates: str, is_single: bool
) -> Kernel: ...
