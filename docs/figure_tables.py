"""Sphinx directives that show the runs of figures.json, which ``python -m benchmarks record`` writes."""

import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from docutils import nodes
from docutils.parsers.rst import directives
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from benchmarks.harness.contest import Outcome
from benchmarks.race import chart
from benchmarks.race.report import format_time

FIGURES = Path(__file__).with_name("figures.json")
Rows = list[list[str]]
Run = dict[str, Any]


def shown(value: float, unit: str = "") -> str:
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return number + unit if unit in ("", "x") else f"{number} {unit}"


def outcomes_of(run: Run) -> list[Outcome]:
    cases = run["cases"]
    return [Outcome(*case[:2], solver=case[2], seconds=case[3], peer_seconds=case[4]) for case in cases]


def case_rows(run: Run) -> Rows:
    rows = [["family", "case", "solver", "time", "fastest peer", "ratio"]]
    for own in outcomes_of(run):
        (peer,) = own.peer_seconds
        rows.append(
            [own.family, own.name, own.solver, format_time(own.seconds), peer.split()[0], shown(own.ratio)]
        )
    return rows


def family_rows(runs: dict[str, Run]) -> Rows:
    """The geometric mean of each family in each run, and its worst case."""
    outcomes = {name: outcomes_of(run) for name, run in runs.items()}
    families = dict.fromkeys(own.family for each in outcomes.values() for own in each)
    rows = [["", *families]]
    for name, each in outcomes.items():
        ratios = [[own.ratio for own in each if own.family == family] for family in families]
        rows.append(
            [name, *(f"{statistics.geometric_mean(r):.2f} ({min(r):.2f})" if r else "" for r in ratios)]
        )
    return rows


def figure_rows(runs: Sequence[Run], pattern: str) -> Rows:
    """Of the figures whose ``bar: label`` matches. The groups ``row`` and ``column`` say where each goes."""
    cells: dict[str, dict[str, str]] = {}
    for bar, label, value, unit in (figure for run in runs for figure in run["figures"]):
        if found := re.search(pattern, f"{bar}: {label}"):
            place = found.groupdict("")
            cells.setdefault(place.get("row", label), {})[place.get("column", "")] = shown(value, unit)
    if not cells:
        raise ValueError(f"no figure matches {pattern!r}")
    columns = dict.fromkeys(column for row in cells.values() for column in row)
    return [["", *columns], *([name, *(row.get(own, "") for own in columns)] for name, row in cells.items())]


class Figures(SphinxDirective):
    """Its arguments are runs. ``:show:`` is families, cases, chart or machine; ``:match:`` picks figures."""

    optional_arguments = 10
    option_spec: ClassVar = {"show": directives.unchanged, "match": directives.unchanged}

    def run(self) -> list[nodes.Node]:
        self.env.note_dependency(str(FIGURES))
        stored, form = json.loads(FIGURES.read_text(encoding="utf-8")), self.options.get("show")
        runs = {name: stored["runs"][name] for name in self.arguments}
        if form == "chart":
            drawing = chart.draw(outcomes_of(*runs.values()), stored["machine"]["cpu"])
            return [nodes.raw("", drawing, format="html")]
        if form == "machine":
            rows = [["", ""], *([key, str(value)] for key, value in stored["machine"].items())]
        elif form == "cases":
            rows = case_rows(*runs.values())
        else:
            rows = family_rows(runs) if form else figure_rows([*runs.values()], self.options.get("match", ""))
        lines = [f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])]
        if runs and form != "cases":
            lines += ["", "```sh", *(run["command"] for run in runs.values()), "```"]
        return self.parse_text_to_nodes("\n".join(lines))


def setup(app: Sphinx) -> None:
    app.add_directive("figures", Figures)
