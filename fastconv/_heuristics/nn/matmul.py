"""Panels and parts for matrix products."""

from collections.abc import Callable
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.nn import MatmulProblem
from fastconv._core.sizes import is_elastic, peek
from fastconv._heuristics import costs
from fastconv._heuristics.conv.dense import depth_for, weights_panel
from fastconv._heuristics.elastic import stretch
from fastconv._heuristics.long_sums import LONGEST_CHAIN
from fastconv._heuristics.size_classes import next_power_of_two
from fastconv._heuristics.threads import (
    CACHE_LINE,
    LONGEST_TASK_CYCLES,
    Schedule,
    ceil_div,
    round_up,
    thread_balance,
    useful_threads,
)

#: So few rows do not repay a copy of b.
MOST_ROWS_IN_PLACE = 16
#: With so few rows, a b that is not packed is streamed: by dot products, or else a few of its rows at a time.
MOST_STREAMED_ROWS, STREAMED_DEPTH = 4, 16
#: Of a dot product, in vectors: the least that repays joining its lanes, and the most in one pass.
SHORTEST_DOT, LONGEST_DOT = 4, 128
#: A product with no more outputs is cut along its depth, in slabs of so many terms, for the threads to share.
FEW_OUTPUTS, SHARED_SLAB = 1024, 8192
TASKS_PER_THREAD = 4


class MatmulConfig(NamedTuple):
    vectors: int  #: the width of a panel
    depth_block: int  #: terms of each sum in one pass, so that a panel stays in L1
    slab: int  #: unless 0, sums of so many terms are made apart, and then added up in double precision
    dots: bool  #: lanes run along the depth


class Parts(NamedTuple):
    """Of each matrix of the result."""

    row_parts: int
    column_parts: int
    tasks: int


def _sized(problem: MatmulProblem, elastic: Callable[[int, int], int]) -> MatmulProblem:
    """`elastic` maps such a size and its typical value to the one to plan for. A constant b has one size."""
    batch, rows, depth, columns = problem[:4]
    sizes = [
        elastic(batch, 8) if is_elastic(batch) and batch > 1 else next_power_of_two(batch),
        elastic(rows, 256) if is_elastic(rows) and rows > MOST_STREAMED_ROWS else next_power_of_two(rows),
        elastic(depth, 256) if is_elastic(depth) and depth <= SHARED_SLAB else next_power_of_two(depth),
        elastic(columns, 256) if is_elastic(columns) else next_power_of_two(columns),
    ]
    if problem.prepared:
        sizes[2:] = int(depth), int(columns)
    return problem._replace(batch=sizes[0], rows=sizes[1], depth=sizes[2], columns=sizes[3])


def typical(problem: MatmulProblem) -> MatmulProblem:
    """It settles the config."""
    return _sized(problem, lambda _, usual: usual)


def nominal(problem: MatmulProblem) -> MatmulProblem:
    """It settles the schedule."""
    return _sized(problem, lambda size, _: peek(size))


