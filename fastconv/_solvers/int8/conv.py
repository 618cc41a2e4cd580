"""Convolution on the CPU's dot products: of 8-bit integers, or of bfloat16."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from fastconv import _kernels
from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem, IntegerProblem
from fastconv._graph.graph import Node
from fastconv._heuristics.boxes import Box, Boxes, ScratchLayout
from fastconv._heuristics.conv import dense
from fastconv._heuristics.int8 import conv as blocks
from fastconv._heuristics.int8.conv import WORD, FoldConfig, FoldTiling, WordConfig, WordTiling
from fastconv._heuristics.threads import Schedule
from fastconv._kernels.runtime.partition import BoxKernel
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import BoxedSolver, Params, T, fields_of
from fastconv._solvers.conv.depthwise import MOST_GROUP_INPUTS, groups_of
from fastconv._solvers.conv.packing import Packed, PhasePanels
from fastconv._solvers.conv.phases import Phase
from fastconv._solvers.int8.packing import FlippedWords, FoldedWords, RunWords, WordPacker, Words
from fastconv._solvers.int8.tables import fill_with_real_bias, pack_integers
from fastconv._solvers.neighbours import neighbours
from fastconv._solvers.protocol import Adapter, C, Planned

AnyConv = IntegerProblem | ConvProblem
#: Beyond this, most of what the depthwise kernel stages and folds is never read.
MOST_FOLDED_STRIDE = 8


class OnWords(BoxedSolver[C, T]):
    """It uses the machine's first dot product."""

    is_elastic = True
    #: The families of dot products that it takes besides the plain ones, and whether it needs 16-bit terms.
    families: tuple[str, ...] = ()
    is_wide = False

    def __init__(self, name: str) -> None:
        self.name = name

    def pack(self, program: Builder, node: Node, whole: ConvProblem, pairs: PhasePanels) -> Packed:
        packer = WordPacker(program, whole, cast("Sequence[tuple[Phase, Words]]", pairs))
        if isinstance(node.problem, IntegerProblem):
            return pack_integers(program, node, packer)
        return packer.pack_bfloat16(program, node.input(1), node.inputs[2])

    def fill_gaps(self, node: Node, program: Builder) -> None:
        fill = fill_with_real_bias if isinstance(node.problem, IntegerProblem) else super().fill_gaps
        fill(node, program)


