"""Measure fastconv. Each command has its own --help."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

#: Each command's module, which has a ``main``, and what it measures.
COMMANDS = {
    "race": ("race.command", "layers or ONNX models against PyTorch, ONNX Runtime and OpenVINO"),
    "bars": ("bars.command", "whole programs, overheads and memory, each beside its target"),
    "record": ("record", "the figures of the manual, into docs/figures.json"),
    "against": ("race.against", "this checkout against another"),
    "cuda": ("race.cuda", "layers on a GPU against PyTorch"),
    "cuda-models": ("race.cuda_models", "training steps on a GPU, with and without accelerate"),
    "regret": ("costs.regret", "the default plans against tuned ones"),
    "fit-costs": ("costs.fit", "every solver on one thread, to fit the cost model"),
}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="commands:\n" + "\n".join(f"  {name:<12} {about}" for name, (_, about) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    command = parser.parse_args(argv[:1]).command
    return import_module(f"benchmarks.{COMMANDS[command][0]}").main(argv[1:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