def default_config(problem: MatmulProblem, machine: Machine) -> MatmulConfig:
    """The panel does not depend on the rows, so that all size classes share one pack."""
    lanes = machine.lanes(problem.itemsize)
    vectors = weights_panel(1000, ceil_div(problem.columns, lanes), machine)
    depth_block = min(depth_for(max(2, vectors), machine), LONGEST_CHAIN // 2)
    is_streamed = not problem.prepared and problem.rows <= MOST_STREAMED_ROWS
    dots = is_streamed and problem.has_dense_columns and problem.depth >= SHORTEST_DOT * lanes
    is_far = problem.depth * problem.columns * problem.itemsize > 2 * machine.l2
    if dots:
        depth_block = LONGEST_DOT * lanes
    elif is_streamed and problem.reads_b and is_far and problem.columns > 4 * vectors * lanes:
        depth_block = STREAMED_DEPTH
    longest = depth_block * (LONGEST_CHAIN // 2)
    slab = SHARED_SLAB if problem.batch * problem.rows * problem.columns <= FEW_OUTPUTS else longest
    return MatmulConfig(vectors, depth_block, slab if problem.depth > slab else 0, dots)


def cycles(problem: MatmulProblem, machine: Machine) -> float:
    lanes = machine.lanes(problem.itemsize)
    vectors = problem.batch * problem.depth * ceil_div(problem.columns, lanes)
    fetch = costs.MATMUL_READ_CYCLES if problem.prepared else costs.MATMUL_STAGE_CYCLES
    return (
        vectors * (problem.rows * costs.MATMUL_PRODUCT_CYCLES + fetch)
        + problem.batch * costs.MATMUL_START_CYCLES
    )


def stretched(
    actual: MatmulProblem,
    planned: MatmulProblem,
    config: MatmulConfig,
    schedule: Schedule[Parts],
    machine: Machine,
) -> tuple[Parts, list[int], int]:
    """The parts as formulas, and the `scratch_layout` that serves any size along the elastic axes."""
    sizes, parts = (actual.rows, actual.columns), schedule.blocks
    extents = {axis: size for axis, size in enumerate(sizes) if is_elastic(size)}
    cut = stretch(parts[:2], (planned.rows, planned.columns), extents, schedule.workers)
    panel = config.vectors * machine.lanes(planned.itemsize)
    rows, columns = cut.box(_box(planned, panel, *parts[:2]), (1, panel))
    depth = config.depth_block if is_elastic(actual.depth) else planned.depth
    box = planned._replace(rows=rows, columns=columns, depth=depth)
    return Parts(cut.parts[0], cut.parts[1], parts.tasks), *scratch_layout(
        box, config, Parts(1, 1, 1), machine
    )


def reads_b_in_place(problem: MatmulProblem) -> bool:
    return problem.reads_b and problem.rows <= MOST_ROWS_IN_PLACE


def _box(problem: MatmulProblem, panel: int, row_parts: int, column_parts: int) -> tuple[int, int]:
    return ceil_div(problem.rows, row_parts), ceil_div(ceil_div(problem.columns, panel), column_parts) * panel


def scratch_layout(
    problem: MatmulProblem, config: MatmulConfig, parts: Parts, machine: Machine
) -> tuple[list[int], int]:
    """The offsets of the staged a, the staged b and the sums, with -1 for any not needed; and the size."""
    lanes = machine.lanes(problem.itemsize)
    panel, depth = config.vectors * lanes, min(problem.depth, config.depth_block)
    rows, columns = _box(problem, panel, parts.row_parts, parts.column_parts)
    offsets, size = [], 0
    for is_spared, elements in (
        (problem.reads_a, rows * round_up(depth, lanes)),
        (problem.prepared or config.dots, depth * panel),
        (problem.writes_y, rows * columns),
    ):
        offsets.append(-1 if is_spared else size)
        size += 0 if is_spared else round_up(elements * problem.itemsize, CACHE_LINE)
    return offsets, size


def schedule(problem: MatmulProblem, config: MatmulConfig, machine: Machine) -> Schedule[Parts]:
    """Halve the longer side of a box until it fits L2 and every thread has tasks."""
    total, panel = cycles(problem, machine), config.vectors * machine.lanes(problem.itemsize)
    workers, slabs = useful_threads(total, machine), ceil_div(problem.depth, config.slab or problem.depth)
    wanted = max(1 if workers == 1 else TASKS_PER_THREAD * workers, int(4 * total // LONGEST_TASK_CYCLES))
    matrices, depth = problem.batch * slabs, min(problem.depth, config.depth_block)
    # Each further cut of the rows fetches b again, and each of the columns a, which the tile only broadcasts.
    row_weight = 1 if problem.prepared or not problem.reads_a else 2
    parts = Parts(1, 1, wanted)
    while True:
        rows, columns = _box(problem, panel, parts.row_parts, parts.column_parts)
        scratch, items = scratch_layout(problem, config, parts, machine)[1], matrices * parts[0] * parts[1]
        fits = (
            rows * (columns + depth) * problem.itemsize <= machine.l2 // 2
            and scratch <= machine.workspace_limit
        )
        can_cut_rows = rows >= 2 * (4 * machine.tile_rows(config.vectors) if fits else 1)
        if (fits and items >= wanted) or not (can_cut_rows or columns > panel):
            break
        if can_cut_rows and (columns == panel or rows > columns * row_weight):
            parts = parts._replace(row_parts=2 * parts.row_parts)
        else:
            parts = parts._replace(column_parts=min(2 * parts.column_parts, ceil_div(problem.columns, panel)))
    workers, tasks = min(workers, items), min(wanted, items)
    shared = matrices * problem.rows * problem.columns * problem.itemsize if config.slab else 0
    return Schedule(parts._replace(tasks=tasks), workers, scratch, shared, thread_balance(tasks, workers))
