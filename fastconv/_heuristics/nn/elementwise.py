"""Boxes for elementwise passes, which may cut their arrays anywhere."""

from collections.abc import Sequence

from fastconv._core.machine import Machine
from fastconv._core.problem import ElementwiseProblem
from fastconv._core.sizes import LIMIT, greater, interval_of, is_elastic, lesser, peeked
from fastconv._heuristics import costs
from fastconv._heuristics.threads import CACHE_LINE, Schedule, ceil_div, round_up, useful_threads

#: With so many tasks for each thread, it matters little that boxes differ in size.
TASKS_PER_THREAD = 4
#: A box keeps so many cells of the axis along which a transposed input is dense. It is also the unit in which
#: the last axis is cut, so a tile's width must be a multiple of it.
CROSSING_CELLS = 64


def nominal(problem: ElementwiseProblem) -> ElementwiseProblem:
    """Boxes are formulas and change no bits, so all sizes are one class. Only `explain` reads the plan."""
    return peeked(problem)


def cycles(problem: ElementwiseProblem, machine: Machine) -> float:
    return problem.elements * costs.ELEMENTWISE_VECTOR_CYCLES / machine.lanes(problem.itemsize)


def _workers(problem: ElementwiseProblem, machine: Machine) -> int:
    """It holds a program to the sizes with the same answer: all larger ones, once every thread has work."""
    if machine.threads == 1:
        return 1
    if is_elastic(problem.elements):
        return useful_threads(cycles(peeked(problem), machine), machine)
    share = int(costs.TEAM_CYCLES / cycles(problem._replace(elements=1), machine))

    def interval(elements: int) -> tuple[int, int]:
        shares = elements // share
        if shares < 3:
            return 0, 3 * share - 1
        if shares >= machine.threads:
            return max(3, machine.threads) * share, LIMIT - 1
        width = 1 << shares.bit_length() - 2
        least = shares // width * width
        return least * share, min(least + width, machine.threads) * share - 1

    return useful_threads(interval_of(problem.elements, interval)[0] // share * costs.TEAM_CYCLES, machine)


def schedule(problem: ElementwiseProblem, machine: Machine, stack_box: int) -> Schedule[int]:
    """Its blocks are the most elements of a box: a multiple of `stack_box`, which needs no scratch."""
    workers = _workers(problem, machine)
    most = min(machine.l2 // 16, machine.workspace_limit // workers) // problem.itemsize
    if type(problem.elements) is int:
        most = min(most, round_up(problem.elements, stack_box))
    box = most = max(stack_box, most // stack_box * stack_box)
    if workers > 1:
        box = lesser(most, ceil_div(problem.elements, TASKS_PER_THREAD * workers * stack_box) * stack_box)
    return Schedule(box, workers, round_up(most * problem.itemsize, CACHE_LINE) if most > stack_box else 0)


def parts_of(extent: Sequence[int], elements: int, crossing: int | None = None) -> list[int]:
    """The parts of each axis, for boxes of at most so many elements, which keep the last axes whole.

    They are tiles if an input is dense along the `crossing` axis, so that its cache lines are read once.
    """
    parts, kept = [], 1
    if crossing is not None:
        kept = lesser(lesser(extent[crossing], CROSSING_CELLS), greater(1, elements // CROSSING_CELLS))
        elements = elements // (kept * CROSSING_CELLS) * CROSSING_CELLS
    for axis, size in reversed(list(enumerate(extent))):
        if type(size) is int and size == 1:
            parts.append(1)
            continue
        if axis == crossing:
            elements *= kept
        count = lesser(size, elements)
        parts.append(ceil_div(size, count))
        elements //= count
    return parts[::-1]
