"""Race fastconv against PyTorch, ONNX Runtime and OpenVINO.

The ratio is the fastest peer's time over ours. The exit status is 1 if any entrant fails or is wrong.
"""

from __future__ import annotations

import argparse
import random
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import fastconv as fc
from benchmarks.entrants import LAYOUTS, PASSES, Setup, load_peers
from benchmarks.harness import low_precision
from benchmarks.harness.cases import FAMILIES, SUITE, Case, load_cases
from benchmarks.harness.contest import race_case, race_model
from benchmarks.harness.options import add_measuring_options, chosen_effort, chosen_isa, names_among, positive
from benchmarks.models import MODELS, Model
from benchmarks.race import chart, report
from fastconv._cli.peak import measure_peak
from fastconv._core.machine import cpu_name

GRADIENT_BATCH = 4


def svg_file(text: str) -> Path:
    """Checked before the race, which takes minutes."""
    path = Path(text)
    if path.suffix != ".svg" or path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"needs a file that ends in .svg in an existing folder, got {text}")
    return path


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks race", description=__doc__)
    add = parser.add_argument
    add(
        "-f",
        "--family",
        type=names_among([*FAMILIES, Model.family]),
        default=FAMILIES,
        help=f"some of {','.join(FAMILIES)} (the default), and {Model.family} for whole ONNX models",
    )
    add("-k", "--name", action="append", help="only cases whose name holds this text; may be repeated")
    add(
        "--pass",
        dest="pass_name",
        choices=PASSES,
        default="forward",
        help="forward: a prepared layer (default); function: the plain function; "
        "gradients: all three of a convolution, or an RNN's forward and backward",
    )
    add(
        "--layout",
        choices=LAYOUTS,
        default="nhwc",
        help="nhwc: channels-last for us, both orders for torch and openvino (default); "
        "nchw: C-ordered NCHW for all",
    )
    add("--dtype", choices=("float32", "float64", *low_precision.DTYPES), default="float32")
    add("--method", default="auto", help="our solver: auto, direct, or a solver's name")
    add("--cases", type=Path, default=SUITE, metavar="FILE", help=f"a file in the format of {SUITE.name}")
    add("--sample", type=positive(int), metavar="N", help="draw this many of the cases")
    add("--seed", type=int, default=0, help="seed of the draw")
    add("--max-batch", type=positive(int), metavar="N", help="cut larger batches down to this")
    add("--max-gflop", type=positive(float), metavar="N", help="draw only from cases of at most this work")
    add("--chart", type=svg_file, metavar="FILE.svg", help="also draw the ratios into this file")
    add_measuring_options(parser)
    return parser


def select_cases(args: argparse.Namespace) -> list[Case | Model]:
    gradients = args.pass_name == "gradients"
    if gradients and args.dtype == "int8":
        raise ValueError("there are no gradients of int8")
    least = GRADIENT_BATCH if gradients else 1
    cases = [
        replace(case, batch=max(least, min(case.batch, args.max_batch or case.batch)))
        for case in load_cases(args.cases)
        if case.family in args.family
        and any(text in case.name for text in args.name or [""])
        and not (gradients and case.family == "transposed")
    ]
    cases = [case for case in cases if not args.max_gflop or case.flops <= args.max_gflop * 1e9]
    if Model.family in args.family:
        if (args.pass_name, args.dtype, args.method) != ("forward", "float32", "auto"):
            raise ValueError("models run as their files say, so they take no --pass, --dtype or --method")
        cases += [MODELS[name] for name in MODELS if any(text in name for text in args.name or [""])]
    if not cases:
        raise ValueError(f"no case in {args.cases} fits --family, --name, --pass and --max-gflop")
    if args.sample and args.sample < len(cases):
        cases = [cases[i] for i in sorted(random.Random(args.seed).sample(range(len(cases)), args.sample))]
    return cases


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        cases = select_cases(args)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    setup = Setup(args.pass_name, args.layout, args.dtype, args.method, args.workers)
    effort, isa = chosen_effort(args), chosen_isa(args)
    peers = load_peers(args.peers, isa)
    if args.chart and not peers.modules:
        parser.error('--chart needs a peer: pip install ".[peers]"')
    say = partial(print, file=sys.stderr if args.json else sys.stdout, flush=True)
    outcomes = []
    with fc.config_context(isa=isa):
        peak = measure_peak("float64" if setup.dtype == "float64" else "float32", setup.workers)
        say(
            f"{setup.pass_name}, {setup.layout}, {setup.dtype}, {isa}, {setup.workers} workers; "
            f"FMA peak {peak:.0f} GFLOP/s"
        )
        say(*report.peer_lines(peers), report.table_header(peers.modules), sep="\n")
        for case in cases:
            run = race_model if isinstance(case, Model) else race_case
            outcomes.append(run(case, setup, peers, effort))
            say(report.table_row(outcomes[-1], peers.modules, peak))
    say(*report.summary_lines(outcomes), sep="\n")
    if args.json:
        print(report.to_json(outcomes, peers, **asdict(setup), **asdict(effort), isa=isa, peak_gflops=peak))
    if args.chart:
        try:
            drawing = chart.draw(outcomes, chart.caption(outcomes, peers, setup, cpu_name(), isa))
            args.chart.write_text(drawing, encoding="utf-8")
        except (OSError, ValueError) as error:
            parser.error(f"--chart: {error}")
    return int(any(outcome.errors for outcome in outcomes))
