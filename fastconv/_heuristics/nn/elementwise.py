"""Boxes for elementwise passes, which may cut their arrays anywhere."""

from collections.abc import Sequence

from fastconv._core.machine import Machine
from fastconv._core.problem import ElementwiseProblem
from fastconv._core.sizes import greater, lesser
from fastconv._heuristics import costs
from fastconv._heuristics.size_classes import largest_like
from fastconv._heuristics.threads import CACHE_LINE, Schedule, ceil_div, round_up, useful_threads

#: With so many tasks for each thread, it matters little that boxes differ in size.
TASKS_PER_THREAD = 4


def nominal(problem: ElementwiseProblem) -> ElementwiseProblem:
    return problem._replace(elements=largest_like(problem.elements))


def cycles(problem: ElementwiseProblem, machine: Machine) -> float:
    return problem.elements * costs.ELEMENTWISE_VECTOR_CYCLES / machine.lanes(problem.itemsize)


def schedule(problem: ElementwiseProblem, machine: Machine, stack_box: int) -> Schedule[int]:
    """Its blocks are the most elements of a box: a multiple of `stack_box`, which needs no scratch."""
    workers = useful_threads(cycles(problem, machine), machine)
    most = min(machine.l2 // 16, machine.workspace_limit // workers) // problem.itemsize
    share = round_up(ceil_div(problem.elements, 1 if workers == 1 else TASKS_PER_THREAD * workers), stack_box)
    box = max(stack_box, min(most, share) // stack_box * stack_box)
    return Schedule(box, workers, round_up(box * problem.itemsize, CACHE_LINE) if box > stack_box else 0)


def parts_of(extent: Sequence[int], elements: int) -> list[int]:
    """The parts of each axis, for boxes of at most so many elements, which keep the last axes whole."""
    parts = []
    for size in reversed(extent):
        count = lesser(size, elements)
        parts.append(ceil_div(size, count))
        elements = greater(1, elements // count)
    return parts[::-1]
