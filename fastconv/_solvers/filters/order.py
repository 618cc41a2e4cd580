"""Filters that only compare: maxima, minima and other ranks."""

from typing import Any, cast

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._core.machine import Machine
from fastconv._graph.ops.filters import RowFilter
from fastconv._graph.values import Value
from fastconv._heuristics.filters import networks
from fastconv._heuristics.filters.problem import PLANE, ROW, FilterProblem
from fastconv._kernels.runtime.kernel import Kernel
from fastconv._solvers.filters.rows import Operands, RowWalker, every_tap, tap_table

#: With more rows, prefixes and suffixes take fewer loads than the window itself.
_FEW_ROWS = 8
#: For each output of a histogram: to find the rank, and to slide each run.
_SEARCH_CYCLES, _RUN_CYCLES = 15, 4


class BoxExtrema(RowWalker):
    name, module = "box_extrema", "extrema"

    def cycles_per_vector(self, problem: FilterProblem, machine: Machine) -> float:
        return problem.taps[PLANE] + min(problem.terms, 2 * _FEW_ROWS)

    def kernel(
        self, module: Any, grid: dict[str, Any], op: RowFilter, own: Operands
    ) -> tuple[Kernel, Operands]:
        return module.extrema(grid, op.rank != 0, op.reaches[ROW].taps > _FEW_ROWS, 0), own


class WindowExtrema(RowWalker):
    """Two stretches whose length is a power of two cover each run, so the cost follows the runs."""

    name, module = "window_extrema", "extrema"

    def cycles_per_vector(self, problem: FilterProblem, machine: Machine) -> float:
        return 2 * (problem.runs + problem.levels)

    def kernel(
        self, module: Any, grid: dict[str, Any], op: RowFilter, own: Operands
    ) -> tuple[Kernel, Operands]:
        runs = cast(Array, op.runs)[::-1]
        levels = np.frexp(runs[:, 3])[1] - 1
        rests = runs[:, 3] - (1 << levels)
        which, is_first = np.nonzero(np.column_stack([rests > 0, np.ones(len(runs), bool)]))
        taps = tap_table(runs, which, np.where(is_first, 0, rests[which]), levels[which])
        return module.extrema(grid, op.rank != 0, False, len(which)), [taps, *own]


class RankNetwork(RowWalker):
    name, module, has_wires = "rank_network", "ranks", True

    def why_not(self, problem: FilterProblem, machine: Machine) -> str | None:
        if problem.terms > networks.MOST_WIRES:
            return f"needs a window of at most {networks.MOST_WIRES} cells, got {problem.terms}"
        return None

    def cycles_per_vector(self, problem: FilterProblem, machine: Machine) -> float:
        return networks.cycles_per_vector(problem.terms)

    def kernel(
        self, module: Any, grid: dict[str, Any], op: RowFilter, own: Operands
    ) -> tuple[Kernel, Operands]:
        taps = every_tap(op)
        count = taps.shape[0]
        steps = np.array([(*step, 0, 0)[:5] for step in networks.selection(count, op.rank)], np.int32)
        way = "nine" if (count, op.rank) == (9, 4) else "network"
        return module.ranks(grid, way, count, op.rank, len(steps)), [taps, *own, Value.of(steps)]


class RankHistogram(RowWalker):
    name, module = "rank_histogram", "ranks"

    def why_not(self, problem: FilterProblem, machine: Machine) -> str | None:
        return None if problem.itemsize == 1 else f"needs 8-bit elements, got {8 * problem.itemsize} bits"

    def cycles_per_vector(self, problem: FilterProblem, machine: Machine) -> float:
        return machine.vector_bytes * (_SEARCH_CYCLES + _RUN_CYCLES * problem.runs)

    def kernel(
        self, module: Any, grid: dict[str, Any], op: RowFilter, own: Operands
    ) -> tuple[Kernel, Operands]:
        runs = cast(Array, op.runs)
        which, is_last = np.divmod(np.arange(2 * len(runs)), 2)
        taps = tap_table(runs, which, is_last * (runs[which, 3] - 1))
        return module.ranks(grid, "histogram", len(which), op.rank, 0), [taps, *own, None]