class Dense(OnWords[WordConfig, WordTiling]):
    tiling, families, free_fields = WordTiling, ("flipped", "amx"), ("depth_block", "band_kb")

    def why_not_phase(self, problem: ConvProblem, machine: Machine) -> str | None:
        if machine.dots[0].terms == "bfloat16" and problem.group_inputs % 2:
            return f"needs an even number of input channels per group, got {problem.group_inputs}"
        return None

    def _config(self, problem: ConvProblem, merge: int, machine: Machine) -> WordConfig:
        panel = blocks.word_panel(problem, merge, machine)
        # Bytes make boxes of many pixels, and so few tasks, which only large weights repay.
        band = dense.band_kb(machine) // (4 if problem.weight_count < machine.l2 // 8 else 1)
        return WordConfig(panel, merge, dense.depth_for(panel, machine), band)

    def phase_configs(self, problem: ConvProblem, machine: Machine) -> Iterator[WordConfig]:
        best, *others = blocks.merges(problem, machine)
        yield (default := self._config(problem, best, machine))
        band, depth = default.band_kb, default.depth_block
        yield from (self._config(problem, merge, machine) for merge in others[:2])
        is_fixed = default.merge > 1 or default.vectors == 1 or machine.dots[0].family
        depths = () if blocks.has_integer_tile(machine) else (depth * 4, max(1, depth // 2))
        widths, bands = () if is_fixed else range(2, 5), (band // 2, band // 4, band * 2)
        yield from neighbours(default, vectors=widths, merge=(), depth_block=depths, band_kb=bands)

    def panels(self, problem: ConvProblem, config: WordConfig, machine: Machine) -> Words:
        width, dot = config.vectors * machine.lanes(WORD), machine.dots[0]
        kind = FlippedWords if dot.family == "flipped" else RunWords
        return kind(width, problem.group_outputs, terms=dot.terms, merge=config.merge)

    def params(self, tiling: WordTiling, box: Box, layout: ScratchLayout) -> Params:
        return {
            **fields_of(tiling, "is_bfloat16", "is_far", "size", "panel", "units", "row_taps", "depth"),
            **fields_of(tiling.config, "merge", "depth_block"),
            "in_place": tiling.may_read_x,
            "in_channels": tiling.problem.group_inputs,
            "out_channels": tiling.problem.group_outputs,
            "part": tiling.part(box),
            "cells": tiling.steps(tiling.runs(box), box)[1],
        }

    def kernel(self, tiling: WordTiling, params: Params, program: Builder) -> BoxKernel:
        problem, machine, dot = tiling.problem, tiling.machine, tiling.machine.dots[0]
        has_tile = blocks.has_integer_tile(machine)
        keeps_denormals = tiling.is_bfloat16 and not program.flush_denormals
        # It must add in the order of the instruction, since the threads bear on which blocks it gets.
        emulation = ("baseline", "softamxbf16") if dot.family == "amx" else (machine.isa, "softbf16")
        modules = (
            (program.module("int8/tile_loops", dot.name),) if has_tile else (),
            () if has_tile else (program.module(dot.tile, dot.name),),
            (_kernels.load(dot.tile, *emulation),) if keeps_denormals else (),
        )
        params["panel_step"] = self.panels(problem, tiling.config, machine).panel_step(problem, program)
        return cast(BoxKernel, program.module("int8/dense", "float32").channel_lanes(params, *modules))


class Depthwise(OnWords[FoldConfig, FoldTiling]):
    tiling, buffers = FoldTiling, ("staged", "words", "spread", "sums", "tables", "indices")

    def why_not_phase(self, problem: ConvProblem, machine: Machine) -> str | None:
        if problem.groups == 1 and problem.in_channels > 1:
            return "needs more than one group, or one input channel"
        if problem.group_inputs > MOST_GROUP_INPUTS:
            return f"needs at most {MOST_GROUP_INPUTS} input channels per group, got {problem.group_inputs}"
        if max(problem.stride) > MOST_FOLDED_STRIDE:
            return f"needs strides of at most {MOST_FOLDED_STRIDE}, got {problem.spatial(problem.stride)}"
        if problem.span(0) * problem.span(1) * problem.span(2) > machine.l2 // 8 + 4 * problem.taps:
            return "would stage too much of a widely dilated window"
        return None

    def phase_configs(self, problem: ConvProblem, machine: Machine) -> Iterator[FoldConfig]:
        row = machine.l1 * (4 if blocks.may_roll(problem, machine) else 1) >> 10
        band = dense.band_kb(machine) // 2
        yield (default := FoldConfig(row, band))
        yield from neighbours(default, row_kb=(row // 2, row * 2, row * 4), band_kb=(band // 8, band * 2))

    def panels(self, problem: ConvProblem, config: FoldConfig, machine: Machine) -> Words:
        tiling, terms = FoldTiling(problem, config, machine), machine.dots[0].terms
        return FoldedWords(tiling.lanes, problem.out_channels, overlap=True, terms=terms, merge=tiling.merge)

    def params(self, tiling: FoldTiling, box: Box, layout: ScratchLayout) -> Params:
        own = {"groups": groups_of(tiling.problem), "terms": tiling.capacity, "part": tiling.part(box)}
        return own | fields_of(tiling, "may_roll", "tile", "merge", "period", "advance")

    def kernel(self, tiling: FoldTiling, params: Params, program: Builder) -> BoxKernel:
        tiles = program.module("int8/depthwise_loops", tiling.machine.dots[0].name)
        return cast(BoxKernel, program.module("int8/depthwise", "float32").channel_lanes(params, tiles))


class OnDotProduct(Adapter[AnyConv, C, Boxes]):
    """A solver on words, given a machine that has only the dot product for the problem."""

    def __init__(self, solver: OnWords[C, Any]) -> None:
        super().__init__(solver)
        self.families, self.is_wide, self.is_elastic = solver.families, solver.is_wide, solver.is_elastic

    def adapted(self, problem: AnyConv, machine: Machine) -> tuple[ConvProblem, Machine]:
        if isinstance(problem, ConvProblem):
            conv, dot = problem, machine.bfloat16_dot()
        else:
            conv, dot = (
                problem.conv,
                machine.integer_dot(problem.is_centred and not self.is_wide, *self.families),
            )
        return conv, machine._replace(dots=(dot,) if dot else ())

    def why_not(self, problem: AnyConv, machine: Machine) -> str | None:
        if isinstance(problem, ConvProblem) and not problem.bfloat16:
            return 'needs bfloat16 x and w, or float32_math="bfloat16"'
        if not self.adapted(problem, machine)[1].dots:
            return f"needs a dot product that this CPU lacks under isa={machine.isa!r}"
        return super().why_not(problem, machine)

    def schedule(self, problem: AnyConv, config: C, machine: Machine) -> Schedule[Boxes]:
        conv, machine = self.adapted(problem, machine)
        return self.solver.schedule(conv, config, machine)

    def lower(self, node: Node, plan: Planned[AnyConv, C, Boxes], program: Builder) -> None:
        conv, machine = self.adapted(plan.problem, plan.machine)
        self.solver.lower(node, Planned(conv, plan.config, plan.schedule, machine), program)
