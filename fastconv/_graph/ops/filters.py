"""The filters of `scipy.ndimage`, and resampling. Their callers have checked the arguments.

A node's x and y are views with the kernels' axes. Its inputs are x, the fill value, and then its own.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, cast

import numpy as np

from fastconv._core.dtypes import Array, DType
from fastconv._graph.graph import Graph, Inferred
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.filters.layout import (
    FEW_PLANES,
    Axis,
    Layout,
    first_walk,
    layout_of,
    merged_axes,
    place_of,
)
from fastconv._heuristics.filters.polyphase import chain
from fastconv._heuristics.filters.problem import (
    COLUMN,
    ELEMENT,
    PLANE,
    ROW,
    FilterProblem,
    Footprint,
    Pass,
    PolyphaseProblem,
    Reach,
)

_AXES = bytes(range(5))


class Blend(NamedTuple):
    """What is done with a filter's result, in this order and in the type of y."""

    squares: bool = False
    adds: bool = False  #: what y held
    roots: bool = False


class RowFilter(NamedTuple):
    kind: str
    reaches: tuple[Reach, ...]  #: along the first four axes
    passes: tuple[Pass, ...] = ()  #: in their order, on the kernels' axes
    #: Of a footprint, in SciPy's order: the plane, row and first column of each run, and its length.
    runs: Array | None = None
    rank: int = 0  #: for extrema, 0 or -1
    blend: Blend = Blend()
    is_sum: bool = False  #: each pass starts from x, and their results are added
    chain: int = 0  #: of a convolution's compensated sums
    is_complex: bool = False  #: whether its weights are
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        y, fill = cast(TensorSpec, out), cast(TensorSpec, inputs[1])
        terms, runs, levels = sum(each.reach.taps for each in self.passes), 0, 1
        if self.runs is not None:
            terms, runs = int(self.runs[:, 3].sum()), len(self.runs)
            levels = int(self.runs[:, 3].max()).bit_length() if self.kind == "window_extrema" else 1
        taps = tuple(reach.taps for reach in self.reaches)
        problem = FilterProblem(self.kind, y.shape, taps, fill.dtype.itemsize, terms, runs, levels)
        return Inferred((y,), problem, _AXES)


def _on(layout: Layout, value: Value) -> Value:
    shape = [1 if not axis else value.shape[axis.last] if axis.is_filtered else axis.size for axis in layout]
    return value.view(shape, [value.spec.strides[axis.last] if axis else 0 for axis in layout])


def result_like(graph: Graph, x: Value, dtype: DType) -> Value:
    return graph.out or Value.new(TensorSpec.dense(x.shape, dtype))


def _one_walk(kind: str, x: Value, y: Value, passes: Sequence[Pass]) -> int:
    return first_walk(kind, x.shape, [x.spec.strides, y.spec.strides], passes)


def can_add_at_once(x: Value, y: Value, passes: Sequence[Pass]) -> bool:
    """Whether `add_passes` takes them with `is_sum`."""
    is_short = all(each.reach.taps <= FEW_PLANES for each in passes)
    is_apart = len({each.axis for each in passes}) == len(passes)
    return is_short and is_apart and 1 < len(passes) == _one_walk("separable_sums", x, y, passes)


def add_passes(
    graph: Graph,
    kind: str,
    x: Value,
    y: Value,
    fill: Value,
    passes: Sequence[Pass],
    own: Sequence[Value],
    rank: int = 0,
    blend: Blend = Blend(),  # noqa: B008 (it is frozen)
    is_sum: bool = False,
) -> None:
    """Filter along one axis after another. `own` has each pass's weights, or else the cell for doubts."""
    done = 0
    while done < len(passes):
        stop = done + _one_walk(kind, x, y, passes[done:])
        group, is_last = passes[done:stop], stop == len(passes)
        filtered = [each.axis for each in group]
        is_few = (
            kind == "separable_sums" and group[0].reach.taps <= FEW_PLANES and filtered == sorted(filtered)
        )
        axes = merged_axes(x.shape, filtered, [x.spec.strides, y.spec.strides])
        layout = cast(Layout, layout_of(axes, filtered))
        if is_few and layout[COLUMN] is axes[-2 if layout[ELEMENT] else -1]:
            layout = cast(Layout, layout_of(axes, filtered, prefers_planes=True))
        placed = {place_of(layout, each.axis): i for i, each in enumerate(group, done)}
        reaches = tuple(
            passes[placed[place]].reach if place in placed else Reach() for place in range(ELEMENT)
        )
        moved = tuple(passes[i]._replace(axis=place) for place, i in placed.items())
        op = RowFilter(kind, reaches, moved, None, rank, blend if is_last else Blend(), is_sum)
        inputs: list[Value | None] = [None, *own]
        if kind == "separable_sums":
            inputs = [own[placed[place]] if place in placed else None for place in (PLANE, ROW, COLUMN)]
        target = y if is_last or kind == "running_means" else Value.new(TensorSpec.dense(x.shape, y.dtype))
        graph.add(op, _on(layout, x), fill, *inputs, out=_on(layout, target))
        x, done = target, stop


