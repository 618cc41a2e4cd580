"""Convolution on the CPU's dot products: of 8-bit integers, or of bfloat16."""

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar, cast

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem, IntegerProblem
from fastconv._graph.graph import Node
from fastconv._heuristics.boxes import Box, Boxes, Layout, Tiling
from fastconv._heuristics.conv import dense
from fastconv._heuristics.int8.conv import (
    WORD,
    FoldConfig,
    FoldTiling,
    WordConfig,
    WordTiling,
    may_roll,
    merges,
    word_panel,
)
from fastconv._heuristics.threads import Schedule
from fastconv._kernels.runtime.partition import BoxKernel
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import BoxedSolver, Transposed
from fastconv._solvers.conv.depthwise import MOST_GROUP_INPUTS
from fastconv._solvers.conv.packing import Packed, Panels
from fastconv._solvers.conv.phases import Phase
from fastconv._solvers.int8.packing import FoldedWords, RunWords, WordPacker, Words
from fastconv._solvers.int8.tables import fill_with_real_bias, pack_integers
from fastconv._solvers.neighbours import neighbours
from fastconv._solvers.protocol import Planned, Solver

C = TypeVar("C")
T = TypeVar("T", bound=Tiling)
AnyConv = IntegerProblem | ConvProblem
#: Beyond this, most of what the depthwise kernel stages and folds is never read.
MOST_FOLDED_STRIDE = 8


class _OnWords(BoxedSolver[C, T]):
    """It uses the machine's first dot product."""

    def pack(
        self,
        program: Builder,
        node: Node,
        whole: ConvProblem,
        phases: Sequence[Phase],
        layouts: Sequence[Panels],
    ) -> Packed:
        packer = WordPacker(whole, phases, cast("Sequence[Words]", layouts))
        if isinstance(node.problem, IntegerProblem):
            return pack_integers(program, node, packer)
        return packer.pack_bfloat16(program, node.input(1), node.inputs[2])

    def fill_gaps(self, node: Node, program: Builder) -> None:
        (fill_with_real_bias if isinstance(node.problem, IntegerProblem) else super().fill_gaps)(
            node, program
        )


