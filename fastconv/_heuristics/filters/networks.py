"""Networks of comparisons that bring one rank to its wire: Batcher's odd-even merge sort, pruned."""

from collections.abc import Iterator
from functools import lru_cache

SORT_TWO, SORT_FOUR, MERGE_FOUR = range(3)
#: A larger network would not keep its wires in the cache.
MOST_WIRES = 512
#: A step's kind, and its wires.
Step = tuple[int, ...]


def _merge(wires: range, count: int) -> Iterator[Step]:
    """Of two sorted halves. Wires from `count` on stand for infinity, and need no comparisons."""
    if len(wires) == 4 and wires[-1] < count:
        yield MERGE_FOUR, *wires
    elif len(wires) == 2 and wires[-1] < count:
        yield SORT_TWO, *wires
    elif wires[len(wires) // 2] < count:
        yield from _merge(wires[::2], count)
        yield from _merge(wires[1::2], count)
        yield from ((SORT_TWO, a, b) for a, b in zip(wires[1:-1:2], wires[2::2], strict=True) if b < count)


def _sort(wires: range, count: int) -> Iterator[Step]:
    if len(wires) == 4 and wires[-1] < count:
        yield SORT_FOUR, *wires
    elif len(wires) > 1:
        yield from _sort(wires[: len(wires) // 2], count)
        yield from _sort(wires[len(wires) // 2 :], count)
        yield from _merge(wires, count)


@lru_cache(maxsize=32)
def selection(count: int, rank: int) -> tuple[Step, ...]:
    needed, kept = {rank}, []
    for step in reversed(list(_sort(range(1 << (count - 1).bit_length()), count))):
        if not needed.isdisjoint(step[1:]):
            needed.update(step[1:])
            kept.append(step)
    return tuple(reversed(kept))


def cycles_per_vector(count: int) -> float:
    """From the depth of the network, at about a cycle for each comparison."""
    return 0.25 * count * count.bit_length() ** 2
