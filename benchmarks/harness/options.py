"""The command-line options that the race and the bars share."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Collection

import fastconv as fc
from benchmarks.entrants import PEERS
from benchmarks.harness.timing import QUICK, Effort
from fastconv._core.machine import isa_choices


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError(text)
        return value

    return positive_number


def names_among(known: Collection[str]) -> Callable[[str], list[str]]:
    """A parser of comma-separated names, or "none"."""

    def parse(text: str) -> list[str]:
        names = [] if text == "none" else text.split(",")
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"unknown name {unknown[0]!r}; choose from {', '.join(known)}")
        return names

    return parse


def add_measuring_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--peers", type=names_among(PEERS), default=list(PEERS), help=f"some of {','.join(PEERS)}, or none")
    add("--isa", choices=isa_choices(), help="our instruction set; avx2 also limits torch and openvino")
    add("--workers", type=positive(int), default=2, help="threads for every library (default: 2)")
    add("--rounds", type=positive(int), help=f"turns per entrant (default: {Effort.rounds})")
    add("--time", type=positive(float), help=f"seconds per turn (default: {Effort.seconds})")
    add("--quick", action="store_true", help=f"{QUICK.rounds} rounds of {QUICK.seconds} s")
    add("--json", action="store_true", help="print JSON, and the table on standard error")


def chosen_effort(args: argparse.Namespace) -> Effort:
    base = QUICK if args.quick else Effort()
    return Effort(args.rounds or base.rounds, args.time or base.seconds)


def chosen_isa(args: argparse.Namespace) -> str:
    """The instruction set that was asked for, else the one that fastconv is set to."""
    return args.isa or fc.get_config()["isa"]
