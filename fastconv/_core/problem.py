"""What every problem has, and the descriptions of convolutions, elementwise passes and moves."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple, Protocol

from fastconv._core.sizes import greater

Triple = tuple[int, int, int]

#: In the order of the kernels' numbers for them.
PADDING_MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
#: Kernels see every array as five axes.
BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH = range(5)
AXES = 5
#: A result of so many elements raises `MemoryError` before any offset in it could overflow.
TOO_MANY_ELEMENTS = 1 << 58


def triple(values: Iterable[int]) -> Triple:
    depth, height, width = values
    return depth, height, width


class Problem(Protocol):
    """A frozen, hashable description of one node's work. It holds no arrays and no thread count."""

    @property
    def kind(self) -> str:
        """Its key in the registry of solvers."""

    @property
    def dtype(self) -> str:
        """The type of the arithmetic."""

    @property
    def flops(self) -> int:
        """Multiplications and additions, as the definition of the pass counts them."""

    def __hash__(self) -> int: ...


class Order(NamedTuple):
    """How an array lies in memory."""

    #: Whether neighbouring channels are closer than neighbouring pixels.
    channels_inner: bool
    #: Whether it has the arithmetic's own type, is aligned, and is dense along its inner axis.
    is_contiguous: bool = True
    #: False if it would be contiguous, but that it holds 16-bit floats.
    wide: bool = True

    def has_lanes(self, along_channels: bool, channels: int) -> bool:
        """Whether vectors along the channels, or else along the width, can be used where they lie."""
        return self.is_contiguous and (self.channels_inner == along_channels or channels == 1)

    def __str__(self) -> str:
        return ("nhwc" if self.channels_inner else "nchw") + ("" if self.is_contiguous else "-strided")

    def __repr__(self) -> str:
        """As the keys of the tuning database spell it."""
        return f"Order(channels_inner={self.channels_inner}, plain={self.is_contiguous}, wide={self.wide})"


class ConvProblem(NamedTuple):
    """One pass over three spatial axes. No size is zero.

    ``forward`` is ``y[o] = sum(w[tap] * x[o * stride + tap * dilation - pad])``. ``transposed`` is
    the adjoint of a forward pass, and also serves the input gradient. ``weights`` is the weight
    gradient of a forward pass: its y is dy.
    """

    kind: str
    batch: int
    in_channels: int  #: of x, in all groups
    out_channels: int  #: of y, in all groups
    size: Triple  #: of x
    output: Triple  #: of y
    kernel: Triple = (1, 1, 1)
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    pad: Triple = (0, 0, 0)  #: before; what comes after follows from `output`
    groups: int = 1
    mode: str = "zeros"
    dtype: str = "float32"
    x_order: Order = Order(True)
    y_order: Order = Order(True)
    prepared: bool = False  #: the weights are packed once, for many calls
    exact: bool = False  #: only direct solvers may take it
    bfloat16: bool = False  #: x and w may be rounded to bfloat16, if they are not that already

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 8

    @property
    def group_inputs(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def taps(self) -> int:
        return prod(self.kernel)

    @property
    def weight_count(self) -> int:
        return self.out_channels * self.group_inputs * prod(self.kernel)

    @property
    def flops(self) -> int:
        pixels = prod(self.size if self.kind == "transposed" else self.output)
        return 2 * self.batch * pixels * self.weight_count

    def span(self, axis: int, outputs: int = 1) -> int:
        """The input cells from the first to the last that neighbouring `outputs` read."""
        return (outputs - 1) * self.stride[axis] + (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def padded_output(self) -> list[int]:
        """Of a transposed pass, with nothing trimmed: the cells that any tap reaches or that are y's own."""
        return [greater(self.span(i, self.size[i]), self.pad[i] + self.output[i]) for i in range(3)]

    @property
    def repeats(self) -> int:
        """A bound on the times that one weight adds to one output."""
        if self.kind != "transposed" or self.mode == "zeros":
            return 1
        copies = zip(self.size, self.padded_output(), self.output, strict=True)
        return prod(min(size, padded - own + 1) for size, padded, own in copies)

    def spatial(self, values: Triple) -> tuple[int, ...]:
        """Values per axis for a message: without the leading axes along which nothing happens."""
        for axis in (0, 1):
            if self.size[axis] * self.output[axis] * self.kernel[axis] > 1:
                return values[axis:]
        return values[2:]

    def adjoint(self) -> "ConvProblem":
        """The pass that carries a gradient from this one's y back to its x."""
        return self._replace(
            kind="forward" if self.kind == "transposed" else "transposed",
            in_channels=self.out_channels,
            out_channels=self.in_channels,
            size=self.output,
            output=self.size,
            x_order=self.y_order,
            y_order=self.x_order,
        )

    @property
    def rank(self) -> int:
        """The spatial axes, less leading ones along which nothing happens."""
        idle = [self.size[i] == self.output[i] == self.kernel[i] == 1 and not self.pad[i] for i in range(2)]
        return 3 - [*idle, False].index(False)

    @property
    def descriptor(self) -> str:
        """The sizes in the notation of oneDNN's benchdnn, whose dilation counts from 0."""
        text = f"g{self.groups}" * (self.groups > 1)
        text += f"mb{self.batch}_ic{self.in_channels}oc{self.out_channels}"
        for axis in range(3 - self.rank, 3):
            letter = "dhw"[axis]
            text += (
                f"_i{letter}{self.size[axis]}o{letter}{self.output[axis]}k{letter}{self.kernel[axis]}"
                f"s{letter}{self.stride[axis]}d{letter}{self.dilation[axis] - 1}p{letter}{self.pad[axis]}"
            )
        return text

    def __str__(self) -> str:
        """As ``fastconv bench`` reads it."""
        orders = ":".join(dict.fromkeys((str(self.x_order), str(self.y_order))))
        kind = "backward_weights" if self.kind == "weights" else self.kind
        words = [kind, self.dtype, orders, "prepared" if self.prepared else "plain"]
        words += [self.mode] * (self.mode != "zeros") + ["exact"] * self.exact
        return " ".join([*words, self.descriptor])


class ElementwiseProblem(NamedTuple):
    """Takes an array through post-ops."""

    elements: int
    dtype: str

    @property
    def kind(self) -> str:
        return "pointwise"

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 8

    @property
    def flops(self) -> int:
        return self.elements

    def __str__(self) -> str:
        return f"pointwise {self.dtype} {self.elements}"


class MoveProblem(NamedTuple):
    """Pads, gathers, resizes or counts. Its kernels take every size, so only `explain` reads the elements."""

    kind: str
    elements: int  #: of the result
    dtype: str

    @property
    def flops(self) -> int:
        return self.elements

    def __str__(self) -> str:
        return f"{self.kind} {self.dtype} {self.elements}"


class IntegerProblem(NamedTuple):
    """A forward or transposed pass on 8-bit integers. Its scales and post-ops are in float32."""

    conv: ConvProblem
    #: Whether the weights' zero points are the middle of their type: 0 in int8, or 128 in uint8.
    is_centred: bool

    @property
    def kind(self) -> str:
        return "integer"

    @property
    def dtype(self) -> str:
        return "float32"

    @property
    def flops(self) -> int:
        return self.conv.flops

    def __str__(self) -> str:
        return str(self.conv._replace(dtype="int8", exact=False))
