"""Recurrent layers, backward: the state's gradient goes through time, and the rest are large products."""

from typing import Any

import numpy as np

from fastconv._core.machine import Machine
from fastconv._core.rnn import RnnProblem
from fastconv._heuristics.rnn import RnnConfig, TimeLoop
from fastconv._heuristics.rnn_layout import weight_gradients_of
from fastconv._heuristics.rnn_products import MatmulBlocks, matmul_blocks
from fastconv._heuristics.threads import Schedule
from fastconv._kernels.arrays import Allocator
from fastconv._kernels.rnn_ranks import Ranks
from fastconv._solvers.protocol import Target
from fastconv._solvers.rnn import Array, Merged, States, Tape
from fastconv._solvers.rnn_packs import Pack, Slots, bias_of

_AXES = (b"\0\1\2", b"\0\1\2", b"\0\1")


def _products(
    problem: RnnProblem, config: RnnConfig, layer: int, machine: Machine
) -> list[tuple[int, int, MatmulBlocks]]:
    """The rows, columns and blocks of each weight gradient of a layer, and last of its input gradient."""
    net, tokens = problem.network, max(1, problem.steps * problem.batch)
    widths = {"x": net.inputs_of(layer), "h": net.size, "middle": net.hidden}
    shapes = [(part.rows, widths[part.operand], tokens, True) for part in weight_gradients_of(problem)]
    shapes.append((tokens, widths["x"], net.gates * net.hidden, False))
    return [
        (
            rows,
            columns,
            matmul_blocks(rows, columns, depth, config.input_depth, turn, problem.itemsize, machine),
        )
        for rows, columns, depth, turn in shapes
    ]


class Backward:
    """Differentiates a stack. Sequences are (steps, batch, units), with their units side by side."""

    def __init__(self, loop: TimeLoop, config: RnnConfig, target: Target) -> None:
        problem, matrix = loop.problem, target.kernel("rnn_matrix")
        self.network, self.layout, self.parts = problem.network, loop.layout, weight_gradients_of(problem)
        layers, layer_type = range(self.network.layers), target.kernel("rnn_layer").Layer
        self.packs = [Pack(loop, layer, False, config.state_panel, target) for layer in layers]
        self.loops = [
            layer_type(loop, config, layer, None, self.packs[layer], target).run for layer in layers
        ]
        machine = target.machine._replace(threads=target.schedule.workers)
        first_and_later = [
            [matrix.Matmul(*product, target) for product in _products(problem, config, layer, machine)]
            for layer in layers[:2]
        ]
        self.products = [first_and_later[min(layer, 1)] for layer in layers]
        self.loan = matrix.Loan

    def run(
        self,
        slots: Slots,
        tapes: list[Tape],
        ranks: Ranks,
        attention: Array | None,
        dy: Array | None,
        dresult: States,
        dx: Array,
        dslots: Slots,
        dgiven: States,
        dattention: Array | None,
    ) -> None:
        """Write the last four from `dy` and `dresult`. `dattention` is dense, and starts as zeros."""
        net = self.network
        if ranks.tokens < dx.shape[0] * dx.shape[1]:
            dx.fill(0)
        shape = (net.directions, ranks.tokens, self.layout.gradient_record)
        with self.loan(shape[0] * shape[1] * shape[2] * dx.itemsize) as memory:
            gradients = np.ndarray(shape, dx.dtype, memory)
            for layer in reversed(range(net.layers)):
                pack, tape = self.packs[layer], tapes[layer]
                with self.loan(pack.bytes) as packed:
                    pack.write(slots, packed)
                    arrays = (dy, dresult, dgiven, attention, _AXES, ranks, tape.records, gradients)
                    self.loops[layer](None, packed, None, *arrays)
                dy = Allocator(tape.x.shape, dx.dtype)() if layer else dx
                for direction in range(net.directions):
                    slot = layer * net.directions + direction
                    own = gradients[direction]
                    if ranks.tokens:
                        self._multiply(layer, direction, own, tape, ranks, slots[slot], dslots[slot], dy)
                        self._add_terms(direction, own, ranks, dslots[slot], dattention)
                    else:
                        for gradient in dslots[slot].values():
                            gradient.fill(0)

    def _places(self, sequence: Array, direction: int, ranks: Ranks) -> Array:
        steps, size = sequence.strides, sequence.itemsize
        reverse = direction == 1 or self.network.direction == "reverse"
        return ranks.places(steps[0] // size, steps[1] // size, reverse)

    def _multiply(
        self,
        layer: int,
        direction: int,
        gradients: Array,
        tape: Tape,
        ranks: Ranks,
        weights: dict[str, Array],
        dweights: dict[str, Array],
        dx: Array,
    ) -> None:
        *of_weights, of_input = self.products[layer]
        for part, product in zip(self.parts, of_weights, strict=True):
            if part.operand == "x":
                operand = (tape.x, 0, self._places(tape.x, direction, ranks))
            else:
                is_h = part.operand == "h"
                field = 0 if is_h else self.layout.middle
                operand = (tape.records[direction], field, ranks.records(self.layout.record, is_h))
            dw, dbias = dweights[part.matrix], dweights.get(bias_of(part.matrix))
            product.weight_gradient(gradients, part.field, *operand, dw, dbias, part.first_row)
        places = self._places(dx, direction, ranks)
        of_input.input_gradient(gradients, weights["weight_ih"], dx, places, direction == 1)

    def _add_terms(
        self,
        direction: int,
        gradients: Array,
        ranks: Ranks,
        dweights: dict[str, Array],
        dattention: Array | None,
    ) -> None:
        """The gradients of the peepholes and of the attention, of which the cells left the terms."""
        dpeephole, first = dweights.get("weight_peephole"), self.layout.extra
        if dpeephole is not None:
            with np.errstate(all="ignore"):
                dpeephole[:] = gradients[:, first : first + len(dpeephole)].sum(axis=0, dtype=np.float64)
        if dattention is not None:
            with np.errstate(all="ignore"):
                terms = gradients[:, first : first + self.network.hidden].sum(axis=1)
                dattention.ravel("K")[self._places(dattention, direction, ranks)] += terms


class ThroughTime(Merged):
    """Backpropagation through time, from the tape of either forward solver."""

    name = "rnn_through_time"

    def _all_products(self, problem: RnnProblem, config: RnnConfig, machine: Machine) -> list[MatmulBlocks]:
        layers = range(min(2, problem.network.layers))
        return [blocks for layer in layers for _, _, blocks in _products(problem, config, layer, machine)]

    def schedule(self, problem: RnnProblem, config: RnnConfig, machine: Machine) -> Schedule:
        """The loop and the products take turns, so the workspace is that of the greediest."""
        loop = super().schedule(problem, config, machine)
        workers = max(
            loop.workers, *(blocks.workers for blocks in self._all_products(problem, config, machine))
        )
        products = self._all_products(problem, config, machine._replace(threads=workers))
        most = max(loop.workspace_bytes, *(blocks.workers * blocks.scratch_bytes for blocks in products))
        return loop._replace(workers=workers, scratch_bytes=0, shared_bytes=most)

    def build(self, problem: RnnProblem, config: RnnConfig, target: Target) -> Any:
        return Backward(TimeLoop(problem, False, target.machine), config, target)
