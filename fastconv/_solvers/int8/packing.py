"""How narrow weights are laid out as the words of a dot-product tile, and packed."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fastconv._core.problem import ConvProblem
from fastconv._heuristics.int8.conv import WORD, is_one_run, runs_of
from fastconv._heuristics.threads import ceil_div, round_up
from fastconv._kernels.int8 import pack as words
from fastconv._kernels.runtime.arrays import aligned_bytes
from fastconv._solvers.conv.packing import Panels
from fastconv._solvers.conv.phases import Offsets, Phase, weight_map
from fastconv._solvers.protocol import Target
from fastconv._solvers.routine import Array


class Terms(NamedTuple):
    """Term t of a lane is input ``inputs[shifts[lane] + t]`` at tap ``taps[shifts[lane] + t]``."""

    channels: Offsets  #: the output channel in each lane of each panel; -1 for filler
    shifts: Offsets
    inputs: Offsets
    taps: Offsets  #: -1 for filler


def _merged(channels: int, merge: int, width: int) -> Offsets:
    """The lanes of `merge` pixels, numbered on from pixel to pixel."""
    lanes = np.arange(round_up(channels * merge, width)).reshape(-1, width)
    return np.where(lanes < channels * merge, lanes, -1)


class RunWords(NamedTuple):
    """Words of neighbouring input channels, for the GEMM tile. Each run is filled up to whole words."""

    width: int  #: lanes of a panel
    capacity: int  #: terms in a word
    merge: int
    is_one_run: bool

    def words(self, problem: ConvProblem) -> int:
        runs, words = runs_of(problem, self.merge, self.capacity)
        return problem.kernel[0] * problem.kernel[1] * runs * words

    def lanes(self, problem: ConvProblem) -> int:
        return problem.groups * round_up(problem.group_outputs * self.merge, self.width)

    def elements(self, problem: ConvProblem) -> int:
        return self.lanes(problem) * self.words(problem)

    def terms(self, problem: ConvProblem) -> Terms:
        inputs, outputs = problem.group_inputs, problem.group_outputs
        run_taps = problem.kernel[2] if is_one_run(problem) else 1
        at = np.arange(runs_of(problem, self.merge, self.capacity)[1] * self.capacity)
        first_taps = np.arange(0, problem.taps, run_taps)[:, None]
        taps = np.where(at < run_taps * inputs, first_taps + at // inputs, -1)
        # Each further pixel meets the same terms one stride later; the filler between the runs allows that.
        delay = problem.stride[2] * inputs
        lead = np.full((self.merge - 1) * delay, -1)
        if self.merge == 1:
            channels = Panels(self.width, outputs).channels(problem)
            shifts = np.zeros_like(channels)
        else:
            lanes = _merged(outputs, self.merge, self.width)
            channels, shifts = np.where(lanes < 0, -1, lanes % outputs), len(lead) - lanes // outputs * delay
        all_inputs = np.tile(at % inputs, len(taps))
        return Terms(
            channels, shifts, np.concatenate([lead, all_inputs]), np.concatenate([lead, taps.ravel()])
        )


class FoldedWords(NamedTuple):
    """Words of neighbouring taps of one input, the last in the lowest bits. See int8/depthwise.pyx."""

    width: int
    capacity: int
    merge: int

    def words(self, problem: ConvProblem) -> int:
        depth, height, width = problem.kernel
        along, across = (height, width) if height > 1 else (width, 1)
        return depth * ceil_div(along, self.capacity) * across * problem.group_inputs

    def lanes(self, problem: ConvProblem) -> int:
        return round_up(problem.out_channels, self.width)

    def elements(self, problem: ConvProblem) -> int:
        return self.lanes(problem) * self.words(problem)

    def terms(self, problem: ConvProblem) -> Terms:
        (depth, height, width), capacity = problem.kernel, self.capacity
        along, across = (height, width) if height > 1 else (width, 1)
        shape = (depth, ceil_div(along, capacity), across, problem.group_inputs, capacity)
        d, word, column, inputs, place = np.indices(shape).reshape(5, -1)
        held = np.minimum(capacity, along - word * capacity * (height > 1))
        tap = word * capacity + held - 1 - place
        taps = np.where((place < held) & (tap < along), (d * along + tap) * across + column, -1)
        if self.merge == 1:
            channels = Panels(self.width, problem.out_channels, overlap=True).channels(problem)
        else:
            lanes = _merged(problem.out_channels, self.merge, self.width)
            channels = np.where(lanes < 0, -1, lanes % problem.out_channels)
        return Terms(channels, np.zeros_like(channels), inputs, taps)


Words = RunWords | FoldedWords


class _Move(NamedTuple):
    lanes: Offsets
    shifts: Offsets
    terms: Offsets
    lane_channels: Offsets  #: the whole result's channel in each lane
    channels: Offsets  #: the same for each of the piece's own channels


def flushless_floor(terms: Array, starts: Array) -> int:
    """The bits of the least bfloat16 input that keeps denormals out of these weights' sums, or 0x8000.

    There are none while every term is normal, and so is the last bit of each product and start.
    """
    exponent = (int(((terms & 0x7FFF) - np.uint16(1)).min(initial=0x7FFF)) + 1) >> 7  # zeros wrap round
    if exponent == 0 or np.any((starts != 0) & (abs(starts) < 2.0**-103)):
        return 0x8000
    return max(1, 2 * (127 + 7) - 126 - exponent) << 7


class WordPacker:
    """Packs the pieces of a pass. Offsets count words, and a piece's `bias` has one for each lane."""

    def __init__(
        self, whole: ConvProblem, pieces: Sequence[Phase], layouts: Sequence[Words], target: Target
    ) -> None:
        self.whole, self.pieces, self.layouts, self.target = whole, pieces, layouts, target
        reads = [(piece.taps, piece.phases, piece.y_view.origin[1], piece.problem.kernel) for piece in pieces]
        self.key = (target.machine.dots[0].terms, whole.kernel, whole.stride, *reads, *layouts)
        pairs = list(zip(pieces, layouts, strict=True))
        self.weights_at = [0, *accumulate(round_up(layout.elements(p.problem), 16) for p, layout in pairs)]
        self.lanes_at = [0, *accumulate(layout.lanes(p.problem) for p, layout in pairs)]
        self.bias_at = [at + i + 1 for i, at in enumerate(self.lanes_at)]

    @cached_property
    def moves(self) -> list[_Move]:
        moves = []
        for piece, layout in zip(self.pieces, self.layouts, strict=True):
            source, terms = weight_map(self.whole, piece), layout.terms(piece.problem)
            lanes = np.where(terms.channels < 0, -1, source.outputs[terms.channels])
            offsets = np.where(
                terms.taps < 0, -1, terms.inputs * source.channel_step + source.taps[terms.taps]
            )
            moves.append(
                _Move(lanes, terms.shifts, offsets, source.biases[terms.channels].ravel(), source.biases)
            )
        return moves

    @cached_property
    def lane_channels(self) -> Offsets:
        return np.concatenate([np.zeros(0, np.intp), *(move.lane_channels for move in self.moves)])

    def pack_terms(self, w: Array) -> tuple[Array, Array]:
        """The words of flat 8- or 16-bit terms, and the sum of each lane's."""
        packed, sums = aligned_bytes(self.weights_at[-1] * WORD), np.zeros(self.lanes_at[-1], np.int32)
        for i, move in enumerate(self.moves):
            count = self.layouts[i].words(self.pieces[i].problem)
            words.pack(
                w,
                packed[self.weights_at[i] * WORD :],
                sums[self.lanes_at[i] :],
                *move[:3],
                count,
                self.target,
            )
        return packed, sums

    def pack(self, w: Array, bias: Array | None) -> tuple[Array, Array]:
        """As `Routine.pack`, for bfloat16 products. Each piece's starts come after the `flushless_floor`."""
        bits = w.view(np.uint32)
        rounded = np.where(np.isnan(w), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        starts = np.zeros(self.lanes_at[-1], np.float32) if bias is None else bias.take(self.lane_channels)
        terms = rounded.astype(np.uint16)
        return self.pack_terms(terms)[0], np.insert(
            starts, self.lanes_at[:-1], flushless_floor(terms, starts)
        )
