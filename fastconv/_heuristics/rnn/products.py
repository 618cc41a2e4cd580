"""The cost of the recurrent layers' products, and the blocks of those that follow the backward loop."""

from math import inf
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.rnn import RnnProblem
from fastconv._heuristics import costs
from fastconv._heuristics.rnn.layout import ALIGNMENT
from fastconv._heuristics.threads import (
    CACHE_LINE,
    LONGEST_TASK_CYCLES,
    ceil_div,
    even_block,
    round_up,
    useful_threads,
)

#: The longest task. While the team leaves to look for signals, one thread may have to wait for another's.
SLICE_CYCLES = LONGEST_TASK_CYCLES // 4
#: The panel widths to choose from, in vectors. Of two that are as good, the first wins.
PANEL_VECTORS = (4, 3, 2, 6, 8)


def product_cycles(rows: int, vectors: int, depth: int, panel_vectors: int, machine: Machine) -> float:
    """Cycles for `rows` by `vectors` of results, if the weights are in L2."""
    whole, tail = divmod(vectors, panel_vectors)
    cycles = whole * _panel_cycles(rows, panel_vectors, depth, machine)
    return cycles + _panel_cycles(rows, tail, depth, machine) if tail else cycles


def _panel_cycles(rows: int, vectors: int, depth: int, machine: Machine) -> float:
    tiles = ceil_div(rows, machine.tile_rows(vectors))
    height = rows / max(tiles, 1)
    multiplying, loading = height * vectors / 2, (height + vectors) / 2
    streaming = vectors * machine.vector_bytes / costs.RNN_L2_RATE
    # Tall tiles run out of registers for their rows' addresses, and load those too.
    issuing = (height * vectors + height + vectors + 4 + 2 * max(0, height - 8)) / 4
    limits = (multiplying, loading, streaming, issuing, costs.RNN_FMA_LATENCY)
    term = max(limits) + costs.RNN_TILE_EXPOSED * (sum(limits) - max(limits))
    is_lean = 2 <= vectors <= (4 if machine.registers > 16 else 3) and height >= 3
    term *= 1 if is_lean or rows < 3 else costs.RNN_GENERAL_TILE
    return tiles * (depth * term + height * vectors + costs.RNN_TILE)


def ranked_panels(rows: int, vectors: int, depth: int, machine: Machine) -> list[int]:
    """Panel widths in vectors, the quickest first."""

    def cycles(width: int) -> float:
        splitting = costs.RNN_ODD_PANEL if width & (width - 1) else 1
        return splitting * product_cycles(rows, vectors, depth, width, machine)

    return sorted(PANEL_VECTORS, key=cycles)


def depth_block(depth: int, panel: int, itemsize: int, machine: Machine) -> int:
    """The rows of a panel that are multiplied at a time: they stay in L2 while the next ones arrive."""
    return even_block(depth, max(64, machine.l2 // 8 // (panel * itemsize)))


class MatmulBlocks(NamedTuple):
    """How one large product is cut. Only `depth` bears on the bits of a result."""

    rows: int
    columns: int
    depth: int
    panel: int
    panel_step: int
    turned_step: int  #: between the rows of a left side that is copied
    depth_slice: int  #: depth in one task
    slices: int


class Matmul(NamedTuple):
    rows: int
    columns: int
    depth: int
    transposed: bool  #: the left side is, so the tokens are the depth. Otherwise they are the rows.
    blocks: MatmulBlocks
    tasks: int
    workers: int
    scratch_bytes: int
    cycles: float  #: on one thread


def matmul_of(
    sizes: tuple[int, int, int], block: int, transposed: bool, problem: RnnProblem, machine: Machine
) -> Matmul:
    """Cut a product into tasks that each pack their own operands. Its depth is taken `block` at a time."""
    (rows, columns, depth), itemsize, copies_rows = sizes, problem.itemsize, transposed or problem.bfloat16
    lanes = machine.lanes(itemsize)
    vectors, block = ceil_div(columns, lanes), min(block, depth)
    panel_vectors = min(vectors, ranked_panels(min(rows, 96), vectors, block, machine)[0])
    panel = panel_vectors * lanes
    cycles = product_cycles(rows, vectors, depth, panel_vectors, machine)
    cycles += (rows * columns + rows * depth + depth * columns) * itemsize / costs.RNN_L2_RATE
    workers = useful_threads(cycles, machine)
    panel_step, turned_step = panel * block + ALIGNMENT, round_up(block, 32) + ALIGNMENT if copies_rows else 0

    def scratch_bytes(height: int, width: int) -> int:
        return round_up((height * turned_step + width // panel * panel_step) * itemsize, CACHE_LINE)

    cache, allowed = machine.l2 * 3 // 4 // itemsize, machine.workspace_limit // workers
    least, row_block, column_block = inf, ALIGNMENT, panel
    widths = _cuts(columns, panel)
    for height in _cuts(rows, ALIGNMENT):
        for width in widths:
            if (height + width) * block + height * width <= cache:
                # For one term of a task: multiplying, and packing.
                task = height * width / lanes / 2 + (height + width) * itemsize / costs.RNN_FAR_RATE
                elapsed = ceil_div(ceil_div(rows, height) * ceil_div(columns, width), workers) * task
                if elapsed < least and scratch_bytes(height, width) <= allowed:
                    least, row_block, column_block = elapsed, height, width
    tasks = ceil_div(rows, row_block) * ceil_div(columns, column_block)
    depth_slice = block * max(1, int(SLICE_CYCLES * tasks * depth // (cycles * block)))
    slices, scratch = ceil_div(depth, depth_slice), scratch_bytes(row_block, column_block)
    blocks = MatmulBlocks(row_block, column_block, block, panel, panel_step, turned_step, depth_slice, slices)
    return Matmul(rows, columns, depth, transposed, blocks, tasks, min(workers, tasks), scratch, cycles)


def _cuts(total: int, unit: int) -> list[int]:
    """Block sizes that cut `total` evenly, the largest first."""
    units = ceil_div(total, unit)
    sizes = {ceil_div(units, ceil_div(units, most)) for most in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)}
    sizes |= {ceil_div(units, count) for count in (1, 2, 4, 6, 8)}
    return sorted([size * unit for size in sizes], reverse=True)
