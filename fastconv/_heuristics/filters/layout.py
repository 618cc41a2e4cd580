"""Which of an array's axes a filter's vectors run along, and which passes share one walk."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from fastconv._heuristics.filters.problem import COLUMN, PLANE, ROW, Pass

#: Rows of at most this many elements would be mostly overhead. The kernels take cells of up to so many.
SHORT_AXIS = 32
#: A pass along the planes reads all its taps from x. A sum of so few is quicker that way than through a ring.
FEW_PLANES = 3
#: With more, a maximum along the planes is quicker in a walk of its own.
MOST_EXTREME_PLANES = 16
#: The most elements in the lines under the windows of two passes that share a walk.
MOST_FUSED_ELEMENTS = 1 << 18


class Axis(NamedTuple):
    """One of an array's axes, or several unfiltered ones that lie in memory as one."""

    last: int  #: the fastest of them
    size: int
    is_filtered: bool


#: An array's axis for each of the kernels' five, or None where that has size 1.
Layout = tuple[Axis | None, ...]


def has_layout(window: Sequence[int]) -> bool:
    """Whether the kernels have enough axes for such a window. An array of over four must be dense."""
    spans = [taps > 1 for taps in window]
    return 1 <= sum(spans) <= 3 and (len(spans) <= 4 or 1 + sum(a or b for a, b in pairwise(spans)) <= 4)


def merged_axes(
    shape: Sequence[int], filtered: Sequence[int], strides: Sequence[Sequence[int]]
) -> list[Axis]:
    """`strides` has those of each array that is not dense."""
    axes: list[Axis] = []
    for i, size in enumerate(shape):
        if i in filtered:
            axes.append(Axis(i, size, True))
        elif size == 1:
            continue
        elif (
            axes and not axes[-1].is_filtered and all(own[axes[-1].last] == own[i] * size for own in strides)
        ):
            axes[-1] = Axis(i, axes[-1].size * size, False)
        else:
            axes.append(Axis(i, size, False))
    return axes


def _row_axes(axes: Sequence[Axis]) -> tuple[Axis, Axis | None]:
    """The columns, and the elements of a cell."""
    last = axes[-1]
    if len(axes) == 1 or last.size > SHORT_AXIS:
        return last, None
    if not last.is_filtered and (len(axes) > 4 or axes[-2].size * last.size > SHORT_AXIS):
        return axes[-2], last
    return next((axis for axis in reversed(axes) if axis.size > SHORT_AXIS), last), None


def layout_of(axes: Sequence[Axis], filtered: Sequence[int], prefers_planes: bool = False) -> Layout | None:
    """None if the kernels have too few axes. Of two filtered axes, the one listed first takes the planes."""
    column, element = _row_axes(axes)
    by_index = {axis.last: axis for axis in axes}
    if len(filtered) > 2 and column.last not in filtered:
        column, element = by_index[max(filtered)], None
    across = [by_index[i] for i in filtered if i != column.last]
    others = [axis for axis in axes if not axis.is_filtered and axis is not column and axis is not element]
    if len(across) > 2 or len(across) + len(others) > 3:
        return None
    places = (PLANE, ROW) if prefers_planes or len(across) == 2 else (ROW,)
    taken = dict(zip(places, across, strict=False))
    outer = [taken[place] if place in taken else others.pop() if others else None for place in (2, 1, 0)]
    return (*outer[::-1], column, element)


def place_of(layout: Layout, axis: int) -> int:
    return next(place for place, own in enumerate(layout) if own and own.last == axis)


def can_share_walk(kind: str, passes: Sequence[Pass], axes: Sequence[Axis]) -> bool:
    """Whether one step of this kind can make the passes, and would gain by it."""
    layout = layout_of(axes, [each.axis for each in passes])
    if layout is None or kind == "running_means":
        return False
    column, element = layout[COLUMN:]
    if column is not axes[-2 if element else -1]:
        return False
    places = [place_of(layout, each.axis) for each in passes]
    taps = dict.fromkeys((PLANE, ROW, COLUMN), 1) | {
        p: each.reach.taps for p, each in zip(places, passes, strict=True)
    }
    if (taps[PLANE] + taps[ROW]) * 4 * taps[COLUMN] * (element.size if element else 1) > MOST_FUSED_ELEMENTS:
        return False
    if kind == "box_extrema":
        return places == sorted(places) and taps[PLANE] <= MOST_EXTREME_PLANES
    return places[0] != COLUMN or taps[PLANE] <= FEW_PLANES  # that pass is made again for each plane


def first_walk(
    kind: str, shape: Sequence[int], strides: Sequence[Sequence[int]], passes: Sequence[Pass]
) -> int:
    """How many of the first passes share a walk."""
    for count in range(2, len(passes) + 1):
        axes = merged_axes(shape, [each.axis for each in passes[:count]], strides)
        if not can_share_walk(kind, passes[:count], axes):
            return count - 1
    return len(passes)
