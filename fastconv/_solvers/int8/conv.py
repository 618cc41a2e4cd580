"""Convolution on the CPU's dot products: of 8-bit integers, or of bfloat16."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from fastconv import _kernels
from fastconv._core.isa import Dot
from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem, IntegerProblem
from fastconv._heuristics.boxes import Box, Layout
from fastconv._heuristics.conv import dense
from fastconv._heuristics.int8 import conv as narrow
from fastconv._heuristics.int8.conv import WORD, FoldConfig, FoldTiling, WordConfig, WordTiling, term_size
from fastconv._heuristics.threads import Schedule
from fastconv._kernels.runtime.program import Program
from fastconv._solvers.conv import phases as pieces
from fastconv._solvers.conv.boxed import BoxedSolver
from fastconv._solvers.conv.depthwise import MOST_GROUP_INPUTS
from fastconv._solvers.int8.packing import FoldedWords, RunWords, WordPacker
from fastconv._solvers.int8.tables import IntegerPacker, IntegerRoutine
from fastconv._solvers.neighbours import neighbours
from fastconv._solvers.nn.elementwise import program_within
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.routine import Kernel

C = TypeVar("C")
#: Beyond this, most of what the depthwise kernel stages and folds is never read.
MOST_FOLDED_STRIDE = 8


def _tile(target: Target, kernel: str, function: str) -> int:
    address: int = _kernels.load(kernel, target.machine.isa, target.machine.dots[0].name).EXPORTS[function]
    return address


def _emulated_tile(target: Target) -> int:
    address: int = _kernels.load("primitives/gemm_tile", target.machine.isa, "softbf16").EXPORTS["multiply"]
    return address


class _OnWords(BoxedSolver[C]):
    """It uses the machine's first dot product."""

    def packer(self, problem: ConvProblem, parts: Sequence[pieces.Phase], panels: Any, target: Target) -> Any:
        if target.machine.dots[0].terms == "bfloat16":
            return WordPacker(problem, parts, panels, target)
        return IntegerPacker(problem, parts, panels, target).lay_tables_out()

    def routine(self, problem: ConvProblem, packer: Any, program: Program, target: Target) -> Any:
        if not isinstance(packer, IntegerPacker):
            return super().routine(problem, packer, program, target)
        fill = None
        if pieces.has_gaps(problem):  # in float64, which holds any int32 bias
            fill = program_within(problem._replace(dtype="float64"), True, target._replace(dtype="float64"))
        return IntegerRoutine(packer, program, fill)


