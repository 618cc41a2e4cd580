"""Blocks for the weight gradient of depthwise layers and small groups."""

from math import prod
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import Box, Layout, lay_out
from fastconv._heuristics.dense import POINTER
from fastconv._heuristics.partials import (
    Band,
    ShareTiling,
    fit_band,
    interleaved_window,
    partials_for,
    planar_window,
    staged_cells,
)
from fastconv._heuristics.staging import Runs, compact, move_cycles, odd_lines, phased, spanning
from fastconv._heuristics.threads import ceil_div, even_block, round_up

#: `MAX_TAPS` of depthwise_weights.pyx.
TILE_TAPS = 10


class ShareConfig(NamedTuple):
    channels: int  #: of a task: vectors of output channels, or groups when lanes run along the width
    band_kb: int  #: the cache that a band may fill
    partials: int


def _tile_cycles(terms: int, load_cost: float) -> float:
    """One vector of dy against all terms. The loads bound it."""
    tiles = ceil_div(terms, TILE_TAPS)
    return max(2.0 * tiles, (terms + tiles) * load_cost / 1.7)


def _budget(config: ShareConfig, machine: Machine) -> int:
    return min(config.band_kb << 10, machine.workspace_limit // 3)


def vector_config(problem: ConvProblem, machine: Machine) -> ShareConfig:
    lanes = machine.lanes(problem.itemsize)
    wide = problem.x_order.channels_inner and problem.taps * problem.group_inputs <= 49
    most = (320 if wide else 64) // machine.vector_bytes
    vectors = even_block(ceil_div(problem.out_channels, lanes), most if problem.x_order.channels_inner else 1)
    return ShareConfig(vectors, machine.l2 // 4 >> 10, partials_for(problem, 1 / lanes, machine))


def plane_config(problem: ConvProblem, machine: Machine) -> ShareConfig:
    lanes = machine.lanes(problem.itemsize)
    if problem.x_order.channels_inner:
        groups = ceil_div(lanes, problem.group_inputs)
    else:
        groups = machine.l1 // 2 // (problem.itemsize * prod(problem.size) * problem.group_inputs * 2)
    partials = partials_for(problem, 0.02 / lanes, machine)  # each band ends with sums across the lanes
    return ShareConfig(even_block(problem.groups, max(1, groups)), machine.l2 // 8 >> 10, partials)


class VectorShares(ShareTiling):
    """Lanes along channels. A box's outputs count in all groups."""

    def __init__(self, problem: ConvProblem, config: ShareConfig, machine: Machine) -> None:
        inputs = problem.group_inputs
        self.spreads = inputs * problem.group_outputs > 1
        self.problem = problem

        def size(band: Band) -> int:
            cells = staged_cells(self.runs_of(band), band)
            return machine.vector_bytes * (
                (cells + prod(band)) * config.channels + self.spreads * cells * inputs
            )

        band = fit_band(problem, config.partials, size, _budget(config, machine))
        super().__init__(problem, machine, band, config.partials)
        self.runs = self.runs_of(band)
        self.cells = staged_cells(self.runs, band)
        self.extent = (self.partials, 1, 1, problem.out_channels, 1)
        self.unit, self.share = (1, 1, 1, self.lanes, 1), (1, 1, config.channels * self.lanes)

    def runs_of(self, band: Band) -> list[Runs]:
        if self.spreads:
            return [spanning(self.problem, axis) for axis in range(3)]
        return [compact(self.problem, axis, band[1 + axis]) for axis in range(3)]

    def elements(self, box: Box) -> int:
        return round_up(box[3], self.lanes) * (1 + self.inputs * self.taps)

    def layout(self, box: Box) -> Layout:
        channels = pitch = round_up(box[3], self.lanes)
        if self.spreads:
            pitch = min(self.problem.groups, channels // self.outputs + 2) * self.inputs
        elif pitch * self.itemsize % 256 == 0:
            pitch = odd_lines(pitch, self.itemsize)
        return lay_out(
            interleaved_window(self.problem, self.runs, self.band, pitch),
            self.cells * pitch * self.itemsize,
            self.spreads * self.cells * self.inputs * self.machine.vector_bytes,
            self.pixels * channels * self.itemsize,
            POINTER * (self.pixels // self.band.width + self.inputs * self.taps),
        )

    def band_cycles(self, box: Box) -> float:
        problem, lanes, band, channels = self.problem, self.lanes, self.band, box[3]
        terms, vectors = self.inputs * self.taps, ceil_div(channels, lanes)
        total = vectors * (self.pixels * (_tile_cycles(terms, 1.1) * (1 + 1 / band.width) + 1) + 6 * terms)
        if self.spreads:
            total += self.cells * vectors * self.inputs * (1 + ceil_div(self.inputs, self.outputs))
        inputs = ceil_div(channels * self.inputs, self.outputs)
        row = 1 if problem.x_order.channels_inner else band.width
        total += self.cells * inputs * move_cycles(problem.x_order, True, inputs, row, lanes)
        row = 1 if problem.y_order.channels_inner else band.width * band.rows
        return total + self.pixels * channels * move_cycles(problem.y_order, True, channels, row, lanes) + 900


class PlaneShares(ShareTiling):
    """Lanes along the width. A box has whole groups."""

    def __init__(self, problem: ConvProblem, config: ShareConfig, machine: Machine) -> None:
        self.problem = problem

        def size(band: Band) -> int:
            elements = staged_cells(self.runs_of(band), band) * problem.group_inputs
            return (elements + prod(band) * problem.group_outputs) * config.channels * problem.itemsize

        unit = (1, 1, 1, machine.lanes(problem.itemsize))
        band = fit_band(problem, config.partials, size, _budget(config, machine), unit)
        super().__init__(problem, machine, band, config.partials)
        self.runs = self.runs_of(band)
        self.cells = staged_cells(self.runs, band)
        self.unit, self.share = (
            (1, 1, self.inputs, self.outputs, 1),
            (config.channels, self.inputs, self.outputs),
        )

    def runs_of(self, band: Band) -> list[Runs]:
        problem = self.problem
        return [
            compact(problem, 0, band.planes),
            compact(problem, 1, band.rows),
            phased(problem, 2, band.width),
        ]

    def elements(self, box: Box) -> int:
        return box[1] * self.outputs * (1 + self.inputs * self.taps)

    def layout(self, box: Box) -> Layout:
        return lay_out(
            planar_window(self.problem, self.runs, self.band, self.cells),
            box[1] * self.inputs * self.cells * self.itemsize,
            0,
            box[1] * self.outputs * self.pixels * self.itemsize,
            POINTER * (self.pixels // self.band.width + self.inputs * self.taps),
        )

    def band_cycles(self, box: Box) -> float:
        problem, lanes, width = self.problem, self.lanes, self.band.width
        terms, inputs, outputs = self.inputs * self.taps, box[1] * self.inputs, box[1] * self.outputs
        vectors = self.pixels // width * (ceil_div(width, lanes) + 0.5)
        load_cost = 1 + self.machine.vector_bytes / 64
        total = outputs * (vectors * _tile_cycles(terms, load_cost) + ceil_div(terms, TILE_TAPS) * 150 + 60)
        each = move_cycles(problem.x_order, False, inputs, width, lanes)
        if problem.stride[2] > 1:
            each = max(each + 0.1, 0 if problem.stride[2] == 2 and width >= lanes else 1.2)
        total += inputs * self.cells * each + 900
        return total + outputs * self.pixels * move_cycles(problem.y_order, False, outputs, width, lanes)
