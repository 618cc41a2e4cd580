"""``fastconv bench``."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from math import isfinite
from typing import Any

from fastconv._api.info import facts
from fastconv._cli.cases import Case
from fastconv._cli.limits import check_size
from fastconv._cli.output import Report, duration, print_json
from fastconv._cli.peak import measure_peak
from fastconv._cli.workloads import Workload, workload_of
from fastconv._planner.tuning.samples import TOLERANCE

#: What runs when no problem is given.
WELL_KNOWN = """
    mb1ic3ih224oc64kh7sh2ph3n"ResNet stem 7x7/2"
    mb1ic64ih56oc64kh3ph1n"ResNet 3x3, 64 at 56x56"
    mb1ic256ih14oc256kh3ph1n"ResNet 3x3, 256 at 14x14"
    mb1ic64ih56oc256kh1n"ResNet 1x1, 64 to 256"
    g32mb1ic256ih28oc256kh3ph1n"ResNeXt 3x3, 32 groups"
    g144mb1ic144ih56oc144kh3ph1n"MobileNetV2 depthwise 3x3"
    g192mb1ic192ih28oc192kh7ph3n"ConvNeXt depthwise 7x7"
    mb1ic80iw3000oc384kw3pw1n"Whisper 1-D stem"
    transposed mb1ic256ih16oc128kh4sh2ph1n"DCGAN 4x4/2"
"""
WELL_KNOWN_RECURRENT = "lstm t50mb32slc256dhc256 gru t100mb1slc128dhc128"
#: Quicker calls are timed in runs, to hide the clock's own cost.
_SHORTEST_SAMPLE = 100e-6
#: The best round counts: the first may share its cores with BLAS threads that the last check left spinning.
_ROUNDS = 4


def median_seconds(call: Callable[[], Any], seconds: float) -> float:
    samples: list[float] = []
    calls, end = 1, time.perf_counter() + seconds
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        elapsed = time.perf_counter() - start
        samples.append(elapsed / calls)
        calls *= 2 if elapsed < _SHORTEST_SAMPLE else 1
    return statistics.median(samples)


def best_seconds(call: Callable[[], Any], seconds: float) -> float:
    return min(median_seconds(call, seconds / _ROUNDS) for _ in range(_ROUNDS))


def measured_on() -> tuple[dict[str, Any], str]:
    """The fields that JSON starts with, and the line that a table does."""
    known = facts()
    site = {key: known[key] for key in ("fastconv", "cpu", "isa", "workers")}
    return site, "fastconv {fastconv} on {cpu}: {isa}, workers={workers}".format(**site)


def run_cases(
    cases: Sequence[Case],
    args: argparse.Namespace,
    columns: dict[str, str],
    measure: Callable[[Case, Workload], tuple[dict[str, Any], Sequence[str]]],
    **summary: Any,
) -> int:
    """Measure and print each case. One that cannot run is reported, and the rest still run."""
    names = {
        "problem": max(len(case.name) for case in cases),
        "pass": max(len(case.pass_name) for case in cases),
    }
    labels = {title: f"<{max(len(title), width)}" for title, width in names.items()}
    report, results = Report(labels | columns, args.json, args.progress), []
    site, heading = measured_on()
    report.say(heading)
    for dtype, peak in summary.get("peak_gflops", {}).items():
        report.say(f"measured {dtype} peak: {peak:.0f} GFLOP/s (Winograd and FFT can pass it)")
    report.header()
    for case in report.each(cases):
        result: dict[str, Any] = {"name": case.name, "pass": case.pass_name, "dtype": case.problem.dtype}
        try:
            check_size(case.problem, args.command == "tune", args.command == "bench" and args.check)
            figures, cells = measure(case, workload_of(case, args.method))
        except (ValueError, MemoryError) as error:
            figures = {"failure": str(error) or "out of memory"}
            report.complain(f"{case.name} ({case.pass_name}): {figures['failure']}")
        else:
            report.row(case.name, case.pass_name, *cells)
        results.append(result | figures)
    if args.json:
        print_json({**site, **summary, "results": results})
    return int(any("failure" in result or result.get("correct") is False for result in results))


def plan_fields(plan: Any) -> dict[str, Any]:
    config = plan.config._asdict() if hasattr(plan.config, "_asdict") else plan.config
    fields = {
        name: getattr(plan, name)
        for name in ("problem", "method", "tuned", "workers", "workspace_bytes", "flops")
    }
    return {**fields, "config": config}


def bench(cases: Sequence[Case], args: argparse.Namespace) -> int:
    workers = facts()["workers"]
    peaks = {dtype: measure_peak(dtype, workers) for dtype in sorted({case.problem.dtype for case in cases})}

    def measure(case: Case, workload: Workload) -> tuple[dict[str, Any], Sequence[str]]:
        plan, call = workload.plan(), workload.start()
        result = call()
        seconds = best_seconds(call, args.time)
        error = workload.error(result) if args.check else None
        correct = None if error is None else error <= TOLERANCE[case.problem.dtype]
        rate = plan.flops / seconds / 1e9
        share = 100 * rate / peaks[case.problem.dtype]
        figures = {"seconds": seconds, "gflops": rate, "percent_of_peak": share, "correct": correct}
        figures["error"] = error if error is not None and isfinite(error) else None
        verdict = "skipped" if error is None else f"{'ok' if correct else 'WRONG'} ({error:.0e})"
        solver = plan.method + " (tuned)" * plan.tuned
        return plan_fields(plan) | figures, (
            solver,
            duration(seconds),
            f"{rate:.1f}",
            f"{share:.0f}%",
            verdict,
        )

    columns = {"solver": "<26", "time": ">9", "GFLOP/s": ">7", "of peak": ">7", "check": ""}
    return run_cases(cases, args, columns, measure, peak_gflops=peaks)
