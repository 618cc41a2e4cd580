"""Along one axis: how a result is chunked, and which cells of which input chunks each of its chunks reads."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Chunks = tuple[int, ...]


class Run(NamedTuple):
    """Neighbouring cells of a window that all come from one chunk."""

    chunk: int
    source: slice  #: in the chunk; one cell, if that is repeated
    target: slice  #: in the window


class Reach(NamedTuple):
    """A window along one axis. Cells in no run are zeros."""

    size: int
    runs: list[Run]


class Axis(NamedTuple):
    """The batch, the channels and each spatial axis are each one of these."""

    size: int
    span: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    mode: str = "zeros"

    @property
    def outputs(self) -> int:
        return max(0, (self.before + self.size + self.after - self.span) // self.stride + 1)

    def output_chunks(self, chunks: Chunks) -> Chunks:
        """Regular if these are. Otherwise output `i` goes with the chunk that holds cell ``i * stride``."""
        return _scaled(chunks, self.outputs, lambda cells: -(-cells // self.stride))

    def input_chunks(self, chunks: Chunks) -> Chunks:
        """Chunks for the input, from those of the outputs."""
        return _scaled(chunks, self.size, lambda outputs: outputs * self.stride)

    def padding(self, chunks: Chunks, output_chunks: Chunks) -> tuple[int, int]:
        """What is left to the kernel. Along an axis that is cut, the windows hold their own padding."""
        return (self.before, self.after) if len(chunks) == len(output_chunks) == 1 else (0, 0)

    def reaches(self, chunks: Chunks, output_chunks: Chunks) -> list[Reach]:
        """The window of each chunk of outputs."""
        if len(chunks) == len(output_chunks) == 1:
            whole = slice(0, self.size)
            return [Reach(self.size, [Run(0, whole, whole)])]
        starts, reaches = [0, *accumulate(chunks)], []
        for first, end in pairwise([0, *accumulate(output_chunks)]):
            low = first * self.stride - self.before
            high = (end - 1) * self.stride - self.before + self.span
            reaches.append(Reach(high - low, self._runs(starts, low, high)))
        return reaches

    def _runs(self, starts: Sequence[int], low: int, high: int) -> list[Run]:
        runs, cell = [], low
        while cell < high:
            source, step, count = self._origin(cell)
            count = min(count, high - cell)
            if source is not None:
                chunk = bisect_right(starts, source) - 1
                local = source - starts[chunk]
                count = min(count, {1: starts[chunk + 1] - source, -1: local + 1, 0: count}[step])
                stop = local + (step * count or 1)
                within = slice(local, None if stop < 0 else stop, -1 if step < 0 else None)
                runs.append(Run(chunk, within, slice(cell - low, cell - low + count)))
            cell += count
        return runs

    def _origin(self, cell: int) -> tuple[int | None, int, int]:
        """The cell that this one repeats, the step to the next one's, and for how long that holds."""
        size = self.size
        if 0 <= cell < size:
            return cell, 1, size - cell
        rest = -cell if cell < 0 else size + self.after - cell
        if self.mode == "zeros":
            return None, 0, rest
        if self.mode == "replicate" or size == 1:
            return min(max(cell, 0), size - 1), 0, rest
        if self.mode == "circular":
            return cell % size, 1, rest
        repeats_edge = self.mode == "symmetric"
        period = 2 * size - (0 if repeats_edge else 2)
        phase = cell % period
        return (phase, 1, rest) if phase < size else (period - phase - repeats_edge, -1, rest)


def _scaled(chunks: Chunks, size: int, scale: Callable[[int], int]) -> Chunks:
    """Regular chunks are those that Zarr can store: all alike, but for a smaller last one."""
    if len(set(chunks[:-1])) == 1 and 0 < chunks[-1] <= chunks[0]:
        ends: Iterable[int] = range(0, size, scale(chunks[0]))
    else:
        ends = map(scale, accumulate(chunks[:-1]))
    edges = [0, *sorted({end for end in ends if 0 < end < size}), size]
    return tuple(end - start for start, end in pairwise(edges))


def axes_of(sizes: Sequence[int], kernel: Sequence[int], options: dict[str, Any]) -> list[Axis]:
    """The spatial axes of a call whose options `fastconv.explain` has accepted."""
    rank, padding = len(kernel), options["padding"]
    strides, gaps = (np.broadcast_to(options[name], rank).tolist() for name in ("stride", "dilation"))
    axes = []
    for i, size in enumerate(sizes):
        reach = gaps[i] * (kernel[i] - 1)
        if isinstance(padding, str):
            same = max(0, reach - (size - 1) % strides[i])
            named = {"valid": (0, 0), "full": (reach, reach), "causal": (reach, 0)}
            pads: NDArray[Any] = np.array(named.get(padding, (same // 2, same - same // 2)))
        else:
            is_per_axis = np.iterable(padding) and len(list(padding)) == rank
            pads = np.broadcast_to(padding[i] if is_per_axis else padding, 2)
        axes.append(Axis(size, reach + 1, strides[i], int(pads[0]), int(pads[1]), options["padding_mode"]))
    return axes
