"""The command ``fastconv``."""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from math import inf

import fastconv as fc
from fastconv._api.info import facts
from fastconv._cli import bench, cases, model, tune
from fastconv._cli.output import print_json
from fastconv._core.machine import isa_choices

_NOTATION = """\
A problem is a descriptor in the notation of oneDNN's benchdnn:
  mb1ic64ih56oc64kh3ph1       batch 1, 64 to 64 channels, 56x56, 3x3 kernel, padding 1
  g32mb8ic32iw500oc32kw9dw1   1-D, 32 groups, dilation 2 (d counts from 0)
Keys: g, mb (default 2), ic, oc; and for each axis d, h, w: i input, o output, k kernel, s stride,
p padding, d dilation. h alone means a square, d alone a cube. n"..." at the end names it.
A recurrent problem is a cell and its layers, steps, batch, inputs and hidden units:
  lstm l2t50mb32slc128dhc256 concat
Words before a descriptor override the options, so lines of the DEBUG log can be given as they are:
  backward_weights float64 nchw mb4ic64ih56oc64kh3ph1
A file has problems on any number of lines; # starts a comment."""
_INPUT = "an input of a model: a shape, as in x=1x3x224x224; values, as in scales=[0,1,0]; or a .npy file"


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, got {text!r}")


def _add_problem_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _NOTATION, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add(
        "problems",
        nargs="*",
        metavar="PROBLEM",
        help="a descriptor or a file of them; for bench, also model.onnx",
    )
    add(
        "-f", "--file", "--batch", action="append", default=[], help="a file of problems; - is standard input"
    )
    add_word = partial(add, type=str.lower)
    add_word("--pass", dest="pass_name", choices=cases.PASSES, default="forward", help="default: forward")
    add_word("--dtype", choices=cases.DTYPES, default="float32", help="default: float32")
    add_word(
        "--layout", "--order", choices=("nhwc", "nchw"), default="nhwc", help="memory order (default: nhwc)"
    )
    add("--plain", action="store_true", help="call conv or conv_transpose, and not a prepared layer")
    add_word("--method", default="auto", help="auto (the default), direct, or a solver's name")
    add("--workers", type=int, help="threads (default: one for each usable core)")
    add_word("--isa", help=f"one of {', '.join(isa_choices())}")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: on long runs in a terminal")


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="fastconv", description=fc.__doc__)
    parser.add_argument("--version", action="version", version=f"fastconv {fc.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, purpose in {
        "info": "show the versions, the CPU, the instruction sets and the settings",
        "bench": "time an ONNX model, problems or well-known layers, and check them against the reference",
        "tune": "search for the fastest solver and config of problems, and store the winners",
        "cache": "list or clear the tuning database",
    }.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        command.add_argument("--json", action="store_true", help="print JSON")
    _add_problem_options(commands.choices["bench"])
    add = commands.choices["bench"].add_argument
    add("--time", type=_seconds, default=0.2, help="seconds to time each problem for (default: 0.2)")
    add("--no-check", dest="check", action="store_false", help="skip the reference, which is slow")
    add("--input", action="append", default=[], metavar="NAME=SHAPE", help=_INPUT)
    add("--profile", action="store_true", help="also list a model's steps, with their times")
    _add_problem_options(commands.choices["tune"])
    add = commands.choices["tune"].add_argument
    add("--budget", type=_seconds, default=2.0, help="most seconds for each problem (default: 2)")
    add("--exhaustive", action="store_true", help="try every config, and not only the promising ones")
    add = commands.choices["cache"].add_argument
    add("action", nargs="?", type=str.lower, choices=("list", "clear"), default="list", help="default: list")
    return parser, commands.choices


def _cases(args: argparse.Namespace) -> list[cases.Case]:
    terms = cases.terms_of([args.pass_name, args.dtype, args.layout, "plain" if args.plain else "prepared"])
    if args.command == "bench" and not args.problems and not args.file:
        takes_recurrent = args.pass_name != "transposed" and args.method in ("auto", "direct")
        return cases.read_line(bench.WELL_KNOWN + bench.WELL_KNOWN_RECURRENT * takes_recurrent, terms)
    found = cases.read_arguments(args.problems, terms)
    found += [case for path in args.file for case in cases.read_file(path, terms)]
    if not found:
        raise ValueError("give a problem, such as mb1ic64ih56oc64kh3ph1, or a file of them")
    return found


def _run(args: argparse.Namespace) -> int:
    if args.command == "info":
        if args.json:
            print_json(facts())
        else:
            fc.show_config()
        return 0
    if args.command == "cache":
        return tune.cache(args)
    chosen = {name: value for name in ("workers", "isa") if (value := getattr(args, name)) is not None}
    with fc.config_context(**chosen):
        if args.command == "bench" and model.is_meant(args):
            return model.bench(args)
        return (tune.tune if args.command == "tune" else bench.bench)(_cases(args), args)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if a problem failed or gave a wrong result, 2 for bad input."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser, commands = _parser()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)
        parser.print_help()
        return 0
    args = commands[argv[0]].parse_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))
    try:
        status = _run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough; Python must not flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        print(f"fastconv {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
