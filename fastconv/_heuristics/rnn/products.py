"""The cost of the recurrent layers' products, and the blocks of those that follow the backward loop."""

from functools import lru_cache
from math import inf
from typing import NamedTuple

from fastconv._core.machine import Machine, tile_rows
from fastconv._heuristics.rnn.layout import ALIGNMENT
from fastconv._heuristics.threads import (
    BURST_CYCLES,
    CACHE_LINE,
    burst_of,
    ceil_div,
    even_block,
    round_up,
    thread_balance,
    useful_threads,
)

#: Bytes per cycle that one core reads from its L2 cache, and from anywhere beyond it.
L2_RATE, FAR_RATE = 32, 5
#: Cycles until a multiply-add can use the result of the last.
FMA_LATENCY = 4
#: Cycles to start and store a tile, beyond one for each of its sums.
TILE_CYCLES = 30
#: The panel widths to choose from, in vectors. Of two that are as good, the first wins.
PANEL_VECTORS = (4, 3, 2, 6, 8)


def product_cycles(rows: int, vectors: int, depth: int, panel_vectors: int, machine: Machine) -> float:
    """Cycles for `rows` by `vectors` of results, if the weights are in L2."""
    whole, tail = divmod(vectors, panel_vectors)
    tiles, term, sums = _tiles(rows, panel_vectors, machine.registers, machine.vector_bytes)
    cycles = whole * (tiles * (depth * term + sums + TILE_CYCLES))
    if tail:
        tiles, term, sums = _tiles(rows, tail, machine.registers, machine.vector_bytes)
        cycles += tiles * (depth * term + sums + TILE_CYCLES)
    return cycles


@lru_cache(maxsize=1024)
def _tiles(rows: int, vectors: int, registers: int, vector_bytes: int) -> tuple[int, float, float]:
    """The tiles of one panel, the cycles of one term of each, and its sums."""
    tiles = ceil_div(rows, tile_rows(vectors, registers))
    height = rows / max(tiles, 1)
    multiplying, loading = height * vectors / 2, (height + vectors) / 2
    streaming = vectors * vector_bytes / L2_RATE
    # Tall tiles run out of registers for their rows' addresses, and load those too.
    issuing = (height * vectors + height + vectors + 4 + 2 * max(0, height - 8)) / 4
    limits = (multiplying, loading, streaming, issuing, FMA_LATENCY)
    # The units overlap, but not perfectly.
    return tiles, 0.9 * max(limits) + 0.1 * sum(limits), height * vectors


@lru_cache(maxsize=256)
def ranked_panels(rows: int, vectors: int, depth: int, machine: Machine) -> list[int]:
    """Panel widths in vectors, the quickest first."""

    def cycles(width: int) -> float:
        # Threads share out the units, which most often come in powers of two.
        splitting = 1.03 if width & (width - 1) else 1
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
    depth_slice: int  #: depth between two looks for Ctrl-C
    workers: int
    burst: int
    scratch_bytes: int
    cycles: float  #: on one thread
    balance: float  #: of the workers


def matmul_blocks(
    rows: int, columns: int, depth: int, block: int, transposed: bool, itemsize: int, machine: Machine
) -> MatmulBlocks:
    """Cut a product of `depth`, taken `block` at a time, into tasks that each pack their own operands."""
    lanes = machine.lanes(itemsize)
    vectors, block = ceil_div(columns, lanes), min(block, depth)
    panel_vectors = min(vectors, ranked_panels(min(rows, 96), vectors, block, machine)[0])
    panel = panel_vectors * lanes
    cycles = product_cycles(rows, vectors, depth, panel_vectors, machine)
    cycles += (rows * columns + rows * depth + depth * columns) * itemsize / L2_RATE
    workers = useful_threads(cycles, machine)

    def scratch_bytes(row_block: int, column_block: int) -> int:
        turned = row_block * (round_up(block, 32) + ALIGNMENT) if transposed else 0
        panels = column_block // panel * (panel * block + ALIGNMENT)
        return round_up((turned + panels) * itemsize, CACHE_LINE)

    cache, allowed = machine.l2 * 3 // 4 // itemsize, machine.workspace_limit // workers
    least, row_block, column_block = inf, ALIGNMENT, panel
    widths, even_share = _cuts(columns, panel), 0.999 * rows * columns / workers
    for height in _cuts(rows, ALIGNMENT):
        for width in widths:
            if (height + width) * block + height * width <= cache:
                # For one term of a task: multiplying, and packing.
                task = height * width / lanes / 2 + (height + width) * itemsize / FAR_RATE
                if even_share * task > least * height * width:
                    break  # and narrower blocks pack still more
                elapsed = ceil_div(ceil_div(rows, height) * ceil_div(columns, width), workers) * task
                if elapsed < least and scratch_bytes(height, width) <= allowed:
                    least, row_block, column_block = elapsed, height, width
    tasks = ceil_div(rows, row_block) * ceil_div(columns, column_block)
    depth_slice = block * max(1, int(BURST_CYCLES * tasks * depth // (cycles * block)))
    burst = burst_of(cycles / tasks * min(1, depth_slice / depth))
    scratch, workers = scratch_bytes(row_block, column_block), min(workers, tasks)
    balance = thread_balance(tasks, workers)
    return MatmulBlocks(
        row_block, column_block, block, panel, depth_slice, workers, burst, scratch, cycles, balance
    )


@lru_cache(maxsize=256)
def _cuts(total: int, unit: int) -> list[int]:
    """Block sizes that cut `total` evenly, the largest first."""
    units = ceil_div(total, unit)
    sizes = {ceil_div(units, ceil_div(units, most)) for most in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)}
    sizes |= {ceil_div(units, count) for count in (1, 2, 4, 6, 8)}
    return sorted([size * unit for size in sizes], reverse=True)
