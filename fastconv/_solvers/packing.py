"""Packs the weights of a pass's pieces into one buffer."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from fastconv._core.problem import ConvProblem
from fastconv._heuristics.threads import ceil_div, round_up
from fastconv._heuristics.tile_grid import Line
from fastconv._kernels.arrays import aligned_bytes
from fastconv._solvers.pieces import Offsets, Piece, weight_map
from fastconv._solvers.protocol import Target
from fastconv._solvers.routine import Array


class Panels(NamedTuple):
    """Weights as [panel, channel, tap, lane], with output channels along the lanes."""

    width: int  #: lanes of a panel
    run: int  #: a new panel starts after this many output channels
    taps_outer: bool = False  #: [panel, tap, channel, lane]
    overlap: bool = False  #: a run's last panel is moved back to be full, if there is room
    #: [panel, turn, tap, lane], for tiles whose "sums" (slide.pxd) or "inputs" (roll.pxd) move between turns.
    rotated: str = ""
    #: Winograd's lines along the height and the width, if its transformed weights follow the panels.
    winograd: tuple[Line, ...] = ()
    #: Unless 0, each group's profile (winograd_guard.pxd) follows, and asks this many terms of a window.
    least_terms: float = 0

    def lanes(self, problem: ConvProblem) -> int:
        return problem.out_channels // self.run * round_up(self.run, self.width)

    def elements(self, problem: ConvProblem) -> int:
        """Of the weights, in every form."""
        taps = problem.taps
        if self.winograd:
            taps += problem.kernel[0] * prod(line.points * line.parts for line in self.winograd)
        return self.lanes(problem) * problem.group_inputs * taps

    def profiles(self, problem: ConvProblem) -> int:
        """The elements of the profiles."""
        return problem.groups * (16 + 2 * round_up(problem.group_inputs, 16)) if self.least_terms else 0

    def channels(self, problem: ConvProblem) -> Offsets:
        """The output channel in each lane of each panel; -1 for filler."""
        lanes = np.arange(ceil_div(self.run, self.width) * self.width)
        if self.overlap and self.run > self.width:
            lanes[-self.width :] -= len(lanes) - self.run
        starts = np.arange(0, problem.out_channels, self.run)[:, None]
        return np.where(lanes < self.run, starts + lanes, -1).reshape(-1, self.width)


class Packs(Protocol):
    """What packs a routine's weights."""

    @property
    def key(self) -> Hashable: ...

    def pack(self, w: Array, bias: Array | None) -> tuple[Array, Array | None]: ...


class Packer:
    """Each piece's weights and bias start on a cache line."""

    def __init__(
        self, whole: ConvProblem, pieces: Sequence[Piece], panels: Sequence[Panels], target: Target
    ) -> None:
        self._whole, self._pieces, self._panels, self._target = whole, pieces, panels, target
        reads = [(piece.taps, piece.phases, piece.y_view.origin[1], piece.problem.kernel) for piece in pieces]
        self.key = (whole.dtype, whole.kernel, *reads, *panels)
        line = 64 // whole.itemsize
        #: Where each piece's weights and bias start, and the last one's end, in elements.
        self.weights_at, self.bias_at = [0], [0]
        for piece, layout in zip(pieces, panels, strict=True):
            elements = layout.elements(piece.problem) + layout.profiles(piece.problem)
            self.weights_at.append(self.weights_at[-1] + round_up(elements, line))
            self.bias_at.append(self.bias_at[-1] + round_up(layout.lanes(piece.problem), line))
        self._as_given = len(pieces) == 1 and pieces[0].taps is None and panels[0].width == 1

    @cached_property
    def _moves(self) -> tuple[list[Callable[[Array, Array], None]], Offsets]:
        """What fills each piece's weights, and where each packed bias comes from."""
        moves, biases = [], np.zeros(self.bias_at[-1], np.intp)
        for i, (piece, layout) in enumerate(zip(self._pieces, self._panels, strict=True)):
            source, channels = weight_map(self._whole, piece), layout.channels(piece.problem)
            biases[self.bias_at[i] : self.bias_at[i] + channels.size] = source.biases[channels].ravel()
            outputs = source.outputs[channels]
            if layout.rotated:
                # In turn j, a lane has the input from j lanes back, or else the sum that ends there.
                size, lane = piece.problem.group_inputs, np.arange(layout.width)
                back = lane - lane % size + (lane - np.arange(size)[:, None]) % size
                own = np.broadcast_to(lane, back.shape)
                ends, inputs = (back, own) if layout.rotated == "sums" else (own, back)
                outputs = (outputs[:, ends] + inputs % size * source.channel_step).reshape(-1, layout.width)
                channels = channels[:, ends].reshape(-1, layout.width)
            lanes = np.where(channels < 0, -1, outputs)
            moves.append(self._move(i, lanes, source.taps, source.channel_step))
        return moves, biases

    def _move(self, i: int, lanes: Offsets, taps: Offsets, step: int) -> Callable[[Array, Array], None]:
        problem, layout, target = self._pieces[i].problem, self._panels[i], self._target
        pack, at = target.kernel("pack").pack, slice(self.weights_at[i], self.weights_at[i + 1])

        inputs = 1 if layout.rotated else problem.group_inputs
        lines = [line._asdict() for line in layout.winograd]
        survey = (layout.elements(problem), problem.groups, inputs, problem.taps, *lanes.shape)

        def move(w: Array, packed: Array) -> None:
            pack(w, packed[at], lanes, taps, inputs, step, layout.taps_outer, target)
            if layout.least_terms:
                target.kernel("winograd_filters").profile_weights(
                    packed[at], *survey, layout.least_terms, target
                )
            if lines:
                target.kernel("winograd").transform_weights(
                    packed[at], *lines, problem.kernel, problem.group_inputs, *lanes.shape, target
                )

        return move

    def fit_groups(self, packed: Array) -> list[bool]:
        """For each profile in a pack, whether it lets any tile be transformed."""
        fit = []
        for at, piece, layout in zip(self.weights_at, self._pieces, self._panels, strict=False):
            profiles = packed[at + layout.elements(piece.problem) :][: layout.profiles(piece.problem)]
            if profiles.size:
                fit += (profiles.reshape(piece.problem.groups, -1)[:, 0] > 0).tolist()
        return fit

    def pack(self, w: Array, bias: Array | None) -> tuple[Array, Array | None]:
        if self._as_given:
            return w, bias
        moves, biases = self._moves
        packed = aligned_bytes(self.weights_at[-1] * w.itemsize).view(w.dtype)
        for move in moves:
            move(w, packed)
        return packed, None if bias is None else bias.take(biases)
