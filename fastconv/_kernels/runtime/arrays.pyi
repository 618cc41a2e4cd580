from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

def aligned_bytes(size: int) -> NDArray[np.uint8]: ...
def replace_allocator(empty: Callable[..., NDArray[np.uint8]]) -> None: ...
