"""Recurrent layers, forward: input products merged over many steps, or fused with each state product."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastconv._core.machine import Machine
from fastconv._core.rnn import RnnProblem
from fastconv._heuristics.rnn.forward import RnnConfig, TimeLoop
from fastconv._heuristics.threads import Schedule
from fastconv._kernels.rnn.ranks import Ranks
from fastconv._kernels.runtime.arrays import aligned_bytes
from fastconv._solvers.int8.rnn_packs import IntegerPack
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.rnn.packs import Pack, Slots
from fastconv._solvers.rnn.tape import Tape

Array = NDArray[Any]
States = tuple[Array | None, ...]
#: The axes of the sequences, the states and the attention: 0 is time or the slot, 1 the sample, 2 the unit.
Axes = tuple[bytes, bytes, bytes]
#: Each layer's packed weights for the input products, and for the others.
Packs = tuple[list[Array], list[Array]]
#: A call with larger results gains nothing from a shortcut.
SHORTCUT_BYTES = 128 << 10

_time_loop = lru_cache(maxsize=2)(TimeLoop)


class Forward:
    """Runs a stack. All arrays but `x` are aligned and have the type of the arithmetic; `y` is dense."""

    def __init__(self, loop: TimeLoop, config: RnnConfig, target: Target) -> None:
        self.network, self.record = loop.problem.network, loop.layout.record
        layers, panels = range(self.network.layers), (config.input_panel, config.state_panel)
        kind = IntegerPack if self.network.integers else Pack
        self.packs = [
            [kind(loop, layer, not side, panels[side], target) for layer in layers] for side in (0, 1)
        ]
        #: Routines of one network with the same key can share that side's packed weights.
        self.pack_keys = [
            f"{side} {target.machine.isa} {target.dtype} {loop.terms} {panels[side]}" for side in (0, 1)
        ]
        self.kernel = target.kernel("rnn/layer")
        self.layers = [
            self.kernel.Layer(loop, config, layer, self.packs[0][layer], self.packs[1][layer], target)
            for layer in layers
        ]
        self.loan = target.kernel("rnn/matrix").Loan
        self.sums_directions = self.network.direction == "sum"

    def pack(self, side: int, slots: Slots) -> list[Array]:
        """Each layer's weights for the input products (side 0), or for the others (side 1)."""
        memories = [aligned_bytes(pack.bytes) for pack in self.packs[side]]
        for pack, memory in zip(self.packs[side], memories, strict=True):
            pack.write(slots, memory)
        return memories

    def run(
        self,
        weights: Slots | Packs,
        x: Array,
        y: Array,
        given: States,
        result: States,
        attention: Array | None,
        axes: Axes,
        ranks: Ranks | None,
        tape: Tape | None = None,
    ) -> None:
        """Write `y`, `result` and any tape. `weights` is raw, or both sides packed."""
        last, width = len(self.layers) - 1, y.shape[-1]
        spares = 2 if self.sums_directions else min(last, 1) * (tape is None)
        with self.loan(spares * y.nbytes) as memory:
            spare = np.ndarray((*y.shape[:-1], spares * width), y.dtype, memory) if spares else y
            if ranks is not None and ranks.tokens * width < y.size:
                (spare if self.sums_directions else y).fill(0)
            for layer in range(last + 1):
                if tape is not None and layer < last:
                    output = tape.inputs[layer + 1]
                else:
                    output = y if self.sums_directions or (last - layer) % 2 == 0 else spare
                written = spare if self.sums_directions else output
                records = None if tape is None else tape.records[layer]
                self._run_layer(layer, weights, x, written, given, result, attention, axes, ranks, records)
                if self.sums_directions:
                    with np.errstate(all="ignore"):
                        np.add(spare[..., :width], spare[..., width:], out=output)
                x = output

    def new_tape(self, x: Array, ranks: Ranks) -> Tape:
        records = (self.network.directions, ranks.batch + ranks.tokens, self.record)
        return Tape(x, (*x.shape[:-1], self.network.outputs), len(self.layers), records)

    def shortcut(
        self, packs: Packs, x: Array, y: Array, given: States, result: tuple[Array, ...], axes: Axes
    ) -> Any:
        """What repeats a finished run without lengths or attention; None if it would save too little."""
        if self.sums_directions or not 0 < y.nbytes + result[-1].nbytes <= SHORTCUT_BYTES:
            return None
        return self.kernel.Shortcut(self.layers, packs, x, y, given, result, axes)

    def _run_layer(self, layer: int, weights: Slots | Packs, *arrays: Any) -> None:
        if isinstance(weights, tuple):
            self.layers[layer].run(weights[0][layer], weights[1][layer], *arrays)
            return
        of_inputs, of_states = self.packs[0][layer], self.packs[1][layer]
        with self.loan(of_inputs.bytes) as inputs, self.loan(of_states.bytes) as states:
            of_inputs.write(weights, inputs)
            of_states.write(weights, states)
            self.layers[layer].run(inputs, states, *arrays)


class Merged(Solver[RnnProblem, RnnConfig]):
    """The input products of many steps are one GEMM, so their weights are fetched once for all."""

    name = "rnn_merged"
    fused = False

    def decline(self, problem: RnnProblem, machine: Machine) -> str | None:
        return None

    def default_config(self, problem: RnnProblem, machine: Machine) -> RnnConfig:
        return next(_time_loop(problem, self.fused, machine).configs())

    def configs(self, problem: RnnProblem, machine: Machine) -> Iterable[RnnConfig]:
        return islice(TimeLoop(problem, self.fused, machine).configs(), 1, None)

    def cost(self, problem: RnnProblem, config: RnnConfig, machine: Machine) -> float:
        loop = _time_loop(problem, self.fused, machine.alone())
        return loop.cycles(config, loop.quickest(config))

    def schedule(self, problem: RnnProblem, config: RnnConfig, machine: Machine) -> Schedule:
        return TimeLoop(problem, self.fused, machine).schedule(config)

    def build(self, problem: RnnProblem, config: RnnConfig, target: Target) -> Any:
        return Forward(TimeLoop(problem, self.fused, target.machine), config, target)


class Fused(Merged):
    """Each block of units makes its input product beside its state product, and both stay in L1."""

    name = "rnn_fused"
    fused = True
