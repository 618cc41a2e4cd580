"""Measure the heuristics' regret: the default plan's time over that of the winner of an exhaustive search.

The two are timed again, in turns, after the search. The tuning database is neither read nor written.
The exit status is 1 if any candidate fails or is wrong.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.entrants import Entrant
from benchmarks.harness.cases import Case, ConvCase, RnnCase
from benchmarks.harness.options import chosen_effort, chosen_isa, positive
from benchmarks.harness.timing import best_times, pinned_threads
from benchmarks.race.command import make_parser, select_cases
from fastconv._api.explain import node_of
from fastconv._core.sizes import fixed
from fastconv._graph.graph import Node
from fastconv._planner.select import Candidates, Choice
from fastconv._planner.target import target_of
from fastconv._planner.tuning.search import Search
from fastconv._planner.tuning.tuner import can_tune, trial_of

MEAN_BAR, WORST_BAR = 1.10, 1.5


def _conv_calls(case: ConvCase, args: argparse.Namespace) -> Iterator[partial[Any]]:
    last = args.layout == "nhwc"
    x, dy = (
        np.empty((case.batch, *sizes, channels) if last else (case.batch, channels, *sizes), args.dtype)
        for channels, sizes in ((case.in_channels, case.spatial), (case.out_channels, case.out_spatial))
    )
    w, options = np.zeros(case.w_shape, args.dtype), {**case.options, "channels_last": last}
    if args.pass_name == "gradients":
        yield partial(fc.conv_backward_data, dy, w, x.shape, **options)
        yield partial(fc.conv_backward_weights, x, dy, w.shape, **options)
    elif args.pass_name == "function":
        yield partial(fc.conv_transpose if case.transposed else fc.conv, x, w, **options)
    else:
        yield partial((fc.ConvTranspose if case.transposed else fc.Conv)(w, **options), x)


def nodes_of(case: Case, args: argparse.Namespace) -> list[Node]:
    if isinstance(case, RnnCase):
        weights = {key: np.zeros(shape, args.dtype) for key, shape in case.weight_shapes.items()}
        arguments = (
            getattr(fc, case.cell),
            np.empty((case.steps, case.batch, case.input), args.dtype),
            weights,
        )
        calls = [partial(fc.vjp, *arguments) if args.pass_name == "gradients" else partial(*arguments)]
    else:
        calls = list(_conv_calls(case, args))
    return [node_of("regret", call.func, *call.args, **call.keywords) for call in calls]


def _label(choice: Choice) -> str:
    return f"{choice.solver.name}{tuple(choice.config)}".replace(" ", "")


def regret_of(node: Node, args: argparse.Namespace) -> dict[str, Any]:
    problem = fixed(node.problem)
    candidates = Candidates(problem, target_of(node)[0])
    trial = trial_of(node, candidates, args.workers)
    with pinned_threads():
        outcome = Search(candidates, trial, time.perf_counter() + args.budget).run(args.method, True)
    default, winner, screened = outcome.default, outcome.winner, outcome.screened
    times = [outcome.default_seconds] * 2
    if winner != default:
        entrants = [Entrant("", trial.bind(choice)) for choice in (default, winner)]
        times = best_times(entrants, chosen_effort(args))
    solvers = {
        choice.solver.name: {
            "estimated": candidates.cost(choice) / candidates.cost(default),
            "measured": screened[choice] / screened[default],
            "best": min(seconds for tried, seconds in screened.items() if tried.solver is choice.solver)
            / screened[default],
        }
        for choice in map(candidates.default_of, candidates.solvers.values())
        if choice in screened
    }
    return {
        "problem": str(problem),
        "regret": max(1.0, times[0] / times[1]),
        "default": _label(default),
        "default_seconds": times[0],
        "winner": _label(winner),
        "seconds": times[1],
        "tried": len(screened),
        "complete": outcome.complete,
        "solvers": solvers,
        "rejected": {_label(choice): fault for choice, fault in outcome.rejected.items()},
    }


def lines_of(result: dict[str, Any], verbose: bool) -> Iterator[str]:
    winner = "" if result["winner"] == result["default"] else f"-> {result['winner']}"
    tried = f"{result['tried']}{' ' if result['complete'] else '+'}"
    yield (
        f"{result['name'][:38]:<38} {result['regret']:>6.2f} {result['default_seconds'] * 1e3:>9.3f} "
        f"{tried:>6} {result['default']} {winner}"
    ).rstrip()
    if verbose:
        yield f"    {result['problem']}"
        for name, shares in result["solvers"].items():
            yield f"    {name:<22}" + "  ".join(f"{key} {share:5.2f}" for key, share in shares.items())
    for label, fault in result["rejected"].items():
        yield f"    WRONG {label}: {fault}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    parser.prog, parser.description = "python -m benchmarks regret", __doc__
    add = parser.add_argument
    add("--budget", type=positive(float), default=3.0, help="most seconds for each search (default: 3)")
    add("-v", "--verbose", action="store_true", help="also each solver's times, as shares of the default's")
    args = parser.parse_args(argv)
    try:
        cases = select_cases(args)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    say, results = partial(print, file=sys.stderr if args.json else sys.stdout, flush=True), []
    say(f"{args.pass_name}, {args.layout}, {args.dtype}, {chosen_isa(args)}, {args.workers} workers")
    say(f"{'case':<38} regret        ms  tried default -> winner   (+: the budget cut the search short)")
    with fc.config_context(isa=chosen_isa(args), tune=False):
        # Threads must exist before they are pinned.
        fc.conv(np.ones((64, 16, 4096), "f"), np.ones((16, 16, 1), "f"), workers=args.workers)
        for case in cases:
            for node in nodes_of(case, args):
                name = case.name + {"weights": " dw", "transposed": " dx"}.get(node.problem.kind, "") * (
                    args.pass_name == "gradients"
                )
                if not can_tune(node):
                    say(f"{name}: too large to search; pass --max-batch")
                    continue
                results.append({"name": name, **regret_of(node, args)})
                say(*lines_of(results[-1], args.verbose), sep="\n")
    if results:
        mean = statistics.fmean(result["regret"] for result in results)
        worst = max(results, key=lambda result: result["regret"])
        say(
            f"mean {mean:.3f} (at most {MEAN_BAR}); "
            f"worst {worst['regret']:.2f} (at most {WORST_BAR}): {worst['name']}"
        )
    if args.json:
        print(json.dumps({"format": 1, "results": results}, indent=1))
    return int(any(result["rejected"] for result in results))
