"""Race the CUDA back end against PyTorch: depthwise and grouped layers, tiny calls and training steps.

A ratio is PyTorch's time over ours, each in its better memory order. The exit status is 1 if a result is
wrong. A missed bar is only reported.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from time import perf_counter
from typing import Any, NamedTuple

import fastconv as fc
from benchmarks.bars.figures import Conditions, Figure, figure_line
from benchmarks.harness.cases import ConvCase, load_cases
from benchmarks.harness.options import names_among, positive

#: The least geometric mean of each pass, and the least ratio of any case.
BARS, FLOOR = {"forward": 2.0, "input gradient": 2.5, "weight gradient": 3.0}, 0.8
ORDERS, PARTS = ("nchw", "nhwc"), ("layers", "calls", "training")
#: Calls take turns among copies of their arrays, of about this many bytes in all, so that none is in L2.
ROTATED_BYTES, MOST_COPIES = 256 << 20, 24
#: As a share of the largest value.
TOLERANCE = {"float32": 1e-4, "tf32": 2e-3, "float16": 4e-3, "bfloat16": 3e-2}

#: Beside the suite's, wide groups and small layers: channels in and out, groups, size, kernel and stride.
MORE_LAYERS = {
    "wav2vec2 position": (768, 768, 16, (499,), 128, 1),
    "melgan 4 per group /4": (64, 256, 16, (2048,), 41, 4),
    "resnext 8 per group": (256, 256, 32, (28, 28), 3, 1),
    "resnext 32 per group": (1024, 1024, 32, (7, 7), 3, 1),
    "regnet 24 per group /2": (216, 216, 9, (56, 56), 3, 2),
    "convnext 7x7 last": (768, 768, 768, (7, 7), 7, 1),
    "efficientnet 5x5/2": (672, 672, 672, (14, 14), 5, 2),
    "keyword 1d": (64, 64, 64, (100,), 13, 1),
}

Call = Callable[[], Any]


def layer_cases(batch: int) -> list[ConvCase]:
    cases = [replace(case, batch=batch) for case in load_cases() if case.family in ("depthwise", "grouped")]
    for name, (inputs, outputs, groups, size, kernel, stride) in MORE_LAYERS.items():
        window = ((own,) * len(size) for own in (kernel, stride, (kernel // 2,) * 2, 1))
        cases.append(ConvCase("grouped", name, batch, inputs, outputs, size, *window, groups))
    return cases


class Contest:
    """One case's arrays, which both libraries share, and their calls."""

    def __init__(self, case: ConvCase, order: str, dtype: str) -> None:
        import torch

        if len(case.spatial) == 1:  # PyTorch has channels-last memory only from two axes on
            ones = {name: (1, *getattr(case, name)) for name in ("spatial", "kernel", "stride", "dilation")}
            case = replace(case, padding=((0, 0), *case.padding), **ones) if order == "nhwc" else case
        # PyTorch pads both ends alike. So that it pays for no copy, both compute the few extra outputs.
        self.pads = [max(pair) for pair in case.padding]
        self.case = case = replace(case, padding=tuple((pad, pad) for pad in self.pads))
        formats = {2: torch.channels_last, 3: torch.channels_last_3d}
        self.format = formats[len(case.spatial)] if order == "nhwc" else torch.contiguous_format
        random = partial(torch.randn, device="cuda", dtype=getattr(torch, dtype))
        shapes = (
            (case.batch, case.in_channels, *case.spatial),
            (case.batch, case.out_channels, *case.out_spatial),
        )
        self.w = random(case.w_shape)
        self.bytes = self.w.element_size() * sum(map(math.prod, shapes))
        self.images = [
            [random(shape).contiguous(memory_format=self.format) for shape in shapes]
            for _ in range(min(MOST_COPIES, 1 + ROTATED_BYTES // self.bytes))
        ]

    def theirs(self, name: str, exact: bool = False) -> list[Call]:
        """With `exact`, one call in float64."""
        import torch

        case, aten = self.case, torch.ops.aten
        w = self.w.double() if exact else self.w.contiguous(memory_format=self.format)
        images = [[image.double().contiguous() for image in self.images[0]]] if exact else self.images
        geometry = (case.stride, self.pads, case.dilation, False, [0] * len(self.pads), case.groups)
        if name == "forward":
            return [partial(torch.convolution, x, w, None, *geometry) for x, _ in images]
        wanted = [name == "input gradient", name == "weight gradient", False]
        return [
            partial(aten.convolution_backward.default, dy, x, w, None, *geometry, wanted) for x, dy in images
        ]

    def ours(self, name: str) -> list[partial[Any]]:
        import cupy

        w, options, calls = cupy.from_dlpack(self.w), self.case.options, []
        for x, dy in ([cupy.from_dlpack(image) for image in pair] for pair in self.images):
            if name == "forward":
                calls.append(partial(fc.conv, x, w, **options))
            elif name == "input gradient":
                calls.append(partial(fc.conv_backward_data, dy, w, x.shape, **options))
            else:
                calls.append(partial(fc.conv_backward_weights, x, dy, w.shape, **options))
        return calls

    def error(self, name: str) -> float:
        import torch

        with torch.backends.cudnn.flags(enabled=False):
            got, right = self.ours(name)[0](), self.theirs(name, exact=True)[0]()
        if name != "forward":
            got, right = (got, right[0]) if name == "input gradient" else (got[0], right[1])
        return float((torch.from_dlpack(got) - right).abs().max() / right.abs().max())


def batch_of(calls: Sequence[Call], is_ours: bool, replayed: bool) -> tuple[Call, int]:
    """What makes some milliseconds of calls, and their number. A replayed graph leaves the host out."""
    import cupy
    import torch

    results: list[Any] = [None] * len(calls)

    def run(turns: int) -> None:
        for i in range(turns):  # a result lives until its next turn, so the results rotate too
            results[i % len(calls)] = calls[i % len(calls)]()

    run(2 * len(calls))
    torch.cuda.synchronize()
    start = perf_counter()
    run(len(calls))
    torch.cuda.synchronize()
    turns = len(calls) * max(1, int(4e-3 / (perf_counter() - start)))
    if not replayed:
        return partial(run, turns), turns
    if is_ours:
        (stream := cupy.cuda.get_current_stream()).begin_capture()
        run(turns)
        return stream.end_capture().launch, turns
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run(turns)
    return graph.replay, turns


class Outcome(NamedTuple):
    theirs: list[float]  #: seconds in each memory order
    ours: list[float]
    bytes: int
    is_right: bool


def race(case: ConvCase, name: str, args: argparse.Namespace) -> Outcome:
    import cupy

    from benchmarks.race.cuda_models import seconds_in_turns

    contests, batches, is_right = [Contest(case, order, args.dtype) for order in ORDERS], [], True
    tolerance = TOLERANCE["tf32" if (args.dtype, args.tf32) == ("float32", "both") else args.dtype]
    with cupy.cuda.Stream(null=not args.graph):
        for contest in contests:
            calls = contest.ours(name)
            if args.tune:
                fc.tune(calls[0].func, *calls[0].args, budget=args.tune, **calls[0].keywords)
            is_right &= contest.error(name) <= tolerance
            batches += [batch_of(contest.theirs(name), False, args.graph), batch_of(calls, True, args.graph)]
        runs, turns = zip(*batches, strict=True)
        times = [seconds / count for seconds, count in zip(seconds_in_turns(runs), turns, strict=True)]
    return Outcome(times[::2], times[1::2], contests[0].bytes, is_right)


def copy_rate() -> float:
    """The bytes that a large copy reads and writes in a second."""
    import torch

    from benchmarks.race.cuda_models import seconds_in_turns

    source, target = (torch.rand(ROTATED_BYTES // 4, device="cuda") for _ in range(2))
    (seconds,) = seconds_in_turns([lambda: [target.copy_(source) for _ in range(20)]])
    return 40 * ROTATED_BYTES / seconds


def layer_figures(cases: Sequence[ConvCase], args: argparse.Namespace, wrong: list[str]) -> Iterator[Figure]:
    """It prints a table for each pass. The roofline is the time of a copy of the two images' bytes."""
    import cupy

    rate = copy_rate()
    columns = [f"{side} {order}" for side in ("torch", "ours") for order in ORDERS]
    for name, bar in BARS.items():
        header = "".join(f"{column:>11}" for column in (*columns, "ratio", "roofline"))
        print(f"\n{name + ', microseconds':<30}{header}", file=args.tables)
        ratios = []
        for case in cases:
            theirs, ours, size, is_right = race(case, name, args)
            cupy.get_default_memory_pool().free_all_blocks()
            ratios.append(min(theirs) / min(ours))
            row = "".join(f"{own * 1e6:>11.1f}" for own in theirs + ours)
            row += f"{ratios[-1]:>11.2f}{size / rate / min(ours):>11.0%}{'' if is_right else '  WRONG'}"
            print(f"{case.name:<30}{row}", file=args.tables, flush=True)
            wrong += [f"{name} of {case.name}"] * (not is_right)
        yield Figure(f"{name}, geometric mean", geometric_mean(ratios), "x", at_least=bar)
        yield Figure(f"{name}, worst layer", min(ratios), "x", at_least=FLOOR)


def figures(cases: Sequence[ConvCase], args: argparse.Namespace) -> Iterator[Figure]:
    """Raises at the end if a result was wrong."""
    import torch

    from benchmarks.race.cuda_models import tiny_calls, training_steps

    wrong: list[str] = []
    with (
        torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=args.tf32 != "neither"),
        fc.config_context(float32_math="tf32" if args.tf32 == "both" else "float32"),
    ):
        if "layers" in args.parts:
            yield from layer_figures(cases, args, wrong)
        if "calls" in args.parts:
            yield from tiny_calls()
        if "training" in args.parts:
            yield from training_steps(args.batch)
    if wrong:
        raise ArithmeticError(f"wrong results: {', '.join(wrong)}")


def missing_gpu() -> str | None:
    try:
        import cupy  # noqa: F401
        import torch
    except ImportError as error:
        return f"it needs CuPy and a CUDA build of PyTorch: {error}"
    return None if torch.cuda.is_available() else "PyTorch sees no CUDA device"


def cuda(_: Conditions) -> Iterator[Figure]:
    """Layers, tiny calls and training steps on a GPU, against PyTorch. Without one there are no figures."""
    if not missing_gpu():
        args = make_parser().parse_args([], argparse.Namespace(tables=sys.stderr))
        yield from figures(layer_cases(args.batch), args)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks cuda", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="parts of layers' names; default: all")
    parser.add_argument("--parts", type=names_among(PARTS), default=PARTS, help=f"some of {','.join(PARTS)}")
    parser.add_argument("--batch", type=positive(int), default=32)
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument(
        "--tf32", choices=("pytorch", "both", "neither"), default="pytorch", help="who may use TF32"
    )
    parser.add_argument("--graph", action="store_true", help="time replays of a graph, not calls from Python")
    parser.add_argument("--tune", type=positive(float), metavar="SECONDS", help="tune each problem first")
    parser.set_defaults(tables=None)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    cases = [
        case for case in layer_cases(args.batch) if any(part in case.name for part in args.names or [""])
    ]
    if not cases:
        parser.error(f"no depthwise or grouped case has a name with any of {args.names}")
    if reason := missing_gpu():
        parser.error(reason)
    import cupy
    import torch

    print(
        f"{torch.cuda.get_device_name()}, {args.dtype}, batch {args.batch}; PyTorch {torch.__version__}, "
        f"cuDNN {torch.backends.cudnn.version()}, CuPy {cupy.__version__}"
    )
    for figure in figures(cases, args):
        print(figure_line(figure), flush=True)
    return 0
