"""Race this checkout against another built one, over the suite. A ratio above 1 means this one is slower.

Each build runs in a process of its own, and the two take turns on every case.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks import ROOT
from benchmarks.entrants import LAYOUTS, PASSES, Setup
from benchmarks.harness.cases import FAMILIES, SUITE, load_cases
from benchmarks.harness.options import names_among, positive

#: It runs this checkout's benchmarks on the fastconv of its folder. Each line in asks for one turn.
CHILD = """
import json, sys
import fastconv
sys.path.insert(0, sys.argv[1])
from benchmarks.entrants import Setup, ours
from benchmarks.harness import cases, low_precision, timing
suite, last = {(case.family, case.name): case for case in cases.load_cases(cases.SUITE)}, None
for line in sys.stdin:
    family, name, setup, seconds = json.loads(line)
    if line != last:
        case, last = suite[family, name], line
        make = ours.rnn if family == "rnn" else ours.conv
        entrant, solver = make(case, low_precision.arrays_of(case, setup["dtype"]), Setup(**setup))
        entrant.call()
    print(json.dumps([timing.best_times([entrant], timing.Effort(1, seconds))[0], solver]), flush=True)
"""


def _start(checkout: Path) -> subprocess.Popen[str]:
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    command = [sys.executable, "-B", "-c", CHILD, str(ROOT)]
    return subprocess.Popen(
        command, cwd=checkout, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _turn(child: subprocess.Popen[str], request: object) -> tuple[float, str]:
    print(json.dumps(request), file=child.stdin, flush=True)
    seconds, solver = json.loads(child.stdout.readline())
    return seconds, solver


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks against", description=__doc__)
    add = parser.add_argument
    add("checkout", type=Path)
    add("-f", "--families", type=names_among(FAMILIES), default=FAMILIES)
    add("-k", dest="keyword", default="", help="only cases whose names have this")
    add("--pass", dest="pass_name", choices=PASSES, default="forward")
    add("--layout", choices=LAYOUTS, default="nhwc")
    add("--dtype", default="float32")
    add("--workers", type=positive(int), default=2)
    add("--rounds", type=positive(int), default=5)
    add("--time", type=positive(float), default=0.02, help="seconds for each turn")
    args = parser.parse_args(argv)
    setup = asdict(Setup(args.pass_name, args.layout, args.dtype, workers=args.workers))
    ratios = defaultdict(list)
    with _start(ROOT) as this, _start(args.checkout.resolve()) as other:
        for case in load_cases(SUITE):
            has_pass = not (args.pass_name == "gradients" and case.family == "transposed")
            if case.family in args.families and args.keyword in case.name and has_pass:
                request = case.family, case.name, setup, args.time
                turns = [(_turn(this, request), _turn(other, request)) for _ in range(args.rounds)]
                (ours, solver), (theirs, their_solver) = map(min, zip(*turns, strict=True))
                ratios[case.family].append(ours / theirs)
                change = "" if solver == their_solver else f", for {their_solver}"
                print(
                    f"{case.family:<11}{case.name:<28}"
                    f"{1e6 * ours:>9.1f} us{ours / theirs:>7.3f}  {solver}{change}"
                )
    for family, own in ratios.items():
        print(f"{family:<11}geometric mean {statistics.geometric_mean(own):.3f}, worst {max(own):.3f}")
    return 0
