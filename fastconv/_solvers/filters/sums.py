"""Correlations and means in SciPy's order of summation, and convolutions with compensated sums."""

from typing import Any

from fastconv._graph.ops.filters import RowFilter
from fastconv._heuristics.filters.problem import COLUMN, FORMS, PLANE, ROW
from fastconv._kernels.runtime.kernel import Kernel
from fastconv._solvers.filters.rows import Operands, RowWalker, every_tap

_BEFORE_PLANES, _BEFORE_ROWS, _LAST = range(3)


class SeparableSums(RowWalker):
    name, module = "separable_sums", "sums"

    def kernel(
        self, module: Any, grid: dict[str, Any], op: RowFilter, own: Operands
    ) -> tuple[Kernel, Operands]:
        passes = {each.axis: (FORMS.index(each.form), each.divisor) for each in op.passes}
        later = list(passes)[list(passes).index(COLUMN) :] if COLUMN in passes and not op.is_sum else []
        turn = _BEFORE_PLANES if PLANE in later else _BEFORE_ROWS if ROW in later else _LAST
        return module.separable(grid, passes, turn, op.blend, op.is_sum), own


class WindowSums(RowWalker):
    name, module = "window_sums", "sums"

    def kernel(
        self, module: Any, grid: dict[str, Any], op: RowFilter, own: Operands
    ) -> tuple[Kernel, Operands]:
        taps = every_tap(op)
        return module.window(grid, taps.shape[0]), [taps, *own]


class WindowConvolution(RowWalker):
    name, module = "window_convolution", "sums"

    def kernel(
        self, module: Any, grid: dict[str, Any], op: RowFilter, own: Operands
    ) -> tuple[Kernel, Operands]:
        taps = every_tap(op)
        return module.window(grid, taps.shape[0], op.chain, op.is_complex), [taps, *own]


class RunningMeans(RowWalker):
    name, module = "running_means", "means"

    def cycles_per_vector(self, problem: object, machine: object) -> float:
        return 8

    def kernel(
        self, module: Any, grid: dict[str, Any], op: RowFilter, own: Operands
    ) -> tuple[Kernel, Operands]:
        return module.running(grid), ()
