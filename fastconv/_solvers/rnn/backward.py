"""Recurrent layers, backward: the state's gradient goes through time, and the rest are large products.

The steps are taken span by span, so that the products find the gates' gradients still in cache. A layer
is one step of the program, in which the time loop and the products take turns.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

from fastconv._core.machine import Machine
from fastconv._core.rnn import RnnProblem
from fastconv._core.sizes import greater
from fastconv._graph.graph import Node
from fastconv._graph.values import Value
from fastconv._heuristics.rnn.backward import BackwardConfig, BackwardPass
from fastconv._heuristics.rnn.forward import RnnBlocks
from fastconv._heuristics.rnn.layout import weight_gradients_of
from fastconv._heuristics.rnn.products import Matmul
from fastconv._heuristics.threads import Schedule, ceil_div
from fastconv._kernels.rnn import ranks
from fastconv._kernels.rnn.interleave import interleaved
from fastconv._kernels.runtime.kernel import Kernel
from fastconv._solvers.builder import Builder, Step
from fastconv._solvers.protocol import Planned, Solver
from fastconv._solvers.rnn.operands import StackValues, args_of, readable
from fastconv._solvers.rnn.packs import Pack, bias_of

BackwardPlan = Planned[RnnProblem, BackwardConfig, RnnBlocks]


class _Backward(StackValues):
    def __init__(self, node: Node, plan: BackwardPlan, program: Builder) -> None:
        super().__init__(node, program)
        problem, net, span = self.problem, plan.problem.network, plan.config.span
        self.plan, self.planner = plan, BackwardPass(plan.problem, plan.machine)
        self.layout, self.matrix = self.planner.loop.layout, program.module("rnn/matrix", self.dtype)
        dot = self.planner.loop.dot
        self.tile = dot and program.module(dot.tile, dot.name)
        self.spans = greater(1, ceil_div(problem.steps, span))
        self.args = self.loop_args(self.given.dh, self.given.dc) | self.count(span, self.spans)
        self.dweights = dict(zip(self.weights, self.outputs[1 + len(net.state_sizes) :], strict=False))
        # Over several spans, the two directions reach each place of dx in either order.
        self.adds_dx = net.directions == 2 and problem.steps > span
        self.in_tape = {"h": self._places(None, True)}
        if self.layout.middle:
            self.in_tape["middle"] = self._places(None, False)
        if problem.attention:
            self._clear(self.outputs[-1])

    def _clear(self, dense: Value) -> None:
        kernel, tasks = ranks.clear(prod(dense.shape) * self.problem.itemsize)
        self.program.step(kernel, [dense], tasks, workers=self.plan.schedule.workers)

    def _places(self, sequence: Value | None, reverse: bool) -> Value:
        """Each token's offset in a sequence, or else in the tape."""
        steps, size = self.problem.steps, self.problem.itemsize
        time, sample = self.layout.record, None
        if sequence:
            time, sample = (stride // size for stride in sequence.spec.strides[:2])
        places = self.program.temporary(steps * self.problem.batch * ranks.INDEX_BYTES)
        kernel = ranks.place(steps, time, sample, reverse)
        self.program.step(kernel, [self.ranks, self.args["starts"], places])
        return places

    def add_layer(self, layer: int, x: Value, dy: Value | None, dx: Value) -> None:
        problem, program, config, loop = self.problem, self.program, self.plan.config, self.planner.loop
        blocks, workers, scratch, shared, *_ = self.plan.schedule
        if self.adds_dx or (layer == 0 and problem.ragged):
            self._clear(dx)
        pack, directions = Pack(self, loop, layer, False, config.state_panel), problem.network.directions
        module, threads = program.module("rnn/time_loop", self.dtype), blocks.stream_batch * blocks.parts
        gradients = self.new(directions, config.span * loop.batch, self.layout.gradient_record)
        buffers = program.temporary(shared - gradients.memory.size)
        records, products = self.taped(layer)[0], self.planner.products(config, workers, shared, layer)
        args = self.args | {"y": dy, "state_pack": pack.value, "buffers": buffers}
        args |= {"tape": records, "gradients": gradients}
        planned = loop, config.of_loop, blocks
        kernel, rounds = module.layer(*planned, problem, config.span, layer, None, pack, self.tile)
        steps = [Step(kernel, None, args_of(module, args), (), threads, rounds, threads)]
        for direction in range(directions):
            own = [
                v.view(v.shape[1:], v.spec.strides[1:], direction * v.spec.strides[0])
                for v in (gradients, records)
            ]
            steps += self._products(layer, direction, products, x, dx, *own)
        kernel, tasks, rounds = interleaved(steps)
        team: dict[str, Any] = {"workers": workers, "scratch_bytes": scratch, "rounds": rounds * self.spans}
        operands = [arg for step in steps for arg in step.args]
        program.step(kernel, operands, tasks * workers, flush_denormals=True, **team)

    def _products(
        self, layer: int, direction: int, products: list[Matmul], x: Value, dx: Value, *records: Value
    ) -> Iterator[Step]:
        """What turns one direction's gradient records and its tape into the gradients of its arguments."""
        net, size, layout = self.problem.network, self.problem.itemsize, self.layout
        (gradients, tape), tile = records, (self.tile,) if self.tile else ()
        reverse, slot = direction == 1 or net.direction == "reverse", layer * net.directions + direction

        def step(kernel: Kernel, field: int, product: Matmul | None = None, **given: Value | None) -> Step:
            args = args_of(self.matrix, self.args | given | {"gradients": gradients.after(field * size)})
            team = (product.tasks, product.blocks.slices, product.workers) if product else (1, 1, 1)
            return Step(kernel, None, args, (), *team)

        operands = {"x": x, "h": tape, "middle": tape.after(layout.middle * size)}
        places = self.in_tape | {"x": self._places(x, reverse)}
        for part, product in zip(weight_gradients_of(self.problem), products, strict=False):
            both = self.dweights[slot, part.matrix], self.dweights.get((slot, bias_of(part.matrix)))
            dw, dbias = (each and each.sliced(0, part.first_row, part.rows) for each in both)
            given = {"operand": operands[part.operand], "places": places[part.operand], "sums": dbias}
            yield step(self.matrix.product(product, False, tile), part.field, product, result=dw, **given)
        w = readable(self.program, self.weights[slot, "weight_ih"][0], self.dtype)
        kernel = self.matrix.product(products[-1], self.adds_dx or direction == 1, tile)
        yield step(kernel, 0, products[-1], operand=w, result=dx, places=self._places(dx, reverse))
        if dpeephole := self.dweights.get((slot, "weight_peephole")):
            yield step(self.matrix.column_sums(3 * net.hidden), layout.extra, result=dpeephole)
        if self.problem.attention:
            result = self.sequence(self.outputs[-1])
            kernel = self.matrix.row_sums(net.hidden)
            yield step(kernel, layout.extra, result=result, places=self._places(result, reverse))


class ThroughTime(Solver[RnnProblem, BackwardConfig, RnnBlocks]):
    """Backpropagation through time, from the tape of either forward solver."""

    name, free_fields = "rnn_through_time", ("state_depth",)

    def configs(self, problem: RnnProblem, machine: Machine) -> Iterator[BackwardConfig]:
        return BackwardPass(problem, machine).configs()

    def cost(self, problem: RnnProblem, config: BackwardConfig, machine: Machine) -> float:
        return problem.flops / (4 * machine.lanes(problem.itemsize))

    def schedule(self, problem: RnnProblem, config: BackwardConfig, machine: Machine) -> Schedule[RnnBlocks]:
        return BackwardPass(problem, machine).schedule(config)

    def lower(self, node: Node, plan: BackwardPlan, program: Builder) -> None:
        stack = _Backward(node, plan, program)
        x, dy = stack.sequence(readable(program, stack.given.x, stack.dtype)), stack.given.dy
        dy = dy and stack.sequence(readable(program, dy, stack.dtype))
        for layer in reversed(range(plan.problem.network.layers)):
            own = stack.taped(layer - 1)[1] if layer else x
            dx = stack.new(*own.shape) if layer else stack.sequence(stack.outputs[0])
            stack.add_layer(layer, own, dy, dx)
            dy = dx
        stack.finish()
