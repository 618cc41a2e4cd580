"""Recurrent layers, forward: input products merged over many steps, or fused with each state product."""

from collections.abc import Iterator

from fastconv._core.machine import Machine
from fastconv._core.rnn import RnnProblem
from fastconv._graph.graph import Node
from fastconv._graph.post import with_value
from fastconv._heuristics.rnn.forward import RnnBlocks, RnnConfig, TimeLoop
from fastconv._heuristics.threads import Schedule
from fastconv._solvers.builder import Builder
from fastconv._solvers.nn.elementwise import sweep
from fastconv._solvers.protocol import Planned, Solver
from fastconv._solvers.rnn.operands import StackValues, args_of
from fastconv._solvers.rnn.packs import Pack


class Merged(Solver[RnnProblem, RnnConfig, RnnBlocks]):
    """The input products of many steps are one GEMM, so their weights are fetched once for all."""

    name = "rnn_merged"
    fused, free_fields = False, ("state_depth", "input_depth")

    def configs(self, problem: RnnProblem, machine: Machine) -> Iterator[RnnConfig]:
        return TimeLoop(problem, self.fused, machine).configs()

    def cost(self, problem: RnnProblem, config: RnnConfig, machine: Machine) -> float:
        loop = TimeLoop(problem, self.fused, machine)
        return loop.cycles(config, loop.quickest(config))

    def schedule(self, problem: RnnProblem, config: RnnConfig, machine: Machine) -> Schedule[RnnBlocks]:
        return TimeLoop(problem, self.fused, machine).schedule(config)

    def lower(self, node: Node, plan: Planned[RnnProblem, RnnConfig, RnnBlocks], program: Builder) -> None:
        values, loop = StackValues(node, program), TimeLoop(plan.problem, self.fused, plan.machine)
        problem, net, given, config = values.problem, plan.problem.network, values.given, plan.config
        if problem.batch == 0:
            return
        blocks, workers, scratch, shared, *_ = plan.schedule
        module = program.module("rnn/time_loop", problem.dtype)
        tile = loop.dot and program.module(loop.dot.tile, loop.dot.name)
        args = values.loop_args(given.h, given.c) | (values.count() if given.tape else {})
        args |= {name: getattr(given, name) for name in ("x_scale", "x_zero", "h_scale", "h_zero")}
        x = values.sequence(given.x)
        for layer in range(net.layers):
            records, y = values.taped(layer) if given.tape else (None, values.new(*x.shape[:2], net.outputs))
            y = values.sequence(values.outputs[0]) if layer == net.layers - 1 else y
            both = values.new(*x.shape[:2], 2 * net.size) if net.direction == "sum" else y
            inputs = Pack(values, loop, layer, True, config.input_panel)
            states = Pack(values, loop, layer, False, config.state_panel)
            args |= {"input_pack": inputs.value, "state_pack": states.value}
            args |= {"x": x, "y": both, "tape": records, "buffers": program.temporary(shared)}
            packs = inputs, states, tile
            kernel, rounds = module.layer(loop, config, blocks, problem, problem.steps, layer, *packs)
            team = {"workers": workers, "scratch_bytes": scratch, "rounds": rounds, "flush_denormals": True}
            program.step(kernel, args_of(module, args), workers, **team)
            if both is not y:
                other = with_value("ADD", both.sliced(2, net.size, net.size))
                sweep(program, both.sliced(2, 0, net.size), y, problem.dtype, [other])
            x = y
            is_rounded = both is y  # as h is
            args |= {"x_scale": given.h_scale if is_rounded else None, "x_zero": given.h_zero}
        values.finish()


class Fused(Merged):
    """Each block of units makes its input product beside its state product, and both stay in L1."""

    name = "rnn_fused"
    fused = True
