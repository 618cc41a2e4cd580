"""Winograd's F(4, 3) in integers. Unlike the float one it is exact."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._graph.values import Value
from fastconv._heuristics.boxes import Box, ScratchLayout
from fastconv._heuristics.conv.packing import packing_threads
from fastconv._heuristics.int8.conv import WORD
from fastconv._heuristics.int8.winograd import (
    BLOCK,
    VECTORS,
    IntegerWinogradConfig,
    IntegerWinogradTiling,
    line_of,
)
from fastconv._heuristics.threads import ceil_div
from fastconv._kernels.runtime.partition import BoxKernel
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import Params
from fastconv._solvers.conv.winograd import MOST_CELLS, shown_window
from fastconv._solvers.int8.conv import OnWords
from fastconv._solvers.int8.packing import TermOrder, Words
from fastconv._solvers.neighbours import neighbours

#: With fewer channels in a group, most lanes of the transforms are idle.
LEAST_CHANNELS = 4


class _PairWords(Words):
    """Words of two input channels, with the taps of a plane side by side. The marks follow all panels."""

    middle = 128

    def words(self, problem: ConvProblem) -> int:
        return problem.kernel[0] * ceil_div(problem.group_inputs, 2) * line_of(problem, 1).taps * 3

    def order(self, problem: ConvProblem) -> TermOrder:
        depth, height, width = problem.kernel
        shape = (depth, ceil_div(problem.group_inputs, 2), line_of(problem, 1).taps, 3, 2)
        d, pair, h, w, place = np.indices(shape).reshape(5, -1)
        inputs = 2 * pair + place
        is_real = (h < height) & (w < width) & (inputs < problem.group_inputs)
        taps = np.where(is_real, (d * height + h) * width + w, -1)
        return TermOrder(np.zeros(self.lanes(problem), np.intp), inputs, taps)

    def size(self, problem: ConvProblem, program: Builder) -> int:
        blocks = problem.kernel[0] * ceil_div(problem.group_inputs, 2 * BLOCK)
        return super().size(problem, program) + self.lanes(problem) // self.width * blocks

    def finish(self, program: Builder, problem: ConvProblem, words: Value, target: Value) -> None:
        job = {"depth": problem.kernel[0], "pairs": ceil_div(problem.group_inputs, 2)}
        job |= {"axes": 1 + (problem.kernel[1] > 1), "marks": self.elements(problem)}
        kernel, panels = (
            program.module("int8/winograd", "int16").marking(job),
            self.lanes(problem) // self.width,
        )
        workers = packing_threads(panels, self.elements(problem), program.machine)
        program.step(kernel, [target], panels, workers=workers)


class IntegerWinograd(OnWords[IntegerWinogradConfig, IntegerWinogradTiling]):
    tiling, buffers = IntegerWinogradTiling, ("staged", "points", "weights", "products", "sums")
    free_fields, is_wide = ("band_kb",), True

    def why_not_phase(self, problem: ConvProblem, machine: Machine) -> str | None:
        _, height, width = problem.kernel
        if not (height <= 3 and 2 <= width <= 3 and problem.stride == (1, 1, 1)):
            geometry = shown_window(problem)
            return (
                f"needs stride 1, 2 or 3 taps along the width and at most 3 along the height, got {geometry}"
            )
        if min(problem.group_inputs, problem.group_outputs) < LEAST_CHANNELS:
            return f"needs at least {LEAST_CHANNELS} input and output channels per group"
        lines = line_of(problem, 1), line_of(problem, 2)
        if problem.span(0, 2) * lines[0].points * lines[0].gap * lines[1].points * lines[1].gap > MOST_CELLS:
            return "would stage too much with so wide a dilation"
        return None

    def phase_configs(self, problem: ConvProblem, machine: Machine) -> Iterator[IntegerWinogradConfig]:
        yield (default := IntegerWinogradConfig(machine.l2 * 5 // 8 >> 10))
        yield from neighbours(default, band_kb=[default.band_kb * sixths // 6 for sixths in (4, 9, 2, 18)])

    def panels(self, problem: ConvProblem, config: IntegerWinogradConfig, machine: Machine) -> Words:
        return _PairWords(VECTORS * machine.lanes(WORD), problem.group_outputs, terms="int16", merge=1)

    def params(self, tiling: IntegerWinogradTiling, box: Box, layout: ScratchLayout) -> Params:
        return {
            "lines": [line._asdict() for line in tiling.lines],
            "in_channels": tiling.problem.group_inputs,
            "out_channels": tiling.problem.group_outputs,
            "marks": tiling.weight_bytes // WORD,
            "cells": tiling.cells(box),
            **dict(zip(("point_step", "product_step"), tiling.point_steps(box), strict=True)),
        }

    def kernel(self, tiling: IntegerWinogradTiling, params: Params, program: Builder) -> BoxKernel:
        module = program.module("int8/winograd", tiling.machine.dots[0].name)
        return cast(BoxKernel, module.kernel(params, program.module("int8/requantize_loops", "float32")))
