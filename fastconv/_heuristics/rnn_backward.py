"""Blocks, threads and scratch of the recurrent layers' backward pass."""

from collections.abc import Iterator
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.rnn import RnnProblem
from fastconv._heuristics.rnn import RnnConfig, TimeLoop
from fastconv._heuristics.rnn_layout import weight_gradients_of
from fastconv._heuristics.rnn_products import MatmulBlocks, matmul_blocks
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
        configs = [BackwardConfig(c.state_panel, c.state_depth, depth, span) for c in loop.configs()]
        configs += [configs[0]._replace(span=even_block(loop.steps, most)) for most in (span // 2, 4 * span)]
        yield from dict.fromkeys([*configs, configs[0]._replace(product_depth=max(16, depth // 2))])

    def span_bytes(self, config: BackwardConfig) -> int:
        return config.span * self.step_bytes

    def _rest(self, config: BackwardConfig, threads: int) -> Machine:
        limit = max(0, self.machine.workspace_limit - self.span_bytes(config))
        return self.machine._replace(threads=threads, workspace_limit=limit)

    def products(self, config: BackwardConfig, threads: int) -> list[list[Product]]:
        """For the first layer and for any later one: each weight's gradient, and last the input's."""
        net, tokens = self.problem.network, config.span * self.loop.batch
        machine, layers = self._rest(config, threads), []

        def product(rows: int, columns: int, depth: int, transposed: bool) -> Product:
            sizes = (rows, columns, depth, config.product_depth)
            return rows, columns, matmul_blocks(*sizes, transposed, self.problem.itemsize, machine)

        for layer in range(min(2, net.layers)):
            widths = {"x": net.inputs_of(layer), "h": net.size, "middle": net.hidden}
            parts = weight_gradients_of(self.problem)
            of_weights = [product(part.rows, widths[part.operand], tokens, True) for part in parts]
            layers.append([*of_weights, product(tokens, widths["x"], net.gates * net.hidden, False)])
        return layers

    def schedule(self, config: BackwardConfig) -> Schedule:
        threads = self.machine.threads
        loop = TimeLoop(self.problem, False, self._rest(config, threads)).schedule(config.of_loop)
        workers = max(loop.workers, *(blocks.workers for blocks in self._blocks(config, threads)))
        needs = [blocks.workers * blocks.scratch_bytes for blocks in self._blocks(config, workers)]
        workspace = self.span_bytes(config) + max(loop.workspace_bytes, *needs)
        return loop._replace(workers=workers, scratch_bytes=0, shared_bytes=workspace)

    def _blocks(self, config: BackwardConfig, threads: int) -> list[MatmulBlocks]:
        return [blocks for layer in self.products(config, threads) for _, _, blocks in layer]
