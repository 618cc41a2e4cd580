import numpy as np
from numpy.typing import NDArray

from fastconv._kernels.runtime.kernel import Kernel

def kernel(
    lanes: NDArray[np.intp],
    shifts: NDArray[np.intp],
    channels: NDArray[np.intp],
    terms: NDArray[np.intp],
    words: int,
    capacity: int,
    panels_per_task: int,
) -> Kernel: ...
def flushless_floor(lanes: int) -> Kernel: ...
