"""A race's ratios as an SVG chart: a bar for each case, from 1 along a logarithmic axis."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import combinations

from benchmarks.entrants import Peers, Setup
from benchmarks.harness.contest import Outcome
from benchmarks.race.report import summarize

MARGIN, COLUMN, NAMES, GAP = 20, 410, 165, 20  # widths, in pixels
TOP, ROW, HEADING, AXIS = 66, 15, 28, 24  # heights
LABEL = 32  # room for a ratio beyond the end of the longest bar
LONGEST_NAME = 26
# The chart brings its own background, so a page's theme cannot hide its text.
STYLE = (
    "text{font:11px Helvetica,Arial,sans-serif;fill:#24292f}"
    ".title{font-size:16px;font-weight:bold}.family{font-size:12px;font-weight:bold}"
    ".note,.tick{fill:#57606a}.name{text-anchor:end}.tick{text-anchor:middle}"
    ".ahead{fill:#2a7ab9}.behind{fill:#d9730d}.grid{stroke:#dde1e6}.one{stroke:#24292f}"
)
PASSES = {
    "forward": "Forward pass of prepared layers",
    "function": "Forward pass of the plain functions",
    "gradients": "Gradients",
}

Family = list[Outcome]


@dataclass(frozen=True)
class Axis:
    """Ratios from ``2**low`` to ``2**high``, in the column that starts at `left`."""

    left: int
    low: float
    high: float

    def x(self, ratio: float) -> float:
        share = (math.log2(ratio) - self.low) / (self.high - self.low)
        return round(self.left + NAMES + share * (COLUMN - NAMES - LABEL), 1)

    @property
    def ticks(self) -> list[float]:
        step = math.ceil((self.high - self.low) / 6)
        return [2.0**i for i in range(math.ceil(self.low), math.floor(self.high) + 1) if i % step == 0]


def caption(outcomes: Sequence[Outcome], peers: Peers, setup: Setup, cpu: str, isa: str) -> str:
    """The settings, the hardware, and those peers that were timed."""
    rivals = ", ".join(
        f"{name} {module.VERSION}"
        for name, module in peers.modules.items()
        if any(outcome.seconds_of(name) for outcome in outcomes)
    )
    return (
        f"{PASSES[setup.pass_name]}, {setup.dtype}, {setup.layout.upper()}, method {setup.method}, "
        f"{setup.workers} thread{'s' * (setup.workers > 1)}. {cpu}, {isa}. Peers: {rivals or 'none'}."
    )


def draw(outcomes: Sequence[Outcome], caption: str) -> str:
    """The text of the SVG file. Cases that have no ratio are counted under the caption."""
    raced = [outcome for outcome in outcomes if outcome.ratio]
    if not raced:
        raise ValueError("no case has a ratio: it takes a peer that can run it")
    families = [[o for o in raced if o.family == name] for name in dict.fromkeys(o.family for o in raced)]
    powers = [math.log2(outcome.ratio) for outcome in raced]
    columns = _two_columns(families)
    width = 2 * MARGIN + 2 * COLUMN + GAP
    bottom = TOP + max(map(_height, columns))
    notes = textwrap.wrap(caption, 150)
    if len(raced) < len(outcomes):
        notes.append(f"Left out: {len(outcomes) - len(raced)} of {len(outcomes)} cases, which have no ratio.")
    height = bottom + AXIS + ROW * len(notes) + MARGIN
    title = "The fastest peer's time over fastconv's"
    overall = list(summarize(raced).values())[-1]
    figures = "Geometric mean {geometric_mean:.2f} of {cases}, worst {worst:.2f}.".format(**overall)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        _text("title", MARGIN, 32, title),
        _text("note", MARGIN, 50, f"Right of the line at 1, fastconv is faster. {figures}"),
    ]
    for i, column in enumerate(columns):
        axis = Axis(MARGIN + i * (COLUMN + GAP), min(-1, *powers), max(1, *powers))
        parts += _column(column, axis)
    parts += [_text("note", MARGIN, bottom + AXIS + ROW * i, note) for i, note in enumerate(notes, 1)]
    return "\n".join([*parts, "</svg>\n"])


def _height(families: Sequence[Family]) -> int:
    return sum(HEADING + ROW * len(family) for family in families)


def _two_columns(families: list[Family]) -> list[list[Family]]:
    """The families dealt into the most even columns, with the first on the left."""
    first, *others = families
    rights = (right for count in range(len(families)) for right in combinations(others, count))
    cuts = ([[first, *(f for f in others if f not in right)], list(right)] for right in rights)
    return [column for column in min(cuts, key=lambda cut: max(map(_height, cut))) if column]


def _column(families: Sequence[Family], axis: Axis) -> Iterator[str]:
    y = TOP
    for family in families:
        ((name, figures),) = summarize(family).items()
        yield _text("family", axis.left, y + HEADING - 8, f"{name}: mean {figures['geometric_mean']:.2f}")
        y += HEADING
        rule = f'd="M{{}} {y}v{ROW * len(family)}"'
        yield from (f'<path class="grid" {rule.format(axis.x(tick))}/>' for tick in axis.ticks if tick != 1)
        for outcome in family:
            yield _bar(outcome, axis, y)
            y += ROW
        yield f'<path class="one" {rule.format(axis.x(1))}/>'
    yield from (_text("tick", axis.x(tick), y + 14, f"{tick:g}") for tick in axis.ticks)


def _bar(outcome: Outcome, axis: Axis, y: int) -> str:
    start, end = sorted((axis.x(1), axis.x(outcome.ratio)))
    name = outcome.name if len(outcome.name) <= LONGEST_NAME else outcome.name[: LONGEST_NAME - 1] + "…"
    return (
        _text("name", axis.left + NAMES - 8, y + 11, name)
        + f'<rect class="{"ahead" if outcome.ratio >= 1 else "behind"}" x="{start}" y="{y + 2}" '
        f'width="{end - start:.1f}" height="{ROW - 4}"/>'
        + _text("ratio", round(end + 4, 1), y + 11, f"{outcome.ratio:.2f}")
    )


def _text(style: str, x: float, y: float, text: str) -> str:
    return f'<text class="{style}" x="{x}" y="{y}">{escape(text, quote=False)}</text>'
