"""The description of one pool, or of one step of its gradient."""

from math import prod
from typing import NamedTuple

from fastconv._core.problem import ConvProblem, Order, Triple, triple


class PoolProblem(NamedTuple):
    """Windows over three spatial axes. No size is zero. For a gradient, x is dx and y is dy."""

    kind: str
    batch: int
    channels: int
    size: Triple  #: of x
    kernel: Triple
    stride: Triple
    dilation: Triple
    before: Triple  #: the padding
    after: Triple  #: with what ``ceil_mode`` adds; it may be negative
    counted: tuple[Triple, Triple]  #: the cells of padding that a mean counts, before and after
    dtype: str
    x_order: Order
    y_order: Order
    exact: bool  #: x and the result have 64-bit integers, which no float holds
    has_bytes: bool = False  #: x and the result have one type of 8 bits, and their channels are adjacent

    @property
    def output(self) -> Triple:
        axes = zip(self.before, self.size, self.after, self.kernel, self.dilation, self.stride, strict=True)
        return triple((a + n + b - (k - 1) * gap - 1) // s + 1 for a, n, b, k, gap, s in axes)

    @property
    def window_cells(self) -> int:
        """The most cells of a window that are not padding."""
        return prod(map(min, self.kernel, self.size))

    @property
    def overlap(self) -> int:
        """About how many windows share a cell."""
        return prod(min(-(-k // s), n) for k, s, n in zip(self.kernel, self.stride, self.output, strict=True))

    @property
    def depthwise(self) -> ConvProblem:
        """The convolution with the same windows, for the search for boxes."""
        windows = self.size, self.output, self.kernel, self.stride, self.dilation, self.before
        data = self.dtype, self.x_order, self.y_order
        sizes = self.batch, self.channels, self.channels, *windows
        return ConvProblem(self.kind, *sizes, self.channels, "zeros", *data)

    @property
    def flops(self) -> int:
        return self.depthwise.flops

    def __str__(self) -> str:
        return str(self.depthwise._replace(dtype="int64" if self.exact else self.dtype))
