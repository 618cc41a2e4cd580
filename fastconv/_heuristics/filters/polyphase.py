"""The boxes of a polyphase filter."""

from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._heuristics.filters.problem import PolyphaseProblem
from fastconv._heuristics.size_classes import next_power_of_two
from fastconv._heuristics.threads import CACHE_LINE, Schedule, ceil_div, even_block, round_up, useful_threads

TILE_VECTORS = 8
MOST_CHANNELS = 48
#: To gather an input or scatter an output.
MOVE_CYCLES = 2


class Blocks(NamedTuple):
    periods: int  #: of `up` outputs, in a box
    channels: int
    pitch: int  #: bytes of a line
    table_bytes: int


def chain(terms: int, is_double: bool) -> int:
    """The terms that are added between compensations. In float64, a sum must lose less than a tree does."""
    if not is_double or terms <= 4:
        return terms
    return 1 if terms <= 12 else 2 if terms <= 32 else 4


def nominal(problem: PolyphaseProblem) -> PolyphaseProblem:
    signals, outputs, channels = map(next_power_of_two, problem[:3])
    return problem._replace(signals=signals, outputs=outputs, channels=channels)


def cycles(problem: PolyphaseProblem, machine: Machine) -> float:
    outputs = problem.signals * problem.outputs * problem.channels
    return problem.flops / 2 / machine.lanes(8) + MOVE_CYCLES * outputs * (1 + problem.down / problem.up)


def schedule(problem: PolyphaseProblem, machine: Machine) -> Schedule[Blocks]:
    """A box's lines fill about half of L1, unless one tile of each is already more."""
    tile, longest = TILE_VECTORS * machine.lanes(8), ceil_div(problem.taps, problem.up)
    channels = even_block(problem.channels, MOST_CHANNELS)
    history = ceil_div(longest, problem.down)
    fitting = machine.l1 // 2 // (8 * channels * max(problem.up, problem.down))
    periods = round_up(min(max(fitting, 2 * history), ceil_div(problem.outputs, problem.up)), tile)
    pitch = round_up(8 * ((periods + history) * channels + tile), CACHE_LINE) | CACHE_LINE
    blocks = Blocks(periods, channels, pitch, round_up(16 * longest, CACHE_LINE))
    workers = max(1, useful_threads(cycles(problem, machine) / 2, machine))
    return Schedule(blocks, workers, blocks.table_bytes + (problem.down + 2) * pitch)
