"""Streams of layers that never repeat, even in their channels, so no library finds a plan in its cache."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import fastconv as fc
from benchmarks.bars.balance import passes
from benchmarks.bars.figures import Conditions, Figure
from benchmarks.entrants import Entrant, ours
from benchmarks.harness.cases import Case, ConvArrays, ConvCase, RnnCase
from benchmarks.harness.checks import check_close, check_conv
from benchmarks.harness.timing import PAUSE, pinned_threads
from fastconv._planner.select import Candidates, select_solver
from fastconv._planner.target import this_cpu, thread_count

#: Shapes of each kind in one round.
SHAPES = 12

Draw = Callable[[random.Random], Any]


def _layer(
    family: str, channels: tuple[int, int, int], size: tuple[int, ...], kernel: int, stride: int = 1
) -> ConvCase:
    inputs, outputs, groups = channels
    pad = ((kernel - 1) // 2, (kernel - 1) // 2)
    return ConvCase(
        family, "", 1, inputs, outputs, size, (kernel,) * 2, (stride,) * 2, (pad, pad), (1, 1), groups
    )


def _image(rng: random.Random, least: int = 20, most: int = 80) -> tuple[int, int]:
    return rng.randint(least, most), rng.randint(least, most)


def _dense(rng: random.Random) -> tuple[int, int, int]:
    return 8 * rng.randint(4, 16), 8 * rng.randint(4, 16), 1


def _recurrent(rng: random.Random) -> RnnCase:
    return RnnCase(
        "", "lstm", rng.randint(10, 200), rng.randint(1, 16), 8 * rng.randint(4, 32), 8 * rng.randint(8, 32)
    )


#: Channels change along with the sizes.
KINDS: dict[str, Draw] = {
    "3x3": lambda rng: _layer("dense", _dense(rng), _image(rng), 3),
    "1x1": lambda rng: _layer("dense", _dense(rng), _image(rng), 1),
    "3x3 stride 2": lambda rng: _layer("dense", _dense(rng), _image(rng), 3, 2),
    "depthwise": lambda rng: _layer("depthwise", (n := 8 * rng.randint(4, 32), n, n), _image(rng), 3),
    "transposed": lambda rng: _layer("transposed", _dense(rng), _image(rng, 10, 40), 4, 2),
    "long kernel": lambda rng: _layer("dense", (1, 1, 1), _image(rng, 200, 500), 2 * rng.randint(8, 20) + 1),
    "lstm": _recurrent,
}
#: PyTorch has no function for an LSTM, and takes most of a second for a long kernel.
RACED = ("3x3", "1x1", "3x3 stride 2", "depthwise", "transposed")


def fresh(draw: Draw) -> Iterator[Case]:
    rng, seen = random.Random(0), set()
    while True:
        if (case := draw(rng)) not in seen:
            seen.add(case)
            yield case


def new_shapes(conditions: Conditions) -> Iterator[Figure]:
    """The time to plan a new shape; and a stream of them, against `torch.nn.functional`."""
    streams = {kind: fresh(draw) for kind, draw in KINDS.items()}
    for kind, stream in streams.items():
        for pass_name, seconds in _planning_times(stream, conditions.effort.rounds).items():
            yield Figure(f"planning {kind}, {pass_name}", 1e6 * seconds, "us")
    for kind in RACED:
        yield from _race(kind, streams[kind], conditions)


def _planning_times(stream: Iterator[Case], rounds: int) -> dict[str, float]:
    """Each pass's best median over the rounds, in both memory orders."""
    best: dict[str, float] = {}
    for _ in range(rounds):
        times: dict[str, list[float]] = {}
        for pass_name, problem in (each for _ in range(SHAPES) for each in passes(next(stream))):
            start = time.perf_counter()
            candidates = Candidates(problem, this_cpu())
            candidates.planned(select_solver(candidates, "auto"), thread_count(None))
            times.setdefault(pass_name, []).append(time.perf_counter() - start)
        for pass_name, median in zip(times, map(statistics.median, times.values()), strict=True):
            best[pass_name] = min(median, best.get(pass_name, median))
    return best


def _race(kind: str, stream: Iterator[Any], conditions: Conditions) -> Iterator[Figure]:
    """Everyone makes the same first calls, on channels-first arrays. A check would plan, so it comes last."""
    torch = conditions.peers.modules.get("torch")
    setup = replace(conditions.setup, layout="nchw")
    seconds: dict[str, float] = {}
    for turn in range(1 + conditions.effort.rounds):  # the first starts the threads, and does not count
        cases = [(case, case.arrays()) for case in islice(stream, SHAPES)]
        entrants = {ours.NAME: [_plain_function(case, arrays) for case, arrays in cases]}
        entrants["repeated"] = entrants[ours.NAME]
        if torch:
            entrants["torch"] = [torch.conv(case, arrays, setup)[0] for case, arrays in cases]
        with pinned_threads() if turn else nullcontext():
            for name, calls in entrants.items():
                seconds[name] = seconds.get(name, 0) + _time_once(calls) * (turn > 0)
        for i, (case, arrays) in enumerate(cases):
            results = entrants[ours.NAME][i].results()
            check_conv(case, arrays, results, gradients=False)
            if torch:
                check_close(entrants["torch"][i].results(), results, "float32")
    each = 1e6 / (conditions.effort.rounds * SHAPES)
    yield Figure(f"{kind}, a first call", each * seconds[ours.NAME], "us")
    yield Figure(f"{kind}, the same call again", each * seconds["repeated"], "us")
    if torch:
        yield Figure(f"{kind}, PyTorch's first call over ours", seconds["torch"] / seconds[ours.NAME], "x")


def _plain_function(case: ConvCase, arrays: ConvArrays) -> Entrant:
    function = fc.conv_transpose if case.transposed else fc.conv
    return Entrant(ours.NAME, partial(function, arrays.x, arrays.w, arrays.bias, **case.options))


def _time_once(entrants: list[Entrant]) -> float:
    time.sleep(PAUSE)
    with entrants[0].context():
        start = time.perf_counter()
        for entrant in entrants:
            entrant.call()
        return time.perf_counter() - start
