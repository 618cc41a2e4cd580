"""Race the CUDA back end against PyTorch on the suite's depthwise and grouped layers.

A ratio is PyTorch's time, in its better memory order, over ours. The exit status is 1 if a result is
wrong. A missed bar is only reported.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any

import fastconv as fc

from .cases import ConvCase, load_cases
from .options import positive

#: The least geometric mean of each pass, and the least ratio of any case.
BARS, FLOOR = {"forward": 1.5, "input gradient": 1.5, "weight gradient": 2.0}, 0.6
ORDERS = ("nchw", "nhwc")
#: Calls take turns among copies of their arrays, of about this many bytes in all, so that none is in L2.
ROTATED_BYTES, MOST_COPIES = 256 << 20, 24
ROUNDS = 7
#: As a share of the largest value.
TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}

Call = Callable[[], Any]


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


def seconds_of(run: Call, calls: int) -> float:
    """The median time per call, from an idle device to an idle device."""
    import torch

    times = []
    for _ in range(ROUNDS + 1):
        torch.cuda.synchronize()
        start = perf_counter()
        run()
        torch.cuda.synchronize()
        times.append((perf_counter() - start) / calls)
    return median(times[1:])


def measure(calls: Sequence[Call], is_ours: bool, eager: bool) -> float:
    """Seconds per call: replayed from a graph, which leaves the host out, or called from Python."""
    import cupy
    import torch

    results: list[Any] = [None] * len(calls)

    def run(turns: int) -> None:
        for i in range(turns):  # a result lives until its next turn, so the results rotate too
            results[i % len(calls)] = calls[i % len(calls)]()

    with cupy.cuda.Stream() as stream:
        run(2 * len(calls))
        torch.cuda.synchronize()
        start = perf_counter()
        run(len(calls))
        torch.cuda.synchronize()
        turns = len(calls) * max(1, int(4e-3 / (perf_counter() - start)))
        if eager:
            return seconds_of(partial(run, turns), turns)
        if is_ours:
            stream.begin_capture()
            run(turns)
            return seconds_of(stream.end_capture().launch, turns)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run(turns)
        return seconds_of(graph.replay, turns)


def race(case: ConvCase, name: str, args: argparse.Namespace) -> tuple[float, list[float], bool]:
    """PyTorch's best time, ours in each memory order, and whether ours were right."""
    import cupy

    theirs, ours, is_right = math.inf, [], True
    for order in ORDERS:
        contest = Contest(case, order, args.dtype)
        calls = contest.ours(name)
        if args.tune:
            fc.tune(calls[0].func, *calls[0].args, budget=args.tune, **calls[0].keywords)
        is_right &= contest.error(name) <= TOLERANCE[args.dtype]
        theirs = min(theirs, measure(contest.theirs(name), False, args.eager))
        ours.append(measure(calls, True, args.eager))
        cupy.get_default_memory_pool().free_all_blocks()
    return theirs, ours, is_right


def summary_lines(name: str, ratios: list[list[float]]) -> list[str]:
    """`ratios` has a row for each case, and a column for each of our memory orders."""
    lines = []
    for order, column in zip(ORDERS, zip(*ratios, strict=True), strict=True):
        mean, worst = geometric_mean(column), min(column)
        verdict = "met" if mean >= BARS[name] and worst >= FLOOR else "MISSED"
        lines.append(
            f"{name}, {order}: {mean:.2f}x (bar {BARS[name]}), worst {worst:.2f}x (bar {FLOOR}): {verdict}"
        )
    return lines


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="parts of case names; default: all")
    parser.add_argument("--batch", type=positive(int), default=32)
    parser.add_argument("--dtype", choices=TOLERANCE, default="float32")
    parser.add_argument("--eager", action="store_true", help="time calls from Python, not replays of a graph")
    parser.add_argument("--tune", type=positive(float), metavar="SECONDS", help="tune each problem first")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    cases = [
        replace(case, batch=args.batch)
        for case in load_cases()
        if case.family in ("depthwise", "grouped") and any(part in case.name for part in args.names or [""])
    ]
    if not cases:
        parser.error(f"no depthwise or grouped case has a name with any of {args.names}")
    try:
        import cupy
        import torch
    except ImportError as error:
        parser.error(f"it needs CuPy and a CUDA build of PyTorch: {error}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    torch.backends.cudnn.benchmark = True
    print(
        f"{torch.cuda.get_device_name()}, {args.dtype}, batch {args.batch}; PyTorch {torch.__version__}, "
        f"cuDNN {torch.backends.cudnn.version()}, CuPy {cupy.__version__}"
    )
    summary, wrong = [], False
    for name in BARS:
        print(
            f"\n{name + ', microseconds':<30} {'PyTorch':>8}"
            + "".join(f" {order:>8} ratio" for order in ORDERS)
        )
        ratios = []
        for case in cases:
            theirs, ours, is_right = race(case, name, args)
            ratios.append([theirs / own for own in ours])
            columns = "".join(f" {own * 1e6:>8.1f} {theirs / own:>5.2f}" for own in ours)
            print(f"{case.name:<30} {theirs * 1e6:>8.1f}{columns}{'' if is_right else '  WRONG'}", flush=True)
            wrong |= not is_right
        summary += summary_lines(name, ratios)
    print("", *summary, sep="\n")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
