"""A bar is a function of the `Conditions` that yields figures, with their limits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.entrants import Entrant, Peers, Setup, load_peers, ours
from benchmarks.harness.cases import SUITE
from benchmarks.harness.contest import Outcome
from benchmarks.harness.timing import Effort, best_times
from benchmarks.models import MODELS


@dataclass(frozen=True)
class Figure:
    """One measured value. Those with no limit give context."""

    label: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return bool(self.value <= self.at_most)
        return None if self.at_least is None else bool(self.value >= self.at_least)


def figure_line(figure: Figure) -> str:
    line = f"  {figure.label:<48} {figure.value:>9.2f} {figure.unit:<3}"
    if figure.met is None:
        return line.rstrip()
    limit = f"at least {figure.at_least:.4g}" if figure.at_most is None else f"at most {figure.at_most:.4g}"
    return f"{line} {limit:<15} {'met' if figure.met else 'MISSED'}"


@dataclass
class Conditions:
    """How to measure. The peers are imported when a bar first asks for them."""

    setup: Setup
    effort: Effort
    peer_names: list[str]
    isa: str
    cases: Path = SUITE
    models: Sequence[str] = tuple(MODELS)

    @cached_property
    def peers(self) -> Peers:
        return load_peers(self.peer_names, self.isa)

    def times(self, *calls: Callable[[], Any]) -> list[float]:
        return best_times([Entrant(ours.NAME, call) for call in calls], self.effort)


def entrant_times(outcome: Outcome, unit: str, at_most: float | None = None) -> Iterator[Figure]:
    """Every entrant's time, ours with the limit."""
    if outcome.errors:
        raise RuntimeError("; ".join(f"{name} failed: {why}" for name, why in outcome.errors.items()))
    scale = {"us": 1e6, "ms": 1e3}[unit]
    yield Figure(ours.NAME, scale * outcome.seconds, unit, at_most=at_most)
    for name, seconds in outcome.peer_seconds.items():
        yield Figure(name, scale * seconds, unit)
