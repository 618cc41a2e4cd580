"""Packs the weights of a pass's stride phases into one buffer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fastconv._core.problem import ConvProblem
from fastconv._graph.graph import Node
from fastconv._graph.ops.shape import transpose
from fastconv._graph.values import Value
from fastconv._heuristics.conv.packing import gather_tasks
from fastconv._heuristics.threads import CACHE_LINE, ceil_div, round_up
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.phases import Offsets, Phase, WeightMap, weight_map
from fastconv._solvers.nn.elementwise import dense_as

ONE_TAP = np.zeros(1, np.intp)


class Packed(NamedTuple):
    """What a box kernel gets in place of a node's weights and bias."""

    weights: Value
    bias: Value | None
    #: Where each phase's share starts, in bytes.
    weights_at: Sequence[int] = (0,)
    bias_at: Sequence[int] = (0,)
    own: Sequence[Value] = ()  #: the kernel's further args


class Places(NamedTuple):
    """Where each weight lies in the source, as primitives/pack.pyx takes it."""

    lanes: Offsets
    taps: Offsets = ONE_TAP
    channels: int = 1
    channel_step: int = 0
    taps_outer: bool = False


def gather(program: Builder, source: Value, target: Value, dtype: str, places: Places) -> None:
    """Add the step of primitives/pack.pyx. `source` may have any type and strides."""
    lanes, taps, channels, *_ = places
    panels, workers = gather_tasks(len(lanes), channels * len(taps) * lanes.shape[1], program.machine)
    kernel = program.module("primitives/pack", dtype).kernel(*places, panels)
    args = [dense_as(program, source, np.dtype(dtype)), target]
    program.step(kernel, args, ceil_div(len(lanes), panels), workers=workers)


@dataclass(frozen=True)
class Panels:
    """Weights as [panel, channel, tap, lane], with output channels along the lanes."""

    width: int  #: lanes of a panel
    run: int  #: a new panel starts after this many output channels
    taps_outer: bool = False  #: [panel, tap, channel, lane]
    overlap: bool = False  #: a run's last panel is moved back to be full, if there is room
    #: [panel, turn, tap, lane], for tiles whose "sums" (slide.pxd) or "inputs" (roll.pxd) move between turns.
    rotated: str = ""

    def lanes(self, problem: ConvProblem) -> int:
        return problem.out_channels // self.run * round_up(self.run, self.width)

    def elements(self, problem: ConvProblem) -> int:
        """Of the weights, in every form."""
        return self.lanes(problem) * problem.group_inputs * problem.taps

    def size(self, problem: ConvProblem, program: Builder) -> int:
        """The bytes that `fill` writes."""
        return self.elements(problem) * problem.itemsize

    def channels(self, problem: ConvProblem) -> Offsets:
        """The output channel in each lane of each panel; -1 for filler."""
        lanes = np.arange(ceil_div(self.run, self.width) * self.width)
        if self.overlap and self.run > self.width:
            lanes[-self.width :] -= len(lanes) - self.run
        starts = np.arange(0, problem.out_channels, self.run)[:, None]
        return np.where(lanes < self.run, starts + lanes, -1).reshape(-1, self.width)

    def fill(self, program: Builder, phase: ConvProblem, w: Value, source: WeightMap, target: Value) -> None:
        """Add the steps that pack one phase."""
        channels, inputs = self.channels(phase), phase.group_inputs
        outputs = source.outputs[channels]
        if self.rotated:
            # In turn j, a lane has the input from j lanes back, or else the sum that ends there.
            lane = np.arange(self.width)
            back = lane - lane % inputs + (lane - np.arange(inputs)[:, None]) % inputs
            own = np.broadcast_to(lane, back.shape)
            ends, starts = (back, own) if self.rotated == "sums" else (own, back)
            outputs = (outputs[:, ends] + starts % inputs * source.channel_step).reshape(-1, self.width)
            channels, inputs = channels[:, ends].reshape(-1, self.width), 1
        lanes = np.ascontiguousarray(np.where(channels < 0, -1, outputs))
        places = Places(lanes, source.taps, inputs, source.channel_step, self.taps_outer)
        gather(program, w, target, phase.dtype, places)


#: The phases of a pass, each with the layout of its weights.
PhasePanels = Sequence[tuple[Phase, Panels]]


def phases_key(whole: ConvProblem, pairs: PhasePanels) -> tuple[object, ...]:
    """Equal for two passes of one layer if their phases read the same weights in the same layout."""
    phases = [(p.taps, p.first_taps, p.y_view.origin[1], p.problem.kernel, layout) for p, layout in pairs]
    return whole.dtype, whole.kernel, *phases


def pack_panels(program: Builder, node: Node, whole: ConvProblem, pairs: PhasePanels) -> Packed:
    """Each phase's weights and bias start on a cache line."""
    w, bias, real = node.input(1), node.inputs[2], np.dtype(whole.dtype)
    if len(pairs) == 1 and pairs[0][0].taps is None and pairs[0][1].width == 1:
        return Packed(dense_as(program, w, real), bias and dense_as(program, bias, real))
    weights_sizes = (round_up(own.size(phase.problem, program), CACHE_LINE) for phase, own in pairs)
    bias_sizes = (round_up(own.lanes(phase.problem) * real.itemsize, CACHE_LINE) for phase, own in pairs)
    weights_at, bias_at = [0, *accumulate(weights_sizes)], [0, *accumulate(bias_sizes)]
    key = phases_key(whole, pairs)

    def fill_weights(program: Builder, target: Value) -> None:
        turned = transpose(w, (0, *range(2, w.spec.ndim), 1))
        is_last = not w.spec.is_c_contiguous and turned.spec.is_c_contiguous
        dense = dense_as(program, turned if is_last else w, real)
        for (phase, layout), at in zip(pairs, weights_at, strict=False):
            layout.fill(program, phase.problem, dense, weight_map(whole, phase, is_last), target.after(at))

    def fill_bias(program: Builder, target: Value) -> None:
        sources = np.zeros(bias_at[-1] // real.itemsize, np.intp)
        for (phase, layout), at in zip(pairs, bias_at, strict=False):
            channels = weight_map(whole, phase).biases[layout.channels(phase.problem)].ravel()
            sources[at // real.itemsize :][: len(channels)] = channels
        gather(program, node.input(2), target, whole.dtype, Places(sources[None]))

    weights = program.packed(key, [w], weights_at[-1], fill_weights)
    return Packed(weights, bias and program.packed(key, [bias], bias_at[-1], fill_bias), weights_at, bias_at)
