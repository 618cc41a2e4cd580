"""How narrow weights are laid out as the words of a dot-product tile, and packed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import ClassVar, NamedTuple

import numpy as np

from fastconv._core.dtypes import FLOAT32
from fastconv._core.problem import ConvProblem
from fastconv._graph.values import Value
from fastconv._heuristics.conv.packing import gather_tasks, packing_threads
from fastconv._heuristics.int8.conv import WORD, is_one_run, runs_of
from fastconv._heuristics.threads import CACHE_LINE, ceil_div, round_up
from fastconv._kernels.int8 import pack
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.packing import Packed, Panels, Places, gather, phases_key
from fastconv._solvers.conv.phases import Offsets, Phase, weight_map
from fastconv._solvers.nn.elementwise import dense_as


class TermOrder(NamedTuple):
    """Term t of a lane is input ``inputs[shifts[lane] + t]`` at tap ``taps[shifts[lane] + t]``."""

    shifts: Offsets
    inputs: Offsets
    taps: Offsets  #: -1 for filler


@dataclass(frozen=True, kw_only=True)
class Words(Panels, ABC):
    """Weights as [panel, word, lane]."""

    terms: str  #: the type of the input's
    merge: int  #: neighbouring pixels whose channels share a panel
    middle: ClassVar[int] = 0  #: what the kernel takes off each term of the input
    is_rewritten: ClassVar[bool] = False  #: `finish` makes the pack of words that lie elsewhere

    @property
    def capacity(self) -> int:
        """Terms in a word."""
        return 4 if self.terms.endswith("8") else 2

    @abstractmethod
    def words(self, problem: ConvProblem) -> int: ...

    @abstractmethod
    def order(self, problem: ConvProblem) -> TermOrder: ...

    def lanes(self, problem: ConvProblem) -> int:
        return problem.out_channels // self.run * round_up(self.run * self.merge, self.width)

    def elements(self, problem: ConvProblem) -> int:
        return self.lanes(problem) * self.words(problem)

    def size(self, problem: ConvProblem, program: Builder) -> int:
        return self.elements(problem) * WORD

    def panel_step(self, problem: ConvProblem, program: Builder) -> int:
        """In words."""
        return self.words(problem) * self.width

    def finish(self, program: Builder, problem: ConvProblem, words: Value, target: Value) -> None:
        """Add any steps that follow the packing of the words."""

    def channels(self, problem: ConvProblem) -> Offsets:
        if self.merge == 1:
            return super().channels(problem)
        lanes = np.arange(self.lanes(problem)).reshape(-1, self.width)
        return np.where(lanes < self.run * self.merge, lanes % self.run, -1)


class RunWords(Words):
    """Words of neighbouring input channels, for the GEMM tile. Each run is filled up to whole words."""

    def words(self, problem: ConvProblem) -> int:
        runs, words = runs_of(problem, self.merge, self.capacity)
        return problem.kernel[0] * problem.kernel[1] * runs * words

    def order(self, problem: ConvProblem) -> TermOrder:
        inputs, run_taps = problem.group_inputs, problem.kernel[2] if is_one_run(problem) else 1
        at = np.arange(runs_of(problem, self.merge, self.capacity)[1] * self.capacity)
        first_taps = np.arange(0, problem.taps, run_taps)[:, None]
        taps = np.where(at < run_taps * inputs, first_taps + at // inputs, -1)
        # Each further pixel meets the same terms one stride later; the filler between the runs allows that.
        delay = problem.stride[2] * inputs
        lead = np.full((self.merge - 1) * delay, -1)
        pixels = np.minimum(np.arange(self.lanes(problem)) // self.run, self.merge - 1)
        all_inputs = np.concatenate([lead, np.tile(at % inputs, len(taps))])
        return TermOrder(len(lead) - pixels * delay, all_inputs, np.concatenate([lead, taps.ravel()]))


class FlippedWords(RunWords):
    """Those words as int8/flips.pxd has them."""

    is_rewritten = True

    def panel_step(self, problem: ConvProblem, program: Builder) -> int:
        module, vectors = program.module("int8/flip_pack", "flip"), self.width // program.machine.lanes(WORD)
        return int(module.panel_words(vectors, self.words(problem)))

    def size(self, problem: ConvProblem, program: Builder) -> int:
        return self.lanes(problem) // self.width * self.panel_step(problem, program) * WORD

    def finish(self, program: Builder, problem: ConvProblem, words: Value, target: Value) -> None:
        depth, panels = runs_of(problem, self.merge, self.capacity)[1], self.lanes(problem) // self.width
        job = {"vectors": self.width // program.machine.lanes(WORD), "depth": depth}
        kernel = program.module("int8/flip_pack", "flip").kernel(job | {"taps": self.words(problem) // depth})
        workers = packing_threads(panels, self.elements(problem), program.machine)
        program.step(kernel, [words, target], panels, workers=workers)


class FoldedWords(Words):
    """Words of neighbouring taps of one input, the last in the lowest bits. See int8/depthwise.pyx."""

    def words(self, problem: ConvProblem) -> int:
        depth, height, width = problem.kernel
        along, across = (height, width) if height > 1 else (width, 1)
        return depth * ceil_div(along, self.capacity) * across * problem.group_inputs

    def order(self, problem: ConvProblem) -> TermOrder:
        (depth, height, width), capacity = problem.kernel, self.capacity
        along, across = (height, width) if height > 1 else (width, 1)
        shape = (depth, ceil_div(along, capacity), across, problem.group_inputs, capacity)
        d, word, column, inputs, place = np.indices(shape).reshape(5, -1)
        held = np.minimum(capacity, along - word * capacity * (height > 1))
        tap = word * capacity + held - 1 - place
        taps = np.where((place < held) & (tap < along), (d * along + tap) * across + column, -1)
        return TermOrder(np.zeros(self.lanes(problem), np.intp), inputs, taps)


class WordPacker:
    """Packs the phases of a pass. Offsets are in bytes, and a phase's bias has a word for each lane."""

    def __init__(self, program: Builder, whole: ConvProblem, pairs: Sequence[tuple[Phase, Words]]) -> None:
        self.whole, self.pairs = whole, pairs
        # The stride and the dilation settle the order of the terms.
        self.key = (*phases_key(whole, pairs), whole.stride, whole.dilation)
        sizes = (round_up(own.size(phase.problem, program), CACHE_LINE) for phase, own in pairs)
        self.weights_at = [0, *accumulate(sizes)]
        self.bias_at = [0, *accumulate(WORD * own.lanes(phase.problem) for phase, own in self.pairs)]

    @cached_property
    def channels(self) -> list[Offsets]:
        """For each phase, the whole result's channel in each lane."""
        return [weight_map(self.whole, p).biases[own.channels(p.problem)] for p, own in self.pairs]

    def pack(self, program: Builder, w: Value, zero_point: Value | None) -> tuple[Value, Value]:
        """The words, and the sums of int8/pack.pyx."""

        def fill(program: Builder, target: Value) -> None:
            dense = dense_as(program, w, w.dtype if zero_point else FLOAT32)
            zeros = int(zero_point.shape[0]) if zero_point and zero_point.shape else 1
            for i, (phase, layout) in enumerate(self.pairs):
                source, own = weight_map(self.whole, phase), layout.channels(phase.problem)
                shifts, inputs, taps = layout.order(phase.problem)
                lanes = np.where(own < 0, -1, source.outputs[own])
                terms = np.where(taps < 0, -1, inputs * source.channel_step + source.taps[taps])
                sums = target.after(self.weights_at[-1] + self.bias_at[i])
                plain = packed = target.after(self.weights_at[i])
                if layout.is_rewritten:
                    plain = program.temporary(layout.elements(phase.problem) * WORD)
                args = [dense, zero_point, plain, sums]
                tables = lanes, shifts.reshape(lanes.shape), self.channels[i] % zeros, terms
                words, capacity = layout.words(phase.problem), layout.capacity
                panels, workers = gather_tasks(len(lanes), words * capacity * lanes.shape[1], program.machine)
                kernel = pack.kernel(*tables, words, capacity, panels)
                program.step(kernel, args, ceil_div(len(lanes), panels), workers=workers)
                layout.finish(program, phase.problem, plain, packed)

        sources = [w, zero_point] if zero_point else [w]
        words = program.packed(self.key, sources, self.weights_at[-1] + self.bias_at[-1], fill)
        return words, words.after(self.weights_at[-1])

    def pack_bfloat16(self, program: Builder, w: Value, bias: Value | None) -> Packed:
        """The `flushless_floor` follows the starts."""
        (words, least), size = self.pack(program, w, None), self.bias_at[-1]

        def fill(program: Builder, target: Value) -> None:
            lanes = np.concatenate(self.channels, axis=None) if bias else np.full(size // WORD, -1)
            gather(program, bias or Value.of(np.zeros(1, FLOAT32)), target, "float32", Places(lanes[None]))
            program.step(pack.flushless_floor(len(lanes)), [least, target, target.after(size)])

        starts = program.packed((self.key, "starts"), [w, bias] if bias else [w], size + WORD, fill)
        return Packed(words, starts, self.weights_at, self.bias_at, [starts.after(size)])
