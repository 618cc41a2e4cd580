"""Blocks, threads and scratch of the recurrent layers' backward pass."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fastconv._core.machine import NO_LIMIT, Machine, with_threads
from fastconv._core.rnn import RnnProblem
from fastconv._heuristics.rnn.forward import RnnConfig, TimeLoop
from fastconv._heuristics.rnn.layout import weight_gradients_of
from fastconv._heuristics.rnn.products import MatmulBlocks, matmul_blocks
from fastconv._heuristics.threads import Schedule, even_block

#: Tokens that repay reading and writing a weight's gradient once more.
SPAN_TOKENS = 512
#: The depth of a block of the products that follow each span.
PRODUCT_DEPTH = 256

#: The rows, the columns and the blocks of a product.
Product = tuple[int, int, MatmulBlocks]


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

    def span_bytes(self, config: BackwardConfig) -> int:
        return config.span * self.step_bytes

    def _rest(self, config: BackwardConfig, threads: int) -> Machine:
        if self.machine.workspace_limit == NO_LIMIT:
            return with_threads(self.machine, threads)
        limit = max(0, self.machine.workspace_limit - self.span_bytes(config))
        return self.machine._replace(threads=threads, workspace_limit=limit)

    def products(self, config: BackwardConfig, threads: int) -> list[list[Product]]:
        """For the first layer and for any later one: each weight's gradient, and last the input's."""
        net, tokens = self.problem.network, config.span * self.loop.batch
        machine, parts = self._rest(config, threads), weight_gradients_of(self.problem)
        found: dict[tuple[int, int, int, bool], Product] = {}

        def product(*key: Any) -> Product:
            if key not in found:
                rows, columns, depth, transposed = key
                sizes = (rows, columns, depth, config.product_depth)
                found[key] = rows, columns, matmul_blocks(*sizes, transposed, self.problem.itemsize, machine)
            return found[key]

        layers = []
        for layer in range(min(2, net.layers)):
            widths = {"x": net.inputs_of(layer), "h": net.size, "middle": net.hidden}
            of_weights = [product(part.rows, widths[part.operand], tokens, True) for part in parts]
            layers.append([*of_weights, product(tokens, widths["x"], net.gates * net.hidden, False)])
        return layers

    def schedule(self, config: BackwardConfig) -> Schedule:
        threads, net = self.machine.threads, self.problem.network
        time_loop = TimeLoop(self.problem, False, self._rest(config, threads))
        loop, products = time_loop.schedule(config.of_loop), self.products(config, threads)
        workers = max(loop.workers, *[blocks.workers for layer in products for _, _, blocks in layer])
        if workers < threads:
            products = self.products(config, workers)
        time = time_loop.cycles(config.of_loop, loop.blocks)
        busy, needs = time * loop.workers * loop.balance, loop.workspace_bytes
        for layers, layer in zip((1, net.layers - 1), products, strict=False):
            for _, _, blocks in layer:
                cycles = blocks.cycles * layers * net.directions * time_loop.steps / config.span
                busy, time = busy + cycles, time + cycles / (blocks.workers * blocks.balance)
                needs = max(needs, blocks.workers * blocks.scratch_bytes)
        workspace = self.span_bytes(config) + needs
        return Schedule(workers, 0, workspace, loop.burst, busy / (time * workers), loop.blocks, loop.pieces)
