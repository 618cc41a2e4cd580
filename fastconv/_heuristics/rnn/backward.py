"""Blocks, threads and scratch of the recurrent layers' backward pass."""

from collections.abc import Iterator
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.rnn import RnnProblem
from fastconv._heuristics.rnn.forward import RnnBlocks, RnnConfig, TimeLoop
from fastconv._heuristics.rnn.layout import weight_gradients_of
from fastconv._heuristics.rnn.products import Matmul, matmul_of
from fastconv._heuristics.threads import Schedule, even_block, thread_balance

#: Tokens that repay reading and writing a weight's gradient once more.
SPAN_TOKENS = 512
#: The depth of a block of the products that follow each span.
PRODUCT_DEPTH = 256


class BackwardConfig(NamedTuple):
    state_panel: int
    state_depth: int
    product_depth: int
    span: int  #: steps between two rounds of products

    @property
    def of_loop(self) -> RnnConfig:
        return RnnConfig(self.state_panel, self.state_depth, 0, 0)


class BackwardPass:
    """The time loop and the products, which take turns."""

    def __init__(self, problem: RnnProblem, machine: Machine) -> None:
        self.problem, self.machine = problem, machine
        self.loop = TimeLoop(problem, False, machine)
        record_bytes = self.loop.layout.gradient_record * problem.itemsize
        self.step_bytes = problem.network.directions * self.loop.batch * record_bytes

    def configs(self) -> Iterator[BackwardConfig]:
        """The default, and then others."""
        loop, machine = self.loop, self.machine
        is_large = loop.state_weights * loop.itemsize > 2 * machine.l2
        steps = max(SPAN_TOKENS * (2 if is_large else 1) // loop.batch, machine.l2 // self.step_bytes)
        span = even_block(loop.steps, min(steps, machine.workspace_limit // 2 // self.step_bytes))
        depth = even_block(PRODUCT_DEPTH, machine.workspace_limit // 2 // (160 * loop.itemsize), 16)
        of_loop = loop.configs()
        best = BackwardConfig(*next(of_loop)[:2], depth, span)
        yield best
        others = [BackwardConfig(c.state_panel, c.state_depth, depth, span) for c in of_loop]
        others += [best._replace(span=even_block(loop.steps, most)) for most in (span // 2, 4 * span)]
        others.append(best._replace(product_depth=max(16, depth // 2)))
        yield from (config for config in dict.fromkeys(others) if config != best)

    def products(self, config: BackwardConfig, threads: int, shared: int, layer: int) -> list[Matmul]:
        """Each weight's gradient, and last the input's, within what is left of the workspace."""
        net, tokens = self.problem.network, config.span * self.loop.batch
        limit = max(0, self.machine.workspace_limit - shared)
        machine = self.machine._replace(threads=threads, workspace_limit=limit)
        widths = {"x": net.inputs_of(layer), "h": net.size, "middle": net.hidden}
        parts = weight_gradients_of(self.problem)
        sizes = [(part.rows, widths[part.operand], tokens, True) for part in parts]
        return [
            matmul_of((rows, columns, depth), config.product_depth, transposed, self.problem, machine)
            for rows, columns, depth, transposed in [*sizes, (tokens, widths["x"], sizes[0][0], False)]
        ]

    def schedule(self, config: BackwardConfig) -> Schedule[RnnBlocks]:
        net, machine, span_bytes = self.problem.network, self.machine, config.span * self.step_bytes
        rest = machine._replace(workspace_limit=max(0, machine.workspace_limit - span_bytes) // 2)
        loop = TimeLoop(self.problem, False, rest).schedule(config.of_loop)
        shared = loop.shared_bytes + span_bytes
        widest = (self.products(config, machine.threads, shared, i) for i in range(min(2, net.layers)))
        workers = max(loop.workers, *(product.workers for products in widest for product in products))
        products = [p for layer in range(net.layers) for p in self.products(config, workers, shared, layer)]
        time = self.loop.cycles(config.of_loop, loop.blocks)
        busy = time * loop.workers * loop.balance
        for product in products:
            cycles = product.cycles * net.directions * self.loop.steps / config.span
            busy += cycles
            time += cycles / (product.workers * thread_balance(product.tasks, product.workers))
        scratch = max(loop.scratch_bytes, *(product.scratch_bytes for product in products))
        return Schedule(loop.blocks, workers, scratch, shared, busy / (time * workers), loop.most_tasks)
