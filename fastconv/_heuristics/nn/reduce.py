"""Tiles and blocks for reductions, softmax and the norms.

How a total's terms are cut depends on the shape alone. The threads only choose how many lines a tile has.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.nn import ReduceProblem
from fastconv._core.sizes import greater, is_elastic, lesser, peeked
from fastconv._heuristics import costs
from fastconv._heuristics.size_classes import next_power_of_two
from fastconv._heuristics.threads import Schedule, ceil_div, round_up, useful_threads

#: The elements of a block; and the least terms of each of its lines, beside which its totals are small.
BLOCK_ELEMENTS, LEAST_BLOCK_TERMS = 16384, 128
#: With lanes across lines, a piece has no more terms, since each lane adds them in few chains.
LONGEST_COLUMN = 256
#: With lanes across lines, so many keep a thread reading whole cache lines.
WIDE_TILE = 256
#: So many tiles keep the threads busy without blocks.
ENOUGH_TILES = 32
TASKS_PER_THREAD = 4
#: A task takes no more elements, unless one block has more, so that Ctrl-C is seen in time.
TASK_ELEMENTS = 1 << 20
_TOTALS = ("sum", "mean", "sum_square", "max", "min")


class ReduceConfig(NamedTuple):
    split: bool  #: each total is summed in blocks, which threads can share


class Cut(NamedTuple):
    """Its sizes follow the call's. reduce.pyx says what the words mean."""

    lines: int  #: of a tile
    terms: int  #: of each line in a piece
    block_pieces: int
    tiles: int
    blocks: int  #: of each tile
    tasks: int


def nominal(problem: ReduceProblem) -> ReduceProblem:
    return problem._replace(lines=next_power_of_two(problem.lines), length=next_power_of_two(problem.length))


def elastic(problem: ReduceProblem) -> tuple[ReduceProblem, ReduceProblem] | None:
    """The typical problem and the present one. Totals of long columns are always worth splitting."""
    lines, length = problem.lines, problem.length
    if not (is_elastic(lines) or is_elastic(length)):
        return None
    if is_elastic(lines) and lines > 1:
        lines = WIDE_TILE if problem.across else ENOUGH_TILES
    if is_elastic(length):
        is_long = (problem.across and problem.kind in _TOTALS) or length > BLOCK_ELEMENTS // 4
        length = 16 * BLOCK_ELEMENTS if is_long else LEAST_BLOCK_TERMS
    return nominal(problem._replace(lines=lines, length=length)), peeked(problem)


def cycles(problem: ReduceProblem, machine: Machine) -> float:
    vectors = problem.flops / machine.lanes(problem.itemsize)
    return vectors * costs.REDUCE_OPERATION_CYCLES + problem.lines * (
        costs.REDUCE_COLUMN_CYCLES if problem.across else costs.REDUCE_ROW_CYCLES
    )


def _partial_bytes(problem: ReduceProblem) -> int:
    """A bound: four doubles for a line of a block. Uneven sizes at most double either count."""
    terms = LEAST_BLOCK_TERMS if problem.across else BLOCK_ELEMENTS
    return 0 if problem.kind == "batch_norm" else 4 * 32 * problem.lines * ceil_div(problem.length, terms)


def should_split(problem: ReduceProblem, machine: Machine) -> bool:
    """If the tiles are too few for the threads, or too large to stay in cache from one pass to the next."""
    lines = min(problem.lines, WIDE_TILE) if problem.across else 1
    elements = lines * problem.length
    if elements <= 2 * BLOCK_ELEMENTS or problem.length <= 2 * LEAST_BLOCK_TERMS:
        return False
    is_wanted = problem.lines < ENOUGH_TILES * lines or elements * problem.itemsize > machine.l2 // 2
    return is_wanted and _partial_bytes(problem) <= machine.workspace_limit


def schedule(problem: ReduceProblem, config: ReduceConfig, machine: Machine) -> Schedule[None]:
    workers = useful_threads(cycles(problem, machine), machine)
    return Schedule(None, workers, 0, _partial_bytes(problem) if config.split else 0)


def cut(
    extent: Sequence[int],
    across: bool,
    split: bool,
    group: int,
    workers: int,
    lanes: int,
    limits: tuple[int, int],
) -> Cut:
    """`limits` are the kernel's: the most lines of a tile, and the most elements of a piece."""
    (most_lines, most_elements), outer = limits, extent[0] * extent[1]
    run, kept = extent[3:] if across else extent[:2:-1]
    if across:
        unit = group if group > 1 else lanes
        lines = lesser(kept, most_lines // unit * unit)
        terms = lesser(run, lesser(LONGEST_COLUMN, most_elements // lines))
        block_terms = greater(LEAST_BLOCK_TERMS, BLOCK_ELEMENTS // lines)
    else:
        unit, terms, block_terms = 1, lesser(run, most_elements), BLOCK_ELEMENTS
        lines = lesser(kept, lesser(most_lines, most_elements // terms))
    pieces = extent[2] * ceil_div(run, terms)
    block_pieces = ceil_div(block_terms, terms) if split else pieces
    blocks = ceil_div(pieces, block_pieces) if split else 1
    if workers > 1 and not split:  # as many tiles for each thread
        parts = round_up(ceil_div(kept, lines), ceil_div(workers, outer))
        lines = lesser(lines, round_up(ceil_div(kept, parts), unit))
    tiles = outer * ceil_div(kept, lines)
    tasks = greater(
        TASKS_PER_THREAD * workers if workers > 1 else 1, outer * kept * extent[2] * run // TASK_ELEMENTS
    )
    return Cut(lines, terms, block_pieces, tiles, blocks, lesser(tiles * blocks, tasks))