class _Dense(_OnWords[WordConfig]):
    def refuse(self, problem: ConvProblem, machine: Machine) -> str | None:
        if machine.dots[0].terms == "bfloat16" and problem.group_inputs % 2:
            return f"needs an even number of input channels per group, got {problem.group_inputs}"
        return None

    def _config(self, problem: ConvProblem, merge: int, machine: Machine) -> WordConfig:
        panel = narrow.word_panel(problem, merge, machine)
        # Bytes make boxes of many pixels, and so few tasks, which only large weights repay.
        band = dense.band_kb(machine) // (4 if problem.weight_count < machine.l2 // 8 else 1)
        return WordConfig(panel, merge, dense.depth_for(panel, machine), band)

    def choose(self, problem: ConvProblem, machine: Machine) -> WordConfig:
        return self._config(problem, narrow.merges(problem, machine)[0], machine)

    def vary(self, problem: ConvProblem, machine: Machine) -> Iterator[WordConfig]:
        default = self.choose(problem, machine)
        band, depth = default.band_kb, default.depth_block
        yield from (self._config(problem, merge, machine) for merge in narrow.merges(problem, machine)[1:3])
        yield from neighbours(
            default,
            vectors=range(2, 5) if default.merge == 1 and default.vectors > 1 else (),
            merge=(),
            depth_block=(depth * 4, max(1, depth // 2)),
            band_kb=(band // 2, band // 4, band * 2),
        )

    def tiling(self, problem: ConvProblem, config: WordConfig, machine: Machine) -> WordTiling:
        return WordTiling(problem, config, machine)

    def panels(self, problem: ConvProblem, config: WordConfig, machine: Machine) -> Any:
        width, capacity = config.vectors * machine.lanes(WORD), WORD // term_size(machine)
        return RunWords(width, capacity, config.merge, narrow.is_one_run(problem))

    def kernel(self, tiling: WordTiling, box: Box, layout: Layout, target: Target) -> Kernel:
        job = {
            "multiply": _tile(target, "primitives/gemm_tile", "multiply"),
            "multiply_tiny": _emulated_tile(target)
            if tiling.is_bfloat16 and not target.flush_denormals
            else 0,
            "is_bfloat16": tiling.is_bfloat16,
            "in_place": tiling.may_read_x,
            "is_far": tiling.is_far,
            "size": tiling.size,
            "in_channels": tiling.problem.group_inputs,
            "out_channels": tiling.problem.group_outputs,
            "panel": tiling.panel,
            "units": tiling.units,
            "merge": tiling.config.merge,
            "row_taps": tiling.row_taps,
            "depth": tiling.depth,
            "depth_block": tiling.config.depth_block,
            "part": tiling.part(box),
            "cells": tiling.steps(tiling.runs(box), box)[1],
        }
        job.update(zip(("staged", "sums", "tables"), layout.offsets, strict=True))
        kernel: Kernel = target.kernel("int8/dense").channel_lanes(job)
        return kernel


class _Depthwise(_OnWords[FoldConfig]):
    def refuse(self, problem: ConvProblem, machine: Machine) -> str | None:
        if problem.groups == 1 and problem.in_channels > 1:
            return "needs more than one group, or one input channel"
        if problem.group_inputs > MOST_GROUP_INPUTS:
            return f"needs at most {MOST_GROUP_INPUTS} input channels per group, got {problem.group_inputs}"
        if max(problem.stride) > MOST_FOLDED_STRIDE:
            return f"needs strides of at most {MOST_FOLDED_STRIDE}, got {problem.spatial(problem.stride)}"
        if problem.span(0) * problem.span(1) * problem.span(2) > machine.l2 // 8 + 4 * problem.taps:
            return "would stage too much of a widely dilated window"
        return None

    def choose(self, problem: ConvProblem, machine: Machine) -> FoldConfig:
        return FoldConfig(
            machine.l1 * (4 if narrow.may_roll(problem, machine) else 1) >> 10, dense.band_kb(machine) // 2
        )

    def vary(self, problem: ConvProblem, machine: Machine) -> Iterable[FoldConfig]:
        row, band = default = self.choose(problem, machine)
        return neighbours(default, row_kb=(row // 2, row * 2, row * 4), band_kb=(band // 8, band * 2))

    def tiling(self, problem: ConvProblem, config: FoldConfig, machine: Machine) -> FoldTiling:
        return FoldTiling(problem, config, machine)

    def panels(self, problem: ConvProblem, config: FoldConfig, machine: Machine) -> Any:
        tiling = FoldTiling(problem, config, machine)
        return FoldedWords(tiling.lanes, tiling.capacity, tiling.merge)

    def kernel(self, tiling: FoldTiling, box: Box, layout: Layout, target: Target) -> Kernel:
        problem = tiling.problem
        job = {
            "line": _tile(target, "int8/depthwise_tile", "line"),
            "roll": _tile(target, "int8/depthwise_tile", "roll") if tiling.may_roll else 0,
            "groups": {
                "in_channels": problem.group_inputs,
                "out_channels": problem.group_outputs,
                "channels": problem.out_channels,
            },
            "tile": tiling.tile,
            "terms": tiling.capacity,
            "merge": tiling.merge,
            "period": tiling.period,
            "advance": tiling.advance,
            "part": tiling.part(box),
        }
        job.update(
            zip(("staged", "words", "spread", "sums", "tables", "indices"), layout.offsets, strict=True)
        )
        kernel: Kernel = target.kernel("int8/depthwise").channel_lanes(job)
        return kernel


def _dot_for(problem: IntegerProblem | ConvProblem, machine: Machine) -> Dot | None:
    if isinstance(problem, IntegerProblem):
        return machine.integer_dot(problem.is_centred)
    return next((dot for dot in machine.dots if dot.terms == "bfloat16"), None)


class OnDotProduct(Solver[IntegerProblem | ConvProblem, Any]):
    """Gives a solver on words the convolution itself, and a machine with only the dot product for it."""

    def __init__(self, name: str, inner: _OnWords[Any]) -> None:
        self.name, self._inner = name, inner

    def _given(self, problem: IntegerProblem | ConvProblem, machine: Machine) -> tuple[ConvProblem, Machine]:
        dot = _dot_for(problem, machine)
        conv = problem if isinstance(problem, ConvProblem) else problem.conv
        return conv, machine._replace(dots=(dot,) if dot else ())

    def decline(self, problem: IntegerProblem | ConvProblem, machine: Machine) -> str | None:
        if isinstance(problem, ConvProblem) and not problem.bfloat16:
            return 'needs bfloat16 x and w, or float32_math="bfloat16"'
        if _dot_for(problem, machine) is None:
            return f"needs a dot product that this CPU lacks under isa={machine.isa!r}"
        return self._inner.decline(*self._given(problem, machine))

    def default_config(self, problem: IntegerProblem | ConvProblem, machine: Machine) -> Any:
        return self._inner.default_config(*self._given(problem, machine))

    def configs(self, problem: IntegerProblem | ConvProblem, machine: Machine) -> Iterable[Any]:
        return self._inner.configs(*self._given(problem, machine))

    def cost(self, problem: IntegerProblem | ConvProblem, config: Any, machine: Machine) -> float:
        conv, machine = self._given(problem, machine)
        return self._inner.cost(conv, config, machine)

    def schedule(self, problem: IntegerProblem | ConvProblem, config: Any, machine: Machine) -> Schedule:
        conv, machine = self._given(problem, machine)
        return self._inner.schedule(conv, config, machine)

    def build(self, problem: IntegerProblem | ConvProblem, config: Any, target: Target) -> Any:
        conv, machine = self._given(problem, target.machine)
        return self._inner.build(conv, config, target._replace(machine=machine))


BFLOAT16_DENSE = OnDotProduct("dense_bfloat16", _Dense())
INTEGER_SOLVERS = (OnDotProduct("integer_dense", _Dense()), OnDotProduct("integer_depthwise", _Depthwise()))
