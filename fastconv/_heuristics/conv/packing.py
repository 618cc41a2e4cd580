"""What packing weights costs, and how it is shared among threads."""

from fastconv._core.machine import Machine
from fastconv._heuristics import costs
from fastconv._heuristics.threads import ceil_div, useful_threads

#: A task packs about this many weights, or else one panel.
TASK_ELEMENTS = 1 << 13


def packing_cycles(elements: float) -> float:
    return costs.PACK_START_CYCLES + costs.PACK_CYCLES * elements


def packing_threads(tasks: int, elements: float, machine: Machine) -> int:
    return min(tasks, useful_threads(costs.PACK_CYCLES * elements, machine))


def gather_tasks(panels: int, panel_elements: int, machine: Machine) -> tuple[int, int]:
    """The panels of a task, and the threads."""
    each = max(1, TASK_ELEMENTS // panel_elements)
    return each, packing_threads(ceil_div(panels, each), panels * panel_elements, machine)
