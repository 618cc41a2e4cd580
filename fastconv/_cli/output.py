"""Prints the results of a command: a table that grows row by row, or JSON; and a bar on long runs."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

#: The version of what ``--json`` prints.
JSON_FORMAT = 1
#: A run that has taken this long is a long one.
_PATIENCE_SECONDS = 1.0
_BAR_WIDTH = 30


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps({"format": JSON_FORMAT, **document}, indent=1, allow_nan=False))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.{1 if unit == 'us' else 2}f} {unit}"


class Report:
    """A table on standard output, unless `silent`. The bar goes to standard error, if that is a terminal."""

    def __init__(self, columns: dict[str, str], silent: bool, progress: bool | None = None) -> None:
        """`columns` has the format of each title's cells. `progress` forces the bar on or off."""
        self._columns, self._silent, self._progress = columns, silent, progress
        self._bar = ""

    def say(self, text: str) -> None:
        self._draw("")
        if not self._silent:
            print(text, flush=True)

    def header(self) -> None:
        self.row(*self._columns)

    def row(self, *cells: str) -> None:
        self.say("  ".join(map(format, cells, self._columns.values())).rstrip())

    def complain(self, text: str) -> None:
        self._draw("")
        print(f"fastconv: {text}", file=sys.stderr)

    def each(self, items: Sequence[T]) -> Iterator[T]:
        start = time.monotonic()
        try:
            for done, item in enumerate(items):
                spent = time.monotonic() - start
                if self._progress or (
                    self._progress is None and spent > _PATIENCE_SECONDS and sys.stderr.isatty()
                ):
                    filled = "#" * (_BAR_WIDTH * done // len(items))
                    left = f", about {spent / done * (len(items) - done):.0f} s left" if done else ""
                    self._draw(f"[{filled:.<{_BAR_WIDTH}}] {done}/{len(items)}{left}")
                yield item
        finally:
            self._draw("")

    def _draw(self, bar: str) -> None:
        if bar or self._bar:
            print(f"\r{' ' * len(self._bar)}\r{bar}", end="", file=sys.stderr, flush=True)
        self._bar = bar
