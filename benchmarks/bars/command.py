"""Measure the bars that are not a race over the suite, and say whether each is met.

The exit status is 1 if a bar is missed, a measurement fails or a result is wrong.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import fastconv as fc
from benchmarks.bars.adapters import ADAPTER_BARS
from benchmarks.bars.balance import balance, network_balance
from benchmarks.bars.calls import CALL_BARS
from benchmarks.bars.figures import Conditions, figure_line
from benchmarks.bars.filters import FILTER_BARS
from benchmarks.bars.guards import GUARD_BARS
from benchmarks.bars.models import MODEL_BARS
from benchmarks.bars.new_shapes import new_shapes
from benchmarks.bars.new_sizes import SIZE_BARS
from benchmarks.bars.peak import PEAK_BARS
from benchmarks.bars.pytorch import TORCH_BARS
from benchmarks.bars.quantized import quantized_models
from benchmarks.bars.streams import STREAM_BARS
from benchmarks.bars.training import training
from benchmarks.entrants import Setup
from benchmarks.harness.cases import SUITE
from benchmarks.harness.contest import describe
from benchmarks.harness.options import add_measuring_options, chosen_effort, chosen_isa, names_among
from benchmarks.models import MODELS
from benchmarks.race.cuda import cuda
from benchmarks.race.report import peer_lines

BARS = {
    **CALL_BARS,
    **FILTER_BARS,
    **ADAPTER_BARS,
    **GUARD_BARS,
    **SIZE_BARS,
    **MODEL_BARS,
    **TORCH_BARS,
    "training": training,
    "quantized-models": quantized_models,
    **PEAK_BARS,
    **STREAM_BARS,
    "new-shapes": new_shapes,
    "cuda": cuda,
    "balance": balance,
    "network-balance": network_balance,
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks bars",
        description=__doc__,
        epilog="bars:\n" + "\n".join(f"  {name:<17} {bar.__doc__}" for name, bar in BARS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("bars", nargs="*", type=names_among(BARS), metavar="BAR", help="default: all")
    parser.add_argument("--cases", type=Path, default=SUITE, help="for the bars that go through the suite")
    parser.add_argument(
        "--models", type=names_among(MODELS), default=list(MODELS), help=f"some of {','.join(MODELS)}"
    )
    add_measuring_options(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    setup = Setup(workers=args.workers)
    conditions = Conditions(setup, chosen_effort(args), args.peers, chosen_isa(args), args.cases, args.models)
    say = partial(print, file=sys.stderr if args.json else sys.stdout, flush=True)
    say(f"float32, {conditions.isa}, {args.workers} workers")
    figures, errors = [], {}
    with fc.config_context(isa=conditions.isa, workers=args.workers):
        for name in [name for names in args.bars for name in names] or BARS:
            say(f"{name}: {BARS[name].__doc__}")
            try:
                for figure in BARS[name](conditions):
                    say(figure_line(figure))
                    figures.append({"bar": name, **asdict(figure), "met": figure.met})
            except Exception as error:  # the other bars can still be measured
                errors[name] = describe(error)
                say(f"  failed: {errors[name]}")
    if "peers" in vars(conditions):  # some bar loaded them
        say(*peer_lines(conditions.peers), sep="\n")
    if args.json:
        document = {"format": 1, "isa": conditions.isa, "workers": args.workers}
        print(json.dumps({**document, "figures": figures, "errors": errors}, indent=1, default=float))
    return int(bool(errors) or any(figure["met"] is False for figure in figures))
