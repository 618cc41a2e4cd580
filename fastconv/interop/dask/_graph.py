"""Builds task graphs in which chunks exchange halos.

A halo is cut out by a task of its own, beside its chunk, so that only halos travel between workers and wait
in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from fastconv.interop.dask._axes import Chunks, Reach

Array = NDArray[Any]
Index = tuple[int, ...]
Slices = tuple[slice, ...]


def windows(reaches: Sequence[Sequence[Reach]]) -> Iterator[tuple[Index, tuple[Reach, ...]]]:
    """The index of each chunk of outputs, with its window."""
    return zip(product(*(range(len(axis)) for axis in reaches)), product(*reaches), strict=True)


def parts_of(window: Sequence[Reach]) -> Iterator[tuple[Index, Slices, Slices]]:
    """The chunk, the cells in it, and the cells in the window, of each part of a window."""
    for runs in product(*(reach.runs for reach in window)):
        chunk, source, target = zip(*runs, strict=True)
        yield chunk, source, target


def _cut(cells: Slices, block: Array) -> Array:
    return np.array(block[cells], order="K")


def _assembled(
    shape: Index, dtype: Any, cells: Sequence[tuple[Slices, Slices]], parts: Sequence[Array]
) -> Array:
    views = [part[source] for part, (source, _) in zip(parts, cells, strict=True)]
    if len(views) == 1 and views[0].shape == shape:
        return views[0]
    window = np.zeros(shape, dtype)
    for view, (_, target) in zip(views, cells, strict=True):
        if hasattr(view, "mask"):
            raise TypeError(
                "a chunk is a masked array, whose mask would be ignored; use dask.array.ma.filled"
            )
        window[target] = view
    return window


def _with_window(
    function: Callable[..., Any], count: int, recipe: tuple[Index, Any, Any], *arrays: Array
) -> Any:
    return function(_assembled(*recipe, arrays[count:]), *arrays[:count])


def _summed(shape: Index, dtype: Any, cells: Sequence[tuple[Slices, Slices]], *parts: Array) -> Array:
    total = np.zeros(shape, dtype)
    for part, (source, target) in zip(parts, cells, strict=True):
        view, part = total[target], part[source]
        repeated = tuple(axis for axis, size in enumerate(view.shape) if size != part.shape[axis])
        view += part.sum(repeated, keepdims=True) if repeated else part
    return total


class Graph:
    """The tasks of one result."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tasks: dict[Any, Any] = {}

    def _part(self, key: Any, shape: Sequence[int], cells: Slices) -> tuple[Any, Slices]:
        """Where to find some cells of a block: in a copy of their own, unless they are most of it."""
        counts = [len(range(size)[part]) for size, part in zip(shape, cells, strict=True)]
        if 2 * np.prod(counts) >= np.prod(shape):
            return key, cells
        halo = (f"halo-{self.name}", len(self.tasks))
        self.tasks[halo] = (partial(_cut, cells), key)
        return halo, (slice(None),) * len(cells)

    def gather(
        self, index: Index, function: Callable[..., Any], x: Any, window: Sequence[Reach], *others: Any
    ) -> None:
        """Make a chunk ``function(window of x, *others)``. The others are keys."""
        keys, cells = [], []
        for chunk, source, target in parts_of(window):
            shape = [sizes[i] for sizes, i in zip(x.chunks, chunk, strict=True)]
            key, source = self._part((x.name, *chunk), shape, source)
            keys.append(key)
            cells.append((source, target))
        recipe = (tuple(reach.size for reach in window), x.dtype, cells)
        self.tasks[self.name, *index] = (partial(_with_window, function, len(others), recipe), *others, *keys)

    def scatter(
        self, blocks: Sequence[tuple[Any, Sequence[Reach]]], chunks: Sequence[Chunks], dtype: Any
    ) -> None:
        """The adjoint of `gather`: make each chunk the sum of the blocks' cells that stand for its own."""
        found: dict[Index, list[Any]] = {index: [] for index in np.ndindex(*map(len, chunks))}
        for block, window in blocks:
            for chunk, source, target in parts_of(window):
                key, target = self._part(block, [reach.size for reach in window], target)
                found[chunk].append((key, (target, source)))
        for index, parts in found.items():
            shape = tuple(sizes[i] for sizes, i in zip(chunks, index, strict=True))
            function = partial(_summed, shape, dtype, [cells for _, cells in parts])
            self.tasks[self.name, *index] = (function, *(key for key, _ in parts))

    def array(self, chunks: Sequence[Chunks], dtype: Any, *inputs: Any) -> Any:
        graph = HighLevelGraph.from_collections(self.name, self.tasks, dependencies=inputs)
        meta = np.empty((0,) * len(chunks), dtype)
        return da.Array(graph, self.name, tuple(chunks), meta=meta)
