"""The boxes and the scratch of a filter that walks rows. No cut changes a result."""

from math import prod
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.sizes import fixed
from fastconv._heuristics.filters.problem import COLUMN, ELEMENT, OUTER, PLANE, ROW, FilterProblem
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

#: Output rows that take turns on a tile of their inputs.
GROUP = 4
#: Alone, a row of so few elements would wait for its own stores.
SHORT_ROW = 128
LONGEST_LINE_BYTES = 16 << 10
SHORTEST_LINE_BYTES = 2 << 10
#: A box has at least this many windows along an axis that is cut, so that little is read twice.
LEAST_WINDOWS = 4
#: And this many, if it is cut only to fit the cache.
CACHED_WINDOWS = 16
MOST_ROWS = 4096
TASKS_PER_WORKER = 4
#: Kernels write whole tiles to their lines.
SLACK_BYTES = 512
#: Vectors on each wire of a selection network.
WIRE_VECTORS = 4
#: To read and write one vector of outputs, besides its terms.
STAGING_CYCLES = 6


class Lines(NamedTuple):
    """Scratch is a table, and then lines. Sizes are in bytes."""

    item: int
    margin: int  #: in front of each line, within its pitch
    pitch: int
    table_bytes: int
    slots: int  #: of a ring
    levels: int
    group: int


class Blocks(NamedTuple):
    parts: tuple[int, ...]  #: along the first four axes
    lines: Lines


def nominal(problem: FilterProblem) -> FilterProblem:
    size = (*map(next_power_of_two, problem.size[:ELEMENT]), fixed(problem.size[ELEMENT]))
    return problem._replace(size=size)


def cycles(problem: FilterProblem, machine: Machine, per_vector: float) -> float:
    return prod(problem.size) * (STAGING_CYCLES + per_vector) / machine.lanes(problem.itemsize)


def _rings(problem: FilterProblem) -> int:
    return problem.taps[PLANE] if problem.kind.startswith("window") else 1


def _working_lines(problem: FilterProblem, machine: Machine, slots: int, group: int) -> int:
    """Those that the kernel takes, besides the fill value's and a spare."""
    planes, rows = problem.taps[PLANE], problem.taps[ROW]
    if problem.kind == "running_means":
        return 2 * rows + 2 if rows > 1 else 2 * machine.lanes(8)
    ringed = _rings(problem) * slots * problem.levels
    own = {"separable_sums": 2 * group + planes + 4, "box_extrema": planes + rows + 3}
    own |= dict.fromkeys(("window_sums", "window_convolution"), 2)
    return ringed + own.get(problem.kind, 0)


def _parts(problem: FilterProblem, machine: Machine, lines: int, tasks: int, workers: int) -> list[int]:
    size, taps = problem.size, problem.taps
    cell = size[ELEMENT] * problem.itemsize
    is_whole = [problem.kind == "running_means" and count > 1 for count in taps]
    line_bytes = min(LONGEST_LINE_BYTES, max(SHORTEST_LINE_BYTES, machine.l2 // 2 // lines))
    parts = [1, 1, 1, 1]
    # The smallest size of the class is half of this one, and its parts must still hold a window.
    most_strips = 1 if is_whole[COLUMN] else max(1, size[COLUMN] // (LEAST_WINDOWS * taps[COLUMN]))
    parts[COLUMN] = min(most_strips, ceil_div(size[COLUMN] * cell, line_bytes))
    most_bands = 1 if is_whole[ROW] else max(1, size[ROW] // (LEAST_WINDOWS * taps[ROW]))
    rows = MOST_ROWS
    if taps[PLANE] > 1:  # the next plane reads these rows again
        fitting = machine.l2 * parts[COLUMN] // (taps[PLANE] * size[COLUMN] * cell)
        rows = min(rows, max(fitting, CACHED_WINDOWS * taps[ROW]))
    parts[ROW] = min(most_bands, ceil_div(size[ROW], rows))
    long_strips = min(most_strips, size[COLUMN] * cell // SHORTEST_LINE_BYTES)
    cuts = [(OUTER, size[OUTER], tasks), (PLANE, size[PLANE], tasks), (ROW, most_bands, tasks)]
    cuts += [(COLUMN, long_strips, tasks), (ROW, 1 if is_whole[ROW] else size[ROW], workers)]
    cuts += [(COLUMN, most_strips, workers)]
    if problem.kind.startswith("window"):  # to stage a row again costs little beside its windows
        cuts.insert(3, (ROW, size[ROW], tasks))
    for axis, most, wanted in cuts:
        parts[axis] = max(parts[axis], min(most, ceil_div(wanted, prod(parts) // parts[axis])))
    return parts


def schedule(problem: FilterProblem, machine: Machine, work: float, has_wires: bool) -> Schedule[Blocks]:
    """`work` is in cycles."""
    size, taps = problem.size, problem.taps
    is_short = size[COLUMN] * size[ELEMENT] <= SHORT_ROW and taps[COLUMN] > 1
    group = GROUP if problem.kind == "separable_sums" and (taps[ROW] > 3 or is_short) else 1
    slots = taps[ROW] + group - 1
    if problem.kind != "window_convolution":  # whose input may have more rows than its output
        slots = min(size[ROW], slots)
    count = problem.levels + 1 + _working_lines(problem, machine, slots, group)
    workers = max(1, useful_threads(work / 2, machine))
    tasks = max(TASKS_PER_WORKER * workers if workers > 1 else 1, int(work // LONGEST_TASK_CYCLES))
    parts = _parts(problem, machine, count, tasks, workers)
    cell = size[ELEMENT] * problem.itemsize
    window = taps[COLUMN] * cell
    margin = round_up(2 * window if problem.kind == "running_means" else window, CACHE_LINE)
    pitch = margin + ceil_div(size[COLUMN], parts[COLUMN]) * cell + window + SLACK_BYTES
    pitch = round_up(pitch, CACHE_LINE) | CACHE_LINE  # odd, so that the lines use all the cache's sets
    ring = 8 + 2 * slots + ceil_div(size[ROW], parts[ROW]) + taps[ROW]
    entries = _rings(problem) * ring + 2 * (sum(taps) + problem.terms + 2 * taps[COLUMN] * size[ELEMENT])
    lines = Lines(
        problem.itemsize, margin, pitch, round_up(8 * entries, CACHE_LINE), slots, problem.levels, group
    )
    if has_wires:
        count += ceil_div(problem.terms * WIRE_VECTORS * machine.vector_bytes, pitch)
    workers = min(workers, prod(parts))
    balance = thread_balance(prod(parts), workers)
    return Schedule(
        Blocks(tuple(parts), lines), workers, lines.table_bytes + count * pitch, 0, balance, prod(parts)
    )
