from collections.abc import Sequence

from fastconv._core.dtypes import DType
from fastconv._kernels.runtime.kernel import Kernel

SIGNATURE_BYTES: int

def progress_bytes(layers: int) -> int: ...
def clearing() -> Kernel: ...
def banded(
    layers: Sequence[tuple[object, ...]], axis: int, dtype: DType, images: int, bands: int, scratch: int
) -> Kernel: ...
