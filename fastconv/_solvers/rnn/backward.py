"""Recurrent layers, backward: the state's gradient goes through time, and the rest are large products.

The steps are taken span by span, so that the products find the gates' gradients still in cache.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.machine import Machine
from fastconv._core.rnn import RnnProblem
from fastconv._heuristics.rnn.backward import BackwardConfig, BackwardPass
from fastconv._heuristics.rnn.layout import weight_gradients_of
from fastconv._heuristics.threads import Schedule
from fastconv._kernels.rnn.ranks import Ranks
from fastconv._kernels.runtime.arrays import Allocator
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.rnn.forward import Array, States
from fastconv._solvers.rnn.packs import Pack, Slots, bias_of
from fastconv._solvers.rnn.tape import Tape

_AXES = (b"\0\1\2", b"\0\1\2", b"\0\1")


class Arguments(NamedTuple):
    """What backward reads, and from `dx` on, writes. Sequences are (steps, batch, adjacent units)."""

    slots: Slots
    tape: Tape
    ranks: Ranks
    attention: Array | None
    dy: Array | None
    dresult: States
    dx: Array
    dslots: Slots
    dgiven: States
    dattention: Array | None  #: dense, and zero at the start


class Backward:
    """Differentiates a stack."""

    def __init__(self, backward: BackwardPass, config: BackwardConfig, target: Target) -> None:
        loop, matrix = backward.loop, target.kernel("rnn/matrix")
        self.network, self.layout, self.parts = (
            loop.problem.network,
            loop.layout,
            weight_gradients_of(loop.problem),
        )
        layers, new_loop = range(self.network.layers), target.kernel("rnn/layer").Layer
        self.packs = [Pack(loop, layer, False, config.state_panel, target) for layer in layers]
        self.loops = [new_loop(loop, config.of_loop, i, None, self.packs[i], target).run for i in layers]
        #: Of the first layer, and of all later ones.
        self.products = [
            [matrix.Matmul(*product, target) for product in products]
            for products in backward.products(config, target.schedule.workers)
        ]
        self.span_tokens, self.span_bytes = config.span * loop.batch, backward.span_bytes(config)
        self.loan = matrix.Loan

    def run(self, given: Arguments) -> None:
        spans, dy = given.ranks.spans(self.span_tokens), given.dy
        with self.loan(self.span_bytes) as memory:
            for layer in reversed(range(self.network.layers)):
                dx = Allocator(given.tape.inputs[layer].shape, given.dx.dtype)() if layer else given.dx
                with self.loan(self.packs[layer].bytes) as packed:
                    self.packs[layer].write(given.slots, packed)
                    self._run_layer(given, layer, spans, packed, memory, dy, dx)
                dy = dx

    def _run_layer(
        self,
        given: Arguments,
        layer: int,
        spans: list[tuple[int, int, slice]],
        packed: Array,
        memory: Array,
        dy: Array | None,
        dx: Array,
    ) -> None:
        ranks, records, directions = given.ranks, given.tape.records[layer], self.network.directions
        # Over several spans, the two directions reach each place of dx in either order.
        adds_dx = directions == 2 and len(spans) > 1
        if adds_dx or (layer == 0 and ranks.tokens < dx.shape[0] * dx.shape[1]):
            dx.fill(0)
        slots = [_Slot(self, given, layer, direction, dx, adds_dx) for direction in range(directions)]
        dstates = given.dresult
        for first, last, tokens in spans:
            shape = (directions, tokens.stop - tokens.start, self.layout.gradient_record)
            gradients = np.ndarray(shape, dx.dtype, memory)
            arrays = (dy, dstates, given.dgiven, given.attention, _AXES, ranks, records, gradients)
            self.loops[layer](None, packed, None, *arrays, (first, last))
            dstates = given.dgiven
            for direction, slot in enumerate(slots):
                slot.add(gradients[direction], tokens, last == ranks.longest)


class _Slot:
    """Turns the gradient records of one direction of one layer into the gradients of its arguments."""

    def __init__(
        self, backward: Backward, given: Arguments, layer: int, direction: int, dx: Array, adds_dx: bool
    ) -> None:
        net, layout, ranks = backward.network, backward.layout, given.ranks
        reverse, slot = direction == 1 or net.direction == "reverse", layer * net.directions + direction

        def places(sequence: Array) -> Array:
            steps, size = sequence.strides, sequence.itemsize
            return ranks.places(steps[0] // size, steps[1] // size, reverse)

        x, records = given.tape.inputs[layer], given.tape.records[layer][direction]
        self.operands = {"x": (x, 0, places(x)), "h": (records, 0, ranks.records(layout.record, True))}
        if layout.middle:
            self.operands["middle"] = (records, layout.middle, ranks.records(layout.record, False))
        self.backward, self.products = backward, backward.products[min(layer, 1)]
        self.w, self.dweights = given.slots[slot]["weight_ih"], given.dslots[slot]
        self.dx, self.dx_places, self.adds_dx = dx, places(dx), adds_dx or direction == 1
        self.dattention = None
        if given.dattention is not None:
            self.dattention = (given.dattention.ravel("K"), places(given.dattention))

    def add(self, gradients: Array, tokens: slice, is_first: bool) -> None:
        if len(gradients) == 0:
            for gradient in self.dweights.values():
                gradient.fill(0)
            return
        for part, product in zip(self.backward.parts, self.products, strict=False):
            operand, field, places = self.operands[part.operand]
            results = (self.dweights[part.matrix], self.dweights.get(bias_of(part.matrix)), part.first_row)
            product.weight_gradient(
                gradients, part.field, operand, field, places[tokens], *results, not is_first
            )
        self.products[-1].input_gradient(gradients, self.w, self.dx, self.dx_places[tokens], self.adds_dx)
        if "weight_peephole" in self.dweights or self.dattention is not None:
            with np.errstate(all="ignore"):
                self._add_terms(gradients[:, self.backward.layout.extra :], tokens, is_first)

    def _add_terms(self, terms: Array, tokens: slice, is_first: bool) -> None:
        """The gradient of the attention or of the peepholes, of which the cells left the terms."""
        if self.dattention is not None:
            dattention, places = self.dattention
            dattention[places[tokens]] += terms[:, : self.backward.network.hidden].sum(axis=1)
        else:
            dpeephole = self.dweights["weight_peephole"]
            dpeephole[:] = terms[:, : len(dpeephole)].sum(axis=0) + (0 if is_first else dpeephole)


class ThroughTime(Solver[RnnProblem, BackwardConfig]):
    """Backpropagation through time, from the tape of either forward solver."""

    name = "rnn_through_time"

    def decline(self, problem: RnnProblem, machine: Machine) -> str | None:
        return None

    def default_config(self, problem: RnnProblem, machine: Machine) -> BackwardConfig:
        return next(BackwardPass(problem, machine).configs())

    def configs(self, problem: RnnProblem, machine: Machine) -> Iterable[BackwardConfig]:
        return islice(BackwardPass(problem, machine).configs(), 1, None)

    def cost(self, problem: RnnProblem, config: BackwardConfig, machine: Machine) -> float:
        return problem.flops / (4 * machine.lanes(problem.itemsize))

    def schedule(self, problem: RnnProblem, config: BackwardConfig, machine: Machine) -> Schedule:
        return BackwardPass(problem, machine).schedule(config)

    def build(self, problem: RnnProblem, config: BackwardConfig, target: Target) -> Any:
        return Backward(BackwardPass(problem, target.machine), config, target)
