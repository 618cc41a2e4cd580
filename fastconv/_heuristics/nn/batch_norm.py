"""Tasks for batch norm with the batch's statistics. Only the parts change bits, and they follow the shape."""

from collections.abc import Sequence
from typing import NamedTuple

from fastconv._core.sizes import greater, lesser
from fastconv._heuristics.nn.reduce import TASK_ELEMENTS, TASKS_PER_THREAD
from fastconv._heuristics.threads import ceil_div, round_up

#: A part has at least so many terms of each channel, beside which its totals are small.
LEAST_TERMS = 192
MOST_PARTS = 64
#: Across, a slab is a multiple of so many channels: whole vectors and cache lines.
SLAB_UNIT = 16


class Cut(NamedTuple):
    """Its sizes follow the call's. batch_norm.pyx says what the words mean."""

    slab: int
    slabs: int
    parts: int


def cut(extent: Sequence[int], across: bool, workers: int, limits: tuple[int, int]) -> Cut:
    """`limits` are the kernel's: the most channels of a slab, and the most elements of a row."""
    (outer, channels, inner), (widest, piece) = extent, limits
    most = MOST_PARTS if across else ceil_div(MOST_PARTS, channels)
    most = greater(most, outer * inner * lesser(channels, widest if across else 1) // (16 * TASK_ELEMENTS))
    parts = greater(1, lesser(outer * inner // LEAST_TERMS, most) // 2 * 2)
    parts = lesser(parts, outer * ceil_div(inner, piece))
    tasks = 1 if workers == 1 else workers if across else TASKS_PER_THREAD * workers
    tasks = greater(tasks, 0 if across else outer * channels * inner // TASK_ELEMENTS)
    slabs = greater(ceil_div(channels, widest), ceil_div(tasks, parts))
    slab = round_up(ceil_div(channels, slabs), SLAB_UNIT if across else 1)
    return Cut(slab, ceil_div(channels, slab), parts)
