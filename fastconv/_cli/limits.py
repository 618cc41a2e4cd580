"""Refuses a problem that is too large to time, before any array is made for it."""

import os

from fastconv._cli.samples import array_bytes
from fastconv._core.problem import ConvProblem
from fastconv._core.rnn import RnnProblem
from fastconv._planner.tuning.tuner import MOST_BYTES

MOST_LAYERS = 1000
MOST_FLOPS = 10**13
#: The reference loops in Python over the steps of each layer, or over the taps of a kernel.
MOST_CHECKED_LOOPS = 10**6


def check_size(problem: ConvProblem | RnnProblem, tunes: bool, checks: bool) -> None:
    """Raises `ValueError`. A quarter of the memory leaves room for packed weights and the reference."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    sizes = [
        ("bytes of arrays", array_bytes(problem), MOST_BYTES if tunes else memory // 4),
        ("operations", problem.flops, MOST_FLOPS),
    ]
    if isinstance(problem, RnnProblem):
        sizes.insert(0, ("layers", problem.network.layers, MOST_LAYERS))
        loops, count = "steps in all", problem.steps * problem.network.layers * problem.network.directions
    else:
        loops, count = "taps", problem.taps
    if checks:
        sizes.append((f"{loops} to check (--no-check skips that)", count, MOST_CHECKED_LOOPS))
    for what, size, most in sizes:
        if size > most:
            raise ValueError(f"it is too large: it has {size:,} {what}, and the limit is {most:,}")