class _Dense(_OnWords[WordConfig, WordTiling]):
    def why_not(self, problem: ConvProblem, machine: Machine) -> str | None:
        if machine.dots[0].terms == "bfloat16" and problem.group_inputs % 2:
            return f"needs an even number of input channels per group, got {problem.group_inputs}"
        return None

    def _config(self, problem: ConvProblem, merge: int, machine: Machine) -> WordConfig:
        panel = word_panel(problem, merge, machine)
        # Bytes make boxes of many pixels, and so few tasks, which only large weights repay.
        band = dense.band_kb(machine) // (4 if problem.weight_count < machine.l2 // 8 else 1)
        return WordConfig(panel, merge, dense.depth_for(panel, machine), band)

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[WordConfig]:
        best, *others = merges(problem, machine)
        yield (default := self._config(problem, best, machine))
        band, depth = default.band_kb, default.depth_block
        yield from (self._config(problem, merge, machine) for merge in others[:2])
        yield from neighbours(
            default,
            vectors=range(2, 5) if default.merge == 1 and default.vectors > 1 else (),
            merge=(),
            depth_block=(depth * 4, max(1, depth // 2)),
            band_kb=(band // 2, band // 4, band * 2),
        )

    def tiling(self, problem: ConvProblem, config: WordConfig, machine: Machine) -> WordTiling:
        return WordTiling(problem, config, machine)

    def panels(self, problem: ConvProblem, config: WordConfig, machine: Machine) -> Words:
        width = config.vectors * machine.lanes(WORD)
        return RunWords(width, problem.group_outputs, terms=machine.dots[0].terms, merge=config.merge)

    def kernel(self, tiling: WordTiling, box: Box, layout: Layout, program: Builder) -> BoxKernel:
        job: dict[str, object] = {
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
        tile = (program.module("primitives/gemm_tile", tiling.machine.dots[0].name),)
        keeps_denormals = tiling.is_bfloat16 and not program.flush_denormals
        emulation = (program.module("primitives/gemm_tile", "softbf16"),) if keeps_denormals else ()
        kernel: BoxKernel = program.module("int8/dense", "float32").channel_lanes(job, tile, emulation)
        return kernel


class _Depthwise(_OnWords[FoldConfig, FoldTiling]):
    def why_not(self, problem: ConvProblem, machine: Machine) -> str | None:
        if problem.groups == 1 and problem.in_channels > 1:
            return "needs more than one group, or one input channel"
        if problem.group_inputs > MOST_GROUP_INPUTS:
            return f"needs at most {MOST_GROUP_INPUTS} input channels per group, got {problem.group_inputs}"
        if max(problem.stride) > MOST_FOLDED_STRIDE:
            return f"needs strides of at most {MOST_FOLDED_STRIDE}, got {problem.spatial(problem.stride)}"
        if problem.span(0) * problem.span(1) * problem.span(2) > machine.l2 // 8 + 4 * problem.taps:
            return "would stage too much of a widely dilated window"
        return None

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[FoldConfig]:
        row, band = machine.l1 * (4 if may_roll(problem, machine) else 1) >> 10, dense.band_kb(machine) // 2
        yield (default := FoldConfig(row, band))
        yield from neighbours(default, row_kb=(row // 2, row * 2, row * 4), band_kb=(band // 8, band * 2))

    def tiling(self, problem: ConvProblem, config: FoldConfig, machine: Machine) -> FoldTiling:
        return FoldTiling(problem, config, machine)

    def panels(self, problem: ConvProblem, config: FoldConfig, machine: Machine) -> Words:
        tiling, terms = FoldTiling(problem, config, machine), machine.dots[0].terms
        return FoldedWords(tiling.lanes, problem.out_channels, overlap=True, terms=terms, merge=tiling.merge)

    def kernel(self, tiling: FoldTiling, box: Box, layout: Layout, program: Builder) -> BoxKernel:
        problem = tiling.problem
        job: dict[str, object] = {
            "may_roll": tiling.may_roll,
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
        tiles = program.module("int8/depthwise_loops", tiling.machine.dots[0].name)
        kernel: BoxKernel = program.module("int8/depthwise", "float32").channel_lanes(job, tiles)
        return kernel


def _narrowed(problem: AnyConv, machine: Machine) -> tuple[ConvProblem, Machine]:
    """The convolution itself, and a machine with only the dot product for it, if it has one."""
    if isinstance(problem, ConvProblem):
        return problem, machine._replace(
            dots=tuple(dot for dot in machine.dots if dot.terms == "bfloat16")[:1]
        )
    dot = machine.integer_dot(problem.is_centred)
    return problem.conv, machine._replace(dots=(dot,) if dot else ())


class OnDotProduct(Solver[AnyConv, C, Boxes], Generic[C, T]):
    """A solver on words, for forward and transposed passes."""

    def __init__(self, name: str, inner: _OnWords[C, T]) -> None:
        self.name = inner.name = name
        self._solvers: dict[str, Solver[ConvProblem, C, Boxes]] = {
            "forward": inner,
            "transposed": Transposed(inner),
        }

    def why_not(self, problem: AnyConv, machine: Machine) -> str | None:
        if isinstance(problem, ConvProblem) and not problem.bfloat16:
            return 'needs bfloat16 x and w, or float32_math="bfloat16"'
        conv, machine = _narrowed(problem, machine)
        if not machine.dots:
            return f"needs a dot product that this CPU lacks under isa={machine.isa!r}"
        return self._solvers[conv.kind].why_not(conv, machine)

    def configs(self, problem: AnyConv, machine: Machine) -> Iterator[C]:
        conv, machine = _narrowed(problem, machine)
        return self._solvers[conv.kind].configs(conv, machine)

    def cost(self, problem: AnyConv, config: C, machine: Machine) -> float:
        conv, machine = _narrowed(problem, machine)
        return self._solvers[conv.kind].cost(conv, config, machine)

    def schedule(self, problem: AnyConv, config: C, machine: Machine) -> Schedule[Boxes]:
        conv, machine = _narrowed(problem, machine)
        return self._solvers[conv.kind].schedule(conv, config, machine)

    def lower(self, node: Node, plan: Planned[AnyConv, C, Boxes], program: Builder) -> None:
        conv, machine = _narrowed(plan.problem, plan.machine)
        self._solvers[conv.kind].lower(node, Planned(conv, plan.config, plan.schedule, machine), program)


BFLOAT16_DENSE = OnDotProduct("dense_bfloat16", _Dense())
INTEGER_SOLVERS = (OnDotProduct("integer_dense", _Dense()), OnDotProduct("integer_depthwise", _Depthwise()))