def _runs(footprint: Footprint, layout: Layout) -> Array:
    """Neighbours in SciPy's order make a run, if they are also neighbours along the columns."""
    shape = [reach.taps for reach in footprint.reaches]
    bits = np.ones(prod(shape), np.uint8)
    if footprint.mask:
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(footprint.mask), np.uint8), count=len(bits))
    indices = np.nonzero(bits.reshape(shape))
    zeros = np.zeros_like(indices[0])
    cells = np.stack(
        [indices[axis.last] if axis and axis.is_filtered else zeros for axis in layout[PLANE:ELEMENT]], 1
    )
    starts = np.flatnonzero(np.concatenate([[True], (np.diff(cells, axis=0) != (0, 0, 1)).any(1)]))
    return np.column_stack([cells[starts], np.diff(starts, append=len(cells))])


def _window_on(kind: str, footprint: Footprint, x: Value, y: Value) -> tuple[RowFilter, Layout]:
    """Of the axes that the footprint has."""
    filtered = [i for i, reach in enumerate(footprint.reaches) if reach.taps > 1]
    axes = merged_axes(y.shape[: len(footprint.reaches)], filtered, [x.spec.strides, y.spec.strides])
    if axes[-1].is_filtered and layout_of(axes, filtered)[COLUMN] is not axes[-1]:  # type: ignore[index]
        filtered.insert(0, filtered.pop())  # a short axis makes poor rings, so it takes the planes
    layout = cast(Layout, layout_of(axes, filtered))
    reaches = tuple(
        footprint.reaches[axis.last] if axis and axis.is_filtered else Reach() for axis in layout[:ELEMENT]
    )
    return RowFilter(kind, reaches, (), _runs(footprint, layout)), layout


def add_window(
    graph: Graph, kind: str, x: Value, y: Value, fill: Value, footprint: Footprint, own: Value, rank: int = 0
) -> None:
    """`own` is the weights of the footprint's cells, or else the cell for doubts."""
    op, layout = _window_on(kind, footprint, x, y)
    graph.add(op._replace(rank=rank), _on(layout, x), fill, own, out=_on(layout, y))


def add_convolution(
    graph: Graph, x: Value, y: Value, fill: Value, footprint: Footprint, w: Value, is_complex: bool
) -> None:
    """x and y may differ in size where the footprint extends.

    If they have one axis more than it, they are dense, and that axis has the parts of complex numbers.
    """
    op, layout = _window_on("window_convolution", footprint, x, y)
    if (last := len(footprint.reaches)) < len(x.shape):
        element = layout[ELEMENT]
        layout = (*layout[:ELEMENT], Axis(last, 2 * (element.size if element else 1), False))
    terms = prod(reach.taps for reach in footprint.reaches)
    op = op._replace(chain=chain(terms, y.dtype.char == "d"), is_complex=is_complex)
    graph.add(op, _on(layout, x), fill, w, out=_on(layout, y))


class Resample(NamedTuple):
    """``y[m]`` is the sum of ``h[m * down + shift - n * up] * x[n]``, along the middle one of three axes."""

    up: int
    down: int
    shift: int
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        y, h = cast(TensorSpec, out), cast(TensorSpec, inputs[1])
        signals, outputs, channels = y.shape
        return Inferred(
            (y,), PolyphaseProblem(signals, outputs, channels, self.up, self.down, int(h.shape[0])), _AXES
        )
