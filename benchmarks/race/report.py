"""A race's outcomes, as a table or as JSON."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from benchmarks.entrants import Peers
from benchmarks.harness.contest import Outcome


def format_time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def peer_lines(peers: Peers) -> list[str]:
    present = ", ".join(f"{name} {module.VERSION}" for name, module in peers.modules.items())
    return [
        f"peers: {present or 'none'}",
        *(f'missing peer: {name} ({why}); pip install ".[peers]"' for name, why in peers.missing.items()),
    ]


def table_header(peers: Iterable[str]) -> str:
    return _columns("family", "case", "solver", "fastconv", "GFLOP/s", "% peak", peers, "ratio")


def table_row(outcome: Outcome, peers: Iterable[str], peak: float) -> str:
    """One case's figures, then a line for each error."""
    row = _columns(
        outcome.family,
        outcome.name,
        outcome.solver or "-",
        format_time(outcome.seconds),
        f"{outcome.gflops:.1f}" if outcome.gflops else "-",
        f"{100 * outcome.gflops / peak:.0f}" if outcome.gflops else "-",
        (format_time(outcome.seconds_of(peer)) for peer in peers),
        f"{outcome.ratio:.2f}" if outcome.ratio else "-",
    )
    return "\n".join([row, *(f"    {name} failed: {why}" for name, why in outcome.errors.items())])


def summarize(outcomes: Sequence[Outcome]) -> dict[str, dict[str, Any]]:
    """The ratios' geometric mean and worst case, for each family and, if there are several, for all."""
    raced = [outcome for outcome in outcomes if outcome.ratio]
    groups = {o.family: [other for other in raced if other.family == o.family] for o in raced}
    if len(groups) > 1:
        groups["all"] = raced
    summary = {}
    for family, members in groups.items():
        worst = min(members, key=lambda outcome: outcome.ratio)
        summary[family] = {
            "cases": len(members),
            "geometric_mean": statistics.geometric_mean(outcome.ratio for outcome in members),
            "worst": worst.ratio,
            "worst_case": worst.name,
        }
    return summary


def summary_lines(outcomes: Sequence[Outcome]) -> list[str]:
    lines = [
        "{family}: geometric mean {geometric_mean:.2f} of {cases}, worst {worst:.2f} ({worst_case})".format(
            family=family, **figures
        )
        for family, figures in summarize(outcomes).items()
    ]
    if failed := sum(bool(outcome.errors) for outcome in outcomes):
        lines.append(f"{failed} of {len(outcomes)} cases had errors")
    return lines


def to_json(outcomes: Sequence[Outcome], peers: Peers, **settings: Any) -> str:
    document = {
        "format": 1,
        **settings,
        "peers": {name: module.VERSION for name, module in peers.modules.items()},
        "missing_peers": peers.missing,
        "cases": [{**asdict(o), "gflops": o.gflops, "ratio": o.ratio} for o in outcomes],
        "summary": summarize(outcomes),
    }
    return json.dumps(document, indent=1)


def _columns(
    family: str, name: str, solver: str, time: str, gflops: str, share: str, peers: Iterable[str], ratio: str
) -> str:
    times = "".join(f" {peer:>11}" for peer in peers)
    return f"{family:<10} {name:<26} {solver:<20} {time:>10} {gflops:>7} {share:>6}{times} {ratio:>6}"
