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


def _neighbours(lifetimes: Mapping[Memory, tuple[int, int]]) -> dict[Memory, list[Memory]]:
    """Of each temporary, those that are alive at some step with it."""
    found, alive = dict[Memory, list[Memory]](), list[Memory]()
    for memory, (first, _) in lifetimes.items():
        found[memory] = alive = [other for other in alive if lifetimes[other][1] >= first]
        for other in alive:
            found[other].append(memory)
        alive = [*alive, memory]
    return found


def _first_fit(sizes: Mapping[Memory, int], neighbours: Mapping[Memory, list[Memory]]) -> dict[Memory, int]:
    """The largest first, each as low as it fits. So small ones reuse a few lines, which stay in cache."""
    starts: dict[Memory, int] = {}
    for memory in sorted(sizes, key=sizes.__getitem__, reverse=True):
        start = 0
        for taken, size in sorted((starts[own], sizes[own]) for own in neighbours[memory] if own in starts):
            if taken - start >= sizes[memory]:
                break
            start = max(start, taken + size)
        starts[memory] = start
    return starts


def place(lifetimes: Mapping[Memory, tuple[int, int]]) -> tuple[dict[Memory, Temporary], int]:
    """Also the arena's size. A lifetime is a first and a last step, and they are sorted by the first.

    The sizes of the moment settle only which of two lies lower. Each offset is a formula that clears all
    those below it, so it holds at any shape.
    """
    rooms = {memory: round_up(memory.size, CACHE_LINE) + FENCE for memory in lifetimes}
    neighbours = _neighbours(lifetimes)
    starts = _first_fit({memory: peek(room) for memory, room in rooms.items()}, neighbours)
    placed, ends, cleared, size = (
        dict[Memory, Temporary](),
        dict[Memory, int](),
        dict[Memory, set[Memory]](),
        0,
    )
    for memory in sorted(starts, key=starts.__getitem__):
        offset, cleared[memory] = 0, set()
        for other in sorted((own for own in neighbours[memory] if own in ends), key=starts.__getitem__)[::-1]:
            if other not in cleared[memory]:
                offset = greater(offset, ends[other]) if cleared[memory] else ends[other]
                cleared[memory] |= {other, *cleared[other]}
        placed[memory] = Temporary(offset, memory.size, lifetimes[memory][1])
        ends[memory] = offset + rooms[memory]
        size = greater(size, ends[memory])
    return placed, size
