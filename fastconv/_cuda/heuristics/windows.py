"""The cells of x that one thread reads along one axis. `WINDOW` in window.cuh takes these numbers."""

from math import gcd
from typing import NamedTuple

from fastconv._heuristics.threads import ceil_div, even_block, round_up


class ThreadWindow(NamedTuple):
    """`run` outputs, `spacing` apart, and `taps` taps read `cells` cells, `unit` apart, from `first` on."""

    run: int
    taps: int
    spacing: int
    first: int
    unit: int
    cells: int

    def runs(self, outputs: int) -> int:
        return ceil_div(outputs, self.run * self.spacing) * self.spacing

    def in_packs(self, size: int) -> "ThreadWindow":
        """The same cells, and those that share an aligned pack with them."""
        if size == 1:
            return self
        first, end = self.first - self.first % size, self.first + (self.cells - 1) * self.unit + 1
        return self._replace(first=first, unit=1, cells=round_up(end - first, size))


def forward_window(
    run: int, taps: int, stride: int, dilation: int, pad: int, spacing: int = 1
) -> ThreadWindow:
    unit = gcd(spacing * stride * (run > 1), dilation * (taps > 1)) or 1
    reach = (run - 1) * spacing * stride + (taps - 1) * dilation
    return ThreadWindow(run, taps, spacing, -pad, unit, reach // unit + 1)


def transposed_window(
    run: int, taps: int, stride: int, dilation: int, pad: int, spacing: int = 1
) -> ThreadWindow:
    """The run must start on a multiple of the stride, so that each output's phase is known."""
    places = [i * spacing + pad - tap * dilation for i in range(run) for tap in range(taps)]
    cells = [place // stride for place in places if place % stride == 0] or [0]
    first = min(cells)
    unit = gcd(*(cell - first for cell in cells)) or 1
    return ThreadWindow(run, taps, spacing, first, unit, (max(cells) - first) // unit + 1)


def run_lengths(outputs: int, targets: tuple[int, ...], multiple: int = 1) -> list[int]:
    """Near each target, the length that cuts `outputs` most evenly."""
    units = ceil_div(outputs, multiple)
    # A long axis takes the targets themselves, so that signals of many lengths share a kernel.
    longest = (max(1, target // multiple) for target in targets)
    return sorted({multiple * (most if units > 16 * most else even_block(units, most)) for most in longest})
