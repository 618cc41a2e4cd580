"""What a recurrent forward pass leaves for backward."""

from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastconv._heuristics.threads import CACHE_LINE, round_up
from fastconv._kernels.runtime.arrays import aligned_bytes

#: Memory of finished tapes that is kept for the next ones. Fresh memory would cost a fault per page.
KEPT_BYTES = 64 << 20

_kept: list[NDArray[np.uint8]] = []


class Tape:
    """Each layer's input, and its records: ``(directions, batch + tokens, record)``.

    Its arrays are valid only while it lives.
    """

    memory: NDArray[np.uint8] | None = None

    def __init__(
        self, x: NDArray[Any], outputs: tuple[int, ...], layers: int, records: tuple[int, int, int]
    ) -> None:
        of_records = round_up(prod(records) * x.itemsize, CACHE_LINE)
        step = of_records + round_up(prod(outputs) * x.itemsize, CACHE_LINE)
        memory = self.memory = _take((layers - 1) * step + of_records)
        self.records = [np.ndarray(records, x.dtype, memory, layer * step) for layer in range(layers)]
        self.inputs = [x]
        self.inputs += [
            np.ndarray(outputs, x.dtype, memory, i * step + of_records) for i in range(layers - 1)
        ]

    def __del__(self, kept: list[NDArray[np.uint8]] = _kept, most: int = KEPT_BYTES) -> None:
        # The defaults outlive the module's globals, which may be gone when the interpreter exits.
        if self.memory is not None and len(self.memory) <= most:
            kept.append(self.memory)
            while len(kept) > 8 or sum(map(len, kept)) > most:
                del kept[:1]


def _take(size: int) -> NDArray[np.uint8]:
    """Kept memory that is not far too large, or else new. Only ``pop`` hands any out, so threads are safe."""
    with suppress(IndexError):
        for _ in range(len(_kept)):
            memory = _kept.pop()
            if size <= len(memory) <= 2 * size:
                return memory
            _kept.insert(0, memory)
    return aligned_bytes(size)
