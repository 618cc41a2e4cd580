"""Builds task graphs in which chunks exchange halos.

A halo is cut out by a task of its own, beside its chunk, so that only halos travel between workers and wait
in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer
from numpy.typing import NDArray

from fastconv.interop.dask._axes import Axis, Chunks, Reach

Array = NDArray[Any]
Index = tuple[int, ...]
Slices = tuple[slice, ...]
Key = tuple[Any, ...]


class Blocks(NamedTuple):
    """A Dask array less its graph."""

    name: str
    chunks: Sequence[Chunks]
    dtype: Any

    @classmethod
    def of(cls, array: Any) -> "Blocks":
        return cls(array.name, array.chunks, array.dtype)

    def indices(self) -> Iterator[Index]:
        return product(*(range(len(sizes)) for sizes in self.chunks))

    def shape(self, index: Index) -> Index:
        return tuple([sizes[i] for sizes, i in zip(self.chunks, index, strict=True)])


class Tiling(NamedTuple):
    """How the input and the outputs of the forward pass are cut."""

    axes: Sequence[Axis]
    x_chunks: Sequence[Chunks]
    y_chunks: Sequence[Chunks]

    def padding(self) -> tuple[tuple[int, int], ...]:
        return tuple(map(Axis.padding, *self))

    def windows(self) -> Iterator[tuple[Index, tuple[Reach, ...]]]:
        """The index of each chunk of outputs, with its window."""
        reaches = list(map(Axis.reaches, *self))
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

    def __init__(self, result: Blocks) -> None:
        self.result = result
        self.tasks: dict[Key, Any] = {}

    def _part(self, key: Key, shape: Index, cells: Slices) -> tuple[Key, Slices]:
        """Where to find some cells of a block: in a copy of their own, unless they are most of it."""
        count = prod([len(range(size)[part]) for size, part in zip(shape, cells, strict=True)])
        if 2 * count >= prod(shape):
            return key, cells
        halo = (f"halo-{self.result.name}", len(self.tasks))
        self.tasks[halo] = (partial(_cut, cells), key)
        return halo, (slice(None),) * len(cells)

    def gather(
        self, index: Index, function: Callable[..., Any], x: Blocks, window: Sequence[Reach], *others: Key
    ) -> None:
        """Make a chunk ``function(window of x, *others)``."""
        keys, cells = [], []
        for chunk, source, target in parts_of(window):
            key, source = self._part((x.name, *chunk), x.shape(chunk), source)
            keys.append(key)
            cells.append((source, target))
        recipe = (tuple(reach.size for reach in window), x.dtype, cells)
        task = partial(_with_window, function, len(others), recipe)
        self.tasks[self.result.name, *index] = (task, *others, *keys)

    def scatter(self, blocks: Sequence[tuple[Key, Sequence[Reach]]]) -> None:
        """The adjoint of `gather`: make each chunk the sum of the blocks' cells that stand for its own."""
        result = self.result
        found: dict[Index, list[Any]] = {index: [] for index in result.indices()}
        for block, window in blocks:
            shape = tuple(reach.size for reach in window)
            for chunk, source, target in parts_of(window):
                key, target = self._part(block, shape, target)
                found[chunk].append((key, (target, source)))
        for index, parts in found.items():
            function = partial(_summed, result.shape(index), result.dtype, [cells for _, cells in parts])
            self.tasks[result.name, *index] = (function, *(key for key, _ in parts))


class _Deferred(Layer):  # type: ignore[misc]
    """Tasks that are listed when a scheduler first asks for them."""

    def __init__(self, result: Blocks, fill: Callable[[Graph], None]) -> None:
        super().__init__()
        self._result, self._fill = result, fill

    @cached_property
    def _tasks(self) -> dict[Key, Any]:
        self._fill(graph := Graph(self._result))
        return graph.tasks

    def is_materialized(self) -> bool:
        return "_tasks" in vars(self)

    def get_output_keys(self) -> set[Key]:
        return {(self._result.name, *index) for index in self._result.indices()}

    def get_dependencies(self, key: Key, all_hlg_keys: object) -> set[Key]:
        """Every argument of a task is a key. Dask's own search would miss halos, which are not outputs."""
        return set(self._tasks[key][1:])

    def __getitem__(self, key: Key) -> Any:
        return self._tasks[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)


def array_of(result: Blocks, fill: Callable[[Graph], None], *inputs: Any) -> Any:
    """The Dask array whose tasks `fill` adds to a graph. It is pickled, if the scheduler is remote."""
    graph = HighLevelGraph.from_collections(result.name, _Deferred(result, fill), dependencies=inputs)
    meta = np.empty((0,) * len(result.chunks), result.dtype)
    return da.Array(graph, result.name, tuple(result.chunks), meta=meta)
