"""What describes a filter of an image or a signal."""

from math import prod
from typing import NamedTuple

#: The kernels' axes. A row is the elements of its columns, side by side.
OUTER, PLANE, ROW, COLUMN, ELEMENT = range(5)
#: What lies beyond an edge, in the words of `scipy.ndimage`.
MODES = ("nearest", "wrap", "reflect", "mirror", "constant")
#: The orders in which SciPy adds the terms of a 1-D correlation; `_kernels/filters/weigh.pxd` defines them.
FORMS = ("even", "odd", "last_first")


class Reach(NamedTuple):
    """A window along one axis."""

    taps: int = 1
    before: int = 0  #: the taps that precede the output's own position
    mode: str = "nearest"


class Pass(NamedTuple):
    """One axis of a separable filter."""

    axis: int
    reach: Reach
    form: str = "even"
    divisor: int = 0  #: of the sums, unless 0


class Footprint(NamedTuple):
    """A window that need not be a box."""

    reaches: tuple[Reach, ...]  #: along each of the array's axes
    mask: str  #: its packed bits in C order, in hexadecimal; empty if all are set

    @property
    def passes(self) -> list[Pass]:
        """Those of its box."""
        return [Pass(axis, reach) for axis, reach in enumerate(self.reaches) if reach.taps > 1]


class FilterProblem(NamedTuple):
    """One walk over an array's rows."""

    kind: str
    size: tuple[int, ...]  #: of the output, along the kernels' five axes
    taps: tuple[int, ...]  #: along the first four
    itemsize: int  #: of a line's elements
    terms: int  #: that each output reads
    runs: int = 0  #: of a footprint, along the columns
    levels: int = 1  #: the lines that are made from each row

    @property
    def dtype(self) -> str:
        return "float64"

    @property
    def flops(self) -> int:
        return 2 * prod(self.size) * self.terms

    def __str__(self) -> str:
        return f"{self.kind} {'x'.join(map(str, self.size))} window {'x'.join(map(str, self.taps))}"


class PolyphaseProblem(NamedTuple):
    signals: int
    outputs: int
    channels: int
    up: int
    down: int
    taps: int

    @property
    def kind(self) -> str:
        return "polyphase"

    @property
    def dtype(self) -> str:
        return "float64"

    @property
    def flops(self) -> int:
        return 2 * self.signals * self.outputs * self.channels * -(-self.taps // self.up)

    def __str__(self) -> str:
        return (
            f"polyphase {self.signals}x{self.outputs}x{self.channels} {self.up}/{self.down} taps {self.taps}"
        )
