"""The description of one pool, or of one step of its gradient."""

from math import prod
from typing import Any, NamedTuple

from fastconv._core.problem import ConvProblem, Triple


class PoolProblem(NamedTuple):
    """A pool has the geometry of a depthwise convolution. ``ceil_mode`` only adds to its outputs."""

    conv: ConvProblem
    #: The cells of padding that a mean counts, before and after each axis.
    counted: tuple[Triple, Triple]
    #: Whether x and the result have 64-bit integers, which no float holds.
    exact: bool

    @property
    def kind(self) -> str:
        return self.conv.kind

    @property
    def dtype(self) -> str:
        return self.conv.dtype

    @property
    def flops(self) -> int:
        return self.conv.flops

    def changed(self, **fields: Any) -> "PoolProblem":
        """With other fields in `conv`."""
        return self._replace(conv=self.conv._replace(**fields))

    def __str__(self) -> str:
        return str(self.conv._replace(dtype="int64") if self.exact else self.conv)


def window_cells(problem: ConvProblem) -> int:
    """The most cells of a window that are not padding."""
    return prod(map(min, problem.kernel, problem.size))
