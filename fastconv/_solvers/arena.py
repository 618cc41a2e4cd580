"""Places temporaries in one block of memory, by their lifetimes."""

from collections.abc import Mapping
from typing import NamedTuple

from fastconv._core.sizes import greater, peek
from fastconv._graph.values import Memory
from fastconv._heuristics.threads import CACHE_LINE, round_up
from fastconv._kernels.calls.program import FENCE


class Temporary(NamedTuple):
    offset: int
    size: int
    last_step: int


def place(lifetimes: Mapping[Memory, tuple[int, int]]) -> tuple[dict[Memory, Temporary], int]:
    """Also the arena's size. A lifetime is the first and the last step, and they come in the order of the first.

    Temporaries that are never alive together share a slot. A slot is as large as the largest of them at
    any shape, so the sizes of the moment only guide the choice.
    """
    slots: list[list[Memory]] = []
    for memory, (first, _) in lifetimes.items():
        free = [slot for slot in slots if lifetimes[slot[-1]][1] < first]
        if free:
            min(free, key=lambda slot: abs(peek(slot[-1].size) - peek(memory.size))).append(memory)
        else:
            slots.append([memory])
    placed, end = {}, 0
    for slot in slots:
        size = 0
        for memory in slot:
            placed[memory] = Temporary(end, memory.size, lifetimes[memory][1])
            size = greater(size, memory.size)
        end += round_up(size, CACHE_LINE) + FENCE
    return placed, end
